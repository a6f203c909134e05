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
from llmobs_tui.engine.core.values import Json, as_text, counted
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.cases import (
    CaseView,
    Described,
    OutputRecorded,
    call_words,
    cause_of,
    chat_in,
    input_words,
    laid_out,
    logged_steps,
    steps_in,
)
from llmobs_tui.engine.reports.conversations import (
    LOG,
    LOGGED_OUTCOMES,
    Parting,
    how_it_stopped,
    what_happened,
)
from llmobs_tui.engine.reports.iterations import VersionScores
from llmobs_tui.engine.reports.wording import NEW_JUDGE
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    KEY,
    MUTED,
    RULE,
    WARN,
    WIDE,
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
from llmobs_tui.tui.widgets.conversation import ConversationView
from llmobs_tui.tui.widgets.labelling import label_line
from llmobs_tui.tui.widgets.step_rows import ROLE_WIDTH, Pair, role_label, step_rows

# "sides" are versions, and "log" is a re-run beside its log.
Layout: TypeAlias = Literal["alone", "parts", "sides", "log"]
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
    return line(input_words(case))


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


def _measures(subject: CaseView, *, with_usage: bool) -> Content:
    """A re-run's counts, each metric's value, then the cost, tokens and latency, on one line."""
    stopped = Content.styled(how_it_stopped(subject.recorded), f"bold {WARN}")
    named = [line(each.name, MUTED) + " " + line(each.words) for each in subject.metrics()]
    usage = [Content.styled(each, MUTED) for each in subject.usage() if with_usage]
    return joined([stopped, *what_happened(subject.recorded), *named, *usage])


def _metric_reasons(subject: CaseView) -> Content:
    return facts(
        (each.name, joined([line(each.words, "bold"), plain(each.reason, limit=_PREVIEW_CHARS)]))
        for each in subject.metrics()
    )


def calls_text(recorded: OutputRecorded | None) -> Content:
    return facts(
        (call.model or "model", joined([*call_words(call), line(call.error or "", WARN)]))
        for call in (recorded and recorded.calls) or ()
    )


def trace_text(trace: Json, width: int) -> Content:
    if not is_chat(trace):
        return Content() if trace is None else plain(laid_out(trace))
    return stacked(row for step in steps_in(trace) for row in _step_rows(step, width))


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
    cause = f" ({cause_of(description)})" if description.cause else ""
    return line(f"{_author_of(description)}{at}{cause}:", MUTED) + " " + line(description.text)


def _description_text(described: Described) -> Content | None:
    tag = line(described.bucket.tag, "$secondary") if described.bucket else None
    if (description := described.description) is None:
        return tag
    other = (
        line(f"of another output, in {described.of_other}", WARN) if described.of_other else None
    )
    at = None if described.message is None else line(f"cites message {described.message}", MUTED)
    about = joined([tag, line(_author_of(description), MUTED), at, cause_of(description), other])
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


def _name(side: CaseView, is_chosen: bool) -> Content:
    assert side.version is not None
    name = line(side.version.label, KEY if is_chosen else "bold")
    count = len(side.version.passes)
    which = Content.styled(f"pass {side.pass_index + 1} of {count}", MUTED) if count > 1 else None
    return Content.assemble(("▸ " if is_chosen else "", KEY), joined([name, which]))


def _heading(side: CaseView, is_chosen: bool, width: int) -> Content:
    title = _name(side, is_chosen) + " "
    return title + Content.styled("─" * (width - title.cell_length), RULE)


def _pair(subject: CaseView, case: Case | None, other: CaseView | None) -> Pair:
    """A re-run beside that of another version, or else beside its log."""
    sides = (
        [each for each in subject.side_by_side() if each in (subject, other)]
        if other
        else [subject]
    )
    steps = [[*side.steps(case), Step("end", None, _last_word(side))] for side in sides]
    objective = subject.view.state.objective
    headings = [
        joined([_name(side, side is subject), score_mark(side.score, objective, is_error=True)])
        for side in sides
    ]
    if other is None:
        outcome = LOGGED_OUTCOMES[case.logged_pass if case else None]
        steps.insert(0, [*logged_steps(case), Step("end", None, "The log ends here.")])
        style = GOOD if case and case.logged_pass else BAD
        headings.insert(0, joined([Content.styled(LOG, "bold"), Content.styled(outcome, style)]))
    own = sides.index(subject) if other else 1
    return Pair(Parting.of(steps, own), headings, own)


def _last_word(side: CaseView) -> str:
    score, counts = side.attempt.score, ", ".join(what_happened(side.recorded))
    return f"{counts or 'It has no result'}. {score.justification if score else ''}".strip()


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
        self.shown_as: Layout = "alone"
        self.is_chat = False
        self._case: Case | None = None
        self._words = self._sameness = ""
        self._shown: object = None

    def compose(self) -> ComposeResult:
        yield from super().compose()
        yield self._document

    @property
    def body(self) -> Widget:
        return self.transcript if self.transcript.display else self._document

    @property
    def can_mark(self) -> bool:
        """A label's message is one of this output's, as a describer would count them."""
        return self._counts_messages and self.transcript.is_on_own_side

    @property
    def _counts_messages(self) -> bool:
        subject, case = self.subject, self._case
        return self.transcript.display and subject is not None and subject.counts_messages(case)

    def layouts(self) -> list[Layout]:
        """The ways to see this case beside something, and then alone."""
        if (subject := self.subject) is None:
            return []
        offered: dict[Layout, object] = {
            "sides": subject.side_by_side(),
            "log": subject.is_rerun and logged_steps(self._case),
        }
        return [*(name for name in offered if offered[name]), "alone"]

    def show_case(
        self, subject: CaseView, case: Case | None, layout: Layout, title: Content, words: str = ""
    ) -> None:
        """The same case in the same way again keeps its place, and only its outcome is renewed."""
        steps, name = subject.steps(case), self._session.labels.name_of(subject)
        self.subject, self._case, self._words, self.is_chat = subject, case, words, bool(steps)
        if layout not in self.layouts():
            layout = "parts" if layout == "parts" else "alone"
        self.shown_as = layout = "parts" if layout == "alone" and not steps else layout
        is_pair = layout == "log" or (layout == "sides" and subject.is_rerun)
        self.transcript.display = is_pair or layout == "alone"
        self._document.display = not self.transcript.display
        other = subject.counterpart() if is_pair and layout == "sides" else None
        results = [(each.digest, each.score) for each in (subject, other) if each and is_pair]
        if (shown := (subject.case, name, layout, title.plain, words, results)) != self._shown:
            self._shown, pair = shown, _pair(subject, case, other) if is_pair else None
            whose = other.version.label if other and other.version else "its log"
            self._sameness = f"the same as {whose}" if pair and not pair.parting.firsts else ""
            self.show(
                Conversation(name or "", [], metadata=(case and case.metadata) or {}),
                title=title,
                message=None if words else self._landing(subject, is_pair),
                words=words,
                shown=pair or (steps if layout == "alone" else ()),
            )
            self._document.scroll_home(animate=False, immediate=True)
        label = self._session.labels.label_of(subject)
        self.annotate([])
        self.transcript.mark_wrong(label.message if label and self._counts_messages else None)

    def show_nothing(self, why: Content | str) -> None:
        self.subject, self.shown_as, self._shown = None, "alone", None
        self.transcript.display, self._document.display = True, False
        super().show_nothing(why)

    def annotate(self, lines: Sequence[Content]) -> None:
        """`lines` begin with the labels, where they are given. Otherwise the current label."""
        if (subject := self.subject) is None:
            return
        label = self._session.labels.label_of(subject)
        is_tight = subject.is_rerun and self.transcript.display and self.app.size.width < WIDE
        measures = _measures(subject, with_usage=not is_tight)
        own = [judgement(subject), joined([line(self._sameness, "bold"), measures])]
        has_columns = self.shown_as == "sides" and not self.transcript.display
        if has_columns and subject.version:
            own = [joined([line(subject.version.label, "bold"), judgement(subject)])]
        if self.transcript.display:
            own += self._beside_messages(subject)
        if subject.has_wrong_reference:
            own.append(line("⚑ reference marked wrong", WARN))
        if label and not has_columns and not lines:
            own.append(label_line(label))
        notes = [line(self._session.labels.problem, WARN)]
        if subject.is_overruled_by(label) or (label and subject.split == "test"):
            notes.append(line(f"≠ {subject.label_effect}", WARN))
        given = [] if has_columns else lines
        super().annotate([each for each in (*own, *given, *notes) if each])
        self._draw()

    def on_resize(self) -> None:
        self._draw()

    def _landing(self, subject: CaseView, is_pair: bool) -> int | None:
        """The message that was marked or cited, or else where the app's own part begins."""
        label = self._session.labels.label_of(subject)
        replies = len(subject.replies()) if subject.view.state.calls_app and not is_pair else 0
        marked = label.message if label and self._counts_messages else None
        start = len(subject.messages(self._case)) - replies if replies else None
        places = (marked, subject.cited(self._case), start)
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
        if (subject := self.subject) is None or self.transcript.display:
            return
        if self.shown_as == "sides":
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
            *([evidence, described] if self.shown_as == "sides" else [described]),
            section("Evidence", evidence) if self.shown_as == "parts" else None,
            section("Metrics", _metric_reasons(subject)) if self.shown_as == "parts" else None,
            section("Model calls", calls_text(subject.recorded)),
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
