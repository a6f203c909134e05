"""Versions of the app as commits, checked out one at a time in our own worktree."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from llmobs_tui.engine.apps.app import App
from llmobs_tui.engine.apps.start import start_app
from llmobs_tui.engine.base.errors import RunStopped
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import shorten
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.models.chat import Model, ModelError
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.repo.repository import Repository
from llmobs_tui.engine.repo.worktree import NothingChanged, OutOfScope, Worktree
from llmobs_tui.engine.search.proposers.proposal import Briefing, ProposalFailed, Proposer
from llmobs_tui.engine.store.events import ChangeProposed, RunCreated

_SUBJECT_CHARS = 72
_SUMMARY_CHARS = 4000


class GitVersions:
    def __init__(
        self,
        experiment: Experiment,
        created: RunCreated,
        repo: Repository,
        worktree: Worktree,
        meter: Meter,
        app_model: Model | None,
        proposer: Callable[[], Proposer],
    ) -> None:
        self._experiment = experiment
        self._created = created
        self._repo = repo
        self._worktree = worktree
        self._meter = meter
        self._app_model = app_model
        self._proposer = proposer
        self._running: tuple[str, App] | None = None
        self._app_stack = AsyncExitStack()
        self._best: str | None = None

    async def app(self, sha: str) -> App:
        if self._running is None or self._running[0] != sha:
            await self._check_out(sha)
            starting = start_app(self._experiment, self._worktree, self._meter, self._app_model)
            self._running = sha, await self._app_stack.enter_async_context(starting)
        return self._running[1]

    async def change(self, parent: str, brief: Callable[[list[str]], Briefing]) -> ChangeProposed:
        await self._check_out(parent)
        briefing = brief(self._worktree.files_in_scope())
        try:
            proposal = await self._proposer().propose(briefing, self._worktree.folder)
            summary = shorten(redact(proposal.summary).strip(), _SUMMARY_CHARS) or "No summary."
            commit = self._worktree.commit(parent, _message(summary, proposal.author, briefing))
        except (ModelError, NothingChanged, OutOfScope) as failure:
            if isinstance(failure, ModelError) and _is_outage(failure, briefing):
                raise RunStopped(f"The proposer cannot go on: {failure.message}") from failure
            raise ProposalFailed(failure.message) from failure
        self._repo.keep_reachable(self._created.id, briefing.iteration, commit.sha)
        if commit.dropped:
            dropped = shorten(", ".join(commit.dropped), 300)
            summary += f"\nNew files outside files_to_optimize were left out: {dropped}"
        return ChangeProposed(
            iteration=briefing.iteration,
            sha=commit.sha,
            summary=summary,
            author=proposal.author,
            diff=self._repo.diff(parent, commit.sha),
        )

    def mark_best(self, sha: str) -> bool:
        if sha != self._best and self._repo.set_branch(self._created.branch or "", sha):
            self._best = sha
        return sha == self._best

    async def stop_app(self) -> None:
        self._running = None
        await self._app_stack.aclose()

    async def _check_out(self, sha: str) -> None:
        await self.stop_app()
        self._worktree.check_out(sha)


def _is_outage(error: ModelError, briefing: Briefing) -> bool:
    """A model that worked earlier in the run is worth waiting for, not spending iterations on."""
    has_worked = any(attempt.error is None for attempt in briefing.attempts)
    return error.kind == "rate_limit" or (error.kind == "access" and has_worked)


def _message(summary: str, author: str, briefing: Briefing) -> str:
    summary = summary.replace("\0", "")
    subject = shorten(summary.split("\n")[0], _SUBJECT_CHARS)
    body = "" if subject == summary else f"{summary}\n\n"
    aim = f", aimed at {briefing.target}" if briefing.target else ""
    return f"{subject}\n\n{body}Iteration {briefing.iteration}{aim}. Proposed by {author}.\n"
