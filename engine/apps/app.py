"""One version of the app under test, whatever its form, and the result of calling it."""

import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias, TypeGuard, TypeVar
from uuid import uuid4

from llmobs_tui.engine.core.conversation import Message
from llmobs_tui.engine.core.errors import RunFailed
from llmobs_tui.engine.core.redaction import redact_error
from llmobs_tui.engine.core.results import SeenCall
from llmobs_tui.engine.core.values import Fields, Json, as_text, shorten

# The worker died or hung: with only this call, among others, or for all we know before it read any.
# Or the budget had no room for one of its model calls beside the others. Such an attempt is paid
# for, and is no part of the case's cost: a cap must not move a figure that can be scored.
Loss: TypeAlias = Literal["alone", "shared", "unexplained", "postponed"]
SPENDING = ("cost_usd", "input_tokens", "output_tokens")
_LONGEST_ERROR = 4_000
_MOST_FREE_RETRIES = 8
_TRACEBACK_HEADING = re.compile(r"[ |+]*(Exception Group )?Traceback \(most recent call last\):?")
_Amount = TypeVar("_Amount", int, float)


@dataclass(slots=True)
class AppResult:
    """An output or an error, never both. Both are finite, storable JSON within the limits."""

    output: Json = None
    trace: Json = None
    error: str | None = None
    seconds: float = 0.0
    # Summed over the attempts at this case. None: unknown.
    cost_usd: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    # Of a prompt app: its model's message, and the results that `tool_results` gave.
    messages: list[Message] | None = None
    seen_trace: list[Message] | None = None  # from `calls`, where the app gave no trace
    calls: list[SeenCall] = field(default_factory=list)  # that a function made to models
    untied: int = 0  # how many such calls beside it belong to no case, and so may be its own

    def add_spending(self, earlier: "AppResult") -> None:
        """An attempt that reported nothing adds nothing, and another's crash adds no time."""
        if not (isinstance(earlier, Reply) and earlier.loss == "unexplained"):
            self.seconds += earlier.seconds
        for name in SPENDING:
            amounts = [getattr(each, name) for each in (self, earlier) if each.calls]
            total = _sum(getattr(self, name), getattr(earlier, name))
            setattr(self, name, None if None in amounts else total)
        self.calls, self.untied = earlier.calls + self.calls, earlier.untied + self.untied


@dataclass(slots=True)
class Reply(AppResult):
    loss: Loss | None = None
    is_online: bool = False  # its process has reached a server, other than in a seen call
    has_children: bool = False
    is_watched: bool = False  # any call to a model would have been seen
    has_unseen_call: bool = False  # to a model, through another library
    unmetered: Sequence[tuple[SeenCall, bool]] = ()  # see `Observer.take_unmetered`


Send: TypeAlias = Callable[[bytes], Awaitable[Reply]]
_Result = TypeVar("_Result", bound=AppResult)


@dataclass(slots=True)
class Session:
    """One conversation with the app, whose turns all reach the process that holds its state."""

    id: str = field(default_factory=lambda: str(uuid4()))
    alone: bool = False  # its process serves no other meanwhile
    held: AsyncExitStack = field(default_factory=AsyncExitStack)  # until it ends
    send: Send | None = None  # to its process, once it has one
    answered: int = 0  # calls to that process
    failure: Reply | None = None  # after which its state is not known
    # For a prompt app. Where it has tools of its own, it puts them here.
    case_input: Json = None
    tools: Sequence[Fields] = ()


class AppUnusable(RunFailed):
    """This version cannot be built, imported or started."""

    title = "The app does not start"


class App(Protocol):
    async def answer(self, case_input: Json, session: Session | None = None) -> AppResult:
        """Metered and timed out. Raises only `RunStopped` and `AppUnusable`.

        It is retried too, unless that could change a session's state twice.
        """


class Retries:
    """Whether a failed call is made again, so that another's crash costs it nothing."""

    def __init__(self, retries: int) -> None:
        self.alone = False  # the next attempt is to have a process to itself
        self._left, self._free = 1 + retries, _MOST_FREE_RETRIES
        self._is_suspect = False

    def allow_after(self, reply: Reply) -> bool:
        if reply.loss == "unexplained" and self._free:
            self._free -= 1
        elif reply.loss == "shared" and not self.alone:
            self._is_suspect = True  # this try counts only if the call also fails by itself
        else:
            self._left -= 2 if self._is_suspect and reply.loss else 1
            self._is_suspect = False
        self.alone = self.alone or reply.loss is not None
        return self._left > 0


async def in_session(play: Callable[[Session], Awaitable[_Result]], retries: int) -> _Result:
    """After a failed turn, all starts again in a new session. Each turn has its own `retries`."""
    by_turn: defaultdict[int, Retries] = defaultdict(lambda: Retries(retries))
    earlier = AppResult()
    while True:
        session = Session(alone=any(each.alone for each in by_turn.values()))
        async with session.held:
            result = await play(session)
        if session.failure and session.failure.loss == "postponed":
            continue
        result.add_spending(earlier)
        if session.failure is None or not by_turn[session.answered].allow_after(session.failure):
            return result
        earlier = result


def read_reply(message: dict[str, Json], measured_seconds: float) -> Reply:
    seconds, cost = message.get("seconds"), message.get("cost_usd")
    if not _is_amount(seconds):
        seconds = measured_seconds
    if cost is not None and not _is_amount(cost):
        shown = shorten(clean_for_display(repr(cost)), 40)
        return Reply(error=f"cost_usd must be a number of 0 or more, not {shown}.", seconds=seconds)
    reply = Reply(
        seconds=seconds,
        cost_usd=cost,
        input_tokens=_tokens(message.get("input_tokens")),
        output_tokens=_tokens(message.get("output_tokens")),
        is_online=message.get("online") is True,
        has_children=message.get("children") is True,
        is_watched=message.get("watched") is True,
        has_unseen_call=message.get("unseen") is True,
    )
    if (error := message.get("error")) or "output" not in message:
        cause = clean_for_display(as_text(error)) or "An error with no message."
        reply.error = shorten(cause, _LONGEST_ERROR)
    else:
        reply.output, reply.trace = message["output"], message.get("trace")
    return reply


def clean_for_display(text: str) -> str:
    """Masks keys before a cut can halve one. An app's crash must not look like one of ours."""
    return _TRACEBACK_HEADING.sub("", redact_error(text)).strip()


def _tokens(value: Json) -> int | None:
    return int(value) if _is_amount(value) else None


def _sum(one: _Amount | None, other: _Amount | None) -> _Amount | None:
    if one is None or other is None:
        return other if one is None else one
    return one + other


def _is_amount(value: Json) -> TypeGuard[float]:
    return type(value) in (float, int) and 0 <= value < 1e15
