"""A score with its reason, the cause for having none, and which way is better."""

from dataclasses import dataclass

# Means of the same scores, added up in another order, differ by about this much.
_ROUNDING = 1e-12

NO_SCORE_IN_LOGS = "The logs give no score."  # most logs have none, so it is no error


@dataclass(slots=True)
class Score:
    value: float  # always finite
    justification: str = ""


@dataclass(slots=True)
class Unscored:
    cause: str
    raw_reply: str | None = None


@dataclass(frozen=True, slots=True)
class Objective:
    maximize: bool = True
    pass_at: float = 1.0

    def gain(self, delta: float) -> float:
        """A difference of scores, signed so that more is better."""
        return delta if self.maximize else -delta

    def improves(self, delta: float) -> bool:
        return self.gain(delta) > _ROUNDING

    def fails(self, score: float) -> bool:
        return self.improves(self.pass_at - score)
