"""A line of steps, drawn with box characters."""

from collections.abc import Callable, Collection

from textual.content import Content

from llmobs_tui.tui.text.content import MUTED, RULE, WARN

Mark = tuple[str, str]  # a character and its style


class Chart:
    """Places are columns from the axis, and heights are values."""

    def __init__(
        self, values: Collection[float], label: Callable[[float], str], width: int, height: int
    ) -> None:
        self._low, self._high, self._height = min(values), max(values), height
        self._labels = {self._row(v): label(v) for v in (*values, self._high, self._low)}
        self.margin = max(map(len, self._labels.values())) + 3
        self.width = width - self.margin
        self._strokes: dict[tuple[int, int], Mark] = {}
        self._marks: dict[tuple[int, int], Mark] = {}

    def mark(self, x: int, value: float, mark: Mark) -> None:
        self._marks[x, self._row(value)] = mark

    def divide(self, x: int) -> None:
        """Between values that do not compare."""
        self._strokes |= {(x, y): ("┊", WARN) for y in range(self._height)}

    def span(self, x: int, low: float, high: float) -> None:
        """An interval."""
        rows = range(self._row(high), self._row(low) + 1)
        self._marks = {(x, y): ("╎", MUTED) for y in rows} | self._marks

    def step(self, start: int, before: float, end: int, after: float) -> None:
        y0, y1, turn = self._row(before), self._row(after), (start + end) // 2
        signs = {(x, y0 if x < turn else y1): "─" for x in range(start, end + 1)}
        signs |= {(turn, y): "│" for y in range(min(y0, y1), max(y0, y1))}
        if y0 != y1:
            signs[turn, y0], signs[turn, y1] = ("╯", "╭") if y1 < y0 else ("╮", "╰")
        self._strokes |= {spot: (sign, "$primary") for spot, sign in signs.items()}

    def above(self, axis: Content) -> Content:
        cells = self._strokes | self._marks
        rows = (
            Content.assemble(
                (f"{self._labels.get(y, ''):>{self.margin - 2}}", MUTED),
                (" ┤" if y in self._labels else " │", RULE),
                *(cells.get((x, y), " ") for x in range(self.width)),
            )
            for y in range(self._height)
        )
        return Content("\n").join([*rows, axis.pad_left(self.margin)])

    def _row(self, value: float) -> int:
        if self._high == self._low:
            return self._height // 2
        return round((self._high - value) / (self._high - self._low) * (self._height - 1))
