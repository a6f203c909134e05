"""The registry of built-in scorers: what each `kind` needs, and which class implements it.

It names the classes and imports none, so that a config can be checked without them.
"""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, TypeAlias

from pydantic import AfterValidator


@dataclass(frozen=True)
class ScorerKind:
    scorer: str  # "module:Class". A leading dot stands for engine.evaluation.scorers
    keys: tuple[str, ...] = ()  # of [scorer], that are refused with any other kind
    needs_reference: bool = True
    needs_judge: bool = False  # one call for each output, and `evaluators`


SCORERS = {
    "exact": ScorerKind(".text:Exact"),
    "contains": ScorerKind(".text:Contains", ("see_trace",)),
    "regex": ScorerKind(".text:Regex", ("pattern", "see_trace")),
    "numeric": ScorerKind(".numeric:Numeric", ("tolerance", "decimal_comma", "percent")),
    "f1": ScorerKind(".text:F1"),
    "json": ScorerKind(".fields:JsonFields", ("ignore",)),
    "judge": ScorerKind(
        ".judge:JudgeScorer",
        ("rubric", "yes_no", "see_trace"),
        needs_reference=False,
        needs_judge=True,
    ),
    "choice": ScorerKind(".choice:Choice"),
    "assertions": ScorerKind(".assertions:Assertions", ("rubrics", "see_trace")),
    "tools": ScorerKind(".tools:Tools", ("allow", "forbid", "ordered")),
    "recall": ScorerKind(".recall:Recall", ("column",)),
}


def kinds_by_key() -> dict[str, list[str]]:
    """For each key of [scorer] that only some kinds read, those kinds."""
    keys = sorted(key for each in SCORERS.values() for key in each.keys)
    return {key: [kind for kind, each in SCORERS.items() if key in each.keys] for key in keys}


def _registered(kind: str) -> str:
    if (kind := kind.strip().lower()) not in SCORERS:
        guesses = [f' (did you mean "{near}"?)' for near in get_close_matches(kind, SCORERS, 1)]
        raise ValueError(f"must be one of {', '.join(SCORERS)}{''.join(guesses)}")
    return kind


ScorerName: TypeAlias = Annotated[str, AfterValidator(_registered)]
