"""Datadog's MCP tools. pup reaches the same ones over HTTP."""

import json

from tests.fakes.datadog.account import BROWSE_CAP, require

_PREVIEW_CHARS = 200
_CHARS_PER_TOKEN = 4


class Tools:
    """Each public method is a tool. `since` stands for the argument `from`."""

    def __init__(self, account):
        self._account = account

    def get_llmobs_dataset_records(self, dataset_id, limit=100):
        records = self._account.records(dataset_id)
        shown = records[: min(limit, BROWSE_CAP)]
        truncated = len(shown) < len(records)
        return {
            "records": shown,
            "returned": len(shown),
            "truncated": truncated,
            "next_cursor": None,
        }

    def search_llmobs_spans(
        self,
        query=None,
        trace_id=None,
        span_kind=None,
        root_spans_only=False,
        limit=10,
        cursor=None,
        since="now-1h",
        to="now",
    ):
        require(query is None or query.startswith("@ml_app:"), "unsupported query")
        parent = "undefined" if root_spans_only else None
        app = (query or "").removeprefix("@ml_app:").strip('"')
        spans = self._account.spans_since(
            since, parent_id=parent, trace_id=trace_id, span_kind=span_kind
        )
        # Like the real search, it lets in apps whose names only begin the same.
        spans = [span for span in spans if span["ml_app"].startswith(app)]
        # A trace's spans come in another order than REST gives them.
        page, after = self._account.page(spans[::-1] if trace_id else spans, limit, cursor)
        return {"spans": list(map(_found, page)), "next_cursor": after or None}

    def get_llmobs_trace(self, trace_id, include_tree=False, since="now-1h"):
        """Only the first level, with no sign that there is more."""
        roots = [_found(s) for s in self._trace(trace_id, since) if s["parent_id"] == "undefined"]
        return {"trace_id": trace_id} | ({"spans": roots} if include_tree else {})

    def get_llmobs_span_details(self, trace_id, span_ids, since="now-1h", to="now"):
        spans = [span for span in self._trace(trace_id, since) if span["span_id"] in span_ids]
        sizes = [{name: len(str(v)) for name, v in _content(span).items()} for span in spans]
        pairs = zip(spans, sizes, strict=True)
        return {"spans": [{"span_id": s["span_id"], "content_info": size} for s, size in pairs]}

    def get_llmobs_span_content(
        self, trace_id, span_id, field, max_tokens=2000, since="now-1h", to="now"
    ):
        span = next(span for span in self._trace(trace_id, since) if span["span_id"] == span_id)
        require(field in _content(span), f"the span has no field {field}")
        content, room = _content(span)[field], int(max_tokens) * _CHARS_PER_TOKEN
        text = content if isinstance(content, str) else json.dumps(content)
        content = text[:room] if len(text) > room else content
        return {"span_id": span_id, "field": field, "content": content}

    def create_llmobs_experiment(self, project_id, experiment_name):
        return {"experiment_id": self._account.create_experiment(experiment_name, project_id)}

    def update_llmobs_experiment(self, experiment_id, metadata=None, status=None, error=None):
        given = {"metadata": metadata, "status": status, "error": error}
        fields = {name: value for name, value in given.items() if value is not None}
        self._account.update_experiment(experiment_id, fields)
        return {"updated_fields": list(fields)}

    def submit_llmobs_experiment_events(self, experiment_id, metrics):
        self._account.submit(experiment_id, metrics)
        return {"experiment_id": experiment_id, "metrics_ingested": len(metrics), "status": "ok"}

    def _trace(self, trace_id, since):
        spans = self._account.spans_since(since, trace_id=trace_id)
        require(spans, f"no spans found for trace {trace_id}", 404)
        return spans


def _found(span):
    fields = ("span_id", "trace_id", "parent_id", "span_kind", "ml_app", "status", "tags")
    previews = {side: {"preview": str(span[side])[:_PREVIEW_CHARS]} for side in ("input", "output")}
    return (
        {name: span[name] for name in fields} | previews | {"start_ms": span["start_ns"] // 10**6}
    )


def _content(span):
    messages = span["input"].get("messages", []) + span["output"].get("messages", [])
    fields = {side: span[side].get("value") for side in ("input", "output")}
    return {name: value for name, value in (fields | {"messages": messages}).items() if value}
