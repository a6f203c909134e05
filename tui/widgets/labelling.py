"""Labelling the conversation on show: the keys, and the line for an observation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from textual import events
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.message import Message
from textual.widget import Widget
from textual.widgets import Input

from llmobs_tui.engine.core.errors import MAX_NOTE_CHARS, ExpectedError
from llmobs_tui.engine.core.label import Grade, Label
from llmobs_tui.engine.review.labels import Labeller
from llmobs_tui.tui.text.content import BAD, GOOD, KEY, MUTED, fit, joined, keys, line, stacked
from llmobs_tui.tui.text.panel import Text, key, set_title, toast
from llmobs_tui.tui.text.printable import printable
from llmobs_tui.tui.widgets.conversation import ConversationView

_MARKS = {"pass": ("✓", GOOD), "fail": ("✗", BAD)}
_MOST_OFFERS = 3


def label_mark(label: Label | None) -> Content:
    return Content.styled(*_MARKS[label.label]) if label and label.label else Content(" ")


def label_line(label: Label) -> Content:
    mark, style = _MARKS[label.label or "fail"]
    at = "" if label.message is None else f" at {label.message}"
    about = joined([line(label.author), None if label.random else "not random"], ", ")
    verdict = Content.styled(f"{mark} {label.label}{at}", f"bold {style}")
    return joined([verdict, line(label.observation), about.stylize_before(MUTED)])


class _Line(Input):
    def _on_paste(self, event: events.Paste) -> None:
        # Input would keep only the first line of it.
        event.text = printable(event.text, one_line=True)


class ObservationPrompt(Vertical):
    """One line, above the earlier observations that hold every word typed so far."""

    HELP = """Say what went wrong first, or why it passes, in a sentence that would make sense to
    a colleague. It is about this conversation alone, and changes no judge."""
    BINDINGS = [
        key("down,tab", "offer(1)", "earlier one", "Take the next of the earlier observations."),
        key("up,shift+tab", "offer(-1)", "one before", "Take the one before it.", show=False),
        key("escape", "cancel", "cancel", "Give no label. What you typed is kept for next time."),
    ]

    def __init__(self, done: Callable[[str, bool], object]) -> None:
        """`done` gets the text, and whether to save it."""
        super().__init__()
        self._done = done
        self._line = _Line(
            compact=True,
            select_on_focus=False,
            max_length=MAX_NOTE_CHARS,
        )
        self._list = Text()
        self._earlier: list[str] = []
        self._offers: list[str] = []
        self._typed, self._taken = "", -1
        self.display = False

    def compose(self) -> ComposeResult:
        yield self._line
        yield self._list

    def open(self, label: Label, text: str, earlier: list[str]) -> None:
        is_pass, at = label.label == "pass", label.message
        place = "" if at is None else f" at message {at}"
        set_title(self, "✓ pass" if is_pass else f"✗ fail{place}", keys(("enter", "save")))
        self.set_class(is_pass, "-pass")
        self._line.placeholder = "What is worth noting?" if is_pass else "What went wrong?"
        self.display = True
        self._earlier = [printable(each, one_line=True) for each in earlier]
        self._fill(printable(text, one_line=True))
        self._offer_for(self._line.value)
        self.screen.set_focus(self._line)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "offer" or bool(self._earlier)

    def on_input_changed(self, event: Input.Changed) -> None:
        event.stop()
        self._offer_for(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self._done(event.value.strip(), True)

    def on_descendant_blur(self) -> None:
        # A click elsewhere may change the conversation, and the text must not follow it there.
        if self.display and self.app.app_focus and self.screen.focused is not self._line:
            self.action_cancel()

    def on_resize(self) -> None:
        self._draw()

    def action_cancel(self) -> None:
        self._done(self._line.value, False)

    def action_offer(self, step: int) -> None:
        self._taken = (self._taken + 1 + step) % (len(self._offers) + 1) - 1
        self._fill(self._offers[self._taken] if self._taken >= 0 else self._typed)
        self._draw()

    def _fill(self, text: str) -> None:
        with self._line.prevent(Input.Changed):
            self._line.value = text
        self._line.cursor_position = len(text)

    def _offer_for(self, typed: str) -> None:
        words = typed.lower().split()
        self._typed, self._taken = typed, -1
        self._offers = [
            each
            for each in self._earlier
            if each != typed and all(word in each.lower() for word in words)
        ]
        self._draw()

    def _draw(self) -> None:
        start, width = max(self._taken - _MOST_OFFERS + 1, 0), (self.size.width or 76) - 2
        rows = [
            Content.styled("▸ " if index == self._taken else "  ", KEY)
            + fit(Content.styled(text, MUTED), width)
            for index, text in enumerate(self._offers[start : start + _MOST_OFFERS], start)
        ]
        # A steady height keeps the conversation above from jumping at each letter.
        self._list.styles.height = min(len(self._earlier), _MOST_OFFERS)
        self._list.show(stacked(rows))


class Labelling(Vertical):
    """Wraps `body`, which holds `view`, and gives it the labelling keys.

    The screen calls `sync` after it shows a conversation, and moves on when `Labelled` comes.
    """

    BINDINGS = [
        key("p", "label_pass", "pass", "Pass this conversation, and move on."),
        key("f", "label_fail", "fail", "Fail it, say why in a line, and move on."),
        key("N", "note_pass", "pass with a note", "Pass it, and say why in a line.", show=False),
        key("m", "mark", "mark", "Mark this message as the first wrong one, or unmark it."),
        key("u", "undo(False)", "undo", "Take back your last label, and go to it."),
        key("U,ctrl+r", "undo(True)", "redo", "Give that label again.", show=False),
    ]

    @dataclass
    class Labelled(Message):
        case: str

    @dataclass
    class Changed(Message):
        """An undo, a redo or a mark changed this conversation's label."""

        case: str

    def __init__(
        self,
        body: Widget,
        view: ConversationView,
        labeller: Labeller,
        is_random: Callable[[str], bool] = lambda _: False,
    ) -> None:
        super().__init__()
        self._body, self._view, self._labeller, self._is_random = body, view, labeller, is_random
        self._prompt = ObservationPrompt(self._close_prompt)
        self._marks: dict[str, int | None] = {}  # those that no label holds yet
        self._drafts: dict[str, str] = {}
        self._asked: Label | None = None
        self._focus_before: Widget | None = None

    def compose(self) -> ComposeResult:
        yield self._body
        yield self._prompt

    @property
    def is_asking(self) -> bool:
        return self._asked is not None

    def sync(self, *notes: Content) -> None:
        """Shows the labels and the mark of the conversation on show, and `notes` below them."""
        if conversation := self._view.conversation:
            labels = self._labeller.file.authors(conversation.id).values()
            self._view.annotate([*map(label_line, labels), *notes])
            self._view.transcript.mark_wrong(self.mark_of(conversation.id))

    def mark_of(self, case: str) -> int | None:
        label = self._labeller.own(case) or self._labeller.file.current_labels.get(case)
        return self._marks.get(case, label.message if label else None)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "undo":
            return not self.is_asking and self._can_undo(again=bool(parameters[0]))
        return not self.is_asking and self._view.conversation is not None

    def _can_undo(self, *, again: bool) -> bool:
        return bool(self._labeller.undone if again else self._labeller.done)

    def action_label_pass(self) -> None:
        self._give(self._label("pass"))

    def action_label_fail(self) -> None:
        label = self._label("fail")
        self._ask(replace(label, message=self.mark_of(label.id)), self._labeller.observations())

    def action_note_pass(self) -> None:
        self._ask(self._label("pass"), [])

    def _ask(self, label: Label, earlier: list[str]) -> None:
        own = self._labeller.own(label.id)
        given = own.observation if own and own.label == label.label else ""
        self._asked, self._focus_before = label, self.screen.focused
        self._prompt.open(label, self._drafts.get(label.id, given), earlier)

    def action_mark(self) -> None:
        case, step = self._label("fail").id, self._view.transcript.current
        if step is None or step.message is None:
            return
        mark = None if self.mark_of(case) == step.message else step.message
        if (own := self._labeller.own(case)) and own.label == "fail":
            with self._errors_shown():
                self._labeller.give(replace(own, message=mark))
                self.post_message(self.Changed(case))
        else:
            self._marks[case] = mark
            self._view.transcript.mark_wrong(mark)

    def action_undo(self, again: bool) -> None:
        with self._errors_shown():
            label = self._labeller.redo() if again else self._labeller.undo()
            if again:
                self._forget_draft(label.id)
            elif label.label == "fail" and self._labeller.own(label.id) is None:
                # It is most often undone to fix a word.
                self._drafts[label.id], self._marks[label.id] = label.observation, label.message
            self.post_message(self.Changed(label.id))
            self.refresh_bindings()

    def _label(self, grade: Grade) -> Label:
        assert self._view.conversation is not None
        case = self._view.conversation.id
        return Label(case, grade, random=self._is_random(case))

    def _close_prompt(self, text: str, saves: bool) -> None:
        if (label := self._asked) is None:
            return
        self._drafts[label.id] = text
        self._asked, self._prompt.display = None, False
        if self._prompt.has_focus_within or self.screen.focused is None:
            self.screen.set_focus(self._focus_before)
        if saves:
            self._give(replace(label, observation=text))

    def _give(self, label: Label) -> None:
        with self._errors_shown():
            self._labeller.give(label)
            self._forget_draft(label.id)
            self.post_message(self.Labelled(label.id))

    def _forget_draft(self, case: str) -> None:
        self._drafts.pop(case, None)
        self._marks.pop(case, None)

    @contextmanager
    def _errors_shown(self) -> Iterator[None]:
        try:
            yield
        except ExpectedError as error:
            toast(self, error.message, is_error=True)
