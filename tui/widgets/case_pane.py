"""One case in a panel: its outcome, above its conversation, its parts or its versions."""

import re
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Literal, TypeAlias

from textual.app import ComposeResult
from textual.content import Content, Span
from textual.widget import Widget

from llmobs_tui.engine.core.buckets import Description
from llmobs_tui.engine.core.case import Case, Objective
from llmobs_tui.engine.core.conversation import Conversation, is_chat
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.steps import Step
from llmobs_tui.engine.core.values import as_text, counted
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.cases import CaseView, Described, chat_in, input_words, steps_in
from llmobs_tui.engine.reports.iterations import VersionScores
from llmobs_tui.engine.reports.wording import NEW_JUDGE
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    KEY,
    MUTED,
    RULE,
    WARN,
    facts,
    fit,
    flow,
    joined,
    line,
    link,
    plain,
    section,
    stacked,
    wrapped,
)
from llmobs_tui.tui.text.markup import highlighted
from llmobs_tui.tui.text.panel import TextPanel
from llmobs_tui.tui.text.printable import printable
from llmobs_tui.tui.widgets.conversation import ROLE_WIDTH, ConversationView, role_label, step_rows
from llmobs_tui.tui.widgets.labelling import label_line

Mode: TypeAlias = Literal["messages", "parts", "sides"]
Layout: TypeAlias = Literal["alone"] | Mode
_PREVIEW_CHARS, _SHORT_CHARS = 1500, 300
_IN_SIGHT_CHARS = 100  # a reason up to this long is whole in the outcome, at any size
_NARROWEST = 40
_GAP = Content.styled(" │ ", RULE)
_MOST_ROWS = 60  # of one output
_TOKEN = re.compile(r"[^\W_]+|\s+|.")


def score_mark(score: float | None, objective: Objective, *, is_error: bool = False) -> Content:
    if score is None:
        return Content.styled("! unscored", WARN) if is_error else Content.styled("·", MUTED)
    mark, style = ("✗", BAD) if objective.fails(score) else ("✓", GOOD)
    return Content.styled(f"{mark} {score:.3g}", style)


def mean_mark(version: VersionScores, case: str, objective: Objective) -> Content:
    return score_mark(version.mean(case), objective, is_error=version.error(case) is not None)


def input_line(case: Case | None) -> Content:
    if case is None or case.input is None:
        return Content.styled("input not recorded", MUTED)
    return line(input_words(case.input))


def judgement(subject: CaseView) -> Content | None:
    """The score, and the reason for it or for having none."""
    if (one_pass := subject.one_pass) is None:
        return None
    if not one_pass.is_finished(subject.case):
        return Content.styled("no result in this version", MUTED)
    if subject.score is None and subject.error is None:
        return Content.styled("no score", MUTED)
    mark = score_mark(subject.score, subject.view.state.objective, is_error=True).stylize("bold")
    mark = Content.styled("score ", MUTED) + mark
    error, score = subject.error, subject.attempt.score
    return joined(
        [mark, line(error, WARN) if error else line(score.justification if score else "")]
    )


def _measures(subject: CaseView) -> Content:
    """Each metric's value, then the cost, tokens and latency, on one line."""
    named = [line(each.name, MUTED) + " " + line(each.words) for each in subject.metrics()]
    return joined([*named, *(Content.styled(each, MUTED) for each in subject.usage())])


def _metric_reasons(subject: CaseView) -> Content:
    return facts(
        (each.name, joined([line(each.words, "bold"), plain(each.reason, limit=_PREVIEW_CHARS)]))
        for each in subject.metrics()
    )


def _case_facts(
    subject: CaseView, texts: Mapping[str, str], *, brief: int | None = None, words: str = ""
) -> Content:
    """`brief` is how many characters a preview has room for. The long parts share them."""
    limit = _PREVIEW_CHARS
    if brief is not None:
        long_parts = sum(len(text) > _SHORT_CHARS for text in texts.values())
        limit = max(brief // max(long_parts, 1), _SHORT_CHARS)
    shown = {name: Content(printable(text, limit=limit)) for name, text in texts.items()}
    if "Expected" in shown and "Output" in shown:
        shown["Expected"], shown["Output"] = marked(shown["Expected"].plain, shown["Output"].plain)
    if "Error" in shown:
        shown["Error"] = shown["Error"].stylize(WARN)
    for name, text in texts.items():
        shown[name] = highlighted(shown[name], words) if text else Content.styled("(empty)", MUTED)
        if len(text) > limit and brief is None:
            cut = f"\n{limit:,} of {len(text):,} characters shown; o opens the whole text."
            shown[name] += Content.styled(cut, MUTED)
    trace, reason, reply = (shown.pop(name, None) for name in ("Trace", "Reason", "Reply"))
    if len(texts.get("Reason", "")) <= _IN_SIGHT_CHARS:
        reason = None
    scorer = "Judge" if subject.view.state.created.judged else "Reason"
    return facts([*shown.items(), (scorer, reason), ("Reply", reply), ("Trace", trace)])


def marked(expected: str, output: str) -> tuple[Content, Content]:
    """Both texts, with the words that the other lacks underlined."""
    left, right = _TOKEN.findall(expected), _TOKEN.findall(output)
    changes = [
        each for each in SequenceMatcher(None, left, right).get_opcodes() if each[0] != "equal"
    ]
    return (
        _underlined(left, [(start, end) for _, start, end, _, _ in changes], GOOD),
        _underlined(right, [(start, end) for _, _, _, start, end in changes], BAD),
    )


def _underlined(tokens: list[str], runs: list[tuple[int, int]], colour: str) -> Content:
    spans = [
        Span(len("".join(tokens[:start])), len("".join(tokens[:end])), f"bold underline {colour}")
        for start, end in runs
        if start < end
    ]
    return Content("".join(tokens), spans)


def _author_of(description: Description) -> str:
    verb = "observed" if description.is_observation else "described"
    return f"{verb} by {description.author}"


def _doubt_line(description: Description | None) -> Content | None:
    if description is None or not description.reference_doubt:
        return None
    return line(f"⚐ The describer suspects the reference: {description.reference_doubt}", WARN)


def _description_line(described: Described) -> Content | None:
    """For above a conversation. Its author comes first, where no cut reaches."""
    if (description := described.description) is None or described.of_other:
        return None
    at = "" if described.message is None else f" at {described.message}"
    return line(f"{_author_of(description)}{at}:", MUTED) + " " + line(description.text)


def _description_text(described: Described) -> Content | None:
    tag = line(described.bucket.tag, "$secondary") if described.bucket else None
    if (description := described.description) is None:
        return tag
    other = (
        line(f"of another output, in {described.of_other}", WARN) if described.of_other else None
    )
    at = None if described.message is None else line(f"cites message {described.message}", MUTED)
    about = joined([tag, line(_author_of(description), MUTED), at, other])
    return stacked([plain(description.text, limit=_PREVIEW_CHARS), about, _doubt_line(description)])


def _scores_by_version(subject: CaseView) -> Content:
    """A row for each version, with a score for each pass that a click shows."""
    state, case, rows = subject.view.state, subject.case, []
    for place, each in enumerate(subject.in_each_version()):
        assert each.version is not None
        version = each.version
        decision = next((r.decision for r in state.rows[1:] if r.iteration == version.key), "")
        cells = [fit(Content.assemble(line(version.label), " ", line(decision, MUTED)), 25)]
        for index, one_pass in enumerate(version.passes):
            is_error = one_pass.error(case) is not None
            mark = score_mark(one_pass.score(case), state.objective, is_error=is_error)
            is_shown = each is subject and index == subject.pass_index
            pointer = Content.styled("▸" if is_shown else " ", KEY)
            cells.append(fit(pointer + link(mark, f"screen.pick({place}, {index})"), 12))
        if version.key in state.judge_changes:
            rows.append(Content.styled(f"↻ {NEW_JUDGE} here.", WARN))
        rows.append(Content().join(cells))
    return stacked(rows)


def side_by_side(
    sides: Sequence[CaseView],
    chosen: CaseView,
    case: Case | None,
    label_of: Callable[[CaseView], Label | None],
    width: int,
) -> Content:
    """The input once, then each side's score and output. `chosen` is the one that keys act on."""
    across = max(1, min(len(sides), (width + _GAP.cell_length) // (_NARROWEST + _GAP.cell_length)))
    room = (width + _GAP.cell_length) // across - _GAP.cell_length
    columns = [
        [_heading(side, side is chosen, room), *_column(side, sides[0], case, label_of(side), room)]
        for side in sides
    ]
    bands = [
        Content("\n").join(
            _GAP.join(fit(cell, room) for cell in cells)
            for cells in zip_longest(*columns[start : start + across], fillvalue=Content())
        )
        for start in range(0, len(columns), across)
    ]
    return stacked([_asked(chosen, case), *bands], gap=1)


def _asked(subject: CaseView, case: Case | None) -> Content:
    texts = {k: v for k, v in subject.texts(case).items() if k in ("Input", "Expected")}
    if case and (chat := chat_in(case.input)):
        steps = steps_in(chat)
        last = next((step for step in reversed(steps) if step.kind == "user"), steps[-1])
        earlier = f"(after {counted(last.message, 'message')}) " if last.message else ""
        texts["Input"] = earlier + last.text
    # Kept short, so that the outputs are in sight from the start.
    return _case_facts(subject, texts, brief=0)


def _heading(side: CaseView, is_chosen: bool, width: int) -> Content:
    assert side.version is not None
    name = line(side.version.label, KEY if is_chosen else "bold")
    count = len(side.version.passes)
    which = Content.styled(f"pass {side.pass_index + 1} of {count}", MUTED) if count > 1 else None
    title = Content.assemble(("▸ " if is_chosen else "", KEY), joined([name, which]), " ")
    return title + Content.styled("─" * (width - title.cell_length), RULE)


def _column(
    side: CaseView, first: CaseView, case: Case | None, label: Label | None, width: int
) -> list[Content]:
    usage = joined(Content.styled(each, MUTED) for each in side.usage())
    head = stacked([judgement(side), label_line(label) if label else None])
    foot = stacked([flow(_metric_reasons(side), width), usage])
    if side.messages(case):
        body = [row for step in steps_in(side.replies()) for row in _step_rows(step, width)]
    else:
        body = wrapped(_output(side, first), width)
    if (more := len(body) - _MOST_ROWS) > 0:
        body[_MOST_ROWS:] = [Content.styled(f"… {counted(more, 'more row')}", MUTED)]
    return [*wrapped(head, width), *body, *(wrapped(foot, width) if foot else [])]


def _step_rows(step: Step, width: int) -> list[Content]:
    first, *rest = step_rows(step, width - ROLE_WIDTH, is_open=False)
    return [role_label(step) + first, *(row.pad_left(ROLE_WIDTH) for row in rest)]


def _output(side: CaseView, first: CaseView) -> Content:
    """The words that the first side lacks are underlined."""
    own, base = (each.texts(None).get("Output") for each in (side, first))
    if not own:
        return Content.styled("(no output)" if own is None else "(empty)", MUTED)
    text = plain(own.expandtabs(4), limit=_PREVIEW_CHARS)
    if not base:
        return text
    changes = marked(plain(base.expandtabs(4), limit=_PREVIEW_CHARS).plain, text.plain)[1]
    for span in changes.spans:  # a difference between versions is neither good nor bad
        text = text.stylize("bold underline", span.start, span.end)
    return text


class CasePane(ConversationView):
    """Its conversation's id is what the file of labels calls the output, or else blank."""

    def __init__(self, session: RunSession, *, is_preview: bool = False) -> None:
        super().__init__()
        self._session, self._is_preview = session, is_preview
        self._document = TextPanel(classes="")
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
        self, subject: CaseView, case: Case | None, layout: Layout, title: Content, words: str = ""
    ) -> None:
        """The same case in the same way again keeps its place, and only its outcome is renewed."""
        messages, name = subject.messages(case), self._session.labels.name_of(subject)
        self.subject, self._case, self._words, self.is_chat = subject, case, words, bool(messages)
        if layout == "sides" and subject.side_by_side():
            self.mode = "sides"
        else:
            self.mode = "messages" if messages and layout != "parts" else "parts"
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
        """`lines` begin with the labels, where they are given. Otherwise the current label."""
        if (subject := self.subject) is None:
            return
        label = self._session.labels.label_of(subject)
        own = [judgement(subject), _measures(subject)]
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
            notes.append(line(f"≠ {subject.label_effect}", WARN))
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
        replies = len(subject.replies()) if subject.view.state.calls_app else 0
        marked = label.message if label and self.can_mark else None
        places = (subject.described.message, marked, count - replies if replies else None)
        return next((place for place in places if place is not None), None)

    def _beside_messages(self, subject: CaseView) -> list[Content | None]:
        described, expected = subject.described, self._case and self._case.expected
        label, description = self._session.labels.label_of(subject), described.description
        # The label's own line has an observation, and the list beside a preview a description.
        is_said = bool(description and description.is_observation and label and label.observation)
        return [
            None if expected is None else Content.styled("expected ", MUTED) + line(expected),
            None if is_said else _description_line(described),
            None if described.of_other or subject.has_wrong_reference else _doubt_line(description),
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
        described = section("Description", _description_text(subject.described))
        metadata = (self._case and self._case.metadata) or {}
        columns = ((k, plain(as_text(v), limit=_PREVIEW_CHARS)) for k, v in metadata.items())
        has_versions = subject.view.state.calls_app or subject.view.state.rows
        parts = [
            *([evidence, described] if self.mode == "sides" else [described]),
            section("Evidence", evidence) if self.mode == "parts" else None,
            section("Metrics", _metric_reasons(subject)) if self.mode == "parts" else None,
            section("Metadata", facts(columns)),
            section("Score in each version", _scores_by_version(subject)) if has_versions else None,
        ]
        self._document.show(stacked(parts, gap=1))

    def _parts(self, subject: CaseView) -> Content:
        case = self._case
        texts = subject.texts_beside_messages(case) if self.is_chat else subject.texts(case)
        if case is None or case.input is None:
            texts = {"Input": "This run's files do not have it."} | texts
        # Labels, short parts and ragged ends take the rest.
        room = self.size.area * 3 // 5 if self._is_preview else None
        return _case_facts(subject, texts, brief=room, words=self._words)


def case_title(subject: CaseView) -> Content:
    title = [line(f"Case {subject.case}")]
    state = subject.view.state
    if (version := subject.version) and (state.calls_app or state.rows):
        title.append(line(version.label))
        if len(version.passes) > 1:
            title.append(line(f"pass {subject.pass_index + 1} of {len(version.passes)}"))
    return joined(title)
