"""`export`: spans and evaluations from a file to Datadog, through an outbox."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.redaction import protect_named
from llmobs_tui.tui.cli.output import Command, Exit, opens_screen, output_options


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
    return _FileExport("spans", **options).run()


@export.command(
    epilog="Example: llmobs-tui export evals scores.jsonl --ml-app desk --site datadoghq.eu"
)
@_file_options
def evals(**options: Any) -> Exit:
    """Send the evaluations in FILE, one JSON object a line. - reads standard input."""
    return _FileExport("evals", **options).run()


@export.command(epilog="Example: llmobs-tui export retry")
@click.option(
    "--discard", is_flag=True, help="Give up on what `export spans` and `export evals` left."
)
@_sending_options
def retry(
    discard: bool, outbox: Path | None, timeout_s: float, headless: bool, as_json: bool
) -> Exit:
    """Send again what is still undelivered, from earlier exports and from runs."""
    from llmobs_tui.engine.datadog.export.delivery import Outcome, Sending
    from llmobs_tui.engine.datadog.export.retry import retry_outbox, retry_run
    from llmobs_tui.engine.store.folder import home_of, list_runs
    from llmobs_tui.tui.cli.export_output import discard_and_tell, send_and_tell

    if outbox is not None and not outbox.is_dir():
        raise InputError(f"There is no outbox at {outbox}.")
    runs = [] if outbox else [run for run in list_runs(Path.cwd()) if run.outbox.is_dir()]
    own = outbox or home_of(Path.cwd()) / "outbox"
    if discard:
        return discard_and_tell(own, as_json=as_json)
    sending = Sending(os.environ, timeout_s=timeout_s)

    def work() -> Outcome:
        outcome = retry_outbox(own, sending)
        for run in reversed(runs):
            outcome.add(retry_run(run, sending))
        return outcome

    outboxes = [own, *(run.outbox for run in runs)]
    on_screen = opens_screen(headless, as_json)
    return send_and_tell(work, work, outboxes, sending, on_screen=on_screen, as_json=as_json)


@dataclass(frozen=True)
class _FileExport:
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
        from llmobs_tui.engine.config.datadog import Destination
        from llmobs_tui.engine.datadog.export.batches import KINDS
        from llmobs_tui.engine.datadog.export.delivery import Sending, deliver
        from llmobs_tui.engine.datadog.export.destination import resolve_destinations
        from llmobs_tui.engine.datadog.export.file_export import export_file, file_job
        from llmobs_tui.engine.datadog.export.stamp import resolve_stamp
        from llmobs_tui.engine.store.folder import make_home
        from llmobs_tui.tui.cli.export_output import preview_and_tell, send_and_tell

        urls: list[str | None] = [*self.agent_urls] or [None]
        # Built unchecked, since `resolve_destinations` words each fault for a person.
        given = [Destination.model_construct(agent_url=url, site=self.site) for url in urls]
        destinations = resolve_destinations(given, os.environ)
        kind, stamp = KINDS[self.kind], resolve_stamp(self.ml_app, os.environ)
        with _as_regular_file(self.file) as source:
            if self.dry_run:
                return preview_and_tell(source, kind, stamp, destinations, as_json=self.as_json)
            outbox = self.outbox or make_home(Path.cwd()) / "outbox"
            job = file_job(outbox, source, kind, stamp, destinations)
            sending = Sending(os.environ, timeout_s=self.timeout_s)
            return send_and_tell(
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
