"""Brings a change into the user's working tree: every file or none, with no commit."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.apps.git import FILE_MODES, GitFailed, Repository, tree_of
from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.values import listed

_ABSENT = "000000"
_EXECUTABLE = FILE_MODES[1]


class NotApplied(ExpectedError):
    title = "Not applied"


class _Conflict(Exception):
    pass


@dataclass(frozen=True)
class _Content:
    data: bytes | None  # None: there is no file
    permissions: int | None = None


def apply_change(repo: Repository, start: str, best: str) -> list[str]:
    """Merges with what the user has edited since. Gives the paths that it wrote or removed."""
    fields = repo.git.records("diff-tree", "-r", "-z", "--no-renames", start, best)
    edits: dict[str, tuple[_Content, _Content]] = {}
    conflicts = []
    for summary, path in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode = summary[1:].split()[:2]
        try:
            now = _read(repo.root / path)
            old, new = _stored(repo, start, path, old_mode), _stored(repo, best, path, new_mode)
            merged = _Content(_merge(repo, now.data, old, new), _permit(now, old_mode, new_mode))
        except _Conflict:
            conflicts.append(path)
            continue
        if merged != now and (merged.data, now.data) != (None, None):
            edits[path] = (now, merged)
    if conflicts:
        raise NotApplied(
            f"The change conflicts with your edits to {listed(conflicts)}, so no file was touched. "
            f"See it with `git diff {start[:12]} {best[:12]}`. To resolve the conflict by hand, "
            "commit your work and pipe that diff into `git apply --3way`."
        )
    if not edits:
        raise NotApplied("The change is already applied: your working tree has all of it.")
    _write_all(repo.root, edits)
    return list(edits)


def _read(file: Path) -> _Content:
    if os.path.realpath(file) != str(file) or (file.exists() and not file.is_file()):
        raise _Conflict
    return _Content(file.read_bytes(), file.stat().st_mode) if file.exists() else _Content(None)


def _stored(repo: Repository, sha: str, path: str, mode: str) -> bytes | None:
    if mode == _ABSENT:
        return None
    if mode not in FILE_MODES:
        raise _Conflict
    return repo.git.file_at(sha, path)


def _merge(
    repo: Repository, now: bytes | None, old: bytes | None, new: bytes | None
) -> bytes | None:
    if now == old:
        return new
    if new in (now, old):
        return now
    if now is None or old is None or new is None:
        raise _Conflict
    if (b"\r\n" in now) != (b"\r\n" in old):
        # Git converts line ends on the way in or out. The user's file keeps its own.
        line_end = b"\r\n" if b"\r\n" in now else b"\n"
        old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", line_end) for text in (old, new))
    with tempfile.TemporaryDirectory() as scratch:
        files = {f"{scratch}/{number}": data for number, data in enumerate((now, old, new))}
        for file, data in files.items():
            Path(file).write_bytes(data)
        try:
            return repo.git.run("merge-file", "--stdout", *files)
        except GitFailed:
            raise _Conflict from None


def _permit(now: _Content, old_mode: str, new_mode: str) -> int | None:
    if (old_mode == _EXECUTABLE) == (new_mode == _EXECUTABLE):
        return now.permissions
    permissions = now.permissions or 0o644
    if new_mode == _EXECUTABLE:
        return permissions | (permissions & 0o444) >> 2
    return permissions & ~0o111


def _write_all(root: Path, edits: dict[str, tuple[_Content, _Content]]) -> None:
    written = []
    try:
        for path, (before, after) in edits.items():
            _write(root / path, after)
            written.append((path, before))
    except BaseException as failure:
        for done, before in written:
            _write(root / done, before)
        if isinstance(failure, OSError):
            cause = f"{path} cannot be written: {failure.strerror}. No file was changed."
            raise NotApplied(cause) from None
        raise


def _write(file: Path, content: _Content) -> None:
    """Not `write_atomically`: these are the user's bytes, with nothing masked or re-encoded."""
    if content.data is None:
        file.unlink(missing_ok=True)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".llmobs-tui.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content.data)
        if content.permissions is not None:
            draft.chmod(content.permissions)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def commit_change(repo: Repository, start: str, best: str, onto: str, message: str) -> str:
    """`onto` with the change merged in, or `onto` itself if it has it. No file is touched."""
    modes = {sha: tree_of(repo.root, sha).modes for sha in (onto, start, best)}
    entries, conflicts = [], []
    for path in repo.git.records(
        "diff-tree", "-r", "-z", "--name-only", "--no-renames", start, best
    ):
        try:
            now, old, new = (
                repo.git.run("cat-file", "blob", f"{sha}:{path}") if path in modes[sha] else None
                for sha in (onto, start, best)
            )
            merged = _merge(repo, now, old, new)
        except (_Conflict, GitFailed):
            conflicts.append(path)
            continue
        if merged is None and now is not None:
            entries.append(f"0 {'0' * len(onto)}\t{path}\0")
        elif merged is not None and merged != now:
            blob = repo.git.run("hash-object", "-w", "--stdin", stdin=merged).decode().strip()
            entries.append(f"{modes[best].get(path, FILE_MODES[0])} {blob}\t{path}\0")
    if conflicts:
        raise InputError(
            f"{message} conflicts with your edits to {listed(conflicts)}. See it with "
            f"`git diff {start[:12]} {best[:12]}`, and bring it in by hand, or undo those edits."
        )
    if not entries:
        return onto
    with tempfile.TemporaryDirectory() as scratch:
        git = repo.git.using(GIT_INDEX_FILE=f"{scratch}/index")
        git.run("read-tree", onto)
        git.run("update-index", "-z", "--index-info", stdin=os.fsencode("".join(entries)))
        return git.commit_index(onto, message)
