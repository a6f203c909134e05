"""What real producers wrote, against what a reader should find in it."""

import json

import pytest

from llmobs_tui.engine.core.conversation import Conversation, messages_of
from llmobs_tui.engine.data.logs import LogOptions, read_logs
from tests.engine.data.logs.written import failed_results, tool_names
from tests.support import REPOSITORY

DATA = REPOSITORY.parent / "shared" / "data"
SAMPLES = {
    "ddtrace-llmobs": "datadog",
    "inspect-eval": "inspect",
    "inspect-json": "inspect",
    "openai-messages": "openai-messages",
    "otel-genai": "opentelemetry",
    "otel-openinference": "opentelemetry",
    "otel-openllmetry": "opentelemetry",
    "otel-openllmetry-legacy": "opentelemetry",
    "promptfoo": "promptfoo",
}

pytestmark = pytest.mark.skipif(
    not (DATA / "traces").is_dir(), reason="the sample logs are not beside this checkout"
)


def facts(conversation):
    return conversation.metadata | {
        "id": conversation.id,
        "first_user": conversation.first_user_text,
        "final_answer": conversation.output,
        "tools": tool_names(conversation),
        "error": conversation.error is not None,
        "score": conversation.score,
        "user_turns": [message["role"] for message in conversation.messages].count("user"),
        "tool_errors": len(failed_results(conversation)),
        "target": conversation.expected,
    }


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_gives_what_is_expected_of_it(name):
    folder = DATA / "traces" / name
    expected = json.loads((folder / "expected.json").read_text())
    logs = read_logs([folder / file for file in expected["files"]])
    found = list(logs.conversations())

    assert (logs.format, logs.skipped, logs.notes) == (SAMPLES[name], [], [])
    assert len(found) == expected["count"]
    for conversation, wanted in zip(found, expected["conversations"], strict=True):
        assert {key: facts(conversation)[key] for key in wanted} == wanted
        row = conversation.to_row()
        assert Conversation.from_row(row) == conversation
        assert messages_of(row["input"], row["trace"], row["output"]) == conversation.messages


@pytest.mark.parametrize("name", [name for name in SAMPLES if name.startswith(("otel", "dd"))])
def test_spans_give_the_messages_that_the_app_itself_logged(name):
    def outline(path):
        return [
            [(each["role"], each.get("tool_call_id") or each["content"]) for each in found.messages]
            for found in read_logs([path]).conversations()
        ]

    [log] = (DATA / "traces" / name).glob("*.jsonl")
    assert outline(log) == outline(DATA / "traces" / "openai-messages" / "messages.jsonl")


def test_a_lone_column_of_messages_is_found():
    logs = read_logs([DATA / "tau-airline" / "conversations.json"], LogOptions({"score": "reward"}))
    found = list(logs.conversations())
    assert len({each.id for each in found}) == 100
    assert sum(each.score == 0 for each in found) == 57
    assert sum(len(tool_names(each)) for each in found) == 572
    assert not any(each.output for each in found)
