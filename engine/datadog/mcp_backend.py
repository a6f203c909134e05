"""The `mcp` backend: Datadog's MCP server, through the official SDK and its httpx2 client."""

import logging
import re
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from math import inf

import httpx2
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND, CallToolResult, TextContent

from llmobs_tui.engine.core.errors import MAX_ROW_BYTES, InputError
from llmobs_tui.engine.core.http import ACCEPT_GZIP, UnreadableReply, aiter_body, tls_context
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Fields, Json, as_text
from llmobs_tui.engine.datadog.backend import (
    Backend,
    Connection,
    check_ingested,
    latest_traces_by_tools,
    text_in,
    trace_by_tools,
)
from llmobs_tui.engine.datadog.calls import (
    READ_TIMEOUT_S,
    WRITE_TIMEOUT_S,
    Call,
    CallFailed,
    CallLog,
    Success,
    certificate_advice,
    incomplete_reply,
    status_named_in,
)
from llmobs_tui.engine.datadog.rest import RestBackend

# Without a handler, the SDK's warnings would be printed over the screen.
logging.getLogger("mcp").addHandler(logging.NullHandler())

_TIMED_OUT = re.compile(r"time(d )?out|deadline", re.IGNORECASE)
_INTENT = "Run and report an experiment on an LLM application with llmobs-tui"
# Datadog allows 50 tool calls in 10 seconds. Calls may arrive closer together than they left.
_CALLS_IN_WINDOW, _WINDOW_S = 44, 10.0


class McpBackend(Backend):
    """Each piece of work opens its own session, since hours may pass between two reports."""

    name = "mcp"

    def __init__(self, connection: Connection, log: CallLog) -> None:
        super().__init__(connection, log)
        self._recent = deque([-inf] * _CALLS_IN_WINDOW, _CALLS_IN_WINDOW)  # when each went out
        self._pacing = threading.Lock()

    def check(self, *, for_dataset: bool) -> None:
        call = Call("check", "connect and list tools")
        with closing(_Session(self._connection, call.timeout_s)) as session:
            self.version = self._log.make(self.name, call, lambda: Success(session.version()))

    # No tool lists a whole data set or reads an experiment back, so those two use REST.
    def records(self, dataset_id: str) -> list[Fields]:
        return RestBackend(self._connection, self._log).records(dataset_id)

    def read_experiment(self, experiment_id: str, project_id: str | None) -> Fields | None:
        return RestBackend(self._connection, self._log).read_experiment(experiment_id, project_id)

    def latest_traces(self, ml_app: str, count: int) -> list[str]:
        with closing(_Session(self._connection, READ_TIMEOUT_S)) as session:
            return latest_traces_by_tools(partial(self._ask, session), ml_app, count)

    def trace(self, trace_id: str) -> list[Fields]:
        with closing(_Session(self._connection, READ_TIMEOUT_S)) as session:
            return trace_by_tools(partial(self._ask, session), trace_id, self._connection.window)

    def create_experiment(self, name: str, project_id: str) -> Success[str]:
        reply = self._write("create_llmobs_experiment", experiment_name=name, project_id=project_id)
        return Success(text_in(reply, "experiment_id"), 200, as_text(reply))

    def update_experiment(
        self, experiment_id: str, project_id: str | None, fields: Fields
    ) -> Success[None]:
        reply = self._write("update_llmobs_experiment", experiment_id=experiment_id, **fields)
        return Success(None, 200, as_text(reply))

    def submit_score(self, experiment_id: str, metric: Fields) -> Success[None]:
        tool = "submit_llmobs_experiment_events"
        reply = self._write(tool, experiment_id=experiment_id, metrics=[metric])
        check_ingested(reply)
        return Success(None, 200, as_text(reply))

    def _ask(self, session: "_Session", call: Call, tool: str, arguments: Fields) -> Json:
        timed = arguments | {"from": f"now-{self._connection.window}", "to": "now"}
        return self._log.make(
            self.name, call, lambda: Success(self._call(session, tool, timed), 200)
        )

    def _write(self, tool: str, **arguments: Json) -> Json:
        with closing(_Session(self._connection, WRITE_TIMEOUT_S)) as session:
            return self._call(session, tool, arguments)

    def _call(self, session: "_Session", tool: str, arguments: Fields) -> Json:
        try:
            session.version()  # connecting takes a while, and comes before the wait
            with self._pacing:
                self._log.cancelled.wait(max(0, self._recent[0] + _WINDOW_S - time.monotonic()))
                self._recent.append(time.monotonic())
            return session.call(tool, arguments)
        except CallFailed as failure:
            # Other clients share the limit.
            if failure.status_code == 429 and not failure.wait_s:
                failure.wait_s = _WINDOW_S
            raise


class _Session:
    """An MCP session behind blocking calls. It connects on first use, and again after a failure."""

    def __init__(self, connection: Connection, timeout_s: float) -> None:
        self._connection = connection
        self._timeout_s = timeout_s
        self._stack = ExitStack()
        self._open: tuple[BlockingPortal, Client] | None = None
        self._parameters: dict[str, Fields] = {}  # by tool
        self._last_response: httpx2.Response | None = None
        self._unreadable: list[UnreadableReply] = []

    def version(self) -> str | None:
        server = self._connected()[1].server_info
        return server.version if server else None

    def call(self, tool: str, arguments: Fields) -> Json:
        portal, client = self._connected()
        if tool not in self._parameters:
            raise CallFailed(f"the MCP server has no tool {tool}; is its llmobs toolset on?")
        self._last_response = None
        try:
            result = portal.call(client.call_tool, tool, self._arguments_for(tool, arguments))
        except Exception as error:
            raise self._failure(error, sent=True) from None
        return _reply_of(tool, result)

    def close(self) -> None:
        self._open = None
        # The calls' outcomes are known by now, and a failure to close changes none of them.
        with suppress(Exception):
            self._stack.close()

    def _connected(self) -> tuple[BlockingPortal, Client]:
        if self._open is None:
            keys = self._connection.keys()
            self._last_response = None
            try:
                portal = self._stack.enter_context(start_blocking_portal())
                client = portal.wrap_async_context_manager(self._client(keys))
                self._open = portal, self._stack.enter_context(client)
            except Exception as error:
                raise self._failure(error, sent=False) from None
        return self._open

    @asynccontextmanager
    async def _client(self, keys: tuple[str, str]) -> AsyncIterator[Client]:
        async with httpx2.AsyncClient(
            headers={"DD_API_KEY": keys[0], "DD_APPLICATION_KEY": keys[1]} | ACCEPT_GZIP,
            verify=tls_context(self._connection.env),
            timeout=self._timeout_s,
            event_hooks={"response": [self._note_response]},
        ) as http:
            transport = streamable_http_client(
                self._connection.mcp_url,
                http_client=http,
                max_sse_event_size=MAX_ROW_BYTES,
                keep_open_on_network_error=True,
            )
            async with Client(
                transport, read_timeout_seconds=self._timeout_s, validate_tool_results=False
            ) as client:
                await self._list_tools(client)
                yield client

    async def _list_tools(self, client: Client) -> None:
        cursors: list[str | None] = [None]
        for cursor in cursors:
            page = await client.list_tools(cursor=cursor)
            for tool in page.tools:
                self._parameters[tool.name] = tool.input_schema.get("properties", {})
            if page.next_cursor and page.next_cursor not in cursors:
                cursors.append(page.next_cursor)

    async def _note_response(self, response: httpx2.Response) -> None:
        """The SDK hides the HTTP status, which says whether a call may be made again.

        It also reads a reply of any size, so it is given one that stops at the limit.
        """
        if response.request.method == "POST":
            self._last_response = response
        body = httpx2.Response(
            response.status_code, headers=response.headers, stream=response.stream
        )
        response.stream = _BoundedStream(body, self._unreadable)
        response.headers.pop("content-encoding", None)

    def _arguments_for(self, tool: str, arguments: Fields) -> Fields:
        """Datadog publishes no schemas, so the optional parts follow the server's own."""
        known = self._parameters[tool]
        unknown = {"to", "max_tokens"} - known.keys()
        fitted = {name: value for name, value in arguments.items() if name not in unknown}
        return fitted | ({"telemetry": {"intent": _INTENT}} if "telemetry" in known else {})

    def _failure(self, error: BaseException, *, sent: bool) -> CallFailed:
        response, url = self._last_response, self._connection.mcp_url
        self.close()
        if response is not None and not response.is_success:
            message = f"the MCP server at {url} answered HTTP {response.status_code}"
            failure = CallFailed.for_status(response.status_code, message, response.headers)
            failure.may_have_landed &= sent
            return failure
        if self._unreadable:
            return incomplete_reply(f"the MCP server at {url}", self._unreadable.pop())
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, InputError):
            return CallFailed(error.message.rstrip("."))
        if isinstance(error, MCPError) and error.code in (INVALID_PARAMS, METHOD_NOT_FOUND):
            return CallFailed(f"the MCP server at {url} refused the call: {error}")
        unreached = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        return CallFailed(
            f"the MCP server at {url} gave no usable answer ({str(error) or type(error).__name__})"
            + certificate_advice(error.__cause__ or error),
            transient=True,
            may_have_landed=sent and not unreached,
        )


class _BoundedStream(httpx2.AsyncByteStream):
    """A response's unpacked body. The SDK hides why a read failed, so that goes to `faults`."""

    def __init__(self, response: httpx2.Response, faults: list[UnreadableReply]) -> None:
        self._response, self._faults = response, faults

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in aiter_body(self._response):
                yield chunk
        except UnreadableReply as fault:
            self._faults.append(fault)
            raise httpx2.ReadError(fault.message) from None

    async def aclose(self) -> None:
        await self._response.aclose()


def _reply_of(tool: str, result: CallToolResult) -> Json:
    text = "".join(part.text for part in result.content if isinstance(part, TextContent))
    if result.is_error:
        message = f"{tool} failed: {text}"
        if status := status_named_in(text):
            raise CallFailed.for_status(status, message)
        raise CallFailed(message, may_have_landed=_TIMED_OUT.search(text) is not None)
    try:
        return parse_json(text)
    except ValueError:
        return text if result.structured_content is None else result.structured_content
