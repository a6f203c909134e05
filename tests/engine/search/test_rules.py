"""The loop's pure rules."""

import pytest

from llmobs_tui.engine.core.case import Case, Objective
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.stats import Paired
from llmobs_tui.engine.core.wording import decision_label
from llmobs_tui.engine.data.split import shared_opening_warning, split_cases
from llmobs_tui.engine.evaluation.comparison import compare, mean_delta
from llmobs_tui.engine.search.decision import decide, find_veto, quoted_cases
from llmobs_tui.engine.search.loop import PLATEAU, stop_reason
from llmobs_tui.engine.search.verdict import verdict_of
from llmobs_tui.engine.store.evaluation import Pass, Slots
from llmobs_tui.engine.store.events import OutputRecorded, ScoreRecorded

MAXIMIZE, MINIMIZE = Objective(), Objective(maximize=False, pass_at=0)
CRASH, NO_VERDICT = "crash", "no verdict"


def compared(before, after, objective=MAXIMIZE):
    """Each side is a list of passes, and a pass a list of scores by case."""
    slots = Slots()

    def one_pass(scores):
        made = Pass(slots)
        for case, score in enumerate(scores):
            key = {"evaluation": 0, "case": str(case), "rep": 0}
            made.add_output(OutputRecorded(**key, error=CRASH if score == CRASH else None), 0)
            if score != CRASH:
                made.add_score(
                    ScoreRecorded(**key, score=None if score == NO_VERDICT else score), 0
                )
        return made

    cases = [Case(str(number), "") for number in range(len(before[0]))]
    return compare(list(map(one_pass, before)), list(map(one_pass, after)), cases, objective)


@pytest.mark.parametrize(
    ("delta", "significant", "failure", "expected"),
    [
        (0.1, True, "it cheats", ("discarded", "audit_failed")),
        (-0.1, True, None, ("discarded", "regression")),
        (0.1, True, None, ("kept", "significant")),
        (0.01, False, None, ("kept", "within_noise")),
        (0.0, False, None, ("discarded", "within_noise")),
        (1e-17, False, None, ("discarded", "within_noise")),
        (-0.01, False, None, ("discarded", "within_noise")),
    ],
)
def test_every_decision_in_both_directions(delta, significant, failure, expected):
    assert decide(delta, significant, failure, MAXIMIZE) == expected
    assert decide(-delta, significant, failure, MINIMIZE) == expected


def test_a_crash_that_raises_the_mean_fails_the_audit():
    comparison = compared([[1, 0]], [[1, CRASH]])
    assert "newly leaves 1 case unscored" in find_veto(comparison, 0.5, [], [], MAXIMIZE)


def test_crashing_only_in_the_passes_that_go_badly_gains_nothing():
    comparison = compared([[1, 1], [0, 1]], [[1, 1], [CRASH, 1]])
    assert mean_delta(comparison.pairs) > 0
    assert find_veto(comparison, 0.25, [], [], MAXIMIZE) is not None


def test_a_passing_error_does_not_void_a_real_gain():
    comparison = compared([[0, 0, 0, 1]], [[1, 1, 1, NO_VERDICT]])
    assert find_veto(comparison, 0.75, [], [], MAXIMIZE) is None
    assert comparison.broken == []


def test_a_fixed_crash_counts_but_a_judges_silence_does_not():
    assert compared([[1, CRASH]], [[1, 1]]).fixed == ["1"]
    assert mean_delta(compared([[1, NO_VERDICT]], [[1, 1]]).pairs) == 0


def test_an_unbounded_metric_takes_its_worst_seen_score_for_an_error():
    comparison = compared([[10, 90, 20]], [[9, 90, CRASH]], MINIMIZE)
    assert comparison.worst_case["2"].after == 90
    assert find_veto(comparison, 9.5, [], [], MINIMIZE) is not None


@pytest.mark.parametrize(("others_fixed", "is_vetoed"), [(0, True), (1, True), (2, False)])
def test_the_failures_that_a_change_does_not_quote_stand_for_all(others_fixed, is_vetoed):
    """Of eight failures it quotes four, and it breaks three cases."""
    before = [0] * 8 + [1] * 12
    after = [1] * (4 + others_fixed) + [0] * (4 - others_fixed) + [0] * 3 + [1] * 9
    veto = find_veto(compared([before], [after]), 0.1, list("0123"), [], MAXIMIZE)
    assert (veto == "it quotes 4 validation cases and gains nothing on the others") == is_vetoed


def test_verdicts():
    before = [[0] * 20 + [1] * 20]
    assert verdict_of(compared(before, [[1] * 40]), MAXIMIZE) == "improved"
    assert verdict_of(compared(before, [[1] * 40], MINIMIZE), MINIMIZE) == "no_gain"
    assert verdict_of(compared(before, [[0] * 18 + [1] * 22]), MAXIMIZE) == "inconclusive"
    assert verdict_of(compared(before, before), MAXIMIZE) == "no_gain"
    assert verdict_of(compared(before, [[1] * 20 + [CRASH] * 20]), MAXIMIZE) == "no_gain"


def rows(*labels):
    made = [IterationRow(iteration=0, decision="baseline")]
    for label in labels:
        decision = "no_change" if label is None else "discarded"
        made.append(IterationRow(iteration=len(made), decision=decision, significant=label))
    return made


def test_stop_rules():
    assert stop_reason(rows(False, False), 9, 3) is None
    assert stop_reason(rows(False, None, False, False), 9, 3) == PLATEAU
    assert stop_reason(rows(True, True, True), 9, 3) is None
    assert stop_reason(rows(*[None] * 4), 9, 3) is None
    assert stop_reason(rows(*[None] * 5), 9, 3) == "5 iterations in a row made no change"
    assert stop_reason(rows(True, True), 2, 3) == "max_iterations reached (2)"


def test_quoting_sees_through_case_escapes_and_nesting_but_not_templates():
    cases = [
        Case("long", "Please tell me why my café payment was taken twice"),
        Case("short", [{"role": "user", "content": "Lost card"}]),
        Case("context", [{"role": "user", "content": "An unchanged line"}]),
        *(
            Case(f"form-{n}", [{"role": "user", "content": f"Route this ticket for me: {n}"}])
            for n in "abc"
        ),
    ]
    diff = (
        '+++ b/table.json\n An unchanged line\n+"WHY my caf\\u00e9\\npayment was": 1\n'
        "+lost card -> cards\n+The user says: route this ticket for me\n"
    )
    assert quoted_cases(diff, cases) == ["long", "short"]


def test_a_case_that_shares_a_phrase_with_a_quoted_one_is_not_quoted_itself():
    cases = [
        Case("fee", "Why was I charged a fee for taking out cash abroad"),
        Case("rate", "Why was I charged a different rate"),
    ]
    assert quoted_cases(f"+{cases[0].input}", cases) == ["fee"]
    assert quoted_cases(f"+{cases[0].input}\n+{cases[1].input}", cases) == ["fee", "rate"]
    assert quoted_cases("+why was I charged a", cases) == ["fee", "rate"]


@pytest.mark.parametrize(
    ("basis", "p_value", "hedges"), [("significant", 0.57, True), ("within_noise", 0.001, False)]
)
def test_the_words_follow_the_paired_evidence(basis, p_value, hedges):
    paired = Paired(n=40, units=40, baseline=0.5, best=0.6, delta=0.1, ci95=(0, 1), p_value=p_value)
    row = IterationRow(iteration=1, decision="kept", basis=basis, paired=paired)
    assert ("may be noise" in decision_label(row)) == hedges


@pytest.mark.parametrize(
    ("documents", "grouped", "warns"),
    [(3, False, True), (3, True, False), (9, False, False), (1, False, False), (90, False, False)],
)
def test_questions_on_shared_documents_get_a_warning(documents, grouped, warns):
    system = {"role": "system", "content": "Answer from the document. " * 30}
    cases = [
        Case(
            str(n),
            [system, {"role": "user", "content": f"Contract {n % documents}. " * 40 + f"Q{n}?"}],
            group=str(n % documents) if grouped else None,
        )
        for n in range(90)
    ]
    warning = shared_opening_warning(*split_cases(cases, 0.3, 0))
    assert "`group`" in warning if warns else warning is None
