"""A Document as one HTML page, which has no script and loads nothing."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, pairwise, zip_longest
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markdown_it import MarkdownIt

from llmobs_tui.engine.core.stats import Paired
from llmobs_tui.engine.core.steps import in_brief, laid_out, tool_errors, users_words
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.core.wording import (
    format_difference,
    format_number,
    places_for,
    short_score,
    signed_difference,
)
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports import escaping
from llmobs_tui.engine.reports.cases import ShownCase, Talk, read_cases
from llmobs_tui.engine.review.labels import OutputLabels

# How much of each long thing a page shows. It says what it leaves out.
_CASES, _MINOR_CASES = 50, 10
_STEP_CHARS, _CONVERSATIONS_CHARS = 4000, 3_000_000
_LIMITS = {"CHARS": 1000, "IDS": 2000, "CODE_LINES": 2000, "ROWS": 200, "STEP_CHARS": _STEP_CHARS}
# Without the rules for links, images and HTML, which so stay the text that they are.
_MARKDOWN_IN_CASES = MarkdownIt("zero", {"breaks": True}).enable(
    ["backticks", "emphasis", "fence", "heading", "list", "newline", "table"]
)
_TICKS_WANTED = 5
_LABELS_AT_MOST = 12


def as_html(document: doc.Document) -> str:
    verdict, blocks = doc.split_verdict("html", document)
    template = _templates().get_template("page.html.jinja")
    return template.render(document=document, verdict=verdict, body=blocks, page=_Page())


class _Page:
    """Collects the lists of cases that a page links to, and holds each conversation once."""

    def __init__(self) -> None:
        self._anchors: dict[doc.Cases, str] = {}
        self._labels: OutputLabels | None = None
        self._room = _CONVERSATIONS_CHARS
        self.conversations: dict[Hashable, tuple[str, Talk]] = {}

    def anchor(self, cases: doc.Cases) -> str:
        return self._anchors.setdefault(cases, f"cases-{len(self._anchors) + 1}")

    def read(self, cases: doc.Cases, most: int) -> list[ShownCase]:
        self._labels = self._labels or OutputLabels(cases.view)
        return read_cases(cases, most, self._labels)

    def talk(self, talk: Talk) -> str:
        """Its anchor. Empty where the page has no room."""
        if (identity := talk.identity) not in self.conversations:
            if self._room <= 0:
                return ""
            self._room -= sum(min(len(step.whole), _STEP_CHARS) + 200 for step in talk.steps)
            self.conversations[identity] = f"talk-{len(self.conversations) + 1}", talk
        return self.conversations[identity][0]

    def drawers(self) -> list[tuple[str, doc.Cases, list[ShownCase]]]:
        drawers = [
            (anchor, cases, self.read(cases, _MINOR_CASES if cases.is_minor else _CASES))
            for cases, anchor in self._anchors.items()
        ]
        # Every list's first case has room before any list's second, and so it is with their talks.
        cases = filter(None, chain.from_iterable(zip_longest(*(each for _, _, each in drawers))))
        for talk in chain.from_iterable(zip_longest(*(case.talks for case in cases))):
            if talk:
                self.talk(talk)
        return drawers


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


def _scale_of(differences: Iterable[Paired]) -> Scale:
    return Scale.around([0, *(n for each in differences for n in (each.delta, *each.ci95))])


def _series_scale(series: doc.Series, has_intervals: bool) -> Scale:
    tops = (each.ci95[1] if has_intervals and each.ci95 else each.share for each in series.points)
    return Scale.around([0, 0.01, *filter(None, tops)])


@dataclass(frozen=True)
class _Point:
    given: doc.ChartPoint
    x: float
    y: float | None  # from the top; None where nothing was measured
    passes: tuple[float, float] | None  # how far its passes' means reach
    is_labelled: bool


@dataclass(frozen=True)
class Chart:
    scale: Scale
    points: list[_Point]
    steps: list[tuple[float, float, float, float]]  # the line of the best so far


def score_chart(given: Sequence[doc.ChartPoint]) -> Chart | None:
    if len(given) < 2 or all(each.score is None for each in given):
        return None
    values = (n for each in given for n in (each.score, each.best_before, *each.pass_means))
    scale = Scale.around(value for value in values if value is not None)
    every = math.ceil(len(given) / _LABELS_AT_MOST)

    def height(score: float) -> float:
        return round(100 - scale.at(score), 2)

    points = []
    for index, each in enumerate(given):
        heights = [height(mean) for mean in each.pass_means]
        points.append(
            _Point(
                given=each,
                x=round(100 * (index + 0.5) / len(given), 2),
                y=None if each.score is None else height(each.score),
                passes=(min(heights), max(heights)) if heights else None,
                is_labelled=index % every == 0,
            )
        )
    steps = []
    for last, point in pairwise(points):
        was = last.given.score if last.given.is_kept else last.given.best_before
        if was is None or point.given.best_before is None:
            continue
        start, best = last.x, height(point.given.best_before)
        if point.given.starts_over:
            start = round((last.x + point.x) / 2, 2)
            steps.append((last.x, height(was), start, height(was)))
        steps.append((start, best, point.x, best))
        if point.given.is_kept and point.y is not None:
            steps.append((point.x, best, point.x, point.y))
    return Chart(scale, points, steps)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "text": escaping.visible,
        "first_lines": escaping.first_lines,
        "shown": partial(doc.blocks_for, "html"),
        "spans": doc.spans_of,
        "counted": counted,
        "count": "{:,}".format,
        "evidence": format_difference,
        "difference": signed_difference,
        "score": format_number,
        "short_score": short_score,
        "tick": lambda tick: f"{tick:.12f}".rstrip("0").rstrip("."),
        "drawn": _MARKDOWN_IN_CASES.render,
        "in_brief": in_brief,
        "laid_out": laid_out,
        "tool_errors": tool_errors,
        "users_words": users_words,
    }
    templates.tests["a"] = lambda value, name: isinstance(value, getattr(doc, name))
    charts = {"scale_of": _scale_of, "score_chart": score_chart, "series_scale": _series_scale}
    templates.globals |= _LIMITS | charts
    return templates
