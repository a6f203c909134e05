"""One exchange in the shape of each provider and framework, and shapes that nobody knows."""

import json

import pytest

from llmobs_tui.engine.core.conversation import Conversation, text_of, unread_in, words_of
from llmobs_tui.engine.core.messages import (
    chat_messages,
    choices_in,
    paired,
    reply_messages,
    request_messages,
    tokens_in,
    tool_definitions,
    tool_result,
)

ASK, FOUND, SAID, THOUGHT = "Where is order 7?", "At the depot", "It is at the depot.", "Look."
ARGUMENTS = {"order": 7}
JSON = json.dumps(ARGUMENTS)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(role, *given):
    return {"role": role, "parts": list(given)}


def part(kind, **fields):
    return {"type": kind, **fields}


def outline(messages):
    """Each result with the name of the call that has its id."""
    calls = {c["id"]: c["function"] for each in messages for c in each.get("tool_calls", ())}
    return [
        (each["role"], text_of(each))
        + tuple(
            (c["function"]["name"], c["function"]["arguments"]) for c in each.get("tool_calls", ())
        )
        + ((calls[each["tool_call_id"]]["name"],) if each["role"] == "tool" else ())
        for each in messages
    ]


EXCHANGE = [
    ("user", ASK),
    ("assistant", "", ("find", JSON)),
    ("tool", FOUND, "find"),
    ("assistant", SAID),
]
USER, ANSWER = said("user", ASK), said("assistant", SAID)
CALLING = said("assistant", None, tool_calls=[{"id": "c", "name": "find", "args": ARGUMENTS}])
SDK_CALL = {"toolCallId": "c", "toolName": "find"}
OLD_SDK_CALL = SDK_CALL | {"state": "result", "args": ARGUMENTS, "result": FOUND}
SHAPES = {
    "openai-functions": [
        USER,
        said("assistant", None, function_call={"name": "find", "arguments": JSON}),
        said("function", FOUND, name="find"),
        ANSWER,
    ],
    "responses-mcp": [
        USER,
        part("mcp_list_tools", id="l", tools=[]),
        part("mcp_call", id="c", name="find", arguments=JSON, output=FOUND, error=None),
        ANSWER,
    ],
    "agents-js": [
        USER,
        part("function_call", callId="c", id="fc", name="find", arguments=JSON),
        part("function_call_result", callId="c", output=part("text", text=FOUND)),
        ANSWER,
    ],
    "anthropic-server": [
        USER,
        said(
            "assistant",
            [
                part("mcp_tool_use", id="c", name="find", input=ARGUMENTS),
                part("mcp_tool_result", tool_use_id="c", content=[part("text", text=FOUND)]),
                part("text", text="It is "),
                part("text", text="at the depot", citations=[{"url": "u"}]),
                part("text", text="."),
            ],
        ),
    ],
    "gemini": [
        {"parts": [{"text": ASK, "inline_data": None}]},
        parts("model", {"function_call": {"name": "find", "args": ARGUMENTS}, "text": None}),
        parts("user", {"functionResponse": {"name": "find", "response": FOUND}}),
        parts("model", {"text": SAID, "thoughtSignature": "c2ln"}, {"thoughtSignature": "c2ln"}),
    ],
    "bedrock": [
        said("user", [{"guardContent": {"text": {"text": ASK}}}, {"cachePoint": {"type": "a"}}]),
        said("assistant", [{"toolUse": {"toolUseId": "c", "name": "find", "input": ARGUMENTS}}]),
        said("user", [{"toolResult": {"toolUseId": "c", "content": [{"text": FOUND}]}}]),
        said("assistant", [{"citationsContent": {"content": [{"text": SAID}], "citations": []}}]),
    ],
    "ai-sdk-model": [
        USER,
        said("assistant", [part("tool-call", input=ARGUMENTS, **SDK_CALL)]),
        said("tool", [part("tool-result", output=part("text", value=FOUND), **SDK_CALL)]),
        ANSWER,
    ],
    "ai-sdk-ui": [
        USER,
        parts(
            "assistant",
            part("step-start"),
            part("dynamic-tool", input=ARGUMENTS, output=FOUND, **SDK_CALL),
            part("text", text=SAID),
            part("source-url", url="u"),
        ),
    ],
    "ai-sdk-3": [USER, said("assistant", SAID, toolInvocations=[OLD_SDK_CALL])],
    "langchain": [
        ["human", ASK],
        {
            "type": "ai",
            "data": CALLING | {"content": [part("tool_use", id="c", name="find", input={})]},
        },
        part("tool", content=FOUND, tool_call_id="c", artifact=None, status="success"),
        part("AIMessageChunk", content=SAID, additional_kwargs={}, response_metadata={"a": "b"}),
    ],
    "role-is-the-tool": [USER, CALLING, said("find", FOUND), ANSWER],
    "pydantic-ai": [
        {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": [ASK]}]},
        {
            "kind": "response",
            "parts": [{"part_kind": "tool-call", "tool_name": "find", "args": JSON}],
        },
        {
            "kind": "request",
            "parts": [{"part_kind": "retry-prompt", "tool_name": "find", "content": FOUND}],
        },
        {"kind": "response", "parts": [{"part_kind": "text", "content": SAID}]},
    ],
    "hermes": [
        {"from": "human", "value": ASK},
        {
            "from": "gpt",
            "value": f'<tool_call>\n{{"name": "find", "arguments": {JSON}}}</tool_call>',
        },
        {"from": "tool", "value": f"<tool_response>\n{FOUND}\n</tool_response>"},
        {"from": "gpt", "value": SAID},
    ],
    "haystack": [
        said("user", [{"text": ASK}], meta={}, name=None),
        said(
            "assistant", [{"tool_call": {"tool_name": "find", "arguments": ARGUMENTS, "id": "c"}}]
        ),
        said(
            "tool", [{"tool_call_result": {"result": FOUND, "origin": {"id": "c"}, "error": False}}]
        ),
        said("assistant", [{"text": SAID}]),
    ],
    "llamaindex": [
        {"role": "user", "blocks": [{"block_type": "text", "text": ASK}]},
        {
            "role": "assistant",
            "blocks": [],
            "additional_kwargs": {"tool_calls": CALLING["tool_calls"]},
        },
        {
            "role": "tool",
            "blocks": [{"block_type": "text", "text": FOUND}],
            "additional_kwargs": {"tool_call_id": "c"},
        },
        {"role": "assistant", "blocks": [{"block_type": "text", "text": SAID}]},
    ],
}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("written", [list, json.dumps, repr])
def test_every_shape_gives_the_same_exchange(name, written):
    messages = paired(request_messages(written(SHAPES[name])))
    assert outline(messages) == EXCHANGE
    assert chat_messages(messages) == messages


@pytest.mark.parametrize(
    "reply",
    [
        said("assistant", f"<reasoning>{THOUGHT}</reasoning>\n{SAID}"),
        said("assistant", SAID, reasoning_content=THOUGHT),
        parts("model", {"text": THOUGHT, "thought": True}, {"text": SAID}),
        [part("reasoning", summary=[part("summary_text", text=THOUGHT)], content=[]), ANSWER],
        [part("thinking", thinking=THOUGHT), part("text", text=SAID)],
        [{"choices": [{"delta": {"content": c}}]} for c in ("<thi", f"nk>{THOUGHT}</think>", SAID)],
        "".join(
            f"data: {json.dumps({'contentBlockDelta': {'delta': delta}})}\n\n"
            for delta in ({"reasoningContent": {"text": THOUGHT}}, {"text": SAID})
        ),
    ],
)
def test_thoughts_are_no_part_of_the_answer(reply):
    assert reply_messages(reply) == [ANSWER | {"reasoning": THOUGHT}]


@pytest.mark.parametrize(
    ("item", "what"),
    [
        (said("narrator", "Meanwhile"), 'role "narrator"'),
        ({"content": "Meanwhile"}, "message with no role"),
        ("Meanwhile", "item that is no message"),
        (part("compaction", encrypted_content="Meanwhile"), 'item "compaction"'),
        (said("user", [part("hologram", text="Meanwhile")]), 'part "hologram"'),
        (said("user", [{"searchResult": {"title": "Meanwhile"}}]), 'part "searchResult"'),
        (said("user", [part("text", words="Meanwhile")]), 'part "text"'),
        ({"role": "assistant", "utterance": "Meanwhile"}, 'field "utterance"'),
        (said("assistant", "Hi", tool_uses=[{"of": "Meanwhile"}]), 'field "tool_uses"'),
        (said("assistant", "Hi", tool_calls=[{"of": "Meanwhile"}]), "tool call with no name"),
    ],
)
def test_what_is_not_understood_is_kept_and_is_nobodys_words(item, what):
    messages = chat_messages([USER, item])
    assert unread_in(messages) == [what]
    assert "Meanwhile" in json.dumps(messages)
    assert not any("Meanwhile" in text_of(each) or "unread" in words_of(each) for each in messages)
    assert chat_messages(messages) == messages
    assert Conversation("a", messages).output in (None, "Hi")


def test_an_empty_answer_and_a_cut_one_are_not_text():
    assert reply_messages('[{"role": "assistant"}]') == [said("assistant", None)]
    assert unread_in(request_messages(json.dumps([USER, ANSWER])[:-9]))
    assert unread_in(request_messages("[HumanMessage(content='Hi', additional_kwargs={})]"))


def test_words_around_a_call_are_one_turn_with_it():
    call = part("function_call", call_id="c", name="find", arguments=JSON)
    items = [said("assistant", "One"), call, said("assistant", "Two", type="message")]
    assert outline(reply_messages(items)) == [("assistant", "One\nTwo", ("find", JSON))]


@pytest.mark.parametrize(
    "output",
    [
        {"role": "manager", "text": "Approved"},
        {"choices": ["red", "green"]},
        {"candidates": [{"name": "Ada", "content": "CV"}]},
        [{"text": "A page", "score": 0.3}],
        [{"type": "file", "name": "a.txt"}],
        {"content": "A page", "title": "One"},
    ],
)
def test_data_that_resembles_a_message_stays_data(output):
    assert reply_messages(output) is None
    assert json.loads(tool_result("c", output)["content"]) == output


def test_results_without_ids_find_their_calls_by_name_and_then_in_order():
    names = ("find", "pay", "find")
    calling = parts("model", *({"functionCall": {"name": name}} for name in names))
    results = parts("user", *({"functionResponse": {"name": name}} for name in sorted(names)))
    first, *rest = paired(chat_messages([calling, results]))
    ids = [call["id"] for call in first["tool_calls"]]
    assert [ids.index(each["tool_call_id"]) for each in rest] == [0, 2, 1]


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        ({"inlineData": {"mimeType": "image/png", "data": "AAAA"}}, "image_url"),
        ({"fileData": {"mimeType": "video/mp4", "fileUri": "gs://b/AAAA"}}, "file"),
        ({"document": {"format": "pdf", "name": "a", "source": {"bytes": "AAAA"}}}, "file"),
        (
            part("document", source=part("base64", media_type="application/pdf", data="AAAA")),
            "file",
        ),
        (part("input_image", image_url="data:image/png;base64,AAAA"), "image_url"),
        (part("input_file", file_id="AAAA"), "file"),
        (part("file", mediaType="image/png", url="https://example.com/AAAA"), "image_url"),
        (part("image", base64="AAAA", mime_type="image/png"), "image_url"),
        ({"kind": "binary", "media_type": "audio/wav", "data": "AAAA"}, "file"),
    ],
)
def test_an_attachment_is_kept_and_is_no_text(given, kind):
    [message] = chat_messages([said("user", [given])])
    assert (text_of(message), "AAAA" in json.dumps(message)) == (f"[{kind}]", True)


def test_each_choice_is_an_answer_of_its_own():
    reply = {"choices": [{"message": ANSWER}, {"message": said("assistant", "Lost.")}]}
    assert [text_of(each) for [each] in choices_in(reply)] == [SAID, "Lost."]


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 100, "completion_tokens": 30, "cache_read_input_tokens": 80},
        {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 130},
        {
            "input_tokens": 5,
            "cache_read_input_tokens": 80,
            "cache_creation_input_tokens": 15,
            "output_tokens": 30,
        },
        {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 80}, "output_tokens": 30},
        {"input_tokens": "100", "cache_read_tokens": 80, "output_tokens": 30},
        {"inputTokens": 20, "cacheReadInputTokens": 80, "outputTokens": 30, "totalTokens": 130},
        {"inputTokens": {"total": 100, "cacheRead": 80}, "outputTokens": {"total": 30}},
        {
            "promptTokenCount": 100,
            "cachedContentTokenCount": 80,
            "candidatesTokenCount": 10,
            "thoughtsTokenCount": 20,
        },
        {"prompt_eval_count": 100, "eval_count": 30},
    ],
)
def test_tokens_include_the_cached_and_the_reasoning_ones_once(usage):
    assert tokens_in({"usage": usage}) == {"input_tokens": 100, "output_tokens": 30}


SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
ABOUT = {"name": "find", "description": "Finds an order."}
UPPER = {"type": "OBJECT", "properties": {"order": {"type": "INTEGER"}}}


@pytest.mark.parametrize(
    "request_",
    [
        {"functions": [ABOUT | {"parameters": SCHEMA}]},
        {"tools": [part("function", parameters=SCHEMA, **ABOUT), part("web_search")]},
        {"tools": json.dumps([ABOUT | {"input_schema": SCHEMA}])},
        {"config": {"tools": [{"functionDeclarations": [ABOUT | {"parameters": UPPER}]}]}},
        {"toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]}},
        {"tools": {"find": {"description": ABOUT["description"], "inputSchema": SCHEMA}}},
        [json.dumps(ABOUT | {"parameters_json_schema": SCHEMA})],
        [USER, said("tool", part("function", function=ABOUT | {"parameters": SCHEMA}))],
    ],
)
def test_tool_definitions_get_openais_shape(request_):
    assert tool_definitions(request_) == [part("function", function=ABOUT | {"parameters": SCHEMA})]
