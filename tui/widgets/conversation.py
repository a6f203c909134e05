"""One conversation: its outcome, which stays in sight, above its messages."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice

from rich.segment import Segment
from textual import events
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.geometry import Size
from textual.strip import Strip
from textual.style import Style
from textual.widget import Widget

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.steps import Step, in_brief, laid_out, step_at, steps_of
from llmobs_tui.engine.core.values import counted
from llmobs_tui.tui.dialogs.common import Ask, Pager
from llmobs_tui.tui.text.content import BAD, KEY, MUTED, TALL, fit, joined, line, wrapped
from llmobs_tui.tui.text.markup import FOUND, highlighted, markdown_rows
from llmobs_tui.tui.text.panel import copy, key, set_title, toast
from llmobs_tui.tui.text.printable import printable

ROLE_WIDTH = 7
Place = tuple[int, int]  # a step, and a row of it
_WIDEST_TEXT = 120
_WHEEL_ROWS = 3
_CACHED_ROWS = 1_000
_MOST_DRAWN = 20_000  # characters of one text; the pager has the rest
_TOOL = "$secondary"
_ROLES = {
    "system": ("system", MUTED),
    "user": ("user", "bold $primary"),
    "assistant": ("agent", "bold $accent"),
    "reasoning": ("thinks", MUTED),
    "tool": ("tool", _TOOL),
}


def folds(step: Step) -> bool:
    return step.kind in ("system", "reasoning", "tool")


def role_label(step: Step) -> Content:
    name, style = _ROLES[step.kind]
    if step.is_error:
        name, style = "error", f"bold {BAD}"
    elif step.kind == "assistant" and step.role != "assistant":
        name = step.role
    return fit(line(name, style), ROLE_WIDTH - 1) + " "


def step_rows(step: Step, width: int, *, is_open: bool, words: str = "") -> list[Content]:
    """Wherever `words` stand, they are highlighted."""
    if folds(step) and not is_open:
        return [highlighted(_call_line(step, width), words)]
    if step.kind != "tool":
        if not step.text.strip():
            return [Content.styled("(empty)", MUTED)]
        rows = _text_rows(step.text, width, words, is_markdown=step.kind != "user")
        style = "$primary" if step.kind == "user" else MUTED if folds(step) else ""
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


def _outcome_lines(conversation: Conversation) -> list[Content]:
    """What the source says of it."""
    score = conversation.score
    judged = joined(
        [
            None if score is None else Content.assemble(("score ", MUTED), (f"{score:g}", "bold")),
            line(conversation.reason),
        ]
    )
    lines = [judged]
    if conversation.error is not None:
        lines.insert(0, line(f"✗ Ended in an error: {conversation.error}", f"bold {BAD}"))
    if conversation.expected is not None:
        lines.append(Content.styled("expected ", MUTED) + line(conversation.expected))
    return [each for each in lines if each]


def _call_line(step: Step, width: int) -> Content:
    if step.kind != "tool":
        size = Content.styled(f" {counted(len(step.text), 'character')}", MUTED)
        return fit(line(f"▸ {step.text[:1000]}", MUTED), width - size.cell_length) + size
    name = line(f"▸ {step.tool}", f"bold {BAD}" if step.is_error else _TOOL)
    arguments = line(in_brief(step.arguments))
    result = line(in_brief(_result(step), step.arguments) or "{}", BAD if step.is_error else MUTED)
    # Each gets what the other leaves. Of a failed call, the error matters most.
    room = width - name.cell_length - 5
    share = max(room // 5 if step.is_error else room * 3 // 5, room - result.cell_length, 1)
    arguments = arguments.truncate(share, ellipsis=True)
    return fit(Content.assemble(name, ("(", MUTED), arguments, (") → ", MUTED), result), width)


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


class Transcript(Widget, can_focus=True):
    """Scrolls from a place among the steps, so only those in sight are ever laid out."""

    HELP = """The messages in order, each after its place, counted from 0. A tool call is one line
    with its result. It opens to the whole, as do the system prompt and the agent's reasoning."""
    ALLOW_SELECT = False
    BINDINGS = [
        key("up,k", "step(-1)", "up", "Go up a message, or up through a long one.", show=False),
        key("down,j", "step(1)", "down", "Go down a message, or through a long one.", show=False),
        key("pageup", "page(-1)", "page up", "Go up a page.", show=False),
        key("pagedown,space", "page(1)", "page down", "Go down a page.", show=False),
        key("home,g", "jump(0)", "first", "Go to the first message.", show=False),
        key("end,G", "jump(-1)", "last", "Go to the last message.", show=False),
        key("enter", "fold", "open", "Open or fold this tool call or prompt.", show=False),
        key("e", "next_error", "error", "Go to the next tool call that failed."),
        key("t", "fold_tools", "open tools", "Open every tool call, or fold them.", show=False),
        key("slash", "find", "find", "Search this conversation.", show=False),
        key("n", "next_match(1)", "next match", "Go to the next match."),
        key("N", "next_match(-1)", "previous match", "Go to the match before.", show=False),
        key("colon", "ask_place", "go to", "Go to a message by its number.", show=False),
        key("o", "open_whole", "whole text", "Open this message as it was logged.", show=False),
        key("y", "copy", "copy", "Copy this message to the clipboard.", show=False),
    ]

    def __init__(self, moved: Callable[[], object]) -> None:
        super().__init__()
        self._moved = moved
        self.steps: Sequence[Step] = ()
        self.cursor = 0
        self.words = ""  # what is searched for
        self._wrong: int | None = None
        self._empty = Content()
        self._top: Place = (0, 0)
        self._opened: set[int] = set()
        self._laid_out: dict[tuple[int, bool, int], list[Content]] = {}
        self._drawn: dict[Hashable, Strip] = {}
        self._in_sight: list[Place] | None = None
        self._sight_size = Size()
        self._wanted: Callable[[], object] | None = None  # a landing that waits for a size

    @property
    def current(self) -> Step | None:
        return self.steps[self.cursor] if self.steps else None

    def show(self, steps: Sequence[Step], words: str = "", empty: Content | str = "") -> None:
        self.steps, self.words, self._empty = steps, words, Content.assemble(empty)
        self.cursor, self._top, self._wrong, self._wanted = 0, (0, 0), None, None
        self._opened.clear()
        self._laid_out.clear()
        self._drawn.clear()
        if words and any(step.has(words) for step in steps):
            self._land(lambda: self._go_to_match(1, start=self._past_prompt(0)))
        self._repaint()
        self.refresh_bindings()

    def mark_wrong(self, message: int | None) -> None:
        self._wrong = None if message is None else step_at(self.steps, message)
        self.refresh()

    def go_to_message(self, message: int) -> None:
        if (index := step_at(self.steps, message)) is not None:
            self.cursor = index
            self._land(lambda: self._go_to(index, context=3))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "next_match":
            return bool(self.words and self.steps)
        if action == "next_error":
            return any(step.is_error for step in self.steps)
        return bool(self.steps)

    def action_step(self, direction: int) -> None:
        edge = len(self._rows(self.cursor)) - 1 if direction > 0 else 0
        seen = [row for index, row in self._places() if index == self.cursor]
        if seen and edge not in seen:
            hidden = edge - seen[-1] if direction > 0 else seen[0]
            self._scroll(direction * min(hidden, self._height // 2 + 1))
        elif 0 <= self.cursor + direction < len(self.steps):
            self._go_to(self.cursor + direction, from_below=direction < 0)

    def action_page(self, direction: int) -> None:
        top, last_read = self._top, self._places()[-1][0]
        self._scroll(direction * max(self._height - 2, 1))
        if self._top == top:
            self.action_jump(-1 if direction > 0 else 0)
        elif direction > 0:
            # The last page moves by less than a whole one, and the cursor shows where to read on.
            self.cursor = last_read
            self._repaint()

    def action_jump(self, index: int) -> None:
        self._go_to(len(self.steps) - 1 if index < 0 else index, from_below=index < 0)

    def action_fold(self) -> None:
        if folds(self.steps[self.cursor]):
            self._opened ^= {self.cursor}
            self._go_to(self.cursor)

    def action_fold_tools(self) -> None:
        tools = {index for index, step in enumerate(self.steps) if step.kind == "tool"}
        self._opened = self._opened - tools if tools <= self._opened else self._opened | tools
        self._go_to(self.cursor)

    def action_next_error(self) -> None:
        index = next(i for i in self._cycle(self.cursor + 1, 1) if self.steps[i].is_error)
        self._opened.add(index)
        self._go_to(index, context=3)

    def action_find(self) -> None:
        def find(words: str | None) -> None:
            if words:
                self.words = words
                self._laid_out.clear()
                self._drawn.clear()
                self._go_to_match(1, start=self._past_prompt(self.cursor))
                self.refresh_bindings()

        self.app.push_screen(Ask("Search this conversation", "", self.words), find)

    def action_ask_place(self) -> None:
        def go(typed: str | None) -> None:
            if typed and typed.isdecimal() and step_at(self.steps, int(typed)) is not None:
                self.go_to_message(int(typed))
            elif typed:
                toast(self, f"There is no message {typed}.", is_error=True)

        self.app.push_screen(Ask("Go to message", ""), go)

    def action_next_match(self, direction: int) -> None:
        seen = [row for index, row in self._places() if index == self.cursor] or [0]
        rows = self._matching_rows(self.cursor)
        ahead = [r for r in rows if (r > seen[-1] if direction > 0 else r < seen[0])]
        if ahead:
            self._show_row((self.cursor, ahead[0 if direction > 0 else -1]))
        else:
            self._go_to_match(direction, start=self.cursor + direction)

    def action_open_whole(self) -> None:
        step = self.steps[self.cursor]
        self.app.push_screen(Pager(f"Message {step.message}", step.whole))

    def action_copy(self) -> None:
        copy(self, self.steps[self.cursor].whole)

    def on_click(self, event: events.Click) -> None:
        if event.y < len(places := self._places()):
            self.cursor = places[event.y][0]
            if places[event.y][1] == 0:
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
        elif self.steps and all(index != self.cursor for index, _ in self._places()):
            self._go_to(self.cursor)
        self._repaint()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._drawn.clear()

    def render_line(self, y: int) -> Strip:
        if not self.steps:
            rows = [Content(), *wrapped(self._empty, self.size.width - 2, "  ")]
            return self._strip(rows[y] if y < len(rows) else Content())
        if y >= len(places := self._places()):
            return self._strip(Content())
        index, row = places[y]
        is_named = row == 0 or y == 0
        state = (index in self._opened, index == self.cursor, index == self._wrong)
        drawn_as = (index, row, is_named, state, self.size.width)
        if (strip := self._drawn.get(drawn_as)) is None:
            if len(self._drawn) > _CACHED_ROWS:
                self._drawn.clear()
            strip = self._drawn[drawn_as] = self._strip(self._line(index, row, is_named))
        return strip

    @property
    def is_at_end(self) -> bool:
        return len(list(islice(self._onwards(self._top), self._height + 1))) <= self._height

    @property
    def _height(self) -> int:
        return max(self.size.height, 1)

    @property
    def _digits(self) -> int:
        return max(len(str(self.steps[-1].message)), 2)

    def _strip(self, text: Content) -> Strip:
        # The row is wrapped already and has no links, so Textual's slower general way is spared.
        base = self.visual_style
        pieces = text.render(base, end="", parse_style=_parsed)
        strip = Strip(Segment(piece, style.rich_style) for piece, style in pieces)
        return strip.adjust_cell_length(self.size.width, base.rich_style)

    def _line(self, index: int, row: int, is_named: bool) -> Content:
        step, rows = self.steps[index], self._rows(index)
        if row == len(rows) - 1 and self._has_gap(index):
            return Content()
        lead = Content(" " * (self._digits + 1 + ROLE_WIDTH))
        if is_named:
            lead = Content.styled(f"{step.message:>{self._digits}} ", MUTED) + role_label(step)
        if index == self._wrong:
            lead = Content.styled(lead.plain[:-2] + "✗", f"bold $background on {BAD}") + " "
        return Content.assemble(("▌" if index == self.cursor else " ", KEY), lead, rows[row])

    def _has_gap(self, index: int) -> bool:
        """A blank row stands before each of the user's turns."""
        return index + 1 < len(self.steps) and self.steps[index + 1].kind == "user"

    def _rows(self, index: int) -> list[Content]:
        width = max(self.size.width - self._digits - ROLE_WIDTH - 3, 12)
        is_open = index in self._opened
        if (rows := self._laid_out.get((index, is_open, width))) is None:
            step = self.steps[index]
            room = width if step.kind == "tool" else min(width, _WIDEST_TEXT)
            rows = step_rows(step, room, is_open=is_open, words=self.words)
            if self._has_gap(index):
                rows.append(Content())
            self._laid_out[index, is_open, width] = rows
        return rows

    def _onwards(self, place: Place) -> Iterator[Place]:
        first, start = place
        for index in range(first, len(self.steps)):
            count = len(self._rows(index))
            # Folding or a wider screen may have shortened the step since.
            yield from ((index, r) for r in range(min(start, count - 1), count))
            start = 0

    def _above(self, place: Place, rows: int) -> Place:
        index, row = place[0], place[1] - rows
        while row < 0 and index > 0:
            index -= 1
            row += len(self._rows(index))
        return index, max(row, 0)

    def _places(self) -> list[Place]:
        if self._in_sight is None or self._sight_size != self.size:
            self._sight_size = self.size
            self._in_sight = list(islice(self._onwards(self._top), self._height))
        return self._in_sight

    def _set_top(self, place: Place) -> None:
        """No further down than fills the screen."""
        self._top, self._in_sight = place, None
        if len(places := self._places()) < self._height:
            self._top = self._above(places[-1], self._height - 1)
        self._repaint()

    def _scroll(self, rows: int) -> None:
        if not self.steps:
            return
        if rows < 0:
            self._set_top(self._above(self._top, -rows))
        else:
            self._set_top(list(islice(self._onwards(self._top), rows + 1))[-1])
        places = self._places()
        self.cursor = max(places[0][0], min(self.cursor, places[-1][0]))
        self._repaint()

    def _go_to(self, index: int, *, from_below: bool = False, context: int = 0) -> None:
        """Shows the whole step if it fits, with `context` rows of what led up to it."""
        self.cursor, self._in_sight = index, None
        first, last = (index, 0), (index, len(self._rows(index)) - 1)
        lowest = self._above(last, self._height - 1)
        if lowest > first:
            self._set_top(lowest if from_below else self._above(first, context))
        else:
            self._set_top(max(lowest, min(self._top, self._above(first, context))))

    def _show_row(self, place: Place) -> None:
        if place not in self._places():
            self._set_top(self._above(place, self._height // 3))

    def _land(self, go: Callable[[], object]) -> None:
        if self.size.height:
            go()
        else:
            self._wanted = go

    def _cycle(self, start: int, direction: int) -> Iterator[int]:
        return ((start + direction * n) % len(self.steps) for n in range(len(self.steps)))

    def _past_prompt(self, index: int) -> int:
        """A system prompt has most of the domain's words, so a folded one is searched last."""
        is_folded_prompt = self.steps[index].kind == "system" and index not in self._opened
        return index + 1 if is_folded_prompt else index

    def _matching_rows(self, index: int) -> list[int]:
        rows = enumerate(self._rows(index))
        return [at for at, row in rows if any(span.style == FOUND for span in row.spans)]

    def _go_to_match(self, direction: int, start: int) -> None:
        found = (i for i in self._cycle(start, direction) if self.steps[i].has(self.words))
        if (index := next(found, None)) is None:
            toast(self, f'"{self.words}" is not in these messages.')
            return
        if not self._matching_rows(index):
            self._opened.add(index)
        self._go_to(index, context=3)
        if rows := self._matching_rows(index):
            self._show_row((index, rows[0 if direction > 0 else -1]))

    def _repaint(self) -> None:
        self._in_sight = None
        self.refresh()
        self._moved()


def _parsed(style: str | Style) -> Style:
    return Style.parse(style) if isinstance(style, str) else style


class _Outcome(Widget):
    """Each line wraps to a few rows at most, so that the messages keep their room."""

    lines: Sequence[Content] = ()

    def show(self, lines: Sequence[Content]) -> None:
        self.lines = lines
        self.display = bool(lines)
        self.on_resize()
        self.refresh()

    def on_resize(self) -> None:
        # Setting the same height again lays nothing out.
        self.styles.height = max(len(self._rows()), 1)

    def render(self) -> Content:
        return Content("\n").join(self._rows())

    def _rows(self) -> list[Content]:
        width, most = self.size.width or 76, 4 if self.app.size.height >= TALL else 2
        shown = []
        for each in self.lines:
            rows = wrapped(each, width)
            if len(rows) > most:
                rows[most - 1 :] = [fit(Content(" ").join(rows[most - 1 :]), width)]
            shown += rows
        return shown


class ConversationView(Vertical):
    ALLOW_MAXIMIZE = True

    def __init__(self) -> None:
        super().__init__(classes="panel")
        self.conversation: Conversation | None = None
        self.transcript = Transcript(self._update_title)
        self._outcome = _Outcome(classes="outcome")
        self._title = Content()

    def compose(self) -> ComposeResult:
        yield self._outcome
        yield self.transcript

    def show(
        self,
        conversation: Conversation,
        *,
        title: Content | None = None,
        message: int | None = None,
        words: str = "",
    ) -> None:
        """Lands on the place `message`, or else on the first match of `words`."""
        self.conversation, self._title = conversation, title or line(conversation.id)
        self.annotate([])
        self.transcript.show(steps_of(conversation), words, "It has no messages.")
        if message is not None:
            self.transcript.go_to_message(message)

    def show_nothing(self, why: Content | str) -> None:
        self.conversation, self._title = None, Content()
        self._outcome.show([])
        self.transcript.show((), empty=why)

    def annotate(self, lines: Sequence[Content]) -> None:
        """Puts lines of the screen's own, such as a label, under the outcome."""
        if self.conversation:
            self._outcome.show([*_outcome_lines(self.conversation), *lines])

    def _update_title(self) -> None:
        transcript, about = self.transcript, []
        if errors := sum(step.is_error for step in transcript.steps):
            about.append(Content.styled(counted(errors, "tool error"), BAD))
        if self.conversation and (step := transcript.current):
            last = len(self.conversation.messages) - 1
            about.append(Content(f"message {step.message} of 0–{last}"))
            about.append(Content("end") if transcript.is_at_end else Content.styled("more ↓", KEY))
        set_title(self, self._title, joined(about))
