"""Traces joined into one conversation, with no history repeated.

The evidence is taken in this order: ids, the trace's own input and output, the kinds and nesting of
spans, and times. Where two readings remain, the conversation says so in its metadata's `doubts`.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from llmobs_tui.engine.core.conversation import (
    DOUBTS,
    Conversation,
    Message,
    ends_in_answer,
    text_of,
    tool_calls_of,
    unread_in,
    words_of,
)
from llmobs_tui.engine.core.messages import items_of, payload, text_message, tool_definitions
from llmobs_tui.engine.core.messages.fields import named
from llmobs_tui.engine.core.values import Fields, as_text, shorten
from llmobs_tui.engine.data.logs.history import History, ToolRun, ToolSteps
from llmobs_tui.engine.data.logs.spans import Span, iso_time
from llmobs_tui.engine.data.logs.threads import Thread, Threads
from llmobs_tui.engine.data.logs.trace import Key, ModelCall, Trace, answers_resent, texts_in

_CALLERS = 20
_DEFINES = re.compile("tools|function|parameters|schema|description")
_ACTION = re.compile(r"""^\W*Action\W*:|<(code|tool_call)>|```(py|json|tool)|^\{""", re.MULTILINE)
_NOT_ASKED = "A user's message is not in its trace's input, so the app may have written it."
_SUMMARY = "Several messages of the user's stand for the history. The app may have written some."
_SEVERAL = "One turn has several answers, and the user may have seen only one."
_UNSEEN = "A turn failed after the model's last answer, which the user may not have seen."
_RETOLD = "A tool's result may be retold as the user's message."
_REPEATED = "The same messages were answered twice, and the user may have asked only once."
_NO_TIMES = "Its times cannot be read, so its turns have the file's order."
_BEGUN = "It goes on from a response whose id is not in the logs."


@dataclass
class _Turn:
    """Where a trace's messages lie in the history."""

    runs: list[ToolRun]
    first: int
    end: int = 0
    starts: list[int] = field(default_factory=list)  # when each of its calls began,
    places: list[int] = field(default_factory=list)  # and where the reply to that lies


class _Dialogue:
    """The conversation, or one thread beside it."""

    def __init__(self, before: dict[ModelCall, ModelCall]) -> None:
        self.history = History()
        self.doubts: list[str] = []
        self.retold: dict[int, list[Message]] = {}  # by the place of the calls that they retell
        self.unasked: list[list[Message]] = []
        self._before = before
        self._turns: list[_Turn] = []
        self._has_runs = False
        self._last_answered: list[Key] = []  # what the last call sent, if it got an answer

    def add(self, calls: list[ModelCall], runs: list[ToolRun], asked: list[Message]) -> None:
        history = self.history
        history.begin_turn()
        turn = _Turn(runs, len(history.messages))
        self._has_runs = self._has_runs or bool(runs)
        if asked and not any(call.question for call in calls):
            history.add_sent(asked)
        for number, call in enumerate(calls):
            size = len(history.messages)
            history.add_sent(self._new_in(call, runs))
            said = [each for each in history.messages[size:] if each["role"] == "user"]
            if number and any(each not in asked for each in said):
                self.doubts.append(_NOT_ASKED)
            elif size and len(said) > 1 and not call.resent and any(e not in asked for e in said):
                self.doubts.append(_SUMMARY)
            around = history.messages[max(0, size - 1) : size + 1]
            is_second = size and sum(ends_in_answer([each]) for each in around) == 2
            if is_second or (call.answer and ends_in_answer(history.messages) and call.keys):
                self.doubts.append(_SEVERAL)
            if call.answer and call.keys and call.keys == self._last_answered:
                self.doubts.append(_REPEATED)
            self._last_answered = call.keys if call.answer else []
            if call.span.follows and call not in self._before:
                self.doubts.append(_BEGUN)
            turn.starts.append(call.span.start)
            turn.places.append(len(history.messages))
            history.add_received(call.received)
        turn.end = len(history.messages)
        self._turns.append(turn)

    def messages(self) -> list[Message]:
        steps = ToolSteps(self.history.messages)
        earlier = range(0)
        for turn in self._turns:
            own = range(turn.first, turn.end)
            # A tool that waited for approval runs in a later trace than its call.
            for run in steps.pair(steps.pair(turn.runs, own), earlier):
                if run.span.has_content or run.span.error:
                    self._add_unasked(run, turn, steps)
            earlier = own or earlier
        for place, retold in self.retold.items():
            steps.add_retold(place, retold[-1])
        self.doubts += steps.doubts
        return self.history.prompt + steps.messages()

    def _add_unasked(self, run: ToolRun, turn: _Turn, steps: ToolSteps) -> None:
        known, number = self.history.messages, bisect_right(turn.starts, run.span.start)
        place = turn.places[number - 1] if number else len(known)
        if place < len(known) and "tool_calls" in known[place]:
            self.unasked.append(run.messages)  # a hand-off, or a span around several tools
        else:
            is_answered = turn.first < turn.end and ends_in_answer([known[turn.end - 1]])
            is_last = number == len(turn.places)
            steps.add_own(run, turn.end - is_answered if is_last else turn.places[number])

    def _new_in(self, call: ModelCall, runs: list[ToolRun]) -> list[Message]:
        """Some frameworks retell a tool's call and its result as text, even in the user's role."""
        before, sent = self._before.get(call), call.sent
        if not (before and call.keys[: len(before.keys)] == before.keys):
            return sent
        # A model may ask for a tool in words, and then only the run between the two shows it.
        ran = (before.span.start < run.span.start < call.span.start for run in runs)
        is_same_turn = before.span.trace == call.span.trace
        if not (
            before.wants_tools or (is_same_turn and _ACTION.search(before.answer) and any(ran))
        ):
            return sent
        prompt = len(sent) - len(call.keys)
        new = sent[prompt + len(before.keys) :]
        if not new or any(each["role"] == "tool" or "tool_calls" in each for each in new):
            return sent
        kept = new[-1:] if not is_same_turn and new[-1]["role"] == "user" else []
        if not self._has_runs:
            self.doubts.append(_RETOLD)
            return sent
        if retold := new[: len(new) - len(kept)]:
            self.retold[len(self.history.messages) - 1] = retold
        return sent[:prompt] + kept


def conversation_of(name: str, traces: list[Trace], doubts: Iterable[str] = ()) -> Conversation:
    """It has no messages where the spans record none, and its scores are left to the caller."""
    threads = Threads(traces)
    has_app = any(each.asked or each.error or each.has_failed_call for each in traces)
    if not has_app and all(each.is_side for each in threads.all):
        # With nothing beside it, a judge or a tool that calls a model is the app.
        names = [each.first.holder and each.first.holder.name for each in threads.all]
        for thread, holder in zip(threads.all, names, strict=True):
            thread.is_side = holder != names[0]
    runs = _runs_by_thread(traces, threads)
    main = _Dialogue(threads.before)
    errors: list[str | None] = []
    for trace in traces:
        size = len(main.history.messages)
        error = _add_turn(main, trace, threads, runs[trace])
        # A request that only saved a rating, say, does not undo the error before it.
        if len(main.history.messages) > size or (error and not (errors and errors[-1])):
            errors.append(error)
    messages = main.messages()
    calls = [call for thread in threads.all if not thread.is_side for call in thread.calls]
    beside = [_beside(each, threads, runs[each]) for each in threads.all if each.is_side]
    doubted = [*doubts, *(each for thread in threads.all for each in thread.doubts), *main.doubts]
    doubted += (each for call in calls for each in items_of(call.span.metadata.get(DOUBTS)))
    if traces[1:] and not any(span.start for trace in traces for span in trace.spans):
        doubted += [] if any(map(answers_resent, traces)) else [_NO_TIMES]
    apart = {
        "earlier_errors": [error for error in errors[:-1] if error],
        "side_calls": beside + main.unasked,
        "later_system_prompts": main.history.later_prompts,
        "raw_answers": main.history.raw_answers,
        "other_choices": [choice for call in calls for choice in call.other_choices],
        "retold": [message for each in main.retold.values() for message in each],
        "steps": _steps_apart(traces, calls, [messages, beside]),
        DOUBTS: list(dict.fromkeys(doubted)),
    }
    metadata = _metadata(traces, calls) | {key: value for key, value in apart.items() if value}
    error = errors[-1] if errors else None
    tools = _definitions(traces, calls)
    expected = next((e.expected for e in traces[-1].spans if e.expected is not None), None)
    found = Conversation(name, messages, error, expected=expected, metadata=metadata, tools=tools)
    return found.with_unread(_unread(traces, [messages, beside] if messages else None))


def _add_turn(main: _Dialogue, trace: Trace, threads: Threads, runs: list[ToolRun]) -> str | None:
    """Returns the error that the trace ended in."""
    calls = [call for call in trace.calls if not threads.of[call].is_side]
    asked, history = trace.asked, main.history
    if trace.calls and not calls:
        side = trace.calls[0]
        is_explained = not trace.told or any(threads.of[e].gives_output for e in trace.calls)
        if is_explained and not (trace.has_failed_call or side.holder):
            return None  # the whole trace is a side job
        is_guard = side.question and not (side.holder and side.holder.input)
        if is_guard and not asked and (trace.error or trace.has_failed_call):
            # The app's own call left no record, but a guardrail was given the same messages.
            asked = [text_message("user", side.question)]
    main.add(calls, runs, asked)
    question = words_of(asked[-1]).strip() if asked and asked[-1]["role"] == "user" else ""
    sent = (text_of(message) for call in calls if call.question for message in reversed(call.sent))
    if any(call.question for call in calls) and not any(question in text for text in sent):
        main.doubts.append(
            f'The trace\'s input, "{shorten(question, 60)}", was not sent to the model.'
        )
    if question and calls and any(_is_retold_in(calls[-1].question, question, run) for run in runs):
        main.doubts.append(_RETOLD)
    if error := trace.error:
        main.doubts += [_UNSEEN] if history.is_answered else []
        return error
    gives_output = any(threads.of[call].gives_output for call in calls)
    if trace.told and history.is_answered and _is_tidied(trace.told, history.messages[-1]):
        gives_output = history.reword(trace.told) or gives_output
    has_fields = trace.output_texts and isinstance(trace.returned, dict | list)
    if trace.told and not (history.is_answered and gives_output):
        if history.is_answered:
            told = shorten(text_of(trace.told), 60)
            main.doubts.append(f"The trace's output, \"{told}\", is not the model's last answer.")
        if not (history.is_answered and calls and threads.of[calls[-1]].is_resent):
            history.add_received([trace.told])
    elif calls and trace.returned and trace.returned in calls[-1].arguments:
        history.add_received([text_message("assistant", trace.returned)])  # structured, by a tool
    elif history.is_answered and has_fields and not (trace.told or gives_output):
        returned = shorten(as_text(trace.returned), 60)
        main.doubts.append(f"The trace's output, {returned}, lacks the model's last answer.")
    elif calls and not calls[-1].received:
        history.add_received(
            next((e.received for e in trace.wrappers if unread_in(e.received)), [])
        )
    if history.is_answered:
        return None
    apart = {call.span for call in trace.calls if threads.of[call].is_side}
    own = (span for span in reversed(trace.spans) if not (trace.holders[span] or span in apart))
    failed = (span for span in own if span.kind in ("llm", "wrapper"))
    return next((span.error for span in failed if span.error or span.kind == "llm"), None)


def _is_tidied(told: Message, said: Message) -> bool:
    """A tracer may cut a trace's output short, or put all that was said before it in front."""
    output, answer = text_of(told), text_of(said)
    return not (answer.startswith(output) or output.endswith(answer))


def _is_retold_in(sent: str, question: str, run: ToolRun) -> bool:
    """A scratchpad may grow inside the user's message."""
    result = text_of(run.result).strip()
    return bool(result) and result in sent and result not in question


def _beside(thread: Thread, threads: Threads, runs: list[ToolRun]) -> list[Message]:
    dialogue = _Dialogue(threads.before)
    dialogue.add(thread.calls, runs, [])
    return dialogue.messages() + [message for each in dialogue.unasked for message in each]


def _runs_by_thread(traces: list[Trace], threads: Threads) -> dict[Trace | Thread, list[ToolRun]]:
    """Those of the conversation itself are listed by their trace."""
    runs: dict[Trace | Thread, list[ToolRun]] = defaultdict(list)
    # By the span that they ran inside: the latest calls that asked for tools.
    callers: dict[Span | None, deque[ModelCall]] = defaultdict(lambda: deque(maxlen=_CALLERS))
    for trace in traces:
        calls = {call.span: call for call in trace.calls if call.wants_tools}
        for span in sorted([*calls, *trace.tools], key=lambda span: span.start):
            holder = trace.holders[span]
            if span in calls:
                callers[holder].append(calls[span])
                continue
            run = ToolRun.of(span)
            thread = _caller(run, callers[holder], threads)
            if thread and thread.is_side:
                runs[thread].append(run)
            elif thread or not holder:
                runs[trace].append(run)
    return runs


def _caller(run: ToolRun, calls: deque[ModelCall], threads: Threads) -> Thread | None:
    if not any(call.holder or threads.of[call].is_side for call in calls):
        return None
    fits = {
        (fit, number): threads.of[call]
        for number, call in enumerate(calls)
        for each in tool_calls_of(call.received[-1])
        if (fit := run.fit(each))
    }
    return fits[max(fits)] if fits else None


def _definitions(traces: list[Trace], calls: list[ModelCall]) -> list[Fields]:
    spans = [call.span for call in calls]
    given = [each for span in spans for each in (span.raw_input, span.tools, span.input)]
    own = {span.trace for span in spans}
    given += [span.tools for trace in traces if trace.id in own for span in trace.outer]
    # Most inputs are long texts of messages alone, which need not be parsed once more.
    likely = (each for each in given if not isinstance(each, str) or _DEFINES.search(each))
    return tool_definitions([found for each in likely if each for found in tool_definitions(each)])


def _steps_apart(traces: list[Trace], calls: list[ModelCall], read: object) -> list[Fields]:
    """Such as a retrieval of which the model was not sent all."""
    used = {call.span for call in calls}.union(*(trace.outer for trace in traces))
    leaves = (span for trace in traces for span in trace.leaves if span not in used)
    if not (steps := [span for span in leaves if span.kind in ("step", "wrapper") and span.output]):
        return []
    known = "\n".join(texts_in(read))
    return [
        {"name": span.name, "input": payload(span.input), "output": payload(span.output)}
        for span in steps
        if any(" " in text and text not in known for text in texts_in(payload(span.output)))
    ]


def _unread(traces: list[Trace], read: object | None) -> Iterator[str]:
    """What spans hold beyond all that was `read`."""
    spans = [span for trace in traces for span in trace.spans]
    if not read:
        yield from (named("span", span.name) for span in spans if span.input or span.output)
    if unread := [pair for span in spans for pair in span.unread.items()]:
        known = "\n".join(texts_in(read))
        for what, value in unread:
            texts = [text for text in texts_in(payload(value)) if " " in text] or [as_text(value)]
            if not all(text in known for text in texts):
                yield what


def _metadata(traces: list[Trace], calls: list[ModelCall]) -> Fields:
    spans = [span for trace in traces for span in trace.spans]
    metadata: Fields = {}
    for span in [span for trace in traces for span in trace.outer] + spans:
        metadata = span.metadata | metadata if span.metadata else metadata
    answered = [call.span for call in calls if call.reply and call.span.model]
    if models := Counter(span.model for span in answered or spans if span.model):
        metadata["model"] = models.most_common(1)[0][0]
    total: dict[str, float] = {}
    for usage in (usage for trace in traces for usage in trace.usage):
        total |= {name: total.get(name, 0) + amount for name, amount in usage.items()}
    metadata |= total
    metered = [bool(call.span.usage) for trace in traces for call in trace.calls if call.reply]
    if any(metered) and not all(metered):  # a stream often has no counts
        metadata["calls_without_tokens"] = metered.count(False)
    if starts := [span.start for span in spans if span.start]:
        metadata["started"] = iso_time(min(starts))
    if end := max(span.end for span in spans):
        metadata["ended"] = iso_time(end)
    return metadata | {"trace_ids": [trace.id for trace in traces]}
