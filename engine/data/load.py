"""Loading cases from a data set, from promptfoo's tests or from logs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import DataConfig
from llmobs_tui.engine.core.conversation import INSTRUCTIONS, is_chat
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import Place
from llmobs_tui.engine.core.label import is_criterion
from llmobs_tui.engine.core.values import Fields, Json, counted
from llmobs_tui.engine.data.columns import (
    MISSING,
    Cells,
    contains,
    decoded,
    lookup,
    lookup_optional,
    no_such_column,
)
from llmobs_tui.engine.data.ids import Ids
from llmobs_tui.engine.data.logs.format import LogFormat, LogOptions
from llmobs_tui.engine.data.logs.reading import format_of, read_logs, was_imported
from llmobs_tui.engine.data.promptfoo import holds_tests, promptfoo_records
from llmobs_tui.engine.data.records import IN_CONFIG, located, read_records, strict


def load_cases_or_logs(
    path: Path,
    data: DataConfig,
    *,
    needs_reference: bool,
    carry: Sequence[str] = (),
    keep_system: bool = True,
) -> tuple[list[Case], list[str]]:
    """The cases, and warnings. A file that has the columns of `[data]` is read by those.

    From logs, each conversation is a case whose input ends at the last user turn. For an app that
    is itself the system prompt, `keep_system` is false, and a logged one is dropped.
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
            is_reviewed = any(is_criterion(case.expected) for case in cases)
            if keep_system or not (is_reviewed or was_imported(path, options)):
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


def _without_system(cases: list[Case], warnings: list[str]) -> tuple[list[Case], list[str]]:
    """A logged prompt would follow the one under test, and overrule every change to it."""
    kept = [replace(case, input=_after_prompt(case.input)) for case in cases]
    if count := sum(old != new for old, new in zip(cases, kept, strict=True)):
        where = f"In {counted(count, 'case')}"
        warnings = [*warnings, f"{where}, the app's prompt replaces the logged system prompt."]
    return kept, warnings


def _after_prompt(value: Json) -> Json:
    if not is_chat(value):
        return value
    return list(dropwhile(lambda message: message["role"] in INSTRUCTIONS, value)) or value


def load_cases(
    path: Path, data: DataConfig, *, needs_reference: bool, carry: Sequence[str] = ()
) -> list[Case]:
    """The columns in `carry` go to each case's `metadata`, under the names given here."""
    records: Iterable[tuple[Place | str, Fields]]
    if needs_reference and holds_tests(path, data):
        records, data = promptfoo_records(path, data)
    else:
        records = strict(
            read_records(path, [*data.columns, *carry], sheet=data.sheet, key=data.key)
        )
    if cases := cases_from_records(records, data, needs_reference=needs_reference, carry=carry):
        return cases
    raise InputError(f"{path} holds no cases.")


def cases_from_records(
    records: Iterable[tuple[Place | str, Fields]],
    data: DataConfig,
    *,
    needs_reference: bool,
    carry: Sequence[str] = (),
) -> list[Case]:
    """Each record comes with where it is, for messages."""
    for column in data.input_columns:
        if contains(column, data.expected):
            raise InputError(
                f'Under [data], the input "{column}" holds the expected output "{data.expected}", '
                "which the app must never receive. Name only the fields that the app should get."
            )
    reader = CaseReader(data, needs_reference=needs_reference, carry=carry)
    cases = [_as_shown(reader.read(where, record), record, data) for where, record in records]
    reader.check_columns_were_seen()
    return cases


def _as_shown(case: Case, record: Fields, data: DataConfig) -> Case:
    """A reference is what its workbook shows. The id comes from what it stores, and so stays."""
    if isinstance(record, Cells) and (shown := lookup_optional(record.shown, data.expected)):
        return replace(case, expected=shown)
    return case


class CaseReader:
    """Reads the records of one data set, and keeps their ids apart."""

    def __init__(
        self,
        data: DataConfig,
        *,
        needs_reference: bool,
        setting: str = IN_CONFIG,
        carry: Sequence[str] = (),
    ):
        self._data = data
        self._needs_reference = needs_reference
        self._setting = setting
        self._carry = carry
        self._ids = Ids()
        self._first: tuple[Place | str, list[str]] | None = None
        # A column that the user named may be empty in some records, but not absent from all.
        self._unseen: dict[str, str | None] = {
            column: setting.format(key)
            for key in ("expected", "id", "group")
            if (column := getattr(data, key)) and column != DataConfig.model_fields[key].default
        }
        self._unseen |= {column: None for column in carry if column not in self._unseen}

    def read(self, where: Place | str, record: Fields) -> Case:
        data = self._data
        with located(where):
            if self._unseen:
                self._note_columns(where, record)
            value = self._input(record)
            expected = lookup_optional(record, data.expected)
            if isinstance(expected, str) and type(record) is Cells:
                expected = expected.strip()
            if expected is None and self._needs_reference:
                raise ValueError(self._why_missing(record, data.expected, "expected"))
            group = _label(record, data.group) if data.group else None
            given = _label(record, data.id)
            metadata = self._metadata(record)
        if given is None:
            derived = self._ids.derive(where, value, expected, group)
            return Case(derived, value, expected, group, metadata)
        return Case(self._ids.claim(given, where), value, expected, group, metadata)

    def check_columns_were_seen(self) -> None:
        if self._first and self._unseen:
            (where, names), (column, setting) = self._first, next(iter(self._unseen.items()))
            raise InputError(f"{where}: {no_such_column(column, names, setting)}.")

    def _metadata(self, record: Fields) -> Fields | None:
        values = ((each, lookup_optional(record, _path_of(record, each))) for each in self._carry)
        return {
            column: value.strip() if isinstance(value, str) else value
            for column, value in values
            if value is not None
        } or None

    def _note_columns(self, where: Place | str, record: Fields) -> None:
        self._first = self._first or (where, list(record))
        self._unseen = {
            column: setting
            for column, setting in self._unseen.items()
            if lookup(record, _path_of(record, column) if setting is None else column) is MISSING
        }

    def _input(self, record: Fields) -> Json:
        columns = self._data.input
        if isinstance(columns, str):
            if (value := lookup_optional(record, columns)) is None:
                raise ValueError(self._why_missing(record, columns, "input"))
            return _chat_or_text(value) if type(record) is Cells else value
        fields = {column: lookup(record, column) for column in columns}
        for column, value in fields.items():
            if value is MISSING:
                raise ValueError(self._why_missing(record, column, "input"))
        return fields

    def _why_missing(self, record: Fields, column: str, key: str) -> str:
        if lookup(record, column) is MISSING:
            return no_such_column(column, record, self._setting.format(key))
        reason = ", and the scorer compares with it" if key == "expected" else ""
        return f'"{column}" is empty{reason}. Fill it in, or remove the row'


def _path_of(record: Fields, carried: str) -> str:
    """Datadog and `import` keep further columns under `metadata`, where a bare name finds them."""
    return f"metadata.{carried}" if lookup(record, carried) is MISSING else carried


def _chat_or_text(cell: Json) -> Json:
    """A table can hold a conversation only as JSON text."""
    return turns if is_chat(turns := decoded(cell)) else cell


def _label(record: Fields, column: str) -> str | None:
    """An id or a group as text, so that 7, 7.0 and "7" are one."""
    value = lookup_optional(record, column)
    if value is None:
        return None
    if isinstance(value, (dict, list)):
        raise ValueError(f'"{column}" must be a text or a number, not a list or an object')
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip() or None
