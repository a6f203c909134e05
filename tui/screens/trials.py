"""Every trial of a run: what it aimed at, what it changed, and why it was accepted or dropped."""

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content

from llmobs_tui.engine.core.wording import cases_in_words
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.trials import (
    SAMPLES,
    TrialRow,
    probed_cases,
    tally_in_words,
    trial_rows,
)
from llmobs_tui.engine.reports.versions import CaseSelection, trial_scores
from llmobs_tui.tui.dialogs.pager import Pager
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    MUTED,
    facts,
    fit,
    line,
    link,
    plain,
    section,
    stacked,
    warning,
)
from llmobs_tui.tui.text.panel import Document, entitle
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.frame import Page
from llmobs_tui.tui.widgets.iterations import MovedCases, coloured_diff, trial_mark

_ROOM_FOR_TARGET = 56


class TrialList(RowList[TrialRow]):
    HELP = """A trial is one proposed change. It is probed on a sample: a few failing cases and, if
    it fixes any, some that could get worse. ↑ counts the cases fixed and ↓ those broken, of that
    sample. Accepted trials are stacked, and the stack is scored on all validation cases as the
    iteration's change. Only that scoring can keep it."""
    heading_height = 1

    def identity(self, row: TrialRow) -> int:
        return row.trial.number

    def state_of(self, row: TrialRow) -> str:
        return row.word

    def copy_text(self, row: TrialRow) -> str:
        return str(row)

    def heading(self, width: int) -> Content:
        target = "  aimed at" if width >= _ROOM_FOR_TARGET else ""
        return Content(f"  # it.{'':<12}of a sample    {target}")

    def draw(self, row: TrialRow, width: int) -> Content:
        trial, found = row.trial, row.trial.findings
        mark, style = trial_mark(row)
        counts = Content()
        if found.probed:
            counts = Content.assemble(
                (f"↑{len(found.fixed):<3}", GOOD if found.fixed else MUTED),
                (f"↓{len(found.broken):<3}", BAD if found.broken else MUTED),
                (f"of {found.probed:,}", MUTED),
            )
        return Content.assemble(
            f"{trial.number:>3} ",
            (f"{trial.iteration:>3} ", MUTED),
            (f"{mark} ", style),
            fit(row.word, 9),
            fit(counts, 17),
            line(trial.target or "", "$secondary") if width >= _ROOM_FOR_TARGET else "",
        )


class TrialsPage(Page):
    BINDINGS = [
        key("c", "cases", "sample", "List the cases that this trial was probed on."),
        key("o", "open_diff", "whole diff", "Open this trial's diff, uncut."),
    ]

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._trials, self._moved, self._detail = TrialList(), MovedCases(session), Document()
        self._shown: TrialRow | None = None

    def compose(self) -> ComposeResult:
        yield Vertical(self._trials, self._moved, id="left")
        yield self._detail

    def take_focus(self) -> None:
        self._trials.focus()

    def go_to(self, number: int) -> None:
        self._trials.move_to(number - 1)

    def sync(self) -> None:
        state, trials = self.session.state, self._trials
        rows = trial_rows(state)
        follows = len(rows) > len(trials.rows) and trials.cursor >= len(trials.rows) - 1
        trials.show(rows, "No trial yet. They begin once the baseline's failures are grouped.")
        if follows and self.session.is_going_on:
            trials.move_to(len(rows) - 1)
        entitle(trials, tally_in_words(rows) or "Trials", "counts are of samples" if rows else "")
        if (row := trials.current) is None:
            entitle(self._detail, "Trial")
            entitle(self._moved, "Cases moved")
            return
        trial, found = row.trial, row.trial.findings
        if row != self._shown:
            self._shown = row
            scores = trial_scores(state, trial) if found.probed else None
            self._moved.show_moved(scores, found.fixed, found.broken, " in the sample")
            self.refresh_bindings()
        entitle(self._detail, f"Trial {trial.number} · iteration {trial.iteration}")
        self._detail.show(_trial_text(row, self.session))

    def on_row_list_highlighted(self, event: RowList.Highlighted) -> None:
        if event.source is self._trials:
            self._detail.scroll_home(animate=False, immediate=True)
            self.sync()

    def on_row_list_chosen(self) -> None:
        self._detail.focus()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        row = self._trials.current
        if action == "cases":
            return row is not None and bool(row.trial.probes)
        return action != "open_diff" or (row is not None and bool(row.diff))

    def action_cases(self) -> None:
        self.list_part("sample")

    def list_part(self, part: str) -> None:
        if (row := self._trials.current) is None:
            return
        state, trial = self.session.state, row.trial
        if part == "target":
            title = f"The target of trial {trial.number}"
            best = state.best_before(trial.iteration).iteration
            self.list_cases(CaseSelection(title, trial.target_cases, best))
        elif part == "traced" and trial.traced:
            title = f"Broken, then fixed, by trial {trial.number}"
            cases = [*trial.traced.broken, *trial.traced.fixed]
            self.list_cases(CaseSelection(title, cases, trial.iteration))
        else:
            cases = probed_cases(state, trial)
            self.list_cases(CaseSelection("Probed", cases, trial_scores(state, trial)))

    def action_open_diff(self) -> None:
        if row := self._trials.current:
            self.app.push_screen(Pager(f"Diff of trial {row.trial.number}", row.diff))


def _trial_text(row: TrialRow, session: RunSession) -> Content:
    trial, (mark, style) = row.trial, trial_mark(row)
    outcome = row.outcome
    if trial.outcome == "open" and session.is_going_on:
        outcome = "Being proposed" if trial.version is None else "Being probed"
    evidence = [
        row.sample and link(f"It {row.sample}.", "screen.show_trial_part('sample')"),
        row.traced and link(row.traced, "screen.show_trial_part('traced')"),
        row.sample and Content.styled(SAMPLES, MUTED),
    ]
    target = line(trial.target or "", "$secondary")
    change = [
        ("Aimed at", target and link(target, "screen.show_trial_part('target')")),
        ("Summary", plain(trial.summary, limit=1500)),
        ("By", line(trial.author or "")),
        ("Cases quoted", line(cases_in_words(trial.quoted)) if trial.quoted else None),
    ]
    parts = [
        stacked([line(f"{mark} {outcome}", f"bold {style}"), *map(warning, row.caveats)]),
        section("Evidence", *evidence, aside="a sample"),
        section("The change", facts(change)),
        section("Diff", row.diff and coloured_diff(row.diff), aside=line((trial.sha or "")[:10])),
    ]
    return stacked(parts, gap=1)
