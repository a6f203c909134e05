"""`llmobs-tui apply`."""

from pathlib import Path

import click

from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.apply import plan_apply
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.output import output_options, print_json, print_text, say


@click.command(epilog="Example: llmobs-tui apply && git diff")
@click.argument("run", required=False)
@output_options
def apply(run: str | None, headless: bool, as_json: bool) -> None:
    """Bring a run's winning change into your working tree.

    RUN is a run id or folder, and defaults to this folder's newest run. Nothing is staged or
    committed, and on a conflict with your own edits no file is touched.
    """
    winner = plan_apply(RunView.load(find_run(run, Path.cwd())), Path.cwd())
    name, files = winner.run_id, winner.apply()
    if winner.warning:
        say(winner.warning)
    if as_json:
        commits = {"start_sha": winner.start_sha, "best_sha": winner.best_sha}
        print_json({"run_id": name, "verdict": winner.verdict, **commits, "files": files})
    else:
        print_text(f"Applied run {name} to {counted(len(files), 'file')} in {winner.root}:")
        print_text("\n".join(f"  {file}" for file in files))
        print_text("Nothing is staged or committed. Review it with `git status` and `git diff`.")
