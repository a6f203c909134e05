"""A report as Markdown, or as one HTML page with its charts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.wording import evidence_in_words, p_in_words
from llmobs_tui.engine.results.iterations import Iteration
from llmobs_tui.engine.results.report import text
from llmobs_tui.engine.results.report.content import Report

PULL_REQUEST_CHARS = 65_536  # the longest description or comment that GitHub takes
_DIFF_LINE_CHARS = 500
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
        rough = max(high - low, abs(high) / 50, 0.01) / _TICKS_WANTED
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
class ScoreChart:
    scale: Scale
    points: list[Point]
    steps: list[tuple[float, float, float, float]]  # the line of the best so far


def score_chart(iterations: Sequence[Iteration]) -> ScoreChart | None:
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
    return ScoreChart(scale, points, _steps(points, scale))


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


def as_html(report: Report) -> str:
    paired = [each.row.paired for each in report.iterations if each.row.paired]
    held_out = report.lead.held_out
    return (
        _templates()
        .get_template("page.html.jinja")
        .render(
            report=report,
            extent=_PAGE,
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
    return [text.visible(line, _DIFF_LINE_CHARS) for line in lines[:most]], len(lines[most:])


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
        "text": text.visible,
        "code": text.code,
        "prose": text.prose,
        "in_table": text.in_table,
        "fenced": text.fenced,
        "diff_lines": _diff_lines,
        "counted": counted,
        "evidence": evidence_in_words,
        "p_value": p_in_words,
        "score": "{:.3f}".format,
        "signed": "{:+.3f}".format,
        "count": "{:,}".format,
    }
    return templates
