"""A run's end as text: the iterations, the buckets and the verdict."""

import sys

from rich import box
from rich.console import Console
from rich.table import Table

from llmobs_tui.engine.domain.results import IterationRow
from llmobs_tui.engine.domain.wording import decision_in_words
from llmobs_tui.engine.results.wording import new_judge_in_words, spend_in_words
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.text.printable import safe_text

_BUCKETS_SHOWN = 5
_VERDICT_STYLES = {"improved": "bold green", "inconclusive": "bold yellow", "no_gain": "bold"}


def print_summary(view: RunView) -> None:
    state = view.state
    console = Console(width=None if sys.stdout.isatty() else 140)

    def line(text: str, style: str = "") -> None:
        console.print(safe_text(text, style), soft_wrap=True)

    if state.rows:
        console.print(_iterations(state.rows))
    for iteration, event in state.judge_changes.items():
        line(new_judge_in_words(iteration, event))
    if (census := view.census()) and census.descriptions:
        buckets = [f"{each.tag} {each.count}" for each in census.buckets if each.count]
        if hidden := len(buckets[_BUCKETS_SHOWN:]):
            buckets[_BUCKETS_SHOWN:] = [f"and {hidden} more"]
        line(f"Failures left ({census.coverage}): {', '.join(buckets)}")
    if state.spend:
        spent = (f"{role} {spend_in_words(spend)}" for role, spend in state.spend.items())
        line(f"Spent: {'; '.join(spent)}")
    line(f"Run: {view.path}")
    if final := state.final:
        line(f"Ended by: {final.stop_reason}\n")
        line(final.reasoning, _VERDICT_STYLES[final.verdict or "no_gain"])
        for warning in state.warnings:
            line(f"Warning: {warning}", "yellow")
        if final.best_sha:
            line(f"The change is on {state.created.branch}. Take it with: llmobs-tui apply")


def _iterations(rows: list[IterationRow]) -> Table:
    table = Table(
        title="Validation (gains here are provisional)", title_justify="left", box=box.SIMPLE_HEAD
    )
    for heading in ("#", "Score", "By case (95% interval)", "Fixed", "Broke"):
        table.add_column(heading, justify="right")
    table.add_column("Decision")
    table.add_column("Aimed at", overflow="fold")
    for row in rows:
        score = "" if row.evaluation is None else f"{row.after_score:.3f}"
        if row.errors:
            score += f" ({row.scored:,} of {row.scored + row.errors:,} scored)"
        evidence = ["", "", ""]
        if paired := row.paired:
            interval = f"{paired.delta:+.3f} ({paired.ci95[0]:+.3f}, {paired.ci95[1]:+.3f})"
            evidence = [interval, f"{len(row.fixed):,}", f"{len(row.broken):,}"]
        cells = [str(row.iteration), score, *evidence, decision_in_words(row), row.target or ""]
        table.add_row(*(safe_text(cell, one_line=True) for cell in cells))
    return table
