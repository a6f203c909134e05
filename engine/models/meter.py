"""Every app and model call passes here, where it is counted, held to the budget, and paused."""

import asyncio
from collections import Counter

from llmobs_tui.engine.core.config.experiment import BudgetConfig, Config
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.models.chat import Usage
from llmobs_tui.engine.store.events import CallCharged, CallStarted
from llmobs_tui.engine.store.journal import Journal

UNCAPPED_APP = "uncapped_app"  # the key of the warning that `max_usd` misses the app's calls


def budget_warnings(config: Config) -> list[str]:
    """What is known before any call of spending that the budget cannot see."""
    if config.budget.max_usd is None or not config.app.callable or config.app.returns == "record":
        return []
    return [
        "`max_usd` does not cover the app's own calls, since the app reports no cost. Set "
        '`returns = "record"` under [app] and return `cost_usd`, or set `max_calls`.'
    ]


class BudgetReached(RunStopped):
    title = "Budget reached"


class Meter:
    """Call `enter` before each attempt, retries included, and `leave` however it ends."""

    def __init__(self, journal: Journal, budget: BudgetConfig) -> None:
        self._journal = journal
        self._budget = budget
        self._in_flight: Counter[str] = Counter()
        self._answered: Counter[str] = Counter()  # calls that show what the role's next will cost
        self._stopped_roles: dict[str, str] = {}
        self._reserve: dict[str, int] = {}
        self._paused = False
        self._closed_because: str | None = None
        self._changed = asyncio.Event()

    @property
    def has_calls_in_flight(self) -> bool:
        return self._in_flight.total() > 0

    def reserve(self, calls_by_role: dict[str, int]) -> None:
        """Reserve enough of the budget for these calls."""
        self._reserve = calls_by_role

    def expect_new_cost(self, role: str) -> None:
        """For a new version of the app, whose calls may cost far more than the last one's."""
        del self._answered[role]

    def stop_if_capped(self, role: str, reason: str) -> None:
        """Under `max_usd`, let no more calls of this role out."""
        if self._budget.max_usd is not None:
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

    async def enter(self, role: str, *, pausable: bool = True) -> None:
        while (self._paused and pausable) or not self._admits(role):
            self._changed.clear()
            await self._changed.wait()
        self._journal.record(CallStarted(role=role))
        self._in_flight[role] += 1

    def leave(self, role: str, usage: Usage | None = None, *, failed: bool = False) -> None:
        """A call that `failed` is charged, but says nothing of what an answer costs."""
        self._in_flight[role] -= 1
        if not failed:
            self._answered[role] += 1
        self._changed.set()
        if usage is not None:
            self._journal.record(
                CallCharged(
                    role=role,
                    input_tokens=usage.input_tokens,
                    output_tokens=usage.output_tokens,
                    usd=usage.usd,
                    estimated=usage.is_estimate,
                )
            )

    def warn_of_uncapped_app(self) -> None:
        """For an answer of the app that came with no cost."""
        if self._budget.max_usd is not None and UNCAPPED_APP not in self._journal.state.notices:
            self._journal.notice(
                UNCAPPED_APP,
                "The app answered without a `cost_usd`, and `max_usd` does not cover such calls. "
                "Report the cost of each call, or set `max_calls`.",
            )

    def _admits(self, role: str) -> bool:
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
        if not self._has_cost_estimate(role):
            return False
        reserved_usd = self._cost(self._reserve, at_most=False)
        pending = self._cost(self._in_flight + Counter([role]), at_most=True)
        if state.usd + pending + reserved_usd <= budget.max_usd:
            return True
        if self._in_flight.total():
            return False
        spent = f"${state.usd:.4f} of max_usd = {budget.max_usd:g} is spent"
        raise self._reached(spent, f"about ${reserved_usd:.4f}" if reserved_usd else None)

    def _has_cost_estimate(self, role: str) -> bool:
        """A role has no more calls in flight than it has had answers, so they double each round."""
        if self._answered[role]:
            return self._in_flight[role] < self._answered[role]
        # Of all calls whose cost is unknown, only one is out at a time.
        return all(self._answered[other] for other, calls in self._in_flight.items() if calls)

    def _cost(self, calls_by_role: dict[str, int], *, at_most: bool) -> float:
        """Going by each role's costliest call so far, or else by its mean one."""
        return sum(
            calls * (spend.max_call_usd if at_most else spend.usd / spend.priced)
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
