"""The json scorer: the share of leaf fields on which output and reference agree."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.values import Json, listed
from llmobs_tui.engine.evaluation.scorers.build import ReferenceScorer
from llmobs_tui.engine.evaluation.scorers.reading import (
    UnusableReference,
    as_list,
    calls_shaped_like,
    composed,
    is_reply,
    output_text,
    quoted,
    rightly_calls_nothing,
    same,
    spelled,
    tool_calls,
)

FieldPath: TypeAlias = tuple[str | int, ...]

_ABSENT = object()
_FENCED = re.compile(r"```\w*+(.*?)```", re.DOTALL)
_OPENING = re.compile(r"[{\[]")
_SKIMMER = json.JSONDecoder(strict=False)
_MOST_OPENINGS = 100


class JsonFields(ReferenceScorer):
    def check_reference(self, case: Case) -> None:
        self._reference(case)

    def compare(self, case: Case, output: Json) -> Score | Unscored:
        reference = self._reference(case)
        if tool_calls(output):
            return self._compare(*calls_shaped_like(output, reference))
        if rightly_calls_nothing(output, reference):
            return Score(1.0, "Calls no tool, like the reference.")
        if is_reply(output) and not (isinstance(reference, dict) and reference.keys() & output):
            output = output_text(output)
        scores = [self._compare(each, reference) for each in _documents(output, type(reference))]
        if not scores:
            return Score(0.0, f"The output is no JSON object or list: {quoted(output)}.")
        if any(score.value != scores[0].value for score in scores):
            return Unscored(f"The output holds {len(scores)} JSON values, which score differently.")
        return scores[-1]

    def _reference(self, case: Case) -> Json:
        document = as_list(case.expected) or spelled(case.expected)
        if not isinstance(document, dict | list):
            raise UnusableReference("is no JSON object or list")
        if not self._fields(document):
            raise UnusableReference("has no field left once `ignore` is applied")
        return document

    def _compare(self, document: Json, reference: Json) -> Score:
        """A field that only one side has counts against the output."""
        got, wanted = self._fields(document), self._fields(reference)
        # An empty list on one side is told by the other side's items, and is no field itself.
        parents = _parents(document) | _parents(reference)
        paths = [
            path
            for path, value in (got | wanted).items()
            if path not in parents or not _is_empty(got.get(path, value))
        ]
        wrong = [p for p in paths if not same(got.get(p, _ABSENT), wanted.get(p, _ABSENT))]
        summary = f"{len(paths) - len(wrong):,} of {len(paths):,} fields match."
        if wrong:
            summary += f" {listed([_difference(path, got, wanted) for path in wrong])}."
        return Score((len(paths) - len(wrong)) / len(paths) if wrong else 1.0, summary)

    def _fields(self, document: Json) -> dict[FieldPath, Json]:
        return {path: leaf for path, leaf in _leaves(document, ()) if not self._ignores(path)}

    @cached_property
    def _ignored(self) -> re.Pattern[str] | None:
        # items[0].id and items.0.id are one path; so are items[].id, items[*].id and items.*.id.
        paths = (path.replace("[]", "[*]") for path in self.metric.ignore)
        steps = (re.sub(r"\[(\d+|\*)\]", r".\1", path) for path in paths)
        either = "|".join(re.escape(path.lstrip(".")).replace(r"\*", "[^.]*") for path in steps)
        return re.compile(rf"(?:{either})(?:\.|$)") if self.metric.ignore else None

    def _ignores(self, path: FieldPath) -> bool:
        """A path without list positions stands for that field of every item."""
        if self._ignored is None:
            return False
        names = [step for step in path if isinstance(step, str)]
        return any(self._ignored.match(_dotted(steps)) for steps in (path, names))


def _documents(output: Json, shape: type) -> list[Json]:
    """The output itself, or else what its code fences hold, or else what stands amid its words."""
    if isinstance(whole := as_list(output) or spelled(output), dict | list):
        return [whole]
    if not isinstance(output, str):
        return []
    fenced = [each for each in map(spelled, _FENCED.findall(output)) if isinstance(each, shape)]
    return fenced or [each for each in _amid_words(output) if isinstance(each, shape)]


def _amid_words(text: str) -> list[Json]:
    values, position = [], 0
    for _ in range(_MOST_OPENINGS):
        if (opening := _OPENING.search(text, position)) is None:
            break
        try:
            position = _SKIMMER.raw_decode(text, opening.start())[1]
            values.append(spelled(text[opening.start() : position]))
        except (ValueError, RecursionError):
            # What is whole inside a broken value is only a part of it.
            if re.match(r"""\s*["'{\[]""", text[opening.end() : opening.end() + 100]):
                return []
            position = opening.end()
    return values


def _leaves(value: Json, path: FieldPath) -> Iterator[tuple[FieldPath, Json]]:
    if isinstance(value, dict | list) and value:
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, composed(step) if isinstance(step, str) else step))
    else:
        yield path, value


def _parents(document: Json) -> set[FieldPath]:
    return {path[:depth] for path, _ in _leaves(document, ()) for depth in range(len(path))}


def _is_empty(value: Json) -> bool:
    return isinstance(value, dict | list) and not value


def _dotted(path: Sequence[str | int]) -> str:
    return ".".join(map(str, path))


def _difference(path: FieldPath, got: dict[FieldPath, Json], wanted: dict[FieldPath, Json]) -> str:
    name = quoted(_dotted(path))
    if path not in got:
        return f"{name} is missing"
    if path not in wanted:
        return f"{name} is extra"
    return f"{name} is {quoted(got[path])} instead of {quoted(wanted[path])}"
