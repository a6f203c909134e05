import subprocess
import sys

import click
import pytest

from llmobs_tui.tui.cli.main import cli as group
from tests.support import REPOSITORY, cli, cli_json


def all_commands(command=group, path=()):
    yield " ".join(path), command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from all_commands(command.get_command(context, name), (*path, name))


def test_every_command_has_an_example_and_is_in_the_manual():
    manual = (REPOSITORY / "docs" / "commands.md").read_text()
    for name, command in all_commands():
        assert f"llmobs-tui {name}".strip() in (command.epilog or ""), name
        assert name in manual


@pytest.mark.parametrize(("words", "offered"), [("res", "resume"), ("run --reu", "--reuse")])
def test_shell_completion(tmp_path, words, offered):
    env = {
        "_LLMOBS_TUI_COMPLETE": "bash_complete",
        "COMP_WORDS": f"llmobs-tui {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    assert cli(cwd=tmp_path, env=env).stdout == f"plain,{offered}\n"


def test_an_unknown_flag_is_still_one_json_object(tmp_path):
    assert "--fast" in cli_json("run", "--fast", cwd=tmp_path, expect=2)["error"]


def test_the_engine_loads_no_ui_even_through_a_dependency():
    program = """
import importlib, pkgutil, sys
# httpx loads its own command line, and Rich for it, wherever Rich happens to be installed.
sys.modules["httpx._main"] = None
import llmobs_tui.engine as engine
for module in pkgutil.walk_packages(engine.__path__, "llmobs_tui.engine."):
    # The worker runs in the app's process, not in ours.
    if "llmobs_worker" not in module.name:
        importlib.import_module(module.name)
print(sorted({"textual", "rich", "llmobs_tui.tui"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
