"""A review of some logs: which conversation comes next, and turning failures into cases."""

import json
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic import AwareDatetime

from llmobs_tui.engine.core.case import Case, sample
from llmobs_tui.engine.core.conversation import Conversation, Message
from llmobs_tui.engine.core.errors import ExpectedError, InputError, RunFailed
from llmobs_tui.engine.core.files import read_text_file, write_atomically
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.label import (
    CRITERION,
    Label,
    PassRate,
    disputed,
    fingerprint,
    pass_rate,
    percent,
)
from llmobs_tui.engine.core.steps import steps_of, users_words
from llmobs_tui.engine.core.values import Json, Record, as_text, counted, listed, shorten, storable
from llmobs_tui.engine.data.labels import open_labels
from llmobs_tui.engine.data.logs import LogOptions, read_logs
from llmobs_tui.engine.review.labels import Labeller
from llmobs_tui.engine.store.folder import RunFolder, home_of, new_folder
from llmobs_tui.engine.store.labels import SUFFIX

# Facets are what a filter picks by. No metadata column can have these names.
ERROR, TOOL = "\nerror", "\ntool"
_MOST_FACETS = 200  # of one conversation's metadata
_LONGEST_VALUE = 200
_SCANNED_AT_ONCE = 100
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE bodies (number INTEGER PRIMARY KEY, json BLOB);
CREATE TABLE previews (number INTEGER PRIMARY KEY, words TEXT, has_error INTEGER, score REAL);
CREATE TABLE facets (name TEXT, number INTEGER, value TEXT, PRIMARY KEY (name, number, value))
    WITHOUT ROWID;
"""


class Preview(NamedTuple):
    words: str
    has_error: bool
    score: float | None


class Spool:
    """One thread may add while others read. Only the ids are held in memory."""

    def __init__(self) -> None:
        # With no name, SQLite uses a private temporary file, which not even a kill leaves behind.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._lock = threading.Lock()
        self._numbers: dict[str, int] = {}
        self.ids: list[str] = []  # in the order of the logs
        self.facets: dict[str, None] = {}

    def __contains__(self, case: object) -> bool:
        return case in self._numbers

    def add(self, conversation: Conversation) -> None:
        steps, number = steps_of(conversation), len(self.ids)
        has_error = conversation.error is not None or any(step.is_error for step in steps)
        facets = [(TOOL, step.tool) for step in steps if step.tool]
        if has_error:
            facets.append((ERROR, ""))
        if conversation.score is not None:
            facets.append(("score", f"{conversation.score:g}"))
        facets += islice(_columns(conversation.metadata), _MOST_FACETS)
        body = [getattr(conversation, field.name) for field in fields(Conversation)]
        data = json.dumps(body, ensure_ascii=False).encode("utf-8", "replace")
        preview = (number, storable(users_words(steps)), has_error, conversation.score)
        rows = [(name, number, storable(shorten(value, _LONGEST_VALUE))) for name, value in facets]
        try:
            with self._lock:
                self._database.execute("INSERT INTO bodies VALUES (?, ?)", (number, data))
                self._database.execute("INSERT INTO previews VALUES (?, ?, ?, ?)", preview)
                self._database.executemany("INSERT OR IGNORE INTO facets VALUES (?, ?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise RunFailed(
                f"The conversations cannot be kept in a temporary file: {error}. "
                "Set TMPDIR to a folder with as much room as the logs take."
            ) from None
        self.facets |= dict.fromkeys(name for name, _ in facets)
        self._numbers[conversation.id] = number
        self.ids.append(conversation.id)

    def conversation(self, case: str) -> Conversation:
        [(data,)] = self._ask("SELECT json FROM bodies WHERE number = ?", self._numbers[case])
        return Conversation(*json.loads(data))

    def preview(self, case: str) -> Preview:
        query = "SELECT words, has_error, score FROM previews WHERE number = ?"
        [(words, has_error, score)] = self._ask(query, self._numbers[case])
        return Preview(words, bool(has_error), score)

    def values(self, facet: str, most: int) -> list[tuple[str, int]]:
        """The commonest first, each with how many conversations have it."""
        query = "SELECT value, count(*) FROM facets WHERE name = ? GROUP BY 1 ORDER BY 2 DESC, 1"
        return self._ask(f"{query} LIMIT ?", facet, most)

    def having(self, facet: str, value: str) -> set[str]:
        query = "SELECT number FROM facets WHERE name = ? AND value = ? AND number < ?"
        return {self.ids[number] for (number,) in self._ask(query, facet, value, len(self.ids))}

    def containing(self, words: str, is_wanted: Callable[[], bool] = lambda: True) -> set[str]:
        """Those with the words in a message, a tool call, the id, the outcome or the metadata.

        System prompts count only if nothing else has the words, as all conversations share them.
        """
        # Stored JSON may escape the rest, but a run of letters and digits stands there as it is.
        clue = max(re.findall("[a-z0-9]+", words.lower()), key=len, default="").encode()
        found, in_prompts, count = set(), set(), len(self.ids)
        for start in range(0, count, _SCANNED_AT_ONCE):
            if not is_wanted():
                break
            query = "SELECT json FROM bodies WHERE number >= ? AND number < ?"
            for (data,) in self._ask(query, start, min(start + _SCANNED_AT_ONCE, count)):
                if clue not in data.lower():
                    continue
                each = Conversation(*json.loads(data))
                kinds = {step.kind for step in steps_of(each) if step.has(words)}
                if kinds - {"system"} or _is_about(each, words):
                    found.add(each.id)
                elif kinds:
                    in_prompts.add(each.id)
        return found or in_prompts

    def _ask(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, values).fetchall()


def _is_about(conversation: Conversation, words: str) -> bool:
    about: Sequence[Json] = (
        conversation.id,
        conversation.error,
        conversation.reason,
        conversation.expected,
        *(value for _, value in _columns(conversation.metadata)),
    )
    return any(words.lower() in as_text(each).lower() for each in about if each is not None)


def _columns(metadata: dict[str, Json], above: str = "") -> Iterator[tuple[str, str]]:
    """Nested fields have dotted names, and each item of a list, such as a tag, is a value."""
    for name, value in metadata.items():
        name = above + storable(name).replace("\n", " ")
        if isinstance(value, dict):
            yield from _columns(value, f"{name}.")
        elif value is not None:
            yield from ((name, as_text(v)) for v in (value if isinstance(value, list) else [value]))


Status: TypeAlias = Literal["unreviewed", "fail", "pass", "disputed"]


@dataclass(frozen=True)
class Tally:
    conversations: int
    reviewed: int
    failed: int
    not_random: int
    unknown: list[str]  # ids that have a label, and are not among the conversations
    rate: PassRate | None

    @classmethod
    def of(cls, standing: Mapping[str, Label], known: Container[str], count: int) -> "Tally":
        labels = [label for case, label in standing.items() if case in known]
        return cls(
            conversations=count,
            reviewed=len(labels),
            failed=sum(label.label == "fail" for label in labels),
            not_random=sum(not label.random for label in labels),
            unknown=[case for case in standing if case not in known],
            rate=pass_rate(labels),
        )

    @property
    def progress(self) -> str:
        return f"{self.reviewed:,} of {self.conversations:,} reviewed · {self.failed:,} fail"

    @property
    def rate_in_brief(self) -> str:
        if (rate := self.rate) is None:
            return ""
        low, high = map(percent, rate.ci95)
        of = f" of {rate.n:,} random" if self.not_random else ""
        return f"{percent(rate.rate)}{of} pass (95%: {low[:-1]}–{high})"

    @property
    def rate_in_words(self) -> str:
        words = "There is no pass rate until a conversation is labelled in the random order."
        if rate := self.rate:
            low, high = map(percent, rate.ci95)
            words = (
                f"{percent(rate.rate)} pass (95% interval {low} to {high}), from "
                f"{counted(rate.n, 'random label')}."
            )
        if self.not_random:
            words += f" Left out as not random: {counted(self.not_random, 'label')}."
        return words

    @property
    def unknown_in_words(self) -> str:
        if not self.unknown:
            return ""
        return (
            f"Left out, as their ids are not in the logs: {counted(len(self.unknown), 'label')} "
            f"({listed(self.unknown)})."
        )

    def to_json(self) -> dict[str, Json]:
        rate = self.rate and {"rate": self.rate.rate, "n": self.rate.n, "ci95": self.rate.ci95}
        return {
            "conversations": self.conversations,
            "reviewed": self.reviewed,
            "passed": self.reviewed - self.failed,
            "failed": self.failed,
            "not_random": self.not_random,
            "unknown_labels": len(self.unknown),
            "pass_rate": rate,
        }


@dataclass(frozen=True)
class Filter:
    """A conversation must meet every part."""

    status: Status | None = None
    facets: Mapping[str, str] = field(default_factory=dict)
    words: str = ""
    bucket: str = ""  # its name
    members: frozenset[str] = frozenset()  # of that bucket

    def __bool__(self) -> bool:
        return self.status is not None or self.picks

    @property
    def picks(self) -> bool:
        """Whether it goes by what happened, so that what it shows is no fair sample."""
        by_label = self.status not in (None, "unreviewed")
        return bool(by_label or self.facets or self.words or self.members)

    def __str__(self) -> str:
        parts: list[str] = [self.status] if self.status else []
        if self.members:
            parts.append(f"the bucket {self.bucket}")
        for name, value in self.facets.items():
            parts.append(
                {ERROR: "with an error", TOOL: f"calls {value}"}.get(name, f"{name} = {value}")
            )
        if self.words:
            parts.append(f'"{self.words}"')
        return ", ".join(parts)


_SUBFOLDER, _FILE = "reviews", "review.json"


class ReviewRecord(Record):
    """Paths are absolute. The columns, `messages`, `sheet` and `key` are as its flags gave them."""

    time: AwareDatetime  # when it was last open
    logs: list[Path]
    label_file: Path
    labels: Path | None = None  # as named by a flag
    columns: dict[str, str] = {}
    messages: str | None = None
    sheet: str | None = None
    key: str | None = None
    author: str | None = None
    seed: int = 0
    conversations: int | None = None  # None until the logs have been read to their end
    stray_labels: list[str] = []  # ids that have a label, and are not in the logs


def list_reviews(start: Path) -> dict[RunFolder, ReviewRecord]:
    found = {}
    for path in (home_of(start) / _SUBFOLDER).glob(f"*/{_FILE}"):
        # One that is damaged has lost nothing: the next review of its logs writes another.
        with suppress(OSError, ValueError):
            found[RunFolder(path.parent)] = ReviewRecord.model_validate_json(path.read_bytes())
    return found


def save_review(start: Path, record: ReviewRecord) -> None:
    """There is one for each file of labels."""
    known = list_reviews(start).items()
    folder = next((folder for folder, each in known if each.label_file == record.label_file), None)
    path = (folder or new_folder(start, _SUBFOLDER)).path / _FILE
    write_atomically(path, record.model_dump_json(indent=2) + "\n")


# Logs up to this size are read whole before anything is shown, so that every label is random.
_SMALL_BYTES = 10_000_000
_LONGEST_WAIT_SECONDS = 5.0  # a small file may unpack to a huge one
_FIRST_SHOWN = 50
_SECONDS_BEFORE_SCREEN = 1.0
_WHY_READ_WHOLE = (
    "The last span of a log can add to its first conversation, so all are read before one is "
    "shown. The file that `llmobs-tui import` makes of them opens at once."
)


class Review:
    """The random order is a fair sample only as far as it is followed without a gap.

    So a label is random if its conversation is `next_drawn`, or lies before it.
    """

    def __init__(
        self, paths: Sequence[Path], options: LogOptions, author: str | None, seed: int
    ) -> None:
        self.paths, self.options, self.seed = paths, options, seed
        self.name = listed([path.resolve().name for path in paths], 1)
        self.logs = read_logs(paths, options)
        self.labels = open_labels(paths, options.labels)
        self.labeller = Labeller(self.labels, author, self._fingerprint)
        self.cases_path = self.path_beside_labels("cases.jsonl")
        self.spool = Spool()
        self.order: list[str] | None = None  # random, once the logs are wholly read
        self.failure: ExpectedError | None = None  # why reading ended early
        self.skipped: set[str] = set()  # drawn, and passed over without a label
        self._unread = self.logs.conversations()
        self._reader = threading.Thread(target=self._read_on_thread, daemon=True)
        self._has_enough, self._may_go_on = threading.Event(), threading.Event()
        self._give_way: Callable[[], object] = lambda: None
        self._is_closed = False

    @classmethod
    def of_logs(
        cls,
        paths: Sequence[Path],
        options: LogOptions | None = None,
        *,
        labels: Path | None = None,
        author: str | None = None,
        seed: int = 0,
    ) -> "Review":
        """Reads the labels, but no conversation yet."""
        options = options or LogOptions()
        return cls(paths, replace(options, labels=labels or options.labels), author, seed)

    def path_beside_labels(self, ending: str) -> Path:
        path = self.labels.path
        return path.with_name(f"{path.name.removesuffix(SUFFIX)}.{ending}")

    @property
    def is_reading(self) -> bool:
        return self.order is None and self.failure is None

    @property
    def can_show(self) -> bool:
        return bool(self.spool.ids) and (self._has_enough.is_set() or not self.is_reading)

    def read(self, is_enough: Callable[[], bool] = lambda: False) -> None:
        """Goes on to the end of the logs, or until `is_enough`."""
        for conversation in self._unread:
            self.spool.add(conversation)
            if is_enough():
                return
        self.order = sample(self.spool.ids, len(self.spool.ids), self.seed)

    def start(self) -> None:
        """Reads for a moment, so that a file that is no log is refused before a screen opens."""
        self._reader.start()
        self._has_enough.wait(_SECONDS_BEFORE_SCREEN)
        if self.failure and not self.can_show:
            raise self.failure

    def read_in_background(self, give_way: Callable[[], object]) -> None:
        """Once there is enough to show, `give_way` is called after each conversation."""
        self._give_way = give_way
        self._may_go_on.set()
        if self.is_reading and self._reader.ident is None:
            self._reader.start()

    @property
    def reading_in_words(self) -> str:
        """For the time before there is anything to show."""
        logs, count = self.logs, len(self.logs.files)
        if self.spool.ids:
            return f"Reading the logs: {counted(len(self.spool.ids), 'conversation')} so far."
        if logs.files_read == count:
            return f"Joining {counted(logs.records_read, 'record')} into conversations…"
        file = f", in file {logs.files_read + 1:,} of {count:,}" if count > 1 else ""
        progress = f"Reading the logs: {counted(logs.records_read, 'record')} so far{file}."
        return f"{progress}\n\n{_WHY_READ_WHOLE}" if logs.records_read else progress

    def close(self) -> None:
        self._is_closed = True

    def tally(self) -> Tally:
        return Tally.of(self.labels.current_labels, self.spool, len(self.spool.ids))

    def problems(self) -> list[str]:
        """All that was left out, each as a sentence."""
        found = [f"Reading stopped early. {self.failure.message}"] if self.failure else []
        found += [f"Skipped {skip}" for skip in self.logs.skipped[:]]
        found += self.labels.problems
        if self.order is not None and (unknown := self.tally().unknown_in_words):
            found.append(unknown)
        return found

    def problems_in_brief(self) -> str:
        unknown = [] if self.order is None else self.tally().unknown
        counts = {
            "skipped line": len(self.logs.skipped),
            "unread label line": len(self.labels.problems),
            "stray label": len(unknown),
        }
        found = ["reading stopped early"] if self.failure else []
        return ", ".join(found + [counted(n, noun) for noun, n in counts.items() if n])

    def next_drawn(self) -> int | None:
        """The place in the order of the first conversation that the sample still lacks.

        One that was labelled out of turn is asked about again. To pass over it would drain the
        sample of whatever was searched for, which is mostly failures.
        """
        for place, case in enumerate(self.order or ()):
            label = self.labels.current_labels.get(case)
            if not (label and label.random) and case not in self.skipped:
                return place
        return None

    def is_drawn(self, case: str) -> bool:
        if self.order is None:
            return False
        place = self.next_drawn()
        return place is None or case in self.order[: place + 1]

    def select(self, wanted: Filter, is_wanted: Callable[[], bool] = lambda: True) -> list[str]:
        """In the random order, or while the logs are being read, in theirs."""
        ids = self.order or self.spool.ids[:]
        if wanted.status == "disputed":
            ids = _among(ids, set(disputed(self.labels.rows)))
        elif wanted.status:
            grades = {
                case: label.label for case, label in self.labels.current_labels.copy().items()
            }
            ids = [case for case in ids if grades.get(case, "unreviewed") == wanted.status]
        if wanted.members:
            ids = _among(ids, wanted.members)
        for facet, value in wanted.facets.items():
            ids = _among(ids, self.spool.having(facet, value))
        return _among(ids, self.spool.containing(wanted.words, is_wanted)) if wanted.words else ids

    def failures(self, ids: Iterable[str]) -> list[str]:
        standing = self.labels.current_labels
        return [case for case in ids if case in standing and standing[case].label == "fail"]

    def write_cases(self, ids: Iterable[str]) -> "WrittenCases":
        conversations = map(self.spool.conversation, ids)
        return write_cases(conversations, self.labels.current_labels, self.cases_path)

    def _fingerprint(self, case: str) -> str:
        return fingerprint(self.spool.conversation(case)) if case in self.spool else ""

    def _read_on_thread(self) -> None:
        def is_closed() -> bool:
            self._give_way()
            return self._is_closed

        try:
            size = sum(file.stat().st_size for file in self.logs.files if file.exists())
            deadline = time.monotonic() + (_LONGEST_WAIT_SECONDS if size <= _SMALL_BYTES else 0)
            self.read(lambda: len(self.spool.ids) >= _FIRST_SHOWN and time.monotonic() > deadline)
            if self.is_reading:
                self._has_enough.set()
                self._may_go_on.wait()  # or it would slow the opening of the screen
                self.read(is_closed)
        except ExpectedError as error:
            self.failure = error
        except OSError as error:
            self.failure = RunFailed(str(error))
        finally:
            self._has_enough.set()


def _among(ids: list[str], chosen: Container[str]) -> list[str]:
    return [case for case in ids if case in chosen]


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
            (self.left_out, "Left out, for want of a failure with an observation and an input"),
        )
        first = f"Wrote {counted(len(self.written), 'case')} to {self.path}."
        return " ".join([first, *(f"{why}: {listed(ids, 3)}." for ids, why in asides if ids)])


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


def save_as_log(conversations: Iterable[Conversation], path: Path) -> None:
    _write(path, [_line(each.to_row()) for each in conversations])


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


def _line(row: Json) -> str:
    return json.dumps(row, ensure_ascii=False) + "\n"


def _write(path: Path, lines: list[str]) -> None:
    try:
        write_atomically(path, lines)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def remember_review(review: Review, start: Path) -> None:
    """For the list of runs around `start`. A review with no label leaves nothing behind."""
    if not review.labels.rows:
        return
    options, is_read = review.options, review.order is not None
    record = ReviewRecord(
        time=datetime.now(UTC),
        logs=[path.absolute() for path in review.paths],
        label_file=review.labels.path.resolve(),
        labels=options.labels and options.labels.absolute(),
        columns=dict(options.columns),
        messages=options.messages,
        sheet=options.sheet,
        key=options.key,
        author=review.labeller.author,
        seed=review.seed,
        conversations=len(review.spool.ids) if is_read else None,
        stray_labels=review.tally().unknown if is_read else [],
    )
    # A read-only folder costs a row of that list, and no label.
    with suppress(OSError, ValueError):
        save_review(start, record)


def reopen_review(record: ReviewRecord) -> Review:
    options = LogOptions(record.columns, record.messages, record.sheet, record.key)
    return Review.of_logs(
        record.logs, options, labels=record.labels, author=record.author, seed=record.seed
    )
