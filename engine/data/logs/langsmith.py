"""LangSmith's runs: from its API, its command line, its bulk export, or an SDK's uploads."""

from collections.abc import Iterable, Iterator

from llmobs_tui.engine.core.messages import at, first_of, mapping, payload, to_str, tokens_in
from llmobs_tui.engine.core.messages.fields import items_of
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.logs.conventions import own_metadata
from llmobs_tui.engine.data.logs.format import Context, Found, LogFormat, each_span
from llmobs_tui.engine.data.logs.spans import (
    SourceScore,
    Span,
    kind_of,
    nanoseconds,
    usage_of,
)

_UPLOADS = ("post", "patch")
_ENVELOPES = ("run", "data", "payload", "body")
_THREADS = ("thread_id", "session_id", "conversation_id")  # a run's own `session_id` is its project


def _recognises(record: Fields) -> bool:
    return _is_run(record) or _is_feedback(record) or any(map(_is_run, _uploaded(record)))


def _is_run(record: Json) -> bool:
    if not isinstance(record, dict) or not ("id" in record or "run_id" in record):
        return False
    is_patch = {"end_time", "outputs"} <= record.keys() or {"end_time", "error"} <= record.keys()
    is_linked = "trace_id" in record or "parent_run_id" in record
    return "dotted_order" in record or (is_linked and ("run_type" in record or is_patch))


def _is_feedback(record: Fields) -> bool:
    return {"key", "run_id", "feedback_source"} <= record.keys()


def _uploaded(record: Fields) -> list[Json]:
    names: tuple[str, ...] = _UPLOADS
    if any(isinstance(value, str) and value.lower() in _UPLOADS for value in record.values()):
        names += _ENVELOPES
    groups = [record[name] for name in names if record.get(name)]
    return [run for group in groups for run in (group if isinstance(group, list) else [group])]


def _read(record: Fields, context: Context) -> Iterable[Found]:
    if _is_feedback(record):
        name, comment, run = (to_str(record.get(each)) for each in ("key", "comment", "run_id"))
        return [SourceScore(name, first_of(record, "score", "value"), comment, span=run)]
    return each_span([record] if _is_run(record) else _uploaded(record), _with_children)


def _with_children(root: Fields) -> Iterator[Span]:
    waiting = [root]
    while waiting:
        run = waiting.pop()
        yield _span(run)
        waiting += [each for each in items_of(run.get("child_runs")) if isinstance(each, dict)][
            ::-1
        ]


def _span(run: Fields) -> Span:
    extra = payload(run.get("extra"))
    metadata = mapping(
        at(extra, "metadata") or payload(first_of(run, "custom_metadata", "metadata"))
    )
    # Each step of it is a run's start, "Z" and its id, from the root down.
    order = [step.partition("Z") for step in to_str(run.get("dotted_order")).split(".")]
    started = order[-1][0]
    above = [step[2] for step in order[:-1]] or items_of(payload(run.get("parent_run_ids")))
    span = Span(
        to_str(run.get("trace_id")) or order[0][2],
        to_str(first_of(run, "id", "run_id")),
        to_str(run.get("parent_run_id") or next(reversed(above), None)),
        kind_of(to_str(run.get("run_type"))),
        name=to_str(run.get("name")),
        start=nanoseconds(f"{started[:15]}.{started[15:]}") or nanoseconds(run.get("start_time")),
        end=nanoseconds(run.get("end_time")),
        input=payload(run.get("inputs")),
        output=payload(run.get("outputs")),
        tools=at(extra, "invocation_params", "tools"),
        error=to_str(run.get("error")).split("Traceback (most")[0].strip() or None,
        session=to_str(first_of(metadata, *_THREADS) or run.get("thread_id")),
        call_id=to_str(at(extra, "tool_call_id")),
        model=to_str(metadata.get("ls_model_name")),
        metadata=own_metadata(metadata),
    )
    if span.error is None and (run.get("error") or to_str(run.get("status")).lower() == "error"):
        span.error = to_str(run.get("error")) or "The run failed."
    if tags := payload(run.get("tags")):
        span.metadata["tags"] = tags
    for side in ("inputs", "outputs"):
        if not run.get(side) and (preview := run.get(f"{side}_preview")):
            span.unread[f"{side}_preview without the whole {side}"] = preview
    counts = run.get("token_usage") or run
    cost = at(run.get("costs") or run, "total_cost")
    span.usage = usage_of(at(counts, "prompt_tokens"), at(counts, "completion_tokens"), cost)
    if not span.usage.get("input_tokens"):  # the server has not yet added them up
        span.usage |= tokens_in(metadata.get("usage_metadata"))
    if span.kind == "tool" and isinstance(arguments := payload(at(span.input, "input")), dict):
        span.input = arguments if len(span.input) == 1 else span.input
    if span.kind == "tool" and "triggered" in metadata and not span.input:
        span.kind = "step"  # a guardrail of the OpenAI Agents SDK
    if isinstance(feedback := payload(run.get("feedback_stats")), dict):
        span.scores = [SourceScore(name, at(stats, "avg")) for name, stats in feedback.items()]
    return span


FORMAT = LogFormat("langsmith", "LangSmith", _recognises, _read)
