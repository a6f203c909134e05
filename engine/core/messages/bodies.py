"""Finding the messages in a request to a model, and in its reply."""

import re

from llmobs_tui.engine.core.conversation import INSTRUCTIONS, Message, text_of, unread_message
from llmobs_tui.engine.core.messages.chat import (
    chat_messages,
    has_known_role,
    looks_like_chat,
    text_message,
)
from llmobs_tui.engine.core.messages.fields import at, first_of, items_of, payload, to_str
from llmobs_tui.engine.core.messages.parts import is_part
from llmobs_tui.engine.core.messages.streams import Stream, error_in
from llmobs_tui.engine.core.values import Fields, Json

_HISTORIES = ("messages", "contents", "input", "prompt", "kwargs")
_PROMPTS = (
    *("system", "instructions", "system_instruction", "systemInstruction"),
    *("system_prompt", "preamble"),
)
_CHOICES = ("choices", "generations", "candidates")
# Tracing libraries cut a long attribute wherever their limit falls.
_OPENS_CHAT = re.compile(
    r"""\s*"?\[*\s*\{.{0,200}?["']
    (?: role\W{1,8}(?:system|developer|user|assistant|model|tool)\b
      | (?:messages|choices|candidates)\W{1,3}:\s*\[+\s*\{ )""",
    re.VERBOSE | re.DOTALL,
)
_PRINTED = re.compile(
    r"""(?:\{'\w+':\ )?\[*(?:\w*Message|ChatCompletion|Model(?:Request|Response)|Response)
    \((?:content|id|role|parts)=""",
    re.VERBOSE,
)
_DATA_LINE = re.compile(r"^data: ?(\{.*)", re.MULTILINE)


def request_messages(value: Json) -> list[Message] | None:
    """What was sent to a model, system prompt first. None where no chat is found in it."""
    value = payload(value)
    if isinstance(value, list) and len(value) == 1 and looks_like_chat(value[0]):
        value = value[0]  # LangChain's batch of one
    if isinstance(value, list):
        if looks_like_chat(value) or (value and all(at(item, "parts") for item in value)):
            return chat_messages(value)
        return chat_messages([{"content": value}]) if _are_parts(value) else None
    if not isinstance(value, dict):
        return _damaged(value)
    if has_known_role(value) or isinstance(value.get("parts"), list):
        return chat_messages([value])
    prompt = first_of(value, *_PROMPTS) or first_of(value.get("config"), *_PROMPTS)
    messages = _history(value, is_request=bool(prompt or first_of(value, "model", "modelId")))
    return with_instructions(prompt, messages) if messages else None


def reply_messages(value: Json) -> list[Message] | None:
    """What a model answered; of several choices, the first. None where no chat is found in it."""
    return next(iter(choices_in(value)), None)


def choices_in(value: Json) -> list[list[Message]]:
    """Each answer that a reply holds, whether it came whole or in chunks."""
    value = decoded_reply(value)
    if isinstance(value, list):
        return _in_list(value)
    if not isinstance(value, dict):
        return [damaged] if (damaged := _damaged(value)) else []
    choices = items_of(first_of(value, *_CHOICES))
    if choices and isinstance(choices[0], list):  # LangChain's batch of one
        choices = choices[0]
    if choices and all(map(_is_choice, choices)):
        return [_of_choice(choice) for choice in choices]
    if value.get("object") == "response" and isinstance(value.get("output"), list):
        return [chat_messages(value["output"], "assistant") or _of_choice({})]
    if has_known_role(value) or first_of(value, "tool_calls", "toolCalls"):
        return [chat_messages([value], "assistant")]
    if isinstance(value.get("done"), bool) and isinstance(value.get("response"), str):
        return [Stream([value]).messages()]
    if _are_parts(content := value.get("content")) or _are_parts(value.get("parts")):
        return [chat_messages([{"content": content or value["parts"]}], "assistant")]
    inner = first_of(value, "output", "message", "messages")
    return choices_in(inner) if isinstance(inner, list | dict) else []


def failure_in(reply: Json) -> str | None:
    """The error that a reply reports, whole or in one of its chunks."""
    reply = decoded_reply(reply)
    return Stream(reply).error if isinstance(reply, list) else error_in(reply)


def why_no_answer(reply: Json) -> str | None:
    """Of a reply that is empty, as it was filtered or ran out of tokens."""
    ends = [at(each, "finish_reason") for each in items_of(at(reply, "choices"))[:1]]
    reason = "content_filter" if ends == ["content_filter"] else None
    if not (reason := reason or at(reply, "incomplete_details", "reason")):
        return None
    said = (each["content"] or each.get("tool_calls") for each in reply_messages(reply) or [])
    return None if any(said) else f"The model gave no answer: {to_str(reason)}."


def with_automatic_calls(request: Json, reply: Json) -> Json:
    """Gemini's SDK runs functions itself, and only its reply has those steps."""
    steps = first_of(reply, "automatic_function_calling_history", "automaticFunctionCallingHistory")
    return request | {"contents": steps} if steps and isinstance(request, dict) else request


def with_instructions(prompt: Json, messages: list[Message]) -> list[Message]:
    """For formats in which the system prompt stands apart. A log may have it in both places."""
    if not prompt:
        return messages
    given = items_of(prompt)
    if not looks_like_chat(given):
        given = [{"content": at(prompt, "parts") or prompt}]
    added = chat_messages([each | {"role": "system"} for each in given if isinstance(each, dict)])
    present = "".join(text_of(each) for each in messages if each["role"] in INSTRUCTIONS)
    lines = (line for each in added for line in text_of(each).splitlines())
    return messages if present and all(line in present for line in lines) else added + messages


def _history(request: Fields, *, is_request: bool) -> list[Message] | None:
    text = first_of(request, "input", "prompt", "contents", "message", "question", "inputText")
    if looks_like_chat(earlier := request.get("chat_history")) and isinstance(text, str):
        return [*chat_messages(items_of(earlier)), text_message("user", text)]
    for name in _HISTORIES:
        held = request.get(name)
        if (isinstance(held, list | dict) or name == "messages") and (
            found := request_messages(held)
        ):
            return found
    texts = items_of(text)
    if is_request and texts and all(isinstance(each, str) or is_part(each) for each in texts):
        return chat_messages([{"content": texts}])
    return None


def decoded_reply(reply: Json) -> Json:
    """A proxy may log a stream as the text that it passed on."""
    if isinstance(reply, str) and reply.startswith(("data:", "event:", ":", "id:", "retry:")):
        return [payload(line) for line in _DATA_LINE.findall(reply)] or reply
    return payload(reply)


def _damaged(text: Json) -> list[Message] | None:
    if isinstance(text, str) and _OPENS_CHAT.match(text):
        return [unread_message("JSON of messages that is cut off or damaged", text)]
    if isinstance(text, str) and _PRINTED.match(text):
        return [unread_message("messages as Python prints its objects", text)]
    return None


def _are_parts(items: Json) -> bool:
    """A list of records may have a `text` or a `type` too, so one must be a part beyond doubt."""
    if not (isinstance(items, list) and all(isinstance(each, dict) for each in items)):
        return False
    parts = [each for each in items if is_part(each)]
    kinds = ("text", "input_text", "output_text", "thinking", "tool_use", "tool_call", "tool-call")
    return any(
        to_str(first_of(each, "type", "part_kind")) in kinds
        or each.keys() & {"toolCallId", "functionCall", "toolUse", "function"}
        or len(each) == 1
        for each in parts
    )


def _in_list(items: list[Json]) -> list[list[Message]]:
    if _are_parts(items) and not any("role" in item or "delta" in item for item in items):
        return [chat_messages([{"content": items}], "assistant")]
    if (stream := Stream(items)).parts:
        return [stream.messages(), *_later_choices(items)]
    if items and all(at(item, "index") is not None and at(item, "message") for item in items):
        return [_of_choice(item) for item in items]
    if len(items) == 1 and at(items[0], "choices"):
        return choices_in(items[0])
    if looks_like_chat(items):
        return [chat_messages(items, "assistant")]
    return [stream.messages()] if stream.is_known else []


def _later_choices(chunks: list[Json]) -> list[list[Message]]:
    pieces: dict[str, list[Json]] = {}
    for choice in (each for chunk in chunks for each in items_of(at(chunk, "choices"))):
        if index := at(choice, "index"):
            pieces.setdefault(to_str(index), []).append({"choices": [choice | {"index": 0}]})
    return [Stream(each).messages() for each in pieces.values()]


def _is_choice(choice: Json) -> bool:
    """A structured output may have `choices` or `candidates` of its own."""
    if not isinstance(choice, dict):
        return False
    ends = ("finish_reason", "finishReason", "generation_info", "generationInfo")
    holds = isinstance(first_of(choice, "message", "content", "delta"), dict)
    is_text = "text" in choice and choice.keys() <= {"text", "index", "logprobs", "type"}
    return holds or is_text or not choice.keys().isdisjoint(ends)


def _of_choice(choice: Fields) -> list[Message]:
    message = first_of(choice, "message", "content", "delta")
    if not isinstance(message, dict):
        message = {"content": first_of(choice, "text", "message", "content")}
    return chat_messages([message if message else {"role": "assistant"}], "assistant")
