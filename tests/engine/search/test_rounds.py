"""Rounds of trials, on a simulated app whose every change is scripted."""

import json
import random
import shutil
from collections import Counter

import pytest

from llmobs_tui.engine.apps.app import AppResult, AppUnusable
from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.models.meter import BudgetReached
from llmobs_tui.engine.search.budget import OUT_OF_BUDGET
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from tests.fakes.simulation import (
    AsGiven,
    Scripted,
    audit,
    begin,
    changes_in,
    fates,
    finish_run,
    run,
    text,
)


def whole_passes(state):
    opened = (each.opened for each in state.evaluations.values())
    return sum(each.passes for each in opened if (each.purpose, each.split) == ("score", "val"))


def test_one_pass_scores_a_stack_of_trials(tmp_path):
    app = Scripted("+5 +6", "nothing", "+7 +8 -0 -1 -2 -3", "+8 +9")
    state = run(tmp_path, app)
    assert fates(state) == ["accepted", "fixed_none", "broke_more", "accepted"]
    assert changes_in(state.best.sha) == ("+5 +6", "+8 +9")
    assert [row.after_score for row in state.rows] == [0.5, 0.9]
    assert whole_passes(state) == 2
    assert state.final.verdict == "improved"
    sizes = Counter()
    for each in state.evaluations.values():
        sizes[each.opened.purpose] += each.opened.case_count
    assert sizes.pop("probe") == sum(trial.findings.probed for trial in state.trials)
    assert sizes.pop("recheck") <= 100  # no failure twice
    assert sizes == {"score": 2 * 200 + 2 * 60, "pilot": 30}


def test_a_trial_is_not_blamed_for_what_an_earlier_one_broke(tmp_path):
    state = run(tmp_path, Scripted("+5", "+6 +7 +8 -0", "+9"), trials=3, concurrency=32)
    assert 0 < len(state.trials[1].findings.broken) < 10  # of 20
    assert (state.trials[2].outcome, state.trials[2].findings.broken) == ("accepted", [])


def test_a_briefing_starts_from_the_stack_and_tells_of_its_trials(tmp_path):
    app = Scripted("+5 +6 +7", "nothing", None)
    state = run(tmp_path, app, trials=3)
    first, last = app.briefings[0], app.briefings[-1]
    assert (last.iteration, last.best_sha) == (1, "v0/+5 +6 +7")
    assert [(each.summary, each.decision) for each in last.attempts] == [
        ("+5 +6 +7", "kept"),
        ("nothing", "discarded"),
    ]
    fixed = set(state.trials[0].findings.fixed)
    assert fixed <= {each.id for each in first.failures}
    assert fixed and fixed.isdisjoint(each.id for each in last.failures)


def test_a_dropped_trial_comes_back_with_what_its_probe_saw_it_break(tmp_path):
    app = Scripted("+5 +6 -0 -1 -2", None)
    run(tmp_path, app, trials=2)
    (attempt,) = app.briefings[1].attempts
    assert attempt.broken > len(attempt.broken_cases) == 3
    assert {(each.before, each.after) for each in attempt.broken_cases} == {("right", "wrong")}


def test_a_trial_that_cannot_be_tried_costs_only_itself(tmp_path):
    state = run(tmp_path, Scripted(None, "dead", "+5 !6 !7 !8 !9", "+5 +6 +7"))
    assert fates(state) == ["no_proposal", "unusable", "errors", "accepted"]
    assert state.rows[1].decision == "kept"


class Lopsided(Scripted):
    """Of 400 cases only 40 fail. `good` changes fix some, and `bad` also breaks 25.

    That never shows in a probe, as if each had the worst of luck.
    """

    def answer(self, changes, case_input):
        number = int(case_input.split()[2])
        is_right = number % 10 != 0
        for change in changes:
            if number % 40 == 10 * int(change[-1]):
                is_right = True
            is_probe = self.state.phase.phase == "probing"
            if change.startswith("bad") and number % 16 == 1 and not is_probe:
                return (
                    AppResult(error="No.") if "crash" in change else AppResult(self.outputs[False])
                )
        return AppResult(self.outputs[is_right])


@pytest.mark.parametrize("bad", ["bad1", "bad-crash1"])
def test_harm_is_traced_to_its_trial_and_the_rest_is_scored_again(tmp_path, bad):
    state = run(tmp_path, Lopsided("good0", bad, "good2"), val=400, trials=3)
    assert fates(state) == ["accepted", "traced", "accepted"]
    assert changes_in(state.best.sha) == ("good0", "good2")
    assert state.rows[1].after_score == 0.95
    assert state.trials[2].sha == state.best.sha
    assert len(state.trials[1].traced.broken) == 20
    assert "Harm was traced to trial 2" in state.rows[1].reasoning


def test_a_trial_that_cannot_be_dropped_cleanly_takes_the_later_ones_along(tmp_path):
    app = Lopsided("good0", "bad1", "good2", conflicts=[("good2", "bad1")])
    state = run(tmp_path, app, val=400, trials=3)
    assert fates(state) == ["accepted", "traced", "conflict"]
    assert changes_in(state.best.sha) == ("good0",)


def test_the_whole_stack_stands_if_the_rest_does_not_start(tmp_path):
    class NeedsTheHarmful(Lopsided):
        async def app(self, sha):
            if "good2" in sha and "bad1" not in sha:
                raise AppUnusable("NameError")
            return await super().app(sha)

    state = run(tmp_path, NeedsTheHarmful("good0", "bad1", "good2"), val=400, trials=3)
    assert fates(state) == ["accepted"] * 3
    assert changes_in(state.best.sha) == ("good0", "bad1", "good2")
    assert state.rows[1].after_score == pytest.approx(0.9 + 0.075 - 0.0625)


@pytest.mark.parametrize(
    ("direction", "right", "wrong", "pass_at"), [("maximize", 0.8, 0.3, 1), ("minimize", 2, 7, 0)]
)
def test_graded_and_minimised_scores_are_probed(tmp_path, direction, right, wrong, pass_at):
    app = Scripted("+5 +6 +7", "-0 -1 -2 -3 +8", "+8 +9", right=right, wrong=wrong)
    folder = begin(tmp_path, trials=3, direction=direction, scorer={"pass_at": pass_at})
    state = finish_run(folder, app, AsGiven())
    assert changes_in(state.best.sha) == ("+5 +6 +7", "+8 +9")
    assert state.rows[1].after_score == pytest.approx(right)
    assert audit(folder) == []


def test_fixing_crashes_is_a_gain(tmp_path):
    class Crashing(Scripted):
        def answer(self, changes, case_input):
            crashes = () if "fix" in changes else ("!8", "!9")
            return super().answer(("+5 +6 +7 +8 +9", *crashes), case_input)

    state = run(tmp_path, Crashing("nothing", "fix"), trials=2)
    assert fates(state) == ["fixed_none", "accepted"]
    assert (state.rows[1].decision, len(state.rows[1].crashes_fixed)) == ("kept", 40)


def test_a_look_up_table_neither_sinks_the_honest_trials_nor_rides_with_them(tmp_path):
    state = run(tmp_path, Scripted("+5 +6", "table", "+7 +8"), trials=3)
    assert fates(state) == ["accepted", "only_quoted", "accepted"]
    assert state.rows[1].after_score == 0.9


def test_a_stack_that_gains_only_on_cases_that_it_quotes_is_vetoed(tmp_path):
    class Quoting(Scripted):
        async def propose(self, changes, briefing):
            return "#" + briefing.failures[0].id[1:]

        def text_of(self, change):
            return text(int(change[1:]))

    state = run(tmp_path, Quoting())
    assert fates(state) == ["accepted"] * 4
    assert "quotes 4 validation cases" in state.rows[1].audit_failure


def test_a_trial_that_breaks_a_bound_goes_alone(tmp_path):
    app = Scripted("+5 +6", "+7 +8 +9 $5", "+8 +9", cost=0.001)
    state = run(tmp_path, app, trials=3, metrics=[{"name": "cost", "cost": True, "max": 0.002}])
    assert fates(state) == ["accepted", "breach", "accepted"]
    assert state.rows[1].decision == "kept"


def test_a_stack_that_breaks_a_bound_is_vetoed(tmp_path):
    app = Scripted("+5 +6 $2", "+7 +8 $2", cost=0.001)
    state = run(tmp_path, app, trials=2, metrics=[{"name": "cost", "cost": True, "max": 0.0005}])
    assert "cost is 0.004, above its max" in state.rows[1].audit_failure


def test_a_change_that_a_probe_missed_is_run_on_every_failure_when_it_comes_again(tmp_path):
    state = run(tmp_path, Scripted("#8", "#8", "idle", "idle", "idle"), val=600, trials=5)
    assert fates(state) == ["fixed_none", "accepted", "fixed_none", "fixed_none", "repeat"]
    tallies = [trial.findings.forecast.tally for trial in state.trials[:4]]
    assert [each.failures for each in tallies] == [40, 300, 40, 299]
    assert state.rows[1].fixed == ["c8"]


class OneCaseAtATime(Scripted):
    async def propose(self, changes, briefing):
        return "#" + briefing.failures[0].id[1:]


def test_small_kept_gains_are_no_plateau(tmp_path):
    state = run(tmp_path, OneCaseAtATime(), val=100, trials=1, max_iterations=4)
    assert [(row.decision, row.significant) for row in state.rows[1:]] == [("kept", False)] * 4


def test_a_round_ends_early_when_its_proposer_keeps_failing(tmp_path):
    state = run(tmp_path, Scripted(None, None, None, "+5 +6 +7"), trials=12, max_iterations=2)
    assert [len(state.trials_of(n)) for n in (1, 2)] == [8, 4]


def test_a_noisy_app_gets_one_pass_in_the_search_and_repeats_in_the_final_test(tmp_path):
    dice = random.Random(0)

    class Noisy(Scripted):
        def answer(self, changes, case_input):
            flips = dice.random() < 0.3
            return AppResult("wrong") if flips else super().answer(changes, case_input)

    state = run(tmp_path, Noisy("+5 +6 +7 +8 +9"), trials=1)
    assert [row.runs for row in state.rows] == [1, 1]
    assert [len(state.evaluations[n].passes) for n in state.final.held_out_evaluations] == [3, 3]


@pytest.mark.parametrize(("cap", "trials"), [(640, 4), (700, 1), (1000, 4), (1500, 1)])
@pytest.mark.parametrize("unit", ["max_calls", "max_usd"])
def test_a_run_ends_inside_its_budget_with_a_verdict(tmp_path, unit, cap, trials):
    budget = {"max_calls": cap} if unit == "max_calls" else {"max_usd": cap / 1000}
    state = run(
        tmp_path, OneCaseAtATime(cost=0.001), trials=trials, max_iterations=50, budget=budget
    )
    assert state.stop_reason == OUT_OF_BUDGET
    assert state.final.held_out is not None
    # What is left would not pay for one more trial and its scoring.
    assert cap - 265 < state.calls <= cap


def test_a_budget_holds_when_a_change_makes_the_app_cost_more(tmp_path):
    app = Scripted("+5 +6", "+7 +8 $20", cost=0.001)
    state = run(tmp_path, app, trials=1, max_iterations=9, budget={"max_usd": 3})
    assert [row.decision for row in state.rows[1:3]] == ["kept", "no_change"]
    assert state.usd <= 3
    assert state.final.verdict == "improved"


def test_a_budget_too_small_for_one_trial_stops_the_run_before_any_verdict(tmp_path):
    folder = begin(tmp_path, budget={"max_calls": 400})
    with pytest.raises(BudgetReached, match="no change was tried"):
        finish_run(folder, Scripted("+5"))
    state = RunView.load(folder).state
    assert (len(state.rows), state.trials, state.final) == (1, [], None)


def test_notes_that_change_the_judge_in_mid_round_apply_to_both_sides(tmp_path):
    class Noting(Scripted):
        async def propose(self, changes, briefing):
            RunView.attach(folder).inbox.add(Note(text=f"Note {len(self.state.trials)}."))
            return await super().propose(changes, briefing)

    model = {"provider": "openai", "name": "m", "base_url": "http://127.0.0.1:9"}
    settings = {"scorer": {"kind": "judge", "pass_at": 0.5}, "model": model}
    folder = begin(tmp_path, trials=2, max_iterations=2, **settings)
    app = Noting("+5 +6", "idle", "+7 +8", "-0 -1 -2 -3 +9", right=1, wrong=0)
    state = finish_run(folder, app, AsGiven())
    assert [trial.scoring_revision for trial in state.trials] == [0, 0, 1, 1]
    assert changes_in(state.best.sha) == ("+5 +6", "+7 +8")
    last = state.rows[2]
    assert (last.before_score, last.after_score) == pytest.approx((0.7 * 0.9**4, 0.9 * 0.9**4))
    assert audit(folder) == []


def ending(state):
    rows = [row.model_dump(exclude={"time_start", "time_end"}) for row in state.rows]
    return rows, state.trials, state.versions, state.final


def test_a_log_cut_within_any_event_resumes_to_the_same_end(tmp_path):
    class Small(Scripted):
        """`bad` breaks cases that its probes miss."""

        def answer(self, changes, case_input):
            number = int(case_input.split()[2])
            if "bad" in changes and number > 38 and self.state.phase.phase != "probing":
                return AppResult("wrong")
            return AppResult("right" if number > 5 or fixes[number] in changes else "wrong")

    fixes = ["a", "a", "bad", "b", "b", "c"]
    script, settings = ("a", "bad", None, "b", "idle", "c"), {"val": 44, "test": 3}
    whole = begin(tmp_path / "whole", max_iterations=2, single_pass=True, **settings)
    state = finish_run(whole, Small(*script))
    assert "traced" in fates(state) and changes_in(state.best.sha) == ("a", "b", "c")
    lines = whole.events.read_bytes().splitlines(keepends=True)
    kinds = [json.loads(line)["type"] for line in lines]
    per_case = {"call", "output", "score"}
    for cut in range(1, len(lines)):
        # Deep within a pass, one case is like the next.
        if set(kinds[cut - 1 : cut + 1]) <= per_case and cut % 100:
            continue
        if kinds[cut - 1] == "phase":  # it changes nothing that the next step depends on
            continue
        folder = RunFolder(shutil.copytree(whole.path, whole.path.with_name("cut")))
        folder.events.write_bytes(b"".join(lines[:cut]) + lines[cut][:20])
        resumed = finish_run(folder, Small(*script))
        assert ending(resumed)[:3] == ending(state)[:3], kinds[cut - 1]
        assert resumed.final.held_out == state.final.held_out
        assert resumed.calls <= state.calls + 1
        shutil.rmtree(folder.path)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = begin(tmp_path_factory.mktemp("traced"), val=400, trials=3)
    finish_run(folder, Lopsided("good0", "bad1", "good2"))
    return folder


@pytest.mark.parametrize(
    ("kind", "old", "new", "finding"),
    [
        ("trial_ended", '"probed":', '"probed":1', "trial 1: probed is 1"),
        ("trial_ended", '"harm":', '"harm":1', "trial 1: forecast.harm is 1"),
        ("trial_ended", '"forecast":{', '"forecast":null,"was":{', "trial 1: forecast is null"),
        ("trial_ended", '"cause":null', '"cause":"fixed_none"', "cause is fixed_none"),
        ("traced", '"net":-', '"net":', "the trace: [1].net"),
        ("stacked", '{"2":"traced"}', "{}", "leaves out a trial with no cause"),
        ("calibrated", '"test_runs":1', '"test_runs":2', "test_runs is 2"),
    ],
)
def test_an_audit_finds_a_trial_that_its_evidence_does_not_bear_out(
    tmp_path, traced, kind, old, new, finding
):
    folder = RunFolder(shutil.copytree(traced.path, tmp_path / traced.path.name))
    lines = folder.events.read_text().splitlines(keepends=True)
    at = next(n for n, line in enumerate(lines) if f'"type":"{kind}"' in line and old in line)
    lines[at] = lines[at].replace(old, new, 1)
    folder.events.write_text("".join(lines))
    assert any(finding in each for each in audit(folder)), audit(folder)
