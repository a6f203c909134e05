"""Brings the winning change of a run into the user's files, from a command or from a screen."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.apps.git import NotApplied, Repository, apply_change
from llmobs_tui.engine.core.config.rubrics import read_rubric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.results import FinalResult
from llmobs_tui.engine.review.judge import task_of
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.rubrics import diff_between, read_version, version_path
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


@dataclass(frozen=True)
class BestRubric:
    """The winner of a rubric's run. `apply` puts it in place of the one that it began with."""

    run_id: str
    verdict: str | None
    start_sha: str
    best_sha: str
    folder: RunFolder
    original: Path

    @classmethod
    def of(cls, view: RunView) -> "BestRubric":
        state, name = view.state, view.path.name
        final = _verdict_of(view)
        if final.verdict == "no_gain":
            raise NotApplied(f"No change to the rubric did better in {name}: nothing is written.")
        shas = (state.created.start_sha or "", final.best_sha)
        return cls(name, final.verdict, *shas, view.own_folder, Path(task_of(state).rubric_path))

    @property
    def path(self) -> Path:
        return version_path(self.folder, self.best_sha)

    @property
    def root(self) -> Path:
        return self.original.parent

    @property
    def diff(self) -> str:
        return diff_between(self.folder, self.original.name, self.start_sha, self.best_sha)

    @property
    def files(self) -> list[str]:
        return [self.original.name]

    @property
    def warning(self) -> str | None:
        if self.verdict != "inconclusive":
            return None
        return "The verdict is inconclusive: the held-out labels did not confirm that it is better."

    def apply(self) -> list[str]:
        began_with = read_version(self.folder, self.start_sha)
        if not self.original.is_file() or redact(read_rubric(self.original)) != began_with:
            raise NotApplied(
                f"{self.original} is no longer the rubric that the run began with, and is left as "
                f"it is. The new one is {self.path}"
            )
        self.write(self.original)
        return self.files

    def write(self, path: Path) -> None:
        try:
            write_atomically(path.resolve(), read_version(self.folder, self.best_sha) + "\n")
        except OSError as error:
            raise NotApplied(
                f"{path} cannot be written: {error.strerror}. The new rubric is {self.path}"
            ) from None


def plan_apply(view: RunView, folder: Path) -> Winner | BestRubric:
    """Writes nothing. The change goes to the repository around `folder`, or else the run's own."""
    if view.state.kind.has_rubric_as_app:
        return BestRubric.of(view)
    name, created = view.path.name, view.state.created
    if not view.state.searches or created.start_sha is None:
        raise InputError(f"{name} is a {view.state.kind.noun}, and has no change to apply.")
    final = _verdict_of(view)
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


def _verdict_of(view: RunView) -> FinalResult:
    if view.state.final is None:
        raise InputError(
            f"Run {view.path.name} has no verdict yet. Let it end, or use "
            "`llmobs-tui resume --finish`."
        )
    return view.state.final
