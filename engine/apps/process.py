"""One version's processes: their command line, interpreter and environment, and running them.

They die with the engine, and a terminal's Ctrl-C does not reach them.
"""

import asyncio
import errno
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, cast

from llmobs_tui.engine.apps.app import AppUnusable, clean_for_display
from llmobs_tui.engine.apps.git import without_git_location
from llmobs_tui.engine.apps.worktree import Worktree
from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.values import Fields, shorten
from llmobs_tui.engine.store.folder import home_of

# Leads the child's process group, and kills the group when our end of its pipe closes. The system
# closes that end however we die, and the guard works even while the child is stuck in C code.
_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM TTIN TTOU; read line; kill -s KILL 0")
_KEPT_BYTES = 16_384
_LAST_LINES = 12
_DRAIN_SECONDS = 0.25


_HINT = (
    "It runs in a git worktree, which has none of your ignored files. [app] python names its "
    "interpreter, env_file gives it variables, and [app] link brings in ignored files and folders."
)
_WORKER = (
    "import sys; own = [p for p in sys.path if p]; sys.path[:] = own + [sys.argv.pop()]; "
    "from llmobs_worker import main; from llmobs_observer import Observer; "
    "sys.path[:] = own; main(Observer)"
)
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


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

    def last_output(self) -> str:
        """The end of what it printed, to follow a sentence."""
        streams = (
            clean_for_display(each.decode(errors="replace")) for each in (self.stdout, self.stderr)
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
    """The message follows the command's name: 'exited with status 1. It last printed: …'."""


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
        raise CommandFailed(f"did not end within {timeout_s:g} s.{child.last_output()}")
    if child.ended.result():
        raise CommandFailed(f"{child.how_it_ended()}.{child.last_output()}")
    return child.stdout.decode(errors="replace")


@dataclass(frozen=True)
class Site:
    """One version's files, and the checkout that they stand in for."""

    root: Path
    checkout: Path
    prefix: str  # the config's folder, from the top of either
    in_scope: Sequence[str]  # from the top of either
    env: Mapping[str, str] = field(repr=False)  # holds keys
    sealed: Sequence[str] = ()  # the real paths of the cases and the history

    @classmethod
    def of(cls, worktree: Worktree, experiment: Experiment) -> "Site":
        scope = worktree.scope
        place = worktree.root, scope.root, scope.prefix
        return cls(*place, worktree.ever_in_scope, experiment.env, worktree.sealed)

    @classmethod
    def in_place(cls, experiment: Experiment) -> "Site":
        """The user's own files, as they stand. The folder need not be in a repository."""
        top = home_of(experiment.folder).parent
        prefix = experiment.folder.relative_to(top).as_posix()
        written = experiment.config.files_to_optimize
        # As in a worktree, the packages that these name can be imported.
        named = (Path(os.path.normpath(experiment.folder / each)) for each in written)
        modules = (path / "__init__.py" if path.is_dir() else path for path in named)
        in_scope = [path.relative_to(top).as_posix() for path in modules if top in path.parents]
        return cls(top, top, prefix, in_scope, experiment.env)

    @property
    def is_in_place(self) -> bool:
        return self.root == self.checkout

    @property
    def hint(self) -> str:
        """To follow the cause of a failed start."""
        return "" if self.is_in_place else f"\n{_HINT}"

    def file(self, written: str) -> Path:
        """This version's copy of a path in the config."""
        path = Path(os.path.normpath(self.checkout / self.prefix / written))
        if not path.is_relative_to(self.checkout):
            path = path.resolve()
        return (
            self.root / path.relative_to(self.checkout) if self.checkout in path.parents else path
        )

    @property
    def folder(self) -> Path:
        return self.root / self.prefix

    def python(self, app: AppConfig) -> str:
        return self._moved(find_python(app, self.checkout / self.prefix, self.checkout, self.env))

    def command(self, written: Sequence[str]) -> list[str]:
        """Paths into the checkout lead to the worktree; an ignored program stays where it is."""
        program, *arguments = map(self._moved, written)
        if "/" in program and not (self.folder / program).exists():
            program = os.path.normpath(self.checkout / self.prefix / program)
        return [program, *arguments]

    def environment(self, app: AppConfig) -> dict[str, str]:
        env = without_git_location(self.env)
        env.pop("PYTHONPYCACHEPREFIX", None)
        python = self.python(app)
        path = env.get("PATH", os.defpath).split(os.pathsep)
        # `python` in a command means the project's; ours is only a last resort.
        is_projects = python != sys.executable or Path(python).is_relative_to(self.checkout)
        is_projects |= app.python is not None
        path.insert(0 if is_projects else len(path), os.path.dirname(python))
        inherited = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
        # An installed project would otherwise be imported from the checkout by any child process.
        is_installable = any((top / name).exists() for top in self._tops for name in _PROJECT_FILES)
        imports = [*(self.import_paths() if is_installable else ()), *map(self._moved, inherited)]
        return env | {
            "PATH": os.pathsep.join(path),
            "PWD": str(self.folder),
            "PYTHONPATH": os.pathsep.join(imports),
            # An edit within the same second that keeps a file's size is masked by stale bytecode.
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
        }

    def import_paths(self) -> list[str]:
        paths = [path for top in self._tops for path in (top, top / "src") if path.is_dir()]
        for folder in sorted({os.path.dirname(p) for p in self.in_scope if p.endswith(".py")}):
            top = package = self.root / folder
            while top != self.root and (top / "__init__.py").exists():
                top = top.parent
            if top != package:
                paths.append(top)
        return [str(path) for path in dict.fromkeys(paths)]

    @property
    def _tops(self) -> list[Path]:
        return [self.folder, self.root]

    def _moved(self, argument: str) -> str:
        if not (argument + "/").startswith(f"{self.checkout}/"):
            return argument
        copy = self.root / Path(argument).relative_to(self.checkout)
        return str(copy) if os.path.exists(copy) else argument


@dataclass(frozen=True)
class Launch:
    name: str  # for messages
    command: Sequence[str]
    settings: Fields | None  # for our Python worker; None for a user's command
    app: AppConfig
    site: Site


def find_python(app: AppConfig, folder: Path, checkout: Path, env: Mapping[str, str]) -> str:
    """The configured one, the project's .venv, the active environment, then ours.

    Links are not followed: an environment's interpreter is a link out of that environment.
    """
    if app.python is not None:
        path = os.path.normpath(folder / os.path.expanduser(app.python))
        if os.path.isdir(path):
            return os.path.join(path, "bin", "python")
        return path if "/" in app.python else shutil.which(app.python, path=env.get("PATH")) or path
    homes = [each / ".venv" for each in (folder, *folder.parents) if each.is_relative_to(checkout)]
    homes += [Path(env[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if env.get(name)]
    found = (home / "bin" / "python" for home in homes)
    return next((str(python) for python in found if python.exists()), sys.executable)


def launch_of_app(app: AppConfig, site: Site, concurrency: int) -> Launch:
    if app.callable is not None:
        return launch_of_function(app.callable, app, site, concurrency, is_scorer=False)
    written = app.command or []
    return Launch(f"`{shlex.join(written)}`", site.command(written), None, app, site)


def launch_of_function(
    name: str, app: AppConfig, site: Site, concurrency: int, *, is_scorer: bool
) -> Launch:
    role = "scorer" if is_scorer else "tools" if app.prompt else "app"
    settings = {
        "callable": name,
        "returns": app.returns if role == "app" else "output",
        "role": role,
        "thread_safe": app.thread_safe,
        "concurrency": concurrency,
        "root": str(site.root),
        "checkout": str(site.checkout),
        "in_scope": [] if is_scorer or site.is_in_place else list(site.in_scope),
        "sealed": list(site.sealed),
        "import_paths": site.import_paths(),
    }
    python = site.python(app)
    command = [python, "-c", _WORKER, str(Path(__file__).parent)]
    return Launch(f"{name}, in {python},", command, settings, app, site)


async def run_setup(app: AppConfig, site: Site) -> None:
    if not app.setup:
        return
    command, env = site.command(app.setup), site.environment(app)
    try:
        await run_to_end(command, site.folder, env, app.setup_timeout_s)
    except CommandFailed as failure:
        raise AppUnusable(f"The setup `{shlex.join(app.setup)}` {failure}{site.hint}") from None
