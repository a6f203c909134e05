"""The sequential probe: its forecast alone, and in runs on a simulated app."""

import random
import shutil
from collections import Counter

import pytest

from llmobs_tui.engine.apps.app import AppResult
from llmobs_tui.engine.core.trial import Findings, ProbeCounts
from llmobs_tui.engine.core.wording import describe_forecast, describe_trial
from llmobs_tui.engine.search.forecast import forecast
from llmobs_tui.engine.store.folder import RunFolder
from tests.fakes.simulation import AsGiven, Scripted, audit, begin, fates, finish_run, run


def tally(gain, lost, others, at_risk=1000):
    return ProbeCounts(gain=gain, failures=20, lost=lost, others=others, at_risk=at_risk)


def calls_until_clear(gain, earlier):
    """For a trial that breaks nothing."""
    return next(n for n in range(1, 1001) if forecast(tally(gain, 0, n), earlier).is_clear)


HARMLESS = [forecast(tally(20, 0, 60), [])] * 8
HARMFUL = [forecast(tally(20, 6, 30), [])] * 8


def test_a_probe_runs_longer_for_a_smaller_gain_and_after_harmful_trials():
    assert calls_until_clear(200, HARMLESS) == 8 < calls_until_clear(5, HARMLESS)
    assert 2 * calls_until_clear(20, HARMLESS) < calls_until_clear(20, HARMFUL)


def test_the_same_results_are_accepted_in_a_calm_run_and_not_in_a_harmful_one():
    calm, wary = (forecast(tally(30, 0, 16), earlier) for earlier in (HARMLESS, HARMFUL))
    assert calm.net > 0 > wary.net
    assert calm.weight > 1 > wary.weight


def test_a_forecast_of_every_case_is_their_count():
    known = forecast(tally(7, 6, 100, at_risk=100), HARMFUL)
    assert (known.harm, known.net, known.is_clear) == (pytest.approx(6), pytest.approx(1), True)


def test_each_broken_case_adds_to_the_expected_harm():
    rng = random.Random(0)
    for _ in range(50):
        others = rng.choice([8, 50, 20_000])
        lost, earlier = rng.randrange(others), rng.choice([[], HARMLESS, HARMFUL])
        less, more = (forecast(tally(9, n, others, 50_000), earlier) for n in (lost, lost + 1))
        assert lost <= less.harm < more.harm <= 50_000


def test_the_words_say_when_caution_or_the_budget_decided():
    close = forecast(tally(10, 1, 100), HARMFUL).replace(harm=9, is_clear=False)
    assert describe_forecast(Findings(cause="broke_more", forecast=close)) == (
        "Expected to fix about 10 cases, going by 20 failures, and to break about 9 cases, going "
        "by 100 of the 1,000 that could get worse. Many trials of this run do much harm, so its "
        "gain counts 0.8 times. The budget cut its probe short."
    )


def test_a_trial_is_judged_on_all_that_it_is_expected_to_fix_and_break(tmp_path):
    state = run(tmp_path, Scripted("+5 -0 -1 -2", "+5 +6 +7 +8 -0"), val=1000, trials=2)
    assert fates(state) == ["broke_more", "accepted"]
    for trial, fixes, breaks in zip(state.trials, (100, 400), (300, 100), strict=True):
        expected = trial.findings.forecast
        assert expected.tally.gain == pytest.approx(fixes, abs=70)
        assert expected.harm == pytest.approx(breaks, abs=120)
        assert trial.findings.probed < 100
        assert "going by 40 failures, and to break about" in describe_trial(trial)


def test_a_trial_gets_no_credit_for_what_the_stack_has_fixed(tmp_path):
    state = run(tmp_path, Scripted("+5 +6 +7", "+5 +6"), val=400, trials=2)
    assert fates(state) == ["accepted", "fixed_none"]


@pytest.mark.parametrize(("concurrency", "batch"), [(1, 8), (6, 12), (32, 32)])
def test_a_batch_has_a_call_for_every_lane(tmp_path, concurrency, batch):
    state = run(tmp_path, Scripted("+5"), trials=2, concurrency=concurrency)
    assert state.evaluations[state.trials[0].probes[1]].opened.case_count == batch


def test_the_scale_of_graded_scores_changes_no_decision(tmp_path):
    def expected(name, right, wrong):
        app = Scripted("+5 +6 -0", "+7 -1 -2 -3", right=right, wrong=wrong)
        folder = begin(tmp_path / name, trials=2, scorer={"pass_at": right})
        trials = finish_run(folder, app, AsGiven()).trials
        return [(t.cause, t.findings.probed, round(t.findings.forecast.net, 6)) for t in trials]

    assert expected("small", 0.52, 0.5) == expected("low", 0.3, 0.1)


class Flaky(Scripted):
    """A case of kind 1 fails at its second call only, and one of kind 2 at every second one."""

    def answer(self, changes, case_input):
        number = int(case_input.split()[2])
        outputs = (
            each.passes[0].output_at(f"c{number}") for each in self.state.evaluations.values()
        )
        earlier = sum(each is not None for each in outputs)
        if (number % 10 == 1 and earlier == 1) or (number % 10 == 2 and earlier % 2):
            return AppResult("wrong")
        return super().answer(changes, case_input)


def test_in_a_noisy_app_a_case_has_to_break_twice_and_a_stop_changes_nothing(tmp_path):
    folder = begin(tmp_path, val=100, test=3, trials=2, concurrency=64)
    state = finish_run(folder, Flaky("+5 +6 -0"))
    trial = state.trials[0]
    kinds = Counter(case[-1] for n in trial.repeats for case in state.evaluations[n].opened.cases)
    assert kinds.keys() == {"0", "1", "2"}
    assert Counter(case[-1] for case in trial.findings.broken).keys() <= {"0", "2"}
    assert {f"c{n}" for n in range(0, 100, 10)} <= set(trial.findings.broken)
    assert audit(folder) == []

    lines = folder.events.read_bytes().splitlines(keepends=True)
    for purpose in (b'"purpose":"recheck"', b'"purpose":"repeat"'):
        cut = RunFolder(shutil.copytree(folder.path, tmp_path / "cut", dirs_exist_ok=True))
        at = next(n for n, line in enumerate(lines) if purpose in line)
        cut.events.write_bytes(b"".join(lines[: at + 5]))
        assert finish_run(cut, Flaky("+5 +6 -0")).trials == state.trials
