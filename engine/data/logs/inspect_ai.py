"""Inspect AI's logs, as `.json` or as an `.eval` archive. Each epoch of a sample is a row."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import zstandard

from llmobs_tui.engine.core.conversation import Conversation, ends_in_answer, text_of
from llmobs_tui.engine.core.errors import MAX_ROW_BYTES, most_unpacked
from llmobs_tui.engine.core.json_input import INFLATES, ROW_TOO_LONG, Place, Unreadable, parse_json
from llmobs_tui.engine.core.messages import (
    at,
    chat_messages,
    items_of,
    mapping,
    objects,
    text_message,
    to_str,
    tokens_in,
    tool_definitions,
    without_nulls,
)
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.columns import id_text
from llmobs_tui.engine.data.logs.format import Context, Found, LogFormat, each_conversation
from llmobs_tui.engine.data.logs.rows import error_text
from llmobs_tui.engine.data.logs.spans import SourceScore, usage_of, with_scores
from llmobs_tui.engine.data.records import FileRecord, Skip, json_fault, kind_of

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_ATTACHMENT = "attachment://"
_ZSTANDARD = 93
_HEADERS = ("header.json", "_journal/start.json")  # a run that was stopped has only the second
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field
_DAMAGE = (
    *(zipfile.BadZipFile, zstandard.ZstdError, zlib.error, struct.error),
    *(EOFError, OSError, RuntimeError, ValueError),
)


def _recognises(record: Fields) -> bool:
    return "version" in record and isinstance(record.get("eval"), dict)


def _read(log: Fields, context: Context) -> Iterator[Found]:
    if not log.get("samples"):
        raise ValueError("this log of Inspect's was written without its samples")
    samples, score = objects(log["samples"], "samples"), context.options.columns.get("score")
    return each_conversation(samples, lambda sample: _conversation(sample, log["eval"], score))


def _conversation(sample: Fields, about: Fields, score: str | None) -> Conversation:
    error = error_text(sample.get("error"))
    given = _attached(sample.get("messages") or sample.get("input"), sample.get("attachments"))
    messages = (
        chat_messages(given) if isinstance(given, list) else [text_message("user", to_str(given))]
    )
    # An agent can submit its answer by a tool. After an error, the output is an earlier step's.
    answer = to_str(at(sample, "output", "completion"))
    spoken = [text_of(message) for message in messages if message["role"] == "assistant"]
    if answer and not (error or ends_in_answer(messages) or spoken[-1:] == [answer]):
        messages += chat_messages([text_message("assistant", answer)])
    name, epoch = id_text(sample.get("id")), sample.get("epoch", 1)
    metadata = mapping(sample.get("metadata")) | without_nulls(
        task=about.get("task"),
        model=about.get("model"),
        epoch=epoch,
        started=sample.get("started_at"),
        ended=sample.get("completed_at"),
        limit=sample.get("limit"),
    )
    for used in mapping(sample.get("model_usage")).values():
        usage = usage_of(None, None, at(used, "total_cost")) | tokens_in(used)
        for key, amount in usage.items():
            so_far = metadata.get(key)
            metadata[key] = amount + (so_far if isinstance(so_far, int | float) else 0)
    offered = [
        tool for event in items_of(sample.get("events")) for tool in items_of(at(event, "tools"))
    ]
    conversation = Conversation(
        name if epoch == 1 else f"{name}-epoch-{epoch}",
        messages,
        error,
        expected=sample.get("target") or None,
        metadata=metadata,
        tools=tool_definitions(_attached(offered, sample.get("attachments"))),
    )
    scores = list(_scores(mapping(sample.get("scores"))))
    # The first scorer is the one that Inspect itself shows, and the same for every sample.
    listed = [to_str(each.get("name")) for each in objects(about.get("scorers"), "scorers")]
    first = next(iter(listed or [each.name for each in scores]), "")
    return with_scores(conversation, scores, score or first)


def _scores(scores: Fields) -> Iterator[SourceScore]:
    for scorer, score in scores.items():
        value, reason = at(score, "value"), to_str(at(score, "explanation"))
        parts = value if isinstance(value, dict) else {"": value}
        for part, each in parts.items():
            grade = _GRADES.get(each, each) if isinstance(each, str) else each
            yield SourceScore(f"{scorer}.{part}" if part else scorer, grade, reason)


def _attached(value: Json, attachments: Json) -> Json:
    if not attachments:
        return value
    if isinstance(value, list):
        return [_attached(item, attachments) for item in value]
    if isinstance(value, dict):
        return {key: _attached(item, attachments) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(_ATTACHMENT):
        return at(attachments, value.removeprefix(_ATTACHMENT)) or value
    return value


def _unpack(path: Path) -> Iterator[FileRecord | Skip] | None:
    if kind_of(path) != "zip":
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            header = next((name for name in _HEADERS if name in archive.namelist()), None)
    except _DAMAGE:
        raise Unreadable(path, "it is a zip archive that is cut off or damaged") from None
    return _samples(path, header) if header else None


def _samples(path: Path, header_name: str) -> Iterator[FileRecord | Skip]:
    """Each sample as a log of its own in the `.json` form."""
    with zipfile.ZipFile(path) as archive:
        members = {member.filename: member for member in archive.infolist()}  # the last wins
        unpacked = sum(member.file_size for member in members.values())
        if unpacked > most_unpacked(path.stat().st_size):
            raise Unreadable(path, INFLATES)
        try:
            about = _member(path, archive, members[header_name]).get("eval") or {}
        except _DAMAGE as error:
            raise Unreadable(path, f"{header_name} cannot be read: {json_fault(error)}") from None
        names = [name for name in members if name.startswith("samples/") and name.endswith(".json")]
        for number, name in enumerate(sorted(names), 1):
            place = Place(path, item=number)
            try:
                sample = _member(path, archive, members[name])
            except _DAMAGE as error:
                yield Skip(place, f"{name} cannot be read: {json_fault(error)}")
            else:
                yield FileRecord(place, {"version": 2, "eval": about, "samples": [sample]})


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Fields:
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


FORMAT = LogFormat("inspect", "Inspect AI", _recognises, _read, _unpack)
