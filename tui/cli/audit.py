"""`llmobs-tui audit`: open a census or a run, or check its numbers."""

from dataclasses import asdict
from pathlib import Path

import click

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.buckets import Census
from llmobs_tui.engine.importers.opening import open_run
from llmobs_tui.engine.results.audit.check import Audit, audit_run
from llmobs_tui.tui.cli.follow import show_run
from llmobs_tui.tui.cli.output import Exit, opens_screen, output_options, print_json, print_text
from llmobs_tui.tui.text.printable import printable


@click.command(epilog="Example: llmobs-tui audit .auto_experiment/census.json --check")
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--check", is_flag=True, help="Print the findings and open no screen.")
@output_options
def audit(path: Path, check: bool, headless: bool, as_json: bool) -> Exit:
    """Open a census.json or a run folder, or check its numbers.

    PATH may be ours or the upstream skill's. It is never written to, and no model, git or account
    is needed. A check exits with 1 when it finds a contradiction.
    """
    if not check and opens_screen(headless, as_json):
        show_run(open_run(path))
        return Exit.DONE

    result = audit_run(path)
    # A reviewer's edits are no part of what is checked until the run's owner imports them.
    census = result.view.census(edited=result.view.state.kind.is_ours)
    (_print_as_json if as_json else _print_as_text)(result, census)
    return Exit.FELL_SHORT if result.errors else Exit.DONE


def _coverage(census: Census | None) -> str:
    return census.coverage if census else "no census"


def _counts(census: Census | None) -> list[tuple[str, int]]:
    return [(each.tag, each.count) for each in census.buckets if each.count] if census else []


def _print_as_json(result: Audit, census: Census | None) -> None:
    print_json(
        {
            "coverage": _coverage(census),
            "buckets": [{"tag": tag, "count": count} for tag, count in _counts(census)],
            "findings": [asdict(finding) for finding in result.findings],
        }
    )


def _print_as_text(result: Audit, census: Census | None) -> None:
    lines = [f"Census: {_coverage(census)}"]
    lines += [f"{count:>7,}  {printable(tag, one_line=True)}" for tag, count in _counts(census)]
    if result.findings:
        lines.append("")
    lines += [
        f"{each.level:<7}  {printable(each.message, one_line=True)}" for each in result.findings
    ]
    errors = len(result.errors)
    lines += [
        "",
        f"{counted(errors, 'error')}, {counted(len(result.findings) - errors, 'warning')}.",
    ]
    print_text("\n".join(lines))
