"""A user's own scorer. It runs from the base commit, so no change can alter how it is scored."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.apps.pool import Caller, Pool
from llmobs_tui.engine.apps.process import Site, launch_of_function
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import RunFailed
from llmobs_tui.engine.core.limits import MAX_SCORE
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.score import Score, Unscored
from llmobs_tui.engine.core.values import Json, as_text, shorten
from llmobs_tui.engine.evaluation.scorers.build import Scorer


class ScorerUnusable(RunFailed):
    title = "The scorer does not start"


class CustomScorer:
    def __init__(self, name: str, caller: Caller) -> None:
        self._name = name
        self._caller = caller

    async def score(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        try:
            reply = await self._caller.answer([case.input, output, case.expected])
        except AppUnusable as failure:
            raise ScorerUnusable(failure.message) from None
        if reply.error is not None:
            return Unscored(f"The scorer {self._name} failed. {reply.error}")
        verdict = reply.output if isinstance(reply.output, dict) else {"score": reply.output}
        value, reason = verdict.get("score"), verdict.get("justification")
        if isinstance(value, int | float) and abs(value) <= MAX_SCORE:
            return Score(float(value), "" if reason is None else as_text(reason))
        return Unscored(
            f"The scorer {self._name} must return a finite number within ±{MAX_SCORE:g}, "
            'or a dict with "score".',
            raw_reply=shorten(redact(as_text(reply.output)), 2_000),
        )


@asynccontextmanager
async def start_custom_scorer(
    callable_name: str, experiment: Experiment, site: Site
) -> AsyncIterator[Scorer]:
    """Raises `ScorerUnusable`."""
    app, concurrency = experiment.config.app, experiment.config.concurrency
    async with AsyncExitStack() as stack:
        launch = launch_of_function(callable_name, app, site, concurrency, is_scorer=True)
        try:
            pool = await stack.enter_async_context(Pool.open(launch, concurrency))
        except AppUnusable as failure:
            raise ScorerUnusable(failure.message) from None
        yield CustomScorer(callable_name, Caller(pool, app.retries, meter=None))
