"""One version's results on one split, in little memory.

Outputs and justifications stay in the event log. Only scores and log offsets are held here, in
arrays indexed by a slot that each case id gets when it is first seen.
"""

import math
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import get_args

from llmobs_tui.engine.core.config.experiment import UsageKind
from llmobs_tui.engine.core.results import ConversationCounts, Version
from llmobs_tui.engine.store.events import (
    CallUntied,
    EvaluationOpened,
    OutputRecorded,
    ScoreRecorded,
)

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
        self.simulator_errors: dict[str, str] = {}  # in place of an output, and not the app's
        self.scored = 0
        self.retried: list[int] = []  # how many errors it had at each retry after a check
        self.usage = {kind: array("d") for kind in _USAGE}
        self._usage_known = _Column(0)  # a bit for each kind
        # Of the model calls that belong to no case. None: it was not measured.
        self.untied: dict[UsageKind, list[float | None]] = {kind: [] for kind in _USAGE}
        self.models: set[str] = set()  # that the app was seen to call
        self.metrics: dict[str, array[float]] = {}
        self.metric_errors: dict[str, dict[str, str]] = {}  # by name and case, on scored outputs
        self.conversations: Counter[str] = Counter()  # the totals of `ConversationCounts`
        self.cut_short: set[str] = set()
        self._failed_conversations: dict[str, ConversationCounts] = {}
        self.last_began_ms = 0.0  # of the calls that have ended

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
        return (
            self.app_errors.get(case)
            or self.scoring_errors.get(case)
            or self.simulator_errors.get(case)
        )

    def is_finished(self, case: str) -> bool:
        has_no_output = case in self.app_errors or case in self.simulator_errors
        return has_no_output or self.score_at(case) is not None

    def without_usage(self, kind: UsageKind) -> list[str]:
        """The cases that were called, and whose seconds, dollars or tokens are unknown."""
        bit = 1 << _USAGE.index(kind)
        return [
            case
            for case, slot in self._slots.items()
            if self._output_at[slot] != _ABSENT and not int(self._usage_known[slot]) & bit
        ]

    @property
    def errors(self) -> int:
        return len(self.app_errors) + len(self.scoring_errors) + len(self.simulator_errors)

    def scores(self) -> dict[str, float]:
        pairs = zip(self._slots, self._scores, strict=False)
        return {case: score for case, score in pairs if not math.isnan(score)}

    def mean(self) -> float | None:
        return fmean(s for s in self._scores if not math.isnan(s)) if self.scored else None

    def add_output(self, event: OutputRecorded, offset: int) -> None:
        slot, known = self._slots.of(event.case), 0
        self._output_at[slot] = offset
        self.last_began_ms = max(self.last_began_ms, event.ended_ms - 1000 * event.seconds)
        if event.error is not None:
            is_simulators = event.conversation and event.conversation.simulator_failed
            (self.simulator_errors if is_simulators else self.app_errors)[event.case] = event.error
        for index, kind in enumerate(_USAGE):
            # A call that failed is paid for, but its time is no answer's.
            if (value := event.usage(kind)) is not None and (kind != "latency" or not event.error):
                self.usage[kind].append(value)
                known |= 1 << index
        self._usage_known[slot] = known
        self.models.update(call.model for call in event.calls or ())
        if counts := event.conversation:
            self.conversations.update({name: int(count) for name, count in counts})
            if counts.cut_short:
                self.cut_short.add(event.case)
            if event.error is not None:
                self._failed_conversations[event.case] = counts

    def add_untied(self, event: CallUntied) -> None:
        self.untied["cost"].append(event.usd)
        self.untied["tokens"].append(event.tokens)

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
        for name, reason in (event.reasons or {}).items():
            if name not in (event.metrics or {}):
                self.metric_errors.setdefault(name, {})[event.case] = reason

    def clear_errors(self, after_check: bool) -> None:
        """A retry keeps the simulator's faults, lest an app that caused one get a second chance."""
        cleared = list(self.app_errors)
        if after_check:
            self.retried.append(self.errors)
        else:
            cleared += self.simulator_errors
            self.simulator_errors = {}
        for case in cleared:
            self._output_at[self._slots[case]] = _ABSENT
            self.cut_short.discard(case)
            self.conversations.subtract(dict(self._failed_conversations.pop(case, ())))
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
            if case in source.simulator_errors:
                drawn.simulator_errors[case] = source.simulator_errors[case]
            if case in source.cut_short:
                drawn.cut_short.add(case)
        return drawn

    def unscored_copy(self) -> "Pass":
        """The same outputs, to be scored under another scoring revision."""
        copy = Pass(self._slots)
        copy._output_at, copy._usage_known = self._output_at, self._usage_known
        copy.usage = {kind: array("d", values) for kind, values in self.usage.items()}
        copy.untied, copy.models = self.untied, self.models
        copy.app_errors = dict(self.app_errors)
        copy.conversations = self.conversations.copy()
        copy.simulator_errors, copy.cut_short = dict(self.simulator_errors), set(self.cut_short)
        copy._failed_conversations = dict(self._failed_conversations)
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


def models_of(passes: list[Pass]) -> list[str]:
    return sorted({model for each in passes for model in each.models if model})


def case_mean(passes: list[Pass], case: str) -> float | None:
    """Repeats are averaged within a case."""
    scores = [score for each in passes if (score := each.score(case)) is not None]
    return fmean(scores) if scores else None
