"""Writing the report of any stored job."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TextIO

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.outputs import check_output, files_named_in
from llmobs_tui.engine.jobs.job import job_of
from llmobs_tui.engine.reports.audit.check import audit_run
from llmobs_tui.engine.reports.opening import open_run
from llmobs_tui.engine.reports.report import holds_results, report_text, write_results
from llmobs_tui.engine.reports.upstream.documents import locate

_FORMAT_BY_SUFFIX = {".html": "html", ".htm": "html", ".csv": "csv"}

_MOST_REPORT_BYTES = 1_000_000


def report_format(output: Path | None) -> str:
    return _FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", "md")


def report_writer(run: Path, kind: str) -> Callable[[TextIO], object]:
    """Reads the run now, so that one which cannot be read leaves the output file as it was."""
    if kind == "csv":
        view = open_run(run)
        view.refresh()
        return partial(write_results, view)
    audit = audit_run(run)
    text = report_text(audit.view, job_of(audit.view).summary(audit.view), audit.findings, kind)
    return lambda file: file.write(text)


def save_report(run: Path, output: Path, kind: str) -> None:
    write = report_writer(run, kind)
    (view := open_run(run)).refresh()
    config = Path(view.state.created.config_path or ".")
    named = files_named_in(view.state.config, config.parent)
    check_report_path(output, [locate(run), config, *named])
    # Without a byte-order mark, Excel reads a CSV in the system's own encoding.
    encoding = "utf-8-sig" if kind == "csv" else "utf-8"
    try:
        file = output.open("w", encoding=encoding, newline="")
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror}.") from None
    with file:
        write(file)


def check_report_path(output: Path, inputs: Iterable[Path]) -> None:
    check_output(output, inputs, _is_report)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_MOST_REPORT_BYTES)
    return holds_results(path) or b">Provenance<" in start
