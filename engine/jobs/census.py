"""The census of logs or results: a folder like a run's, with one evaluation and no iterations."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmobs_tui.engine.core.buckets import Census
from llmobs_tui.engine.core.case import Objective, Score, Unscored
from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.core.config.models import Role
from llmobs_tui.engine.core.config.rubrics import Rubric, read_rubric
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError, RunFailed
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.notes import Request
from llmobs_tui.engine.core.results import JUDGE_PROMPT_VERSION
from llmobs_tui.engine.core.values import Json, counted, listed, on_one_line, storable
from llmobs_tui.engine.data.labels import without_labels
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.data.logs import LogOptions
from llmobs_tui.engine.data.logs.rows import IMPORTED, RESULTS
from llmobs_tui.engine.data.periods import BY_TIME, Cutter
from llmobs_tui.engine.data.results import Result, ResultsFile, read_results
from llmobs_tui.engine.datadog.export.run_exporter import check_export
from llmobs_tui.engine.datadog.export.share_exporter import BucketShare, ShareExporter, Shares
from llmobs_tui.engine.evaluation.scorers.text import exact
from llmobs_tui.engine.jobs.driver import Driver, Reporter
from llmobs_tui.engine.jobs.earlier import LAST, Earlier, Overlap, applied_changes, last_census
from llmobs_tui.engine.jobs.job import Brief, Job
from llmobs_tui.engine.models.local.files import HubModel, embedded_models
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.summary import failures_section, no_verdict
from llmobs_tui.engine.reports.trend import headline_of, trend_json, trend_section, trend_verdict
from llmobs_tui.engine.review.agreement import census_rates
from llmobs_tui.engine.review.judge import (
    EVALUATION,
    LogJudge,
    judge_cases,
    output_events,
    score_event,
)
from llmobs_tui.engine.review.judge_check import measured_before
from llmobs_tui.engine.review.labels import OutputLabels, as_conversation, keep_copy
from llmobs_tui.engine.review.settings import (
    CENSUS_ROLES,
    CensusSettings,
    begin_folder,
    check_named_labels,
    check_settings,
    current_settings,
    environment,
    load_census_settings,
    open_models,
    record_settings,
)
from llmobs_tui.engine.review.trend import Trend, judge_of
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import RunFolder, make_home, new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.published import census_document
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_NOT_JUDGED = Unscored("A person labelled it, so the judge was not asked.")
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
    cutter: Cutter = field(default_factory=lambda: Cutter(""))
    earlier: Earlier | None = None
    stored: Mapping[str, Json] = field(default_factory=dict)  # as in `StoredSettings`
    notices: Sequence[str] = ()  # on where the logs came from, and how they are cut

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
    maximize: bool | None = None,
    pass_at: float | None = None,
    goal: str = "",
    evaluators: str = "",
    notes: Sequence[str] = (),
    max_described: int | None = None,
    after: str | None = None,
    by: str | None = None,
    fail_if_worse: bool = False,
    output: Path | None = None,
) -> CensusPlan:
    """Writes nothing, and raises `InputError` for what can be known before anything is paid for.

    `after` names the census or run to go on from. What is not given is then as it was there.
    """
    logs, options = without_labels(logs), options or LogOptions()
    path, notices = last_census(Path.cwd(), output) if after == LAST else (after, [])
    earlier = Earlier.at(Path(path)) if path else None
    was = earlier.view.state.created if earlier else None
    settings = load_census_settings(config_path, model_flags or {})
    limit = {} if max_described is None else {"max_described": max_described}
    of_config = settings.domain_notes
    notes = [*(earlier.notes_beside(of_config) if earlier else of_config), *map(storable, notes)]
    overrides = {
        "census": settings.census.model_copy(update=limit),
        "domain_notes": [*dict.fromkeys(notes)],
        "goal": storable(goal.strip()) or settings.goal or (was and was.goal) or None,
    }
    settings = settings.model_copy(update=overrides)
    rubric = Rubric(text=read_rubric(rubric_path)) if rubric_path else None
    if rubric and (pass_at is not None or maximize is False):
        raise InputError("A judge passes or fails, so --rubric takes no --pass-at or --direction.")
    rubric_file = rubric_path and storable(str(rubric_path.absolute()))
    if earlier and was and was.kind == "census" and not rubric:
        then, is_named = earlier.view.state.settings, options.columns.keys() & {"score", "expected"}
        if was.judged and not is_named and pass_at is maximize is None:
            rubric, rubric_file = earlier.rubric, then.rubric_path
            notices += earlier.rubric_warnings()
        elif not was.judged:
            if then.score_column and not is_named:
                options = replace(options, columns={**options.columns, "score": then.score_column})
            evaluators = evaluators or was.evaluators
            if (was.maximize, was.pass_at) != (True, 1):  # that is assumed only for scores up to 1
                maximize = was.maximize if maximize is None else maximize
                pass_at = was.pass_at if pass_at is None else pass_at
    check_named_labels(options.labels)
    labels, cutter = LogLabels(logs, options.labels), Cutter(by or (earlier.by if earlier else ""))

    def take(conversation: Conversation, log: Path | None) -> None:
        labels.add(conversation, log)
        cutter.add(conversation)

    file = read_results(logs, options, exact, take)
    if cutter.by and not (by or cutter.periods):
        notices.append(f"The earlier census is cut by {cutter.by}, and these logs cannot be.")
        cutter.by = ""
    cutter.check(_name_of(logs))
    for each in file.results:
        if each.case.id not in labels.known:  # a row of a table that is no conversation
            labels.add(as_conversation(each.case, each.output, each.trace), logs[0])
    labels.finish()
    plan = CensusPlan(
        Source(logs, options.labels),
        file,
        settings,
        labels,
        Objective() if rubric else _objective(file, labels, maximize is not False, pass_at),
        storable(evaluators) or (rubric.text if rubric else ""),
        rubric,
        cutter,
        earlier,
        {
            "has_trend": bool(after or by),
            "fail_if_worse": fail_if_worse,
            "score_column": options.columns.get("score"),
            "rubric_path": rubric_file,
            "config_notes": of_config,
        },
        notices=notices,
    )
    check_settings(settings, plan.model_roles)
    if after or by:
        check_export(settings.export, environment(settings))
    return plan


def _name_of(logs: Sequence[Path]) -> str:
    return storable(listed([log.resolve().name if log.is_dir() else log.name for log in logs], 1))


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
    name, extra = _name_of(plan.source.logs), plan.source.stored()
    extra |= {"rubric": plan.rubric.model_dump()} if plan.rubric else {}
    extra |= plan.stored
    roles: tuple[Role, ...] = ("judge", *CENSUS_ROLES) if plan.rubric else CENSUS_ROLES
    name = f"labels of {name}" if plan.source.follows_review else name
    created = begin_folder(folder, name, settings, extra).replace(
        kind="census",
        goal=settings.goal or "",
        evaluators=plan.evaluators,
        maximize=plan.objective.maximize,
        pass_at=plan.objective.pass_at,
        models={r: settings.model.for_role(r).label for r in roles if settings.model},
        judged=plan.rubric is not None,
        val_count=len(file.results),
        buckets=plan.earlier.buckets if plan.earlier else [],
    )
    outputs = {each.case.id: (each.output, each.trace) for each in file.results}
    scores = [] if plan.rubric else [score_event(e.case.id, e.score) for e in file.results]
    events = [*output_events(outputs, len(outputs)), *scores]
    if not plan.source.follows_review:
        events = [*_notices(plan), *events, *_periods(plan, created, folder, start)]
    begin_log(folder, created, events)
    return folder


def _periods(
    plan: CensusPlan, created: ev.RunCreated, folder: RunFolder, start: Path
) -> Iterator[ev.Event]:
    """Stored with no trend too, for a later census to go on from."""
    earlier, cutter, judge = plan.earlier, plan.cutter, judge_of(created)
    name = earlier.unused(created.name) if earlier else created.name
    overlap = Overlap(name, plan.file, plan.label_files, cutter, judge)
    if earlier:
        yield earlier.event([*overlap.take_over(earlier, folder.path)], overlap.described)
        yield from (score_event(case, score) for case, score in overlap.scores.items())
        yield from overlap.notices(earlier)
    periods: dict[str, list[str]] = {}
    for case, period in overlap.periods.items():
        periods.setdefault(period, []).append(case)
    if cutter.by and (rest := [case for case in overlap.periods if case not in cutter.periods]):
        lacks = "time" if cutter.by in BY_TIME else cutter.by
        message = (
            f"In no period, for want of a {lacks}: {counted(len(rest), 'row')} ({listed(rest, 3)})."
        )
        yield ev.Noticed(key="no_period", message=storable(message))
    errors = earlier.errors_of(judge) if earlier else None
    if plan.rubric:
        errors = measured_before(start, plan.rubric, created.models.get("judge"), otherwise=errors)
    yield ev.PeriodsCut(
        by=storable(cutter.by),
        periods=periods,
        times=cutter.times,
        batches=overlap.batches,
        first_had=overlap.first_had,
        errors=errors,
        applied=applied_changes(start, earlier),
    )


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
    for number, warning in enumerate([*plan.notices, *file.warnings]):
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
    if plan.stored.get("has_trend"):
        return  # which says for itself what the unscored rows count as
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

    def pages_of(self, state: RunState) -> Sequence[str]:
        has_trend = state.created.config.get("has_trend")
        return ["Trend" if has_trend and page == "Iterations" else page for page in self.pages]

    def reporters(self, journal: Journal) -> list[Reporter]:
        export, folder = self._settings.export, journal.view.own_folder
        if not (export and journal.state.settings.has_trend):
            return []
        return [ShareExporter(export, environment(self._settings), folder, _shares)]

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
        ]
        if view.state.settings.has_trend:
            trend, warnings = Trend(view), doc.in_reports(doc.warnings(view.state.warnings))
            blocks += [
                doc.in_terminal(*buckets),
                trend_section(trend),
                doc.Only(doc.REPORTS, lambda: [failures_section(view)]),
                trend_verdict(trend, warnings),
                doc.in_terminal(doc.Paragraph(saved)),
            ]
        else:
            blocks += [
                doc.in_terminal(*buckets, doc.Paragraph(saved)),
                doc.Only(
                    doc.REPORTS, lambda: [failures_section(view), no_verdict(view, _NO_VERDICT)]
                ),
            ]
        return doc.Document(blocks)

    def conclusion(self, view: RunView) -> list[str]:
        if not view.state.settings.has_trend:
            return []
        return ["{}. {}".format(*headline_of(Trend(view)))]

    def brief(self, folder: RunFolder) -> Brief:
        if not (view := RunView.attach(folder)).state.settings.has_trend:
            return Brief()
        view.refresh()
        word, sentence, _ = headline_of(Trend(view))
        return Brief(word.lower(), reason=sentence)

    def passed(self, view: RunView) -> bool:
        if not super().passed(view):
            return False
        if not view.state.settings.fail_if_worse:
            return True
        trend = Trend(view)
        return not (trend.is_worse or trend.gap)

    def to_json(self, view: RunView) -> dict[str, Json]:
        state = view.state
        notices = [each.model_dump(include={"level", "message"}) for each in state.notices.values()]
        about = {"status": state.status, "notices": notices, "run_dir": str(view.path)}
        document, (rate, shares) = census_document(view, excerpts=False), census_rates(view)
        for bucket in document.get("buckets", []):
            s = shares.get(bucket["key"])
            bucket["share"] = s and s.to_json() | {"labels": s.n}
        document |= _counts(view) | {"pass_rate": rate and rate.to_json()}
        return document | trend_json(Trend(view)) | about


def _shares(view: RunView) -> Shares:
    """Of the periods that this census has conversations of."""
    trend = Trend(view)
    changes = {(trend.periods[-1].name, key): kind for key, kind in trend.changed.items()}
    return [
        (
            period,
            [
                BucketShare(
                    key, trend.tag(key), trend.share(period, key), changes.get((period.name, key))
                )
                for key in trend.keys
            ],
        )
        for period in trend.periods
        if not all(each.file for each in period.tallies)
    ]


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
