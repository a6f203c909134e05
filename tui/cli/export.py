"""`export`: spans and evaluations from a file to Datadog, through an outbox."""

import json
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.core.config.datadog import Destination
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import protect_named, redact
from llmobs_tui.engine.core.values import Json, counted, shorten
from llmobs_tui.engine.datadog.export.batches import KINDS, ExportKind, InvalidRow
from llmobs_tui.engine.datadog.export.delivery import DeliveryResult, Sending, deliver
from llmobs_tui.engine.datadog.export.destination import resolve_destinations, url_of
from llmobs_tui.engine.datadog.export.dispatch import RequestResult
from llmobs_tui.engine.datadog.export.file_export import export_file, file_job, preview_file
from llmobs_tui.engine.datadog.export.rows import resolve_stamp
from llmobs_tui.engine.datadog.outbox import Stamp, discard_jobs, waiting_rows
from llmobs_tui.engine.jobs.export import retry_outbox, retry_run
from llmobs_tui.engine.reports.exports import problems_in_words, totals_in_words
from llmobs_tui.engine.store.folder import home_of, list_runs, make_home
from llmobs_tui.tui.cli.output import Command, Exit, opens_screen, output_options, print_text, say

_PROGRESS_S = 2.0
_PREVIEW_CHARS = 2000
_REQUEST_KEYS = (
    *("destination", "rows", "bytes", "status_code", "attempts", "seconds"),
    *("ok", "retriable", "error", "reply", "dropped_io"),
)

Work = Callable[[], DeliveryResult]


@dataclass(frozen=True)
class FileExport:
    kind: str
    file: Path
    ml_app: str | None
    agent_urls: Sequence[str]
    site: str | None
    dry_run: bool
    outbox: Path | None
    timeout_s: float
    headless: bool
    as_json: bool

    def run(self) -> Exit:
        urls: list[str | None] = [*self.agent_urls] or [None]
        # Built unchecked, since `resolve_destinations` words each fault for a person.
        given = [Destination.model_construct(agent_url=url, site=self.site) for url in urls]
        destinations = resolve_destinations(given, os.environ)
        kind, stamp = KINDS[self.kind], resolve_stamp(self.ml_app, os.environ)
        with _as_regular_file(self.file) as source:
            if self.dry_run:
                return _preview_and_tell(source, kind, stamp, destinations, as_json=self.as_json)
            outbox = self.outbox or make_home(Path.cwd()) / "outbox"
            job = file_job(outbox, source, kind, stamp, destinations)
            sending = Sending(os.environ, timeout_s=self.timeout_s)
            return _send_and_tell(
                lambda: export_file(job, sending),
                lambda: deliver([job], sending),
                [outbox],
                sending,
                on_screen=source == self.file and opens_screen(self.headless, self.as_json),
                as_json=self.as_json,
            )


@contextmanager
def _as_regular_file(path: Path) -> Iterator[Path]:
    """A pipe can be read only once, and a file is read for its encoding before its rows."""
    if str(path) != "-" and path.is_file():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input.jsonl")
        with click.open_file(str(path), "rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield copy


def retry_and_tell(
    outbox: Path | None, timeout_s: float, *, discard: bool, headless: bool, as_json: bool
) -> Exit:
    if outbox is not None and not outbox.is_dir():
        raise InputError(f"There is no outbox at {outbox}.")
    runs = [] if outbox else [run for run in list_runs(Path.cwd()) if run.outbox.is_dir()]
    own = outbox or home_of(Path.cwd()) / "outbox"
    if discard:
        return _discard_and_tell(own, as_json=as_json)
    sending = Sending(os.environ, timeout_s=timeout_s)

    def work() -> DeliveryResult:
        result = retry_outbox(own, sending)
        for run in reversed(runs):
            result.add(retry_run(run, sending))
        return result

    outboxes = [own, *(run.outbox for run in runs)]
    on_screen = opens_screen(headless, as_json)
    return _send_and_tell(work, work, outboxes, sending, on_screen=on_screen, as_json=as_json)


def _send_and_tell(
    work: Work,
    retry: Work,
    outboxes: Sequence[Path],
    sending: Sending,
    *,
    on_screen: bool,
    as_json: bool,
) -> Exit:
    if on_screen:
        result = _on_screen(work, retry, outboxes, sending)
    else:
        result = _headless(work, outboxes, sending)
    for problem in problems_in_words(result):
        say(problem)
    if result.failed:
        say("Undelivered rows wait in the outbox. `llmobs-tui export retry` sends them.")
    if as_json:
        _stream_json(_document(result))
    elif result == DeliveryResult():
        print_text("Nothing is waiting to be sent.")
    else:
        print_text(totals_in_words(result))
    return Exit.DONE if result.ok else Exit.FELL_SHORT


def _preview_and_tell(
    source: Path,
    kind: ExportKind,
    stamp: Stamp,
    destinations: Sequence[Destination],
    *,
    as_json: bool,
) -> Exit:
    requests, packer = preview_file(source, kind, stamp)
    planned: list[dict[str, Json]] = []
    first_body = b""
    for request in requests:
        first_body = first_body or request.body
        size = {"rows": len(request.lines), "bytes": len(request.body)}
        lines = {"first_line": request.lines[0], "last_line": request.lines[-1]}
        planned += ({"url": url_of(each, kind)} | size | lines for each in destinations)
    result = DeliveryResult(invalid=packer.invalid, warnings=packer.warnings())
    for problem in problems_in_words(result):
        say(problem)
    if as_json:
        preview = {"requests": planned, "first_body": json.loads(first_body or "null")}
        document = _document(result) | {"dry_run": True, "valid": packer.rows} | preview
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
    return Exit.DONE if result.ok else Exit.FELL_SHORT


def _discard_and_tell(outbox: Path, *, as_json: bool) -> Exit:
    rows = discard_jobs(outbox)
    if as_json:
        _stream_json(_document(DeliveryResult()) | {"discarded": rows})
    else:
        print_text(f"Discarded {counted(rows, 'undelivered row')}.")
    return Exit.DONE


def _headless(work: Work, outboxes: Sequence[Path], sending: Sending) -> DeliveryResult:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sending.cancel.set())
    with ThreadPoolExecutor(max_workers=1) as thread:
        working = thread.submit(work)
        while wait([working], _PROGRESS_S).not_done:
            waiting = sum(map(waiting_rows, outboxes))
            say(f"{counted(waiting, 'row')} in the outbox…" if waiting else "Checking the rows…")
        return working.result()


def _on_screen(
    work: Work, retry: Work, outboxes: Sequence[Path], sending: Sending
) -> DeliveryResult:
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


def _document(result: DeliveryResult) -> dict[str, Json]:
    keys = ("sent", "failed", "invalid", "requests", "warnings", "errors")
    return {key: getattr(result, key) for key in keys}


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


@click.group(
    epilog="Example: llmobs-tui export spans spans.jsonl --ml-app desk --site datadoghq.eu"
)
def export() -> None:
    """Send finished spans and evaluations to Datadog LLM Observability."""
    protect_named(os.environ)


def _sending_options(command: Command) -> Command:
    outbox = click.option(
        "--outbox",
        type=click.Path(file_okay=False, path_type=Path),
        help="Where undelivered rows wait.  [default: .auto_experiment/outbox]",
    )
    timeout = click.option(
        "--timeout",
        "timeout_s",
        type=float,
        default=5.0,
        metavar="SECONDS",
        show_default=True,
        help="How long an attempt waits for the network.",
    )
    return outbox(timeout(output_options(command)))


def _file_options(command: Command) -> Command:
    options = [
        click.argument(
            "file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
        ),
        click.option("--ml-app", metavar="NAME", help="The app.  [default: DD_LLMOBS_ML_APP]"),
        click.option(
            "--agent-url",
            "agent_urls",
            metavar="URL",
            multiple=True,
            help="An Agent: http://, https:// or unix://. May be repeated.",
        ),
        click.option(
            "--site", help="A Datadog site, such as datadoghq.eu. The key comes from DD_API_KEY."
        ),
        click.option("--dry-run", is_flag=True, help="Check and show the requests; send nothing."),
    ]
    command = _sending_options(command)
    for option in reversed(options):
        command = option(command)
    return command


@export.command(
    epilog="Example: llmobs-tui export spans spans.jsonl --ml-app desk "
    "--agent-url http://localhost:8126"
)
@_file_options
def spans(**options: Any) -> Exit:
    """Send the spans in FILE, one JSON object a line. - reads standard input."""
    return _export_file("spans", **options)


@export.command(
    epilog="Example: llmobs-tui export evals scores.jsonl --ml-app desk --site datadoghq.eu"
)
@_file_options
def evals(**options: Any) -> Exit:
    """Send the evaluations in FILE, one JSON object a line. - reads standard input."""
    return _export_file("evals", **options)


@export.command(epilog="Example: llmobs-tui export retry")
@click.option(
    "--discard", is_flag=True, help="Give up on what `export spans` and `export evals` left."
)
@_sending_options
def retry(
    discard: bool, outbox: Path | None, timeout_s: float, headless: bool, as_json: bool
) -> Exit:
    """Send again what is still undelivered, from earlier exports and from runs."""
    return retry_and_tell(outbox, timeout_s, discard=discard, headless=headless, as_json=as_json)


def _export_file(kind: str, **options: Any) -> Exit:
    return FileExport(kind, **options).run()
