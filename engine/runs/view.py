"""A run as any reader sees it: live, finished, ours or foreign. Reading never writes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from llmobs_tui.engine.cases.case import Case
from llmobs_tui.engine.census.buckets import Census, Failure
from llmobs_tui.engine.census.edits import apply_edits, in_force, wrong_references
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.runs.evaluation import Pass
from llmobs_tui.engine.runs.event_log import EventLog, EventSource
from llmobs_tui.engine.runs.events import OutputRecorded, RunCreated, ScoreRecorded, Split
from llmobs_tui.engine.runs.folder import RunFolder
from llmobs_tui.engine.runs.inbox import Inbox
from llmobs_tui.engine.runs.state import RunState, fold


@dataclass(frozen=True)
class Attempt:
    """One case in one pass. Either part is None until it has been recorded."""

    output: OutputRecorded | None
    score: ScoreRecorded | None


class RunView:
    def __init__(
        self,
        path: Path,
        events: EventSource,
        inbox: Inbox,
        *,
        folder: RunFolder | None = None,
        cases: Mapping[Split, Mapping[str, Case]] | None = None,
    ) -> None:
        """Reads only the first event: `refresh` reads the others."""
        self.path = path
        self.inbox = inbox
        self.folder = folder  # None for a foreign run or a lone census
        self._events = events
        self._cases = dict(cases or {})
        _, first = next(events.unread(), (0, None))
        if first is None or first.type != "created":
            raise InputError(f"{path} holds no run: its event log has no beginning.")
        self.state = RunState.begin(_relocated(first, folder) if folder else first)

    @classmethod
    def attach(cls, folder: RunFolder) -> "RunView":
        return cls(folder.path, EventLog(folder.events), Inbox(folder.inbox), folder=folder)

    @classmethod
    def load(cls, folder: RunFolder) -> "RunView":
        view = cls.attach(folder)
        view.refresh()
        return view

    def refresh(self, most: int | None = None) -> int:
        """Fold in new events, at most `most` of them, and say how many there were."""
        count = 0
        for offset, event in islice(self._events.unread(), most):
            try:
                fold(self.state, event, offset)
            except LookupError as error:
                raise InputError(
                    f"{self.path}: the {event.type} event at byte {offset} of the log refers to "
                    "something that is not there."
                ) from error
            count += 1
        return count

    @property
    def is_live(self) -> bool:
        return self.folder is not None and self.folder.is_driven()

    def cases(self, split: Split = "val") -> Mapping[str, Case]:
        """By id. Test cases stay sealed until the run has its verdict."""
        if split == "test" and self.folder is not None and self.state.final is None:
            return {}
        if split not in self._cases:
            self._cases[split] = self.folder.read_cases(split) if self.folder else {}
        return self._cases[split]

    def output(self, one_pass: Pass, case: str) -> OutputRecorded | None:
        offset = one_pass.output_at(case)
        event = None if offset is None else self._events.at(offset)
        return event if event is not None and event.type == "output" else None

    def attempt(self, one_pass: Pass, case: str) -> Attempt:
        offset = one_pass.score_at(case)
        event = None if offset is None else self._events.at(offset)
        score = event if event is not None and event.type == "score" else None
        return Attempt(self.output(one_pass, case), score)

    def failure(self, one_pass: Pass, case_id: str) -> Failure:
        """A validation case with what the app and the scorer made of it."""
        case, attempt = self.cases()[case_id], self.attempt(one_pass, case_id)
        output, score = attempt.output, attempt.score
        return Failure(
            id=case.id,
            input=case.input,
            expected=case.expected,
            output=output.output if output else None,
            trace=output.trace if output else None,
            score=score.score if score else None,
            justification=one_pass.error(case_id) or (score.justification if score else ""),
        )

    def census(self, index: int = -1, *, edited: bool = True) -> Census | None:
        """The latest census, or an earlier version's. With `edited` off, the model's original."""
        if not self.state.censuses:
            return None
        census = self.state.censuses[index]
        edits = self.inbox.read().edits if edited else []
        current = [edit for edit in in_force(edits) if edit.number > census.supersedes_edits]
        described = census.stated_described
        if described is None and census.failing_total is not None:
            described = len(census.descriptions)
        return Census(
            iteration=census.opened.iteration,
            failing_total=census.failing_total,
            described=described,
            descriptions=census.descriptions,
            buckets=apply_edits(census.buckets, current),
            wrong_references=wrong_references(edits),
        )

    def censuses(self) -> list[Census]:
        """One for the baseline and for each kept change. Follow a bucket by its key."""
        indexes = range(len(self.state.censuses))
        return [census for index in indexes if (census := self.census(index))]


def _relocated(created: RunCreated, folder: RunFolder) -> RunCreated:
    """A repository that was moved or copied takes its runs along."""
    root = folder.repository
    if root is None or created.repo_root in (None, str(root)) or created.config_path is None:
        return created
    config_path = root / os.path.relpath(created.config_path, created.repo_root)
    return created.model_copy(update={"repo_root": str(root), "config_path": str(config_path)})
