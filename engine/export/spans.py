"""A span row, checked and written as the intake wants it."""

from typing import Any

import msgspec

from llmobs_tui.engine.export.rows import (
    NESTED,
    BadRow,
    Concerns,
    RowReader,
    encode,
    set_tag,
    tags_of,
    text_of,
)
from llmobs_tui.engine.export.stamp import Stamp, exporter_version, ml_app_fault
from llmobs_tui.engine.values import Json

KINDS = ("llm", "agent", "workflow", "task", "step", "tool", "embedding", "retrieval")
DROPPED_IO = "[This value has been dropped because this span's size exceeds the 5MB size limit.]"

_LARGEST_NS = 2**63 - 1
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
    start_ns: int | None = None
    duration_ns: int | None = None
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
_READER = RowReader(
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
        self._default_tags = {key: f"{key}:{value}" for key, value in defaults.items() if value}
        envelope = {"_dd.stage": "raw", "_dd.tracer_version": exporter_version()}
        self._opening = encode(envelope)[:-1] + b',"event_type":"span","spans":['

    def encode(self, row: Json) -> bytes:
        """One envelope. Raises `BadRow`."""
        span = _READER.read(row, self._concerns)
        trace_id, span_id = str(span.trace_id), str(span.span_id)
        if not (trace_id.strip() and span_id.strip()):
            missing = "span_id" if trace_id.strip() else "trace_id"
            raise BadRow("missing_id", f"{missing} is missing")
        kind = span.kind if span.kind in KINDS else _kind_from(span.kind)
        status = span.status if span.status == "ok" else _status_of(span)
        start_ns = _checked_start(span)
        wire: dict[str, Json] = {
            "trace_id": trace_id,
            "span_id": span_id,
            "parent_id": str(span.parent_id) or "undefined",
            "name": span.name or kind,
            "start_ns": start_ns,
            "duration": span.duration_ns,
            "status": status,
            "meta": _meta_of(span, kind),
            "metrics": span.metrics or {},
            "_dd": {"span_id": span_id, "trace_id": trace_id},
        }
        self._add_tags(span, wire)
        if span.apm_trace_id != "":
            wire["_dd"]["apm_trace_id"] = str(span.apm_trace_id)
        if span.status_message:
            wire["status_message"] = span.status_message
        if span.span_links:
            wire["span_links"] = [_link(each) for each in span.span_links]
        if span.collection_errors:
            wire["collection_errors"] = span.collection_errors
        data = encode(wire)
        self._concerns.check_age(start_ns // 1_000_000)
        return b"%b%b]}" % (self._opening, data)

    def _add_tags(self, span: SpanRow, wire: dict[str, Json]) -> None:
        """The row's fields win over its tags, and its tags over the defaults."""
        wire["tags"] = tags = tags_of(span.tags)
        given = {tag.partition(":")[0] for tag in tags}
        if span.ml_app:
            if fault := ml_app_fault(span.ml_app):
                raise BadRow("invalid_value", fault)
            set_tag(tags, "ml_app", span.ml_app)
            given.add("ml_app")
        service = span.service or ("" if "service" in given else self._service)
        for key, value in (("service", service), ("session_id", str(span.session_id))):
            if value:
                wire[key] = value
                if key in given:
                    set_tag(tags, key, value)
                else:
                    tags.append(f"{key}:{value}")
        if given.isdisjoint(self._default_tags):
            tags += self._default_tags.values()
        else:
            tags += [tag for key, tag in self._default_tags.items() if key not in given]
        if "error" not in given:
            tags.append("error:0" if wire["status"] == "ok" else "error:1")
        if span.error_type and "error_type" not in given:
            tags.append(f"error_type:{span.error_type}")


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
    if kind not in KINDS:
        raise BadRow("invalid_kind", f"kind must be one of {', '.join(KINDS)}, not {given!r}")
    return kind


def _status_of(span: SpanRow) -> str:
    if not span.status:
        return "error" if span.error_message or span.error_type or span.error_stack else "ok"
    status = span.status.strip().lower()
    if status not in ("ok", "error"):
        raise BadRow("invalid_status", f"status must be ok or error, not {span.status!r}")
    return status


def _checked_start(span: SpanRow) -> int:
    if span.start_ns is None or not 0 < span.start_ns <= _LARGEST_NS:
        raise BadRow("invalid_timing", "start_ns must be given, in nanoseconds since 1970")
    if span.duration_ns is None or not 0 <= span.duration_ns <= _LARGEST_NS:
        raise BadRow("invalid_timing", "duration_ns must be given, as 0 or more nanoseconds")
    return span.start_ns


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
        return {"messages": value}
    if kind == documents_on and _all_have(value, "text", "id"):
        return {"documents": value}
    if isinstance(value, dict) and _is_wire_form(value):
        return value
    return {"value": text_of(value)}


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
