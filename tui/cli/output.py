"""Owns standard output, standard error and exit codes. Standard output carries only data."""

import json
import sys
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeVar

import click
from rich.console import Console

from llmobs_tui.engine.core.inert import inert, inert_json
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json
from llmobs_tui.tui.text.printable import printable

if TYPE_CHECKING:
    from llmobs_tui.engine.reports.document import Document

Command = TypeVar("Command", bound=Callable[..., Any])
_PIPE_WIDTH = 160


class Exit(IntEnum):
    DONE = 0
    FELL_SHORT = 1
    BAD_INPUT = 2


def say(text: str) -> None:
    """Progress, warnings and errors."""
    click.echo(inert(printable(text)), err=True)


def print_text(text: str) -> None:
    click.echo(inert(printable(text)))


def print_document(document: "Document") -> None:
    # These load Textual and most of the engine, which starting a command should not wait for.
    from llmobs_tui.tui.text.content import as_rich
    from llmobs_tui.tui.text.document import render

    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    if not (content := render(document.blocks, console.width)):
        return
    text = as_rich(content)
    # Of the same length, so that each style stays where it was.
    text.plain = inert(text.plain)
    console.print(text, soft_wrap=True)


def print_json(value: Json) -> None:
    click.echo(inert_json(redact(json.dumps(value, indent=2, allow_nan=False))))


def json_option(command: Command) -> Command:
    return click.option(
        "--json", "as_json", is_flag=True, help="Print one JSON object. Implies --headless."
    )(command)


def output_options(command: Command) -> Command:
    """Adds `headless` and `as_json`."""
    return click.option(
        "--headless", is_flag=True, help="Open no screen and ask nothing; progress goes to stderr."
    )(json_option(command))


def opens_screen(headless: bool, as_json: bool) -> bool:
    return not (headless or as_json) and sys.stdout.isatty()
