from llmobs_tui.engine.datadog.export.batches import SPANS, InvalidRow
from llmobs_tui.engine.datadog.export.delivery import ExportResult, SendOptions, deliver
from llmobs_tui.engine.datadog.export.destination import resolve_destinations
from llmobs_tui.engine.datadog.export.file_export import export_file, file_job
from llmobs_tui.engine.datadog.outbox import Receipt, Stamp, append_receipt
from llmobs_tui.tui.screens.app import LlmobsApp
from llmobs_tui.tui.screens.export import ExportScreen
from tests.engine.datadog.export.rows import ids_of, spans, write_rows
from tests.fakes.intake import Intake
from tests.tui.screens.user import User, use

DIRTY = "[/x] [a:B=c] [b + \x1b[31mred"


def receipt(key, **fields):
    usual = {
        "time": f"2026-01-05T09:00:0{key}.000Z",
        "kind": "spans",
        "destination": "datadoghq.eu",
        "rows": 50,
        "bytes": 48_210,
        "status_code": 202,
        "attempts": 1,
        "seconds": 0.084,
        "ok": True,
        "retriable": False,
    }
    return Receipt(key=str(key), **usual | fields)


def app_with_receipts(outbox):
    refusal = {"ok": False, "status_code": 503, "attempts": 3, "retriable": True}
    rows = ["51: span 8812 of trace 6a10, triage", f"52: span 8813 of trace 6a10, {DIRTY}"]

    def work():
        for each in (
            receipt(1, **refusal, error="HTTP 503"),
            receipt(
                2, **refusal, rows=2, error=f"HTTP 503: {DIRTY}", reply=DIRTY, row_summaries=rows
            ),
            receipt(1, attempts=2),
            receipt(3, kind="evals", rows=1000, bytes=1_310_400),
            receipt(4, kind="dataset", destination="mcp", rows=0, ok=False, error="no such tool"),
        ):
            append_receipt(outbox, each)
        return ExportResult(
            sent=1050, failed=2, invalid=[InvalidRow(7, "missing_kind", "kind is missing")]
        )

    append_receipt(outbox, receipt(0, destination="of an earlier export"))
    return LlmobsApp(lambda: ExportScreen([outbox], work, ExportResult))


def test_requests_are_listed_with_the_undelivered_first(snap_compare, tmp_path):
    async def look(pilot):
        await User(pilot).sees("4 requests · 1 failed", "1,050 rows sent, 2 failed, 1 invalid.")
        lines = User(pilot).lines
        assert "HTTP 503: [/x] [a:B=c] [b + red" in lines[1]
        assert "no such tool" in lines[2] and "1,000 rows" in lines[3]
        assert "202 in 84 ms (2 attempts), after HTTP 503" in lines[4]
        assert "earlier" not in "".join(lines)

    assert snap_compare(app_with_receipts(tmp_path), terminal_size=(120, 16), run_before=look)


def test_enter_shows_the_rows_and_the_reply(snap_compare, tmp_path):
    async def look(pilot):
        await User(pilot).sees("4 requests", "1 invalid")
        await User(pilot).sees("HTTP 503: [/x] [a:B=c] [b + red")
        await pilot.press("enter")
        await User(pilot).sees("51: span 8812 of trace 6a10", "6a10, [/x] [a:B=c] [b + red")
        assert "may succeed" in User(pilot).text

    assert snap_compare(app_with_receipts(tmp_path), terminal_size=(80, 24), run_before=look)


def test_a_key_retries_the_failed_requests(tmp_path):
    async def steps(user):
        await user.sees("100 rows sent, 50 failed", "1 failed · 50 rows waiting")
        await user.press("r")
        await user.sees("150 rows sent, 0 failed", "3 requests", without=("✗", "retry", "waiting"))
        await user.sees("after HTTP 400")
        await user.press("enter")
        await user.sees("of trace 6a10f3c2, triage", "Failed 20", "HTTP 400")

    with Intake(400) as intake:
        destinations = resolve_destinations([], {"DD_TRACE_AGENT_URL": intake.url})
        source, outbox = write_rows(tmp_path / "rows.jsonl", spans(150)), tmp_path / "outbox"
        job, options = file_job(outbox, source, SPANS, Stamp("desk"), destinations), SendOptions({})
        work, retry = lambda: export_file(job, options), lambda: deliver([job], options)
        use(LlmobsApp(lambda: ExportScreen([outbox], work, retry)), steps)

    assert intake.span_ids == ids_of(spans(150))
