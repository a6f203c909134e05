"""The census of logs or results: a folder like a run's, with one evaluation and no iterations.

A review's buckets are such a census too. It holds only what was labelled, and grows with that.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llmobs_tui.engine.core.buckets import UNGROUPED, Bucket, Census, Saturation, saturation
from llmobs_tui.engine.core.case import Objective, Score, Unscored
from llmobs_tui.engine.core.config.experiment import BudgetConfig, CensusConfig
from llmobs_tui.engine.core.config.loading import CONFIG_NAME
from llmobs_tui.engine.core.config.models import Role
from llmobs_tui.engine.core.config.rubrics import Rubric, read_rubric
from llmobs_tui.engine.core.errors import InputError, RunFailed
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.notes import Request
from llmobs_tui.engine.core.results import JUDGE_PROMPT_VERSION
from llmobs_tui.engine.core.values import Json, counted, listed, on_one_line, storable
from llmobs_tui.engine.data.labels import without_labels
from llmobs_tui.engine.data.log_labels import LogLabels, saved_in
from llmobs_tui.engine.data.logs import LogOptions
from llmobs_tui.engine.data.logs.rows import IMPORTED, RESULTS
from llmobs_tui.engine.data.results import Result, ResultsFile, read_results
from llmobs_tui.engine.evaluation.scorers.text import exact
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.jobs.estimates import estimate_grouping
from llmobs_tui.engine.jobs.job import Job, drive
from llmobs_tui.engine.models.estimate import Estimate
from llmobs_tui.engine.models.local.files import HubModel, Progress, embedded_models, fetch
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.summary import failures_section, no_verdict
from llmobs_tui.engine.review.agreement import census_rates
from llmobs_tui.engine.review.describer import observation_text
from llmobs_tui.engine.review.judge import (
    EVALUATION,
    LogJudge,
    judge_cases,
    output_events,
    score_event,
)
from llmobs_tui.engine.review.labels import OutputLabels, as_conversation, keep_copy
from llmobs_tui.engine.review.review import Review
from llmobs_tui.engine.review.settings import (
    CENSUS_ROLES,
    CensusSettings,
    begin_folder,
    check_named_labels,
    check_settings,
    current_settings,
    load_census_settings,
    open_models,
    record_settings,
)
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import RunFolder, list_runs, make_home, new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.published import census_document
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_NOT_JUDGED = Unscored("A person labelled it, so the judge was not asked.")
_EMBEDDED = {"provider": "local"}
_NO_SCORE = Unscored("Only its label counts in this census.")
_EXAMPLES = 5
_NO_VERDICT = "This is a census alone. It says how cases fail, not whether a change helped."


@dataclass(frozen=True)
class Source:
    """What a census is of, and where its labels are."""

    logs: Sequence[Path]
    labels: Path | None = None  # None: beside the logs
    follows_review: bool = False

    def stored(self) -> dict[str, Json]:
        return {
            "logs": [storable(os.path.abspath(log)) for log in self.logs],
            "labels": self.labels and storable(os.path.abspath(self.labels)),
            "follows_review": self.follows_review,
        }


@dataclass(frozen=True)
class CensusPlan:
    source: Source
    file: ResultsFile
    settings: CensusSettings
    label_files: LogLabels
    objective: Objective = field(default_factory=Objective)
    evaluators: str = ""
    rubric: Rubric | None = None  # with one, a judge's scores replace the file's

    @property
    def labels(self) -> Mapping[str, Label]:
        return self.label_files.current_labels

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


def plan_census(
    logs: Sequence[Path],
    options: LogOptions | None = None,
    *,
    config_path: Path | None = None,
    model_flags: Mapping[str, str] | None = None,
    rubric_path: Path | None = None,
    maximize: bool = True,
    pass_at: float | None = None,
    goal: str = "",
    evaluators: str = "",
    notes: Sequence[str] = (),
    max_described: int | None = None,
) -> CensusPlan:
    """Writes nothing, and raises `InputError` for what can be known before anything is paid for."""
    logs, options = without_labels(logs), options or LogOptions()
    settings = load_census_settings(config_path, model_flags or {})
    limit = {} if max_described is None else {"max_described": max_described}
    overrides = {
        "census": settings.census.model_copy(update=limit),
        "domain_notes": [*settings.domain_notes, *map(storable, notes)],
        "goal": storable(goal.strip()) or settings.goal,
    }
    settings = settings.model_copy(update=overrides)
    rubric = Rubric(text=read_rubric(rubric_path)) if rubric_path else None
    if rubric and (pass_at is not None or not maximize):
        raise InputError("A judge passes or fails, so --rubric takes no --pass-at or --direction.")
    check_named_labels(options.labels)
    labels = LogLabels(logs, options.labels)
    file = read_results(logs, options, exact, labels.add)
    for each in file.results:
        if each.case.id not in labels.known:  # a row of a table that is no conversation
            labels.add(as_conversation(each.case, each.output, each.trace), logs[0])
    labels.finish()
    objective = Objective() if rubric else _objective(file, labels, maximize, pass_at)
    evaluators = storable(evaluators) or (rubric.text if rubric else "")
    plan = CensusPlan(
        Source(logs, options.labels), file, settings, labels, objective, evaluators, rubric
    )
    check_settings(settings, plan.model_roles)
    return plan


def _objective(
    file: ResultsFile, labels: LogLabels, maximize: bool, pass_at: float | None
) -> Objective:
    """The passing score is assumed only for scores from 0 to 1, of which more is better."""
    if not (scores := file.scores) and not labels.current_labels:
        strays = "".join(f" {warning}" for warning in labels.warnings())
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


def create_census(plan: CensusPlan, start: Path, output: Path | None = None) -> RunFolder:
    """In `output`, or else among the censuses of the repository around `start`."""
    folder = new_folder(start, "censuses") if output is None else _empty_folder(output)
    file, settings = plan.file, plan.settings
    write_cases(folder, "val", (result.case for result in file.results))
    if not plan.source.follows_review:
        plan.label_files.save(folder.path)
    name = listed([log.resolve().name if log.is_dir() else log.name for log in plan.source.logs], 1)
    judge = {"rubric": plan.rubric.model_dump()} if plan.rubric else {}
    roles: tuple[Role, ...] = ("judge", *CENSUS_ROLES) if plan.rubric else CENSUS_ROLES
    name = f"labels of {name}" if plan.source.follows_review else name
    created = begin_folder(folder, name, settings, plan.source.stored() | judge).replace(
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
    outputs = {each.case.id: (each.output, each.trace) for each in file.results}
    scores = [] if plan.rubric else [score_event(e.case.id, e.score) for e in file.results]
    begin_log(folder, created, [*notices, *output_events(outputs, len(outputs)), *scores])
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
    if file.format != IMPORTED:
        yield ev.Noticed(key="columns", level="info", message=read)
    for number, warning in enumerate(file.warnings):
        yield ev.Noticed(key=f"reading-{number}", message=storable(warning))
    if strays := " ".join(plan.label_files.warnings()):
        yield ev.Noticed(key="stray_labels", message=storable(strays))
    if problems := plan.label_files.problems:
        message = f"{counted(len(problems), 'line')} of labels cannot be read. {problems[0]}"
        yield ev.Noticed(key="label_problems", message=storable(message))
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


class CensusJob(Job):
    kind = noun = "census"
    pages = ("Overview", "Iterations", "Cases", "Details", "Checks")

    def __init__(self, settings: CensusSettings | None = None) -> None:
        """`settings` replace those that the folder has stored."""
        self._given = settings

    def prepare(self, journal: Journal, *, census_only: bool) -> BudgetConfig:
        self._settings = self._given or current_settings(journal.state)
        record_settings(journal, self._settings, "budget")
        return self._settings.budget

    def downloads(self, state: RunState) -> list[HubModel]:
        settings = current_settings(state)
        return embedded_models(settings.model, settings.model_roles)

    async def run(self, driver: Driver) -> None:
        """Finishes the census, takes in new labels, and serves the requests that wait."""
        state, settings = driver.journal.state, self._settings
        async with open_models(settings, driver.journal, driver.meter) as models:
            taker, labels = driver.census_taker(models, settings), OutputLabels(driver.journal.view)
            keep_copy(labels.file, driver.journal.view.path)
            if state.created.judged and not state.censuses:
                await _judge_unlabelled(settings, driver.journal, models, labels)
            if not state.is_done:
                await taker.take(0, state.evaluations[EVALUATION], 0)
            elif labels.file.rows or state.censuses[-1].opened.labels:
                await taker.handle(Request(action="use_labels"))
            await driver.serve(taker)
        census = state.censuses[-1]
        if census.failing_total and settings.census.max_described and not census.descriptions:
            raise RunFailed("No failure could be described.")

    def summary(self, view: RunView) -> doc.Document:
        census = view.census()
        saved = f"Saved in {view.path}\nOpen it with `llmobs-tui audit` and that path."
        buckets = _buckets(view, census) if census else ()
        rate = census_rates(view)[0]
        blocks: list[doc.Block] = [
            doc.Paragraph(_failure_count(view, census) if census else ""),
            doc.Paragraph(f"Pass rate: {rate}. {rate.gap}".strip() if rate else ""),
            doc.in_terminal(*buckets, doc.Paragraph(saved)),
            doc.Only(doc.REPORTS, lambda: [failures_section(view), no_verdict(view, _NO_VERDICT)]),
        ]
        return doc.Document(blocks)

    def to_json(self, view: RunView) -> dict[str, Json]:
        state = view.state
        notices = [each.model_dump(include={"level", "message"}) for each in state.notices.values()]
        about = {"status": state.status, "notices": notices, "run_dir": str(view.path)}
        document, (rate, shares) = census_document(view, excerpts=False), census_rates(view)
        for bucket in document.get("buckets", []):
            s = shares.get(bucket["key"])
            bucket["share"] = s and s.to_json() | {"labels": s.n}
        return document | _counts(view) | {"pass_rate": rate and rate.to_json()} | about


async def _judge_unlabelled(
    settings: CensusSettings, journal: Journal, models: Models, labels: OutputLabels
) -> None:
    state = journal.state
    rows = state.evaluations[EVALUATION].passes[0]
    labelled = labels.on(rows)
    if rows.errors:  # a resumed census tries these again
        journal.record(ev.ErrorsCleared(evaluation=EVALUATION, rep=0))
    for case in labelled:
        if not rows.is_finished(case):
            journal.record(score_event(case, _NOT_JUDGED))
    if not (unlabelled := [case for case in journal.view.cases() if case not in labelled]):
        return
    model = models.for_role("judge")
    began_with = (state.created.models.get("judge"), state.created.judge_prompt)
    if rows.scored and (model.label, JUDGE_PROMPT_VERSION) != began_with:
        raise InputError(
            "This census began with another judge, and scores of two do not mix. Start it again "
            "with `llmobs-tui census`."
        )
    assert settings.model is not None
    rubric, notes = Rubric.model_validate(state.config["rubric"]), journal.notes_for("judge")[0]
    judge = LogJudge(model, settings.model.for_role("judge"), rubric, notes, make_home(Path.cwd()))
    await judge_cases(journal, judge, unlabelled, settings.concurrency)
    if causes := [cause for case in unlabelled if (cause := rows.error(case))]:
        message = f"No judgement for {len(causes):,} of {len(unlabelled):,} rows. {causes[-1]}"
        if not rows.scored:
            raise RunFailed(message)
        journal.notice("unscored", message)


def _counts(view: RunView) -> dict[str, int]:
    rows, census = view.state.evaluations[EVALUATION].passes[0], view.census()
    labels = census.labels if census else {}
    known = len(rows.scores().keys() | labels.keys())
    return {"scored": rows.scored, "errors": rows.errors, "labelled": len(labels), "known": known}


def _failure_count(view: RunView, census: Census) -> str:
    counts = _counts(view)
    kinds = " or ".join(kind for kind in ("labelled", "scored") if counts[kind])
    unknown = view.state.created.val_count - counts["known"]
    lacking = "with no label or score" if census.labels else "unscored"
    apart = f", {unknown:,} {lacking}" if unknown else ""
    return f"{census.failing_total:,} of {counts['known']:,} {kinds or 'scored'} rows fail{apart}."


def _buckets(view: RunView, census: Census) -> Iterator[doc.Block]:
    shares = census_rates(view)[1]
    sample = "; the counts cover only those" if census.is_sample and census.buckets else ""
    yield doc.Paragraph(f"{census.coverage}{sample}.")
    for bucket in (each for each in census.buckets if each.count):
        mark = doc.Span("not the app's fault" if bucket.not_apps_fault else "", "tag")
        lines = (bucket.definition, shares.get(bucket.key), listed(bucket.members, _EXAMPLES))
        about = doc.Bullets([on_one_line(str(line)) for line in lines if line])
        yield doc.Section([f"{bucket.count:,}", on_one_line(bucket.tag), mark], [about])
    if doubted := sorted(census.doubted_references):
        ids = on_one_line(listed(doubted))
        yield doc.Paragraph(f"The describer suspects the reference of {ids}.")


@dataclass(frozen=True)
class Grouped:
    view: RunView  # to open as any census
    census: Census
    buckets: list[Bucket]  # largest first, with the members whose label is still as it was grouped
    waiting: int  # failures with an observation that are in no bucket yet
    saturation: Saturation


class Grouping:
    """Groups a review's failures by their observations, while the labelling goes on.

    It uses the model of the flags or the config, or else the embedded one, and describes nothing.
    """

    def __init__(
        self,
        review: Review,
        start: Path,
        *,
        config: Path | None = None,
        model_flags: Mapping[str, str] | None = None,
    ) -> None:
        """Reads nothing yet. `start` is the folder that the command was given in."""
        self._review = review
        self._source = Source(review.paths, review.options.labels, follows_review=True)
        self._start = start
        self._config = config or (start / CONFIG_NAME if (start / CONFIG_NAME).is_file() else None)
        self._flags = dict(model_flags or {})

    def stored(self) -> Grouped | None:
        """The buckets as they were last grouped. It makes no call and writes nothing."""
        folder = self._folder()
        return self.grouped(RunView.load(folder)) if folder else None

    def model_label(self) -> str:
        model = self._settings().model
        assert model is not None
        role = model.for_role("synthesizer")
        return "the embedded model" if role.provider == "local" else role.label

    def downloads(self) -> list[HubModel]:
        """What `group` would have to fetch first."""
        needed = embedded_models(self._settings().model, ["synthesizer"])
        return [model for model in needed if not model.folder.is_dir()]

    def check(self) -> None:
        """Raises `InputError` for what can be known before a download or a call."""
        if not self._observed():
            raise InputError("There is nothing to group yet. Fail a conversation, and say why.")
        check_settings(self._settings(), ["synthesizer"])

    def estimate(self) -> Estimate:
        """Of what `group` would spend now."""
        stored = self.stored()
        return estimate_grouping(
            self._settings(), stored.waiting if stored else len(self._observed())
        )

    def group(self, progress: Progress = lambda step, done, total: None) -> Grouped:
        """Sorts the new observations into the buckets so far. Blocks, so call it on a thread.

        Raises `ExpectedError`. What a model failed on is among the warnings of the view's state.
        """
        self.check()
        for model in self.downloads():
            fetch(model, progress)
        settings = self._settings()
        nothing = ResultsFile(self._source.logs[0], {}, [])
        plan = CensusPlan(self._source, nothing, settings, self._review.labels)
        folder = self._folder() or create_census(plan, self._start)
        self._add_cases(folder)
        grouped = self.grouped(drive(folder, CensusJob(settings), census_only=True))
        assert grouped is not None
        return grouped

    def grouped(self, view: RunView) -> Grouped | None:
        """The census's buckets, less the members whose label has changed since."""
        if (census := view.census()) is None:
            return None
        texts = {case: each.text for case, each in census.descriptions.items()}
        observed = self._observed()
        labels = [each for each in observed if texts.get(each.id) == observation_text(each)]
        ids = {each.id for each in labels}
        buckets = [
            bucket.replace(members=members)
            for bucket in census.buckets
            if bucket.key != UNGROUPED and (members := [c for c in bucket.members if c in ids])
        ]
        # A failure that was searched for says nothing of what is left to find.
        drawn = [each.id for each in sorted(labels, key=lambda each: each.time) if each.random]
        buckets.sort(key=lambda bucket: -bucket.count)
        waiting = len(observed) - sum(bucket.count for bucket in buckets)
        return Grouped(view, census, buckets, waiting, saturation(buckets, drawn))

    def _observed(self) -> list[Label]:
        return [each for each in self._labels() if each.label == "fail" and each.observation]

    def _labels(self) -> list[Label]:
        return [*self._review.labels.current_labels.values()]

    def _settings(self) -> CensusSettings:
        settings = load_census_settings(self._config, self._flags)
        if settings.model is None or not settings.model.for_role("synthesizer").names_a_model:
            settings = load_census_settings(self._config, self._flags or _EMBEDDED)
        only_observations = CensusConfig(max_described=0, excerpts=settings.census.excerpts)
        return settings.model_copy(update={"census": only_observations})

    def _folder(self) -> RunFolder | None:
        wanted = self._source.stored()
        for folder in list_runs(self._start, "censuses"):
            try:
                config = RunView.attach(folder).state.config
            except InputError:  # reported when that census is opened
                continue
            if wanted.items() <= config.items():
                return folder
        return None

    def _add_cases(self, folder: RunFolder) -> None:
        with Journal.open(folder) as journal:
            rows, spool = journal.state.evaluations[EVALUATION].passes[0], self._review.spool
            known, before = self._review.labels.known, saved_in(folder.path).conversations
            # An id may be another conversation's by now, or this one may have gone on.
            changed = {e.id for e in before if e.id in known and known[e.id].seen != e.seen}
            ids = {e.id for e in self._labels() if not rows.is_finished(e.id)}
            ids |= {case for case in changed if rows.is_finished(case)}
            new = [spool.conversation(case) for case in sorted(ids)]
            self._review.labels.save(folder.path)
            if not new:
                return
            cases = folder.read_cases("val") | {each.id: each.to_case() for each in new}
            write_cases(folder, "val", cases.values())
            for event in output_events({c.id: (c.output, c.trace) for c in new}, len(cases)):
                journal.record(event)
            for each in new:
                journal.record(score_event(each.id, _NO_SCORE))
