"""The census of a results file: a folder like a run's, with one evaluation and no iterations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llmobs_tui.engine.base import clock
from llmobs_tui.engine.base.errors import InputError, RunFailed
from llmobs_tui.engine.base.values import counted, storable
from llmobs_tui.engine.census.taker import CensusTaker
from llmobs_tui.engine.config.census_settings import (
    CENSUS_ROLES,
    CensusSettings,
    load_census_settings,
)
from llmobs_tui.engine.config.experiment import BudgetConfig
from llmobs_tui.engine.config.loading import model_environment
from llmobs_tui.engine.domain.notes import Note, check_note_text
from llmobs_tui.engine.domain.score import Objective, Score
from llmobs_tui.engine.importers.results_file import ResultsFile
from llmobs_tui.engine.jobs.driver import Driver, Watcher
from llmobs_tui.engine.models.roles import Models, check_role
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import RunFolder, new_folder
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.settings import trusted_part
from llmobs_tui.engine.store.state import RunState

EVALUATION = 0


@dataclass(frozen=True)
class CensusPlan:
    file: ResultsFile
    objective: Objective
    evaluators: str
    settings: CensusSettings
    config_path: Path | None
    model_flags: Mapping[str, str]


def objective_for(file: ResultsFile, maximize: bool, pass_at: float | None) -> Objective:
    """Where failure begins is assumed only for scores from 0 to 1, of which more is better."""
    if not (scores := file.scores):
        raise InputError(f"No row of {file.path} has a score, so none is known to fail.")
    if pass_at is None and not (maximize and min(scores) >= 0 and max(scores) <= 1):
        raise InputError(
            f"The scores in {file.path} run from {min(scores):g} to {max(scores):g}. "
            "Give the worst one that passes with --pass-at."
        )
    return Objective(maximize, 1.0 if pass_at is None else pass_at)


def check_plan(plan: CensusPlan) -> None:
    """Raises `InputError` for what can be known before anything is written or paid for."""
    model, env = plan.settings.model, environment_of(plan.settings)
    for text in plan.settings.domain_notes:
        check_note_text(text)
    for role in plan.settings.model_roles:
        if model is None or not model.for_role(role).names_a_model:
            raise InputError(
                "A census needs a model. Give --model NAME, or --provider local for the embedded "
                "one, or a [model] table in experiment.toml or in --config FILE."
            )
        check_role(model, env, role)


def create_census(plan: CensusPlan, start: Path, output: Path | None = None) -> RunFolder:
    """In `output`, or else among the censuses of the repository around `start`."""
    folder = new_folder(start, "censuses") if output is None else _empty_folder(output)
    file, settings = plan.file, plan.settings
    write_cases(folder, "val", (result.case for result in file.results))
    for text in settings.domain_notes:
        Inbox(folder.inbox).add(Note(text=text))
    created = ev.RunCreated(
        kind="census",
        id=folder.path.name,
        time=clock.now(),
        name=storable(file.path.name),
        config=settings.model_dump(mode="json") | {"model_flags": dict(plan.model_flags)},
        config_path=plan.config_path and str(plan.config_path.resolve()),
        evaluators=plan.evaluators,
        maximize=plan.objective.maximize,
        pass_at=plan.objective.pass_at,
        models={r: settings.model.for_role(r).label for r in CENSUS_ROLES if settings.model},
        val_count=len(file.results),
    )
    begin_log(folder, created, *_notices(file), *_evaluation(file))
    return folder


def _empty_folder(path: Path) -> RunFolder:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Name a new or empty folder.")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path} cannot be made: {error.strerror}.") from None
    return RunFolder(path.resolve())


def _notices(file: ResultsFile) -> Iterator[ev.Noticed]:
    found = ", ".join(f'{part} from "{column}"' for part, column in file.columns.items())
    yield ev.Noticed(key="columns", level="info", message=f"Read {found}.")
    if "score" not in file.columns:
        message = (
            "No score column was found, so each output was compared exactly with its reference. "
            "Name one with --score."
        )
        yield ev.Noticed(key="exact", message=message)
    if unscored := len(file.results) - len(file.scores):
        message = (
            f"No score for {unscored:,} of {counted(len(file.results), 'row')}, "
            "which count as neither passes nor failures."
        )
        yield ev.Noticed(key="unscored", message=message)


def _evaluation(file: ResultsFile) -> Iterator[ev.Event]:
    yield ev.EvaluationOpened(
        number=EVALUATION, sha="", split="val", iteration=0, case_count=len(file.results), passes=1
    )
    for result in file.results:
        case, score = result.case.id, result.score
        yield ev.OutputRecorded(
            evaluation=EVALUATION, case=case, rep=0, output=result.output, trace=result.trace
        )
        if isinstance(score, Score):
            yield ev.ScoreRecorded(
                evaluation=EVALUATION,
                case=case,
                rep=0,
                score=score.value,
                justification=score.justification,
            )
        else:
            yield ev.ScoreRecorded(evaluation=EVALUATION, case=case, rep=0, error=score.cause)


def environment_of(settings: CensusSettings) -> dict[str, str]:
    return model_environment(settings.model, Path(settings.env_file) if settings.env_file else None)


def current_settings(state: RunState) -> CensusSettings:
    """The connection is read afresh: it may have been mended, and a stored one has keys masked."""
    stored = {key: value for key, value in state.config.items() if key != "model_flags"}
    settings = CensusSettings.model_validate(trusted_part(stored))
    if (path := state.created.config_path) is None or not Path(path).is_file():
        return settings
    fresh = load_census_settings(Path(path), state.settings.model_flags)
    return settings.model_copy(update={"model": fresh.model, "env_file": fresh.env_file})


def drive_census(journal: Journal, watcher: Watcher | None) -> None:
    """Finishes the census if it is unfinished, then serves the requests that wait. Blocks."""
    settings = current_settings(journal.state)
    Driver(journal, BudgetConfig(), watcher=watcher).run(partial(_take_and_serve, settings))


async def _take_and_serve(settings: CensusSettings, driver: Driver) -> None:
    journal, meter, state = driver.journal, driver.meter, driver.journal.state
    models = Models(settings.model, environment_of(settings), meter, journal, settings.concurrency)
    taker = CensusTaker(
        journal,
        models,
        meter,
        settings.census,
        concurrency=settings.concurrency,
        seed=settings.seed,
    )
    try:
        if not state.is_done:
            await taker.take(0, state.evaluations[EVALUATION], 0)
        await driver.serve(taker)
    finally:
        await models.close()
    census = state.censuses[-1]
    if census.failing_total and settings.census.max_described and not census.descriptions:
        raise RunFailed("No failure could be described.")
