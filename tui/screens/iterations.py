"""The score over time, and the case for each decision."""

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content

from llmobs_tui.engine.results.versions import HELD_OUT_BEST, versions
from llmobs_tui.engine.store.evaluation import case_mean
from llmobs_tui.tui.dialogs.pager import Pager
from llmobs_tui.tui.screens.iteration_text import step_text
from llmobs_tui.tui.text.content import BAD, GOOD, MUTED, fit, line
from llmobs_tui.tui.text.panel import Document, entitle
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.case_list import CaseList
from llmobs_tui.tui.widgets.evidence import score_mark
from llmobs_tui.tui.widgets.iterations import IterationList, ScoreChart
from llmobs_tui.tui.widgets.session import Page, RunSession


class MovedCases(CaseList):
    HELP = """The cases that this change broke and fixed, with their score before and after."""

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._shown: object = None
        self._broken = 0

    def show_step(self, step_key: int | None) -> None:
        state = self.session.state
        row = next((row for row in state.rows if row.iteration == step_key), None)
        if self._shown == (now := (step_key, row is None)):
            return
        self._shown = now
        fixed, broken = (row.fixed, row.broken) if row else ([], [])
        if step_key == HELD_OUT_BEST and state.final:
            fixed, broken = state.final.held_out_fixed, state.final.held_out_broken
        self.version = next((each for each in versions(state) if each.key == step_key), None)
        self._broken, self.rows, self.cursor = len(broken), (), 0
        is_compared = bool(self.version and self.version.before and self.version.is_finished)
        self.show([*broken, *fixed], "No case moved." if is_compared else "Nothing to compare.")
        self.redraw()
        entitle(
            self, f"Broke {len(broken):,} · fixed {len(fixed):,}" if is_compared else "Cases moved"
        )

    def draw(self, row: str, width: int) -> Content:
        is_broken = row in self.rows[: self._broken]
        word = Content.styled("↓ broke ", BAD) if is_broken else Content.styled("↑ fixed ", GOOD)
        if self.version is None:
            return word + line(row)
        objective = self.session.state.objective
        before = score_mark(case_mean(self.version.before, row), objective, is_error=True)
        after = score_mark(self.version.mean(row), objective, is_error=True)
        scores = Content.assemble(" ", before, (" → ", MUTED), after)
        return word + fit(line(row, "$primary"), width - 8 - scores.cell_length) + scores


class IterationsPage(Page):
    BINDINGS = [
        key("c", "cases", "cases", "List all cases of this version."),
        key("o", "open_diff", "whole diff", "Open this iteration's diff, uncut."),
    ]

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._chart, self._steps = ScoreChart(), IterationList(session)
        self._moved, self._detail = MovedCases(session), Document()

    def compose(self) -> ComposeResult:
        yield Vertical(self._chart, self._steps, self._moved, id="left")
        yield self._detail

    def take_focus(self) -> None:
        self._steps.focus()

    def sync(self) -> None:
        self._chart.sync(self.session.state)
        self._steps.sync()
        step = self._steps.current
        self._moved.show_step(step.key if step else None)
        if step is None:
            entitle(self._detail, "Iteration")
            self._detail.show(Content.styled("This is a census alone: no change was tried.", MUTED))
            return
        entitle(self._detail, "Verdict" if step.key == HELD_OUT_BEST else f"Iteration {step.key}")
        self._detail.show(step_text(self.session, step.key))

    def go_to(self, step_key: int) -> None:
        self._steps.move_to(
            next((i for i, s in enumerate(self._steps.rows) if s.key == step_key), 0)
        )

    def on_row_list_highlighted(self, event: RowList.Highlighted) -> None:
        if event.source is self._steps:
            self._detail.scroll_home(animate=False, immediate=True)
            self.sync()
            self.refresh_bindings()

    def on_row_list_chosen(self) -> None:
        self._detail.focus()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        step, state = self._steps.current, self.session.state
        if action == "open_diff":
            return step is not None and step.key in state.changes
        return action != "cases" or any(step and v.key == step.key for v in versions(state))

    async def action_cases(self) -> None:
        if step := self._steps.current:
            await self.run_action(f"screen.show_cases({step.key}, 'all')")

    def action_open_diff(self) -> None:
        if step := self._steps.current:
            diff = self.session.state.changes[step.key].diff
            self.app.push_screen(Pager(f"Diff of iteration {step.key}", diff))
