"""A list of messages: who speaks in each, and which of its fields hold what."""

import re
from collections.abc import Iterator
from itertools import count

from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    UNREAD,
    Message,
    unread_in,
    unread_message,
    unread_part,
)
from llmobs_tui.engine.core.messages.fields import (
    at,
    first_of,
    is_blank,
    items_of,
    mapping,
    named,
    payload,
    to_str,
)
from llmobs_tui.engine.core.messages.parts import (
    RESULT_IDS,
    Piece,
    call_of,
    content_of,
    is_part,
    leading_thoughts,
    pieces_of,
    result_of,
    text_part,
)
from llmobs_tui.engine.core.values import Fields, Json, as_text

_CALLER, _THINKER = "function_call", "reasoning"  # two ways for the assistant to speak
_ROLES = {
    **dict.fromkeys(("user", "human", "customer", "prompter"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "bot", "chatbot", "agent"), "assistant"),
    **dict.fromkeys(("chatgpt", _CALLER, "tool_call", _THINKER), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_result", "toolresult", "tool_response", "function_response"), "tool"),
    **{role: role for role in INSTRUCTIONS},
}
_SPEAKERS = ("role", "from", "speaker", "sender", "author")
_SIDES = {"request": "user", "response": "assistant"}  # pydantic-ai's `kind`
_CONTENTS = ("parts", "content", "contents", "blocks", "value", "text", "message", "refusal")
_CALLS = ("tool_calls", "toolCalls", "function_calls", "toolInvocations")
_THOUGHTS = (
    "reasoning",
    "reasoning_content",
    "thinking",
    "tool_plan",
    "reasoning_details",
    "thinking_blocks",
)
_FILES = ("images", "attachments", "experimental_attachments")
# Fields that are read, or that only repeat or describe what is read.
_KNOWN = frozenset(
    (
        *(*_SPEAKERS, *_CONTENTS, *_CALLS, *_THOUGHTS, *_FILES, *RESULT_IDS),
        *("type", "kind", "id", "name", "index", "status", "function_call", "tool_results"),
        *("audio", "invalid_tool_calls", "tool_call_chunks"),
        *("content_filter_results", "additional_kwargs", "tools", "instructions"),
    )
)
_HOLDS_CONTENT = re.compile(
    r"tool|function|call|action|observation|step|thought|result|attach|file|image|video|document",
    re.IGNORECASE,
)
_ABOUT = re.compile(
    r"id$|_at$|time|date|reason$|model|usage|token|meta|version|provider|source|object|stop|phase"
    r"|state|refusal|annotations|logprobs|options|lc_|example|weight",
    re.IGNORECASE,
)
# ShareGPT files of the Hermes kind keep calls and results in the text.
_TAGGED = re.compile(r"<(tool_call|tool_response)>((?:(?!<tool_).)*?)</\1>", re.DOTALL)
# By its type, the keys that tell a part from a record in a structured answer.
_SURE_PARTS = {
    "text": {"text"},
    "tool_use": {"id", "name", "input"},
    "tool_result": {"tool_use_id"},
    "function": {"id", "function"},
}
_ITEMS = ("_call", "_call_output", "_call_result")


def text_message(role: str, value: Json) -> Message:
    return {"role": role, "content": as_text(value)}


def is_message(value: Json) -> bool:
    """Whoever speaks in it."""
    if not isinstance(value, dict):
        return False
    fields = _unwrapped(value)
    if _is_item(fields):
        return True
    if not _has_body(fields):
        return "role" in fields and _role_name(fields) in _ROLES
    return isinstance(fields.get("role"), str) or _role_name(fields) in _ROLES


def has_known_role(value: Json) -> bool:
    """Stricter than `is_message`, for a record whose `role` may as well be a person's job."""
    if not isinstance(value, dict):
        return False
    fields = _unwrapped(value)
    if _is_item(fields):
        return bool(
            fields.keys()
            & {"call_id", "callId", "summary", "arguments", "action", "queries", "code"}
        )
    is_empty_answer = fields.get("role") in ("assistant", "model") and not _other_content(fields)
    return is_empty_answer or (_role_name(fields) in _ROLES and _has_body(fields))


def looks_like_chat(value: Json) -> bool:
    return isinstance(value, list) and any(is_message(_from_pair(item)) for item in value[:3])


def chat_messages(items: list[Json], default_role: str = "user") -> list[Message]:
    """`default_role` is that of a message that stands alone, or in a reply, and names none."""
    messages: list[Message] = []
    prompt = None  # pydantic-ai repeats it with each request
    is_open = False  # the last message is only a thought or a call, and the next may go on
    for item in items:
        if not is_open and _is_plain(item):  # most are, and need none of what follows
            messages.append(dict(item))
            continue
        if not isinstance(item := _from_pair(item), dict):
            if not is_blank(item):
                messages.append(unread_message("item that is no message", item))
            continue
        fields = _unwrapped(item)
        if fields.get("role") == "tool" and _is_definition(fields.get("content")):
            continue
        if fields.get("kind") == "request" and fields.get("instructions") not in (None, "", prompt):
            messages.append(text_message("system", prompt := fields["instructions"]))
        has_default = len(items) == 1 or default_role != "user" or "parts" in fields
        is_piece = _is_item(fields) or _role_name(fields) in (_CALLER, _THINKER)
        for message in _read(fields, default_role if has_default else "", messages):
            joins = messages and messages[-1]["role"] == message["role"] == "assistant"
            if joins and (is_open or (is_piece and "tool_calls" in message)):
                _join(messages[-1], message)
            else:
                messages.append(message)
            is_open = is_piece and messages[-1]["content"] is None and "tool_calls" not in message
        # What a model says after it has asked the app for a tool is part of the same turn.
        is_open = is_open or fields.get("type") in ("function_call", "custom_tool_call")
    return messages


def paired(messages: list[Message]) -> list[Message]:
    """Gives an id to each call that has none, and to its result: by name, and then in order."""
    calls = [call for each in messages for call in each.get("tool_calls", ())]
    results = [each for each in messages if each["role"] == "tool"]
    if all(call["id"] for call in calls) and all(each.get("tool_call_id") for each in results):
        return messages
    taken = {call["id"] for call in calls}
    spare = (name for number in count(1) if (name := f"call_{number}") not in taken)
    done: list[Message] = []
    for message in _one_result_each(messages):
        if made := message.get("tool_calls"):
            message = message | {"tool_calls": [c | {"id": c["id"] or next(spare)} for c in made]}
        elif message["role"] == "tool" and message.get("tool_call_id") not in taken - {""}:
            waiting = _unanswered(done)
            alike = [call for call in waiting if call["function"]["name"] == message.get("name")]
            if free := [
                call
                for call in alike or waiting
                if not message.get("tool_call_id") or call["id"] not in taken
            ]:
                message = message | {"tool_call_id": free[0]["id"]}
        done.append(message)
    return done


def _one_result_each(messages: list[Message]) -> Iterator[Message]:
    """LLaMA-Factory has the results of parallel calls as one list."""
    for place, message in enumerate(messages):
        asked = len(messages[place - 1].get("tool_calls", ())) if place else 0
        is_alone = all(each["role"] != "tool" for each in messages[place + 1 : place + 2])
        is_shared = asked > 1 and is_alone and message["role"] == "tool"
        results = is_shared and not message.get("tool_call_id") and payload(message["content"])
        if isinstance(results, list) and len(results) == asked:
            yield from (message | {"content": to_str(each)} for each in results)
        else:
            yield message


def _unanswered(messages: list[Message]) -> list[Fields]:
    """Of the calls that the conversation now waits for."""
    place = len(messages)
    while place and messages[place - 1]["role"] == "tool":
        place -= 1
    first = place
    while first and "tool_calls" in messages[first - 1]:
        first -= 1
    calls = [call for each in messages[first:place] for call in each["tool_calls"]]
    for result in messages[place:]:
        given = result.get("tool_call_id")
        answered = next((call for call in calls if not given or call["id"] == given), None)
        if answered:
            calls.remove(answered)
    return calls


def _is_plain(item: Json) -> bool:
    """Whether it has the shape that it would be given."""
    match item:
        case {"content": str(text)} if text.startswith(("[{", "<tool_response>")):
            return False
        case {"role": "user" | "system", "content": str()}:
            return len(item) == 2
        case {"role": "assistant", "content": str(text)}:
            return len(item) == 2 and "<" not in text[:20]  # it may begin with thoughts
        case {"role": "tool", "content": str(), "tool_call_id": str()}:
            return len(item) == 3
    return False


def _has_body(fields: Fields) -> bool:
    return not fields.keys().isdisjoint((*_CONTENTS, *_CALLS, "function_call"))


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
    return kind in ("reasoning", "mcp_list_tools", "tool_search_output") or kind.endswith(_ITEMS)


def _unwrapped(item: Fields) -> Fields:
    """LangChain wraps a message's fields in two ways, and events of other frameworks in a third."""
    if "role" in item:
        return item
    if "lc" in item and isinstance(item.get("kwargs"), dict):
        path = item.get("id")
        return {"type": path[-1] if isinstance(path, list) and path else None, **item["kwargs"]}
    if "Role" in item or "ROLE" in item:
        return {key.lower(): value for key, value in item.items()}
    if isinstance(item.get("data"), dict) and "content" not in item:
        return {**item["data"], "type": item.get("type")}
    inner = first_of(item, "message", "content")
    return inner if isinstance(inner, dict) and "role" in inner and _has_body(inner) else item


def _role_name(fields: Fields) -> str:
    given = next(filter(None, map(fields.get, _SPEAKERS)), None) or fields.get("type")
    if given is None and "parts" in fields:
        return _SIDES.get(to_str(fields.get("kind")), "")
    name = to_str(at(given, "role") or given).strip().lower().removeprefix("messagerole.")
    return name.removesuffix("chunk").removesuffix("message")


def _read(fields: Fields, default_role: str, before: list[Message]) -> list[Message]:
    if _is_item(fields):
        return _assembled("assistant", pieces_of(fields), is_optional=True)
    name = _role_name(fields)
    role, content = _ROLES.get(name), _content(fields)
    if parts := _parts_in_text(content):
        are_calls = all(each["type"] == "function" for each in parts)
        if role != "tool" or (are_calls and not first_of(fields, *RESULT_IDS)):
            role, content = "assistant" if are_calls else role, parts
    if name == UNREAD and unread_in([fields]):
        return [{"role": UNREAD, "content": fields["content"]}]
    if role is None and (call := _answered_call(fields, name, before)):
        role, fields = "tool", {"tool_call_id": call["id"], **fields}
    if role is None and not name and _has_body(fields):
        role = "assistant" if first_of(fields, *_CALLS) else default_role
    if not role:
        if is_blank(content) and not (first_of(fields, *_CALLS) or _other_content(fields)):
            return []
        noun = "role" if first_of(fields, *_SPEAKERS) else "item"
        return [unread_message(named(noun, name) if name else "message with no role", fields)]
    pieces = list(_said(fields, name, content))
    if role == "tool" and not any(each.kind == "result" for each in pieces):
        if not _has_body(fields):
            content = first_of(fields, "output", "result", "response")
        if content is not None or not _other_content(fields):
            return [
                result_of(mapping(fields.get("additional_kwargs")) | fields, content, RESULT_IDS)
            ]
    if role == "tool":  # beside results, nothing else has a speaker
        pieces = [each for each in pieces if each.kind == "result" or each.value != text_part("")]
        rest = [each.value for each in pieces if each.kind != "result"]
        odd = [unread_message("tool's message that is no result", fields)]
        results = [each.value for each in pieces if each.kind == "result"]
        return results + odd if rest or not results else results
    messages = _assembled(role, _with_other_fields(pieces, fields))
    if isinstance(fields.get("name"), str) and fields["name"] and messages[-1]["role"] == role:
        messages[-1]["name"] = fields["name"]
    return messages


def _parts_in_text(content: Json) -> list[Fields]:
    """A database's column of text holds a message's parts as JSON."""
    parts = payload(content) if isinstance(content, str) and content.startswith("[{") else None
    if not (isinstance(parts, list) and all(is_part(each) and "type" in each for each in parts)):
        return []
    are_sure = (each.keys() >= _SURE_PARTS.get(to_str(each["type"]), {""}) for each in parts)
    return parts if any(are_sure) else []


def _answered_call(fields: Fields, name: str, before: list[Message]) -> Fields | None:
    """Langfuse logs LangChain's results under the tool's name, or with no role at all."""
    if not _has_body(fields) or first_of(fields, *_CALLS):
        return None
    if call_id := first_of(mapping(fields.get("additional_kwargs")) | fields, *RESULT_IDS[:4]):
        return {"id": call_id}
    if any(at(part, "functionResponse") for part in items_of(fields.get("parts"))):
        return None
    calls = _unanswered(before)
    return next((call for call in calls if name in ("", call["function"]["name"].lower())), None)


def _content(fields: Fields) -> Json:
    given = [fields[name] for name in _CONTENTS if fields.get(name) is not None]
    said = (each for each in given if not is_blank(each) and each != [{"type": "step-start"}])
    content = next(said, given[0] if given else None)
    return parts if isinstance(parts := at(content, "parts"), list) else content


def _said(fields: Fields, name: str, content: Json) -> Iterator[Piece]:
    """What the content and the fields beside it hold, in order."""
    more = mapping(fields.get("additional_kwargs"))
    thought = first_of(more | fields, *_THOUGHTS)
    own = list(_of_content(fields, name, content))
    if thought and not any(each.kind == "thought" for each in own):
        given = thought if isinstance(thought, dict) else {"text": thought}
        yield from pieces_of(given | {"type": "reasoning"})
    listed = list(_listed_calls(fields, more))
    if "toolInvocations" in fields and any(each.kind == "call" for each in own):
        listed = []
    if any(each.kind == "call" for each in listed):  # LangChain lists those of the content again
        ids = {each.value["id"] for each in listed if each.kind == "call"}
        own = [e for e in own if not (e.kind == "call" and ids & {"", e.value["id"]})]
    # The AI SDK's older messages list calls that came before their text.
    yield from (*listed, *own) if "toolInvocations" in fields else (*own, *listed)
    for result in items_of(payload(fields.get("tool_results") or None)):
        if isinstance(result, dict):
            yield Piece(
                "result", result_of(result, first_of(result, "result", "outputs", "content"))
            )
    for key in _FILES:
        for file in items_of(fields.get(key) or None):
            tag = {"type": "image" if key == "images" else "file"}
            yield from pieces_of(
                mapping(file) | tag if isinstance(file, dict) else tag | {"data": file}
            )
    if spoken := at(fields, "audio", "transcript") or more.get("refusal"):
        yield Piece("shown", text_part(spoken))
    elif at(fields, "audio", "data"):
        yield from pieces_of(fields["audio"] | {"type": "audio"})


def _of_content(fields: Fields, name: str, content: Json) -> Iterator[Piece]:
    if name == _THINKER:
        yield from pieces_of({"type": "reasoning", "text": content})
    elif name in (_CALLER, "tool_call") and not is_blank(content):
        for call in items_of(payload(content)):
            yield from call_of(call)
    elif (
        isinstance(content, str)
        and ("from" in fields or content.startswith("<tool_response>"))
        and _TAGGED.search(content)
        and name != "system"
    ):
        yield from _tagged(content)
    elif _ROLES.get(name) == "assistant" and _is_record(content):
        yield Piece("shown", text_part(content))  # a structured output
    else:
        yield from pieces_of(content)


def _is_record(content: Json) -> bool:
    return isinstance(content, dict) and "type" not in content and not is_part(content)


def _tagged(text: str) -> Iterator[Piece]:
    if rest := _TAGGED.sub("", text).strip():
        yield Piece("shown", text_part(rest))
    for tag, inner in _TAGGED.findall(text):
        value = payload(inner.strip())
        if tag == "tool_call":
            yield from call_of(value)
        elif isinstance(value, dict) and value.keys() == {"name", "content"}:
            yield Piece("result", result_of(value, value["content"]))
        else:
            yield Piece("result", result_of({}, inner.strip()))


def _listed_calls(fields: Fields, more: Fields) -> Iterator[Piece]:
    calls = next(filter(None, (first_of(each, *_CALLS) for each in (fields, more))), None)
    calls = items_of(payload(calls or first_of(more | fields, "function_call") or None))
    if first_of(fields, *_CALLS) or not calls:
        calls = calls + items_of(fields.get("invalid_tool_calls") or None)
    for call in calls:
        yield from (
            pieces_of(call) if "toolInvocations" in fields and is_part(call) else call_of(call)
        )


def _other_content(fields: Fields) -> list[str]:
    """The fields that no reader knows, less ids, times, counts and the like."""
    others = (key for key in fields.keys() - _KNOWN if isinstance(fields[key], str | list | dict))
    return sorted(key for key in others if fields[key] and not _ABOUT.search(key))


def _with_other_fields(pieces: list[Piece], fields: Fields) -> Iterator[Piece]:
    """An unknown field is unread if it may be all that was said, or its name suggests content."""
    yield from pieces
    says_nothing = all(each.value in ("", text_part("")) for each in pieces)
    for key in _other_content(fields):
        if says_nothing or (_HOLDS_CONTENT.search(key) and not isinstance(fields[key], str)):
            yield Piece("shown", unread_part(named("field", key), fields[key]))


class _Draft:
    """One message as it is put together, with the results that it held."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.shown: list[Fields] = []
        self.thoughts: list[str] = []
        self.calls: list[Fields] = []
        self.results: list[Message] = []
        self._is_cited = False

    def add(self, piece: Piece) -> None:
        if piece.kind == "thought":
            self.thoughts.append(piece.value)
        elif piece.kind == "call":
            self.calls.append(piece.value)
        elif piece.kind == "result":
            self.results.append(piece.value)
        else:
            goes_on, self._is_cited = self._is_cited, piece.kind == "cited"
            are_texts = self.shown and self.shown[-1]["type"] == piece.value["type"] == "text"
            if are_texts and (goes_on or self._is_cited):
                self.shown[-1] = text_part(self.shown[-1]["text"] + piece.value["text"])
            else:
                self.shown.append(piece.value)

    def messages(self) -> list[Message]:
        if self.role == "assistant" and self.shown and self.shown[0]["type"] == "text":
            thought, words = leading_thoughts(self.shown[0]["text"])
            self.thoughts.append(thought)
            self.shown[:1] = [] if words is None else [text_part(words)]
        content = content_of(self.shown)
        message: Message = {"role": self.role, "content": content}
        if self.calls:
            message |= {"role": "assistant", "content": content or None, "tool_calls": self.calls}
        if thought := "\n".join(filter(None, self.thoughts)):
            message["reasoning"] = thought
        if len(message) == 2 and (content is None or (self.results and not content)):
            return self.results
        return [message, *self.results] if self.calls else [*self.results, message]


def _assembled(role: str, pieces: Iterator[Piece], *, is_optional: bool = False) -> list[Message]:
    """One message of the source may hold several steps: calls, their results, and what followed."""
    messages: list[Message] = []
    draft = _Draft(role)
    for piece in pieces:
        follows_results = draft.calls and draft.results and piece.kind not in ("call", "result")
        if follows_results or piece.kind in ("step", "system"):
            messages += draft.messages()
            draft = _Draft(role)
        if piece.kind == "system":
            messages.append(text_message("system", piece.value))
        elif piece.kind != "step":
            draft.add(piece)
    messages += draft.messages()
    if messages or is_optional:
        return messages
    return [{"role": role, "content": None if role == "assistant" else ""}]


def _join(message: Message, more: Message) -> None:
    contents = (*pieces_of(message["content"]), *pieces_of(more["content"]))
    message["content"] = content_of([piece.value for piece in contents])
    if "tool_calls" in more:
        message["tool_calls"] = message.get("tool_calls", []) + more["tool_calls"]
    if "reasoning" in more:
        message["reasoning"] = f"{message.get('reasoning', '')}\n{more['reasoning']}".strip()
