"""One conversation a row: message logs, results files, our own rows, and any table with a chat."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    Conversation,
    Message,
    ends_in_answer,
    text_of,
    unread_message,
    words_of,
)
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.messages import (
    at,
    chat_messages,
    choices_in,
    first_of,
    items_of,
    looks_like_chat,
    mapping,
    objects,
    payload,
    reply_messages,
    request_messages,
    text_message,
    to_str,
    tokens_in,
    tool_definitions,
    with_instructions,
)
from llmobs_tui.engine.core.values import Fields, Json, as_text, listed, shorten
from llmobs_tui.engine.data.columns import (
    MISSING,
    Cells,
    cell_of,
    id_text,
    lookup,
    lookup_optional,
    no_such_column,
    plain_name,
    score_of,
)
from llmobs_tui.engine.data.ids import Ids
from llmobs_tui.engine.data.logs.format import LogOptions
from llmobs_tui.engine.data.logs.spans import nanoseconds
from llmobs_tui.engine.data.records import FLAG

IMPORTED, RESULTS = "llmobs-tui", "results"

_OWN_KEYS = frozenset(("id", "input", "trace", "output", "error", "score"))
CONVERSATION_IDS = (
    *("conversation_id", "session_id", "thread_id", "custom_id"),
    *("chat_id", "conv_id", "dialogue_id", "dialog_id"),
)
TIMES = (
    *("start_time", "timestamp", "created_at", "created", "sent_at", "time", "ts", "datetime"),
    *("inserted_at", "received_at", "logged_at", "created_on", "create_time", "date"),
)
_PROMPTS = ("system", "instructions", "system_prompt", "system_instruction")
_HISTORIES = ("history", "chathistory", "conversationhistory", "messagehistory")
_TEXTS = (
    "output_text",
    "content",
    "text",
    "completion",
    "answer",
    "response",
    "output",
    "result",
    "generation",
)
_HOLD_USAGE = ("usage", "usage_metadata", "usageMetadata", "response_metadata", "kwargs", "data")
OF_A_REPLY = ("usage", "model", "object", "finish_reason", "stop_reason")
_PARENTS = ("parent_span_id", "span_parents", "parent_id", "parent_observation_id", "parent_run_id")
_STEPS = ("tool", "TOOL", "retriever", "RETRIEVER", "retrieval", "embedding")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking")


class SeveralConversations(Exception):
    """A list of messages turned out to be an export of a table, with one message a row."""

    def __init__(self, rows: list[Fields]) -> None:
        self.rows = rows


class RowReader:
    """Finds the columns anew in each row, since rows of JSON need not have the same ones."""

    def __init__(self, options: LogOptions) -> None:
        self._options = options
        self._tried = options.tried
        # As a census makes them, so that labels fit a results file that has no ids.
        self._ids = Ids()
        named = {"messages": options.messages, **options.columns}
        self._unseen = {part: column for part, column in named.items() if column}
        self._names: list[str] = []

    def read(self, record: Fields) -> tuple[str, Conversation]:
        """With the name of its format. Raises ValueError."""
        self._names = self._names or list(record)
        self._unseen = {
            part: column
            for part, column in self._unseen.items()
            if lookup(record, column) is MISSING
        }
        columns = self.columns(record)
        parts = {part: lookup_optional(record, column) for part, column in columns.items()}
        is_own = is_imported(record)
        if not self._options.names_columns and _is_inner_span(record, parts):
            name, messages = RESULTS, [unread_message("span of an unknown format", record)]
        elif "messages" in parts:
            name, messages = _chat_format(record, parts["messages"]), _chat(record, columns, parts)
        elif parts.get("input") is not None:
            name, messages = IMPORTED if is_own else RESULTS, _exchange(record, parts, is_own)
        else:
            raise ValueError(
                f"no chat messages and no input were found among {listed(list(record), 12)}. "
                "Name a column with --messages or --input"
            )
        if type(record) is Cells and isinstance(parts.get("expected"), str):
            parts["expected"] = parts["expected"].strip()
        if record.get("output_message") and words_of(messages[-1]) == parts.get("output"):
            messages[-1:] = chat_messages([record["output_message"]])
        metadata = _metadata(record, columns, parts)
        asked = parts.get("input")
        tools = _tools(record, columns)
        if tools:
            metadata = {key: each for key, each in metadata.items() if plain_name(key) != "tools"}
        if not is_own:
            metadata = _from_the_provider(record, parts) | metadata
        identity = [_as_a_case_holds(asked, record), parts.get("expected")]
        return name, Conversation(
            id_text(parts.get("id"))
            or self._ids.derive("", *([messages] if asked is None else identity)),
            messages,
            error_text(lookup_optional(record, "error")),
            score_of(parts.get("score")),
            to_str(parts.get("justification")),
            parts.get("expected"),
            metadata,
            tools,
        )

    def check_columns_were_seen(self) -> None:
        """A column that the user named may be absent from some rows, but not from all."""
        if self._names and self._unseen:
            part, column = next(iter(self._unseen.items()))
            problem = no_such_column(column, self._names, FLAG.format(part))
            raise InputError(f"In these logs {problem}.")

    def columns(self, record: Fields) -> dict[str, str]:
        columns = {}
        for part, candidates in self._tried.items():
            for column in candidates:
                if lookup(record, column) is not MISSING:
                    columns[part] = column
                    break
        if chat := self._options.messages or self._chat_column(record, columns):
            columns = {part: each for part, each in columns.items() if each != chat}
            columns["messages"] = chat
            name = next(_present(record, CONVERSATION_IDS[:4]), None)
            if name and not columns.keys() & {"id", "input"}:
                columns["id"] = name
        return columns

    def _chat_column(self, record: Fields, columns: dict[str, str]) -> str | None:
        """The column that holds the whole conversation, unless the row has it in parts."""
        if "input" in self._options.columns:
            return None
        if "input" in columns and looks_like_chat(_decoded(lookup(record, columns["input"]))):
            return None
        if lookup(record, "messages") is not MISSING and "input" not in columns:
            return "messages"
        taken = {plain_name(column) for column in columns.values()} if "input" in columns else set()
        found = list(_chats({k: v for k, v in record.items() if plain_name(k) not in taken}))
        if "messages" in found:
            return "messages"
        if "input" in columns and "output" in columns:
            return None
        if len(found) > 1:
            raise ValueError(
                f"several columns hold chat messages ({listed(found)}). Name one with --messages"
            )
        return found[0] if found else None


def is_imported(record: Fields) -> bool:
    return record.keys() >= _OWN_KEYS


def holds_chat(record: Fields, options: LogOptions) -> bool:
    """Whether one column has the whole conversation. Raises ValueError where several might."""
    column = RowReader(options).columns(record).get("messages")
    return column is not None and lookup(record, column) is not MISSING


def error_text(error: Json) -> str | None:
    if not error or to_str(error).strip().lower() in ("false", "null", "none", "0", ""):
        return None
    return as_text(at(error, "message") or error)


def conversation_id(record: Json) -> str:
    return id_text(cell_of(record, CONVERSATION_IDS)) if isinstance(record, dict) else ""


def time_of(record: Json) -> int:
    """In nanoseconds since 1970, from an ISO time or a count in any usual unit. 0 for none."""
    given: Json = cell_of(record, TIMES) if isinstance(record, dict) else None
    with suppress(TypeError, ValueError, OverflowError):
        number = float(to_str(given))
        if number < 1e8:
            return 0  # it is how long something took
        given = int(number * next((u for u in (1, 1e3, 1e6) if number * u > 1e17), 1e9))
    return nanoseconds(given)


def _is_inner_span(record: Fields, parts: Fields) -> bool:
    """Its input may be a tool's arguments, or the prompt of a call that no user saw."""
    is_judged = parts.get("score") is not None or parts.get("expected") is not None
    is_span = cell_of(record, _PARENTS) and cell_of(record, ("span_id", "trace_id"))
    is_step = cell_of(record, ["trace_id"]) and cell_of(record, ["type", "kind"]) in _STEPS
    return bool(is_span or is_step) and not is_judged


def _tools(record: Fields, columns: dict[str, str]) -> list[Fields]:
    column = columns.get("messages") or columns.get("input", "")
    listed = {"tools": cell_of(record, ("tools", "functions", "toolConfig.tools"))}
    holders = (lookup_optional(record, path) for path in (column.rpartition(".")[0], column))
    found = (tool_definitions(each) for each in (listed, *holders) if isinstance(each, dict))
    return next(filter(None, found), [])


def _from_the_provider(record: Fields, parts: Fields) -> Fields:
    """Tokens, and the choices after the first."""
    reply = record if "choices" in record else parts.get("output")
    tokens = Counter(tokens_in(reply) or tokens_in(cell_of(record, ["usage", "metrics"])))
    if not tokens:
        for message in items_of(_decoded(parts.get("messages"))):
            if isinstance(message, dict) and not message.keys().isdisjoint(_HOLD_USAGE):
                tokens.update(tokens_in(message))
    others = choices_in(reply)[1:]
    return dict(tokens) | ({"other_choices": others} if others else {})


def _present(record: Fields, names: tuple[str, ...]) -> Iterator[str]:
    return (name for name in names if lookup_optional(record, name) is not None)


def _decoded(value: Json) -> Json:
    """A table can hold a conversation only as JSON text."""
    return payload(value) if isinstance(value, str) and value.lstrip().startswith("[") else value


def _as_a_case_holds(value: Json, record: Fields) -> Json:
    return _decoded(value) if type(record) is Cells and looks_like_chat(_decoded(value)) else value


def _chats(fields: Fields, above: str = "") -> Iterator[str]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _chats(value, f"{above}{name}.")
        elif looks_like_chat(_decoded(value)):
            yield above + name


def _chat_format(record: Fields, chat: Json) -> str:
    contents = (at(message, "content") for message in chat) if isinstance(chat, list) else ()
    blocks = (block for content in contents if isinstance(content, list) for block in content)
    is_anthropic = "system" in record or any(at(b, "type") in _ANTHROPIC_BLOCKS for b in blocks)
    return "anthropic-messages" if is_anthropic else "openai-messages"


def _chat(record: Fields, columns: dict[str, str], parts: Fields) -> list[Message]:
    rows = items_of(parts["messages"])
    names = {*map(conversation_id, rows)} - {""} if rows and conversation_id(rows[0]) else set()
    is_page = columns["messages"] in ("data", "items") and "id" not in columns
    if len(names) > 1 or (names and is_page):
        raise SeveralConversations(objects(rows, columns["messages"]))
    times = [time_of(each) for each in rows[:1] + rows[-1:]] if rows[1:] else [0]
    # A list from an API or a database often has the newest first.
    messages = request_messages(rows[::-1] if times[0] > times[-1] > 0 else parts["messages"])
    if not messages:
        held = shorten(to_str(parts["messages"]), 80) or "nothing"
        raise ValueError(f'"{columns["messages"]}" holds no messages of a known shape, but {held}')
    if plain_name(columns["messages"]) in _HISTORIES and isinstance(parts.get("input"), str):
        messages = _with_history(messages, text_message("user", parts["input"]), None)
    parent = columns["messages"].rpartition(".")[0]
    prompt = first_of(lookup(record, parent), *_PROMPTS) if parent else cell_of(record, _PROMPTS)
    reply = record if "choices" in record else parts.get("output")
    if prompt and messages[0]["role"] in INSTRUCTIONS and prompt != text_of(messages[0]):
        parts["other_prompt"], prompt = prompt, None  # it may as well name the system that logged
    if isinstance(reply, dict) and not reply.keys().isdisjoint(OF_A_REPLY):
        reply = answers_in(reply)[0]  # any other object is a structured output
    return _answered(with_instructions(prompt, messages), reply)


def answers_in(response: Json) -> list[list[Message]]:
    """The choices of what is known to be a model's response, which an app may have cut down."""
    if (choices := choices_in(response)) or not response:
        return choices
    text = first_of(response, *_TEXTS) if isinstance(response, dict) else response
    others = (each for key, each in mapping(response).items() if key not in OF_A_REPLY)
    if isinstance(text, str) and not any(each and isinstance(each, list | dict) for each in others):
        return [chat_messages([text_message("assistant", text)])]
    return [[unread_message("reply of an unknown shape", response)]]


def _with_history(history: list[Message], asked: Message, output: Json) -> list[Message]:
    """The column of earlier turns may hold the last one too."""
    has_answer = history[-2:-1] == [asked] and output in (None, text_of(history[-1]))
    return history if has_answer or history[-1] == asked else [*history, asked]


def _exchange(record: Fields, parts: Fields, is_own: bool) -> list[Message]:
    messages = request_messages(parts["input"]) or [text_message("user", parts["input"])]
    if len(messages) == 1 and (history := request_messages(cell_of(record, _HISTORIES))):
        messages = _with_history(history, messages[0], parts.get("output"))
    steps = _decoded(parts.get("trace"))
    if looks_like_chat(steps):
        trace = chat_messages(steps, "assistant")
        is_whole = messages[-1] in trace and messages[-1]["role"] == "user"
        messages = trace if is_whole else messages + trace
        del parts["trace"]
    if is_own and isinstance(parts.get("output"), str):  # even if the model said it twice
        return [*messages, text_message("assistant", parts["output"])]
    return _answered(messages, parts.get("output"))


def _answered(messages: list[Message], output: Json) -> list[Message]:
    if output is None:
        return messages
    reply = reply_messages(output) or chat_messages([text_message("assistant", output)])
    if reply[: len(messages)] == messages:
        return reply
    if ends_in_answer(messages) and text_of(messages[-1]) == text_of(reply[-1]):
        return messages
    return messages + reply


def _metadata(record: Fields, columns: dict[str, str], parts: Fields) -> Fields:
    """Every column that is not shown otherwise."""
    shown = ("messages",) if "messages" in columns else ("input", "trace")
    used = [c for part, c in columns.items() if part in shown or part not in ("input", "trace")]
    taken = {plain_name(name) for name in (*used, "error", "output_message", "choices")}
    if "messages" in columns:
        taken |= {*map(plain_name, _PROMPTS), plain_name(columns["messages"].partition(".")[0])}
    rest = {
        name: value
        for name, value in record.items()
        if plain_name(name) not in taken and value not in (None, "")
    }
    if "other_prompt" in parts:
        rest["system"] = parts["other_prompt"]
    if "messages" not in columns and parts.get("trace"):
        rest["trace"] = parts["trace"]  # it is no chat
    given = payload(rest.get("metadata"))
    if isinstance(given, dict):
        del rest["metadata"]
        return given | rest
    return rest
