"""Tables with one message a row, as an app's database keeps them."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from llmobs_tui.engine.core.conversation import DOUBTS, Conversation
from llmobs_tui.engine.core.messages import (
    at,
    chat_messages,
    has_known_role,
    payload,
    reply_messages,
    to_str,
    tokens_in,
)
from llmobs_tui.engine.core.values import Fields, Json, as_text
from llmobs_tui.engine.data.columns import Cells, cell_of, id_text, plain_name
from llmobs_tui.engine.data.logs.format import Context, Line, LogFormat, LogOptions
from llmobs_tui.engine.data.logs.rows import CONVERSATION_IDS, TIMES, conversation_id, time_of
from llmobs_tui.engine.data.logs.spans import SourceScore, with_scores

HEADINGS = ("role", "content", "conversation_id")  # by which such a table's header is known
_SPEAKERS = ("role", "speaker", "sender", "from", "author")
_TEXTS = ("content", "parts", "text", "message", "value")
_OF_A_MESSAGE = (
    *(*_SPEAKERS, *_TEXTS, "type", "id", "name", "reasoning", "reasoning_content", "summary"),
    *("tool_calls", "tool_call_id", "tool_name", "call_id", "arguments"),
    *("output", "error", "is_error", "status"),
)
_NAMES = {plain_name(name): name for name in _OF_A_MESSAGE} | {
    **dict.fromkeys(("body", "utterance", "messagetext", "messagecontent"), "text"),
    **dict.fromkeys(("sendertype", "senderrole", "authorrole", "messagerole"), "role"),
    **dict.fromkeys(("messagedata", "messagejson"), "message"),
}
_MAY_BE_CONTENT = re.compile("tool|function|attachment|image", re.IGNORECASE)
_OF_A_RESULT = {"messages", "input", "output", "response", "expectedoutput"}
_PLACES = ["message_index", "turn_index", "sequence", "seq", "position", "turn"]
_NO_TIMES = "Not all of its times can be read (as 2026-03-02 10:00:00), so it has the file's order."
_BRANCHES = "Several messages have one parent, and the user may have seen only one of them."
_SAME_TIME = "Its first messages have the same time, so they have the file's order."


@lru_cache(maxsize=256)
def _columns(names: tuple[str, ...]) -> dict[str, str]:
    """The key of a message that each column stands for, or none where it is no such table."""
    plain = {name: plain_name(name) for name in names}
    if _OF_A_RESULT & {*plain.values()} and not {"callid", "toolcallid"} & {*plain.values()}:
        return {}
    others = {name: name for name in names if _MAY_BE_CONTENT.search(name)}
    return others | {name: _NAMES[each] for name, each in plain.items() if each in _NAMES}


def _message(record: Fields) -> Fields:
    if type(record) is not Cells and to_str(record.get("type")).endswith("_call"):
        return record  # each of a provider's own tools has fields of its own
    fields = {key: record[name] for name, key in _columns(tuple(record)).items()}
    if type(record) is Cells:
        fields = {key: _decoded(key, cell) for key, cell in fields.items()}
    if "parts" in fields:
        fields["parts"] = payload(fields["parts"])
    inner = payload(fields.get("message"))
    return inner if has_known_role(inner) else fields


def _decoded(key: str, cell: str) -> Json:
    """What someone said stays text, even where it is JSON."""
    if key == "is_error":
        return cell.strip().lower() in ("true", "1", "yes")
    if cell.strip() == "" or (
        key not in _TEXTS and cell.strip().lower() in ("null", "nan", "none")
    ):
        return None
    value = payload(cell)
    is_list = isinstance(value, list) and len(value) > 0
    is_parts = is_list and (all(at(each, "type") for each in value) or reply_messages(value))
    return value if is_parts or key not in (*_TEXTS, "arguments", "output") else cell


def _recognises(record: Fields) -> bool:
    message = _message(record)
    has_text = not message.keys().isdisjoint((*_TEXTS, "tool_calls", "data", "kwargs", "call_id"))
    if conversation_id(record) and has_text and not message.keys().isdisjoint(_SPEAKERS):
        return True
    # With nothing to join them by, rows of a `text` and an `author` are likelier to be cases.
    is_plain = conversation_id(record) or "role" in message or "content" in message
    is_item = "call_id" in message or to_str(message.get("type")).endswith(("reasoning", "_call"))
    return bool(is_item or (is_plain and has_text)) and has_known_role(message)


def _read(record: Fields, context: Context) -> Iterator[Line]:
    named = context.options.columns.get("id")
    name = id_text(cell_of(record, [named])) if named else conversation_id(record)
    if not name and (named or _has_id_column(record)):
        raise ValueError("this message names no conversation")
    if not name and (ids := [key for key in record if _may_name_one(key)]):
        context.notes[
            f"{context.file} is read as one conversation. If a column such as {ids[0]} tells "
            "several apart, name it with --id."
        ] = None
    yield Line(name or context.file.name, record, _join, "" if name else str(context.file))


def _has_id_column(record: Fields) -> bool:
    return not {*map(plain_name, record)}.isdisjoint(map(plain_name, CONVERSATION_IDS))


def _may_name_one(column: str) -> bool:
    return plain_name(column).endswith("id") and plain_name(column) not in _NAMES


def _join(name: str, records: list[Fields], options: LogOptions) -> Conversation:
    records, doubt = _in_order(records)
    parents = Counter(
        id_text(cell_of(each, ["parent_id", "parent_message_id"])) for each in records
    )
    if any(name and count > 1 for name, count in parents.items()):
        doubt = doubt or _BRANCHES
    scores = options.tried["score"]
    taken = {plain_name(column) for column in (*CONVERSATION_IDS, *scores)}
    metadata: Fields = {DOUBTS: [doubt]} if doubt else {}
    tokens: Counter[str] = Counter()
    for record in reversed(records):  # so that the first value of each further column stays
        columns = _columns(tuple(record))
        metadata |= {
            key: value
            for key, value in record.items()
            if key not in columns and plain_name(key) not in taken
            if isinstance(value, str | int | float) and value != ""
        }
        tokens.update(tokens_in({key.lower(): value for key, value in record.items()}))
    messages = chat_messages([_message(record) for record in records])
    conversation = Conversation(name, messages, metadata=metadata | tokens)
    cells = (cell_of(record, scores) for record in records)
    given = [SourceScore(scores[0], cell) for cell in cells if cell is not None]
    return with_scores(conversation, given, scores[0] if scores else "")


def _in_order(records: list[Fields]) -> tuple[list[Fields], str | None]:
    """By their places or times, and once each where exports overlap. With any doubt of it."""
    places, times = _numbers(records, _PLACES), [time_of(record) for record in records]
    ids = _numbers(records, ["message_id", "id"])
    if not (places or all(times)):
        if ids and ids == sorted(set(ids), reverse=True):
            return records[::-1], None
        given = (cell_of(record, TIMES) for record in records)
        is_timed = len(records) > 1 and any(given)
        return records, _NO_TIMES if is_timed else None
    # An answer often has the time, or the turn, of its question.
    columns = [times if all(times) else None, places, ids]
    if places and len(set(places)) == len(places):
        columns = [places]
    keys = zip(*filter(None, columns), strict=True)
    rows = list({as_text(r): (key, r) for key, r in zip(keys, records, strict=True)}.values())
    is_newest_first = rows[0][0] > rows[-1][0]
    rows = sorted(rows[::-1] if is_newest_first else rows, key=lambda row: row[0])
    is_tied = len(rows) > 1 and rows[0][0] == rows[1][0]
    first = chat_messages([_message(rows[0][1])])
    is_odd = is_tied and any(each["role"] == "assistant" for each in first)
    return [record for _, record in rows], _SAME_TIME if is_odd else None


def _numbers(records: list[Fields], columns: list[str]) -> list[int] | None:
    cells = [id_text(cell_of(record, columns)).removesuffix(".0") for record in records]
    return list(map(int, cells)) if all(c.isdecimal() and len(c) < 20 for c in cells) else None


FORMAT = LogFormat("message-rows", "one message per row", _recognises, _read)
