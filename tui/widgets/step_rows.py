"""The steps of one conversation, or of two side by side, as rows of text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

from textual.content import Content

from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.steps import Step, in_brief, laid_out, users_words
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.reports.conversations import Parting
from llmobs_tui.tui.text.content import BAD, KEY, MUTED, RULE, WARN, fit, line, wrapped
from llmobs_tui.tui.text.markup import highlighted, markdown_rows
from llmobs_tui.tui.text.printable import printable

Place: TypeAlias = tuple[int, int]  # a block, and a row of it
Cell: TypeAlias = tuple[int, int]  # a step, and a row of it
ROLE_WIDTH = 7
_NARROW = 60  # in a column of fewer cells, the role stands above the text
_ROOM_FOR_BOTH = 20  # a call's arguments and its result
_WIDEST_TEXT = 120
_MOST_DRAWN = 20_000  # characters of one text; the pager has the rest
_TOOL = "$secondary"
_RULE = Content.styled(" │", RULE)
_ROLES = {
    "system": ("system", MUTED),
    "user": ("user", "bold $primary"),
    "assistant": ("agent", "bold $accent"),
    "reasoning": ("thinks", MUTED),
    "tool": ("tool", _TOOL),
    "unread": ("unread", f"bold {WARN}"),
    "scenario": ("scenario", MUTED),
    "tools": ("tools", MUTED),
    "shared": ("", MUTED),
    "stopped": ("stop", f"bold {WARN}"),
    "end": ("end", MUTED),
}
_TEXT_STYLES = {"user": "$primary", "assistant": "", "stopped": WARN}


def _role(step: Step) -> Content:
    name, style = _ROLES[step.kind]
    if step.is_error:
        name, style = "error", f"bold {BAD}"
    elif step.kind == "assistant" and step.role != "assistant":
        name = step.role
    return line(name, style)


def _origin(step: Step) -> Content:
    real = f"bold {BAD}" if step.is_error else _TOOL
    return Content.styled(step.origin, f"bold italic {WARN}" if step.is_made_up else real)


def role_label(step: Step, width: int = ROLE_WIDTH) -> Content:
    """An origin takes the place of the role, which the text's own look tells."""
    return fit(_origin(step) or _role(step), width - 1) + " "


def step_rows(step: Step, width: int, *, is_open: bool, words: str = "") -> list[Content]:
    """Wherever `words` stand, they are highlighted."""
    if step.kind == "shared":
        title = Content.styled(f"{'▾' if is_open else '▸'} {step.title} ", KEY)
        return [fit(title + line("" if is_open else step.text, MUTED), width)]
    if step.is_folded and not is_open:
        rows = _call_rows(step, width) if step.kind == "tool" else [_folded_line(step, width)]
        return [highlighted(row, words) for row in rows]
    if step.kind != "tool":
        if not step.text.strip():
            return [Content.styled("(empty)", MUTED)]
        is_markdown = step.kind in ("assistant", "system", "reasoning")
        text = laid_out(step.text) if step.kind == "unread" else step.text
        rows = _text_rows(text, width, words, is_markdown=is_markdown)
        if step.title:
            rows.insert(0, fit(line(f"▾ {step.title}", "italic"), width))
        style = BAD if step.is_error else _TEXT_STYLES.get(step.kind, MUTED)
        return [row.stylize_before(style) for row in rows] if style else rows
    style = BAD if step.is_error else _TOOL
    name = highlighted(line(f"▾ {step.tool}", f"bold {style}"), words)
    given = _text_rows(laid_out(step.arguments), width - 2, words) if step.arguments else []
    arguments = [row.pad_left(2) for row in given]
    first, *rest = (
        row.stylize_before(BAD if step.is_error else MUTED)
        for row in _text_rows(laid_out(_result(step)), width - 2, words)
    )
    result = [Content.styled("→ ", style) + first, *(row.pad_left(2) for row in rest)]
    # Long arguments would push an error out of sight.
    return [name, *result, *arguments] if step.is_error else [name, *arguments, *result]


def _folded_line(step: Step, width: int) -> Content:
    if step.kind == "unread":
        return fit(line(f"▸ {step.title}", WARN) + " " + line(step.text, MUTED), width)
    if step.title:
        return fit(line(f"▸ {step.title}", MUTED), width)
    size = Content.styled(f" {counted(len(step.text), 'character')}", MUTED)
    return fit(line(f"▸ {step.text[:1000]}", MUTED), width - size.cell_length) + size


def _call_rows(step: Step, width: int) -> list[Content]:
    name = line(f"▸ {step.tool}", f"bold {BAD}" if step.is_error else _TOOL)
    arguments = line(in_brief(step.arguments))
    result = line(in_brief(_result(step), step.arguments) or "{}", BAD if step.is_error else MUTED)
    # Each gets what the other leaves. Of a failed call, the error matters most.
    room = width - name.cell_length - 5
    share = max(room // 5 if step.is_error else room * 3 // 5, room - result.cell_length, 1)
    if room < min(_ROOM_FOR_BOTH, arguments.cell_length + result.cell_length):
        arguments = arguments.truncate(max(room + 3, 1), ellipsis=True)
        call = fit(Content.assemble(name, ("(", MUTED), arguments, (")", MUTED)), width)
        error = fit(Content.styled("→ ", MUTED) + result, width)
        return [call, error] if step.is_error else [call]
    arguments = arguments.truncate(share, ellipsis=True)
    return [fit(Content.assemble(name, ("(", MUTED), arguments, (") → ", MUTED), result), width)]


def _set_apart(rows: list[Content], others: list[Content]) -> list[Content]:
    """The rows that the other side lacks are underlined."""
    shared = {row.plain for row in others}
    return [row if row.plain in shared else row.stylize("bold underline", 2) for row in rows]


def _result(step: Step) -> str:
    return "(no result in the log)" if step.result_message is None else step.text or "(empty)"


def _text_rows(text: str, width: int, words: str, *, is_markdown: bool = False) -> list[Content]:
    """Of a huge text, the start, or else the part around the words that were looked for."""
    text, start = redact(text), 0
    if words and (place := text.lower().find(words.lower())) + len(words) > _MOST_DRAWN:
        start = max(place - 500, 0)
    part = printable(text[start : start + _MOST_DRAWN]).expandtabs(4).strip("\n")
    if is_markdown:
        rows = markdown_rows(part, width, words)
    else:
        rows = wrapped(highlighted(Content(part), words), width)
    after = len(text) - start - _MOST_DRAWN
    return [*_left_out(start, width), *rows, *_left_out(after, width)]


def _left_out(count: int, width: int) -> list[Content]:
    if count <= 0:
        return []
    words = f"… {counted(count, 'more character')}. o opens the whole text."
    return wrapped(Content.styled(words, "italic $warning"), width)


@dataclass(frozen=True)
class Pair:
    """Two conversations side by side."""

    parting: Parting
    headings: Sequence[Content]
    own: int  # the side that a label or a mark is about


class Sheet:
    """Rows come in blocks, which are laid out only when they are asked for.

    A block is one step at the full width, or a pair's headings, or one turn of both its sides.
    """

    def __init__(self, shown: Sequence[Step] | Pair = (), words: str = "") -> None:
        self.pair = shown if isinstance(shown, Pair) else None
        self.own = self.pair.own if self.pair else 0
        self.words = words  # what is searched for
        self.opened: frozenset[int] = frozenset()
        self.steps = list(shown.parting.shared if isinstance(shown, Pair) else shown)
        self._folded = range(0)
        if self.pair and (folded := self.pair.parting.folded):
            self.steps.insert(
                0, Step("shared", None, users_words(folded), title=self.pair.parting.about_folded)
            )
            self._folded = range(1, len(folded) + 1)
        self._blocks = [[range(index, index + 1)] for index in range(len(self.steps))]
        self._homes: list[tuple[int, int | None]] = [(at, None) for at in range(len(self.steps))]
        self.headings: Place | None = (len(self._blocks), 0) if self.pair else None
        if self.pair:
            self._blocks.append([])
            for turn in self.pair.parting.turns:
                self._add(turn)
            opens = self.pair.parting.opens
            self.opened = frozenset(index for index, step in enumerate(self.steps) if opens(step))
        numbers = (step.message or 0 for step in self.steps)
        self._digits = max(len(str(max(numbers, default=0))), 2)
        is_long = any(step.origin or step.kind == "scenario" for step in self.steps)
        self._role_width = len("simulated ") if is_long else ROLE_WIDTH
        self.width = 0
        self._rows: dict[tuple[int, bool], list[Content]] = {}
        self._cells: dict[int, list[list[Cell]]] = {}

    def _add(self, turn: Sequence[Sequence[Step]]) -> None:
        columns = []
        for side, steps in enumerate(turn):
            columns.append(range(len(self.steps), len(self.steps) + len(steps)))
            self._homes += [(len(self._blocks), side)] * len(steps)
            self.steps += steps
        self._blocks.append(columns)

    def lay_out(self, width: int, words: str) -> None:
        if (width, words) != (self.width, self.words):
            self.width, self.words = width, words
            self._rows.clear()
            self._cells.clear()

    def set_opened(self, opened: frozenset[int]) -> None:
        self.opened = opened
        self._cells.clear()

    def reveal(self, index: int) -> None:
        if self.is_hidden(index):
            self.set_opened(self.opened | {0})

    def is_hidden(self, index: int) -> bool:
        return index in self._folded and 0 not in self.opened

    def side_of(self, index: int) -> int | None:
        """None for a step at the full width."""
        return self._homes[index][1]

    def lane(self, side: int) -> list[int]:
        """The steps of one conversation."""
        return [index for index, (_, each) in enumerate(self._homes) if each in (None, side)]

    def rows(self, index: int) -> list[Content]:
        is_open = index in self.opened
        if (rows := self._rows.get((index, is_open))) is None:
            step, is_narrow = self.steps[index], self._is_narrow(index)
            lead = 1 if is_narrow else self._digits + self._role_width + 3
            width = max(self._width_of(index) - lead, 12)
            room = width if step.kind == "tool" else min(width, _WIDEST_TEXT)
            rows = step_rows(step, room, is_open=is_open, words=self.words)
            if is_open and self.pair and self.pair.parting.opens(step):
                (other,) = (each for each in self.pair.parting.firsts if each is not step)
                rows = _set_apart(rows, step_rows(other, room, is_open=True))
            self._rows[index, is_open] = rows = [Content(), *rows] if is_narrow else rows
        return rows

    def first_text_row(self, index: int) -> int:
        return int(self._is_narrow(index))

    def first(self, index: int) -> Place:
        block, side = self._homes[index]
        return block, self._columns(block)[side or 0].index((index, 0))

    def last(self, index: int) -> Place:
        """With the blank row that follows a turn."""
        block, row = self.first(index)
        is_last = index == self._blocks[block][self.side_of(index) or 0][-1]
        return block, row + len(self.rows(index)) - 1 + (is_last and self._has_gap(block))

    @property
    def end(self) -> Place:
        return len(self._blocks) - 1, self._height(len(self._blocks) - 1) - 1

    def cells(self, place: Place) -> list[Cell | None]:
        """One for each column. None where that is blank."""
        block, row = place
        return [each[row] if row < len(each) else None for each in self._columns(block)]

    def step_by(self, place: Place, side: int) -> int:
        """The step of this side that stands at the place, or else the nearest above it."""
        block, row = place
        if (columns := self._columns(block)) and (cells := columns[side % len(columns)]):
            return cells[min(row, len(cells) - 1)][0]
        lane = self.lane(side)
        return max((index for index in lane if self._homes[index][0] < block), default=lane[0])

    def onwards(self, place: Place) -> Iterator[Place]:
        first, start = place
        for block in range(first, len(self._blocks)):
            if count := self._height(block):
                # Folding or a wider screen may have shortened the block since.
                yield from ((block, row) for row in range(min(start, count - 1), count))
            start = 0

    def below(self, place: Place, rows: int) -> Place:
        return list(islice(self.onwards(place), rows + 1))[-1]

    def above(self, place: Place, rows: int) -> Place:
        block, row = place[0], place[1] - rows
        while row < 0 and block > 0:
            block -= 1
            row += self._height(block)
        return block, max(row, 0)

    def draw(self, place: Place, *, is_top: bool, cursor: int, wrong: int | None) -> Content:
        if self.pair and place == self.headings:
            left, right = (self._heading(each) for each in self.pair.headings)
            return left + Content.styled("─┬", RULE) + right
        drawn = [
            self._line(*cell, is_top, cursor, wrong) if cell else Content()
            for cell in self.cells(place)
        ]
        if len(drawn) == 1:
            return drawn[0]
        return _RULE.join(fit(each, self._column_width) for each in drawn)

    def _heading(self, text: Content) -> Content:
        width = self._column_width
        title = Content.assemble(("─ ", RULE), text.truncate(width - 3, ellipsis=True), " ")
        return title + Content.styled("─" * (width - title.cell_length), RULE)

    def _line(self, index: int, row: int, is_top: bool, cursor: int, wrong: int | None) -> Content:
        step, bar = self.steps[index], ("▌" if index == cursor else " ", KEY)
        number = "" if step.message is None else str(step.message)
        if self._is_narrow(index):
            if row:
                return Content.assemble(bar, self.rows(index)[row])
            parts = (Content.styled(number, MUTED), _role(step), _origin(step))
            lead = Content(" ").join([each for each in parts if each])
            if index == wrong:
                lead = Content.styled(f"{lead.plain} ✗", f"bold $background on {BAD}")
            return Content.assemble(bar, lead)
        lead = Content(" " * (self._digits + 1 + self._role_width))
        if row == 0 or is_top:
            lead = Content.styled(f"{number:>{self._digits}} ", MUTED)
            lead += role_label(step, self._role_width)
        if index == wrong:
            plain = lead.plain[:-1]
            marked = plain[:-1] + "✗" if plain.endswith(" ") else plain + "✗"
            lead = fit(Content.styled(marked, f"bold $background on {BAD}"), lead.cell_length)
        return Content.assemble(bar, lead, self.rows(index)[row])

    @property
    def _column_width(self) -> int:
        return max((self.width - _RULE.cell_length) // 2, 4)

    def _width_of(self, index: int) -> int:
        return self.width if self.side_of(index) is None else self._column_width

    def _is_narrow(self, index: int) -> bool:
        return self.side_of(index) is not None and self._column_width < _NARROW

    def _columns(self, block: int) -> list[list[Cell]]:
        if (columns := self._cells.get(block)) is None:
            columns = self._cells[block] = [
                [
                    (i, row)
                    for i in column
                    if not self.is_hidden(i)
                    for row in range(len(self.rows(i)))
                ]
                for column in self._blocks[block]
            ]
        return columns

    def _height(self, block: int) -> int:
        rows = max(map(len, self._columns(block)), default=1)
        return rows and rows + self._has_gap(block)

    def _has_gap(self, block: int) -> bool:
        """A blank row stands before each of the user's turns."""
        following = self._blocks[block + 1] if block + 1 < len(self._blocks) else []
        starts = (self.steps[column[0]] for column in following if column)
        return bool(self._blocks[block]) and any(step.kind == "user" for step in starts)
