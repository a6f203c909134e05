"""From a bucket to a judge: a yes-or-no rubric for that one failure, and labels to check it by."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from llmobs_tui.engine.core.buckets import Bucket, Census
from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.values import counted, on_one_line, shorten
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.store.labels import labels_path
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView

_MOST_EXAMPLES = 3
_LONGEST_LINE = 600
_RUBRIC = """\
Look for one kind of failure, and for nothing else.

The failure is "{tag}": {definition}

Fail if it happens at any point. Pass if it does not, even where something else went wrong.
"""


@dataclass(frozen=True)
class Draft:
    path: Path
    labels: int  # how many were written beside it
    logs: list[str]

    def __str__(self) -> str:
        words = f"Wrote {self.path}. Read it, since a model's words may be in it."
        if not self.logs:
            return f'{words} Then name it as `rubric = "{self.path.name}"` in a config.'
        command = shlex.join(["llmobs-tui", "judge", *self.logs, "--rubric", str(self.path)])
        return f"{words} Beside it: {counted(self.labels, 'label')}. Check it with: {command}"


def rubric_path(bucket: Bucket, folder: Path) -> Path:
    """A name to offer, which no file has yet."""
    stem = re.sub(r"[^\w-]+", "-", bucket.tag).strip("-")[:60] or "failure"
    path, number = folder / f"{stem}.rubric.md", 1
    while path.exists() or labels_path(path).exists():
        number += 1
        path = folder / f"{stem}-{number}.rubric.md"
    return path


def draft_rubric(view: RunView, key: str, path: Path) -> Draft:
    """For a bucket of the latest census. Calls no model, and replaces no file."""
    census = view.census()
    bucket = next((each for each in census.buckets if each.key == key), None) if census else None
    if census is None or bucket is None or not bucket.members:
        raise InputError("That bucket has no failures to draft a rubric from.")
    for taken in filter(Path.exists, (path, labels_path(path))):
        raise InputError(f"{taken} already exists. Name a new file.")
    logs, labels = view.state.settings.logs, {}
    if logs and (one_pass := pass_of(view.state, view.state.censuses[-1])):
        labels = OutputLabels(view).on(one_pass)
    rows = [
        json.dumps(label.to_row(), ensure_ascii=False) + "\n"
        for label in _labels_for(bucket, census, labels)
    ]
    try:
        write_atomically(path, _text(bucket, census, labels))
        # Also with no rows, so that `judge` never takes the logs' labels for this failure's.
        if logs:
            write_atomically(labels_path(path), rows)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    return Draft(path, len(rows), logs)


def _text(bucket: Bucket, census: Census, labels: Mapping[str, Label]) -> str:
    """`judge` does not measure on an example, so most labelled members are kept out of it."""
    described = [case for case in bucket.members if case in census.descriptions]
    members = sample(described, len(described), seed=0)
    labelled = [case for case in members if case in labels]
    spare = [case for case in members if case not in labels] + labelled[: len(labelled) // 3]
    # With no definition, the examples are all that there is to go by.
    examples = (spare or ([] if bucket.definition else members[:1]))[:_MOST_EXAMPLES]
    definition = _one_line(bucket.definition) or "see the examples."
    lines = [
        f"- Example {_one_line(c)}: {_one_line(census.descriptions[c].text)}" for c in examples
    ]
    text = _RUBRIC.format(tag=_one_line(bucket.tag), definition=definition)
    return "\n".join([text, "It has looked like this:", *lines, ""]) if lines else text


def _one_line(text: str) -> str:
    return shorten(on_one_line(text), _LONGEST_LINE)


def _labels_for(bucket: Bucket, census: Census, labels: Mapping[str, Label]) -> Iterator[Label]:
    """Here "fail" means failing for this reason. A failure in no bucket may have any reason."""
    bucket_of = {case: each for each in census.buckets for case in each.members}
    unplaced = {c for c, label in labels.items() if label.label == "fail" and c not in bucket_of}
    # Without those, the rest would be a sample with too few failures.
    is_fair = not any(labels[case].random for case in unplaced)
    for case, label in labels.items():
        if case in unplaced:
            continue
        # Unsigned, since the grouping had a hand in it, and so that anybody can correct it.
        label = replace(label, author="", random=label.random and is_fair)
        if label.label == "fail" and bucket_of[case].key != bucket.key:
            why = f"It failed for another reason: {label.observation or bucket_of[case].tag}"
            label = replace(label, label="pass", observation=why, message=None)
        yield label
