"""A strict server on loopback for OpenAI's two APIs and Anthropic's, also as the clouds serve them.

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

from llmobs_tui.engine.core.config.models import ROLES
from llmobs_tui.engine.evaluation.scorers import judge
from llmobs_tui.engine.review import describer, synthesizer

HANG_UP = object()
_ROUTES = {"/chat/completions": "openai", "/responses": "responses", "/v1/messages": "anthropic"}
_BEDROCK_ROUTE = re.compile(r"/model/[^/]+/invoke")
_VERTEX_ROUTE = re.compile(
    r"/v1/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/[^/]+:rawPredict"
)
_COMMON_FIELDS = {"model", "temperature", "top_p", "stream", "tools", "tool_choice"}
_FIELDS = {
    "openai": _COMMON_FIELDS
    | {"messages", "max_tokens", "max_completion_tokens", "reasoning_effort", "response_format"}
    | {"seed", "stop", "service_tier"},
    "responses": _COMMON_FIELDS
    | {"input", "instructions", "max_output_tokens", "reasoning", "store", "text"}
    | {"service_tier"},
    "anthropic": _COMMON_FIELDS
    | {"messages", "max_tokens", "system", "stop_sequences", "thinking", "top_k"},
}
# By role, the further keys that a message may have, and the types of its parts.
_CHAT_ROLES = {
    "system": ({"name"}, {"text"}),
    "developer": ({"name"}, {"text"}),
    "user": ({"name"}, {"text", "image_url", "input_audio", "file"}),
    "assistant": (
        {"name", "tool_calls", "refusal", "function_call", "reasoning_content"},
        {"text", "refusal"},
    ),
    "tool": ({"name", "tool_call_id"}, {"text"}),
}
_ANTHROPIC_BLOCKS = {
    "user": {"text", "image", "document", "tool_result"},
    "assistant": {"text", "thinking", "tool_use", "server_tool_use", "web_search_tool_result"},
}
_STAND_INS = ("skip_thought_signature_validator", "context_engineering_is_the_way_to_go")
_SIGNATURE = "c2ln"
_SHORTEST_CACHED_TOKENS = 512
_IMAGE_TYPES = {"image/jpeg", "image/png", "image/gif", "image/webp"}


@dataclass(frozen=True)
class Reply:
    text: str | None
    cut_off: bool = False
    tokens: tuple[int, int] | None = (100, 10)  # in and out; None leaves `usage` out
    thoughts: str | None = None  # sent apart from the text, as each format does
    tool_call: tuple[str, dict] | None = None  # a name and its arguments
    tier: str | None = None  # the `service_tier` that served it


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
    content: bytes = b""  # the body as it was sent

    @property
    def turns(self):
        turns = self.body.get("messages") or self.body["input"]
        return [_unmarked(turn) for turn in turns if turn.get("role") != "system"]

    @property
    def system(self):
        if self.provider == "responses":
            return self.body.get("instructions")
        first = self.body["messages"][0]
        system = first if first["role"] == "system" else {"content": self.body.get("system")}
        return _unmarked(system)["content"]

    @property
    def text(self):
        """The system prompt and every turn."""
        contents = [self.system, *(turn.get("content") for turn in self.turns)]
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


def _unmarked(turn):
    """Text that was made into blocks for the cache, as text again."""
    blocks = turn.get("content")
    is_text = isinstance(blocks, list) and all(each.get("type") == "text" for each in blocks)
    if is_text and any("cache_control" in each for each in blocks):
        return turn | {"content": "".join(each["text"] for each in blocks)}
    return turn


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
    def __init__(self, *, key=None, tls=None, **answers):
        """With `key`, a request without it gets a 401. `tls` is a server's SSL context."""
        assert answers.keys() <= set(ROLES)
        self.answers = DEFAULT_ANSWERS | answers
        self.key = key
        self.requests = []
        self.grants = []
        self.faults = []
        self._cached = set()
        self._scripts = {role: deque() for role in (*ROLES, None)}
        self._lock = threading.Lock()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.fake = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        assert not self.faults, self.faults

    def settings(self, provider="openai", **more):
        """The keys of a [model] table. "responses" stands for that API of OpenAI."""
        if provider == "responses":
            provider, more = "openai", {"api": "responses"} | more
        return {"provider": provider, "name": "fake", "base_url": self.url} | more

    def toml(self, provider="openai", table="model"):
        lines = [f'{name} = "{value}"' for name, value in self.settings(provider).items()]
        return "\n".join([f"[{table}]", *lines, ""])

    def script(self, *answers, role=None):
        """Answers for the next requests of one role, or of any."""
        self._scripts[role].extend(answers)

    def asked(self, role):
        return [asked for asked in self.requests if asked.role == role]

    def grant(self, form):
        """Google's token service, which gives a service account `key`."""
        self.grants.append(form)
        if form["grant_type"] != "urn:ietf:params:oauth:grant-type:jwt-bearer" or not self.key:
            return Raw({"error": "invalid_grant", "error_description": "No such account."}, 400)
        return Raw({"access_token": self.key, "expires_in": 3600})

    def cache(self, asked):
        """Anthropic's counts of tokens read from its cache and written to it, and of all."""
        system = asked.body.get("system") or []
        blocks = [*asked.body.get("tools", [])]
        for content in (system, *(turn["content"] for turn in asked.body["messages"])):
            blocks += [{"type": "text", "text": content}] if isinstance(content, str) else content
        prefix, read, marked = "", 0, []
        for block in blocks:
            prefix += json.dumps(block | {"cache_control": None}, sort_keys=True)
            read = len(prefix) // 4 if prefix in self._cached else read
            if "cache_control" in block and len(prefix) // 4 >= _SHORTEST_CACHED_TOKENS:
                marked.append(prefix)
        self._cached.update(marked)
        last = len(marked[-1]) // 4 if marked else 0
        return min(read, last), max(0, last - read), len(prefix) // 4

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


class _Invalid(Exception):
    pass


def _require(holds, rule):
    if not holds:
        raise _Invalid(rule)


def _is_claude_in_a_cloud(path):
    return _BEDROCK_ROUTE.fullmatch(path) or _VERTEX_ROUTE.fullmatch(path)


def _fault_in(asked):
    provider, body = asked.provider, asked.body
    if asked.headers.get("content-type") != "application/json" or not isinstance(body, dict):
        return "The body must be a JSON object, and say so."
    if _is_claude_in_a_cloud(asked.path):
        if "model" in body or "anthropic_version" not in body:
            return "The model goes in the path, and `anthropic_version` in the body."
        if "authorization" not in asked.headers:
            return "The authorization header is required."
        body = {"model": "named in the path"} | body
        del body["anthropic_version"]
    elif provider == "anthropic" and "anthropic-version" not in asked.headers:
        return "The anthropic-version header is required."
    if asked.path.startswith("/openai/") and "api-version" not in asked.query:
        return "Azure requires api-version."
    if unknown := body.keys() - _FIELDS[provider]:
        return f"Unknown fields: {sorted(unknown)}"
    turns = body.get("input" if provider == "responses" else "messages")
    if body.get("stream") or not isinstance(turns, list) or not turns:
        return "The messages must be a list with something in it, and `stream` must be off."
    if "model" not in body and "/deployments/" not in asked.path:
        return "`model` is required."
    if provider == "anthropic" and "max_tokens" not in body:
        return "`max_tokens` is required."
    checks = {"openai": _check_chat, "responses": _check_items, "anthropic": _check_anthropic}
    try:
        checks[provider](turns)
        _check_tools(provider, body.get("tools"))
        if provider == "anthropic":
            _check_anthropic_settings(body)
        else:
            _require('"cache_control"' not in json.dumps(turns), "Only Anthropic takes that.")
        if provider == "openai":
            _check_signatures(turns, is_gemini_3=_is_gemini_3(body))
    except (_Invalid, LookupError, TypeError, AttributeError) as fault:
        return f"{fault!r} in {str(turns)[:2000]}"
    return None


def _parts(content, types):
    _require(isinstance(content, str | list), "Content must be text or a list of parts.")
    parts = [] if isinstance(content, str) else content
    _require({part["type"] for part in parts} <= types, f"Parts must be of {sorted(types)}.")
    return parts


def _check_tools(provider, tools):
    _require(tools != [], "`tools` cannot be empty.")
    for tool in tools or []:
        if provider == "openai":
            _require(tool.keys() == {"type", "function"}, "A bad tool.")
            tool, keys = tool["function"], {"parameters", "strict"}
        elif tool.get("type", "function") != "function":
            continue  # one of the provider's own
        elif provider == "responses":
            keys = {"type", "parameters", "strict"}
        else:
            _require(tool["input_schema"]["type"] == "object", "A tool needs a schema.")
            keys = {"input_schema", "strict", "cache_control"}
        _require(tool.keys() <= {"name", "description", *keys}, "A tool has an unknown key.")
        _require(re.fullmatch(r"[\w-]{1,64}", tool["name"]), "A tool has a bad name.")


def _is_gemini_3(body):
    return "gemini-3" in body.get("model", "")


def _check_signatures(turns, *, is_gemini_3):
    """Since the user last spoke, the first call of each step must be signed."""
    began = max((n for n, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    for number, turn in enumerate(turns):
        calls = turn.get("tool_calls", [])
        if not is_gemini_3:
            _require(all("extra_content" not in call for call in calls), "An unknown key.")
        elif calls and number > began:
            signature = calls[0]["extra_content"]["google"]["thought_signature"]
            _require(signature in (_SIGNATURE, *_STAND_INS), "Corrupted thought signature.")


def _check_anthropic_settings(body):
    marks = re.findall(r'"cache_control": (\{.*?\})', json.dumps(body))
    _require(len(marks) <= 4, "At most 4 blocks may have cache_control.")
    _require(all(json.loads(each)["type"] == "ephemeral" for each in marks), "A bad cache_control.")
    _parts(body.get("system", ""), {"text"})
    budget = body.get("thinking", {}).get("budget_tokens", 0)
    _require(budget < body["max_tokens"], "`max_tokens` must be above the thinking budget.")


def _check_chat(turns):
    awaited = set()
    for turn in turns:
        keys, types = _CHAT_ROLES[turn["role"]]
        _require(turn.keys() <= {"role", "content", *keys}, "A message has an unknown key.")
        if turn.get("content") is not None or "tool_calls" not in turn:
            for part in _parts(turn.get("content"), types):
                _require(part["type"] != "image_url" or part["image_url"]["url"], "No image.")
        if turn["role"] == "tool":
            awaited.remove(turn["tool_call_id"])
            continue
        _require(not awaited and turn.get("tool_calls") != [], "Each call needs a result next.")
        for call in turn.get("tool_calls", []):
            _require(call["type"] == "function" and len(call["id"]) <= 40, "A bad tool call.")
            _require(isinstance(call["function"]["arguments"], str), "Arguments must be text.")
            awaited.add(call["id"])
    _require(not awaited, "Each call needs a result.")


def _check_items(items):
    awaited = set()
    for item in items:
        content = item.get("content")
        if item.get("type") == "reasoning":
            _require(item["encrypted_content"] == _SIGNATURE, "Nothing is stored under that id.")
            continue
        if item.get("type") == "function_call":
            _require(item.keys() == {"type", "call_id", "name", "arguments"}, "A bad call.")
            _require(isinstance(item["arguments"], str), "Arguments must be text.")
            awaited.add(item["call_id"])
            continue
        if item.get("type") == "function_call_output":
            _require(item.keys() == {"type", "call_id", "output"}, "A bad result.")
            awaited.remove(item["call_id"])
            content = item["output"]
        else:
            _require(item.keys() <= {"type", "role", "content", "phase"}, "An unknown key.")
            _require(item["role"] in ("system", "developer", "user", "assistant"), "A bad role.")
        if item.get("role") == "assistant":
            _parts(content, {"output_text", "refusal"})
            continue
        for part in _parts(content, {"input_text", "input_image", "input_file"}):
            is_image = part["type"] == "input_image"
            _require(not is_image or isinstance(part["image_url"], str), "A bad image.")
    _require(not awaited, "Each call needs a result.")


def _check_anthropic(turns):
    awaited, used = [], set()
    for turn in turns:
        _require(turn.keys() == {"role", "content"} and turn["content"], "A bad message.")
        blocks = _parts(turn["content"], _ANTHROPIC_BLOCKS[turn["role"]])
        results = [block for block in blocks if block["type"] == "tool_result"]
        answered = sorted(result["tool_use_id"] for result in results)
        _require(answered == sorted(awaited), "Each call needs a result in the next message.")
        _require(blocks[: len(results)] == results, "Results come first in their message.")
        for result in results:
            _require(result["content"] or not result.get("is_error"), "An error cannot be empty.")
            blocks = blocks + _parts(result["content"], {"text", "image", "document"})
        awaited = []
        for block in blocks:
            if block["type"] == "text":
                _require(block["text"].strip(), "A text block is blank.")
            elif block["type"] == "image" and (source := block["source"])["type"] != "url":
                _require(source["media_type"] in _IMAGE_TYPES, "A bad type of image.")
                _require(re.fullmatch(r"[A-Za-z0-9+/=]+", source["data"]), "Bad base64.")
            elif block["type"] == "thinking":
                _require(block["signature"] == _SIGNATURE, "Invalid signature.")
                _require("cache_control" not in block, "Thinking cannot be marked.")
            elif block["type"] == "tool_use":
                _require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), "A bad id.")
                _require(block["id"] not in used, "An id is used twice.")
                _require(isinstance(block["input"], dict), "Input must be an object.")
                awaited.append(block["id"])
                used.add(block["id"])
    _require(not awaited, "Each call needs a result.")


def _on_the_wire(answer, asked, server):
    provider = asked.provider
    if isinstance(answer, Raw):
        return answer
    if isinstance(answer, Refusal):
        error = {"message": answer.message, "type": answer.code or "error", "code": answer.code}
        headers = {} if answer.retry_after is None else {"Retry-After": str(answer.retry_after)}
        return Raw({"type": "error", "error": error}, answer.status, headers)
    if not isinstance(answer, Reply):
        answer = Reply(answer if isinstance(answer, str) else json.dumps(answer))
    writers = {"openai": _chat_reply, "responses": _response, "anthropic": _anthropic_reply}
    body = writers[provider](answer)
    if answer.tokens:
        kinds = ("prompt", "completion") if provider == "openai" else ("input", "output")
        body["usage"] = {f"{kind}_tokens": n for kind, n in zip(kinds, answer.tokens, strict=True)}
    if answer.tokens and provider == "anthropic" and b"cache_control" in asked.content:
        read, written, whole = server.cache(asked)
        body["usage"] |= {
            "input_tokens": whole - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
        }
    if answer.tier:
        body["service_tier"] = answer.tier
    if answer.tool_call and provider == "openai" and _is_gemini_3(asked.body):
        first = body["choices"][0]["message"]["tool_calls"][0]
        first["extra_content"] = {"google": {"thought_signature": _SIGNATURE}}
    return Raw(body)


def _chat_reply(answer):
    message, ending = {"role": "assistant", "content": answer.text}, "stop"
    if answer.thoughts:
        message["reasoning_content"] = answer.thoughts
    if answer.tool_call:
        function = {"name": answer.tool_call[0], "arguments": json.dumps(answer.tool_call[1])}
        message["tool_calls"] = [{"id": "call_a", "type": "function", "function": function}]
        ending = "tool_calls"
    choice = {"message": message, "finish_reason": "length" if answer.cut_off else ending}
    return {"object": "chat.completion", "choices": [{"index": 0} | choice]}


def _response(answer):
    output = []
    if answer.thoughts:
        summary = [{"type": "summary_text", "text": answer.thoughts}]
        item = {"type": "reasoning", "id": "rs_a", "summary": summary}
        output.append(item | {"encrypted_content": _SIGNATURE})
    if answer.text is not None:
        content = [{"type": "output_text", "text": answer.text, "annotations": []}]
        output.append({"type": "message", "role": "assistant", "content": content})
    if answer.tool_call:
        call = {"name": answer.tool_call[0], "arguments": json.dumps(answer.tool_call[1])}
        output.append({"type": "function_call", "id": "fc_a", "call_id": "call_a"} | call)
    return {
        "object": "response",
        "output": output,
        "error": None,
        "status": "incomplete" if answer.cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if answer.cut_off else None,
    }


def _anthropic_reply(answer):
    content, ending = [], "end_turn"
    if answer.thoughts:
        content.append({"type": "thinking", "thinking": answer.thoughts, "signature": _SIGNATURE})
    if answer.text is not None:
        content.append({"type": "text", "text": answer.text})
    if answer.tool_call:
        name, arguments = answer.tool_call
        content.append({"type": "tool_use", "id": "call_a", "name": name, "input": arguments})
        ending = "tool_use"
    ending = "max_tokens" if answer.cut_off else ending
    return {"type": "message", "role": "assistant", "content": content, "stop_reason": ending}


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
        if _is_claude_in_a_cloud(url.path):
            provider = "anthropic"
        elif url.path == "/token":
            return self._send(self.server.fake.grant(dict(parse_qsl(content.decode()))))
        if provider is None:
            return self._send(Raw({"error": {"message": "No such route."}}, 404))
        headers = {name.lower(): value for name, value in self.headers.items()}
        query, body = dict(parse_qsl(url.query)), json.loads(content)
        asked = Asked(provider, url.path, query, headers, body, time.monotonic(), content)
        if (answer := self.server.fake.answer(asked)) is HANG_UP:
            raise ConnectionError
        return self._send(_on_the_wire(answer, asked, self.server.fake))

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
