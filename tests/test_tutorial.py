"""The tutorial's commands, run as they stand, must print what the page says that they do."""

import json
import re
import runpy
import shutil
import subprocess
import sys

from tests.fakes.model_server import ModelServer, Reply
from tests.reader import Reader, blocks_of
from tests.support import REPOSITORY

EXAMPLE = REPOSITORY / "examples/chat-agent"
EDITS = runpy.run_path(str(EXAMPLE / "propose.py"))["EDITS"]
STAND_IN = runpy.run_path(str(EXAMPLE / "stand_in.py"))["complete"]
# Where the wish was lost, the fixed agent's first reply and its last are those of the faulty one.
ONE_REPLY = """
import json
from agent import respond
from checks import fault_in

logs = [json.loads(line) for line in open("conversations.jsonl")]
lost = [log for log in logs if "voucher" in (fault_in(log["input"]) or "")]
assert lost
for log in lost:
    assert respond(log["input"][:1]) == log["input"][1:4]
    assert respond(log["input"]) == [{"role": "assistant", "content": log["output"]}]
"""


def fault_in(asked):
    """From what a judge or a describer is shown, which must include every turn's tool results."""
    shown = asked.text.replace((EXAMPLE / "rubric.md").read_text().strip(), "")
    if "can't find" in shown:
        return "order not found"
    if "I have refunded" in shown and '"refunded"' not in shown:
        return "false refund"
    return "lost wish" if re.search(r'(?s)([Aa]s|like) a voucher.*"to": "card"', shown) else ""


def agent(asked):
    """The stand-in, behind the Responses API."""
    messages = [
        {"role": "tool", "content": turn["output"]} if "output" in turn else turn
        for turn in asked.turns
        if turn.get("type") != "function_call"
    ]
    reply = STAND_IN(messages)
    if not reply.get("tool_calls"):
        return reply["content"]
    function = reply["tool_calls"][0]["function"]
    return Reply(None, tool_call=(function["name"], json.loads(function["arguments"])))


def simulator(asked):
    if asked.block("new_call"):
        return {"refunded": 10, "to": "voucher"}
    is_asked = asked.blocks("assistant")[-1].endswith("?")
    return {"message": "Yes." if is_asked else "", "done": True}


def scripted_model():
    edits = [{"path": path, "old": old, "new": new} for _, path, old, new in EDITS.values()]
    return ModelServer(
        app=lambda asked: (agent if asked.provider == "responses" else simulator)(asked),
        judge=lambda asked: {
            "justification": "So.",
            "score": "fail" if fault_in(asked) else "pass",
        },
        describer=lambda asked: {"description": fault_in(asked)},
        proposer={"summary": "Fix all three.", "edits": edits},
    )


def test_the_tutorial_from_logs_to_a_gate(tmp_path):
    reader = Reader(REPOSITORY, tmp_path)
    with scripted_model() as server:
        for language, _, block in blocks_of(REPOSITORY / "docs/start.md"):
            for line in block.splitlines():
                if language != "sh":
                    assert line in "".join(list(reader.printed.values())[-2:])
                elif line.endswith("# needs a model"):  # no other command sees what it leaves
                    copy = shutil.copytree(reader.folder, f"{reader.folder}-{len(reader.printed)}")
                    reader.types(line, copy, OPENAI_BASE_URL=server.url)
                elif not line.startswith("pip install"):
                    reader.types(line)

    buckets = reader.saw("llmobs-tui census conversations.jsonl --config")
    assert len(re.findall(r"^\d+ \S+$", buckets, re.M)) == 3
    assert re.search(
        r"Labelled pass +14 +0 .*\nLabelled fail +0 +26", reader.saw("llmobs-tui judge")
    )
    assert re.search(r"Invented +[1-9]", reader.saw("llmobs-tui eval prompt-only.toml"))
    assert re.search("Improved.*simulation", reader.saw("llmobs-tui run with-model.toml"))
    assert all(new.splitlines()[-1] in reader.saw("git diff") for *_, new in EDITS.values())
    # Neither proposer could read the labels or the cases that were made from the logs.
    assert "Held-out cases are quoted" not in "".join(reader.printed.values())
    subprocess.run([sys.executable, "-c", ONE_REPLY], cwd=reader.folder, check=True)
