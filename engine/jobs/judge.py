"""The check of a judge: a folder like a census's, whose one evaluation the judge scores."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.rubrics import Example, JudgeTask
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError, RunFailed
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.notes import check_note_text
from llmobs_tui.engine.core.results import JUDGE_PROMPT_VERSION
from llmobs_tui.engine.core.values import Json, counted, listed
from llmobs_tui.engine.data.logs import LogOptions, Skip, read_logs
from llmobs_tui.engine.evaluation.scorers.judge import example_transcript, is_abstention
from llmobs_tui.engine.jobs.driver import Driver, Watcher
from llmobs_tui.engine.jobs.on_logs import (
    begin_folder,
    check_model,
    check_named_labels,
    open_models,
    record_budget,
    stored_settings,
)
from llmobs_tui.engine.review.judge import (
    EVALUATION,
    LogJudge,
    judge_cases,
    judging_order,
    labels_of,
    task_of,
)
from llmobs_tui.engine.review.labels import Labeller
from llmobs_tui.engine.review.settings import CensusSettings, load_census_settings
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import HOME, RunFolder, new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.labels import LabelFile
from llmobs_tui.engine.store.rubrics import tuned_in
from llmobs_tui.engine.store.state import RunState

SUBFOLDER = "judges"


@dataclass(frozen=True)
class JudgePlan:
    task: JudgeTask
    settings: CensusSettings
    config_path: Path | None
    model_flags: Mapping[str, str]
    conversations: dict[str, Conversation]
    labels: dict[str, Label]  # those of the conversations
    skipped: list[Skip]
    notes: list[str]  # on how the logs were read


def plan_judge(
    task: JudgeTask,
    options: LogOptions | None = None,
    *,
    config_path: Path | None = None,
    model_flags: Mapping[str, str] | None = None,
    examples: int = 0,
) -> JudgePlan:
    """Writes nothing, and raises `InputError` for what can be known before anything is paid for."""
    settings = _load_settings(config_path, model_flags or {})
    check_model(settings, "judge")
    for text in settings.domain_notes:
        check_note_text(text)
    check_named_labels(task.labels)
    logs = read_logs([Path(log) for log in task.logs], options)
    conversations = {each.id: each for each in logs.conversations()}
    standing = labels_of(task).current_labels
    labels = {case: label for case, label in standing.items() if case in conversations}
    if standing and not labels:
        raise InputError(
            f"No label is of these logs. The labels have ids such as {listed([*standing], 3)}, and "
            f"the logs {listed([*conversations], 3)}. Name the logs' column of ids with --id."
        )
    shown = _examples(conversations, labels, examples)
    task = task.replace(rubric=task.rubric.replace(examples=shown))
    given = (config_path, model_flags or {})
    return JudgePlan(task, settings, *given, conversations, labels, logs.skipped, logs.notes)


def _load_settings(path: Path | None, model_flags: Mapping[str, str]) -> CensusSettings:
    """As for a census, but the flags name the proposer too."""
    settings = load_census_settings(path, model_flags)
    if not (model_flags and settings.model):
        return settings
    model = settings.model.model_copy(update={"proposer": settings.model.describer})
    return settings.model_copy(update={"model": model})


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


def describe_folder(folder: RunFolder, plan: JudgePlan, **settings: Json) -> ev.RunCreated:
    """What the first events of a check and of a rubric's run share. Also stores the notes."""
    beside = {"judge": plan.task.model_dump(), "model_flags": dict(plan.model_flags)} | settings
    name = Path(plan.task.rubric_path).name
    return begin_folder(folder, name, plan.settings, plan.config_path, beside)


def create_check(plan: JudgePlan, start: Path) -> RunFolder:
    folder, conversations = new_folder(start, SUBFOLDER), plan.conversations.values()
    write_cases(folder, "val", map(Conversation.to_case, conversations))
    assert plan.settings.model is not None
    created = describe_folder(folder, plan).replace(
        kind="judge",
        evaluators=plan.task.rubric.text,
        pass_at=plan.task.rubric.pass_at,
        judged=True,
        models={"judge": plan.settings.model.for_role("judge").label},
        val_count=len(conversations),
    )
    opened = ev.EvaluationOpened(
        number=EVALUATION, sha="", split="val", iteration=0, case_count=len(conversations), passes=1
    )
    outputs = (
        ev.OutputRecorded(evaluation=EVALUATION, case=c.id, rep=0, output=c.output, trace=c.trace)
        for c in conversations
    )
    notices = [*reading_notices(plan), *_tuning_notice(plan, folder)]
    begin_log(folder, created, *notices, opened, *outputs)
    return folder


def reading_notices(plan: JudgePlan) -> Iterator[ev.Noticed]:
    for number, note in enumerate(plan.notes):
        yield ev.Noticed(key=f"logs-{number}", level="info", message=note)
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
    stored = stored_settings(state)
    if state.created.judge_prompt != JUDGE_PROMPT_VERSION:
        raise InputError("The judge's prompt has changed since this began. Run `judge` again.")
    if (path := state.created.config_path) is None or not Path(path).is_file():
        return stored
    fresh = _load_settings(Path(path), state.settings.model_flags)
    was, now = (each.model and each.model.for_role("judge") for each in (stored, fresh))
    if not (was and now) or (was.label, was.params) != (now.label, now.params):
        raise InputError(
            f"The judge's model in {path} has changed since this began, and two judges' scores "
            "must not be mixed. Change it back, or run `judge` again."
        )
    followed = ("model", "env_file", "budget", "concurrency")
    return stored.model_copy(update={key: getattr(fresh, key) for key in followed})


def take_up_judge_settings(journal: Journal) -> CensusSettings:
    state, settings = journal.state, judge_settings(journal.state)
    if not state.is_done:
        check_model(settings, "judge")
        record_budget(journal, settings.budget)
    return settings


def judgements_home(folder: RunFolder) -> Path:
    """A folder that was sent elsewhere keeps its judgements in itself."""
    home = folder.path.parent.parent
    return home if home.name == HOME else folder.path


def drive_check(journal: Journal, watcher: Watcher | None) -> None:
    settings = take_up_judge_settings(journal)
    Driver(journal, settings.budget, watcher=watcher).run(partial(_judge_all, settings))


async def _judge_all(settings: CensusSettings, driver: Driver) -> None:
    journal, state = driver.journal, driver.journal.state
    if state.is_done:
        return
    task, evaluation = task_of(state), state.evaluations[EVALUATION]
    one_pass = evaluation.passes[0]
    if driver.retries_errors and one_pass.errors:
        journal.record(ev.ErrorsCleared(evaluation=EVALUATION, rep=0))
    order, labels = judging_order(journal.view), labels_of(task).current_labels
    ids = [case for case in order if case in labels]
    ids += [case for case in order if case not in labels][: task.max_unlabelled]
    assert settings.model is not None
    async with open_models(settings, driver) as models:
        judge = LogJudge(
            models.for_role("judge"),
            settings.model.for_role("judge"),
            task.rubric,
            settings.domain_notes,
            judgements_home(journal.view.own_folder),
        )
        await judge_cases(journal, judge, evaluation, ids, settings.concurrency)
    errors = [cause for cause in one_pass.scoring_errors.values() if not is_abstention(cause)]
    if errors and len(errors) == len(ids):
        raise RunFailed(f"No conversation got a judgement. {errors[-1]}")


class Corrector(Labeller):
    """A label that nobody signed is anybody's to correct. Under a new name, the two would tie."""

    def __init__(self, file: LabelFile, author: str | None = None) -> None:
        seen = file.fingerprints()
        super().__init__(file, author, lambda case: seen.get(case, ""))
        self._unsigned = {case for case in file.current_labels if [*file.authors(case)] == [""]}

    def own(self, case: str) -> Label | None:
        return self.file.authors(case).get(self._signer(case))

    def _signer(self, case: str) -> str:
        return "" if case in self._unsigned else self.author

    def _write(self, label: Label) -> None:
        self.file.append(replace(label, author=self._signer(label.id), time=clock.now()))
