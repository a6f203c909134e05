"""The files that a review leads to: traces as a log, and a rubric from a bucket."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from llmobs_tui.engine.core.buckets import Bucket, Census
from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.outputs import check_output
from llmobs_tui.engine.core.values import Json, counted, on_one_line, shorten
from llmobs_tui.engine.data.labels import labels_path
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.review.cases import write_lines
from llmobs_tui.engine.review.judge import EVALUATION
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.store.view import RunView

_MOST_EXAMPLES = 3
_LONGEST_LINE = 600
_RUBRIC = """\
Look for one kind of failure, and for nothing else.

The failure is "{tag}": {definition}

Fail if it happens at any point. Pass if it does not, even where something else went wrong.
"""


def save_traces(ml_app: str, conversations: Iterable[Conversation]) -> Path:
    """As a new log in the current folder."""
    path = Path(f"{_file_stem(ml_app, 80) or 'traces'}-{datetime.now():%Y%m%d-%H%M%S}.jsonl")
    check_output(path)
    write_lines(path, [_line(each.to_row()) for each in conversations])
    return path


def rubric_path(bucket: Bucket, folder: Path) -> Path:
    """A name to offer, which no file has yet."""
    stem = _file_stem(bucket.tag, 60) or "failure"
    path, number = folder / f"{stem}.rubric.md", 1
    while path.exists() or labels_path(path).exists():
        number += 1
        path = folder / f"{stem}-{number}.rubric.md"
    return path


def draft_rubric(view: RunView, key: str, path: Path) -> str:
    """For a bucket of the latest census. Calls no model, replaces no file, and says what next."""
    census = view.census()
    bucket = next((each for each in census.buckets if each.key == key), None) if census else None
    if census is None or bucket is None or not bucket.members:
        raise InputError("That bucket has no failures to draft a rubric from.")
    for taken in filter(Path.exists, (path, labels_path(path))):
        raise InputError(f"{taken} already exists. Name a new file.")
    check_output(path)
    logs, labels, rows = view.state.settings.logs, {}, []
    if logs and isinstance(file := OutputLabels(view).file, LogLabels):
        labels = _from_scores(view) | file.current_labels
        rows = [_line(each.to_row()) for each in file.portable(_labels_for(bucket, census, labels))]
    write_lines(path, [_text(bucket, census, labels)])
    wrote = f"Wrote {path}. Read it, since a model's words may be in it."
    if not logs:
        return f'{wrote} Then name it as `rubric = "{path.name}"` in a config.'
    # Also with no rows, so that `judge` never takes the logs' labels for this failure's.
    write_lines(labels_path(path), rows)
    command = shlex.join(["llmobs-tui", "judge", *logs, "--rubric", str(path)])
    return f"{wrote} Beside it: {counted(len(rows), 'label')}. Check it with: {command}"


def _from_scores(view: RunView) -> dict[str, Label]:
    """The logs' own scores serve as labels. A judge's do not, since it is what they would check."""
    state = view.state
    scores = {} if state.created.judged else state.evaluations[EVALUATION].passes[0].scores()
    is_fair = len(scores) == state.created.val_count
    return {
        case: Label(case, "fail" if state.objective.fails(score) else "pass", random=is_fair)
        for case, score in scores.items()
    }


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
        # Unsigned, since the grouping helped to decide it, and so that anybody can correct it.
        label = replace(label, author="", random=label.random and is_fair, named=True)
        if label.label == "fail" and bucket_of[case].key != bucket.key:
            why = f"It failed for another reason: {label.observation or bucket_of[case].tag}"
            label = replace(label, label="pass", observation=why, message=None)
        yield label


def _line(row: Json) -> str:
    return json.dumps(row, ensure_ascii=False) + "\n"


def _file_stem(name: str, limit: int) -> str:
    return re.sub(r"[^\w-]+", "-", name).strip("-")[:limit]
