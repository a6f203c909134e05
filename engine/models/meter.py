"""Every app and model call passes here, where it is counted, held to the budget, and paused."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace

from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.models.chat import ModelError, Quote, Usage
from llmobs_tui.engine.store.events import CallCharged, CallStarted
from llmobs_tui.engine.store.journal import Journal

# What a program's next call will cost cannot be known, so this much is held for each in flight.
_TIMES_THE_COSTLIEST = 20
_LEAST_HELD_USD = 0.25
_ROUNDING = 1e-12
HOW_TO_STATE_COST = (
    "state the dollars of one call as `cost_usd` under [{}], where 0 says it is free"
)
_FUNCTIONS = {"scorer": ("A custom scorer", "scorer"), "tools": ("`tool_results`", "app")}


class BudgetReached(RunStopped):
    title = "Budget reached"


@dataclass
class ProgramCall:
    """A call of a program that the meter cannot see into: an app, or a proposer command."""

    usage: Usage = field(default_factory=Usage)
    failed: bool = True

    def report(self, usage: Usage, *, failed: bool) -> None:
        self.usage, self.failed = usage, failed


class Meter:
    """Call `enter` before each attempt, retries included, and `leave` however it ends.

    A call goes out only if the cap would hold with each call in flight at the most that it could
    cost. So only the last one to go out can pass the cap.
    """

    def __init__(self, journal: Journal, budget: BudgetConfig) -> None:
        self._journal = journal
        self._budget = budget
        self._in_flight: Counter[str] = Counter()
        self._quoted = Quote()  # the sum for the calls in flight
        self._unquoted: Counter[str] = Counter()  # the other calls in flight
        self._reporting: set[str] = set()  # programs that have said what a call cost
        self._unbounded: set[str] = set()  # programs whose calls may cost anything
        self._silent: Counter[str] = Counter()  # calls of programs that so far have not
        self._answered: Counter[str] = Counter()  # calls that show what the role's next will cost
        self._stopped_roles: dict[str, str] = {}
        self._reserve: dict[str, int] = {}
        self._paused = False
        self._closed_because: str | None = None
        self._changed = asyncio.Event()
        self._first_unpriced = asyncio.Lock()

    @property
    def has_calls_in_flight(self) -> bool:
        return self._in_flight.total() > 0

    @property
    def caps_dollars(self) -> bool:
        return self._budget.max_usd is not None

    def reserve(self, calls_by_role: dict[str, int]) -> None:
        """Reserve enough of the budget for these calls."""
        self._reserve = calls_by_role

    def expect_new_cost(self, role: str) -> None:
        """For a new version of the app, whose calls may cost far more than the last one's."""
        del self._answered[role]

    def stop_if_capped(self, role: str, reason: str) -> None:
        """Under `max_usd`, let no more calls of this role out."""
        if self.caps_dollars:
            self._stopped_roles[role] = reason

    def charge_lost_calls(self, most: int) -> None:
        """After a kill. A provider may bill those that were in flight, so each costs the mean."""
        for role, spend in self._journal.state.spend.items():
            lost, mean = spend.calls - spend.priced - spend.unpriced, self._cost({role: 1})
            for _ in range(min(lost, most) if mean else 0):
                self._charge(role, Usage(usd=mean, is_estimate=True))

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
        while (self._paused and pausable) or not self._admits(role, quote):
            self._changed.clear()
            await self._changed.wait()
        self._journal.record(CallStarted(role=role))
        held = self._at_least_as_before(role, quote) if quote and self.caps_dollars else quote
        self._hold(role, held, 1)
        return held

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
            self._charge(role, usage)

    @asynccontextmanager
    async def program_call(self, role: str, stated_usd: float | None) -> AsyncIterator[ProgramCall]:
        """Charges what the call reports, or else the stated cost.

        Under `max_usd`, raises `RunStopped` after an answer that has neither.
        """
        call, quote = ProgramCall(), None
        if stated_usd is not None and role not in self._reporting:
            quote = Quote(stated_usd, stated_usd)
        if stated_usd is None and self.caps_dollars and role not in self._unbounded:
            self._unbounded.add(role)
            message = (
                f"Nothing says what the {role}'s next call may cost, so under `max_usd` its calls "
                f"go one at a time. For more at once, {HOW_TO_STATE_COST.format(role)}."
            )
            self._journal.notice(f"one_at_a_time:{role}", message, "info")
        held = await self.enter(role, quote)
        was_refused = False
        try:
            yield call
        except ModelError as error:
            was_refused = error.fails_every_call
            raise
        finally:
            usage = None if was_refused else self._usage_of(role, call, stated_usd)
            self.leave(role, usage, held, failed=call.failed)
        if self.caps_dollars and not call.failed and call.usage.usd is None and stated_usd is None:
            self._stopped_roles[role] = (
                f"The {role} answered without a `cost_usd`, so `max_usd` cannot be held. Report it "
                f"with each answer, or {HOW_TO_STATE_COST.format(role)}. Then resume."
            )
            raise RunStopped(self._stopped_roles[role])

    @asynccontextmanager
    async def unpriced_call(self, role: str) -> AsyncIterator[Callable[[], None]]:
        """Of a scorer or a tool, which is taken to be free. It yields what to call if it is not.

        Under `max_usd`, that raises `RunStopped`, and so the first call goes alone.
        """

        def report_online() -> None:
            unknown = f"{_FUNCTIONS[role][0]} reaches a server, and what that costs is not known"
            advice = HOW_TO_STATE_COST.format(_FUNCTIONS[role][1])
            self._journal.notice(f"online:{role}", f"{unknown}. To count it, {advice}.")
            if self.caps_dollars:
                self._stopped_roles[role] = f"{unknown}. For `max_usd` to hold, {advice}."
                raise RunStopped(self._stopped_roles[role])

        is_first = self.caps_dollars and not self._answered[role]
        async with self._first_unpriced if is_first else nullcontext():
            if role in self._stopped_roles:
                raise RunStopped(self._stopped_roles[role])
            yield report_online
            self._answered[role] += 1

    def _usage_of(self, role: str, call: ProgramCall, stated_usd: float | None) -> Usage | None:
        usage = call.usage
        if usage.usd is not None:
            self._reporting.add(role)
            for _ in range(self._silent.pop(role, 0)):
                self._charge(role, Usage())
            return usage
        if stated_usd is not None:
            return replace(usage, usd=stated_usd)
        if not self._journal.state.spend[role].priced and usage == Usage():
            # A role with no charge at all is plainly uncounted, and most apps never report one.
            self._silent[role] += 1
            return None
        if call.failed and self.caps_dollars:  # it may have paid for a model before it failed
            return replace(usage, usd=self._cost({role: 1}), is_estimate=True)
        return usage

    def _hold(self, role: str, quote: Quote | None, calls: int) -> None:
        self._in_flight[role] += calls
        if quote is None:
            self._unquoted[role] += calls
        elif quote.most:
            held = self._quoted
            self._quoted = Quote(held.likely + calls * quote.likely, held.most + calls * quote.most)

    def _charge(self, role: str, usage: Usage) -> None:
        self._journal.record(
            CallCharged(
                role=role,
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                usd=usage.usd,
                estimated=usage.is_estimate,
            )
        )

    def _admits(self, role: str, quote: Quote | None) -> bool:
        """False means wait for calls in flight; raises when no wait can help."""
        if self._closed_because is not None:
            raise RunStopped(self._closed_because)
        if role in self._stopped_roles:
            raise RunStopped(self._stopped_roles[role])
        state, budget = self._journal.state, self._budget
        if budget.max_calls is not None:
            reserved = sum(self._reserve.values())
            if state.calls + reserved >= budget.max_calls:
                spent = f"{state.calls:,} of max_calls = {budget.max_calls:,} are spent"
                raise self._reached(spent, f"{reserved:,}" if reserved else None)
        if budget.max_usd is None:
            return True
        if not self._has_cost_estimate(role) or (role in self._unbounded and self._in_flight[role]):
            return False
        left, reserved_usd = budget.max_usd - state.usd + _ROUNDING, self._cost(self._reserve)
        own = (
            self._costliest(role) if quote is None else self._at_least_as_before(role, quote).likely
        )
        likely, most = self._quoted.likely, self._quoted.most
        for other, calls in self._unquoted.items():
            likely += calls * self._costliest(other)
            most += calls * max(_TIMES_THE_COSTLIEST * self._costliest(other), _LEAST_HELD_USD)
        if likely + own + reserved_usd <= left and most <= left:
            return True
        if self.has_calls_in_flight:
            return False
        spent = f"${state.usd:.4f} of max_usd = {budget.max_usd:g} is spent"
        spent += f", and the {role}'s next call would cost about ${own:.4f}" if own else ""
        raise self._reached(spent, f"about ${reserved_usd:.4f}" if reserved_usd else None)

    def _has_cost_estimate(self, role: str) -> bool:
        """A role has no more calls in flight than it has had answers, so they double each round."""
        if self._answered[role]:
            return self._in_flight[role] < self._answered[role]
        # Of all calls whose cost is unknown, only one is out at a time.
        return all(self._answered[other] for other, calls in self._in_flight.items() if calls)

    def _at_least_as_before(self, role: str, quote: Quote) -> Quote:
        """A server may bill for more than the prompt, such as a search or an image."""
        likely = max(quote.likely, self._cost({role: 1}))
        return Quote(likely, max(quote.most, self._costliest(role)))

    def _costliest(self, role: str) -> float:
        spend = self._journal.state.spend.get(role)
        return spend.max_call_usd if spend else 0.0

    def _cost(self, calls_by_role: dict[str, int]) -> float:
        """Going by each role's mean call so far."""
        return sum(
            calls * spend.usd / spend.priced
            for role, calls in calls_by_role.items()
            if (spend := self._journal.state.spend.get(role)) and spend.priced
        )

    def _reached(self, spent: str, reserved: str | None) -> BudgetReached:
        reserve = f", with {reserved} reserved for the final test" if reserved else ""
        # Before there is a baseline, finishing would leave nothing to show.
        finish = ", or use `resume --finish`" if reserved and self._journal.state.rows else ""
        return BudgetReached(
            f"The budget is reached: {spent}{reserve}. "
            f"Raise the cap under [budget] and resume{finish}."
        )
