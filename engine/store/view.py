"""A run as any reader sees it: live, finished, ours or foreign. Reading never writes."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from llmobs_tui.engine.core.buckets import (
    Census,
    apply_edits,
    merged_like,
    with_causes,
    wrong_references,
)
from llmobs_tui.engine.core.case import Case, Failure, Split
from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import read_lines
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.events import (
    FORMAT_VERSION,
    Event,
    OutputRecorded,
    RunCreated,
    ScoreRecorded,
    parse_event,
)
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.state import RunState, fold
from llmobs_tui.engine.store.upgrade import upgrade


class EventSource(Protocol):
    def unread(self) -> Iterator[tuple[int, Event]]:
        """The events that no earlier call gave, each with its offset."""

    def at(self, offset: int) -> Event: ...


class EventLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0
        self._is_old = False

    def unread(self) -> Iterator[tuple[int, Event]]:
        for offset, line in read_lines(self._path, self._position):
            event = self._parse(offset, line)
            if event.type == "created":
                event = self._begin(event.format_version, line)
            self._position = offset + len(line)
            yield offset, event

    def at(self, offset: int) -> Event:
        # Unbuffered, because a buffer could hold a half-written line that a resume replaces.
        size = 2048
        while b"\n" not in (data := os.pread(self._descriptor, size, offset)) and len(data) == size:
            size *= 8
        return self._parse(offset, data.partition(b"\n")[0])

    def _begin(self, version: int, line: bytes) -> Event:
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self._path.parent} has format version {version}, and this llmobs-tui reads up "
                f"to {FORMAT_VERSION}. Upgrade it."
            )
        self._is_old = version < FORMAT_VERSION
        return self._parse(0, line)

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _parse(self, offset: int, line: bytes) -> Event:
        try:
            return parse_event(upgrade(line) if self._is_old else line)
        except ValueError as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise InputError(
                f"{self._path} is damaged at byte {offset}, or comes from a newer llmobs-tui: "
                f"{cause}"
            ) from error


class EventList:
    """Events made in memory, as when a foreign run is read."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self._unread = enumerate(events)

    def unread(self) -> Iterator[tuple[int, Event]]:
        return self._unread

    def at(self, offset: int) -> Event:
        return self._events[offset]


@dataclass(frozen=True)
class Attempt:
    """One case in one pass. Either part is None until it has been recorded."""

    output: OutputRecorded | None
    score: ScoreRecorded | None

    def metric(self, metric: NamedMetric) -> float | None:
        if metric.usage:
            return self.output.usage(metric.usage) if self.output else None
        return (self.score.metrics or {}).get(metric.name) if self.score else None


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
            if event.type == "evaluation" and self.state.is_census:
                self._cases.clear()  # a review's census gains cases
            count += 1
        return count

    @property
    def own_folder(self) -> RunFolder:
        if self.folder is None:
            raise InputError(
                "That needs the run's own folder and model, and this is only a copy of its "
                "results. Your notes and edits go to the review file, for its owner to import."
            )
        return self.folder

    @property
    def is_copy(self) -> bool:
        """It holds only a run's results, so what a person adds goes to a review file."""
        return self.folder is None

    @property
    def is_live(self) -> bool:
        return self.folder is not None and self.folder.is_driven()

    def cases(self, split: Split = "val") -> Mapping[str, Case]:
        """By id. Held-out cases stay sealed until the run has its verdict."""
        if split == "test" and self.state.is_ours and self.state.final is None:
            return {}
        if split not in self._cases:
            self._cases[split] = self.folder.read_cases(split) if self.folder else {}
        return self._cases[split]

    def output(self, one_pass: Pass, case: str) -> OutputRecorded | None:
        offset = one_pass.output_at(case)
        event = None if offset is None else self._events.at(offset)
        if event is not None and event.type == "previous_result":
            return event.output
        return event if event is not None and event.type == "output" else None

    def attempt(self, one_pass: Pass, case: str) -> Attempt:
        offset = one_pass.score_at(case)
        event = None if offset is None else self._events.at(offset)
        if event is not None and event.type == "previous_result":
            return Attempt(event.output, event.score)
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
            system=case.system,
            tools=case.tools,
            cut_short=bool(output and output.conversation and output.conversation.cut_short),
        )

    def census(self, index: int = -1, *, edited: bool = True) -> Census | None:
        """The latest census, or an earlier version's. With `edited` off, the model's original."""
        if not self.state.censuses:
            return None
        census = self.state.censuses[index]
        edits = self.inbox.read().edits if edited else []
        buckets = merged_like(census.buckets, self.state.censuses[-1].buckets if edited else [])
        described = census.upstream_described
        if described is None and census.failing_total is not None:
            described = len(census.descriptions)
        applied = census.edits_in_force(edits)
        found = Census(
            iteration=census.opened.iteration,
            failing_total=census.failing_total,
            described=described,
            descriptions=census.descriptions,
            buckets=apply_edits(buckets, applied),
            wrong_references=wrong_references(edits),
            labels=census.opened.labels,
            is_regrouped=census.is_regrouped,
        )
        ranked = sorted(found.buckets, key=found.weight, reverse=True)
        return with_causes(replace(found, buckets=ranked), applied)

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
    return created.replace(repo_root=str(root), config_path=str(config_path))
