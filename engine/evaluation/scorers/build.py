"""What a scorer is, and how a metric's settings become one: built in, or the user's own."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import ClassVar, Protocol

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.apps.pool import Caller, Pool
from llmobs_tui.engine.apps.process import Site, launch_of_function
from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.config.experiment import Metric
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.config.scorers import SCORERS
from llmobs_tui.engine.core.conversation import has_attachment
from llmobs_tui.engine.core.errors import MAX_SCORE, InputError, RunFailed
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, as_text, counted, shorten
from llmobs_tui.engine.data.promptfoo import is_assertion_cell
from llmobs_tui.engine.evaluation.scorers.reading import (
    UnusableReference,
    acceptable,
    compiled,
    extracted,
    holds_assertions,
    quoted,
    too_slow,
)
from llmobs_tui.engine.models.chat import Model

_MOST_SAMPLED = 2_000


class Scorer(Protocol):
    async def score(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        """Raises only `RunStopped`, or `RunFailed` when the scorer itself cannot start."""


@dataclass(frozen=True)
class CaseSample:
    """The cases in which a scorer looks for signs of misuse."""

    cases: list[Case]
    noun: str

    def where(self, holds: Callable[[Case], object], share: float = 0) -> str | None:
        """'In 3 of 40 cases, such as t-1', if it holds for more than that share."""
        found = [case for case in self.cases if holds(case)]
        if len(found) <= share * len(self.cases):
            return None
        return f"In {len(found):,} of {counted(len(self.cases), self.noun)}, such as {found[0].id}"

    def references(self, holds: Callable[[str], object], share: float = 0) -> str | None:
        return self.where(lambda c: c.expected is not None and holds(reference_of(c)), share)


def reference_of(case: Case) -> str:
    return as_text(case.expected).strip()


@dataclass(frozen=True)
class BuiltInScorer(ABC):
    """The base of each class in `SCORERS`. It applies `extract`."""

    metric: Metric
    evaluators: str = ""
    judge: Model | None = None
    # Patterns and assertions say what to look for, so `extract` leaves them whole.
    reference_is_answer: ClassVar[bool] = True

    @abstractmethod
    async def grade(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        """May raise `UnusableReference`."""

    def check_reference(self, case: Case) -> None:
        """Raise `UnusableReference` to refuse the case before anything is spent."""
        return

    def warnings(self, sample: CaseSample) -> Iterable[str]:
        """Of likely misuse that shows in the cases alone."""
        return ()

    async def score(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        if pattern := self.metric.extract:
            try:
                case, output = self.as_scored(case), extracted(pattern, output)
            except TimeoutError:
                return too_slow(pattern)
        try:
            return await self.grade(case, output, trace, notes)
        except UnusableReference as fault:
            return Unscored(f"The reference {quoted(case.expected)} {fault}.")

    def as_scored(self, case: Case) -> Case:
        """With `extract` applied to its reference. Raises `TimeoutError`."""
        if not (self.metric.extract and self.reference_is_answer) or case.expected is None:
            return case
        answers = acceptable(case.expected)
        parts = [extracted(self.metric.extract, answer) for answer in answers]
        if parts == answers:
            return case
        return replace(case, expected=parts if answers != [case.expected] else parts[0])


class ReferenceScorer(BuiltInScorer):
    """It compares the output with the case's reference, and calls nothing."""

    @abstractmethod
    def compare(self, case: Case, output: Json) -> Score | Unscored:
        """May raise `UnusableReference`."""

    async def grade(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        if case.expected is None:
            return Unscored("The case has no reference to compare with.")
        return self.compare(case, output)


def build_scorer(metric: Metric, evaluators: str = "", judge: Model | None = None) -> BuiltInScorer:
    module, _, name = SCORERS[metric.kind].scorer.partition(":")
    scorer: type[BuiltInScorer] = getattr(import_module(module, __package__), name)
    return scorer(metric, evaluators, judge)


def check_references(metric: Metric, cases: Sequence[Case]) -> None:
    """Raises `InputError` for a setting or a reference that the metric could never score with."""

    def refusal(name: str, value: Json, fault: object) -> InputError:
        return InputError(f"The {metric.kind} scorer cannot use {name}: {quoted(value)} {fault}.")

    for key, pattern in (("extract", metric.extract), ("pattern", metric.pattern)):
        try:
            if pattern:
                compiled(pattern)
        except UnusableReference as fault:
            raise refusal(f"`{key}`", pattern, fault) from None
    if not metric.needs_reference:
        return
    scorer = build_scorer(metric)
    for case in (each for each in cases if each.expected is not None):
        is_structured = not isinstance(case.expected, str)
        try:
            if metric.kind != "assertions" and is_structured and holds_assertions(case.expected):
                raise UnusableReference(
                    'holds promptfoo assertions, which need `kind = "assertions"`'
                )
            scorer.check_reference(scorer.as_scored(case))
        except UnusableReference as fault:
            raise refusal(f"the reference of case {case.id}", case.expected, fault) from None
        except TimeoutError:
            raise InputError(f"In case {case.id}: {too_slow(metric.extract).cause}") from None


def scoring_warnings(metric: Metric, cases: Sequence[Case]) -> list[str]:
    """Of likely misuse, in a sample spread over the cases. Call it after `check_references`."""
    if metric.callable or metric.pattern:
        return []
    scorer, step, said = build_scorer(metric), -(-len(cases) // _MOST_SAMPLED) or 1, []
    with suppress(TimeoutError, UnusableReference):
        noun = "sampled case" if step > 1 else "case"
        sample = CaseSample(list(map(scorer.as_scored, cases[::step])), noun)
        if metric.is_judge and (
            some := sample.where(lambda c: has_attachment([c.input, c.expected]))
        ):
            said.append(
                f"{some}, there is an image or another encoded file. The judge gets a placeholder "
                "for it, so it cannot check what the file shows."
            )
        if metric.kind != "assertions" and (some := sample.references(is_assertion_cell)):
            said.append(
                f"{some}, the reference looks like a promptfoo assertion, which {metric.kind} "
                'takes as plain text. Use `kind = "assertions"`.'
            )
        said += scorer.warnings(sample)
    return said


class ScorerUnusable(RunFailed):
    title = "The scorer does not start"


class CustomScorer:
    """A user's function. It runs from the base commit, so no change can alter how it is scored."""

    def __init__(self, name: str, caller: Caller) -> None:
        self._name = name
        self._caller = caller

    async def score(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        try:
            reply = await self._caller.answer([case.input, output, case.expected])
        except AppUnusable as failure:
            raise ScorerUnusable(failure.message) from None
        if reply.error is not None:
            return Unscored(f"The scorer {self._name} failed. {reply.error}")
        verdict = reply.output if isinstance(reply.output, dict) else {"score": reply.output}
        value, reason = verdict.get("score"), verdict.get("justification")
        if isinstance(value, int | float) and abs(value) <= MAX_SCORE:
            return Score(float(value), "" if reason is None else as_text(reason))
        return Unscored(
            f"The scorer {self._name} must return a finite number within ±{MAX_SCORE:g}, "
            'or a dict with "score".',
            raw_reply=shorten(redact(as_text(reply.output)), 2_000),
        )


@asynccontextmanager
async def start_custom_scorer(
    callable_name: str, experiment: Experiment, site: Site
) -> AsyncIterator[Scorer]:
    """Raises `ScorerUnusable`."""
    app, concurrency = experiment.config.app, experiment.config.concurrency
    async with AsyncExitStack() as stack:
        launch = launch_of_function(callable_name, app, site, concurrency, is_scorer=True)
        try:
            pool = await stack.enter_async_context(Pool.open(launch, concurrency))
        except AppUnusable as failure:
            raise ScorerUnusable(failure.message) from None
        yield CustomScorer(callable_name, Caller(pool, app.retries, meter=None))
