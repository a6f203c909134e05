"""The files that a review leads to: test cases from failures, and a rubric from a bucket."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from llmobs_tui.engine.core.buckets import Bucket, Census
from llmobs_tui.engine.core.case import Case, sample
from llmobs_tui.engine.core.conversation import Conversation, Message
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import read_text_file, write_atomically
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.label import CRITERION, Label
from llmobs_tui.engine.core.values import Json, counted, listed, on_one_line, shorten
from llmobs_tui.engine.data.labels import SUFFIX, labels_path
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView

_MOST_EXAMPLES = 3
_LONGEST_LINE = 600
_RUBRIC = """\
Look for one kind of failure, and for nothing else.

The failure is "{tag}": {definition}

Fail if it happens at any point. Pass if it does not, even where something else went wrong.
"""


@dataclass
class WrittenCases:
    path: Path
    written: list[str] = field(default_factory=list)
    unmarked: list[str] = field(default_factory=list)  # written, though no message was marked
    already_there: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @property
    def is_nothing(self) -> bool:
        return not (self.written or self.already_there)

    def __str__(self) -> str:
        asides = (
            (self.unmarked, "No message is marked, so cut before the last reply"),
            (self.already_there, "Already there, and left as they are"),
            (self.left_out, "Skipped, as a case needs a fail label, an observation and an input"),
        )
        first = f"Wrote {counted(len(self.written), 'case')} to {self.path}."
        return " ".join([first, *(f"{why}: {listed(ids, 3)}." for ids, why in asides if ids)])


def cases_path(labels: Path) -> Path:
    return labels.with_name(f"{labels.name.removesuffix(SUFFIX)}.cases.jsonl")


def case_of(conversation: Conversation, label: Label | None) -> Case | None:
    """What the app was given just before it went wrong, and what it must not do this time."""
    if label is None or label.label != "fail" or not label.observation:
        return None
    messages = conversation.messages
    before = messages[: _cut(messages, label.message)]
    return Case(conversation.id, before, CRITERION + label.observation) if before else None


def _cut(messages: list[Message], wrong: int | None) -> int:
    """Always before something that the app said, since that is all it can say differently."""
    roles = [message.get("role") for message in messages]
    replies = [place for place, role in enumerate(roles) if role == "assistant"]
    if wrong is None or wrong >= len(messages):
        # Before the last turn that was answered. A log often ends with the user's goodbye.
        turns = [place for place in replies if place and roles[place - 1] == "user"]
        return (turns or replies or [len(messages)])[-1]
    if roles[wrong] in ("tool", "function"):
        return max((place for place in replies if place < wrong), default=wrong)
    return next((place for place in replies if place >= wrong), len(messages))


def write_cases(
    conversations: Iterable[Conversation], labels: Mapping[str, Label], path: Path
) -> WrittenCases:
    """Adds to the file. The cases in it stay as they are, since a person may have edited them."""
    result = WrittenCases(path)
    text, known = _cases_in(path)
    lines = []
    for conversation in conversations:
        case = case_of(conversation, label := labels.get(conversation.id))
        if case is None or label is None:
            result.left_out.append(conversation.id)
        elif case.id in known:
            result.already_there.append(case.id)
        else:
            lines.append(_line(case.to_row()))
            result.written.append(case.id)
            if label.message is None or label.message >= len(conversation.messages):
                result.unmarked.append(case.id)
    if lines:
        _write(path, [text.rstrip("\n") + "\n", *lines] if text.strip() else lines)
    return result


def save_traces(ml_app: str, conversations: Iterable[Conversation]) -> Path:
    """As a new log in the current folder."""
    path = Path(f"{_file_stem(ml_app, 80) or 'traces'}-{datetime.now():%Y%m%d-%H%M%S}.jsonl")
    _write(path, [_line(each.to_row()) for each in conversations])
    return path


def _cases_in(path: Path) -> tuple[str, set[str]]:
    refusal = f"{path} is not a JSONL file of cases. Name another file."
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        raise InputError(refusal)
    try:
        if (text := read_text_file(path) if path.exists() else "") is None:
            raise InputError(refusal)
        lines = text.removeprefix("\ufeff").split("\n")
        rows = [parse_json(line) for line in lines if line.strip()]
    except (ValueError, OSError):
        raise InputError(refusal) from None
    if not all(isinstance(row, dict) and "input" in row and "output" not in row for row in rows):
        raise InputError(refusal)
    return text, {str(row.get("id")) for row in rows}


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
    logs, labels = view.state.settings.logs, {}
    if logs and (one_pass := pass_of(view.state, view.state.censuses[-1])):
        labels = OutputLabels(view).on(one_pass)
    rows = [_line(label.to_row()) for label in _labels_for(bucket, census, labels)]
    _write(path, [_text(bucket, census, labels)])
    wrote = f"Wrote {path}. Read it, since a model's words may be in it."
    if not logs:
        return f'{wrote} Then name it as `rubric = "{path.name}"` in a config.'
    # Also with no rows, so that `judge` never takes the logs' labels for this failure's.
    _write(labels_path(path), rows)
    command = shlex.join(["llmobs-tui", "judge", *logs, "--rubric", str(path)])
    return f"{wrote} Beside it: {counted(len(rows), 'label')}. Check it with: {command}"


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
        label = replace(label, author="", random=label.random and is_fair)
        if label.label == "fail" and bucket_of[case].key != bucket.key:
            why = f"It failed for another reason: {label.observation or bucket_of[case].tag}"
            label = replace(label, label="pass", observation=why, message=None)
        yield label


def _line(row: Json) -> str:
    return json.dumps(row, ensure_ascii=False) + "\n"


def _write(path: Path, lines: list[str]) -> None:
    try:
        write_atomically(path, lines)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def _file_stem(name: str, limit: int) -> str:
    return re.sub(r"[^\w-]+", "-", name).strip("-")[:limit]
