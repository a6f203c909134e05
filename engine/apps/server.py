"""The server that `[app] serve` starts: one version's, on a free port, ended with its children."""

import asyncio
import shlex
import socket
import time
from contextlib import suppress
from urllib.parse import urlsplit

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.apps.process import Child, Site
from llmobs_tui.engine.core.config.app import AppConfig, with_port

_POLL_S = 0.02
_EXIT_GRACE_S = 2.0  # for its own clean-up, such as flushing its traces
_SIGN_OF_LIFE_S = 2.0


class ServerProcess(Child):
    def __init__(self, url: str) -> None:
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self.port: int = placeholder.getsockname()[1]
        self.url = with_port(url, self.port)
        self._parts = urlsplit(self.url)

    async def is_listening(self) -> bool:
        """No request is sent: not every app outlives one that it does not expect."""
        try:
            _, writer = await asyncio.open_connection(self._parts.hostname, self.port)
        except OSError:
            return False
        writer.close()
        return True

    async def is_responsive(self) -> bool:
        """Any reply counts, also a refusal."""
        with suppress(OSError):  # a time-out is one
            async with asyncio.timeout(_SIGN_OF_LIFE_S):
                reader, writer = await asyncio.open_connection(self._parts.hostname, self.port)
                try:
                    writer.write(b"OPTIONS / HTTP/1.0\r\nHost: localhost\r\n\r\n")
                    return bool(await reader.read(1))
                finally:
                    writer.close()
        return False


class AppServer:
    """Starts the process again whenever it has ended."""

    def __init__(self, app: AppConfig, site: Site) -> None:
        assert app.serve is not None and app.url is not None
        self.name = f"`{shlex.join(app.serve)}`"
        self._command, self._url = app.serve, app.url
        self._app = app
        self._site = site
        self._process: ServerProcess | None = None
        self._starting = asyncio.Lock()
        self._start_failure: str | None = None

    async def running(self) -> ServerProcess:
        """Raises `AppUnusable`."""
        async with self._starting:
            if self._start_failure is not None:
                raise AppUnusable(self._start_failure)
            if self._process is None or self._process.ended.done():
                process = ServerProcess(self._url)
                if fault := await self._start(process):
                    self._start_failure = f"{self.name} {fault}{self._site.hint}"
                    raise AppUnusable(self._start_failure)
            assert self._process is not None
            return self._process

    async def close(self) -> None:
        if self._process is not None:
            self._process.terminate()
            await self._process.stop(_EXIT_GRACE_S)

    async def _start(self, process: ServerProcess) -> str | None:
        """Why it does not serve, if it does not."""
        site, limit = self._site, self._app.setup_timeout_s
        command = site.command([with_port(each, process.port) for each in self._command])
        env = site.environment(self._app) | {"PORT": str(process.port)}
        try:
            self._process = await process.start(command, site.folder, env)
        except OSError as error:
            return f"cannot be run: {error.strerror}."
        # One that ignores its port would otherwise be awaited for as long as a build may take.
        if "setup_timeout_s" not in self._app.model_fields_set:
            limit = self._app.timeout_s
        deadline = time.monotonic() + limit
        while not await process.is_listening():
            if process.ended.done():
                return f"{process.how_it_ended()} before it listened.{process.last_words()}"
            if time.monotonic() > deadline:
                await process.stop()
                return (
                    f"did not listen on its port within {limit:g} s. Pass it $PORT, or read the "
                    f"variable PORT. For a slow start, set setup_timeout_s.{process.last_words()}"
                )
            await asyncio.wait([process.ended], timeout=_POLL_S)
        return None
