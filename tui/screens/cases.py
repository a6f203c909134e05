"""Every case, with search and filters."""

import time
from collections.abc import Callable, Mapping
from itertools import islice

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Input, Static

from llmobs_tui.engine.core.buckets import Bucket
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.steps import tool_errors
from llmobs_tui.engine.core.values import as_text, counted
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.cases import CaseQuery, chat_in, output_words
from llmobs_tui.engine.reports.conversations import how_it_stopped, tools_called
from llmobs_tui.engine.reports.iterations import (
    CaseSelection,
    VersionScores,
    best_scores,
    versions,
)
from llmobs_tui.tui.dialogs.common import Choose
from llmobs_tui.tui.text.content import BAD, MUTED, WARN, failure, fit, joined, line, link
from llmobs_tui.tui.text.panel import SLICE_SECONDS, key, load, set_title, yield_to_input
from llmobs_tui.tui.widgets.case_pane import input_line, score_mark
from llmobs_tui.tui.widgets.cases import CaseList, EvidencePanel
from llmobs_tui.tui.widgets.frame import Page

_SAMPLE = 30  # rows that are looked at to size the columns


class CaseTable(CaseList):
    HELP = """Every case of one version, with its label and its mean score over the passes. ≠ marks
    a label that goes against the score. Failing: the label says so, or else the mean is worse than
    pass_at. Unscored: the last pass gave no score. Changed: the score differs from the version that
    this one was compared with. Flaky, marked ~: the passes disagree. Errors, marked !: a tool call
    failed. Search looks in ids, inputs, references, outputs, tool calls, traces, reasons and
    observations. Held-out cases appear only once there is a verdict."""
    heading_height = 1
    cases: Mapping[str, Case] = {}
    _shares: tuple[int, int, int] | None = None

    def redraw(self) -> None:
        self._shares = None
        super().redraw()

    def heading(self, width: int) -> Content:
        names = ("case", "score", "input", "expected", "output")
        return self._columns(width, Content(), *map(Content, names))

    def draw(self, row: str, width: int) -> Content:
        case, version, subject = self.cases.get(row), self.version, self.subject_of(row)
        score, output = Content.styled("·", MUTED), Content()
        if version:
            mean, error = version.mean(row), subject.error
            score = score_mark(mean, self.session.state.objective, is_error=error is not None)
            if version.is_flaky(row):
                score += Content.styled(" ~", WARN)
            recorded = subject.recorded
            counts = recorded.conversation if recorded else None
            if error:
                is_simulators = counts is not None and counts.simulator_failed
                output = line(how_it_stopped(recorded) if is_simulators else error, WARN)
            elif recorded:
                # A log often ends with the user's goodbye, and then has no output.
                said = (
                    (subject.messages(case) or "") if recorded.output is None else recorded.output
                )
                output = line(output_words(said))
                if counts:  # a re-run's last answer is often only a goodbye
                    stopped = Content.styled(how_it_stopped(recorded), WARN)
                    turns = Content.styled(counted(counts.turns, "turn"), MUTED)
                    output = joined([stopped or turns, line(tools_called(recorded)) or output])
        expected = line(case.expected, MUTED) if case and case.expected is not None else Content()
        asked = input_line(case)
        if tool_errors(subject.steps(case)):
            asked = Content.styled("! ", f"bold {BAD}") + asked
        name = line(row, "$primary")
        return self._columns(width, self.marks_of(row), name, score, asked, expected, output)

    def copy_text(self, row: str) -> str:
        return as_text(self.cases[row].to_row()) if row in self.cases else row

    def _columns(self, width: int, marks: Content, *cells: Content) -> Content:
        id_width = min(16, max([4, *map(len, self.rows[:20]), *map(len, self.rows[-1:])]))
        self._shares = shares = self._shares or self._share_out()
        room = width - id_width - 15 - 2 * sum(map(bool, shares))
        rest = [room * share // sum(shares) for share in shares[1:]]
        widths = (id_width, 10, room - sum(rest), *rest)
        shown = (fit(cell, each) for cell, each in zip(cells, widths, strict=True) if each > 0)
        return fit(marks, 3) + Content("  ").join(shown)

    def _share_out(self) -> tuple[int, int, int]:
        """The room of input, reference and output. One that no case has gets none."""
        has_expected = any(case.expected is not None for case in self.cases.values())
        if self.session.state.settings.conversation:
            return 5, 2 if has_expected else 0, 3
        is_chat = any(chat_in(case.input) for case in islice(self.cases.values(), _SAMPLE))
        return (4, 1 if has_expected else 0, 2) if is_chat else (2, 1 if has_expected else 0, 1)


class CasesPage(Page):
    BINDINGS = [
        key("F", "next_filter", "filter", "Go on to the next filter."),
        key("v", "bucket", "bucket", "Show only the cases of one bucket."),
        key("left_square_bracket", "turn(-1)", "earlier", "Show the version before."),
        key("right_square_bracket", "turn(1)", "later", "Show the next version."),
        key("escape", "clear", "clear", "Clear the search and the filters."),
    ]

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._table = CaseTable(session)
        self._evidence = EvidencePanel(self._table)
        self._search = Input(placeholder="/ search", id="search", compact=True)
        self._chips = Static(id="filters")
        self._filter = "all"
        self._bucket: Bucket | None = None
        self._version_key: int | None = None  # None follows the best
        self._selection: CaseSelection | None = None
        self._asked: object = None
        self._listed_at = -1
        self._is_listing = self._had_labels = False

    def compose(self) -> ComposeResult:
        yield Horizontal(self._search, self._chips, id="query")
        yield self._table
        yield self._evidence

    def take_focus(self) -> None:
        self._table.focus()

    def search(self) -> None:
        self._search.focus()

    def go_to(self, version_key: int, case_filter: str) -> None:
        self._version_key, self._filter, self._bucket = version_key, case_filter, None
        self._selection, self._search.value = None, ""
        self.sync()

    def show_selection(self, selection: CaseSelection) -> None:
        """Lists only these cases, until Escape."""
        version = selection.version
        self._version_key = version.key if isinstance(version, VersionScores) else version
        self._selection, self._filter, self._bucket = selection, "all", None
        self._table.rows, self._asked = (), None  # so that the cursor starts at its first case
        self._search.value = ""
        self.sync()
        self.take_focus()

    def sync(self) -> None:
        version, events = self._version(), self.session.events_read
        asked = (
            version and (version.key, version.label),
            self._filter,
            self._bucket,
            self._selection,
            self._search.value,
        )
        is_growing = version is not None and not version.is_finished and events != self._listed_at
        is_narrowed = self._filter != "all" or bool(self._search.value)
        is_new = asked != self._asked
        if is_new or self._had_labels != self.session.labels.are_any:
            self._had_labels = self.session.labels.are_any
            self._chips.update(self._filter_chips())
        if is_new or (is_growing and is_narrowed and not self._is_listing):
            self._asked, self._is_listing = asked, True
            load(self, lambda: self._list(version, is_new))
        elif is_growing:
            self._table.redraw()
        self._table.follow_labels()
        self._listed_at = events
        self._evidence.sync()

    def on_input_changed(self) -> None:
        self.sync()

    def on_input_submitted(self) -> None:
        self.take_focus()

    def on_row_list_highlighted(self) -> None:
        self._evidence.sync()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "clear":
            is_narrowed = self._filter != "all" or self._bucket or self._search.value
            return bool(is_narrowed or self._selection) or self._search.has_focus
        if action == "turn":
            return len(versions(self.session.state)) > 1
        return action != "bucket" or bool(self.session.state.censuses)

    def action_filter(self, name: str) -> None:
        self._filter = name
        self.sync()

    def action_next_filter(self) -> None:
        filters = self._filters()
        index = filters.index(self._filter) if self._filter in filters else -1
        self.action_filter(filters[(index + 1) % len(filters)])

    def action_clear(self) -> None:
        self._bucket, self._selection, self._search.value = None, None, ""
        self.action_filter("all")
        self.take_focus()

    def action_turn(self, step: int) -> None:
        known, current = [each.key for each in versions(self.session.state)], self._version()
        index = known.index(current.key) if current and current.key in known else 0
        self._version_key = known[max(0, min(index + step, len(known) - 1))]
        self.sync()

    def action_bucket(self) -> None:
        census = self.session.view.census()
        buckets = [None, *(bucket for bucket in census.buckets if bucket.members)] if census else []

        def chosen(index: int | None) -> None:
            if index is not None:
                self._bucket = buckets[index]
                self.sync()

        options = [line(bucket.tag) if bucket else line("any", MUTED) for bucket in buckets]
        self.app.push_screen(Choose("Bucket", "", options), chosen)

    def _version(self) -> VersionScores | None:
        known = versions(self.session.state)
        given = self._selection and self._selection.version
        among = [*known, given] if isinstance(given, VersionScores) else known
        chosen = next((each for each in among if each.key == self._version_key), None)
        if chosen is None and known and self.session.state.compares_two:
            return known[-1]  # the change, whose failures the census has too
        return chosen or best_scores(self.session.state, known)

    def _filters(self) -> list[str]:
        """Those that could list anything."""
        version, cases = self._version(), islice(self._table.cases, _SAMPLE)
        is_chat = any(self._table.subject_of(c).messages(self._table.cases[c]) for c in cases)
        offered = {
            "changed": bool(version and version.before),
            "flaky": bool(version and len(version.passes) > 1),
            "errors": is_chat,
            "labelled": self.session.labels.are_any,
        }
        return ["all", "failing", "unscored", *(name for name in offered if offered[name])]

    def _filter_chips(self) -> Content:
        chips = [
            Content.styled(f"[{name}]", "bold $primary")
            if name == self._filter
            else link(Content.styled(f" {name} ", MUTED), f"screen.filter_cases('{name}')")
            for name in dict.fromkeys([*self._filters(), self._filter])
        ]
        self._chips.auto_links = False
        return Content().join(chips)

    async def _list(self, version: VersionScores | None, is_new: bool) -> None:
        table = self._table
        if not table.rows:
            table.show([], "Reading the cases…")
        if is_new:
            set_title(table, "Cases", "looking…")
        try:
            cases = await self.session.cases(version.split if version else "val")
        except InputError as error:
            table.show([], failure(error.message))
            set_title(table, "Cases")
            return
        # An upstream run may have scores for cases that it does not carry.
        everything = list(cases) or (list(version.passes[-1].scores()) if version else [])
        query = CaseQuery(self._filter, self._bucket, self._search.value)
        listed = list(self._selection.cases) if self._selection else everything
        tests = query.tests(self.session.view, version, cases, self.session.labels.label_of)
        found = await _matching(listed, tests)
        table.words = query.text.strip()
        table.cases, table.version, self._is_listing = cases, version, False
        if is_new and table.current not in found:
            table.move_to(0)
        table.show(
            found, "No case matches. Escape clears." if everything else "This run carries no cases."
        )
        table.redraw()
        self._chips.update(self._filter_chips())
        count = (
            f"{len(found):,} of {len(everything):,}" if found != everything else f"{len(found):,}"
        )
        bucket = line(self._bucket.tag) if self._bucket else None
        sealed = 0 if self.session.state.final else self.session.state.created.test_count
        name = line(self._selection.title) if self._selection else "Cases"
        title = joined([name, line(version.label) if version else None, bucket, count])
        set_title(table, title, f"{sealed:,} held-out cases are sealed" if sealed else "")
        self.refresh_bindings()
        self._evidence.sync()


async def _matching(cases: list[str], tests: list[Callable[[str], bool]]) -> list[str]:
    if not tests:
        return cases
    found, deadline = [], time.monotonic() + SLICE_SECONDS
    for case in cases:
        if all(test(case) for test in tests):
            found.append(case)
        if time.monotonic() > deadline:
            await yield_to_input()
            deadline = time.monotonic() + SLICE_SECONDS
    return found
