"""The fake Datadog's server: keys, scripted faults and outages in front of its routes."""

import asyncio
import json
import shlex
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import uvicorn
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tests.fakes.datadog.account import API_KEY, APP_KEY, Account
from tests.fakes.datadog.routes import MCP_PATH, build_app


@dataclass
class Status:
    """Answer with this instead of doing the work."""

    code: int
    body: object = field(default_factory=lambda: {"errors": ["Scripted"]})
    headers: dict = field(default_factory=dict)


@dataclass
class Reply:
    """Answer with this as a success: the body over REST, the tool's text over MCP."""

    body: object


@dataclass
class Gzipped:
    """Answer with this body, which is gzip."""

    body: bytes
    media_type: str = "application/json"


@dataclass
class McpAnswer:
    """Answer an MCP call with these members of a JSON-RPC response: "result" or "error"."""

    members: dict


@dataclass
class LostAnswer:
    """Do the work, call `then`, and break off the answer."""

    then: Callable[[], None] = lambda: None


@dataclass
class Pup:
    """A fake pup. 1.7 and 1.8.0 exit 1 after a write has landed, and lack `records-all`."""

    version: str = "1.9.0"
    wrapped: bool = False
    sign_in: str = "valid"  # or "expired", or "no token"
    output: str = "json"  # the format in its config file
    floods: str | None = None  # "stdout" or "stderr", which it writes to without end


class FakeDatadog:
    def __init__(self, certificate=None):
        """With the files of a `certificate` and its key, it speaks https."""
        self.account = Account()
        self.requests = []  # (route, operation), where route is "rest", "mcp" or "pup"
        self.is_down = lambda route: False
        self._scripts = []
        self._app = GZipMiddleware(build_app(self.account))
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = (
            f"{'https' if certificate else 'http'}://127.0.0.1:{self._socket.getsockname()[1]}"
        )
        tls = dict(zip(("ssl_certfile", "ssl_keyfile"), certificate or (), strict=False))
        config = uvicorn.Config(
            self._serve, interface="asgi3", log_config=None, log_level="critical", ws="none", **tls
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],))

    def __enter__(self):
        self._thread.start()
        while not self._server.started and self._thread.is_alive():
            time.sleep(0.001)
        return self

    def __exit__(self, *error):
        # uvicorn sleeps 0.2 s as it stops, which no test need wait for.
        self._server.should_exit = self._server.force_exit = True

    def settings(self):
        return {"api_url": self.url, "mcp_url": f"{self.url}{MCP_PATH}?toolsets=llmobs"}

    def env(self, folder, pup=None):
        """Keys, and a PUP_BIN that names the fake or nothing, so that no real pup is ever run."""
        program = Path(folder, "pup")
        program.unlink(missing_ok=True)
        if pup is not None:
            setup = json.dumps(vars(pup) | {"url": self.url, "log": str(Path(folder, "pup.log"))})
            command = [sys.executable, "-IS", str(Path(__file__).with_name("pup.py")), setup]
            program.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            program.chmod(0o755)
        return {"DD_API_KEY": API_KEY, "DD_APP_KEY": APP_KEY, "PUP_BIN": str(program)}

    def script(self, *faults, on):
        """One fault a request of this operation, in order. None lets a request through."""
        self._scripts += [(on, fault) for fault in faults]

    def count(self, operation):
        return sum(each == operation for _, each in self.requests)

    async def _serve(self, scope, receive, send):
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        body = await request.body()
        replayed = [{"type": "http.request", "body": body}]

        async def again():
            return replayed.pop() if replayed else await receive()

        async def discard(message):
            pass

        route = "mcp" if scope["path"] == MCP_PATH else request.headers.get("x-client", "rest")
        operation = _operation(request, body)
        self.requests.append((route, operation))
        match self._fault(request, route, operation):
            case None:
                await self._app(scope, again, send)
            case Status(code, content, headers):
                await JSONResponse(content, code, headers)(scope, again, send)
            case Reply(content):
                await _success(route, body, content)(scope, again, send)
            case Gzipped(content, media_type):
                response = Response(content, 200, {"content-encoding": "gzip"}, media_type)
                await response(scope, again, send)
            case McpAnswer(members):
                await _json_rpc(body, members)(scope, again, send)
            case LostAnswer(then):
                await self._app(scope, again, discard)
                await asyncio.to_thread(then)
                headers = [(b"content-length", b"99"), (b"content-type", b"application/json")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})

    def _fault(self, request, route, operation):
        names = ("dd_api_key", "dd_application_key")
        keys = [request.headers.get(n if route == "mcp" else n.replace("_", "-")) for n in names]
        if self.is_down(route):
            return Status(503, {"errors": ["Service unavailable"]})
        if keys != [API_KEY, APP_KEY] and request.headers.get("authorization") != "Bearer valid":
            return Status(403, {"errors": ["Forbidden"]})
        for index, (on, _) in enumerate(self._scripts):
            if on == operation:
                return self._scripts.pop(index)[1]
        return None


def _success(route, request_body, content):
    text = content if isinstance(content, str) else json.dumps(content)
    if route != "mcp":
        return Response(text)
    result = {"content": [{"type": "text", "text": text}], "resultType": "complete"}
    return _json_rpc(request_body, {"result": result})


def _json_rpc(request_body, members):
    return JSONResponse({"jsonrpc": "2.0", "id": json.loads(request_body)["id"]} | members)


def _operation(request, body):
    """score, update, create, list, records, spans or other."""
    name = f"{request.method} {request.url.path}"
    if request.url.path == MCP_PATH:
        name = json.loads(body or "{}").get("params", {}).get("name", "")
    for operation, marks in {
        "spans": ("span", "trace"),
        "score": ("events",),
        "update": ("PATCH", "update_"),
        "records": ("records",),
        "create": ("create_", "POST /api/v2/llm-obs/v1/experiments"),
        "list": ("/experiments",),
    }.items():
        if any(mark in name for mark in marks):
            return operation
    return "other"
