"""A review of some logs: which conversation comes next, and turning failures into cases."""

import json
import threading
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from llmobs_tui.engine.core.case import Case, sample
from llmobs_tui.engine.core.conversation import Conversation, Message
from llmobs_tui.engine.core.errors import ExpectedError, InputError, RunFailed
from llmobs_tui.engine.core.files import read_text_file, write_atomically
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.label import CRITERION, Label, disputed, fingerprint
from llmobs_tui.engine.core.values import Json, counted, listed
from llmobs_tui.engine.data.labels import open_labels
from llmobs_tui.engine.data.logs import LogOptions, read_logs
from llmobs_tui.engine.jobs.labelling import Labeller
from llmobs_tui.engine.reports.review import Filter, Tally
from llmobs_tui.engine.reports.spool import Spool
from llmobs_tui.engine.store.labels import SUFFIX
from llmobs_tui.engine.store.reviews import ReviewRecord, save_review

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
        return Tally.of(self.labels.standing, self.spool, len(self.spool.ids))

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
            label = self.labels.standing.get(case)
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
            grades = {case: label.label for case, label in self.labels.standing.copy().items()}
            ids = [case for case in ids if grades.get(case, "unreviewed") == wanted.status]
        if wanted.members:
            ids = _among(ids, wanted.members)
        for facet, value in wanted.facets.items():
            ids = _among(ids, self.spool.having(facet, value))
        return _among(ids, self.spool.containing(wanted.words, is_wanted)) if wanted.words else ids

    def failures(self, ids: Iterable[str]) -> list[str]:
        standing = self.labels.standing
        return [case for case in ids if case in standing and standing[case].label == "fail"]

    def write_cases(self, ids: Iterable[str]) -> "WrittenCases":
        conversations = map(self.spool.conversation, ids)
        return write_cases(conversations, self.labels.standing, self.cases_path)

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
