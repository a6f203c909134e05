"""The limits that a version must keep: `[gate]`, and the bounds on metrics."""

import math
from collections.abc import Sequence

from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.results import BoundResult
from llmobs_tui.engine.evaluation.results import metric_means
from llmobs_tui.engine.store.evaluation import Pass


def check_bounds(metrics: Sequence[NamedMetric], passes: list[Pass]) -> list[BoundResult]:
    """One result for each metric that has a bound."""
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


def new_breaches(
    metrics: Sequence[NamedMetric], before: list[Pass], after: list[Pass]
) -> list[BoundResult]:
    """The bounds that the later version breaks, and by more than the earlier one."""
    by_name = {metric.name: metric for metric in metrics}

    def excess(result: BoundResult) -> float:
        return math.inf if result.value is None else by_name[result.name].excess(result.value)

    both = zip(check_bounds(metrics, before), check_bounds(metrics, after), strict=True)
    return [now for was, now in both if excess(now) > excess(was)]
