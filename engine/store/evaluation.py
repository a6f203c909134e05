"""One version's results on one split, in little memory.

Outputs and justifications stay in the event log. Only scores and log offsets are held here, in
arrays indexed by a slot that each case id gets when it is first seen.
"""

import math
from array import array
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import get_args

from llmobs_tui.engine.core.config.experiment import UsageKind
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.store.events import EvaluationOpened, OutputRecorded, ScoreRecorded

_ABSENT = -1
_USAGE: tuple[UsageKind, ...] = get_args(UsageKind)


class Slots(dict[str, int]):
    def of(self, case: str) -> int:
        return self.setdefault(case, len(self))


class _Column:
    """Numbers by slot, with `blank` wherever none was set."""

    def __init__(self, blank: float) -> None:
        self._blank = blank
        # A double holds any offset in a log of up to 9 petabytes exactly.
        self._values = array("d")

    def __getitem__(self, slot: int | None) -> float:
        return self._blank if slot is None or slot >= len(self._values) else self._values[slot]

    def __setitem__(self, slot: int, value: float) -> None:
        if slot >= len(self._values):
            self._values.extend([self._blank] * (slot + 64 - len(self._values)))
        self._values[slot] = value

    def __iter__(self) -> Iterator[float]:
        return iter(self._values)


class Pass:
    """One call of the app on each case, and those outputs' scores under one scoring revision."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._output_at = _Column(_ABSENT)
        self._score_at = _Column(_ABSENT)
        self._scores = _Column(math.nan)
        self.app_errors: dict[str, str] = {}
        self.scoring_errors: dict[str, str] = {}
        self.scored = 0
        self.retried: list[int] = []  # how many errors it had at each retry after a check
        self.usage = {kind: array("d") for kind in _USAGE}
        self.metrics: dict[str, array[float]] = {}

    def output_at(self, case: str) -> int | None:
        offset = self._output_at[self._slots.get(case)]
        return None if offset == _ABSENT else int(offset)

    def score_at(self, case: str) -> int | None:
        offset = self._score_at[self._slots.get(case)]
        return None if offset == _ABSENT else int(offset)

    def score(self, case: str) -> float | None:
        score = self._scores[self._slots.get(case)]
        return None if math.isnan(score) else score

    def error(self, case: str) -> str | None:
        return self.app_errors.get(case) or self.scoring_errors.get(case)

    def is_finished(self, case: str) -> bool:
        return case in self.app_errors or self.score_at(case) is not None

    @property
    def errors(self) -> int:
        return len(self.app_errors) + len(self.scoring_errors)

    def scores(self) -> dict[str, float]:
        pairs = zip(self._slots, self._scores, strict=False)
        return {case: score for case, score in pairs if not math.isnan(score)}

    def mean(self) -> float | None:
        return fmean(s for s in self._scores if not math.isnan(s)) if self.scored else None

    def add_output(self, event: OutputRecorded, offset: int) -> None:
        self._output_at[self._slots.of(event.case)] = offset
        if event.error is not None:
            self.app_errors[event.case] = event.error
        for kind in _USAGE:
            # A call that failed is paid for, but its time is no answer's.
            if (value := event.usage(kind)) is not None and (kind != "latency" or not event.error):
                self.usage[kind].append(value)

    def add_score(self, event: ScoreRecorded, offset: int) -> None:
        slot = self._slots.of(event.case)
        self._score_at[slot] = offset
        if event.score is None:
            self.scoring_errors[event.case] = event.error or "no score"
            return
        self._scores[slot] = event.score
        self.scored += 1
        for name, value in (event.metrics or {}).items():
            self.metrics.setdefault(name, array("d")).append(value)

    def clear_errors(self, after_check: bool) -> None:
        if after_check:
            self.retried.append(self.errors)
        for case in self.app_errors:
            self._output_at[self._slots[case]] = _ABSENT
        for case in self.scoring_errors:
            self._score_at[self._slots[case]] = _ABSENT
        self.app_errors, self.scoring_errors = {}, {}

    @staticmethod
    def drawn_from(passes: Mapping[str, "Pass"]) -> "Pass":
        """Each case's result from a pass of its own, to be read case by case. It has no usage."""
        drawn = Pass(Slots())
        for case, source in passes.items():
            slot, there = drawn._slots.of(case), source._slots.get(case)
            drawn._output_at[slot] = source._output_at[there]
            drawn._score_at[slot] = source._score_at[there]
            drawn._scores[slot] = source._scores[there]
            drawn.scored += source.score(case) is not None
            if case in source.app_errors:
                drawn.app_errors[case] = source.app_errors[case]
            if case in source.scoring_errors:
                drawn.scoring_errors[case] = source.scoring_errors[case]
        return drawn

    def unscored_copy(self) -> "Pass":
        """The same outputs, to be scored under another scoring revision."""
        copy = Pass(self._slots)
        copy._output_at = self._output_at
        copy.usage = {kind: array("d", values) for kind, values in self.usage.items()}
        copy.app_errors = dict(self.app_errors)
        return copy


class Evaluation:
    def __init__(self, opened: EvaluationOpened, version: Version, slots: Slots) -> None:
        self.opened = opened
        self.version = version
        self._slots = slots
        # Scores of earlier revisions stay, as the evidence for the decisions made with them.
        self.by_revision: dict[int, list[Pass]] = {opened.scoring_revision: []}
        self.reopen(opened)

    @property
    def number(self) -> int:
        return self.opened.number

    @property
    def passes(self) -> list[Pass]:
        """Under the latest scoring revision."""
        return self.by_revision[self.opened.scoring_revision]

    def reopen(self, opened: EvaluationOpened) -> None:
        if opened.scoring_revision not in self.by_revision:
            self.by_revision[opened.scoring_revision] = [
                each.unscored_copy() for each in self.passes
            ]
        self.opened = opened
        self.passes.extend(Pass(self._slots) for _ in range(len(self.passes), opened.passes))


def pass_means(passes: list[Pass]) -> list[float]:
    return [mean for each in passes if (mean := each.mean()) is not None]


def case_mean(passes: list[Pass], case: str) -> float | None:
    """Repeats are averaged within a case."""
    scores = [score for each in passes if (score := each.score(case)) is not None]
    return fmean(scores) if scores else None
