"""The json scorer: the share of leaf fields on which output and reference agree."""

import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from llmobs_tui.engine.base.values import Json, listed
from llmobs_tui.engine.domain.score import Score
from llmobs_tui.engine.scoring.text import UnusableReference, quoted, same, spelled

FieldPath: TypeAlias = tuple[str | int, ...]

_ABSENT = object()


class FieldScorer:
    def __init__(self, ignore: Sequence[str]) -> None:
        # items[0].id and items.0.id are one path; so are items[].id, items[*].id and items.*.id.
        steps = (re.sub(r"\[(\d+|\*)\]", r".\1", path.replace("[]", "[*]")) for path in ignore)
        either = "|".join(re.escape(path.lstrip(".")).replace(r"\*", "[^.]*") for path in steps)
        self._ignored = re.compile(rf"(?:{either})(?:\.|$)") if ignore else None

    def fields_of(self, expected: Json) -> dict[FieldPath, Json]:
        document = spelled(expected)
        if not isinstance(document, dict | list):
            raise UnusableReference("is no JSON object or list")
        if not (fields := self._fields(document)):
            raise UnusableReference("has no field left once `ignore` is applied")
        return fields

    def compare(self, output: Json, expected: Json) -> Score:
        """A field that only one side has counts against the output."""
        wanted, document = self.fields_of(expected), spelled(output)
        if not isinstance(document, dict | list):
            return Score(0.0, f"The output is no JSON object or list: {quoted(output)}.")
        got = self._fields(document)
        # An empty list on one side is told by the other side's items, and is no field itself.
        parents = _parents(document) | _parents(spelled(expected))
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

    def _ignores(self, path: FieldPath) -> bool:
        """A path without list positions stands for that field of every item."""
        if self._ignored is None:
            return False
        names = [step for step in path if isinstance(step, str)]
        return any(self._ignored.match(_dotted(steps)) for steps in (path, names))


def _leaves(value: Json, path: FieldPath) -> Iterator[tuple[FieldPath, Json]]:
    if isinstance(value, dict | list) and value:
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, step))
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
