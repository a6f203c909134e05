"""A review of some logs: their conversations, which one comes next, and what the labels say."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import AwareDatetime

from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.core.errors import ExpectedError, RunFailed
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.label import (
    disputed,
    percent,
    percent_interval,
)
from llmobs_tui.engine.core.outputs import check_output
from llmobs_tui.engine.core.values import Json, Record, counted, listed
from llmobs_tui.engine.data.labels import open_labels, without_labels
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.data.logs import LogOptions, read_logs
from llmobs_tui.engine.review.cases import (
    WrittenCases,
    cases_path,
    holds_cases,
    with_described_faults,
    write_cases,
)
from llmobs_tui.engine.review.labels import Labeller
from llmobs_tui.engine.review.rates import Rate, pass_rate
from llmobs_tui.engine.review.spool import ERROR, TOOL, Spool
from llmobs_tui.engine.store.folder import RunFolder, home_of, new_folder

Status: TypeAlias = Literal["unreviewed", "fail", "pass", "disputed"]

# Logs up to this size are read whole before anything is shown, so that every label is random.
_SMALL_BYTES = 10_000_000
_LONGEST_WAIT_SECONDS = 5.0  # a small file may unpack to a huge one
_FIRST_SHOWN = 50
_SECONDS_BEFORE_SCREEN = 1.0
_WHY_READ_WHOLE = (
    "The last span of a log can add to its first conversation, so all are read before one is "
    "shown. The file that `llmobs-tui import` makes of them opens at once."
)
_HISTORY = 1_000
_SUBFOLDER, _FILE = "reviews", "review.json"


@dataclass(frozen=True)
class Tally:
    conversations: int
    reviewed: int
    failed: int
    not_random: int
    unknown: list[str]  # ids that have a label, and are not among the conversations
    rate: Rate | None

    @classmethod
    def of(cls, file: LogLabels) -> "Tally":
        labels = file.current_labels
        return cls(
            conversations=len(file.known),
            reviewed=len(labels),
            failed=sum(label.label == "fail" for label in labels.values()),
            not_random=sum(not label.random for label in labels.values()),
            unknown=file.strays,
            rate=pass_rate(file.sample()),
        )

    @property
    def progress(self) -> str:
        return f"{self.reviewed:,} of {self.conversations:,} reviewed · {self.failed:,} fail"

    @property
    def short_rate(self) -> str:
        if (rate := self.rate) is None:
            return ""
        of = f" of {rate.n:,} random" if self.not_random else ""
        part = f" in only {rate.covers:,}" if rate.gap else ""
        return f"{percent(rate.rate)}{of} pass{part} ({percent_interval(rate.ci95)})"

    @property
    def rate_sentence(self) -> str:
        words = "There is no pass rate until a conversation is labelled in the random order."
        if rate := self.rate:
            low, high = map(percent, rate.ci95)
            words = (
                f"{percent(rate.rate)} pass (95% interval {low} to {high}), from "
                f"{counted(rate.n, 'random label')}. {rate.gap or f'It covers {rate.scope}.'}"
            )
            if rate.skipped:
                words += f" The interval allows for either label on the {rate.skipped:,} skipped."
        if self.not_random:
            words += f" Left out as not random: {counted(self.not_random, 'label')}."
        return words

    def to_json(self) -> dict[str, Json]:
        return {
            "conversations": self.conversations,
            "reviewed": self.reviewed,
            "passed": self.reviewed - self.failed,
            "failed": self.failed,
            "not_random": self.not_random,
            "unknown_labels": len(self.unknown),
            "pass_rate": self.rate and self.rate.to_json(),
        }


@dataclass(frozen=True)
class Filter:
    """A conversation must meet every part."""

    status: Status | None = None
    facets: Mapping[str, str] = field(default_factory=dict)
    words: str = ""
    bucket: str = ""  # its name
    members: frozenset[str] = frozenset()  # of that bucket
    sort_by: str = ""  # a facet, in place of the random order
    highest_first: bool = False

    def __bool__(self) -> bool:
        return self.status is not None or self.is_biased

    @property
    def is_biased(self) -> bool:
        """Whether it selects by content or outcome, so that its list is not a fair sample."""
        by_label = self.status not in (None, "unreviewed")
        return bool(by_label or self.facets or self.words or self.members or self.sort_by)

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
        if self.sort_by:
            end = "highest" if self.highest_first else "lowest"
            parts.append(f"by {self.sort_by.strip()}, {end} first")
        return ", ".join(parts)


class Review:
    """The logs and their labels. Large logs are read on a thread while labelling goes on."""

    def __init__(
        self,
        paths: Sequence[Path],
        options: LogOptions | None = None,
        *,
        author: str | None = None,
        seed: int = 0,
    ) -> None:
        """Reads the labels, but no conversation yet."""
        self.paths, self.options, self.seed = without_labels(paths), options or LogOptions(), seed
        self.name = listed([path.resolve().name for path in self.paths], 1)
        self.logs = read_logs(self.paths, self.options)
        self.labels = LogLabels(self.paths, self.options.labels, seed=seed)
        self.labeller = Labeller(self.labels, author)
        self.cases_path = cases_path(self.labels.path)
        self.spool = Spool()
        self.order: list[str] | None = None  # random, once the logs are read to their end
        self.failure: ExpectedError | None = None  # why reading ended early
        self._unread = self.logs.conversations()
        self._reader = threading.Thread(target=self._read_on_thread, daemon=True)
        self._has_enough, self._may_go_on = threading.Event(), threading.Event()
        self._give_way: Callable[[], object] = lambda: None
        self._is_closed = False

    @property
    def is_reading(self) -> bool:
        return self.order is None and self.failure is None

    @property
    def can_show(self) -> bool:
        return bool(self.spool.ids) and (self._has_enough.is_set() or not self.is_reading)

    def read(self, is_enough: Callable[[], bool] = lambda: False) -> None:
        """Goes on to the end of the logs, or until `is_enough`."""
        for conversation in self._unread:
            self.labels.add(conversation, self.logs.file)
            self.spool.add(conversation)
            if is_enough():
                self.labels.refresh()
                return
        self.labels.finish()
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
    def reading_progress(self) -> str:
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
        return Tally.of(self.labels)

    def problems(self) -> list[str]:
        """All that was left out, each as a sentence."""
        found = [f"Reading stopped early. {self.failure.message}"] if self.failure else []
        found += [f"Skipped {skip}" for skip in self.logs.skipped[:]]
        found += self.labels.problems
        return found if self.order is None else found + self.labels.warnings()

    def problem_counts(self) -> str:
        unknown = [] if self.order is None else self.labels.strays
        counts = {
            "skipped line": len(self.logs.skipped),
            "unread label line": len(self.labels.problems),
            "stray label": len(unknown),
            "unread part": sum(each.count for each in [*self.logs.unread.values()]),
        }
        found = ["reading stopped early"] if self.failure else []
        return ", ".join(found + [counted(n, noun) for noun, n in counts.items() if n])

    def disputed(self) -> list[str]:
        return disputed(self.labels.rows)

    def select(self, wanted: Filter, is_wanted: Callable[[], bool] = lambda: True) -> list[str]:
        """Unless sorted: in the random order, or while the logs are being read, in theirs."""
        ids = self.order or self.spool.ids[:]
        if wanted.status == "disputed":
            ids = _among(ids, set(self.disputed()))
        elif wanted.status:
            labels = self.labels.current_labels.copy()
            grades = {case: label.label for case, label in labels.items()}
            ids = [case for case in ids if grades.get(case, "unreviewed") == wanted.status]
        if wanted.members:
            ids = _among(ids, wanted.members)
        for facet, value in wanted.facets.items():
            ids = _among(ids, self.spool.having(facet, value))
        if wanted.words:
            ids = _among(ids, self.spool.containing(wanted.words, is_wanted))
        if not wanted.sort_by:
            return ids
        values = self.spool.column(wanted.sort_by)
        ranked = sorted(
            _among(ids, values), key=lambda case: _rank(values[case]), reverse=wanted.highest_first
        )
        return ranked + [case for case in ids if case not in values]

    def labelled(self, ids: Iterable[str], *, passes: bool = False) -> list[str]:
        """The failures among them, and with `passes` those too."""
        labels = self.labels.current_labels
        return [c for c in ids if c in labels and (passes or labels[c].label == "fail")]

    def check_cases_path(self) -> None:
        named = [self.options.labels] if self.options.labels else []
        check_output(self.cases_path, [*self.logs.files, *named], holds_cases)

    def write_cases(self, ids: Sequence[str]) -> WrittenCases:
        self.check_cases_path()
        labels = with_described_faults(self.labels, ids, Path.cwd())
        return write_cases(map(self.spool.conversation, ids), labels, self.cases_path)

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


def _rank(value: str) -> tuple[float, str]:
    """Numbers by their size, and then texts."""
    with suppress(ValueError):
        if math.isfinite(number := float(value)):
            return number, ""
    return math.inf, value


class Queue:
    """The list that a person works through, and the rule for which of their labels are random.

    The random order is a fair sample only as far as it is followed without a gap. So a label is
    random if its conversation is the next that the sample lacks, or lies before that one, and was
    not found by a search or opened before the order was known.
    """

    def __init__(self, review: Review) -> None:
        self._review = review
        self.rows: Sequence[str] = ()
        self.place = 0
        self.current: str | None = None  # None past the end, so that an extra key labels nothing
        self.filter = Filter()
        self.is_searching = False  # the rows are not yet those of the filter
        self.is_complete = False  # the rows were listed after the logs were read to their end
        self._opened_early: str | None = None
        self._skipped: set[str] = set()
        self._history: deque[str] = deque(maxlen=_HISTORY)

    @property
    def skipped(self) -> set[str]:
        """Drawn, and passed over without a label."""
        return {case for case in self._skipped if not self.is_in_sample(case)}

    def is_in_sample(self, case: str) -> bool:
        return (label := self._review.labels.current_labels.get(case)) is not None and label.random

    def is_random(self, case: str) -> bool:
        """Whether a label given to it now would count towards the pass rate."""
        order = self._review.order
        if not (order and self.is_complete) or self.filter.is_biased or case == self._opened_early:
            return False
        place = self._next_drawn()
        return place is None or case in order[: place + 1]

    def open(self, place: int | None) -> None:
        case = None if place is None else self.rows[place]
        if self.current not in (None, case):
            self._history.append(self.current)
        self.current, self._opened_early = case, None
        self.place = self.place if place is None else place

    def go_to(self, case: str) -> None:
        if case not in self.rows:
            self._list_all()
        self.open(self.rows.index(case))

    def step(self, by: int) -> None:
        """From past the end, either way returns to the last one that was open."""
        place = self.place + (by if self.current else 0)
        if 0 <= place < len(self.rows):
            self.open(place)

    def back(self) -> None:
        if self._history:
            self.current = None  # so that leaving it adds nothing to the history
            self.go_to(self._history.pop())

    def advance(self) -> None:
        """To the next one to label."""
        after = self.place + 1
        if self.filter.is_biased:
            self.open(after if after < len(self.rows) else None)
        elif self.is_complete and not self.filter:
            self.open(self._next_drawn())
        else:
            self.open(self._next_unlabelled(after))

    def skip(self) -> None:
        if self.current and self.is_random(self.current):
            self._skipped.add(self.current)
            self._review.labels.skip(self.current)
        self.advance()

    def clear_filter(self) -> None:
        self._list_all()
        self.open(self._next_drawn() if self.is_complete else self._next_unlabelled(0))

    def resume(self) -> None:
        """Returns to the random order. At its end, the skipped ones come up again."""
        if self._next_drawn() is None:
            self._skipped.clear()
        self.clear_filter()

    def begin_search(self, wanted: Filter) -> None:
        """`Review.select` may take long, so its rows come later, to `end_search`."""
        self.filter, self.is_searching = wanted, True
        self.is_complete = self._review.order is not None
        self.open(None)

    def end_search(self, rows: Sequence[str]) -> None:
        self.rows, self.place, self.is_searching = rows, 0, False
        self.open(0 if rows else None)

    def follow_reading(self) -> None:
        """Lists what has been read so far, and changes to the random order once there is one."""
        if self.is_complete or self.filter or not self._review.can_show:
            return
        if not self.rows:
            self.clear_filter()
            return
        self._list_all()
        if self.is_complete:
            self._opened_early = self.current

    def _list_all(self) -> None:
        order = self._review.order
        rows = self._review.spool.ids if order is None else order
        self.filter, self.is_searching, self.is_complete = Filter(), False, order is not None
        if rows is not self.rows:
            self.rows = rows
            self.place = rows.index(self.current) if self.current else 0

    def _next_drawn(self) -> int | None:
        """The place in the order of the first conversation that the sample still lacks.

        One that was labelled out of turn is asked about again. Passing over it would drain the
        sample of whatever was searched for, which is mostly failures.
        """
        for place, case in enumerate(self._review.order or ()):
            if not self.is_in_sample(case) and case not in self._skipped:
                return place
        return None

    def _next_unlabelled(self, start: int) -> int | None:
        rows, labels = self.rows, self._review.labels.current_labels
        return next((i for i in range(start, len(rows)) if rows[i] not in labels), None)


class ReviewRecord(Record):
    """What it takes to open a review again, with absolute paths. One for each file of labels."""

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
        # A damaged record loses nothing: the next review of its logs writes another.
        with suppress(OSError, ValueError):
            found[RunFolder(path.parent)] = ReviewRecord.model_validate_json(path.read_bytes())
    return found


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
        stray_labels=review.labels.strays if is_read else [],
    )
    # In a read-only folder, only the row in that list is lost.
    with suppress(OSError, ValueError):
        known = {each.label_file: folder for folder, each in list_reviews(start).items()}
        folder = known.get(record.label_file) or new_folder(start, _SUBFOLDER)
        write_atomically(folder.path / _FILE, record.model_dump_json(indent=2) + "\n")
        if is_read:
            review.labels.save(folder.path)


def review_progress(folder: RunFolder, record: ReviewRecord) -> tuple[str, str]:
    """In brief, and in a sentence. Of the logs as they were when it was last open."""
    labels = LogLabels(record.logs, record.labels)
    where = f"The labels are in {labels.path}"
    if labels.restore(folder.path):
        tally = Tally.of(labels)
        return tally.progress, f"{tally.rate_sentence} {where}"
    given = open_labels(record.logs, record.labels).current_labels
    grades = [label.label for case, label in given.items() if case not in record.stray_labels]
    return f"{len(grades):,} reviewed · {grades.count('fail'):,} fail", where


def reopen_review(record: ReviewRecord) -> Review:
    options = LogOptions(record.columns, record.messages, record.sheet, record.key, record.labels)
    return Review(record.logs, options, author=record.author, seed=record.seed)
