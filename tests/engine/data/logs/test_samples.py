"""What real producers wrote, against what a reader should find in it."""

import json

import pytest

from llmobs_tui.engine.core.conversation import Conversation, messages_of, text_of, tool_calls_of
from llmobs_tui.engine.data.logs import LogOptions, read_logs
from tests.engine.data.logs.written import failed_results, tool_names
from tests.support import REPOSITORY, cli_json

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


def totals(conversations):
    """By the keys of an `expected.json` in `more-logs`."""
    messages = [message for each in conversations for message in each.messages]
    roles, last = [message["role"] for message in messages], conversations[-1]
    return {
        "conversations": len(conversations),
        "messages": len(messages),
        "roles": roles,
        "user_turns": roles.count("user"),
        "tool_calls": sum(len(tool_names(each)) for each in conversations),
        "tool_results": roles.count("tool"),
        "failed_results": [text_of(each) for each in messages if each.get("is_error")],
        "input_tokens": sum(each.metadata.get("input_tokens", 0) for each in conversations),
        "output_tokens": sum(each.metadata.get("output_tokens", 0) for each in conversations),
        "score_sum": sum(each.score or 0 for each in conversations),
        "output": last.output,
        "last_user": text_of(last.input[-1]),
        "tools": [each["function"]["name"] for each in last.tools],
    }


def answered_calls(messages):
    for place, message in enumerate(messages):
        for call in tool_calls_of(message):
            results = (text_of(m) for m in messages[place:] if m.get("tool_call_id") == call.id)
            yield call.name, json.loads(call.arguments), next(results, None)


@pytest.mark.parametrize(
    ("log", "wanted"),
    [
        pytest.param(file.parent / name, wanted, id=f"{file.parent.name}/{name}")
        for file in sorted(DATA.glob("more-logs/*/expected.json"))
        for name, wanted in json.loads(file.read_text()).items()
    ],
)
def test_the_command_imports_a_log_as_it_happened(log, wanted, tmp_path):
    told = cli_json("import", log, "-o", "rows.jsonl", cwd=tmp_path)
    with (tmp_path / "rows.jsonl").open() as rows:
        found = [Conversation.from_row(json.loads(row)) for row in rows]
    messages = [message for each in found for message in each.messages]

    assert (told["skipped"], told["unread"]) == ([], [])
    given = totals(found)
    for key, value in wanted.items():
        if key == "calls":
            calls = list(answered_calls(messages))
            assert [call[:2] for call in calls] == [tuple(call[:2]) for call in value]
            for (*_, result), (*_, part) in zip(calls, value, strict=True):
                assert result is None if part is None else part in result
        elif key == "output_starts":
            assert given["output"].startswith(value)
        elif key == "words_lack":
            assert not any(value in text_of(message) for message in messages)
        elif key != "may_refuse":
            assert given[key] == value, key


def test_a_lone_column_of_messages_is_found():
    logs = read_logs([DATA / "tau-airline" / "conversations.json"], LogOptions({"score": "reward"}))
    found = list(logs.conversations())
    assert len({each.id for each in found}) == 100
    assert sum(each.score == 0 for each in found) == 57
    assert sum(len(tool_names(each)) for each in found) == 572
    assert not any(each.output for each in found)
