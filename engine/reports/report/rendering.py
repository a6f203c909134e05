"""A report as Markdown, or as one HTML page with its charts."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise, zip_longest
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markdown_it import MarkdownIt

from llmobs_tui.engine.core.stats import Paired
from llmobs_tui.engine.core.steps import in_brief, laid_out
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.core.wording import (
    format_difference,
    format_number,
    format_p,
    places_for,
)
from llmobs_tui.engine.reports import escaping
from llmobs_tui.engine.reports.iterations import SAMPLES, Iteration, trial_counts
from llmobs_tui.engine.reports.report.content import Report
from llmobs_tui.engine.reports.report.evidence import ListedCases, ShownCase
from llmobs_tui.engine.reports.wording import FROM_PROPOSER

PULL_REQUEST_CHARS = 65_536  # the longest description or comment that GitHub takes
_DIFF_LINE_CHARS = 500
_BRIEF_CASES = 10
_STEP_CHARS, _CONVERSATIONS_CHARS = 4000, 3_000_000
# Without the rules for links, images and HTML, which so stay the text that they are.
_MARKDOWN_IN_CASES = MarkdownIt("zero", {"breaks": True}).enable(
    ["backticks", "emphasis", "fence", "heading", "list", "newline", "table"]
)
_TICKS_WANTED = 5
_LABELS_AT_MOST = 12


@dataclass(frozen=True)
class Scale:
    """Positions are percentages, so that the charts fit any width."""

    ticks: list[float]

    @classmethod
    def around(cls, values: Iterable[float]) -> "Scale":
        """With round ticks, the first and last of which enclose the values."""
        ranked = sorted(values) or [0.0]
        low, high = ranked[0], ranked[-1]
        rough = max(high - low, abs(high) / 50, 10 ** (1 - places_for(low, high))) / _TICKS_WANTED
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
        if first == last:
            first, last = first - 1, last + 1
        return cls([round(index * step, 12) for index in range(first, last + 1)])

    def at(self, value: float) -> float:
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


@dataclass(frozen=True)
class Point:
    iteration: Iteration
    x: float
    y: float | None  # from the top; None where nothing was measured
    passes: tuple[float, float] | None  # how far its passes' means reach
    is_labelled: bool


@dataclass(frozen=True)
class SvgChart:
    scale: Scale
    points: list[Point]
    steps: list[tuple[float, float, float, float]]  # the line of the best so far


def score_chart(iterations: Sequence[Iteration]) -> SvgChart | None:
    scores = [each.score for each in iterations if each.score is not None]
    if len(iterations) < 2 or not scores:
        return None
    scores += [each.best_before for each in iterations if each.best_before is not None]
    scale = Scale.around([*scores, *(mean for each in iterations for mean in each.row.run_means)])
    every = math.ceil(len(iterations) / _LABELS_AT_MOST)
    points = []
    for index, each in enumerate(iterations):
        heights = [100 - scale.at(mean) for mean in each.row.run_means]
        points.append(
            Point(
                iteration=each,
                x=round(100 * (index + 0.5) / len(iterations), 2),
                y=None if each.score is None else round(100 - scale.at(each.score), 2),
                passes=(min(heights), max(heights)) if heights else None,
                is_labelled=index % every == 0,
            )
        )
    return SvgChart(scale, points, _steps(points, scale))


def _steps(points: list[Point], scale: Scale) -> list[tuple[float, float, float, float]]:
    """The line breaks at a new judge, so that a kinder one does not look like a better app."""
    lines = []

    def height(score: float) -> float:
        return round(100 - scale.at(score), 2)

    for last, point in pairwise(points):
        was, now, start = last.iteration.best_after, point.iteration, last.x
        if was is None or now.best_before is None:
            continue
        best = height(now.best_before)
        if now.new_judge:
            start = round((last.x + point.x) / 2, 2)
            lines.append((last.x, height(was), start, height(was)))
        lines.append((start, best, point.x, best))
        if now.becomes_best and point.y is not None:
            lines.append((point.x, best, point.x, point.y))
    return lines


@dataclass(frozen=True)
class Extent:
    """How much of each long thing is shown. The report says what it leaves out."""

    cases: int
    ids: int
    diff_lines: int
    buckets: int
    chars: int
    details: bool = True


_PAGE = Extent(cases=50, ids=2000, diff_lines=2000, buckets=200, chars=1000)
_MARKDOWN = (
    Extent(cases=5, ids=50, diff_lines=200, buckets=30, chars=400),
    Extent(cases=2, ids=15, diff_lines=40, buckets=15, chars=200),
    Extent(cases=0, ids=5, diff_lines=10, buckets=10, chars=160),
    Extent(cases=0, ids=0, diff_lines=0, buckets=10, chars=80, details=False),
)


class Drawers:
    """The cases that each list shows. A conversation is long, so the page holds each one once."""

    def __init__(self, lists: Sequence[ListedCases]) -> None:
        self.cases = {
            each.anchor: each.first(_BRIEF_CASES if each.is_brief else _PAGE.cases)
            for each in lists
        }
        self.conversations: dict[Hashable, tuple[str, ShownCase]] = {}
        room = _CONVERSATIONS_CHARS
        # Every list's first case has room before any list's second.
        for case in chain.from_iterable(zip_longest(*self.cases.values())):
            if room > 0 and case and case.opening and case.identity not in self.conversations:
                room -= sum(min(len(step.whole), _STEP_CHARS) + 200 for step in case.steps)
                self.conversations[case.identity] = f"talk-{len(self.conversations) + 1}", case


def as_html(report: Report) -> str:
    paired = [each.row.paired for each in report.iterations if each.row.paired]
    held_out = report.lead.held_out
    return (
        _templates()
        .get_template("page.html.jinja")
        .render(
            report=report,
            extent=_PAGE,
            drawers=Drawers(report.case_lists),
            chart=score_chart(report.iterations),
            gain_scale=Scale.around([0, *(n for p in paired for n in (p.delta, *p.ci95))]),
            held_out_scale=held_out and Scale.around([0, held_out.delta, *held_out.ci95]),
        )
    )


def as_markdown(report: Report) -> str:
    """With as much detail as a pull request has room for."""
    template = _templates().get_template("report.md.jinja")
    for extent in _MARKDOWN:
        markdown = template.render(report=report, extent=extent)
        if len(markdown) <= PULL_REQUEST_CHARS:
            break
    return markdown


def _diff_lines(diff: str, most: int) -> tuple[list[str], int]:
    """The lines to show, and how many are left out."""
    lines = diff.rstrip("\n").replace("\r\n", "\n").split("\n")
    return [escaping.visible(line, _DIFF_LINE_CHARS) for line in lines[:most]], len(lines[most:])


def _places(paired: Paired) -> int:
    return places_for(paired.baseline, paired.best)


def _in_few_digits(value: float) -> str:
    words = format_number(value)
    return words.rstrip("0").rstrip(".") if "." in words else words


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=lambda name: name is None or not name.endswith(".md.jinja"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "text": escaping.visible,
        "code": escaping.code,
        "prose": escaping.prose,
        "in_table": escaping.in_table,
        "fenced": escaping.fenced,
        "diff_lines": _diff_lines,
        "counted": counted,
        "evidence": format_difference,
        "p_value": format_p,
        "score": format_number,
        "case_score": lambda score: "unscored" if score is None else _in_few_digits(score),
        "tick": lambda tick: f"{tick:.12f}".rstrip("0").rstrip("."),
        "signed": lambda value, places: f"{value:+.{places}f}",
        "places": _places,
        "tally": trial_counts,
        "drawn": _MARKDOWN_IN_CASES.render,
        "in_brief": in_brief,
        "laid_out": laid_out,
        "count": "{:,}".format,
    }
    templates.globals |= {
        "SAMPLES": SAMPLES,
        "FROM_PROPOSER": FROM_PROPOSER,
        "STEP_CHARS": _STEP_CHARS,
    }
    return templates
