"""Rounds of one trial, errors, warnings and the verdict, on a simulated app."""

import random

import pytest

from llmobs_tui.engine.apps.app import AppResult
from llmobs_tui.engine.core.errors import RunFailed, RunStopped
from llmobs_tui.engine.search.loop import PLATEAU
from llmobs_tui.engine.store.view import RunView
from tests.fakes.simulation import AsGiven, Scripted, audit, begin, fates, finish_run, run, text


def one_at_a_time(tmp_path, app, scorer=None, **settings):
    """A run of the whole script, with no [search]."""
    settings = {"val": 100, "search": None, "max_iterations": len(app.script)} | settings
    return run(tmp_path, app, scorer, **settings)


def decisions(state):
    return [(row.decision, row.basis) for row in state.rows[1:]]


def number_of(case_input):
    return int(case_input.split()[2])


def test_without_a_search_table_each_iteration_is_one_change(tmp_path):
    app = Scripted("+5 +6", "+7 +8 -0 -1 -2 -3", "idle", "dead", "+7 +8")
    state = one_at_a_time(tmp_path, app)
    assert [trial.iteration for trial in state.trials] == [1, 2, 3, 4, 5]
    assert fates(state) == ["accepted", "accepted", "fixed_none", "unusable", "accepted"]
    assert [row.change for row in state.rows[1:]] == list(app.script)
    assert [row.after_score for row in state.rows] == [0.5, 0.7, 0.5, 0.7, 0.7, 0.9]
    _, kept, harmful, idle, dead, _ = state.rows
    assert (kept.runs, kept.se_diff, kept.t_stat, kept.significant) == (1, 0, None, True)
    assert (harmful.decision, harmful.basis) == ("discarded", "regression")
    assert idle.decision == "no_change" and "Every output was the same" in idle.reasoning
    assert "does not start: SyntaxError" in dead.error

    scored, _, dropped, failed = app.briefings[-1].attempts
    assert (scored.decision, scored.fixed, scored.delta) == ("kept", 20, pytest.approx(0.2))
    assert (dropped.decision, dropped.delta) == ("discarded", None)
    assert (failed.decision, failed.error) == ("no_change", dead.error)


def test_a_handful_of_cases_still_gets_a_search_and_a_verdict(tmp_path):
    state = one_at_a_time(tmp_path, Scripted("+5", "+6", "idle"), val=7, test=3)
    assert [decision for decision, _ in decisions(state)] == ["kept", "kept"]
    assert (state.stop_reason, state.final.held_out.n) == ("no validation case fails", 3)


def test_a_scored_change_that_does_harm_is_discarded_and_not_scored_twice(tmp_path):
    app = Scripted("+5 +6 -0 -1 -2", "+5 +6 -0 -1 -2", "+7 +8 -0 -1 -2")
    state = one_at_a_time(tmp_path, app)
    worse = ("discarded", "within_noise")
    assert decisions(state) == [worse, ("no_change", "no_change"), worse]
    assert "repeats the change of iteration 1" in state.rows[2].reasoning
    attempt = app.briefings[1].attempts[0]
    assert attempt.diff == f"+{app.script[0]}"
    assert (attempt.broken, attempt.broken_cases[0].after) == (30, "wrong")
    assert (state.final.verdict, state.final.held_out, state.held_out) == ("no_gain", None, None)


def test_scored_changes_that_gain_nothing_are_a_plateau(tmp_path):
    app = Scripted("+5 +6 -0 -1", "+7 +8 -0 -1", "+9")
    state = one_at_a_time(tmp_path, app, plateau=2)
    assert (decisions(state), state.stop_reason) == ([("discarded", "within_noise")] * 2, PLATEAU)


def test_a_gain_that_new_errors_could_explain_is_vetoed(tmp_path):
    state = one_at_a_time(tmp_path, Scripted("+5 +6 !0 !1 !2"))
    row = state.rows[1]
    assert decisions(state) == [("discarded", "audit_failed")]
    assert (row.scored, row.errors, len(row.fixed)) == (70, 30, 20)


def test_a_change_that_crashes_everywhere_is_not_scored(tmp_path):
    state = one_at_a_time(tmp_path, Scripted(" ".join(f"!{kind}" for kind in range(10))))
    assert fates(state) == ["errors"] and "It crashed." in state.rows[1].reasoning
    assert state.find_evaluation(state.versions[1]) is None


def test_a_run_with_no_usable_proposal_fails_with_the_cause(tmp_path):
    with pytest.raises(RunFailed, match="No idea"):
        one_at_a_time(tmp_path, Scripted(None, None))


def test_useful_examples_may_quote_cases(tmp_path):
    class WithExample(Scripted):
        def text_of(self, change):
            return text(5)

    row = one_at_a_time(tmp_path, WithExample("+5 +6")).rows[1]
    assert (row.decision, row.quoted) == ("kept", ["c5"])


class Flaky(Scripted):
    def __init__(self, *script, is_down):
        super().__init__(*script)
        self.is_down = is_down

    def answer(self, changes, case_input):
        if self.is_down(self.state):
            return AppResult(error="API down")
        return super().answer(changes, case_input)


def stopped(folder, app):
    with pytest.raises(RunStopped) as stop:
        finish_run(folder, app)
    return stop.value.message, RunView.load(folder).state


@pytest.mark.parametrize("max_error_rate", [0.5, 1])
def test_a_baseline_with_no_score_stops_with_the_cause_and_is_tried_again(tmp_path, max_error_rate):
    folder = begin(tmp_path, val=50, trials=1, max_error_rate=max_error_rate)
    message, state = stopped(folder, Flaky(is_down=lambda state: True))
    assert "0 of 50 scored" in message and "API down" in message and state.rows == []
    state = finish_run(folder, Scripted("+5 +6"), after_stop=True)
    assert [row.errors for row in state.rows] == [0, 0]


def test_an_outage_in_mid_run_is_not_blamed_on_the_change(tmp_path):
    folder = begin(tmp_path, val=50, trials=1)
    _, state = stopped(folder, Flaky("+5 +6", is_down=lambda state: state.trials))
    assert fates(state) == ["open"]
    state = finish_run(folder, Scripted("+5 +6"), after_stop=True)
    assert decisions(state) == [("kept", "significant")]


def test_an_outage_that_lasts_stops_the_run_before_any_verdict(tmp_path):
    def is_down(state):
        tested = (e for e in state.evaluations.values() if e.opened.split == "test")
        return sum(each.passes[0].scored for each in tested) >= 110

    message, state = stopped(begin(tmp_path, val=50, trials=1), Flaky("+5 +6", is_down=is_down))
    assert "Something is down" in message and "API down" in message and state.final is None


def test_a_short_outage_of_the_baseline_is_no_fixed_crash(tmp_path):
    failures = iter([True] * 10)
    app = Flaky("+5 +6", is_down=lambda state: state.held_out and next(failures, False))
    final = one_at_a_time(tmp_path, app).final
    assert (final.held_out.n, final.held_out_crashes_fixed) == (60, [])


def test_a_baseline_that_crashes_on_every_test_case_still_gets_a_verdict(tmp_path):
    class CrashesOnTests(Scripted):
        def answer(self, changes, case_input):
            if not changes and number_of(case_input) >= 100:
                return AppResult(error="It crashed.")
            return super().answer(changes, case_input)

    final = one_at_a_time(tmp_path, CrashesOnTests("+5 +6")).final
    assert (final.held_out, final.held_out_with_crashes.n) == (None, 60)


def test_minimizing_an_error_rate_needs_no_pass_at(tmp_path):
    app = Scripted("+5 +6", right=0, wrong=1)
    state = one_at_a_time(tmp_path, app, AsGiven(), direction="minimize")
    assert (state.objective.pass_at, state.final.verdict) == (0, "improved")
    assert state.final.held_out.ci95[1] < 0


class Costly(Scripted):
    """Its output is its cost. The baseline crashes on a tenth of the cases."""

    def answer(self, changes, case_input):
        if changes:
            return AppResult(float(changes[-1]))
        return AppResult(0.002) if number_of(case_input) % 10 else AppResult(error="No answer.")


def test_ten_times_the_cost_is_no_saving_though_it_fixes_crashes(tmp_path):
    state = one_at_a_time(tmp_path, Costly("0.02"), AsGiven(), direction="minimize")
    assert state.final.verdict == "no_gain" and state.rows[1].decision != "kept"


def test_a_saving_is_stated_with_the_measured_scores_alone_and_an_audit_holds_it_to_them(tmp_path):
    folder = begin(tmp_path, trials=1, direction="minimize")
    final = finish_run(folder, Costly("0.001"), AsGiven()).final
    assert (final.verdict, final.held_out.baseline) == ("improved", pytest.approx(0.002))
    assert "from 0.0020 to 0.0010" in final.reasoning and "assumed" in final.reasoning
    assert audit(folder) == []
    folder.events.write_text(folder.events.read_text().replace("from 0.0020 to", "from 0.1200 to"))
    assert ["words do not give its scores" in each for each in audit(folder)] == [True]


def test_the_warning_of_skew_stands_beside_the_verdict(tmp_path):
    class Skewed(Scripted):
        def answer(self, changes, case_input):
            loss = min(40, random.Random(case_input).lognormvariate(0, 2))
            return AppResult(12 - loss if changes else 0)

    final = one_at_a_time(tmp_path, Skewed("new"), AsGiven()).final
    assert final.verdict == "improved" and any("skewed" in each for each in final.warnings)


def test_edits_that_never_reach_the_app_are_named(tmp_path):
    warnings = one_at_a_time(tmp_path, Scripted("idle", "also idle")).final.warnings
    assert any("already running" in each for each in warnings)


def test_a_baseline_of_zero_shows_an_output_beside_its_reference(tmp_path):
    warnings = one_at_a_time(tmp_path, Scripted("idle", right="It is right.")).final.warnings
    (warning,) = [each for each in warnings if "scored 0" in each]
    assert '"It is right." and the reference "right"' in warning


def test_a_baseline_at_the_ceiling_says_so_and_opens_no_test_case(tmp_path):
    state = one_at_a_time(tmp_path, Scripted("idle", wrong="right"), single_pass=True)
    assert (state.final.verdict, state.stop_reason) == ("no_gain", "no validation case fails")
    assert any("ceiling" in warning for warning in state.warnings)
    assert state.calls == 100


def test_a_gain_that_the_paired_test_does_not_support_is_within_noise(tmp_path):
    row = run(tmp_path, Scripted("+5 -0 #6"), val=50, trials=1).rows[1]
    assert row.delta == pytest.approx(0.02) and row.paired.p_value > 0.5
    assert (row.decision, row.basis, row.significant) == ("kept", "within_noise", False)
