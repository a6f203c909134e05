"""A strict OpenAI-style and Anthropic server on loopback.

    with ModelServer(proposer=lambda asked: "...") as server:     # a function or a value, by role
        config = server.toml()                                    # a [model] table
        server.script(Refusal(429, retry_after=1), role="judge")  # used up first, in order
        ...
        server.asked("judge")[0].block("domain_notes")

An answer is text, a dict (sent as JSON text), `Reply`, `Refusal`, `Raw` or `HANG_UP`. A request
that the real service would refuse gets a 400, and fails the test when the `with` block ends.
"""

import json
import re
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from llmobs_tui.engine.census import describer, synthesizer
from llmobs_tui.engine.config.models import ROLES
from llmobs_tui.engine.scoring import judge

HANG_UP = object()
_ROUTES = {"/chat/completions": "openai", "/v1/messages": "anthropic"}
_COMMON_FIELDS = {"model", "messages", "max_tokens", "temperature", "top_p", "stream", "tools"}
_FIELDS = {
    "openai": _COMMON_FIELDS
    | {"max_completion_tokens", "reasoning_effort", "response_format", "seed", "stop"},
    "anthropic": _COMMON_FIELDS | {"system", "stop_sequences", "thinking", "top_k"},
}
_SPEAKERS = {
    "openai": {"system", "developer", "user", "assistant", "tool"},
    "anthropic": {"user", "assistant"},
}


@dataclass(frozen=True)
class Reply:
    text: str | None
    cut_off: bool = False
    tokens: tuple[int, int] | None = (100, 10)  # in and out; None leaves `usage` out


@dataclass(frozen=True)
class Refusal:
    status: int
    message: str = "Refused by the fake."
    code: str | None = None
    retry_after: float | str | None = None


OUT_OF_QUOTA = Refusal(429, "You exceeded your current quota.", "insufficient_quota")


@dataclass(frozen=True)
class Raw:
    body: bytes | dict
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Asked:
    provider: str
    path: str
    query: dict
    headers: dict  # with lower-case names
    body: dict
    time: float  # by time.monotonic

    @property
    def turns(self):
        return [turn for turn in self.body["messages"] if turn["role"] != "system"]

    @property
    def system(self):
        first = self.body["messages"][0]
        return first["content"] if first["role"] == "system" else self.body.get("system")

    @property
    def text(self):
        """The system prompt and every turn."""
        contents = [self.system, *(turn["content"] for turn in self.turns)]
        return "\n\n".join(str(content) for content in contents if content)

    @property
    def role(self):
        """By the model's name when that is a role, else by the prompt."""
        if self.body.get("model") in ROLES:
            return self.body["model"]
        tasks = {"judge": judge, "describer": describer, "synthesizer": synthesizer}
        for role, module in tasks.items():
            if self.text.startswith(module.TASK):
                return role
        return "proposer" if self.block("goal") is not None else "app"

    def blocks(self, name):
        return re.findall(rf"^<{name}>\n(.*?)\n</{name}>$", self.text, re.DOTALL | re.MULTILINE)

    def block(self, name):
        return next(iter(self.blocks(name)), None)

    @property
    def descriptions(self):
        """What a synthesizer was given, by number."""
        lines = (line.split(". ", 1) for line in self.block("descriptions").split("\n"))
        return {int(number): text for number, text in lines}


def judge_by_reference(asked):
    """1 for an output that holds the reference; without a reference, 1 for any text."""
    output, reference = asked.block("datapoint_output"), asked.block("datapoint_reference")
    good = bool(output.strip()) if reference is None else reference in output
    return {"score": int(good), "justification": "It fits." if good else "It does not fit."}


def describe_mismatch(asked):
    wanted = asked.block("datapoint_reference") or "something else"
    return f"Gave {asked.block('datapoint_output')}; wanted {wanted}."


def group_by_wanted(asked):
    """One bucket for each ending of `describe_mismatch`, tagged wanted-<reference>."""
    groups = {}
    for number, text in asked.descriptions.items():
        groups.setdefault(text.rpartition("; ")[2].rstrip("."), []).append(number)
    buckets = [
        {"tag": ending, "definition": f"The case {ending}.", "members": numbers}
        for ending, numbers in groups.items()
    ]
    return {"buckets": buckets}


DEFAULT_ANSWERS = {
    "app": lambda asked: asked.turns[-1]["content"],
    "judge": judge_by_reference,
    "describer": describe_mismatch,
    "synthesizer": group_by_wanted,
    "proposer": "I have no change to propose.",
}


class ModelServer:
    def __init__(self, *, key=None, **answers):
        """With `key`, a request without it gets a 401."""
        assert answers.keys() <= set(ROLES)
        self.answers = DEFAULT_ANSWERS | answers
        self.key = key
        self.requests = []
        self.faults = []
        self._scripts = {role: deque() for role in (*ROLES, None)}
        self._lock = threading.Lock()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.fake = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        assert not self.faults, self.faults

    def settings(self, provider="openai", **more):
        """The keys of a [model] table."""
        return {"provider": provider, "name": "fake", "base_url": self.url} | more

    def toml(self, provider="openai", table="model"):
        lines = [f'{name} = "{value}"' for name, value in self.settings(provider).items()]
        return "\n".join([f"[{table}]", *lines, ""])

    def script(self, *answers, role=None):
        """Answers for the next requests of one role, or of any."""
        self._scripts[role].extend(answers)

    def asked(self, role):
        return [asked for asked in self.requests if asked.role == role]

    def answer(self, asked):
        if fault := _fault_in(asked):
            self.faults.append(fault)
            return Refusal(400, fault)
        with self._lock:
            self.requests.append(asked)
            keys = [asked.headers.get(name) for name in ("authorization", "x-api-key", "api-key")]
            if self.key and not {self.key, f"Bearer {self.key}"}.intersection(keys):
                # Real services echo the key, so whoever shows this must mask it.
                return Refusal(401, f"Incorrect API key provided: {[k for k in keys if k]}")
            script = self._scripts[asked.role] or self._scripts[None]
            answer = script.popleft() if script else self.answers[asked.role]
        try:
            return answer(asked) if callable(answer) else answer
        except Exception as error:
            self.faults.append(f"The answer for the {asked.role} raised {error!r}")
            return Refusal(400, self.faults[-1])


def _fault_in(asked):
    provider, body = asked.provider, asked.body
    if asked.headers.get("content-type") != "application/json" or not isinstance(body, dict):
        return "The body must be a JSON object, and say so."
    if unknown := body.keys() - _FIELDS[provider]:
        return f"Unknown fields: {sorted(unknown)}"
    if body.get("stream") or not isinstance(body.get("messages"), list) or not body["messages"]:
        return "`messages` must be a list with something in it, and `stream` must be off."
    if "model" not in body and "/deployments/" not in asked.path:
        return "`model` is required."
    for turn in body["messages"]:
        if not isinstance(turn, dict) or turn.get("role") not in _SPEAKERS[provider]:
            return f"A message has no valid role: {turn}"
        if not isinstance(turn.get("content"), str | list) and "tool_calls" not in turn:
            return f"A message's content must be text or a list of parts: {turn}"
        if provider == "anthropic" and not turn["content"]:
            return "A message is empty."
    if provider == "anthropic" and not (
        "max_tokens" in body and "anthropic-version" in asked.headers
    ):
        return "`max_tokens` and the anthropic-version header are required."
    return None


def _on_the_wire(answer, provider):
    if isinstance(answer, Raw):
        return answer
    if isinstance(answer, Refusal):
        error = {"message": answer.message, "type": answer.code or "error", "code": answer.code}
        headers = {} if answer.retry_after is None else {"Retry-After": str(answer.retry_after)}
        return Raw({"type": "error", "error": error}, answer.status, headers)
    if not isinstance(answer, Reply):
        answer = Reply(answer if isinstance(answer, str) else json.dumps(answer))
    if provider == "openai":
        message = {"role": "assistant", "content": answer.text}
        choice = {"message": message, "finish_reason": "length" if answer.cut_off else "stop"}
        body = {"object": "chat.completion", "choices": [{"index": 0} | choice]}
        names = ("prompt_tokens", "completion_tokens")
    else:
        content = [] if answer.text is None else [{"type": "text", "text": answer.text}]
        ending = "max_tokens" if answer.cut_off else "end_turn"
        body = {"type": "message", "role": "assistant", "content": content, "stop_reason": ending}
        names = ("input_tokens", "output_tokens")
    if answer.tokens:
        body["usage"] = dict(zip(names, answer.tokens, strict=True))
    return Raw(body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # tests kill their clients
            super().handle()

    def do_POST(self):
        length = int(self.headers["content-length"])
        if len(content := self.rfile.read(length)) < length:
            raise ConnectionError
        url = urlsplit(self.path)
        provider = next((name for end, name in _ROUTES.items() if url.path.endswith(end)), None)
        if provider is None:
            return self._send(Raw({"error": {"message": "No such route."}}, 404))
        headers = {name.lower(): value for name, value in self.headers.items()}
        query, body = dict(parse_qsl(url.query)), json.loads(content)
        asked = Asked(provider, url.path, query, headers, body, time.monotonic())
        if (answer := self.server.fake.answer(asked)) is HANG_UP:
            raise ConnectionError
        return self._send(_on_the_wire(answer, provider))

    def _send(self, raw):
        body = raw.body if isinstance(raw.body, bytes) else json.dumps(raw.body).encode()
        self.send_response(raw.status)
        headers = {"Content-Type": "application/json", "Content-Length": len(body)} | raw.headers
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
