import json
import shutil
from itertools import pairwise

import pytest

from llmobs_tui.engine.core.buckets import Edit
from llmobs_tui.engine.reports.audit.check import check_run
from llmobs_tui.engine.reports.opening import open_run
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.published import publish, publish_if_idle
from llmobs_tui.engine.store.view import RunView
from tests.engine.reports.audit.real_run import finished_run, moments_of_the_run, tamper
from tests.engine.reports.audit.samples import messages

ROW = "config.json/iteration_results"
FINAL = "config.json/final_result"


@pytest.fixture
def run(tmp_path_factory):
    return finished_run(tmp_path_factory)


def test_a_finished_run_has_no_findings(run):
    state = RunView.load(RunFolder(run)).state
    assert [row.decision for row in state.rows] == ["baseline", "kept", "discarded", "kept"]
    assert state.final.verdict == "improved"
    assert check_run(run) == []


def test_a_run_has_no_errors_at_any_moment_even_when_its_files_lag(tmp_path_factory, tmp_path):
    moments = moments_of_the_run(tmp_path_factory)
    assert len(moments) > 6
    for earlier, later in pairwise(moments):
        assert not messages(check_run(earlier), "error")
        killed = shutil.copytree(earlier, tmp_path / earlier.name)
        (killed / "events.jsonl").write_bytes((later / "events.jsonl").read_bytes()[:-9])
        assert not messages(check_run(killed), "error")


def test_a_kill_between_the_last_event_and_the_files_is_a_warning(run, tmp_path_factory):
    stale = moments_of_the_run(tmp_path_factory)[5]
    shutil.copytree(stale, run, dirs_exist_ok=True, ignore=shutil.ignore_patterns("events.jsonl"))
    findings = check_run(run)
    assert "config.json is behind the event log" in messages(findings, "warning")
    assert not messages(findings, "error")


CHANGES_BY_HAND = [
    ("census.json/buckets/0/count", 99, "has a count of 99"),
    ("census.json/failing_total", 60, "failing_total is 60"),
    ("census.json/described", 1, "1 cases were described"),
    ("census.json/descriptions/0/score", 0.25, "descriptions[0].score is 0.25"),
    (f"{ROW}/1/after_score", 0.9, "iteration_results[1].after_score is 0.9"),
    (f"{ROW}/1/score", 0.9, "iteration_results[1].score is 0.9"),
    (f"{ROW}/0/scored", 3, "iteration_results[0].scored is 3"),
    (f"{ROW}/2/decision", "kept", "iteration_results[2].decision is kept"),
    (f"{ROW}/1/score_distribution/zero", 0, "score_distribution.zero is 0"),
    (f"{FINAL}/held_out/delta", 0.9, "held_out.delta is 0.9"),
    (f"{FINAL}/held_out/ci95/0", 0.39, "ci95[0] is 0.39"),
    (f"{FINAL}/verdict", "no_gain", "verdict is no_gain"),
    ("config.json/spend/app/calls", 1, "spend.app.calls is 1"),
    ("result.json/delta", 0.5, "result.json: delta is 0.5"),
    ("eval_results.jsonl/0/score", 0.5, "eval_results.jsonl differs"),
    ("eval_results.jsonl/0/id", "t-999", "t-999"),
]


@pytest.mark.parametrize(("path", "value", "said"), CHANGES_BY_HAND)
def test_a_number_changed_by_hand_is_an_error(run, path, value, said):
    tamper(run, path, value)
    assert said in messages(check_run(run), "error")


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("census.json/failing_total", 60),
        ("census.json/descriptions/0/score", 0.25),
        (f"{ROW}/1/after_score", 0.9),
        ("result.json/delta", 0.5),
        ("eval_results.jsonl/0/score", 0.5),
    ],
)
def test_a_change_by_hand_is_an_error_in_an_unfinished_run_too(
    tmp_path_factory, tmp_path, path, value
):
    unfinished = shutil.copytree(moments_of_the_run(tmp_path_factory)[-1], tmp_path / "run")
    tamper(unfinished, path, value)
    assert messages(check_run(unfinished), "error")


def line_of(run, **fields):
    events = map(json.loads, (run / "events.jsonl").read_text().split("\n")[:-1])
    return next(n for n, event in enumerate(events) if fields.items() <= event.items())


@pytest.mark.parametrize(
    ("event", "path", "value", "said"),
    [
        ({"type": "score", "score": 0.0}, "score", 1.0, "iteration 0: run_means[0]"),
        ({"type": "concluded"}, "result/held_out/p_value", 0.5, "held_out.p_value is 0.5"),
        ({"type": "concluded"}, "result/verdict", "inconclusive", "verdict is inconclusive"),
        ({"type": "census"}, "failing/0", "t-0", "counts cases that did not fail: t-0"),
    ],
)
def test_the_log_is_held_against_its_own_scores(run, event, path, value, said):
    tamper(run, f"events.jsonl/{line_of(run, **event)}/{path}", value)
    publish(RunView.load(RunFolder(run)))
    assert said in messages(check_run(run), "error")


def test_a_case_renamed_in_the_data_is_an_error(run):
    view = RunView.load(RunFolder(run))
    line = list(view.cases()).index(view.census().buckets[0].members[0])
    tamper(run, f"data.val.jsonl/{line}/id", "another")
    assert "paired.n is" in messages(check_run(run), "error")


def test_a_bucket_edit_is_no_error_before_or_after_it_is_published(run):
    view = RunView.load(RunFolder(run))
    first, second = view.census().buckets[:2]
    view.inbox.add(Edit(action="merge", bucket=first.key, into=second.key))
    assert [finding.level for finding in check_run(run)] == ["warning"]
    publish_if_idle(view)
    assert check_run(run) == []


def test_missing_files_are_warnings_and_a_damaged_one_is_an_error(run):
    for name in ("data.val.jsonl", "data.test.jsonl", "eval_results.jsonl"):
        (run / name).unlink()
    findings = check_run(run)
    assert "data.val.jsonl is missing" in messages(findings, "warning")
    assert not messages(findings, "error")
    (run / "config.json").write_text("{")
    assert "config.json is not valid JSON" in messages(check_run(run), "error")


def test_a_folder_without_its_log_opens_from_its_files(run):
    whole = RunView.load(RunFolder(run))
    (run / "events.jsonl").unlink()
    view = open_run(run)
    assert not messages(check_run(run), "error")
    assert view.state.final.held_out == whole.state.final.held_out
    assert [row.paired for row in view.state.rows] == [row.paired for row in whole.state.rows]
    tamper(run, "eval_results.jsonl/0/score", 0.5)
    assert "match no iteration's" in messages(check_run(run), "error")


def test_a_lone_census_shows_its_cases_and_checks_on_its_own(run, tmp_path):
    whole = RunView.load(RunFolder(run))
    lone = shutil.copy(run / "census.json", tmp_path / "census.json")
    view = open_run(lone)
    assert check_run(lone) == []
    assert view.census().buckets == whole.census().buckets
    assert [c.coverage for c in view.censuses()] == [c.coverage for c in whole.censuses()]
    case = next(each.id for each in view.census().descriptions.values() if each.score == 0)
    evidence = view.state.evaluations[view.state.censuses[-1].opened.evaluation].passes[0]
    shown = view.failure(evidence, case)
    assert (shown.input, shown.output, shown.score) == (whole.cases()[case].input, "other", 0)
    tamper(tmp_path, "census.json/failing_total", 60)
    assert "failing_total is 60" in messages(check_run(lone), "error")


@pytest.mark.parametrize("spelling", ["Kept", " kept ", "kept."])
def test_a_lone_config_is_read_however_a_decision_is_spelled(run, tmp_path, spelling):
    lone = shutil.copy(run / "config.json", tmp_path / "config.json")
    before = check_run(lone)
    tamper(tmp_path, f"{ROW}/1/decision", spelling)
    assert check_run(lone) == before and not messages(before, "error")
