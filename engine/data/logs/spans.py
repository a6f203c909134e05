"""Spans, whichever tool recorded them, joined into one conversation with no history repeated."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime, timedelta
from typing import Literal
from unicodedata import normalize

from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    Conversation,
    Message,
    ends_in_answer,
    text_of,
    tool_calls_of,
)
from llmobs_tui.engine.core.messages import (
    chat_messages,
    first_of,
    payload,
    reply_messages,
    request_messages,
    text_message,
    tool_call,
    tool_result,
    with_instructions,
)
from llmobs_tui.engine.core.values import Fields, Json, as_text
from llmobs_tui.engine.data.columns import score_or_none

_REACH = 200  # how many messages back a tool's call, or a repeated message, is looked for
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_QUESTIONS = ("input", "question", "query", "message", "text", "prompt")
_ANSWERS = ("output", "answer", "response", "result", "text", "content")


@dataclass(slots=True)
class SourceScore:
    """A score that the source gave. It may arrive apart from its span, and before it."""

    name: str
    value: Json
    reason: str = ""
    trace: str = ""
    span: str = ""
    session: str = ""


@dataclass(slots=True)
class Span:
    """Its input and output are as the source gave them."""

    trace: str
    id: str
    parent: str = ""
    # A "wrapper" (an agent, a chain, a request) holds other spans, and may give what the user
    # asked and was told. A "step" (a retrieval, an embedding) says nothing of the conversation.
    kind: Literal["llm", "tool", "wrapper", "step", "message", ""] = ""
    name: str = ""
    start: int = 0  # nanoseconds since 1970
    end: int = 0
    input: Json = None
    output: Json = None
    instructions: Json = None
    error: str | None = None
    session: str = ""
    call_id: str = ""  # of the tool call that a tool answers, or of a model's response
    follows: str = ""  # the response whose history the provider keeps for this call
    model: str = ""
    usage: dict[str, float] = field(default_factory=dict)
    metadata: Fields = field(default_factory=dict)
    scores: list[SourceScore] = field(default_factory=list)


@dataclass(slots=True)
class ModelCall:
    span: Span
    sent: list[Message]
    received: list[Message]

    @classmethod
    def of(cls, span: Span) -> "ModelCall":
        """Raises ValueError for messages that are malformed."""
        sent = request_messages(span.input) or _plain("user", span.input, _QUESTIONS)
        received = reply_messages(span.output) or _plain("assistant", span.output, _ANSWERS)
        if span.error:  # ddtrace records an empty answer for a call that failed
            received = [each for each in received if each["content"] or "tool_calls" in each]
        return cls(span, with_instructions(payload(span.instructions), sent), received)

    @property
    def prompt(self) -> str:
        return "".join(text_of(each) for each in self.sent[:1] if each["role"] in INSTRUCTIONS)


def usage_of(input_tokens: Json, output_tokens: Json, cost: Json = None) -> dict[str, float]:
    """Counts can come as text."""
    given = {"input_tokens": input_tokens, "output_tokens": output_tokens, "cost_usd": cost}
    usage = {}
    for name, value in given.items():
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            continue
        if 0 <= number < 1e15:
            usage[name] = number if name == "cost_usd" else int(number)
    return usage


def nanoseconds(time: Json) -> int:
    """From nanoseconds or an ISO time, which is in UTC unless it says otherwise. 0 for neither."""
    try:
        if isinstance(time, str) and not time.isdigit():
            moment = datetime.fromisoformat(time)
            since = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
            time = since // timedelta(microseconds=1) * 1000
        return int(time) if 0 < int(time) < 2**63 else 0
    except (TypeError, ValueError, OverflowError):
        return 0


@dataclass(frozen=True, slots=True)
class ToolRun:
    call_id: str  # blank where the source does not say which call it answers
    span_id: str
    name: str
    arguments: Json
    result: Json
    failed: bool


def key_of(message: Message) -> tuple[str, ...]:
    """The same for a message as it was received and as it is sent again, however it is spelled."""
    if message["role"] == "tool" and message["tool_call_id"]:
        return "result", message["tool_call_id"]
    names = (call["function"]["name"] for call in message.get("tool_calls", ()))
    return message["role"], normalize("NFC", text_of(message).strip()), *names


class History:
    """A conversation as it grows from calls to a model.

    Each call may resend the whole history, a window of it, or only the newest message.
    """

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.later_prompts: list[str] = []  # what later calls had in the first one's place
        self._keys: list[tuple[str, ...]] = []
        self._counts: Counter[tuple[str, ...]] = Counter()
        self._turn = 0  # where the present trace's messages begin
        self._prompts: set[str] = set()
        self._claimed: set[tuple[int, int]] = set()  # the tool calls whose run is known

    @property
    def is_answered(self) -> bool:
        return len(self.messages) > self._turn and ends_in_answer(self.messages)

    def holds(self, message: Message) -> bool:
        return key_of(message) in self._counts

    def begin_turn(self) -> None:
        """A message that got no answer may be sent again, and is then not a new one."""
        self._turn = len(self.messages)
        while self._turn and self.messages[self._turn - 1]["role"] != "assistant":
            self._turn -= 1

    def extend(self, messages: list[Message]) -> None:
        for message in messages:
            self._insert(len(self.messages), message)

    def add_sent(self, sent: list[Message]) -> None:
        sent = self._without_prompt(sent)
        keys = [key_of(message) for message in sent]
        first, place = self._overlap(keys)
        unmatched = Counter(self._keys[max(place, len(self._keys) - len(keys) - _REACH) :])
        for message, key in zip(sent[first:], keys[first:], strict=True):
            if unmatched[key]:
                unmatched[key] -= 1
            else:
                self._insert(len(self.messages), message)

    def add_received(self, received: list[Message]) -> None:
        if any(message["role"] == "user" for message in received):
            self.add_sent(received)  # a graph returns its whole state
        elif self._keys[-len(received) :] != [key_of(message) for message in received]:
            self.extend(received)  # else two libraries recorded one call

    def add_tool_run(self, run: ToolRun) -> None:
        """Marks its result if it failed, and adds what no call to the model shows."""
        found = self._call_of(run)
        if found is None:
            place = len(self.messages) - 1 if self.is_answered else len(self.messages)
            call = tool_call(run.call_id or run.span_id, run.name, run.arguments)
            self._insert(place, {"role": "assistant", "content": None, "tool_calls": [call]})
            found = place, 0
        place, number = found
        self._claimed.add((id(self.messages[place]), number))
        call_id = self.messages[place]["tool_calls"][number]["id"]
        end = place + 1
        while end < len(self.messages) and self.messages[end]["role"] == "tool":
            end += 1
        results = self.messages[place + 1 : end]
        if call_id and all(each["tool_call_id"] for each in results):
            results = [each for each in results if each["tool_call_id"] == call_id]
        else:
            results = results[number:]
        if not results:
            self._insert(end, tool_result(call_id, run.result, failed=run.failed))
        elif run.failed:
            results[0]["is_error"] = True

    def _without_prompt(self, sent: list[Message]) -> list[Message]:
        """The first system prompt is shown. One that only has a new date in it is no new turn."""
        count = next((n for n, each in enumerate(sent) if each["role"] not in INSTRUCTIONS), 0)
        is_first = not self._prompts
        for place, message in enumerate(sent[:count]):
            if (text := text_of(message)) not in self._prompts:
                self._prompts.add(text)
                if is_first:
                    self._insert(place, message)
                    self._turn += 1
                else:
                    self.later_prompts.append(text)
        return sent[count:]

    def _overlap(self, keys: list[tuple[str, ...]]) -> tuple[int, int]:
        """The places, in what was sent and here, after the last answer that both have."""
        counts = Counter(keys)
        for index in reversed(range(len(keys))):
            key = keys[index]
            # "Anything else?" may be said twice, and be known here only once.
            if key[0] == "assistant" and self._counts[key] >= counts[key]:
                place = next(p for p in reversed(range(len(self._keys))) if self._keys[p] == key)
                return index + 1, place + 1
            counts[key] -= 1
        # An app may resend an answer in other words than the model's, so the questions count too.
        has_history = any(key[0] == "assistant" for key in keys)
        return 0, 0 if has_history else self._turn

    def _call_of(self, run: ToolRun) -> tuple[int, int] | None:
        """By its id, else by its name and arguments, else the first of that name."""
        ranked = []
        for place in range(max(self._turn - 1, len(self.messages) - _REACH, 0), len(self.messages)):
            message = self.messages[place]
            for number, call in enumerate(tool_calls_of(message)):
                has_id = bool(run.call_id) and call.id == run.call_id
                if (has_id or call.name == run.name) and (id(message), number) not in self._claimed:
                    is_alike = payload(call.arguments) == run.arguments
                    ranked.append((not has_id, not is_alike, -place, number))
        if not ranked:
            return None
        *_, place, number = min(ranked)
        return -place, number

    def _insert(self, place: int, message: Message) -> None:
        key = key_of(message)
        self.messages.insert(place, message)
        self._keys.insert(place, key)
        self._counts[key] += 1


class Trace:
    """The spans of one trace: as a rule, one turn of the user's and all that it set off."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._by_id: dict[str, Span] = {}
        for number, span in enumerate(spans):
            if (earlier := self._by_id.setdefault(span.id or f"#{number}", span)) is not span:
                _update(earlier, span)
        self.spans = sorted(self._by_id.values(), key=lambda span: span.start)
        self._holders = {span.parent for span in self.spans}
        self._in_tool = self._below({span.id for span in self.spans if span.kind == "tool"})
        self.roots = [span for span in self.spans if span.parent not in self._by_id]
        calls = [ModelCall.of(span) for span in self.spans if span.kind == "llm"]
        self.calls = [call for call in calls if call.sent or call.received]

    @property
    def usage(self) -> Iterator[dict[str, float]]:
        """A call that two libraries both recorded, one inside the other, counts once."""
        metered = [span for span in self.spans if span.kind == "llm" and span.usage]
        repeats = self._below({span.id for span in metered})
        return (span.usage for span in metered if span.id not in repeats)

    @property
    def tools(self) -> list[Span]:
        return [span for span in self.spans if span.kind == "tool" and span.id not in self._in_tool]

    def wrapper(self) -> ModelCall | None:
        """The outermost span that says what the app was asked, or what it answered."""
        for span in self.roots + [span for span in self.spans if span.id in self._holders]:
            is_outer = span.kind == "wrapper" and span.id not in self._in_tool
            if is_outer and (span.input or span.output):
                return ModelCall.of(span)
        return None

    def threads(self, so_far: History, wrapper: ModelCall | None) -> list[list[ModelCall]]:
        """The calls that make up the conversation, then each line of calls beside it.

        A guardrail, a title's writer or an agent inside a tool has a prompt and a history of its
        own, and what it says is not what the user was told.
        """
        threads: dict[tuple[bool, str], list[ModelCall]] = defaultdict(list)
        speakers: dict[object, tuple[bool, str]] = {}
        thread = (False, "")
        for call in self.calls:
            in_tool = call.span.id in self._in_tool
            spoken = (key_of(each) for each in reversed(call.sent) if each["role"] == "assistant")
            if (earlier := speakers.get(next(spoken, None))) and earlier[0] == in_tool:
                thread = earlier
            elif in_tool != thread[0] or any(each["role"] != "tool" for each in call.sent):
                thread = (in_tool, call.prompt)
            threads[thread].append(call)
            speakers |= {key_of(each): thread for each in call.received}
        answer = [key_of(each) for each in wrapper.received[-1:]] if wrapper else []

        def rank(thread: tuple[bool, str]) -> tuple[bool, bool, bool, int, int]:
            last = threads[thread][-1]
            answers = bool(answer) and [key_of(each) for each in last.received[-1:]] == answer
            goes_on = any(each["role"] == "assistant" and so_far.holds(each) for each in last.sent)
            return not thread[0], answers, goes_on, len(last.sent), last.span.start

        return [threads[thread] for thread in sorted(threads, key=rank, reverse=True)]

    def _below(self, ids: set[str]) -> set[str]:
        children = defaultdict(list)
        for span in self.spans:
            children[span.parent].append(span.id)
        below: set[str] = set()
        waiting = list(ids - {""})
        while waiting:
            new = set(children.pop(waiting.pop(), ())) - {""}
            below |= new
            waiting += new
        return below


def traces_of(spans: Iterable[Span]) -> list[Trace]:
    """Oldest first. Raises ValueError for messages that are malformed."""
    grouped = defaultdict(list)
    for span in spans:
        grouped[span.trace].append(span)
    traces = [Trace(each) for each in grouped.values()]
    return sorted(traces, key=lambda trace: min(s.start or 2**63 for s in trace.spans))


def conversation_of(name: str, traces: list[Trace]) -> Conversation:
    """It has no messages where the spans record none, and its scores are left to the caller."""
    history, beside, errors = History(), [], []
    for trace in traces:
        before, wrapper = len(history.messages), trace.wrapper()
        main, *others = trace.threads(history, wrapper) or [[]]
        error = _add_turn(history, trace, main, wrapper)
        # A request that only saved a rating, say, does not undo the error before it.
        if error or len(history.messages) > before:
            errors.append(error)
        beside += [_messages_of(calls) for calls in others]
    metadata = _metadata(traces)
    if earlier := [error for error in errors[:-1] if error]:
        metadata["earlier_errors"] = earlier
    if beside:
        metadata["side_calls"] = beside
    if history.later_prompts:
        metadata["later_system_prompts"] = history.later_prompts
    return Conversation(name, history.messages, errors[-1] if errors else None, metadata=metadata)


def with_scores(conversation: Conversation, scores: list[SourceScore], name: str) -> Conversation:
    """The last score of that name is the conversation's. All are kept in its metadata."""
    if not scores:
        return conversation
    last = {each.name: each for each in scores if each.value is not None}
    main = last.get(name, SourceScore(name, None))
    metadata = conversation.metadata | {"scores": {key: each.value for key, each in last.items()}}
    return replace(
        conversation, score=score_or_none(main.value), reason=main.reason, metadata=metadata
    )


def _add_turn(
    history: History, trace: Trace, calls: list[ModelCall], wrapper: ModelCall | None
) -> str | None:
    """Returns the error that the trace ended in."""
    history.begin_turn()
    history.extend(chat_messages([span.input for span in trace.spans if span.kind == "message"]))
    asks = any(each["role"] == "user" for call in calls for each in call.sent)
    if wrapper and not asks:
        history.add_sent(wrapper.sent)
    tools = trace.tools[::-1]
    for call in calls:
        history.add_sent(call.sent)
        while tools and tools[-1].start < call.span.start:
            history.add_tool_run(_tool_run(tools.pop()))
        history.add_received(call.received)
    while tools:
        history.add_tool_run(_tool_run(tools.pop()))
    outer = [span for span in trace.roots if span.kind == "wrapper"]
    if error := next((span.error for span in reversed(outer) if span.error), None):
        return error
    # Where the model's last word was a tool call, the app may have made its answer from that.
    if wrapper and (not calls or (ends_in_answer(wrapper.received) and not history.is_answered)):
        history.add_received(wrapper.received)
    if history.is_answered:
        return None
    failed = (span for span in reversed(trace.spans) if span.kind in ("llm", "wrapper"))
    return next((span.error for span in failed if span.error or span.kind == "llm"), None)


def _messages_of(calls: list[ModelCall]) -> list[Message]:
    history = History()
    for call in calls:
        history.begin_turn()
        history.add_sent(call.sent)
        history.add_received(call.received)
    return history.messages


def _tool_run(span: Span) -> ToolRun:
    output, call_id = payload(span.output), span.call_id
    if isinstance(output, dict) and list(output) == ["output"]:
        output = output["output"]
    # LangChain's tools return a whole message.
    reply = reply_messages(output) if isinstance(output, dict) else None
    failed = span.error is not None
    if reply and reply[0]["role"] == "tool":
        output, call_id = reply[0]["content"], call_id or reply[0]["tool_call_id"]
        failed = failed or "is_error" in reply[0]
    result = span.error if output in (None, "") else output
    return ToolRun(call_id, span.id, span.name, payload(span.input), result, failed)


def _plain(role: str, value: Json, names: tuple[str, ...]) -> list[Message]:
    """For an input or output that is no chat. A function's lone argument stands for itself."""
    inner = payload(value)
    if isinstance(inner, dict) and inner.keys() == {"args", "kwargs"}:
        inner = inner["args"] or inner["kwargs"]
    if isinstance(inner, list) and len(inner) == 1:
        inner = inner[0]
    if isinstance(inner, dict) and len(inner) == 1:
        inner = first_of(inner, *names, "prompts")
        inner = inner[0] if isinstance(inner, list) and len(inner) == 1 else inner
    if value in (None, "", {}, []) or inner == "":
        return []
    return [text_message(role, inner if isinstance(inner, str) else as_text(value))]


def _update(span: Span, later: Span) -> None:
    """A span can be written twice: when it starts, and when it ends."""
    for each in fields(Span):
        if value := getattr(later, each.name):
            setattr(span, each.name, span.metadata | value if each.name == "metadata" else value)


def _metadata(traces: list[Trace]) -> Fields:
    spans = [span for trace in traces for span in trace.spans]
    metadata: Fields = {}
    for span in [span for trace in traces for span in trace.roots] + spans:
        metadata = span.metadata | metadata
    if models := Counter(span.model for span in spans if span.model and span.kind == "llm"):
        answered = [span.model for span in spans if span.model and span.usage]
        metadata["model"] = Counter(answered or models).most_common(1)[0][0]
    total: dict[str, float] = {}
    for usage in (usage for trace in traces for usage in trace.usage):
        total |= {name: total.get(name, 0) + amount for name, amount in usage.items()}
    metadata |= total
    if starts := [span.start for span in spans if span.start]:
        metadata["started"] = _iso(min(starts))
    if end := max(span.end for span in spans):
        metadata["ended"] = _iso(end)
    if not any(span.kind == "message" for span in spans):
        metadata["trace_ids"] = [trace.spans[0].trace for trace in traces]
    return metadata


def _iso(time: int) -> str:
    return (_EPOCH + timedelta(microseconds=time // 1000)).isoformat(timespec="milliseconds")
