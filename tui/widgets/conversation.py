"""One conversation: its outcome, which stays in sight, above its messages."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.widget import Widget

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.conversation import Conversation
from llmobs_tui.engine.results.conversation import steps_of
from llmobs_tui.tui.text.content import BAD, KEY, TALL, fit, joined, line
from llmobs_tui.tui.text.panel import entitle
from llmobs_tui.tui.text.wrapping import wrapped
from llmobs_tui.tui.widgets.conversation_rows import (
    outcome_lines,
)
from llmobs_tui.tui.widgets.conversation_transcript import Transcript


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
        self.transcript = Transcript(self._entitle)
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
            self._outcome.show([*outcome_lines(self.conversation), *lines])

    def _entitle(self) -> None:
        transcript, about = self.transcript, []
        if errors := sum(step.is_error for step in transcript.steps):
            about.append(Content.styled(counted(errors, "tool error"), BAD))
        if self.conversation and (step := transcript.current):
            last = len(self.conversation.messages) - 1
            about.append(Content(f"message {step.message} of 0–{last}"))
            about.append(Content("end") if transcript.is_at_end else Content.styled("more ↓", KEY))
        entitle(self, self._title, joined(about))
