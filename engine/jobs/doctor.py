"""Tries a setup in the small before money is spent: one case, and one call to each service."""

import tempfile
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llmobs_tui.engine.apps.baseline import find_leaks
from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.config.models import Role
from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.values import Record, as_text, counted, shorten
from llmobs_tui.engine.datadog.export.destination import resolve_destinations, try_destination
from llmobs_tui.engine.evaluation.evaluate import measure, open_evaluation, snapshot_judge_notes
from llmobs_tui.engine.jobs.assembly import assemble
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.jobs.prepare import RunPlan, describe_run, plan_run
from llmobs_tui.engine.models.chat import ChatRequest
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.search.estimate import Estimate
from llmobs_tui.engine.store.folder import new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases

_SHOWN_CHARS = 120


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
    experiment = plan.experiment
    checks += _planned(plan, sha)

    async def try_all(driver: Driver) -> None:
        checks.append(await _try_case(experiment, driver))
        checks.extend(await _try_models(experiment, driver))

    calls = _in_scratch_run(plan, sha, try_all)
    checks += _try_destinations(experiment)
    return Diagnosis(checks, plan.estimate, calls)


def try_one_case(plan: RunPlan) -> Check:
    """Calls the app and the scorer once, and leaves nothing behind."""
    checks = []

    async def try_it(driver: Driver) -> None:
        checks.append(await _try_case(plan.experiment, driver))

    _in_scratch_run(plan, plan.baseline.commit(), try_it)
    return checks[0]


def _in_scratch_run(plan: RunPlan, sha: str, work: Callable[[Driver], Awaitable[None]]) -> int:
    """Returns the count of calls."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = new_folder(Path(scratch))
        write_cases(folder, "val", plan.val[:1])
        begin_log(folder, describe_run(folder, plan.experiment, plan.repo, sha))
        with Journal.open(folder) as journal:
            if failure := Driver(journal, BudgetConfig()).run(work):
                raise failure
    return journal.state.calls


def _planned(plan: RunPlan, sha: str) -> Iterator[Check]:
    yield _ok("data", f"{counted(len(plan.val), 'validation case')}, {len(plan.test):,} held out.")
    yield _ok("files", shorten(", ".join(plan.files), 300))
    if backend := plan.corpus.backend:
        yield _ok("datadog", f"Reached through {backend.backend_used}.")
    for notice in (*plan.notices, *find_leaks(plan.repo, plan.experiment, sha, plan.test)):
        level: Literal["ok", "warning"] = "warning" if notice.level == "warning" else "ok"
        yield Check(name="note", level=level, message=notice.message)


async def _try_models(experiment: Experiment, driver: Driver) -> list[Check]:
    config = experiment.config
    await driver.meter.wait_while_paused()  # a stop must not show as a failed check
    models = Models(config.model, experiment.env, driver.meter, driver.journal, 1)
    roles_by_model: dict[str, list[Role]] = {}
    for role in config.model_roles:
        assert config.model is not None
        roles_by_model.setdefault(config.model.for_role(role).model_dump_json(), []).append(role)
    try:
        return [await _try_model(models, roles) for roles in roles_by_model.values()]
    finally:
        await models.close()


async def _try_case(experiment: Experiment, driver: Driver) -> Check:
    view = driver.journal.view
    (case,) = view.cases().values()
    try:
        async with assemble(experiment, driver) as run:
            snapshot_judge_notes(run)
            evaluation = open_evaluation(run, run.state.versions[0], [case], passes=1)
            await measure(run, evaluation, [case], "pilot", trusted=False)
    except ExpectedError as error:
        return _error("one case", error.message)
    result = view.failure(evaluation.passes[0], case.id)
    if result.score is None:
        return _error("one case", f"{case.id} got no score: {result.justification}")
    output = shorten(as_text(result.output), _SHOWN_CHARS)
    return _ok("one case", f"{case.id} gave {output!r}, which scored {result.score:g}.")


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
