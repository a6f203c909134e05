"""One case in a panel: its outcome, above its conversation, its parts or its versions."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from textual.app import ComposeResult
from textual.content import Content
from textual.widget import Widget

from llmobs_tui.engine.base.values import as_text
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.domain.conversation import Conversation, is_chat
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.results.cases import CaseView
from llmobs_tui.tui.text.content import MUTED, WARN, facts, joined, line, plain, section, stacked
from llmobs_tui.tui.text.panel import Document
from llmobs_tui.tui.widgets.conversation import ConversationView
from llmobs_tui.tui.widgets.evidence import (
    PREVIEW_CHARS,
    case_facts,
    description_line,
    description_text,
    doubt_line,
    judgement,
    measures,
    metric_reasons,
    scores_by_version,
)
from llmobs_tui.tui.widgets.labelling import label_line
from llmobs_tui.tui.widgets.side_by_side import side_by_side

Mode: TypeAlias = Literal["messages", "parts", "sides"]
Wish: TypeAlias = Literal["alone"] | Mode


class CasePane(ConversationView):
    """Its conversation's id is what the file of labels calls the output, or else blank."""

    def __init__(self, session: RunSession, *, is_preview: bool = False) -> None:
        super().__init__()
        self._session, self._is_preview = session, is_preview
        self._document = Document(classes="")
        self._document.text.auto_links = False  # a score keeps its own colour
        self._document.display = False
        self._document.can_focus = self.transcript.can_focus = not is_preview
        self.subject: CaseView | None = None
        self.mode: Mode = "messages"
        self.is_chat = False
        self._case: Case | None = None
        self._words = ""
        self._shown: object = None

    def compose(self) -> ComposeResult:
        yield from super().compose()
        yield self._document

    @property
    def body(self) -> Widget:
        return self.transcript if self.mode == "messages" else self._document

    @property
    def can_mark(self) -> bool:
        """A label counts messages only where the input itself is a chat."""
        return self.mode == "messages" and self._case is not None and is_chat(self._case.input)

    def show_case(
        self, subject: CaseView, case: Case | None, wish: Wish, title: Content, words: str = ""
    ) -> None:
        """The same case in the same way again keeps its place, and only its outcome is renewed."""
        messages, name = subject.messages(case), self._session.labels.name_of(subject)
        self.subject, self._case, self._words, self.is_chat = subject, case, words, bool(messages)
        if wish == "sides" and subject.side_by_side():
            self.mode = "sides"
        else:
            self.mode = "messages" if messages and wish != "parts" else "parts"
        self.transcript.display = self.mode == "messages"
        self._document.display = self.mode != "messages"
        if (shown := (subject.case, name, self.mode, title.plain, words)) != self._shown:
            self._shown = shown
            conversation = Conversation(name or "", messages if self.mode == "messages" else [])
            landing = None if words else self._landing(subject, len(messages))
            self.show(conversation, title=title, message=landing, words=words)
            self._document.scroll_home(animate=False, immediate=True)
        label = self._session.labels.label_of(subject)
        self.annotate([])
        self.transcript.mark_wrong(label.message if label and self.can_mark else None)

    def show_nothing(self, why: Content | str) -> None:
        self.subject, self.mode, self._shown = None, "messages", None
        self.transcript.display, self._document.display = True, False
        super().show_nothing(why)

    def annotate(self, lines: Sequence[Content]) -> None:
        """`lines` begin with the labels, where they are given. Otherwise the one that stands."""
        if (subject := self.subject) is None:
            return
        label = self._session.labels.label_of(subject)
        own = [judgement(subject), measures(subject)]
        if self.mode == "sides" and subject.version:
            own = [joined([line(subject.version.label, "bold"), judgement(subject)])]
        if self.mode == "messages":
            own += self._beside_messages(subject)
        if subject.has_wrong_reference:
            own.append(line("⚑ reference marked wrong", WARN))
        if label and self.mode != "sides" and not lines:
            own.append(label_line(label))
        notes = [line(self._session.labels.problem, WARN)]
        if subject.is_overruled_by(label) or (label and subject.split == "test"):
            notes.append(line(f"≠ {subject.overruling_in_words}", WARN))
        given = lines if self.mode != "sides" else []
        super().annotate([each for each in (*own, *given, *notes) if each])
        self._draw()

    def end_search(self) -> None:
        if step := self.transcript.current:
            self.transcript.show(self.transcript.steps)
            self.transcript.go_to_message(step.message)

    def on_resize(self) -> None:
        self._draw()

    def _landing(self, subject: CaseView, count: int) -> int | None:
        """The message that was cited or marked, or else where the app's own part begins."""
        label = self._session.labels.label_of(subject)
        replies = len(subject.replies()) if subject.view.state.kind.calls_app else 0
        marked = label.message if label and self.can_mark else None
        places = (subject.described.message, marked, count - replies if replies else None)
        return next((place for place in places if place is not None), None)

    def _beside_messages(self, subject: CaseView) -> list[Content | None]:
        told, expected = subject.described, self._case and self._case.expected
        label, description = self._session.labels.label_of(subject), told.description
        # The label's own line has an observation, and the list beside a preview a description.
        is_said = bool(description and description.is_observation and label and label.observation)
        return [
            None if expected is None else Content.styled("expected ", MUTED) + line(expected),
            None if is_said else description_line(told),
            None if told.of_other or subject.has_wrong_reference else doubt_line(description),
        ]

    def _draw(self) -> None:
        if (subject := self.subject) is None or self.mode == "messages":
            return
        if self.mode == "sides":
            # Two cells are the padding's, and one is kept for the scrollbar.
            width = max((self.size.width or self.app.size.width - 2) - 3, 20)
            label_of = self._session.labels.label_of
            evidence = side_by_side(subject.side_by_side(), subject, self._case, label_of, width)
        else:
            evidence = self._parts(subject)
        if self._is_preview:
            self._document.show(evidence)
            return
        described = section("Description", description_text(subject.described))
        metadata = (self._case and self._case.metadata) or {}
        columns = ((k, plain(as_text(v), limit=PREVIEW_CHARS)) for k, v in metadata.items())
        has_versions = subject.view.state.kind.calls_app or subject.view.state.rows
        parts = [
            *([evidence, described] if self.mode == "sides" else [described]),
            section("Evidence", evidence) if self.mode == "parts" else None,
            section("Metrics", metric_reasons(subject)) if self.mode == "parts" else None,
            section("Metadata", facts(columns)),
            section("Score in each version", scores_by_version(subject)) if has_versions else None,
        ]
        self._document.show(stacked(parts, gap=1))

    def _parts(self, subject: CaseView) -> Content:
        case = self._case
        texts = subject.texts_beside_messages(case) if self.is_chat else subject.texts(case)
        if case is None or case.input is None:
            texts = {"Input": "This run's files do not have it."} | texts
        # Labels, short parts and ragged ends take the rest.
        room = self.size.area * 3 // 5 if self._is_preview else None
        return case_facts(subject, texts, brief=room, words=self._words)


def case_title(subject: CaseView) -> Content:
    title = [line(f"Case {subject.case}")]
    state = subject.view.state
    if (version := subject.version) and (state.kind.calls_app or state.rows):
        title.append(line(version.label))
        if len(version.passes) > 1:
            title.append(line(f"pass {subject.pass_index + 1} of {len(version.passes)}"))
    return joined(title)
