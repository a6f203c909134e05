"""Keep or discard: the guardrails, the vetoes, then upstream's rule. Pure functions."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.config.experiment import Guardrail
from llmobs_tui.engine.domain.results import Basis, Decision, GuardrailResult
from llmobs_tui.engine.domain.score import Objective
from llmobs_tui.engine.domain.wording import breach_in_words
from llmobs_tui.engine.search.comparison import Comparison, mean_delta
from llmobs_tui.engine.store.evaluation import Pass


def measure_guardrails(
    guardrails: Sequence[Guardrail], passes: list[Pass]
) -> list[GuardrailResult]:
    return [_measure(guardrail, passes) for guardrail in guardrails]


def _measure(guardrail: Guardrail, passes: list[Pass]) -> GuardrailResult:
    values = [
        value
        for each in passes
        for value in (
            each.seconds if guardrail.latency else each.guardrails.get(guardrail.name, ())
        )
    ]
    mean = fmean(values) if values else None
    holds = (
        mean is not None
        and (guardrail.min is None or mean >= guardrail.min)
        and (guardrail.max is None or mean <= guardrail.max)
    )
    return GuardrailResult(
        name=guardrail.name, value=mean, min=guardrail.min, max=guardrail.max, holds=holds
    )


def find_veto(
    comparison: Comparison,
    delta: float,
    quoted: Collection[str],
    guardrails: Sequence[GuardrailResult],
    objective: Objective,
) -> str | None:
    """Why a gain cannot be trusted or accepted. `delta` is between the two plain means."""
    gains_by_case = objective.improves(mean_delta(comparison.pairs))
    if (
        comparison.newly_unscored
        and (gains_by_case or objective.improves(delta))
        and not objective.improves(mean_delta(comparison.worst_case))
    ):
        lost = counted(len(comparison.newly_unscored), "case")
        return f"it newly leaves {lost} unscored, which could explain its gain"
    if not gains_by_case:
        return None
    if quoted and not objective.improves(mean_delta(comparison.worst_case, set(quoted))):
        return (
            f"it quotes {counted(len(quoted), 'validation case')} and gains nothing on the others"
        )
    breaches = [breach_in_words(result) for result in guardrails if not result.holds]
    return " and ".join(breaches) or None


def decide(
    by_case_delta: float, significant: bool, veto: str | None, objective: Objective
) -> tuple[Decision, Basis]:
    """The decision and its basis. Significance only labels: it never blocks a keep."""
    if veto is not None:
        return "discarded", "audit_failed"
    if objective.improves(by_case_delta):
        return "kept", "significant" if significant else "within_noise"
    if significant and objective.improves(-by_case_delta):
        return "discarded", "regression"
    return "discarded", "within_noise"


def new_breaches(
    guardrails: Sequence[Guardrail], before: list[Pass], after: list[Pass]
) -> list[GuardrailResult]:
    """The bounds that the later version breaks, and by more than the earlier one."""

    def excess(result: GuardrailResult) -> float:
        if result.value is None:
            return math.inf
        below = 0.0 if result.min is None else result.min - result.value
        above = 0.0 if result.max is None else result.value - result.max
        return max(0.0, below, above)

    both = zip(*(measure_guardrails(guardrails, each) for each in (before, after)), strict=True)
    return [now for was, now in both if excess(now) > excess(was)]
