"""A provider for apps to call with their own SDKs. It streams, and counts what it would bill.

It answers "re: " and the last message. Its tokens follow from that message, so each case has its
own. A message that holds "tool" is answered with a tool call first, and one with "slow" late.
"""

import gzip
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

# Dollars for a million tokens that go in, come out, and are read from the cache.
PRICES = {"gpt-4o-mini": (0.15, 0.6, 0.075), "claude-haiku-4-5": (1, 5, 0.1)}
CACHED = 20


def tokens_for(text):
    return 100 + len(text), 10 + sum(map(ord, text)) % 50


def usd_for(model, text):
    (given, made), prices = tokens_for(text), PRICES.get(model, (0, 0, 0))
    return ((given - CACHED) * prices[0] + made * prices[1] + CACHED * prices[2]) / 1e6


class Provider(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, seconds=0.0, meet=1):
        """The first calls wait until `meet` of them are in flight."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.seconds, self.meet, self.met = seconds, meet, threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.tokens, self.usd, self.in_flight, self.peak = [], 0, 0.0, 0, 0
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def env(self):
        key = "a-key-of-the-app-0123456789"
        urls = {"OPENAI_BASE_URL": f"{self.url}/v1", "ANTHROPIC_BASE_URL": self.url}
        return urls | {"OPENAI_API_KEY": key, "ANTHROPIC_API_KEY": key}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        content, server = self.rfile.read(int(self.headers["content-length"])), self.server
        body = json.loads(content)
        said = body["messages"][-1]["content"] if "messages" in body else body["input"]
        if "refuse" in said:
            return self._send({"error": {"message": "Not that."}}, 400)
        given, made = tokens_for(said)
        with server.lock:
            server.requests.append((content, dict(self.headers)))
            server.tokens += given + made * (not self.path.endswith("/embeddings"))
            server.usd += usd_for(body["model"], said)
            server.in_flight += 1
            server.peak = max(server.peak, server.in_flight)
            if server.in_flight >= server.meet:
                server.met.set()
        server.met.wait(20)
        time.sleep(30 if "slow" in said else server.seconds)
        with server.lock:
            server.in_flight -= 1
        route = _ROUTES[urlparse(self.path).path.rpartition("/")[2]]
        return self._send(route(body, f"re: {said}", given, made))

    def _send(self, reply, status=200):
        kind, text = "application/json", json.dumps(reply)
        if isinstance(reply, list):
            kind, text = "text/event-stream", "".join(map(_event, reply))
        data = gzip.compress(text.encode())
        self.send_response(status)
        headers = {"Content-Type": kind, "Content-Encoding": "gzip", "Content-Length": len(data)}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def _event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def _chat(body, text, given, made):
    head = {"id": "c", "created": 1, "model": body["model"]}
    usage = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
    usage["prompt_tokens_details"] = {"cached_tokens": CACHED}
    message = {"role": "assistant", "content": text}
    if "tool" in text and body["messages"][-1]["role"] == "user":
        function = {"name": "look_up", "arguments": json.dumps({"text": text})}
        calls = [{"id": "call_0", "type": "function", "function": function}]
        message = {"role": "assistant", "content": None, "tool_calls": calls}
    if not body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return head | {"object": "chat.completion", "choices": [choice], "usage": usage}
    deltas = [({"content": text[:3]}, None), ({"content": text[3:]}, None), ({}, "stop")]
    chunks = [{"choices": [{"index": 0, "delta": d, "finish_reason": end}]} for d, end in deltas]
    if body.get("stream_options"):
        chunks.append({"choices": [], "usage": usage})
    return [*(head | {"object": "chat.completion.chunk"} | each for each in chunks), "[DONE]"]


def _responses(body, text, given, made):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"type": "message", "id": "m", "role": "assistant", "content": content}
    usage = {"input_tokens": given, "output_tokens": made, "total_tokens": given + made}
    usage["input_tokens_details"] = {"cached_tokens": CACHED}
    whole = {"id": "resp_1", "object": "response", "model": body["model"], "output": []}
    done = whole | {"status": "completed", "output": [item], "usage": usage}
    events = [
        {"type": "response.created", "response": whole | {"usage": None}},
        {"type": "response.output_text.delta", "delta": text},
        {"type": "response.completed", "response": done},
    ]
    return events if body.get("stream") else done


def _messages(body, text, given, made):
    usage = {"input_tokens": given - CACHED, "cache_read_input_tokens": CACHED}
    head = {"id": "m", "type": "message", "role": "assistant", "model": body["model"]}
    if not body.get("stream"):
        content = [{"type": "text", "text": text}]
        return head | {"content": content, "usage": usage | {"output_tokens": made}}
    begun = head | {"content": [], "usage": usage | {"output_tokens": 1}}
    ended = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": made}}
    return [
        {"type": "message_start", "message": begun},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", **ended},
        {"type": "message_stop"},
    ]


def _embeddings(body, text, given, made):
    data = [{"object": "embedding", "index": 0, "embedding": [0.125] * 8}]
    return {"data": data, "usage": {"prompt_tokens": given, "total_tokens": given}}


_ROUTES = {
    "completions": _chat,
    "responses": _responses,
    "messages": _messages,
    "embeddings": _embeddings,
}
