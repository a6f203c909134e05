"""A conversation, whatever tool logged it. Its messages have OpenAI's chat shape.

Two keys are added to that shape, and are taken out again before a message goes to a provider:
`is_error` on the result of a tool that failed, and `reasoning` on an assistant's message.
"""

from dataclasses import dataclass, field
from typing import TypeAlias, TypeGuard

from llmobs_tui.engine.base.values import Json

Message: TypeAlias = dict[str, Json]


@dataclass(frozen=True, slots=True)
class Conversation:
    id: str
    messages: list[Message]
    error: str | None = None  # why it ended in an error
    score: float | None = None  # the source's own
    reason: str = ""  # the source's reason for that score
    expected: Json = None
    metadata: dict[str, Json] = field(default_factory=dict)


def is_chat(value: Json) -> TypeGuard[list[Message]]:
    is_list = isinstance(value, list) and len(value) > 0
    return is_list and all(isinstance(item, dict) and "role" in item for item in value)


def messages_of(case_input: Json, trace: Json, output: Json) -> list[Message] | None:
    """A case's parts as one conversation, or None where its input is no chat.

    A label's `message` is a place in this list, counted from 0.
    """
    if not is_chat(case_input):
        return None
    messages = [*case_input, *(trace if is_chat(trace) else [])]
    if is_chat([output]):
        return [*messages, output]
    return messages if output is None else [*messages, {"role": "assistant", "content": output}]
