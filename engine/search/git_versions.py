"""Versions of the app as commits, checked out one at a time in our own worktree.

Proposers that work side by side each have a further one.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from llmobs_tui.engine.apps.app import App, AppResult, AppUnusable, Session
from llmobs_tui.engine.apps.git import GitFailed, Repository, commit_change, tells_of_a_full_disk
from llmobs_tui.engine.apps.process import Site
from llmobs_tui.engine.apps.scope import CONVERSATIONS
from llmobs_tui.engine.apps.scratch import Watch
from llmobs_tui.engine.apps.start import start_app
from llmobs_tui.engine.apps.worktree import NothingChanged, OutOfScope, Worktree
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import ExpectedError, InputError, RunStopped
from llmobs_tui.engine.core.redaction import without_secrets
from llmobs_tui.engine.core.trial import Remark
from llmobs_tui.engine.core.values import Json, as_text, shorten
from llmobs_tui.engine.models.chat import Model, ModelError
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.search.briefing import conversations_of
from llmobs_tui.engine.search.proposers.proposal import (
    Briefing,
    Growth,
    ProposalDeclined,
    ProposalFailed,
    Proposer,
    record_remarks,
)
from llmobs_tui.engine.store.events import ChangeProposed
from llmobs_tui.engine.store.journal import Journal

_SUBJECT_CHARS = 72
_MOST_FILES_LISTED = 2000


class WatchedApp:
    """Raises in place of an answer that a fault of the worktree may have caused."""

    def __init__(self, app: App, watch: Watch) -> None:
        self._app = app
        self._watch = watch

    async def answer(self, case_input: Json, session: Session | None = None) -> AppResult:
        try:
            result = await self._app.answer(case_input, session)
        except AppUnusable as failure:
            self._check_error(failure.message, case_input)
            raise
        self._watch.check()
        if result.error is not None:
            self._check_error(result.error, case_input)
        return result

    def _check_error(self, error: str, case_input: Json) -> None:
        # An error may quote its case, and a case may be about a full disk.
        self._watch.check_room("" if tells_of_a_full_disk(as_text(case_input)) else error)
        self._watch.check_each_file()


class GitVersions:
    def __init__(
        self,
        experiment: Experiment,
        journal: Journal,
        repo: Repository,
        new_worktree: Callable[[], Worktree],
        meter: Meter,
        app_model: Model | None,
        proposer: Callable[[Worktree], Proposer],
    ) -> None:
        self._experiment = experiment
        self._journal = journal
        self._created = created = journal.state.created
        self._repo = repo
        self._new_worktree = new_worktree
        self._worktree = new_worktree()
        self._free = [self._worktree] if experiment.config.rounds.proposers == 1 else []
        self._meter = meter
        self._app_model = app_model
        self._proposer = proposer
        self._edits_files_itself = experiment.config.proposer.resolved_kind != "model"
        self._running: tuple[str, App] | None = None
        self._app_stack = AsyncExitStack()
        self._best: str | None = None
        if created.branch and created.start_sha:
            # A snapshot of uncommitted work is on no branch.
            repo.require(created.start_sha, created.id)
            repo.keep_reachable(created.id, 0, created.start_sha)

    async def app(self, sha: str) -> App:
        if self._running is None or self._running[0] != sha:
            await self._check_out(self._worktree, sha)
            site = Site.of(self._worktree, self._experiment)
            site = replace(site, env=self._worktree.environment(site.env))
            async with self._checking_faults(self._worktree):
                starting = start_app(self._experiment, site, self._meter, self._app_model)
                app = await self._app_stack.enter_async_context(starting)
            self._running = sha, WatchedApp(app, self._worktree.watch())
        return self._running[1]

    async def change(self, parent: str, brief: Callable[[list[str]], Briefing]) -> ChangeProposed:
        worktree = self._free.pop() if self._free else self._new_worktree()
        try:
            return await self._change(worktree, parent, brief)
        finally:
            self._free.append(worktree)

    async def _change(
        self, worktree: Worktree, parent: str, brief: Callable[[list[str]], Briefing]
    ) -> ChangeProposed:
        await self._check_out(worktree, parent, for_proposer=True)
        briefing = self._with_files(worktree, brief(worktree.files_in_scope()), parent)
        remarks: Sequence[Remark] = ()
        try:
            async with self._checking_faults(worktree) as watch:
                proposal = await self._proposer(worktree).propose(briefing, worktree.folder)
                record_remarks(self._journal, remarks := proposal.remarks)
                watch.check_room()  # a program may write half a file, and still report success
                summary = proposal.stored_summary
                commit = worktree.commit(parent, _message(summary, proposal.author, briefing))
        except (ModelError, NothingChanged, OutOfScope) as failure:
            if isinstance(failure, ModelError) and _is_outage(failure, briefing):
                raise RunStopped(f"The proposer cannot go on: {failure.message}") from failure
            if isinstance(failure, NothingChanged) and remarks:
                raise ProposalDeclined(" ".join(str(each) for each in remarks)) from failure
            raise ProposalFailed(failure.message) from failure
        self._repo.keep_reachable(self._created.id, commit.sha, commit.sha)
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

    def replay(self, sha: str, onto: str) -> str | None:
        message = self._repo.git.text("cat-file", "commit", sha).partition("\n\n")[2]
        try:
            moved = commit_change(self._repo, f"{sha}^", sha, onto, message, joins=True)
        except InputError:
            return None
        self._repo.keep_reachable(self._created.id, moved, moved)
        return moved

    def diff(self, before: str, after: str) -> str:
        return self._repo.diff(before, after)

    def mark_best(self, sha: str) -> bool:
        if sha != self._best:
            self._repo.require(sha, self._created.id)
            if self._repo.set_branch(self._created.branch or "", sha):
                self._best = sha
        return sha == self._best

    async def stop_app(self) -> None:
        self._running = None
        await self._app_stack.aclose()

    def _with_files(self, worktree: Worktree, briefing: Briefing, parent: str) -> Briefing:
        size_at = worktree.scope.size_at
        read = worktree.readable_files(self._experiment.config.proposer.read)
        return briefing.replace(
            repository_files=worktree.readable_files()[:_MOST_FILES_LISTED],
            read_only=[path for path in read if path not in briefing.files],
            conversations=self._write_conversations(worktree) if self._edits_files_itself else None,
            growth=Growth(baseline=size_at(self._journal.state.checkout_sha), now=size_at(parent)),
        )

    def _write_conversations(self, worktree: Worktree) -> str | None:
        """The folder, if there are any. No commit takes it, and the next check-out clears it."""
        folder = worktree.folder / CONVERSATIONS
        try:
            for name, text in conversations_of(self._journal.view):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(without_secrets(text), "utf-8", "replace")
        except OSError as failure:
            worktree.watch().check_room(str(failure))
            raise
        return CONVERSATIONS if folder.exists() else None

    async def _check_out(self, worktree: Worktree, sha: str, *, for_proposer: bool = False) -> None:
        if worktree is self._worktree:
            await self.stop_app()
        try:
            worktree.check_out(sha, for_proposer=for_proposer)
            if for_proposer and self._edits_files_itself:
                worktree.start_history()
        except GitFailed as failure:
            self._repo.require(sha, self._created.id)
            Watch(worktree.root, []).check_room(failure.message)
            raise

    @asynccontextmanager
    async def _checking_faults(self, worktree: Worktree) -> AsyncIterator[Watch]:
        """A failure inside counts against the version only if nothing else explains it."""
        watch = worktree.watch()
        try:
            yield watch
        except RunStopped:
            raise
        except (ExpectedError, OSError) as failure:
            watch.check_room(str(failure))
            # The signal that stops us also ends a program that is just being started.
            await self._meter.wait_while_paused()
            raise


def _is_outage(error: ModelError, briefing: Briefing) -> bool:
    """Whether to stop the run rather than spend its trials on a model that may come back."""
    has_worked = any(each.error is None and not each.run for each in briefing.attempts)
    return error.kind == "rate_limit" or (error.kind == "access" and has_worked)


def _message(summary: str, author: str, briefing: Briefing) -> str:
    subject = shorten(summary.split("\n")[0], _SUBJECT_CHARS)
    body = "" if subject == summary else f"{summary}\n\n"
    aim = f", aimed at {briefing.target}" if briefing.target else ""
    return f"{subject}\n\n{body}Iteration {briefing.iteration}{aim}. Proposed by {author}.\n"
