"""What work will take in calls and dollars, before any of it is done."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from llmobs_tui.engine.core.config.models import ROLES, ModelConfig, ModelSettings
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.models.dialects import Tokens
from llmobs_tui.engine.models.endpoint import resolve_endpoint
from llmobs_tui.engine.models.pricing import find_pricer, tier_asked_for
from llmobs_tui.engine.store.state import Spend

USUAL_REPLY_TOKENS = 300


@dataclass(frozen=True)
class Calls:
    """Calls of one role, with the tokens of a mean one."""

    role: str
    count: float
    reads: float = 0
    writes: float = USUAL_REPLY_TOKENS

    def times(self, factor: float) -> "Calls":
        return Calls(self.role, self.count * factor, self.reads, self.writes)


@dataclass(frozen=True)
class Rates:
    """What the roles' calls cost."""

    model: ModelConfig | None
    env: Mapping[str, str]
    # The roles that programs fill, each with the stated cost of a call.
    programs: Mapping[str, float | None] = field(default_factory=dict)
    measured: Mapping[str, Spend] = field(default_factory=dict)

    def of_one(self, calls: Calls) -> float | None:
        spend = self.measured.get(calls.role) or Spend()
        if calls.role in self.programs:
            return spend.usd / spend.priced if spend.priced else self.programs[calls.role]
        role = next(each for each in ROLES if each == calls.role)
        settings = self.model.for_role(role) if self.model else ModelSettings()
        if settings.provider == "local":
            return 0.0
        # Only a reply shows how long a model thinks.
        writes = spend.output_tokens / spend.priced if spend.priced else calls.writes
        with suppress(InputError):  # the job itself says what is wrong with its settings
            if pricer := find_pricer(settings, resolve_endpoint(settings, self.env).address):
                tier = tier_asked_for(settings)
                return pricer(Tokens(round(calls.reads), round(writes), tier=tier))
        return None


@dataclass(frozen=True)
class Estimate:
    by_role: dict[str, int]
    usd_by_role: dict[str, float]  # of the roles whose every call has a price
    is_paid: bool  # it costs money, or calls a model that may
    final_test: int = 0  # the part of the calls that a budget reserves
    proposals: int = 0  # whoever makes them: a model, a command or a person

    @classmethod
    def of(cls, work: Iterable[tuple[Calls, Rates]]) -> "Estimate":
        counts: dict[str, float] = {}
        usd: dict[str, float] = {}
        unknown, is_paid = set(), False
        for calls, rates in work:
            if not calls.count:
                continue
            counts[calls.role] = counts.get(calls.role, 0) + calls.count
            if (each := rates.of_one(calls)) is None:
                unknown.add(calls.role)
            else:
                usd[calls.role] = usd.get(calls.role, 0) + calls.count * each
            is_paid |= calls.role not in rates.programs if each is None else each > 0
        by_role = {role: max(1, round(count)) for role, count in counts.items()}
        return cls(by_role, {role: usd[role] for role in usd if role not in unknown}, is_paid)

    @property
    def total(self) -> int:
        return sum(self.by_role.values())

    @property
    def unpriced(self) -> list[str]:
        return [role for role in self.by_role if role not in self.usd_by_role]

    @property
    def usd(self) -> float | None:
        """None where a part of it is unknown."""
        return None if self.unpriced else sum(self.usd_by_role.values())

    def __str__(self) -> str:
        roles = ", ".join(f"{role} {calls:,}" for role, calls in self.by_role.items())
        return f"about {counted(self.total, 'call')} ({roles})"
