"""A scorecard as tables and sentences, with the cases behind each figure; and as JSON."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.stats import Paired
from llmobs_tui.engine.core.values import Json, counted, listed
from llmobs_tui.engine.core.wording import (
    count_with_ids,
    describe_fixed_crashes,
    format_difference,
    format_mean,
    format_number,
    format_p,
    places_for,
)
from llmobs_tui.engine.evaluation.fidelity import cases_with, conversation_totals, simulation_note
from llmobs_tui.engine.evaluation.gate import check_bounds
from llmobs_tui.engine.evaluation.previous import SinceLast
from llmobs_tui.engine.evaluation.results import COST, LATENCY, TOKENS, VersionResults
from llmobs_tui.engine.evaluation.scorecard import Scorecard
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.fidelity import fidelity_blocks, fidelity_facts, fidelity_json
from llmobs_tui.engine.reports.iterations import worst_in
from llmobs_tui.engine.reports.summary import failures_section
from llmobs_tui.engine.store.evaluation import Pass, models_of
from llmobs_tui.engine.store.view import RunView

_SLICES_SHOWN = _DIFF_LINES = 30
_CONVERSATION_ROWS = {
    "turns of the user": "turns",
    "tool calls": "tool_calls",
    "results from the log": "recorded",
    "results invented": "invented",
    "cut short": "cut_short",
    "simulator's faults": "simulator_failed",
}


@dataclass(frozen=True)
class Figure:
    results: VersionResults
    text: str
    title: str = ""  # of its list of cases
    cases: Callable[[], Sequence[str]] = list  # may read every result of the version


@dataclass(frozen=True)
class FigureTable:
    heading: str
    rows: list[tuple[str, list[Figure]]]  # a label, and a figure for each version


class ScorecardSummary:
    """What the scorecard's page, the terminal and the reports show."""

    def __init__(self, view: RunView) -> None:
        self.card = Scorecard(view)

    @property
    def document(self) -> doc.Document:
        card = self.card
        hint = ", with the versions' outputs side by side" if card.columns[1:] else ""
        scorecard: list[doc.Block] = [
            doc.Only(["html"], [doc.Paragraph(f"Each figure opens its cases{hint}.", "quiet")]),
            *map(self._table_block, self.tables),
            *map(doc.Paragraph, self.differences),
        ]
        # The terminal has said so at the start.
        alone = doc.Only(doc.REPORTS, [doc.Paragraph(card.why_no_previous, "quiet")])
        scorecard += [alone] if card.why_no_previous else []
        blocks = [self._change_block(), doc.Section("Scorecard", scorecard), self._worst_block()]
        blocks = blocks if card.columns else []
        failures = doc.Only(doc.REPORTS, lambda: [failures_section(card.view, needs_buckets=True)])
        saved = doc.in_terminal(doc.Paragraph(f"Every output and score: {card.view.path}"))
        return doc.Document(
            [*fidelity_blocks(card.view), *blocks, failures, saved, self._verdict_block()]
        )

    @property
    def conclusion(self) -> str:
        card = self.card
        if not card.is_complete:
            return f"Unfinished, so nothing has passed. {self._why_unfinished}".strip()
        if card.gate is None:
            return self.counts
        return f"{self.counts} {self.gate_outcome}"

    @property
    def gate_outcome(self) -> str:
        return f"The gate is {'passed' if self.card.passed else 'not passed'}."

    @property
    def counts(self) -> str:
        card = self.card
        counts = _commit_counts(card) if card.state.compares_two else _case_counts(card)
        return " ".join(filter(None, [counts, _since_counts(card), simulation_note(card.state)]))

    @cached_property
    def change(self) -> FigureTable | None:
        """Since the last evaluation. Its rows have one figure each."""
        if (since := self.card.since_last) is None:
            return None
        rows = [(label, [figure]) for label, figure in _change_rows(since) if figure.text]
        return FigureTable(f"Since {since.found.run_id}", rows)

    @property
    def diff_in_brief(self) -> str:
        """Empty where it is not known."""
        if (diff := self.card.state.app_diff) is None:
            return ""
        names = [each.rpartition(" b/")[2] for each in re.findall(r"(?m)^diff --git .*", diff)]
        return f"changed: {listed(names, 3)}" if names else "no file or setting has changed"

    @cached_property
    def tables(self) -> list[FigureTable]:
        """Quality, cost and latency, and then a table for each column of slices."""
        if not self.card.columns:
            return []
        rows = [row for row in _main_rows(self.card) if any(figure.text for figure in row[1])]
        sliced = (_slice_table(self.card, name) for name in self.card.columns[0].slices)
        return [FigureTable("", rows), *sliced]

    @property
    def breaches(self) -> list[Figure]:
        return [
            Figure(each.results, self.card.sentence(each), f"Breach {n}", partial(list, each.cases))
            for n, each in enumerate(self.card.breaches, 1)
        ]

    @property
    def fidelity(self) -> list[Figure]:
        """Each count as a line of its own, for the screen."""
        return [
            Figure(
                self.card.columns[0],
                f"{label}: {span.text}",
                cases.title,
                partial(getattr, cases, "ids"),
            )
            for label, text in fidelity_facts(self.card.view)
            for _, span in doc.spans_of(text)
            if (cases := span.cases)
        ]

    @property
    def worst_cases(self) -> list[str]:
        """The main version's cases that do not pass, with those that used to ahead."""
        since = self.card.since_last
        broken = set(since.worse if since else self.card.main.newly_failing)
        return sorted(self.card.main.not_passing, key=lambda case: case not in broken)

    @property
    def differences(self) -> Iterator[str]:
        """Between two commits."""
        if not (self.card.state.compares_two and self.card.columns):
            return
        if (comparison := self.card.main.comparison) is None:
            return
        if comparison.paired:
            yield f"Difference by case: {format_difference(comparison.paired)}"
        fixed, broken = count_with_ids(comparison.fixed), count_with_ids(comparison.broken)
        yield f"Fixed {fixed}; broke {broken}."
        if flaky := self.card.main.flaky_in_either:
            yield f"Flaky, as their passes disagree: {count_with_ids(flaky)}."
        if comparison.crashes_fixed:
            yield describe_fixed_crashes(comparison.crashes_fixed, comparison.with_crashes)
        if comparison.newly_unscored and (at_worst := comparison.at_worst):
            lost, evidence = count_with_ids(comparison.newly_unscored), format_difference(at_worst)
            yield f"New errors on {lost}. With each as the worst score: {evidence}"
        if comparison.newly_cut_short:
            yield f"Newly cut short: {count_with_ids(comparison.newly_cut_short)}."
        if comparison.simulator_faults:
            yield f"The simulator failed on {count_with_ids(comparison.simulator_faults)}."

    def is_beaten(self, results: VersionResults) -> bool:
        return not self.card.state.compares_two and bool(self.card.beaten_by(results))

    @property
    def _why_unfinished(self) -> str:
        lacks_results = self.card.state.status == "completed"
        reason = self.card.state.status_reason
        return "Its folder lacks cases or results." if lacks_results else reason

    @cached_property
    def _versions(self) -> dict[str, VersionResults]:
        since = self.card.since_last
        has_moved = since and (since.worse or since.comparison.fixed)
        shown = [since.before, *self.card.columns] if since and has_moved else self.card.columns
        if len(by_name := {each.name: each for each in shown}) == len(shown):
            return by_name
        # A commit may be compared with itself.
        return {f"{n}. {each.name}": each for n, each in enumerate(shown, 1)}

    def _title(self, title: str, results: VersionResults) -> str:
        return f"{title}: {results.name}" if self.card.columns[1:] else title

    def _span(self, figure: Figure, *, is_minor: bool = True) -> doc.Span:
        title = self._title(figure.title, figure.results)
        passes = {label: each.passes for label, each in self._versions.items()}
        cases = doc.Cases(self.card.view, title, figure.cases, passes, is_minor=is_minor)
        return doc.Span(figure.text, cases=cases)

    def _table_block(self, table: FigureTable) -> doc.Table:
        names: Iterator[doc.Text] = (
            [each.name, doc.Span("beaten" if self.is_beaten(each) else "", "tag", "warning")]
            for each in self.card.columns
        )
        rows: list[list[doc.Text]] = [
            [label, *map(self._span, figures)] for label, figures in table.rows
        ]
        return doc.Table([table.heading, *names], rows)

    def _change_block(self) -> doc.Section:
        change, diff = self.change, self.card.state.app_diff or ""
        facts = [(label, self._span(each)) for label, (each,) in (change.rows if change else ())]
        lines = diff.splitlines()
        more = len(lines) - _DIFF_LINES
        start = "\n".join(
            [*lines[:_DIFF_LINES], *([f"… and {more:,} more lines"] if more > 0 else [])]
        )
        return doc.Section(
            change.heading if change else "The app",
            [
                doc.Facts([*facts, ("app", self.diff_in_brief)]),
                doc.Only(["terminal", "markdown"], [doc.Code(start, "diff")] if diff else []),
                doc.Only(["html"], [doc.Code(diff, "diff")] if diff else []),
            ]
            if change or self.card.state.compares_two
            else [],
        )

    def _worst_block(self) -> doc.Section:
        ids, title = self.worst_cases, self._title("Worst cases", self.card.main)
        # A flaky case is shown with the output that failed.
        passes = {
            label: [Pass.drawn_from({case: each.worst_pass(case) for case in ids})]
            for label, each in self._versions.items()
        }
        worst = doc.CaseList(doc.Cases(self.card.view, title, ids, passes))
        first = f"These are the first {worst.most}." if ids[worst.most :] else ""
        count = doc.Span(counted(len(ids), "case"), cases=worst.cases)
        said = doc.Paragraph([count, "did not pass.", first], "quiet")
        return doc.Section(title, [said, worst] if ids else [])

    def _verdict_block(self) -> doc.Verdict:
        card = self.card
        breaches = [self._span(each, is_minor=False) for each in self.breaches]
        callouts = [
            doc.warnings(card.warnings),
            doc.Callout("Breaches of the gate", breaches, "bad", prefix="Breach"),
        ]
        verdict = partial(doc.Verdict, blocks=callouts, label=card.state.created.kind)
        if not card.is_complete:
            return verdict("Unfinished", ["Nothing has passed.", self._why_unfinished])
        if not card.passed:
            return verdict("Not passed", self.counts, "bad")
        if card.gate is None:
            return verdict("Scored", self.counts, "note")
        return verdict("Passed", self.counts, "good")


def _commit_counts(card: Scorecard) -> str:
    """It always gives the counts, since a few broken cases are seldom significant."""
    comparison = card.main.comparison
    assert comparison is not None
    counts = f"{len(comparison.broken) or 'None'} broken, {len(comparison.fixed) or 'none'} fixed"
    if comparison.newly_unscored:
        counts += f", {len(comparison.newly_unscored):,} with new errors"
    if comparison.simulator_faults:
        counts += f", {len(comparison.simulator_faults):,} with a fault of the simulator"
    if flaky := card.main.flaky_in_either:
        counts += f", {len(flaky):,} flaky"
    return f"{counts}. {'Significant' if card.is_regression else 'No significant'} regression."


def _since_counts(card: Scorecard) -> str:
    if (since := card.since_last) is None:
        return ""
    moved, run = since.comparison, card.state.created
    if run.part == "failed":
        return f"These are only the failures of the last evaluation, of {run.out_of:,} cases."
    counts = f"{len(moved.broken) or 'none'} broken, {len(moved.fixed) or 'none'} fixed"
    errors = f", {len(moved.newly_unscored):,} with new errors" if moved.newly_unscored else ""
    return f"Since the last evaluation: {counts}{errors}."


def _change_rows(since: SinceLast) -> Iterator[tuple[str, Figure]]:
    old, new, moved = since.before, since.after, since.comparison

    def cases(title: str, ids: list[str], text: str | None = None) -> Figure:
        return Figure(new, count_with_ids(ids) if text is None else text, title, ids.copy)

    if paired := since.paired:
        text = f"{format_number(paired.baseline)} → {format_number(paired.best)}"
        if len(moved.measured) < len(new.outcomes):
            text += f" on the {len(moved.measured):,} scored in both"
        # Failures that are tried again do better by chance alone, so no test of them is fair.
        is_picked = new.view.state.created.part == "failed"
        text += " on the failures alone" if is_picked else f", {format_difference(paired)}"
        yield (
            "score",
            cases("Worse, then better", [*dict.fromkeys(since.worse + moved.fixed)], text),
        )
    yield "broken", cases("Broken", moved.broken)
    if moved.newly_unscored:
        yield "new errors", cases("New errors", moved.newly_unscored)
    yield "fixed", cases("Fixed", moved.fixed)
    has_moved = {*since.worse, *moved.fixed}
    if flaky := [case for case in new.flaky_in_either if case in has_moved]:
        yield "of those, flaky", cases("Flaky", flaky)
    if len(old.passes) != len(new.passes):
        yield "passes", _over_all_cases(new, f"{len(old.passes)} → {len(new.passes)}")
    named = new.view.state.settings.metrics
    for metric, was, now in zip(named, old.metrics, new.metrics, strict=True):
        if metric.name in since.found.metrics:
            yield metric.name, _by_metric(new, f"{format_mean(was)} → {format_mean(now)}", metric)
    for metric in (COST, TOKENS):
        was_total, total = (_total_figure(each, metric).text for each in (old, new))
        # Totals over other numbers of passes do not compare.
        if was_total and total and len(old.passes) == len(new.passes):
            yield metric.usage or "", _by_metric(new, f"{was_total} → {total}", metric)
    if (was_called := models_of(old.passes)) != (called := models_of(new.passes)):
        yield (
            "models",
            _over_all_cases(new, f"{listed(was_called) or 'none'} → {listed(called) or 'none'}"),
        )


def _case_counts(card: Scorecard) -> str:
    main = card.main
    # No case passes or fails by what its answer costs.
    if kind := card.state.settings.scorer.usage:
        whose = f" of {main.name}" if card.columns[1:] else ""
        return f"The mean {kind}{whose} is {format_number(main.score)}."
    whose = f" under {main.name}" if card.columns[1:] else ""
    passing, unscored = len(main.cases_that("passes")), len(main.cases_that("unscored"))
    words = f"{passing:,} of {counted(len(main.outcomes), 'case')} passed{whose}"
    words += f", and {unscored:,} got no score." if unscored else "."
    cut_short = len(set().union(*(each.cut_short for each in main.passes)))
    return f"{words} Cut short: {counted(cut_short, 'case')}." if cut_short else words


def _main_rows(card: Scorecard) -> Iterator[tuple[str, list[Figure]]]:
    columns = card.columns
    yield "score (95% interval)", [_over_all_cases(each, _score_text(each)) for each in columns]
    yield "scored", [_scored_figure(each) for each in columns]
    yield "flaky", [_flaky_figure(each) for each in columns]
    if columns[0].passes[1:] and not card.state.settings.scorer.usage:
        yield "pass in every pass", [_pass_all_figure(each) for each in columns]
    all_totals = [conversation_totals(each.passes) for each in columns]
    for label, name in _CONVERSATION_ROWS.items():
        if name in ("turns", "tool_calls") or any(totals[name] for totals in all_totals):
            yield label, [_conversation_figure(each, label, name) for each in columns]
    for index, metric in enumerate(card.state.settings.metrics):
        text = partial(_metric_text, index)
        yield f"{metric.name} (mean)", [_by_metric(each, text(each), metric) for each in columns]
    yield "cost", [_total_figure(each, COST) for each in columns]
    yield "tokens", [_total_figure(each, TOKENS) for each in columns]
    yield "latency p50, p95", [_by_metric(each, _latency_text(each), LATENCY) for each in columns]
    yield f"against {columns[0].name}", [_difference_figure(card, each) for each in columns]
    if not card.state.compares_two:
        figures = [_over_all_cases(each, ", ".join(card.beaten_by(each))) for each in columns]
        yield "beaten on every count by", figures


def _over_all_cases(results: VersionResults, text: str) -> Figure:
    return Figure(results, text, "Worst first", partial(results.worst_first, results.outcomes))


def _by_metric(results: VersionResults, text: str, metric: NamedMetric) -> Figure:
    ranked = partial(worst_in, results.view, metric, results.passes, results.view.cases())
    return Figure(results, text, f"Worst first in {metric.name}", ranked)


def _score_text(results: VersionResults) -> str:
    if (interval := results.ci95) is None:
        return "no score" if results.is_complete else "unfinished"
    low, high = map(format_number, interval)
    return f"{format_number(results.score)} ({low} to {high})"


def _scored_figure(results: VersionResults) -> Figure:
    text = f"{len(results.means):,} of {results.view.state.created.val_count:,}"
    if unscored := results.cases_that("unscored"):
        return Figure(results, text, "Unscored", unscored.copy)
    return _over_all_cases(results, text)


def _flaky_figure(results: VersionResults) -> Figure:
    flaky = results.cases_that("flaky")
    return Figure(results, f"{len(flaky):,}" if flaky else "", "Flaky", flaky.copy)


def _pass_all_figure(results: VersionResults) -> Figure:
    if results.pass_all is None:
        return Figure(results, "")
    passing = results.cases_that("passes")
    text = f"{format_number(results.pass_all)} ({len(passing):,} of {len(results.outcomes):,})"
    return Figure(results, text, "Pass in every pass", passing.copy)


def _conversation_figure(results: VersionResults, label: str, name: str) -> Figure:
    if not (totals := conversation_totals(results.passes)):
        return Figure(results, "")
    cases = partial(cases_with, results.view, results.passes, name)
    return Figure(results, f"{totals[name]:,}", label.capitalize(), cases)


def _metric_text(index: int, results: VersionResults) -> str:
    return format_mean(results.metrics[index]) if results.is_complete else ""


def _total_figure(results: VersionResults, metric: NamedMetric) -> Figure:
    assert metric.usage is not None
    if (total := results.total(metric.usage)) is None:
        # An app that was seen to call a model is not free.
        is_missed = results.is_complete and (
            models_of(results.passes) or results.untied(metric.usage)
        )
        return _over_all_cases(results, "not known" if is_missed else "")
    places = places_for(total) if total < 1 else 2
    text = f"${total:,.{places}f}" if metric.cost else f"{total:,.0f}"
    if (known := len(results.usage(metric.usage))) < results.calls:
        text += f" for {known:,} of {results.calls:,} calls"
    if unknown := results.untied(metric.usage).count(None):
        text += f", without {counted(unknown, 'model call')}"
    return _by_metric(results, text, metric)


def _latency_text(results: VersionResults) -> str:
    seconds = [each for share in (0.5, 0.95) if (each := results.latency(share)) is not None]
    return ", ".join(f"{each:,.2f} s" if each >= 1 else f"{1000 * each:.3g} ms" for each in seconds)


def _difference_figure(card: Scorecard, results: VersionResults) -> Figure:
    if (comparison := results.comparison) is None or (paired := comparison.paired) is None:
        return Figure(results, "")
    test = format_p(card.adjusted_p[results.name])
    if len(card.adjusted_p) > 1:
        test += f", allowing for {len(card.adjusted_p)}"
    places = places_for(paired.baseline, paired.best)
    text = f"{paired.delta:+.{places}f}, {card.against_first(results)} ({test})"
    if comparison.newly_unscored:
        text += f"; new errors on {counted(len(comparison.newly_unscored), 'case')}"
    moved = dict.fromkeys([*comparison.broken, *comparison.newly_unscored, *comparison.fixed])
    title = f"Worse, then better, against {card.columns[0].name}"
    return Figure(results, text, title, partial(list, moved))


def _slice_table(card: Scorecard, name: str) -> FigureTable:
    def figure(results: VersionResults, value: str) -> Figure:
        if not results.is_complete:
            return Figure(results, "")
        part = results.slices[name][value]
        count = f"{part.n:,}" if part.n == len(part.cases) else f"{part.n:,} of {len(part.cases):,}"
        text = f"{format_number(part.score)} (n = {count})"
        return Figure(results, text, f"{name} = {value}", partial(results.worst_first, part.cases))

    columns, slices = card.columns, card.columns[0].slices[name]
    largest = sorted(slices, key=lambda value: -len(slices[value].cases))[:_SLICES_SHOWN]
    rows = [(each, [figure(c, each) for c in columns]) for each in slices if each in largest]
    if rest := len(slices) - len(largest):
        rows.append((f"and {rest:,} more, none larger", [Figure(c, "") for c in columns]))
    return FigureTable(name, rows)


def as_json(card: Scorecard) -> dict[str, Json]:
    run = card.state.created
    document = {
        "passed": card.passed,
        "breaches": list(map(card.sentence, card.breaches)),
        "status": card.state.status,
        "status_reason": card.state.status_reason,
        "warnings": card.warnings,
        "run_id": run.id,
        "run_dir": str(card.view.path),
        **run.model_dump(include={"commit", "uncommitted", "out_of"}),
        "branch": run.base_branch,
        "cases": run.val_count,
        "spent_usd": {role: spend.usd for role, spend in card.state.spend.items() if spend.usd},
        "previous": _previous_json(card.since_last),
        "why_no_previous": card.why_no_previous or None,
        "fidelity": fidelity_json(card.view),
        "variants": [_version_json(card, column) for column in card.columns],
    }
    if not card.is_complete:
        return document | {"error": card.state.status_reason}
    if (comparison := card.main.comparison) is None:
        return document
    bounds = check_bounds(card.state.settings.metrics, card.main.passes)
    return document | {
        "sha_a": card.columns[0].version.sha,
        "sha_b": card.main.version.sha,
        "regression": card.is_regression,
        "paired": _dumped(comparison.paired),
        "worst_case": _dumped(comparison.at_worst),
        "fixed": comparison.fixed,
        "broken": comparison.broken,
        "newly_failing": card.main.newly_failing,
        "flaky": card.main.flaky_in_either,
        "newly_unscored": comparison.newly_unscored,
        "guardrails": [each.model_dump() for each in bounds],
    }


def _previous_json(since: SinceLast | None) -> Json:
    if since is None:
        return None
    return {
        "run_id": since.found.run_id,
        "delta": since.paired and since.paired.delta,
        "fixed": since.comparison.fixed,
        "broken": since.comparison.broken,
        "newly_unscored": since.comparison.newly_unscored,
        "paired": _dumped(since.paired),
        "metrics": {m.name: m.value for m in since.before.metrics if m.name in since.found.metrics},
        "diff": since.after.view.state.app_diff,
    }


def _version_json(card: Scorecard, results: VersionResults) -> dict[str, Json]:
    totals = dict(conversation_totals(results.passes))
    faults = totals.pop("simulator_failed", 0)
    return {
        "name": results.name,
        "models": models_of(results.passes),
        "score": results.score,
        "ci95": results.ci95,
        "pass_all": results.pass_all,
        "conversations": totals or None,
        "simulator_faults": faults,
        "scored": len(results.means),
        "errors": len(results.cases_that("unscored")),
        "metrics": {each.name: each.value for each in results.metrics},
        "metrics_measured": {each.name: each.measured for each in results.metrics},
        "cost_usd": results.whole_total("cost"),
        "priced_usd": results.total("cost"),
        "calls": results.calls,
        "calls_priced": len(results.usage("cost")),
        "tokens": results.whole_total("tokens"),
        "latency_p50": results.latency(0.5),
        "latency_p95": results.latency(0.95),
        "slices": {
            name: {value: {"score": each.score, "n": each.n} for value, each in values.items()}
            for name, values in results.slices.items()
        },
        "failing": results.cases_that("fails"),
        "flaky": results.cases_that("flaky"),
        "unscored": results.cases_that("unscored"),
        "paired": _dumped(results.comparison.paired if results.comparison else None),
        "p_adjusted": card.adjusted_p.get(results.name),
        "beaten_by": card.beaten_by(results),
    }


def _dumped(paired: Paired | None) -> Json:
    return paired and paired.model_dump(mode="json")
