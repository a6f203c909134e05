"""One trace: which of its spans are calls to a model, and what those sent and received."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TypeAlias
from unicodedata import normalize

from llmobs_tui.engine.core.conversation import (
    DOUBTS,
    INSTRUCTIONS,
    UNREAD,
    Message,
    ends_in_answer,
    text_of,
    tool_calls_of,
    unread_in,
    unread_message,
    words_of,
)
from llmobs_tui.engine.core.messages import (
    at,
    choices_in,
    payload,
    request_messages,
    text_message,
    to_str,
    tokens_in,
    with_instructions,
)
from llmobs_tui.engine.core.messages.bodies import why_no_answer, with_automatic_calls
from llmobs_tui.engine.core.messages.fields import is_blank, items_of, named
from llmobs_tui.engine.core.messages.tokens import counts_thoughts
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.data.logs.spans import NO_END, Span
from llmobs_tui.engine.data.logs.texts import as_dialogue, without_placeholders

Key: TypeAlias = tuple[str, ...]

_QUESTIONS = (
    *("input", "question", "query", "message", "text", "prompt", "prompts", "task"),
    *("new_message", "user_message", "user_input", "user_query", "inputs"),
)
_ANSWERS = (
    *("output", "answer", "response", "result", "text", "content", "completion", "reply"),
    *("final_output", "final_answer", "outputs"),
)
_OPENING = 80  # the characters by which a prompt is known; dates and documents tend to come later
_DIGITS = re.compile(r"\d+")
AN_OBJECT = re.compile(r"<[^<]* at 0x[0-9a-f]+>")  # as Python prints a stream that was returned
_PRINTED = re.compile(r"\[?[A-Z]\w+\(\w+=")  # and as it prints an object with its fields
_ABOUT_THE_CHAT = re.compile(
    r"\btitle\b.{0,60}\b(conversation|chat)\b"
    r"|\b(suggest|generate|predict)\b.{0,60}\b(questions|replies|follow-?ups)\b.{0,60}\bthe user\b",
    re.IGNORECASE,
)
_SIDE_JOB = re.compile(
    r"(?<![a-z])(titles?|guard(rails?)?|moderat(or|ion|e)|judge|evaluat(or|e)|grader|critic)"
    r"(?![a-z])",
    re.IGNORECASE,
)


def key_of(message: Message) -> Key:
    """The same for a message as it was received and as it is sent again, however it is spelled."""
    if message["role"] == "tool" and message["tool_call_id"]:
        return "result", message["tool_call_id"]
    if calls := message.get("tool_calls"):  # some frameworks do not resend the words beside them
        return "assistant", "", *(call["function"]["name"] for call in calls)
    text = as_text(message["content"]) if message["role"] == UNREAD else text_of(message)
    return message["role"], normalize("NFC", text.strip())


def is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def texts_in(value: Json) -> Iterator[str]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value.strip()
        elif isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value


@dataclass(eq=False)
class ModelCall:
    """Or a wrapper, with what it was asked and what it answered."""

    span: Span
    sent: list[Message]
    received: list[Message]
    other_choices: list[list[Message]] = field(default_factory=list)
    holder: Span | None = None  # the tool or the step that it ran inside
    has_side_name: bool = False

    @classmethod
    def of(cls, span: Span) -> "ModelCall":
        request, reply = payload(span.input), payload(span.output)
        raw_request, raw_reply = payload(span.raw_input), payload(span.raw_output)
        follows = at(raw_request or request, "previous_response_id")
        span.follows = span.follows or (follows if to_str(follows).startswith("resp") else "")
        span.call_id = span.call_id or to_str(at(raw_reply or reply, "id"))
        if span.kind == "llm":
            span.error = span.error or why_no_answer(raw_reply or reply)
            if _has_no_end(raw_reply or reply):
                span.metadata = span.metadata | {DOUBTS: [NO_END]}
            # The provider's own counts may have tokens that the tracer's lack, or count twice.
            own = tokens_in(raw_reply or reply)
            is_fuller = sum(own.values()) > sum(span.usage.get(name, 0) for name in own)
            is_exact = len(own) == 2 and all(own.values()) and counts_thoughts(raw_reply or reply)
            span.usage = span.usage | own if is_fuller or is_exact else own | span.usage
        request = with_automatic_calls(request, reply)
        raw_request = with_automatic_calls(raw_request, raw_reply)
        if at(response := raw_reply or reply, "object") == "response":  # it repeats its request
            span.instructions = span.instructions or at(response, "instructions")
            span.tools = span.tools or at(response, "tools")
        sent = _fuller(_sent(span, request), _whole(request_messages(raw_request) or []))
        choices = _choices(span, reply)
        received = _fuller(choices[0], _whole(next(iter(choices_in(raw_reply)), [])))
        if span.error:  # ddtrace records an empty answer for a call that failed
            received = [each for each in received if not is_empty_reply(each)]
        if span.error and span.kind == "llm" and ends_in_answer(received):  # a stream broke off
            span.metadata, received = span.metadata | {"partial_reply": received}, []
        sent, received = without_placeholders(sent), without_placeholders(received)
        if span.kind == "llm":
            sent, received = _with_kept_history(sent, received)
        call = cls(span, with_instructions(payload(span.instructions), sent), received, choices[1:])
        if isinstance(reply, dict | list) and _is_unread(received) and _asks_for_json(call):
            call.received = [text_message("assistant", span.output)]
        return call

    @cached_property
    def keys(self) -> list[Key]:
        """Of what it sent, less the system prompt."""
        return [key_of(each) for each in self.sent if each["role"] not in INSTRUCTIONS]

    @cached_property
    def prompt(self) -> str:
        return "".join(text_of(each) for each in self.sent[:1] if each["role"] in INSTRUCTIONS)

    @cached_property
    def voice(self) -> str:
        """The same for all calls that one agent makes: how its prompt, or else its chat, opens."""
        text = self.prompt or next((key[1] for key in self.keys if key[0] == "user"), "")
        return _DIGITS.sub("", text[: _OPENING * 2])[:_OPENING]

    @property
    def question(self) -> str:
        return next((key[1] for key in reversed(self.keys) if key[0] == "user"), "")

    @property
    def resent(self) -> Message | None:
        """The last of the model's own messages that it was sent."""
        return next((each for each in reversed(self.sent) if each["role"] == "assistant"), None)

    @property
    def reply(self) -> Message | None:
        last = self.received[-1] if self.received else None
        return last if last and last["role"] == "assistant" and not is_empty_reply(last) else None

    @cached_property
    def answer(self) -> str:
        return words_of(self.received[-1]).strip() if ends_in_answer(self.received) else ""

    @property
    def wants_tools(self) -> bool:
        return bool(self.received) and "tool_calls" in self.received[-1]

    @property
    def has_only_results(self) -> bool:
        """Whether it needs an earlier call to make sense."""
        return not any(key[0] in ("user", "assistant") for key in self.keys)

    @property
    def seems_side_job(self) -> bool:
        """By its name or the first words of its prompt, which is the weakest evidence."""
        return self.has_side_name or bool(_SIDE_JOB.search(self.voice))

    @property
    def asks_as_the_user(self) -> bool:
        """Some apps ask for a title or for suggestions that way, after the whole history."""
        return bool(self.resent and _ABOUT_THE_CHAT.search(self.question[:300]))

    @property
    def arguments(self) -> list[Json]:
        """Of each tool that it asks for."""
        return [payload(e.arguments) for reply in self.received[-1:] for e in tool_calls_of(reply)]

    def complete_from(self, other: "ModelCall") -> None:
        """From another library's record of the same call."""
        self.sent = with_instructions(other.prompt * (not self.prompt), self.sent)
        self.sent = _fuller(self.sent, other.sent)
        self.received = _fuller(self.received, other.received)
        for name in ("usage", "model", "tools", "call_id", "follows"):
            setattr(self.span, name, getattr(self.span, name) or getattr(other.span, name))
        for name in ("keys", "prompt", "voice", "answer"):
            vars(self).pop(name, None)


class Trace:
    """The spans of one trace: as a rule, one turn of the user's and all that it set off."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = sorted(_merged(spans), key=lambda span: span.start)
        self.id = self.spans[0].trace
        self.start = min(span.start or 2**63 for span in self.spans)
        self.parents: dict[Span, Span | None] = {}  # each span comes after its parent
        self.holders: dict[Span, Span | None] = {}  # the tool or the step that each is inside
        for span in self.spans:
            if span.kind == "llm" and "._prepare" in span.name:  # of a request, in LlamaIndex
                span.kind = "step"
        self._link()
        self.records = self._model_calls()  # some have no content
        self._find_failed_tools()
        self.tools = [span for span in self.spans if span.kind == "tool"]
        self.has_failed_call = any(
            each.span.error and not each.holder for each in self.records if not each.sent
        )
        self.calls = [each for each in self.records if each.sent or each.received]
        if all(each.holder for each in self.calls):
            self.calls += self._wrappers_as_calls()
        self.outer = self._around([e.span for e in self.records + self.calls if not e.holder])
        self._name_side_jobs()

    @cached_property
    def wrappers(self) -> list[ModelCall]:
        """What the app was asked, and what it answered, by each span around all of its calls."""
        return [ModelCall.of(s) for s in self.outer if s.kind == "wrapper" and s.has_content]

    @property
    def leaves(self) -> list[Span]:
        parents = set(self.parents.values())
        return [span for span in self.spans if span not in parents]

    @property
    def asked(self) -> list[Message]:
        readable = (e.sent for e in self.wrappers if any(key[0] == "user" for key in e.keys))
        return next(readable, [])

    @cached_property
    def told(self) -> Message | None:
        """The trace's own output, where that is an answer."""
        outputs = (each for each in self.wrappers if each.answer and not each.span.error)
        return next((each.received[-1] for each in outputs), None)

    @cached_property
    def returned(self) -> Json:
        """Its own output, of whatever shape."""
        return next((payload(each.span.output) for each in self.wrappers if each.span.output), None)

    @cached_property
    def output_texts(self) -> set[str]:
        return set(texts_in(words_of(self.told) if self.told else self.returned)) - {""}

    @property
    def error(self) -> str | None:
        """One that the app did not catch."""
        for span in self.outer:
            if span.error or span.output:
                return span.error
        return None

    @property
    def usage(self) -> Iterator[dict[str, float]]:
        """A wrapper's count is of the calls inside it, so it counts only where they have none."""
        metered = {each.span for each in self.records if each.span.usage}
        covered: set[Span | None] = set()
        for span, parent in reversed(self.parents.items()):
            if span in metered or (span.kind == "wrapper" and span.usage and span not in covered):
                yield span.usage
                covered.add(span)
            if span in covered:
                covered.add(parent)

    def depths(self) -> dict[str, int]:
        """By each span's id."""
        depths: dict[str, int] = {}
        for span, parent in self.parents.items():
            depths[span.id] = depths[parent.id] + 1 if parent else 0
        return depths

    def drop(self, call: ModelCall) -> None:
        """Another span has recorded it."""
        call.span.usage = {}
        self.calls.remove(call)

    def _link(self) -> None:
        ids, children = {span.id for span in self.spans} - {""}, defaultdict(list)
        for span in self.spans:
            children[span.parent if span.parent in ids else None].append(span)
        # After the roots come any spans whose parents form a ring.
        for root in children.pop(None, []) + self.spans:
            waiting: list[tuple[Span, Span | None]] = [(root, None)]
            while waiting:
                span, parent = waiting.pop()
                if span not in self.parents:
                    self.parents[span] = parent
                    holds = parent and parent.kind in ("tool", "step")
                    self.holders[span] = parent if holds else parent and self.holders[parent]
                    waiting += [(each, span) for each in reversed(children.pop(span.id, []))]

    def _model_calls(self) -> list[ModelCall]:
        """Where one is inside another, two libraries recorded it, or the outer is an agent."""
        calls = {span: ModelCall.of(span) for span in self.spans if span.kind == "llm"}
        below: dict[Span | None, list[ModelCall]] = defaultdict(list)
        for span, parent in reversed(self.parents.items()):
            inner = below.pop(span, [])
            if outer := calls.get(span):
                outer.holder = self.holders[span]
                if not inner or _is_another_call(outer, inner):
                    inner = [outer]
                else:
                    done = [each for each in inner if not each.span.error] or inner
                    if len(done) == 1:
                        done[0].complete_from(outer)
                    span.kind = "wrapper"
                    del calls[span]
            if span.kind not in ("tool", "step"):
                below[parent] += inner
        return list(calls.values())

    def _find_failed_tools(self) -> None:
        """A function that is traced like any other is a tool if a model asked for it by name."""
        if failed := [span for span in self.leaves if span.error and span.kind == "wrapper"]:
            replies = (reply for call in self.records for reply in call.received)
            asked = {call.name for reply in replies for call in tool_calls_of(reply)}
            asked -= {span.name for span in self.spans if span.kind == "tool"}
            for span in failed:
                span.kind = "tool" if span.name in asked else span.kind

    def _wrappers_as_calls(self) -> list[ModelCall]:
        """With no call's content, the outermost spans that have any are all that is known."""
        found: list[ModelCall] = []
        unread: list[ModelCall] = []
        inside: set[Span | None] = set()
        for span, parent in self.parents.items():
            if parent in inside:
                inside.add(span)
            elif span.kind == "wrapper" and not self.holders[span] and (span.input or span.output):
                call = ModelCall.of(span)
                call.received = [] if span.error else call.received
                if any(key[0] == "user" for key in call.keys):
                    found.append(call)
                    inside.add(span)
                else:
                    unread.append(call)
        return found or unread[:1]

    def _around(self, spans: list[Span]) -> list[Span]:
        """Those that hold all of these, the outermost first."""
        held: Counter[Span | None] = Counter(set(spans))
        for span, parent in reversed(self.parents.items()):
            held[parent] += held[span]
        outer = (span for span in self.parents if span.kind in ("wrapper", ""))
        if not spans:
            return [span for span in outer if span.kind and not self.parents[span]]
        return [span for span in outer if held[span] == held[None]]

    def _name_side_jobs(self) -> None:
        outer: set[Span | None] = {None, *self.outer}
        called: set[Span | None] = set()
        for span, parent in self.parents.items():
            if span not in outer and (parent in called or _SIDE_JOB.search(span.name)):
                called.add(span)
        for call in self.calls:
            call.has_side_name = call.span in called


def traces_of(spans: Iterable[Span]) -> list[Trace]:
    """Oldest first."""
    grouped = defaultdict(list)
    for span in spans:
        grouped[span.trace].append(span)
    traces = [Trace(each) for each in grouped.values()]
    # Where times do not tell, the call that resends more of the history is the later one.
    counts = {trace: answers_resent(trace) for trace in traces}
    tells = len(set(counts.values())) == len(traces)
    return sorted(traces, key=lambda trace: (trace.start, tells and counts[trace]))


def answers_resent(trace: Trace) -> int:
    return sum(key[0] == "assistant" for call in trace.calls[:1] for key in call.keys)


def _merged(spans: Iterable[Span]) -> list[Span]:
    """A span can be written when it starts and when it ends, and its messages apart from both."""
    by_id: dict[str, Span] = {}
    pieces = defaultdict(list)
    for number, span in enumerate(spans):
        if span.is_piece:
            pieces[span.id].append(span)
        elif (earlier := by_id.setdefault(span.id or f"#{number}", span)) is not span:
            _update(earlier, span)
    merged = list(by_id.values())
    for span_id, given in pieces.items():
        calls, host = _calls_in(given), by_id.get(span_id)
        if host and host.kind in ("llm", "tool") and len(calls) == 1:
            _update(host, replace(calls[0], kind=host.kind, name="", start=0))
        else:
            merged += [replace(each, id="", parent=span_id) for each in calls]
    return merged


def _update(span: Span, later: Span) -> None:
    for each in fields(Span):
        if value := getattr(later, each.name):
            is_added = each.name in ("metadata", "unread")
            setattr(span, each.name, getattr(span, each.name) | value if is_added else value)


def _calls_in(pieces: list[Span]) -> list[Span]:
    """What is sent after an answer begins another call."""
    calls: list[Span] = []
    # Files may overlap, and then a record comes twice.
    distinct = {(e.start or n, as_text([e.input, e.output])): e for n, e in enumerate(pieces)}
    for piece in sorted(distinct.values(), key=lambda piece: piece.start):
        if not calls or (piece.input and calls[-1].output):
            calls.append(replace(piece, is_piece=False))
            continue
        call = calls[-1]
        sent, received = (
            items_of(payload(earlier)) + items_of(payload(later))
            for earlier, later in ((call.input, piece.input), (call.output, piece.output))
        )
        _update(call, replace(piece, input=sent, output=received, start=0, is_piece=False))
    return calls


def _has_no_end(reply: Json) -> bool:
    """Of the chunks that a tracer has put together."""
    is_streamed = at(reply, "object") == "chat.completion.chunk"
    return is_streamed and not any(at(e, "finish_reason") for e in items_of(at(reply, "choices")))


def _is_another_call(outer: ModelCall, inner: list[ModelCall]) -> bool:
    if not (outer.prompt and outer.reply and all(each.prompt and each.reply for each in inner)):
        return False
    return not any(e.voice == outer.voice or e.answer == outer.answer for e in inner)


def _sent(span: Span, request: Json) -> list[Message]:
    if found := request_messages(request):
        return _whole(found)
    inner = _lone(request if isinstance(request, dict | list) else span.input, _QUESTIONS, span)
    if isinstance(inner, str) and not _PRINTED.match(inner):
        dialogue = as_dialogue(_decoded(inner)) if span.kind == "llm" else []
        return dialogue or ([text_message("user", _decoded(inner))] if inner else [])
    return _whole(request_messages(inner) or _unread("input", span, request))


def _with_kept_history(
    sent: list[Message], received: list[Message]
) -> tuple[list[Message], list[Message]]:
    """An agent that keeps the history itself is sent one turn, and may answer with all of it."""
    end = max((n for n, each in enumerate(received, 1) if each["role"] == "user"), default=0)
    if not end:
        return sent, received
    prompt = [each for each in sent if each["role"] in INSTRUCTIONS]
    asked = [key_of(each) for each in sent if each["role"] not in INSTRUCTIONS]
    history = [each for each in received[:end] if not (prompt and each["role"] in INSTRUCTIONS)]
    if 0 < len(asked) < len(history) and [*map(key_of, history[-len(asked) :])] == asked:
        return prompt + history, received[end:]
    return sent, received


def _choices(span: Span, reply: Json) -> list[list[Message]]:
    """Never empty. A list of the model's messages may be its choices, or the pieces of one."""
    if not (choices := choices_in(reply)):
        inner = _lone(reply, _ANSWERS, span) if isinstance(reply, dict | list) else span.output
        if isinstance(inner, str) and not _PRINTED.match(inner):
            inner = inner.removeprefix("assistant: ")  # as LlamaIndex prints a reply
            is_said = inner and not AN_OBJECT.fullmatch(inner)
            return [[text_message("assistant", _decoded(inner))] if is_said else []]
        if isinstance(inner, int | float):
            return [[text_message("assistant", inner)]]
        choices = choices_in(inner) or [_unread("output", span, reply)]
    first = choices[0]
    are_alike = len({(each["role"], "tool_calls" in each, not each["content"]) for each in first})
    if span.kind == "llm" and len(choices) == 1 and len(first) > 1 and are_alike == 1:
        is_items = span.call_id.startswith("resp") or any(at(e, "type") for e in items_of(reply))
        names = {key_of(each)[2:] for each in first}
        if not is_items and (names == {()} or span.has_choices):
            return [[each] for each in first]
    return [_whole(each) for each in choices]


def _decoded(text: str) -> str:
    """Some tools write every value as JSON, a text too."""
    return inner if text.startswith('"') and isinstance(inner := payload(text), str) else text


def _lone(value: Json, names: tuple[str, ...], span: Span) -> Json:
    """For what is no chat: a function's lone argument, or the one field that has such a name."""
    if isinstance(value, dict) and value.keys() in ({"args", "kwargs"}, {"args"}):
        value = value["args"] or value.get("kwargs")
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict) and (len(value) == 1 or span.kind != "llm"):
        given = [value[name] for name in names if not is_blank(value.get(name))]
        value = given[0] if len(given) == 1 else value
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _unread(side: str, span: Span, value: Json) -> list[Message]:
    # For an empty message, Langfuse has the name of one of its fields as the content.
    values = value.values() if isinstance(value, dict) else [value]
    if all(is_blank(each) or each in ("role", "content") for each in values):
        return []
    noun = "a model's call" if span.kind == "llm" else named("span", span.name)
    return [unread_message(f"{side} of {noun}", value)]


def _is_unread(messages: list[Message]) -> bool:
    return [each["role"] for each in messages] == [UNREAD]


def _asks_for_json(call: ModelCall) -> bool:
    """Then an object of no known shape is the answer, and not a wrapping around it."""
    asked = as_text([call.span.input, call.span.raw_input, call.span.instructions])
    return call.span.kind == "llm" and "json" in asked.lower()


def _whole(messages: list[Message]) -> list[Message]:
    """Tools that log the Responses API make a message of each thought, text and call."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else None
        if last and last["role"] == message["role"] == "assistant":
            is_call = "tool_calls" in message and not message["content"]
            if is_call or is_empty_reply(last) or is_empty_reply(message):
                joined[-1] = last | message | {"content": last["content"] or message["content"]}
                if "tool_calls" in last:
                    joined[-1]["tool_calls"] = last["tool_calls"] + message.get("tool_calls", [])
                continue
        joined.append(message)
    return joined


def _fuller(first: list[Message], second: list[Message]) -> list[Message]:
    """Of two records of the same messages."""

    def worth(messages: list[Message]) -> tuple[int, ...]:
        read = [each for each in messages if each["role"] != UNREAD and not is_empty_reply(each)]
        steps = sum(len(each.get("tool_calls", ())) + (each["role"] == "tool") for each in read)
        failed = sum("is_error" in each for each in read)
        return bool(read), steps, failed, len(read), -len(unread_in(messages))

    return max(first, second, key=worth) if first and second else first or second
