"""Spans wait on disk until all logs are read: the last line may add to the first conversation."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from math import inf

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import MAX_DOCUMENT_BYTES, MAX_ROW_BYTES
from llmobs_tui.engine.core.json_input import ROW_TOO_LONG, Place
from llmobs_tui.engine.core.scratch import scratch_database
from llmobs_tui.engine.data.columns import score_or_none
from llmobs_tui.engine.data.logs.format import ODD_SHAPE, fault_of
from llmobs_tui.engine.data.logs.joining import conversation_of
from llmobs_tui.engine.data.logs.links import Ends, Links, Member, ends_of
from llmobs_tui.engine.data.logs.spans import SourceScore, Span, with_scores
from llmobs_tui.engine.data.logs.trace import Trace, answers_resent, traces_of
from llmobs_tui.engine.data.records import Skip, is_too_long

_TABLES = """
    CREATE TABLE bodies (body BLOB);
    CREATE TABLE spans (body INTEGER PRIMARY KEY, trace, span, session, start, matters);
    CREATE TABLE scores (trace, span, session, body BLOB, used DEFAULT 0);
    CREATE TABLE pending (position, trace, session, start, resent, ends BLOB);
    CREATE TABLE members (position, name, trace, doubt);
"""
# The update of a span, or a score, may name only the span that it is about.
# A sub-agent may have a session of its own, so a trace's is that of its earliest span with one.
_TRACES = """
    CREATE INDEX span_ids ON spans (span) WHERE trace != '';
    UPDATE spans SET trace = coalesce((SELECT trace FROM spans AS other
        WHERE other.span = spans.span AND other.trace != ''), span) WHERE trace = '';
    UPDATE scores SET trace = coalesce((SELECT trace FROM spans
        WHERE spans.span = scores.span AND spans.trace != ''), trace) WHERE span != '';
    CREATE INDEX span_traces ON spans (trace);
    CREATE INDEX score_targets ON scores (trace, session);
    CREATE TABLE traces AS SELECT trace, min(nullif(start, 0)) AS start, max(matters) AS matters,
        (SELECT session FROM spans AS own WHERE own.trace = spans.trace AND session != ''
            ORDER BY start = 0, start, body LIMIT 1) AS session
        FROM spans GROUP BY trace ORDER BY 2, min(body);
    DELETE FROM traces WHERE NOT matters AND (SELECT max(matters) FROM traces);
"""
_SPANS = """
    SELECT bodies.body FROM spans JOIN bodies ON bodies.rowid = spans.body
    WHERE trace = ? ORDER BY spans.body
"""
_NO_SESSION = ("None", "null", "undefined")  # as a program prints one that was not given


class SpanSpool:
    def __init__(self) -> None:
        self._db = scratch_database(_TABLES)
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
            # A trace of nothing but requests, queries or embeddings is no lost conversation.
            matters = found.kind != "step" and bool(found.kind or found.has_content or found.scores)
            session = "" if found.session in _NO_SESSION else found.session
            about = (number, found.trace, found.id, session, found.start, matters)
            self._db.execute("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?)", about)
        scores = [found] if isinstance(found, SourceScore) else found.scores
        self.score_names |= {each.name for each in scores if score_or_none(each.value) is not None}

    def conversations(self, score: str) -> Iterator[tuple[Place, Conversation] | Skip]:
        """Oldest first, each with the place of its first span."""
        self._db.executescript(_TRACES)
        self._group()
        members = self._db.execute("SELECT * FROM members ORDER BY position, rowid")
        for (_, name), group in groupby(members, key=lambda row: row[:2]):
            doubts = {trace_id: doubt for _, _, trace_id, doubt in group}
            place, _ = pickle.loads(self._db.execute(_SPANS, [next(iter(doubts))]).fetchone()[0])
            try:
                yield place, self._conversation(name, doubts, score)
            except ODD_SHAPE as error:
                yield Skip(place, f"{name}: {fault_of(error)}")
        for (body,) in self._db.execute("SELECT body FROM scores WHERE NOT used"):
            place, unused = pickle.loads(body)
            yield Skip(place, f'the score "{unused.name}" belongs to no span in the logs')

    def _group(self) -> None:
        """By session. A trace without one joins the trace that it goes on from."""
        needs_links = self._db.execute("SELECT 1 FROM traces WHERE session IS NULL").fetchone()
        traces = self._db.execute("SELECT rowid, trace, session, start FROM traces")
        for position, trace_id, session, start in traces:
            resent, ends = 0.0, Ends()
            with suppress(*ODD_SHAPE):  # named when its conversation is read
                for trace in self._traces([trace_id])[0] if needs_links else ():
                    # One with no content waits for the call that it may repeat.
                    resent, ends = answers_resent(trace) if trace.calls else inf, ends_of(trace)
            row = (position, trace_id, session, start, resent, pickle.dumps(ends))
            self._db.execute("INSERT INTO pending VALUES (?, ?, ?, ?, ?, ?)", row)
        links, sessions = Links(self._db), dict[str, int]()
        # Where times do not tell, the trace that resends more of the history is the later one.
        pending = self._db.execute("SELECT * FROM pending ORDER BY start, resent, position")
        for position, trace_id, session, _, _, ends in pending:
            own = Member(sessions.setdefault(session, position), session) if session else None
            member, doubt = links.join(pickle.loads(ends), Member(position, trace_id), own)
            self._db.execute("INSERT INTO members VALUES (?, ?, ?, ?)", (*member, trace_id, doubt))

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

    def _conversation(self, name: str, doubts: dict[str, str], score: str) -> Conversation:
        """`doubts` has each of its traces, with any doubt that it belongs here."""
        apart = {trace_id: self._scores("trace = ?", trace_id) for trace_id in doubts}
        of_session = self._scores("trace = '' AND session = ?", name)
        traces, size = self._traces(list(doubts))
        conversation = conversation_of(name, traces, filter(None, doubts.values()))
        if size > MAX_ROW_BYTES // 8 and is_too_long(conversation.to_row()):
            raise ValueError(ROW_TOO_LONG)
        scores = []
        for trace in traces:
            given = [(span.id, each) for span in trace.spans for each in span.scores]
            if given := given + [(each.span, each) for each in apart[trace.id]]:
                # The last one counts: a later turn's over an earlier, and a root's over a step's.
                depths = trace.depths()
                given.sort(key=lambda pair: -depths.get(pair[0], 0))
                scores += [each for _, each in given]
        return with_scores(conversation, scores + of_session, score)

    def _scores(self, condition: str, target: str) -> list[SourceScore]:
        rows = self._db.execute(
            f"SELECT body FROM scores WHERE {condition} ORDER BY rowid", (target,)
        )
        if scores := [pickle.loads(body)[1] for (body,) in rows]:
            self._db.execute(f"UPDATE scores SET used = 1 WHERE {condition}", (target,))
        return scores
