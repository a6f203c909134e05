"""Wires a run's real parts together, and takes them apart again however the run ends."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from pathlib import Path

from llmobs_tui.engine.census.taker import CensusTaker
from llmobs_tui.engine.config.experiment import Metric
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.repo.repository import Repository
from llmobs_tui.engine.repo.worktree import Worktree
from llmobs_tui.engine.scoring.build import Scorer, build_scorer
from llmobs_tui.engine.scoring.custom import start_custom_scorer
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.git_versions import GitVersions
from llmobs_tui.engine.search.proposers.embedded import EmbeddedProposer
from llmobs_tui.engine.search.proposers.model import ModelProposer
from llmobs_tui.engine.search.proposers.outside import CommandProposer, HumanProposer
from llmobs_tui.engine.search.proposers.proposal import Proposer
from llmobs_tui.engine.store.journal import Journal


@asynccontextmanager
async def open_census(
    experiment: Experiment, driver: Driver
) -> AsyncIterator[tuple[CensusTaker, Models]]:
    config, journal, meter = experiment.config, driver.journal, driver.meter
    models = Models(config.model, experiment.env, meter, journal, config.concurrency)
    try:
        taker = CensusTaker(
            journal, models, meter, config.census, concurrency=config.concurrency, seed=config.seed
        )
        yield taker, models
    finally:
        await models.close()


@asynccontextmanager
async def assemble(experiment: Experiment, driver: Driver) -> AsyncIterator[Context]:
    journal, meter = driver.journal, driver.meter
    config, created = experiment.config, journal.state.created
    assert created.repo_root is not None and created.start_sha is not None
    repo, base_sha = Repository.around(Path(created.repo_root)), created.start_sha
    async with AsyncExitStack() as stack:
        census, models = await stack.enter_async_context(open_census(experiment, driver))
        worktree = stack.enter_context(Worktree.open(repo, experiment, created.id))

        async def scorer(metric: Metric, evaluators: str) -> Scorer:
            if metric.callable:
                starting = start_custom_scorer(
                    metric.callable, experiment, repo, base_sha, created.id
                )
                return await stack.enter_async_context(starting)
            judge = models.for_role("judge") if metric.is_judge else None
            return build_scorer(metric, evaluators, judge)

        app_model = models.for_role("app") if config.app.prompt else None
        proposer = cache(lambda: _proposer(experiment, worktree, journal, meter, models))
        versions = GitVersions(experiment, created, repo, worktree, meter, app_model, proposer)
        stack.push_async_callback(versions.stop_app)
        yield Context(
            config=config,
            journal=journal,
            meter=meter,
            versions=versions,
            scorer=await scorer(config.scorer, config.evaluators),
            app_of=lambda version: versions.app(version.sha),
            metric_scorers={
                guardrail.name: await scorer(guardrail, guardrail.evaluators or "")
                for guardrail in config.guardrails
                if not guardrail.latency
            },
            census=census,
            retries_errors=driver.retries_errors,
        )


def _proposer(
    experiment: Experiment, worktree: Worktree, journal: Journal, meter: Meter, models: Models
) -> Proposer:
    kind = experiment.config.proposer.resolved_kind
    if kind == "command":
        return CommandProposer(experiment, worktree)
    if kind == "human":
        return HumanProposer(journal)
    if (model := experiment.config.model) and models.is_embedded("proposer"):
        return EmbeddedProposer(meter, name=model.for_role("proposer").name)
    return ModelProposer(models.for_role("proposer"))
