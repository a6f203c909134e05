import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmobs_tui.engine.core.label import share_of
from llmobs_tui.engine.core.stats import wilson_interval
from llmobs_tui.engine.review.agreement import Confusion, more_needed
from llmobs_tui.engine.review.rates import corrected_rate


def table(*counts):
    return Confusion(*(["id"] * count for count in counts))


def test_rates_and_kappa():
    found = table(20, 5, 10, 15)
    assert (found.tpr.rate, found.tnr.rate, found.kappa) == (0.8, 0.6, pytest.approx(0.4))


def test_what_cannot_be_known_is_none():
    assert (table(9, 0, 0, 0).tnr, table(9, 0, 0, 0).kappa, table(0, 0, 0, 0).kappa) == (None,) * 3
    assert table(9, 0, 1, 0).kappa == 0
    assert corrected_rate([], [1.0]) is None


def test_the_labels_asked_for_make_the_interval_narrow_enough():
    assert more_needed(share_of(45, 50)) == 0
    total = 4 + more_needed(share_of(2, 4))
    widths = [high - low for low, high in (wilson_interval(n // 2, n) for n in (total - 1, total))]
    assert widths[0] > 0.3 >= widths[1]


def test_a_lenient_judge_is_corrected():
    labelled = [(True, 1.0)] * 50 + [(False, 1.0)] * 20 + [(False, 0.0)] * 30
    found = corrected_rate(labelled, [1.0] * 1_600 + [0.0] * 400)
    # Of what the judge passes, 5 in 7 pass, and it passes 80% of the rest.
    assert found.rate == pytest.approx(0.8 * 5 / 7, abs=0.01)
    assert found.ci95[1] < 0.8


predictions = st.sampled_from([0.0, 0.5, 1.0])


@given(st.lists(st.tuples(st.booleans(), predictions), min_size=1), st.lists(predictions))
def test_the_rate_lies_in_its_interval_and_both_are_shares(labelled, unlabelled):
    found = corrected_rate(labelled, unlabelled)
    assert 0 <= found.ci95[0] <= found.rate <= found.ci95[1] <= 1
    assert found.ci95[0] < found.ci95[1]
