"""An evaluation row, checked and written as the intake wants it."""

import math
import time
from typing import Any

import msgspec

from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.datadog.connection import exporter_version
from llmobs_tui.engine.datadog.export.rows import (
    NESTED,
    BadRow,
    Concerns,
    ShapeReader,
    encode,
    ml_app_fault,
    set_tag,
    tags_of,
)
from llmobs_tui.engine.datadog.outbox import Stamp

_TYPES = ("score", "categorical", "boolean", "json")


class EvaluationRow(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    label: str = ""
    span_id: str | int = ""
    trace_id: str | int = ""
    tag_key: str = ""
    tag_value: str | int = ""
    metric_type: str = ""
    score_value: int | float | None = None
    categorical_value: str | None = None
    boolean_value: bool | None = None
    json_value: dict[str, Any] | None = None
    ml_app: str = ""
    timestamp_ms: int | float = 0
    assessment: str = ""
    reasoning: str = ""
    metadata: dict[str, Any] | None = None
    tags: list[str] | dict[str, Any] | str = ""


_READER = ShapeReader(
    EvaluationRow,
    aliases=dict.fromkeys(("join_on", "join_on.span", "join_on.tag"), NESTED)
    | {f"join_on.span.{name}": name for name in ("span_id", "trace_id")}
    | {f"join_on.tag.{part}": f"tag_{part}" for part in ("key", "value")}
    | {"eval_metric_metadata": "metadata"},
    codes={"label": "missing_label", "timestamp_ms": "invalid_timing"}
    | dict.fromkeys(("span_id", "trace_id", "tag_key", "tag_value"), "invalid_join"),
)


class EvaluationEncoder:
    def __init__(self, stamp: Stamp, concerns: Concerns) -> None:
        self._ml_app = stamp.ml_app
        self._concerns = concerns

    def encode(self, row: Json) -> bytes:
        """One metric. Raises `BadRow`."""
        given = _READER.read(row, self._concerns)
        _check(given)
        metric_type, value = _value_of(given)
        tags = tags_of(given.tags)
        set_tag(tags, "ddtrace.version", exporter_version())
        timestamp_ms = round(given.timestamp_ms) or time.time_ns() // 1_000_000
        wire = {
            "join_on": _join_of(given),
            "label": given.label,
            "metric_type": metric_type,
            f"{metric_type}_value": value,
            "ml_app": given.ml_app or self._ml_app,
            "timestamp_ms": timestamp_ms,
            "tags": tags,
        }
        optional = {
            "assessment": given.assessment.strip().lower(),
            "reasoning": given.reasoning,
            "metadata": given.metadata,
        }
        data = encode(wire | {key: each for key, each in optional.items() if each})
        self._concerns.check_age(timestamp_ms)
        return data


def _check(row: EvaluationRow) -> None:
    if not row.label.strip():
        raise BadRow("missing_label", "label is missing")
    if "." in row.label:
        raise BadRow("invalid_value", f"a label may not hold a dot, as {row.label!r} does")
    if row.assessment.strip().lower() not in ("", "pass", "fail"):
        raise BadRow("invalid_value", f"assessment must be pass or fail, not {row.assessment!r}")
    if not 0 <= row.timestamp_ms < 2**63:
        raise BadRow("invalid_timing", "timestamp_ms must be in milliseconds since 1970")
    if row.ml_app and (fault := ml_app_fault(row.ml_app)):
        raise BadRow("invalid_value", fault)


def _join_of(row: EvaluationRow) -> dict[str, Json]:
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
    present = [pair for pair in zip(_TYPES, values, strict=True) if pair[1] is not None]
    if len(present) != 1:
        names = ", ".join(f"{each}_value" for each in _TYPES)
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
