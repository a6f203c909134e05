"""A person as the proposer: the loop waits until a screen says that the edit is done."""

import asyncio
from pathlib import Path

from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.loop.proposers.proposal import Briefing, Proposal
from llmobs_tui.engine.runs.events import EditAwaited, RequestHandled
from llmobs_tui.engine.runs.journal import Journal

_POLL_SECONDS = 0.1


def refuse_without_screen(config: Config) -> None:
    if config.proposer.resolved_kind == "human":
        raise InputError(
            'A proposer of kind = "human" needs the screen, and a headless run asks nothing. '
            "Run this in a terminal, without --headless and --json."
        )


class HumanProposer:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def propose(self, briefing: Briefing, folder: Path) -> Proposal:
        journal = self._journal
        earlier = len(journal.view.inbox.read().requests)
        journal.record(EditAwaited(folder=str(folder), files=briefing.files))
        while True:
            for request in journal.view.inbox.read().requests[earlier:]:
                if request.action == "edit_done":
                    journal.record(RequestHandled(number=request.number))
                    return Proposal(request.text or "Edited by hand.", "a person")
            await asyncio.sleep(_POLL_SECONDS)
