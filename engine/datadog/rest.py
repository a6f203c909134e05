"""The `rest` backend: Datadog's HTTP API."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from llmobs_tui.engine.core.errors import MAX_CASES
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.datadog.backend import (
    PAGE_SIZE,
    Backend,
    every_item,
    experiment_body,
    first_distinct,
    flattened,
    objects_in,
    text_in,
    trace_not_found,
    unexpected,
    with_id,
)
from llmobs_tui.engine.datadog.calls import (
    WRITE_TIMEOUT_S,
    Call,
    CallFailed,
    Success,
    error_text,
    exchange,
    http_client,
)

_UNSTABLE = "/api/unstable/llm-obs/v1"
_V2 = "/api/v2/llm-obs/v1"
_ERROR_CHARS = 4000  # a refused metric's cause comes at the end of a long detail


class RestBackend(Backend):
    name = "rest"
    version = "v2"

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

    def trace(self, trace_id: str) -> list[Fields]:
        spans = list(self._spans(f"trace {trace_id}", {"filter[trace_id]": trace_id}))
        if not spans:
            raise trace_not_found(trace_id, self._connection.window)
        return [_checked_span(span) for span in spans]

    def read_experiment(self, experiment_id: str, project_id: str | None) -> Fields | None:
        call = Call("experiment", f"read experiment {experiment_id}")
        listed, _ = self._page(call, f"{_V2}/experiments", {"filter[id]": experiment_id})
        return with_id(listed, experiment_id)

    def create_experiment(self, name: str, project_id: str) -> Success[str]:
        done = self._write("POST", f"{_V2}/experiments", {"name": name, "project_id": project_id})
        return Success(text_in(_object(done.reply).get("data"), "id"), done.status_code, done.reply)

    def update_experiment(
        self, experiment_id: str, project_id: str | None, fields: Fields
    ) -> Success[None]:
        return self._write("PATCH", f"{_V2}/experiments/{experiment_id}", fields)

    def submit_score(self, experiment_id: str, metric: Fields) -> Success[None]:
        no_span = {"metric_source": "summary", "span_id": "", "trace_id": ""}
        stored = metric | no_span | {"experiment_id": experiment_id}
        fields = {"scope": "experiments", "metrics": [stored], "tags": []}
        return self._write("POST", f"{_UNSTABLE}/experiments/{experiment_id}/events", fields)

    def _spans(self, summary: str, filters: dict[str, str]) -> Iterator[Fields]:
        window = {"filter[from]": f"now-{self._connection.window}", "filter[to]": "now"}
        query = filters | window | {"sort": "-timestamp"}
        return map(flattened, self._items(Call("traces", summary), f"{_V2}/spans/events", query))

    def _items(self, call: Call, path: str, query: dict[str, str]) -> Iterator[Fields]:
        def page_at(cursor: str | None) -> tuple[list[Fields], Json]:
            place = {"page[cursor]": cursor} if cursor else {}
            return self._page(call, path, query | place | {"page[limit]": str(PAGE_SIZE)})

        return every_item(page_at)

    def _page(self, call: Call, path: str, query: dict[str, str]) -> tuple[list[Fields], Json]:
        def attempt() -> Success[tuple[list[Fields], Json]]:
            status, body = self._request("GET", path, call.timeout_s, params=query)
            reply = _object(body)
            items = objects_in(reply, "data")
            return Success((items, _next_cursor(reply)), status, rows=len(items))

        return self._log.make(self.name, call, attempt)

    def _write(self, method: str, path: str, fields: Fields) -> Success[None]:
        content = json.dumps(experiment_body(fields))
        status, body = self._request(method, path, WRITE_TIMEOUT_S, content=content)
        # Datadog answers with no bytes or with JSON. A web page comes from something in between.
        if body.strip() and _object(body).get("errors"):
            raise unexpected("an acknowledgement", body)
        return Success(None, status, body)

    def _request(self, method: str, path: str, timeout_s: float, **request: Any) -> tuple[int, str]:
        api_key, app_key = self._connection.keys()
        url = self._connection.api_url + path
        headers = {"DD-API-KEY": api_key, "DD-APPLICATION-KEY": app_key}
        with http_client(headers, self._connection.env, timeout_s) as client:
            response, body = exchange(client, method, url, url, **request)
        if not response.is_success:
            text = body if isinstance(body, str) else ""
            said = error_text(response.status_code, text, _ERROR_CHARS)
            message = f"{method} {path} failed with {said}"
            raise CallFailed.for_status(response.status_code, message, response.headers)
        if isinstance(body, CallFailed):
            raise body
        return response.status_code, body


def _object(body: str) -> Fields:
    try:
        reply = parse_json(body)
    except ValueError:
        reply = None
    if isinstance(reply, dict):
        return reply
    raise unexpected("a JSON object", body)


def _next_cursor(reply: Fields) -> Json:
    meta = reply.get("meta") or {}
    if not isinstance(meta, dict) or not isinstance(page := meta.get("page") or {}, dict):
        raise unexpected('a cursor under "meta"', meta)
    if meta.get("status") == "timeout":
        raise CallFailed("Datadog's search timed out, so its results are partial", transient=True)
    return meta.get("after") or page.get("after")


def _checked_span(span: Fields) -> Fields:
    text_in(span, "span_id")
    if text_in(span, "span_kind") == "llm":
        for side in (span.get("input") or {}, span.get("output") or {}):
            if not isinstance(side, dict):
                raise unexpected('objects under "input" and "output"', span)
            if side.get("messages") is not None:
                objects_in(side, "messages")
    return span
