"""The flags that the commands on logs share, and their sections in --help."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import click

from llmobs_tui.engine.core.config.loading import CONFIG_NAME
from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import protect_named
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.data.logs import LogOptions
from llmobs_tui.tui.cli.output import Command, say

COLUMNS = {
    "id": "the case's id",
    "input": "the input",
    "expected": "the reference",
    "output": "the app's output",
    "score": "the score. In logs with several scores, it is the name of one",
    "justification": "the reason for the score",
    "trace": "the app's trace",
}
_PROVIDERS = get_args(ModelSettings.model_fields["provider"].annotation)
_MODEL_KEYS = ("provider", "name", "base_url", "api_key_env")
_HEADINGS: dict[click.Parameter, str] = {}


class Section:
    """A decorator that adds the flags, and heads them and those below with no heading yet."""

    def __init__(self, heading: str, *flags: Callable[[Any], Any]) -> None:
        self._heading, self._flags = heading, flags

    def __call__(self, command: Command) -> Command:
        for flag in reversed(self._flags):
            command = flag(command)
        for each in vars(command)["__click_params__"]:
            _HEADINGS.setdefault(each, self._heading)
        return command


def sections_of(command: click.Command) -> dict[str, list[click.Option]]:
    """By heading. The first holds those that most people need."""
    found: dict[str, list[click.Option]] = {"Options": []}
    for each in command.params:
        if isinstance(each, click.Option):
            found.setdefault(_HEADINGS.get(each, "Options"), []).append(each)
    return found


class Sectioned(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, options in sections_of(self).items():
            with formatter.section(heading):
                formatter.write_dl([row for o in options if (row := o.get_help_record(ctx))])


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
    return Section("Columns, where the usual names do not find them")(command)


def log_options(values: Mapping[str, Any]) -> LogOptions:
    named = {part: values[part] for part in COLUMNS if values[part]}
    return LogOptions(
        named, values["messages"], values["sheet"], values["key"], values.get("labels")
    )


def datadog_options(count: int) -> Section:
    """Adds the values that `logs_or_traces` reads."""
    flags = [
        click.option(
            "--ml-app", metavar="NAME", help="Save this app's recent traces from Datadog as LOGS."
        ),
        click.option(
            "--window",
            metavar="TIME",
            default="7d",
            help="How far back --ml-app looks. Default: 7d.",
        ),
        click.option(
            "--count",
            type=click.IntRange(min=1),
            metavar="N",
            default=count,
            help=f"Most traces to pull. Default: {count:,}.",
        ),
        click.option(
            "--backend",
            type=click.Choice(["rest", "mcp", "pup"]),
            default="rest",
            help="How to reach Datadog. Default: rest.",
        ),
    ]
    return Section("Logs from Datadog", *flags)


def logs_or_traces(
    logs: Sequence[Path], values: Mapping[str, Any]
) -> tuple[Sequence[Path], list[str]]:
    """The logs, or else one that it saves from Datadog, with what it said of those traces."""
    if bool(logs) == bool(ml_app := values["ml_app"]):
        raise click.UsageError("Give either LOGS or --ml-app NAME.")
    protect_named(os.environ)
    if logs:
        return logs, []
    # Datadog's clients take long to import, and files need none of them.
    from llmobs_tui.engine.datadog.source import recent_conversations
    from llmobs_tui.engine.review.exports import save_traces

    asked = {name: values[name] for name in ("window", "count", "backend")}
    recent = recent_conversations(ml_app, os.environ, **asked)
    for notice in recent.notices:
        say(notice)
    if not recent.conversations:
        raise InputError(f"{ml_app} has no conversations in the last {values['window']}.")
    path = save_traces(ml_app, recent.conversations)
    say(f"Saved {counted(len(recent.conversations), 'conversation')} in {path}")
    return [path], recent.notices


def model_options(command: Command) -> Command:
    """Adds the values that `config_path` and `model_flags` read."""
    flags = [
        click.option(
            "--config",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            help="Gives [model], [census], [budget] and domain_notes. Default: ./experiment.toml, "
            "if any.",
        ),
        click.option(
            "--provider",
            type=click.Choice(_PROVIDERS, case_sensitive=False),
            metavar="NAME",
            help="openai (any compatible server), anthropic, azure, bedrock, vertex, or local (the "
            "embedded model).",
        ),
        click.option("--model", "name", metavar="NAME", help="The model, over the config's."),
        click.option("--base-url", metavar="URL", help="Its server, if not the provider's."),
        click.option("--api-key-env", metavar="NAME", help="The variable that holds its key."),
    ]
    return Section("The model", *flags)(command)


def config_path(values: Mapping[str, Any]) -> Path | None:
    return values["config"] or (Path(CONFIG_NAME) if Path(CONFIG_NAME).is_file() else None)


def model_flags(values: Mapping[str, Any]) -> dict[str, str]:
    """As keys of [model]."""
    return {key: values[key] for key in _MODEL_KEYS if values[key] is not None}
