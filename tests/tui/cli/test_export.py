import json
import signal
import subprocess
from collections import Counter

import pytest

from llmobs_tui.engine.core.config.experiment import Destination
from llmobs_tui.engine.datadog.export.batches import SPANS
from llmobs_tui.engine.datadog.export.delivery import MAX_IN_FLIGHT, SendOptions
from llmobs_tui.engine.datadog.export.destination import resolve_destinations
from llmobs_tui.engine.datadog.export.file_export import export_file, file_job
from llmobs_tui.engine.datadog.outbox import Stamp
from llmobs_tui.engine.jobs.export import RequestLog, retry_outbox
from tests.engine.datadog.export.rows import evaluation, ids_of, span, spans, write_rows
from tests.fakes.intake import API_KEY, STALL, TAKE_AND_STALL, Intake
from tests.support import COMMAND, cli, cli_json


def to(*intakes):
    return ["--ml-app", "desk", *(f"--agent-url={each.url}" for each in intakes)]


def counts(result):
    return result["sent"], result["failed"], [row["line"] for row in result["invalid"]]


def start(folder, *arguments):
    command = [*COMMAND, "export", "spans", "rows.jsonl", "--json", "--timeout=600", *arguments]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def job_for(folder, intake, rows):
    destinations = resolve_destinations([], {"DD_TRACE_AGENT_URL": intake.url})
    source = write_rows(folder / "rows.jsonl", rows)
    return file_job(folder / "outbox", source, SPANS, Stamp("desk"), destinations)


def test_retry_sends_only_what_was_not_delivered(tmp_path):
    write_rows(tmp_path / "rows.jsonl", ["{broken", *spans(150), span(kind="")])
    with Intake(400) as intake:
        first = cli_json("export", "spans", "rows.jsonl", *to(intake), cwd=tmp_path, expect=1)
        (tmp_path / "rows.jsonl").unlink()
        second = cli_json("export", "retry", cwd=tmp_path)

    assert counts(first) == (100, 50, [1, 152]) and counts(second) == (50, 0, [])
    assert first["invalid"][1] == {"line": 152, "code": "missing_kind", "reason": "kind is missing"}
    (refused,) = (each for each in first["requests"] if not each["ok"])
    expected = {"rows": 50, "status_code": 400, "attempts": 1, "retriable": False}
    assert refused.items() >= (expected | {"error": "HTTP 400: Scripted"}).items()
    assert [each["bytes"] for each in second["requests"]] == [refused["bytes"]]
    assert intake.span_ids == ids_of(spans(150))
    assert not list((tmp_path / ".auto_experiment/outbox/jobs").iterdir())


def test_after_kill_9_only_requests_in_flight_go_twice(tmp_path):
    write_rows(tmp_path / "rows.jsonl", spans(2000))
    with Intake(*[None] * 10, otherwise=TAKE_AND_STALL) as intake:
        with start(tmp_path, *to(intake)) as process:
            intake.wait_for(10 + MAX_IN_FLIGHT)
            process.kill()
        intake.otherwise = None
        assert counts(cli_json("export", "retry", cwd=tmp_path)) == (1500, 0, [])

    times_sent = Counter(intake.span_ids)
    assert sorted(times_sent) == ids_of(spans(2000))
    assert Counter(times_sent.values()) == {1: 2000 - 50 * MAX_IN_FLIGHT, 2: 50 * MAX_IN_FLIGHT}


def test_a_stalled_destination_holds_up_no_other_and_ctrl_c_keeps_its_rows(tmp_path):
    write_rows(tmp_path / "rows.jsonl", spans(1000))
    with Intake(otherwise=STALL) as stalled, Intake() as healthy:
        with start(tmp_path, *to(stalled, healthy)) as process:
            healthy.wait_for(20)
            process.send_signal(signal.SIGINT)
            output, _ = process.communicate(timeout=60)
        assert process.returncode == 1 and counts(json.loads(output)) == (0, 1000, [])
        stalled.otherwise = None
        assert retry_outbox(tmp_path / ".auto_experiment/outbox", SendOptions({})).sent == 1000
    assert stalled.span_ids == healthy.span_ids == ids_of(spans(1000))


def test_no_key_is_stored_or_shown_and_retry_takes_the_current_one(tmp_path):
    wrong = "f" * 32
    write_rows(tmp_path / "rows.jsonl", [evaluation(reasoning=f"It printed {wrong}.")])
    with Intake() as intake:
        env = {"DD_LLMOBS_OVERRIDE_ORIGIN": intake.url, "DD_API_KEY": wrong}
        arguments = ["evals", "rows.jsonl", "--ml-app=desk", "--site=datadoghq.eu", "--outbox=box"]
        done = cli("export", *arguments, "--json", cwd=tmp_path, env=env, expect=1)
        stored = [path.read_text() for path in (tmp_path / "box").rglob("*") if path.is_file()]
        assert "HTTP 403" in done.stderr and wrong not in "".join(
            [done.stdout, done.stderr, *stored]
        )

        keyless = retry_outbox(tmp_path / "box", SendOptions({}))
        assert keyless.failed == 1 and "set DD_API_KEY" in keyless.errors[0]
        done = cli("export", "retry", "--outbox=box", cwd=tmp_path, env={"DD_API_KEY": API_KEY})
    assert done.stdout == "1 row sent, 0 failed, 0 invalid.\n"
    assert intake.evaluations[0]["reasoning"] == "It printed [redacted]."


def test_a_dry_run_of_standard_input_sends_and_writes_nothing(tmp_path):
    text = "".join(json.dumps(row) + "\n" for row in [*spans(60), span(start_ns=1)])
    with Intake() as intake:
        command = [*COMMAND, "export", "spans", "-", *to(intake), "--dry-run", "--json"]
        result = json.loads(subprocess.check_output(command, cwd=tmp_path, input=text.encode()))

    assert (result["valid"], *counts(result)) == (61, 0, 0, [])
    url = f"{intake.url}/evp_proxy/v2/api/v2/llmobs"
    assert [(each["url"], each["rows"]) for each in result["requests"]] == [(url, 50), (url, 11)]
    assert len(result["first_body"]) == 50 and "24 hours" in result["warnings"][0]
    assert not intake.arrivals and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["rows.jsonl"], "No destination"),
        (["absent.jsonl", "--agent-url=http://127.0.0.1:1"], "does not exist"),
        (["picture.png", "--agent-url=http://127.0.0.1:1"], "Save it as UTF-8"),
    ],
)
def test_bad_usage_is_refused(tmp_path, arguments, says):
    write_rows(tmp_path / "rows.jsonl", spans(1))
    (tmp_path / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 9)
    result = cli_json("export", "spans", "--ml-app=desk", *arguments, cwd=tmp_path, expect=2)
    assert says in result["error"] and not list(tmp_path.glob(".auto_experiment/outbox/jobs/*"))


def test_an_empty_file_is_done_with_a_warning(tmp_path):
    with Intake() as intake:
        job = job_for(tmp_path, intake, [""])
        outcome = export_file(job, SendOptions({}))
    assert outcome.ok and outcome.warnings == ["There are no rows."] and not job.path.exists()


def test_discard_gives_up(tmp_path):
    with Intake(400) as intake:
        export_file(job_for(tmp_path, intake, spans(3)), SendOptions({}))
        done = cli("export", "retry", "--discard", "--outbox=outbox", cwd=tmp_path)
        assert done.stdout == "Discarded 3 undelivered rows.\n"
        assert not retry_outbox(tmp_path / "outbox", SendOptions({})).requests


def test_the_same_export_started_again_goes_on_where_it_stopped(tmp_path):
    with Intake(400) as intake:
        export_file(job_for(tmp_path, intake, spans(150)), SendOptions({}))
        again = export_file(job_for(tmp_path, intake, spans(150)), SendOptions({}))
    assert (again.sent, len(again.requests)) == (150, 1) and "100 rows" in again.warnings[0]
    assert intake.span_ids == ids_of(spans(150))


@pytest.mark.parametrize("is_changed", [False, True])
def test_an_export_that_was_killed_while_queueing_is_read_again(tmp_path, is_changed):
    with Intake() as intake:
        job = job_for(tmp_path, intake, [*spans(3), "{broken"])
        job.save()
        (job.path / ".requests.jsonl.1.1.tmp").write_text("half")
        if is_changed:
            write_rows(tmp_path / "rows.jsonl", spans(9))
        outcome = retry_outbox(tmp_path / "outbox", SendOptions({}))
    if is_changed:
        assert "Export it again" in outcome.errors[0] and not intake.arrivals
    else:
        assert (outcome.sent, len(outcome.invalid), len(intake.spans)) == (3, 1, 3)
    assert not job.path.exists()


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("job.json", '{"format_version": 2}', "Upgrade"),
        ("job.json", "[", "damaged"),
        ("sent.0", "x\n", "damaged"),
        ("requests.jsonl", "x\n", "damaged"),
    ],
)
def test_a_job_that_cannot_be_read_is_kept_and_holds_up_no_other(tmp_path, name, text, says):
    with Intake(400, 400) as intake:
        unreadable = job_for(tmp_path, intake, spans(3))
        export_file(unreadable, SendOptions({}))
        export_file(job_for(tmp_path, intake, spans(2)), SendOptions({}))
        (unreadable.path / name).write_text(text)
        outcome = retry_outbox(tmp_path / "outbox", SendOptions({}))
    assert outcome.sent == 2 and not outcome.ok and says in outcome.errors[0]
    assert (unreadable.path / name).read_text() == text


def test_after_a_split_only_the_rows_that_each_destination_lacks_go_again(tmp_path):
    rows = [span(n, output="x" * (30_000 if n == 7 else 1)) for n in range(60)]
    source, outbox = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "outbox"
    with Intake(max_bytes=10_000) as narrow, Intake() as wide:
        both = resolve_destinations([Destination(agent_url=e.url) for e in (narrow, wide)], {})
        first = export_file(file_job(outbox, source, SPANS, Stamp("desk"), both), SendOptions({}))
        log = RequestLog([outbox])
        log.refresh()
        assert (first.sent, first.failed, log.waiting_rows()) == (59, 1, 1)
        assert [each.receipt.rows for each in log.requests() if each.is_undelivered] == [1]
        narrow.max_bytes = None
        again = retry_outbox(outbox, SendOptions({}))
    log.refresh()
    assert (again.sent, again.failed, [list(each.lines) for each in again.requests]) == (
        1,
        0,
        [[8]],
    )
    assert narrow.span_ids == wide.span_ids == ids_of(rows)
    assert not any(each.is_undelivered for each in log.requests())
    assert not list((outbox / "jobs").iterdir())
