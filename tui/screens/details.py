"""What a run's numbers rest on: its record and setup, and the findings of `audit --check`."""

from textual.app import ComposeResult
from textual.content import Content

from llmobs_tui.engine.core.buckets import in_force
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.census import describe_edits
from llmobs_tui.engine.reports.evaluation import ScorecardSummary
from llmobs_tui.engine.reports.iterations import judge_agreement
from llmobs_tui.engine.reports.wording import (
    FROM_PROPOSER,
    budget_used,
    footnotes_of,
    format_time,
    provenance_of,
    remarks_of,
    sanity_checks_of,
    spending_of,
    warnings_of,
)
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    MUTED,
    WARN,
    facts,
    failure,
    hang,
    joined,
    line,
    plain,
    section,
    stacked,
    warning,
)
from llmobs_tui.tui.text.panel import TextPanel, key, load, set_title
from llmobs_tui.tui.widgets.frame import Page, remark

_MARKS = {"error": ("✗ error    ", BAD), "warning": ("▲ warning  ", WARN)}
_MOST_SHOWN = 500


class DetailsPage(Page):
    HELP = """Record has what happened: warnings, spending by role, the judge's sanity checks
    and your edits. Setup has how the run was set up and where its cases came from."""

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._record, self._setup = TextPanel("Record"), TextPanel("Setup")

    def compose(self) -> ComposeResult:
        yield self._record
        yield self._setup

    def take_focus(self) -> None:
        self._record.focus()

    def sync(self) -> None:
        session, state = self.session, self.session.state
        spending = [*spending_of(state), ("budget", budget_used(state))]
        is_scored = state.has_scorecard and state.is_done
        warnings = ScorecardSummary(session.view).card.warnings if is_scored else warnings_of(state)
        record = [
            section(FROM_PROPOSER, *map(remark, remarks_of(state))),
            section("Warnings", *map(warning, warnings)),
            section("Spending", facts(spending)),
            section("Judge", *_judge(session)),
            section("Good to know", *(hang("· ", plain(each)) for each in footnotes_of(state))),
            section("Your edits", *_edits(session)),
        ]
        self._record.show(stacked(record, gap=1) or Content.styled("Nothing recorded.", MUTED))
        setup = [
            section("Goal", plain(state.created.goal)),
            section("Datadog", _backend(session)),
            section(
                "Provenance", facts((name, plain(text)) for name, text in provenance_of(state))
            ),
        ]
        self._setup.show(stacked(setup, gap=1))


def _judge(session: RunSession) -> list[Content | str]:
    if not session.state.created.judged:
        return []
    lines: list[Content | str] = []
    for result, failed in sanity_checks_of(session.state):
        mark = Content.styled("✗ ", BAD) if failed else Content.styled("✓ ", GOOD)
        lines += [hang(mark, result), *(hang("  ", line(each, MUTED)) for each in failed)]
    return [*lines, plain(judge_agreement(session.view))]


def _edits(session: RunSession) -> list[Content]:
    edits, words = session.entries.edits, describe_edits(session.view)
    active = {edit.number for edit in in_force(edits)}
    lines = []
    for edit in edits:
        undone = "" if edit.action == "undo" or edit.number in active else " (undone)"
        text = line(words[edit.number] + undone) + " " + line(format_time(edit.time), MUTED)
        lines.append(hang(Content.styled(f"{edit.number} ", MUTED), text))
    return lines


def _backend(session: RunSession) -> Content | None:
    if (backend := session.state.backend) is None:
        return None
    fell_back = warning("yes, after a call failed") if backend.backend_fallback else "no"
    traces = session.state.created.trace_ids
    return facts(
        [
            ("Backend", line(f"{backend.backend_used} {backend.backend_version or ''}")),
            ("Fallback", fell_back),
            ("Data", plain(backend.data_note or "")),
            ("Traces", counted(len(traces), "trace") if traces else ""),
        ]
    )


class ChecksPage(Page):
    HELP = """Every stored number is derived again from the evidence. An error is a contradiction.
    A warning is something that is missing or cannot be derived."""
    BINDINGS = [key("r", "check", "check again", "Check the run as it is now.")]

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._document = TextPanel("Checks")
        self._checked_at = 0
        self._summary = Content()

    def compose(self) -> ComposeResult:
        yield self._document

    def on_mount(self) -> None:
        self.action_check()

    def take_focus(self) -> None:
        self._document.focus()

    def sync(self) -> None:
        is_stale = self._checked_at != self.session.events_read
        title = joined(["Checks", self._summary])
        set_title(
            self._document, title, "the run has gone on since: r checks again" if is_stale else ""
        )

    def action_check(self) -> None:
        self._checked_at, self._summary = self.session.events_read, Content()
        self._document.show(Content.styled("Deriving every number again…", MUTED))
        self.sync()
        load(self, self._check)

    async def _check(self) -> None:
        try:
            findings = await self.session.check()
        except (InputError, OSError) as error:
            self._document.show(failure(f"This run cannot be checked. {error}"))
            return
        errors = sum(each.level == "error" for each in findings)
        self._summary = Content(
            f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}"
        )
        if errors:
            headline = Content.styled("✗ The record contradicts itself.", f"bold {BAD}")
        elif findings:
            said = "▲ No number contradicts its evidence, but mind these warnings."
            headline = Content.styled(said, f"bold {WARN}")
        else:
            headline = Content.styled("✓ Every number agrees with its evidence.", f"bold {GOOD}")
        lines = [
            hang(Content.styled(*_MARKS[each.level]), plain(each.message, limit=1000))
            for each in findings[:_MOST_SHOWN]
        ]
        rest = "`llmobs-tui audit --check` prints them all." if findings[_MOST_SHOWN:] else ""
        self._document.show(stacked([headline, stacked(lines), rest], gap=1))
        self.sync()
