"""Which earlier trace a trace without a session goes on from."""

import sqlite3
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import takewhile
from typing import NamedTuple

from llmobs_tui.engine.core.conversation import Message, tool_calls_of
from llmobs_tui.engine.data.logs.history import ToolRun, spelled
from llmobs_tui.engine.data.logs.threads import SHORTEST_QUOTE
from llmobs_tui.engine.data.logs.trace import Key, ModelCall, Trace, key_of, texts_in

_TABLE = """
    CREATE TABLE ends (mark, is_open, trace, position, name, voice, tokens, start, end);
    CREATE INDEX open_ends ON ends (mark, is_open);
    CREATE INDEX trace_ends ON ends (trace);
"""
_LATEST = "SELECT * FROM ends WHERE mark = ? AND is_open = ? ORDER BY rowid DESC LIMIT ?"
_NEAR = 50  # how many traces back one is looked for, where no id or history names it
_LONGEST_PAUSE = 30 * 60 * 10**9
_BY_TIME = (
    "The provider kept the history, and no id links the calls. They are joined by their prompt, "
    "tokens and times."
)
_UNLINKED = "It may go on from another conversation, whose history the provider kept."
_ALONE = "It may be a title's, a judge's or a guardrail's call, with nothing to link it."


class Member(NamedTuple):
    """The conversation that a trace belongs to."""

    position: int
    name: str


class _End(NamedTuple):
    mark: bytes
    is_open: bool  # no trace has gone on from it yet
    trace: int
    position: int
    name: str
    voice: str
    tokens: int
    start: int
    end: int


@dataclass(slots=True)
class Ends:
    """What a trace starts from, and the marks by which a later one can know it."""

    wants: list[tuple[bytes, str, bool]] = field(default_factory=list)  # voice; whether for good
    marks: list[tuple[bytes, str]] = field(default_factory=list)  # each with its call's voice
    twin: bytes = b""  # its one call, which another library may have recorded too
    voice: str = ""
    question: str = ""
    answer: str = ""
    tokens: tuple[int, int] = (0, 0)  # sent with its first call, and with its last
    start: int = 0
    end: int = 0
    has_only_results: bool = False
    is_fresh: bool = False  # a call to the Responses API that names no history
    is_waiting: bool = False  # for a tool's result
    seems_side_job: bool = False
    has_prompt: bool = False
    is_bare: bool = False  # its call has no content
    has_failed: bool = False


def ends_of(trace: Trace) -> Ends:
    calls = [call for call in trace.calls if not call.holder] or trace.calls
    if not calls:
        return _bare_ends(trace)
    first, last = calls[0], calls[-1]
    ends = Ends(voice=first.voice, question=first.question, answer=last.answer)
    ends.start, ends.end = min(first.span.start, trace.start), max(e.end for e in trace.spans)
    first_tokens, last_tokens = (int(e.span.usage.get("input_tokens", 0)) for e in (first, last))
    ends.tokens = first_tokens, last_tokens
    ends.has_only_results = first.has_only_results and bool(first.keys)
    ends.is_fresh = first.span.call_id.startswith("resp") and not (
        first.resent or first.span.follows
    )
    ends.is_waiting, ends.has_prompt = last.wants_tools, bool(first.prompt)
    ends.seems_side_job = all(call.seems_side_job and not call.wants_tools for call in calls)
    own: set[bytes] = set()
    for call in calls:
        if own.isdisjoint(wanted := _wanted(call)):
            takes_it = bool(call.reply) and not call.asks_as_the_user
            ends.wants += [(mark, call.voice, takes_it) for mark in wanted]
        own.update(marks := _marks(call, trace.told, is_last=call is last))
        ends.marks += [(mark, call.voice) for mark in marks]
    ends.has_failed = bool(last.span.error)
    ends.marks += [(_mark("id", e.span.call_id), "") for e in trace.calls if e.span.call_id]
    if len(trace.spans) == 1:
        ends.twin = _twin(first)
    else:
        ends.marks += [(_twin(call), "") for call in trace.calls]
    return ends


def _bare_ends(trace: Trace) -> Ends:
    if trace.tools and not trace.records:  # a tool's span that is a trace of its own
        run = ToolRun.of(trace.tools[0])
        marks = _mark("result", run.call_id), _mark("arguments", spelled(run.arguments))
        return Ends(wants=[(mark, "", False) for mark in marks])
    if len(trace.records) != 1:
        return Ends()
    # A provider's own client may write a span with no content beside an instrumentation's.
    span = trace.records[0].span
    twin = _mark("id", span.call_id) if span.call_id else b""
    return Ends(
        twin=twin, start=span.start, end=span.end, is_bare=True, has_failed=bool(span.error)
    )


def _wanted(call: ModelCall) -> list[bytes]:
    results = [_mark(*key) for key in call.keys[:1] if key[0] == "result"]
    if call.span.follows:
        return [_mark("response", call.span.follows), *results]
    if resent := call.resent:
        place = max(n for n, key in enumerate(call.keys) if key[0] == "assistant")
        return _history(
            call.keys[:place], takewhile(lambda each: each is not resent, call.sent), resent
        )
    return results


def _marks(call: ModelCall, told: Message | None, *, is_last: bool) -> list[bytes]:
    if not (reply := call.reply):
        return []
    marks = _history(call.keys, call.sent, reply)
    marks += [_mark("result", each.id) for each in tool_calls_of(reply) if each.id]
    marks += [_mark("arguments", spelled(each)) for each in call.arguments]
    if call.span.call_id.startswith("resp"):
        marks.append(_mark("response", call.span.call_id))
    if is_last and told and key_of(told) != key_of(reply):
        marks += _history(call.keys, call.sent, told)
    asked = (text for text in texts_in(call.arguments) if len(text) >= SHORTEST_QUOTE)
    marks += [_mark("asked", text, is_last) for text in asked]
    return marks


def _history(keys: list[Key], sent: Iterable[Message], reply: Message) -> list[bytes]:
    """The surest first. Many apps resend what was said, and leave out tools and attachments."""
    said = [key for key in keys if key[0] in ("user", "assistant") and len(key) == 2]
    ids = [call.id for call in tool_calls_of(reply)]
    parts = (each["content"] for each in sent if isinstance(each["content"], list))
    attached = [part for each in parts for part in each if part["type"] != "text"]
    plain = _mark(said, key_of(reply))
    return [*(_mark(plain, each) for each in (ids, attached) if any(each)), plain]


def _twin(call: ModelCall) -> bytes:
    return _mark("twin", call.voice, call.keys, [key_of(each) for each in call.received])


def _mark(*parts: object) -> bytes:
    return blake2b(repr(parts).encode(), digest_size=16).digest()


class Links:
    """Is given the traces oldest first. It keeps their ends on disk."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        db.executescript(_TABLE)
        self._recent: deque[tuple[Ends, Member]] = deque(maxlen=_NEAR)

    def join(self, ends: Ends, alone: Member, session: Member | None) -> tuple[Member, str]:
        """The trace's conversation, and any doubt about that."""
        marks, doubt = list(ends.marks), ""
        member = self._by_history(ends)
        member = session or member or self._by_nesting(ends)
        is_kept = ends.has_only_results and ends.is_fresh
        if not member and (member := self._by_time(ends)):
            is_kept, doubt = True, _BY_TIME
        member = member or self._by_words(ends)
        if not member:
            member, doubt = alone, self._doubt_alone(ends)
        if ends.is_waiting or is_kept:
            marks.append((_mark("waiting" if ends.is_waiting else "kept", ends.voice), ends.voice))
        about = (alone.position, *member)
        rows = [
            (mark, *about, voice, ends.tokens[1], ends.start, ends.end) for mark, voice in marks
        ]
        self._db.executemany("INSERT INTO ends VALUES (?, 1, ?, ?, ?, ?, ?, ?, ?)", rows)
        if ends.voice:
            self._recent.append((ends, member))
        return member, doubt

    def _doubt_alone(self, ends: Ends) -> str:
        has_other_job = any(not other.seems_side_job for other, _ in self._recent)
        if ends.seems_side_job and ends.has_prompt and has_other_job:
            return _ALONE
        return _UNLINKED if ends.has_failed and self._latest(_mark("kept", ends.voice)) else ""

    def _by_history(self, ends: Ends) -> Member | None:
        """Two users may open alike, so one agent goes on only once from each trace."""
        for mark, voice, _ in ends.wants:
            for end in self._latest(mark):
                is_taken = (mark, end.voice, True) in ends.wants
                return self._close(end) if is_taken else Member(end.position, end.name)
            for end in self._latest(mark, is_open=False):
                if (voice and end.voice != voice) or ends.has_only_results:
                    return Member(end.position, end.name)
        return None

    def _by_nesting(self, ends: Ends) -> Member | None:
        """A call recorded a second time, or a sub-agent that is asked a tool's argument."""
        twins = self._latest(ends.twin) + self._latest(ends.twin, is_open=False)
        found = [e for e in twins if ends.is_bare or e.start <= ends.start < ends.end <= e.end]
        for other, member in self._recent if ends.is_bare and ends.has_failed else ():
            if other.has_failed and other.start <= ends.start < ends.end <= other.end:
                return member
        if ends.question and not ends.wants:
            # Its caller's trace ends in that tool's call, or goes on until after it.
            callers = self._latest(_mark("asked", ends.question, True))
            around = self._latest(_mark("asked", ends.question, False))
            callers += [end for end in around if ends.start < end.end]
            found += [end for end in callers if end.voice != ends.voice]
        return Member(found[0].position, found[0].name) if found else None

    def _by_time(self, ends: Ends) -> Member | None:
        """A provider bills the history that it keeps, so a later call has no fewer tokens."""
        if not (ends.has_only_results or ends.is_fresh):
            return None
        mark = _mark("waiting" if ends.has_only_results else "kept", ends.voice)
        fitting = [
            end
            for end in self._latest(mark, count=_NEAR)
            if end.tokens <= ends.tokens[0] and ends.start - end.end < _LONGEST_PAUSE
            if end.tokens or ends.has_only_results
        ]
        return self._close(max(fitting, key=lambda end: end.tokens)) if fitting else None

    def _by_words(self, ends: Ends) -> Member | None:
        """A title's or a guardrail's call repeats the question or the answer of a turn close by."""
        for other, member in reversed(self._recent) if not ends.wants else ():
            if other.seems_side_job != ends.seems_side_job:
                side, turn = (ends, other) if ends.seems_side_job else (other, ends)
                quotes = (e for e in (turn.question, turn.answer) if len(e) >= SHORTEST_QUOTE)
                if turn.question == side.question or any(e in side.question for e in quotes):
                    # A call that came first guards one turn, however many ask the same.
                    is_taken = side is other and sum(e == member for _, e in self._recent) > 1
                    return None if is_taken else member
        return None

    def _latest(self, mark: bytes, *, is_open: bool = True, count: int = 1) -> list[_End]:
        return [_End(*row) for row in self._db.execute(_LATEST, (mark, is_open, count))]

    def _close(self, end: _End) -> Member:
        self._db.execute("UPDATE ends SET is_open = 0 WHERE trace = ?", (end.trace,))
        return Member(end.position, end.name)
