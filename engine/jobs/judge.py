"""The check of a judge: a folder like a census's, whose one evaluation the judge scores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.core.config.rubrics import Example, JudgeTask, Rubric, read_rubric
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError, RunFailed
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.results import JUDGE_PROMPT_VERSION
from llmobs_tui.engine.core.values import Json, counted, listed, on_one_line, storable
from llmobs_tui.engine.data.labels import labels_path, without_labels
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.data.logs import LogOptions, Skip, read_logs
from llmobs_tui.engine.evaluation.scorers.judge import example_transcript, is_abstention
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.jobs.job import Brief, Job
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.wording import spending_of
from llmobs_tui.engine.review.judge import (
    EVALUATION,
    SUBFOLDER,
    LogJudge,
    judge_cases,
    output_events,
    score_labels,
    task_of,
    to_judge,
)
from llmobs_tui.engine.review.judge_check import JudgeCheck, measured_before
from llmobs_tui.engine.review.labels import keep_copy
from llmobs_tui.engine.review.settings import (
    CensusSettings,
    begin_folder,
    check_model,
    check_named_labels,
    check_settings,
    current_settings,
    load_census_settings,
    open_models,
    record_settings,
    stored_settings,
)
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import HOME, RunFolder, new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.rubrics import tuned_in
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_DISAGREEMENTS_SHOWN = 5
_LONGEST_LINE = 300


@dataclass(frozen=True)
class JudgePlan:
    task: JudgeTask
    settings: CensusSettings
    conversations: dict[str, Conversation]
    file: LogLabels
    skipped: list[Skip]
    notes: list[str]  # on how the logs were read
    uses_scores: bool = False  # as labels, where no person has given one

    @cached_property
    def cases(self) -> list[Case]:
        # To a judge of one kind of failure, a failing score does not say which kind it is.
        usable = (1,) if self.task.has_own_labels else (0, 1)
        return [
            replace(each.to_case(), logged_pass=each.score == 1)
            if self.uses_scores and each.score in usable
            else each.to_case()
            for each in self.conversations.values()
        ]

    @cached_property
    def labels(self) -> dict[str, Label]:
        return score_labels(self.cases) | self.file.current_labels


def read_task(
    logs: Sequence[Path],
    rubric: Path,
    labels: Path | None = None,
    *,
    is_graded: bool = False,
    pass_at: float | None = None,
    max_unlabelled: int | None = None,
) -> JudgeTask:
    """A rubric that has labels beside it is checked by those, and not by the logs' own."""
    if labels is None and labels_path(rubric).is_file():
        labels = labels_path(rubric)
    yes_no = pass_at is None and not is_graded
    return JudgeTask(
        rubric=Rubric(text=read_rubric(rubric), yes_no=yes_no, pass_at=pass_at or 1.0),
        rubric_path=storable(str(rubric.absolute())),
        logs=[storable(str(log.absolute())) for log in without_labels(logs)],
        labels=storable(str(labels.absolute())) if labels else None,
        max_unlabelled=max_unlabelled,
    )


def plan_judge(
    task: JudgeTask,
    options: LogOptions | None = None,
    *,
    config_path: Path | None = None,
    model_flags: Mapping[str, str] | None = None,
    examples: int = 0,
) -> JudgePlan:
    """Writes nothing, and raises `InputError` for what can be known before anything is paid for."""
    settings = load_census_settings(config_path, model_flags or {})
    check_settings(settings, ["judge"])
    check_named_labels(task.labels)
    paths = [Path(log) for log in task.logs]
    logs, conversations = read_logs(paths, options), {}
    file = LogLabels(paths, Path(task.labels) if task.labels else None)
    for each in logs.conversations():
        conversations[each.id] = each
        file.add(each, logs.file)
    file.finish()
    column = options.columns.get("score") if options else None
    if column:
        _check_scores(column, [c.score for c in conversations.values() if c.score is not None])
    plan = JudgePlan(task, settings, conversations, file, logs.skipped, logs.notes, bool(column))
    rubric = task.rubric.replace(examples=_examples(conversations, plan.labels, examples))
    assert settings.model is not None
    measured = measured_before(Path.cwd(), rubric, settings.model.for_role("judge").label, file)
    goes_on = measured or task.has_own_labels
    are_others = file.strays and conversations.keys().isdisjoint(file.strays)
    if are_others and not (plan.labels or goes_on):
        raise InputError(
            f"No label is of these logs. The labels have ids such as {listed(file.strays, 3)}, and "
            f"the logs {listed([*conversations], 3)}. Name the logs' column of ids with --id. If "
            "the labels are of earlier logs, check the judge on those first."
        )
    return replace(plan, task=task.replace(rubric=rubric, measured=measured))


def _check_scores(column: str, scores: Sequence[float]) -> None:
    if not scores:
        raise InputError(f"No conversation has a score in {column}, so none can serve as a label.")
    if odd := {*scores} - {0, 1}:
        raise InputError(
            f"To serve as labels, the scores in {column} must be 1 for a pass and 0 for a failure. "
            f"One is {min(odd):g}."
        )


def _examples(
    conversations: Mapping[str, Conversation], labels: Mapping[str, Label], count: int
) -> list[Example]:
    """Failures and passes by turns. The oldest labels, so that a new one changes no prompt."""
    if count and count >= len(labels):
        raise InputError(
            f"--examples {count} leaves none of the {counted(len(labels), 'label')} to measure "
            "the judge on."
        )
    kinds = (
        [
            Example(
                id=label.id,
                transcript=example_transcript(conversations[label.id]),
                label=grade,
                observation=label.observation,
            )
            for label in islice((each for each in labels.values() if each.label == grade), count)
        ]
        for grade in ("fail", "pass")
    )
    return [each for pair in zip_longest(*kinds) for each in pair if each][:count]


def first_event(folder: RunFolder, plan: JudgePlan, **settings: Json) -> ev.RunCreated:
    """What the first events of a check and of a rubric's run share. Also stores the notes."""
    name, extra = Path(plan.task.rubric_path).name, {"judge": plan.task.model_dump()} | settings
    return begin_folder(folder, name, plan.settings, extra)


def create_check(plan: JudgePlan, start: Path) -> RunFolder:
    folder, conversations = new_folder(start, SUBFOLDER), plan.conversations.values()
    write_cases(folder, "val", plan.cases)
    plan.file.save(folder.path)
    keep_copy(plan.file, folder.path)
    assert plan.settings.model is not None
    created = first_event(folder, plan).replace(
        kind="judge",
        evaluators=plan.task.rubric.text,
        pass_at=plan.task.rubric.pass_at,
        judged=True,
        models={"judge": plan.settings.model.for_role("judge").label},
        val_count=len(conversations),
    )
    outputs = output_events({c.id: (c.output, c.trace) for c in conversations}, len(conversations))
    begin_log(folder, created, [*reading_notices(plan), *_tuning_notice(plan, folder), *outputs])
    return folder


def reading_notices(plan: JudgePlan) -> Iterator[ev.Noticed]:
    for number, note in enumerate(plan.notes):
        yield ev.Noticed(key=f"logs-{number}", message=note)
    if skips := [str(skip) for skip in plan.skipped]:
        message = f"Skipped {counted(len(skips), 'part')} of the logs: {listed(skips, 3)}"
        yield ev.Noticed(key="skipped", message=message)


def _tuning_notice(plan: JudgePlan, folder: RunFolder) -> Iterator[ev.Noticed]:
    for run in tuned_in(folder.path.parent, plan.task.rubric.text):
        if seen := len(run.read_cases("val").keys() & plan.labels.keys()):
            message = (
                f"This rubric was fitted to {seen:,} of these {len(plan.labels):,} labels, which "
                f"flatters it here. The verdict of {run.path.name} rests on the others alone."
            )
            yield ev.Noticed(key="tuned", message=message)
            return


def judge_settings(state: RunState) -> CensusSettings:
    """Budget and connection are read afresh, as long as the judge stays the same model."""
    if state.is_done:  # no more is judged
        return current_settings(state)
    if state.created.judge_prompt != JUDGE_PROMPT_VERSION:
        raise InputError("The judge's prompt has changed since this began. Run `judge` again.")
    stored, settings = stored_settings(state), current_settings(state)
    was, now = (each.model and each.model.for_role("judge") for each in (stored, settings))
    is_same = was and now and was.label == now.label
    if was and not (now and is_same and (was.params == now.params or not _has_judged(state))):
        raise InputError(
            f"The judge's model in {state.created.config_path} has changed since this began, and "
            "two judges' scores must not be mixed. Change it back, or run `judge` again."
        )
    return settings


def _has_judged(state: RunState) -> bool:
    """Until then a parameter that its server refused can still be put right."""
    return any(one.scored for each in state.evaluations.values() for one in each.passes)


def prepare_judge(journal: Journal) -> CensusSettings:
    state, settings = journal.state, judge_settings(journal.state)
    if not state.is_done:
        check_model(settings, "judge")
        record_settings(journal, settings, "budget", *([] if _has_judged(state) else ["model"]))
    return settings


def judgements_home(folder: RunFolder) -> Path:
    """A folder that was sent elsewhere keeps its judgements in itself."""
    home = folder.path.parent.parent
    return home if home.name == HOME else folder.path


class JudgeJob(Job):
    kind = "judge"
    noun = "judge check"
    screen = "judge"

    def prepare(self, journal: Journal, *, census_only: bool) -> BudgetConfig:
        self._settings = prepare_judge(journal)
        return self._settings.budget

    async def run(self, driver: Driver) -> None:
        journal, state, settings = driver.journal, driver.journal.state, self._settings
        if state.is_done:
            return
        task, one_pass = task_of(state), state.evaluations[EVALUATION].passes[0]
        if driver.retries_errors and one_pass.errors:
            journal.record(ev.ErrorsCleared(evaluation=EVALUATION, rep=0))
        ids = to_judge(journal.view)
        assert settings.model is not None
        async with open_models(settings, journal, driver.meter) as models:
            judge = LogJudge(
                models.for_role("judge"),
                settings.model.for_role("judge"),
                task.rubric,
                settings.domain_notes,
                judgements_home(journal.view.own_folder),
            )
            await judge_cases(journal, judge, ids, settings.concurrency)
        errors = [cause for cause in one_pass.scoring_errors.values() if not is_abstention(cause)]
        if errors and len(errors) == len(ids):
            raise RunFailed(f"No conversation got a judgement. {errors[-1]}")

    def summary(self, view: RunView) -> doc.Document:
        check = JudgeCheck(view)
        figures, groups, warnings = check.figures, check.groups, check.warnings()

        def count(group: str) -> doc.Span:
            passes = view.state.evaluations[EVALUATION].passes
            return doc.count_of(doc.Cases(view, group, groups[group], {"Logged": passes}))

        table: list[list[doc.Text]] = [
            ["Labelled pass", count("Both pass"), count("Wrongly failed"), figures.tpr],
            ["Labelled fail", count("Wrongly passed"), count("Both fail"), figures.tnr],
        ]
        agreement: list[tuple[str, doc.Text]] = [
            ("Kappa", [figures.kappa, "(0 is chance, 1 is perfect)"]),
            ("No verdict", ["abstentions", count("Abstentions"), ", errors", count("Errors")]),
            *(("Authors", on_one_line(str(pair))) for pair in check.author_pairs),
        ]
        rates = [
            ("corrected", figures.corrected),
            ("judge alone", figures.judge_alone),
            ("labels alone", figures.labels_alone),
        ]
        about = f"This is a check of a judge: {check.in_brief}."
        blocks: list[doc.Block] = [
            doc.Table(["", "Judge passes", "Judge fails", "Agrees on"], table, "<>><"),
            doc.Facts(agreement),
            doc.Section("Pass rate", [doc.Facts(rates)]),
            doc.Section("Disagreements", [*_disagreements(check)]),
            # The folder's own warnings were shown as it ran.
            doc.in_terminal(doc.warnings([w for w in warnings if w not in view.state.warnings])),
            *map(doc.Paragraph, check.footnotes()),
            doc.in_terminal(
                *(doc.Paragraph(f"Spent: {spent}") for _, spent in spending_of(view.state)),
                doc.Paragraph(f"Saved in {view.path}"),
            ),
            doc.in_reports(doc.Verdict("No verdict", about, "", [doc.warnings(warnings)])),
        ]
        return doc.Document(blocks)

    def to_json(self, view: RunView) -> dict[str, Json]:
        about = {"status": view.state.status, "calls": view.state.calls, "run_dir": str(view.path)}
        return JudgeCheck(view).to_json() | about

    def brief(self, folder: RunFolder) -> Brief:
        return Brief(JudgeCheck(RunView.load(folder)).in_brief)


def _disagreements(check: JudgeCheck) -> Iterator[doc.Block]:
    cases = check.confusion.disagreements
    for case in cases[:_DISAGREEMENTS_SHOWN]:
        label, (said, reason) = check.labels[case], check.judgement(case)
        sides = (f"label: {label.label}. {label.observation}", f"judge: {said}. {reason}")
        yield doc.Paragraph(doc.Span(on_one_line(case), "strong", limit=_LONGEST_LINE))
        yield doc.Bullets([doc.Span(on_one_line(side), limit=_LONGEST_LINE) for side in sides])
    if more := len(cases[_DISAGREEMENTS_SHOWN:]):
        yield doc.Paragraph(f"And {more:,} more, which --json and the screen list.")
