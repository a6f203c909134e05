"""The assertions scorer: a case passes or fails as its promptfoo test would."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

import yaml

from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Json, as_text, counted, shorten
from llmobs_tui.engine.data.promptfoo import assertion_of, unsupported
from llmobs_tui.engine.evaluation.scorers.build import Answer, BuiltInScorer, CaseSample
from llmobs_tui.engine.evaluation.scorers.judge import Judge
from llmobs_tui.engine.evaluation.scorers.reading import (
    UnusableReference,
    as_list,
    compiled,
    composed,
    output_text,
    quoted,
    reference_text,
    same,
    search,
    spelled,
    tidy,
    too_slow,
    trace_text,
)

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_RUBRIC = "llm-rubric"
_SEARCHES = ("contains", "icontains", "regex")
_RUBRIC_PASSES_AT = 0.5
_ANSWER = re.compile(r"(?i)answer|expect|refer|truth|label|target|gold")


@dataclass(frozen=True)
class Assertion:
    kind: str
    negated: bool
    value: Json
    weight: float
    threshold: float | None  # for a rubric: the judge's least score

    def __str__(self) -> str:
        name = f"not-{self.kind}" if self.negated else self.kind
        return name if self.value is None else f"{name} {quoted(self.value)}"


def _assertions_of(expected: Json) -> tuple[list[Assertion], float | None]:
    """A case's assertions and its threshold, from a cell, a list, or an object with `assert`."""
    threshold, items = None, expected
    if isinstance(expected, dict) and "assert" in expected:
        threshold, items = _amount(expected, "threshold"), expected["assert"]
    assertions = [_assertion(assertion_of(item)) for item in as_list(items) or [items]]
    # An assertion that weighs nothing always passes.
    if not (assertions := [each for each in assertions if each.weight]) or items == []:
        raise UnusableReference("has no assertion that could fail")
    return assertions, threshold


def with_rubrics_counted(config: Config, cases: Iterable[Case]) -> Config:
    """Whether assertions need the judge, and how often, shows only in the cases."""
    if config.rubrics is None:
        return config
    counts = (sum(each.kind == _RUBRIC for each in _usable(case)) for case in cases)
    return config.with_rubrics(max(counts, default=0))


def _usable(case: Case) -> list[Assertion]:
    with suppress(UnusableReference):
        return _assertions_of(case.expected)[0]
    return []


class Assertions(BuiltInScorer):
    reference_is_answer = False

    def check_reference(self, case: Case) -> None:
        _assertions_of(case.expected)

    def check_settings(self, cases: Sequence[Case]) -> None:
        kinds = (each.kind for case in cases for each in _usable(case))
        if self.metric.see_trace and not any(kind in (*_SEARCHES, _RUBRIC) for kind in kinds):
            raise InputError(
                "`see_trace` has no effect on these cases: only the assertions "
                f"{', '.join(_SEARCHES)} and {_RUBRIC} can look at a trace."
            )

    def needs_text(self, case: Case) -> bool:
        return any(
            each.kind in _SEARCHES
            or (each.kind == "equals" and not isinstance(spelled(each.value), dict | list))
            for each in _usable(case)
        )

    def warnings(self, sample: CaseSample) -> Iterator[str]:
        if some := sample.where(lambda c: _usable(c) and _assertions_of(c.expected)[1] == 0):
            yield f"{some}, the test's `threshold` is 0, so it passes whatever the output is."
        if some := sample.where(_gives_its_answer_away):
            yield (
                f"{some}, an assertion's value is one of the variables that the app receives. If "
                "it is the answer, name only the other variables in `input` under [data]."
            )

    async def grade(self, case: Case, answer: Answer, notes: Sequence[str]) -> Score | Unscored:
        if case.expected is None:
            return Unscored("The case has no assertions.")
        assertions, threshold = _assertions_of(case.expected)
        earned, steps = 0.0, trace_text(answer.trace) if self.metric.see_trace else ""
        failures: list[str] = []
        for assertion in sorted(assertions, key=lambda each: each.kind == _RUBRIC):
            if assertion.kind != _RUBRIC:
                result = _checked(assertion, answer.output)
                if steps and assertion.kind in _SEARCHES and result == Score(0.0):
                    result = _checked(assertion, steps)
            elif failures and threshold is None:
                break  # the case has failed already, so no judge is paid
            else:
                result = await self._judged(assertion, case, answer, notes)
            if isinstance(result, Unscored):
                return result
            least = _RUBRIC_PASSES_AT if assertion.threshold is None else assertion.threshold
            passed = result.value >= least
            earned += assertion.weight * (1 - result.value if assertion.negated else result.value)
            if passed == assertion.negated:
                failures.append(f"Failed {assertion}. {result.justification}".strip())
        if threshold is not None:
            share = round(earned / sum(each.weight for each in assertions), 9)
            summary = f"The weighted score is {share:.3g}, and the threshold {threshold:g}."
            return Score(float(share >= threshold), " ".join([summary, *failures]))
        if failures:
            return Score(0.0, " ".join(failures))
        return Score(1.0, f"Passed {counted(len(assertions), 'assertion')}.")

    async def _judged(
        self, rubric: Assertion, case: Case, answer: Answer, notes: Sequence[str]
    ) -> Score | Unscored:
        if self.judge is None:
            return Unscored("The case has an llm-rubric, and the run has no judge.")
        criteria = (
            f"Score 1 if the output meets this rubric, and 0 if not:\n{as_text(rubric.value)}"
        )
        if rubric.threshold:
            criteria = f"Score how well the output meets this rubric:\n{as_text(rubric.value)}"
        judge = Judge(self.judge, criteria, see_trace=self.metric.see_trace)
        case = self.with_policy(replace(case, expected=None))
        return await judge.score(
            case, answer.output, answer.trace, notes, cut_short=answer.cut_short
        )


def _gives_its_answer_away(case: Case) -> bool:
    if not isinstance(case.input, dict) or len(case.input) < 2 or case.expected is None:
        return False
    answers = [as_text(value) for key, value in case.input.items() if value and _ANSWER.search(key)]
    values = [as_text(each.value) for each in _assertions_of(case.expected)[0]]
    return any(answer in value for answer in answers for value in values)


def _assertion(item: dict[str, Json]) -> Assertion:
    if fault := unsupported(item):
        raise UnusableReference(f"cannot be checked: {fault}")
    kind, value = item["type"].removeprefix("not-"), item.get("value")
    if kind == "is-json":
        if value := value or None:
            _validator(as_text(value))
    elif value is None or (value == "" and kind != "equals"):
        raise UnusableReference(f"has an assertion {kind} with no value")
    elif isinstance(value, dict | list) and kind not in ("equals", _RUBRIC):
        raise UnusableReference(f"has an assertion {kind} whose value is no text")
    elif kind == "regex":
        compiled(reference_text(value))
    weight = _amount(item, "weight")
    threshold = _amount(item, "threshold") if kind == _RUBRIC else None
    return Assertion(kind, kind != item["type"], value, 1 if weight is None else weight, threshold)


def _amount(item: dict[str, Json], key: str) -> float | None:
    value = item.get(key)
    if value is None or (type(value) in (int, float) and 0 <= value <= 1e9):
        return value
    raise UnusableReference(f"has a `{key}` that is no number from 0 up")


def _checked(assertion: Assertion, output: Json) -> Score | Unscored:
    said, value = output_text(output), assertion.value
    wanted = composed(reference_text(value))
    match assertion.kind:
        case "equals" if isinstance(value, dict | list):
            holds = same(spelled(output), value)
        case "equals":
            holds = (
                tidy(said if isinstance(output, str | dict) else reference_text(output))
                == wanted.strip()
            )
        case "contains":
            holds = wanted in composed(said)
        case "icontains":
            holds = wanted.casefold() in composed(said).casefold()
        case "regex":
            try:
                holds = search(compiled(wanted), said) is not None
            except TimeoutError:
                return too_slow(wanted)
        case _:
            return _is_json(as_text(output), value)
    return Score(float(holds))


def _is_json(said: str, schema: Json) -> Score | Unscored:
    try:
        document = parse_json(said)
    except ValueError:
        return Score(0.0)
    if schema is None:
        return Score(1.0)
    from referencing.exceptions import Unresolvable

    try:
        error = next(iter(_validator(as_text(schema)).iter_errors(document)), None)
    except (Unresolvable, RecursionError):
        return Unscored(
            f"The schema {quoted(schema)} has a $ref that leads outside it, or in a circle."
        )
    return Score(1.0) if error is None else Score(0.0, f"The schema says {quoted(error.message)}.")


@lru_cache(maxsize=256)
def _validator(schema_text: str) -> "Validator":
    # The library takes a tenth of a second to import, and few runs have a schema.
    from jsonschema import Draft7Validator, SchemaError, validators
    from referencing import Registry

    try:
        schema = spelled(schema_text)
        if isinstance(schema, str) and not any(
            isinstance(token, yaml.AliasToken) for token in yaml.scan(schema)
        ):
            schema = yaml.safe_load(schema)
        if not isinstance(schema, dict):
            raise UnusableReference("has an is-json whose value is no JSON Schema")
        kind = validators.validator_for(schema, Draft7Validator)
        kind.check_schema(schema)
    except (yaml.YAMLError, SchemaError, RecursionError, TypeError) as error:
        cause = shorten(str(error).partition("\n")[0], 80)
        raise UnusableReference(f"has an is-json whose value is no JSON Schema: {cause}") from None
    # With a registry of its own, it fetches no $ref from the network.
    return kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)
