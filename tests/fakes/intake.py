"""A strict stand-in for Datadog's span and evaluation intake, direct or behind an Agent.

It refuses whatever departs from the documented wire format, and remembers each such fault, which
fails the test when the fake is closed.
"""

import json
import math
import socketserver
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from tests.support import wait_until

API_KEY = "0123456789abcdef0123456789abcdef"
SPAN_PATH = "/api/v2/llmobs"
EVAL_PATH = "/api/intake/llm-obs/v2/eval-metric"
SUBDOMAINS = {SPAN_PATH: "llmobs-intake", EVAL_PATH: "api"}
KINDS = {"llm", "agent", "workflow", "task", "step", "tool", "embedding", "retrieval"}
SPAN_KEYS = {"trace_id", "span_id", "parent_id", "name", "start_ns", "duration", "status", "meta"}
SPAN_KEYS |= {"metrics", "tags", "_dd"}
OPTIONAL_SPAN_KEYS = {"service", "session_id", "status_message", "span_links", "collection_errors"}
VALUE_TYPES = {"score": (int, float), "categorical": (str,), "boolean": (bool,), "json": (dict,)}

HANG_UP = "hang up"  # close the connection without a reply
STALL = "stall"  # never reply, until the fake is closed
TAKE_AND_STALL = "take and stall"  # keep the rows, and never reply


@dataclass
class HttpResponse:
    status: int
    body: str | bytes = '{"errors":["Scripted"]}'
    headers: dict = field(default_factory=dict)


class Intake:
    """`script` holds an answer for each coming request; after it, `otherwise` answers.

    An answer is a status, an `HttpResponse`, one of the three words above, or None to accept.
    """

    def __init__(self, *script, otherwise=None, socket_path=None, tls=None, max_bytes=None):
        self.max_bytes = max_bytes  # a gateway's own limit, below the intake's
        self.script, self.otherwise = deque(script), otherwise
        self.spans, self.evaluations, self.faults = [], [], []
        self.arrivals = []  # the time, headers and size of every request
        self.tunnels = []  # what it was asked for as a proxy; it opens none
        self._lock, self._closing = threading.Lock(), threading.Event()
        if socket_path:
            self._server = _UnixServer(str(socket_path), _Handler)
            self.url = f"unix://{socket_path}"
        else:
            self._server = _TcpServer(("127.0.0.1", 0), _Handler)
            self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_address[1]}"
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._server.intake = self

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        assert not self.faults, self.faults[:3]

    @property
    def span_ids(self):
        return sorted(span["span_id"] for span in self.spans)

    def wait_for(self, requests):
        wait_until(lambda: len(self.arrivals) >= requests)

    def answer(self, path, headers, body):
        with self._lock:
            answer = self._answer(path, headers, body)
            self.arrivals.append((time.monotonic(), headers, len(body)))
        if answer in (STALL, TAKE_AND_STALL):
            self._closing.wait()
        return answer

    def _answer(self, path, headers, body):
        try:
            route = _checked_route(path, headers)
            assert len(body) <= 5_000_000, f"a body of {len(body)} bytes"
            document = json.loads(body, parse_constant=_refuse)
            rows = _spans_in(document) if route == SPAN_PATH else _metrics_in(document)
        except (AssertionError, LookupError, TypeError, ValueError) as fault:
            self.faults.append(repr(fault)[:500])
            return HttpResponse(400, '{"errors":["Bad Request"]}')
        if route == path and headers["DD-API-KEY"] != API_KEY:
            # Echoing the key is what a careless gateway would do.
            return HttpResponse(403, json.dumps({"errors": ["Forbidden", headers["DD-API-KEY"]]}))
        if self.max_bytes and len(body) > self.max_bytes:
            return HttpResponse(413, '{"errors":["Payload Too Large"]}')
        answer = self.script.popleft() if self.script else self.otherwise
        answer = (
            HttpResponse(answer) if isinstance(answer, int) else answer or HttpResponse(202, "{}")
        )
        if answer == TAKE_AND_STALL or (isinstance(answer, HttpResponse) and answer.status < 300):
            (self.spans if route == SPAN_PATH else self.evaluations).extend(rows)
        return answer


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def _checked_route(path, headers):
    route = path.removeprefix("/evp_proxy/v2")
    assert route in SUBDOMAINS, path
    assert headers["Content-Type"] == "application/json"
    if route == path:
        assert "DD-API-KEY" in headers and "X-Datadog-EVP-Subdomain" not in headers
    else:
        assert headers["X-Datadog-EVP-Subdomain"] == SUBDOMAINS[route]
        assert "DD-API-KEY" not in headers, "an Agent gets no key"
    return route


def _is_text(*values):
    return all(isinstance(value, str) and value for value in values)


def _is_number(value):
    return type(value) in (int, float) and math.isfinite(value)


def _spans_in(envelopes):
    assert isinstance(envelopes, list) and 0 < len(envelopes) <= 50
    for envelope in envelopes:
        assert envelope["_dd.stage"] == "raw" and envelope["event_type"] == "span"
        assert _is_text(envelope["_dd.tracer_version"])
        (span,) = envelope["spans"]
        assert SPAN_KEYS <= span.keys() <= SPAN_KEYS | OPTIONAL_SPAN_KEYS, span.keys()
        assert _is_text(*(span[key] for key in ("trace_id", "span_id", "parent_id", "name")))
        assert _is_text(*span["_dd"].values()), span["_dd"]
        assert type(span["start_ns"]) is int and span["start_ns"] > 0
        assert type(span["duration"]) is int and span["duration"] >= 0
        assert span["status"] in ("ok", "error") and span["meta"]["span.kind"] in KINDS
        assert all(map(_is_number, span["metrics"].values())), span["metrics"]
        assert sum(tag.startswith("ml_app:") for tag in span["tags"]) == 1, span["tags"]
        for side in {"input", "output"} & span["meta"].keys():
            assert span["meta"][side].keys() & {"value", "messages", "documents"}
            assert isinstance(span["meta"][side].get("value", ""), str)
            for message in span["meta"][side].get("messages", []):
                _check_tool_use(message)
        for link in span.get("span_links", []):
            assert _is_text(link["trace_id"], link["span_id"])
    return [envelope["spans"][0] for envelope in envelopes]


def _check_tool_use(message):
    """As ddtrace's types have it."""
    assert "tool_call_id" not in message, message
    for call in message.get("tool_calls", []):
        assert call.keys() <= {"name", "arguments", "tool_id", "type"}, call
        assert _is_text(call["name"]) and isinstance(call["arguments"], dict), call
    for result in message.get("tool_results", []):
        assert result.keys() <= {"name", "result", "tool_id", "type"}, result
        assert isinstance(result["result"], str), result


def _metrics_in(document):
    assert document["data"]["type"] == "evaluation_metric"
    metrics = document["data"]["attributes"]["metrics"]
    assert 0 < len(metrics) <= 1000
    for metric in metrics:
        ((join, on),) = metric["join_on"].items()
        assert on.keys() == {"span": {"span_id", "trace_id"}, "tag": {"key", "value"}}[join]
        assert _is_text(*on.values(), metric["label"], metric["ml_app"])
        (name,) = (key for key in metric if key.endswith("_value"))
        assert name == f"{metric['metric_type']}_value"
        assert type(metric[name]) in VALUE_TYPES[metric["metric_type"]] and metric[name] != {}
        assert type(metric["timestamp_ms"]) is int and metric["timestamp_ms"] > 0
        assert metric.get("assessment", "pass") in ("pass", "fail")
        assert sum(tag.startswith("ddtrace.version:") for tag in metric["tags"]) == 1
    return metrics


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        # A sender that was killed leaves half a request, which no server acts on.
        answer = len(body) == length and self.server.intake.answer(self.path, self.headers, body)
        if not isinstance(answer, HttpResponse):
            self.close_connection = True
            return
        reply = answer.body.encode() if isinstance(answer.body, str) else answer.body
        headers = {"Content-Length": len(reply)} | answer.headers
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.wfile.write(f"HTTP/1.1 {answer.status} Fake\r\n{head}\r\n".encode() + reply)

    def do_CONNECT(self):
        self.server.intake.tunnels.append(self.path)
        self.send_error(502)

    def log_message(self, *_):
        pass


class _Quiet(socketserver.ThreadingMixIn):
    daemon_threads = True
    request_queue_size = 64

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""


class _TcpServer(_Quiet, socketserver.TCPServer):
    pass


class _UnixServer(_Quiet, socketserver.UnixStreamServer):
    pass
