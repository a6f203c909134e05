import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmobs_tui.engine.apps.app import read_reply
from llmobs_tui.engine.apps.http_replies import read_answer
from llmobs_tui.engine.core.config.app import request_body

JSON, SSE, LINES = "application/json", "text/event-stream; charset=utf-8", "application/x-ndjson"
TEXT = "text/plain"
CONTENT = "choices[0].message.content"
CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"q": 1}'}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}


def events(*items, end="\n"):
    """An item with a `type` is sent under that name, as Anthropic does."""
    lines = []
    for item in items:
        lines += [f"event: {item['type']}"] if isinstance(item, dict) and "type" in item else []
        lines += [f"data: {item if isinstance(item, str) else dumps(item)}", ""]
    return "".join(line + end for line in lines)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def lines_of(*items):
    return "".join(dumps(item) + "\n" for item in items)


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def openai(pieces):
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4}}
    chunks = [chunk(content=piece) for piece in pieces]
    return [chunk(role="assistant", content=None), *chunks, chunk("stop"), usage, "[DONE]"]


def block(index, **delta):
    return {"type": "content_block_delta", "index": index, "delta": delta}


def anthropic(pieces):
    return [
        {"type": "message_start", "message": {"usage": {"input_tokens": 9, "output_tokens": 1}}},
        block(0, type="thinking_delta", thinking="Maybe Rome."),
        {"type": "ping"},
        *(block(1, type="text_delta", text=piece) for piece in pieces),
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 4}},
        {"type": "message_stop"},
    ]


@given(st.lists(st.text('a \n\r\u2028é:{1"', min_size=1), min_size=1, max_size=5))
def test_every_shape_of_stream_gives_the_text_that_was_sent(pieces):
    responses = [{"type": "response.output_text.delta", "delta": piece} for piece in pieces]
    ollama = [{"message": {"content": piece}, "done": False} for piece in pieces]
    for body, kind, answer in [
        (events(*openai(pieces)), SSE, None),
        (events(*openai(pieces), end="\r\n"), TEXT, CONTENT),
        (events(*anthropic(pieces)), SSE, None),
        (
            events({"type": "response.created"}, *responses, {"type": "response.completed"}),
            SSE,
            None,
        ),
        (lines_of(*ollama, {"message": {"content": ""}, "done": True}), LINES, None),
        (lines_of({"sources": []}, *({"t": piece} for piece in pieces)), JSON, "t"),
        (events(*({"output": piece} for piece in pieces)), SSE, None),
        (events(*map(dumps, pieces)), SSE, None),
        ("".join(pieces), TEXT, None),
    ]:
        assert read_answer(body, kind, answer)["output"] == "".join(pieces), body


@pytest.mark.parametrize("shape", [openai, anthropic])
def test_a_stream_tells_its_tokens_and_must_reach_its_end(shape):
    items = shape(["Lis", "bon"])
    whole = {"output": "Lisbon", "input_tokens": 9, "output_tokens": 4}
    assert read_answer(events(*items), SSE, None) == whole
    cut = items[:3] if shape is openai else items[:-1]
    assert "broke off" in read_answer(events(*cut), SSE, None)["error"]


def test_streamed_tool_calls_are_the_output_or_else_the_trace():
    opening = {"index": 0, "id": "c1", "function": {"name": "find", "arguments": '{"q"'}}
    rest = {"index": 0, "function": {"arguments": ": 1}"}}
    calls = [chunk(tool_calls=[opening]), chunk("tool_calls", tool_calls=[rest])]
    assert read_answer(events(*calls), SSE, None) == {"output": CALLING}
    tool = {"type": "tool_use", "id": "c1", "name": "find", "input": {}}
    start = {"type": "content_block_start", "index": 0, "content_block": tool}
    pieces = [block(0, type="input_json_delta", partial_json=each) for each in ('{"q"', ": 1}")]
    found = read_answer(events(start, *pieces, *anthropic(["Found."])), SSE, None)
    assert (found["output"], found["trace"]) == ("Found.", [CALLING])


@pytest.mark.parametrize(
    ("body", "kind", "answer", "output"),
    [
        ('{"output": [1, true], "error": null}', JSON, None, [1, True]),
        ('{"choices": [{"message": {"content": "a"}}]}', JSON, CONTENT, "a"),
        ('{"turns": ["a", "b"]}', "", "turns[-1]", "b"),
        ('{"error": "none found"}', JSON, ".", {"error": "none found"}),
        ('"billing"', JSON, None, "billing"),
        ("42", TEXT, None, "42"),
        ("id: 42\n\n", TEXT, None, "id: 42\n\n"),
        ('{"team": "tax"}', TEXT, None, '{"team": "tax"}'),
        (
            ": hello\n\ndata: It is\n\ndata:  4\ndata: {}\n\nevent: end\ndata: x\n\n",
            SSE,
            None,
            "It is 4\n{}",
        ),
        (
            "event: token\ndata: 1\n\nevent: token\ndata: 2\n\nevent: done\ndata: {}\n\n",
            SSE,
            None,
            "12",
        ),
    ],
)
def test_outputs(body, kind, answer, output):
    assert read_answer(body, kind, answer) == {"output": output}


@pytest.mark.parametrize(
    ("body", "kind", "answer", "said"),
    [
        ('{"reply": "a", "id": 1}', JSON, None, 'no "output". Its keys are reply, id.'),
        ('{"choices": []}', JSON, CONTENT, f'no "{CONTENT}"'),
        ('{"output": "", "error": "The index is empty."}', JSON, None, "index is empty"),
        ('{"output": NaN}', JSON, None, "not valid JSON"),
        ('{"output": "a"}\n{"output": "b', LINES, None, "not valid JSON"),
        ("<html>Sign in</html>", "text/html", None, "web page"),
        ("Lisbon", TEXT, "reply", "no JSON"),
        ("", TEXT, None, "empty"),
        ("", SSE, None, "nothing in it"),
        (events({"token": "a"}), SSE, None, "Its keys are token"),
        (events(chunk(content="a"), {"error": {"message": "Overloaded"}}), SSE, None, "Overloaded"),
        ("data: Lis\n\nevent: error\ndata: Out of memory\n\n", SSE, None, "Out of memory"),
        (lines_of({"output": [1]}, {"output": [2]}), LINES, None, "no text to join"),
    ],
)
def test_what_is_no_answer_is_never_scored(body, kind, answer, said):
    assert said in read_reply(read_answer(body, kind, answer), 0).error


def test_the_input_keeps_its_type_and_its_text_is_never_a_placeholder():
    given = {"q": 'Is "$input.n" $PORT?\n', "n": 3, "turns": [{"content": None}]}
    template = {
        "all": "$input",
        "deep": [{"n": "$input.n", "last": "$input.turns[-1].content"}, 1.5, True],
        "text": "Q: $input.q ($input.n). Not $$input, $inputs or $5.",
    }
    assert request_body(template, given) == {
        "all": given,
        "deep": [{"n": 3, "last": None}, 1.5, True],
        "text": 'Q: Is "$input.n" $PORT?\n (3). Not $input, $inputs or $5.',
    }
    with pytest.raises(LookupError, match=r"\$input\.q\[0\]"):
        request_body("$input.q[0]", given)


FOUND = {"role": "tool", "tool_call_id": "c1", "content": "7"}
AI_SDK = [
    {"type": "start"},
    {"type": "reasoning-delta", "id": "0", "delta": "Maybe Rome."},
    {"type": "tool-input-available", "toolCallId": "c1", "toolName": "find", "input": {"q": 1}},
    {"type": "tool-output-available", "toolCallId": "c1", "output": 7},
    {"type": "start-step"},
    {"type": "text-delta", "id": "1", "delta": "Lis"},
    {"type": "data-progress", "data": {"done": 0.5}},
    {"type": "text-delta", "id": "1", "delta": "bon"},
    {"type": "finish"},
]
AI_SDK_4 = """f:{"messageId":"m"}
9:{"toolCallId":"c1","toolName":"find","args":{"q":1}}
a:{"toolCallId":"c1","result":7}
0:"Lis"
0:"bon"
d:{"finishReason":"stop"}
"""


@pytest.mark.parametrize(
    ("body", "kind", "answer"),
    [(events(*AI_SDK), SSE, None), (events(*AI_SDK), SSE, "delta"), (AI_SDK_4, TEXT, None)],
)
def test_neither_thoughts_nor_a_tools_result_join_the_answer(body, kind, answer):
    assert read_answer(body, kind, answer) == {"output": "Lisbon", "trace": [CALLING, FOUND]}


@pytest.mark.parametrize(
    ("last", "said"),
    [
        ({"type": "error", "errorText": "Overloaded"}, "Overloaded"),
        ({"type": "abort"}, "abort"),
        ({"type": "text-end"}, "broke off"),
    ],
)
def test_half_an_answer_is_no_answer(last, said):
    assert said in read_answer(events(*AI_SDK[:6], last), SSE, "delta")["error"]


@pytest.mark.parametrize("more", [{}, {"index": 0}, {"id": ""}])
def test_streamed_calls_stay_apart_without_an_index_of_their_own(more):
    calls = [CALL | {"id": name} | more for name in ("c1", "c2")]
    body = events(*(chunk(tool_calls=[call]) for call in calls), chunk("tool_calls"))
    made = read_answer(body, SSE, None)["output"]["tool_calls"]
    assert [call["function"] for call in made] == [CALL["function"]] * 2


def gemini(text, **more):
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **more}]}


THINKING = {
    "choices": [{"message": {"role": "assistant", "content": "<think>Rome?</think>Lisbon"}}]
}
SAID = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Lisbon"}]}


@pytest.mark.parametrize(
    ("document", "answer"),
    [
        (THINKING, None),
        (THINKING, CONTENT),
        (SAID, None),
        ({"object": "response", "output": [{"type": "reasoning", "summary": []}, SAID]}, None),
        ({"output": {"message": SAID}, "stopReason": "end_turn"}, None),
        (gemini("Lisbon"), None),
        ([gemini("Lis"), gemini("bon", finishReason="STOP")], None),
    ],
)
def test_a_providers_reply_needs_no_path(document, answer):
    assert read_answer(dumps(document), JSON, answer) == {"output": "Lisbon"}


def test_a_reply_that_is_not_understood_is_never_scored():
    reply = SAID | {"content": [{"type": "hologram", "shape": "cube"}]}
    assert 'part "hologram"' in read_answer(dumps(reply), JSON, None)["error"]
