"""Keep or discard: the guardrails, the vetoes, then upstream's rule. Pure functions."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean

from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.results import Basis, BoundResult, Decision, MetricMean
from llmobs_tui.engine.core.score import Objective
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.core.wording import breach_in_words
from llmobs_tui.engine.evaluation.comparison import Comparison, mean_delta
from llmobs_tui.engine.store.evaluation import Pass


def metric_means(metrics: Sequence[NamedMetric], passes: list[Pass]) -> list[MetricMean]:
    outputs = sum(each.scored + each.errors for each in passes)
    means = []
    for metric in metrics:
        values = [
            value
            for each in passes
            for value in (
                each.usage[metric.usage] if metric.usage else each.metrics.get(metric.name, ())
            )
        ]
        mean = fmean(values) if values else None
        means.append(
            MetricMean(
                name=metric.name, value=mean, measured=min(len(values), outputs), outputs=outputs
            )
        )
    return means


def metrics_with_usage(metrics: Sequence[NamedMetric], passes: list[Pass]) -> list[MetricMean]:
    """Cost and tokens count as metrics wherever the app reports them, also unasked."""
    unasked = [
        each
        for each in (
            NamedMetric(name="cost_usd", cost=True),
            NamedMetric(name="tokens", tokens=True),
        )
        if all(each.usage != other.usage and each.name != other.name for other in metrics)
    ]
    return metric_means(metrics, passes) + [m for m in metric_means(unasked, passes) if m.measured]


def check_bounds(metrics: Sequence[NamedMetric], passes: list[Pass]) -> list[BoundResult]:
    """Of those metrics that have a bound."""
    bounded = [each for each in metrics if each.is_bounded]
    return [
        BoundResult(
            name=metric.name,
            value=mean.value,
            min=metric.min,
            max=metric.max,
            holds=mean.value is not None and not metric.excess(mean.value),
        )
        for metric, mean in zip(bounded, metric_means(bounded, passes), strict=True)
    ]


def find_veto(
    comparison: Comparison,
    delta: float,
    quoted: Collection[str],
    guardrails: Sequence[BoundResult],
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
    metrics: Sequence[NamedMetric], before: list[Pass], after: list[Pass]
) -> list[BoundResult]:
    """The bounds that the later version breaks, and by more than the earlier one."""

    by_name = {metric.name: metric for metric in metrics}

    def excess(result: BoundResult) -> float:
        return math.inf if result.value is None else by_name[result.name].excess(result.value)

    both = zip(*(check_bounds(metrics, each) for each in (before, after)), strict=True)
    return [now for was, now in both if excess(now) > excess(was)]
