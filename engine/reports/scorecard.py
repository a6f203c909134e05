"""Versions side by side on the same cases, and the gate: what `eval` and `compare` come to."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import GateConfig, NamedMetric, UsageKind
from llmobs_tui.engine.core.results import BoundResult, MetricMean
from llmobs_tui.engine.core.stats import ALPHA, holm, mean_interval, paired_test
from llmobs_tui.engine.core.values import Json, as_text, counted, listed, shorten
from llmobs_tui.engine.core.wording import describe_breach, format_near_bound
from llmobs_tui.engine.data.columns import decoded
from llmobs_tui.engine.evaluation.comparison import Comparison, compare, unit_of, worst_score
from llmobs_tui.engine.evaluation.gate import check_bounds
from llmobs_tui.engine.evaluation.results import metric_means
from llmobs_tui.engine.store.evaluation import Evaluation, Pass, case_mean
from llmobs_tui.engine.store.view import RunView

# What a case did over all the passes of one version.
Standing: TypeAlias = Literal["passes", "fails", "flaky", "unscored"]

_NO_VALUE = "(none)"
# Spreadsheets write their booleans in the user's language, and pandas writes a blank as nan.
_FALSE = re.compile(
    r"(?i)|false|falsch|faux|falso|onwaar|no?|nein|non|f|off|0([.,]0+)?|[-–—☐]|none|null|nan?|n/a"
)
_TRUE = re.compile(r"(?i)true|wahr|vrai|vero|verdadero|waar|yes|ja|oui|[ytx✓✔☑✅]|on|1([.,]0+)?")
# Latencies nearer than both of these are as good as equal.
_SAME_LATENCY = {"rel_tol": 0.1, "abs_tol": 0.005}


@dataclass(frozen=True)
class Slice:
    score: float | None
    cases: list[str]
    n: int  # of those, how many have a score


@dataclass(frozen=True)
class Breach:
    sentence: str
    version: int
    cases: Sequence[str] = ()


class Column:
    """One version's results. Until it is whole, it has no score."""

    def __init__(self, view: RunView, evaluation: Evaluation, first: "Column | None") -> None:
        self.evaluation, self.version, self.passes = (
            evaluation,
            evaluation.version,
            evaluation.passes,
        )
        self.name = self.version.name or self.version.sha[:10]
        self._state, self._cases, self._first = view.state, view.cases(), first
        done = sum(each.scored + each.errors for each in self.passes)
        self.is_whole = done == len(self._cases) * len(self.passes)
        means = ((case, case_mean(self.passes, case)) for case in self._cases)
        self.means = {case: mean for case, mean in means if mean is not None}

    @property
    def score(self) -> float | None:
        return fmean(self.means.values()) if self.means and self.is_whole else None

    @property
    def ci95(self) -> tuple[float, float] | None:
        units = [(unit_of(self._cases[case]), mean) for case, mean in self.means.items()]
        return mean_interval(units) if self.score is not None else None

    @cached_property
    def standings(self) -> dict[str, Standing]:
        """Of the cases that have been tried."""
        fails = self._state.objective.fails
        standings: dict[str, Standing] = {}
        for case in self._cases:
            scores = [each.score(case) for each in self.passes if each.is_finished(case)]
            passed = [score is not None and not fails(score) for score in scores]
            if any(passed):
                standings[case] = "passes" if all(passed) else "flaky"
            elif scores:
                standings[case] = "fails" if case in self.means else "unscored"
        return standings

    def cases_that(self, *standings: Standing) -> list[str]:
        return [case for case, standing in self.standings.items() if standing in standings]

    @property
    def worst_first(self) -> list[str]:
        """Every case that does not pass each time, the unscored ones first."""
        gain = self._state.objective.gain
        short = self.cases_that("unscored", "fails", "flaky")
        return sorted(
            short, key=lambda case: gain(self.means[case]) if case in self.means else -math.inf
        )

    def telling_pass(self, case: str) -> Pass:
        """The pass in which the case did worst."""
        gain = self._state.objective.gain
        finished = [each for each in self.passes if each.is_finished(case)] or self.passes
        return min(finished, key=lambda p: -math.inf if (s := p.score(case)) is None else gain(s))

    @property
    def metrics(self) -> list[MetricMean]:
        return metric_means(self._state.settings.metrics, self.passes) if self.is_whole else []

    @property
    def guardrails(self) -> list[BoundResult]:
        return check_bounds(self._state.settings.metrics, self.passes)

    def usage(self, kind: UsageKind) -> list[float]:
        return [value for each in self.passes for value in each.usage[kind]]

    def total(self, kind: UsageKind) -> float | None:
        return math.fsum(values) if (values := self.usage(kind)) else None

    @property
    def calls(self) -> int:
        return sum(each.scored + each.errors for each in self.passes)

    def latency(self, share: float) -> float | None:
        """By nearest rank."""
        ranked = sorted(self.usage("latency"))
        return ranked[math.ceil(share * len(ranked)) - 1] if ranked else None

    @cached_property
    def slices(self) -> dict[str, dict[str, Slice]]:
        columns = self._state.settings.data.slices if self.is_whole else []
        return {column: self._sliced_by(column) for column in columns}

    @cached_property
    def comparison(self) -> Comparison | None:
        """With the first version."""
        if self._first is None or not (self._first.is_whole and self.is_whole):
            return None
        return compare(self._first.passes, self.passes, self._cases.values(), self._state.objective)

    @property
    def newly_failing(self) -> list[str]:
        """These passed every time in the first version, and never do in this one."""
        before = self._first.standings if self._first else {}
        return [c for c in self.cases_that("fails", "unscored") if before.get(c) == "passes"]

    @property
    def newly_failing_first(self) -> list[str]:
        """`worst_first`, with the cases that used to pass ahead."""
        broken = set(self.newly_failing)
        return sorted(self.worst_first, key=lambda case: case not in broken)

    @property
    def flaky(self) -> list[str]:
        """In this version, or in the first."""
        before = self._first.cases_that("flaky") if self._first else []
        return list(dict.fromkeys([*self.cases_that("flaky"), *before]))

    def beats(self, other: "Column") -> bool:
        """No worse in quality, cost or latency, and better in one of them."""
        if self.score is None or other.score is None or len(self.means) < len(other.means):
            return False
        leads = [round(self._state.objective.gain(self.score - other.score), 12)]
        mine, theirs = self.total("cost"), other.total("cost")
        # A total that lacks some calls only looks low.
        is_priced = theirs is not None and len(self.usage("cost")) >= self.calls
        if not (is_priced or (mine is None and theirs is None)):
            return False
        leads.append(round((theirs or 0.0) - (mine or 0.0), 12))
        mine, theirs = self.latency(0.5) or 0.0, other.latency(0.5) or 0.0
        leads.append(0.0 if math.isclose(mine, theirs, **_SAME_LATENCY) else theirs - mine)
        return min(leads) >= 0 and max(leads) > 0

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
            cases = members[name]
            means = [self.means[case] for case in cases if case in self.means]
            slices[name] = Slice(fmean(means) if means else None, cases, len(means))
        return slices


class Scorecard:
    def __init__(self, view: RunView) -> None:
        self.view, self.state = view, view.state
        self.columns: list[Column] = []
        for evaluation in view.state.evaluations.values():
            if evaluation.opened.purpose == "score":
                self.columns.append(
                    Column(view, evaluation, self.columns[0] if self.columns else None)
                )

    @property
    def is_whole(self) -> bool:
        is_each_whole = all(column.is_whole for column in self.columns)
        has_each = len(self.columns) == len(self.state.versions)
        return self.state.status == "completed" and has_each and is_each_whole

    @property
    def has_gate(self) -> bool:
        return self.state.settings.gate is not None

    @cached_property
    def adjusted_p(self) -> dict[str, float]:
        """By name, each difference's p-value after Holm's allowance for how many there are."""
        tests = {c.name: p for c in self.columns if c.comparison and (p := c.comparison.paired)}
        return dict(zip(tests, holm([each.p_value for each in tests.values()]), strict=True))

    def beaten_by(self, column: Column) -> list[str]:
        return [other.name for other in self.columns if other.beats(column)]

    @cached_property
    def is_regression(self) -> bool:
        """Of two commits: the second is significantly worse, new errors counted or not."""
        comparison = self.columns[-1].comparison if self.state.compares_commits else None
        if comparison is None or not comparison.pairs:
            return comparison is not None  # the second commit got no score at all
        readings = (comparison.measured, comparison.worst_case)
        tests = (paired_test(list(pairs.values())) for pairs in readings if pairs)
        return any(self.state.objective.improves(-t.delta) and t.p_value < ALPHA for t in tests)

    @cached_property
    def breaches(self) -> list[Breach]:
        """Without a [gate] there are none."""
        if (gate := self.state.settings.gate) is None:
            return []
        return [breach for column in self._judged for breach in self._breaches(column, gate)]

    @property
    def warnings(self) -> list[str]:
        unheld = [] if self.has_gate else [b for c in self._judged for b in self._bounds(c)]
        return [*self.state.warnings, *(each.sentence for each in unheld), *self._errors()]

    @property
    def passed(self) -> bool:
        return self.is_whole and not (self.breaches or self.is_regression)

    @property
    def _judged(self) -> list[Column]:
        """The first of two commits is only there to compare with."""
        columns = self.columns[1:] if self.state.compares_commits else self.columns
        return [each for each in columns if each.is_whole]

    def _errors(self) -> Iterator[str]:
        for column in self._judged:
            if unscored := column.cases_that("unscored"):
                cause = column.telling_pass(unscored[0]).error(unscored[0]) or ""
                words = (
                    f"{counted(len(unscored), 'case')} got no score, which the mean leaves out. "
                    f"The first is {unscored[0]}: {shorten(cause, 300)}"
                )
                yield self._about(column, words)

    def _about(self, column: Column, words: str) -> str:
        return f"{column.name}: {words}" if len(self.columns) > 1 else words[0].upper() + words[1:]

    def _breach(self, column: Column, words: str, cases: Sequence[str] = ()) -> Breach:
        return Breach(self._about(column, words), column.version.number, cases)

    def _breaches(self, column: Column, gate: GateConfig) -> Iterator[Breach]:
        if column.score is None:
            unscored = column.cases_that("unscored")
            yield self._breach(column, f"no case got a score: {_named(unscored)}.", unscored)
            return
        yield from self._floor(column, column.score, gate)
        if gate.must_pass:
            marked = set(must_pass_cases(self.view.cases().values(), gate.must_pass))
            if not marked:  # the gate was edited before a resume
                words = f'the cases were stored without must_pass = "{gate.must_pass}". Start anew.'
                yield self._breach(column, words)
            kinds: Mapping[Standing, str] = {
                "fails": "failed",
                "unscored": "got no score",
                "flaky": "passed in some passes only, and so may be flaky",
            }
            for standing, did in kinds.items():
                if cases := [case for case in column.cases_that(standing) if case in marked]:
                    words = f"{counted(len(cases), 'must-pass case')} {did}: {_named(cases)}."
                    yield self._breach(column, words, cases)
        broken = column.newly_failing if self.state.compares_commits else []
        if gate.max_broken is not None and len(broken) > gate.max_broken:
            words = (
                f"{counted(len(broken), 'case')} passed before and no longer, and max_broken is "
                f"{gate.max_broken}: {_named(broken)}."
            )
            yield self._breach(column, words, broken)
        yield from self._bounds(column)

    def _floor(self, column: Column, score: float, gate: GateConfig) -> Iterator[Breach]:
        objective, short = self.state.objective, column.worst_first
        bound = gate.min_score if objective.maximize else gate.max_score
        if bound is None:
            return
        limit = (
            f"below min_score = {bound:g}" if objective.maximize else f"above max_score = {bound:g}"
        )
        unscored = column.cases_that("unscored")
        if objective.improves(bound - score):
            which = f" The worst cases are {_named(short)}." if short else ""
            words = f"the score is {format_near_bound(score, bound)}, {limit}.{which}"
            yield self._breach(column, words, short)
        elif unscored:
            # Errors never help: the floor must hold whatever those cases would have scored.
            worst = worst_score(set(column.means.values()), objective)
            if objective.improves(
                bound - fmean([*column.means.values(), *[worst] * len(unscored)])
            ):
                words = (
                    f"the score is {score:.4g}, but could be {limit}, since "
                    f"{counted(len(unscored), 'case')} got none: {_named(unscored)}."
                )
                yield self._breach(column, words, unscored)

    def _bounds(self, column: Column) -> Iterator[Breach]:
        metrics = {metric.name: metric for metric in self.state.settings.metrics}
        for result in column.guardrails:
            if not result.holds:
                cases = self._outside(column, metrics[result.name])
                which = f" Furthest outside are {_named(cases)}." if cases else ""
                yield self._breach(column, f"{describe_breach(result)}.{which}", cases)
            elif unknown := self._unmeasured(column, metrics[result.name]):
                words = (
                    f"the metric {result.name} is unknown for "
                    f"{counted(len(unknown), 'answered case')}, so its bound may not hold: "
                    f"{_named(unknown)}."
                )
                yield self._breach(column, words, unknown)

    def _unmeasured(self, column: Column, metric: NamedMetric) -> list[str]:
        """An app may report its cost for some answers only. Other metrics leave those unscored."""
        if (kind := metric.usage) is None or kind == "latency":
            return []

        def is_unknown(one_pass: Pass, case: str) -> bool:
            output = self.view.output(one_pass, case)
            return output is not None and not output.error and output.usage(kind) is None

        return [c for c in self.view.cases() if any(is_unknown(p, c) for p in column.passes)]

    def _outside(self, column: Column, metric: NamedMetric) -> list[str]:
        excess: dict[str, float] = {}
        for one_pass in column.passes:
            for case in self.view.cases():
                if (value := self.view.attempt(one_pass, case).metric(metric)) is not None:
                    excess[case] = max(excess.get(case, 0.0), metric.excess(value))
        return sorted((case for case in excess if excess[case]), key=lambda case: -excess[case])


def must_pass_cases(cases: Iterable[Case], column: str) -> list[str]:
    """A table holds only text, so any word but a plain no marks a case."""
    return [case.id for case in cases if _mark(case, column)]


def unusual_marks(cases: Iterable[Case], column: str) -> list[str]:
    """The words that mark a case although they are no plain yes."""
    marks = {_mark(case, column) for case in cases}
    return sorted(mark for mark in marks if mark and not _TRUE.fullmatch(mark))


def _mark(case: Case, column: str) -> str:
    text = as_text((case.metadata or {}).get(column) or "").strip()
    return "" if _FALSE.fullmatch(text) else text


def _slice_name(value: Json) -> str:
    """The same for a value from JSON, a workbook or a CSV file."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value in (None, []) else as_text(value).strip()
    return text.lower() if text.lower() in ("true", "false") else text or _NO_VALUE


def _in_natural_order(name: str) -> list[tuple[int, str]]:
    """So that 2 comes before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)]


def _named(cases: Sequence[str]) -> str:
    return listed(cases, 20)


def main_column(card: Scorecard) -> Column:
    """The default of an evaluation, or the second of two commits."""
    return card.columns[-1 if card.state.compares_commits else 0]
