"""A small version of the trial with planted causes."""

from collections import Counter

from benchmarks.census_purity import CAUSES, Trial, run_trial
from tests.engine.models.local.hub import download


def test_the_measures_on_a_known_grouping():
    trial = Trial({"x": Counter(a=3, b=2), "y": Counter(a=1)}, {})
    assert (trial.purity(["a", "b"]), trial.recall("a"), trial.recall("b")) == (4 / 6, 0.75, 0)


def test_planted_causes_get_buckets_of_their_own(tmp_path):
    download()
    trial = run_trial(tmp_path, per_cause=2, seed=0)
    assert trial.authors["refuses"] == {"local:SmolLM2-360M-Instruct"}
    for cause in ("empty", "cut off", "in capitals", "padded"):
        assert trial.recall(cause) == 1
    assert trial.purity(list(CAUSES)) >= 0.7
