"""Child processes that die with the engine, and that a terminal's Ctrl-C does not reach."""

import asyncio
import errno
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, cast

from llmobs_tui.engine.apps.app import fit_to_show
from llmobs_tui.engine.core.values import shorten

# Leads the child's process group, and kills the group when our end of its pipe closes. The system
# closes that end however we die, and the guard works even while the child is stuck in C code.
_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM TTIN TTOU; read line; kill -s KILL 0")
_KEPT_BYTES = 16_384
_LAST_LINES = 12
_DRAIN_SECONDS = 0.25


class Child(asyncio.SubprocessProtocol):
    """A program with all that it starts. `ended` gives its exit status."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[int] = self._loop.create_future()
        self.stdout = b""  # the end of each stream
        self.stderr = b""

    async def start(self, command: Sequence[str], folder: Path, env: Mapping[str, str]) -> Self:
        """Raises OSError when the program cannot be run."""
        quiet = subprocess.DEVNULL
        self._guard = subprocess.Popen(
            _GUARD, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0, env={}
        )
        try:
            await self._loop.subprocess_exec(
                lambda: self, *command, cwd=folder, env=env, process_group=self._guard.pid
            )
        except BaseException as error:
            self.kill()
            if isinstance(error, ValueError):  # a NUL in an argument or a variable
                raise OSError(errno.EINVAL, str(error)) from None
            raise
        return self

    def kill(self) -> None:
        if self._guard.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()

    def terminate(self) -> None:
        """Ask it to end, and all that it started. The guard stays."""
        if self._guard.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGTERM)

    async def stop(self, grace_s: float = 0) -> None:
        """End its input, and kill what is left after `grace_s`."""
        try:
            self.stdin.close()
            if grace_s:
                await asyncio.wait([self.ended], timeout=grace_s)
        finally:
            self.kill()
        # It may have left the group. Not `transport.kill`, which reaps it behind asyncio's back.
        if self._transport.get_returncode() is None:
            with suppress(ProcessLookupError):
                os.kill(self._transport.get_pid(), signal.SIGKILL)
        await asyncio.wait([self.ended])

    def last_words(self) -> str:
        """The end of what it printed, to follow a sentence."""
        streams = (
            fit_to_show(each.decode(errors="replace")) for each in (self.stdout, self.stderr)
        )
        lines = [line for text in streams for line in text.splitlines()[-_LAST_LINES:]]
        text = "\n".join(shorten(line, 300) for line in lines)
        return f" It last printed:\n{text}" if text else ""

    def how_it_ended(self) -> str:
        status = self.ended.result()
        if status >= 0:
            return f"exited with status {status}"
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self.stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1:
            self.stdout = (self.stdout + data)[-_KEPT_BYTES:]
        else:
            self.stderr = (self.stderr + data)[-_KEPT_BYTES:]

    def process_exited(self) -> None:
        self.kill()
        # Its last output may still be in the pipes, but a daemon of its own may hold them for ever.
        self._loop.call_later(_DRAIN_SECONDS, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(self._transport.get_returncode() or 0)
            self._transport.close()


class CommandFailed(Exception):
    """The message goes on from the command's name: 'exited with status 1. It last printed: …'."""


async def run_to_end(
    command: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    timeout_s: float,
    stdin: bytes = b"",
) -> str:
    """The end of the command's standard output. Nothing that it started outlives it."""
    try:
        child = await Child().start(command, folder, env)
    except OSError as error:
        raise CommandFailed(f"cannot be run: {error.strerror}.") from None
    try:
        child.stdin.write(stdin)
        child.stdin.close()
        in_time, _ = await asyncio.wait([child.ended], timeout=timeout_s)
    finally:
        await child.stop()
    if not in_time:
        raise CommandFailed(f"did not end within {timeout_s:g} s.{child.last_words()}")
    if child.ended.result():
        raise CommandFailed(f"{child.how_it_ended()}.{child.last_words()}")
    return child.stdout.decode(errors="replace")
