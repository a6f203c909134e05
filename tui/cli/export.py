"""`export`: spans and evaluations from a file to Datadog, through an outbox."""

import os
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.base.redaction import protect_named
from llmobs_tui.tui.cli.output import Command, Exit, output_options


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
    from llmobs_tui.tui.cli.export_output import retry_and_tell

    return retry_and_tell(outbox, timeout_s, discard=discard, headless=headless, as_json=as_json)


def _export_file(kind: str, **options: Any) -> Exit:
    # `--help` loads every command's module, and needs none of the engine.
    from llmobs_tui.tui.cli.export_output import FileExport

    return FileExport(kind, **options).run()
