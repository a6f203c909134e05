"""Datadog's spans, from its API or from a file, as conversations and as the records of cases."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgpack

from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    UNREAD,
    Conversation,
    Message,
    unread_in,
)
from llmobs_tui.engine.core.errors import MAX_ROW_BYTES
from llmobs_tui.engine.core.json_input import Place, as_json, opened_bytes
from llmobs_tui.engine.core.messages import (
    at,
    chat_messages,
    first_of,
    mapping,
    paired,
    to_str,
    tool_definitions,
)
from llmobs_tui.engine.core.messages.fields import items_of
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.logs import joining
from llmobs_tui.engine.data.logs.format import Context, Found, LogFormat, each_span
from llmobs_tui.engine.data.logs.spans import (
    SourceScore,
    Span,
    end_after,
    kind_of,
    nanoseconds,
    usage_of,
)
from llmobs_tui.engine.data.logs.threads import Threads
from llmobs_tui.engine.data.logs.trace import traces_of
from llmobs_tui.engine.data.records import FileRecord, Skip, first_bytes, log_records

_IGNORED_TAGS = ("ddtrace.version", "error", "error_type", "language", "session_id", "source")
_VALUES = ("score_value", "boolean_value", "categorical_value", "json_value")
# An array of arrays of maps, as ddtrace sends its traces; no text starts so.
_MSGPACK = re.compile(rb"(?:[\x90-\x9f]|\xdc..|\xdd....){1,3}[\x80-\x8f\xde\xdf]", re.DOTALL)


def _span_of(event: Fields) -> Span:
    """From a span as ddtrace sends it, or as the API gives it back."""
    meta = event["meta"] if isinstance(event.get("meta"), dict) else event
    kind = to_str(at(meta, "span", "kind") or first_of(meta, "span.kind", "span_kind", "kind"))
    span = Span(
        to_str(event.get("trace_id")),
        to_str(event.get("span_id")),
        to_str(event.get("parent_id")),
        name=to_str(event.get("name")),
        start=nanoseconds(event.get("start_ns")),
        input=_side(meta.get("input"), "user"),
        output=_side(meta.get("output"), "assistant"),
        model=to_str(meta.get("model_name") or at(meta, "metadata", "model_name")),
    )
    span.kind, span.call_id = kind_of(kind) or "wrapper", to_str(at(meta, "metadata", "tool_id"))
    defined = map(mapping, items_of(meta.get("tool_definitions")))
    span.tools = [{"parameters": each.get("schema")} | each for each in defined]
    span.end = end_after(span.start, event.get("duration"))
    if event.get("status") == "error":
        cause = at(meta, "error", "message") or meta.get("error.message")
        span.error = to_str(cause or at(meta, "error", "type") or "The span failed.")
    tags = _tags(event.get("tags"))
    span.session = to_str(event.get("session_id") or tags.get("session_id"))
    span.metadata = {name: tag for name, tag in tags.items() if tag and name not in _IGNORED_TAGS}
    span.usage = usage_of(
        *(at(event, "metrics", name) for name in ("input_tokens", "output_tokens"))
    )
    if isinstance(evaluations := event.get("evaluation"), dict):
        span.scores = [
            SourceScore(label, at(each, "value"), to_str(at(each, "reasoning")))
            for label, each in evaluations.items()
        ]
    return span


def _side(side: Json, role: str) -> Json:
    """A plain text comes as a message with the role "", so its side says whose it is."""
    if messages := items_of(at(side, "messages")):
        return [e | {"role": e.get("role") or role} if isinstance(e, dict) else e for e in messages]
    return at(side, "value")


def _tags(tags: Json) -> Fields:
    if isinstance(tags, list):
        return {name: value for name, _, value in (to_str(tag).partition(":") for tag in tags)}
    return tags if isinstance(tags, dict) else {}


def conversation_of(name: str, spans: Iterable[Fields]) -> Conversation | None:
    """None where the spans hold no messages."""
    found = [_span_of(span) for span in spans]
    return _joined(name, found) if found else None


def conversations_of(spans: Iterable[Fields]) -> list[Conversation]:
    """One for each session, and for each trace outside any; oldest first."""
    found = sorted(map(_span_of, spans), key=lambda span: span.start)
    sessions = {span.trace: span.session for span in reversed(found) if span.session}
    groups = defaultdict(list)
    for span in found:
        groups[sessions.get(span.trace, span.trace)].append(span)
    return [each for name, group in groups.items() if (each := _joined(name, group))]


def _joined(name: str, spans: list[Span]) -> Conversation | None:
    conversation = joining.conversation_of(name, traces_of(spans))
    if any(each["role"] not in (*INSTRUCTIONS, UNREAD) for each in conversation.input):
        return replace(conversation, messages=paired(conversation.messages))
    return None


def record_of(trace_id: str, spans: Sequence[Fields]) -> Fields | None:
    """From the conversation's own LLM span with the most messages, so never a sub-agent's or a
    title's. None when the trace holds nothing to score, or what it holds is not understood."""
    # Ties go by id, because backends list a trace's spans in different orders.
    found = sorted(map(_span_of, spans), key=lambda span: span.id, reverse=True)
    threads = Threads(traces_of(found)).all
    own = [each for each in threads if each.doubts or not each.is_side] or threads
    calls = [call for thread in own for call in thread.calls if call.span.kind == "llm"]
    for call in sorted(calls, key=lambda call: (-_message_count(call.span), call.span.id)):
        if unread_in(call.sent + call.received) and isinstance(call.span.input, list):
            return None
        if (fields := _fields(call.span)) is not None:
            tools = tool_definitions(call.span.tools)
            return {"id": trace_id} | fields | ({"tools": tools} if tools else {})
    return None


def _message_count(call: Span) -> int:
    return sum(len(side) for side in (call.input, call.output) if isinstance(side, list))


def _fields(call: Span) -> Fields | None:
    """What the model was sent, and apart from it the answer, which the app must not be given."""
    output = call.output
    if isinstance(output, list):
        output = _last_content(chat_messages(output), "assistant")
    if not isinstance(call.input, list):
        return (
            {"input": call.input, "last_message": call.input, "output": output}
            if call.input
            else None
        )
    sent = chat_messages(call.input)
    turns = [message for message in sent if message["role"] not in INSTRUCTIONS]
    if not turns:
        return None
    return {
        "input": sent,
        "last_message": _last_content(turns, "user"),
        "output": output,
    }


def _last_content(messages: list[Message], role: str) -> Json:
    spoken = [message["content"] for message in messages if message["role"] == role]
    # A message that only calls tools has no content inside, and an empty one at Datadog.
    return (spoken[-1] or "") if spoken else None


def _recognises(record: Fields) -> bool:
    if record.get("event_type") == "span" or isinstance(_body(record).get("spans"), list):
        return "event_type" in record or "data" in record
    if "data" in record:
        return isinstance(_body(record).get("metrics"), list)
    span = _body(record)
    is_apm = {"start", "duration", "name"} <= span.keys()
    return "span_id" in span and ("start_ns" in span or "span_kind" in span or is_apm)


def _read(record: Fields, context: Context) -> Iterator[Found]:
    body = _body(record)
    if "span_id" in body:
        yield _span_of(body) if "start" not in body else _inside_apm(body)
        return
    shared = {name: body[name] for name in ("session_id", "tags") if name in body}
    yield from each_span(body.get("spans"), lambda span: [_span_of(shared | span)])
    yield from each_span(body.get("metrics"), lambda metric: [_score(metric)])


def _body(record: Fields) -> Fields:
    body = at(record, "data", "attributes") or record.get("attributes")
    return body if isinstance(body, dict) else record


def _inside_apm(outer: Fields) -> Span:
    inner = at(outer, "meta_struct", "_llmobs")
    if not isinstance(inner, dict):
        return Span("", "", kind="step")  # a query or a request, which APM traces too
    status = "error" if outer.get("error") else "ok"
    event = {name: outer.get(name) for name in ("trace_id", "span_id", "name", "duration")}
    span = _span_of(event | {"start_ns": outer["start"], "status": status, "meta": {}} | inner)
    if span.error and not at(inner, "meta", "error"):
        span.error = to_str(at(outer, "meta", "error.message")) or span.error
    return span


def _score(metric: Fields) -> SourceScore:
    target, tag = at(metric, "join_on", "span") or metric, at(metric, "join_on", "tag")
    session = at(tag, "value") if at(tag, "key") == "session_id" else metric.get("session_id")
    return SourceScore(
        to_str(metric.get("label")),
        first_of(metric, *_VALUES),
        to_str(metric.get("reasoning")),
        to_str(at(target, "trace_id")),
        to_str(at(target, "span_id")),
        to_str(session),
    )


def _unpack(path: Path) -> Iterator[FileRecord | Skip] | None:
    return _msgpack_records(path) if _MSGPACK.match(first_bytes(path)) else None


def _msgpack_records(path: Path) -> Iterator[FileRecord | Skip]:
    """Request bodies, one after another. Each is a list of traces, which are read one by one."""
    number = end = 0
    with opened_bytes(path) as file:
        bodies = msgpack.Unpacker(
            file, max_buffer_size=MAX_ROW_BYTES, strict_map_key=False, unicode_errors="replace"
        )
        try:
            while True:
                end = bodies.tell()
                for _ in range(bodies.read_array_header()):
                    trace = _with_inner_msgpack(bodies.unpack())
                    yield from log_records(Place(path, item=number + 1), as_json(trace))
                    number += 1
        except msgpack.OutOfData:
            if bodies.tell() != end or bodies.read_bytes(1):
                yield Skip(Place(path, item=number + 1), "the log is cut off here")
        except (ValueError, TypeError, msgpack.UnpackException):
            reason = "not valid msgpack, or past a limit; nothing after it was read"
            yield Skip(Place(path, item=number + 1), reason)


def _with_inner_msgpack(trace: Json) -> Json:
    for span in trace if isinstance(trace, list) else [trace]:
        inner = span.get("meta_struct") if isinstance(span, dict) else None
        if isinstance(inner, dict) and isinstance(inner.get("_llmobs"), bytes):
            inner["_llmobs"] = msgpack.unpackb(inner["_llmobs"], strict_map_key=False)
    return trace


FORMAT = LogFormat("datadog", "Datadog", _recognises, _read, _unpack)
