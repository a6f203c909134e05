"""The job of a run, which searches for a better version of the app, and that of upstream's runs."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.apps.baseline import kept_files
from llmobs_tui.engine.apps.git import NotApplied, Repository, apply_change
from llmobs_tui.engine.apps.scratch import remove_tree
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.datadog.export.run_exporter import RunExporter
from llmobs_tui.engine.datadog.reporter import ExperimentReporter
from llmobs_tui.engine.jobs.assembly import ExperimentJob, assemble
from llmobs_tui.engine.jobs.driver import Driver, Reporter
from llmobs_tui.engine.jobs.job import Job, Winner, verdict_of
from llmobs_tui.engine.reports.document import Document
from llmobs_tui.engine.reports.fidelity import fidelity_json
from llmobs_tui.engine.reports.summary import run_summary
from llmobs_tui.engine.search.loop import search
from llmobs_tui.engine.search.proposers.outside import refuse_without_screen
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.published import result_document
from llmobs_tui.engine.store.settings import current_experiment
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView


class RunJob(ExperimentJob):
    kind = "experiment"
    noun = "run"
    pages = ("Overview", "Iterations", "Cases", "Details", "Checks", "Trials")

    def check_code(self, view: RunView, experiment: Experiment) -> None:
        Repository.of_run(view.state)

    def check_resume(self, state: RunState, *, has_screen: bool, finish: bool) -> list[str]:
        config = current_experiment(state).config
        if not (has_screen or finish):
            refuse_without_screen(config)
        if state.final and config.max_iterations > (state.max_iterations or 0):
            return [
                "This run has its verdict, so a higher max_iterations does not reopen it. To go on "
                f"from what it learned: llmobs-tui run --from {state.created.id}"
            ]
        return []

    def reporters(self, journal: Journal) -> list[Reporter]:
        folder, backend = journal.view.own_folder, journal.state.backend
        reporters: list[Reporter] = []
        if backend and backend.experiment_id:
            reporters.append(ExperimentReporter(self.experiment, folder))
        if self.experiment.config.export:
            reporters.append(RunExporter(self.experiment, folder))
        return reporters

    async def run(self, driver: Driver) -> None:
        state = driver.journal.state
        # A run killed just after its verdict goes on, to clear its worktree away.
        if state.status == "completed":
            return
        driver.journal.enter("setup")
        async with assemble(self.experiment, driver) as run, driver.serving(run.census):
            await search(run, driver.step_done, finish=driver.finish)
        remove_tree(kept_files(Repository.of_run(state), state.created.id))

    def summary(self, view: RunView) -> Document:
        return run_summary(view)

    def to_json(self, view: RunView) -> dict[str, Json]:
        return result_document(view) | {"fidelity": fidelity_json(view)}

    def conclusion(self, view: RunView) -> list[str]:
        return [view.state.final.reasoning] if view.state.final else []

    def winner(self, view: RunView, start: Path) -> Winner:
        """It goes to the repository around `start`, or else to the run's own."""
        name, created, final = view.path.name, view.state.created, verdict_of(view)
        if final.verdict == "no_gain" or final.best_sha == created.start_sha:
            earlier = " The winner that it began with is applied from the run that made it."
            raise NotApplied(
                f"The baseline is still the best version of run {name}: nothing to apply."
                + (earlier if created.checkout_sha else "")
            )
        for place in (start, view.path):
            with suppress(InputError):
                repo = Repository.around(place)
                before, best = repo.resolve(view.state.checkout_sha), repo.resolve(final.best_sha)
                return _BestCommit(name, final.verdict, before, best, repo)
        raise InputError(
            f"The winning commit, {final.best_sha[:12]}, is not in this repository. Run `apply` in "
            "the repository where the run was made, or fetch the run's branch from there."
        )


@dataclass(frozen=True)
class _BestCommit(Winner):
    repo: Repository

    @property
    def root(self) -> Path:
        return self.repo.root

    @property
    def diff(self) -> str:
        return self.repo.diff(self.start_sha, self.best_sha)

    def apply(self) -> list[str]:
        return apply_change(self.repo, self.start_sha, self.best_sha)


class UpstreamJob(Job):
    """A run that was read from upstream's files. It has no event log, and is only shown."""

    kind = "foreign"
    noun = "foreign run"
    pages = ("Overview", "Iterations", "Cases", "Details", "Checks")

    async def run(self, driver: Driver) -> None:
        raise InputError("A run of the upstream skill cannot be resumed here.")

    def summary(self, view: RunView) -> Document:
        return run_summary(view)
