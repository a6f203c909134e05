"""`llmobs-tui apply`."""

from contextlib import suppress
from pathlib import Path

import click

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.repo.applying import NotApplied, apply_change
from llmobs_tui.engine.repo.repository import Repository
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.output import output_options, print_json, print_text, say


@click.command(epilog="Example: llmobs-tui apply && git diff")
@click.argument("run", required=False)
@output_options
def apply(run: str | None, headless: bool, as_json: bool) -> None:
    """Bring a run's winning change into your working tree.

    RUN is a run id or folder, and defaults to the newest run. Nothing is staged or committed, and
    on a conflict with your own edits no file is touched.
    """
    view = RunView.load(find_run(run, Path.cwd()))
    name, start, final = view.path.name, view.state.created.start_sha, view.state.final
    if view.state.created.kind != "experiment" or start is None:
        raise InputError(f"{name} is a {view.state.created.kind}, and has no change to apply.")
    if final is None:
        raise InputError(
            f"Run {name} has no verdict yet. Let it end, or use `llmobs-tui resume --finish`."
        )
    if final.verdict == "no_gain" or final.best_sha == start:
        raise NotApplied(f"The baseline is still the best version of run {name}: nothing to apply.")
    repo = _repository_with([start, final.best_sha], [Path.cwd(), view.path])
    files = apply_change(repo, repo.resolve(start), repo.resolve(final.best_sha))
    if final.verdict == "inconclusive":
        say("The verdict is inconclusive: the test cases did not confirm that this change helps.")
    if as_json:
        commits = {"start_sha": start, "best_sha": final.best_sha}
        print_json({"run_id": name, "verdict": final.verdict, **commits, "files": files})
    else:
        print_text(f"Applied run {name} to {counted(len(files), 'file')} in {repo.root}:")
        print_text("\n".join(f"  {file}" for file in files))
        print_text("Nothing is staged or committed. Review it with `git status` and `git diff`.")


def _repository_with(commits: list[str], folders: list[Path]) -> Repository:
    for folder in folders:
        with suppress(InputError):
            repo = Repository.around(folder)
            if all(map(repo.resolve, commits)):
                return repo
    raise InputError(
        f"The winning commit, {commits[-1][:12]}, is not in this repository. Run `apply` in the "
        "repository where the run was made, or fetch the run's branch from there."
    )
