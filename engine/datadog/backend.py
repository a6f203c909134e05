"""What the three backends share: their interface, the keys, paging, and reading replies.

Datadog's trace tools are here too: MCP calls them by name, and pup has a subcommand for each.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from llmobs_tui.engine.core.config.experiment import DatadogConfig
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.redaction import protect, redact
from llmobs_tui.engine.core.values import Fields, Json, as_text, shorten
from llmobs_tui.engine.datadog.calls import (
    BadData,
    Call,
    CallFailed,
    CallLog,
    Success,
    resolve_site,
)

_MCP_PATH = "/v1/mcp?toolsets=llmobs"
_KEY_NAMES = ("DD_API_KEY", "DD_APP_KEY")
_MAX_EMPTY_PAGES = 3
SEARCH = "search_llmobs_spans"
DETAILS = "get_llmobs_span_details"
CONTENT = "get_llmobs_span_content"

# Calls a tool with these arguments and the time window, and gives its reply.
Ask = Callable[[Call, str, Fields], Json]

PAGE_SIZE = 100
# Content is cut at `max_tokens`. A span holds at most 5 MB, which is fewer tokens than this.
_ALL_TOKENS = 5_000_000
_ANSWER_ROLES = ("assistant", "reasoning")


@dataclass(frozen=True)
class Connection:
    api_url: str
    mcp_url: str
    window: str
    env: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, settings: DatadogConfig, env: Mapping[str, str]) -> "Connection":
        env = dict(env)
        site = resolve_site(settings.site, env)
        if settings.site or env.get("DD_SITE"):
            env["DD_SITE"] = site  # so that pup talks to the same site
        for name in _KEY_NAMES:
            protect(env.get(name, ""))
        return cls(
            api_url=(settings.api_url or f"https://api.{site}").rstrip("/"),
            mcp_url=settings.mcp_url or f"https://mcp.{site}{_MCP_PATH}",
            window=settings.window,
            env=env,
        )

    @property
    def has_keys(self) -> bool:
        return all(self.env.get(name, "").strip() for name in _KEY_NAMES)

    def keys(self) -> tuple[str, str]:
        """The API key and the application key."""
        api_key, app_key = (self.env.get(name, "").strip() for name in _KEY_NAMES)
        if missing := [name for name in _KEY_NAMES if not self.env.get(name, "").strip()]:
            raise CallFailed(f"set {' and '.join(missing)}, in the environment or in env_file")
        if not re.fullmatch(r"[!-~]+", api_key + app_key):
            raise CallFailed("DD_API_KEY or DD_APP_KEY holds a character that no key has")
        return api_key, app_key


class Backend(ABC):
    """Every method raises `CallFailed`.

    A read retries itself. A write makes one attempt, and `Datadog.write` decides on more.
    """

    name: str
    version: str | None = None  # known after `check`

    def __init__(self, connection: Connection, log: CallLog) -> None:
        self._connection = connection
        self._log = log

    @abstractmethod
    def check(self, *, for_dataset: bool) -> None: ...

    @abstractmethod
    def records(self, dataset_id: str) -> list[Fields]:
        """The whole data set, or an error."""

    @abstractmethod
    def latest_traces(self, ml_app: str, count: int) -> list[str]: ...

    @abstractmethod
    def trace(self, trace_id: str) -> list[Fields]:
        """At least its root and its LLM spans, in the flat shape of Datadog's span search."""

    @abstractmethod
    def read_experiment(self, experiment_id: str, project_id: str | None) -> Fields | None:
        """None when Datadog does not list it."""

    @abstractmethod
    def create_experiment(self, name: str, project_id: str) -> Success[str]:
        """Its value is the new id."""

    @abstractmethod
    def update_experiment(
        self, experiment_id: str, project_id: str | None, fields: Fields
    ) -> Success[None]: ...

    @abstractmethod
    def submit_score(self, experiment_id: str, metric: Fields) -> Success[None]: ...


def unexpected(wanted: str, reply: Json) -> CallFailed:
    return CallFailed(
        f"Datadog's reply has an unexpected shape: {wanted} was expected, and it says "
        f"{shorten(redact(as_text(reply)), 300) or 'nothing'}",
        may_have_landed=True,
    )


def objects_in(reply: Json, key: str) -> list[dict[str, Json]]:
    """The list under `key`. Its absence is an error, so that it never reads as no data."""
    items = reply.get(key) if isinstance(reply, dict) else None
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return items
    raise unexpected(f'a list of objects under "{key}"', reply)


def text_in(reply: Json, key: str) -> str:
    text = reply.get(key) if isinstance(reply, dict) else None
    if isinstance(text, str) and text:
        return text
    raise unexpected(f'a text under "{key}"', reply)


def flattened(resource: Fields) -> Fields:
    """A resource's fields with its id. Datadog's models disagree on whether they are nested."""
    attributes = resource.get("attributes")
    return attributes | {"id": resource.get("id")} if isinstance(attributes, dict) else resource


def with_id(resources: Iterable[Fields], wanted: str) -> Fields | None:
    return next((flattened(each) for each in resources if each.get("id") == wanted), None)


def experiment_body(fields: Fields) -> Fields:
    return {"data": {"type": "experiments", "attributes": fields}}


def shows_update(experiment: Fields | None, fields: Fields) -> bool:
    """Whether an update shows in an experiment that was read back."""
    return experiment is not None and all(
        _without_nulls(experiment.get(name)) == _without_nulls(value)
        for name, value in fields.items()
    )


def _without_nulls(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None}
    return value


def trace_not_found(trace_id: str, window: str) -> BadData:
    return BadData(
        f"Trace {trace_id} was not found in the last {window}: no spans found for trace "
        f"{trace_id}. Check the id, or widen `window` under [datadog]"
    )


def every_item(page_at: Callable[[str | None], tuple[list[Fields], Json]]) -> Iterator[Fields]:
    """`page_at` takes a cursor, and gives a page with the next cursor."""
    cursor: str | None = None
    seen: set[str] = set()
    empty_pages = 0
    while True:
        items, cursor = page_at(cursor)
        yield from items
        if not isinstance(cursor, str | None):
            raise unexpected("a cursor", cursor)
        if not cursor or (cursor in seen and not items):
            return
        empty_pages = 0 if items else empty_pages + 1
        if cursor in seen or empty_pages > _MAX_EMPTY_PAGES:
            raise CallFailed(
                f"the paging stopped advancing at page {len(seen) + 1}, before it reached an end, "
                "so what was read may be only a part"
            )
        seen.add(cursor)


def first_distinct(ids: Iterator[str], count: int) -> list[str]:
    """Stops reading `ids` as soon as it has `count` of them."""
    found: dict[str, None] = {}
    while len(found) < count and (each := next(ids, None)) is not None:
        found[each] = None
    return list(found)


def latest_traces_by_tools(ask: Ask, ml_app: str, count: int) -> list[str]:
    call = Call("traces", f"the latest traces of {ml_app}")
    # In a query, a colon or a slash has a meaning of its own.
    name = f'"{ml_app}"' if ":" in ml_app or "/" in ml_app else ml_app
    query = {"query": f"@ml_app:{name}", "root_spans_only": True, "limit": min(count, PAGE_SIZE)}
    # The search is reported to return spans of other apps too.
    ours = (span for span in _search(ask, call, query) if span.get("ml_app", ml_app) == ml_app)
    return first_distinct((text_in(span, "trace_id") for span in ours), count)


def trace_by_tools(ask: Ask, trace_id: str, window: str) -> list[Fields]:
    """By search, because the tool that gives a trace's tree may stop at its first level."""

    def ask_about(tool: str, **arguments: Json) -> Json:
        call = Call("traces", f"trace {trace_id}: {tool}")
        return ask(call, tool, arguments | {"trace_id": trace_id})

    def found(**filters: Json) -> dict[str, Fields]:
        call = Call("traces", f"trace {trace_id}: {SEARCH}")
        spans = _search(ask, call, filters | {"trace_id": trace_id, "limit": PAGE_SIZE})
        ours = (span for span in spans if text_in(span, "trace_id") == trace_id)
        return {text_in(span, "span_id"): _without_previews(span) for span in ours}

    def content(span_id: str, part: str) -> Json:
        reply = ask_about(CONTENT, span_id=span_id, field=part, max_tokens=_ALL_TOKENS)
        if not isinstance(reply, dict) or "content" not in reply:
            raise unexpected('a field under "content"', reply)
        if reply.get("truncated") or reply.get("is_truncated"):
            raise BadData(
                f"Datadog cut the {part} of span {span_id} in trace {trace_id} short. "
                'Set datadog_backend = "rest", which reads spans whole'
            )
        return reply["content"]

    spans = found(span_kind="llm")
    details = objects_in(ask_about(DETAILS, span_ids=list(spans)), "spans") if spans else []
    # A span with no path to the root has no details, but its content can still be read.
    fields = {each.get("span_id"): each.get("content_info") for each in details}
    if not all(isinstance(each, dict | None) for each in fields.values()):
        raise unexpected('an object under "content_info"', details)
    for span_id, span in spans.items():
        if (held := fields.get(span_id)) is None or "messages" in held:
            span |= _input_and_output(_messages(content(span_id, "messages")))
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


def _input_and_output(messages: list[Fields]) -> Fields:
    """The tools give what was sent and what came back as one list.

    ddtrace gives a plain text the role "", on either side, so only a last one is the answer.
    """
    end = len(messages)
    if end > 1 and not messages[-1].get("role"):
        end -= 1
    while end and messages[end - 1].get("role") in _ANSWER_ROLES:
        end -= 1
    return {"input": {"messages": messages[:end]}, "output": {"messages": messages[end:]}}
