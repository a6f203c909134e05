"""One MCP session behind blocking calls, with its failures in our terms."""

import logging
import re
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

import httpx2
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND, CallToolResult, TextContent

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.http import ACCEPT_GZIP, UnreadableReply, aiter_body, tls_context
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.limits import MAX_ROW_BYTES
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.datadog.calls import Call, CallFailed, status_named_in
from llmobs_tui.engine.datadog.connection import Connection, certificate_advice, no_whole_answer

# Without a handler, the SDK's warnings would be printed over the screen.
logging.getLogger("mcp").addHandler(logging.NullHandler())

_GAVE_UP_WAITING = re.compile(r"time(d )?out|deadline", re.IGNORECASE)
_INTENT = "Run and report an experiment on an LLM application with llmobs-tui"


class McpSession:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stack = ExitStack()
        self._open: tuple[BlockingPortal, Client] | None = None
        self._parameters: dict[str, Fields] = {}  # by tool
        self._last_response: httpx2.Response | None = None
        self._unreadable: list[UnreadableReply] = []

    def connect(self, call: Call) -> str | None:
        """Returns the server's version."""
        server = self._connected(call)[1].server_info
        return server.version if server else None

    def use(self, call: Call, tool: str, arguments: Fields) -> Json:
        portal, client = self._connected(call)
        if tool not in self._parameters:
            raise CallFailed(f"the MCP server has no tool {tool}; is its llmobs toolset on?")
        self._last_response = None
        try:
            result = portal.call(client.call_tool, tool, self._fitted(tool, arguments))
        except Exception as error:
            raise self._failure(error, sent=True) from None
        return _reply_of(tool, result)

    def close(self) -> None:
        self._open = None
        # The calls' outcomes are known by now, and a failed goodbye changes none of them.
        with suppress(Exception):
            self._stack.close()

    def _connected(self, call: Call) -> tuple[BlockingPortal, Client]:
        if self._open is None:
            keys = self._connection.keys()
            self._last_response = None
            try:
                portal = self._stack.enter_context(start_blocking_portal())
                client = portal.wrap_async_context_manager(self._client(keys, call.timeout_s))
                self._open = portal, self._stack.enter_context(client)
            except Exception as error:
                raise self._failure(error, sent=False) from None
        return self._open

    @asynccontextmanager
    async def _client(self, keys: tuple[str, str], timeout_s: float) -> AsyncIterator[Client]:
        async with httpx2.AsyncClient(
            headers={"DD_API_KEY": keys[0], "DD_APPLICATION_KEY": keys[1]} | ACCEPT_GZIP,
            verify=tls_context(self._connection.env),
            timeout=timeout_s,
            event_hooks={"response": [self._note_response]},
        ) as http:
            transport = streamable_http_client(
                self._connection.mcp_url,
                http_client=http,
                max_sse_event_size=MAX_ROW_BYTES,
                keep_open_on_network_error=True,
            )
            async with Client(
                transport, read_timeout_seconds=timeout_s, validate_tool_results=False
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

    def _fitted(self, tool: str, arguments: Fields) -> Fields:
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
            return no_whole_answer(f"the MCP server at {url}", self._unreadable.pop())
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
        raise CallFailed(message, may_have_landed=_GAVE_UP_WAITING.search(text) is not None)
    try:
        return parse_json(text)
    except ValueError:
        return text if result.structured_content is None else result.structured_content
