"""What a config would do and cost, for a person to confirm, and then its start."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from llmobs_tui.engine.core.config.loading import Experiment, parse_experiment, read_config_text
from llmobs_tui.engine.core.config.template import toml_value
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.values import Json, as_text, counted, shorten
from llmobs_tui.engine.jobs.doctor import try_one_case
from llmobs_tui.engine.jobs.evaluation import EvaluationPlan, create_evaluation, plan_evaluation
from llmobs_tui.engine.jobs.prepare import RunPlan, create_run, plan_run
from llmobs_tui.engine.jobs.run import drive
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.models.dialects import Tokens
from llmobs_tui.engine.models.endpoint import find_pricer, resolve_endpoint
from llmobs_tui.engine.models.local.files import Progress, embedded_models, fetch
from llmobs_tui.engine.reports.wording import dollars
from llmobs_tui.engine.search.estimate import scoring_calls
from llmobs_tui.engine.store.events import Noticed
from llmobs_tui.engine.store.view import RunView

_ASSUMED_CALL = Tokens(input=1000, output=200)
_OUTPUT_SHOWN = 120


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    cases: list[tuple[str, str]]
    calls: dict[str, int]  # by role
    usd: dict[str, float]  # for the roles whose price is known
    total: str
    files: list[str]  # that may change
    notices: list[Noticed]
    work: RunPlan | EvaluationPlan

    @property
    def proposals_in_words(self) -> str:
        """A command's or a person's proposals are no calls of ours, and may cost the most."""
        if not isinstance(self.work, RunPlan):
            return ""
        kind = self.experiment.config.proposer.resolved_kind
        by = {"command": "your command, whose cost is not counted here", "human": "you"}
        return f"Up to {self.work.estimate.proposals:,}, each made by {by.get(kind, 'the model')}."

    @property
    def calls_in_words(self) -> list[tuple[str, str]]:
        width = len(f"{max(self.calls.values(), default=0):,}")
        prices = {role: f"  about {dollars(usd)}" for role, usd in self.usd.items()}
        return [(role, f"{n:>{width},}{prices.get(role, '')}") for role, n in self.calls.items()]

    @property
    def cost_in_words(self) -> str:
        if not self.usd:
            return "No price is known for these calls."
        unknown = [role for role in self.calls if role not in self.usd]
        return (
            f"About {dollars(sum(self.usd.values()))}, if each call reads {_ASSUMED_CALL.input:,} "
            f"tokens and writes {_ASSUMED_CALL.output:,}."
            + (f" That leaves out, for want of a price: {', '.join(unknown)}." if unknown else "")
        )

    @property
    def settings(self) -> list[tuple[str, str]]:
        """Defaults included: each key with its value in TOML, and each table with none."""
        return list(_settings(self.experiment.config.model_dump(mode="json")))

    def fetch_models(self, progress: Progress) -> None:
        for model in embedded_models(self.experiment.config.model, self.experiment.model_roles):
            fetch(model, progress)

    def try_case(self) -> str:
        """Says what one case came to. Raises `InputError` with the cause where it got no score."""
        if isinstance(self.work, EvaluationPlan):
            return _evaluate_one_case(self.work)
        check = try_one_case(self.work)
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
    return _of_run(experiment) if searches else _of_evaluation(experiment)


def _of_evaluation(experiment: Experiment) -> Plan:
    plan = plan_evaluation(experiment)
    calls = {role: n for role, n in scoring_calls(experiment.config, len(plan.cases)).items() if n}
    cases = [("scored", f"{len(plan.cases):,}, in one pass")]
    if plan.opened:
        cases.append(("held out", f"{len(plan.opened):,} of them are a run's test cases"))
    usd = _priced(experiment, calls)
    return Plan(experiment, cases, calls, usd, f"{plan.calls:,}", [], plan.notices, plan)


def _evaluate_one_case(plan: EvaluationPlan) -> str:
    """A validation case where there is one, in an evaluation that is then thrown away."""
    sealed = {case.id for case in plan.opened}
    case = next((each for each in plan.cases if each.id not in sealed), plan.cases[0])
    folder = create_evaluation(replace(plan, cases=[case], opened=[]))
    try:
        view = drive(folder, experiment=plan.experiment)
        passes = [each.passes[0] for each in view.state.evaluations.values()]
        result = view.failure(passes[0], case.id) if passes else None
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)
    if result is None or result.score is None:
        raise InputError(view.state.status_reason or f"{case.id} got no score.")
    output = shorten(as_text(result.output), _OUTPUT_SHOWN)
    return f"{case.id} gave {output!r}, which scored {result.score:g}."


def _of_run(experiment: Experiment) -> Plan:
    run = plan_run(experiment)
    calls, iterations = run.estimate.by_role, experiment.config.max_iterations
    cases = [
        ("validation", f"{len(run.val):,}"),
        ("held out", f"{len(run.test):,}, sealed until the end"),
    ]
    total = f"about {run.estimate.total:,} in {counted(iterations, 'iteration')}"
    usd = _priced(experiment, calls)
    return Plan(experiment, cases, calls, usd, total, run.files, run.notices, run)


def save_config(path: Path, text: str) -> None:
    """A file that is there is kept beside it, with .bak after its name."""
    if path.exists():
        os.replace(path, f"{path}.bak")
    write_atomically(path, text)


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
    given = {name: value for name, value in values.items() if value not in (None, [], {})}
    if table and given:
        yield table, ""
    for name, value in given.items():
        if table or not isinstance(value, dict):
            yield name, toml_value(_present(value))
    for name, value in given.items():
        if not table and isinstance(value, dict):
            yield from _settings(value, name)


def _present(value: Json) -> Json:
    if isinstance(value, dict):
        return {name: _present(each) for name, each in value.items() if each is not None}
    return [_present(each) for each in value] if isinstance(value, list) else value
