"""What was not measured counts against every limit."""

import pytest

from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.evaluation.gate import check_bounds, new_breaches
from llmobs_tui.engine.evaluation.scorecard import Scorecard
from llmobs_tui.engine.jobs.evaluation import create_evaluation, plan_comparison
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.reports.evaluation import as_json
from llmobs_tui.engine.store.evaluation import Pass, Slots
from llmobs_tui.engine.store.events import OutputRecorded, ScoreRecorded
from tests.projects import ROUTER, proposer, router_project, run_here
from tests.support import git, make_repository, write_files
from tests.tui.cli.test_eval import APP, breaches, project, scored

CRASHING = APP.replace('os.environ.get("CRASH") == str(number)', "number < 4")


def a_pass(*, lost=0, value=1.0):
    """Of 20 cases, whose app fails on the first few."""
    results = Pass(Slots())
    for n in range(20):
        place = {"evaluation": 0, "case": f"c{n}", "rep": 0}
        if n < lost:
            results.add_output(OutputRecorded(**place, error="Timed out.", seconds=1), n)
            continue
        usage = {"seconds": 0.01, "cost_usd": 0.01, "input_tokens": 10}
        results.add_output(OutputRecorded(**place, **usage), n)
        results.add_score(ScoreRecorded(**place, score=1, metrics={"m": value}), n)
    return results


@pytest.mark.parametrize(
    ("metric", "value", "holds"),
    [
        ({"latency": True, "max": 5}, 1, False),
        ({"cost": True, "max": 5}, 1, False),
        ({"tokens": True, "max": 500}, 1, False),
        ({"callable": "a:b", "min": 0.99}, 1, False),
        ({"callable": "a:b", "min": 0.95}, 1, True),
        ({"callable": "a:b", "min": 4.9}, 5, False),
        ({"callable": "a:b", "min": -5}, -1, False),
        ({"callable": "a:b", "max": 0.5}, 0, False),
        ({"kind": "exact", "max": 0.05}, 0, True),
        ({"kind": "exact", "max": 0.04}, 0, False),
        ({"size": True, "max": 5}, 1, True),
    ],
)
def test_a_bound_must_hold_whatever_the_missing_value_was(metric, value, holds):
    metrics = [NamedMetric(name="m", **metric)]
    whole, partial = [a_pass(value=value)], [a_pass(lost=1, value=value)]
    assert check_bounds(metrics, whole)[0].holds
    assert check_bounds(metrics, partial)[0].holds == holds
    assert bool(new_breaches(metrics, whole, partial)) != holds
    assert not new_breaches(metrics, partial, partial)


def test_the_cost_of_a_first_try_does_not_stand_in_for_an_unknown_one():
    results, place = Pass(Slots()), {"evaluation": 0, "case": "a", "rep": 0}
    results.add_output(OutputRecorded(**place, error="No.", cost_usd=0.01), 0)
    results.clear_errors(after_check=True)
    results.add_output(OutputRecorded(**place), 1)
    results.add_score(ScoreRecorded(**place, score=1), 2)
    assert not check_bounds([NamedMetric(name="m", cost=True, max=1)], [results])[0].holds


def test_the_gate_names_the_cases_and_the_cause(tmp_path):
    metrics = [
        {"name": "odd", "callable": "checks:odd", "min": 0.99},
        {"name": "seconds", "latency": True, "max": 5},
    ]
    card = scored(project(tmp_path, CRASHING, metrics=metrics, gate={}, max_error_rate=1))
    odd, seconds = breaches(card)
    assert "odd is unknown for 22 " in odd and "ZeroDivisionError" in odd
    assert "seconds is unknown for 4 " in seconds and "c0, c1, c2, c3" in seconds


def test_a_metric_without_bounds_says_why_it_was_not_measured(tmp_path):
    project(tmp_path, metrics=[{"name": "broken", "callable": "checks:odd"}])
    write_files(tmp_path, {"checks.py": "def odd(input, output, expected):\n    return {}['k']\n"})
    result = as_json(scored(tmp_path))
    assert result["passed"] and "broken" in result["warnings"][0]
    assert "KeyError" in result["warnings"][0]


def test_a_ceiling_on_the_score_cannot_be_kept_by_not_answering(tmp_path):
    settings = {"direction": "minimize", "scorer": {"latency": True}, "gate": {"max_score": 5}}
    assert (
        "could be above max_score" in breaches(scored(project(tmp_path, CRASHING, **settings)))[0]
    )


def test_a_floor_counts_each_pass_that_has_no_score(tmp_path):
    app = "CALLS = []\n\ndef answer(n):\n    CALLS.append(n)\n    assert not 0 < len(CALLS) < 9\n"
    app += "    return {'output': 'yes'}\n"
    card = scored(project(tmp_path, app, gate={"min_score": 0.95}), passes=2)
    assert "could be below min_score" in breaches(card)[0]
    assert as_json(card)["variants"][0]["pass_all"] == 0.8


def test_a_case_that_the_scorer_missed_before_may_have_been_broken(tmp_path):
    check = "def score(input, output, expected):\n"
    check += "    assert (input, output) != (3, 'yes')\n    return output == 'yes'\n"
    project(tmp_path, scorer={"callable": "checks:score"}, gate={"max_broken": 0})
    make_repository(tmp_path, {"checks.py": check})
    write_files(tmp_path, {"app.py": APP.replace('"no" if', '"no" if number == 3 or')})
    git(tmp_path, "commit", "-qam", "Break one")
    experiment = load_experiment(tmp_path, searches=False)
    plan = plan_comparison(experiment, ("HEAD~", "HEAD"), passes=1, val_only=False)
    assert Scorecard(drive(create_evaluation(plan), plan.job)).breaches[0].cases == ["c3"]


def test_a_run_keeps_no_change_that_slips_past_a_bound(tmp_path):
    edit = "open('rules.txt', 'a').write('parcel shipping\\npassword accounts\\n')\n"
    crash = (
        ROUTER + "\ndef route(t, old=route):\n    assert 'discount' not in t\n    return old(t)\n"
    )
    router_project(
        tmp_path,
        files={"propose.py": proposer(f"{edit}open('router.py', 'w').write({crash!r})")},
        metrics=[{"name": "seconds", "latency": True, "max": 5}],
        max_iterations=1,
        single_pass=True,
    )
    assert run_here(tmp_path)["final_result"]["verdict"] == "no_gain"
