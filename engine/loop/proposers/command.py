"""An outside program as the proposer: it reads the briefing, edits files and prints a summary."""

import json
import shlex
from pathlib import Path

from llmobs_tui.engine.apps.launch import Site
from llmobs_tui.engine.apps.process import CommandFailed, run_to_end
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.loop.proposers.briefing_text import briefing_text
from llmobs_tui.engine.loop.proposers.proposal import Briefing, Proposal, ProposalFailed
from llmobs_tui.engine.repo.worktree import Worktree

_REQUEST = (
    "Edit the files in place, in the current folder; a change to any other file voids the whole "
    "edit. Do not run the evaluation. Then print a short summary of what you changed and why."
)


class CommandProposer:
    def __init__(self, experiment: Experiment, worktree: Worktree) -> None:
        self._experiment = experiment
        self._worktree = worktree

    async def propose(self, briefing: Briefing, folder: Path) -> Proposal:
        config = self._experiment.config
        assert config.proposer.command is not None
        stdin = briefing_text(briefing, _REQUEST)
        if config.proposer.stdin == "json":
            stdin = json.dumps(briefing.model_dump(mode="json") | {"prompt": stdin}) + "\n"
        site, name = Site.of(self._worktree, self._experiment), shlex.join(config.proposer.command)
        try:
            summary = await run_to_end(
                site.command(config.proposer.command),
                folder,
                site.environment(config.app),
                config.proposer.timeout_s,
                stdin.encode(errors="replace"),
            )
        except CommandFailed as failure:
            raise ProposalFailed(f"The proposer `{name}` {failure}") from None
        return Proposal(summary, f"command:{name}")
