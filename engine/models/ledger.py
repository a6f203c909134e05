"""What each call is charged, and what that says of the next one's cost."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llmobs_tui.engine.core.results import SeenCall
from llmobs_tui.engine.models.chat import Quote, Usage
from llmobs_tui.engine.store.events import CallCharged, CallStarted, CallUntied
from llmobs_tui.engine.store.journal import Journal


@dataclass(eq=False)
class ProgramCall:
    """A call of an app, a scorer or a proposer command. Whoever makes it fills this in."""

    usage: Usage = field(default_factory=Usage)  # beyond the model calls that were seen in it
    failed: bool = True
    is_stated: bool = False  # the dollars in `usage` are those of the config
    was_seen: bool = False  # all that it cost
    why_unknown: str = ""
    held: Quote | None = None


def why_unpriced(calls: Sequence[SeenCall], *, has_unseen: bool = False) -> str:
    """And what to do about it. Empty where no model call is the cause."""
    if has_unseen:
        return "It calls a model through another library than httpx, or for more than text."
    if (call := next((each for each in calls if each.cost_usd is None), None)) is None:
        return ""
    if call.input_tokens is None:
        return (
            f"A reply of {call.model} did not count its tokens. OpenAI's streams do so only with "
            '`stream_options={"include_usage": True}`.'
        )
    return (
        f"The price of {call.model} is not known. Add `price = {{ input = …, output = … }}` under "
        "[model.app], in dollars for a million tokens."
    )


class Ledger:
    def __init__(self, journal: Journal, *, caps_dollars: bool) -> None:
        self._journal, self._caps_dollars = journal, caps_dollars
        self.reporting: set[str] = set()  # programs that have said what a call cost
        self._silent: Counter[str] = Counter()  # calls of programs that so far have not

    def charge(self, role: str, usage: Usage, *, is_part: bool = False) -> None:
        self._journal.record(
            CallCharged(
                role=role,
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                usd=usage.usd,
                estimated=usage.is_estimate,
                is_part=is_part,
            )
        )

    def charge_seen(self, role: str, call: SeenCall, *, is_part: bool) -> None:
        """`is_part`: of a `program_call`. Otherwise it counts as a call of that role."""
        if not is_part:
            self._journal.record(CallStarted(role=role))
        tokens = call.input_tokens or 0, call.output_tokens or 0
        self.charge(role, Usage(*tokens, call.cost_usd, call.is_estimate), is_part=is_part)
        if call.is_estimate and call.cost_usd:
            self._journal.notice(
                f"estimated_cost:{role}",
                f"A call that the {role} made to a model was broken off. A provider may bill such "
                "calls, so their cases have no cost. The spending in `report` has an estimate.",
            )

    def charge_program(
        self, role: str, call: ProgramCall, stated_usd: float | None, *, is_gated: bool
    ) -> None:
        """`is_gated`: its model calls were let out, and charged, one by one."""
        if usage := self._usage_of(role, call, stated_usd, is_gated=is_gated):
            self.charge(role, usage)

    def charge_lost_calls(self, most: int) -> None:
        """After a kill. A provider may bill those in flight: at the mean, if one is known."""
        for role, spend in self._journal.state.spend.items():
            lost, mean = spend.calls - spend.priced - spend.unpriced, self.cost({role: 1})
            for _ in range(min(lost, most) if mean or spend.seen else 0):
                self.charge(role, Usage(usd=mean, is_estimate=True) if mean else Usage())

    def note_blind_spot(self, role: str, *, has_children: bool) -> None:
        """Of a function whose cost is taken to be that of the model calls that were seen."""
        what = "starts processes" if has_children else "reaches other servers"
        self._journal.notice(
            f"blind:{role}",
            f"The {role} also {what}. What that costs is not seen, and so in no total and under no "
            "cap, unless it reports its `cost_usd`. If that is free, state `cost_usd = 0`.",
            "warning" if has_children or self._caps_dollars else "info",
        )

    def note_untied(self, role: str, call: SeenCall, evaluation: int | None) -> None:
        tokens = (
            None if call.input_tokens is None else call.input_tokens + (call.output_tokens or 0)
        )
        self._journal.record(
            CallUntied(role=role, evaluation=evaluation, tokens=tokens, usd=call.cost_usd)
        )
        message = (
            f"Some of the {role}'s model calls belong to no case, as when it makes them on import "
            "or through a queue. They are in the totals, and in no case's trace or cost."
        )
        self._journal.notice(f"untied:{role}", message, "info")

    def cost(self, calls_by_role: Mapping[str, int]) -> float:
        """Going by each role's mean call so far."""
        return sum(
            calls * spend.usd / spend.priced
            for role, calls in calls_by_role.items()
            if (spend := self._journal.state.spend.get(role)) and spend.priced
        )

    def costliest(self, role: str) -> float:
        spend = self._journal.state.spend.get(role)
        return max(spend.max_call_usd, self.cost({role: 1})) if spend else 0.0

    def _usage_of(
        self, role: str, call: ProgramCall, stated_usd: float | None, *, is_gated: bool
    ) -> Usage | None:
        usage, spend = call.usage, self._journal.state.spend[role]
        if usage.usd is not None:
            if not (call.is_stated or call.was_seen):
                self.reporting.add(role)
            for _ in range(self._silent.pop(role, 0)):
                self.charge(role, Usage())
            return usage
        if stated_usd is not None:
            return replace(usage, usd=stated_usd)
        if call.failed and is_gated and not call.why_unknown:
            return replace(usage, usd=0.0)  # it was interrupted, and its model calls are charged
        if not (spend.priced or spend.seen) and usage == Usage():
            # A role with no charge at all is plainly uncounted, and most apps never report one.
            self._silent[role] += 1
            return None
        if call.failed and self._caps_dollars:  # it may have paid for a model before it failed
            return replace(usage, usd=self.cost({role: 1}), is_estimate=True)
        return usage
