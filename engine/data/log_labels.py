"""The labels of logs, wherever they lie beside them, each on the conversation that was seen.

An id is not enough to go by: logs are renamed, rotated and rewritten, and ids are used again.
"""

import json
import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from heapq import merge
from pathlib import Path
from typing import NamedTuple

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.label import (
    Label,
    by_author,
    current_labels,
    fingerprint,
    how_much_was_seen,
    settle,
)
from llmobs_tui.engine.core.values import counted, listed
from llmobs_tui.engine.data.ids import logged_id, without_suffix
from llmobs_tui.engine.data.labels import (
    SUFFIX,
    LabelFile,
    Labels,
    labels_path,
    open_labels,
    without_labels,
)
from llmobs_tui.engine.data.pools import (
    KEY_LENGTH,
    Pools,
    Sample,
    Strata,
    is_like_the_rest,
    likely_stretch,
)

INDEX = "seen.json"  # in a folder that holds conversations, what ties labels to them
_RUBRICS = (".md", ".markdown", ".txt")  # whose labels are of one kind of failure
_GUESSED = "?"  # with a file's number, the pool of its rows that name none
_TOGETHER_NS = 200_000_000  # a checkout writes logs and labels in any order


class Known(NamedTuple):
    """What is kept of a conversation."""

    id: str
    logged_id: str
    seen: str
    key: str  # in pools
    file: str  # the absolute path of its log, if known
    also: Sequence[str] = ()  # other fingerprints of all of it that labels have
    starts: Sequence[str] = ()  # and those of it before it went on


class Saved(NamedTuple):
    conversations: list[Known]
    changed_at: int = 0  # when the logs last had
    is_whole: bool = True


@dataclass
class _Source:
    file: LabelFile
    # The log or folder that it is named after. Blank where it was named, and so is of all the
    # logs. None for a file that only lies near them, whose rows must say what was seen.
    of: str | None
    rows: list[Label] = field(default_factory=list)


class LogLabels(Labels):
    """`add` each conversation, then `finish`. Its rows have the ids that those have now.

    One thread may add while another labels.
    """

    def __init__(
        self, logs: Sequence[Path], named: Path | LabelFile | None = None, *, seed: int = 0
    ) -> None:
        """Raises `InputError` where the logs' own labels cannot be read."""
        logs, self._seed = without_labels(logs), seed
        self._is_named = named is not None
        self._table = named if isinstance(named, Path) else None
        if named is None:
            self._sources = _sources(logs)
        else:
            file = named if isinstance(named, LabelFile) else open_labels(logs, named)
            self._sources = [_Source(file, "")]
        self.path = self._sources[0].file.path
        self.known: dict[str, Known] = {}
        self._by_logged_id: dict[str, list[Known]] = {}
        self._logs_changed_at, self._files = 0, set[str]()
        self._pools, self._lock = Pools(), threading.RLock()
        self._twins: Counter[str] = Counter()
        self._is_whole = False
        self._drawn_from = ""
        self._skipped: list[str] = []  # keys, until the next label
        self._by_key: dict[str, str] = {}
        self._strata: tuple[object, Strata] | None = None
        self._guesses: dict[str, tuple[object, str]] = {}
        self._read_rows()
        self._match()

    @property
    def are_any(self) -> bool:
        """Whether there is a label that a conversation might turn out to have."""
        return bool(self._seen_under)

    def add(self, conversation: Conversation, file: Path | None = None) -> None:
        """`file` is the log that it was read from."""
        name, seen, where = logged_id(conversation), fingerprint(conversation), _absolute(file)
        if where and where not in self._files:
            self._files.add(where)
            self._logs_changed_at = max(self._logs_changed_at, _changed_at(Path(where)))
        others = self._seen_under.get(name, set()) - {seen}
        parts = {each: how_much_was_seen(conversation, each) for each in others}
        also, starts = ([k for k, v in parts.items() if v == part] for part in ("all", "start"))
        key = _key(f"{name} {seen}")
        self._twins[key] += 1
        if self._twins[key] > 1:  # the same words under the same id, at another time
            key = _key(f"{key} {self._twins[key]}")
        self._remember(Known(conversation.id, name, seen, key, where, also or (), starts or ()))

    def finish(self) -> None:
        self._is_whole = True
        self.refresh()

    def save(self, folder: Path) -> None:
        """For `restore`, since a folder outlasts the logs as they were."""
        saved = Saved([*self.known.copy().values()], self._logs_changed_at, self._is_whole)
        write_atomically(folder / INDEX, json.dumps(saved._asdict()))

    def restore(self, folder: Path) -> bool:
        """In place of `add` and `finish`. False where nothing was saved."""
        if not (saved := saved_in(folder)).conversations:
            return False
        for each in saved.conversations:
            self._remember(each)
        self._logs_changed_at, self._is_whole = saved.changed_at, saved.is_whole
        self.refresh()
        return True

    def refresh(self) -> bool:
        with self._lock:
            if is_written := sum(map(_refreshed, self._sources)) > 0:
                self._read_rows()
            if is_changed := is_written or self._is_stale:
                self._match()
            return is_changed

    def append(self, label: Label) -> None:
        """Ties it to what its conversation holds now, and puts it beside that one's log."""
        with self._lock:
            self.refresh()
            known = self.known[label.id]
            number, source = next(
                (each for each in enumerate(self._sources) if _is_of(each[1], known.file)),
                (0, self._sources[0]),
            )
            # So that what is appended to the logs later is known to be new.
            earlier = self._settled(f"{_GUESSED}{number}")
            label = replace(self._standalone(label), named=self._is_named, earlier_pool=earlier)
            label = replace(label, skipped=" ".join([*label.skipped.split(), *self._skipped]))
            near = (each.file for each in self._sources if _are_near(each.file, source.file))
            source.file.append(self._with_pools(label, _definitions_in(near)))
            self._skipped.clear()
            self._read_rows()
            self._match()

    def draw(self) -> str:
        if self._is_whole and not self._drawn_from:
            keys = [each.key for each in self.known.values()]
            self._drawn_from = self._pools.define(keys, self._seed)
        return self._drawn_from

    def skip(self, case: str) -> None:
        """It was drawn, and passed over. The next label stores that."""
        self._skipped.append(self.known[case].key)

    def passes(self) -> dict[str, bool]:
        """By id, for each conversation that has a label."""
        self.refresh()
        return {case: label.label == "pass" for case, label in self.current_labels.items()}

    def sample(self, verdicts: Mapping[str, bool] | None = None) -> Sample:
        """The random labels, by what they can speak for. Empty until the logs are read whole.

        A judge's `verdicts` can show that typed labels at one end of a log speak for all of it.
        """
        with self._lock:
            if not self._is_whole:
                return Sample([], {}, len(self.known))
            names = [*dict.fromkeys(self._settled(pool, verdicts) for pool in self._pools_used)]
            if self._strata is None or self._strata[0] != names:
                keys = {case: each.key for case, each in self.known.items()}
                self._strata = names, self._pools.strata(names, keys)
            drawn = {case: each for case, each in self.current_labels.items() if each.random}
            keys_skipped = {key for row in self.rows for key in row.skipped.split()}
            skipped = {self._by_key[key] for key in keys_skipped & self._by_key.keys()}
            return replace(self._strata[1].sample(drawn), skipped=skipped - drawn.keys())

    def portable(self, labels: Iterable[Label], beside: Iterable[LabelFile] = ()) -> list[Label]:
        """As rows for another file, which say themselves what was seen and drawn from."""
        defined = _definitions_in(beside)
        return [self._with_pools(self._standalone(each), defined) for each in labels]

    def carry_to(self, log: Path) -> int:
        """Copies them beside a log of the same conversations. Returns how many have a label."""
        self.finish()
        if self.rows:
            file = LabelFile(labels_path(log))
            file.append(*self.portable(self._news_to(file.rows), [file]))
        return len(self.current_labels)

    def take_in(self, other: LabelFile) -> tuple[int, int, list[str]]:
        """Somebody else's labels. Returns how many are new and known, and the ids of strays."""
        theirs = LogLabels([], other)
        for each in self.known.values():
            theirs._remember(each)
        theirs.finish()
        new = theirs._news_to(map(self._standalone, self.rows))
        for row in theirs.portable(new):
            self._pools.read(row.pools)
            self.append(replace(row, pools=""))
        return len(new), len(theirs.rows) - len(new), theirs.strays

    def warnings(self) -> list[str]:
        """Of the labels that are left out, once the logs are read whole."""
        changed = [name for name in self.strays if without_suffix(name) in self._by_logged_id]
        gone = sorted(set(self.strays) - set(changed))
        shared = [name for name in changed if self._is_in_several_logs(name)]
        changed = [name for name in changed if name not in shared]
        causes = {
            "several logs have their ids (label each log beside it)": shared,
            "their ids are not in the logs": gone,
            "their conversations now read otherwise, or have gone on": changed,
        }
        found = [
            f"Left out, as {why}: {counted(len(ids), 'label')} ({listed(ids)})."
            for why, ids in causes.items()
            if ids
        ]
        for source in (each for each in self._sources if each.of is None):
            unsure = {row.id for row in source.rows if not row.seen} - self.current_labels.keys()
            if unsure & self.known.keys() and not _subject(source.file.path).exists():
                found.append(
                    f"{source.file.path} has labels for these ids, but does not say what was seen, "
                    "and its log is gone. If these are its conversations, name it with --labels."
                )
        return found

    def _is_in_several_logs(self, name: str) -> bool:
        return len({each.file for each in self._by_logged_id.get(name, ())}) > 1

    def _news_to(self, others: Iterable[Label]) -> list[Label]:
        """The rows that those lack, less any that would undo its author's later word there."""
        others = [*others]
        there = {(row.as_given, row.seen) for row in others}
        latest = {(row.id, row.author, row.seen): row.time for row in others}
        return [
            row
            for row in self.rows
            if (row.label or row.seen not in self.known[row.id].starts)
            and (row.as_given, seen := self.known[row.id].seen) not in there
            and row.time >= latest.get((row.id, row.author, seen), "")
        ]

    def _remember(self, known: Known) -> None:
        self.known[known.id], self._by_key[known.key] = known, known.id
        self._by_logged_id.setdefault(known.logged_id, []).append(known)
        if known.logged_id in self._seen_under or known.id in self._seen_under:
            self._is_stale = True

    def _read_rows(self) -> None:
        seen_under: dict[str, set[str]] = defaultdict(set)
        for source in self._sources:
            source.rows = _completed(source.file.rows)
            for row in source.rows:
                self._pools.read(row.pools)
                for name in (row.id, without_suffix(row.id)):
                    seen_under[name].update([row.seen] if row.seen else ())
        self._seen_under = dict(seen_under)

    def _match(self) -> None:
        """Builds all anew, so that another thread never sees half of it."""
        self._is_stale = False
        matched: list[list[Label]] = []
        unmatched: list[Label] = []
        for number, source in enumerate(self._sources):
            matched.append([])
            for row in source.rows:
                if label := self._placed(row, source, f"{_GUESSED}{number}"):
                    matched[-1].append(label)
                elif source.of is not None:
                    unmatched.append(row)
        rows = [*merge(*matched, key=lambda row: row.time)]
        rows_of: dict[str, list[Label]] = {}
        for row in rows:
            rows_of.setdefault(row.id, []).append(row)
        authors = by_author(rows)
        drawn = [row for each in authors.values() for row in each.values() if row.random]
        self.rows, self._rows_of, self._drawn = rows, rows_of, drawn
        self._pools_used = [*dict.fromkeys(r.pool for r in sorted(drawn, key=lambda r: r.time))]
        self.current_labels = {case: settle(each.values()) for case, each in authors.items()}
        outgrown = [r.id for r in rows if r.label is None and r.seen in self.known[r.id].starts]
        lost = dict.fromkeys([*current_labels(unmatched), *outgrown])
        self.strays = [case for case in lost if case not in authors]
        used = [
            s for s, rows in zip(self._sources, matched, strict=True) if rows or s.of is not None
        ]
        self.files = [each.file.path for each in used if each.rows]
        self.problems = [problem for each in used for problem in each.file.problems]

    def _placed(self, row: Label, source: _Source, guessed: str) -> Label | None:
        """The row as a label of one of the conversations, if it is one."""
        if source.of is None and (row.named or not row.seen):
            return None
        if (known := self._conversation_of(row, source)) is None:
            return None
        is_random, pool = row.random, row.pool or row.earlier_pool
        if row.seen in known.starts:
            # A failure that was seen is still there, but a pass says nothing of what followed.
            # With only the failures left, they are no sample.
            is_random = False
            row = row if row.label == "fail" else replace(row, label=None)
        elif pool not in self._pools:
            pool = guessed
        elif not self._pools.holds(pool, known.key):
            is_random, pool = is_random and not row.pool, guessed
        parts = (row.observation, row.message, row.author, row.time, is_random, row.seen)
        return Label(
            known.id, row.label, *parts, pool=pool if is_random else "", skipped=row.skipped
        )

    def _conversation_of(self, row: Label, source: _Source) -> Known | None:
        same_id = [self.known[row.id]] if row.id in self.known else []
        alike = [*same_id, *self._by_logged_id.get(row.id, ())]
        if not row.seen:
            if source.of == "" and self._is_in_several_logs(row.id):
                return None  # the order of the logs would decide
            return next((each for each in alike if _is_of(source, each.file)), [*same_id, None][0])
        alike += self._by_logged_id.get(without_suffix(row.id), ())
        whole = (each for each in alike if row.seen == each.seen or row.seen in each.also)
        return next(whole, None) or next((e for e in alike if row.seen in e.starts), None)

    def _settled(self, pool: str, verdicts: Mapping[str, bool] | None = None) -> str:
        """The name of a real pool. For rows that name none, that is as likely as can be told."""
        if not pool.startswith(_GUESSED):
            return pool
        labelled = {row.id for row in self._drawn if row.pool == pool}
        if not (labelled and self._is_whole):
            return ""
        if self._guesses.get(pool, (None,))[0] != (labelled, verdicts):
            source = self._sources[int(pool.removeprefix(_GUESSED))]
            ids = self._likely_pool(source, labelled, verdicts or {})
            name = self._pools.define([self.known[case].key for case in ids], self._seed)
            self._guesses[pool] = (labelled, verdicts), name
        return self._guesses[pool][1]

    def _likely_pool(
        self, source: _Source, labelled: set[str], verdicts: Mapping[str, bool]
    ) -> Sequence[str]:
        """The logs that have such a label, less an end that they may have gained since."""
        ids = [*self.known]
        if not self._is_named:
            homes = {file: self._home(file) for file in {e.file for e in self.known.values()}}
            used = {homes[self.known[case].file] for case in labelled}
            ids = [case for case in ids if homes[self.known[case].file] in used]
        written_at = _changed_at(self._table or source.file.path)
        may_be_whole = self._logs_changed_at <= written_at + _TOGETHER_NS
        stretch = likely_stretch(ids, labelled)
        is_typed = not source.rows[-1].seen
        return ids if is_typed and may_be_whole and is_like_the_rest(stretch, verdicts) else stretch

    def _home(self, file: str) -> str | None:
        return next((each.of for each in self._sources if _is_of(each, file)), None)

    def _standalone(self, label: Label) -> Label:
        pool = self._settled(label.pool) if label.random and label.label else ""
        return replace(label, seen=self.known[label.id].seen, pool=pool)

    def _with_pools(self, label: Label, defined: set[str]) -> Label:
        """Adds the definitions that `defined` lacks, to both."""
        names = (label.pool, label.earlier_pool)
        needed = dict.fromkeys(text for name in names for text in self._pools.definitions(name))
        new = [text for text in needed if text not in defined]
        defined.update(new)
        return replace(label, pools=" ".join(new))


def saved_in(folder: Path) -> Saved:
    try:
        saved = Saved(**json.loads((folder / INDEX).read_bytes()))
        return saved._replace(conversations=[Known(*each) for each in saved.conversations])
    except (OSError, ValueError, TypeError):
        return Saved([])


def _sources(logs: Sequence[Path]) -> list[_Source]:
    """Each log's own file first, whether or not it exists."""
    found = {
        _absolute(labels_path(log)): _Source(open_labels([log]), _absolute(log)) for log in logs
    }
    for folder in filter(Path.is_dir, logs):
        for path in sorted(folder.rglob(f"*{SUFFIX}")):
            if _subject(path).exists() and _subject(path).suffix not in _RUBRICS:
                found.setdefault(
                    _absolute(path), _Source(LabelFile(path), _absolute(_subject(path)))
                )
    for path in dict.fromkeys(_near(logs)):
        if _absolute(path) not in found and _subject(path).suffix not in _RUBRICS:
            with suppress(InputError):  # it may be of other logs
                found[_absolute(path)] = _Source(LabelFile(path), None)
    return [*found.values()]


def _near(logs: Sequence[Path]) -> Iterator[Path]:
    """A log may have been renamed, or have been reviewed as a part of its folder."""
    for folder in dict.fromkeys(labels_path(log).parent for log in logs):
        yield from sorted(folder.glob(f"*{SUFFIX}"))
        above = Path(_absolute(folder))
        yield from filter(
            os.path.isfile, (labels_path(e) for e in (above, *above.parents) if e.name)
        )
    for folder in filter(Path.is_dir, logs):
        yield from sorted(folder.rglob(f"*{SUFFIX}"))


def _completed(rows: list[Label]) -> list[Label]:
    """Fills in what a row leaves to the others of its file."""
    done: list[Label] = []
    later: dict[str, str] = {}
    pool = ""
    for row in reversed(rows):
        seen = later[row.id] = row.seen or later.get(row.id, "")
        if not row.seen and row.label is None:
            seen = later[row.id] = ""  # an undo is of what came before it
        if (seen, pool) != (row.seen, row.earlier_pool):
            done.append(replace(row, seen=seen, earlier_pool=pool))
        else:
            done.append(row)
        pool = row.earlier_pool or pool
    done.reverse()
    earlier: dict[tuple[str, str], str] = {}
    for place, row in enumerate(done):
        if row.label is None and not row.seen:
            done[place] = replace(row, seen=earlier.get((row.id, row.author), ""))
        else:
            earlier[row.id, row.author] = row.seen
    return done


def _key(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:KEY_LENGTH]


def _refreshed(source: _Source) -> bool:
    try:
        return source.file.refresh()
    except InputError:
        if source.of is not None:
            raise
        return False


def _is_of(source: _Source, file: str) -> bool:
    return source.of is not None and (
        source.of in ("", file) or file.startswith(source.of + os.sep)
    )


def _are_near(one: LabelFile, other: LabelFile) -> bool:
    return one.path.parent == other.path.parent


def _definitions_in(files: Iterable[LabelFile]) -> set[str]:
    return {text for file in files for row in file.rows for text in row.pools.split()}


def _subject(labels: Path) -> Path:
    return labels.with_name(labels.name.removesuffix(SUFFIX) or labels.name)


def _absolute(path: Path | None) -> str:
    return sys.intern(os.path.abspath(path)) if path else ""


def _changed_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0
