"""Inspect AI's `.eval` file: a zip whose members may use Zstandard, which `zipfile` cannot read."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import zstandard

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.json_input import INFLATES, ROW_TOO_LONG, parse_json
from llmobs_tui.engine.base.limits import MAX_ROW_BYTES, most_unpacked
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.cases.json_records import json_fault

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
