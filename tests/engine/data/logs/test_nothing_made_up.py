"""Whatever a log holds, a row's words are its speaker's own, and nothing is lost without a count.

Each text of a made log is one word, which begins with the role that said it.
"""

import json
import re
import tempfile
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmobs_tui.engine.core.conversation import tool_calls_of, words_of
from llmobs_tui.engine.data.logs import read_logs
from tests.engine.data.logs.written import START, lines, table, write

WORD = re.compile(r"(?:user|assistant|tool|argument|thought|odd)_\d+")


def openai(role, words, call):
    message = {"role": role, "content": [part_of(each) for each in words] or None}
    if role == "tool":
        return message | {"tool_call_id": call}
    function = {"name": "find", "arguments": json.dumps({"q": call})}
    return message | {"tool_calls": [{"id": call, "function": function}]} if call else message


def part_of(word, key="text"):
    kinds = {"odd": "hologram", "thought": "reasoning"}
    return {"type": kinds.get(word.partition("_")[0], "text"), key: word}


def anthropic(role, words, call):
    blocks = [part_of(each) for each in words]
    if role == "tool":
        result = {"type": "tool_result", "tool_use_id": call, "content": blocks}
        return {"role": "user", "content": [result]}
    use = {"type": "tool_use", "id": call, "name": "find", "input": {"q": call}}
    return {"role": role, "content": blocks + [use] * bool(call)}


def gemini(role, words, call):
    if role == "tool":
        result = {"functionResponse": {"name": "find", "response": words[0]}}
        return {"role": "user", "parts": [result]}
    parts = [
        {"hologram": {"of": each}}
        if "odd" in each
        else {"text": each, "thought": "thought" in each}
        for each in words
    ]
    parts += [{"functionCall": {"name": "find", "args": {"q": call}}}] * bool(call)
    return {"role": role.replace("assistant", "model"), "parts": parts}


def genai(role, words, call):
    if role == "tool":
        result = {"type": "tool_call_response", "id": call, "response": words[0]}
        return {"role": role, "parts": [result]}
    use = {"type": "tool_call", "id": call, "name": "find", "arguments": {"q": call}}
    return {
        "role": role,
        "parts": [part_of(each, "content") for each in words] + [use] * bool(call),
    }


@st.composite
def chats(draw):
    """The messages, and the places of those that a model wrote."""
    shape, numbers = draw(st.sampled_from([openai, anthropic, gemini, genai])), count()
    messages, replies = [], []

    def add(role, *kinds, call=None):
        kinds = draw(st.permutations([*kinds, *(["odd"] if role != "tool" and rarely() else [])]))
        replies.extend([len(messages)] * (role == "assistant"))
        messages.append(shape(role, [f"{kind}_{next(numbers)}" for kind in kinds], call))

    def rarely():
        return draw(st.integers(0, 5)) == 5

    for _ in range(draw(st.integers(1, 3))):
        if rarely():
            messages.append({"role": "narrator", "content": f"odd_{next(numbers)}"})
        add("user", "user")
        for _ in range(draw(st.integers(0, 2))):
            call = f"argument_{next(numbers)}"
            add(
                "assistant",
                *draw(st.sets(st.sampled_from(["assistant", "thought"])).map(sorted)),
                call=call,
            )
            add("tool", "tool", call=call)
        add("assistant", "assistant", *["thought"] * rarely())
    return messages, replies


def as_one_row(messages, replies):
    return [{"messages": messages}]


def as_message_rows(messages, replies):
    return [each | {"chat_id": "s"} for each in messages]


def as_calls(messages, replies):
    return [
        {
            "request": {"messages": messages[:n]},
            "response": messages[n],
            "timestamp": START + n * 10**9,
        }
        for n in reversed(replies)
    ]


def as_langfuse(messages, replies):
    about = {"sessionId": "s", "type": "GENERATION"}
    return [
        about
        | {"id": str(n), "traceId": f"t{n}", "startTime": f"2026-08-01T10:00:{n:02}Z"}
        | {"input": messages[:n], "output": messages[n]}
        for n in replies
    ]


def as_langsmith(messages, replies):
    return [
        {"id": str(n), "trace_id": "t", "run_type": "llm", "start_time": f"2026-08-01T10:00:{n:02}"}
        | {"inputs": {"messages": messages[:n]}, "outputs": {"choices": [{"message": messages[n]}]}}
        for n in replies
    ]


def otlp(number, values):
    attributes = [{"key": key, "value": {"stringValue": each}} for key, each in values.items()]
    span = {"traceId": "t", "spanId": str(number), "name": "step", "attributes": attributes}
    span["startTimeUnixNano"] = str(START + number)
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}


def as_otlp(messages, replies):
    return [
        otlp(
            n,
            {
                "gen_ai.operation.name": "chat",
                "gen_ai.input.messages": json.dumps(messages[:n]),
                "gen_ai.output.messages": json.dumps([messages[n]]),
            },
        )
        for n in replies
    ]


def as_otlp_with_an_unknown_span(messages, replies):
    chat = json.dumps([{"role": "user", "content": "odd_999"}])
    return [*as_otlp(messages, replies), otlp(99, {"acme.llm.messages": chat})]


@pytest.mark.parametrize(
    ("rows_of", "saved"),
    [
        *((each, table) for each in (as_one_row, as_message_rows)),
        *((each, lines) for each in (as_one_row, as_message_rows, as_calls, as_langfuse)),
        *((each, lines) for each in (as_langsmith, as_otlp, as_otlp_with_an_unknown_span)),
    ],
)
@settings(max_examples=20)
@given(chat=chats())
def test_no_text_is_made_up_and_none_is_lost_without_a_count(rows_of, saved, chat):
    data = saved(rows_of(*chat))
    with tempfile.TemporaryDirectory() as folder:
        logs = read_logs([write(Path(folder), {"log": data})])
        [found] = logs

    said = []
    for message in found.messages:
        own = [(message["role"], word) for word in words_of(message).split()]
        own += [("thought", word) for word in message.get("reasoning", "").split()]
        own += [("argument", json.loads(call.arguments)["q"]) for call in tool_calls_of(message)]
        assert all(WORD.fullmatch(word) and word.startswith(role) for role, word in own)
        said += [word for _, word in own]
    logged = set(WORD.findall(data.decode()))
    odd = {word for word in logged if word.startswith("odd")}
    assert sorted(said) == sorted(logged - odd)
    spoken = [int(word.partition("_")[2]) for word in said if not word.startswith(("th", "arg"))]
    assert spoken == sorted(spoken)
    assert sum(each.count for each in logs.unread.values()) == len(odd)
    assert sum(each["count"] for each in found.metadata.get("unread", ())) == len(odd)
