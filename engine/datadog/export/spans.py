"""A span row, checked and written as the intake wants it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from llmobs_tui.engine.core.conversation import Message
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.datadog.connection import exporter_version
from llmobs_tui.engine.datadog.export.rows import (
    NESTED,
    BadRow,
    Concerns,
    ShapeReader,
    encode,
    field_text,
    ml_app_fault,
    set_tag,
    tags_of,
)
from llmobs_tui.engine.datadog.outbox import Stamp

_SPAN_KINDS = ("llm", "agent", "workflow", "task", "step", "tool", "embedding", "retrieval")
DROPPED_IO = "[This value has been dropped because this span's size exceeds the 5MB size limit.]"

_LARGEST_NS = 2**63 - 1
_OPENAI_KEYS = frozenset({"tool_calls", "tool_call_id", "reasoning", "is_error"})
_IO_KEYS = frozenset({"value", "messages", "documents", "prompt", "parameters"})


class SpanRow(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    trace_id: str | int = ""
    span_id: str | int = ""
    parent_id: str | int = ""
    apm_trace_id: str | int = ""
    session_id: str | int = ""
    kind: str = ""
    name: str = ""
    ml_app: str = ""
    service: str = ""
    start_ns: int | float | None = None  # seconds times 1e9 is a float
    duration_ns: int | float | None = None
    status: str = ""
    status_message: str = ""
    input: Any = None
    output: Any = None
    model_name: str = ""
    model_provider: str = ""
    error_message: str = ""
    error_type: str = ""
    error_stack: str = ""
    metadata: dict[str, Any] | None = None
    metrics: dict[str, int | float] | None = None
    tags: list[str] | dict[str, Any] | str = ""
    span_links: list[dict[str, Any]] | None = None
    collection_errors: list[str] | None = None


_ERROR_PARTS = ("message", "type", "stack")
# The names that the wire format and Datadog's span search use are read too.
_READER = ShapeReader(
    SpanRow,
    aliases={"duration": "duration_ns"}
    | dict.fromkeys(("meta", "meta.span", "meta.error", "error", "_dd"), NESTED)
    | dict.fromkeys(("span_kind", "span.kind", "meta.span.kind"), "kind")
    | {f"{at}error.{part}": f"error_{part}" for at in ("", "meta.") for part in _ERROR_PARTS}
    | {f"meta.{name}": name for name in ("kind", "input", "output", "metadata")}
    | {f"meta.{name}": name for name in ("model_name", "model_provider")}
    | {f"_dd.{name}": name for name in ("span_id", "trace_id", "apm_trace_id")},
    codes={
        "trace_id": "missing_id",
        "span_id": "missing_id",
        "kind": "invalid_kind",
        "status": "invalid_status",
        "start_ns": "invalid_timing",
        "duration_ns": "invalid_timing",
        "span_links": "invalid_link",
    },
)


class SpanEncoder:
    def __init__(self, stamp: Stamp, concerns: Concerns) -> None:
        self._concerns = concerns
        self._service = stamp.service or ""
        defaults = {
            "ml_app": stamp.ml_app,
            "env": stamp.env,
            "version": stamp.version,
            "source": "integration",
            "language": "python",
            "ddtrace.version": exporter_version(),
        }
        tags = {key: f"{key}:{value}" for key, value in defaults.items() if value}
        self._default_tags = {
            "ok": tags | {"error": "error:0"},
            "error": tags | {"error": "error:1"},
        }
        envelope = {"_dd.stage": "raw", "_dd.tracer_version": exporter_version()}
        self._opening = encode(envelope)[:-1] + b',"event_type":"span","spans":['

    def encode(self, row: Json) -> bytes:
        """One envelope. Raises `BadRow`."""
        span = _READER.read(row, self._concerns)
        trace_id, span_id = str(span.trace_id), str(span.span_id)
        if not (trace_id.strip() and span_id.strip()):
            missing = "span_id" if trace_id.strip() else "trace_id"
            raise BadRow("missing_id", f"{missing} is missing")
        kind = span.kind if span.kind in _SPAN_KINDS else _kind_from(span.kind)
        status = _status_of(span)
        start_ns = _checked_start(span)
        tags = tags_of(span.tags)
        service = self._add_tags(span, status, tags)
        ids = {"span_id": span_id, "trace_id": trace_id}
        wire = {
            "trace_id": trace_id,
            "span_id": span_id,
            "parent_id": str(span.parent_id) or "undefined",
            "name": span.name or kind,
            "start_ns": start_ns,
            "duration": round(span.duration_ns or 0),
            "status": status,
            "meta": _meta_of(span, kind),
            "metrics": span.metrics or {},
            "tags": tags,
            "_dd": ids | {"apm_trace_id": str(span.apm_trace_id)}
            if span.apm_trace_id != ""
            else ids,
        }
        optional = {
            "service": service,
            "session_id": str(span.session_id),
            "status_message": span.status_message,
            "span_links": [_link(each) for each in span.span_links or ()],
            "collection_errors": span.collection_errors,
        }
        data = encode(wire | {key: each for key, each in optional.items() if each})
        self._concerns.check_age(start_ns // 1_000_000)
        return b"%b%b]}" % (self._opening, data)

    def _add_tags(self, span: SpanRow, status: str, tags: list[str]) -> str:
        """The row's fields win over its tags, and its tags over the defaults. Gives the service."""
        if span.ml_app:
            if fault := ml_app_fault(span.ml_app):
                raise BadRow("invalid_value", fault)
            set_tag(tags, "ml_app", span.ml_app)
        given = {tag.partition(":")[0] for tag in tags}
        tags += [tag for key, tag in self._default_tags[status].items() if key not in given]
        service = span.service or ("" if "service" in given else self._service)
        for key, value in (("service", service), ("session_id", str(span.session_id))):
            if value and key in given:
                set_tag(tags, key, value)
            elif value:
                tags.append(f"{key}:{value}")
        if span.error_type and "error_type" not in given:
            tags.append(f"error_type:{span.error_type}")
        return service


def without_io(envelope: bytes) -> bytes:
    """The same span, marked, with a notice in place of its input and output."""
    document = msgspec.json.decode(envelope)
    span = document["spans"][0]
    for side in {"input", "output"} & span["meta"].keys():
        span["meta"][side] = {"value": DROPPED_IO}
    span["collection_errors"] = [*dict.fromkeys([*span.get("collection_errors", []), "dropped_io"])]
    return msgspec.json.encode(document)


def _kind_from(given: str) -> str:
    kind = given.strip().lower()
    if not kind:
        raise BadRow("missing_kind", "kind is missing")
    if kind not in _SPAN_KINDS:
        raise BadRow("invalid_kind", f"kind must be one of {', '.join(_SPAN_KINDS)}, not {given!r}")
    return kind


def _status_of(span: SpanRow) -> str:
    if not span.status:
        return "error" if span.error_message or span.error_type or span.error_stack else "ok"
    status = span.status.strip().lower()
    if status not in ("ok", "error"):
        raise BadRow("invalid_status", f"status must be ok or error, not {span.status!r}")
    return status


def _checked_start(span: SpanRow) -> int:
    if span.start_ns is None or not 1 <= span.start_ns <= _LARGEST_NS:
        raise BadRow("invalid_timing", "start_ns must be given, in nanoseconds since 1970")
    if span.duration_ns is None or not 0 <= span.duration_ns <= _LARGEST_NS:
        raise BadRow("invalid_timing", "duration_ns must be given, as 0 or more nanoseconds")
    return round(span.start_ns)


def _meta_of(span: SpanRow, kind: str) -> dict[str, Json]:
    meta: dict[str, Json] = {"span.kind": kind}
    if span.input is not None:
        meta["input"] = _side(span.input, kind, documents_on="embedding")
    if span.output is not None:
        meta["output"] = _side(span.output, kind, documents_on="retrieval")
    if span.metadata:
        meta["metadata"] = span.metadata
    if span.model_name or span.model_provider:
        meta["model_name"] = span.model_name or "custom"
        meta["model_provider"] = span.model_provider.lower() or "custom"
    if span.error_message or span.error_type or span.error_stack:
        texts = zip(
            _ERROR_PARTS, (span.error_message, span.error_type, span.error_stack), strict=True
        )
        meta |= {f"error.{part}": text for part, text in texts if text}
    return meta


def _side(value: Json, kind: str, documents_on: str) -> dict[str, Json]:
    """An input or an output. What is not text, messages or documents goes as JSON text."""
    if isinstance(value, str):
        return {"value": value}
    if kind == "llm" and _all_have(value, "role", "content"):
        return {"messages": _wire_messages(value)}
    if kind == "llm" and isinstance(value, dict) and "role" in value and "tool_calls" in value:
        return {"messages": _wire_messages([value])}
    if kind == documents_on and _all_have(value, "text", "id"):
        return {"documents": value}
    if isinstance(value, dict) and _is_wire_form(value):
        return (
            value | {"messages": _wire_messages(value["messages"])}
            if "messages" in value
            else value
        )
    return {"value": field_text(value)}


def _wire_messages(messages: Sequence[Message]) -> Sequence[Message]:
    """Tool calls and results in OpenAI's shape get Datadog's. The rest goes as it came."""
    if all(map(_OPENAI_KEYS.isdisjoint, messages)):
        return messages
    wire: list[Message] = []
    names: dict[str, Json] = {}  # of the tools, by the id of the call
    for given in messages:
        message = {key: value for key, value in given.items() if key not in _OPENAI_KEYS}
        message["content"] = "" if given.get("content") is None else given["content"]
        if given.get("reasoning"):
            wire.append({"role": "reasoning", "content": field_text(given["reasoning"])})
        if calls := given.get("tool_calls"):
            if not _all_have(calls, "function", "name"):
                raise BadRow("invalid_value", "tool_calls must be a list of calls of named tools")
            message["tool_calls"] = [_wire_call(call) for call in calls]
            names |= {str(call.get("tool_id")): call.get("name") for call in message["tool_calls"]}
        if given.get("tool_call_id") is not None:
            tool_id = str(given["tool_call_id"])
            result = {
                "name": message.pop("name", None) or names.get(tool_id) or "",
                "result": field_text(message["content"]),
                "tool_id": tool_id,
                "type": "tool_result",
            }
            message |= {"content": "", "tool_results": [result]}
        wire.append(message)
    return wire


def _wire_call(call: dict[str, Json]) -> dict[str, Json]:
    if not isinstance(function := call.get("function"), dict):
        return call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = parse_json(arguments)
    return {
        "name": function.get("name") or "",
        # Datadog takes only an object, and a model's arguments may be broken JSON.
        "arguments": arguments if isinstance(arguments, dict) else {"value": field_text(arguments)},
        "tool_id": str(call.get("id") or ""),
        "type": call.get("type") or "function",
    }


def _is_wire_form(value: dict[str, Json]) -> bool:
    return (
        value.keys() <= _IO_KEYS
        and not value.keys().isdisjoint(("value", "messages", "documents"))
        and isinstance(value.get("value", ""), str)
        and isinstance(value.get("prompt", {}), dict)
        and ("messages" not in value or _all_have(value["messages"], "role", "content"))
        and ("documents" not in value or _all_have(value["documents"], "text", "id"))
    )


def _all_have(items: Json, one_key: str, or_other: str) -> bool:
    if not isinstance(items, (list, tuple)):
        return False
    for item in items:
        if not (isinstance(item, dict) and (one_key in item or or_other in item)):
            return False
    return bool(items)


def _link(link: dict[str, Json]) -> dict[str, Json]:
    ids = {key: link.get(key) for key in ("trace_id", "span_id")}
    for key, value in ids.items():
        if type(value) not in (str, int) or value == "":
            raise BadRow("invalid_link", f"a span link has no {key}")
    return link | {key: str(value) for key, value in ids.items()}
