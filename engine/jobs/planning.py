"""Before a job starts: what it would do and cost, and a trial of its set-up on one case."""

import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llmobs_tui.engine.apps.baseline import find_leaks
from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.core.config.loading import Experiment, parse_experiment, read_config_text
from llmobs_tui.engine.core.config.models import Role
from llmobs_tui.engine.core.config.template import toml_value
from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.values import Json, Record, as_text, counted, shorten
from llmobs_tui.engine.datadog.export.destination import resolve_destinations, try_destination
from llmobs_tui.engine.evaluation.evaluate import evaluate, scoring_calls, snapshot_judge_notes
from llmobs_tui.engine.jobs.assembly import assemble_scoring, open_census
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.jobs.evaluation import EvaluationPlan, create_evaluation, plan_evaluation
from llmobs_tui.engine.jobs.prepare import RunPlan, create_run, describe_run, plan_run
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.models.chat import ChatRequest
from llmobs_tui.engine.models.dialects import Tokens
from llmobs_tui.engine.models.endpoint import resolve_endpoint
from llmobs_tui.engine.models.local.files import Progress, embedded_models, fetch
from llmobs_tui.engine.models.pricing import find_pricer
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.reports.wording import dollars
from llmobs_tui.engine.search.budget import Estimate
from llmobs_tui.engine.store.folder import new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.view import RunView

_ASSUMED_CALL = Tokens(input=1000, output=200)
_OUTPUT_CHARS = 120


@dataclass(frozen=True)
class Plan:
    """For a person to confirm."""

    work: RunPlan | EvaluationPlan
    cases: list[tuple[str, str]]
    calls: dict[str, int]  # by role
    usd: dict[str, float]  # for the roles whose price is known
    total: str
    files: Sequence[str] = ()  # that may change
    proposals: str = ""

    @property
    def cost(self) -> str:
        if not self.usd:
            return "No price is known for these calls."
        unknown = [role for role in self.calls if role not in self.usd]
        return (
            f"About {dollars(sum(self.usd.values()))}, if each call reads {_ASSUMED_CALL.input:,} "
            f"tokens and writes {_ASSUMED_CALL.output:,}."
            + (f" Not included, as the price is unknown: {', '.join(unknown)}." if unknown else "")
        )

    @property
    def settings(self) -> list[tuple[str, str]]:
        """Defaults included: each key with its value in TOML, and each table with none."""
        return list(
            _settings(self.work.experiment.config.model_dump(mode="json", exclude_none=True))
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


def make_plan(path: Path, text: str | None, searches: bool) -> Plan:
    """Of `text` as if it were saved at `path`, or else of that file. Writes and spends nothing."""
    experiment = parse_experiment(text or read_config_text(path), path, searches=searches)
    return (
        _of_run(plan_run(experiment)) if searches else _of_evaluation(plan_evaluation(experiment))
    )


def _of_run(run: RunPlan) -> Plan:
    config, estimate = run.experiment.config, run.estimate
    cases = [
        ("validation", f"{len(run.val):,}"),
        ("held out", f"{len(run.test):,}, sealed until the end"),
    ]
    total = f"about {estimate.total:,} in {counted(config.max_iterations, 'iteration')}"
    by = {"command": "your command, whose cost is not counted here", "human": "you"}
    proposer = by.get(config.proposer.resolved_kind, "the model")
    proposals = f"Up to {estimate.proposals:,}, each made by {proposer}."
    usd = _priced(run.experiment, estimate.by_role)
    return Plan(run, cases, estimate.by_role, usd, total, run.files, proposals)


def _of_evaluation(plan: EvaluationPlan) -> Plan:
    by_role = scoring_calls(plan.experiment.config, len(plan.cases))
    calls = {role: count for role, count in by_role.items() if count}
    cases = [("scored", f"{len(plan.cases):,}, in one pass")]
    if plan.opened:
        cases.append(("held out", f"{len(plan.opened):,} of them are a run's test cases"))
    return Plan(plan, cases, calls, _priced(plan.experiment, calls), f"{plan.calls:,}")


def _priced(experiment: Experiment, calls: dict[str, int]) -> dict[str, float]:
    config = experiment.config
    usd: dict[str, float] = {}
    for role in experiment.model_roles:
        if config.model is None or not calls.get(role):
            continue
        settings = config.model.for_role(role)
        if settings.provider == "local":
            usd[role] = 0.0
        elif price := find_pricer(settings, resolve_endpoint(settings, experiment.env)):
            usd[role] = calls[role] * price(_ASSUMED_CALL)
    return usd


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


def diagnose(experiment: Experiment) -> Diagnosis:
    """Leaves no run, branch or worktree behind."""
    checks = [_ok("config", f"{experiment.path.name} is valid.")]
    try:
        plan = plan_run(experiment)
        sha = plan.baseline.commit()
    except ExpectedError as error:
        return Diagnosis([*checks, _error("setup", error.message)])
    tried, calls = _try_out(plan, _try_case, _try_models)
    checks += [*_planned(plan, sha), *tried, *_try_destinations(plan.experiment)]
    return Diagnosis(checks, plan.estimate, calls)


def _try_out(
    plan: RunPlan | EvaluationPlan, *steps: Callable[[Experiment, Driver], AsyncIterator[Check]]
) -> tuple[list[Check], int]:
    """The steps' checks and the count of calls, from a temporary folder with one case."""
    if isinstance(plan, RunPlan):
        case, sha = plan.val[0], plan.baseline.commit()
    else:
        held_out = {case.id for case in plan.opened}
        case, sha = min(plan.cases, key=lambda case: case.id in held_out), None
    checks: list[Check] = []

    async def work(driver: Driver) -> None:
        for step in steps:
            checks.extend([check async for check in step(plan.experiment, driver)])

    with tempfile.TemporaryDirectory() as scratch:
        folder = new_folder(Path(scratch))
        write_cases(folder, "val", [case])
        begin_log(folder, describe_run(folder, plan.experiment, plan.repo, sha))
        with Journal.open(folder) as journal:
            if failure := Driver(journal, BudgetConfig()).run(work):
                raise failure
    return checks, journal.state.calls


def _planned(plan: RunPlan, sha: str) -> Iterator[Check]:
    yield _ok("data", f"{counted(len(plan.val), 'validation case')}, {len(plan.test):,} held out.")
    yield _ok("files", shorten(", ".join(plan.files), 300))
    if backend := plan.corpus.backend:
        yield _ok("datadog", f"Reached through {backend.backend_used}.")
    for notice in (*plan.notices, *find_leaks(plan.repo, plan.experiment, sha, plan.test)):
        level: Literal["ok", "warning"] = "warning" if notice.level == "warning" else "ok"
        yield Check(name="note", level=level, message=notice.message)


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
    if result.score is None:
        yield _error("one case", f"{case.id} got no score: {result.justification}")
    else:
        output = shorten(as_text(result.output), _OUTPUT_CHARS)
        yield _ok("one case", f"{case.id} gave {output!r}, which scored {result.score:g}.")


async def _try_models(experiment: Experiment, driver: Driver) -> AsyncIterator[Check]:
    config = experiment.config
    await driver.meter.wait_while_paused()  # a stop must not show as a failed check
    roles_by_model: dict[str, list[Role]] = {}
    for role in config.model_roles:
        assert config.model is not None
        roles_by_model.setdefault(config.model.for_role(role).model_dump_json(), []).append(role)
    async with open_census(experiment, driver) as (_, models):
        for roles in roles_by_model.values():
            yield await _try_model(models, roles)


async def _try_model(models: Models, roles: list[Role]) -> Check:
    model, serves = models.for_role(roles[0]), ", ".join(roles)
    if models.is_embedded(roles[0]):
        return _ok("model", f"The embedded model is installed ({serves}).")
    try:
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
