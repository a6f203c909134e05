"""Giving labels, and finding the label of an output of a run or a census.

A census of logs uses the logs' own labels. Anything else keeps `labels.jsonl` in its
folder, where a row's id is CASE@DIGEST: it names one output, and applies to no other.
"""

import getpass
import json
import re
import subprocess
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.case import Case, Objective
from llmobs_tui.engine.core.conversation import (
    Conversation,
    Message,
    is_chat,
    messages_of,
    text_of,
    tool_calls_of,
)
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.data.labels import LabelFile, Labels, labels_path
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.view import RunView

FILE_NAME = "labels.jsonl"
_COPY_NAME = "labels.copy.jsonl"
# Of a step of a trace, the keys whose values differ on every call.
_VOLATILE = re.compile(
    r"(|.*(span|trace|parent|call|run)_?)id|.*(time|timestamp|duration|latency|_at|_ns|_ms)"
)


def output_digest(view: RunView, one_pass: Pass, case: str) -> str | None:
    """Of what the app answered and which tools it called. None while there is no output.

    The rest of a trace is left out, since its ids, times and results differ on every call. Of a
    whole conversation, every message counts.
    """
    if (recorded := view.output(one_pass, case)) is None:
        return None
    output = _said(recorded.output) if is_chat([recorded.output]) else recorded.output
    calls = [_said(each)[1:] for each in recorded.trace] if is_chat(recorded.trace) else []
    content = [output, calls, recorded.error]
    if (counts := recorded.conversation) and is_chat(recorded.trace):
        content += [[text_of(each) for each in recorded.trace], counts.cut_short]
    return _digest(content)


def label_digests(view: RunView, one_pass: Pass, case: str) -> list[str]:
    """Those that a label of this output may have. The first is of all that a person sees done."""
    if (digest := output_digest(view, one_pass, case)) is None:
        return []
    recorded = view.output(one_pass, case)
    steps = recorded and _steps(recorded.trace)
    return [_digest([digest, steps]), digest] if steps else [digest]


def _steps(trace: Json) -> list[Json]:
    """What was said on the way, or the steps of a trace that is no chat."""
    if is_chat(trace):
        return [text for each in trace if each["role"] != "tool" and (text := text_of(each))]
    return [
        {k: v for k, v in step.items() if not _VOLATILE.fullmatch(k.lower())}
        if isinstance(step, dict)
        else step
        for step in (trace if isinstance(trace, list) else [trace] if trace else [])
    ]


def _digest(content: Json) -> str:
    return sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def _said(message: Message) -> list[Json]:
    return [text_of(message), *([call.name, call.arguments] for call in tool_calls_of(message))]


def failing_with(labels: Mapping[str, Label], one_pass: Pass, objective: Objective) -> set[str]:
    """A label beats a score. A case with neither is no failure."""
    scored = {case for case, score in one_pass.scores().items() if objective.fails(score)}
    return (scored - labels.keys()) | {c for c, label in labels.items() if label.label == "fail"}


def conversation_of(view: RunView, one_pass: Pass, case_id: str) -> Conversation:
    case = view.cases()[case_id]
    recorded = view.output(one_pass, case_id)
    return as_conversation(case, *(recorded.output, recorded.trace) if recorded else (None, None))


def as_conversation(case: Case, output: Json, trace: Json) -> Conversation:
    given = case.input if is_chat(case.input) else [{"role": "user", "content": case.input}]
    start = 1 if case.input == [] else 0  # the assistant spoke first
    messages = (messages_of(given, trace, output) or [])[start:]
    about, tools = case.metadata or {}, case.tools or []
    error = about.get("error")
    return Conversation(case.id, messages, error, None, "", case.expected, about, tools)


def labels_in_folder(view: RunView, logs: Sequence[str], named: str | None) -> LogLabels:
    """Of the conversations that a census or a judge's check holds, whatever the logs hold now.

    Where the labels are out of reach, as in a folder that was sent away, it has its own copy.
    """
    paths = [Path(log) for log in logs]
    has_own = any((view.path / name).is_file() for name in (_COPY_NAME, FILE_NAME))
    if Path(named).is_file() if named else any(_is_in_reach(log, has_own) for log in paths):
        labels = LogLabels(paths, Path(named) if named else None)
    else:
        copied = LabelFile(view.path / _COPY_NAME).rows
        labels = LogLabels([], LabelFile(view.path / FILE_NAME, copied))
    if not labels.restore(view.path):
        for one_pass in (each.passes[0] for each in view.state.evaluations.values()):
            for case in view.cases():
                labels.add(conversation_of(view, one_pass, case))
        labels.finish()
    return labels


def _is_in_reach(log: Path, has_own: bool) -> bool:
    """A log that was renamed finds the labels that lie under its old name."""
    return log.exists() or labels_path(log).is_file() or (log.parent.is_dir() and not has_own)


def keep_copy(labels: Labels, folder: Path) -> None:
    """So that a folder still has its labels when the logs are gone, or it is sent away."""
    if isinstance(labels, LogLabels) and labels.rows and labels.path != folder / FILE_NAME:
        rows = (as_text(each.to_row()) + "\n" for each in labels.portable(labels.rows))
        write_atomically(folder / _COPY_NAME, rows)


class OutputLabels:
    """To add one: `Labeller(labels.file).give(Label(labels.id_of(one_pass, case), "fail"))`."""

    def __init__(self, view: RunView) -> None:
        self._view = view
        self._is_by_case = view.state.is_census

    @cached_property
    def file(self) -> Labels:
        """Raises `InputError` for one that cannot be read."""
        view = self._view
        if view.is_copy:
            return LabelFile(labels_path(view.inbox.path))
        if self._is_by_case:
            return labels_in_folder(view, view.state.settings.logs, view.state.settings.labels)
        return LabelFile(view.path / FILE_NAME)

    @property
    def are_any(self) -> bool:
        return bool(self.file.rows or self._view.inbox.read().old_labels)

    def id_of(self, one_pass: Pass, case: str) -> str | None:
        """What a row of the file calls this output. None while there is none to label."""
        return next(iter(self._names_of(one_pass, case)), None)

    def label_of(self, one_pass: Pass, case: str) -> Label | None:
        """The current label, with the case as its id."""
        self.file.refresh()
        current = ChainMap(self.file.current_labels, self._from_inbox(case))
        return self._among(current, one_pass, case)

    def on(self, one_pass: Pass) -> dict[str, Label]:
        """`label_of` for each case that has one."""
        self.file.refresh()
        current = self._from_inbox() | self.file.current_labels
        cases = {name if self._is_by_case else name.rpartition("@")[0] for name in current}
        return {c: label for c in sorted(cases) if (label := self._among(current, one_pass, c))}

    def failing(self, one_pass: Pass) -> set[str]:
        """For the census and the briefing. No score that decides anything goes by labels."""
        return failing_with(self.on(one_pass), one_pass, self._view.state.objective)

    def _names_of(self, one_pass: Pass, case: str) -> list[str]:
        if self._is_by_case:
            return [] if one_pass.output_at(case) is None else [case]
        return [f"{case}@{digest}" for digest in label_digests(self._view, one_pass, case)]

    def _among(self, current: Mapping[str, Label], one_pass: Pass, case: str) -> Label | None:
        names = self._names_of(one_pass, case)
        return next((replace(current[name], id=case) for name in names if name in current), None)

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
        file: Labels,
        author: str | None = None,
        *,
        position: Callable[[], int] = lambda: 0,
        corrects_unsigned: bool = False,
    ) -> None:
        """`position` is noted with each label, to order it among other things that can be undone.
        With `corrects_unsigned`, a label that has no author is replaced rather than voted against.
        """
        self.file, self._position = file, position
        self.author = (author or "").strip() or default_author()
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
        if before.label is not None and before.random:
            label = replace(label, random=True, pool=before.pool)
        elif label.random:
            label = replace(label, pool=self.file.draw())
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
