"""Calling a role's model: throttled, metered and retried, with paid replies kept for a resume."""

import asyncio
import hashlib
import json
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from llmobs_tui.engine.core.config.models import ModelSettings, Role
from llmobs_tui.engine.core.conversation import Message
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.core.http import backoff
from llmobs_tui.engine.core.redaction import without_secrets
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.models.chat import (
    CallTally,
    ChatClient,
    ChatReply,
    ChatRequest,
    CutOff,
    KeyExpired,
    ModelError,
    Quote,
    SettingRefused,
    Unexplained,
    Unreachable,
    Usage,
    fewest_tokens,
)
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.prompts import split_thoughts
from llmobs_tui.engine.store.events import ReplyRecorded
from llmobs_tui.engine.store.journal import Journal

LONGEST_WAIT_S = 120
FIRST_BACKOFF_S = 0.5
# Without Retry-After, the waits between these add up to over a minute, which most limits span.
MOST_ROUNDS_REFUSED = 9
_LONGEST_BACKOFF_S = 30
# Without these roles there are no scores. The others leave it to their callers how to go on.
_MEASURING_ROLES = ("app", "simulator", "judge")
# Repeats of the app and the judge must be real calls, and a description is an event already.
_REMEMBERED_ROLES = ("synthesizer", "proposer")
# A person pauses a run in order to work on its census.
_UNPAUSED_ROLES = ("describer", "synthesizer")
MOST_PARTS_OF_A_TURN = 6
# When a role's first requests all fail in one way, a setting is at fault and not their inputs.
_REQUEST_ID = re.compile(r"(?<![\w-])(?=[\w-]*\d)[\w-]{8,}")
_FIRST_REQUESTS = 5
_FIRST_PROPOSALS = 2
# A shorter prompt fits the smallest context that servers default to, which is 2,048 tokens.
_SHORTEST_CUT_PROMPT = 1500
_CONTEXT_SIZES, _CONTEXT_SLACK = [2**power for power in range(11, 21)], 8
_Result = TypeVar("_Result")


def wait_after(error: ModelError, failures: int) -> float:
    """What the server asked for, or else exponential backoff with jitter."""
    if error.retry_after is not None:
        return error.retry_after
    return backoff(failures, first_s=FIRST_BACKOFF_S, longest_s=_LONGEST_BACKOFF_S)


class LastingRateLimit(ModelError):
    """A rate limit that lasts longer than a run waits."""


class Throttle:
    """Calls in flight together are one round: however many are refused, the pace halves once."""

    def __init__(self, concurrency: int) -> None:
        self._most = concurrency
        self._limit = float(concurrency)
        self._in_flight = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._round = 0
        self._rounds_refused = 0  # since the last success
        self._hold_until = 0.0
        self._gave_up_because = ""  # why, for as long as the hold lasts

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Wraps one attempt. Raises `LastingRateLimit` instead of waiting too long."""
        try:
            await self._take_turn()
            self._in_flight += 1
            this_round = self._round
            try:
                yield
            except ModelError as error:
                if error.kind == "rate_limit" or error.retry_after is not None:
                    self._slow_down(error, this_round)
                raise
            else:
                self._speed_up()
            finally:
                self._in_flight -= 1
        finally:
            self._wake()

    async def _take_turn(self) -> None:
        while True:
            if (hold := self._hold_until - time.monotonic()) > 0:
                if self._gave_up_because:
                    raise LastingRateLimit(self._gave_up_because, "rate_limit")
                await asyncio.sleep(hold)
            elif self._in_flight >= int(self._limit):
                self._waiting.append(asyncio.get_running_loop().create_future())
                await self._waiting[-1]
            else:
                if self._gave_up_because:
                    self._gave_up_because, self._rounds_refused = "", 0
                return

    def _wake(self) -> None:
        free = int(self._limit) - self._in_flight
        while free > 0 and self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                free -= 1

    def _speed_up(self) -> None:
        self._rounds_refused = 0
        # One more call for each round that goes well, and more than that at high concurrency.
        self._limit = min(self._most, self._limit + max(1 / self._limit, 0.05))

    def _slow_down(self, error: ModelError, its_round: int) -> None:
        if its_round == self._round and error.kind == "rate_limit":
            self._round += 1
            self._rounds_refused += 1
            self._limit = max(1.0, self._limit / 2)
        wait = wait_after(error, max(1, self._rounds_refused))
        if wait > LONGEST_WAIT_S:
            self._gave_up_because = (
                f"{error.message} Its Retry-After asks for a wait of {wait:,.0f} seconds, "
                f"and a run waits out a rate limit for {LONGEST_WAIT_S} at most."
            )
        elif self._rounds_refused >= MOST_ROUNDS_REFUSED:
            wait = max(wait, _LONGEST_BACKOFF_S)
            self._gave_up_because = f"{error.message} The rate limit held through every retry."
        self._hold_until = max(self._hold_until, time.monotonic() + wait)


async def with_retries(
    attempt: Callable[[], Awaitable[_Result]], throttle: Throttle, most_attempts: int
) -> _Result:
    """Tries again as each `ModelError` says. Rate limits do not use up attempts."""
    failures, has_renewed_key = 0, False
    while True:
        try:
            async with throttle.slot():
                return await attempt()
        except ModelError as error:
            if isinstance(error, KeyExpired) and not has_renewed_key:
                has_renewed_key = True
                continue
            if isinstance(error, LastingRateLimit) or error.kind in ("request", "access"):
                raise
            if error.kind == "rate_limit":
                continue  # the throttle waits, and knows when to give up
            failures += 1
            if failures == most_attempts:
                kind = "access" if isinstance(error, Unreachable) else error.kind
                tried = f"Tried {counted(failures, 'time')}."
                raise ModelError(f"{error.message} {tried}", kind) from error
            if error.retry_after is None:
                await asyncio.sleep(wait_after(error, failures))


class MeteredModel:
    def __init__(
        self,
        role: Role,
        settings: ModelSettings,
        client: ChatClient,
        meter: Meter,
        journal: Journal,
        *,
        concurrency: int,
        most_attempts: int,
    ) -> None:
        self._role = role
        self._settings = settings
        self._client = client
        self._meter = meter
        self._journal = journal
        self._throttle = Throttle(concurrency)
        self._most_attempts = most_attempts
        self._first_requests = _FIRST_PROPOSALS if role == "proposer" else _FIRST_REQUESTS
        self._requests = 0
        self._first_failures: list[ModelError] = []

    @property
    def label(self) -> str:
        return self._client.label

    async def ask(self, request: ChatRequest) -> str:
        if self._role not in _REMEMBERED_ROLES:
            return await self._text(request)
        asked = [self._role, self._settings.model_dump(), request.system, list(request.messages)]
        key = hashlib.sha256(json.dumps(asked).encode()).hexdigest()
        if key not in self._journal.state.replies:
            self._journal.record(ReplyRecorded(key=key, text=await self._text(request)))
        return self._journal.state.replies[key]

    async def complete(self, request: ChatRequest, tally: CallTally) -> ChatReply:
        if self._role != "app":  # what the app said may hold a key
            request = replace(request, messages=list(map(_without_keys, request.messages)))
        try:
            return self._without_thoughts(await self._unless_all_fail(request, tally))
        except ModelError as error:
            ends_the_search = self._role == "proposer" and isinstance(error, SettingRefused)
            if ends_the_search or (self._role in _MEASURING_ROLES and error.fails_every_call):
                raise RunStopped(
                    f"The {self._role}'s model, {self.label}, cannot be used. {error.message} "
                    "Finished calls are kept: resume the run once that is fixed."
                ) from error
            raise

    def warn(self, key: str, message: str) -> None:
        if key not in self._journal.state.notices:
            self._journal.notice(key, message)

    def expect_new_cost(self) -> None:
        self._meter.expect_new_cost(self._role)

    async def close(self) -> None:
        await self._client.close()

    async def _text(self, request: ChatRequest) -> str:
        reply = await self.complete(request, CallTally())
        if not reply.text.strip():
            advice = "If `params` has `tools`, take them out"
            raise self._unusable(f"is a tool call with no text. {advice}", reply)
        return reply.text

    async def _unless_all_fail(self, request: ChatRequest, tally: CallTally) -> ChatReply:
        """Refusals come back before answers do, so it is the first requests sent that count."""
        self._requests += 1
        is_among_first = self._requests <= self._first_requests
        try:
            return await self._whole_turn(request, tally)
        except (CutOff, Unexplained) as error:
            # In a search, an app that worked and now fails shows a bad change, not a bad setting.
            if is_among_first and (self._role == "proposer" or not self._journal.state.rows):
                self._first_failures.append(error)
            kind = _REQUEST_ID.sub("", error.message)
            alike = [e for e in self._first_failures if _REQUEST_ID.sub("", e.message) == kind]
            if len(alike) < self._first_requests:
                raise
            advice = "" if isinstance(error, CutOff) else " Check the model's `name` and `params`."
            raise SettingRefused(
                f"Each of its first {len(alike)} calls failed alike. {error.message}{advice}"
            ) from error

    def _without_thoughts(self, reply: ChatReply) -> ChatReply:
        thoughts, answer = split_thoughts(reply.text, may_have_begun=not reply.thoughts)
        if answer is None:
            raise self._unusable("ends before its thoughts do, and so holds no answer", reply)
        if not (answer.strip() or reply.tool_calls):
            raise self._unusable("holds thoughts and no answer", reply)
        return replace(reply, text=answer, thoughts=reply.thoughts or thoughts)

    def _unusable(self, fault: str, reply: ChatReply) -> ModelError:
        return ModelError(f"The reply of {self.label} {fault}.", raw_reply=reply.text)

    async def _whole_turn(self, request: ChatRequest, tally: CallTally) -> ChatReply:
        """Anthropic pauses a turn in which its own tools run long, and goes on when asked."""
        parts: list[ChatReply] = []
        seconds = 0.0
        while len(parts) < MOST_PARTS_OF_A_TURN:
            attempt = partial(self._attempt, request, tally)
            parts.append(last := await with_retries(attempt, self._throttle, self._most_attempts))
            tally.seconds = seconds = seconds + tally.seconds
            if last.paused_turn is None:
                text = "".join(part.text for part in parts)
                thoughts = "\n\n".join(part.thoughts for part in parts if part.thoughts)
                return replace(last, text=text, thoughts=thoughts)
            request = replace(request, messages=[*request.messages, last.paused_turn])
        raise self._unusable(f'was paused {len(parts)} times (stop_reason "pause_turn")', last)

    async def _attempt(self, request: ChatRequest, tally: CallTally) -> ChatReply:
        await self._client.prepare()
        quote = self._client.quote(request) if self._meter.caps_dollars else Quote()
        held = await self._meter.enter(
            self._role, quote, pausable=self._role not in _UNPAUSED_ROLES
        )
        reply, usage, started = None, None, time.monotonic()
        try:
            reply = await self._client.send(request)
            usage = reply.usage
        except ModelError as error:
            usage = error.usage
            raise
        except asyncio.CancelledError:
            if likely := self._client.quote(request).likely:  # the provider finishes it
                usage = Usage(usd=likely, is_estimate=True)
            raise
        finally:
            tally.seconds = time.monotonic() - started
            if usage is not None:
                tally.usages.append(usage)
            self._meter.leave(self._role, usage, held, failed=reply is None)
            if usage is not None and usage.is_estimate:
                self._warn_of_estimate()
        if usage.usd is None:
            self._meter.stop_if_capped(
                self._role,
                f"{self.label} does not report the tokens that it uses, so `max_usd` cannot be "
                "held. Set `max_calls` in its place, and resume.",
            )
        self._check_prompt_was_read(request, usage)
        return reply

    def _warn_of_estimate(self) -> None:
        self.warn(
            f"estimated_cost:{self._role}",
            f"A call to the {self._role}'s model, {self.label}, timed out, was interrupted or "
            "gave a reply that could not be read. A provider may bill such calls, so the run's "
            "cost includes an estimate for each.",
        )

    def _check_prompt_was_read(self, request: ChatRequest, usage: Usage) -> None:
        """Ollama drops what does not fit its context, and only this count shows it."""
        sent, read = fewest_tokens(request), usage.input_tokens
        if sent < _SHORTEST_CUT_PROMPT or not 0 < read < 0.8 * sent:
            return
        message = (
            f"The {self._role}'s model, {self.label}, read {read:,} tokens of a prompt that holds "
            f"{sent:,} or more, so its server seems to cut long prompts. Raise the server's "
            "context size. For Ollama, set OLLAMA_CONTEXT_LENGTH."
        )
        # Any other low count may only be a gateway's way of counting.
        if any(abs(read - size) <= _CONTEXT_SLACK for size in _CONTEXT_SIZES):
            raise ModelError(message)
        self.warn(f"cut_prompt:{self._role}", message)


def _without_keys(message: Message) -> Message:
    text = message.get("content")
    return message | {"content": without_secrets(text)} if isinstance(text, str) else message
