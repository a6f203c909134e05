"""`llmobs-tui report`: a run as Markdown, as one HTML page, or as CSV."""

import sys
from io import StringIO
from pathlib import Path

import click

from llmobs_tui.engine.jobs.stored import report_format, report_writer, save_report
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.tui.cli.output import output_options, print_json, say


@click.command(epilog="Example: llmobs-tui report --format html -o report.html")
@click.argument("run", required=False, type=click.Path(path_type=Path))
@click.option(
    "--format",
    "kind",
    type=click.Choice(["md", "html", "csv"], case_sensitive=False),
    help="Default: by the name of the output file, or else md.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write. Default: standard output.",
)
@output_options
def report(
    run: Path | None, kind: str | None, output: Path | None, headless: bool, as_json: bool
) -> None:
    """Write a report to share.

    md fits a pull request, html is one self-contained page, and csv has every result. RUN is a
    run's id or folder, or anything that `audit` opens. Default: the newest run.
    """
    kind = kind or report_format(output)
    source = run or find_run(None, Path.cwd(), of_any_kind=True).path
    if output is not None:
        save_report(source, output, kind)
        say(f"Wrote {output}")
        if as_json:
            print_json({"format": kind, "path": str(output)})
    elif as_json:
        report_writer(source, kind)(text := StringIO())
        print_json({"format": kind, "text": text.getvalue()})
    else:
        with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as file:
            report_writer(source, kind)(file)
