import re
from collections import Counter

import pytest

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.evaluation.scorers.judge import MAX_CHECK_CALLS, Judge, check_judge
from llmobs_tui.engine.store.events import ScoringRevised
from tests.engine.models.rig import staged
from tests.fakes.model_server import OUT_OF_QUOTA, judge_by_reference

CASES = [Case(f"c{n}", f"question {n}", "rare" if n == 0 else "common") for n in range(12)]


def baseline(rig, score=1):
    return rig.evaluate({c.id: (c.expected, score) for c in CASES}).passes[0]


def check(rig, one_pass):
    judge = Judge(rig.models.for_role("judge"), "Be right.")
    rig.run(check_judge(rig.journal, judge, one_pass, 1))


def test_a_sound_judge_passes_with_the_notes_of_the_rubric(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        rig.journal.record(ScoringRevised(number=0, notes=["A note."]))
        check(rig, baseline(rig))
    kinds = Counter(each.probe for each in rig.state.judge_checks if each.passed)
    assert kinds == {"reference": 5, "empty": 5, "other_answer": 5, "repeat": 5}
    assert [asked.block("domain_notes") for asked in server.requests] == ["- A note."] * 20
    assert rig.state.warnings == []


@pytest.mark.parametrize(
    ("answer", "faults"),
    [
        ({"score": 1}, ["empty answer well in 5 of 5", "another case's answer well"]),
        ({"score": 0}, ["reference itself badly", "differently the second time"]),
        ("Hm.", ["no score in 20 of 20"]),
    ],
)
def test_a_poor_judge_leaves_a_warning(tmp_path, answer, faults):
    with staged(tmp_path, CASES, judge=answer) as (_, rig):
        check(rig, baseline(rig))
    (warning,) = rig.state.warnings
    assert all(fault in warning for fault in faults)
    assert len(re.findall(r"\d sanity checks", warning)) == len(faults)


def test_low_is_good_when_minimizing(tmp_path):
    def inverted(asked):
        return {"score": 1 - judge_by_reference(asked)["score"]}

    created = {"maximize": False, "pass_at": 0}
    with staged(tmp_path, CASES, created=created, judge=inverted) as (_, rig):
        check(rig, baseline(rig, score=0))
    assert [each.passed for each in rig.state.judge_checks] == [True] * MAX_CHECK_CALLS


def test_without_references_the_outputs_are_swapped(tmp_path):
    cases = [Case("a", "one"), Case("b", "two")]
    with staged(tmp_path, cases) as (server, rig):
        check(rig, rig.evaluate({"a": ("1", 1), "b": ("2", 1)}).passes[0])
    seen = {(a.block("datapoint_input"), a.block("datapoint_output")) for a in server.requests}
    assert seen == {(text, output) for text in ("one", "two") for output in ("", "1", "2")}


@pytest.mark.parametrize(("score", "maximize"), [(0, True), (0.3, True), (1, False)])
def test_a_judge_that_fails_everything_is_not_called_sound(tmp_path, score, maximize):
    cases, created = [Case("a", "one"), Case("b", "two")], {"maximize": maximize}
    with staged(tmp_path, cases, created=created, judge={"score": score}) as (_, rig):
        check(rig, rig.evaluate({"a": ("1", score), "b": ("2", score)}).passes[0])
    assert all(each.passed for each in rig.state.judge_checks)
    assert "not seen to pass anything" in rig.state.warnings[0]


def test_assertions_are_not_offered_to_the_judge_as_an_answer(tmp_path):
    cases = [Case(name, name, [{"type": "llm-rubric", "value": name}]) for name in "ab"]
    with staged(tmp_path, cases, judge={"score": 1}) as (_, rig):
        check(rig, rig.evaluate({"a": ("1", 1), "b": ("2", 1)}).passes[0])
    assert [each.probe for each in rig.state.judge_checks] == ["repeat"] * 2


def test_an_interrupted_check_pays_only_for_the_rest(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        server.script(*[judge_by_reference] * 6, OUT_OF_QUOTA)
        one_pass = baseline(rig)
        with pytest.raises(RunStopped):
            check(rig, one_pass)
        rig.run(rig.models.close())  # a resume begins with new ones
        check(rig, one_pass)
        check(rig, one_pass)
    assert len(rig.state.judge_checks) == len(server.requests) - 1 == MAX_CHECK_CALLS
