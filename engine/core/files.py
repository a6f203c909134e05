"""Files that survive a kill: whole-file replacement, and append-only lines."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from llmobs_tui.engine.core.redaction import redact

_TAIL_BLOCK = 65_536


def write_atomically(
    path: Path, text: str | Iterable[str], mask: Callable[[str], str] = redact
) -> None:
    """Replace `path`, so that a reader sees the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_native_id()}.tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines(map(mask, [text] if isinstance(text, str) else text))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_text_file(path: Path) -> str | None:
    """With its own line ends. None for what is not UTF-8 text."""
    try:
        text = path.read_bytes().decode()
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


def read_lines(path: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each whole line from byte `start` on, with its offset. A half-written last one is left."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(start)
        for line in file:
            if not line.endswith(b"\n"):
                return
            yield start, line
            start += len(line)


class LineAppender:
    """Appends lines unbuffered. The caller makes sure that it is the file's only writer."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        self.size = self._end_of_last_whole_line()
        self._file.truncate(self.size)

    def append(self, line: str) -> int:
        """Write one line, with keys masked, and return its offset."""
        data = redact(line).encode("utf-8", "replace") + b"\n"
        offset = self.size
        try:
            written = self._file.write(data)
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            # On a full disk, half a line must not stay in front of the next one.
            self._file.truncate(offset)
            raise
        self.size += written
        return offset

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _end_of_last_whole_line(self) -> int:
        end = self._file.seek(0, os.SEEK_END)
        while end > 0:
            start = self._file.seek(max(0, end - _TAIL_BLOCK))
            newline = self._file.read(end - start).rfind(b"\n")
            if newline >= 0:
                return start + newline + 1
            end = start
        return 0
