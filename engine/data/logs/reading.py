"""The one reading of logs, behind `import`, `review`, `census`, `judge` and data sets."""

import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TypeAlias

from llmobs_tui.engine.core.conversation import INSTRUCTIONS, Conversation
from llmobs_tui.engine.core.errors import InputError, RunFailed
from llmobs_tui.engine.core.json_input import ROW_TOO_LONG
from llmobs_tui.engine.core.limits import MAX_CASES
from llmobs_tui.engine.core.messages import looks_like_chat, words
from llmobs_tui.engine.core.redaction import MASK
from llmobs_tui.engine.core.values import Json, as_text, counted, listed, shorten
from llmobs_tui.engine.data.json_records import document_records
from llmobs_tui.engine.data.labels import open_labels
from llmobs_tui.engine.data.logs import calls, evaluations, langfuse, langsmith, otel
from llmobs_tui.engine.data.logs import datadog as ddtrace
from llmobs_tui.engine.data.logs.files import Entry, Skip, entries, log_files
from llmobs_tui.engine.data.logs.ids import ConversationIds
from llmobs_tui.engine.data.logs.options import FLAG, LogOptions
from llmobs_tui.engine.data.logs.rows import RESULTS, RowReader, holds_chat, is_imported
from llmobs_tui.engine.data.logs.span_spool import SpanSpool, is_too_long
from llmobs_tui.engine.data.logs.spans import SourceScore, Span

Found: TypeAlias = Conversation | Span | SourceScore | ValueError

# The formats that are known by their records. What is none of them is read as a row.
FORMATS: dict[str, Callable[[dict[str, Json]], bool]] = {
    "opentelemetry": otel.recognises,
    "inspect": evaluations.is_inspect,
    "promptfoo": evaluations.is_promptfoo,
    "langsmith": langsmith.recognises,
    "langfuse": langfuse.recognises,
    "datadog": ddtrace.recognises,
    "calls": calls.is_call,
    "message-rows": calls.is_lone_message,
}
_SPAN_READERS: dict[str, Callable[[dict[str, Json]], Iterable[Found]]] = {
    "opentelemetry": otel.read,
    "langsmith": langsmith.read,
    "langfuse": langfuse.read,
    "datadog": ddtrace.read,
}
_PATIENCE = 1000  # a file that starts with this many unreadable rows is no log
_RECORDS_TRIED = 5
_SKIPS_NAMED = 3
_PLACE = re.compile(r", (?:line|row) (\d+)")
_KEY_NAME = re.compile(r"(api.?key|authorization|(access|auth).?token|secret(.?key)?)$", re.I)
_NO_INPUT = (
    "no message to a model is recorded. Switch on the capture of content, export the inputs too, "
    "or give the file that holds them"
)


class Logs:
    """A stream of conversations and skips. Each pass over it reads the files again.

    A pass raises `InputError` where nothing can be read, or where what a flag names is nowhere.
    """

    def __init__(self, files: list[Path], options: LogOptions, labelled: dict[str, str]) -> None:
        self.files, self.labelled = files, labelled
        self.records_read = self.files_read = 0
        self.withheld_ids: list[str] = []  # those that belong to other, labelled conversations
        self.skipped: list[Skip] = []  # grows as the stream is read
        self.notes: list[str] = []  # what else a person should know; whole at the end
        self._options = options
        self._formats: dict[str, None] = {}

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
        self.notes.clear()
        self._rows, self._calls = RowReader(self._options), calls.CallReader(self._options)
        self.records_read = self.files_read = 0
        ids = ConversationIds(self.labelled)
        scores: dict[str, None] = {}
        for found in self._located():
            if not isinstance(found, Skip):
                file, line, conversation = found
                if any(message["role"] not in INSTRUCTIONS for message in conversation.input):
                    if isinstance(named := conversation.metadata.get("scores"), dict):
                        scores |= dict.fromkeys(named)
                    yield _finished(conversation, ids.unique(conversation))
                    continue
                found = Skip(file, line, f"{shorten(conversation.id, 60)}: {_NO_INPUT}")
            if len(self.skipped) == MAX_CASES:
                raise InputError(
                    f"More than the limit of {MAX_CASES:,} rows cannot be read: {found}."
                )
            self.skipped.append(found)
            yield found
        self._finish(ids, list(scores))

    def _finish(self, ids: ConversationIds, scores: list[str]) -> None:
        if not ids.count:
            where = listed([str(file) for file in self.files], 3)
            causes = "".join(f"\n{skip}." for skip in self.skipped[:_SKIPS_NAMED])
            raise InputError(f"No conversation can be read from {where}.{causes}")
        named = self._options.columns.get("score")
        if named not in scores:
            self._rows.check_columns_were_seen()
            if named and self._formats.keys() <= FORMATS.keys():
                found = listed(scores, 12) or "none"
                raise InputError(f'These logs have no score "{named}" (found: {found}).')
        if not named and len(scores) > 1 and "promptfoo" not in self._formats:
            self.notes.append(
                f"These logs have several scores ({listed(scores, 12)}). "
                "Name the one that counts with --score."
            )
        self.notes += ids.notes()
        self.withheld_ids = ids.withheld

    def _located(self) -> Iterator[tuple[str, int, Conversation] | Skip]:
        try:
            with closing(SpanSpool()) as spool:
                for path in self.files:
                    yield from self._file(path, spool)
                    self.files_read += 1
                # Scores of different names measure different things, so none is picked by chance.
                names = spool.score_names
                score = next(iter(names)) if len(names) == 1 else "score"
                yield from spool.conversations(self._options.columns.get("score", score))
        except sqlite3.OperationalError as error:
            raise RunFailed(
                f"The spans cannot be kept in a temporary file: {error}. "
                "Set TMPDIR to a folder with as much room as the logs take."
            ) from None

    def _file(self, path: Path, spool: SpanSpool) -> Iterator[tuple[str, int, Conversation] | Skip]:
        stream = self._found(path)
        faults: list[Skip] = []
        while isinstance(first := next(stream, None), Skip) and len(faults) < _PATIENCE:
            faults.append(first)
        if first is None or isinstance(first, Skip):
            yield _no_log(str(path), faults, is_whole=first is None)
            return
        for each in chain(faults, [first], stream):
            if isinstance(each, Skip):
                yield each
            elif isinstance(found := each[1], Conversation):
                yield str(path), each[0], found
            elif isinstance(found, SourceScore) or found.trace or found.id:
                spool.add(found, str(path), each[0])
            elif found.kind != "step":
                yield Skip(str(path), each[0], "a span has no id")

    def _found(self, path: Path) -> Iterator[tuple[int, Conversation | Span | SourceScore] | Skip]:
        line = 0
        try:
            for entry in _records(path, self._options):
                line = entry.line or line
                self.records_read += 1
                if isinstance(entry, Skip):
                    yield entry
                    continue
                for found in self._read(entry.value, path):
                    if isinstance(found, ValueError):
                        yield Skip(str(path), line, str(found))
                    elif (
                        entry.is_document and isinstance(found, Conversation) and is_too_long(found)
                    ):
                        yield Skip(str(path), line, f"{shorten(found.id, 60)}: {ROW_TOO_LONG}")
                    else:
                        yield line, found
        except InputError as error:
            yield _rest_skipped(str(path), line, error)

    def _read(self, record: dict[str, Json], path: Path) -> Iterator[Found]:
        name, score = _format_of(record, self._options), self._options.columns.get("score")
        try:
            if name is None:
                name, conversation = self._rows.read(record)
                self._formats[name] = None
                yield conversation
                return
            self._formats[name] = None
            if name == "inspect":
                for sample in evaluations.inspect_samples(record):
                    yield _tried(evaluations.read_sample, sample, record["eval"], score)
            elif name == "promptfoo":
                for row in evaluations.promptfoo_rows(record):
                    yield _tried(evaluations.read_promptfoo, row, score)
            elif name == "calls":
                yield from self._calls.read(record)
            elif name == "message-rows":
                yield from self._calls.read_message(record, path.name)
            else:
                yield from _SPAN_READERS[name](record)
        except ValueError as error:
            yield error


def read_logs(paths: Sequence[Path], options: LogOptions | None = None) -> Logs:
    """Reads no conversation yet. Raises `InputError` for a path that does not exist."""
    files, options, labelled = log_files(paths), options or LogOptions(), {}
    with suppress(InputError):  # labels that cannot be read are for whoever uses them to refuse
        labelled = open_labels(paths, options.labels).fingerprints()
    return Logs(files, options, labelled)


def format_of(path: Path, options: LogOptions | None = None) -> str | None:
    """From a file's first records: one of `FORMATS`, "chat" for rows that each hold a whole
    conversation, or "results" for any other rows. None where it has none that can be read."""
    options = options or LogOptions()
    with suppress(InputError, ValueError):
        for entry in islice(_records(path, options), _RECORDS_TRIED):
            if not isinstance(entry, Skip):
                known = _format_of(entry.value, options)
                return known or ("chat" if holds_chat(entry.value, options) else RESULTS)
    return None


def was_imported(path: Path, options: LogOptions) -> bool:
    """Whether `import` wrote it."""
    with suppress(InputError):
        first = next(_records(path, options), None)
        return isinstance(first, Entry) and is_imported(first.value)
    return False


def is_log(path: Path) -> bool:
    """Whether a file holds conversations, as against a data set, plain results or anything else."""
    return format_of(path) not in (None, RESULTS)


def _format_of(record: dict[str, Json], options: LogOptions) -> str | None:
    if options.messages or options.columns.keys() & {"input", "output"}:
        return None  # the user has said how to read it
    name = next((name for name, recognises in FORMATS.items() if recognises(record)), None)
    return None if name not in (None, "promptfoo") and _is_result(record, options) else name


def _is_result(record: dict[str, Json], options: LogOptions) -> bool:
    """A row that someone has scored is a result, even if it began as a span."""
    tried = options.tried
    verdicts = (record.get(column, []) for column in (*tried["score"], *tried["expected"]))
    is_judged = any(not words(each).startswith("[") for each in verdicts)
    return is_judged and all(record.keys() & tried[part] for part in ("input", "output"))


def _records(path: Path, options: LogOptions) -> Iterator[Entry | Skip]:
    """Entries that are each one object."""
    for entry in entries(path, options):
        if isinstance(entry, Skip):
            yield entry
        elif entry.is_document and _holds_rows(entry.value, options):
            key = FLAG.format("key")
            rows = document_records(path, entry.value, options.wanted, options.key, key)
            yield from (Entry(number, row) for number, (_, row) in enumerate(rows, 1))
        else:
            for value in _flattened(entry.value):
                if isinstance(value, dict):
                    yield replace(entry, value=value)
                else:
                    shown = shorten(as_text(value), 40)
                    yield Skip(str(path), entry.line, f"expected a JSON object, and found {shown}")


def _holds_rows(document: Json, options: LogOptions) -> bool:
    """Whether a file's one object holds its rows under a key, rather than being the one row."""
    if not isinstance(document, dict) or options.key:
        return isinstance(document, dict)
    with suppress(ValueError):
        return not (_format_of(document, options) or holds_chat(document, options))
    return False


def _flattened(value: Json) -> Iterator[Json]:
    """A line may be a list of records, or a bare list of messages."""
    if looks_like_chat(value):
        yield {"messages": value}
    elif isinstance(value, list):
        for item in value:
            yield from _flattened(item)
    else:
        yield value


def _no_log(file: str, faults: list[Skip], *, is_whole: bool) -> Skip:
    """One skip for a file that gave nothing, such as a README among the logs."""
    if len(faults) < 2:
        return faults[0] if faults else Skip(file, None, "it holds no rows")
    rows = f"its {len(faults):,} rows" if is_whole else f"its first {len(faults):,} rows"
    return replace(
        faults[0], reason=f"{faults[0].reason}. None of {rows} can be read, so the file is left"
    )


def _rest_skipped(file: str, last_line: int, error: InputError) -> Skip:
    """The readers that data sets share put the file, and often the line, before the cause."""
    cause = error.message.removeprefix(file).removesuffix(".")
    line = last_line + 1 if last_line else None
    if place := _PLACE.match(cause):
        line, cause = int(place[1]), cause[place.end() :]
    cause = f"it{cause}" if cause.startswith(" ") else cause.lstrip(":, ")
    return Skip(file, line, f"{cause}. Nothing after it was read" if last_line else cause)


def _tried(read: Callable[..., Conversation], row: dict[str, Json], *more: Json) -> Found:
    try:
        return read(row, *more)
    except ValueError as error:
        return ValueError(f"{shorten(as_text(row.get('id')), 60)}: {error}")


def _finished(conversation: Conversation, name: str) -> Conversation:
    # Many tools write 0 where an error left nothing to score.
    is_unscored = conversation.error is not None and conversation.score == 0
    score = None if is_unscored else conversation.score
    return replace(conversation, id=name, score=score, metadata=_masked(conversation.metadata))


def _masked(fields: dict[str, Json]) -> dict[str, Json]:
    """A logged request often has its headers or its client's settings beside it."""
    masked = {}
    for name, value in fields.items():
        is_key = isinstance(value, str) and _KEY_NAME.search(name)
        masked[name] = MASK if is_key else _masked(value) if isinstance(value, dict) else value
    return masked
