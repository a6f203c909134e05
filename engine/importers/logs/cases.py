"""Logs as a data set: each conversation is a case, whose input ends at the last user turn."""

from collections.abc import Sequence
from pathlib import Path

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.cases.load import cases_from_records, load_cases
from llmobs_tui.engine.cases.promptfoo import holds_tests
from llmobs_tui.engine.config.experiment import DataConfig
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.importers.logs.options import LogOptions
from llmobs_tui.engine.importers.logs.reading import FORMATS, format_of, read_logs
from llmobs_tui.engine.importers.logs.rows import RESULTS


def load_cases_or_logs(
    path: Path, data: DataConfig, *, needs_reference: bool, carry: Sequence[str] = ()
) -> tuple[list[Case], list[str]]:
    """The cases, and warnings. A file that has the columns of `[data]` is read by those."""
    named = {} if data.id == DataConfig().id else {"id": data.id}
    options = LogOptions(named, sheet=data.sheet, key=data.key)
    if not path.is_dir():
        found = format_of(path, options)
        try:
            cases = load_cases(path, data, needs_reference=needs_reference, carry=carry)
        except InputError:
            if found in (None, RESULTS) or (needs_reference and holds_tests(path, data)):
                raise
        else:
            warning = (
                f"{path} has the columns of [data], so each of its rows is a case. For whole "
                "conversations, use the file that `llmobs-tui import` makes of it."
            )
            return cases, [warning] if found in FORMATS else []
    logs = read_logs([path], options)
    records = (
        (f"{path}, conversation {each.id}", each.metadata | each.to_row())
        for each in logs.conversations()
    )
    data = data.model_copy(update={"id": "id"})
    cases = cases_from_records(records, data, needs_reference=needs_reference, carry=carry)
    return cases, logs.skip_warnings()
