"""Before a job starts: what it would do and cost, and a trial of its set-up on one case."""

import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from llmobs_tui.engine.apps.git import Repository
from llmobs_tui.engine.apps.start import check_app
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.core.config.loading import (
    Experiment,
    load_experiment,
    parse_experiment,
    read_config_text,
)
from llmobs_tui.engine.core.config.models import Role
from llmobs_tui.engine.core.config.template import toml_value
from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    Message,
    is_chat,
    messages_of,
    text_of,
    tool_calls_of,
)
from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.messages import text_message
from llmobs_tui.engine.core.values import Json, Record, as_text, counted, on_one_line, shorten
from llmobs_tui.engine.datadog.export.destination import resolve_destinations, try_destination
from llmobs_tui.engine.evaluation.evaluate import answer_only, evaluate, snapshot_judge_notes
from llmobs_tui.engine.evaluation.workload import calls_per_case, prompt_tokens, rates_of
from llmobs_tui.engine.jobs.assembly import assemble_scoring, open_census
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.jobs.estimates import estimate_evaluation
from llmobs_tui.engine.jobs.evaluation import EvaluationPlan, create_evaluation, plan_evaluation
from llmobs_tui.engine.jobs.prepare import RunPlan, create_run, describe_run, plan_run
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.models.chat import ChatRequest
from llmobs_tui.engine.models.estimate import Calls, Estimate
from llmobs_tui.engine.models.local.files import Progress, embedded_models, fetch
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.search.budget import estimate_run
from llmobs_tui.engine.store.events import Noticed, OutputRecorded
from llmobs_tui.engine.store.folder import new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_OUTPUT_CHARS = 120
_LINES_SHOWN, _LINE_CHARS = 12, 100


@dataclass(frozen=True)
class Plan:
    """For a person to confirm."""

    work: RunPlan | EvaluationPlan
    cases: list[tuple[str, str]]
    estimate: Estimate
    total: str
    files: Sequence[str] = ()  # that may change
    proposals: str = ""

    @property
    def case_count(self) -> int:
        return len(self.work.val if isinstance(self.work, RunPlan) else self.work.cases)

    @property
    def can_spare(self) -> bool:
        """Whether it is an evaluation that would open held-out cases."""
        return isinstance(self.work, EvaluationPlan) and bool(self.work.opened)

    @property
    def settings(self) -> list[tuple[str, str]]:
        """Those that are set: each key with its value in TOML, and each table with none."""
        config = self.work.experiment.config
        return list(
            _settings(config.model_dump(mode="json", exclude_none=True, exclude_unset=True))
        )

    def fetch_models(self, progress: Progress) -> None:
        experiment = self.work.experiment
        for model in embedded_models(experiment.config.model, experiment.model_roles):
            fetch(model, progress)

    def try_case(self) -> str:
        """Say what one case scored. Raises `InputError` with the cause if it got no score."""
        (check,), _ = _try_out(self.work, _try_case)
        if check.level == "error":
            raise InputError(check.message)
        return check.message

    def create(self) -> RunSession:
        work = self.work
        folder = create_run(work) if isinstance(work, RunPlan) else create_evaluation(work)
        return RunSession(RunView.attach(folder))


def make_plan(path: Path, text: str | None, searches: bool, val_only: bool = False) -> Plan:
    """Of `text` as if it were saved at `path`, or else of that file. Writes and spends nothing."""
    experiment = parse_experiment(text or read_config_text(path), path, searches=searches)
    if searches:
        return _of_run(plan_run(experiment))
    return _of_evaluation(plan_evaluation(experiment, val_only=val_only))


def plan_again(state: RunState, variants: Sequence[str], *, val_only: bool, failed: bool) -> Plan:
    """An evaluation with as many passes as this one, by the config as it is now."""
    experiment = load_experiment(Path(state.created.config_path or ""), searches=False)
    known = [name for name in variants if name in experiment.config.variants]
    passes = state.created.passes or 1
    return _of_evaluation(
        plan_evaluation(experiment, known, passes=passes, val_only=val_only, failed=failed)
    )


def _of_run(run: RunPlan) -> Plan:
    config, estimate = run.experiment.config, run.estimate
    cases = [
        ("validation", f"{len(run.val):,}"),
        ("held out", f"{len(run.test):,}, sealed until the end"),
    ]
    total = f"about {estimate.total:,} in {counted(config.max_iterations, 'iteration')}"
    by = {"command": "your command", "human": "you"}
    proposer = by.get(config.proposer.resolved_kind, "the model")
    proposals = f"Up to {estimate.proposals:,}, each made by {proposer}."
    return Plan(run, cases, estimate, total, run.files, proposals)


def _of_evaluation(plan: EvaluationPlan) -> Plan:
    estimate = estimate_evaluation(plan)
    cases = [("scored", f"{len(plan.cases):,}, in one pass")]
    if plan.opened:
        cases.append(("held out", f"{len(plan.opened):,} of them are held out in a run"))
    elif plan.val_only:
        cases.append(("held out", f"{plan.out_of - len(plan.cases):,} more, which are spared"))
    return Plan(plan, cases, estimate, f"{estimate.total:,}")


def _settings(values: dict[str, Json], table: str = "") -> Iterator[tuple[str, str]]:
    given = {name: value for name, value in values.items() if value not in ([], {})}
    if table and given:
        yield table, ""
    for name, value in given.items():
        if table or not isinstance(value, dict):
            yield name, toml_value(value)
    for name, value in given.items():
        if not table and isinstance(value, dict):
            yield from _settings(value, name)


class Check(Record):
    name: str
    level: Literal["ok", "warning", "error"]
    message: str


@dataclass(frozen=True)
class Diagnosis:
    checks: list[Check]
    estimate: Estimate | None = None
    calls_made: int = 0

    @property
    def ok(self) -> bool:
        return all(check.level != "error" for check in self.checks)


def diagnose(
    experiment: Experiment, approve: Callable[[Estimate], None] = lambda _: None
) -> Diagnosis:
    """Leaves no run, branch or worktree behind. `approve` may refuse what this will spend."""
    checks = [_ok("config", f"{experiment.path.name} is valid.")]
    try:
        plan = plan_run(experiment) if experiment.searches else plan_evaluation(experiment)
        checks += _planned(plan)
    except ExpectedError as error:
        return Diagnosis([*checks, _error("setup", error.message)])
    approve(_estimate_of_trying(plan))
    # Apart, since a model that is asked for one word shows nothing of what a case costs.
    tried, state = _try_out(plan, _try_case)
    measured = state.spend
    answered = {role for role, spend in measured.items() if spend.output_tokens}
    has_score = all(check.level == "ok" for check in tried)
    asked, others = _try_out(plan, partial(_try_models, answered if has_score else ()))
    tried += asked
    if isinstance(plan, RunPlan):
        estimate = estimate_run(plan.experiment, plan.val, len(plan.test), trial=measured)
        tried += _try_destinations(plan.experiment)
    else:
        estimate = estimate_evaluation(plan, measured)
    return Diagnosis([*checks, *tried], estimate, state.calls + others.calls)


def _case_to_try(plan: RunPlan | EvaluationPlan) -> Case:
    """A validation case, and one that uses tools if any does."""
    if isinstance(plan, RunPlan):
        cases = plan.val
    else:
        held_out = {case.id for case in plan.opened}
        cases = [case for case in plan.cases if case.id not in held_out] or plan.cases
    return next((case for case in cases if any(map(tool_calls_of, case.log or ()))), cases[0])


def _estimate_of_trying(plan: RunPlan | EvaluationPlan) -> Estimate:
    experiment = plan.experiment
    work = calls_per_case(experiment.config, [_case_to_try(plan)], prompt_tokens(experiment))
    busy = {calls.role for calls in work}
    work += [Calls(each[0], 1) for each in _roles_by_model(experiment) if not set(each) <= busy]
    return Estimate.of((calls, rates_of(experiment)) for calls in work)


def _try_out(
    plan: RunPlan | EvaluationPlan, step: Callable[[Experiment, Driver], AsyncIterator[Check]]
) -> tuple[list[Check], RunState]:
    """The step's checks and what it spent, from a temporary folder with one case."""
    case, sha = _case_to_try(plan), plan.baseline.commit() if isinstance(plan, RunPlan) else None
    checks: list[Check] = []

    async def work(driver: Driver) -> None:
        checks.extend([check async for check in step(plan.experiment, driver)])

    hidden = sorted(plan.baseline.scope.hidden.files) if isinstance(plan, RunPlan) else []
    return checks, _in_scratch(plan.experiment, case, work, plan.repo, sha, hidden)


def _in_scratch(
    experiment: Experiment,
    case: Case,
    work: Callable[[Driver], Awaitable[None]],
    repo: Repository | None = None,
    sha: str | None = None,
    hidden: Sequence[str] = (),
) -> RunState:
    with tempfile.TemporaryDirectory() as scratch:
        folder = new_folder(Path(scratch))
        write_cases(folder, "val", [case])
        begin_log(folder, describe_run(folder, experiment, repo, sha).replace(hidden=hidden))
        with Journal.open(folder) as journal:
            budget = BudgetConfig(max_usd=experiment.config.budget.max_usd)
            if failure := Driver(journal, budget).run(work):
                raise failure
    return journal.state


def typed_like(case: Case) -> str:
    """What to begin with: where inputs have fields, they are typed as JSON."""
    return "" if isinstance(case.input, str) or is_chat(case.input) else as_text(case.input)


def try_input(path: Path, typed: str, like: Case) -> OutputRecorded:
    """Calls the app once, with an input of the same form as that case's. Nothing is scored."""
    experiment = load_experiment(path, searches=False)
    check_app(experiment)
    config, given = experiment.config, _input_from(typed, like)
    if config.conversation:
        one_turn = config.conversation.model_copy(update={"replay": "last-turn"})
        config = config.model_copy(update={"conversation": one_turn})
    case, made = Case("typed", given, tools=like.tools), []

    async def work(driver: Driver) -> None:
        async with assemble_scoring(experiment, driver, lambda _: experiment) as (run, _):
            made.append(await answer_only(replace(run, config=config), case))

    _in_scratch(experiment, case, work)
    return made[0]


def _input_from(typed: str, like: Case) -> Json:
    if isinstance(like.input, str):
        return typed
    if is_chat(like.input) or like.input == []:
        prompt = [each for each in like.input[:1] if each["role"] in INSTRUCTIONS]
        return [*prompt, text_message("user", typed)]
    try:
        return parse_json(typed)
    except ValueError as error:
        raise InputError(f"The cases' inputs are JSON, and this is not: {error}.") from None


def _planned(plan: RunPlan | EvaluationPlan) -> Iterator[Check]:
    if isinstance(plan, EvaluationPlan):
        yield _ok("data", f"{counted(len(plan.cases), 'case')}.")
        yield from map(_noted, plan.notices)
        return
    yield _ok("data", f"{counted(len(plan.val), 'validation case')}, {len(plan.test):,} held out.")
    yield _ok("files", shorten(", ".join(plan.files), 300))
    if backend := plan.corpus.backend:
        yield _ok("datadog", f"Reached through {backend.backend_used}.")
    yield from map(_noted, plan.notices)


def _noted(notice: Noticed) -> Check:
    level: Literal["ok", "warning"] = "warning" if notice.level == "warning" else "ok"
    return Check(name="note", level=level, message=notice.message)


async def _try_case(experiment: Experiment, driver: Driver) -> AsyncIterator[Check]:
    view = driver.journal.view
    (case,) = view.cases().values()
    try:
        async with assemble_scoring(experiment, driver, lambda _: experiment) as (run, _):
            snapshot_judge_notes(run)
            evaluation = await evaluate(run, view.state.versions[0], [case], on_errors="keep")
    except ExpectedError as error:
        yield _error("one case", error.message)
        return
    result = view.failure(evaluation.passes[0], case.id)
    said = experiment.config.conversation and messages_of(case.input, result.trace, result.output)
    shown = "".join(f"\n{line}" for line in _in_brief(said or []))
    if result.score is None:
        yield _error("one case", f"{case.id} got no score: {result.justification}{shown}")
    elif shown:
        yield _ok("one case", f"{case.id} scored {result.score:g} in this conversation:{shown}")
    else:
        output = shorten(as_text(result.output), _OUTPUT_CHARS)
        yield _ok("one case", f"{case.id} gave {output!r}, which scored {result.score:g}.")


def _in_brief(messages: list[Message]) -> list[str]:
    lines = []
    for message in messages:
        if message.get("role") in ("system", "developer"):
            continue
        origin = f" ({message['origin']})" if "origin" in message else ""
        calls = [f"{call.name}({as_text(call.arguments)})" for call in tool_calls_of(message)]
        if text := on_one_line(" ".join([text_of(message), *calls])).strip():
            lines.append(shorten(f"{message.get('role')}{origin}: {text}", _LINE_CHARS))
    if (more := len(lines) - _LINES_SHOWN) > 1:
        lines[_LINES_SHOWN - 4 : -4] = [f"… {more} more messages"]
    return lines


def _roles_by_model(experiment: Experiment) -> list[list[Role]]:
    grouped: dict[str, list[Role]] = {}
    model = experiment.config.model
    for role in experiment.model_roles:
        assert model is not None
        grouped.setdefault(model.for_role(role).model_dump_json(), []).append(role)
    return list(grouped.values())


async def _try_models(
    answered: Collection[str], experiment: Experiment, driver: Driver
) -> AsyncIterator[Check]:
    """The roles that have `answered` already are not asked again."""
    await driver.meter.wait_while_paused()  # a stop must not show as a failed check
    async with open_census(experiment, driver) as (_, models):
        for roles in _roles_by_model(experiment):
            yield await _try_model(models, roles, asks=not set(roles) <= set(answered))


async def _try_model(models: Models, roles: list[Role], *, asks: bool) -> Check:
    model, serves = models.for_role(roles[0]), ", ".join(roles)
    if models.is_embedded(roles[0]):
        return _ok("model", f"The embedded model is installed ({serves}).")
    try:
        if asks:
            await model.ask(ChatRequest.of("Answer with the one word: ready"))
    except ExpectedError as error:
        return _error("model", f"{serves}: {error.message}")
    return _ok("model", f"{model.label} answers at {models.address(roles[0])} ({serves}).")


def _try_destinations(experiment: Experiment) -> Iterator[Check]:
    """An empty batch tries the address and the key, and leaves nothing in Datadog."""
    if experiment.config.export is None:
        return
    for destination in resolve_destinations(experiment.config.export.destinations, experiment.env):
        if cause := try_destination(destination, experiment.env):
            yield _error("export", f"{destination.name}: {cause}")
        else:
            yield _ok("export", f"{destination.name} answers.")


def _ok(name: str, message: str) -> Check:
    return Check(name=name, level="ok", message=message)


def _error(name: str, message: str) -> Check:
    return Check(name=name, level="error", message=message)
