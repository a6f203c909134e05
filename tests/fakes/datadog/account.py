"""What the fake Datadog stores, and the rules that hold whichever way it is reached."""

import math
import re
import time
import uuid

API_KEY = "0123456789abcdef0123456789abcdef"
APP_KEY = "fedcba9876543210fedcba9876543210fedcba98"
PROJECT_ID = "5d1c8a52-7b0e-4f6d-9a41-3c2e8f7b6a10"
BROWSE_CAP = 19
_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 604800}
_METRIC_FIELDS = {"label", "metric_type", "score_value", "timestamp_ms", "reasoning", "tags"}


class Refused(Exception):
    def __init__(self, status, detail):
        super().__init__(detail)
        self.status, self.detail = status, detail


def require(condition, detail, status=400):
    if not condition:
        raise Refused(status, detail)


def normalised(tag):
    """With the strictest reading of what Datadog leaves unsaid about underscores."""
    tag = re.sub(r"[^a-z0-9_:./-]", "_", tag.lower())
    tag = re.sub(r"_+", "_", re.sub(r"^[^a-z]+", "", tag))
    return tag[:200].rstrip("_:")


def seconds_back(moment):
    match = re.fullmatch(r"now-(\d+)([mhdw])", moment)
    require(match, f"invalid time {moment}")
    return int(match[1]) * _SECONDS[match[2]]


class Account:
    def __init__(self):
        self.datasets = {}  # id -> records
        self.spans = []
        self.experiments = {}  # id -> fields
        self.metrics = []
        self.updates = []
        self.page_size = 25  # the most that a page holds, whatever is asked for

    def add_trace(self, trace_id, *llm_spans, ml_app="desk", age_s=3 * 3600, depth=1, tags=()):
        """A workflow whose own input is a thin summary. Each LLM span is (input, output)."""
        started = int((time.time() - age_s) * 1e9)
        shared = {"trace_id": trace_id, "ml_app": ml_app, "status": "ok", "start_ns": started}
        shared["tags"] = list(tags)
        parent = "undefined"
        for level in range(depth):
            span = {"span_id": f"{trace_id}-w{level}", "parent_id": parent, "span_kind": "workflow"}
            self.spans.append(shared | span | {"input": {"value": "a summary"}, "output": {}})
            parent = span["span_id"]
        for number, sides in enumerate(llm_spans):
            sent, received = ({"value" if isinstance(s, str) else "messages": s} for s in sides)
            span = {"span_id": f"{trace_id}-m{number}", "parent_id": parent, "span_kind": "llm"}
            self.spans.append(shared | span | {"input": sent, "output": received})

    def spans_since(self, moment, **wanted):
        oldest = (time.time() - seconds_back(moment)) * 1e9
        matching = (
            span
            for span in self.spans
            if span["start_ns"] >= oldest
            and all(value in (None, span[name]) for name, value in wanted.items())
        )
        return sorted(matching, key=lambda span: -span["start_ns"])

    def page(self, items, limit, cursor):
        """The cursor starts with a dash, as a base64 one may."""
        start = int(cursor.removeprefix("-at")) if cursor else 0
        end = start + min(int(limit), self.page_size)
        return items[start:end], f"-at{end}" if end < len(items) else ""

    def records(self, dataset_id):
        require(dataset_id in self.datasets, f"dataset {dataset_id} not found", 404)
        return self.datasets[dataset_id]

    def create_experiment(self, name, project_id=PROJECT_ID):
        require(project_id == PROJECT_ID, f"project {project_id} not found", 404)
        twins = sum(each["experiment"] == name for each in self.experiments.values())
        experiment_id = str(uuid.uuid4())
        self.experiments[experiment_id] = {
            "name": f"{name}-{twins}" if twins else name,
            "experiment": name,
            "project_id": project_id,
            "status": "running",
        }
        return experiment_id

    def update_experiment(self, experiment_id, fields):
        require(experiment_id in self.experiments, "experiment not found", 404)
        require(fields and fields.keys() <= {"metadata", "status", "error"}, "unknown field")
        statuses = (None, "running", "completed", "failed", "interrupted")
        require(fields.get("status") in statuses, "unknown status")
        self.experiments[experiment_id] |= fields
        self.updates.append(fields)

    def submit(self, experiment_id, metrics):
        require(experiment_id in self.experiments, "experiment not found", 404)
        for metric in metrics:
            require(metric.keys() == _METRIC_FIELDS, f"wrong fields: {sorted(metric)}")
            require(math.isfinite(metric["score_value"]), "score_value must be finite")
            age_s = time.time() - metric["timestamp_ms"] / 1000
            require(abs(age_s) < 86400, "validation failed on the 'timestamp_within_24hr' tag")
            self.metrics.append(metric | {"tags": [normalised(tag) for tag in metric["tags"]]})

    def tags(self):
        """Of each metric, in the order of arrival."""
        return [dict(tag.split(":", 1) for tag in metric["tags"]) for metric in self.metrics]
