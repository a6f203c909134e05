"""The parts of a message's content. `_READERS` is the registry of their kinds."""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from llmobs_tui.engine.core.conversation import UNREAD, Message, is_unread, unread_part
from llmobs_tui.engine.core.messages.fields import (
    at,
    first_of,
    is_blank,
    items_of,
    mapping,
    named,
    to_str,
)
from llmobs_tui.engine.core.values import Fields, Json, as_text

RESULT_IDS = (
    *("tool_call_id", "tool_use_id", "toolCallId", "toolUseId"),
    *("call_id", "callId", "tool_id"),
)
_IDS = (*RESULT_IDS, "id")
_NAMES = ("name", "function", "toolName", "tool_name")
_TAGS = ("type", "part_kind", "block_type", "kind")
# Keys that say something about a part, and are no content of their own.
_ABOUT = frozenset(
    (
        *(*_TAGS, "id", "index", "state", "status", "thought", "cache_control"),
        *("thoughtSignature", "thought_signature", "providerOptions", "providerMetadata"),
    )
)
_THOUGHTS_BEGIN = re.compile(r"\s*(<(?i:think|thinking|thought|reasoning)>|\[THINK\])")
_URL = re.compile(r"[a-z][a-z0-9+.-]{1,20}:")
_FAILED = ("error", "failed", "denied", "retried", "OUTCOME_FAILED", "OUTCOME_DEADLINE_EXCEEDED")


class Piece(NamedTuple):
    """What a part comes to."""

    # "shown" is a part in OpenAI's shape, and "cited" a text that goes on with no line break.
    # "step" ends the message so far. "system" is what a framework says in a user's message.
    kind: Literal["shown", "cited", "thought", "call", "result", "step", "system"]
    value: Json = None


_Pieces: TypeAlias = Iterator[Piece]
_Reader: TypeAlias = Callable[[Fields], _Pieces]


def tool_call(call_id: str, name: str, arguments: Json) -> Fields:
    function = {"name": name, "arguments": "{}" if arguments is None else as_text(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def tool_result(call_id: str, content: Json, *, failed: bool = False) -> Message:
    """The wrappers of MCP, the AI SDK and the providers are taken off the content."""
    match content:
        case {"type": "text" | "json" | "content", "value": inner} if len(content) <= 3:
            content = inner
        case {"type": "error-text" | "error-json", "value": inner}:
            content, failed = inner, True
        case {"type": "execution-denied"}:
            content, failed = content.get("reason") or content["type"], True
        case {"content": list(inner)} if _are_result_parts(inner):
            failed = failed or bool(first_of(content, "isError", "is_error"))
            content = inner
        case {"type": "text", "text": str(inner)} if len(content) == 2:
            content = inner
    if isinstance(content, list) and _are_result_parts(content):
        content = content_of([_result_part(part) or text_part(part) for part in content])
    else:
        content = to_str(content)
    message = {"role": "tool", "tool_call_id": call_id, "content": content}
    return message | {"is_error": True} if failed else message


def text_part(value: Json) -> Fields:
    return {"type": "text", "text": to_str(value)}


def content_of(shown: list[Fields]) -> Json:
    """Text alone is one string."""
    if any(part["type"] != "text" for part in shown):
        return shown
    return "\n".join(part["text"] for part in shown) if shown else None


def leading_thoughts(text: str) -> tuple[str, str | None]:
    """The thoughts that some servers leave at the start of a reply, and the answer after them.

    The answer is None where the thoughts never end.
    """
    thoughts: list[str] = []
    position = 0
    while begin := _THOUGHTS_BEGIN.match(text, position):
        closing = f"{begin[1][0]}/{begin[1][1:]}"
        if (end := text.find(closing, begin.end())) < 0:
            return "\n\n".join([*thoughts, text[begin.end() :].strip()]), None
        thoughts.append(text[begin.end() : end].strip())
        position = end + len(closing)
    return ("\n\n".join(thoughts), text[position:].strip()) if thoughts else ("", text)


def pieces_of(content: Json) -> _Pieces:
    for part in items_of(content):
        if isinstance(part, dict):
            yield from _read(part)
        elif isinstance(part, list):
            yield from _unread("list inside a message's content", part)
        elif part is not None:
            yield Piece("shown", text_part(part))


def is_part(part: Json) -> bool:
    return isinstance(part, dict) and _reader_of(part) is not None


def call_of(call: Json) -> _Pieces:
    function = first_of(call, "function", "custom", "tool_call")
    fields = function if isinstance(function, dict) else call
    if isinstance(at(fields, "function"), dict):
        yield from call_of(fields)
    elif isinstance(name := first_of(fields, *_NAMES, "tool"), str):
        names = ("arguments", "args", "input", "parameters", "tool_kwargs", "tool_input")
        call_id = to_str(first_of(call, *_IDS) or first_of(fields, *_IDS))
        yield Piece("call", tool_call(call_id, name, first_of(fields, *names, "rawInput")))
    else:
        yield from _unread("tool call with no name", call)


def result_of(fields: Fields, content: Json, ids: tuple[str, ...] = _IDS) -> Message:
    error = first_of(fields, "error", "errorText")
    failed = bool(error or first_of(fields, "is_error", "isError", "tool_call_error"))
    failed = failed or first_of(fields, "status", "outcome") in _FAILED
    failed = failed or to_str(at(content, "type")).endswith("_error")
    failed = failed or fields.get("type") == "tool-error"
    failed = failed or bool(at(fields, "response", "error"))  # as Gemini has it
    if error and is_blank(content) and error is not True:
        content = first_of(error, "message", "content") or error
    message = tool_result(to_str(first_of(fields, *ids)), content, failed=failed)
    if name := first_of(fields, *_NAMES):
        message["name"] = as_text(name)
    return message


def _read(part: Fields) -> _Pieces:
    if found := _reader_of(part):
        yield from found[0](found[1])
    elif keys := _content_keys(part):
        kind = first_of(part, *_TAGS)
        yield from _unread(named("part", keys[0] if kind is None else kind), part)


def _content_keys(part: Fields) -> list[str]:
    return [key for key, value in part.items() if key not in _ABOUT and not is_blank(value)]


def _reader_of(part: Fields) -> tuple[_Reader, Fields] | None:
    """Gemini, Bedrock and Haystack name a part by its key, and the others by a tag."""
    if (tag := first_of(part, *_TAGS)) is not None:
        kind = to_str(tag)
        # The AI SDK names such a part after its tool, which may be called "result".
        is_ui = kind.startswith("tool-") and "toolCallId" in part and "state" in part
        reader = _ui_tool if is_ui else _READERS.get(kind) or _by_pattern(kind, part)
        return (reader, part) if reader else None
    if "toolCallId" in part and "toolName" in part:
        return _ui_tool, part
    if isinstance(part.get("text"), str):
        others = (key for key in _content_keys(part) if key != "text")
        # Beside anything else that holds content, it is a record that happens to have a text.
        if not any(isinstance(part[key], str) or key in _KEYED for key in others):
            return _thought if part.get("thought") else _text, part
        return None
    for key, value in part.items():
        if key in _KEYED and isinstance(value, dict):
            return _KEYED[key], part if _KEYED[key] is _attachment else value
    return None


def _by_pattern(kind: str, part: Fields) -> _Reader | None:
    if kind.startswith("tool-") and "toolCallId" in part:
        return _ui_tool
    if kind.endswith(("tool_result", "_call_output", "_call_result", "_call_response")):
        return _result
    return _built_in_call if kind.endswith("_call") and first_of(part, *_IDS) else None


def _unread(what: str, value: Json) -> _Pieces:
    if not is_blank(value):
        yield Piece("shown", unread_part(what, value))


def _nothing(part: Fields) -> _Pieces:
    yield from ()


def _step(part: Fields) -> _Pieces:
    yield Piece("step")


def _as_it_is(part: Fields) -> _Pieces:
    yield Piece("shown", part)


def _text(part: Fields) -> _Pieces:
    text = first_of(part, "text", "content", "refusal", "transcript", "value")
    if text is None and _content_keys(part):
        yield from _unread(named("part", first_of(part, *_TAGS)), part)
        return
    if isinstance(text, dict) and text.keys() == {"value", "annotations"}:  # the Assistants API
        text = text["value"]
    yield Piece("cited" if part.get("citations") else "shown", text_part(text))


def _inner(part: Fields) -> _Pieces:
    yield from pieces_of(part.get("content"))


def _thought(part: Fields) -> _Pieces:
    names = ("thinking", "reasoning", "reasoningText", "reasoning_text", "reasoning_content")
    thought = first_of(part, *names, "text", "content")
    if part.get("redacted") or not thought:
        thought = part.get("summary")
    texts = (
        first_of(each, "text", "content", "thinking", "summary") or each
        for each in items_of(thought)
    )
    yield Piece("thought", "\n".join(text for text in texts if isinstance(text, str)))


def _system(part: Fields) -> _Pieces:
    yield Piece("system", to_str(part.get("content")))


def _retry(part: Fields) -> _Pieces:
    """pydantic-ai tells the model that a call, or else its answer, was not valid."""
    if part.get("tool_name"):
        yield Piece("result", result_of(part | {"is_error": True}, part.get("content")))
    else:
        yield from _system(part)


def _result(part: Fields) -> _Pieces:
    content = first_of(part, "content", "result", "response", "output", "tools")
    origin = mapping(part.get("origin"))  # Haystack's holds the call
    yield Piece("result", result_of(origin | part, content))


def _built_in_call(part: Fields) -> _Pieces:
    """One of a provider's own tools, whose item may hold the result too."""
    name = to_str(part.get("name")) or to_str(part["type"]).removesuffix("_call")
    outcome = ("output", "outputs", "results", "result", "error")
    arguments = first_of(part, "arguments", "action", "actions", "operation", name + "_call")
    if arguments is None:
        skipped = (*_IDS, *outcome, "name")
        arguments = {key: part[key] for key in _content_keys(part) if key not in skipped}
    yield Piece("call", tool_call(to_str(first_of(part, *_IDS)), name, arguments))
    if first_of(part, *outcome) is not None or part.get("status") == "failed":
        content = first_of(part, *outcome[:-1])
        if name == "image_generation":
            content = [{"type": "image", "data": content, "format": part.get("output_format")}]
        yield Piece("result", result_of(part, content))
        yield Piece("step")


def _code(part: Fields) -> _Pieces:
    """Gemini runs code itself."""
    arguments = {key: part.get(key) for key in ("language", "code")}
    yield Piece("call", tool_call(to_str(part.get("id")), "code_execution", arguments))


def _ui_tool(part: Fields) -> _Pieces:
    """The AI SDK keeps a call and its result in one part."""
    part = mapping(part.get("toolInvocation")) or part
    name = part.get("toolName") or to_str(part.get("type")).removeprefix("tool-")
    yield from call_of(part | {"toolName": name})
    content = first_of(part, "output", "result")
    if part.get("state") == "output-denied":
        part = part | {"error": at(part, "approval", "reason") or part["state"]}
    is_done = part.get("state") in ("result", "output-available")
    if is_done or content is not None or first_of(part, "error", "errorText"):
        yield Piece("result", result_of(part, content))


def _guarded(part: Fields) -> _Pieces:
    """Bedrock wraps what its guardrails should read."""
    yield from pieces_of(part["text"] if isinstance(part.get("text"), dict) else part)


def _attachment(part: Fields) -> _Pieces:
    if shown := _attached(part):
        yield Piece("shown", shown)
    else:
        yield from _unread(named("part", first_of(part, *_TAGS) or next(iter(part))), part)


_HOLDERS = (
    *("inlineData", "inline_data", "fileData", "file_data", "image_url", "input_audio"),
    *("image", "audio", "video", "document", "file", "content", "source", "s3Location"),
)
_MEDIA_TYPES = ("media_type", "mediaType", "mime_type", "mimeType", "contentType")
_DATA = ("data", "base64", "bytes", "url", "uri", "fileUri", "file_uri", "file_url", *_HOLDERS)


def _attached(part: Fields) -> Fields | None:
    """An image, a sound or a file as OpenAI takes it. None where it holds none."""
    kind = to_str(first_of(part, "modality", *_TAGS))
    if kind in ("image_url", "input_audio", "file") and isinstance(part.get(kind), dict):
        return part
    fields, inner = dict(part), part
    while key := next((key for key in _HOLDERS if isinstance(inner.get(key), dict)), None):
        kind, inner = kind or key, inner[key]
        fields |= inner
    data = next((fields[key] for key in _DATA if isinstance(fields.get(key), str)), None)
    media_type = to_str(first_of(fields, *_MEDIA_TYPES))
    if media_type == "text/plain" and fields.get("type") == "text":
        return text_part(data)
    if data is None:
        file_id = first_of(fields, "file_id", "fileId")
        return {"type": "file", "file": {"file_id": file_id}} if file_id else None
    family = next((each for each in ("image", "audio", "video") if each in kind), "application")
    media_type = media_type or f"{family}/{fields.get('format') or '*'}"
    is_url = _URL.match(data) or first_of(fields, "url", "uri") == data
    url = data if is_url else f"data:{media_type};base64,{data}"
    if media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    name = first_of(fields, "filename", "name", "title")
    return {"type": "file", "file": {"file_data": url} | ({"filename": name} if name else {})}


def _result_part(part: Json) -> Fields | None:
    """Strict, since a list that a tool returned may well have a `text` or a `type`."""
    if is_unread(part):
        return mapping(part)
    if not isinstance(part, dict) or not (found := _reader_of(part)):
        return text_part(part["json"]) if isinstance(part, dict) and [*part] == ["json"] else None
    if found[0] is _text:
        keys = set(_content_keys(part)) - {"annotations", "citations", "_meta", "meta"}
        is_whole = keys <= {"text"} or keys == {"content"}
        is_whole = is_whole and (len(part) == 1 or first_of(part, *_TAGS) is not None)
        return text_part(first_of(part, "text", "content")) if is_whole else None
    # A listing of files has no media type.
    is_listed = part.get("type") in ("file", "document") and not (
        first_of(part, *_MEDIA_TYPES) or isinstance(first_of(part, "file", "source"), dict)
    )
    return _attached(part) if found[0] is _attachment and not is_listed else None


def _are_result_parts(content: list[Json]) -> bool:
    return any(map(_result_part, content))


def _each(reader: _Reader, kinds: str) -> dict[str, _Reader]:
    return dict.fromkeys(kinds.split(), reader)


_READERS: dict[str, _Reader] = {
    **_each(_text, "text input_text output_text refusal text-content text-plain"),
    **_each(_thought, "thinking reasoning redacted_thinking redacted-reasoning reasoning_content"),
    **_each(_thought, "summary_text reasoning_text"),
    **_each(call_of, "tool_call tool_use tool-call server_tool_use mcp_tool_use function"),
    **_each(call_of, "function_call custom_tool_call invalid_tool_call builtin-tool-call"),
    **_each(_result, "tool-result tool-error tool-return builtin-tool-return tool_search_output"),
    **_each(_ui_tool, "tool-invocation dynamic-tool"),
    **_each(_attachment, "image image_url input_image image-url image-data computer_screenshot"),
    **_each(_attachment, "audio input_audio audio-url video video-url media blob uri binary"),
    **_each(_attachment, "file input_file file-data file-url document document-url"),
    **_each(_system, "system-prompt instruction retry-feedback"),
    # Marks for a cache, lists of tools and citations are nothing that anyone said.
    **_each(_nothing, "cache-point mcp_list_tools source source-url source-document"),
    "user-prompt": _inner,
    "retry-prompt": _retry,
    "step-start": _step,
    UNREAD: _as_it_is,
}
_KEYED: dict[str, _Reader] = {
    **_each(call_of, "functionCall function_call toolUse tool_call function"),
    **_each(_result, "functionResponse function_response toolResult tool_call_result"),
    **_each(_result, "codeExecutionResult code_execution_result"),
    **_each(_code, "executableCode executable_code"),
    **_each(_thought, "reasoningContent reasoning"),
    **_each(_attachment, "inlineData inline_data fileData file_data image audio video document"),
    "guardContent": _guarded,
    "citationsContent": _inner,
    "cachePoint": _nothing,
}
