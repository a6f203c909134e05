"""Driving a run for a command: on a screen, or headless."""

from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.runs.folder import RunFolder
from llmobs_tui.engine.runs.upstream_files import config_document
from llmobs_tui.engine.runs.view import RunView
from llmobs_tui.tui.cli.output import Exit, opens_screen, print_json, say
from llmobs_tui.tui.cli.progress import HeadlessProgress


def refuse_human_without_screen(config: Config) -> None:
    if config.proposer.resolved_kind == "human":
        raise InputError(
            'A proposer of kind = "human" needs the screen, and a headless run asks nothing. '
            "Run this in a terminal, without --headless and --json."
        )


def run_and_show(
    folder: RunFolder,
    *,
    headless: bool,
    as_json: bool,
    finish: bool = False,
    experiment: Experiment | None = None,
) -> Exit:
    if opens_screen(headless, as_json):
        from llmobs_tui.tui.app import show_run

        show_run(RunView.attach(folder), drive=True, finish=finish)
        view = RunView.load(folder)
    else:
        from llmobs_tui.engine.loop.driver import drive

        with HeadlessProgress() as progress:
            view = drive(folder, finish=finish, watcher=progress.update, experiment=experiment)
    return show_outcome(view, as_json=as_json)


def show_outcome(view: RunView, *, as_json: bool) -> Exit:
    state = view.state
    if as_json:
        print_json(config_document(view) | {"run_dir": str(view.path)})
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
        say(f"Stopped: {state.status_reason or 'the run has not reached its end.'}")
        say(f"Go on with: llmobs-tui resume {state.created.id}")
    return Exit.FELL_SHORT
