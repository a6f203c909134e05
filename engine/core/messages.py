"""Chat messages as providers and frameworks write them, turned into OpenAI's chat shape.

The shapes are told apart by their keys, since a log holds whichever one its app used.
"""

from collections.abc import Iterator
from contextlib import suppress

from llmobs_tui.engine.core.conversation import INSTRUCTIONS, Message, text_of
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Fields, Json, as_text, shorten

_ROLES = {
    **dict.fromkeys(("user", "human", "customer"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "bot", "chatbot", "agent"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
    **{role: role for role in INSTRUCTIONS},
}
_CONTENTS = ("content", "parts", "contents", "value", "text", "message", "refusal")
_TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_CALLS = (
    *("tool_call", "tool_use", "tool-call", "server_tool_use", "mcp_tool_use"),
    *("function_call", "custom_tool_call", "function"),
)
_RESULTS = ("tool_call_response", "tool-result", "tool-return")
_CALL_IDS = ("tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "call_id", "tool_id", "id")
_HISTORIES = ("messages", "contents", "input", "prompt")
_PROMPTS = ("system", "instructions", "system_instruction", "systemInstruction")


def payload(value: Json) -> Json:
    """What JSON text holds, even if it was encoded twice. Any other value as it is."""
    for _ in range(2):
        if isinstance(value, str) and value.lstrip()[:1] in ("{", "[", '"'):
            with suppress(ValueError):
                value = parse_json(value, nan_is_null=True)
    return value


def first_of(fields: Json, *names: str) -> Json:
    """The first of these fields that has a value."""
    if isinstance(fields, dict):
        for name in names:
            if (value := fields.get(name)) is not None:
                return value
    return None


def at(value: Json, *steps: str) -> Json:
    """The value below these keys, or None."""
    for step in steps:
        value = value.get(step) if isinstance(value, dict) else None
    return value


def to_str(value: Json) -> str:
    """`as_text`, but blank for None."""
    return "" if value is None else as_text(value)


def mapping(value: Json) -> Fields:
    """An object, or else an empty one."""
    return value if isinstance(value, dict) else {}


def without_nulls(**fields: Json) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def objects(value: Json, what: str) -> list[Fields]:
    """A list of objects, which may be absent. Raises ValueError for anything else."""
    if value is None:
        return []
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return value
    raise ValueError(f"{what} should be a list of objects, not {shorten(as_text(value), 40)}")


def is_message(value: Json) -> bool:
    if not isinstance(value, dict):
        return False
    fields = _unwrapped(value)
    has_role = isinstance(fields.get("role"), str) or _role_name(fields) in _ROLES
    has_body = any(name in fields for name in (*_CONTENTS, "tool_calls", "function_call"))
    return (has_role and has_body) or _is_item(value)


def has_known_role(fields: Fields) -> bool:
    """Stricter than `is_message`, for a row whose `role` may as well be a person's job."""
    has_body = any(name in fields for name in ("content", "parts", "tool_calls"))
    is_item = _is_item(fields) and ("call_id" in fields or "summary" in fields)
    return is_item or (has_body and _role_name(fields) in _ROLES)


def looks_like_chat(value: Json) -> bool:
    return isinstance(value, list) and any(map(is_message, value[:3]))


def chat_messages(items: list[Json], default_role: str = "user") -> list[Message]:
    """Raises ValueError for an item that is no message."""
    messages: list[Message] = []
    is_open = False  # the last message is only a thought, which belongs to the next
    for item in items:
        if not isinstance(item, dict):
            raise ValueError(f"a message should be an object, not {shorten(as_text(item), 40)}")
        if not is_open and _is_plain(item):  # most are, and need none of what follows
            messages.append({"role": item["role"], "content": item["content"]})
            continue
        if item.get("role") == "tool" and _is_definition(item.get("content")):
            continue
        is_piece = _is_item(item) or item.get("role") == "reasoning"
        for message in _read(item, default_role):
            joins = messages and messages[-1]["role"] == message["role"] == "assistant"
            if joins and (is_open or (is_piece and "tool_calls" in message)):
                _join(messages[-1], message)
            else:
                messages.append(message)
            is_open = is_piece and messages[-1]["content"] is None and "tool_calls" not in message
    return messages


def _is_plain(item: Fields) -> bool:
    is_text = len(item) == 2 and isinstance(item.get("content"), str)
    return is_text and item.get("role") in ("user", "assistant", "system")


def request_messages(value: Json) -> list[Message] | None:
    """What was sent to a model, system prompt first. None where no chat is found in it."""
    value = payload(value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # LangChain's batch of one
    if isinstance(value, list):
        items = [_from_pair(item) for item in value]
        return chat_messages(items) if looks_like_chat(items) else None
    if not isinstance(value, dict):
        return None
    if is_message(value):
        return chat_messages([value])
    for name in (*_HISTORIES, "kwargs"):
        if isinstance(value.get(name), list | dict) and (found := request_messages(value[name])):
            return with_instructions(first_of(value, *_PROMPTS), found)
    text = first_of(value, "input", "prompt")
    if isinstance(text, str) and ("model" in value or "instructions" in value):
        return with_instructions(first_of(value, *_PROMPTS), [text_message("user", text)])
    return None


def reply_messages(value: Json) -> list[Message] | None:
    """What a model answered; of several choices, the first. None where no chat is found in it."""
    value = payload(value)
    if isinstance(value, list):
        if looks_like_chat(value) and not any(at(item, "type") in _TEXTS for item in value):
            return chat_messages(value, "assistant")
        is_parts = value and all(at(item, "type") in _TEXTS + _THOUGHTS + _CALLS for item in value)
        return chat_messages([{"content": value}], "assistant") if is_parts else None
    if not isinstance(value, dict):
        return None
    if is_message(value) or value.get("tool_calls"):
        return chat_messages([value], "assistant")
    choice = first_of(value, "choices", "generations", "candidates")
    while isinstance(choice, list) and choice:
        choice = choice[0]
    if isinstance(choice, dict):
        message = first_of(choice, "message", "content")
        message = message if isinstance(message, dict) else {"content": choice.get("text")}
        return chat_messages([message], "assistant")
    inner = first_of(value, "output", "message", "messages")
    return reply_messages(inner) if isinstance(inner, list | dict) else None


def text_message(role: str, value: Json) -> Message:
    return {"role": role, "content": as_text(value)}


def with_instructions(prompt: Json, messages: list[Message]) -> list[Message]:
    """For formats in which the system prompt stands apart."""
    if not prompt or any(message["role"] in INSTRUCTIONS for message in messages[:1]):
        return messages
    content = at(prompt, "parts") or prompt
    return [*chat_messages([{"role": "system", "content": content}]), *messages]


def tool_call(call_id: str, name: str, arguments: Json) -> Fields:
    function = {"name": name, "arguments": "{}" if arguments is None else as_text(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def tool_result(call_id: str, content: Json, *, failed: bool = False) -> Message:
    message = {"role": "tool", "tool_call_id": call_id, "content": to_str(content)}
    return message | {"is_error": True} if failed else message


def _is_definition(content: Json) -> bool:
    """Langfuse's handler for LangChain lists each tool that is on offer as if it were a message."""
    return bool(at(content, "function", "parameters") or at(content, "input_schema"))


def _from_pair(item: Json) -> Json:
    """LangChain also takes ["user", "Hello"]."""
    is_pair = isinstance(item, list) and len(item) == 2 and to_str(item[0]) in _ROLES
    return {"role": item[0], "content": item[1]} if is_pair else item


def _is_item(item: Fields) -> bool:
    """Whether it is one of the Responses API's items that have no role."""
    kind = item.get("type")
    if item.get("role") or not isinstance(kind, str):
        return False
    return kind == "reasoning" or kind.endswith(("_call", "_call_output"))


def _unwrapped(item: Fields) -> Fields:
    """LangChain wraps a message's fields in two ways."""
    if "lc" in item and isinstance(item.get("kwargs"), dict):
        path = item.get("id")
        return {"type": path[-1] if isinstance(path, list) and path else None, **item["kwargs"]}
    if isinstance(item.get("data"), dict) and "content" not in item:
        return {**item["data"], "type": item.get("type")}
    return item


def _role_name(fields: Fields) -> str:
    name = (
        to_str(fields.get("role") or first_of(fields, "from", "speaker", "sender", "type"))
        .strip()
        .lower()
    )
    return name.removesuffix("chunk").removesuffix("message")


def _read(item: Fields, default_role: str) -> Iterator[Message]:
    fields = {"content": [item]} if _is_item(item) else _unwrapped(item)
    name = "assistant" if _is_item(item) else _role_name(fields)
    content = first_of(fields, *_CONTENTS)
    if name == "reasoning":
        name, content = "assistant", [{"type": "reasoning", "text": content}]
    role = _ROLES.get(name) or (name if fields.get("role") else default_role)
    parts = _Parts()
    is_data = role == "tool" and not _is_parts(content)
    parts.add_all(to_str(content) if is_data else content)
    parts.add_fields(fields)
    content = parts.content()
    if role == "tool" and not parts.results:
        more = fields.get("additional_kwargs")
        yield _result_of(
            more | fields if isinstance(more, dict) else fields, content, _CALL_IDS[:-1]
        )
        return
    # A provider's own tools are called and answered inside one of the model's messages.
    answers_itself = role == "assistant" and parts.calls and parts.results
    if answers_itself:
        yield {"role": role, "content": None, "tool_calls": parts.calls}
        parts.calls = []
    yield from parts.results
    if parts.results and not (content or parts.calls):
        return
    message: Message = {"role": "user" if role == "tool" else role, "content": content}
    if content is None and role != "assistant":
        message["content"] = ""
    if parts.calls:
        message |= {"content": content or None, "tool_calls": parts.calls}
    if thought := "\n".join(filter(None, parts.thoughts)):
        message["reasoning"] = thought
    if isinstance(fields.get("name"), str) and fields["name"]:
        message["name"] = fields["name"]
    yield message


def _is_parts(content: Json) -> bool:
    """Whether a tool's result is a list of parts, and not a list that the tool returned."""
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(part: Json) -> bool:
    kind = _kind_of(part)[0] if isinstance(part, dict) else ""
    return kind in (*_TEXTS, *_RESULTS, "tool_result", "image", "image_url")


def _kind_of(part: Fields) -> tuple[str, Fields]:
    """Gemini and Bedrock name a part by its key, and the others by its `type`."""
    if kind := first_of(part, "type", "part_kind"):
        return as_text(kind), part
    if isinstance(call := first_of(part, "functionCall", "function_call", "toolUse"), dict):
        return "tool_call", call
    result = first_of(part, "functionResponse", "function_response", "toolResult")
    if isinstance(result, dict):
        return "tool_result", result
    if isinstance(part.get("text"), str):
        return "thinking" if part.get("thought") else "text", part
    return "", part


def _result_of(fields: Fields, content: Json, ids: tuple[str, ...]) -> Message:
    error = fields.get("error")
    failed = bool(error or first_of(fields, "is_error", "isError"))
    if _is_parts(content):
        parts = _Parts()
        parts.add_all(content)
        content = text_of({"content": parts.content()})
    if error and not content:
        content = at(error, "message") or error
    failed = failed or fields.get("status") == "error"
    message = tool_result(to_str(first_of(fields, *ids)), content, failed=failed)
    if name := first_of(fields, "name", "function", "toolName", "tool_name"):
        message["name"] = as_text(name)
    return message


def _join(message: Message, more: Message) -> None:
    if message["content"] is None:
        message["content"] = more["content"]
    if "tool_calls" in more:
        message["tool_calls"] = message.get("tool_calls", []) + more["tool_calls"]
    if "reasoning" in more:
        message["reasoning"] = f"{message.get('reasoning', '')}\n{more['reasoning']}".strip()


class _Parts:
    """What one message of the source holds, sorted by kind."""

    def __init__(self) -> None:
        self.shown: list[Fields] = []
        self.thoughts: list[str] = []
        self.calls: list[Fields] = []
        self.results: list[Message] = []

    def content(self) -> Json:
        if any(part["type"] != "text" for part in self.shown):
            return self.shown
        return "\n".join(part["text"] for part in self.shown) if self.shown else None

    def add_all(self, content: Json) -> None:
        if content is not None:
            for part in content if isinstance(content, list) else [content]:
                self._add(part)

    def add_fields(self, fields: Fields) -> None:
        """What stands beside the content."""
        calls = first_of(fields, "tool_calls", "toolCalls")
        calls = calls or at(fields, "additional_kwargs", "tool_calls")
        if listed := objects(payload(calls or None), "tool_calls"):
            self.calls = []  # LangChain lists again those that the content holds
        for call in listed:
            self._add_call(call)
        if isinstance(fields.get("function_call"), dict):
            self._add_call(fields["function_call"])
        for result in objects(fields.get("tool_results"), "tool_results"):
            self.results.append(_result_of(result, result.get("result"), _CALL_IDS))
        if isinstance(thought := first_of(fields, "reasoning", "reasoning_content"), str):
            self.thoughts.append(thought)

    def _add(self, part: Json) -> None:
        kind, part = _kind_of(part) if isinstance(part, dict) else ("", part)
        if kind in _TEXTS:
            self._add_text(first_of(part, "text", "content", "refusal"))
        elif kind in _THOUGHTS:
            thought = first_of(part, "thinking", "reasoning", "text", "content")
            if part.get("redacted") or not thought:
                thought = part.get("summary")
            self.thoughts.append(text_of({"content": thought}))
        elif kind in _CALLS or kind.endswith("_call"):
            self._add_call(part)
        elif kind in _RESULTS or kind.endswith(("tool_result", "_call_output")):
            content = first_of(part, "content", "result", "response", "output")
            self.results.append(_result_of(part, content, _CALL_IDS))
        elif kind in ("image_url", "input_audio", "file"):
            self.shown.append(part)
        elif kind in ("image", "input_image") and (url := _image_url(part)):
            self.shown.append({"type": "image_url", "image_url": {"url": url}})
        else:
            self._add_text(part)  # a kind that is not known is kept whole, as JSON

    def _add_text(self, value: Json) -> None:
        self.shown.append({"type": "text", "text": to_str(value)})

    def _add_call(self, call: Fields) -> None:
        function = first_of(call, "function", "custom")
        fields = function if isinstance(function, dict) else call
        name = first_of(fields, "name", "function", "toolName", "tool_name", "type")
        arguments = first_of(fields, "arguments", "args", "input", "action")
        self.calls.append(tool_call(to_str(first_of(call, *_CALL_IDS)), to_str(name), arguments))


def _image_url(part: Fields) -> str:
    if data := at(part, "source", "data"):
        return f"data:{at(part, 'source', 'media_type')};base64,{data}"
    return to_str(at(part, "source", "url") or first_of(part, "image_url", "image", "url"))
