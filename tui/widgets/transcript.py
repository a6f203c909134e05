"""The messages of a conversation, or of two side by side, with the keys to read them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice, takewhile

from rich.segment import Segment
from textual import events
from textual.content import Content
from textual.geometry import Size
from textual.strip import Strip
from textual.style import Style
from textual.widget import Widget

from llmobs_tui.engine.core.steps import Step, step_at
from llmobs_tui.tui.dialogs.common import Ask, Pager
from llmobs_tui.tui.text.content import wrapped
from llmobs_tui.tui.text.markup import FOUND
from llmobs_tui.tui.text.panel import copy, key, toast
from llmobs_tui.tui.widgets.step_rows import Pair, Place, Sheet

_WHEEL_ROWS = 3
_CACHED_ROWS = 1_000


class Transcript(Widget, can_focus=True):
    """Scrolls from a place among the steps, so only those in sight are ever laid out."""

    HELP = """The messages in order, each after its place, counted from 0. A tool call is one line
    with its result. It opens to the whole, as do the system prompt, the tools' definitions, the
    agent's reasoning and what is unread in the log. In a re-run, a model wrote each simulated turn
    and invented result. A recorded result is the log's, and a function's is your own code's.
    ▲ names what of the log was not understood, or can be read in two ways."""
    ALLOW_SELECT = False
    BINDINGS = [
        key("up,k", "step(-1)", "up", "Go up a message, or up through a long one.", show=False),
        key("down,j", "step(1)", "down", "Go down a message, or through a long one.", show=False),
        key("pageup", "page(-1)", "page up", "Go up a page.", show=False),
        key("pagedown,space", "page(1)", "page down", "Go down a page.", show=False),
        key("home,g", "jump(0)", "first", "Go to the first message.", show=False),
        key("end,G", "jump(-1)", "last", "Go to the last message.", show=False),
        key(
            "tab,shift+tab", "cross", "other side", "Move the cursor to the other side.", show=False
        ),
        key("enter", "fold", "open", "Open or fold this tool call or prompt.", show=False),
        key("e", "next_error", "error", "Go to the next tool call that failed."),
        key("t", "fold_tools", "open tools", "Open every tool call, or fold them.", show=False),
        key("slash", "find", "find", "Search this conversation.", show=False),
        key("greater_than_sign", "next_match(1)", "next match", "Go to the next match."),
        key(
            "less_than_sign",
            "next_match(-1)",
            "previous match",
            "Go to the match before.",
            show=False,
        ),
        key("colon", "ask_place", "go to", "Go to a message by its number.", show=False),
        key("o", "open_whole", "whole text", "Open this message as it was logged.", show=False),
        key("y", "copy", "copy", "Copy this message to the clipboard.", show=False),
    ]

    def __init__(self, moved: Callable[[], object]) -> None:
        super().__init__()
        self._moved = moved
        self._sheet = Sheet()
        self._cursor = self._side = 0
        self._was_on_own_side = True
        self._wrong: int | None = None
        self._empty = Content()
        self._top: Place = (0, 0)
        self._drawn: dict[Hashable, Strip] = {}
        self._in_sight: list[Place] | None = None
        self._sight_size = Size()
        self._wanted: Callable[[], object] | None = None  # a landing that waits for a size

    @property
    def sheet(self) -> Sheet:
        self._sheet.lay_out(self.size.width, self._sheet.words)
        return self._sheet

    @property
    def steps(self) -> Sequence[Step]:
        """Of both sides."""
        return self._sheet.steps

    @property
    def lane(self) -> list[Step]:
        """The steps of the side that has the cursor."""
        return [self.steps[index] for index in self._sheet.lane(self._side)]

    @property
    def words(self) -> str:
        return self._sheet.words

    @property
    def current(self) -> Step | None:
        return self.steps[self._cursor] if self.steps else None

    @property
    def is_pair(self) -> bool:
        return self._sheet.pair is not None

    @property
    def is_on_own_side(self) -> bool:
        return not self.steps or self._sheet.side_of(self._cursor) in (None, self._sheet.own)

    def show(
        self, shown: Sequence[Step] | Pair, words: str = "", empty: Content | str = ""
    ) -> None:
        """Lands on the first match of `words`, or else where a pair parts."""
        self._sheet, self._empty = Sheet(shown, words), Content.assemble(empty)
        self._cursor, self._side = 0, self._sheet.own
        self._top, self._wrong, self._wanted = (0, 0), None, None
        self._drawn.clear()
        if words and any(step.has(words) for step in self.steps):
            self._land(lambda: self._go_to_match(1, start=self._past_prompt(0)))
        elif self._sheet.pair and self._sheet.pair.parting.firsts:
            self._land(self._go_to_parting)
        self._repaint()
        self.refresh_bindings()

    def search_for(self, words: str) -> None:
        """Nothing ends the search."""
        self._sheet.lay_out(self.size.width, words)
        self._drawn.clear()
        if words:
            self._go_to_match(1, start=self._past_prompt(self._cursor))
        self._repaint()
        self.refresh_bindings()

    def mark_wrong(self, message: int | None) -> None:
        self._wrong = None if message is None else self._step_at(message, self._sheet.own)
        self.refresh()

    def go_to_message(self, message: int) -> None:
        if (index := self._step_at(message, self._side)) is not None:
            self._cursor = index
            self._land(lambda: self._go_to(index, context=3))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "next_match":
            return bool(self.words and self.steps)
        if action == "next_error":
            return any(step.is_error for step in self.steps)
        if action == "cross":
            return self.is_pair
        return bool(self.steps)

    def action_step(self, direction: int) -> None:
        sheet, places, cursor = self.sheet, self._places(), self._cursor
        lane = [index for index in sheet.lane(self._side) if not sheet.is_hidden(index)]
        ahead = next((i for i in lane[::direction] if (i - cursor) * direction > 0), None)
        if direction < 0:
            start, stop = sheet.first(cursor), places[0]
        else:
            # What the other side has before the next step is read on the way.
            start = places[-1]
            stop = sheet.end if ahead is None else sheet.above(sheet.first(ahead), 1)
        between = takewhile(lambda place: place < stop, sheet.onwards(start))
        if hidden := len(list(islice(between, self._height // 2 + 1))):
            self._scroll(direction * hidden)
        elif ahead is not None:
            self._go_to(ahead, from_below=direction < 0)

    def action_cross(self) -> None:
        sheet, places, self._side = self.sheet, self._places(), 1 - self._side
        if sheet.side_of(self._cursor) is None:
            self._go_to_parting()
        else:
            start = max(sheet.first(self._cursor), places[0])
            across = [sheet.step_by(place, self._side) for place in places if place >= start]
            self._cursor = next(filter(self._is_in_sight, across), sheet.step_by(start, self._side))
            self._repaint()

    def action_page(self, direction: int) -> None:
        top, last_read = self._top, self.sheet.step_by(self._places()[-1], self._side)
        self._scroll(direction * max(self._height - 2, 1))
        if self._top == top:
            self.action_jump(-1 if direction > 0 else 0)
        elif direction > 0:
            # The last page moves by less than a whole one, and the cursor shows where to read on.
            self._cursor = last_read
            self._repaint()

    def action_jump(self, index: int) -> None:
        self._go_to(self._sheet.lane(self._side)[index], from_below=index < 0)

    def action_fold(self) -> None:
        if self.steps[self._cursor].is_folded:
            self._sheet.set_opened(self._sheet.opened ^ {self._cursor})
            self._go_to(self._cursor)

    def action_fold_tools(self) -> None:
        tools = {index for index, step in enumerate(self.steps) if step.kind == "tool"}
        opened = self._sheet.opened
        self._sheet.set_opened(opened - tools if tools <= opened else opened | tools)
        self._go_to(self._cursor)

    def action_next_error(self) -> None:
        index = next(i for i in self._cycle(self._cursor + 1, 1) if self.steps[i].is_error)
        self._sheet.set_opened(self._sheet.opened | {index})
        self._go_to(index, context=3)

    def action_find(self) -> None:
        def find(words: str | None) -> None:
            if words:
                self.search_for(words)

        self.app.push_screen(Ask("Search this conversation", "", self.words), find)

    def action_ask_place(self) -> None:
        def go(typed: str | None) -> None:
            if typed and typed.isdecimal() and step_at(self.lane, int(typed)) is not None:
                self.go_to_message(int(typed))
            elif typed:
                toast(self, f"There is no message {typed}.", is_error=True)

        self.app.push_screen(Ask("Go to message", ""), go)

    def action_next_match(self, direction: int) -> None:
        places, matches = self._places(), self._matches(self._cursor)
        ahead = [at for at in matches if (at > places[-1] if direction > 0 else at < places[0])]
        if ahead:
            self._show_row(ahead[0 if direction > 0 else -1])
        else:
            self._go_to_match(direction, start=self._cursor + direction)

    def action_open_whole(self) -> None:
        step = self.steps[self._cursor]
        title = step.kind.capitalize() if step.message is None else f"Message {step.message}"
        if step.kind == "shared":
            self.action_fold()
        else:
            self.app.push_screen(Pager(title, step.whole))

    def action_copy(self) -> None:
        copy(self, self.steps[self._cursor].whole)

    def on_click(self, event: events.Click) -> None:
        if self.steps and (place := self._place_at(event.y)):
            cells = self.sheet.cells(place)
            if cells and (cell := cells[-1 if event.x > self.size.width // 2 else 0]):
                self._put_cursor(cell[0])
                if cell[1] <= self._sheet.first_text_row(cell[0]):
                    self.action_fold()
                self._repaint()

    def on_mouse_scroll_down(self) -> None:
        self._scroll(_WHEEL_ROWS)

    def on_mouse_scroll_up(self) -> None:
        self._scroll(-_WHEEL_ROWS)

    def on_resize(self) -> None:
        self._in_sight = None
        wanted, self._wanted = self._wanted, None
        if wanted:
            wanted()
        elif self.steps and not self._is_in_sight(self._cursor):
            self._go_to(self._cursor)
        self._repaint()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._drawn.clear()

    def render_line(self, y: int) -> Strip:
        if not self.steps:
            rows = [Content(), *wrapped(self._empty, self.size.width - 2, "  ")]
            return self._strip(rows[y] if y < len(rows) else Content())
        if (place := self._place_at(y)) is None:
            return self._strip(Content())
        sheet, is_top = self.sheet, place == self._places()[0]
        marked = {cell[0] for cell in sheet.cells(place) if cell} & {self._cursor}
        drawn_as = (place, is_top, sheet.opened, *marked, str(self._wrong), self.size.width)
        if (strip := self._drawn.get(drawn_as)) is None:
            if len(self._drawn) > _CACHED_ROWS:
                self._drawn.clear()
            text = sheet.draw(place, is_top=is_top, cursor=self._cursor, wrong=self._wrong)
            strip = self._drawn[drawn_as] = self._strip(text)
        return strip

    @property
    def is_at_end(self) -> bool:
        return len(list(islice(self.sheet.onwards(self._top), self._height + 1))) <= self._height

    @property
    def _height(self) -> int:
        """Less a row for the headings of a pair, which stay in sight."""
        return max(self.size.height - bool(self._sheet.pair), 1)

    def _place_at(self, y: int) -> Place | None:
        places, headings = self._places(), self._sheet.headings
        if headings and headings < places[0]:
            places = [headings, *places]
        elif headings and y == len(places):
            places = list(islice(self.sheet.onwards(self._top), y + 1))
        return places[y] if y < len(places) else None

    def _strip(self, text: Content) -> Strip:
        # The row is wrapped already and has no links, so Textual's slower general way is spared.
        base = self.visual_style
        pieces = text.render(base, end="", parse_style=_parsed)
        strip = Strip(Segment(piece, style.rich_style) for piece, style in pieces)
        return strip.adjust_cell_length(self.size.width, base.rich_style)

    def _step_at(self, message: int, side: int) -> int | None:
        lane = self._sheet.lane(side)
        found = step_at([self.steps[index] for index in lane], message)
        return None if found is None else lane[found]

    def _put_cursor(self, index: int) -> None:
        side = self._sheet.side_of(index)
        self._cursor, self._side = index, self._side if side is None else side

    def _is_in_sight(self, index: int) -> bool:
        cells = (cell for place in self._places() for cell in self.sheet.cells(place))
        return any(cell and cell[0] == index for cell in cells)

    def _places(self) -> list[Place]:
        if self._in_sight is None or self._sight_size != self.size:
            self._sight_size = self.size
            self._in_sight = list(islice(self.sheet.onwards(self._top), self._height))
        return self._in_sight

    def _set_top(self, place: Place) -> None:
        """No further down than fills the screen."""
        self._top, self._in_sight = place, None
        if len(places := self._places()) < self._height:
            self._top = self.sheet.above(places[-1], self._height - 1)
        self._repaint()

    def _scroll(self, rows: int) -> None:
        if not self.steps:
            return
        sheet = self.sheet
        self._set_top(sheet.above(self._top, -rows) if rows < 0 else sheet.below(self._top, rows))
        first, last = (sheet.step_by(self._places()[end], self._side) for end in (0, -1))
        self._cursor = max(first, min(self._cursor, last))
        self._repaint()

    def _go_to(self, index: int, *, from_below: bool = False, context: int = 0) -> None:
        """Shows the whole step if it fits, with `context` rows of what led up to it."""
        sheet, self._in_sight = self.sheet, None
        sheet.reveal(index)
        self._put_cursor(index)
        first, lowest = sheet.first(index), sheet.above(sheet.last(index), self._height - 1)
        if lowest > first:
            self._set_top(lowest if from_below else sheet.above(first, context))
        else:
            self._set_top(max(lowest, min(self._top, sheet.above(first, context))))

    def _go_to_parting(self) -> None:
        sheet = self.sheet
        assert sheet.headings is not None
        lane = sheet.lane(self._side)
        self._put_cursor(next((i for i in lane if sheet.side_of(i) is not None), lane[-1]))
        self._set_top(sheet.above(sheet.headings, self._height // 3 + 1))
        if not self._is_in_sight(self._cursor):
            self._cursor = sheet.step_by(sheet.headings, self._side)

    def _show_row(self, place: Place) -> None:
        if place not in self._places():
            self._set_top(self.sheet.above(place, self._height // 3))

    def _land(self, go: Callable[[], object]) -> None:
        if self.size.height:
            go()
        else:
            self._wanted = go

    def _cycle(self, start: int, direction: int) -> Iterator[int]:
        return ((start + direction * n) % len(self.steps) for n in range(len(self.steps)))

    def _past_prompt(self, index: int) -> int:
        """A system prompt has most of the domain's words, so a folded one is searched last."""
        later = (i for i in range(index, len(self.steps)) if self.steps[i].kind != "shared")
        opened = self._sheet.opened
        return next((i for i in later if i in opened or not self.steps[i].is_prompt), index)

    def _matches(self, index: int) -> list[Place]:
        block, first = self.sheet.first(index)
        rows = enumerate(self.sheet.rows(index), first)
        return [(block, at) for at, row in rows if any(span.style == FOUND for span in row.spans)]

    def _go_to_match(self, direction: int, start: int) -> None:
        found = (i for i in self._cycle(start, direction) if self.steps[i].has(self.words))
        if (index := next(found, None)) is None:
            toast(self, f'"{self.words}" is not in these messages.')
            return
        self._sheet.reveal(index)
        if not self._matches(index):
            self._sheet.set_opened(self._sheet.opened | {index})
        self._go_to(index, context=3)
        if matches := self._matches(index):
            self._show_row(matches[0 if direction > 0 else -1])

    def _repaint(self) -> None:
        self._in_sight = None
        self.refresh()
        self._moved()
        if self._was_on_own_side != self.is_on_own_side:  # only there can a message be marked
            self._was_on_own_side = self.is_on_own_side
            self.refresh_bindings()


def _parsed(style: str | Style) -> Style:
    return Style.parse(style) if isinstance(style, str) else style
