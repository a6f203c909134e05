"""Logs as a data set: each conversation is a case, whose input ends at the last user turn."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import DataConfig
from llmobs_tui.engine.core.conversation import INSTRUCTIONS, is_chat
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import is_criterion
from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.data.load import cases_from_records, load_cases
from llmobs_tui.engine.data.logs.format import LogFormat, LogOptions
from llmobs_tui.engine.data.logs.reading import format_of, read_logs, was_imported
from llmobs_tui.engine.data.promptfoo import holds_tests


def load_cases_or_logs(
    path: Path,
    data: DataConfig,
    *,
    needs_reference: bool,
    carry: Sequence[str] = (),
    keep_system: bool = True,
) -> tuple[list[Case], list[str]]:
    """The cases, and warnings. A file that has the columns of `[data]` is read by those.

    For an app that is itself the system prompt, `keep_system` is false, and a logged one makes way.
    """
    named = {} if data.id == DataConfig().id else {"id": data.id}
    options = LogOptions(named, sheet=data.sheet, key=data.key)
    if not path.is_dir():
        found = format_of(path, options)
        try:
            cases = load_cases(path, data, needs_reference=needs_reference, carry=carry)
        except InputError:
            if found is None or (needs_reference and holds_tests(path, data)):
                raise
        else:
            warning = (
                f"{path} has the columns of [data], so each of its rows is a case. For whole "
                "conversations, use the file that `llmobs-tui import` makes of it."
            )
            warnings = [warning] if isinstance(found, LogFormat) else []
            # In a data set that a person wrote, a system message is meant to be sent.
            if keep_system or not _is_from_logs(path, options, cases):
                return cases, warnings
            return _without_system(cases, warnings)
    logs = read_logs([path], options)
    records = (
        (f"{path}, conversation {each.id}", each.metadata | each.to_row())
        for each in logs.conversations()
    )
    data = data.model_copy(update={"id": "id"})
    cases = cases_from_records(records, data, needs_reference=needs_reference, carry=carry)
    warnings = logs.skip_warnings()
    return (cases, warnings) if keep_system else _without_system(cases, warnings)


def _is_from_logs(path: Path, options: LogOptions, cases: list[Case]) -> bool:
    return any(is_criterion(case.expected) for case in cases) or was_imported(path, options)


def _without_system(cases: list[Case], warnings: list[str]) -> tuple[list[Case], list[str]]:
    """Else the old prompt would follow the one under test, and overrule every change to it."""
    kept = [replace(case, input=_after_prompt(case.input)) for case in cases]
    if count := sum(old != new for old, new in zip(cases, kept, strict=True)):
        words = f"In {counted(count, 'case')}, the app's prompt replaces the logged system prompt."
        warnings = [*warnings, words]
    return kept, warnings


def _after_prompt(value: Json) -> Json:
    if not is_chat(value):
        return value
    return list(dropwhile(lambda message: message["role"] in INSTRUCTIONS, value)) or value
