"""From a metric's settings to its scorer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Config, Metric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.score import Score, Unscored
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.evaluation.scorers import text
from llmobs_tui.engine.evaluation.scorers.assertions import (
    Assertions,
    assertions_of,
    holds_assertions,
    most_rubrics,
)
from llmobs_tui.engine.evaluation.scorers.choice import choice, wanted_of
from llmobs_tui.engine.evaluation.scorers.fields import FieldScorer
from llmobs_tui.engine.evaluation.scorers.judge import Judge
from llmobs_tui.engine.evaluation.scorers.numeric import NumberScorer
from llmobs_tui.engine.evaluation.scorers.reading import UnusableReference, acceptable, quoted
from llmobs_tui.engine.models.chat import Model


class Scorer(Protocol):
    async def score(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        """Raises only `RunStopped`, or `RunFailed` when the scorer itself cannot start."""


@dataclass(frozen=True)
class _PlainScorer:
    compare: Callable[[Case, Json], Score | Unscored]
    read_reference: Callable[[Case], object]  # raises `UnusableReference`
    reference_for_all: str | None = None

    async def score(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        if self.reference_for_all is not None:
            case = replace(case, expected=self.reference_for_all)
        if case.expected is None:
            return Unscored("The case has no reference to compare with.")
        try:
            return self.compare(case, output)
        except UnusableReference as fault:
            return Unscored(f"The reference {quoted(case.expected)} {fault}.")


@dataclass(frozen=True)
class _Extracting:
    scorer: Scorer
    metric: Metric
    pattern: str

    async def score(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        try:
            case, output = as_scored(self.metric, case), text.extracted(self.pattern, output)
        except TimeoutError:
            return text.too_slow(self.pattern)
        return await self.scorer.score(case, output, trace, notes)


def build_scorer(metric: Metric, evaluators: str, judge: Model | None) -> Scorer:
    """For every kind of metric but a custom callable."""
    scorer: Scorer
    if metric.is_judge and judge is None:
        raise ValueError("A judge needs a model.")
    if metric.kind == "assertions":
        scorer = Assertions(judge, see_trace=metric.see_trace)
    elif metric.kind == "judge" and judge is not None:
        scorer = Judge(
            judge,
            evaluators,
            see_trace=metric.see_trace,
            yes_no=metric.yes_no,
        )
    else:
        scorer = _plain_scorer(metric)
    return _Extracting(scorer, metric, metric.extract) if metric.extract else scorer


def as_scored(metric: Metric, case: Case) -> Case:
    """With `extract` applied to its reference. Raises `TimeoutError`."""
    # Patterns and assertions say what to look for, and are no answers themselves.
    if not metric.extract or case.expected is None or metric.kind in ("regex", "assertions"):
        return case
    answers = acceptable(case.expected)
    parts = [text.extracted(metric.extract, answer) for answer in answers]
    if parts == answers:
        return case
    return replace(case, expected=parts if answers != [case.expected] else parts[0])


def with_rubrics_counted(config: Config, cases: Sequence[Case]) -> Config:
    """Whether assertions need the judge, and how often, shows only in the cases."""
    return config.with_rubrics(most_rubrics(cases)) if config.rubrics is not None else config


def check_references(metric: Metric, cases: Sequence[Case]) -> None:
    """Raises `InputError` for a setting or a reference that the metric could never score with."""
    if metric.callable is not None:
        return
    for key in ("extract", "pattern"):
        try:
            if pattern := getattr(metric, key):
                text.compiled(pattern)
        except UnusableReference as fault:
            raise _refusal(metric, f"`{key}`", pattern, fault) from None
    if not metric.needs_reference:
        return
    for case in cases:
        try:
            _check_reference(metric, case)
        except UnusableReference as fault:
            name = f"the reference of case {case.id}"
            raise _refusal(metric, name, case.expected, fault) from None
        except TimeoutError:
            raise InputError(f"In case {case.id}: {text.too_slow(metric.extract).cause}") from None
    if metric.kind == "assertions" and (needed := most_rubrics(cases)) > metric.rubrics:
        raise InputError(
            f"The cases have llm-rubric assertions, which the judge scores. Set "
            f'`rubrics = {needed}` beside `kind = "assertions"`, so that its calls are counted.'
        )


def _check_reference(metric: Metric, case: Case) -> None:
    if case.expected is None:
        return
    if metric.kind == "assertions":
        assertions_of(case.expected)
    elif not isinstance(case.expected, str) and holds_assertions(case.expected):
        raise UnusableReference('holds promptfoo assertions, which need `kind = "assertions"`')
    elif metric.kind not in ("exact", "f1"):
        _plain_scorer(metric).read_reference(as_scored(metric, case))


def _refusal(metric: Metric, name: str, value: Json, fault: UnusableReference) -> InputError:
    return InputError(f"The {metric.kind} scorer cannot use {name}: {quoted(value)} {fault}.")


def _plain_scorer(metric: Metric) -> _PlainScorer:
    compare: Callable[[Json, Json], Score | Unscored]
    read: Callable[[Json], object] = acceptable
    match metric.kind:
        case "choice":
            return _PlainScorer(
                lambda case, output: choice(case.input, output, case.expected),
                lambda case: wanted_of(case.input, case.expected),
            )
        case "exact":
            compare = text.exact
        case "contains":
            compare, read = text.contains, text.required_phrases
        case "regex":
            compare, read = text.matches_pattern, text.patterns_of
        case "numeric":
            numbers = number_scorer(metric)
            compare, read = numbers.compare, numbers.references
        case "f1":
            compare = text.f1
        case _:
            fields = FieldScorer(metric.ignore)
            compare, read = fields.compare, fields.fields_of
    return _PlainScorer(
        lambda case, output: compare(output, case.expected),
        lambda case: read(case.expected),
        metric.pattern,
    )


def number_scorer(metric: Metric) -> NumberScorer:
    return NumberScorer(metric.tolerance, metric.decimal_comma, metric.percent == "fraction")
