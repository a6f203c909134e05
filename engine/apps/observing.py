"""The model calls that workers say their function makes: let out, charged, and tied to cases."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from llmobs_tui.engine.core.config.models import ModelConfig
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.core.results import SeenCall
from llmobs_tui.engine.core.values import Fields
from llmobs_tui.engine.models.meter import Meter, Ticket
from llmobs_tui.engine.models.seen import Prices, Request


class Observer:
    """For all the workers of one function."""

    def __init__(
        self,
        model: ModelConfig | None,
        meter: Meter | None = None,
        role: str = "app",
        *,
        stated_usd: float | None = None,
        can_report: bool = False,
    ) -> None:
        """Without a meter, as on a cluster's machine, the calls wait for `take_unmetered`."""
        self.prices, self.meter, self.role = Prices(model), meter, role
        self.stated_usd = stated_usd  # of a call that is neither seen nor reported
        self.has_fallback = can_report or stated_usd is not None
        # A scorer or a tool with no stated cost is no metered call, so its model calls are.
        self.is_inside_a_call = role == "app" or bool(stated_usd)
        self.has_seen = False
        self.refusal: RunStopped | None = None
        self._evaluation = meter.evaluation if meter and role == "app" else None
        self._unmetered: list[tuple[SeenCall, bool]] = []

    @property
    def is_gated(self) -> bool:
        return self.meter is not None and self.meter.caps_dollars

    def charge(self, call: SeenCall) -> None:
        self.has_seen = True
        if self.meter is None:
            self._unmetered.append((call, False))
        else:
            self.meter.ledger.charge_seen(self.role, call, is_part=self.is_inside_a_call)

    def untie(self, calls: Iterable[SeenCall]) -> None:
        """They are charged already, and belong to no case."""
        for call in calls:
            if self.meter is None:
                self._unmetered.append((call, True))
            elif self.is_inside_a_call:
                self.meter.ledger.note_untied(self.role, call, self._evaluation)

    def take_unmetered(self) -> list[tuple[SeenCall, bool]]:
        """Each call, and once more with True if it belongs to no case."""
        taken, self._unmetered = self._unmetered, []
        return taken


@dataclass
class SeenForCase:
    calls: dict[int, SeenCall] = field(default_factory=dict)  # by number
    untied: int = 0  # calls of its process meanwhile, any of which may be its own
    is_postponed: bool = False  # whatever it answers, it is to start again


@dataclass
class _Open:
    request: Request
    case: str | None
    start_ms: int
    ticket: Ticket | None = None


class WorkerCalls:
    """Those of one worker."""

    def __init__(
        self,
        observer: Observer,
        answer: Callable[[Fields], None],
        abandon: Callable[[str, RunStopped], None],
    ) -> None:
        self._observer, self._answer, self._abandon = observer, answer, abandon
        self.cases: dict[str, SeenForCase] = {}  # in flight
        self._open: dict[int, _Open] = {}

    @property
    def has_open_call(self) -> bool:
        return bool(self._open)

    def begin(self, message: Fields) -> None:
        call = _Open(Request(message["address"], message["request"]), message["case"], _now_ms())
        is_allowed = not self._observer.is_gated or self._let_out(call)
        if is_allowed:
            self._open[message["call"]] = call
        if self._observer.is_gated:
            self._answer({"call": message["call"], "allowed": is_allowed})

    def end(self, message: Fields) -> None:
        if (call := self._open.pop(message["ended"], None)) is None:
            return
        observer, seen = self._observer, None
        # The app may give a call up just as it is let out.
        if message.get("seconds") is not None:
            seen = observer.prices.read(call.request, message, call.start_ms)
            observer.charge(seen)
            if call.case in self.cases:
                self.cases[call.case].calls[message["ended"]] = seen
            else:
                self._untie([seen])
        if call.ticket and observer.meter:
            observer.meter.leave_seen(call.ticket, seen, must_be_priced=not observer.has_fallback)

    def end_all(self) -> None:
        """The worker is gone, and the provider still finishes what it had been sent."""
        for number, call in list(self._open.items()):
            seconds = (_now_ms() - call.start_ms) / 1000
            self.end({"ended": number, "error": "The process ended.", "seconds": seconds})

    def close_case(self, name: str, strays: Iterable[int]) -> tuple[list[SeenCall], int]:
        """Its calls, in the order that they began, and how many others may be its own."""
        case = self.cases[name]
        self._untie([case.calls.pop(number) for number in strays if number in case.calls])
        del self.cases[name]
        left = sum(call.case == name for call in self._open.values())
        return [call for _, call in sorted(case.calls.items())], case.untied + left

    def _untie(self, calls: list[SeenCall]) -> None:
        self._observer.untie(calls)
        for case in self.cases.values() if calls else ():
            case.untied += len(calls)

    def _let_out(self, call: _Open) -> bool:
        observer, request = self._observer, call.request
        assert observer.meter is not None
        name = call.case if call.case in self.cases else None
        if name and self.cases[name].is_postponed:
            return False
        if (quote := observer.prices.quote(request)) is None and observer.has_fallback:
            return True
        try:
            call.ticket = observer.meter.enter_seen(observer.role, name, request.model, quote)
        except RunStopped as stop:
            observer.refusal = stop
            for each in [name] if name else list(self.cases):
                self._abandon(each, stop)
            return False
        if name and call.ticket is None:
            self.cases[name].is_postponed = True
        return call.ticket is not None


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
