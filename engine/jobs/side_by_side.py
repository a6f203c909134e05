"""A comparison of results that two folders hold already, which makes no call."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

from llmobs_tui.engine.apps.git import Repository
from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.core.values import Fields, counted
from llmobs_tui.engine.evaluation.gate import check_gate_settings
from llmobs_tui.engine.evaluation.results import MIXED
from llmobs_tui.engine.jobs.app_source import app_diff
from llmobs_tui.engine.jobs.driver import Driver, Reporter
from llmobs_tui.engine.jobs.evaluation import EvaluationJob
from llmobs_tui.engine.jobs.history import (
    READS_ROW,
    SCORER,
    copied,
    copied_untied,
    fingerprints_of,
    same_metrics,
    task_of,
)
from llmobs_tui.engine.reports.iterations import VersionScores, best_scores, versions
from llmobs_tui.engine.store.events import (
    AppChanged,
    EvaluationOpened,
    Event,
    Noticed,
    RunCreated,
    StatusChanged,
    VersionAdded,
)
from llmobs_tui.engine.store.folder import RunFolder, new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.settings import current_experiment, dump_config
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView


class SideBySideJob(EvaluationJob):
    """Its folder is whole from the start."""

    kind, noun, screen, exports = "side-by-side", "comparison", "run", False
    pages = ("Scorecard", "Cases", "Details", "Checks")

    def prepare(self, journal: Journal, *, census_only: bool) -> BudgetConfig:
        return BudgetConfig()

    def reporters(self, journal: Journal) -> list[Reporter]:
        return []

    async def run(self, driver: Driver) -> None:
        return


def compare_stored(
    first: RunFolder, second: RunFolder, start: Path, gated_by: Experiment | None = None
) -> RunFolder:
    """Of a run, that is its best version on the validation cases. Raises `InputError`."""
    old, new = RunView.load(first), RunView.load(second)
    before, after = _results_of(old), _results_of(new)
    if not _are_scored_alike(old.state, new.state):
        raise InputError("The two were scored in different ways, so their scores do not compare.")
    has_row = (
        READS_ROW in old.state.created.fingerprints.keys() & new.state.created.fingerprints.keys()
    )
    known, task = old.cases(), partial(task_of, metric=new.state.settings.scorer, has_row=has_row)
    shared = [c for c in new.cases().values() if c.id in known and task(c) == task(known[c.id])]
    if not shared:
        raise InputError("The two have no case in common.")
    notices = list(_notices(old, new, len(shared)))
    config = new.state.config | {"gate": None}
    if gated_by:
        config |= _limits_of(gated_by, new.state)
        everything = [*new.cases().values()]
        warnings = check_gate_settings(gated_by.config, shared, everything, compares_two=True)
        notices += (Noticed(key=f"gate-{n}", message=text) for n, text in enumerate(warnings))
    created = _created(new, len(shared)).replace(config=config)
    metrics = same_metrics(old.state.created, new.state.created)
    if SCORER not in old.state.created.fingerprints.keys() & new.state.created.fingerprints.keys():
        metrics = [
            each.name for each in new.state.settings.metrics if each in old.state.settings.metrics
        ]
    every = [each.name for each in new.state.settings.metrics]
    folder = new_folder(start, "comparisons")
    try:
        write_cases(folder, "val", shared)
        ids = [case.id for case in shared]
        events = chain(
            notices,
            [AppChanged(diff=diff)] if (diff := _diff(old, new)) is not None else [],
            _side(0, old, before, ids, metrics),
            _side(1, new, after, ids, every),
            [StatusChanged(time=clock.now(), status="completed")],
        )
        begin_log(folder, created.replace(id=folder.path.name), events)
    except BaseException:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    return folder


def _limits_of(today: Experiment, state: RunState) -> Fields:
    """Today's gate and bounds, as settings for results that were measured as it says."""
    then = state.created.fingerprints
    if state.calls_app and not then:
        then = fingerprints_of(current_experiment(state), [])
    alike = {key for key, _ in fingerprints_of(today, []).items() & then.items()}
    bounded = {each.name: each for each in today.config.metrics if each.is_bounded}
    if today.config.gate and not alike >= {SCORER, *(f"metric:{name}" for name in bounded)}:
        raise InputError(
            f"The gate of {today.path.name} cannot be applied, since {state.created.id} was not "
            "scored and measured as that file says. Evaluate again."
        )
    metrics = [
        bounded[each.name].model_dump(mode="json", exclude_unset=True)
        if each.name in bounded and f"metric:{each.name}" in alike
        else each.model_dump(mode="json", exclude_unset=True, exclude={"min", "max"})
        for each in state.settings.metrics
    ]
    return {"gate": dump_config(today.config).get("gate"), "metrics": metrics}


def _results_of(view: RunView) -> VersionScores:
    if view.state.created.part == "failed":
        raise InputError(
            f"{view.path.name} took only cases that had failed, so it would flatter one side."
        )
    known = [each for each in versions(view.state) if each.key >= 0]
    scores = known[-1] if known and view.state.compares_two else best_scores(view.state, known)
    passes, count = scores.passes if scores else [], len(view.cases())
    is_whole = passes and all(each.scored + each.errors >= count for each in passes)
    if not (scores and is_whole) or MIXED in view.state.notices:
        raise InputError(f"{view.path.name} has no finished scores to compare.")
    return scores


def _are_scored_alike(old: RunState, new: RunState) -> bool:
    prints = [state.created.fingerprints.get(SCORER) for state in (old, new)]
    return prints[0] == prints[1] if all(prints) else _scoring(old) == _scoring(new)


def _scoring(state: RunState) -> object:
    """All that any kind of folder records of how an output becomes a score."""
    run = state.created
    notes = state.scoring_revisions[state.best_row.scoring_revision if state.kept else -1].notes
    judge = (
        (run.evaluators, run.models.get("judge"), run.judge_prompt, notes) if run.judged else None
    )
    # A results file brings its own scores, and only its name says what they are.
    scorer = (state.settings.scorer, run.scorers) if state.calls_app else (run.name, run.evaluators)
    return run.maximize, scorer, judge, state.config.get("conversation")


def _notices(old: RunView, new: RunView, shared: int) -> Iterator[Event]:
    if shared < max(len(old.cases()), len(new.cases())):
        sizes = f"{len(old.cases()):,} and {len(new.cases()):,}"
        message = (
            f"Of their {sizes} cases, only the {counted(shared, 'case')} in both are compared."
        )
        yield Noticed(key="shared", message=message)
    if old.state.searches or new.state.searches:
        message = "A run's changes were chosen on its validation cases, so this is no verdict."
        yield Noticed(key="validation", message=message)


def _created(new: RunView, shared: int) -> RunCreated:
    own = new.state.created
    kept = {"name", "config_path", "goal", "evaluators", "maximize", "pass_at", "judged", "models"}
    part = "shared" if shared < own.val_count else own.part
    return RunCreated(
        **own.model_dump(include=kept | {"repo_root", "scorers", "judge_prompt"}),
        kind=SideBySideJob.kind,
        mode="evaluate",
        id="",
        time=clock.now(),
        val_count=shared,
        part=part,
        out_of=own.out_of or own.val_count,
    )


def _diff(old: RunView, new: RunView) -> str | None:
    root = Path(new.state.created.config_path or "").parent
    if old.state.searches and new.state.searches and new.state.created.repo_root:
        with suppress(ExpectedError):  # its commits may be gone
            repo = Repository.around(Path(new.state.created.repo_root))
            files = [str(root / name) for name in new.state.created.files]
            return repo.diff(old.state.best.sha, new.state.best.sha, files)
    return app_diff(old.own_folder, new.own_folder, root)


def _side(
    number: int, view: RunView, scores: VersionScores, cases: list[str], metrics: list[str]
) -> Iterator[Event]:
    created = view.state.created
    sha = view.state.evaluations[scores.evaluation].version.sha
    sha = sha or ("" if created.uncommitted else created.commit) or ""
    yield VersionAdded(version=Version(number=number, sha=sha, name=created.id))
    yield EvaluationOpened(
        number=number,
        version=number,
        iteration=number,
        sha=sha,
        split="val",
        case_count=len(cases),
        passes=len(scores.passes),
    )
    for output, score in copied(view, scores.passes, cases, number, metrics):
        yield from filter(None, (output, score))
    if len(cases) == len(view.cases()):
        yield from copied_untied(scores.passes, number)
