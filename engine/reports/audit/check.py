"""Deriving a run's numbers again from its evidence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import Finding, error, warning
from llmobs_tui.engine.reports.audit.log import check_log
from llmobs_tui.engine.reports.audit.published import Published, check_published
from llmobs_tui.engine.reports.audit.upstream_cases import (
    check_cases,
    check_census,
    check_history_is_backed,
)
from llmobs_tui.engine.reports.audit.upstream_rows import check_final, check_rows
from llmobs_tui.engine.reports.opening import view_of
from llmobs_tui.engine.reports.upstream.documents import locate
from llmobs_tui.engine.reports.upstream.run import UpstreamRun, read_upstream_run
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.outcomes import read_outcomes
from llmobs_tui.engine.store.view import RunView


@dataclass(frozen=True)
class Audit:
    view: RunView
    findings: list[Finding]  # errors first

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]


def check_run(path: Path) -> list[Finding]:
    """Takes what `open_run` takes, and writes nothing."""
    return audit_run(path).findings


def audit_run(path: Path) -> Audit:
    """The findings together with the run as it was when they were made."""
    found = locate(path)
    if RunFolder(found).events.is_file():
        return _audit_ours(RunFolder(found))
    run = read_upstream_run(found)
    return Audit(view_of(run), _ranked(_check_upstream(run)))


def _audit_ours(folder: RunFolder) -> Audit:
    was_live = folder.is_driven()
    files = Published.read(folder.path)
    view = RunView.load(folder)
    try:
        _ = view.state.settings
    except InputError:
        return Audit(view, [error("events.jsonl has no readable settings to check its rows by.")])
    findings = [*check_published(view, files, was_live), *check_log(view), *_check_periods(view)]
    return Audit(view, _ranked(findings))


def _check_periods(view: RunView) -> Iterator[Finding]:
    for tally in view.state.carried.tallies if view.state.carried else ():
        try:
            if tally.of(read_outcomes(view.path, tally), tally.buckets) != tally:
                yield error(f"The counts of {tally.period} are not those of its conversations.")
        except InputError as problem:
            yield error(problem.message)


def _check_upstream(run: UpstreamRun) -> Iterator[Finding]:
    if run.census is not None:
        yield from check_census(run.census)
        yield from check_history_is_backed(run.census)
    else:
        yield warning("There is no census.json, so the failures are not described.")
    if run.config or run.result:
        yield from check_rows(run)
    if run.config:
        yield from check_final(run)
    if not run.is_lone:
        yield from check_cases(run)
        if not run.config:
            yield warning("The folder has no config.json, so it has no iterations to check.")


def _ranked(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda each: (each.level, not each.is_grave))
