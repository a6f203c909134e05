"""Every app and model call passes here, where it is counted, held to the budget, and paused."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass

from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.core.results import SeenCall
from llmobs_tui.engine.core.wording import dollars
from llmobs_tui.engine.models.chat import ModelError, Quote, Usage
from llmobs_tui.engine.models.ledger import Ledger, ProgramCall, why_unpriced
from llmobs_tui.engine.store.events import CallStarted
from llmobs_tui.engine.store.journal import Journal

# What a program's next call will cost cannot be known, so this much is held for each in flight.
_TIMES_THE_COSTLIEST = 20
_LEAST_HELD_USD = 0.25
_ROUNDING = 1e-12
_ROOM_TO_GROW = 1.25  # for a case with longer prompts than any so far
HOW_TO_STATE_COST = (
    "state the dollars of one call as `cost_usd` under [{}], where 0 says it is free"
)
_FUNCTIONS = {"scorer": ("A custom scorer", "scorer"), "tools": ("`tool_results`", "app")}


class BudgetReached(RunStopped):
    title = "Budget reached"


@dataclass(frozen=True, eq=False)
class Ticket:
    """For a model call that a function makes by itself."""

    role: str
    case: str | None
    model: str
    quote: Quote


def _caller_of(ticket: Ticket) -> str:
    return f"{ticket.role}'s {ticket.model or 'model'}"


class Meter:
    """Call `enter` before each attempt, retries included, and `leave` however it ends.

    A call goes out only if the cap would hold with each call in flight at the most that it could
    cost. So only the last one to go out can pass the cap.
    """

    def __init__(self, journal: Journal, budget: BudgetConfig) -> None:
        self._journal = journal
        self._budget = budget
        self.ledger = Ledger(journal, caps_dollars=self.caps_dollars)
        self._in_flight: Counter[str] = Counter()
        self._quoted = Quote()  # the sum for the calls in flight
        self._unquoted: Counter[str] = Counter()  # the other calls in flight
        self._unbounded: set[str] = set()  # programs whose calls may cost anything
        self._bounded: set[str] = set()  # programs whose last call was seen whole
        # Programs whose model calls are let out one by one, with the most that those of one case
        # have held at once.
        self._gated: dict[str, float] = {}
        self._tickets: set[Ticket] = set()
        self._holding: defaultdict[str, set[ProgramCall]] = defaultdict(set)
        self._begun: Counter[str] = Counter()  # calls in flight that hold nothing of their own
        self.evaluation: int | None = None  # that an app which starts now is for
        self._answered: Counter[str] = Counter()  # calls that show what the role's next will cost
        self._stopped_roles: dict[str, str] = {}
        self._reserve: dict[str, int] = {}
        self._paused = False
        self._closed_because: str | None = None
        self._changed = asyncio.Event()
        self._first_free = asyncio.Lock()

    @property
    def has_calls_in_flight(self) -> bool:
        return self._in_flight.total() + self._begun.total() + len(self._tickets) > 0

    @property
    def caps_dollars(self) -> bool:
        return self._budget.max_usd is not None

    def reserve(self, calls_by_role: dict[str, int]) -> None:
        """Reserve enough of the budget for these calls."""
        self._reserve = calls_by_role

    def expect_new_cost(self, role: str) -> None:
        """For a new version of the app, whose calls may cost far more than the last one's."""
        del self._answered[role]
        self._bounded.discard(role)
        if role in self._gated and not self._begun[role]:
            self._gated[role] = 0.0

    def stop_if_capped(self, role: str, reason: str) -> None:
        """Under `max_usd`, let no more calls of this role out."""
        if self.caps_dollars:
            self._stopped_roles[role] = reason

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._changed.set()

    def close(self, reason: str) -> None:
        """Let no more calls out. Those in flight may finish."""
        self._closed_because = reason
        self.set_paused(False)

    async def wait_while_paused(self) -> None:
        """For work that is no metered call. Raises `RunStopped` once the meter is closed."""
        while self._paused:
            self._changed.clear()
            await self._changed.wait()
        if self._closed_because is not None:
            raise RunStopped(self._closed_because)

    async def enter(
        self, role: str, quote: Quote | None = None, *, pausable: bool = True
    ) -> Quote | None:
        """Returns what is held for the call, which `leave` takes back.

        Without a `quote`, the role's earlier calls are all there is to go by.
        """
        await self._wait_for_turn(role, quote, pausable=pausable)
        held = self._at_least_as_before(role, quote) if quote and self.caps_dollars else quote
        self._hold(role, held, 1)
        return held

    async def _wait_for_turn(self, role: str, quote: Quote | None, *, pausable: bool) -> None:
        while (self._paused and pausable) or not self._admits(role, quote):
            self._changed.clear()
            await self._changed.wait()
        self._journal.record(CallStarted(role=role))

    def leave(
        self,
        role: str,
        usage: Usage | None = None,
        held: Quote | None = None,
        *,
        failed: bool = False,
    ) -> None:
        """A call that `failed` is charged, but says nothing of what an answer costs."""
        self._hold(role, held, -1)
        if not failed:
            self._answered[role] += 1
        self._changed.set()
        if usage is not None:
            self.ledger.charge(role, usage)

    @asynccontextmanager
    async def program_call(self, role: str, stated_usd: float | None) -> AsyncIterator[ProgramCall]:
        """Under `max_usd`, raises `RunStopped` after an answer whose cost is not known."""
        call, quote = ProgramCall(), None
        if stated_usd is not None and role not in self.ledger.reporting:
            quote = Quote(stated_usd, stated_usd)
        if stated_usd is None:
            self._unbounded.add(role)
        await self._wait_for_turn(role, quote, pausable=True)
        if role in self._gated:
            self._begun[role] += 1
        else:
            quote = Quote() if role in self._bounded else quote
            call.held = quote and self._at_least_as_before(role, quote)
            self._hold(role, call.held, 1)
            self._holding[role].add(call)
        was_refused = False
        try:
            yield call
        except ModelError as error:
            was_refused = error.fails_every_call
            raise
        finally:
            self._end(role, call)
            if not was_refused:
                self.ledger.charge_program(role, call, stated_usd, is_gated=role in self._gated)
        if not call.failed:
            self._check_cost(role, call, stated_usd)

    @asynccontextmanager
    async def free_call(self, role: str) -> AsyncIterator[None]:
        """Of a scorer or a tool. It may turn out not to be, so under a cap the first goes alone."""
        is_first = self.caps_dollars and not self._answered[role]
        async with self._first_free if is_first else nullcontext():
            self._check_open(role)
            while role in self._gated and not self._has_room_for_case(role):
                self._changed.clear()
                await self._changed.wait()
            self._begun[role] += 1
            try:
                yield
                self._answered[role] += 1
            finally:
                self._begun[role] -= 1
                self._changed.set()

    def found_online(self, role: str) -> None:
        """Of a call that was taken to be free. Under `max_usd`, raises `RunStopped`."""
        unknown = f"{_FUNCTIONS[role][0]} reaches a server, and what that costs is not known"
        advice = HOW_TO_STATE_COST.format(_FUNCTIONS[role][1])
        self._journal.notice(f"online:{role}", f"{unknown}. To count it, {advice}.")
        self.stop_if_capped(role, f"{unknown}. For `max_usd` to hold, {advice}.")
        self._check_open(role)

    def enter_seen(
        self, role: str, case: str | None, model: str, quote: Quote | None
    ) -> Ticket | None:
        """Under `max_usd`. Raises `RunStopped`. None: its case is to start again later.

        It never waits, as the app may have a deadline of its own: a case waits before it begins.
        A pause or a stop does not hold it back either.
        """
        while self._holding[role]:  # from now on they are held as cases
            self._hold(role, self._holding[role].pop().held, -1)
            self._begun[role] += 1
        ticket = Ticket(role, case, model, quote or Quote(0.0, math.inf))
        self._check_open(caller := _caller_of(ticket))
        own = {each for each in self._tickets if (each.role, each.case) == (role, case)}
        width = sum(each.quote.most for each in (*own, ticket) if each.quote.most < math.inf)
        self._gated[role] = max(self._gated.get(role, 0.0), width)
        held = self._held()
        if held.likely + ticket.quote.likely > self._left:
            raise self._spent(caller, ticket.quote.likely)
        others = held.most + sum(each.quote.most for each in self._tickets - own)
        if case and others > self._left + self.ledger.cost(self._reserve):
            del self._answered[role]
            message = (
                f"Some of the {role}'s calls needed more of `max_usd` than was free beside the "
                "others, and began again later."
            )
            self._journal.notice(f"postponed:{role}", message, "info")
            return None
        self._tickets.add(ticket)
        return ticket

    def leave_seen(self, ticket: Ticket, call: SeenCall | None, *, must_be_priced: bool) -> None:
        """After `charge_seen`. None: it did not go out after all."""
        self._tickets.remove(ticket)
        self._changed.set()
        if must_be_priced and call and call.cost_usd is None:
            reason = f"`max_usd` cannot be held. {why_unpriced([call])} Then resume."
            self.stop_if_capped(_caller_of(ticket), reason)

    def _end(self, role: str, call: ProgramCall) -> None:
        if call in self._holding[role]:
            self._holding[role].remove(call)
            self._hold(role, call.held, -1)
        else:
            self._begun[role] -= 1
        if not call.failed:
            self._answered[role] += 1
            (self._bounded.add if call.was_seen else self._bounded.discard)(role)
        self._changed.set()

    def _check_cost(self, role: str, call: ProgramCall, stated_usd: float | None) -> None:
        advice = HOW_TO_STATE_COST.format(role)
        if call.why_unknown:
            unknown = f"What the {role} costs is not known. {call.why_unknown}"
            self._journal.notice(f"unpriced:{role}", unknown, "info")
        if not self.caps_dollars or stated_usd is not None or call.was_seen:
            return
        if call.usage.usd is None:
            why = call.why_unknown or "No call to a model was seen."
            self.stop_if_capped(
                role,
                f"The {role} answered without a `cost_usd`, so `max_usd` cannot be held. {why} You "
                f"can report it with each answer, or {advice}. Then resume.",
            )
            self._check_open(role)
        message = (
            f"Nothing says what the {role}'s next call may cost, so under `max_usd` its calls "
            f"go one at a time. For more at once, {advice}."
        )
        self._journal.notice(f"one_at_a_time:{role}", message, "info")

    def _hold(self, role: str, quote: Quote | None, calls: int) -> None:
        self._in_flight[role] += calls
        if quote is None:
            self._unquoted[role] += calls
        elif quote.most:
            held = self._quoted
            self._quoted = Quote(held.likely + calls * quote.likely, held.most + calls * quote.most)

    def _admits(self, role: str, quote: Quote | None) -> bool:
        """False means wait for calls in flight; raises when no wait can help."""
        if self._closed_because is not None:
            raise RunStopped(self._closed_because)
        self._check_open(role)
        state, budget = self._journal.state, self._budget
        if budget.max_calls is not None:
            reserved = sum(self._reserve.values())
            if state.calls + reserved >= budget.max_calls:
                spent = f"{state.calls:,} of max_calls = {budget.max_calls:,} are spent"
                raise self._reached(spent, f"{reserved:,}" if reserved else None)
        if budget.max_usd is None:
            return True
        if (self._in_flight[role] or self._begun[role]) and role in self._unbounded - self._bounded:
            return False
        if role in self._gated:
            return self._has_room_for_case(role)
        return self._has_cost_estimate(role) and self._fits(role, quote)

    def _has_room_for_case(self, role: str) -> bool:
        mean = self.ledger.cost({role: 1})
        # A call that the cap ends halfway is paid for twice, so those that have begun come first.
        if (
            self._begun[role]
            and self.ledger.cost(self._begun) + mean > self._left - self._held().likely
        ):
            return False
        return self._has_cost_estimate(role) and self._fits(role, Quote(mean, mean))

    def _check_open(self, role: str) -> None:
        if role in self._stopped_roles:
            raise RunStopped(self._stopped_roles[role])

    @property
    def _left(self) -> float:
        """Of `max_usd`, beside the reserve."""
        cap = self._budget.max_usd or 0.0
        return cap - self._journal.state.usd - self.ledger.cost(self._reserve) + _ROUNDING

    def _fits(self, role: str, quote: Quote | None) -> bool:
        own = (
            self.ledger.costliest(role)
            if quote is None
            else self._at_least_as_before(role, quote).likely
        )
        held = self._held()
        begun = {each: self._begun[each] for each in self._gated}
        for_cases = self.ledger.cost(begun) + _ROOM_TO_GROW * sum(
            cases * self._gated[each] for each, cases in begun.items()
        )
        most = held.most + max(for_cases, sum(each.quote.most for each in self._tickets))
        if held.likely + own <= self._left and most <= self._left + self.ledger.cost(self._reserve):
            return True
        if self._in_flight.total() or self._tickets or any(begun.values()):
            return False
        raise self._spent(role, own)

    def _held(self) -> Quote:
        """For the calls in flight. A function's own model calls count only in what is likely."""
        likely = self._quoted.likely + sum(each.quote.likely for each in self._tickets)
        most = self._quoted.most
        for role, calls in self._unquoted.items():
            likely += calls * self.ledger.costliest(role)
            most += calls * max(_TIMES_THE_COSTLIEST * self.ledger.costliest(role), _LEAST_HELD_USD)
        return Quote(likely, most)

    def _spent(self, role: str, usd: float) -> BudgetReached:
        spent = f"${self._journal.state.usd:.4f} of max_usd = {self._budget.max_usd:g} is spent"
        spent += f", and the next call of the {role} would cost about {dollars(usd)}" if usd else ""
        reserved = self.ledger.cost(self._reserve)
        return self._reached(spent, f"about ${reserved:.4f}" if reserved else None)

    def _has_cost_estimate(self, role: str) -> bool:
        """A role has no more calls in flight than it has had answers, so they double each round."""
        if self._answered[role] or self._begun[role]:
            return self._in_flight[role] + self._begun[role] < self._answered[role]
        # Of all calls whose cost is unknown, only one is out at a time.
        return all(self._answered[other] for other, calls in self._in_flight.items() if calls)

    def _at_least_as_before(self, role: str, quote: Quote) -> Quote:
        """A server may bill for more than the prompt, such as a search or an image."""
        likely = max(quote.likely, self.ledger.cost({role: 1}))
        return Quote(likely, max(quote.most, self.ledger.costliest(role)))

    def _reached(self, spent: str, reserved: str | None) -> BudgetReached:
        reserve = f", with {reserved} reserved for the final test" if reserved else ""
        # Before there is a baseline, finishing would leave nothing to show.
        finish = ", or use `resume --finish`" if reserved and self._journal.state.rows else ""
        return BudgetReached(
            f"The budget is reached: {spent}{reserve}. "
            f"Raise the cap under [budget] and resume{finish}."
        )
