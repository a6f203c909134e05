"""Writes reference.md from the commands' help and the docstrings of the config's keys."""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

import click
from pydantic import BaseModel

from llmobs_tui.engine.core.config import experiment as config
from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.tui.cli.flags import sections_of
from llmobs_tui.tui.cli.main import cli

PAGE = Path(__file__).with_suffix(".md")
OPENING = """\
# Reference

```sh
llmobs-tui census --help
llmobs-tui init
```

This page is made from the code. In a terminal most commands open a screen, on which `?` lists the
keys. Elsewhere, or with `--headless`, they print text and ask nothing. `--json` prints one object,
which is `{"error": …}` where a command cannot start. A file that you name for output is never one
of your inputs.

The exit status is 0 when done, whatever the verdict; 1 when something stopped short, breached a
gate, failed a check or was not delivered; and 2 for bad input, with nothing attempted.

For shell completion, evaluate the output of `_LLMOBS_TUI_COMPLETE=bash_source llmobs-tui`.
`zsh_source` and `fish_source` work alike.
"""
ABOUT_THE_CONFIG = """\
Paths in `experiment.toml` are relative to it. A key that is unknown, blank or could have no effect
is refused, with its line. No shell runs a command, so write it as a list. API keys never go here.
Defaults are in brackets.
"""
SHARED = ("The model", "Logs from Datadog", "Columns, where the usual names do not find them")
TABLES: dict[str, tuple[list[type[BaseModel]], str]] = {
    "Top level": ([config.Config], ""),
    "`[data]`": ([config.DataConfig], ""),
    "`[app]`": ([AppConfig], ""),
    "`[scorer]`": ([config.ScorerConfig, config.Metric], ""),
    "`[[metrics]]`": ([config.NamedMetric], "The keys of `[scorer]`, less `pass_at`, and:"),
    "`[variants.NAME]`": ([config.Variant], ""),
    "`[gate]`": ([config.GateConfig], ""),
    "`[conversation]`": ([config.ConversationConfig], ""),
    "`[search]`": ([config.SearchConfig], ""),
    "`[model]`": ([ModelSettings], "`[model.ROLE]` takes the same keys."),
    "`[census]`": ([config.CensusConfig], ""),
    "`[proposer]`": ([config.ProposerConfig], ""),
    "`[budget]`": ([config.BudgetConfig], ""),
    "`[cluster]`": ([config.ClusterConfig], ""),
    "`[datadog]`": ([config.DatadogConfig], ""),
    "`[export]`": ([config.ExportConfig], ""),
    "`[[export.destinations]]`": ([config.Destination], "With none, the `DD_*` variables decide."),
}


def item(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=f"{indent}- ",
        subsequent_indent=f"{indent}  ",
        break_on_hyphens=False,
    )


def commands(group: click.Group, above: str = "") -> Iterator[tuple[str, click.Command]]:
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        elif command:
            yield above + name, command


def flag(option: click.Option, command: click.Command, indent: str = "") -> str:
    names, about = option.get_help_record(click.Context(command)) or ("", "")
    return item(f"`{names}`: {' '.join(about.split())}", indent)


def command_lines() -> Iterator[str]:
    """A flag that an earlier command has explained is only named."""
    said, shared = set[str](), dict[str, tuple[list[str], list[str]]]()
    for name, command in commands(cli):
        usage = command.collect_usage_pieces(click.Context(command))[1:]
        own, again = [], []
        for heading, options in sections_of(command).items():
            if heading in SHARED:
                users, _ = shared.setdefault(heading, ([], [flag(o, command) for o in options]))
                users.append(f"`{name}`")
                continue
            for option in (each for each in options if each.name not in ("headless", "as_json")):
                line = flag(option, command, "  ")
                again += [f"`{option.opts[-1]}`"] if line in said else []
                own += [] if line in said else [line]
                said.add(line)
        about = " ".join(inspect.cleandoc(command.help or "").partition("\n\n")[0].split())
        also = f" Also takes {', '.join(again)}." if again else ""
        yield item(f"**`{' '.join([name, *usage])}`**: {about}{also}")
        yield from own
    yield "\n## Flags"
    for heading, (users, lines) in shared.items():
        yield f"\n{heading} ({', '.join(users)}):\n"
        yield from lines


def documented(table: type[BaseModel]) -> dict[str, str]:
    [definition] = ast.parse(inspect.getsource(table)).body
    return {
        field.target.id: after.value.value
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def key_line(table: type[BaseModel], name: str, about: str) -> str:
    field = table.model_fields[name]
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [each for kind in kinds if get_origin(kind) is Literal for each in get_args(kind)]
    default = f" ({json.dumps(field.default)})" if field.default and not field.is_required() else ""
    one_of = f" Takes {', '.join(choices)}." if choices else ""
    return item(f"`{name}`{' (required)' if field.is_required() else default}: {about}{one_of}")


def text() -> str:
    lines = [OPENING, "## Commands\n", *command_lines(), "\n## The config\n", ABOUT_THE_CONFIG[:-1]]
    for heading, (tables, remark) in TABLES.items():
        lines += [f"\n### {heading}\n", *([f"{remark}\n"] if remark else [])]
        lines += [key_line(t, *each) for t in tables for each in documented(t).items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
