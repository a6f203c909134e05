"""The files of a log, and the values in each, whatever holds them. A bad line costs only itself."""

import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgpack
import zstandard

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import (
    INFLATES,
    ROW_TOO_LONG,
    DamagedArchive,
    as_json,
    is_longer,
    opened_bytes,
    opened_text,
    parse_json,
    suffix_of,
    text_lines,
)
from llmobs_tui.engine.core.limits import MAX_ROW_BYTES, most_unpacked
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.data.json_records import (
    AFTER_RECORD,
    ArrayReader,
    json_document,
    json_fault,
)
from llmobs_tui.engine.data.logs.options import FLAG, LogOptions
from llmobs_tui.engine.data.other_records import parquet_rows, yaml_values
from llmobs_tui.engine.data.rows import BEFORE_TEXT, first_bytes, kind_of, read_records

_ZSTANDARD = 93
_HEADERS = ("header.json", "_journal/start.json")  # a run that was stopped has only the second
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field
_DAMAGE = (
    *(zipfile.BadZipFile, zstandard.ZstdError, zlib.error, struct.error),
    *(EOFError, OSError, RuntimeError, ValueError),
)


def is_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name in _HEADERS for name in archive.namelist())
    except _DAMAGE:
        raise InputError(f"{path} is a zip archive that is cut off or damaged.") from None


def samples(path: Path) -> Iterator[dict[str, Json] | str]:
    """Each sample as a log of its own in the `.json` form, or why it cannot be read."""
    with zipfile.ZipFile(path) as archive:
        members = {member.filename: member for member in archive.infolist()}  # the last wins
        unpacked = sum(member.file_size for member in members.values())
        if unpacked > most_unpacked(path.stat().st_size):
            raise InputError(f"{path} {INFLATES}.")
        name = next(name for name in _HEADERS if name in members)
        try:
            header = _member(path, archive, members[name])
        except _DAMAGE as error:
            raise InputError(f"{path}: {name} cannot be read: {_fault(error)}.") from None
        for name in sorted(members):
            if name.startswith("samples/") and name.endswith(".json"):
                try:
                    sample = _member(path, archive, members[name])
                except _DAMAGE as error:
                    yield f"{name} cannot be read: {_fault(error)}"
                else:
                    yield {"version": 2, "eval": header.get("eval") or {}, "samples": [sample]}


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> dict[str, Json]:
    """Never unpacks more than the size that the archive states."""
    if member.file_size > MAX_ROW_BYTES:
        raise ValueError(ROW_TOO_LONG)
    if member.compress_type == _ZSTANDARD:
        with path.open("rb") as file:
            file.seek(member.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
            packed = file.read(min(member.compress_size, MAX_ROW_BYTES))
        reader = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
        data = reader.read(member.file_size)
        if zlib.crc32(data) != member.CRC:
            raise ValueError("its checksum is wrong")
    else:
        with archive.open(member) as stream:
            data = stream.read(member.file_size)
    value = parse_json(data, nan_is_null=True)
    if not isinstance(value, dict):
        raise ValueError("it is no JSON object")
    return value


def _fault(error: Exception) -> str:
    return json_fault(error) if isinstance(error, ValueError) else str(error)


# What lies beside logs without being one.
_NOT_LOGS = re.compile(r"[.~]|__MACOSX$|__pycache__$|.*\.(labels|cases)\.jsonl(\.lock)?$")
# An array of arrays of maps, as ddtrace sends its traces; no text starts so.
_MSGPACK = re.compile(rb"(?:[\x90-\x9f]|\xdc..|\xdd....){1,3}[\x80-\x8f\xde\xdf]", re.DOTALL)
# A log that was rotated, or that a program printed, may start with something else.
_JSON_LINE = re.compile(rb'^\{"[^"]', re.MULTILINE)
_NEXT_OBJECT = re.compile(rb"\n\}\s*\{\r?\n")  # indented ones, as a console exporter prints them
_TABLES = (".csv", ".tsv", ".xlsx")
_LINES_TRIED = 5
_HEAD_BYTES = 1_000_000


@dataclass(frozen=True, slots=True)
class Skip:
    """What could not be read."""

    file: str
    line: int | None  # in a file without lines, the row's number; None for a whole file
    reason: str

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}, line {self.line}"
        return f"{place}: {self.reason}"


@dataclass(frozen=True, slots=True)
class Entry:
    line: int
    value: Json
    is_document: bool = False  # the file's only value, which may hold rows under a key


def log_files(paths: Sequence[Path]) -> list[Path]:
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
        yield from (Path(parent, name) for name in names if not _NOT_LOGS.match(name))
    yield from (Path(error.filename) for error in closed)  # reading names each as a skip


def entries(path: Path, options: LogOptions) -> Iterator[Entry | Skip]:
    """Raises `InputError` where the rest of the file cannot be read."""
    kind = kind_of(path)
    if kind == "zip" and is_archive(path):
        for number, value in enumerate(samples(path), 1):
            yield Skip(str(path), number, value) if isinstance(value, str) else Entry(number, value)
    elif kind == "parquet":
        yield from (Entry(number, row) for number, row in parquet_rows(path))
    elif kind == "yaml":
        values, is_document = yaml_values(path)
        yield from (Entry(line, value, is_document) for line, value in values)
    elif _MSGPACK.match(first_bytes(path)):
        yield from _msgpack_entries(path)
    elif kind == "json" or (suffix_of(path) not in _TABLES and _head_has(_JSON_LINE, path)):
        yield from _json_entries(path)
    else:
        for where, row in read_records(path, options.wanted, sheet=options.sheet, setting=FLAG):
            yield Entry(int(where.rpartition(" ")[2]), row)


def _head_has(pattern: re.Pattern[bytes], path: Path) -> bool:
    with opened_bytes(path) as file, suppress(DamagedArchive):
        return pattern.search(file.read(_HEAD_BYTES)) is not None
    return False


def _json_entries(path: Path) -> Iterator[Entry | Skip]:
    opens_array = first_bytes(path).lstrip(BEFORE_TEXT).startswith(b"[")
    if _has_a_value_a_line(path, opens_array):
        yield from _line_entries(path)
    elif opens_array or _head_has(_NEXT_OBJECT, path):
        yield from _array_entries(path)
    else:
        yield Entry(1, json_document(path, nan_is_null=True), is_document=True)


def _has_a_value_a_line(path: Path, opens_array: bool) -> bool:
    with opened_text(path, is_log=True) as file:
        lines = (line for line in iter(lambda: file.readline(MAX_ROW_BYTES), "") if line.strip())
        first = next(lines, "")
        if not first.endswith("\n") and opens_array:
            return False  # one long array is read piece by piece
        while not first.endswith("\n") and (more := next(lines, "")):
            first = more[-1]  # the rest of a line that is past the limit
        try:
            others = list(islice(lines, _LINES_TRIED))
        except InputError:  # a damaged archive, which reading it by lines will name
            return True
    if not others:
        return not first
    if _is_value(first):
        return True
    # The first line is damaged, or one value is spread over many.
    is_spread = first.rstrip().endswith(("{", "[")) or (opens_array and first.rstrip()[-1:] == ",")
    return not is_spread and any(line[0] in "{[" and _is_value(line) for line in others)


def _is_value(line: str) -> bool:
    try:
        parse_json(line.rstrip(AFTER_RECORD), nan_is_null=True)
    except ValueError:
        return False
    return True


def _line_entries(path: Path) -> Iterator[Entry | Skip]:
    for number, line in text_lines(path, is_log=True):
        if line is None:
            yield Skip(str(path), number, ROW_TOO_LONG)
        elif text := line.rstrip(AFTER_RECORD):
            try:
                yield Entry(number, parse_json(text, nan_is_null=True))
            except ValueError as error:
                cut = "" if line.endswith("\n") else "the log is cut off here: "
                yield Skip(str(path), number, cut + json_fault(error))


def _array_entries(path: Path) -> Iterator[Entry | Skip]:
    with opened_text(path, is_log=True) as file:
        array = ArrayReader(file)
        try:
            for text in array.items() if array.opens_array() else array.values():
                yield _item(path, array.line, text)
        except ValueError as error:
            yield Skip(str(path), array.line, f"{json_fault(error)}; nothing after it was read")


def _item(path: Path, line: int, text: str) -> Entry | Skip:
    if is_longer(text, MAX_ROW_BYTES):
        return Skip(str(path), line, ROW_TOO_LONG)
    try:
        return Entry(line, parse_json(text, nan_is_null=True))
    except ValueError as error:
        return Skip(str(path), line, json_fault(error))


def _msgpack_entries(path: Path) -> Iterator[Entry | Skip]:
    """Request bodies, one after another. Each is a list of traces, which are read one by one."""
    number = end = 0
    with opened_bytes(path) as file:
        bodies = msgpack.Unpacker(
            file, max_buffer_size=MAX_ROW_BYTES, strict_map_key=False, unicode_errors="replace"
        )
        try:
            while True:
                end = bodies.tell()
                for _ in range(bodies.read_array_header()):
                    trace = _with_inner_msgpack(bodies.unpack())
                    yield Entry(number := number + 1, as_json(trace))
        except msgpack.OutOfData:
            if bodies.tell() != end or bodies.read_bytes(1):
                yield Skip(str(path), number + 1, "the log is cut off here")
        except (ValueError, TypeError, msgpack.UnpackException):
            reason = "not valid msgpack, or past a limit; nothing after it was read"
            yield Skip(str(path), number + 1, reason)


def _with_inner_msgpack(trace: Json) -> Json:
    for span in trace if isinstance(trace, list) else [trace]:
        inner = span.get("meta_struct") if isinstance(span, dict) else None
        if isinstance(inner, dict) and isinstance(inner.get("_llmobs"), bytes):
            inner["_llmobs"] = msgpack.unpackb(inner["_llmobs"], strict_map_key=False)
    return trace
