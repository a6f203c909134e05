"""Applies a model's edits: all of them, or none."""

import os
from collections.abc import Collection
from pathlib import Path

from llmobs_tui.engine.models.reply_text import storable
from llmobs_tui.engine.storage import read_text_file
from llmobs_tui.engine.values import Json, shorten


class EditFailed(Exception):
    """The message tells the model what to mend."""


def apply_file_edits(edits: Json, folder: Path, in_scope: Collection[str]) -> None:
    if not isinstance(edits, list) or not edits:
        raise EditFailed('"edits" must be a list with at least one edit.')
    texts: dict[str, str] = {}
    for edit in edits:
        if not isinstance(edit, dict) or not isinstance(edit.get("path"), str):
            raise EditFailed('Each edit must be an object with a "path".')
        path = os.path.normpath(edit["path"])
        if path not in texts:
            texts[path] = _current_text(path, folder, in_scope)
        texts[path] = _edited(texts[path], edit)
    for path, text in texts.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text.encode())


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
        return value.replace("\r\n", "\n").replace("\n", "\r\n") if "\r\n" in text else value

    if "content" in edit:
        return as_in_file("content")
    old, new = as_in_file("old"), as_in_file("new")
    if (times := text.count(old)) != 1:
        raise EditFailed(
            f'"old" must stand in {edit["path"]} exactly once, but {shorten(old, 200)!r} stands '
            f"there {times} times."
        )
    return text.replace(old, new)
