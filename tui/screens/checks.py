"""The findings of `audit --check`."""

import asyncio

from textual.app import ComposeResult
from textual.content import Content

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import counted
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    MUTED,
    WARN,
    failure,
    hang,
    joined,
    plain,
    stacked,
)
from llmobs_tui.tui.text.panel import Document, entitle, load
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.session import Page, RunSession

_MARKS = {"error": ("✗ error    ", BAD), "warning": ("▲ warning  ", WARN)}
_MOST_SHOWN = 500


class ChecksPage(Page):
    HELP = """Every stored number is derived again from the evidence. An error is a contradiction.
    A warning is something that is missing or cannot be derived."""
    BINDINGS = [key("r", "check", "check again", "Check the run as it is now.")]

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._document = Document("Checks")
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
        entitle(self._document, title, "the run has gone on since: r checks again" * is_stale)

    def action_check(self) -> None:
        self._checked_at, self._summary = self.session.events_read, Content()
        self._document.show(Content.styled("Deriving every number again…", MUTED))
        self.sync()
        load(self, self._check)

    async def _check(self) -> None:
        try:
            findings = await asyncio.to_thread(self._findings)
        except (InputError, OSError) as error:
            self._document.show(failure(f"This run cannot be checked. {error}"))
            return
        errors = sum(level == "error" for level, _ in findings)
        self._summary = Content(
            f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}"
        )
        if errors:
            headline = Content.styled("✗ The record contradicts itself.", f"bold {BAD}")
        else:
            but = "that can be derived " * bool(findings)
            headline = Content.styled(
                f"✓ Every number {but}agrees with its evidence.", f"bold {GOOD}"
            )
        lines = [
            hang(Content.styled(*_MARKS[level]), plain(message, limit=1000))
            for level, message in sorted(findings, key=lambda each: each[0])[:_MOST_SHOWN]
        ]
        rest = "`llmobs-tui audit --check` prints them all." * (len(findings) > _MOST_SHOWN)
        self._document.show(stacked([headline, stacked(lines), rest], gap=1))
        self.sync()

    def _findings(self) -> list[tuple[str, str]]:
        from llmobs_tui.engine.results.audit.check import check_run

        return [(each.level, each.message) for each in check_run(self.session.view.path)]
