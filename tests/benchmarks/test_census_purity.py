"""The measures of the trial with planted causes."""

from collections import Counter

from benchmarks.census_purity import Trial


def test_the_measures_on_a_known_grouping():
    trial = Trial({"x": Counter(a=3, b=2), "y": Counter(a=1)}, {})
    assert (trial.purity(["a", "b"]), trial.recall("a"), trial.recall("b")) == (4 / 6, 0.75, 0)
