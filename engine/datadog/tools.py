"""Datadog's trace and score tools. MCP calls them by name, and pup has a subcommand for each."""

from collections.abc import Callable, Iterator

from llmobs_tui.engine.base.json_input import parse_json
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.datadog.backend import (
    Fields,
    ModelCall,
    as_messages,
    every_item,
    first_distinct,
    trace_not_found,
)
from llmobs_tui.engine.datadog.calls import Call, CallFailed, objects_in, text_in, unexpected

SEARCH = "search_llmobs_spans"
TREE = "get_llmobs_trace"
EXPAND = "expand_llmobs_spans"
DETAILS = "get_llmobs_span_details"
CONTENT = "get_llmobs_span_content"

# Calls a tool with these arguments and the time window, and gives its reply.
Ask = Callable[[Call, str, Fields], Json]

_PAGE_SIZE = 100


def latest_traces(ask: Ask, ml_app: str, count: int) -> list[str]:
    call = Call("traces", f"the latest traces of {ml_app}")
    # In a query, a colon or a slash has a meaning of its own.
    name = f'"{ml_app}"' if ":" in ml_app or "/" in ml_app else ml_app
    query = {"query": f"@ml_app:{name}", "root_spans_only": True, "limit": min(count, _PAGE_SIZE)}

    def page_at(cursor: str | None) -> tuple[list[Fields], Json]:
        reply = ask(call, SEARCH, query | ({"cursor": cursor} if cursor else {}))
        return objects_in(reply, "spans"), reply.get("next_cursor")

    # The search is reported to return spans of other apps too.
    ours = (span for span in every_item(page_at) if span.get("ml_app", ml_app) == ml_app)
    return first_distinct((text_in(span, "trace_id") for span in ours), count)


def model_calls(ask: Ask, trace_id: str, window: str) -> list[ModelCall]:
    def about(tool: str, **arguments: Json) -> Json:
        return ask(Call("traces", f"trace {trace_id}: {tool}"), tool, arguments | trace)

    def content(span_id: str, field: str) -> Json:
        reply = about(CONTENT, span_id=span_id, field=field)
        if not isinstance(reply, dict) or "content" not in reply or reply.get("truncated"):
            raise unexpected('the whole field under "content"', reply)
        return reply["content"]

    def read(span_id: str, fields: Json) -> ModelCall:
        if fields is None or "messages" in fields:
            return ModelCall(span_id, _messages(content(span_id, "messages")))
        sides = (content(span_id, side) if side in fields else None for side in ("input", "output"))
        return ModelCall(span_id, [], *sides)

    trace = {"trace_id": trace_id}
    try:
        span_ids = _llm_span_ids(about)
    except CallFailed as failure:
        if "no spans found" in failure.message:
            raise trace_not_found(trace_id, window, failure.message) from None
        raise
    details = objects_in(about(DETAILS, span_ids=span_ids), "spans") if span_ids else []
    # A span with no path to the root has no details, but its content can still be read.
    fields = {each.get("span_id"): each.get("content_info") for each in details}
    if not all(isinstance(each, dict | None) for each in fields.values()):
        raise unexpected('an object under "content_info"', details)
    return [read(span_id, fields.get(span_id)) for span_id in span_ids]


def check_ingested(reply: Json) -> None:
    """A score cannot be read back, so this acknowledgement is the only proof of it."""
    count = reply.get("metrics_ingested") if isinstance(reply, dict) else None
    if count == 0:
        raise CallFailed(f"Datadog ingested no metric: {reply}")
    if count != 1:
        raise unexpected('"metrics_ingested": 1', reply)


def _llm_span_ids(about: Callable[..., Json]) -> list[str]:
    kinds: dict[str, str] = {}
    expanded: set[str] = set()
    reply = about(TREE, include_tree=True)
    while True:
        nodes = list(_nodes(reply))
        if not nodes:
            raise unexpected('spans with "span_id" and "span_kind"', reply)
        kinds |= {text_in(node, "span_id"): node["span_kind"] for node in nodes}
        collapsed = {node["span_id"] for node in nodes if node.get("collapsed")} - expanded
        if not collapsed:
            return [span_id for span_id, kind in kinds.items() if kind == "llm"]
        expanded |= collapsed
        reply = about(EXPAND, span_ids=sorted(collapsed))


def _nodes(value: Json) -> Iterator[Fields]:
    """The spans anywhere in a reply, since the names of a tree's branches are unconfirmed."""
    if isinstance(value, dict):
        if "span_id" in value and "span_kind" in value:
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _nodes(item)


def _messages(content: Json) -> list[Fields]:
    if isinstance(content, str):
        try:
            content = parse_json(content)
        except ValueError:
            raise unexpected("a whole list of messages", content) from None
    return as_messages(content)
