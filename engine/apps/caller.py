"""Calls of a program, wherever it runs: each metered, tried again, and given its cost."""

import asyncio
import json
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Protocol

from llmobs_tui.engine.apps.app import SPENDING, Reply, Retries, Send, Session
from llmobs_tui.engine.apps.observing import Observer
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.models.chat import Usage
from llmobs_tui.engine.models.ledger import ProgramCall, why_unpriced
from llmobs_tui.engine.models.seen import trace_of

_MOST_ALONE = 4  # workers beyond the usual ones, each running a single suspect call


class Workers(Protocol):
    capacity: int | None  # calls at once; None for any number
    can_refuse_calls: bool  # that a function makes to a model

    async def attempt(self, case_input: bytes, *, alone: bool) -> Reply:
        """`alone`: in a worker that runs no other call meanwhile."""

    def session(self, name: str, *, alone: bool) -> AbstractAsyncContextManager[Send]:
        """Calls that all reach one process. Once that is gone, they are lost."""


class Caller:
    def __init__(self, workers: Workers, retries: int, observer: Observer) -> None:
        self._workers, self._retries, self._observer = workers, retries, observer
        if observer.meter is not None:
            observer.meter.expect_new_cost(observer.role)
        # A call waits for its turn before the meter, so that it is not counted until it goes out.
        self._turns = asyncio.Semaphore(workers.capacity) if workers.capacity else nullcontext()
        self._turns_alone = asyncio.Semaphore(_MOST_ALONE)

    async def answer(self, case_input: Json, session: Session | None = None) -> Reply:
        request = json.dumps(case_input).encode()
        if session is not None:
            reply = await self._attempt(await self.open(session), request, case_input)
            if reply.error is None:
                session.answered += 1
            else:
                session.failure = reply
            return reply
        retries, earlier = Retries(self._retries), Reply()
        while True:
            async with self._turns_alone if retries.alone else self._turns:
                send = partial(self._workers.attempt, alone=retries.alone)
                reply = await self._attempt(send, request, case_input)
            if reply.loss == "postponed":
                continue
            reply.add_spending(earlier)
            if reply.error is None or not retries.allow_after(reply):
                return reply
            earlier = reply

    async def open(self, session: Session) -> Send:
        """A process that takes one call at a time also takes one session at a time."""
        if session.send is None:
            hold = session.held.enter_async_context
            await hold(self._turns_alone if session.alone else self._turns)
            session.send = await hold(self._workers.session(session.id, alone=session.alone))
        return session.send

    async def _attempt(self, send: Send, request: bytes, given: Json) -> Reply:
        meter, role, stated = self._observer.meter, self._observer.role, self._observer.stated_usd
        if meter is None or (role != "app" and stated == 0):
            return await send(request)
        if role != "app" and stated is None:
            async with meter.free_call(role):
                reply = await send(request)
                if reply.is_online:
                    meter.found_online(role)
            return reply
        async with meter.program_call(role, stated) as call:
            self._settle(reply := await send(request), call)
        if reply.trace is None and reply.calls:
            reply.seen_trace = trace_of(reply.calls, given, reply.output)
        return reply

    def _settle(self, reply: Reply, call: ProgramCall) -> None:
        """What the program reports comes first, then what was seen, and then the stated cost."""
        observer, calls = self._observer, reply.calls
        for seen, is_untied in reply.unmetered:
            if is_untied:
                observer.untie([seen])
            else:
                observer.charge(seen)
        is_idle = (reply.is_watched or observer.has_seen) and observer.stated_usd is None
        is_whole = (bool(calls) or is_idle) and not reply.has_unseen_call
        is_unsaid = reply.cost_usd is None and observer.stated_usd != 0
        rest: dict[str, Json] = {}  # beyond the calls, which are charged already
        for name in SPENDING:
            amounts, reported = [getattr(each, name) for each in calls], getattr(reply, name)
            total = sum(filter(None, amounts))
            if reported is not None:
                rest[name] = reported - total
            elif is_whole and None not in amounts:
                rest[name] = 0
                # A case's figures can be scored, so they are measured or else unknown.
                setattr(reply, name, None if any(each.is_estimate for each in calls) else total)
        paid = sum(each.cost_usd or 0.0 for each in calls)
        if "cost_usd" not in rest and observer.stated_usd is not None:
            rest["cost_usd"], call.is_stated = observer.stated_usd, True
            reply.cost_usd = paid + observer.stated_usd
        usd = rest.get("cost_usd")
        call.usage = Usage(rest.get("input_tokens", 0), rest.get("output_tokens", 0), usd)
        call.failed = reply.error is not None
        # A program's own prices may differ from ours. Far more means that it pays for more.
        is_all = is_whole and usd is not None and usd <= paid
        call.was_seen = is_all and self._workers.can_refuse_calls
        if is_all and observer.meter and is_unsaid and (reply.is_online or reply.has_children):
            observer.meter.ledger.note_blind_spot(observer.role, has_children=reply.has_children)
        if usd is None:
            call.why_unknown = why_unpriced(calls, has_unseen=reply.has_unseen_call)
