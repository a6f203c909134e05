"""From a trace's LLM spans to the record of one case."""

from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.datadog.backend import Fields, ModelCall

_INSTRUCTIONS = ("system", "developer")


def record_of(trace_id: str, calls: list[ModelCall], *, keep_system: bool) -> Fields | None:
    """From the span with the most messages. None when the trace holds nothing to score."""
    # Ties go by id, because backends list a trace's spans in different orders.
    for call in sorted(calls, key=lambda call: (-len(call.messages), call.span_id)):
        fields = _conversation(call.messages, keep_system) if call.messages else _plain(call)
        if fields is not None:
            return {"id": trace_id} | fields
    return None


def _plain(call: ModelCall) -> Fields | None:
    if not call.input:
        return None
    return {"input": call.input, "last_message": call.input, "output": call.output}


def _conversation(messages: list[Fields], keep_system: bool) -> Fields | None:
    """The model's closing messages are its answer, which the app under test must not be given."""
    end = len(messages)
    while end and messages[end - 1].get("role") == "assistant":
        end -= 1
    turns = [message for message in messages[:end] if message.get("role") not in _INSTRUCTIONS]
    if not turns:
        return None
    return {
        "input": messages[:end] if keep_system else turns,
        "last_message": _last_content([turn for turn in turns if turn.get("role") == "user"]),
        "output": _last_content(messages[end:]),
    }


def _last_content(messages: list[Fields]) -> Json:
    return messages[-1].get("content") if messages else None
