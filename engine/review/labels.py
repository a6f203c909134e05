"""Giving labels, and finding the label of an output of a run or a census.

A census of logs uses the logs' own file of labels. Anything else keeps `labels.jsonl` in its
folder, where a row's id is CASE@DIGEST: it names one output, and applies to no other.
"""

import getpass
import json
import subprocess
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.case import Objective
from llmobs_tui.engine.core.conversation import Message, is_chat, text_of, tool_calls_of
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.data.labels import LabelFile, labels_path, open_labels
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.view import RunView

FILE_NAME = "labels.jsonl"
_COPY_NAME = "labels.copy.jsonl"


def output_digest(view: RunView, one_pass: Pass, case: str) -> str | None:
    """Of what the app answered and which tools it called. None while there is no output.

    The rest of a trace is left out, since its ids, times and results differ on every call.
    """
    if (recorded := view.output(one_pass, case)) is None:
        return None
    output = _said(recorded.output) if is_chat([recorded.output]) else recorded.output
    calls = [_said(each)[1:] for each in recorded.trace] if is_chat(recorded.trace) else []
    content = json.dumps([output, calls, recorded.error], sort_keys=True)
    return sha256(content.encode()).hexdigest()[:12]


def _said(message: Message) -> list[Json]:
    return [text_of(message), *([call.name, call.arguments] for call in tool_calls_of(message))]


def failing_with(labels: Mapping[str, Label], one_pass: Pass, objective: Objective) -> set[str]:
    """A label beats a score. A case with neither is no failure."""
    scored = {case for case, score in one_pass.scores().items() if objective.fails(score)}
    return (scored - labels.keys()) | {c for c, label in labels.items() if label.label == "fail"}


class OutputLabels:
    """To add one: `Labeller(labels.file).give(Label(labels.id_of(one_pass, case), "fail"))`."""

    def __init__(self, view: RunView) -> None:
        self._view = view
        self._is_by_case = view.state.is_census

    @cached_property
    def file(self) -> LabelFile:
        """Raises `InputError` for one that cannot be read."""
        view = self._view
        if view.is_copy:
            return LabelFile(labels_path(view.inbox.path))
        if beside_logs := self._beside_logs():
            return beside_logs
        return LabelFile(view.path / FILE_NAME, LabelFile(view.path / _COPY_NAME).rows)

    @property
    def are_any(self) -> bool:
        return bool(self.file.rows or self._view.inbox.read().old_labels)

    def id_of(self, one_pass: Pass, case: str) -> str | None:
        """What a row of the file calls this output. None while there is none to label."""
        digest = output_digest(self._view, one_pass, case)
        return digest and (case if self._is_by_case else f"{case}@{digest}")

    def label_of(self, one_pass: Pass, case: str) -> Label | None:
        """The current label, with the case as its id."""
        self.file.refresh()
        name = self.id_of(one_pass, case) or ""
        label = self.file.current_labels.get(name) or self._from_inbox(case).get(name)
        return label and replace(label, id=case)

    def on(self, one_pass: Pass) -> dict[str, Label]:
        """`label_of` for each case that has one."""
        self.file.refresh()
        current = self._from_inbox() | self.file.current_labels
        cases = {name if self._is_by_case else name.rpartition("@")[0] for name in current}
        found = {case: current.get(self.id_of(one_pass, case) or "") for case in sorted(cases)}
        return {case: replace(label, id=case) for case, label in found.items() if label}

    def failing(self, one_pass: Pass) -> set[str]:
        """For the census and the briefing. No score that decides anything goes by labels."""
        return failing_with(self.on(one_pass), one_pass, self._view.state.objective)

    def keep_copy(self) -> None:
        """So that a census still has its labels when the logs are gone, or it is sent away."""
        if self.file.rows and self.file.path != self._view.path / FILE_NAME:
            rows = (json.dumps(each.to_row(), ensure_ascii=False) + "\n" for each in self.file.rows)
            write_atomically(self._view.path / _COPY_NAME, rows)

    def _beside_logs(self) -> LabelFile | None:
        settings = self._view.state.settings
        logs = [Path(log) for log in settings.logs]
        named = Path(settings.labels) if settings.labels else None
        is_there = logs and (named.is_file() if named else logs[0].exists())
        return open_labels(logs, named) if is_there else None

    def _from_inbox(self, only: str | None = None) -> dict[str, Label]:
        old = self._view.inbox.read().old_labels.placed(self._view.state, is_own=True)
        return {
            name: label
            for one_pass, label in old
            if one_pass and only in (None, label.id) and (name := self.id_of(one_pass, label.id))
        }


class _Change(NamedTuple):
    before: Label
    after: Label
    position: int


class Labeller:
    """One person giving labels, on any screen. Each is on disk at once, and can be undone."""

    def __init__(
        self,
        file: LabelFile,
        author: str | None = None,
        *,
        fingerprint_of: Callable[[str], str] | None = None,
        position: Callable[[], int] = lambda: 0,
        corrects_unsigned: bool = False,
    ) -> None:
        """Without `fingerprint_of`, a label stays tied to the conversation of the one before it.

        `position` is noted with each label, to order it among other things that can be undone.
        With `corrects_unsigned`, a label that has no author is replaced rather than voted against.
        """
        self.file, self._position = file, position
        self.author = (author or "").strip() or default_author()
        self._fingerprint_of = fingerprint_of or (lambda case: file.fingerprints().get(case, ""))
        self._unsigned = {
            c for c in file.current_labels if corrects_unsigned and [*file.authors(c)] == [""]
        }
        self.done: list[_Change] = []
        self.undone: list[_Change] = []

    def own(self, case: str) -> Label | None:
        return self.file.authors(case).get(self._signer(case))

    def overruled_by(self, case: str) -> Label | None:
        """The label that counts in place of this person's, where it says the opposite."""
        own, current = self.own(case), self.file.current_labels.get(case)
        return current if own and current and own.label != current.label else None

    def give(self, label: Label) -> None:
        """Signs it. A conversation that was once drawn at random stays in the sample."""
        self.file.refresh()
        before = self.own(label.id) or Label(label.id, None)
        is_random = label.random or (before.label is not None and before.random)
        label = replace(label, random=is_random, seen=self._fingerprint_of(label.id))
        self._write(label)
        self.done.append(_Change(before, label, self._position()))
        self.undone.clear()

    def undo(self) -> Label:
        """Writes the earlier label again, or withdraws a first one. Returns what it undid."""
        if not self.done:
            raise InputError("There is no label to undo.")
        self._write(self.done[-1].before)
        self.undone.append(self.done.pop())
        return self.undone[-1].after

    def redo(self) -> Label:
        if not self.undone:
            raise InputError("There is no label to redo.")
        self._write(self.undone[-1].after)
        self.done.append(self.undone.pop())
        return self.done[-1].after

    def observations(self) -> list[str]:
        """Everyone's, the commonest first and then the newest."""
        labels = reversed(self.file.current_labels.values())
        counts = Counter(each.observation for each in labels if each.label == "fail")
        return [text for text, _ in counts.most_common() if text]

    def _signer(self, case: str) -> str:
        return "" if case in self._unsigned else self.author

    def _write(self, label: Label) -> None:
        self.file.append(replace(label, author=self._signer(label.id), time=clock.now()))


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
