"""Versions side by side on the same cases, and whether they pass: `eval` and `compare`."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Literal

from llmobs_tui.engine.core.stats import ALPHA, beyond_noise, holm, paired_test
from llmobs_tui.engine.core.values import counted, shorten
from llmobs_tui.engine.core.wording import count_with_ids, dollars
from llmobs_tui.engine.evaluation.gate import (
    Breach,
    bound_breaches,
    check_gate,
    commonest_cause,
    unseen_steps,
)
from llmobs_tui.engine.evaluation.previous import NO_PREVIOUS, SinceLast
from llmobs_tui.engine.evaluation.results import VersionResults
from llmobs_tui.engine.store.view import RunView

# Latencies nearer than either of these count as equal.
_SAME_LATENCY = {"rel_tol": 0.1, "abs_tol": 0.005}
_ROUNDING = 1e-9


class Scorecard:
    def __init__(self, view: RunView) -> None:
        self.view, self.state = view, view.state
        self.gate = view.state.settings.gate
        self.columns: list[VersionResults] = []
        for evaluation in view.state.evaluations.values():
            if evaluation.opened.purpose == "score":
                first = self.columns[0] if self.columns else None
                self.columns.append(VersionResults(view, evaluation, first))

    @property
    def main(self) -> VersionResults:
        """The default of an evaluation, or the second of two commits."""
        return self.columns[-1 if self.state.compares_two else 0]

    @cached_property
    def since_last(self) -> SinceLast | None:
        return SinceLast.of(self.view)

    @property
    def why_no_previous(self) -> str:
        """Empty unless there are earlier evaluations, and none of them compares."""
        notice = self.state.notices.get(NO_PREVIOUS)
        return notice.message if notice else ""

    @property
    def under_test(self) -> list[VersionResults]:
        """The first of two commits is only there to compare with."""
        return self.columns[1:] if self.state.compares_two else self.columns

    @property
    def is_complete(self) -> bool:
        complete = sum(column.is_complete for column in self.columns)
        return self.state.status == "completed" and complete == len(self.state.versions)

    @property
    def passed(self) -> bool:
        return self.is_complete and not (self.breaches or self.is_regression)

    @cached_property
    def breaches(self) -> list[Breach]:
        """Without a [gate] there are none."""
        if self.gate is None:
            return []
        if (run := self.state.created).part in ("failed", "shared") and self.columns:
            how = "were scored" if run.part == "failed" else "are in both evaluations"
            cases = f"only {run.val_count:,} of {counted(run.out_of, 'case')} {how}"
            return [Breach(self.main, f"{cases}, and a gate is passed only by all.")]
        complete = (column for column in self.under_test if column.is_complete)
        return [breach for column in complete for breach in check_gate(column, self.gate)]

    @cached_property
    def warnings(self) -> list[str]:
        complete = [column for column in self.under_test if column.is_complete]
        found = [] if self.gate else [each for c in complete for each in bound_breaches(c)]
        if self.gate is None or self.state.settings.conversation:
            found += (each for column in complete for each in unseen_steps(column))
        found += (each for column in complete for each in _unscored(column))
        found += (each for column in complete for each in _metric_errors(column))
        return [*self.state.warnings, *map(self.sentence, found), *self._doubts]

    @property
    def _doubts(self) -> Iterator[str]:
        if not self.is_complete:
            return
        if moved := (self.since_last.after if self.since_last else self.main).moved_by_scorer:
            yield (
                f"Fixed or broken with the very same output: {count_with_ids(moved)}. That is the "
                "scorer's doing, and not the app's."
            )
        totals = [column.whole_total("cost") for column in self.columns]
        spent = self.state.spend["app"].usd if "app" in self.state.spend else 0.0
        if None not in totals and (rest := spent - math.fsum(filter(None, totals))) > _ROUNDING:
            yield (
                f"Of the {dollars(spent)} that the app spent, {dollars(rest)} is in no case's "
                "cost. It went on attempts that were cut short, or on checks for an outage."
            )

    def sentence(self, breach: Breach) -> str:
        if len(self.columns) > 1:
            return f"{breach.results.name}: {breach.reason}"
        return breach.reason[0].upper() + breach.reason[1:]

    @cached_property
    def is_regression(self) -> bool:
        """Of two commits: the second is significantly worse, new errors counted or not."""
        comparison = self.columns[-1].comparison if self.state.compares_two else None
        if comparison is None or not comparison.pairs:
            return comparison is not None  # the second commit got no score at all
        tests = filter(None, (comparison.paired, comparison.at_worst))
        return any(self.state.objective.improves(-t.delta) and beyond_noise(t) for t in tests)

    @cached_property
    def adjusted_p(self) -> dict[str, float]:
        """By name, each difference's p-value after Holm's correction."""
        tests = {c.name: p for c in self.columns if c.comparison and (p := c.comparison.paired)}
        return dict(zip(tests, holm([each.p_value for each in tests.values()]), strict=True))

    def against_first(self, column: VersionResults) -> Literal["better", "worse", "unclear"]:
        comparison, improves = column.comparison, self.state.objective.improves
        if not (comparison and comparison.paired) or self.adjusted_p[column.name] >= ALPHA:
            return "unclear"
        if not improves(comparison.paired.delta):
            return "worse"
        # Errors never help: the lead must hold whatever those cases would have scored.
        for pairs in (comparison.worst_case, comparison.despite_simulator_faults):
            test = paired_test(list(pairs.values()))
            if not (improves(test.delta) and beyond_noise(test)):
                return "unclear"
        return "better"

    def beaten_by(self, column: VersionResults) -> list[str]:
        return [other.name for other in self.columns if self._beats(other, column)]

    def _beats(self, one: VersionResults, other: VersionResults) -> bool:
        """No worse in quality, cost or latency, and better in one of them."""
        if one.score is None or other.score is None or len(one.means) < len(other.means):
            return False
        leads = [round(self.state.objective.gain(one.score - other.score), 12)]
        mine, theirs = one.total("cost"), other.total("cost")
        # A total that lacks some calls only looks low.
        is_priced = theirs is not None and len(one.usage("cost")) >= one.calls
        if not (is_priced or (mine is None and theirs is None)):
            return False
        leads.append(round((theirs or 0.0) - (mine or 0.0), 12))
        mine, theirs = one.latency(0.5) or 0.0, other.latency(0.5) or 0.0
        leads.append(0.0 if math.isclose(mine, theirs, **_SAME_LATENCY) else theirs - mine)
        return min(leads) >= 0 and max(leads) > 0


def _unscored(results: VersionResults) -> Iterator[Breach]:
    if cases := results.cases_that("unscored"):
        cause = results.worst_pass(cases[0]).error(cases[0]) or ""
        reason = (
            f"{counted(len(cases), 'case')} got no score, which the mean leaves out. "
            f"The first is {cases[0]}: {shorten(cause, 300)}"
        )
        yield Breach(results, reason, cases)


def _metric_errors(results: VersionResults) -> Iterator[Breach]:
    for name in (each.name for each in results.view.state.settings.metrics):
        errors = (each.metric_errors.get(name, {}) for each in results.passes)
        if causes := {case: cause for each in errors for case, cause in each.items()}:
            reason = f"the metric {name} was not measured on {counted(len(causes), 'case')}."
            yield Breach(results, f"{reason} {commonest_cause(causes)}", list(causes))
