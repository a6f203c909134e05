"""The census of logs or results: a folder like a run's, with one evaluation and no iterations."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from llmobs_tui.engine.core.config.models import Role
from llmobs_tui.engine.core.config.rubrics import Rubric
from llmobs_tui.engine.core.errors import ExpectedError, InputError, RunFailed
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.notes import Request, check_note_text
from llmobs_tui.engine.core.results import JUDGE_PROMPT_VERSION
from llmobs_tui.engine.core.score import Objective, Score
from llmobs_tui.engine.core.values import Json, counted, listed, storable
from llmobs_tui.engine.data.labels import open_labels
from llmobs_tui.engine.data.logs.rows import RESULTS
from llmobs_tui.engine.data.results import Result, ResultsFile
from llmobs_tui.engine.jobs.driver import Driver, Watcher
from llmobs_tui.engine.jobs.on_logs import (
    begin_folder,
    check_model,
    check_named_labels,
    environment_of,
    open_models,
    record_budget,
    stored_settings,
)
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.review.judge import LogJudge, judge_cases
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.review.settings import (
    CENSUS_ROLES,
    CensusSettings,
    load_census_settings,
)
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import RunFolder, make_home, new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.state import RunState

EVALUATION = 0
_NOT_JUDGED = "A person labelled it, so the judge was not asked."
_NO_MODEL = (
    "A census needs a model. Give --model NAME, or --provider local for the embedded one, or a "
    "[model] table in experiment.toml or in --config FILE."
)


@dataclass(frozen=True)
class Source:
    """What a census is of, and where its labels are."""

    logs: Sequence[Path]
    labels: Path | None = None  # None: beside the first log
    follows_review: bool = False

    def stored(self) -> dict[str, Json]:
        return {
            "logs": [storable(str(log.resolve())) for log in self.logs],
            "labels": self.labels and storable(str(self.labels.resolve())),
            "follows_review": self.follows_review,
        }

    def read_labels(self) -> dict[str, Label]:
        check_named_labels(self.labels)
        return open_labels(self.logs, self.labels).current_labels


@dataclass(frozen=True)
class CensusPlan:
    source: Source
    file: ResultsFile
    objective: Objective
    evaluators: str
    settings: CensusSettings
    config_path: Path | None
    model_flags: Mapping[str, str]
    labels: Mapping[str, Label] = field(default_factory=dict)
    rubric: Rubric | None = None  # with one, a judge's scores stand in place of the file's

    @property
    def model_roles(self) -> tuple[Role, ...]:
        """Where people have described every failure, there is only grouping to do."""
        if self.rubric and any(each.case.id not in self.labels for each in self.file.results):
            return ("judge", *self.settings.model_roles)
        if self.labels and not any(map(self._needs_describing, self.file.results)):
            return tuple(role for role in self.settings.model_roles if role != "describer")
        return self.settings.model_roles

    def _needs_describing(self, result: Result) -> bool:
        if label := self.labels.get(result.case.id):
            return label.label == "fail" and not label.observation
        return isinstance(result.score, Score) and self.objective.fails(result.score.value)


def objective_for(
    file: ResultsFile, labels: Mapping[str, Label], maximize: bool, pass_at: float | None
) -> Objective:
    """Where failure begins is assumed only for scores from 0 to 1, of which more is better."""
    if not (scores := file.scores) and not any(each.case.id in labels for each in file.results):
        strays = f" The labels are for other ids, such as {listed([*labels], 3)}." if labels else ""
        raise InputError(
            f"No row of {file.path} has a score or a label, so none is known to fail.{strays} "
            "Label some with `llmobs-tui review`, or have a judge score them with --rubric FILE. "
            "If a column holds scores, name it with --score, or one of references with --expected."
        )
    if pass_at is None and scores and not (maximize and min(scores) >= 0 and max(scores) <= 1):
        raise InputError(
            f"The scores in {file.path} run from {min(scores):g} to {max(scores):g}. "
            "Give the worst one that passes with --pass-at."
        )
    return Objective(maximize, 1.0 if pass_at is None else pass_at)


def check_settings(settings: CensusSettings, roles: Iterable[Role]) -> None:
    """Raises `InputError` for what can be known before anything is written or paid for."""
    environment_of(settings)  # a missing env_file is refused even where no model is called
    for text in settings.domain_notes:
        check_note_text(text)
    for role in roles:
        check_model(settings, role, _NO_MODEL)


def create_census(plan: CensusPlan, start: Path, output: Path | None = None) -> RunFolder:
    """In `output`, or else among the censuses of the repository around `start`."""
    folder = new_folder(start, "censuses") if output is None else _empty_folder(output)
    file, settings = plan.file, plan.settings
    write_cases(folder, "val", (result.case for result in file.results))
    name = listed([log.resolve().name if log.is_dir() else log.name for log in plan.source.logs], 1)
    beside = {"model_flags": dict(plan.model_flags)} | plan.source.stored()
    judge = {"rubric": plan.rubric.model_dump()} if plan.rubric else {}
    roles: tuple[Role, ...] = ("judge", *CENSUS_ROLES) if plan.rubric else CENSUS_ROLES
    name = f"labels of {name}" if plan.source.follows_review else name
    created = begin_folder(folder, name, settings, plan.config_path, beside | judge).replace(
        kind="census",
        goal=settings.goal or "",
        evaluators=plan.evaluators,
        maximize=plan.objective.maximize,
        pass_at=plan.objective.pass_at,
        models={r: settings.model.for_role(r).label for r in roles if settings.model},
        judged=plan.rubric is not None,
        val_count=len(file.results),
    )
    notices = [] if plan.source.follows_review else _notices(plan)
    events = results_as_events(file.results, len(file.results))
    begin_log(
        folder, created, *notices, *(e for e in events if not (plan.rubric and e.type == "score"))
    )
    return folder


def _empty_folder(path: Path) -> RunFolder:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Name a new or empty folder.")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path} cannot be made: {error.strerror}.") from None
    return RunFolder(path.resolve())


def _notices(plan: CensusPlan) -> Iterator[ev.Noticed]:
    file, labels = plan.file, plan.labels
    found = ", ".join(f'{part} from "{column}"' for part, column in file.columns.items())
    read = f"Read {found}." if file.format == RESULTS else f"Read as {file.format}."
    yield ev.Noticed(key="columns", level="info", message=read)
    for number, warning in enumerate(file.warnings):
        yield ev.Noticed(key=f"reading-{number}", message=storable(warning))
    if strays := sorted(labels.keys() - {each.case.id for each in file.results}):
        message = f"The logs hold no row for {counted(len(strays), 'label')}: {listed(strays)}."
        yield ev.Noticed(key="stray_labels", message=storable(message))
    unlabelled = [each for each in file.results if each.case.id not in labels]
    if plan.rubric:
        aside = " The logs' own scores are not used." if file.scores else ""
        message = f"A judge scores the {counted(len(unlabelled), 'row')} with no label.{aside}"
        yield ev.Noticed(key="rubric", level="info", message=message)
        return
    if "score" not in file.columns and "expected" in file.columns:
        message = (
            "No score column was found, so each output was compared exactly with its reference. "
            "Name one with --score."
        )
        yield ev.Noticed(key="exact", message=message)
    if unscored := sum(not isinstance(each.score, Score) for each in unlabelled):
        lacking = "No score or label" if labels else "No score"
        message = (
            f"{lacking} for {unscored:,} of {counted(len(file.results), 'row')}"
            f"{' when the census began' if labels else ''}, "
            "which count as neither passes nor failures."
        )
        yield ev.Noticed(key="unscored", message=message)


def results_as_events(results: Iterable[Result], case_count: int) -> Iterator[ev.Event]:
    """`case_count` includes those that the census holds already."""
    yield ev.EvaluationOpened(
        number=EVALUATION, sha="", split="val", iteration=0, case_count=case_count, passes=1
    )
    for result in results:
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


def census_settings(state: RunState) -> CensusSettings:
    """The connection and the budget are read afresh, since they may have been fixed."""
    settings = stored_settings(state)
    if (path := state.created.config_path) is None or not Path(path).is_file():
        return settings
    fresh = load_census_settings(Path(path), state.settings.model_flags)
    return settings.model_copy(
        update={"model": fresh.model, "env_file": fresh.env_file, "budget": fresh.budget}
    )


def drive_census(
    journal: Journal, watcher: Watcher | None, settings: CensusSettings | None = None
) -> ExpectedError | None:
    """Finishes the census, takes in new labels, and serves the requests that wait. Blocks."""
    settings = settings or census_settings(journal.state)
    record_budget(journal, settings.budget)
    return Driver(journal, settings.budget, watcher=watcher).run(partial(_take_and_serve, settings))


async def _take_and_serve(settings: CensusSettings, driver: Driver) -> None:
    state = driver.journal.state
    async with open_models(settings, driver) as models:
        taker, labels = driver.census_taker(models, settings), OutputLabels(driver.journal.view)
        labels.keep_copy()
        if state.created.judged and not state.censuses:
            await _judge_unlabelled(settings, driver, models, labels)
        if not state.is_done:
            await taker.take(0, state.evaluations[EVALUATION], 0)
        elif labels.file.rows or state.censuses[-1].opened.labels:
            await taker.handle(Request(action="use_labels"))
        await driver.serve(taker)
    census = state.censuses[-1]
    if census.failing_total and settings.census.max_described and not census.descriptions:
        raise RunFailed("No failure could be described.")


async def _judge_unlabelled(
    settings: CensusSettings, driver: Driver, models: Models, labels: OutputLabels
) -> None:
    journal, state = driver.journal, driver.journal.state
    evaluation = state.evaluations[EVALUATION]
    rows, labelled = evaluation.passes[0], labels.on(evaluation.passes[0])
    if rows.errors:  # a resumed census tries these again
        journal.record(ev.ErrorsCleared(evaluation=EVALUATION, rep=0))
    unjudged = ev.ScoreRecorded(evaluation=EVALUATION, case="", rep=0, error=_NOT_JUDGED)
    for case in labelled:
        if not rows.is_finished(case):
            journal.record(unjudged.replace(case=case))
    if not (unlabelled := [case for case in journal.view.cases() if case not in labelled]):
        return
    model = models.for_role("judge")
    began_with = (state.created.models.get("judge"), state.created.judge_prompt)
    if rows.scored and (model.label, JUDGE_PROMPT_VERSION) != began_with:
        raise InputError("This census began with another judge, and scores of two do not mix.")
    assert settings.model is not None
    rubric, notes = Rubric.model_validate(state.config["rubric"]), journal.notes_for("judge")[0]
    judge = LogJudge(model, settings.model.for_role("judge"), rubric, notes, make_home(Path.cwd()))
    await judge_cases(journal, judge, evaluation, unlabelled, settings.concurrency)
    if causes := [cause for case in unlabelled if (cause := rows.error(case))]:
        message = f"No judgement for {len(causes):,} of {len(unlabelled):,} rows. {causes[-1]}"
        if not rows.scored:
            raise RunFailed(message)
        journal.notice("unscored", message)
