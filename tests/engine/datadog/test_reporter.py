"""Scores out: the same contract on every backend."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmobs_tui.engine.api import check_run
from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.datadog.reporter import retry_reports
from llmobs_tui.engine.jobs.export import RequestLog, retry_run
from llmobs_tui.engine.store import upgrade
from llmobs_tui.engine.store.view import RunView
from tests.engine.datadog.rig import on_clients, row
from tests.fakes.datadog.account import API_KEY, APP_KEY
from tests.fakes.datadog.server import LostAnswer, McpAnswer, Reply, Status
from tests.support import REPOSITORY, cli

BASELINE = "experiment-score-0"


def iterations(datadog):
    return [int(tags["iteration"]) for tags in datadog.account.tags()]


def statuses(datadog):
    return [update["status"] for update in datadog.account.updates if "status" in update]


def outage(datadog, *routes):
    datadog.is_down = lambda route: route in routes


@pytest.mark.parametrize("client", ["mcp", "rest", "pup-1.7", "pup-wrapped"])
def test_each_iteration_is_reported_once(rig, datadog, client):
    run, baseline = rig.run(client), row(0, seconds=100)
    assert run.report() == []
    run.report(baseline)
    run.report(row(1, seconds=20, after_score=1 / 3), row(2, "no_change", seconds=30, sha=None))
    assert run.report("completed") == []
    run.resume()
    run.report()

    assert iterations(datadog) == [0, 1, 2]
    assert datadog.account.metrics[0]["timestamp_ms"] == clock.epoch_ms(baseline.time_end)
    kept = datadog.account.metrics[1]
    assert (kept["label"], kept["score_value"]) == ("auto_experiment_score", 1 / 3)
    assert kept["reasoning"] == "KEPT, significant (+0.0625 vs best, t=2.9). Why 1."
    assert [len(tags) for tags in datadog.account.tags()] == [15, 19, 7]
    assert {tags["split"] for tags in datadog.account.tags()} == {"val"}
    assert datadog.account.tags()[2]["git.commit.sha"] == "1" * 40
    context = {"repo": "desk", "branch": "auto-experiment/routing", "model": "openai:m-large"}
    assert [update["metadata"] for update in datadog.account.updates] == [
        context | {"estimated_duration_time": eta} for eta in (None, 400, 180, 100, 0)
    ]
    assert statuses(datadog) == ["completed"]
    assert all(receipt.ok for receipt in run.receipts)
    calls = sum(map(datadog.count, ("score", "update")))
    assert len([each for each in run.receipts if each.key.startswith("experiment-")]) >= calls == 8


def test_only_an_ended_run_has_a_final_status(rig, datadog):
    run = rig.run("rest")
    run.report(row(0), "stopped")
    assert statuses(datadog) == []
    run.report("running", "failed")
    run.report()
    assert statuses(datadog) == ["failed"]
    assert datadog.account.updates[-1]["error"] == "It failed."


def test_a_failure_that_was_resumed_before_it_was_sent_is_dropped(rig, datadog):
    run = rig.run("rest")
    outage(datadog, "rest")
    run.report("failed")
    outage(datadog)
    run.report("running", "completed")
    assert statuses(datadog) == ["completed"]


@on_clients()
def test_reports_wait_out_an_outage_and_go_once(rig, datadog, client):
    run = rig.run(client)
    run.report(row(0))
    outage(datadog, "mcp", "rest", "pup")
    run.report(row(1))
    tried = len(datadog.requests)
    run.report(row(2))

    assert len(datadog.requests) == tried  # the run is not made to wait at every step
    assert "4 reports waiting" in run.state.warnings[0]
    assert "HTTP 503" in run.state.warnings[0]
    waiting = [run.receipt(f"experiment-score-{number}") for number in (1, 2)]
    assert [(each.ok, each.retriable) for each in waiting] == [(False, True)] * 2

    outage(datadog)
    run.resume()
    run.report("completed")
    assert iterations(datadog) == [0, 1, 2]
    assert run.state.warnings == []
    assert retry_reports(run.folder) == []


@on_clients()
def test_a_rate_limit_is_waited_out(rig, datadog, client):
    run = rig.run(client)
    datadog.script(Status(429, headers={"Retry-After": "0"}), on="score")
    run.report(row(0))
    assert iterations(datadog) == [0]
    assert (run.receipt(BASELINE).ok, run.receipt(BASELINE).attempts) == (True, 2)


@pytest.mark.parametrize("client", ["mcp", "rest"])
def test_a_long_rate_limit_is_left_for_later(rig, datadog, client):
    run = rig.run(client)
    datadog.script(Status(429, headers={"Retry-After": "86400"}), on="score")
    run.report(row(0))
    assert (datadog.count("score"), run.receipt(BASELINE).status_code) == (1, 429)
    assert [each.ok for each in retry_reports(run.folder)] == [True, True]
    assert iterations(datadog) == [0]


@pytest.mark.parametrize("client", ["rest", "mcp-with-pup", "pup"])
@pytest.mark.parametrize("fault", [LostAnswer(), Status(504), Reply("<html>OK</html>")])
def test_an_unconfirmed_score_goes_again_only_when_asked(rig, datadog, client, fault):
    run = rig.run(client)
    datadog.script(fault, on="score")
    run.report(row(0))
    run.resume()
    run.report("completed")

    assert datadog.count("score") == 1
    assert "not known whether" in run.receipt(BASELINE).error
    assert any("1 report unconfirmed" in warning for warning in run.state.warnings)
    assert statuses(datadog) == ["completed"]
    assert [(each.key, each.ok) for each in retry_reports(run.folder)] == [(BASELINE, True)]
    assert datadog.count("score") == 2


def test_a_failed_retry_leaves_a_score_unconfirmed(rig, datadog):
    run = rig.run("rest")
    datadog.script(LostAnswer(), Status(403), on="score")
    run.report(row(0))
    assert not retry_reports(run.folder)[0].ok
    run.report("completed")
    assert iterations(datadog) == [0]


@on_clients()
def test_an_update_with_no_answer_is_read_back_and_not_written_twice(rig, datadog, client):
    run = rig.run(client)
    datadog.script(None, LostAnswer(), on="update")
    run.report("completed")
    run.report()
    assert statuses(datadog) == ["completed"]
    assert "reading the experiment back" in run.receipt("experiment-update-completed").reply


@pytest.mark.parametrize("client", ["pup", "pup-1.7"])
def test_an_update_that_pup_did_not_land_is_no_success(rig, datadog, client):
    run = rig.run(client)
    datadog.script(Reply(""), on="update")
    run.report()
    assert "does not show the update" in run.receipt("experiment-update-start").error


def test_an_update_that_cannot_be_read_back_says_so_and_goes_once(rig, datadog):
    run = rig.run("pup-1.7", project_id=None)
    datadog.script(Reply({"data": []}), on="list")
    run.report()
    run.report()
    assert datadog.count("update") == 1
    assert "could not read it back; set project_id" in run.receipt("experiment-update-start").reply


@pytest.mark.parametrize("client", ["mcp", "pup"])
def test_a_score_counts_as_sent_only_when_it_is_acknowledged(rig, datadog, client):
    run = rig.run(client)
    datadog.script(Reply({"metrics_ingested": 0}), on="score")
    run.report(row(0))
    assert "ingested no metric" in run.receipt(BASELINE).error


def test_a_refused_report_holds_no_other_up_and_an_old_estimate_never_returns(rig, datadog):
    run = rig.run("rest")
    datadog.script(Status(400), on="score")
    datadog.script(Status(400), on="update")
    run.report(row(0), row(1), "completed")
    assert iterations(datadog) == [1]
    assert not run.receipt(BASELINE).retriable

    retry_reports(run.folder)
    assert iterations(datadog) == [1, 0]
    assert datadog.account.updates[-1]["status"] == "completed"


def test_a_score_past_24_hours_is_shown_as_expired(rig, datadog):
    run = rig.run("rest")
    run.report(row(0, age_s=25 * 3600), row(1, age_s=23 * 3600))
    assert iterations(datadog) == [1]
    assert (run.receipt(BASELINE).expired, run.receipt(BASELINE).retriable) == (True, False)
    assert "1 report expired" in run.state.warnings[0]
    assert retry_reports(run.folder) == []


def test_datadog_may_be_the_one_to_say_that_a_score_expired(rig, datadog):
    run = rig.run("rest")
    datadog.script(Status(400, {"errors": [{"detail": "timestamp_within_24hr"}]}), on="score")
    run.report(row(0))
    assert run.receipt(BASELINE).expired


def test_mcp_failing_in_mid_run_falls_back_to_pup_for_good(rig, datadog):
    run = rig.run("mcp-with-pup")
    run.report(row(0))
    outage(datadog, "mcp")
    run.report(row(1))

    backend = run.state.backend
    assert (backend.backend_used, backend.backend_version) == ("pup", "1.9.0")
    assert backend.backend_fallback
    assert backend.experiment_id in datadog.account.experiments
    assert len(run.state.warnings) == 1
    assert "through pup: the MCP server" in run.state.warnings[0]

    outage(datadog)
    run.resume()
    assert run.report(row(2)) == []
    assert iterations(datadog) == [0, 1, 2]
    assert run.receipt("experiment-score-2").destination == "pup"


def tool_error(text):
    content = [{"type": "text", "text": text}]
    return McpAnswer({"result": {"content": content, "isError": True, "resultType": "complete"}})


@pytest.mark.parametrize(
    ("fault", "sent_through_pup"),
    [
        (McpAnswer({"error": {"code": -32602, "message": "Invalid params"}}), [0]),
        (McpAnswer({"error": {"code": -32603, "message": "Internal error"}}), []),
        (tool_error("permission denied"), [0]),
        (tool_error("context deadline exceeded"), []),
    ],
)
def test_pup_repeats_only_what_mcp_surely_did_not_do(rig, datadog, fault, sent_through_pup):
    run = rig.run("mcp-with-pup")
    datadog.script(fault, on="score")
    run.report(row(0))
    assert run.state.backend.backend_fallback
    assert iterations(datadog) == sent_through_pup


def test_a_retry_accounts_for_every_report_and_records_its_fallback(rig, datadog):
    run = rig.run("mcp-with-pup")
    run.queue(row(0))
    outage(datadog, "mcp", "pup")
    assert [each.ok for each in retry_reports(run.folder)] == [False] * 3
    assert [each.ok for each in retry_reports(run.folder)] == [False] * 3
    assert run.state.backend.backend_fallback


def test_the_run_and_retries_at_once_send_nothing_twice(rig, datadog):
    run = rig.run("rest")
    run.queue(*map(row, range(4)))
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(retry_reports, run.folder) for _ in range(3)]
        run.reporter.catch_up(RunView.load(run.folder))
    assert all(each.ok for job in jobs for each in job.result())
    assert iterations(datadog) == [0, 1, 2, 3]


def test_a_cancelled_reporter_leaves_its_reports_in_the_outbox(rig, datadog):
    run = rig.run("rest")
    run.queue(row(0))
    assert iterations(datadog) == []
    assert run.receipt(BASELINE).retriable
    retry_reports(run.folder)
    assert iterations(datadog) == [0]


@pytest.mark.parametrize("text", ["{", json.dumps({"format_version": 2})])
def test_an_unreadable_outbox_sends_nothing_and_stops_no_run(rig, datadog, text):
    run = rig.run("rest")
    run.report(row(0))
    (run.folder.outbox / "jobs" / BASELINE / "job.json").write_text(text)
    run.report(row(1))
    assert iterations(datadog) == [0]
    assert "damaged or comes from a newer" in run.state.warnings[0]


@on_clients()
def test_no_key_reaches_arguments_or_files(rig, datadog, client):
    run = rig.run(client)
    datadog.script(None, Status(403, {"errors": [f"Bad key {APP_KEY}"]}), on="update")
    run.report(row(0, reasoning=f"The proposer printed {API_KEY}."))
    stored = [path.read_text() for path in run.folder.path.rglob("*") if path.is_file()]
    everything = str([stored, rig.pup_calls(), datadog.account.metrics])
    assert "The proposer printed [redacted]" in everything
    assert API_KEY not in everything
    assert APP_KEY not in everything


def stored_by_version_1(rig, datadog):
    """A run with a report of each status in `experiment/reports.json`, and that file."""
    run = rig.run("rest")
    run.record(*map(row, range(5)))
    fates = {f"experiment-update-{name}": "delivered" for name in ("start", *range(5))}
    scores = dict(enumerate(["delivered", "waiting", "sending", "refused", "queued"]))
    scores["4-promoted"] = "waiting"
    reports = [{"key": key, "kind": "experiment", "title": key, "body": {"a": 1}} for key in fates]
    for name, fate in scores.items():
        body = {"label": "auto_experiment_score", "metric_type": "score", "score_value": 0.5}
        body |= {"timestamp_ms": clock.epoch_ms(clock.now()), "reasoning": "Größe\t\n"}
        key, tags = f"experiment-score-{name}", [f"iteration:{name}"]
        reports.append({"key": key, "kind": "score", "title": key, "body": body | {"tags": tags}})
        fates[key] = fate
    old = run.folder.outbox / "experiment" / "reports.json"
    old.parent.mkdir(parents=True)
    old.write_text(json.dumps({"format_version": 1, "reports": reports, "fates": fates}))
    return run, old


@pytest.mark.parametrize("writes_before_kill", [1, 14, 23, None])
def test_reports_stored_by_version_1_go_once_even_if_their_upgrade_is_killed(
    rig, datadog, monkeypatch, writes_before_kill
):
    run, old = stored_by_version_1(rig, datadog)
    writes = itertools.count()

    def write(path, text):
        if next(writes) == writes_before_kill:
            raise KeyboardInterrupt
        write_atomically(path, text)

    monkeypatch.setattr(upgrade, "write_atomically", write)
    if writes_before_kill is not None:
        with pytest.raises(KeyboardInterrupt):
            run.report()
        assert old.exists() and not datadog.account.metrics

    run.report()
    assert [tags["iteration"] for tags in datadog.account.tags()] == ["1", "4", "4-promoted"]
    assert "1 report unconfirmed, 1 report refused" in run.state.warnings[0]
    assert not old.parent.exists() and not datadog.account.updates
    assert datadog.account.metrics[0]["reasoning"] == "Größe\t\n"
    assert retry_run(run.folder).sent == 2
    assert [tags["iteration"] for tags in datadog.account.tags()[3:]] == ["2", "3"]


@pytest.mark.parametrize(("good", "bad"), [("{", "["), ("experiment-score-1", "../outside")])
def test_damaged_reports_of_version_1_are_kept_and_none_is_sent(rig, datadog, good, bad):
    run, old = stored_by_version_1(rig, datadog)
    old.write_text(old.read_text().replace(good, bad))
    assert "reports.json is damaged" in retry_run(run.folder).errors[0]
    assert old.exists() and not datadog.account.metrics


def test_reading_a_run_leaves_its_old_outbox_alone(tmp_path):
    run = shutil.copytree(REPOSITORY / "tests/stored/version-1-reports/run", tmp_path / "run")
    before = sorted(run.rglob("*"))
    check_run(run)
    cli("report", run, "--format", "md", cwd=tmp_path)
    log = RequestLog([run / "outbox"])
    log.refresh()
    log.waiting_rows()
    assert sum(each.is_undelivered for each in log.requests()) == 4
    assert sorted(run.rglob("*")) == before


def test_a_retry_does_not_count_a_replaced_update_as_sent(rig, datadog):
    run = rig.run("rest")
    datadog.script(Status(400), on="update")
    run.report(row(0))
    updates = datadog.count("update")

    result = retry_run(run.folder)

    assert (result.sent, result.failed, datadog.count("update")) == (0, 0, updates)
    assert result.warnings == ["1 experiment update did not go, since a later one replaces it."]
