import gzip
import json
import random
from contextlib import suppress
from copy import deepcopy

import pytest

from llmobs_tui.engine.core.conversation import Conversation, is_chat
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.data.logs import LogOptions, read_logs, reading
from llmobs_tui.engine.data.logs.format import LogFormat
from tests.engine.data.logs import written
from tests.engine.data.logs.written import CHAT, LOGS, document, lines, said, write

ODD_VALUES = [
    None,
    0,
    -1,
    1e300,
    2**70,
    True,
    "",
    "x",
    "{",
    "²",
    [],
    [[]],
    [7],
    [{}],
    {},
    {"a": {}},
]


def read(folder, *rows, **columns):
    logs = read_logs([write(folder, {"a.jsonl": lines(rows)}) / "a.jsonl"], LogOptions(columns))
    return list(logs.conversations()), logs


@pytest.mark.parametrize("name", LOGS)
def test_every_format_gives_the_same_conversation(tmp_path, name):
    files, format_name, records = LOGS[name]
    logs = read_logs([write(tmp_path / "logs", files)])
    [found] = logs

    failed = {"is_error": True} if "e" in records else {}
    assert found.messages == [*CHAT[:3], CHAT[3] | failed, *CHAT[4:]]
    assert found.id == {"openai-calls": "r2", "openai-responses": "resp_2"}.get(name, "chat-1")
    assert (found.error, found.score) == (None, 0.5 if "s" in records else None)
    assert logs.format == format_name
    if "t" in records:
        assert found.metadata["input_tokens"] == 30
    again, imported = read(tmp_path, found.to_row())
    assert (again, imported.format) == ([found], "llmobs-tui")


def test_a_new_format_needs_only_an_entry_in_the_registry(tmp_path, monkeypatch):
    def conversations(record, context):
        if not record["asked"]:
            raise ValueError("nothing was asked")
        yield Conversation(record["acme_id"], [said("user", record["asked"])])

    acme = LogFormat("acme", "Acme", lambda record: "acme_id" in record, conversations)
    monkeypatch.setattr(reading, "FORMATS", [*reading.FORMATS, acme])
    found, logs = read(tmp_path, {"acme_id": "a", "asked": "Hi"}, {"acme_id": "b", "asked": ""})
    assert (found, logs.format) == ([Conversation("a", [said("user", "Hi")])], "acme")
    assert [(skip.place.line, skip.reason) for skip in logs.skipped] == [(2, "nothing was asked")]
    assert reading.format_of(tmp_path / "a.jsonl", LogOptions()) is acme


def survives(folder):
    with suppress(InputError):
        logs = read_logs([folder])
        for found in logs.conversations():
            row = json.loads(json.dumps(found.to_row(), allow_nan=False).encode())
            assert is_chat(row["input"])
            assert Conversation.from_row(row) == found
        assert not any("its shape is not understood" in skip.reason for skip in logs.skipped)


def with_odd_value(value, chance):
    """Also inside JSON text, where most formats keep their messages."""
    if isinstance(value, str) and value[:1] in ("{", "[", '"') and chance.random() < 0.9:
        with suppress(ValueError):
            return json.dumps(with_odd_value(json.loads(value), chance))
    if not value or not isinstance(value, dict | list) or chance.random() < 0.08:
        return deepcopy(chance.choice(ODD_VALUES))
    place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.05:
        del value[place]
    else:
        value[place] = with_odd_value(value[place], chance)
    return value


def damaged(name, data, chance):
    if name.endswith(".jsonl") and chance.random() < 0.8:
        rows = [json.loads(line) for line in data.splitlines()]
        return lines(with_odd_value(row, chance) for row in rows)
    if name.endswith(".json") and chance.random() < 0.8:
        return document(with_odd_value(with_odd_value(json.loads(data), chance), chance))
    place = chance.randrange(len(data))
    rest = chance.choice([b"", data[place + 1 :], data[place + 1 :], data[place + 9 :]])
    return data[:place] + chance.randbytes(1) + rest


@pytest.mark.parametrize("name", LOGS)
def test_damage_gives_a_clear_error_or_a_skip(tmp_path, name):
    chance = random.Random(name)
    for _ in range(20):
        files = {file: damaged(file, data, chance) for file, data in LOGS[name][0].items()}
        survives(write(tmp_path, files))


def test_inspect_gives_a_row_an_epoch_and_no_stale_answer_after_an_error(tmp_path):
    failed = {
        "epoch": 2,
        "messages": written.INSPECT[:4],
        "scores": {},
        "error": {"message": "500"},
    }
    failed["output"] = {"completion": "An earlier step."}
    attached = {
        "epoch": 3,
        "messages": [said("user", "attachment://a")],
        "attachments": {"a": "Hi"},
    }
    attached["output"] = {"completion": "Submitted."}
    samples = [written.SAMPLE, written.SAMPLE | failed, written.SAMPLE | attached]
    found, _ = read(tmp_path, written.INSPECT_HEADER | {"samples": samples})
    assert [(each.id, each.output, each.error, each.score) for each in found] == [
        ("chat-1", written.BYE, None, 0.5),
        ("chat-1-epoch-2", None, "500", None),
        ("chat-1-epoch-3", "Submitted.", None, 0.5),
    ]
    assert found[2].first_user_text == "Hi"


def test_promptfoo_gives_a_row_a_prompt_and_no_score_for_an_error(tmp_path):
    errored = {"promptIdx": 1, "score": 0, "failureReason": 2, "error": "500", "response": None}
    found, _ = read(tmp_path, written.PROMPTFOO_ROW, written.PROMPTFOO_ROW | errored)
    assert [(each.id, each.error, each.score) for each in found] == [
        ("chat-1", None, 0.5),
        ("chat-1-prompt-1", "500", None),
    ]


def test_of_several_scores_none_is_picked_until_one_is_named(tmp_path):
    other = written.BLOB_SCORE | {"name": "toxicity", "value": 0, "comment": "Polite."}
    stray = written.BLOB_SCORE | {"trace_id": "elsewhere"}
    rows = [*written.observations(sessionId="chat-1"), written.BLOB_SCORE, other, stray]

    [found], logs = read(tmp_path, *rows)
    assert (found.score, found.metadata["scores"]) == (None, {"helped": 0.5, "toxicity": 0})
    assert "helped, toxicity" in logs.notes[0]
    assert [(skip.place.line, skip.reason) for skip in logs.skipped] == [
        (9, 'the score "helped" belongs to no span in the logs')
    ]
    [found], _ = read(tmp_path, *rows, score="toxicity")
    assert (found.score, found.reason) == (0, "Polite.")
    with pytest.raises(InputError, match=r'no score "help" \(found: helped, toxicity\)'):
        read(tmp_path, *rows, score="help")


def test_spans_without_content_say_what_is_missing(tmp_path):
    rows = [each | {"input": None, "output": None} for each in written.observations()]
    with pytest.raises(InputError, match="line 3: t1: no message to a model is recorded"):
        read(tmp_path, *rows)


def test_reasoning_and_pictures_survive_a_row(tmp_path):
    picture = {"type": "image", "source": {"media_type": "image/png", "data": "AAAA"}}
    answer = [{"type": "thinking", "thinking": "A pump."}, {"type": "text", "text": "Broken."}]
    [found], _ = read(tmp_path, [said("user", [picture]), said("assistant", answer)])
    assert found.messages == [
        said("user", [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
        said("assistant", "Broken.", reasoning="A pump."),
    ]
    assert Conversation.from_row(found.to_row()) == found
    assert read(tmp_path, found.to_row())[0] == [found]


def test_a_cut_archive_gives_what_came_before(tmp_path):
    chance = random.Random(1)
    rows = [{"messages": [said("user", chance.randbytes(50).hex())]} for _ in range(200)]
    packed = gzip.compress(lines(rows))
    logs = read_logs([write(tmp_path, {"a.gz": packed[: len(packed) // 2]})])
    count = len(list(logs.conversations()))
    assert 80 < count < 110
    assert [(skip.place.line, skip.reason) for skip in logs.skipped] == [
        (count + 1, "it is a gzip file that is cut off or damaged. Nothing after it was read")
    ]


def test_a_langfuse_table_has_its_scores_in_columns_and_its_tools_among_the_messages(tmp_path):
    offered = said("tool", {"type": "function", "function": {"parameters": {"type": "object"}}})
    row = written.observations()[0] | {"input": [*CHAT[:2], offered], "helped": [0.25]}
    [found], _ = read(tmp_path, row)
    assert (found.messages, found.score) == ([*CHAT[:2], CHAT[-1]], 0.25)


def test_spans_that_a_console_exporter_printed_are_read(tmp_path):
    spans = [
        {"context": {"trace_id": "t", "span_id": n}, "attributes": written.genai("llm", n, n)}
        for n in (2, 4, 6)
    ]
    [found] = read_logs([write(tmp_path, {"out.txt": b"\n".join(map(document, spans))})])
    assert found.messages == CHAT


def test_a_span_that_someone_scored_stays_a_result(tmp_path):
    row = {"span_id": "1", "span_kind": "llm", "input": "q", "output": "a", "score": 0}
    [found], logs = read(tmp_path, row)
    assert (logs.format, found.output, found.score) == ("results", "a", 0)
