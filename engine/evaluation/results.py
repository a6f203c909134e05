"""What one version's passes come to: its score, its metrics, its cost and its slices."""

from collections.abc import Sequence
from statistics import fmean

from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.results import MetricMean
from llmobs_tui.engine.store.evaluation import Pass

COST = NamedMetric(name="cost_usd", cost=True)
TOKENS = NamedMetric(name="tokens", tokens=True)
LATENCY = NamedMetric(name="latency", latency=True)


def implied_metrics(named: Sequence[NamedMetric]) -> list[NamedMetric]:
    """Cost and tokens count as metrics also where the config does not name them."""
    return [
        each
        for each in (COST, TOKENS)
        if all(each.usage != other.usage and each.name != other.name for other in named)
    ]


def metric_means(metrics: Sequence[NamedMetric], passes: list[Pass]) -> list[MetricMean]:
    outputs = sum(each.scored + each.errors for each in passes)
    means = []
    for metric in metrics:
        values: list[float] = []
        for each in passes:
            values += (
                each.usage[metric.usage] if metric.usage else each.metrics.get(metric.name, ())
            )
        mean, measured = fmean(values) if values else None, min(len(values), outputs)
        means.append(MetricMean(name=metric.name, value=mean, measured=measured, outputs=outputs))
    return means


def metrics_with_usage(metrics: Sequence[NamedMetric], passes: list[Pass]) -> list[MetricMean]:
    """With cost and tokens, where the app reports them."""
    implied = metric_means(implied_metrics(metrics), passes)
    return metric_means(metrics, passes) + [each for each in implied if each.measured]
