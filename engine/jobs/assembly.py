"""What runs and evaluations share: their settings, and starting and stopping their parts."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from llmobs_tui.engine.apps.app import App
from llmobs_tui.engine.apps.git import Repository
from llmobs_tui.engine.apps.process import Site
from llmobs_tui.engine.apps.prompt_app import Prompt
from llmobs_tui.engine.apps.scope import Scope
from llmobs_tui.engine.apps.start import start_app
from llmobs_tui.engine.apps.worktree import Worktree
from llmobs_tui.engine.core.case import Case, Score
from llmobs_tui.engine.core.config.experiment import BudgetConfig, Config, Metric
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.conversation import INSTRUCTIONS, is_chat
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.evaluation.evaluate import Scoring
from llmobs_tui.engine.evaluation.scorers.build import Scorer, build_scorer, start_custom_scorer
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.jobs.job import Job
from llmobs_tui.engine.jobs.prepare import check_services
from llmobs_tui.engine.models.chat import Model
from llmobs_tui.engine.models.local.files import HubModel, embedded_models
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.review.census import CensusTaker
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.git_versions import GitVersions
from llmobs_tui.engine.search.proposers.embedded import EmbeddedProposer
from llmobs_tui.engine.search.proposers.model import ModelProposer
from llmobs_tui.engine.search.proposers.outside import CommandProposer, HumanProposer
from llmobs_tui.engine.search.proposers.proposal import Proposer
from llmobs_tui.engine.store.events import SettingsChanged
from llmobs_tui.engine.store.folder import home_of
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.settings import check_same_scoring, current_experiment, dump_config
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView


class ExperimentJob(Job):
    """A job that calls the app of an experiment.toml."""

    exports = True
    experiment: Experiment  # from `prepare` on

    def __init__(self, checked: Experiment | None = None) -> None:
        """`checked` saves reading and checking again the settings of a job that was just made."""
        self._checked = checked

    @abstractmethod
    def check_code(self, view: RunView, experiment: Experiment) -> None:
        """Raise `InputError` if the code that the job began with is no longer there."""

    def prepare(self, journal: Journal, *, census_only: bool) -> BudgetConfig:
        self.experiment = experiment = self._checked or current_experiment(journal.state)
        config = experiment.config
        if not (self._checked or census_only or journal.state.is_done):
            check_same_scoring(journal.state, config, partial(_scores_differ, journal.view, config))
            check_services(experiment)
            self.check_code(journal.view, experiment)
            for warning in experiment.warnings:
                journal.notice(warning, warning)
            journal.record(
                SettingsChanged(config=dump_config(config), max_iterations=config.max_iterations)
            )
        return config.budget

    async def serve_census(self, driver: Driver) -> None:
        async with open_census(self.experiment, driver) as (census, _):
            await driver.serve(census)

    def check_can_describe(self, state: RunState) -> None:
        if current_experiment(state).config.model is None:
            raise InputError(
                "Describing failures needs a model. Add a [model] table to "
                f"{state.created.config_path}, and press d again."
            )

    def downloads(self, state: RunState) -> list[HubModel]:
        experiment = current_experiment(state)
        return embedded_models(experiment.config.model, experiment.model_roles)


def _scores_differ(view: RunView, config: Config) -> bool:
    """Whether today's built-in scorers would give any stored output another score."""

    async def differs(metric: Metric) -> bool:
        scorer, name = build_scorer(metric), getattr(metric, "name", None)
        for evaluation in view.state.evaluations.values():
            cases = view.own_folder.read_cases(evaluation.opened.split)
            for one_pass in evaluation.passes:
                for case, stored in one_pass.scores().items():
                    attempt = view.attempt(one_pass, case)
                    assert attempt.output and attempt.score
                    then = (attempt.score.metrics or {}).get(name) if name else stored
                    output = attempt.output
                    now = await scorer.score(cases[case], output.output, output.trace, [])
                    if then != (now.value if isinstance(now, Score) else None):
                        return True
        return False

    built_in = [m for m in config.output_metrics if not (m.callable or m.needs_evaluators)]
    return any(each.is_judge or asyncio.run(differs(each)) for each in built_in)


@asynccontextmanager
async def open_census(
    experiment: Experiment, driver: Driver
) -> AsyncIterator[tuple[CensusTaker, Models]]:
    config, journal, meter = experiment.config, driver.journal, driver.meter
    models = Models(
        config.model, experiment.env, meter, journal, config.concurrency, app=config.app
    )
    async with AsyncExitStack() as stack:
        stack.push_async_callback(models.close)
        census = driver.census_taker(models, config)
        census.with_policy = _Baseline(stack, experiment, journal.state).with_policy
        yield census, models


@asynccontextmanager
async def assemble(experiment: Experiment, driver: Driver) -> AsyncIterator[Context]:
    """For a search."""
    async with AsyncExitStack() as stack:
        census, models = await stack.enter_async_context(open_census(experiment, driver))
        versions = _git_versions(stack, experiment, driver, models)
        scorer, metric_scorers = await _scorers(stack, experiment, driver, models)
        yield Context(
            config=experiment.config,
            journal=driver.journal,
            meter=driver.meter,
            app_of=lambda version: versions.app(version.sha),
            scorer=scorer,
            metric_scorers=metric_scorers,
            size_of=_size_in_scope(experiment),
            simulator=partial(models.for_role, "simulator"),
            retries_errors=driver.retries_errors,
            versions=versions,
            census=census,
        )


@asynccontextmanager
async def assemble_scoring(
    experiment: Experiment, driver: Driver, settings_of: Callable[[Version], Experiment]
) -> AsyncIterator[tuple[Scoring, CensusTaker]]:
    """For versions that each have app settings of their own, and one scorer for all."""
    running: dict[Version, App] = {}

    async def app_of(version: Version) -> App:
        if version not in running:
            running.clear()
            await app_stack.aclose()
            running[version] = await _start(app_stack, settings_of(version), driver, version)
        return running[version]

    async with AsyncExitStack() as stack, AsyncExitStack() as app_stack:
        census, models = await stack.enter_async_context(open_census(experiment, driver))
        scorer, metric_scorers = await _scorers(stack, experiment, driver, models)
        parts = (experiment.config, driver.journal, driver.meter, app_of, scorer, metric_scorers)
        size_of, simulator = _size_in_scope(experiment), partial(models.for_role, "simulator")
        yield Scoring(*parts, driver.retries_errors, size_of=size_of, simulator=simulator), census


async def _start(
    stack: AsyncExitStack, experiment: Experiment, driver: Driver, version: Version
) -> App:
    _, models = await stack.enter_async_context(open_census(experiment, driver))
    if version.sha:
        return await _git_versions(stack, experiment, driver, models).app(version.sha)
    model = _app_model(experiment, models)
    starting = start_app(experiment, Site.in_place(experiment), driver.meter, model)
    return await stack.enter_async_context(starting)


def _app_model(experiment: Experiment, models: Models) -> Model | None:
    return models.for_role("app") if experiment.config.app.prompt else None


def _git_versions(
    stack: AsyncExitStack, experiment: Experiment, driver: Driver, models: Models
) -> GitVersions:
    journal, meter, created = driver.journal, driver.meter, driver.journal.state.created
    repo = Repository.of_run(journal.state)

    def new_worktree() -> Worktree:
        worktree = stack.enter_context(Worktree.open(repo, experiment, created.id))
        worktree.hide(created.hidden)
        return worktree

    app_model = _app_model(experiment, models)
    proposer = cache(lambda worktree: _proposer(experiment, worktree, journal, meter, models))
    versions = GitVersions(experiment, journal, repo, new_worktree, meter, app_model, proposer)
    stack.push_async_callback(versions.stop_app)
    return versions


@dataclass
class _Baseline:
    """The first version's files, so that no change can alter what it is judged by."""

    stack: AsyncExitStack
    experiment: Experiment
    state: RunState

    @cached_property
    def site(self) -> Site:
        if not (sha := self.state.versions[0].sha):
            return Site.in_place(self.experiment)
        name, repo = self.state.created.id, Repository.of_run(self.state)
        copy = self.stack.enter_context(Worktree.open(repo, self.experiment, name, with_data=True))
        copy.check_out(sha)
        return Site.of(copy, self.experiment)

    @cached_property
    def _prompt(self) -> Prompt:
        return Prompt.at(self.site, self.experiment.config.app)

    def with_policy(self, case: Case) -> Case:
        """The logged prompt and tools, or else the baseline's."""
        if self.experiment.config.app.prompt is None:
            return case
        has_own = is_chat(case.input) and case.input[0]["role"] in INSTRUCTIONS
        system = case.system or (None if has_own else self._prompt.filled(case.input)[0])
        return replace(case, system=system, tools=case.tools or self._prompt.tools)


async def _scorers(
    stack: AsyncExitStack, experiment: Experiment, driver: Driver, models: Models
) -> tuple[Scorer | None, dict[str, Scorer]]:
    config, baseline = experiment.config, _Baseline(stack, experiment, driver.journal.state)

    async def scorer(metric: Metric, evaluators: str) -> Scorer:
        if metric.callable:
            starting = start_custom_scorer(metric, experiment, baseline.site, driver.meter)
            return await stack.enter_async_context(starting)
        judge = models.for_role("judge") if metric.is_judge else None
        return build_scorer(metric, evaluators, judge, baseline.with_policy)

    main = None if config.scorer.usage else await scorer(config.scorer, config.evaluators)
    further = [each for each in config.metrics if each.reads_output]
    return main, {each.name: await scorer(each, each.evaluators or "") for each in further}


def _size_in_scope(experiment: Experiment) -> Callable[[Version], int]:
    root = home_of(experiment.folder).parent
    return cache(lambda version: Scope(root, experiment).size_at(version.sha))


def _proposer(
    experiment: Experiment, worktree: Worktree, journal: Journal, meter: Meter, models: Models
) -> Proposer:
    kind = experiment.config.proposer.resolved_kind
    if kind == "command":
        return CommandProposer(experiment, worktree, meter)
    if kind == "human":
        return HumanProposer(journal)
    if (model := experiment.config.model) and models.is_embedded("proposer"):
        return EmbeddedProposer(meter, name=model.for_role("proposer").name)
    return ModelProposer(models.for_role("proposer"))
