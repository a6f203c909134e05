"""Reading logs as conversations, for `import`, `review`, `census`, `judge` and data sets."""

import os
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from llmobs_tui.engine.core.conversation import DOUBTS, INSTRUCTIONS, UNREAD, Conversation
from llmobs_tui.engine.core.errors import (
    MAX_CASES,
    InputError,
    RunFailed,
)
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.json_input import ROW_TOO_LONG, Place, Unreadable
from llmobs_tui.engine.core.messages import first_of, items_of, mapping, paired, to_str
from llmobs_tui.engine.core.outputs import check_output
from llmobs_tui.engine.core.redaction import masked, protect_named
from llmobs_tui.engine.core.values import Fields, Json, as_text, counted, listed, shorten
from llmobs_tui.engine.data.columns import Cells
from llmobs_tui.engine.data.ids import ConversationIds
from llmobs_tui.engine.data.labels import is_labels, without_labels
from llmobs_tui.engine.data.logs import (
    calls,
    claude_code,
    datadog,
    inspect_ai,
    langfuse,
    langsmith,
    message_rows,
    otel,
    promptfoo,
)
from llmobs_tui.engine.data.logs.format import (
    ODD_SHAPE,
    Context,
    Found,
    Line,
    LogFormat,
    LogOptions,
    each_span,
    fault_of,
)
from llmobs_tui.engine.data.logs.lines import LineSpool
from llmobs_tui.engine.data.logs.overlap import OverlapSpool
from llmobs_tui.engine.data.logs.rows import (
    RowReader,
    SeveralConversations,
    holds_chat,
    is_imported,
)
from llmobs_tui.engine.data.logs.spans import SourceScore, Span
from llmobs_tui.engine.data.logs.spool import SpanSpool
from llmobs_tui.engine.data.records import (
    FLAG,
    FileRecord,
    Skip,
    is_too_long,
    kind_of,
    read_records,
)

# The first that recognises a record reads it. Any other record is read as a row of a table.
FORMATS: list[LogFormat] = [
    otel.FORMAT,
    inspect_ai.FORMAT,
    promptfoo.FORMAT,
    langsmith.FORMAT,
    langfuse.FORMAT,
    datadog.FORMAT,
    claude_code.FORMAT,
    calls.FORMAT,
    message_rows.FORMAT,
]

# Files that are often beside logs, and are not logs.
_NOT_LOGS = re.compile(
    r"[.~]|__MACOSX$|__pycache__$|.*\.(labels|cases)\.jsonl(\.lock)?$"
    r"|sessions-index\.json$|agent-\w+\.meta\.json$"  # Claude Code's
)
_MOST_FIRST_SKIPS = 1000  # a file that starts with this many unreadable rows is no log
_RECORDS_TRIED = 5
_SKIPS_NAMED = 3
_NO_INPUT = (
    "no message to a model is recorded. Switch on the capture of content, export the inputs too, "
    "or give the file that holds them"
)


@dataclass(slots=True)
class Unread:
    """One kind of role, part or span that held content and was not understood."""

    what: str
    count: int
    first: Place

    def to_row(self) -> Fields:
        return {"what": self.what, "count": self.count, "first": str(self.first)}


class Logs:
    """A stream of conversations and skips. Each pass over it reads the files again.

    A pass raises `InputError` where nothing can be read, or where what a flag names is nowhere.
    """

    def __init__(self, files: list[Path], options: LogOptions) -> None:
        self.files = files
        self.file: Path | None = None  # of the conversation that came last
        self.records_read = self.files_read = 0
        self.skipped: list[Skip] = []  # grows as the stream is read
        self.unread: dict[str, Unread] = {}  # by kind; it grows too
        self.notes: list[str] = []  # what else a person should know; whole at the end
        self._options = options
        self._formats: dict[str, LogFormat | None] = {}  # None for the shapes of a row

    @property
    def format(self) -> str:
        """Known from the first conversation on."""
        names = set(self._formats)
        if "anthropic-messages" in names:
            names.discard("openai-messages")  # a plain exchange looks the same in both
        return ", ".join(sorted(names))

    def conversations(self) -> Iterator[Conversation]:
        return (found for found in self if isinstance(found, Conversation))

    def skip_warnings(self) -> list[str]:
        """One sentence that counts the skips and names the first, or none."""
        if not self.skipped:
            return []
        count = counted(len(self.skipped), "part")
        first = "; ".join(str(skip) for skip in self.skipped[:_SKIPS_NAMED])
        more = " `llmobs-tui import --json` lists all." if len(self.skipped) > _SKIPS_NAMED else ""
        return [f"Skipped {count} of the logs. {first}.{more}"]

    def __iter__(self) -> Iterator[Conversation | Skip]:
        self.skipped.clear()
        self.unread.clear()
        self.notes.clear()
        self._rows = RowReader(self._options)
        self.records_read = self.files_read = 0
        ids = ConversationIds()
        scores: dict[str, None] = {}
        doubted: list[str] = []
        for found in self._located():
            if not isinstance(found, Skip):
                place, conversation = found[0], _finished(found[1])
                if not (cause := _why_unusable(conversation)):
                    if name := ids.add(conversation, place.file):
                        self._count_unread(place, conversation)
                        scores |= dict.fromkeys(mapping(conversation.metadata.get("scores")))
                        if DOUBTS in conversation.metadata:
                            doubted.append(name)
                        self.file = place.file
                        yield replace(conversation, id=name)
                    continue
                self._count_unread(place, conversation)
                found = Skip(place, f"{shorten(conversation.id, 60)}: {cause}")
            found = replace(found, reason=masked(found.reason))
            if len(self.skipped) == MAX_CASES:
                raise InputError(
                    f"More than the limit of {MAX_CASES:,} rows cannot be read: {found}."
                )
            self.skipped.append(found)
            yield found
        self._finish(ids, list(scores), doubted)

    def _count_unread(self, place: Place, conversation: Conversation) -> None:
        if UNREAD in conversation.metadata:
            for what, count in conversation.unread.items():
                self.unread.setdefault(what, Unread(what, 0, place)).count += count

    def _finish(self, ids: ConversationIds, scores: list[str], doubted: list[str]) -> None:
        if not ids.count:
            where = listed([str(file) for file in self.files], 3)
            causes = "".join(f"\n{skip}." for skip in self.skipped[:_SKIPS_NAMED])
            raise InputError(f"No conversation can be read from {where}.{causes}")
        named = self._options.columns.get("score")
        if named not in scores:
            self._rows.check_columns_were_seen()
            if named and all(self._formats.values()):
                found = listed(scores, 12) or "none"
                raise InputError(f'These logs have no score "{named}" (found: {found}).')
        has_main = any(each and each.has_main_score for each in self._formats.values())
        if not named and len(scores) > 1 and not has_main:
            self.notes.append(
                f"These logs have several scores ({listed(scores, 12)}). "
                "Name the one that counts with --score."
            )
        if self.unread:
            kinds = [f"{u.what} ({u.count:,}, first in {u.first})" for u in self.unread.values()]
            self.notes.append(f"Not understood, and marked as unread: {listed(kinds)}.")
        if doubted:
            self.notes.append(
                f"{counted(len(doubted), 'conversation')} can be read in more than one way "
                f"({listed(doubted, 3)}). See `doubts` in the metadata."
            )
        self.notes += ids.notes()

    def _located(self) -> Iterator[tuple[Place, Conversation] | Skip]:
        seen: Counter[Hashable] = Counter()
        notes: dict[str, None] = {}
        try:
            with closing(SpanSpool()) as spool, closing(LineSpool()) as self._lines:
                rows = self._files(seen, notes, spool)
                yield from self._each_once(rows) if len(self.files) > 1 else rows
                self.notes += notes
                yield from self._lines.conversations(self._options)
                # Scores of different names measure different things, so none is picked by chance.
                names = spool.score_names
                score = next(iter(names)) if len(names) == 1 else "score"
                yield from spool.conversations(self._options.columns.get("score", score))
        except sqlite3.OperationalError as error:
            raise RunFailed(
                f"The logs cannot be kept in a temporary file: {error}. "
                "Set TMPDIR to a folder with as much room as the logs take."
            ) from None

    def _files(
        self, seen: Counter[Hashable], notes: dict[str, None], spool: SpanSpool
    ) -> Iterator[tuple[Place, Conversation] | Skip]:
        for path in self.files:
            yield from self._file(Context(self._options, path, seen, notes), spool)
            self.files_read += 1

    def _each_once(
        self, rows: Iterator[tuple[Place, Conversation] | Skip]
    ) -> Iterator[tuple[Place, Conversation] | Skip]:
        with closing(OverlapSpool()) as spool:
            for found in rows:
                if isinstance(found, Skip):
                    yield found
                else:
                    spool.add(*found)
            yield from spool.conversations()
        if spool.left_out:
            copies = counted(spool.left_out, "conversation")
            self.notes.append(f"Left out, as another log has the same or more of it: {copies}.")

    def _file(
        self, context: Context, spool: SpanSpool
    ) -> Iterator[tuple[Place, Conversation] | Skip]:
        before, stream = self.records_read, self._contents(context)
        skips: list[Skip] = []
        while isinstance(first := next(stream, None), Skip) and len(skips) < _MOST_FIRST_SKIPS:
            skips.append(first)
        if first is None or isinstance(first, Skip):
            if skips or self.records_read == before:
                yield _file_skipped(context.file, skips, is_whole=first is None)
            return
        for each in chain(skips, [first], stream):
            if isinstance(each, Skip):
                yield each
                continue
            place, found = each
            if isinstance(found, Conversation):
                yield place, found
            elif isinstance(found, Line):
                self._lines.add(place, found)
            elif isinstance(found, SourceScore) or found.trace or found.id:
                spool.add(place, found)
            elif found.kind != "step":
                yield Skip(place, "a span has no id")

    def _contents(
        self, context: Context
    ) -> Iterator[tuple[Place, Conversation | Span | SourceScore | Line] | Skip]:
        last: Place | None = None
        try:
            for record in _records(context.file, self._options):
                # Only a file's one document can be longer than a row, and it comes first.
                may_be_long, last = last is None, record.place
                self.records_read += 1
                if isinstance(record, Skip):
                    yield record
                    continue
                for found in self._read(_without_nulls(record.fields), context):
                    if isinstance(found, ValueError):
                        yield Skip(last, str(found))
                    elif (
                        may_be_long
                        and isinstance(found, Conversation)
                        and is_too_long(found.to_row())
                    ):
                        yield Skip(last, f"{shorten(found.id, 60)}: {ROW_TOO_LONG}")
                    else:
                        yield last, found
        except Unreadable as error:
            place, reason = error.place, error.reason
            if last and last.number:
                place = place if place.number else Place(context.file, last.number + 1)
                reason += ". Nothing after it was read"
            yield Skip(place, reason)

    def _read(self, record: Fields, context: Context) -> Iterator[Found]:
        try:
            if known := _known_format(record, self._options):
                self._formats[known.name] = known
                yield from known.read(_in_lower_case(record), context)
            elif page := _page(record, self._options):
                yield from each_span(page, self._read, context)
            else:
                name, conversation = self._rows.read(record)
                self._formats[name] = None
                yield conversation
        except SeveralConversations as several:
            for row in several.rows:
                yield from self._read(row, context)
        except ODD_SHAPE as error:
            yield ValueError(fault_of(error))


def read_logs(paths: Sequence[Path], options: LogOptions | None = None) -> Logs:
    """Reads no conversation yet. Raises `InputError` for a path that does not exist."""
    return Logs(_log_files(without_labels(paths)), options or LogOptions())


def _log_files(paths: Sequence[Path]) -> list[Path]:
    """Each file once. A folder stands for the logs in and below it, in the order of their names."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        found = sorted(_files_in(path)) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no logs.")
        for file in found:
            files.setdefault(Path(os.path.realpath(file)), file)
    return list(files.values())


def _files_in(folder: Path) -> Iterator[Path]:
    closed: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=closed.append):
        folders[:] = [name for name in folders if not _NOT_LOGS.match(name)]
        files = (Path(parent, name) for name in names if not _NOT_LOGS.match(name))
        yield from (file for file in files if not is_labels(file))
    yield from (Path(error.filename) for error in closed)  # reading names each as a skip


def format_of(path: Path, options: LogOptions) -> LogFormat | Literal["chat"] | None:
    """By a file's first record. "chat" is for rows that each hold a whole conversation, and None
    for a data set, plain results or anything else."""
    if (record := _first_record(path, options)) is None:
        return None
    with suppress(*ODD_SHAPE):
        return _known_format(record, options) or ("chat" if holds_chat(record, options) else None)
    return None


def was_imported(path: Path, options: LogOptions) -> bool:
    """Whether `import` wrote it."""
    return is_imported(_first_record(path, options) or {})


def _first_record(path: Path, options: LogOptions) -> Fields | None:
    with suppress(InputError, ValueError):
        for record in islice(_records(path, options), _RECORDS_TRIED):
            if isinstance(record, FileRecord):
                return record.fields
    return None


def _known_format(record: Fields, options: LogOptions) -> LogFormat | None:
    if options.names_columns:
        return None
    record = _in_lower_case(record)
    known = next((each for each in FORMATS if each.recognises(record)), None)
    return None if known and not known.has_main_score and _is_result(record, options) else known


def _page(record: Fields, options: LogOptions) -> list[Json]:
    """The records on one page of an API's replies. A list of messages is one conversation."""
    items = first_of(record, "data", "runs", "items")
    first = items[0] if isinstance(items, list) and items else None
    known = _known_format(first, options) if isinstance(first, dict) else None
    return items_of(items) if known and known is not message_rows.FORMAT else []


def _without_nulls(record: Fields) -> Fields:
    """Snowflake, MySQL and Postgres write no value in a table as a backslash and an N."""
    if isinstance(record, Cells):
        record |= {name: "" for name, cell in record.items() if cell == "\\N"}
    return record


def _in_lower_case(record: Fields) -> Fields:
    """A warehouse such as Snowflake exports every heading in capitals."""
    if not all(map(str.isupper, record)):
        return record
    return type(record)({name.lower(): value for name, value in record.items()})


def _is_result(record: Fields, options: LogOptions) -> bool:
    """A row that someone has scored is a result, even if it began as a span."""
    tried = options.tried
    verdicts = (record.get(column, []) for column in (*tried["score"], *tried["expected"]))
    is_judged = any(not to_str(each).startswith("[") for each in verdicts)
    return is_judged and all(record.keys() & tried[part] for part in ("input", "output"))


def _records(path: Path, options: LogOptions) -> Iterator[FileRecord | Skip]:
    def is_record(document: Fields) -> bool:
        try:
            return bool(_known_format(document, options) or holds_chat(document, options))
        except ODD_SHAPE:
            return True  # reading it as one names the fault

    is_table = kind_of(path) in ("csv", "zip")
    unpacked = next(filter(None, (each.unpack(path) for each in FORMATS)), None)
    return unpacked or read_records(
        path,
        [*options.wanted, *message_rows.HEADINGS] if is_table else options.wanted,
        sheet=options.sheet,
        key=options.key,
        setting=FLAG,
        is_log=True,
        is_record=is_record,
    )


def _file_skipped(file: Path, skips: list[Skip], *, is_whole: bool) -> Skip:
    """One skip for a file that gave nothing, such as a README among the logs."""
    if len(skips) < 2:
        return skips[0] if skips else Skip(Place(file), "it holds no rows")
    rows = f"its {len(skips):,} rows" if is_whole else f"its first {len(skips):,} rows"
    reason = f"{skips[0].reason}. None of {rows} can be read, so the file is skipped"
    return Skip(skips[0].place, reason)


def _finished(conversation: Conversation) -> Conversation:
    """The one place where keys are masked, for all formats."""
    messages = masked(logged := paired(conversation.messages))
    conversation = replace(
        conversation, messages=messages, unmasked=None if messages == logged else logged
    ).with_unread()
    # Many tools write 0 where an error left nothing to score.
    is_unscored = conversation.error is not None and conversation.score == 0
    return replace(
        conversation,
        score=None if is_unscored else conversation.score,
        metadata=masked(conversation.metadata),
        **{
            part: masked(getattr(conversation, part))
            for part in ("error", "reason", "expected", "tools")
        },
    )


def _why_unusable(conversation: Conversation) -> str | None:
    if any(each["role"] not in (*INSTRUCTIONS, UNREAD) for each in conversation.input):
        return None
    if unread := conversation.unread:
        return f"it has content, but in a shape that is not understood: {listed(list(unread))}"
    if any(each["role"] == "assistant" and each["content"] for each in conversation.messages):
        return (
            "it has the model's messages, but none of a user's. Give the file that holds those too"
        )
    return _NO_INPUT


def write_rows(
    logs: Logs, out: Path, tell: Callable[[Conversation], None] = lambda _: None
) -> dict[str, int]:
    """Replaces `out` whole or not at all. Returns the counts that `import --json` gives."""
    check_output(out, logs.files, lambda path: was_imported(path, LogOptions()))
    protect_named(os.environ)
    counts = {"conversations": 0, "scored": 0, "errors": 0}

    def lines() -> Iterator[str]:
        for conversation in logs.conversations():
            tell(conversation)
            counts["conversations"] += 1
            counts["scored"] += conversation.score is not None
            counts["errors"] += conversation.error is not None
            yield as_text(conversation.to_row()) + "\n"

    # Through a link, the file that it points to is replaced, and the link stays.
    write_atomically(out.resolve(), lines())
    return counts
