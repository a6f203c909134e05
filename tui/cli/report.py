"""`llmobs-tui report` and `audit`.

The engine takes a second to import, so it is imported on use, and `audit` paints before that.
"""

import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.core.values import counted, on_one_line
from llmobs_tui.tui.cli.output import (
    Exit,
    opens_screen,
    output_options,
    print_json,
    print_text,
    say,
)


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
    from llmobs_tui.engine.jobs.reporting import report_format, report_writer, save_report
    from llmobs_tui.engine.store.folder import find_run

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


@click.command(epilog="Example: llmobs-tui audit .auto_experiment/census.json --check")
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--check", is_flag=True, help="Print the findings and open no screen.")
@output_options
def audit(path: Path, check: bool, headless: bool, as_json: bool) -> Exit:
    """Open a census.json or a run folder, or check its numbers.

    PATH may be ours or the upstream skill's. It is never written to, and no model, git or account
    is needed. A check exits with 1 when it finds a contradiction.
    """
    if check or not opens_screen(headless, as_json):
        return _print_audit(path, as_json=as_json)
    from llmobs_tui.tui.screens.app import show_when_loaded

    show_when_loaded(path.name, "Reading the run…", partial(load_run, path))
    return Exit.DONE


def load_run(path: Path) -> Callable[[], Any]:
    from llmobs_tui.tui.screens.kinds import screen_of

    return screen_of(path)


def _print_audit(path: Path, *, as_json: bool) -> Exit:
    from llmobs_tui.engine.reports.audit.check import audit_run
    from llmobs_tui.engine.reports.census import bucket_rows

    result = audit_run(path)
    findings, errors = result.findings, len(result.errors)
    # A reviewer's edits are no part of what is checked until the run's owner imports them.
    census = result.view.census(edited=result.view.state.is_ours)
    coverage = census.coverage if census else "no census"
    earlier = result.view.censuses()[:-1]
    rows = bucket_rows([*earlier, census]) if census else []
    if as_json:
        counts = [{"tag": each.tag, "count": each.count} for each in rows if each.count]
        print_json({"coverage": coverage, "buckets": counts, "findings": [*map(asdict, findings)]})
    else:
        tags = (f"{'→'.join(r.steps):>7}  {on_one_line(r.tag)}" for r in rows if any(r.history))
        found = (f"{each.level:<7}  {on_one_line(each.message)}" for each in findings)
        total = f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}."
        parts = [
            "\n".join([f"Census: {census.headline if census else coverage}", *tags]),
            "\n".join(found),
            total,
        ]
        print_text("\n\n".join(filter(None, parts)))
    return Exit.FELL_SHORT if errors else Exit.DONE
