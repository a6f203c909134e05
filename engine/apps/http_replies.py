"""Finds an HTTP app's output in its reply: a document, a stream of events or lines, or text."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import httpx
from httpx_sse import EventSource

from llmobs_tui.engine.core.config.app import follow
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, as_text, listed, on_one_line, shorten

_DEFAULT_ANSWER = "output"
_LINE_END = re.compile(r"\r\n|\n|\r")  # `splitlines` would also cut at characters inside a text
_JSON_LINES = re.compile(r"nd-?json|jsonl|json-?lines")
_METADATA_KEYS = ("trace", "cost_usd", "input_tokens", "output_tokens")
_USAGE = {
    "input_tokens": "input_tokens",
    "prompt_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "completion_tokens": "output_tokens",
}
_EVENT_FIELDS = ("data:", "event:", "id:", "retry:", ":")
_END = "[DONE]"
_MISSING = object()

Message = dict[str, Json]  # as a command app prints it: `output` or `error`, and what is beside it


def read_answer(body: str, content_type: str, answer: str | None) -> Message:
    """`answer` is the path to the output, if the config gives one."""
    kind = content_type.partition(";")[0].strip().lower()
    if kind == "text/event-stream":
        return _from_events(body, answer)
    is_lines = _JSON_LINES.search(kind) is not None
    if not is_lines and (whole := _json(body)) is not _MISSING:
        is_ours = isinstance(whole, dict) and _DEFAULT_ANSWER in whole
        if "json" in kind or answer is not None or is_ours:
            return _from_document(whole, answer)
    lines = [line for line in _LINE_END.split(body) if line.strip()]
    # Frameworks send a stream as text, or with no type, unless they are told otherwise.
    has_only_fields = all(line.startswith(_EVENT_FIELDS) for line in lines)
    if has_only_fields and "data:" in body and body.endswith(("\n\n", "\r\n\r\n")):
        return _from_events(body, answer)
    objects = [_json(line) for line in lines]
    if objects and all(isinstance(each, dict) for each in objects):
        found = _from_stream(objects, answer, has_ended=False)
        if "json" in kind or answer is not None or "output" in found or len(objects) > 1:
            return found
    if "json" in kind:
        return {"error": f"The reply is not valid JSON: {_shown(body)}"}
    if kind == "text/html":
        return {"error": f"The reply is a web page, not an answer: {_shown(body)}"}
    if answer is not None:
        return {"error": f'The reply is no JSON, and so has no "{answer}": {_shown(body)}'}
    return {"output": body} if body else {"error": "The reply is empty."}


def _from_document(document: Json, answer: str | None) -> Message:
    if answer is None and not isinstance(document, dict):
        return {"output": document}
    metadata = _metadata(document)
    output = _at(document, answer or _DEFAULT_ANSWER)
    # As from a command, an error wins over an output, which may be a placeholder beside it.
    if answer != "." and (error := _error_in(document)):
        return metadata | {"error": error}
    if output is _MISSING:
        return metadata | _no_answer([document], answer)
    return metadata | {"output": output}


def _from_events(body: str, answer: str | None) -> Message:
    by_name: dict[str, list[str]] = defaultdict(list)
    objects = []
    has_ended = False
    for name, data in _events(body):
        value = _json(data)
        if name == "error":
            return {"error": _error_in(value) or data or "The stream ended in an error."}
        if data.strip() == _END:
            has_ended = True
        elif name != "ping":
            by_name[name].append(data)
            objects += [value] if isinstance(value, dict) else []
    if not by_name:
        return {"error": "The stream ended with nothing in it."}
    # Other names carry other things, such as the sources or the word that the stream is over.
    texts = by_name.get("message") or max(by_name.values(), key=len)
    values = [_json(text) for text in texts]
    found = _from_stream(objects, answer, has_ended=has_ended)
    is_text = answer is None and not all(isinstance(value, dict) for value in values)
    if not is_text or "output" in found or any(map(_error_in, objects)):
        return found
    return {"output": "".join(values if all(isinstance(v, str) for v in values) else texts)}


def _events(body: str) -> Iterator[tuple[str, str]]:
    """The name and the data of each server-sent event, also of a last one that is not ended."""
    whole = httpx.Response(200, headers={"content-type": "text/event-stream"}, text=f"{body}\n\n")
    for event in EventSource(whole).iter_sse():
        if event.data or event.event == "error":
            yield event.event, event.data


def _from_stream(objects: list[Message], answer: str | None, *, has_ended: bool) -> Message:
    metadata = {key: value for each in objects for key, value in _metadata(each).items()}
    if error := next(filter(None, map(_error_in, objects)), None):
        return metadata | {"error": error}
    chat = _ChatStream()
    for each in objects:
        chat.take(each)
    if chat.expects_end and not (chat.has_ended or has_ended):
        return metadata | {"error": "The stream broke off before its end."}
    pieces = [_at(each, answer or _DEFAULT_ANSWER) for each in objects]
    pieces = [piece for piece in pieces if piece is not _MISSING and piece is not None]
    if len(pieces) == 1:
        return metadata | {"output": pieces[0]}
    if pieces and all(isinstance(piece, str) for piece in pieces):
        return metadata | {"output": "".join(pieces)}
    if pieces:
        return metadata | {"error": "The stream has several answers that are no text to join."}
    if chat.texts or chat.calls:
        return chat.message() | metadata
    return metadata | _no_answer(objects, answer)


@dataclass
class _ChatStream:
    """A model's reply in pieces, as OpenAI, Anthropic or Ollama stream it, less its thoughts."""

    texts: list[str] = field(default_factory=list)
    calls: list[Message] = field(default_factory=list)
    expects_end: bool = False
    has_ended: bool = False
    _calls_by_index: dict[int, Message] = field(default_factory=dict)

    def take(self, event: Message) -> None:
        match event:
            case {"choices": [dict(choice), *_]} if not choice.get("index"):
                self._take_choice(choice)
            case {"type": "message_start" | "response.created"}:
                self.expects_end, self.has_ended = True, False
            case {"type": "message_stop" | "response.completed"}:
                self.has_ended = True
            case {"type": "content_block_delta", "delta": {"text": str(text)}} | {
                "type": "response.output_text.delta",
                "delta": str(text),
            }:
                self.texts.append(text)
            case {"index": int(index), "content_block": {"type": "tool_use"} as block}:
                self._add_to_call(index, block.get("id"), block.get("name"), "")
            case {"index": int(index), "delta": {"partial_json": str(piece)}}:
                if index in self._calls_by_index:
                    self._add_to_call(index, None, None, piece)
            case {"type": "response.output_item.done", "item": {"type": "function_call"} as item}:
                self._add_to_call(0, item.get("call_id"), item.get("name"), item.get("arguments"))
            case {"done": bool(done), "message": {"content": str(text)}} | {
                "done": bool(done),
                "response": str(text),
            }:
                self.texts.append(text)
                self.expects_end, self.has_ended = True, done

    def message(self) -> Message:
        """An agent's calls on the way to its answer are its trace. With no text they are all."""
        text = "".join(self.texts)
        calling = {"role": "assistant", "content": None, "tool_calls": self.calls}
        if not self.calls:
            return {"output": text}
        return {"output": text, "trace": [calling]} if text.strip() else {"output": calling}

    def _take_choice(self, choice: Message) -> None:
        self.expects_end |= "finish_reason" in choice
        self.has_ended |= bool(choice.get("finish_reason"))
        match choice:
            case {"delta": {"content": str(text)}} | {"text": str(text)}:
                self.texts.append(text)
        match choice:
            case {"delta": {"tool_calls": list(calls)}}:
                for call in calls:
                    match call:
                        case {"index": int(index), "function": dict(function)}:
                            name, piece = function.get("name"), function.get("arguments")
                            self._add_to_call(index, call.get("id"), name, piece)

    def _add_to_call(self, index: int, call_id: Json, name: Json, arguments: Json) -> None:
        call = self._calls_by_index.get(index)
        if call is None or (call_id and call_id != call["id"]):
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
            self.calls.append(call)
            self._calls_by_index[index] = call
        call["function"]["arguments"] += as_text(arguments or "")


def _metadata(document: Json) -> Message:
    if not isinstance(document, dict):
        return {}
    usages = [_at(document, path) for path in ("message.usage", "response.usage", "usage")]
    tokens = {
        ours: usage[theirs]
        for usage in usages
        if isinstance(usage, dict)
        for theirs, ours in _USAGE.items()
        if usage.get(theirs) is not None
    }
    return tokens | {key: document[key] for key in _METADATA_KEYS if key in document}


def _error_in(document: Json) -> Json:
    match document:
        case {"error": {"message": str(message)}} | {"type": "error", "message": str(message)}:
            return message or document
        case {"type": "response.failed" | "response.incomplete" as outcome}:
            return f"The stream ended with {outcome}."
        case {"error": error}:
            return error
    return None


def _no_answer(documents: list[Json], answer: str | None) -> Message:
    keys = dict.fromkeys(key for each in documents if isinstance(each, dict) for key in each)
    has = (
        f"Its keys are {listed([shorten(key, 40) for key in keys], 10)}."
        if keys
        else "It has no keys."
    )
    return {
        "error": f'The reply has no "{answer or _DEFAULT_ANSWER}". {has} '
        "Give the path to the output as `answer` under [app]."
    }


def _at(document: Json, path: str) -> Json:
    try:
        return follow(document, path)
    except LookupError:
        return _MISSING


def _json(text: str) -> Json:
    try:
        return parse_json(text)
    except ValueError:
        return _MISSING


def _shown(body: str) -> str:
    return shorten(on_one_line(redact(body)[:2000]), 200) or "it is empty."
