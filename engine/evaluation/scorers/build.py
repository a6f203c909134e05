"""What a scorer is, and how a metric's settings become one: built in, or the user's own."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import ClassVar, Protocol

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.apps.caller import Caller
from llmobs_tui.engine.apps.observing import Observer
from llmobs_tui.engine.apps.pool import Pool
from llmobs_tui.engine.apps.process import Site, launch_of_function
from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.config.app import follow
from llmobs_tui.engine.core.config.experiment import Metric
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.config.scorers import SCORERS
from llmobs_tui.engine.core.conversation import Message, has_attachment, messages_of
from llmobs_tui.engine.core.errors import MAX_SCORE, InputError, RunFailed
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, as_text, counted, listed, shorten
from llmobs_tui.engine.data.promptfoo import is_assertion_cell
from llmobs_tui.engine.evaluation.scorers.reading import (
    UnusableReference,
    acceptable,
    compiled,
    extracted,
    holds_assertions,
    is_reply,
    object_keys,
    quoted,
    spelled,
    too_slow,
)
from llmobs_tui.engine.models.chat import Model
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.prompts import split_thoughts

_MOST_SAMPLED = 2_000
_MOST_KEYS = 20
_LIKELY_FIELDS = ("text", "answer", "content", "output", "response", "result")
_TAG = re.compile(r"(?:(?<=<)|(?<=</))\w++>|THINK\]")


class Scorer(Protocol):
    async def score(
        self,
        case: Case,
        output: Json,
        trace: Json,
        notes: Sequence[str],
        *,
        cut_short: bool = False,
    ) -> Score | Unscored:
        """Raises only `RunStopped`, or `RunFailed` when the scorer itself cannot start."""


class Misfit(Unscored):
    """The scorer's settings do not fit this kind of output, so no other is likely to be scored."""


@dataclass(frozen=True)
class Answer:
    """What the app made of a case."""

    output: Json  # the part of it that is scored
    trace: Json = None
    cut_short: bool = False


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


def scored_part(metric: Metric, case: Case, output: Json) -> Json | Unscored:
    """The output's `field`, without the thoughts that it may begin with."""
    named = [case.expected, metric.extract, metric.pattern]
    output = _without_thoughts(output, named)
    if metric.field is None:
        return output
    with suppress(LookupError):
        return _without_thoughts(_field_of(output, metric.field), named)
    keys = object_keys(spelled(output))
    has = f"Its keys are {_names(keys)}" if keys else f"It is {quoted(output)}"
    return Unscored(f"The output has no field {quoted(metric.field)}. {has}.")


def answer_in(field: str | None, output: Json) -> Json:
    """The text in an object that is meant for the user, without its sources and workings."""
    for path in filter(None, (field, *_LIKELY_FIELDS)):
        with suppress(LookupError):
            if isinstance(text := _field_of(output, path), str):
                return text
    return output


def _without_thoughts(output: Json, named: Json) -> Json:
    """They stay where a reference or a pattern names their tag, and so asks for them."""
    if is_reply(output) and isinstance(output.get("content"), str):
        return output | {"content": _without_thoughts(output["content"], named)}
    if not isinstance(output, str) or not (tag := _TAG.search(output)):
        return output
    return output if tag[0] in as_text(named) else split_thoughts(output)[1] or ""


def _field_of(value: Json, path: str) -> Json:
    """Also of a text or a message that spells an object. Raises `LookupError`."""
    if is_reply(value) and isinstance(said := spelled(value.get("content")), dict | list):
        with suppress(LookupError):
            return follow(said, path)
    document = spelled(value)
    is_key = isinstance(document, dict) and path in document  # though it may hold a dot
    return document[path] if is_key else follow(document, path)


def _names(keys: list[str]) -> str:
    return listed([quoted(key) for key in keys], _MOST_KEYS)


@dataclass(frozen=True)
class BuiltInScorer(ABC):
    """The base of each class in `SCORERS`. It applies `field` and `extract`."""

    metric: Metric
    evaluators: str = ""
    judge: Model | None = None
    # Gives a case the system prompt and the tools that a judge is to see.
    with_policy: Callable[[Case], Case] = lambda case: case
    # Patterns and assertions say what to look for, so `field` and `extract` leave them whole.
    reference_is_answer: ClassVar[bool] = True

    @abstractmethod
    async def grade(self, case: Case, answer: Answer, notes: Sequence[str]) -> Score | Unscored:
        """May raise `UnusableReference`."""

    def needs_text(self, case: Case) -> bool:
        """Then an object is not scored: the reference might be found in any of its fields."""
        return False

    def check_reference(self, case: Case) -> None:
        """Raise `UnusableReference` to refuse the case before anything is spent."""
        return

    def check_settings(self, cases: Sequence[Case]) -> None:
        """Raise `InputError` for a setting that could have no effect on these cases."""
        return

    def warnings(self, sample: CaseSample) -> Iterable[str]:
        """Of likely misuse that shows in the cases alone."""
        return ()

    def part_of(self, case: Case, output: Json) -> Json | Unscored:
        return scored_part(self.metric, case, output)

    async def score(
        self,
        case: Case,
        output: Json,
        trace: Json,
        notes: Sequence[str],
        *,
        cut_short: bool = False,
    ) -> Score | Unscored:
        if isinstance(output := self.part_of(case, output), Unscored):
            return output
        try:
            case = self.as_scored(case)
            if (keys := object_keys(output)) is not None and self.needs_text(case):
                return self._misfit(output, keys)
            if self.metric.extract:
                output = extracted(self.metric.extract, output)
        except TimeoutError:
            return too_slow(self.metric.extract)
        try:
            return await self.grade(case, Answer(output, trace, cut_short), notes)
        except UnusableReference as fault:
            return Unscored(f"The reference {quoted(case.expected)} {fault}.")

    def _misfit(self, output: Json, keys: list[str]) -> Misfit:
        path, is_list = self.metric.field or "", isinstance(output, list)
        inner = next((key for key in keys if key in _LIKELY_FIELDS), keys[0] if keys else "text")
        example = f"{path}{'[-1]' if is_list else ''}.{inner}".lstrip(".")
        return Misfit(
            f"The {self.metric.kind} scorer reads a text, but "
            f"{f'the field {quoted(path)}' if path else 'the output'} is "
            f"{'a list of objects' if is_list else 'an object'} with the keys "
            f"{_names(keys) or '(none)'}. Name the part to score beside `kind`, as in "
            f"`field = {quoted(example)}`."
        )

    def as_scored(self, case: Case) -> Case:
        """With `field` and `extract` applied to its reference. Raises `TimeoutError`."""
        if not self.reference_is_answer or case.expected is None:
            return case
        if self.metric.field and not self.metric.is_judge:
            with suppress(LookupError):
                case = replace(case, expected=_field_of(case.expected, self.metric.field))
        if not self.metric.extract:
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

    async def grade(self, case: Case, answer: Answer, notes: Sequence[str]) -> Score | Unscored:
        if case.expected is None:
            return Unscored("The case has no reference to compare with.")
        return self.compare(case, answer.output)


class TextScorer(ReferenceScorer):
    def needs_text(self, case: Case) -> bool:
        return True


def build_scorer(
    metric: Metric,
    evaluators: str = "",
    judge: Model | None = None,
    with_policy: Callable[[Case], Case] = lambda case: case,
) -> BuiltInScorer:
    module, _, name = SCORERS[metric.kind].scorer.partition(":")
    scorer: type[BuiltInScorer] = getattr(import_module(module, __package__), name)
    return scorer(metric, evaluators, judge, with_policy)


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
    if not (metric.needs_reference or metric.forbid or metric.column):
        return
    scorer = build_scorer(metric)
    takes_no_assertions = metric.kind != "assertions" and metric.needs_reference
    for case in (each for each in cases if each.expected is not None):
        is_structured = not isinstance(case.expected, str)
        try:
            if is_structured and takes_no_assertions and holds_assertions(case.expected):
                raise UnusableReference(
                    'holds promptfoo assertions, which need `kind = "assertions"`'
                )
            scorer.check_reference(scorer.as_scored(case))
        except UnusableReference as fault:
            raise refusal(f"the reference of case {case.id}", case.expected, fault) from None
        except TimeoutError:
            raise InputError(f"In case {case.id}: {too_slow(metric.extract).cause}") from None
    scorer.check_settings(cases)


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

    def __init__(self, metric: Metric, caller: Caller) -> None:
        self._metric = metric
        self._name = metric.callable
        self._caller = caller

    async def score(
        self,
        case: Case,
        output: Json,
        trace: Json,
        notes: Sequence[str],
        *,
        cut_short: bool = False,
    ) -> Score | Unscored:
        if isinstance(part := scored_part(self._metric, case, output), Unscored):
            return part
        further = [trace, _conversation(case, output, trace), case.row]
        try:
            reply = await self._caller.answer([case.input, part, case.expected, *further])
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


def _conversation(case: Case, output: Json, trace: Json) -> list[Message] | None:
    """A single question with its answer is one too."""
    asked = [{"role": "user", "content": as_text(case.input)}]
    return messages_of(case.input, trace, output) or messages_of(asked, trace, output)


@asynccontextmanager
async def start_custom_scorer(
    metric: Metric, experiment: Experiment, site: Site, meter: Meter | None = None
) -> AsyncIterator[Scorer]:
    """Raises `ScorerUnusable`."""
    assert metric.callable is not None
    app, concurrency = experiment.config.app, experiment.config.concurrency
    async with AsyncExitStack() as stack:
        launch = launch_of_function(metric.callable, app, site, concurrency, is_scorer=True)
        observer = Observer(experiment.config.model, meter, "scorer", stated_usd=metric.cost_usd)
        try:
            pool = await stack.enter_async_context(Pool.open(launch, concurrency, observer))
        except AppUnusable as failure:
            raise ScorerUnusable(failure.message) from None
        yield CustomScorer(metric, Caller(pool, app.retries, observer))
