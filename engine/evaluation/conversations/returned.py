"""What an app returned for one turn, as the messages that it adds to the conversation."""

from collections.abc import Sequence

from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    UNREAD,
    Message,
    text_of,
    tool_calls_of,
    unread_part,
)
from llmobs_tui.engine.core.messages import first_of, reply_messages, tool_call, tool_result
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.evaluation.scorers.reading import ARGUMENT_KEYS


def new_messages(value: Json, sent: Sequence[Message]) -> list[Message] | None:
    """None where it is no chat. A text is never one, whatever JSON it holds."""
    messages = reply_messages(value) if isinstance(value, dict | list) else None
    return None if messages is None else _not_sent(messages, sent)


def steps_in(trace: Json, place: int) -> list[Message]:
    """Of a trace that is no chat. `place` is its own in the conversation, and makes the ids."""
    messages: list[Message] = []
    others = []
    for step in trace if isinstance(trace, list) else [trace] if trace else []:
        name, arguments = (
            first_of(step, "name", "tool", "tool_name"),
            first_of(step, *ARGUMENT_KEYS),
        )
        if not isinstance(name, str) or (arguments is None and "tool" not in step):
            others.append(step)
            continue
        call = tool_call(f"call_{place + len(messages)}", name, arguments)
        result = tool_result(call["id"], first_of(step, "result", "output"))
        messages += [{"role": "assistant", "content": None, "tool_calls": [call]}, result]
    if others:  # shown to readers and judges, though a call may hide in it
        parts = [unread_part("trace", others), {"type": "text", "text": as_text(others)}]
        messages.append({"role": UNREAD, "content": parts})
    return messages


def _not_sent(returned: list[Message], sent: Sequence[Message]) -> list[Message]:
    """Many frameworks return the messages that they were given, with the new ones after them."""
    asked, echoed = _places_of_user(sent), _places_of_user(returned)
    if not (asked and echoed):
        return returned
    before = [each["role"] for each in returned[: echoed[0]] if each["role"] not in INSTRUCTIONS]
    # An app may reword the user's messages, as when it adds what it has retrieved.
    is_whole = len(echoed) == len(asked) and not before
    same = [place for place in echoed if _gist(returned[place]) == _gist(sent[asked[-1]])]
    start = (same or echoed)[-1] + 1 if same or is_whole else 0
    for message in sent[asked[-1] + 1 :] if start else ():
        start += list(map(_gist, returned[start : start + 1])) == [_gist(message)]
    return returned[start:]


def _places_of_user(messages: Sequence[Message]) -> list[int]:
    return [place for place, each in enumerate(messages) if each["role"] == "user"]


def _gist(message: Message) -> Json:
    return message["role"], text_of(message), [call.name for call in tool_calls_of(message)]


def joined(steps: list[Message], said: list[Message]) -> list[Message]:
    """A trace may hold the answer too."""
    is_repeated = said and list(map(_gist, steps[-len(said) :])) == list(map(_gist, said))
    return steps if is_repeated else steps + said
