"""Messages as providers and frameworks write them, turned into OpenAI's chat shape.

Logs, HTTP replies and what apps return are all read here. The shapes are told apart by their keys,
since a log holds whichever one its app used. What has no known shape is marked as unread.
"""

from llmobs_tui.engine.core.messages.bodies import (
    choices_in,
    failure_in,
    reply_messages,
    request_messages,
    with_instructions,
)
from llmobs_tui.engine.core.messages.chat import (
    chat_messages,
    has_known_role,
    is_message,
    looks_like_chat,
    paired,
    text_message,
)
from llmobs_tui.engine.core.messages.fields import (
    at,
    first_of,
    items_of,
    mapping,
    named,
    objects,
    payload,
    to_str,
    without_nulls,
)
from llmobs_tui.engine.core.messages.parts import leading_thoughts, tool_call, tool_result
from llmobs_tui.engine.core.messages.tokens import tokens_in
from llmobs_tui.engine.core.messages.tools import tool_definitions

__all__ = [
    "at",
    "chat_messages",
    "choices_in",
    "failure_in",
    "first_of",
    "has_known_role",
    "is_message",
    "items_of",
    "leading_thoughts",
    "looks_like_chat",
    "mapping",
    "named",
    "objects",
    "paired",
    "payload",
    "reply_messages",
    "request_messages",
    "text_message",
    "to_str",
    "tokens_in",
    "tool_call",
    "tool_definitions",
    "tool_result",
    "with_instructions",
    "without_nulls",
]
