"""Brings the winning change of a run into the user's files, from a command or from a screen."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.jobs.rubric_run import BestRubric
from llmobs_tui.engine.repo.applying import NotApplied, apply_change
from llmobs_tui.engine.repo.repository import Repository
from llmobs_tui.engine.store.view import RunView


@dataclass(frozen=True)
class Winner:
    run_id: str
    verdict: str | None
    repo: Repository
    start_sha: str
    best_sha: str

    @property
    def root(self) -> Path:
        return self.repo.root

    @property
    def diff(self) -> str:
        return self.repo.diff(self.start_sha, self.best_sha)

    @property
    def files(self) -> list[str]:
        """From the top of the repository."""
        options = ("-r", "-z", "--name-only", "--no-renames")
        return self.repo.git.records("diff-tree", *options, self.start_sha, self.best_sha)

    @property
    def warning(self) -> str | None:
        if self.verdict != "inconclusive":
            return None
        return "The verdict is inconclusive: the test cases did not confirm that this change helps."

    def apply(self) -> list[str]:
        """The paths that it wrote or removed. Raises `NotApplied` with no file touched."""
        return apply_change(self.repo, self.start_sha, self.best_sha)


def plan_apply(view: RunView, folder: Path) -> Winner | BestRubric:
    """Writes nothing. The change goes to the repository around `folder`, or else the run's own."""
    if view.state.kind.has_rubric_as_app:
        return BestRubric.of(view)
    name, created, final = view.path.name, view.state.created, view.state.final
    if not view.state.kind.searches or created.start_sha is None:
        raise InputError(f"{name} is a {view.state.kind.noun}, and has no change to apply.")
    if final is None:
        raise InputError(
            f"Run {name} has no verdict yet. Let it end, or use `llmobs-tui resume --finish`."
        )
    if final.verdict == "no_gain" or final.best_sha == created.start_sha:
        earlier = " The winner that it began with is applied from the run that made it."
        raise NotApplied(
            f"The baseline is still the best version of run {name}: nothing to apply."
            + (earlier if created.checkout_sha else "")
        )
    for place in (folder, view.path):
        with suppress(InputError):
            repo = Repository.around(place)
            start, best = repo.resolve(view.state.checkout_sha), repo.resolve(final.best_sha)
            return Winner(name, final.verdict, repo, start, best)
    raise InputError(
        f"The winning commit, {final.best_sha[:12]}, is not in this repository. Run `apply` in the "
        "repository where the run was made, or fetch the run's branch from there."
    )
