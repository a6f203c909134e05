"""Running an export while a person or a script watches, and telling what it came to."""

import json
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import islice
from pathlib import Path

import click

from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import Json, counted, shorten
from llmobs_tui.engine.config.datadog import Destination
from llmobs_tui.engine.datadog.export.batches import Kind
from llmobs_tui.engine.datadog.export.delivery import Outcome, Sending
from llmobs_tui.engine.datadog.export.file_export import preview_file
from llmobs_tui.engine.datadog.export.outbox import discard_jobs, waiting_rows
from llmobs_tui.engine.datadog.export.results import InvalidRow, RequestResult
from llmobs_tui.engine.datadog.export.stamp import Stamp
from llmobs_tui.engine.datadog.export.transport import url_of
from llmobs_tui.engine.datadog.export.wording import problems_in_words, totals_in_words
from llmobs_tui.tui.cli.output import Exit, print_text, say

_PROGRESS_S = 2.0
_PREVIEW_CHARS = 2000
_REQUEST_KEYS = (
    *("destination", "rows", "bytes", "status_code", "attempts", "seconds"),
    *("ok", "retriable", "error", "reply", "dropped_io"),
)

Work = Callable[[], Outcome]


def send_and_tell(
    work: Work,
    retry: Work,
    outboxes: Sequence[Path],
    sending: Sending,
    *,
    on_screen: bool,
    as_json: bool,
) -> Exit:
    if on_screen:
        outcome = _on_screen(work, retry, outboxes, sending)
    else:
        outcome = _headless(work, outboxes, sending)
    for problem in problems_in_words(outcome):
        say(problem)
    if outcome.failed:
        say("Undelivered rows wait in the outbox. `llmobs-tui export retry` sends them.")
    if as_json:
        _stream_json(_document(outcome))
    elif outcome == Outcome():
        print_text("Nothing is waiting to be sent.")
    else:
        print_text(totals_in_words(outcome))
    return Exit.DONE if outcome.ok else Exit.FELL_SHORT


def preview_and_tell(
    source: Path, kind: Kind, stamp: Stamp, destinations: Sequence[Destination], *, as_json: bool
) -> Exit:
    requests, packer = preview_file(source, kind, stamp)
    planned: list[dict[str, Json]] = []
    first_body = b""
    for request in requests:
        first_body = first_body or request.body
        size = {"rows": len(request.lines), "bytes": len(request.body)}
        lines = {"first_line": request.lines[0], "last_line": request.lines[-1]}
        planned += ({"url": url_of(each, kind)} | size | lines for each in destinations)
    outcome = Outcome(invalid=packer.invalid, warnings=packer.warnings())
    for problem in problems_in_words(outcome):
        say(problem)
    if as_json:
        preview = {"requests": planned, "first_body": json.loads(first_body or "null")}
        document = _document(outcome) | {"dry_run": True, "valid": packer.rows} | preview
        _stream_json(document)
    else:
        for each in planned:
            line = "POST {url}  lines {first_line}-{last_line}, {rows:,} rows, {bytes:,} bytes"
            print_text(line.format(**each))
        if first_body:
            print_text(f"The first body: {shorten(first_body.decode(), _PREVIEW_CHARS)}")
        print_text(
            f"Dry run: {counted(packer.rows, 'row')} would go in "
            f"{counted(len(planned), 'request')}, {len(packer.invalid):,} invalid."
        )
    return Exit.DONE if outcome.ok else Exit.FELL_SHORT


def discard_and_tell(outbox: Path, *, as_json: bool) -> Exit:
    rows = discard_jobs(outbox)
    if as_json:
        _stream_json(_document(Outcome()) | {"discarded": rows})
    else:
        print_text(f"Discarded {counted(rows, 'undelivered row')}.")
    return Exit.DONE


def _headless(work: Work, outboxes: Sequence[Path], sending: Sending) -> Outcome:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sending.cancel.set())
    with ThreadPoolExecutor(max_workers=1) as thread:
        working = thread.submit(work)
        while wait([working], _PROGRESS_S).not_done:
            waiting = sum(map(waiting_rows, outboxes))
            say(f"{counted(waiting, 'row')} in the outbox…" if waiting else "Checking the rows…")
        return working.result()


def _on_screen(work: Work, retry: Work, outboxes: Sequence[Path], sending: Sending) -> Outcome:
    from llmobs_tui.tui.screens.app import LlmobsApp
    from llmobs_tui.tui.screens.export import ExportScreen

    screens: list[ExportScreen] = []

    def first_screen() -> ExportScreen:
        screens.append(ExportScreen(outboxes, work, retry))
        return screens[0]

    try:
        LlmobsApp(first_screen).run()
    finally:
        sending.cancel.set()
    return screens[0].wait()


def _document(outcome: Outcome) -> dict[str, Json]:
    keys = ("sent", "failed", "invalid", "requests", "warnings", "errors")
    return {key: getattr(outcome, key) for key in keys}


def _stream_json(document: dict[str, Json]) -> None:
    """Piece by piece: a large export has tens of thousands of requests."""
    pieces = json.JSONEncoder(indent=2, default=_as_object).iterencode(document)
    while text := "".join(islice(pieces, 10_000)):
        click.echo(redact(text), nl=False)
    click.echo()


def _as_object(item: InvalidRow | RequestResult) -> dict[str, Json]:
    if isinstance(item, InvalidRow):
        return {"line": item.line, "code": item.code, "reason": item.reason}
    lines = {"first_line": item.lines[0], "last_line": item.lines[-1]} if item.lines else {}
    return {key: getattr(item, key) for key in _REQUEST_KEYS} | lines
