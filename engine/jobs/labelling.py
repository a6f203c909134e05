"""One person giving labels, on any screen: each is on disk at once, and can be undone."""

import getpass
import subprocess
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.store.labels import LabelFile


class _Change(NamedTuple):
    before: Label
    after: Label


class Labeller:
    def __init__(
        self,
        file: LabelFile,
        author: str | None = None,
        fingerprint_of: Callable[[str], str] = lambda case: "",
    ) -> None:
        self.file, self._fingerprint_of = file, fingerprint_of
        self.author = (author or "").strip() or default_author()
        self._done: list[_Change] = []
        self._undone: list[_Change] = []

    def own(self, case: str) -> Label | None:
        return self.file.authors(case).get(self.author)

    def give(self, label: Label) -> None:
        """Signs it. A conversation that was once drawn at random stays in the sample."""
        self.file.refresh()
        label = replace(label, seen=self._fingerprint_of(label.id))
        before = self.own(label.id) or Label(label.id, None)
        if before.label and before.random:
            label = replace(label, random=True)
        self._write(label)
        self._done.append(_Change(before, label))
        self._undone.clear()

    def undo(self) -> Label:
        """Writes the earlier label again, or withdraws a first one. Returns what it undid."""
        if not self._done:
            raise InputError("There is no label to undo.")
        self._write(self._done[-1].before)
        self._undone.append(self._done.pop())
        return self._undone[-1].after

    def redo(self) -> Label:
        if not self._undone:
            raise InputError("There is no label to redo.")
        self._write(self._undone[-1].after)
        self._done.append(self._undone.pop())
        return self._done[-1].after

    def observations(self) -> list[str]:
        """Everyone's, the commonest first and then the newest."""
        standing = reversed(self.file.standing.values())
        counts = Counter(each.observation for each in standing if each.label == "fail")
        return [text for text, _ in counts.most_common() if text]

    def _write(self, label: Label) -> None:
        self.file.append(replace(label, author=self.author, time=clock.now()))


def default_author() -> str:
    """git's user.name, or else the login."""
    with suppress(OSError):
        asked = subprocess.run(["git", "config", "user.name"], capture_output=True, check=False)
        if name := asked.stdout.decode(errors="replace").strip():
            return name
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""
