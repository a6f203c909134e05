"""The versions of a rubric, which its run keeps as files in place of commits."""

import hashlib
from collections.abc import Iterator
from difflib import unified_diff
from pathlib import Path

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import read_text_file, write_atomically
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView


def sha_of(text: str) -> str:
    return hashlib.blake2b(redact(text).encode(errors="replace"), digest_size=20).hexdigest()


def version_path(folder: RunFolder, sha: str) -> Path:
    return folder.path / "rubrics" / f"{sha}.md"


def write_version(folder: RunFolder, text: str) -> str:
    path = version_path(folder, sha := sha_of(text))
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, text + "\n")
    return sha


def read_version(folder: RunFolder, sha: str) -> str:
    path = version_path(folder, sha)
    text = (read_text_file(path) or "").removesuffix("\n") if path.is_file() else ""
    if sha_of(text) != sha:
        raise InputError(f"{path} is missing, or is no longer the rubric that was measured.")
    return text


def diff_between(folder: RunFolder, name: str, before: str, after: str) -> str:
    """Of two versions, in git's form, as changes to the file `name`."""
    old, new = (read_version(folder, sha).split("\n") for sha in (before, after))
    lines = unified_diff(old, new, f"a/{name}", f"b/{name}", lineterm="")
    return "\n".join([f"diff --git a/{name} b/{name}", *lines, ""])


def tuned_in(parent: Path, text: str) -> Iterator[RunFolder]:
    """The runs in `parent` that made this rubric out of another one."""
    sha = sha_of(text)
    for path in sorted(parent.glob(f"*/rubrics/{sha}.md")):
        folder = RunFolder(path.parent.parent)
        if folder.events.is_file() and RunView.attach(folder).state.created.start_sha != sha:
            yield folder
