"""Which calls to a model are the conversation, and which were made beside it.

A title's writer, a judge, a guardrail or a sub-agent has a thread of calls of its own, and what it
says is not what the user was told.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from llmobs_tui.engine.core.conversation import tool_calls_of, words_of
from llmobs_tui.engine.core.messages import payload
from llmobs_tui.engine.core.values import shorten
from llmobs_tui.engine.data.logs.trace import ModelCall, Trace, key_of, texts_in

SHORTEST_QUOTE = 12  # a shorter text may stand inside another by chance
_SENTENCE = re.compile(r"\w[.!?](\s|$)|[。！？]")
_NEAR = 12  # how many threads away a rival is looked for


@dataclass(eq=False)
class Thread:
    """Calls that each go on from the one before: as a rule, the answering of one question."""

    trace: Trace
    number: int
    calls: list[ModelCall]
    after: "Thread | None" = None  # whose answer it was sent
    is_resent: bool = False
    gives_output: int = 0  # 2 if its answer is its trace's output, 1 if one holds the other
    is_side: bool = False
    doubts: list[str] = field(default_factory=list)

    @property
    def first(self) -> ModelCall:
        return self.calls[0]

    @property
    def last(self) -> ModelCall:
        return self.calls[-1]

    @cached_property
    def uses_tools(self) -> bool:
        return any(call.wants_tools for call in self.calls[:-1])

    def set_apart(self, *, is_clear: bool) -> None:
        self.is_side = True
        if not is_clear:
            text = shorten(self.last.answer or self.first.question, 60)
            self.doubts.append(f'The call with "{text}" is in side_calls, and may be a turn.')

    def quotes(self, text: str) -> bool:
        """Inside a message of its own, and not as the history that it goes on from."""
        asked = self.first.question
        return len(text) >= SHORTEST_QUOTE and text != asked and text in asked

    def is_about(self, other: "Thread") -> bool:
        """It quotes both the question and the answer."""
        texts, asked = (other.first.question, other.last.answer), self.first.question
        is_quoted = all(each and each != asked and each in asked for each in texts)
        return is_quoted and len("".join(texts)) >= SHORTEST_QUOTE

    @property
    def speaks(self) -> bool:
        """In sentences, and not with a label, a title or JSON."""
        return bool(_SENTENCE.search(self.last.answer)) and not _is_json(self.last.answer)

    def may_answer_for(self, other: "Thread") -> bool:
        """Whatever its prompt calls it, such as a film critic."""
        is_asked_alike = self.first.question == other.first.question and self.after is not other
        return self.speaks and is_asked_alike and not self.first.has_side_name


class Threads:
    """`all` has them in order, with the conversation's own told from those beside it."""

    def __init__(self, traces: list[Trace]) -> None:
        self.all: list[Thread] = []
        self.of: dict[ModelCall, Thread] = {}
        self.before: dict[ModelCall, ModelCall] = {}  # the call that each goes on from
        self._marks: dict[object, ModelCall] = {}
        _drop_repeats(traces)
        for trace in traces:
            for call in trace.calls:
                self._add(trace, call)
        self._free = [thread for thread in self.all if not thread.is_side]
        self._lasting = {each.last.voice for each in self._free if each.is_resent}
        self._find_sub_agents()
        losers = self._choose_in_each_trace()
        self._choose_between_traces(losers)
        self._set_apart_data()
        self._doubt_branches()

    def _add(self, trace: Trace, call: ModelCall) -> None:
        before = self._earlier(trace, call)
        thread = self.of[before] if before else None
        if before:
            self.before[call] = before
        if retried := self._marks.get(("failed", trace, *call.keys[-2:], call.voice)):
            thread = self.of[retried]
            thread.calls.append(call)
        elif before and thread and _goes_on(thread, before, trace, call):
            thread.calls.append(call)
        else:
            if thread and thread.trace is not trace:
                thread.is_resent = True
            thread = Thread(trace, len(self.all), [call], thread, is_side=call.holder is not None)
            self.all.append(thread)
        self.of[call] = thread
        thread.gives_output = max(thread.gives_output, _gives_output(trace, call))
        self._mark(trace, call)

    def _mark(self, trace: Trace, call: ModelCall) -> None:
        """Notes each way in which a later call can show that it goes on from this one."""
        marks: list[tuple[object, ...]] = []
        if reply := call.reply:
            marks += [("response", call.span.call_id), ("reply", key_of(reply))]
            marks += [("tool", each.id) for each in tool_calls_of(reply)]
            marks += [("voice", call.voice), ("trace", trace), ("sent", tuple(call.keys))]
        elif call.span.error:
            self._marks["failed", trace, *call.keys[-2:], call.voice] = call
        else:
            marks += [("sent", tuple(call.keys))]
        if trace.told and call.holder is None and _gives_output(trace, call):
            marks += [("reply", key_of(trace.told))]
        self._marks |= {(call.holder, *mark): call for mark in marks if mark[1]}

    def _earlier(self, trace: Trace, call: ModelCall) -> ModelCall | None:
        """By ids, and then by the history that it resends."""
        marks: list[tuple[object, ...]] = [("response", call.span.follows)]
        keys = call.keys
        if call.has_only_results:
            marks += [("tool", key[1]) for key in keys if key[0] == "result"]
            marks += [("voice", call.voice), ("trace", trace)]
        if resent := call.resent:
            marks += [("tool", each.id) for each in tool_calls_of(resent)]
            marks += [("reply", key_of(resent))]
        # A framework may retell the last reply in its own words, after all that was sent before.
        if len(keys) > 1:
            ends = range(len(keys) - 1, max(0, len(keys) - 6), -1)
            marks += [("sent", tuple(keys[:end])) for end in ends]
        # Some record only what was said, so the call after a tool's looks like the one before it.
        last = self._marks.get((call.holder, "trace", trace))
        if last and last.wants_tools and (last.voice, last.keys) == (call.voice, keys):
            return last
        found = (self._marks.get((call.holder, *mark)) for mark in marks)
        return next(filter(None, found), None)

    def _find_sub_agents(self) -> None:
        """One whose span is not inside its tool's still runs while that tool is waited for."""
        for place, thread in enumerate(self._free):
            for other in self._free[max(0, place - _NEAR) : place]:
                is_answer = other.trace is thread.trace and thread.gives_output == 2
                is_own = thread.after is other or other.first.voice == thread.first.voice
                if not (is_answer or is_own) and _waits_for(other, thread):
                    thread.is_side = True

    def _choose_in_each_trace(self) -> set[str]:
        """Returns the voices that were set apart beyond doubt."""
        by_trace = defaultdict(list)
        for thread in self._free:
            if not thread.is_side:
                by_trace[thread.trace].append(thread)
        losers = set()
        for trace, threads in by_trace.items():
            best = self._best(threads)
            for thread in threads:
                if thread is best:
                    continue
                if _is_another_turn(thread, best):
                    best.doubts.append("Calls that share only their trace are read as turns.")
                    continue
                # Some tools take whatever came last for the trace's output.
                is_shown = thread.gives_output < best.gives_output and not (
                    self._is_side_job(best) and best.quotes(thread.last.answer)
                )
                thread.set_apart(is_clear=is_shown or self._is_clear(best, thread))
                if not thread.doubts:
                    losers.add(thread.first.voice)
            is_unexplained = trace.told and not best.gives_output
            if (is_unexplained or trace.has_failed_call) and self._is_side_job(best):
                best.is_side = True
        return losers - self._lasting

    def _best(self, threads: list[Thread]) -> Thread:
        best = threads[0]
        for thread in threads[1:]:
            ours = (thread.gives_output, *self._rank(thread, best))
            if ours >= (best.gives_output, *self._rank(best, thread)):
                best = thread
        return best

    def _choose_between_traces(self, losers: set[str]) -> None:
        """Many tools give each call a trace of its own."""
        threads = [thread for thread in self._free if not thread.is_side]
        has_other_job = not all(map(self._is_side_job, threads))
        for place, thread in enumerate(threads):
            earlier = threads[max(0, place - _NEAR) : place]
            rivals = [each for each in earlier if not each.is_side and _are_rivals(each, thread)]
            has_lost = thread.first.voice in losers and not thread.gives_output
            if has_other_job and thread.first.prompt and self._is_side_job(thread):
                later = threads[place + 1 : place + 1 + _NEAR]
                tied = rivals + [each for each in later if _are_rivals(thread, each)]
                if has_lost or not any(map(thread.may_answer_for, tied)):
                    thread.set_apart(is_clear=bool(has_lost or tied or thread.after))
            elif has_lost or (thread.first.asks_as_the_user and not thread.is_resent):
                thread.set_apart(is_clear=False)
            for other in reversed(rivals):
                if not thread.is_side and other.trace is not thread.trace:
                    wins = self._rank(thread, other) >= self._rank(other, thread)
                    winner, loser = (thread, other) if wins else (other, thread)
                    loser.set_apart(is_clear=self._is_clear(winner, loser))

    def _set_apart_data(self) -> None:
        """JSON from another prompt, with no history, as when an app notes down facts."""
        last = None
        for thread in self._free:
            is_own = thread.after or thread.is_resent or thread.gives_output or thread.trace.asked
            is_other = last and last.first.prompt and last.first.voice != thread.first.voice
            if thread.is_side:
                continue
            if last and last.speaks and is_other and _is_json(thread.last.answer) and not is_own:
                thread.set_apart(is_clear=False)
            else:
                last = thread

    def _doubt_branches(self) -> None:
        """The user edited a message, or the app asked something in the user's name."""
        answered: dict[Thread, Thread] = {}
        for thread in self._free:
            if thread.after and thread.last.answer and not thread.is_side:
                earlier = answered.get(thread.after)
                if earlier and earlier.first.question != thread.first.question:
                    asked = shorten(earlier.first.question, 60)
                    earlier.doubts.append(f'Later calls leave out the turn "{asked}".')
                answered[thread.after] = thread
                is_data = _is_json(thread.last.answer) and not _is_json(thread.after.last.answer)
                if is_data and not (thread.is_resent or thread.trace.asked):
                    asked = shorten(thread.first.question, 60)
                    thread.doubts.append(f'Only "{asked}" got JSON, so the app may have asked it.')

    def _rank(self, thread: Thread, rival: Thread) -> tuple[int, ...]:
        is_only_reply = thread.may_answer_for(rival) and not rival.speaks
        return (
            *self._proofs(thread),
            is_only_reply or not (thread.first.seems_side_job or thread.first.asks_as_the_user),
            not thread.is_about(rival),
            thread.uses_tools,
            is_only_reply and thread.first.seems_side_job,
            len(thread.last.sent) if thread.after is not rival else 0,
        )

    def _proofs(self, thread: Thread) -> tuple[bool, ...]:
        """A later turn resends its answer, or another of the same agent's."""
        return thread.is_resent, thread.last.voice in self._lasting

    def _is_side_job(self, thread: Thread) -> bool:
        return thread.first.seems_side_job and not (thread.uses_tools or any(self._proofs(thread)))

    def _is_clear(self, winner: Thread, loser: Thread) -> bool:
        is_named = self._is_side_job(loser) and not winner.first.seems_side_job
        is_named = is_named and not loser.may_answer_for(winner)
        return is_named or self._proofs(winner) > self._proofs(loser)


def _is_json(answer: str) -> bool:
    return isinstance(payload(answer), dict | list)


def _drop_repeats(traces: list[Trace]) -> None:
    """Two libraries may each record a call, with neither span inside the other."""
    latest: dict[object, ModelCall] = {}
    metered = {call.span.call_id for trace in traces for call in trace.calls if call.span.usage}
    for trace in traces:
        for bare in (each.span for each in trace.records if not (each.sent or each.received)):
            bare.usage = {} if bare.call_id and bare.call_id in metered else bare.usage
        for call in list(trace.calls):
            mark = call.voice, *call.keys[-1:], *map(key_of, call.received)
            if (first := latest.get(mark)) and _is_same_call(first, call):
                first.complete_from(call)
                trace.drop(call)
            else:
                latest[mark] = call


def _is_same_call(first: ModelCall, second: ModelCall) -> bool:
    """For two with the same messages."""
    a, b = first.span, second.span
    if a.call_id and b.call_id and a.call_id != b.call_id:
        return False
    return a.start <= b.start < b.end <= a.end and a.name != b.name


def _gives_output(trace: Trace, call: ModelCall) -> int:
    if call.holder or not call.reply or trace.returned is None:
        return 0
    told = words_of(trace.told).strip() if trace.told else ""
    values = [payload(call.answer)] if call.answer else call.arguments
    if any(each in (payload(told), trace.returned) for each in values if each):
        return 2
    if not trace.output_texts.isdisjoint(texts_in(values) if call.answer or told else ()):
        return 1
    is_long = len(call.answer) >= SHORTEST_QUOTE
    return int(bool(told) and (told in call.answer or (is_long and call.answer in told)))


def _goes_on(thread: Thread, before: ModelCall, trace: Trace, call: ModelCall) -> bool:
    if thread.last is not before and (thread.last.reply or not thread.last.span.error):
        return False
    is_same_agent = call.voice == before.voice
    if before.wants_tools and call.keys[-1:] and call.keys[-1][0] in ("result", "tool"):
        return True
    if before.span.trace != trace.id or call.asks_as_the_user:
        return False
    if _gives_output(trace, before) == 2 and not before.wants_tools:
        return _gives_output(trace, call) == 2
    return is_same_agent or call.has_only_results or not call.seems_side_job


def _waits_for(caller: Thread, thread: Thread) -> bool:
    start, end, asked = thread.first.span.start, thread.last.span.end, thread.first.question
    for call, following in pairwise([*caller.calls, None]):
        if call and call.wants_tools and call.span.end <= start:
            resumed = following.span.start if following else start
            is_asked = asked not in ("", caller.first.question) and asked in texts_in(
                call.arguments
            )
            is_inside = following and call.span.start < start and 0 < end <= resumed
            if (is_asked and start <= resumed) or is_inside:
                return True
    return False


def _is_another_turn(thread: Thread, best: Thread) -> bool:
    """A script may hold a whole conversation in one trace, and resend no history."""
    first, other = thread.first, best.first
    if best.gives_output or first.prompt != other.prompt or first.question == other.question:
        return False
    return not (_are_rivals(thread, best) or _are_rivals(best, thread) or best.trace.asked)


def _are_rivals(earlier: Thread, later: Thread) -> bool:
    """Whether two agents are at work on the same turn."""
    if earlier.first.voice == later.first.voice:
        return False
    if later.after is earlier:  # it is given the conversation, and no new question
        return later.first.keys[-1:] == [key_of(each) for each in earlier.last.received[-1:]]
    if later.after and later.after is earlier.after and later.first.seems_side_job:
        return True
    if later.after and later.after.number > earlier.number:
        return False
    question = earlier.first.question
    is_asked_alike = bool(question) and later.first.question in (question, earlier.last.answer)
    is_quoted = (
        later.quotes(earlier.last.answer) or later.quotes(question) or later.is_about(earlier)
    )
    return is_asked_alike or (is_quoted and not later.after) or earlier.quotes(later.first.question)
