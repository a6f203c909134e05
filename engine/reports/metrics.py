"""Further metrics, cost and tokens among them: of one case, and from one version to the next."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.results import BoundResult, MetricMean
from llmobs_tui.engine.core.wording import format_mean, format_number
from llmobs_tui.engine.evaluation.results import implied_metrics
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import Attempt, RunView


@dataclass(frozen=True)
class MetricChange:
    """A metric's mean, in words."""

    name: str
    before: str  # empty where there is nothing to compare with
    after: str
    bound: BoundResult | None

    @property
    def values(self) -> str:
        return f"{self.before} → {self.after}" if self.before else self.after

    @property
    def bound_status(self) -> str:
        if (bound := self.bound) is None:
            return ""
        limits = (("at least", bound.min), ("at most", bound.max))
        said = ", ".join(f"{words} {limit:g}" for words, limit in limits if limit is not None)
        return f"{said}: {'holds' if bound.holds else 'does not hold'}"

    def __str__(self) -> str:
        bound = f" ({self.bound_status})" if self.bound else ""
        return f"{self.name} {self.values}{bound}"


def metric_changes(
    before: Sequence[MetricMean], after: Sequence[MetricMean], bounds: Sequence[BoundResult]
) -> list[MetricChange]:
    old, new = ({each.name: format_mean(each) for each in side} for side in (before, after))
    for each in bounds:  # a stored row may have a bound and no mean
        new.setdefault(each.name, _format_value(each.value))
    bound_of = {each.name: each for each in bounds}
    return [MetricChange(name, old.get(name, ""), new[name], bound_of.get(name)) for name in new]


@dataclass(frozen=True)
class CaseMetric:
    name: str
    value: float | None
    reason: str

    @property
    def words(self) -> str:
        return _format_value(self.value)


def metrics_of(state: RunState) -> list[NamedMetric]:
    """Those that the config names, and then cost and tokens unless it has them."""
    named = state.settings.metrics
    return named + implied_metrics(named)


def case_metrics(state: RunState, attempt: Attempt) -> list[CaseMetric]:
    """Those that have a value, or a cause for having none."""
    reasons = (attempt.score.reasons if attempt.score else None) or {}
    found = (
        CaseMetric(each.name, attempt.metric(each), reasons.get(each.name, ""))
        for each in metrics_of(state)
    )
    return [each for each in found if each.value is not None or each.reason]


def worst_in(
    view: RunView, metric: NamedMetric, passes: Sequence[Pass], cases: Iterable[str]
) -> list[str]:
    """The cases that have the metric, worst first. Reads each one's results from the log."""
    means = {}
    for case in cases:
        values = [view.attempt(each, case).metric(metric) for each in passes]
        if known := [value for value in values if value is not None]:
            means[case] = fmean(known)
    is_high_bad = metric.usage is not None or (metric.min is None and metric.max is not None)
    return sorted(means, key=means.__getitem__, reverse=is_high_bad)


def _format_value(value: float | None) -> str:
    if value is None:
        return "not measured"
    return f"{value:,.0f}" if float(value).is_integer() else format_number(value)
