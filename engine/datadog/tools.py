"""Datadog's trace and score tools. MCP calls them by name, and pup has a subcommand for each."""

from collections.abc import Callable, Iterator

from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.datadog.backend import every_item, first_distinct, trace_not_found
from llmobs_tui.engine.datadog.calls import (
    BadData,
    Call,
    CallFailed,
    objects_in,
    text_in,
    unexpected,
)

SEARCH = "search_llmobs_spans"
DETAILS = "get_llmobs_span_details"
CONTENT = "get_llmobs_span_content"

# Calls a tool with these arguments and the time window, and gives its reply.
Ask = Callable[[Call, str, Fields], Json]

_PAGE_SIZE = 100
# Content is cut at `max_tokens`. A span holds at most 5 MB, which is fewer tokens than this.
_ALL_TOKENS = 5_000_000
_ANSWER_ROLES = ("assistant", "reasoning")


def latest_traces(ask: Ask, ml_app: str, count: int) -> list[str]:
    call = Call("traces", f"the latest traces of {ml_app}")
    # In a query, a colon or a slash has a meaning of its own.
    name = f'"{ml_app}"' if ":" in ml_app or "/" in ml_app else ml_app
    query = {"query": f"@ml_app:{name}", "root_spans_only": True, "limit": min(count, _PAGE_SIZE)}
    # The search is reported to return spans of other apps too.
    ours = (span for span in _search(ask, call, query) if span.get("ml_app", ml_app) == ml_app)
    return first_distinct((text_in(span, "trace_id") for span in ours), count)


def trace(ask: Ask, trace_id: str, window: str) -> list[Fields]:
    """By search, because the tool that gives a trace's tree may stop at its first level."""

    def about(tool: str, **arguments: Json) -> Json:
        call = Call("traces", f"trace {trace_id}: {tool}")
        return ask(call, tool, arguments | {"trace_id": trace_id})

    def found(**filters: Json) -> dict[str, Fields]:
        call = Call("traces", f"trace {trace_id}: {SEARCH}")
        spans = _search(ask, call, filters | {"trace_id": trace_id, "limit": _PAGE_SIZE})
        ours = (span for span in spans if text_in(span, "trace_id") == trace_id)
        return {text_in(span, "span_id"): _without_previews(span) for span in ours}

    def content(span_id: str, field: str) -> Json:
        reply = about(CONTENT, span_id=span_id, field=field, max_tokens=_ALL_TOKENS)
        if not isinstance(reply, dict) or "content" not in reply:
            raise unexpected('a field under "content"', reply)
        if reply.get("truncated") or reply.get("is_truncated"):
            raise BadData(
                f"Datadog cut the {field} of span {span_id} in trace {trace_id} short. "
                'Set datadog_backend = "rest", which reads spans whole'
            )
        return reply["content"]

    spans = found(span_kind="llm")
    details = objects_in(about(DETAILS, span_ids=list(spans)), "spans") if spans else []
    # A span with no path to the root has no details, but its content can still be read.
    fields = {each.get("span_id"): each.get("content_info") for each in details}
    if not all(isinstance(each, dict | None) for each in fields.values()):
        raise unexpected('an object under "content_info"', details)
    for span_id, span in spans.items():
        if (held := fields.get(span_id)) is None or "messages" in held:
            span |= _sides_of(_messages(content(span_id, "messages")))
        else:
            sides = (side for side in ("input", "output") if side in held)
            span |= {side: {"value": content(span_id, side)} for side in sides}
    if not (spans := found(root_spans_only=True) | spans):
        raise trace_not_found(trace_id, window)
    return list(spans.values())


def check_ingested(reply: Json) -> None:
    """A score cannot be read back, so this acknowledgement is the only proof of it."""
    count = reply.get("metrics_ingested") if isinstance(reply, dict) else None
    if count == 0:
        raise CallFailed(f"Datadog ingested no metric: {reply}")
    if count != 1:
        raise unexpected('"metrics_ingested": 1', reply)


def _search(ask: Ask, call: Call, filters: Fields) -> Iterator[Fields]:
    def page_at(cursor: str | None) -> tuple[list[Fields], Json]:
        reply = ask(call, SEARCH, filters | ({"cursor": cursor} if cursor else {}))
        return objects_in(reply, "spans"), reply.get("next_cursor")

    return every_item(page_at)


def _without_previews(found: Fields) -> Fields:
    """The search cuts input and output short, and counts in milliseconds."""
    span = {name: value for name, value in found.items() if name not in ("input", "output")}
    for in_ms, in_ns in (("start_ms", "start_ns"), ("duration_ms", "duration")):
        if isinstance(found.get(in_ms), int | float):
            span.setdefault(in_ns, round(found[in_ms] * 1_000_000))
    return span


def _messages(content: Json) -> list[Fields]:
    try:
        messages = parse_json(content) if isinstance(content, str) else content or []
    except ValueError:
        messages = None
    if isinstance(messages, list) and all(isinstance(each, dict) for each in messages):
        return messages
    raise unexpected("a whole list of messages", content)


def _sides_of(messages: list[Fields]) -> Fields:
    """The tools give what was sent and what came back as one list.

    ddtrace gives a plain text the role "", on either side, so only a last one is the answer.
    """
    end = len(messages)
    if end > 1 and not messages[-1].get("role"):
        end -= 1
    while end and messages[end - 1].get("role") in _ANSWER_ROLES:
        end -= 1
    return {"input": {"messages": messages[:end]}, "output": {"messages": messages[end:]}}
