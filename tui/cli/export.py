"""`export`: spans and evaluations from a file to Datadog, through an outbox."""

import json
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path

import click

from llmobs_tui.engine.core.config.experiment import Destination
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import protect_named, redact
from llmobs_tui.engine.core.values import Fields, Json, counted, shorten
from llmobs_tui.engine.datadog.export.batches import EVALS, SPANS, ExportKind, InvalidRow
from llmobs_tui.engine.datadog.export.delivery import (
    ExportResult,
    RequestResult,
    SendOptions,
    deliver,
)
from llmobs_tui.engine.datadog.export.destination import TIMEOUT_S, resolve_destinations, url_of
from llmobs_tui.engine.datadog.export.file_export import export_file, file_job, preview_file
from llmobs_tui.engine.datadog.export.rows import resolve_stamp
from llmobs_tui.engine.datadog.outbox import Stamp, discard_file_exports, waiting_rows
from llmobs_tui.engine.jobs.export import export_problems, export_summary, retry_outbox, retry_run
from llmobs_tui.engine.store.folder import ANY_KIND, home_of, list_runs, make_home
from llmobs_tui.tui.cli.output import (
    Command,
    Exit,
    opens_screen,
    output_options,
    print_document,
    print_text,
    say,
)

_PROGRESS_S = 2.0
_PREVIEW_CHARS = 2000

Work = Callable[[], ExportResult]


@click.group(
    epilog="Example: llmobs-tui export spans spans.jsonl --ml-app desk --site datadoghq.eu"
)
def export() -> None:
    """Send finished spans and evaluations to Datadog LLM Observability."""
    protect_named(os.environ)


def _send_options(command: Command) -> Command:
    outbox = click.option(
        "--outbox",
        type=click.Path(file_okay=False, path_type=Path),
        help="Where undelivered rows wait.  [default: .auto_experiment/outbox]",
    )
    timeout = click.option(
        "--timeout",
        "timeout_s",
        type=float,
        default=TIMEOUT_S,
        metavar="SECONDS",
        show_default=True,
        help="How long an attempt waits for the network.",
    )
    return outbox(timeout(output_options(command)))


def _add_file_command(kind: ExportKind, noun: str, example: str) -> None:
    @export.command(
        kind.name,
        help=f"Send the {noun} in FILE, one JSON object a line. - reads standard input.",
        epilog=f"Example: llmobs-tui export {kind.name} {example}",
    )
    @click.argument(
        "file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
    )
    @click.option("--ml-app", metavar="NAME", help="The app.  [default: DD_LLMOBS_ML_APP]")
    @click.option(
        "--agent-url",
        "agent_urls",
        metavar="URL",
        multiple=True,
        help="An Agent: http://, https:// or unix://. May be repeated.",
    )
    @click.option(
        "--site", help="A Datadog site, such as datadoghq.eu. The key comes from DD_API_KEY."
    )
    @click.option("--dry-run", is_flag=True, help="Check and show the requests; send nothing.")
    @_send_options
    def command(
        file: Path,
        ml_app: str | None,
        agent_urls: Sequence[str | None],
        site: str | None,
        dry_run: bool,
        outbox: Path | None,
        timeout_s: float,
        headless: bool,
        as_json: bool,
    ) -> Exit:
        # Built unchecked, since `resolve_destinations` has the better messages.
        given = [Destination.model_construct(agent_url=u, site=site) for u in agent_urls or [None]]
        destinations = resolve_destinations(given, os.environ)
        stamp = resolve_stamp(ml_app, os.environ)
        with _as_regular_file(file) as source:
            if dry_run:
                return _dry_run(source, kind, stamp, destinations, as_json=as_json)
            outbox = outbox or make_home(Path.cwd()) / "outbox"
            job = file_job(outbox, source, kind, stamp, destinations)
            options = SendOptions(os.environ, timeout_s=timeout_s)
            work = partial(export_file, job, options)
            if source == file and opens_screen(headless, as_json):
                result = _on_screen(work, partial(deliver, [job], options), [outbox], options)
            else:
                result = _headless(work, [outbox], options)
        return _show(result, as_json=as_json)


_add_file_command(SPANS, "spans", "spans.jsonl --ml-app desk --agent-url http://localhost:8126")
_add_file_command(EVALS, "evaluations", "scores.jsonl --ml-app desk --site datadoghq.eu")


@export.command(epilog="Example: llmobs-tui export retry")
@click.option(
    "--discard", is_flag=True, help="Give up on what `export spans` and `export evals` left."
)
@_send_options
def retry(
    discard: bool, outbox: Path | None, timeout_s: float, headless: bool, as_json: bool
) -> Exit:
    """Send again what is still undelivered, from earlier exports and from runs."""
    if outbox is not None and not outbox.is_dir():
        raise InputError(f"There is no outbox at {outbox}.")
    runs = [] if outbox else [run for run in list_runs(Path.cwd(), ANY_KIND) if run.outbox.is_dir()]
    own = outbox or home_of(Path.cwd()) / "outbox"
    if discard:
        rows = discard_file_exports(own)
        if as_json:
            return _show(ExportResult(), as_json=True, discarded=rows)
        print_text(f"Discarded {counted(rows, 'undelivered row')}.")
        return Exit.DONE
    options = SendOptions(os.environ, timeout_s=timeout_s)

    def work() -> ExportResult:
        result = retry_outbox(own, options)
        for run in reversed(runs):
            result.add(retry_run(run, options))
        return result

    outboxes = [own, *(run.outbox for run in runs)]
    if opens_screen(headless, as_json):
        return _show(_on_screen(work, work, outboxes, options), as_json=as_json)
    return _show(_headless(work, outboxes, options), as_json=as_json)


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


def _dry_run(
    source: Path, kind: ExportKind, stamp: Stamp, to: Sequence[Destination], *, as_json: bool
) -> Exit:
    requests, packer = preview_file(source, kind, stamp)
    planned: list[Fields] = []
    first_body = b""
    for request in requests:
        first_body = first_body or request.body
        size = _rows_of(request.lines) | {"bytes": len(request.body)}
        planned += ({"url": url_of(each, kind)} | size for each in to)
    result = ExportResult(invalid=packer.invalid, warnings=packer.warnings())
    if as_json:
        preview = {"requests": planned, "first_body": json.loads(first_body or "null")}
        return _show(result, as_json=True, dry_run=True, valid=packer.rows, **preview)
    for problem in export_problems(result):
        say(problem)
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


def _headless(work: Work, outboxes: Sequence[Path], options: SendOptions) -> ExportResult:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: options.cancel.set())
    with ThreadPoolExecutor(max_workers=1) as thread:
        working = thread.submit(work)
        while wait([working], _PROGRESS_S).not_done:
            waiting = sum(map(waiting_rows, outboxes))
            say(f"{counted(waiting, 'row')} in the outbox…" if waiting else "Checking the rows…")
        return working.result()


def _on_screen(
    work: Work, retry: Work, outboxes: Sequence[Path], options: SendOptions
) -> ExportResult:
    # A headless export should not wait for the screens to load.
    from llmobs_tui.tui.screens.app import LlmobsApp
    from llmobs_tui.tui.screens.export import ExportScreen

    screens: list[ExportScreen] = []

    def first_screen() -> ExportScreen:
        screens.append(ExportScreen(outboxes, work, retry))
        return screens[0]

    try:
        LlmobsApp(first_screen).run()
    finally:
        options.cancel.set()
    return screens[0].wait()


def _show(result: ExportResult, *, as_json: bool, **more_keys: Json) -> Exit:
    if as_json:
        for problem in export_problems(result):
            say(problem)
        # Piece by piece: a large export has tens of thousands of requests.
        encoder = json.JSONEncoder(indent=2, default=_as_object)
        pieces = encoder.iterencode(vars(result) | more_keys)
        while text := "".join(islice(pieces, 10_000)):
            click.echo(redact(text), nl=False)
        click.echo()
    else:
        print_document(export_summary(result))
    if result.failed:
        say("Undelivered rows wait in the outbox. `llmobs-tui export retry` sends them.")
    return Exit.DONE if result.ok else Exit.FELL_SHORT


def _as_object(item: InvalidRow | RequestResult) -> Fields:
    fields = asdict(item)
    return fields if isinstance(item, InvalidRow) else _rows_of(fields.pop("lines")) | fields


def _rows_of(lines: Sequence[int]) -> Fields:
    return {"rows": len(lines), "first_line": lines[0], "last_line": lines[-1]}
