"""The tutorial's commands, run as they stand, must print what the page says that they do."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from tests.fakes.model_server import ModelServer
from tests.forked import run_forked
from tests.support import REPOSITORY

PAGE = (REPOSITORY / "docs/tutorial.md").read_text()
EDITS = runpy.run_path(str(REPOSITORY / "examples/chat-agent/propose.py"))["EDITS"]
AUTHOR = {"NAME": "Test", "EMAIL": "test@example.com"}


def fault_in(asked):
    """From what a judge or a describer is shown, which must include the tools' results."""
    answer = asked.block("datapoint_output") or asked.text
    if "Which order is this" in answer:
        return "asked again"
    if "can't find" in answer:
        return "order not found"
    return "false refund" if "I have refunded" in answer and '"refunded"' not in asked.text else ""


def scripted_model():
    edits = [{"path": path, "old": old, "new": new} for _, path, old, new in EDITS.values()]
    return ModelServer(
        judge=lambda asked: {
            "justification": "So.",
            "score": "fail" if fault_in(asked) else "pass",
        },
        describer=lambda asked: {"description": fault_in(asked)},
        proposer={"summary": "Fix all three.", "edits": edits},
    )


class Reader:
    def __init__(self, home, model_url):
        self.folder, self.printed, self._model_url = REPOSITORY, {}, model_url
        self._env = os.environ | {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        for role in ("AUTHOR", "COMMITTER"):
            self._env |= {f"GIT_{role}_{key}": value for key, value in AUTHOR.items()}

    def types(self, line):
        """Only a command that the page marks gets a model."""
        command, _, remark = line.partition("  # ")
        model = {"OPENAI_BASE_URL": self._model_url} if remark == "needs a model" else {}
        is_move = command.startswith("cd ")
        if command.startswith("llmobs-tui "):
            arguments = shlex.split(command)[1:]
            done = run_forked(arguments, str(self.folder), self._env | model, timeout=300)
        else:
            done = subprocess.run(
                f"{command} && pwd" if is_move else command,
                shell=True,
                cwd=self.folder,
                env=self._env,
                capture_output=True,
                text=True,
            )
        said = self.printed[command] = done.stdout + done.stderr
        assert done.returncode == (remark == "exits with 1") and "Traceback" not in said, said
        self.folder = Path(done.stdout.strip()) if is_move else self.folder

    def saw(self, start):
        return next(said for command, said in self.printed.items() if command.startswith(start))


def test_the_tutorial_from_logs_to_a_gate(tmp_path):
    with scripted_model() as server:
        reader = Reader(tmp_path, server.url)
        for language, block in re.findall(r"^```(sh|text)\n(.*?)^```", PAGE, re.S | re.M):
            for line in block.splitlines():
                if language == "text":
                    assert line in "".join(list(reader.printed.values())[-2:])
                elif not line.startswith("pip install"):
                    reader.types(line)

    buckets = reader.saw("llmobs-tui census conversations.jsonl --config")
    assert len(re.findall(r"^\d+ \S+$", buckets, re.M)) == 3
    assert re.search(
        r"Labelled pass +42 +0 .*\nLabelled fail +0 +38", reader.saw("llmobs-tui judge")
    )
    assert "Improved." in reader.saw("llmobs-tui run with-model.toml")
    assert all(new.splitlines()[-1] in reader.saw("git diff") for *_, new in EDITS.values())
    # Neither proposer could read the labels or the cases that were made from the logs.
    assert "Test cases are quoted" not in "".join(reader.printed.values())
    cases = (reader.folder / "failures.cases.jsonl").read_text().splitlines()
    assert {json.loads(case)["input"][-1]["role"] for case in cases} == {"user"}
