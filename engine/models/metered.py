"""A client as a role uses it: each attempt metered, failures retried, paid replies remembered."""

import asyncio
import hashlib
import json
import time
from contextvars import ContextVar

from llmobs_tui.engine.config.models import ModelSettings, Role
from llmobs_tui.engine.errors import RunStopped
from llmobs_tui.engine.models.chat import ChatClient, ChatRequest, ModelError
from llmobs_tui.engine.models.gate import Gate
from llmobs_tui.engine.models.refusals import Unreachable
from llmobs_tui.engine.models.throttle import LastingRateLimit, Throttle, wait_after
from llmobs_tui.engine.runs.events import ReplyRecorded
from llmobs_tui.engine.runs.journal import Journal
from llmobs_tui.engine.values import counted

# Without these roles there are no scores. The others leave it to their callers how to go on.
_MEASURING_ROLES = ("app", "judge")
# Repeats of the app and the judge must be real calls, and a description is an event already.
_REMEMBERED_ROLES = ("synthesizer", "proposer")
# A person pauses a run in order to work on its census.
_UNPAUSED_ROLES = ("describer", "synthesizer")

# How long this task's latest attempt took. Pauses and waits between attempts are no latency.
last_call_seconds: ContextVar[float] = ContextVar("last_call_seconds", default=0.0)


class MeteredModel:
    def __init__(
        self,
        role: Role,
        settings: ModelSettings,
        client: ChatClient,
        gate: Gate,
        journal: Journal,
        *,
        concurrency: int,
        most_attempts: int,
    ) -> None:
        self._role = role
        self._settings = settings
        self._client = client
        self._gate = gate
        self._journal = journal
        self._throttle = Throttle(concurrency)
        self._most_attempts = most_attempts
        self._hides_its_cost = False

    @property
    def label(self) -> str:
        return self._client.label

    async def ask(self, request: ChatRequest) -> str:
        if self._role not in _REMEMBERED_ROLES:
            return await self._ask_or_stop(request)
        asked = [self._role, self._settings.model_dump(), request.system, list(request.messages)]
        key = hashlib.sha256(json.dumps(asked).encode()).hexdigest()
        if key not in self._journal.state.replies:
            self._journal.record(ReplyRecorded(key=key, text=await self._ask_or_stop(request)))
        return self._journal.state.replies[key]

    async def close(self) -> None:
        await self._client.close()

    async def _ask_or_stop(self, request: ChatRequest) -> str:
        try:
            return await self._ask_with_retries(request)
        except ModelError as error:
            if self._role in _MEASURING_ROLES and error.kind in ("access", "rate_limit"):
                raise RunStopped(
                    f"The {self._role}'s model, {self.label}, cannot be used. {error.message} "
                    "Finished calls are kept: resume the run once that is mended."
                ) from error
            raise

    async def _ask_with_retries(self, request: ChatRequest) -> str:
        failures = 0
        while True:
            try:
                async with self._throttle.slot():
                    return await self._attempt(request)
            except ModelError as error:
                if isinstance(error, LastingRateLimit) or error.kind in ("request", "access"):
                    raise
                if error.kind == "rate_limit":
                    continue  # the throttle waits, and knows when to give up
                failures += 1
                if failures == self._most_attempts:
                    kind = "access" if isinstance(error, Unreachable) else error.kind
                    tried = f"Tried {counted(failures, 'time')}."
                    raise ModelError(f"{error.message} {tried}", kind) from error
                if error.retry_after is None:
                    await asyncio.sleep(wait_after(error, failures))

    async def _attempt(self, request: ChatRequest) -> str:
        self._refuse_to_spend_blindly()
        await self._gate.enter(self._role, pausable=self._role not in _UNPAUSED_ROLES)
        usage, started = None, time.monotonic()
        try:
            reply = await self._client.send(request)
            usage = reply.usage
        except ModelError as error:
            usage = error.usage
            raise
        finally:
            last_call_seconds.set(time.monotonic() - started)
            self._gate.leave(self._role, usage)
        self._hides_its_cost = usage.usd is None and self._settings.provider != "local"
        return reply.text

    def _refuse_to_spend_blindly(self) -> None:
        budget = self._journal.state.config.get("budget") or {}
        if self._hides_its_cost and budget.get("max_usd") is not None:
            raise RunStopped(
                f"{self.label} does not report the tokens that it uses, so `max_usd` cannot be "
                "held. Set `max_calls` in its place, and resume."
            )
