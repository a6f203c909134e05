"""Texts in a log that are nobody's words: a whole chat as one text, or what stands for content."""

import re

from llmobs_tui.engine.core.conversation import Message, unread_part
from llmobs_tui.engine.core.messages import chat_messages
from llmobs_tui.engine.core.messages.parts import text_part

_SPEAKER = re.compile(r"^(system|user|human|assistant|ai|tool): ", re.IGNORECASE | re.MULTILINE)
_PLACEHOLDER = re.compile(
    r"__REDACTED__|redacted-by-litellm|<truncated due to size[^>]*>|\[object Object\]|<generator>"
    r"|content=['\"].* additional_kwargs=\{.*",
    re.DOTALL,
)
_CUT = re.compile(r"\(litellm_truncated skipped \d+ chars[^)]*\)")


def as_dialogue(text: str) -> list[Message]:
    """Of a prompt that a tracer wrote as "system: …" and "user: …" lines. Else empty."""
    before, *pieces = _SPEAKER.split(text)
    roles, texts = pieces[::2], pieces[1::2]
    if before or len(roles) < 2 or roles[0].lower() not in ("system", "user", "human"):
        return []
    said = zip(roles, map(str.strip, texts), strict=True)
    return chat_messages([{"role": role, "content": words} for role, words in said if words])


def without_placeholders(messages: list[Message]) -> list[Message]:
    return [_marked(each) if isinstance(each["content"], str) else each for each in messages]


def _marked(message: Message) -> Message:
    text = message["content"]
    if _PLACEHOLDER.fullmatch(text):
        hidden = unread_part("text that the tracer left out", text)
        return message | {"content": [hidden]}
    if "litellm_truncated" in text and (cut := _CUT.search(text)):
        gap = unread_part("text that the tracer cut", cut[0])
        parts = [text_part(text[: cut.start()]), gap, text_part(text[cut.end() :])]
        return message | {"content": parts}
    return message
