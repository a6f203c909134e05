"""Records as cases: those of a data set, of promptfoo's tests, or of any other source."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import DataConfig
from llmobs_tui.engine.core.conversation import is_chat
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import Place
from llmobs_tui.engine.core.messages import mapping, tool_definitions
from llmobs_tui.engine.core.values import Fields, Json, as_text
from llmobs_tui.engine.data.columns import (
    MISSING,
    Cells,
    contains,
    decoded,
    id_text,
    lookup,
    lookup_optional,
    no_such_column,
)
from llmobs_tui.engine.data.ids import Ids
from llmobs_tui.engine.data.promptfoo import holds_tests, promptfoo_records
from llmobs_tui.engine.data.records import IN_CONFIG, located, read_records, strict

Finish: TypeAlias = Callable[[Case, Fields], Case]  # takes more from the case's record
_CONVERSATION_IDS = ("conversation_id", "session_id", "thread_id")


def load_cases(
    path: Path,
    data: DataConfig,
    *,
    needs_reference: bool,
    carry: Sequence[str] = (),
    finish: Finish = lambda case, _: case,
) -> list[Case]:
    """The columns in `carry` go to each case's `metadata`, under the names given here."""
    records: Iterable[tuple[Place | str, Fields]]
    if needs_reference and holds_tests(path, data):
        records, data = promptfoo_records(path, data)
    else:
        records = strict(
            read_records(path, [*data.columns, *carry], sheet=data.sheet, key=data.key)
        )
    if cases := cases_from_records(
        records, data, needs_reference=needs_reference, carry=carry, finish=finish
    ):
        return cases
    raise InputError(f"{path} holds no cases.")


def cases_from_records(
    records: Iterable[tuple[Place | str, Fields]],
    data: DataConfig,
    *,
    needs_reference: bool,
    carry: Sequence[str] = (),
    finish: Finish = lambda case, _: case,
) -> list[Case]:
    """Each record comes with where it is, for messages."""
    for column in data.input_columns:
        if contains(column, data.expected):
            raise InputError(
                f'Under [data], the input "{column}" holds the expected output "{data.expected}", '
                "which the app must never receive. Name only the fields that the app should get."
            )
    reader = CaseReader(data, needs_reference=needs_reference, carry=carry)
    cases, conversations = [], []
    for where, record in records:
        cases.append(finish(_as_shown(reader.read(where, record), record, data), record))
        with located(where):
            conversations.append(_conversation_ids(record, cases[-1].input))
    reader.check_columns_were_seen()
    if not any(conversations):
        return cases
    return [
        replace(case, session=name) if data.group else replace(case, group=name)
        for case, name in zip(cases, _joined(conversations), strict=True)
    ]


def _conversation_ids(record: Fields, given: Json) -> list[str]:
    """They may be a part of what the app is given."""
    values = [(name, lookup_optional(record, _path_of(record, name))) for name in _CONVERSATION_IDS]
    inner = ((name, mapping(given).get(name)) for name in _CONVERSATION_IDS)
    values += (each for each in inner if isinstance(each[1], str | int))
    return [f"{name} {text}" for name, value in values if (text := id_text(value))]


def _joined(conversations: list[list[str]]) -> list[str | None]:
    """Cases that share any such id are one group. One that all have, like a project's, is none."""
    common = set(conversations[0]).intersection(*conversations)
    joined: dict[str, str] = {}

    def group_of(name: str) -> str:
        while name in joined:
            name = joined[name]
        return name

    names = [[name for name in each if name not in common] for each in conversations]
    for each in filter(None, names):
        first, *others = sorted(set(map(group_of, each)))
        joined |= dict.fromkeys(others, first)
    return [group_of(each[0]) if each else None for each in names]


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
            for key in ("expected", "id", "group", "scenario")
            if (column := getattr(data, key)) and column != DataConfig.model_fields[key].default
        }
        self._unseen |= {column: None for column in carry if column not in self._unseen}

    def read(self, where: Place | str, record: Fields) -> Case:
        data = self._data
        with located(where):
            if self._unseen:
                self._note_columns(where, record)
            scenario = lookup_optional(record, data.scenario) if data.scenario else None
            scenario = None if scenario is None else as_text(scenario).strip() or None
            is_unwritten = scenario and lookup_optional(record, data.input_columns[0]) is None
            value = [] if is_unwritten else self._input(record)
            expected = lookup_optional(record, data.expected)
            if isinstance(expected, str) and type(record) is Cells:
                expected = expected.strip()
            if expected is None and self._needs_reference:
                raise ValueError(self._why_missing(record, data.expected, "expected"))
            group = _label(record, data.group) if data.group else None
            given = _label(record, data.id)
            metadata = self._metadata(record)
            tools = tool_definitions({"tools": record["tools"]}) if "tools" in record else []
        if given is None:
            name = self._ids.derive(
                where, [value, scenario] if scenario else value, expected, group
            )
        else:
            name = self._ids.claim(given, where)
        return Case(name, value, expected, group, metadata, tools=tools or None, scenario=scenario)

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
            other = ", or give a judge a `rubric` under [scorer]" if key == "expected" else ""
            return no_such_column(column, record, self._setting.format(key)) + other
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
