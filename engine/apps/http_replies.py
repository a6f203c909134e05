"""Finds an HTTP app's output in its reply: a document, a stream of events or lines, or text."""

import re
from collections import defaultdict
from collections.abc import Iterator

import httpx
from httpx_sse import EventSource

from llmobs_tui.engine.core.config.app import follow
from llmobs_tui.engine.core.conversation import unread_in, words_of
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.messages import leading_thoughts, paired, reply_messages, tokens_in
from llmobs_tui.engine.core.messages.streams import Stream, coded_events, error_in
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, listed, on_one_line, shorten

_DEFAULT_ANSWER = "output"
_LINE_END = re.compile(r"\r\n|\n|\r")  # `splitlines` would also cut at characters inside a text
_JSON_LINES = re.compile(r"nd-?json|jsonl|json-?lines")
_METADATA_KEYS = ("trace", "cost_usd", "input_tokens", "output_tokens")
_OF_A_MODEL = ("object", "choices", "candidates", "stop_reason", "stopReason", "done")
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
    if events := coded_events(lines):
        return _from_stream(events, answer, has_ended=False)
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
    if answer is None and isinstance(document, list) and Stream(document).parts:
        return _from_stream(document, answer, has_ended=False)  # Gemini's chunks, in one array
    if answer is None and not isinstance(document, dict):
        return {"output": document}
    metadata = _metadata([document])
    output = _at(document, answer or _DEFAULT_ANSWER)
    # As from a command, an error wins over an output, which may be a placeholder beside it.
    if answer != "." and (error := error_in(document)):
        return metadata | {"error": error}
    is_a_models = isinstance(document, dict) and not document.keys().isdisjoint(_OF_A_MODEL)
    is_open = answer is None and (is_a_models or output is _MISSING)
    messages = reply_messages(document) if is_open else None
    if messages and not any(each["role"] == "user" for each in messages):
        return _from_messages(messages) | metadata
    if output is _MISSING:
        return metadata | _no_answer([document], answer)
    if is_a_models and isinstance(output, str):
        output = leading_thoughts(output)[1] or ""
    return metadata | {"output": output}


def _from_events(body: str, answer: str | None) -> Message:
    by_name: dict[str, list[str]] = defaultdict(list)
    objects = []
    has_ended = False
    for name, data in _events(body):
        value = _json(data)
        if name == "error":
            return {"error": error_in(value) or data or "The stream ended in an error."}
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
    if not is_text or "output" in found or any(map(error_in, objects)):
        return found
    return {"output": "".join(values if all(isinstance(v, str) for v in values) else texts)}


def _events(body: str) -> Iterator[tuple[str, str]]:
    """The name and the data of each server-sent event, also of a last one that is not ended."""
    whole = httpx.Response(200, headers={"content-type": "text/event-stream"}, text=f"{body}\n\n")
    for event in EventSource(whole).iter_sse():
        if event.data or event.event == "error":
            yield event.event, event.data


def _from_stream(objects: list[Message], answer: str | None, *, has_ended: bool) -> Message:
    metadata = _metadata(objects)
    stream, pieces, is_its_text = Stream(), [], False
    for event in objects:
        gave, piece = stream.take(event), _at(event, answer or _DEFAULT_ANSWER)
        # The path to a model's text also leads to its thoughts, and to its tools' results.
        if piece is not _MISSING and piece is not None and gave != "other":
            pieces.append(piece)
            is_its_text |= gave == "text"
    if error := stream.error or next(filter(None, map(error_in, objects)), None):
        return metadata | {"error": error}
    if stream.awaits_end and not has_ended:
        return metadata | {"error": "The stream broke off before its end."}
    if is_its_text or (stream.parts and not pieces):
        return _from_messages(stream.messages(), calls_came_first=True) | metadata
    if len(pieces) == 1:
        return metadata | {"output": pieces[0]}
    if pieces and all(isinstance(piece, str) for piece in pieces):
        return metadata | {"output": "".join(pieces)}
    if pieces:
        return metadata | {"error": "The stream has several answers that are no text to join."}
    return metadata | _no_answer(objects, answer)


def _from_messages(messages: list[Message], *, calls_came_first: bool = False) -> Message:
    """What a model said last is the output, and the steps before it are the trace.

    An agent that streams as a model would sends the calls that it made, and then its answer.
    """
    if unread := unread_in(messages):
        advice = "Give the path to the output as `answer` under [app]."
        return {"error": f"The reply holds what is not understood: {listed(unread)}. {advice}"}
    *steps, last = [
        {key: value for key, value in message.items() if key != "reasoning"}
        for message in paired(messages)
    ]
    if last["role"] != "assistant" or (last["content"] is None and "tool_calls" not in last):
        return {"error": "The reply ends with no answer."}
    output: Json = words_of(last)
    if "tool_calls" in last and calls_came_first and output.strip():
        steps.append(last | {"content": None})
    elif "tool_calls" in last:
        output = last
    return {"output": output} | ({"trace": steps} if steps else {})


def _metadata(documents: list[Json]) -> Message:
    """What the app reports in our keys comes before a provider's usage."""
    objects = [each for each in documents if isinstance(each, dict)]
    ours = {key: each[key] for each in objects for key in _METADATA_KEYS if key in each}
    return tokens_in(objects) | ours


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
