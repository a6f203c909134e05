"""Logs of single calls to OpenAI or Anthropic, batch files, and logs with one message a row."""

from collections.abc import Iterator
from hashlib import sha256

from llmobs_tui.engine.core.messages import at, first_of, has_known_role, payload, to_str
from llmobs_tui.engine.core.values import Fields, Json, as_text
from llmobs_tui.engine.data.columns import Cells, id_text, lookup_optional
from llmobs_tui.engine.data.logs.format import Context, LogFormat
from llmobs_tui.engine.data.logs.rows import CONVERSATION_IDS, error_text
from llmobs_tui.engine.data.logs.spans import SourceScore, Span, usage_of

_REQUESTS = ("request", "request_body", "body", "params")
_RESPONSES = ("response", "response_body", "result")
_OF_A_MESSAGE = (
    *("role", "from", "speaker", "sender", "type", "id", "name", "content", "text", "parts"),
    *("reasoning", "reasoning_content", "tool_calls", "tool_call_id", "call_id", "arguments"),
    *("output", "error", "is_error", "status"),
)
_CACHED = ("cache_read_input_tokens", "cache_creation_input_tokens")


def _is_call(record: Fields) -> bool:
    if "custom_id" in record and ("result" in record or {"response", "error"} <= record.keys()):
        return "messages" not in record and "input" not in record
    if not any(name in record for name in _REQUESTS):
        return "messages" in record and "score" not in record and _is_response(_response(record))
    request = _request(record)
    return isinstance(at(request, "messages"), list) or (
        isinstance(request, dict) and {"model", "input"} <= request.keys()
    )


def _is_lone_message(record: Fields) -> bool:
    is_row = "call_id" not in record and record.keys() & {"messages", "input", "output"}
    return not is_row and has_known_role(record)


def _request(record: Fields) -> Json:
    request = payload(first_of(record, *_REQUESTS)) or (record if "messages" in record else None)
    return payload(at(request, "body")) or request


def _response(record: Fields) -> Json:
    response = payload(first_of(record, *_RESPONSES))
    return payload(at(response, "body")) or at(response, "message") or response


def _is_response(value: Json) -> bool:
    return isinstance(value, dict) and ("choices" in value or value.get("type") == "message")


def _read_call(record: Fields, context: Context) -> Iterator[Span]:
    """Each call is a trace of its own. The spool joins those that go on from one another."""
    tried = context.options.tried
    request, response = _request(record), _response(record)
    given = record.get("custom_id") or _cell(record, tried["id"]) or at(response, "id")
    name = id_text(given) or "c" + sha256(as_text(record).encode()).hexdigest()[:11]
    # A batch's requests and responses lie in two files, and the next batch has the same ids.
    context.seen[name, request is None] += 1
    if (copy := context.seen[name, request is None]) > 1:
        name = f"{name}-{copy}"
    error = error_text(record.get("error")) or _failure(record, response)
    span = Span(name, name, kind="llm", input=request, error=error)
    span.output = None if error else response
    span.session = name if "custom_id" in record else _session(record)
    span.call_id = to_str(at(response, "id"))
    span.follows = to_str(at(request, "previous_response_id"))
    span.model = to_str(at(response, "model") or at(request, "model"))
    span.usage = _usage(at(response, "usage"))
    taken = {*_REQUESTS, *_RESPONSES, "messages", "system", "id", "error", *tried["score"]}
    span.metadata = {key: value for key, value in record.items() if key not in taken}
    if (score := _cell(record, tried["score"])) is not None:
        reason = to_str(_cell(record, tried["justification"]))
        span.scores = [SourceScore(tried["score"][0], score, reason)]
    yield span


def _read_message(record: Fields, context: Context) -> Iterator[Span]:
    """With no column that names its conversation, the whole file is one."""
    tried = context.options.tried
    name = _session(record) or context.file.name
    message = {k: v for k, v in record.items() if v != ""} if type(record) is Cells else record
    span = Span(name, "", kind="message", input=message, session=name)
    # The conversation keeps the first value of each further column, such as a channel.
    taken = {*_OF_A_MESSAGE, *CONVERSATION_IDS, *tried["score"]}
    span.metadata = {
        key: value
        for key, value in message.items()
        if key not in taken and isinstance(value, str | int | float)
    }
    if (score := _cell(record, tried["score"])) is not None:
        span.scores = [SourceScore(tried["score"][0], score)]
    yield span


def _cell(record: Fields, columns: list[str]) -> Json:
    cells = (lookup_optional(record, column) for column in columns)
    return next((cell for cell in cells if cell is not None), None)


def _session(record: Fields) -> str:
    names = (id_text(lookup_optional(record, column)) for column in CONVERSATION_IDS)
    return next(filter(None, names), "")


def _failure(record: Fields, response: Json) -> str | None:
    if error := at(response, "error"):
        return error_text(at(error, "error") or error)
    outcome = at(record, "result", "type")
    return f"The request was {outcome}." if outcome in ("canceled", "expired") else None


def _usage(usage: Json) -> dict[str, float]:
    counts = usage_of(
        first_of(usage, "prompt_tokens", "input_tokens"),
        first_of(usage, "completion_tokens", "output_tokens"),
    )
    if "input_tokens" in counts:  # Anthropic counts cached tokens apart
        cached = (usage_of(at(usage, name), None).get("input_tokens", 0) for name in _CACHED)
        counts["input_tokens"] += sum(cached)
    return counts


CALLS = LogFormat("calls", "calls to OpenAI or Anthropic", _is_call, _read_call)
MESSAGES = LogFormat("message-rows", "one message per row", _is_lone_message, _read_message)
