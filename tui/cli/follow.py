"""Driving a run for a command: on a screen, or headless."""

from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.jobs.run import drive
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.published import result_document
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.output import Exit, opens_screen, print_json, say
from llmobs_tui.tui.cli.progress import HeadlessProgress


def run_and_show(
    folder: RunFolder,
    *,
    headless: bool,
    as_json: bool,
    finish: bool = False,
    experiment: Experiment | None = None,
) -> Exit:
    on_screen = opens_screen(headless, as_json)
    view = follow(folder, on_screen=on_screen, finish=finish, experiment=experiment)
    return show_outcome(view, as_json=as_json)


def follow(
    folder: RunFolder,
    *,
    on_screen: bool,
    finish: bool = False,
    experiment: Experiment | None = None,
) -> RunView:
    """Drives a folder of any kind, on a screen or with progress lines."""
    if on_screen:
        from llmobs_tui.tui.screens.app import show_run

        show_run(RunView.attach(folder), drive=True, finish=finish)
        return RunView.load(folder)
    with HeadlessProgress() as progress:
        return drive(folder, finish=finish, watcher=progress.update, experiment=experiment)


def show_outcome(view: RunView, *, as_json: bool) -> Exit:
    state = view.state
    if as_json:
        print_json(result_document(view))
        if state.final:
            say(state.final.reasoning)
    else:
        from llmobs_tui.tui.cli.summary import print_summary

        print_summary(view)
    if state.status == "completed":
        return Exit.DONE
    if state.status == "failed":
        say(f"Failed: {state.status_reason}")
    else:
        reason = state.status_reason or "The run has not reached its end."
        say(reason if reason.startswith("Stopped") else f"Stopped: {reason}")
        say(f"Go on with: llmobs-tui resume {state.created.id}")
    return Exit.FELL_SHORT
