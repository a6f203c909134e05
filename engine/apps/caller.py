"""Metering and retries, so that a crash or a hang costs at most the case that caused it."""

import asyncio
import json
from typing import Protocol

from llmobs_tui.engine.apps.pool import MOST_ALONE
from llmobs_tui.engine.apps.reply import Reply
from llmobs_tui.engine.models.chat import Usage
from llmobs_tui.engine.models.gate import Gate
from llmobs_tui.engine.values import Json

_MOST_EXCUSES = 8


class Workers(Protocol):
    capacity: int | None  # calls at once; None for any number

    async def attempt(self, case_input: bytes, *, alone: bool) -> Reply:
        """`alone`: in a worker that runs no other call meanwhile."""


class Caller:
    def __init__(self, workers: Workers, retries: int, gate: Gate | None) -> None:
        self._workers = workers
        self._retries = retries
        self._gate = gate
        # A call waits for its turn before the gate, so that it is not counted until it goes out.
        self._turns = asyncio.Semaphore(workers.capacity) if workers.capacity else None
        self._turns_alone = asyncio.Semaphore(MOST_ALONE)

    async def answer(self, case_input: Json) -> Reply:
        request = json.dumps(case_input).encode()
        tries_left, excuses = 1 + self._retries, _MOST_EXCUSES
        alone = is_suspect = False
        while True:
            if turns := self._turns_alone if alone else self._turns:
                async with turns:
                    reply = await self._attempt(request, alone)
            else:
                reply = await self._attempt(request, alone)
            if reply.error is None:
                return reply
            if reply.loss == "unexplained" and excuses:
                excuses -= 1
            elif reply.loss == "in_company" and not alone:
                is_suspect = True  # this try counts only if the call also fails by itself
            else:
                tries_left -= 2 if is_suspect and reply.loss else 1
                is_suspect = False
            if tries_left <= 0:
                return reply
            alone = alone or reply.loss is not None

    async def _attempt(self, request: bytes, alone: bool) -> Reply:
        if self._gate is None:
            return await self._workers.attempt(request, alone=alone)
        usage = None
        await self._gate.enter("app")
        try:
            reply = await self._workers.attempt(request, alone=alone)
            if reply.cost_usd is not None:
                usage = Usage(usd=reply.cost_usd)
            return reply
        finally:
            self._gate.leave("app", usage)
