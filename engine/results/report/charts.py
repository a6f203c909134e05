"""Where things go in the page's charts. Positions are percentages, so the charts fit any width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llmobs_tui.engine.results.report.iterations import Iteration

_TICKS_WANTED = 5
_LABELS_AT_MOST = 12


@dataclass(frozen=True)
class Scale:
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
    scores += [each.best_judged_again for each in iterations if each.best_judged_again is not None]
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
    x, best = points[0].x, None
    for point in points:
        if best is not None and (again := point.iteration.best_judged_again) is not None:
            middle = round((x + point.x) / 2, 2)
            lines.append((x, best, middle, best))
            x, best = middle, round(100 - scale.at(again), 2)
        if best is not None:
            lines.append((x, best, point.x, best))
        x = point.x
        if point.y is not None and point.iteration.row.decision in ("baseline", "kept"):
            if best is not None:
                lines.append((x, best, x, point.y))
            best = point.y
    return lines
