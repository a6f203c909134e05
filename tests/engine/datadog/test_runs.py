"""Whole runs of the real command against the fake Datadog."""

import subprocess
from pathlib import Path

from tests.engine.datadog.rig import receipts_in
from tests.fakes.datadog.account import PROJECT_ID
from tests.fakes.datadog.server import LostAnswer, Pup, Status
from tests.projects import router_project, run_project, tickets, view_of
from tests.support import COMMAND, cli, cli_json


def project_on(rig, client, name="desk", **settings):
    rig.datadog.account.datasets["tickets"] = tickets(30)
    ours = {"dataset_id": "tickets", "project_id": PROJECT_ID, "max_iterations": 1}
    table = {"create_experiment": "routing"}
    return router_project(rig.folder / name, **rig.settings(client, table=table, **ours | settings))


def outcome(result):
    """What must not depend on where the cases came from."""
    folder = Path(result["run_dir"])
    return (
        [(folder / f"data.{split}.jsonl").read_text() for split in ("val", "test")],
        [(row["decision"], row["after_score"]) for row in result["iteration_results"]],
        result["final_result"]["held_out"],
    )


def undelivered(result):
    latest = {each.key: each for each in receipts_in(Path(result["run_dir"], "outbox"))}
    return [each for each in latest.values() if each.retriable]


def iterations(datadog):
    return [tags["iteration"] for tags in datadog.account.tags()]


def test_every_backend_gives_the_run_that_a_local_file_gives(rig, datadog):
    local = run_project(router_project(rig.folder / "local", cases=tickets(30), max_iterations=1))
    account = datadog.account
    for client in ("mcp", "rest", "pup"):
        account.metrics.clear()
        result = run_project(project_on(rig, client, f"on-{client}"))

        assert outcome(result) == outcome(local)
        assert (result["backend_used"], result["backend_fallback"]) == (client, False)
        assert result["backend_version"]
        assert "30 records" in result["data_note"]
        assert account.experiments[result["dd_auto_experiment_id"]]["status"] == "completed"
        rows = result["iteration_results"]
        assert [each["score_value"] for each in account.metrics] == [r["after_score"] for r in rows]
        for tags, row in zip(account.tags(), rows, strict=True):
            assert (tags["git.commit.sha"], tags["basis"]) == (row["sha"], row["basis"])
            spread = row["score_distribution"]
            assert float(tags["dist_median"]) == spread["median"]
            assert int(tags["dist_zero"]) == spread["zero"]
        receipts = receipts_in(Path(result["run_dir"], "outbox"))
        assert {each.kind for each in receipts} == {"check", "dataset", "experiment", "score"}
        assert any("create experiment" in each.row_summaries[0] for each in receipts)


def test_a_run_goes_on_through_an_outage_and_retry_delivers_the_rest(rig, datadog):
    project = project_on(rig, "rest")
    datadog.is_down = lambda route: bool(datadog.account.metrics)

    result = run_project(project)

    assert result["status"] == "completed"
    assert iterations(datadog) == ["0"]
    assert any("waiting in the outbox" in each for each in view_of(result).state.warnings)
    waiting = len(undelivered(result))
    still_down = cli_json("export", "retry", cwd=project, expect=1)
    assert (still_down["sent"], still_down["failed"]) == (0, waiting)
    datadog.is_down = lambda route: False
    retried = cli_json("export", "retry", cwd=project)
    assert (retried["sent"], retried["failed"]) == (waiting, 0) and waiting >= 3
    assert [each["destination"] for each in retried["requests"]] == ["rest"] * waiting
    assert cli("export", "retry", cwd=project).stdout == "Nothing is waiting to be sent.\n"
    assert iterations(datadog) == ["0", "1"]
    assert datadog.account.updates[-1]["status"] == "completed"
    assert undelivered(result) == []
    assert not any("outbox" in each for each in view_of(result).state.warnings)
    assert "waiting in the outbox" not in cli("report", cwd=project).stdout


def test_a_run_killed_between_sending_and_recording_sends_nothing_twice(rig, datadog):
    project = project_on(rig, "rest")
    datadog.script(LostAnswer(then=lambda: (run.kill(), run.wait())), on="score")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    run = subprocess.Popen([*COMMAND, "run", "--headless"], cwd=project, **quiet)
    assert run.wait(timeout=120) < 0

    result = cli_json("resume", cwd=project)

    assert result["status"] == "completed"
    assert iterations(datadog) == ["0", "1"]
    (unknown,) = undelivered(result)
    assert unknown.key == "experiment-score-0"
    assert "not known whether" in unknown.error


def test_a_fallback_is_announced_and_recorded(rig, datadog):
    project = project_on(rig, "mcp-with-pup")
    datadog.script(Status(400), on="score")
    done = cli("run", "--json", cwd=project)
    assert "through pup" in done.stderr
    assert '"backend_fallback": true' in done.stdout
    assert iterations(datadog) == ["0", "1"]


def test_an_old_pup_stops_the_run_before_anything_is_written(rig, datadog):
    project = project_on(rig, "pup", pup=Pup("1.8.0"))
    assert "records-all" in cli("run", cwd=project, expect=2).stderr
    assert not (project / ".auto_experiment").exists()
    assert datadog.requests == []
