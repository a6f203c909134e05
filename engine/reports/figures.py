"""A scorecard's tables, with the cases behind each figure, for its page and its report."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from llmobs_tui.engine.evaluation.results import COST, LATENCY, TOKENS
from llmobs_tui.engine.reports.metrics import worst_in
from llmobs_tui.engine.reports.scorecard import Column, Scorecard, main_column
from llmobs_tui.engine.reports.scorecard_text import quality_table, slice_tables


@dataclass(frozen=True)
class Figure:
    text: str
    title: str  # of its list of cases
    column: Column
    cases: Callable[[], Sequence[str]]  # may read every result of the version


@dataclass(frozen=True)
class FigureRow:
    label: str
    figures: list[Figure]


@dataclass(frozen=True)
class FigureTable:
    heading: str
    rows: list[FigureRow]


def figure_tables(card: Scorecard) -> list[FigureTable]:
    """Quality, cost and latency, and then a table for each column of slices."""
    if not card.columns:
        return []
    _, *rows = quality_table(card)
    tables = [FigureTable("", [_row(card, cells, _counted) for cells in rows])]
    for (name, *_), *values in slice_tables(card):
        members = {value: part.cases for value, part in card.columns[0].slices[name].items()}
        sliced = partial(_sliced, name, members)
        tables.append(FigureTable(name, [_row(card, cells, sliced) for cells in values]))
    return tables


def breach_figures(card: Scorecard) -> list[Figure]:
    columns = {column.version.number: column for column in card.columns}
    return [
        Figure(each.sentence, f"Breach {number}", columns[each.version], partial(list, each.cases))
        for number, each in enumerate(card.breaches, 1)
    ]


def worst_figure(card: Scorecard) -> Figure:
    """Every case that does not pass, with those that used to ahead."""
    column = main_column(card)
    cases = column.newly_failing_first
    return Figure(f"{len(cases):,}", "Worst cases", column, partial(list, cases))


def is_beaten(card: Scorecard, column: Column) -> bool:
    return not card.state.compares_commits and bool(card.beaten_by(column))


_Evidence = tuple[str, Callable[[], Sequence[str]]]


def _row(
    card: Scorecard, cells: list[str], evidence: Callable[[Scorecard, Column, str], _Evidence]
) -> FigureRow:
    label, *texts = cells
    figures = []
    for column, text in zip(card.columns, texts, strict=True):
        title, cases = evidence(card, column, label)
        figures.append(Figure(text, title, column, cases))
    return FigureRow(label, figures)


def _counted(card: Scorecard, column: Column, label: str) -> _Evidence:
    metrics = {f"{each.name} (mean)": each for each in card.state.settings.metrics}
    metrics |= {"cost": COST, "tokens": TOKENS, "latency p50, p95": LATENCY}
    if metric := metrics.get(label):
        ranked = partial(worst_in, card.view, metric, column.passes, card.view.cases())
        return f"Worst first in {metric.name}", ranked
    if label == "flaky":
        return "Flaky", partial(column.cases_that, "flaky")
    if label == "scored" and (unscored := column.cases_that("unscored")):
        return "Unscored", partial(list, unscored)
    if label.startswith("against ") and (moved := column.comparison):
        cases = dict.fromkeys([*moved.broken, *moved.newly_unscored, *moved.fixed])
        return f"Worse, then better, {label}", partial(list, cases)
    return "Worst first", partial(_worst_first, card, column, column.standings)


def _sliced(
    name: str, members: dict[str, list[str]], card: Scorecard, column: Column, value: str
) -> _Evidence:
    return f"{name} = {value}", partial(_worst_first, card, column, members.get(value, []))


def _worst_first(card: Scorecard, column: Column, cases: Iterable[str]) -> list[str]:
    gain, means = card.state.objective.gain, column.means
    return sorted(cases, key=lambda case: gain(means[case]) if case in means else -math.inf)
