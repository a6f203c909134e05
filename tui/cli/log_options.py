"""The LOGS argument and its flags, which every command that reads logs shares."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llmobs_tui.engine.base.values import counted
from llmobs_tui.tui.cli.output import Command, say

if TYPE_CHECKING:
    from llmobs_tui.engine.importers.logs import LogOptions, Skip

COLUMNS = {
    "id": "the case's id",
    "input": "the input",
    "expected": "the reference",
    "output": "the app's output",
    "score": "the score. In logs with several scores, it is the name of one",
    "justification": "the reason for the score",
    "trace": "the app's trace",
}
_SKIPS_SHOWN = 10


def logs_argument(command: Command) -> Command:
    """Adds `logs`: one or more files or folders."""
    paths = click.Path(path_type=Path)
    return click.argument("logs", nargs=-1, required=True, type=paths)(command)


def log_flags(command: Command) -> Command:
    """Adds the values that `log_options` reads."""
    flags = [
        ("messages", "COLUMN", "Holds the chat messages, where several columns do."),
        *((part, "COLUMN", f"Holds {holds}.") for part, holds in COLUMNS.items()),
        ("sheet", "NAME", "The workbook's sheet, where several fit."),
        ("key", "PATH", "The JSON key that holds the rows, where several fit."),
    ]
    for name, metavar, about in reversed(flags):
        command = click.option(f"--{name}", metavar=metavar, help=about)(command)
    return command


def log_options(values: Mapping[str, Any]) -> "LogOptions":
    from llmobs_tui.engine.importers.logs import LogOptions

    named = {part: values[part] for part in COLUMNS if values[part]}
    return LogOptions(named, values["messages"], values["sheet"], values["key"])


def say_skips(skips: Sequence["Skip"]) -> None:
    if skips:
        say(f"Skipped {counted(len(skips), 'part')} of the logs:")
    for skip in skips[:_SKIPS_SHOWN]:
        say(f"  {skip}")
    if len(skips) > _SKIPS_SHOWN:
        say(f"  and {len(skips) - _SKIPS_SHOWN:,} more, which `import --json` lists.")
