"""The built-in proposer: a model reads the briefing and the files, and answers with edits."""

import json
import os
import re
from collections.abc import Collection
from difflib import SequenceMatcher
from pathlib import Path

from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.core.files import read_text_file
from llmobs_tui.engine.core.redaction import MASK
from llmobs_tui.engine.core.values import Json, as_text, shorten, storable
from llmobs_tui.engine.models.chat import ChatRequest, KeyRefused, Model
from llmobs_tui.engine.models.prompts import json_objects, objects_with
from llmobs_tui.engine.search.proposers.proposal import (
    REMARKS,
    Briefing,
    Proposal,
    ProposalFailed,
    briefing_text,
    file_blocks,
    files_that_fit,
    remarks_in,
)

# About 60,000 tokens in all, which leaves room to answer in the context of common hosted models.
_FILE_CHARS = 180_000
_READ_ONLY_CHARS = 40_000
_MOST_READINGS = 2
_LINE_END = re.compile(r"\r?\n")
_REQUEST = f"""\
Answer with one JSON object and nothing else:
{{"summary": "what you changed and why, in a sentence or two",
 "edits": [{{"path": "a file", "old": "text that is in it only once", "new": "its replacement"}}]}}
To write a whole file, use {{"path": "a file", "content": "all of its text"}} as the edit.
Add any of these keys to tell the engineer something. With one of them, "edits" may be empty:
{REMARKS}
To see other files of the repository first, answer only {{"read": ["a file"]}}."""


class EditFailed(Exception):
    """The message tells the model what to fix."""


def apply_file_edits(edits: Json, folder: Path, in_scope: Collection[str]) -> None:
    if not isinstance(edits, list) or not edits:
        raise EditFailed('"edits" must be a list with at least one edit.')
    texts: dict[str, str] = {}
    before: dict[str, str] = {}
    for edit in edits:
        if not isinstance(edit, dict) or not isinstance(edit.get("path"), str):
            raise EditFailed('Each edit must be an object with a "path".')
        path = os.path.normpath(edit["path"])
        if path not in texts:
            texts[path] = before[path] = _current_text(path, folder, in_scope)
        texts[path] = _edited(texts[path], edit)
    for path, text in texts.items():
        _check_edited(path, before[path], text)
    for path, text in texts.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text.encode())


def _check_edited(path: str, before: str, after: str) -> None:
    if after.count(MASK) > before.count(MASK):
        raise EditFailed(f"{MASK} stands for a secret. Edit {path} around it.")
    if path.endswith(".json") and not _json_fault(before) and (fault := _json_fault(after)):
        raise EditFailed(f"{path} would no longer be JSON: {fault}.")


def _json_fault(text: str) -> str | None:
    try:
        json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        return str(error)
    return None


def _current_text(path: str, folder: Path, in_scope: Collection[str]) -> str:
    file = folder / path
    if path in in_scope and not file.is_symlink():
        if (text := read_text_file(file)) is None:
            raise EditFailed(f"{path} is not a text file.")
        return text
    # A new file may go beside one in scope. Whether the scope covers it is settled at the commit.
    is_beside = os.path.dirname(path) in {os.path.dirname(each) for each in in_scope}
    if is_beside and path.isprintable() and len(file.name) < 200 and not os.path.lexists(file):
        return ""
    raise EditFailed(f"{shorten(path, 200)} is not one of the files in scope.")


def _edited(text: str, edit: dict[str, Json]) -> str:
    def as_in_file(key: str) -> str:
        if not isinstance(edit.get(key), str):
            raise EditFailed('Each edit needs "old" and "new" as strings, or else "content".')
        value = storable(edit[key])
        # The prompt showed the file sealed, and with plain line ends.
        if "<\u200b" not in text:
            value = value.replace("<\u200b", "<")
        return value.replace("\r\n", "\n") if "\r\n" in text else value

    if "content" in edit:
        return _replaced(text, 0, len(text), as_in_file("content"))
    old, new = as_in_file("old"), as_in_file("new")
    places = list(re.finditer(r"\r?\n".join(map(re.escape, old.split("\n"))), text))
    if (times := len(places)) != 1:
        raise EditFailed(
            f'"old" must stand in {edit["path"]} exactly once, but {shorten(old, 200)!r} stands '
            f"there {times} times."
        )
    return _replaced(text, *places[0].span(), new)


def _replaced(text: str, start: int, end: int, new: str) -> str:
    """A line that stays keeps its line end, and a new one ends like the line that it follows."""
    if "\r\n" not in text:
        return text[:start] + new + text[end:]
    old_lines, new_lines = _LINE_END.split(text[start:end]), new.split("\n")
    ends = _LINE_END.findall(text[start:end])
    unchanged = SequenceMatcher(None, old_lines, new_lines).get_matching_blocks()
    kept = {
        in_new + step: ends[in_old + step]
        for in_old, in_new, size in unchanged
        for step in range(min(size, len(ends) - in_old))
    }
    line_end = (_LINE_END.findall(text, start) or _LINE_END.findall(text)[-1:])[0]
    pieces = []
    for number, line in enumerate(new_lines[:-1]):
        line_end = kept.get(number, line_end)
        pieces.append(line + line_end)
    return "".join([text[:start], *pieces, new_lines[-1], text[end:]])


class ModelProposer:
    def __init__(self, model: Model) -> None:
        self._model = model

    async def propose(self, briefing: Briefing, folder: Path) -> Proposal:
        contents = files_that_fit(briefing.files, folder, _FILE_CHARS)
        if not contents:
            raise ProposalFailed(
                f"No file in scope is UTF-8 text of at most {_FILE_CHARS:,} characters, which is "
                "what the built-in proposer can edit. Use a proposer command."
            )
        ask = _REQUEST
        if unseen := len(briefing.files) - len(contents):
            ask = f"{unseen} of the files in scope are too long to show, or are not text.\n{ask}"
        contents |= files_that_fit(briefing.read_only, folder, _READ_ONLY_CHARS)
        request = ChatRequest.of(briefing_text(briefing, ask, contents))
        reply = await self._ask(request)
        for _ in range(_MOST_READINGS):
            if (wanted := _files_asked_for(reply)) is None:
                break
            request = request.followed_by(reply, _reading(wanted, briefing, folder))
            reply = await self._ask(request)
        try:
            return self._apply(reply, briefing, folder)
        except EditFailed as failure:
            complaint = f"Nothing was changed: {failure} Send the whole JSON object again."
        try:
            reply = await self._ask(request.followed_by(reply, complaint))
            return self._apply(reply, briefing, folder)
        except EditFailed as failure:
            raise ProposalFailed(f"The model's edit failed twice: {failure}") from None

    async def _ask(self, request: ChatRequest) -> str:
        try:
            return await self._model.ask(request)
        except KeyRefused as error:  # no later iteration would fare better
            raise RunStopped(
                f"The proposer's model, {self._model.label}, cannot be used. {error.message} "
                "Resume the run once that is fixed."
            ) from error

    def _apply(self, reply: str, briefing: Briefing, folder: Path) -> Proposal:
        answers = objects_with("edits", reply) or [
            each for each in json_objects(reply) if remarks_in(each, briefing)
        ]
        if not answers:
            raise EditFailed('The reply holds no whole JSON object with "edits".')
        answer = answers[-1]
        summary = storable(as_text(answer.get("summary") or ""))
        remarks = remarks_in(answer, briefing)
        if answer.get("edits") or not (remarks or summary):
            apply_file_edits(answer.get("edits"), folder, briefing.files)
        elif not remarks:
            remarks = remarks_in({"out_of_scope": summary}, briefing)
        return Proposal(summary, self._model.label, remarks)


def _files_asked_for(reply: str) -> list[str] | None:
    asks = [each["read"] for each in objects_with("read", reply) if not each.get("edits")]
    if not asks or not asks[-1]:
        return None
    return [
        os.path.normpath(str(path))
        for path in (asks[-1] if isinstance(asks[-1], list) else asks[-1:])
    ]


def _reading(paths: list[str], briefing: Briefing, folder: Path) -> str:
    readable = [path for path in paths if path in briefing.repository_files]
    contents = files_that_fit(readable, folder, _READ_ONLY_CHARS)
    parts = list(file_blocks(contents, briefing))
    if unseen := len(set(paths)) - len(contents):
        parts.append(f"{unseen} of those are not in the list, too long to show, or not text.")
    return "\n\n".join([*parts, "Now answer with the JSON object."])
