"""The process that calls a user's function. It runs in their interpreter, as a top-level module.

So it imports only the standard library, and stays valid for Python 3.9. It reads its settings from
the first line of standard input, says when it is ready, and then speaks as a command app does.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from _queue import SimpleQueue  # not through `queue`, a name that apps use for their own modules
from collections.abc import Awaitable
from contextlib import suppress
from enum import Enum
from importlib import import_module
from importlib.util import spec_from_file_location
from inspect import CO_COROUTINE, Parameter, signature

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Callable, Iterable, Iterator, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

    from llmobs_tui.engine.apps.llmobs_observer import Case, Observer

    Arguments = tuple[list[Any], dict[str, Any]]

_GIVEN_TO_SCORERS = ("input", "output", "expected", "trace", "messages", "row")
_LONGEST_MESSAGE = 20_000  # the engine cuts it shorter, once it has masked any key


def main(observing: type[Observer]) -> None:
    lines, send = _take_over_standard_streams()
    requests: Iterator[dict[str, Any]] = map(json.loads, lines)
    settings = next(requests)
    observer = observing(lambda message: send(encode(message)), is_gated=settings["gated"])
    if observer.is_gated:
        requests = _without_answers(requests, observer)

    def give_up(cause: str) -> None:
        send(encode({"fatal": cause}))
        os._exit(1)

    try:
        server = Server(load(settings, give_up), settings, send, observer)
    except BaseException as error:
        give_up(describe(error, settings))
    else:
        server.serve(requests)
        observer.finish()


def _without_answers(
    messages: Iterator[dict[str, Any]], observer: Observer
) -> Iterator[dict[str, Any]]:
    """Read on a thread, since a model call that waits for its answer may hold the main one."""
    requests: SimpleQueue[dict[str, Any] | None] = SimpleQueue()

    def read() -> None:
        for message in messages:
            (observer.answer if "call" in message else requests.put)(message)
        requests.put(None)

    threading.Thread(target=read, daemon=True).start()
    return iter(requests.get, None)


def _take_over_standard_streams() -> tuple[Iterable[bytes], Callable[[bytes], None]]:
    """From here on, whatever the app, its C code or its children print goes to standard error."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    lock = threading.RLock()  # the garbage collector may close a stream in the middle of a line
    waiting = bytearray()

    def send(line: bytes) -> None:
        with lock:
            is_nested = bool(waiting)
            waiting.extend(line)
            while waiting and not is_nested:
                del waiting[: os.write(answers, bytes(waiting))]

    return requests, send


class Server:
    """Reads calls, and runs many at once: on threads, or on an event loop."""

    def __init__(
        self,
        function: Callable[..., Any],
        settings: dict[str, Any],
        send: Callable[[bytes], None],
        observer: Observer,
    ) -> None:
        self._function = function
        self._parameters = _parameters_of(function)
        self._arguments = _ARGUMENTS[settings["role"]]
        if settings["role"] == "tools":
            _check_takes_tool_calls(function, self._parameters)
        self._settings = settings
        self._send = send
        self._observer = observer
        self._calls: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._idle_threads: list[None] = []
        self._loop: AbstractEventLoop | None = None
        self._loop_lock = threading.Lock()
        self._tasks: dict[str, Any] = {}  # the loop itself holds its tasks only weakly

    def serve(self, requests: Iterable[dict[str, Any]]) -> None:
        code = getattr(self._function, "__code__", None)
        if code is not None and code.co_flags & CO_COROUTINE:
            self._event_loop()
            take = self._call  # only makes the coroutine, and so returns at once
        else:
            # An app that is not thread-safe stays on the thread that imported it.
            take = self._call_on_a_thread if self._settings["thread_safe"] else self._call
        self._send(encode({"ready": True}))
        for call in requests:
            take(call)

    def _call_on_a_thread(self, call: dict[str, Any]) -> None:
        if self._idle_threads:
            self._idle_threads.pop()
        else:
            threading.Thread(target=self._take_calls, daemon=True).start()
        self._calls.put(call)

    def _take_calls(self) -> None:
        while True:
            self._call(self._calls.get())
            self._idle_threads.append(None)

    def _call(self, call: dict[str, Any]) -> None:
        arguments, keywords = self._arguments(self._parameters, call)
        case, started = self._observer.begin(call["id"]), time.perf_counter()
        try:
            result = self._function(*arguments, **keywords)
        except BaseException as error:
            self._fail(case, error, started)
            return
        if isinstance(result, Awaitable):
            # The task takes this thread's context along, and with it the case.
            self._event_loop().call_soon_threadsafe(self._begin_task, call, case, result)
        else:
            self._answer(call, case, result, started)

    def _begin_task(self, call: dict[str, Any], case: Case, awaited: Awaitable[Any]) -> None:
        self._tasks[case.name] = self._event_loop().create_task(self._await(call, case, awaited))

    async def _await(self, call: dict[str, Any], case: Case, awaited: Awaitable[Any]) -> None:
        started = time.perf_counter()
        try:
            result = await awaited
        except BaseException as error:
            self._fail(case, error, started)
        else:
            self._answer(call, case, result, started)
        self._tasks.pop(case.name, None)

    def _answer(self, call: dict[str, Any], case: Case, result: Any, started: float) -> None:
        reply, returns = self._reply_to(case, started), self._settings["returns"]
        # Shown to the user as the app's words, a record would give its trace away.
        is_turn = "session" in call and self._settings["role"] == "app"
        if is_turn and isinstance(result, dict) and {"output", "trace"} <= result.keys():
            returns = "record"
        self._send(encode_result(reply, result, returns))

    def _fail(self, case: Case, error: BaseException, started: float) -> None:
        reply = self._reply_to(case, started)
        self._send(encode({**reply, "error": describe(error, self._settings)}))

    def _reply_to(self, case: Case, started: float) -> dict[str, Any]:
        seconds = max(0.0, time.perf_counter() - started - case.waited)
        return {"id": case.name, "seconds": seconds, **self._observer.end(case)}

    def _event_loop(self) -> AbstractEventLoop:
        """One for all calls, since an app's clients and locks belong to the loop that made them."""
        with self._loop_lock:
            if self._loop is None:
                import asyncio
                from concurrent.futures import ThreadPoolExecutor

                self._loop = asyncio.new_event_loop()
                threads = max(32, self._settings["concurrency"])
                self._loop.set_default_executor(ThreadPoolExecutor(threads))
                threading.Thread(target=self._loop.run_forever, daemon=True).start()
            return self._loop


def _parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(signature(function).parameters.values())
    except (TypeError, ValueError):  # as for some built-in functions
        return []


def _app_arguments(parameters: list[Parameter], call: dict[str, Any]) -> Arguments:
    """Outside a conversation, a default stays: it may well be a session of another kind."""
    for each in parameters[1:]:
        if each.name == "session" and ("session" in call or each.default is each.empty):
            return [call["input"]], {"session": call.get("session", call["id"])}
    return [call["input"]], {}


def _tool_arguments(parameters: list[Parameter], call: dict[str, Any]) -> Arguments:
    if any(each.name == "session" for each in parameters):
        return call["input"], {"session": call["session"]}
    takes_third = any(each.kind <= each.VAR_POSITIONAL for each in parameters[2:3])
    return [*call["input"], call["session"]][: 2 + takes_third], {}


def _check_takes_tool_calls(function: Callable[..., Any], parameters: list[Parameter]) -> None:
    """Otherwise every call would look like a tool that failed."""
    arguments, keywords = _tool_arguments(parameters, {"input": ["", {}], "session": ""})
    try:
        signature(function).bind(*arguments, **keywords)
    except TypeError:
        raise TypeError("it must take (name, arguments, session)") from None


def _scorer_arguments(parameters: list[Parameter], call: dict[str, Any]) -> Arguments:
    """The first three go by their place, and all go by their names."""
    values = call["input"]
    if not any(each.name in _GIVEN_TO_SCORERS[3:] for each in parameters):
        return values[:3], {}
    given = dict(zip(_GIVEN_TO_SCORERS, values))  # noqa: B905
    arguments, keywords = [], {}
    for place, each in enumerate(parameters):
        if each.kind is each.VAR_POSITIONAL:
            arguments += values[place:3]
        elif each.kind is each.KEYWORD_ONLY:
            keywords.update({each.name: given[each.name]} if each.name in given else {})
        elif each.kind is each.VAR_KEYWORD:
            continue
        elif each.name in given:
            arguments.append(given[each.name])
        elif place < 3:
            arguments.append(values[place])
        elif each.default is not each.empty:
            arguments.append(each.default)
    return arguments, keywords


_ARGUMENTS = {"app": _app_arguments, "tools": _tool_arguments, "scorer": _scorer_arguments}


def load(settings: dict[str, Any], give_up: Callable[[str], None]) -> Callable[..., Any]:
    """Imports the function, and makes sure that the code which runs is the worktree's."""
    finder = WorktreeFinder(settings["checkout"], settings["root"], settings["in_scope"])
    moved = [finder.counterpart(entry) or entry for entry in sys.path]
    sys.path[:] = dict.fromkeys([*settings["import_paths"], *moved])
    sys.meta_path.insert(0, finder)

    def refuse(path: str) -> None:
        give_up(
            f"It reads {path} from your checkout, so no change to that file would be scored. "
            "Find the file by a path relative to the app's own code or working folder."
        )

    sealed = tuple(os.path.join(path, "") for path in settings["sealed"])

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not isinstance(arguments[0], (str, bytes, os.PathLike)):
            return
        if (path := os.path.normpath(os.fsdecode(arguments[0]))) in finder.originals:
            refuse(path)
        if sealed and os.path.join(os.path.realpath(path), "").startswith(sealed):
            raise PermissionError(f"{path} holds cases or history, which no version may read")

    sys.addaudithook(watch)
    function = _import(settings["callable"])
    for path in finder.originals.intersection(_loaded_files()):
        refuse(path)
    return function


def _loaded_files() -> list[str]:
    # Read from `__dict__`, since asking a lazy module for an attribute would load it.
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), type(sys))]
    files = [object.__getattribute__(module, "__dict__").get("__file__") for module in modules]
    return [os.path.normpath(file) for file in files if isinstance(file, str)]


def _import(name: str) -> Callable[..., Any]:
    module, _, attributes = name.rpartition(":")
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module[: -len(".py")]))
        sys.path.insert(0, folder)
        while os.path.exists(os.path.join(folder, "__init__.py")):
            folder, package = os.path.split(folder)
            module = f"{package}.{module}"
        sys.path.insert(0, folder)
    found: Any = import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    if not callable(found):
        raise TypeError(f"{name} is a {type(found).__name__}, not a function")
    return found  # type: ignore[no-any-return]


class WorktreeFinder:
    """However an editable install points at the checkout, the import lands in the worktree."""

    def __init__(self, checkout: str, root: str, in_scope: list[str]) -> None:
        self._checkout = os.path.join(checkout, "")
        self._root = os.path.join(root, "")
        self.originals = {self._checkout + path for path in in_scope}

    def counterpart(self, path: str) -> str | None:
        """The worktree's own copy of a path of the checkout."""
        if self._root == self._checkout:  # the app runs in place
            return None
        real = os.path.join(os.path.realpath(path), "")
        if not real.startswith(self._checkout):
            return None
        copy = os.path.normpath(self._root + real[len(self._checkout) :])
        return copy if os.path.exists(copy) and os.path.realpath(copy) == copy else None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if self not in sys.meta_path:
            return None
        # Only those after us: one put in front may be the caller.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                return self._moved(spec)
        return None

    def _moved(self, spec: ModuleSpec) -> ModuleSpec:
        if spec.origin and spec.has_location:
            if copy := self.counterpart(spec.origin):
                return spec_from_file_location(spec.name, copy) or spec
            if os.path.realpath(spec.origin) in self.originals:
                raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)
        return spec


def _plain(value: Any) -> Any:
    """The JSON form of a value that has an obvious one."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "__fields__") and hasattr(value, "dict"):  # pydantic 1
        return value.dict()
    if hasattr(value, "__dataclass_fields__"):
        from dataclasses import fields

        return {field.name: getattr(value, field.name) for field in fields(value)}
    if hasattr(value, "tolist"):  # NumPy and its like
        return value.tolist()
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, os.PathLike) or type(value).__name__ in ("UUID", "Decimal"):
        return str(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain)


def encode(message: dict[str, Any]) -> bytes:
    # Half a surrogate pair leaves as the escape that JSON has for it.
    return _ENCODER.encode(message).encode("utf-8", "backslashreplace") + b"\n"


def encode_result(reply: dict[str, Any], result: Any, returns: str) -> bytes:
    try:
        if returns == "output":
            return encode({**reply, "output": result})
        if (record := _as_record(result)) is not None:
            reply["cost_usd"] = json.loads(_ENCODER.encode(record.get("cost_usd")))
            for name in ("input_tokens", "output_tokens"):
                with suppress(TypeError, ValueError, OverflowError):  # then it is unknown
                    reply[name] = int(record[name]) if name in record else None
            return encode({**reply, "output": record["output"], "trace": record.get("trace")})
        cause = 'With returns = "record", the function must return a dict that has "output".'
    except Exception as error:
        why = "it holds NaN or infinity" if "Out of range float" in str(error) else error
        cause = f"The result is not JSON: {why}."
    return encode({**reply, "error": cause})


def _as_record(result: Any) -> dict[str, Any] | None:
    record = _plain(result) if hasattr(result, "output") else result
    return record if isinstance(record, dict) and "output" in record else None


def describe(error: BaseException, settings: dict[str, Any]) -> str:
    """Type, message, and the last frame that is the app's own."""
    root = os.path.join(settings["root"], "")
    try:
        message = str(error).replace(root, "")[:_LONGEST_MESSAGE]
    except Exception:
        message = ""
    where, raised_in, trace = "", None, error.__traceback__
    while trace is not None:
        code, raised_in = trace.tb_frame.f_code, trace.tb_frame.f_globals.get("__name__")
        if code.co_filename.startswith(root):
            where = f" ({code.co_filename[len(root) :]}, line {trace.tb_lineno}, in {code.co_name})"
        trace = trace.tb_next
    hint = _hint(error, message, raised_in, settings)
    return f"{type(error).__name__}{': ' if message else ''}{message}{where}{hint}"


def _hint(
    error: BaseException, message: str, raised_in: str | None, settings: dict[str, Any]
) -> str:
    if isinstance(error, KeyError) and raised_in == "os":
        return ". Set this variable, or name your .env file in env_file."
    if "same thread" in message or "only works in main thread" in message:
        return ". Set [app] thread_safe = false."
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, (str, os.PathLike)):
        try:
            path = os.path.relpath(error.filename or ".", settings["root"])
        except OSError:  # the working folder itself is gone
            return ""
        if os.path.exists(os.path.join(settings["checkout"], path)):
            return (
                ". Your checkout has this file, but the worktree has no ignored files and no "
                "cases. Add an ignored file to [app] link."
            )
    return ""
