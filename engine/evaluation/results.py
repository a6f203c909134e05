"""What one version's passes come to: its score, its metrics, its cost and its slices."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.config.experiment import NamedMetric, UsageKind
from llmobs_tui.engine.core.results import MetricMean
from llmobs_tui.engine.core.stats import mean_interval
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.data.columns import decoded
from llmobs_tui.engine.evaluation.comparison import Comparison, compare, unit_of
from llmobs_tui.engine.store.evaluation import Evaluation, Pass, case_mean
from llmobs_tui.engine.store.view import RunView

# What a case did over all the passes of one version.
Outcome: TypeAlias = Literal["passes", "fails", "flaky", "unscored"]

MIXED = "mixed"  # the key of the notice that the app changed while it was being scored

COST = NamedMetric(name="cost_usd", cost=True)
TOKENS = NamedMetric(name="tokens", tokens=True)
LATENCY = NamedMetric(name="latency", latency=True)


@dataclass(frozen=True)
class Slice:
    score: float | None
    cases: list[str]
    n: int  # of those, how many have a score


class VersionResults:
    """Until every case is finished, it has no score, metrics or slices."""

    def __init__(
        self, view: RunView, evaluation: Evaluation, first: "VersionResults | None"
    ) -> None:
        """`first` is the version that it is compared with."""
        self.view, self.version, self.passes = view, evaluation.version, evaluation.passes
        self.name = self.version.name or self.version.sha[:10]
        self._objective, self._cases, self._first = view.state.objective, view.cases(), first
        self.calls = sum(each.scored + each.errors for each in self.passes)
        has_all = self.calls == len(self._cases) * len(self.passes)
        self.is_complete = has_all and MIXED not in view.state.notices
        means = ((case, case_mean(self.passes, case)) for case in self._cases)
        self.means = {case: mean for case, mean in means if mean is not None}

    @property
    def score(self) -> float | None:
        return fmean(self.means.values()) if self.means and self.is_complete else None

    @property
    def ci95(self) -> tuple[float, float] | None:
        units = [(unit_of(self._cases[case]), mean) for case, mean in self.means.items()]
        return mean_interval(units) if self.score is not None else None

    @property
    def pass_all(self) -> float | None:
        """The share of all cases that pass in every pass."""
        is_known = self.is_complete and self.means
        return len(self.cases_that("passes")) / len(self._cases) if is_known else None

    @cached_property
    def outcomes(self) -> dict[str, Outcome]:
        """Of the cases that have been tried."""
        outcomes: dict[str, Outcome] = {}
        for case in self._cases:
            finished = [each for each in self.passes if each.is_finished(case)]
            # A pass that the simulator lost says nothing of the app.
            played = [each for each in finished if case not in each.simulator_errors]
            scores = [each.score(case) for each in played or finished]
            passed = [score is not None and not self._objective.fails(score) for score in scores]
            if any(passed):
                outcomes[case] = "passes" if all(passed) else "flaky"
            elif scores:
                outcomes[case] = "fails" if case in self.means else "unscored"
        return outcomes

    def cases_that(self, *outcomes: Outcome) -> list[str]:
        return [case for case, outcome in self.outcomes.items() if outcome in outcomes]

    def worst_first(self, cases: Iterable[str]) -> list[str]:
        return sorted(cases, key=lambda case: self._rank(self.means.get(case)))

    @property
    def not_passing(self) -> list[str]:
        """Every case that does not pass each time, worst first."""
        return self.worst_first(self.cases_that("unscored", "fails", "flaky"))

    def worst_pass(self, case: str) -> Pass:
        finished = [each for each in self.passes if each.is_finished(case)] or self.passes
        return min(finished, key=lambda each: self._rank(each.score(case)))

    @cached_property
    def metrics(self) -> list[MetricMean]:
        named = self.view.state.settings.metrics
        return metric_means(named, self.passes) if self.is_complete else []

    def usage(self, kind: UsageKind) -> list[float]:
        return _usage_in(self.passes, kind)

    def total(self, kind: UsageKind) -> float | None:
        return math.fsum(values) if (values := self.usage(kind)) else None

    def whole_total(self, kind: UsageKind) -> float | None:
        is_whole = len(self.usage(kind)) >= self.calls and None not in self.untied(kind)
        return self.total(kind) if is_whole else None

    def untied(self, kind: UsageKind) -> list[float | None]:
        return [value for each in self.passes for value in each.untied[kind]]

    def latency(self, share: float) -> float | None:
        """By nearest rank."""
        ranked = sorted(self.usage("latency"))
        return ranked[math.ceil(share * len(ranked)) - 1] if ranked else None

    @cached_property
    def slices(self) -> dict[str, dict[str, Slice]]:
        columns = self.view.state.settings.data.slices if self.is_complete else []
        return {column: self._sliced_by(column) for column in columns}

    @cached_property
    def comparison(self) -> Comparison | None:
        """With the first version."""
        if self._first is None or not (self._first.is_complete and self.is_complete):
            return None
        return compare(self._first.passes, self.passes, self._cases.values(), self._objective)

    @property
    def newly_failing(self) -> list[str]:
        """These never pass in this version, and are not known to have failed in the first."""
        if (first := self._first) is None:
            return []
        return [case for case in self.cases_that("fails", "unscored") if not first._failed(case)]

    @property
    def flaky_in_either(self) -> list[str]:
        """In this version, or in the first."""
        before = self._first.cases_that("flaky") if self._first else []
        return list(dict.fromkeys([*self.cases_that("flaky"), *before]))

    @cached_property
    def moved_by_scorer(self) -> list[str]:
        """Fixed or broken, though the app did just as in the first version."""
        first, moved = self._first, self.comparison
        if first is None or moved is None or self.view.state.settings.scorer.usage:
            return []

        def done(results: VersionResults, case: str) -> set[str]:
            outputs = (self.view.output(each, case) for each in results.passes)
            return {as_text([each.output, each.trace, each.error]) for each in outputs if each}

        both = ((c, done(first, c) | done(self, c)) for c in (*moved.broken, *moved.fixed))
        return [case for case, outputs in both if len(outputs) == 1]

    def _failed(self, case: str) -> bool:
        """By the app's own fault: with a failing score in any pass, or a crash in each."""
        scores = (each.score(case) for each in self.passes)
        return any(score is not None and self._objective.fails(score) for score in scores) or all(
            case in each.app_errors for each in self.passes
        )

    def _rank(self, score: float | None) -> float:
        return -math.inf if score is None else self._objective.gain(score)

    def _sliced_by(self, column: str) -> dict[str, Slice]:
        members: dict[str, list[str]] = {}
        for case in self._cases.values():
            value = decoded((case.metadata or {}).get(column))
            # A case with several tags is in the slice of each.
            tags = value if value and isinstance(value, list) else [value]
            for name in set(map(_slice_name, tags)):
                members.setdefault(name, []).append(case.id)
        slices = {}
        for name in sorted(members, key=_in_natural_order):
            means = [self.means[case] for case in members[name] if case in self.means]
            slices[name] = Slice(fmean(means) if means else None, members[name], len(means))
        return slices


def _slice_name(value: Json) -> str:
    """The same for a value from JSON, a workbook or a CSV file."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value in (None, []) else as_text(value).strip()
    return text.lower() if text.lower() in ("true", "false") else text or "(none)"


def _in_natural_order(name: str) -> list[tuple[int, str]]:
    """So that 2 comes before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)]


def implied_metrics(named: Sequence[NamedMetric]) -> list[NamedMetric]:
    """Cost and tokens count as metrics also where the config does not name them."""
    return [
        each
        for each in (COST, TOKENS)
        if all(each.usage != other.usage and each.name != other.name for other in named)
    ]


def metric_values(metric: NamedMetric, passes: list[Pass]) -> list[float]:
    if metric.usage:
        return _usage_in(passes, metric.usage)
    return [value for each in passes for value in each.metrics.get(metric.name, ())]


def _usage_in(passes: list[Pass], kind: UsageKind) -> list[float]:
    """Each output bears an equal share of the model calls that belong to none."""
    values = [value for each in passes for value in each.usage[kind]]
    untied = math.fsum(value or 0.0 for each in passes for value in each.untied[kind])
    return [value + untied / len(values) for value in values] if untied else values


def unmeasured(metric: NamedMetric, one_pass: Pass) -> dict[str, str]:
    """By case, why it has no value."""
    if metric.size:  # any one case gives it for all
        return {}
    errors = one_pass.app_errors | one_pass.simulator_errors
    if kind := metric.usage:
        return {c: errors.get(c, "The app reported none.") for c in one_pass.without_usage(kind)}
    own = one_pass.metric_errors.get(metric.name, {})
    return own | one_pass.scoring_errors | errors


def metric_means(metrics: Sequence[NamedMetric], passes: list[Pass]) -> list[MetricMean]:
    outputs = sum(each.scored + each.errors for each in passes)
    means = []
    for metric in metrics:
        values = metric_values(metric, passes)
        mean, measured = fmean(values) if values else None, min(len(values), outputs)
        means.append(MetricMean(name=metric.name, value=mean, measured=measured, outputs=outputs))
    return means


def metrics_with_usage(metrics: Sequence[NamedMetric], passes: list[Pass]) -> list[MetricMean]:
    """With cost and tokens, where the app reports them."""
    implied = metric_means(implied_metrics(metrics), passes)
    return metric_means(metrics, passes) + [each for each in implied if each.measured]
