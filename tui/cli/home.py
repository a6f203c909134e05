"""Bare `llmobs-tui`."""

from pathlib import Path

from llmobs_tui.tui.cli.output import opens_screen, print_text, say
from llmobs_tui.tui.text.printable import printable


def open_home() -> None:
    if opens_screen(headless=False, as_json=False):
        from llmobs_tui.tui.screens.app import show_home

        show_home(Path.cwd())
        return

    from llmobs_tui.engine.results.index import summarize_runs

    runs = summarize_runs(Path.cwd())
    for run in runs:
        about = f"{run.verdict or '-':<12}  {printable(run.name, one_line=True)}"
        print_text(f"{run.id}  {run.status:<11}  {about}".rstrip())
    if not runs:
        say("No runs here yet. Try `llmobs-tui demo`, or `llmobs-tui init` and `llmobs-tui run`.")
