"""What a person does with a stored run as a whole: open it, report on it, delete it."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TextIO

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.datadog.outbox import waiting_rows
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports import scorecard_text
from llmobs_tui.engine.reports.audit.check import audit_run
from llmobs_tui.engine.reports.index import RunSummary
from llmobs_tui.engine.reports.opening import open_run
from llmobs_tui.engine.reports.report.content import report_of
from llmobs_tui.engine.reports.report.rendering import as_html, as_markdown
from llmobs_tui.engine.reports.report.results_csv import write_results
from llmobs_tui.engine.reports.scorecard import Scorecard
from llmobs_tui.engine.reports.upstream.documents import locate

_FORMAT_BY_SUFFIX = {".html": "html", ".htm": "html", ".csv": "csv"}


def open_session(path: Path) -> RunSession:
    """Of anything that `audit` opens."""
    return RunSession(open_run(path))


def report_format(output: Path | None) -> str:
    return _FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", "md")


def report_writer(run: Path, kind: str) -> Callable[[TextIO], object]:
    """Reads the run now, so that one which cannot be read leaves the output file as it was."""
    if kind == "csv":
        view = open_run(run)
        view.refresh()
        return partial(write_results, view)
    audit = audit_run(run)
    if kind == "md" and audit.view.state.has_scorecard:
        text = scorecard_text.as_markdown(Scorecard(audit.view))
    else:
        report = report_of(audit.view, audit.findings, ranks_by_metric=kind == "html")
        text = (as_html if kind == "html" else as_markdown)(report)
    return lambda file: file.write(text)


def save_report(run: Path, output: Path, kind: str) -> None:
    write = report_writer(run, kind)
    source, target = locate(run).resolve(), output.resolve()
    is_run_file = target.parent == source and target.suffix in (".json", ".jsonl")
    if target.exists() and (target == source or is_run_file):
        raise InputError(f"{output} is part of what the report is made from. Name another file.")
    # Without a byte-order mark, Excel reads a CSV in the system's own encoding.
    encoding = "utf-8-sig" if kind == "csv" else "utf-8"
    try:
        file = output.open("w", encoding=encoding, newline="")
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror}.") from None
    with file:
        write(file)


def deletion_in_words(run: RunSummary) -> list[str]:
    """What would be lost, and what stays. Raises `InputError` for a run that is going on."""
    if run.folder.is_driven():
        raise _going_on(run)
    if run.review:
        return [f"It only leaves this list. The labels stay in {run.review.label_file}"]
    said = ["Its folder goes for good, with every output, score, description and note in it."]
    if waiting := waiting_rows(run.folder.outbox):
        said.append(f"{counted(waiting, 'row')} still to be sent to Datadog will be lost.")
    if run.branch:
        said.append(f"Its branch stays in git. To remove it too:\ngit branch -D {run.branch}")
    return said


def delete_run(run: RunSummary) -> None:
    """Holds the driver's lock meanwhile, so that a run which has just been resumed is refused."""
    try:
        with run.folder.driving():
            shutil.rmtree(run.folder.path)
    except InputError:
        raise _going_on(run) from None
    except OSError as error:
        raise InputError(f"{run.folder.path} cannot be deleted: {error}") from error


def _going_on(run: RunSummary) -> InputError:
    return InputError(f"This {run.noun} is going on. Stop it before you delete it.")
