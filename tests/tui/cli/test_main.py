import subprocess
import sys

import click
import pytest

from llmobs_tui.tui.cli.main import cli as group
from tests.support import cli, cli_json


def all_commands(command=group, path=()):
    yield " ".join(path), command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from all_commands(command.get_command(context, name), (*path, name))


def test_every_command_has_an_example():
    for name, command in all_commands():
        assert f"llmobs-tui {name}".strip() in (command.epilog or ""), name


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


def test_the_engine_loads_no_textual_and_none_of_our_ui():
    program = """
import importlib, pkgutil, sys
import llmobs_tui.engine as engine

for each in pkgutil.walk_packages(engine.__path__, "llmobs_tui.engine."):
    # The worker runs in the app's process, not in ours.
    if "llmobs_worker" not in each.name:
        importlib.import_module(each.name)
        if found := {"textual", "llmobs_tui.tui"} & set(sys.modules):
            sys.exit(f"{each.name} loads {found}")
print("llmobs_tui.engine.api" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr


@pytest.mark.parametrize(
    ("words", "on_terminal", "speaks"),
    [(["run"], True, True), (["run", "--help"], True, False), (["run"], False, False)],
)
def test_a_slow_command_speaks_before_it_loads(monkeypatch, capsys, words, on_terminal, speaks):
    said = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    monkeypatch.setattr(group, "get_command", lambda *_: said.append(capsys.readouterr().err))
    with pytest.raises(click.UsageError):
        group.resolve_command(click.Context(group), words)
    assert said[0] == ("Reading the config and the cases…\n" if speaks else "")
