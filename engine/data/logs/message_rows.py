"""Tables with one message a row, as an app's database keeps them."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from llmobs_tui.engine.core.conversation import Conversation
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
from llmobs_tui.engine.data.logs.rows import CONVERSATION_IDS, conversation_id, time_of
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
_PLACES = ["message_index", "turn_index", "sequence", "seq", "position", "index", "turn", "order"]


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
    records = _in_order(records)
    scores = options.tried["score"]
    taken = {plain_name(column) for column in (*CONVERSATION_IDS, *scores)}
    metadata: Fields = {}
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
    given = (
        [SourceScore(scores[0], cell_of(record, scores)) for record in records] if scores else []
    )
    conversation = Conversation(name, messages, metadata=metadata | tokens)
    given = [each for each in given if each.value is not None]
    return with_scores(conversation, given, scores[0] if scores else "")


def _in_order(records: list[Fields]) -> list[Fields]:
    """By their numbers or times where all have one, and once each where exports overlap."""
    numbers = [to_str(cell_of(record, _PLACES)).removesuffix(".0") for record in records]
    are_numbered = all(number.isdecimal() and len(number) < 19 for number in numbers)
    times = [time_of(record) for record in records]
    if not (are_numbered or all(times)):
        return records
    keys = [
        (time if all(times) else 0, int(number) if are_numbered else 0)
        for time, number in zip(times, numbers, strict=True)
    ]
    if are_numbered and len(set(numbers)) == len(numbers):
        keys = [(0, number) for _, number in keys]
    rows = list({as_text(r): (key, r) for key, r in zip(keys, records, strict=True)}.values())
    # Where the newest comes first, so does an answer that has the time of its question.
    is_reversed = rows[0][0] > rows[-1][0]
    return [r for _, r in sorted(rows[::-1] if is_reversed else rows, key=lambda row: row[0])]


FORMAT = LogFormat("message-rows", "one message per row", _recognises, _read)
