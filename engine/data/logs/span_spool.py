"""Spans wait on disk until a log has been read, since any later line may add to a conversation."""

import pickle
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from hashlib import blake2b
from itertools import groupby

from llmobs_tui.engine.core.conversation import INSTRUCTIONS, Conversation, Message
from llmobs_tui.engine.core.json_input import ROW_TOO_LONG, Place
from llmobs_tui.engine.core.limits import MAX_DOCUMENT_BYTES, MAX_ROW_BYTES
from llmobs_tui.engine.data.columns import score_or_none
from llmobs_tui.engine.data.logs.spans import (
    History,
    SourceScore,
    Span,
    Trace,
    conversation_of,
    key_of,
    traces_of,
    with_scores,
)
from llmobs_tui.engine.data.records import Skip, is_too_long

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE bodies (body BLOB);
    CREATE TABLE spans (body INTEGER PRIMARY KEY, trace, span, session, start);
    CREATE TABLE scores (trace, span, session, body BLOB, used DEFAULT 0);
    CREATE TABLE members (position, name, trace);
"""
# The update of a span, or a score, may name only the span that it is about.
_LINKS = """
    CREATE INDEX span_ids ON spans (span) WHERE trace != '';
    UPDATE spans SET trace = coalesce((SELECT trace FROM spans AS other
        WHERE other.span = spans.span AND other.trace != ''), span) WHERE trace = '';
    UPDATE scores SET trace = coalesce((SELECT trace FROM spans
        WHERE spans.span = scores.span AND spans.trace != ''), trace) WHERE span != '';
    CREATE INDEX span_traces ON spans (trace);
    CREATE INDEX score_targets ON scores (trace, session);
"""
_TRACES = """
    SELECT trace, max(session) FROM spans GROUP BY trace ORDER BY min(nullif(start, 0)), min(body)
"""
_SPANS = """
    SELECT bodies.body FROM spans JOIN bodies ON bodies.rowid = spans.body
    WHERE trace = ? ORDER BY spans.body
"""


class SpanSpool:
    def __init__(self) -> None:
        # With no name, SQLite makes a file that nobody else can open, and that a kill removes.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_TABLES)
        self.score_names: set[str] = set()  # of the scores that are numbers

    def close(self) -> None:
        self._db.close()

    def add(self, place: Place, found: Span | SourceScore) -> None:
        body = pickle.dumps((place, found))
        if isinstance(found, SourceScore):
            row = (found.trace, found.span, found.session, body)
            self._db.execute("INSERT INTO scores VALUES (?, ?, ?, ?, 0)", row)
        else:
            number = self._db.execute("INSERT INTO bodies VALUES (?)", (body,)).lastrowid
            about = (number, found.trace, found.id, found.session, found.start)
            self._db.execute("INSERT INTO spans VALUES (?, ?, ?, ?, ?)", about)
        scores = [found] if isinstance(found, SourceScore) else found.scores
        self.score_names |= {each.name for each in scores if score_or_none(each.value) is not None}

    def conversations(self, score: str) -> Iterator[tuple[Place, Conversation] | Skip]:
        """Oldest first, each with the place of its first span."""
        self._db.executescript(_LINKS)
        self._group()
        members = self._db.execute("SELECT * FROM members ORDER BY position, rowid")
        for (_, name), rows in groupby(members, key=lambda row: row[:2]):
            trace_ids = [row[2] for row in rows]
            place, _ = pickle.loads(self._db.execute(_SPANS, trace_ids[:1]).fetchone()[0])
            try:
                yield place, self._conversation(name, trace_ids, score)
            except ValueError as error:
                yield Skip(place, f"{name}: {error}")
        for (body,) in self._db.execute("SELECT body FROM scores WHERE NOT used"):
            place, unused = pickle.loads(body)
            yield Skip(place, f'the score "{unused.name}" belongs to no span in the logs')

    def _group(self) -> None:
        """By session. A trace without one goes on from the trace whose history it resends."""
        sessions: dict[str, int] = {}
        open_ends: dict[bytes, list[tuple[int, str]]] = defaultdict(list)
        for position, (trace_id, session) in enumerate(self._db.execute(_TRACES)):
            if session:
                member = sessions.setdefault(session, position), session
            else:
                resent, ends = self._ends(trace_id)
                member = open_ends[resent].pop() if open_ends.get(resent) else (position, trace_id)
                if not open_ends.get(resent):
                    open_ends.pop(resent, None)
                for end in ends:
                    open_ends[end].append(member)
            self._db.execute("INSERT INTO members VALUES (?, ?, ?)", (*member, trace_id))

    def _ends(self, trace_id: str) -> tuple[bytes, list[bytes]]:
        """Digests of the history that a trace starts from, and of what a next one would resend."""
        try:
            [trace] = self._traces([trace_id])[0]
            calls = next(iter(trace.threads(History(), trace.wrapper())), None)
        except ValueError:
            calls = None  # named when its conversation is read
        if not calls:
            return b"", []
        first, last = calls[0], calls[-1]
        spoken = [place for place, each in enumerate(first.sent, 1) if each["role"] == "assistant"]
        resent = _digest(first.sent[: spoken[-1]]) if spoken else b""
        ends = [_digest(last.sent + last.received)] if last.received else []
        if last.span.call_id.startswith("resp"):
            ends.append(last.span.call_id.encode())
        return first.span.follows.encode() or resent, ends

    def _traces(self, trace_ids: list[str]) -> tuple[list[Trace], int]:
        """With the bytes that they take."""
        spans, size = [], 0
        for trace_id in trace_ids:
            for (body,) in self._db.execute(_SPANS, (trace_id,)):
                if (size := size + len(body)) > MAX_DOCUMENT_BYTES:
                    raise ValueError(f"its spans pass the limit of {MAX_DOCUMENT_BYTES / 1e6:g} MB")
                spans.append(pickle.loads(body)[1])
                spans[-1].trace = trace_id
        return traces_of(spans), size

    def _conversation(self, name: str, trace_ids: list[str], score: str) -> Conversation:
        apart = {trace_id: self._scores("trace = ?", trace_id) for trace_id in trace_ids}
        of_session = self._scores("trace = '' AND session = ?", name)
        traces, size = self._traces(trace_ids)
        conversation = conversation_of(name, traces)
        if size > MAX_ROW_BYTES // 8 and is_too_long(conversation.to_row()):
            raise ValueError(ROW_TOO_LONG)
        scores = []
        for trace in traces:
            # The last one counts: a later turn's over an earlier, and a root's over a step's.
            roots = {"", *(span.id for span in trace.roots)}
            given = [(span.id, each) for span in trace.spans for each in span.scores]
            given += [(each.span, each) for each in apart[trace.spans[0].trace]]
            scores += [each for _, each in sorted(given, key=lambda pair: pair[0] in roots)]
        return with_scores(conversation, scores + of_session, score)

    def _scores(self, condition: str, target: str) -> list[SourceScore]:
        rows = self._db.execute(
            f"SELECT body FROM scores WHERE {condition} ORDER BY rowid", (target,)
        )
        if scores := [pickle.loads(body)[1] for (body,) in rows]:
            self._db.execute(f"UPDATE scores SET used = 1 WHERE {condition}", (target,))
        return scores


def _digest(messages: list[Message]) -> bytes:
    keys = [key_of(message) for message in messages if message["role"] not in INSTRUCTIONS]
    return blake2b(repr(keys).encode(), digest_size=16).digest()
