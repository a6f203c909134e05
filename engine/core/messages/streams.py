"""A reply in pieces, as OpenAI, Anthropic, Gemini, Bedrock, Ollama or the AI SDK send it."""

import re
from collections.abc import Hashable, Iterable
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.conversation import Message
from llmobs_tui.engine.core.messages.chat import chat_messages
from llmobs_tui.engine.core.messages.fields import at, first_of, items_of, payload, to_str
from llmobs_tui.engine.core.values import Fields, Json

# What an event gave: a piece of the answer's text, other content, or neither.
Gave: TypeAlias = Literal["text", "other", None]

_BEGINS = ("message_start", "response.created", "start")
_ENDS = ("message_stop", "response.completed", "finish")
_FAILS = ("response.failed", "response.incomplete", "abort")
_TEXTS = ("response.output_text.delta", "response.refusal.delta", "text-delta")
_THOUGHTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_CODED_LINE = re.compile(r"([0-9a-k]):([\[{\"].*)")


class Stream:
    """Gathers events into the parts of a message. Of several choices it keeps the first."""

    def __init__(self, events: Iterable[Json] = ()) -> None:
        self.parts: list[Fields] = []
        self.error: str | None = None
        self.is_known = False
        self.awaits_end = False
        self._open: dict[Hashable, Fields] = {}  # the calls whose arguments are arriving
        self._has_begun = self._has_ended = False
        for event in events:
            self.take(event)

    def messages(self) -> list[Message]:
        return chat_messages([{"content": self.parts}], "assistant")

    def take(self, event: Json) -> Gave:
        was_known, self.is_known = self.is_known, True
        match event:
            case {"choices": list(choices)} if not any(at(each, "message") for each in choices):
                first = [c for c in choices if isinstance(c, dict) and not c.get("index")]
                return self._choice(first[0]) if first else None
            case {"candidates": [dict(candidate), *_]}:
                return None if candidate.get("index") else self._candidate(candidate)
            case {"done": bool(done), "message": dict(delta)}:
                self.awaits_end = not done
                return self._delta(delta)
            case {"done": bool(done), "response": str(text)}:
                self.awaits_end = not done
                return self._add("text", text)
            case {"type": "AIMessageChunk", "content": content}:
                return self._chunk(content, event)
            case {"type": str(kind)} if (gave := self._typed(kind, event)) is not False:
                return gave
            case dict() if (gave := self._bedrock(event)) is not False:
                return gave
        self.is_known = was_known
        self.error = self.error or error_in(event)
        return None

    def _add(self, kind: str, text: Json) -> Gave:
        if not isinstance(text, str):
            return None
        if (
            self.parts
            and self.parts[-1].keys() == {"type", "text"}
            and self.parts[-1]["type"] == kind
        ):
            self.parts[-1]["text"] += text
        elif text:
            self.parts.append({"type": kind, "text": text})
        return "text" if kind == "text" else "other"

    def _keep(self, part: Json) -> Gave:
        if isinstance(part, dict):
            self.parts.append(dict(part))
        return "other"

    def _call(self, index: Json, call_id: Json, name: Json, arguments: Json) -> Gave:
        """Some servers give every call the index 0, or none, so a new id or name starts one too."""
        call = self._open.get(key := to_str(index))
        is_whole = call and isinstance(payload(call["arguments"]), dict) if name else False
        if call is None or (call_id != call["id"] if call_id and call["id"] else is_whole):
            call = self._open[key] = {
                "type": "tool_call",
                "id": None,
                "name": None,
                "arguments": None,
            }
            self.parts.append(call)
        call["id"], call["name"] = call["id"] or call_id, call["name"] or name
        if arguments:
            call["arguments"] = to_str(call["arguments"]) + to_str(arguments)
        return "other"

    def _choice(self, choice: Fields) -> Gave:
        if "finish_reason" in choice:
            self._has_ended |= bool(choice["finish_reason"])
            self.awaits_end = not self._has_ended
        delta = choice.get("delta")
        return (
            self._delta(delta) if isinstance(delta, dict) else self._add("text", choice.get("text"))
        )

    def _delta(self, delta: Fields) -> Gave:
        thought = first_of(delta, "reasoning_content", "reasoning", "thinking")
        gave = self._add("reasoning", thought or None)
        for text in (
            *items_of(delta.get("content")),
            delta.get("refusal"),
            at(delta, "audio", "transcript"),
        ):
            gave = self._part(text) or gave
        for call in items_of(delta.get("tool_calls") or delta.get("function_call") or None):
            function = at(call, "function") or call
            name, arguments = at(function, "name"), at(function, "arguments")
            self._call(at(call, "index"), at(call, "id"), name, arguments)
        return gave

    def _part(self, part: Json) -> Gave:
        if not isinstance(part, dict):
            return self._add("text", part)
        if isinstance(part.get("text"), str):
            is_thought = part.get("thought") or part.get("type") == "reasoning"
            return self._add("reasoning" if is_thought else "text", part["text"])
        return self._keep(part)

    def _candidate(self, candidate: Fields) -> Gave:
        gave = [self._part(part) for part in items_of(at(candidate, "content", "parts"))]
        self.awaits_end = not first_of(candidate, "finishReason", "finish_reason")
        return "text" if "text" in gave else "other"

    def _chunk(self, content: Json, chunk: Fields) -> Gave:
        """LangChain's. Its content repeats the pieces of calls."""
        kept = (
            p for p in items_of(content) if at(p, "type") not in ("tool_use", "input_json_delta")
        )
        gave = [self._part(part) for part in kept]
        for call in items_of(chunk.get("tool_call_chunks")):
            self._call(*(at(call, key) for key in ("index", "id", "name", "args")))
        return "text" if "text" in gave else "other"

    def _typed(self, kind: str, event: Fields) -> Gave | Literal[False]:
        """Anthropic's events, the Responses API's and the AI SDK's. False for any other."""
        index = event.get("index")
        match event:
            case _ if kind in _BEGINS or kind in _ENDS:
                # An app's own stream may well begin with "start", and end in its own way.
                self.awaits_end, self._has_begun = kind in _BEGINS[:2], kind in _BEGINS
                if kind == "response.completed" and not self.parts:
                    self._items(at(event, "response", "output"))
            case _ if kind in _FAILS:
                self.error = f"The stream ended with {kind}."
            case _ if kind in _TEXTS:
                self.awaits_end |= self._has_begun
                return self._add("text", first_of(event, "delta", "text", "textDelta"))
            case _ if kind in _THOUGHTS or kind == "reasoning-delta":
                return self._add("reasoning", first_of(event, "delta", "text"))
            case {
                "content_block": {"type": "tool_use" | "server_tool_use" | "mcp_tool_use"} as block
            }:
                self._open.pop(to_str(index), None)
                return self._call(index, block.get("id"), block.get("name"), block.get("input"))
            case {"content_block": dict(block)}:
                return self._part(block) if block.get("type") != "thinking" else None
            case {"type": "content_block_delta", "delta": dict(delta)}:
                if "partial_json" in delta:
                    return self._call(index, None, None, delta["partial_json"])
                return self._add("text", delta.get("text")) or self._add(
                    "reasoning", delta.get("thinking")
                )
            case {"type": "response.output_item.done", "item": dict(item)}:
                return None if item.get("type") in ("message", "reasoning") else self._keep(item)
            case {"type": "tool-input-available" | "tool-input-error" | "tool-call"}:
                return self._keep(event | {"type": "tool-call"})
            case {"type": "tool-output-available" | "tool-output-error" | "tool-result"}:
                return (
                    "other"
                    if event.get("preliminary")
                    else self._keep(event | {"type": "tool-result"})
                )
            case {"type": "start-step"}:
                self._keep({"type": "step-start"})
            case _ if kind.startswith(("response.", "tool-input-")) and kind.endswith("delta"):
                return "other"
            case _:
                return False
        return None

    def _items(self, output: Json) -> None:
        for item in items_of(output):
            for part in items_of(at(item, "content")) if at(item, "type") == "message" else [item]:
                self._keep(part)

    def _bedrock(self, event: Fields) -> Gave | Literal[False]:
        match event:
            case {"messageStart": _} | {"messageStop": _}:
                self.awaits_end = "messageStart" in event
                return None
            case {"contentBlockStart": {"start": {"toolUse": dict(call)}} as start}:
                index = start.get("contentBlockIndex")
                return self._call(index, call.get("toolUseId"), call.get("name"), None)
            case {"contentBlockDelta": {"delta": dict(delta)} as block}:
                if "toolUse" in delta:
                    piece = at(delta, "toolUse", "input")
                    return self._call(block.get("contentBlockIndex"), None, None, piece)
                thought = at(delta, "reasoningContent", "text")
                return self._add("text", delta.get("text")) or self._add("reasoning", thought)
        return False


def error_in(document: Json) -> str | None:
    """The error that a reply or one of its events reports."""
    match document:
        case {"error": {"message": str(message)}} | {"type": "error", "message": str(message)}:
            return message or to_str(document)
        case {"error": error} | {"type": "error", "errorText": error} if error:
            return to_str(error)
        case {"type": "error"}:
            return to_str(document)
        case {"promptFeedback": {"blockReason": str(reason)}}:
            return f"The prompt was blocked: {reason}"
        case {"candidates": [{"finishReason": str(reason)} as first, *_]} if reason != "STOP":
            return None if at(first, "content", "parts") else f"The model stopped: {reason}"
        case dict() if len(document) == 1 and next(iter(document)).endswith("Exception"):
            return to_str(document)  # Bedrock's
    return None


def coded_events(lines: list[str]) -> list[Fields] | None:
    """Version 4 of the AI SDK sends a code and JSON on each line. None for any other text."""
    found = [_CODED_LINE.fullmatch(line) for line in lines]
    coded = [(each[1], payload(f"[{each[2]}]")) for each in found if each]
    if not coded or len(coded) < len(lines) or any(isinstance(value, str) for _, value in coded):
        return None
    events: list[Fields] = [{"type": "start"}] if coded[0][0] == "f" else []
    for code, (value, *_) in coded:
        if kind := {"0": "text-delta", "g": "reasoning-delta", "3": "error"}.get(code):
            events.append({"type": kind, "errorText" if code == "3" else "delta": value})
        elif kind := {"9": "tool-call", "a": "tool-result", "f": "start-step", "d": "finish"}.get(
            code
        ):
            events.append((value if isinstance(value, dict) else {}) | {"type": kind})
    return events
