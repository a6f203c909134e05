"""Span and evaluation rows: read as people write them, checked, and encoded for the intake."""

import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Generic, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, StrictInt, StrictStr, ValidationError
from pydantic_core import to_jsonable_python

from llmobs_tui.engine.core.conversation import Message
from llmobs_tui.engine.core.errors import MAX_JSON_DEPTH, InputError
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Fields, Json, counted, shorten
from llmobs_tui.engine.data.columns import Cells, decoded, plain_name
from llmobs_tui.engine.datadog.calls import exporter_version
from llmobs_tui.engine.datadog.outbox import Stamp

Shape = TypeVar("Shape", bound=BaseModel)

_NESTED = "*"

_DAY_MS = 24 * 3600 * 1000
_CLOCK_SKEW_MS = 3600 * 1000
_MAX_CAUSES = 20
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d+")
_ML_APP = re.compile(r"(?!.*__)(?:[^\W_]|[-_:./]){1,193}(?<!_)")
_SPAN_KINDS = ("llm", "agent", "workflow", "task", "step", "tool", "embedding", "retrieval")
DROPPED_IO = "[This value has been dropped because this span's size exceeds the 5MB size limit.]"

_MAX_INT64 = 2**63 - 1
_OPENAI_KEYS = frozenset({"tool_calls", "tool_call_id", "reasoning", "is_error"})
_IO_KEYS = frozenset({"value", "messages", "documents", "prompt", "parameters"})
_METRIC_TYPES = ("score", "categorical", "boolean", "json")


class BadRow(Exception):
    def __init__(self, code: str, reason: str) -> None:
        self.code = code
        self.reason = shorten(redact(reason), 300)


class Concerns:
    """Warnings about rows that are sent anyway, counted by cause."""

    def __init__(self) -> None:
        self.line = 0  # of the row being checked
        self._found: dict[str, list[int]] = {}
        now_ms = time.time_ns() // 1_000_000
        self._oldest_ms, self._newest_ms = now_ms - _DAY_MS, now_ms + _CLOCK_SKEW_MS

    def add(self, cause: str) -> None:
        if cause in self._found:
            self._found[cause][0] += 1
        elif len(self._found) < _MAX_CAUSES or not cause.startswith("the unknown field"):
            self._found[cause] = [1, self.line]

    def check_age(self, epoch_ms: int) -> None:
        if epoch_ms < self._oldest_ms:
            self.add("older than Datadog's age limit of 24 hours, so it may accept, then drop them")
        elif epoch_ms > self._newest_ms:
            self.add("timed in the future, so Datadog may drop them; check the unit")

    def messages(self) -> list[str]:
        return [
            redact(f"{counted(count, 'row')} (first at line {first}): {cause}.")
            for cause, (count, first) in self._found.items()
        ]


def _refuse_boolean(value: Json) -> Json:
    if isinstance(value, bool):
        raise ValueError("a boolean is not a number")
    return value


_Id: TypeAlias = StrictInt | StrictStr
_Number: TypeAlias = Annotated[int | float, BeforeValidator(_refuse_boolean)]
_Tags: TypeAlias = str | Fields | list[str]


class _RowReader(Generic[Shape]):
    def __init__(
        self, shape: type[Shape], aliases: Mapping[str, str], codes: Mapping[str, str]
    ) -> None:
        """An alias of `_NESTED` holds further fields. `codes` names each field's type error."""
        self._shape, self._codes = shape, codes
        names = {name: name for name in shape.model_fields} | dict(aliases)
        fields = {plain_name(name): field for name, field in names.items()}
        self._field_for = lru_cache(maxsize=256)(lambda name: fields.get(plain_name(name)))

    def read(self, row: Json, concerns: Concerns) -> Shape:
        if not isinstance(row, Mapping):
            raise BadRow("not_an_object", f"a row must be an object, not {type(row).__name__}")
        fields: Fields = {}
        self._gather(row, "", fields, concerns)
        try:
            return self._shape.model_validate(fields)
        except ValidationError as invalid:
            error = invalid.errors()[-1]
            field, cause = str(error["loc"][0]), error["msg"].removeprefix("Value error, ")
            raise BadRow(self._codes.get(field, "invalid_value"), f"{field}: {cause}") from None

    def _gather(
        self, row: Mapping[str, Json], above: str, fields: Fields, concerns: Concerns
    ) -> None:
        """Names in any case and spacing; null and a blank cell mean that there is no value."""
        in_table = isinstance(row, Cells)
        for key, value in row.items():
            if value is None or (in_table and not value.strip()):
                continue
            name = f"{above}{key}"
            field = self._field_for(name)
            if field == _NESTED and isinstance(inner := decoded(value), Mapping):
                self._gather(inner, f"{name}.", fields, concerns)
            elif field is None or field == _NESTED:
                concerns.add(f"the unknown field {shorten(name, 40)!r} is not sent")
            elif field.endswith("_id") and isinstance(value, float):
                raise BadRow("missing_id", f"{field} {value} is a float, and may have been rounded")
            else:
                value = _from_cell(field, value) if in_table else value
                if field in fields and fields[field] != value:
                    raise BadRow("invalid_value", f"{field} is given twice, with different values")
                fields[field] = value


def _from_cell(field: str, cell: str) -> Json:
    if field.endswith("_id"):
        if _ROUNDED.fullmatch(cell):
            raise BadRow("missing_id", f"{field} {cell} was rounded by a spreadsheet")
        return cell.strip()
    is_text = field in ("name", "label", "reasoning", "categorical_value", "tag_value")
    return cell if is_text or field.startswith(("error_", "status_")) else decoded(cell.strip())


def _tags_of(given: _Tags) -> list[str]:
    """`key:value` tags, from a list, an object, or text with commas."""
    if isinstance(given, list):
        return given
    if isinstance(given, str):
        return [tag for each in given.split(",") if (tag := each.strip())]
    pairs = ((key, value) for key, value in given.items() if value is not None)
    return [f"{key}:{_as_text(value)}" for key, value in pairs]


def _merge_tags(overrides: Fields, tags: list[str], defaults: Fields) -> list[str]:
    """An override replaces every tag of its key, and a default is added where there is none."""
    overrides = _not_empty(overrides)
    kept = [tag for tag in tags if tag.partition(":")[0] not in overrides]
    keys = {tag.partition(":")[0] for tag in kept}
    added = (defaults | overrides).items()
    return kept + [f"{key}:{value}" for key, value in added if value and key not in keys]


def _not_empty(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value}


def _as_text(value: Json) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def _as_json_type(value: object) -> Json:
    return float(value) if isinstance(value, Decimal) else to_jsonable_python(value)


_ENCODER = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_json_type
)


def encode(value: Json) -> bytes:
    """Compact JSON that holds only finite numbers and is not nested past the limit."""
    try:
        text = _ENCODER.encode(value)
        if text.count("{") + text.count("[") > MAX_JSON_DEPTH:
            parse_json(text)
        return text.encode()
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        cause = "it holds NaN or Infinity" if "Out of range float" in str(error) else error
        raise BadRow("not_encodable", f"cannot be written as JSON: {cause}") from None


def resolve_stamp(ml_app: str | None, env: Mapping[str, str]) -> Stamp:
    """Raises `InputError`."""
    name = (env.get("DD_LLMOBS_ML_APP", "") if ml_app is None else ml_app).strip()
    if not name:
        raise InputError("The app needs a name: give --ml-app or ml_app, or set DD_LLMOBS_ML_APP.")
    try:
        _checked_app(name)
    except BadRow as bad:
        raise InputError(f"{bad.reason}.") from None
    return Stamp(name, *(env.get(f"DD_{key}") or None for key in ("SERVICE", "ENV", "VERSION")))


def _checked_app(name: str) -> str:
    if name and not (_ML_APP.fullmatch(name) and name == name.lower()):
        raise BadRow(
            "invalid_value",
            f"ml_app {shorten(name, 60)!r} must be lowercase: at most 193 letters, digits and "
            "_ - : . /, with no doubled or trailing underscore",
        )
    return name


class SpanRow(BaseModel, defer_build=True):
    trace_id: _Id = ""
    span_id: _Id = ""
    parent_id: _Id = ""
    apm_trace_id: _Id = ""
    session_id: _Id = ""
    kind: str = ""
    name: str = ""
    ml_app: str = ""
    service: str = ""
    start_ns: _Number | None = None  # seconds times 1e9 is a float
    duration_ns: _Number | None = None
    status: str = ""
    status_message: str = ""
    input: Json = None
    output: Json = None
    model_name: str = ""
    model_provider: str = ""
    error_message: str = ""
    error_type: str = ""
    error_stack: str = ""
    metadata: Fields | None = None
    metrics: dict[str, _Number] | None = None
    tags: _Tags = ""
    span_links: list[Fields] | None = None
    collection_errors: list[str] | None = None


_ERROR_PARTS = ("message", "type", "stack")
# The names that the wire format and Datadog's span search use are read too.
_SPAN_READER = _RowReader(
    SpanRow,
    aliases={"duration": "duration_ns"}
    | dict.fromkeys(("meta", "meta.span", "meta.error", "error", "_dd"), _NESTED)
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


def encode_span(row: Json, stamp: Stamp, concerns: Concerns) -> bytes:
    """One envelope. Raises `BadRow`."""
    span = _SPAN_READER.read(row, concerns)
    ids = {"trace_id": str(span.trace_id), "span_id": str(span.span_id)}
    for name, value in ids.items():
        if not value.strip():
            raise BadRow("missing_id", f"{name} is missing")
    kind, status, (start_ns, duration_ns) = _kind_of(span), _status_of(span), _times_of(span)
    tags = _tags_of(span.tags)
    has_service_tag = any(tag.startswith("service:") for tag in tags)
    service = span.service or (None if has_service_tag else stamp.service)
    # The row's fields win over its tags, and its tags over the defaults.
    own = {
        "ml_app": _checked_app(span.ml_app),
        "service": service,
        "session_id": str(span.session_id),
    }
    defaults = {
        "ml_app": stamp.ml_app,
        "env": stamp.env,
        "version": stamp.version,
        "source": "integration",
        "language": "python",
        "ddtrace.version": exporter_version(),
        "error": "1" if status == "error" else "0",
        "error_type": span.error_type,
    }
    optional = {
        "service": service,
        "session_id": str(span.session_id),
        "status_message": span.status_message,
        "span_links": [_link(each) for each in span.span_links or ()],
        "collection_errors": span.collection_errors,
    }
    wire = ids | {
        "parent_id": str(span.parent_id) or "undefined",
        "name": span.name or kind,
        "start_ns": start_ns,
        "duration": duration_ns,
        "status": status,
        "meta": _meta_of(span, kind),
        "metrics": span.metrics or {},
        "tags": _merge_tags(own, tags, defaults),
        "_dd": ids | _not_empty({"apm_trace_id": str(span.apm_trace_id)}),
    }
    envelope = {"_dd.stage": "raw", "_dd.tracer_version": exporter_version(), "event_type": "span"}
    data = encode(envelope | {"spans": [wire | _not_empty(optional)]})
    concerns.check_age(start_ns // 1_000_000)
    return data


def without_io(envelope: bytes) -> bytes:
    """The same span, marked, with a notice in place of its input and output."""
    document = json.loads(envelope)
    span = document["spans"][0]
    for side in {"input", "output"} & span["meta"].keys():
        span["meta"][side] = {"value": DROPPED_IO}
    span["collection_errors"] = [*dict.fromkeys([*span.get("collection_errors", []), "dropped_io"])]
    return encode(document)


def _kind_of(span: SpanRow) -> str:
    kind = span.kind.strip().lower()
    if not kind:
        raise BadRow("missing_kind", "kind is missing")
    if kind not in _SPAN_KINDS:
        raise BadRow("invalid_kind", f"kind must be one of {', '.join(_SPAN_KINDS)}, not {kind!r}")
    return kind


def _status_of(span: SpanRow) -> str:
    if not span.status:
        return "error" if span.error_message or span.error_type or span.error_stack else "ok"
    status = span.status.strip().lower()
    if status not in ("ok", "error"):
        raise BadRow("invalid_status", f"status must be ok or error, not {span.status!r}")
    return status


def _is_in_another_unit(start: float) -> bool:
    """A time from 2020 to 2040, in seconds, milliseconds or microseconds."""
    return any(1.57e9 < start / per_second < 2.21e9 for per_second in (1, 1e3, 1e6))


def _times_of(span: SpanRow) -> tuple[int, int]:
    if (
        span.start_ns is None
        or not 1 <= span.start_ns <= _MAX_INT64
        or _is_in_another_unit(span.start_ns)
    ):
        raise BadRow("invalid_timing", "start_ns must be given, in nanoseconds since 1970")
    if span.duration_ns is None or not 0 <= span.duration_ns <= _MAX_INT64:
        raise BadRow("invalid_timing", "duration_ns must be given, as 0 or more nanoseconds")
    return round(span.start_ns), round(span.duration_ns)


def _meta_of(span: SpanRow, kind: str) -> Fields:
    meta: Fields = {"span.kind": kind}
    if span.input is not None:
        meta["input"] = _io_of(span.input, kind, documents_on="embedding")
    if span.output is not None:
        meta["output"] = _io_of(span.output, kind, documents_on="retrieval")
    if span.model_name or span.model_provider:
        meta["model_name"] = span.model_name or "custom"
        meta["model_provider"] = span.model_provider.lower() or "custom"
    texts = (span.error_message, span.error_type, span.error_stack)
    errors = {f"error.{part}": text for part, text in zip(_ERROR_PARTS, texts, strict=True)}
    return meta | _not_empty(errors | {"metadata": span.metadata})


def _io_of(value: Json, kind: str, documents_on: str) -> Fields:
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
        return value | _not_empty({"messages": _wire_messages(value.get("messages", []))})
    return {"value": _as_text(value)}


def _wire_messages(messages: Sequence[Message]) -> Sequence[Message]:
    """Tool calls and results in OpenAI's shape get Datadog's. The rest goes as it came."""
    if all(map(_OPENAI_KEYS.isdisjoint, messages)):
        return messages
    wire: list[Message] = []
    names: Fields = {}  # of the tools, by the id of the call
    for given in messages:
        message = {key: value for key, value in given.items() if key not in _OPENAI_KEYS}
        message["content"] = "" if given.get("content") is None else given["content"]
        if given.get("reasoning"):
            wire.append({"role": "reasoning", "content": _as_text(given["reasoning"])})
        if calls := given.get("tool_calls"):
            if not _all_have(calls, "function", "name"):
                raise BadRow("invalid_value", "tool_calls must be a list of calls of named tools")
            message["tool_calls"] = [_wire_call(call) for call in calls]
            names |= {str(call.get("tool_id")): call.get("name") for call in message["tool_calls"]}
        if given.get("tool_call_id") is not None:
            tool_id = str(given["tool_call_id"])
            result = {
                "name": message.pop("name", None) or names.get(tool_id) or "",
                "result": _as_text(message["content"]),
                "tool_id": tool_id,
                "type": "tool_result",
            }
            message |= {"content": "", "tool_results": [result]}
        wire.append(message)
    return wire


def _wire_call(call: Fields) -> Fields:
    if not isinstance(function := call.get("function"), dict):
        return call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = parse_json(arguments)
    return {
        "name": function.get("name") or "",
        # Datadog takes only an object, and a model's arguments may be broken JSON.
        "arguments": arguments if isinstance(arguments, dict) else {"value": _as_text(arguments)},
        "tool_id": str(call.get("id") or ""),
        "type": call.get("type") or "function",
    }


def _is_wire_form(value: Fields) -> bool:
    return (
        value.keys() <= _IO_KEYS
        and not value.keys().isdisjoint(("value", "messages", "documents"))
        and isinstance(value.get("value", ""), str)
        and isinstance(value.get("prompt", {}), dict)
        and ("messages" not in value or _all_have(value["messages"], "role", "content"))
        and ("documents" not in value or _all_have(value["documents"], "text", "id"))
    )


def _all_have(items: Json, one_key: str, or_other: str) -> bool:
    if not (isinstance(items, list | tuple) and items):
        return False
    return all(isinstance(item, dict) and (one_key in item or or_other in item) for item in items)


def _link(link: Fields) -> Fields:
    ids = {key: link.get(key) for key in ("trace_id", "span_id")}
    for key, value in ids.items():
        if type(value) not in (str, int) or value == "":
            raise BadRow("invalid_link", f"a span link has no {key}")
    return link | {key: str(value) for key, value in ids.items()}


class EvaluationRow(BaseModel, defer_build=True):
    label: str = ""
    span_id: _Id = ""
    trace_id: _Id = ""
    tag_key: str = ""
    tag_value: _Id = ""
    metric_type: str = ""
    score_value: _Number | None = None
    categorical_value: str | None = None
    boolean_value: bool | None = None
    json_value: Fields | None = None
    ml_app: str = ""
    timestamp_ms: _Number = 0
    assessment: str = ""
    reasoning: str = ""
    metadata: Fields | None = None
    tags: _Tags = ""


_EVALUATION_READER = _RowReader(
    EvaluationRow,
    aliases=dict.fromkeys(("join_on", "join_on.span", "join_on.tag"), _NESTED)
    | {f"join_on.span.{name}": name for name in ("span_id", "trace_id")}
    | {f"join_on.tag.{part}": f"tag_{part}" for part in ("key", "value")}
    | {"eval_metric_metadata": "metadata"},
    codes={"label": "missing_label", "timestamp_ms": "invalid_timing"}
    | dict.fromkeys(("span_id", "trace_id", "tag_key", "tag_value"), "invalid_join"),
)


def encode_evaluation(row: Json, stamp: Stamp, concerns: Concerns) -> bytes:
    """One metric. Raises `BadRow`."""
    given = _EVALUATION_READER.read(row, concerns)
    if not given.label.strip():
        raise BadRow("missing_label", "label is missing")
    if "." in given.label:
        raise BadRow("invalid_value", f"a label may not hold a dot, as {given.label!r} does")
    if (assessment := given.assessment.strip().lower()) not in ("", "pass", "fail"):
        raise BadRow("invalid_value", f"assessment must be pass or fail, not {given.assessment!r}")
    if not 0 <= given.timestamp_ms <= _MAX_INT64:
        raise BadRow("invalid_timing", "timestamp_ms must be in milliseconds since 1970")
    metric_type, value = _value_of(given)
    timestamp_ms = round(given.timestamp_ms) or time.time_ns() // 1_000_000
    wire = {
        "join_on": _join_of(given),
        "label": given.label,
        "metric_type": metric_type,
        f"{metric_type}_value": value,
        "ml_app": _checked_app(given.ml_app) or stamp.ml_app,
        "timestamp_ms": timestamp_ms,
        "tags": _merge_tags({"ddtrace.version": exporter_version()}, _tags_of(given.tags), {}),
    }
    optional = {"assessment": assessment, "reasoning": given.reasoning, "metadata": given.metadata}
    data = encode(wire | _not_empty(optional))
    concerns.check_age(timestamp_ms)
    return data


def _join_of(row: EvaluationRow) -> Fields:
    span = {"span_id": str(row.span_id), "trace_id": str(row.trace_id)}
    tag = {"key": row.tag_key, "value": str(row.tag_value)}
    if all(span.values()) and not any(tag.values()):
        return {"span": span}
    if all(tag.values()) and not any(span.values()):
        return {"tag": tag}
    raise BadRow(
        "invalid_join", "give exactly one join: span_id with trace_id, or tag_key with tag_value"
    )


def _value_of(row: EvaluationRow) -> tuple[str, Json]:
    values = (row.score_value, row.categorical_value, row.boolean_value, row.json_value)
    present = [pair for pair in zip(_METRIC_TYPES, values, strict=True) if pair[1] is not None]
    if len(present) != 1:
        names = ", ".join(f"{each}_value" for each in _METRIC_TYPES)
        raise BadRow("invalid_value", f"give exactly one of {names}; this row has {len(present)}")
    metric_type, value = present[0]
    if isinstance(value, float) and not math.isfinite(value):
        raise BadRow("invalid_value", f"score_value must be a finite number, not {value}")
    if value in ({}, ""):
        raise BadRow("invalid_value", f"{metric_type}_value is empty")
    if row.metric_type.strip().lower() not in ("", metric_type):
        raise BadRow(
            "type_mismatch", f"metric_type is {row.metric_type!r}, but the value is {metric_type}"
        )
    return metric_type, value
