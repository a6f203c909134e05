"""A real journal, meter and models around a fake server."""

import asyncio
from contextlib import contextmanager
from dataclasses import dataclass

from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.core.config.models import ModelConfig
from llmobs_tui.engine.models.chat import ChatRequest
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.store.events import EvaluationOpened, OutputRecorded, ScoreRecorded
from llmobs_tui.engine.store.journal import Journal
from tests.fakes.model_server import ModelServer
from tests.support import empty_run


@dataclass
class Rig:
    journal: Journal
    meter: Meter
    models: Models
    runner: asyncio.Runner

    @property
    def state(self):
        return self.journal.state

    def run(self, *coroutines):
        """Runs them side by side, and gives the result of a lone one as it is."""

        async def together():
            return await asyncio.gather(*coroutines)

        results = self.runner.run(together())
        return results[0] if len(coroutines) == 1 else results

    def ask(self, role="judge", prompt="Hello"):
        return self.run(self.models.for_role(role).ask(ChatRequest.of(prompt)))

    def evaluate(self, results, iteration=0, trace=None):
        """Records one pass, from (output, score) by case id."""
        number = len(self.state.evaluations)
        shape = {"split": "val", "case_count": len(results), "passes": 1}
        self.journal.record(EvaluationOpened(number=number, sha="0", iteration=iteration, **shape))
        for case, (output, score) in results.items():
            where = {"evaluation": number, "case": case, "rep": 0}
            self.journal.record(OutputRecorded(**where, output=output, trace=trace))
            self.journal.record(ScoreRecorded(**where, score=score, justification="As scored."))
        return self.state.evaluations[number]


@contextmanager
def open_rig(folder, settings, *, env=None, concurrency=4, app=None, **budget):
    with Journal.open(folder) as journal, asyncio.Runner() as runner:
        meter = Meter(journal, BudgetConfig(**budget))
        config = ModelConfig.model_validate(settings) if settings else None
        models = Models(config, env or {}, meter, journal, concurrency, app=app)
        try:
            yield Rig(journal, meter, models, runner)
        finally:
            runner.run(models.close())


@contextmanager
def staged(parent, cases=(), *, settings=None, created=None, concurrency=4, **answers):
    """A new run whose every role is served by one fake."""
    folder = empty_run(parent, cases, **created or {})
    with (
        ModelServer(**answers) as server,
        open_rig(folder, server.settings(**settings or {}), concurrency=concurrency) as rig,
    ):
        yield server, rig
