"""The census of a results file: a folder like a run's, with one evaluation and no iterations."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.base import clock
from llmobs_tui.engine.base.errors import InputError, RunStopped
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
from llmobs_tui.engine.jobs.driver import drop_stale_controls, obey_controls, serve_census_requests
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.roles import Models, check_role
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import RunFolder, new_folder
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.published import publish
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

EVALUATION = 0
_TICK_SECONDS = 0.1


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
    """In `output`, or else on the subfolder of censuses of the repository around `start`."""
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


def serve_requests(
    folder: RunFolder, watcher: Callable[[RunView], None] = lambda view: None
) -> RunView:
    """Finishes the census if it is unfinished, then serves the requests that wait. Blocks."""
    with Journal.open(folder) as journal:
        try:
            asyncio.run(_supervised(journal, watcher))
        finally:
            journal.sync()
            publish(journal.view)
    watcher(journal.view)
    return journal.view


def current_settings(state: RunState) -> CensusSettings:
    """The connection is read afresh: it may have been mended, and a stored one has keys masked."""
    stored = dict(state.config)
    model_flags = stored.pop("model_flags", {})
    settings = CensusSettings.model_validate(stored)
    if (path := state.created.config_path) is None or not Path(path).is_file():
        return settings
    fresh = load_census_settings(Path(path), model_flags)
    return settings.model_copy(update={"model": fresh.model, "env_file": fresh.env_file})


async def _supervised(journal: Journal, watcher: Callable[[RunView], None]) -> None:
    meter = Meter(journal, BudgetConfig())
    drop_stale_controls(journal)
    work = asyncio.create_task(_take_and_serve(journal, meter))
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, work.cancel)
    while not work.done():
        obey_controls(journal, meter, meter.close)
        watcher(journal.view)
        await asyncio.wait([work], timeout=_TICK_SECONDS)
    try:
        work.result()
    except (asyncio.CancelledError, RunStopped) as stop:
        if journal.state.status == "running":
            _set_status(journal, "stopped", str(stop) or "Interrupted.")


async def _take_and_serve(journal: Journal, meter: Meter) -> None:
    state, settings = journal.state, current_settings(journal.state)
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
        if state.status != "completed":
            _set_status(journal, "running")
            await taker.take(0, state.evaluations[EVALUATION], 0)
            census = state.censuses[-1]
            if census.failing_total and settings.census.max_described and not census.descriptions:
                _set_status(journal, "failed", "No failure could be described.")
            else:
                _set_status(journal, "completed")
        await serve_census_requests(journal, taker)
    finally:
        await models.close()


def _set_status(journal: Journal, status: ev.Status, reason: str = "") -> None:
    journal.record(ev.StatusChanged(time=clock.now(), status=status, reason=reason))
