"""From a metric's settings to its scorer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.config.experiment import Metric
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.domain.score import Score, Unscored
from llmobs_tui.engine.models.chat import Model
from llmobs_tui.engine.scoring import text
from llmobs_tui.engine.scoring.fields import FieldScorer
from llmobs_tui.engine.scoring.judge import Judge
from llmobs_tui.engine.scoring.numeric import number_of, numeric
from llmobs_tui.engine.scoring.text import UnusableReference, quoted


class Scorer(Protocol):
    async def score(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        """Raises only `RunStopped`, or `RunFailed` when the scorer itself cannot start."""


@dataclass(frozen=True)
class _PlainScorer:
    compare: Callable[[Json, Json], Score | Unscored]  # the output, then the reference
    read_reference: Callable[[Json], object] | None = None  # None: any reference will do
    reference_for_all: str | None = None

    async def score(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        expected = case.expected if self.reference_for_all is None else self.reference_for_all
        if expected is None:
            return Unscored("The case has no reference to compare with.")
        try:
            return self.compare(output, expected)
        except UnusableReference as fault:
            return Unscored(f"The reference {quoted(expected)} {fault}.")


def build_scorer(metric: Metric, evaluators: str, judge: Model | None) -> Scorer:
    """For every kind of metric but a custom callable."""
    if not metric.is_judge:
        return _plain_scorer(metric)
    if judge is None:
        raise ValueError("A judge needs a model.")
    return Judge(judge, evaluators, see_trace=metric.see_trace)


def check_references(metric: Metric, cases: Iterable[Case]) -> None:
    """Raises `InputError` for a reference that the metric could never score against."""
    if metric.is_judge or metric.callable is not None:
        return
    scorer = _plain_scorer(metric)
    if scorer.read_reference is None:
        return
    references: Iterable[tuple[str, Json]] = [("`pattern`", scorer.reference_for_all)]
    if scorer.reference_for_all is None:
        references = ((f"the reference of case {case.id}", case.expected) for case in cases)
    for name, reference in references:
        try:
            if reference is not None:
                scorer.read_reference(reference)
        except UnusableReference as fault:
            raise InputError(
                f"The {metric.kind} scorer cannot use {name}: {quoted(reference)} {fault}."
            ) from None


def _plain_scorer(metric: Metric) -> _PlainScorer:
    match metric.kind:
        case "exact":
            return _PlainScorer(text.exact)
        case "contains":
            return _PlainScorer(text.contains, text.required_phrases)
        case "regex":
            return _PlainScorer(text.matches_pattern, text.pattern_of, metric.pattern)
        case "numeric":
            return _PlainScorer(partial(numeric, tolerance=metric.tolerance), number_of)
        case "f1":
            return _PlainScorer(text.f1)
        case _:
            fields = FieldScorer(metric.ignore)
            return _PlainScorer(fields.compare, fields.fields_of)
