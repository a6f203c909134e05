"""One conversation: its outcome, which stays in sight, above its messages."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.widget import Widget

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.steps import Step, doubts_about, preamble, steps_of, tool_errors
from llmobs_tui.engine.core.values import counted
from llmobs_tui.tui.text.content import (
    BAD,
    KEY,
    MUTED,
    TALL,
    WARN,
    fit,
    joined,
    keys,
    line,
    wrapped,
)
from llmobs_tui.tui.text.panel import set_title
from llmobs_tui.tui.widgets.step_rows import Pair
from llmobs_tui.tui.widgets.transcript import Transcript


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
    lines.append(joined(line(f"▲ {each}", WARN) for each in doubts_about(conversation)))
    return [each for each in lines if each]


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
        shown: Sequence[Step] | Pair | None = None,
    ) -> None:
        """Lands on the place `message`, or else on the first match of `words`.

        `shown` is drawn in place of the conversation's own messages.
        """
        self.conversation, self._title = conversation, title or line(conversation.id)
        self.annotate([])
        if shown is None:
            shown = [*preamble(conversation.tools), *steps_of(conversation)]
        self.transcript.show(shown, words, "It has no messages.")
        if message is not None:
            self.transcript.go_to_message(message)

    def show_nothing(self, why: Content | str) -> None:
        self.conversation, self._title = None, Content()
        self._outcome.show([])
        self.transcript.show((), empty=why)

    def retitle(self, title: Content) -> None:
        self._title = title
        self._update_title()

    def annotate(self, lines: Sequence[Content]) -> None:
        """Puts lines of the screen's own, such as a label, under the outcome."""
        if self.conversation:
            self._outcome.show([*_outcome_lines(self.conversation), *lines])

    def _update_title(self) -> None:
        transcript, lane, about = self.transcript, self.transcript.lane, []
        if transcript.is_pair and transcript.can_focus:
            about.append(keys(("tab", "other side")))
        if errors := tool_errors(lane):
            about.append(Content.styled(counted(errors, "tool error"), BAD))
        if self.conversation and (step := transcript.current):
            if step.message is not None:
                last = max(max(each.message or 0, each.result_message or 0) for each in lane)
                about.append(Content(f"message {step.message} of 0–{last}"))
            about.append(Content("end") if transcript.is_at_end else Content.styled("more ↓", KEY))
        set_title(self, self._title, joined(about))
