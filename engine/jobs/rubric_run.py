"""`judge --improve`: a search in which the judge is the app, and labels are the references."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from llmobs_tui.engine.apps.app import App, AppResult
from llmobs_tui.engine.apps.git import NotApplied
from llmobs_tui.engine.core.case import Case, Objective, Score, Unscored
from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.config.experiment import BudgetConfig, Config
from llmobs_tui.engine.core.config.models import Role
from llmobs_tui.engine.core.config.rubrics import read_rubric
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.core.files import read_lines, write_atomically
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, as_text, on_one_line, shorten
from llmobs_tui.engine.data.split import split_cases, with_groups
from llmobs_tui.engine.evaluation.scorers.judge import is_abstention
from llmobs_tui.engine.evaluation.shown import shown_cases
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.jobs.job import Job, Winner, verdict_of
from llmobs_tui.engine.jobs.judge import (
    JudgePlan,
    first_event,
    judge_settings,
    judgements_home,
    prepare_judge,
    reading_notices,
)
from llmobs_tui.engine.models.chat import ModelError
from llmobs_tui.engine.models.local.files import HubModel, embedded_models
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.models.transcript import fitted, transcript
from llmobs_tui.engine.reports.document import Document
from llmobs_tui.engine.reports.summary import run_summary
from llmobs_tui.engine.review.cases import shared_id
from llmobs_tui.engine.review.judge import SUBFOLDER, LogJudge, examples_of, task_of
from llmobs_tui.engine.review.settings import CensusSettings, check_model, open_models
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.loop import search
from llmobs_tui.engine.search.proposers.model import ModelProposer
from llmobs_tui.engine.search.proposers.proposal import (
    Briefing,
    ProposalDeclined,
    ProposalFailed,
    record_remarks,
)
from llmobs_tui.engine.store.events import ChangeProposed, Noticed
from llmobs_tui.engine.store.folder import RunFolder, new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.published import result_document
from llmobs_tui.engine.store.rubrics import (
    diff_between,
    read_version,
    sha_of,
    version_path,
    write_version,
)
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

GOAL = (
    "Rewrite the rubric so that a model that judges by it agrees with a person's labels. Say in "
    "general terms what the person passes and fails. Quote no conversation, and do not tell the "
    "judge how to format its answer."
)
EVALUATORS = (
    "The input is a logged conversation, the output is the judge's verdict on it, and the "
    "reference is a person's label. A case fails when the verdict is not the label, whatever the "
    "agent in the conversation did. A wrong verdict costs more the rarer its label is, so that the "
    "mean is balanced accuracy."
)
_CONVERSATIONS = "conversations.jsonl"
_TEST_FRACTION = 0.5
_LEAST_OF_A_KIND = 4
_FEW_OF_A_KIND = 15
_CASE_CHARS = 20_000
_OPENING_CHARS = 100


def create_rubric_run(plan: JudgePlan, start: Path, iterations: int) -> RunFolder:
    """Raises `InputError` before anything is written."""
    model = plan.settings.model
    roles: list[Role] = [*plan.settings.model_roles, "proposer"]
    for role in roles:
        check_model(plan.settings, role)
    assert model is not None
    if model.for_role("proposer").provider == "local":
        raise InputError("The embedded model cannot rewrite a rubric. Name a [model.proposer].")
    if plan.settings.passes_over_command:
        raise InputError(
            "A rubric is rewritten by a model, so the config's [proposer] command would have no "
            "effect. Name that model with --model, or give a --config without the command."
        )
    val, test = _split(plan, start)
    folder = new_folder(start, SUBFOLDER)
    write_cases(folder, "val", val)
    write_cases(folder, "test", test)
    rows = (as_text(plan.conversations[case.id].to_row()) + "\n" for case in (*val, *test))
    write_atomically(folder.path / _CONVERSATIONS, rows)
    # A judgement is stored, so a second pass would only repeat the first.
    created = first_event(folder, plan, single_pass=True)
    created = created.replace(
        kind="rubric",
        mode="search",
        goal=GOAL,
        evaluators=EVALUATORS,
        max_iterations=iterations,
        models={"app": model.for_role("judge").label} | {r: model.for_role(r).label for r in roles},
        start_sha=write_version(folder, plan.task.rubric.text),
        files=[created.name],
        val_count=len(val),
        test_count=len(test),
        test_units=len({case.group or case.id for case in test}),
    )
    begin_log(folder, created, [*reading_notices(plan), *_split_notices(test)])
    return folder


def _split(plan: JudgePlan, start: Path) -> tuple[list[Case], list[Case]]:
    """Each kind of label is split by itself. Relatives of a failure go with the failures."""
    examples = examples_of(plan.task.rubric)
    labels = [label for case, label in plan.labels.items() if case not in examples]
    for grade in ("pass", "fail"):
        if (count := sum(label.label == grade for label in labels)) < _LEAST_OF_A_KIND:
            raise InputError(
                f"--improve needs {_LEAST_OF_A_KIND} labels of each kind at the very least, and "
                f'there are {count} of "{grade}". Give more with `llmobs-tui review`.'
            )
    cases = with_groups([_case(plan.conversations[label.id], label) for label in labels])
    failing = {case.group or case.id for case in cases if _grade(case.expected) == "fail"}
    val, test, shown = [], [], shown_cases(start)
    for fails in (False, True):
        if kind := [case for case in cases if ((case.group or case.id) in failing) == fails]:
            seen, held_out = split_cases(kind, _TEST_FRACTION, plan.settings.seed, shown)
            val += seen
            test += held_out
    return _weighted(val), _weighted(test)


def _case(conversation: Conversation, label: Label) -> Case:
    expected = f"{label.label}: {label.observation}" if label.observation else label.label
    group = None if (shared := shared_id(conversation)) == conversation.id else shared
    return Case(label.id, _case_input(conversation), expected, group, log=conversation.messages)


def _case_input(conversation: Conversation) -> str:
    """For people, describers and the proposer. The judge reads the conversation itself.

    The digest tells apart two conversations that differ only in what is cut here.
    """
    about = [conversation.error, conversation.expected, *conversation.tools]
    whole = as_text([conversation.messages, *about])
    opening = shorten(on_one_line(conversation.first_user_text), _OPENING_CHARS)
    shown = transcript(conversation.messages, _CASE_CHARS, tools=conversation.tools)
    parts = [f"{opening} (#{sha_of(whole)[:12]})", shown]
    for name, value in (("Error", conversation.error), ("Expected", conversation.expected)):
        if value is not None:
            parts.append(f"{name}: {fitted(value, _CASE_CHARS // 10)}")
    return "\n".join(parts)


def _weighted(cases: list[Case]) -> list[Case]:
    """Each kind of label gets half of the whole weight."""
    counts = Counter(_grade(case.expected) for case in cases)
    return [
        replace(case, metadata={"weight": len(cases) / (2 * counts[_grade(case.expected)])})
        for case in cases
    ]


def _grade(verdict: str) -> str:
    return verdict.partition(":")[0]


def _split_notices(test: list[Case]) -> Iterator[Noticed]:
    counts = Counter(_grade(case.expected) for case in test)
    message = (
        "The score is balanced accuracy: the mean of the judge's two rates. A judge that always "
        "says the same gets 0.5. Calls of the judge are counted as the app's."
    )
    yield Noticed(key="balanced", level="info", message=message)
    if min(counts.values()) < _FEW_OF_A_KIND:
        message = (
            f"The verdict rests on {counts['pass']:,} passing and {counts['fail']:,} failing "
            f"labels. Below {_FEW_OF_A_KIND} of each, only a very large gain can show."
        )
        yield Noticed(key="tiny-split", message=message)


class _LabelScorer:
    async def score(
        self,
        case: Case,
        output: Json,
        trace: Json,
        notes: Sequence[str],
        *,
        cut_short: bool = False,
    ) -> Score | Unscored:
        said, label = _grade(output), _grade(case.expected)
        if said == label:
            return Score(1.0, f"The judge and the label both say {label}.")
        assert case.metadata is not None
        return Score(1 - case.metadata["weight"], f"The judge says {said}, and the label {label}.")


@dataclass(frozen=True)
class _JudgeAsApp:
    judge: LogJudge
    pass_at: float
    conversations: dict[str, Conversation]  # by a case's input
    journal: Journal

    async def answer(self, case_input: Json, session: object = None) -> AppResult:
        # A check on easy cases asks whether the model is up now, which no stored reply can say.
        is_check = next(reversed(self.journal.state.evaluations.values())).opened.purpose == "check"
        began = monotonic()
        result = await self.judge.judge(self.conversations[case_input], afresh=is_check)
        seconds = monotonic() - began
        if isinstance(result, Score):
            grade = "fail" if Objective(pass_at=self.pass_at).fails(result.value) else "pass"
            return AppResult(f"{grade}: {result.justification}", seconds=seconds)
        # It counts as wrong, or a rubric could gain by declining the hard cases.
        if is_abstention(result.cause):
            return AppResult(f"neither: {result.cause}", seconds=seconds)
        return AppResult(error=result.cause, seconds=seconds)


class RubricVersions:
    def __init__(self, journal: Journal, settings: CensusSettings, models: Models) -> None:
        self._journal, self._settings, self._models = journal, settings, models
        self._folder, self._name = journal.view.own_folder, "rubric.md"
        rows = (json.loads(line) for _, line in read_lines(self._folder.path / _CONVERSATIONS))
        by_id = {row["id"]: Conversation.from_row(row) for row in rows}
        cases = self._folder.read_cases("val") | self._folder.read_cases("test")
        if cases.keys() - by_id.keys():
            raise InputError(f"{self._folder.path / _CONVERSATIONS} is missing or cut short.")
        self._conversations = {case.input: by_id[case.id] for case in cases.values()}
        # The name comes from the folder, which may be somebody else's.
        if (name := Path(journal.state.created.name).name).strip("."):
            self._name = name

    async def app(self, sha: str) -> App:
        assert self._settings.model is not None
        rubric = task_of(self._journal.state).rubric.replace(text=read_version(self._folder, sha))
        judge = LogJudge(
            self._models.for_role("app"),
            self._settings.model.for_role("judge"),
            rubric,
            self._settings.domain_notes,
            judgements_home(self._folder),
        )
        return _JudgeAsApp(judge, rubric.pass_at, self._conversations, self._journal)

    async def change(self, parent: str, brief: Callable[[list[str]], Briefing]) -> ChangeProposed:
        briefing, proposer = brief([self._name]), ModelProposer(self._models.for_role("proposer"))
        with TemporaryDirectory() as scratch:
            file = Path(scratch, self._name)
            file.write_bytes(f"{read_version(self._folder, parent)}\n".encode())
            try:
                proposal = await proposer.propose(briefing, file.parent)
            except ModelError as error:
                if error.fails_every_call:
                    raise RunStopped(f"The proposer cannot go on: {error.message}") from error
                raise ProposalFailed(error.message) from error
            record_remarks(self._journal, proposal.remarks)
            try:
                sha = write_version(self._folder, read_rubric(file))
            except InputError:
                raise ProposalFailed("The change left the rubric empty or too long.") from None
        if sha == parent and proposal.remarks:
            raise ProposalDeclined(" ".join(map(str, proposal.remarks)))
        if sha == parent:
            raise ProposalFailed("The change left the rubric as it was.")
        return ChangeProposed(
            iteration=briefing.iteration,
            sha=sha,
            summary=proposal.stored_summary,
            author=proposal.author,
            diff=self.diff(parent, sha),
        )

    def replay(self, sha: str, onto: str) -> str | None:
        """Two changes to one short text always count as a conflict."""
        return None

    def diff(self, before: str, after: str) -> str:
        return diff_between(self._folder, self._name, before, after)

    def mark_best(self, sha: str) -> bool:
        """There is no branch to move."""
        return True


@dataclass(frozen=True)
class BestRubric(Winner):
    """`apply` puts it in place of the rubric that the run began with."""

    folder: RunFolder
    original: Path

    @property
    def path(self) -> Path:
        return version_path(self.folder, self.best_sha)

    @property
    def root(self) -> Path:
        return self.original.parent

    @property
    def diff(self) -> str:
        return diff_between(self.folder, self.original.name, self.start_sha, self.best_sha)

    def apply(self) -> list[str]:
        began_with = read_version(self.folder, self.start_sha)
        if not self.original.is_file() or redact(read_rubric(self.original)) != began_with:
            raise NotApplied(
                f"{self.original} is no longer the rubric that the run began with, and is left as "
                f"it is. The new one is {self.path}"
            )
        self.write(self.original)
        return [self.original.name]

    def write(self, path: Path) -> None:
        try:
            write_atomically(path.resolve(), read_version(self.folder, self.best_sha) + "\n")
        except OSError as error:
            raise NotApplied(
                f"{path} cannot be written: {error.strerror}. The new rubric is {self.path}"
            ) from None


class RubricJob(Job):
    kind = "rubric"
    noun = "rubric run"
    pages = ("Overview", "Iterations", "Cases", "Details", "Checks", "Trials")

    def prepare(self, journal: Journal, *, census_only: bool) -> BudgetConfig:
        settings = prepare_judge(journal)
        assert settings.model is not None
        # The loop reserves calls for the final test under the role "app".
        as_app = settings.model.model_copy(update={"app": settings.model.judge})
        self._settings = settings.model_copy(update={"model": as_app})
        return settings.budget

    async def run(self, driver: Driver) -> None:
        async with self._open(driver) as run, driver.serving(run.census):
            await search(run, driver.step_done, finish=driver.finish)

    async def serve_census(self, driver: Driver) -> None:
        async with self._open(driver) as run:
            await driver.serve(run.census)

    def downloads(self, state: RunState) -> list[HubModel]:
        settings = judge_settings(state)
        return embedded_models(settings.model, settings.model_roles)

    def summary(self, view: RunView) -> Document:
        name, run_id = view.state.created.name, view.path.name
        hint = f"Put it in place of {name} with: llmobs-tui apply {run_id}"
        return run_summary(view, "\n".join([*self._about_winner(view), hint]))

    def to_json(self, view: RunView) -> dict[str, Json]:
        return result_document(view)

    def conclusion(self, view: RunView) -> list[str]:
        return [view.state.final.reasoning, *self._about_winner(view)] if view.state.final else []

    def winner(self, view: RunView, start: Path) -> BestRubric:
        final, name = verdict_of(view), view.path.name
        if final.verdict == "no_gain":
            raise NotApplied(f"No change to the rubric did better in {name}: nothing is written.")
        first, original = view.state.versions[0].sha, Path(task_of(view.state).rubric_path)
        return BestRubric(name, final.verdict, first, final.best_sha, view.own_folder, original)

    def _about_winner(self, view: RunView) -> list[str]:
        final = view.state.final
        if final is None or not final.best_sha:
            return []
        return [f"The new rubric is {version_path(view.own_folder, final.best_sha)}"]

    @asynccontextmanager
    async def _open(self, driver: Driver) -> AsyncIterator[Context]:
        settings, created = self._settings, driver.journal.state.created
        config = Config(
            goal=created.goal,
            evaluators=created.evaluators,
            files_to_optimize=created.files,
            max_iterations=created.max_iterations or 1,
            single_pass=True,
            app=AppConfig(prompt=created.name),
            model=settings.model,
            census=settings.census,
            budget=settings.budget,
            concurrency=settings.concurrency,
            seed=settings.seed,
        )
        async with open_models(settings, driver.journal, driver.meter) as models:
            versions = RubricVersions(driver.journal, settings, models)
            yield Context(
                config=config,
                journal=driver.journal,
                meter=driver.meter,
                app_of=lambda version: versions.app(version.sha),
                scorer=_LabelScorer(),
                metric_scorers={},
                retries_errors=driver.retries_errors,
                versions=versions,
                census=driver.census_taker(models, config),
            )
