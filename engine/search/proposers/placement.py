"""Where a new line goes in a user's files, and what it must look like there.

The small model cannot rewrite a file without losing text, so it only ever supplies a line's words.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.base.files import read_text_file
from llmobs_tui.engine.base.limits import MAX_ROW_BYTES
from llmobs_tui.engine.base.values import on_one_line

_PROSE_SUFFIXES = ("", ".txt", ".md", ".prompt", ".rst", ".j2", ".jinja", ".jinja2")
_LONGEST_PATTERN = 1000
_OPENING = r"""[\s\-*"'(\[{]*"""
_SEPARATOR = r"""["']?\s*(?:->|=>|→|[:=,;|\t])\s*["']?"""
_CLOSING = r"""["'][)\]}]?,?\s*|\s*"""
# With these gone, a phrase cannot break out of a string, a CSV cell or a format field.
_UNSAFE_IN_PHRASE = re.compile(r"[^\w\s'’$€£%&/.?!-]")


@dataclass(frozen=True)
class TextFile:
    name: str
    path: Path
    lines: list[str]  # with their endings

    @property
    def is_prose(self) -> bool:
        return self.path.suffix.lower() in _PROSE_SUFFIXES

    def insert(self, after: int, line: str) -> None:
        """Put a line after the first `after` ones, keeping every other byte of the file."""
        ending = "\r\n" if self.lines and self.lines[0].endswith("\r\n") else "\n"
        head, tail = "".join(self.lines[:after]), "".join(self.lines[after:])
        if head and not head.endswith("\n"):
            head += ending
        self.path.write_bytes((head + line + ending + tail).encode())


@dataclass(frozen=True)
class Slot:
    """A place for a line that holds one phrase."""

    file: TextFile
    after: int
    before_phrase: str
    after_phrase: str

    def line(self, phrase: str) -> str:
        words = on_one_line(_UNSAFE_IN_PHRASE.sub(" ", phrase))
        if self.before_phrase.endswith("'"):
            words = words.replace("'", "’")
        return self.before_phrase + words + self.after_phrase if words else ""


def read_text_files(folder: Path, names: Sequence[str]) -> list[TextFile]:
    files = []
    for name in names:
        path = folder / name
        if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_ROW_BYTES:
            continue
        if (text := read_text_file(path)) is not None:
            files.append(TextFile(name, path, re.findall(r"[^\n]*\n|[^\n]+", text)))
    return files


def slot_for_examples(files: Sequence[TextFile], label: str) -> Slot | None:
    return _beside_examples(files, label) or _in_prompt(files, label)


def _beside_examples(files: Sequence[TextFile], label: str) -> Slot | None:
    """After the last line that pairs this label with a phrase, and in the shape of that line."""
    by_file = [list(_paired_lines(file, label)) for file in files]
    slots = max(by_file, key=len, default=[])
    return slots[-1] if slots else None


def _in_prompt(files: Sequence[TextFile], label: str) -> Slot | None:
    """The end of a prompt that names this label among its choices."""
    named = re.compile(rf"(?<!\w){re.escape(label)}(?!\w)")
    for file in files:
        if file.is_prose and any(map(named.search, file.lines)):
            return Slot(file, len(file.lines), 'For an input like "', f'", answer {label}.')
    return None


def _paired_lines(file: TextFile, label: str) -> Iterator[Slot]:
    name = re.escape(label)
    phrase = r"""[^\s"'\[{(](?:[^"]*[^\s"'])?""" if file.is_prose else r"""\w[^"(){}\[\]]*?"""
    shapes = (
        re.compile(f"({_OPENING}{name}{_SEPARATOR}){phrase}({_CLOSING})"),
        re.compile(f"({_OPENING}){phrase}({_SEPARATOR}{name}(?:{_CLOSING}))"),
    )
    for number, line in enumerate(file.lines, 1):
        if label not in line or len(line) > _LONGEST_PATTERN:
            continue
        text = line.rstrip("\r\n").removeprefix("\ufeff")
        if pair := shapes[0].fullmatch(text) or shapes[1].fullmatch(text):
            before, after = pair.groups()
            is_table = file.path.suffix.lower() in (".csv", ".tsv")
            # In code, only a quoted phrase is text, and only an item with a comma can be followed.
            is_item = before.endswith(('"', "'")) and after.rstrip().endswith(",")
            if file.is_prose or is_table or is_item:
                yield Slot(file, number, before, after)
