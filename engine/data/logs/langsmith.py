"""LangSmith's runs: from its API, its command line, its bulk export, or an SDK's uploads."""

import ast
import warnings
from collections.abc import Iterator

from llmobs_tui.engine.core.json_input import as_json
from llmobs_tui.engine.core.messages import at, first_of, objects, payload, to_str
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.logs.format import Context, LogFormat
from llmobs_tui.engine.data.logs.spans import SourceScore, Span, nanoseconds, usage_of

_UPLOADS = ("post", "patch")
_ENVELOPES = ("run", "data", "payload", "body")
_THREADS = ("thread_id", "session_id", "conversation_id")  # a run's own `session_id` is its project
_LONGEST_REPR = 100_000


def _recognises(record: Fields) -> bool:
    return _is_run(record) or any(map(_is_run, _uploaded(record)))


def _is_run(record: Json) -> bool:
    if not isinstance(record, dict) or not ("id" in record or "run_id" in record):
        return False
    is_patch = {"end_time", "outputs"} <= record.keys() or {"end_time", "error"} <= record.keys()
    is_linked = "trace_id" in record or "parent_run_id" in record
    return "dotted_order" in record or (is_linked and ("run_type" in record or is_patch))


def _uploaded(record: Fields) -> list[Json]:
    names: tuple[str, ...] = _UPLOADS
    if any(isinstance(value, str) and value.lower() in _UPLOADS for value in record.values()):
        names += _ENVELOPES
    groups = [record[name] for name in names if record.get(name)]
    return [run for group in groups for run in (group if isinstance(group, list) else [group])]


def _read(record: Fields, context: Context) -> Iterator[Span]:
    waiting = [record] if _is_run(record) else objects(_uploaded(record), "runs")[::-1]
    while waiting:
        run = waiting.pop()
        yield _span(run)
        waiting += objects(run.get("child_runs") or None, "child_runs")[::-1]


def _span(run: Fields) -> Span:
    metadata = at(payload(run.get("extra")), "metadata") or payload(run.get("custom_metadata"))
    metadata = metadata if isinstance(metadata, dict) else {}
    # Each step of it is a run's start, "Z" and its id, from the root down.
    order = [step.partition("Z") for step in to_str(run.get("dotted_order")).split(".")]
    started = order[-1][0]
    span = Span(
        to_str(run.get("trace_id")) or order[0][2],
        to_str(first_of(run, "id", "run_id")),
        to_str(run.get("parent_run_id")),
        name=to_str(run.get("name")),
        start=nanoseconds(f"{started[:15]}.{started[15:]}") or nanoseconds(run.get("start_time")),
        end=nanoseconds(run.get("end_time")) if isinstance(run.get("end_time"), str) else 0,
        input=payload(run.get("inputs")),
        output=payload(run.get("outputs")),
        error=to_str(run.get("error")).split("Traceback (most")[0].strip() or None,
        session=to_str(first_of(metadata, *_THREADS) or run.get("thread_id")),
        model=to_str(metadata.get("ls_model_name")),
        metadata={k: v for k, v in metadata.items() if not k.startswith(("ls_", "langgraph_"))},
    )
    if span.error is None and (run.get("error") or run.get("status") == "error"):
        span.error = to_str(run.get("error")) or "The run failed."
    if tags := payload(run.get("tags")):
        span.metadata["tags"] = tags
    counts = run.get("token_usage") or run
    span.usage = usage_of(
        at(counts, "prompt_tokens") or at(span.output, "usage_metadata", "input_tokens"),
        at(counts, "completion_tokens") or at(span.output, "usage_metadata", "output_tokens"),
        at(run.get("costs") or run, "total_cost"),
    )
    if run.get("run_type") == "llm":
        span.kind = "llm"
    elif run.get("run_type") == "tool":
        span.kind, span.input = "tool", _arguments(span.input)
    elif run.get("run_type"):
        span.kind = "wrapper" if run["run_type"] == "chain" else "step"
    if isinstance(feedback := payload(run.get("feedback_stats")), dict):
        span.scores = [SourceScore(name, at(stats, "avg")) for name, stats in feedback.items()]
    return span


def _arguments(inputs: Json) -> Json:
    """LangChain records a tool's arguments as Python prints them."""
    text = at(inputs, "input")
    if not (isinstance(text, str) and text.startswith("{") and len(text) < _LONGEST_REPR):
        return inputs
    try:
        with warnings.catch_warnings(action="ignore"):
            return as_json(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return payload(text)


FORMAT = LogFormat("langsmith", "LangSmith", _recognises, _read)
