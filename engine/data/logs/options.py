"""What a user can say about their logs, and what is assumed where they say nothing."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from llmobs_tui.engine.core.limits import MAX_SCORE
from llmobs_tui.engine.core.values import Json, as_text, shorten

FLAG = "--{}"
# For each part of a result, the columns that are tried, in order, where no flag names one.
USUAL_COLUMNS = {
    "id": ["id"],
    "input": ["input", "inputs", "question", "query", "prompt", "text"],
    "expected": ["expected_output", "expected", "reference", "ground_truth"],
    "output": ["output", "outputs", "actual_output", "actual", "prediction", "response"],
    "score": ["score"],
    "justification": ["justification", "reason", "reasoning", "explanation"],
    "trace": ["trace"],
}

_WORDS = {
    **dict.fromkeys(("true", "pass", "passed", "yes", "correct"), 1.0),
    **dict.fromkeys(("false", "fail", "failed", "no", "incorrect"), 0.0),
    **dict.fromkeys(("", "-", "null", "none", "na", "n/a", "#n/a", "error", "skipped"), math.nan),
}
# Not "1,234", which is a thousand to some and about one to others.
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+")


@dataclass(frozen=True)
class LogOptions:
    # By part, as in USUAL_COLUMNS. Where a format has named scores, "score" is one's name.
    columns: Mapping[str, str] = field(default_factory=dict)
    messages: str | None = None  # the column of chat messages
    sheet: str | None = None
    key: str | None = None
    labels: Path | None = None  # whose ids stay on their conversations; None: beside the first log

    @cached_property
    def tried(self) -> dict[str, list[str]]:
        """The columns to look in, by part. One that is named for a part is no other part's."""
        named, taken = self.columns, {*self.columns.values(), self.messages}
        return {
            part: [named[part]] if part in named else [each for each in usual if each not in taken]
            for part, usual in USUAL_COLUMNS.items()
        }

    @property
    def wanted(self) -> list[str]:
        """The columns by which a header, a sheet or a list of rows is known."""
        usual = [column for columns in self.tried.values() for column in columns]
        return [self.messages or "messages", *usual]


def score_of(value: Json) -> float | None:
    """A score as people write it. Raises ValueError for what is neither a score nor blank."""
    number = math.nan if value is None else _number(as_text(value))
    if not math.isfinite(number):
        return None
    if abs(number) > MAX_SCORE:
        raise ValueError(f"the score {number:g} is past the limit of ±{MAX_SCORE:g}")
    return number


def score_or_none(value: Json) -> float | None:
    """For a source whose scores may also be categories."""
    try:
        return score_of(value)
    except ValueError:
        return None


def _number(text: str) -> float:
    word = text.strip().lower().replace("−", "-")
    if word in _WORDS:
        return _WORDS[word]
    digits = word.removesuffix("%").strip()
    if _DECIMAL_COMMA.fullmatch(digits):
        digits = digits.replace(",", ".")
    try:
        return float(digits) / (100 if word.endswith("%") else 1)
    except ValueError:
        raise ValueError(
            f'the score "{shorten(text, 60)}" is not a plain number such as 0.5, nor pass or fail. '
            "Correct it, or name another column or a dotted path with --score"
        ) from None
