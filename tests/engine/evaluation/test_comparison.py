"""Neither the simulator's faults nor a conversation that never ends can help a version."""

import pytest

from llmobs_tui.engine.core.case import Case, Objective
from llmobs_tui.engine.core.results import ConversationCounts
from llmobs_tui.engine.evaluation.comparison import compare, mean_delta
from llmobs_tui.engine.store.evaluation import Pass, Slots
from llmobs_tui.engine.store.events import OutputRecorded, ScoreRecorded


def compared(before, after):
    """A letter for each case: 0, 1, `x` for the simulator's fault, or `c` for a 1 cut short."""
    slots = Slots()

    def one_pass(letters):
        made = Pass(slots)
        for case, letter in enumerate(letters):
            key = {"evaluation": 0, "case": str(case), "rep": 0}
            counts = ConversationCounts(cut_short=letter == "c", simulator_failed=letter == "x")
            error = "The simulator failed." if letter == "x" else None
            made.add_output(OutputRecorded(**key, error=error, conversation=counts), 0)
            if error is None:
                made.add_score(ScoreRecorded(**key, score=float(letter != "0")), 0)
        return made

    old, new = (list(map(one_pass, side.split())) for side in (before, after))
    cases = [Case(str(number), "") for number in range(len(before.split()[0]))]
    return compare(old, new, cases, Objective())


@pytest.mark.parametrize(
    ("before", "after", "measured", "with_faults"),
    [
        ("0011", "11xx", 1, 0),  # the change hides its failures
        ("00xx", "1100", 1, 0),  # the baseline's passes are lost
        ("xxxx", "1111", 0, 0),  # no crash was fixed
        ("1111", "11xx", 0, -0.5),  # and nothing is known to be broken
        ("x111", "1x11", 0, 0),  # faults on both sides alike cancel
        ("00x0", "11x1", 1, 0.75),
        ("0 1", "1 x", 0.5, 0),
        ("0101", "1111", 0.5, 0.5),
    ],
)
def test_the_simulators_faults_help_neither_side(before, after, measured, with_faults):
    comparison = compared(before, after)
    assert mean_delta(comparison.pairs) == mean_delta(comparison.worst_case) == measured
    assert mean_delta(comparison.with_simulator_faults) == with_faults
    assert not (comparison.crashes_fixed or comparison.newly_unscored or comparison.broken)


def test_a_gain_is_sure_only_whatever_the_lost_conversations_would_have_scored():
    assert mean_delta(compared("00xx", "xx11").despite_simulator_faults) == 0
    assert mean_delta(compared("00xx", "11xx").despite_simulator_faults) == 1


def test_a_conversation_that_is_newly_cut_short_is_no_gain():
    comparison = compared("001c", "c1cc")
    assert [pair.after for pair in comparison.worst_case.values()] == [0, 1, 1, 1]
    assert (comparison.newly_cut_short, comparison.fixed) == (["0", "2"], ["1"])
