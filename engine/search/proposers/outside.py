"""Proposers that edit the files themselves: a program such as a coding agent, or a person."""

import asyncio
import json
import shlex
import shutil
from pathlib import Path

from llmobs_tui.engine.apps.process import CommandFailed, Site, run_to_end
from llmobs_tui.engine.apps.worktree import Worktree
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import without_secrets
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.prompts import json_objects
from llmobs_tui.engine.search.proposers.proposal import (
    REMARKS,
    Briefing,
    Proposal,
    ProposalFailed,
    briefing_text,
    remarks_in,
)
from llmobs_tui.engine.store.events import EditAwaited, RequestHandled
from llmobs_tui.engine.store.journal import Journal

_REQUEST = (
    "Edit the files in place, in the current folder; a change to any other file voids the whole "
    "edit. Do not run the evaluation. Then print a short summary of what you changed and why. "
    "To tell the engineer something, whether or not you edit, end with a JSON object that has any "
    f"of these keys:\n{REMARKS}"
)
_POLL_SECONDS = 0.1


class CommandProposer:
    def __init__(self, experiment: Experiment, worktree: Worktree, meter: Meter) -> None:
        self._experiment = experiment
        self._worktree = worktree
        self._meter = meter

    async def propose(self, briefing: Briefing, folder: Path) -> Proposal:
        config = self._experiment.config
        assert config.proposer.command is not None
        stdin = briefing_text(briefing, _REQUEST)
        if config.proposer.stdin == "json":
            stdin = (
                without_secrets(json.dumps(briefing.model_dump(mode="json") | {"prompt": stdin}))
                + "\n"
            )
        site, name = Site.of(self._worktree, self._experiment), shlex.join(config.proposer.command)
        (program, *arguments), env = (
            site.command(config.proposer.command),
            site.environment(config.app),
        )
        # It may be installed in the checkout, where its own PATH no longer leads.
        if "/" not in program:
            program = shutil.which(program, path=env["PATH"]) or program
        try:
            async with self._meter.program_call("proposer", config.proposer.cost_usd) as call:
                summary = await run_to_end(
                    [program, *arguments],
                    folder,
                    self._worktree.environment(env),
                    config.proposer.timeout_s,
                    self._worktree.relocated(stdin).encode(errors="replace"),
                )
                call.failed = False
        except CommandFailed as failure:
            raise ProposalFailed(f"The proposer `{name}` {failure}") from None
        said = [remarks_in(each, briefing) for each in json_objects(summary)]
        return Proposal(summary, f"command:{name}", next(filter(None, reversed(said)), []))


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
