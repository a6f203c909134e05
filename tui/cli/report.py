"""`llmobs-tui report`: a run as Markdown, as one HTML page, or as CSV."""

import sys
from collections.abc import Callable
from functools import partial
from io import StringIO
from pathlib import Path
from typing import TextIO

import click

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.tui.cli.output import output_options, print_json, say

_FORMAT_BY_SUFFIX = {".html": "html", ".htm": "html", ".csv": "csv"}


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
    from llmobs_tui.engine.importers.upstream.documents import locate
    from llmobs_tui.engine.store.folder import find_run

    kind = kind or _FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", "md")
    source = locate(run or find_run(None, Path.cwd()).path)
    write = _writer(source, kind)
    if output is not None:
        _refuse_to_overwrite(source, output)
        # Without a byte-order mark, Excel reads a CSV in the system's own encoding.
        with _create(output, "utf-8-sig" if kind == "csv" else "utf-8") as file:
            write(file)
        say(f"Wrote {output}")
        if as_json:
            print_json({"format": kind, "path": str(output)})
    elif as_json:
        write(text := StringIO())
        print_json({"format": kind, "text": text.getvalue()})
    else:
        with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as file:
            write(file)


def _writer(path: Path, kind: str) -> Callable[[TextIO], object]:
    """Reads the run now, so that one which cannot be read leaves the output file as it was."""
    if kind == "csv":
        from llmobs_tui.engine.importers.opening import open_run
        from llmobs_tui.engine.results.report.results_csv import write_results

        view = open_run(path)
        view.refresh()
        return partial(write_results, view)

    from llmobs_tui.engine.results.audit.check import audit_run
    from llmobs_tui.engine.results.report.content import report_of
    from llmobs_tui.engine.results.report.rendering import as_html, as_markdown

    audit = audit_run(path)
    text = (as_html if kind == "html" else as_markdown)(report_of(audit.view, audit.findings))
    return lambda file: file.write(text)


def _refuse_to_overwrite(source: Path, output: Path) -> None:
    source, target = source.resolve(), output.resolve()
    is_run_file = target.parent == source and target.suffix in (".json", ".jsonl")
    if target.exists() and (target == source or is_run_file):
        raise InputError(f"{output} is part of what the report is made from. Name another file.")


def _create(path: Path, encoding: str) -> TextIO:
    try:
        return path.open("w", encoding=encoding, newline="")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
