"""Keep or discard: the mechanism audit, then upstream's rule. Pure functions."""

from collections.abc import Collection, Sequence

from llmobs_tui.engine.loop.comparison import Comparison, mean_delta
from llmobs_tui.engine.loop.guardrails import breach_in_words
from llmobs_tui.engine.runs.results import GuardrailResult
from llmobs_tui.engine.stats.objective import Objective
from llmobs_tui.engine.values import counted


def audit_mechanism(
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
    by_case_delta: float, significant: bool, audit_failure: str | None, objective: Objective
) -> tuple[str, str]:
    """The decision and its basis. Significance only labels: it never blocks a keep."""
    if audit_failure is not None:
        return "discarded", "audit_failed"
    if objective.improves(by_case_delta):
        return "kept", "significant" if significant else "within_noise"
    if significant and objective.improves(-by_case_delta):
        return "discarded", "regression"
    return "discarded", "within_noise"
