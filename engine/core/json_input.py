"""Text and JSON from outside: opening and decoding users' files, and parsing within the limits."""

import codecs
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple, NoReturn, TextIO

from charset_normalizer import from_bytes

from llmobs_tui.engine.core.errors import MAX_INFLATION, MAX_JSON_DEPTH, MAX_ROW_BYTES, InputError
from llmobs_tui.engine.core.values import Json

ROW_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_BYTES // 1_000_000} MB"
TOO_DEEP = f"JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels"
INFLATES = f"it unpacks to more than the limit of {MAX_INFLATION} times its size"

_GZIP = b"\x1f\x8b"
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_BYTE_ORDER_MARK = "\ufeff"
_SAMPLE_BYTES = 262_144
_BLOCKS_SAMPLED = 4
_LOG_BLOCKS_SEARCHED = MAX_ROW_BYTES // _SAMPLE_BYTES + 2  # enough to show an archive that inflates
# Given every code page to choose from, the library takes "€5" or "mañana" for another one.
_WINDOWS = "cp1252"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", _WINDOWS]
_MOST_CHAOS = 0.2  # the library's own default for text that makes sense


class Place(NamedTuple):
    """Where something is in a file. Numbers count from 1."""

    file: Path
    line: int | None = None
    row: int | None = None  # of a workbook's `sheet`, or of a Parquet file
    sheet: str | None = None
    item: int | None = None  # of an array or an archive, or of the list under `key`
    key: str | None = None

    @property
    def number(self) -> int | None:
        """None for the whole file."""
        return self.line or self.row or self.item

    def __str__(self) -> str:
        if self.line:
            return f"{self.file}, line {self.line}" + (f" (item {self.item})" if self.item else "")
        if self.item:
            return f"{self.file}, item {self.item}" + (f' of "{self.key}"' if self.key else "")
        sheet = f", sheet {self.sheet}" if self.sheet else ""
        return f"{self.file}{sheet}" + (f", row {self.row}" if self.row else "")


class Unreadable(InputError):
    """A file cannot be read past this place. The reason "it is X" reads as "FILE is X."."""

    def __init__(self, place: Place | Path, reason: str) -> None:
        rest = reason.removeprefix("it") if reason.startswith("it ") else f": {reason}"
        super().__init__(f"{place}{rest}.")
        self.place = place if isinstance(place, Place) else Place(place)
        self.reason = reason


def _refuse_number(text: str) -> NoReturn:
    raise ValueError(f"{text[:20]} is not a finite number, which JSON requires")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse_number(text)


# Not strict: a raw tab or line break inside a string can mean only one thing.
_DECODER = json.JSONDecoder(parse_constant=_refuse_number, parse_float=_finite, strict=False)
_NAN_AS_NULL = json.JSONDecoder(parse_constant=lambda _: None, parse_float=_finite, strict=False)


def parse_json(text: str | bytes, *, nan_is_null: bool = False) -> Json:
    """Raises ValueError for bad JSON, NaN, infinity and deep nesting. Bytes must be UTF-8."""
    if not isinstance(text, str):
        text = text.decode("utf-8-sig")
    try:
        value = (_NAN_AS_NULL if nan_is_null else _DECODER).decode(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    # Deep nesting needs many brackets, and `replace` finds them faster than `count` does.
    if len(text) - len(text.replace("{", "").replace("[", "")) > MAX_JSON_DEPTH:
        _check_depth(value)
    if "\\" in text and _SURROGATE_ESCAPE.search(text):
        # Half an emoji, left by a program that cut a string, cannot be stored as UTF-8.
        halves = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        return json.loads(halves.decode("utf-16", "replace"))
    return value


def syntax_fault(error: json.JSONDecodeError) -> str:
    """What to fix, for the slips that people and models make."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 20]
    if after.startswith(("//", "/*", "#")):
        return "it has no comments, so remove this one"
    if after.startswith("```"):
        return "remove the ``` lines around it"
    if after.startswith(("'", "“", "”")):
        return 'texts need straight double quotes (")'
    if after.startswith(("True", "False", "None")):
        return "write true, false and null as JSON does"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "remove the comma before the closing bracket"
    return f"{error.msg.removesuffix(' at')} at `{after.strip()}`" if after else "it ends too early"


def _check_depth(value: Json) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise ValueError(TOO_DEEP)


def as_json(value: object, depth: int = MAX_JSON_DEPTH) -> Json:
    """What YAML, Parquet or msgpack gave, in JSON's types. Raises ValueError for deep nesting."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, dict | list | tuple):
        return str(value)  # a time or a decimal
    if not depth:
        raise ValueError(TOO_DEEP)
    if isinstance(value, dict):
        return {str(as_json(key)): as_json(item, depth - 1) for key, item in value.items()}
    return [as_json(item, depth - 1) for item in value]


class DamagedArchive(Unreadable):
    """What came before the damage was good."""


class _Unpacked(io.RawIOBase):
    def __init__(self, path: Path, packed: BinaryIO) -> None:
        self._path = path
        self._packed = packed
        self._file = gzip.GzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Json) -> int:
        try:
            count = self._file.readinto1(buffer)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise DamagedArchive(
                self._path, "it is a gzip file that is cut off or damaged"
            ) from None
        if self._file.tell() > max(MAX_ROW_BYTES, MAX_INFLATION * self._packed.tell()):
            raise Unreadable(self._path, f"{INFLATES}. If that is right, unpack it first")
        return count


@contextmanager
def opened_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """A user's file, unpacked as it is read if it is gzip. Raises `Unreadable`."""
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(_GZIP)
            yield io.BufferedReader(_Unpacked(path, file)) if is_packed else file
    except OSError as error:
        raise Unreadable(path, f"it cannot be read: {error.strerror or error}") from None


def suffix_of(path: Path) -> str:
    """`.jsonl` for `a.jsonl` and for `A.JSONL.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def encoding_of(data: bytes, file: Path) -> str:
    """The codec for the bytes of a user's file. Raises `Unreadable`."""
    matches = from_bytes(
        data, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    # Test cases are often odd on purpose, so valid Unicode wins however messy it looks.
    match = min(matches, key=lambda each: each.encoding == _WINDOWS, default=None)
    if match is None or (match.encoding == _WINDOWS and match.chaos > _MOST_CHAOS):
        raise Unreadable(file, "it is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8")
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def guessed_word(path: Path) -> str | None:
    """Of a text file that is taken for Windows-1252, a word by which a person can check that."""
    sample = _sample(path, is_log=False)
    if encoding_of(sample, path) != _WINDOWS:
        return None
    words = re.split(r'[\s,;"]+', sample.decode(_WINDOWS, errors="replace"))
    return next((word[:40] for word in words if not word.isascii()), None)


def _sample(path: Path, is_log: bool) -> bytes:
    """The first blocks that are not plain ASCII. To be quick, only a log's start is searched."""
    sample = bytearray()
    with opened_bytes(path) as file, suppress(DamagedArchive):
        blocks = iter(lambda: file.read(_SAMPLE_BYTES), b"")
        searched = islice(blocks, _LOG_BLOCKS_SEARCHED if is_log else None)
        for block in islice((each for each in searched if not each.isascii()), _BLOCKS_SAMPLED):
            sample += block
        while not sample[-1:].isascii() and (more := file.read(4)):  # end on a whole character
            sample += more
    # The library decodes strictly, so one broken byte would turn all of a UTF-8 file into cp1252.
    text = sample.decode(errors="replace")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    is_wide = sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    is_mostly_utf8 = not is_wide and 2 * text.count("\ufffd") <= beyond_ascii
    return text.encode() if is_mostly_utf8 else bytes(sample)


@contextmanager
def opened_text(path: Path, *, is_log: bool = False) -> Iterator[TextIO]:
    """A user's file in its own encoding, with every line end as "\\n". Raises `Unreadable`.

    A log may be cut inside a character, which then reads as U+FFFD.
    """
    encoding = encoding_of(_sample(path, is_log), path)
    try:
        with opened_bytes(path) as raw:
            yield io.TextIOWrapper(raw, encoding, errors="replace" if is_log else "strict")
    except UnicodeError:
        raise Unreadable(path, "it mixes text encodings. Save it as UTF-8") from None


def read_text(
    path: Path, limit: int = MAX_ROW_BYTES, advice: str = "", *, is_log: bool = False
) -> str:
    """A user's file, whole. Past the limit it is refused, and `advice` ends the message."""
    with opened_text(path, is_log=is_log) as file:
        if path.stat().st_size <= limit and len(text := file.read(limit + 1)) <= limit:
            return text
    raise Unreadable(path, f"it is larger than the limit of {limit / 1e6:g} MB{advice}")


def text_lines(
    path: Path, limit: int = MAX_ROW_BYTES, *, is_log: bool = False
) -> Iterator[tuple[int, str | None]]:
    """Each line, with its end, after its number from 1. None stands for one past the limit."""
    with opened_text(path, is_log=is_log) as file:
        number = 0
        while line := file.readline(limit + 1):
            number += 1
            if is_longer(line, limit):
                yield number, None
                while line and not line.endswith("\n"):
                    line = file.readline(limit)
            else:
                # Files that were joined have a byte-order mark at the start of each part.
                yield number, line.removeprefix(_BYTE_ORDER_MARK)


def is_longer(text: str, limit: int) -> bool:
    """In bytes of UTF-8, which short texts need not be turned into."""
    return len(text) > limit // 4 and len(text.encode()) > limit
