"""The `rest` backend: Datadog's HTTP API."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from llmobs_tui.engine.base.json_input import parse_json
from llmobs_tui.engine.base.limits import MAX_CASES, MAX_ROW_BYTES
from llmobs_tui.engine.base.retries import requested_wait
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.datadog.backend import (
    Fields,
    ModelCall,
    as_messages,
    experiment_body,
    flattened,
    trace_not_found,
    with_id,
)
from llmobs_tui.engine.datadog.calls import (
    Answer,
    Call,
    CallFailed,
    CallLog,
    objects_in,
    text_in,
    unexpected,
)
from llmobs_tui.engine.datadog.connection import Connection
from llmobs_tui.engine.datadog.export.replies import error_text
from llmobs_tui.engine.datadog.paging import every_item, first_distinct

if TYPE_CHECKING:
    import ssl

    import httpx

Value = TypeVar("Value")

_UNSTABLE = "/api/unstable/llm-obs/v1"
_V2 = "/api/v2/llm-obs/v1"
_PAGE_SIZE = "100"
_ERROR_CHARS = 4000  # a refused metric's cause comes at the end of a long detail


class RestBackend:
    name = "rest"
    version: str | None = "v2"

    def __init__(self, connection: Connection, log: CallLog) -> None:
        self._connection = connection
        self._log = log

    def check(self, *, for_dataset: bool) -> None:
        self._page(Call("check", "list projects"), f"{_V2}/projects", {"page[limit]": "1"})

    def records(self, dataset_id: str) -> list[Fields]:
        call = Call("dataset", f"a page of data set {dataset_id}")
        items = self._items(call, f"{_UNSTABLE}/datasets/{dataset_id}/records", {})
        # One more than the limit is enough for the reader of cases to refuse the data set.
        return list(islice(items, MAX_CASES + 1))

    def latest_traces(self, ml_app: str, count: int) -> list[str]:
        spans = self._spans(f"the latest traces of {ml_app}", {"filter[ml_app]": ml_app})
        roots = (span for span in spans if span.get("parent_id") in (None, "", "undefined"))
        return first_distinct((text_in(span, "trace_id") for span in roots), count)

    def model_calls(self, trace_id: str) -> list[ModelCall]:
        spans = list(self._spans(f"trace {trace_id}", {"filter[trace_id]": trace_id}))
        if not spans:
            detail = f"no spans found for trace {trace_id}"
            raise trace_not_found(trace_id, self._connection.window, detail)
        return [_model_call(span) for span in spans if text_in(span, "span_kind") == "llm"]

    def create_experiment(self, name: str, project_id: str) -> str:
        return self._write(
            "experiment",
            f"create experiment {name}",
            ("POST", f"{_V2}/experiments"),
            {"name": name, "project_id": project_id},
            lambda body: text_in(_object(body).get("data"), "id"),
        )

    def read_experiment(self, experiment_id: str, project_id: str | None) -> Fields | None:
        call = Call("experiment", f"read experiment {experiment_id}")
        listed, _ = self._page(call, f"{_V2}/experiments", {"filter[id]": experiment_id})
        return with_id(listed, experiment_id)

    def update_experiment(self, experiment_id: str, project_id: str | None, fields: Fields) -> None:
        route = ("PATCH", f"{_V2}/experiments/{experiment_id}")
        self._write("experiment", json.dumps(fields), route, fields, _acknowledged)

    def submit_score(self, experiment_id: str, metric: Fields) -> None:
        no_span = {"metric_source": "summary", "span_id": "", "trace_id": ""}
        stored = metric | no_span | {"experiment_id": experiment_id}
        route = ("POST", f"{_UNSTABLE}/experiments/{experiment_id}/events")
        fields = {"scope": "experiments", "metrics": [stored], "tags": []}
        self._write("score", " ".join(metric["tags"]), route, fields, _acknowledged)

    def _spans(self, summary: str, filters: dict[str, str]) -> Iterator[Fields]:
        window = {"filter[from]": f"now-{self._connection.window}", "filter[to]": "now"}
        query = filters | window | {"sort": "-timestamp"}
        return map(flattened, self._items(Call("traces", summary), f"{_V2}/spans/events", query))

    def _items(self, call: Call, path: str, query: dict[str, str]) -> Iterator[Fields]:
        def page_at(cursor: str | None) -> tuple[list[Fields], Json]:
            place = {"page[cursor]": cursor} if cursor else {}
            return self._page(call, path, query | place | {"page[limit]": _PAGE_SIZE})

        return every_item(page_at)

    def _page(self, call: Call, path: str, query: dict[str, str]) -> tuple[list[Fields], Json]:
        def attempt() -> Answer[tuple[list[Fields], Json]]:
            status, body = self._request(call, "GET", path, query=query)
            reply = _object(body)
            items = objects_in(reply, "data")
            return Answer((items, _next_cursor(reply)), status, rows=len(items))

        return self._log.make(self.name, call, attempt)

    def _write(
        self,
        kind: str,
        summary: str,
        route: tuple[str, str],
        fields: Fields,
        read: Callable[[str], Value],
    ) -> Value:
        content = json.dumps(experiment_body(fields)).encode()
        call = Call(kind, summary, writes=True, size=len(content))

        def attempt() -> Answer[Value]:
            status, body = self._request(call, *route, content=content)
            return Answer(read(body), status, body)

        return self._log.make(self.name, call, attempt)

    def _request(
        self,
        call: Call,
        method: str,
        path: str,
        *,
        query: dict[str, str] | None = None,
        content: bytes | None = None,
    ) -> tuple[int, str]:
        import httpx

        api_key, app_key = self._connection.keys()
        url = self._connection.api_url + path
        headers = {"DD-API-KEY": api_key, "DD-APPLICATION-KEY": app_key}
        try:
            with httpx.stream(
                method,
                url,
                params=query,
                content=content,
                headers=headers | {"Content-Type": "application/json"},
                timeout=call.timeout_s,
                verify=_trust(),
            ) as response:
                body = _bounded_text(response)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise CallFailed(f"{url} cannot be reached ({error})", passing=True) from None
        except httpx.HTTPError as error:
            message = f"{url} gave no whole answer ({str(error) or type(error).__name__})"
            raise CallFailed(message, passing=True, may_have_landed=True) from None
        except (httpx.InvalidURL, ImportError, OSError, ValueError) as error:
            message = f"the address, proxy or certificate settings are unusable ({error})"
            raise CallFailed(message) from None
        if not response.is_success:
            status = response.status_code
            message = f"{method} {path} failed with {error_text(status, body, _ERROR_CHARS)}"
            raise CallFailed.for_status(status, message, requested_wait(response.headers))
        return response.status_code, body


@cache
def _trust() -> "ssl.SSLContext":
    """Made once: loading the certificates takes longer than most calls."""
    import httpx

    return httpx.create_ssl_context()


def _bounded_text(response: "httpx.Response") -> str:
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > MAX_ROW_BYTES:
            raise unexpected(f"at most the limit of {MAX_ROW_BYTES // 1_000_000} MB", "more")
    return body.decode(errors="replace")


def _object(body: str) -> Fields:
    try:
        reply = parse_json(body)
    except ValueError:
        reply = None
    if isinstance(reply, dict):
        return reply
    raise unexpected("a JSON object", body)


def _acknowledged(body: str) -> None:
    """Datadog answers with no bytes at all. A web page comes from something in between."""
    if body.strip() and _object(body).get("errors"):
        raise unexpected("an acknowledgement", body)


def _next_cursor(reply: Fields) -> Json:
    meta = reply.get("meta") or {}
    if not isinstance(meta, dict) or not isinstance(page := meta.get("page") or {}, dict):
        raise unexpected('a cursor under "meta"', meta)
    if meta.get("status") == "timeout":
        raise CallFailed("Datadog's search timed out, so its results are partial", passing=True)
    return meta.get("after") or page.get("after")


def _model_call(span: Fields) -> ModelCall:
    sent, received = span.get("input") or {}, span.get("output") or {}
    if not (isinstance(sent, dict) and isinstance(received, dict)):
        raise unexpected('objects under "input" and "output"', span)
    messages = as_messages(sent.get("messages")) + as_messages(received.get("messages"))
    return ModelCall(text_in(span, "span_id"), messages, sent.get("value"), received.get("value"))
