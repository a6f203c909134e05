"""`llmobs-tui import`, and the arguments that all commands that read logs share."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, get_args

import click

from llmobs_tui.engine.core.config.loading import CONFIG_NAME
from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import protect_named
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.data.labels import labels_path
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.data.logs import LogOptions, Skip
from llmobs_tui.engine.data.logs.reading import FORMATS, read_logs, write_rows
from llmobs_tui.tui.cli.output import Command, output_options, print_json, print_text, say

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


def log_options(values: Mapping[str, Any]) -> LogOptions:
    named = {part: values[part] for part in COLUMNS if values[part]}
    return LogOptions(
        named, values["messages"], values["sheet"], values["key"], values.get("labels")
    )


def datadog_options(count: int) -> Callable[[Command], Command]:
    """Adds the values that `logs_or_traces` reads."""
    flags = [
        click.option(
            "--ml-app", metavar="NAME", help="Save this app's recent traces from Datadog as LOGS."
        ),
        click.option("--window", default="7d", help="How far back --ml-app looks. Default: 7d."),
        click.option(
            "--count",
            type=click.IntRange(min=1),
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
    return lambda command: reduce(lambda made, flag: flag(made), reversed(flags), command)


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
            help="openai is any compatible server, and local the embedded model.",
        ),
        click.option("--model", "name", metavar="NAME", help="The model, over the config's."),
        click.option("--base-url", metavar="URL", help="Its server, if not the provider's."),
        click.option("--api-key-env", metavar="NAME", help="The variable that holds its key."),
    ]
    for flag in reversed(flags):
        command = flag(command)
    return command


def config_path(values: Mapping[str, Any]) -> Path | None:
    return values["config"] or (Path(CONFIG_NAME) if Path(CONFIG_NAME).is_file() else None)


def model_flags(values: Mapping[str, Any]) -> dict[str, str]:
    """As keys of [model]."""
    return {key: values[key] for key in _MODEL_KEYS if values[key] is not None}


def say_skips(skips: Sequence[Skip]) -> None:
    if skips:
        say(f"Skipped {counted(len(skips), 'part')} of the logs:")
    for skip in skips[:_SKIPS_SHOWN]:
        say(f"  {skip}")
    if len(skips) > _SKIPS_SHOWN:
        say(f"  and {len(skips) - _SKIPS_SHOWN:,} more, which `import --json` lists.")


# Columns that may be these, but are too often something else to be taken unasked.
_LIKELY = {
    **dict.fromkeys(("reward", "rating", "grade", "success", "passed", "correct"), "score"),
    **dict.fromkeys(("answer", "reply", "chosen"), "output"),
}
_HELP = f"""Turn another tool's logs into one file of conversations.

LOGS are files or folders. The file that is written is both a data set for `run` and a results file
for `census`.

The format is found by content: {", ".join(each.title for each in FORMATS)}, or any table with a
column of messages.
"""


@click.command(
    "import", help=_HELP, epilog="Example: llmobs-tui import traces/ -o conversations.jsonl"
)
@logs_argument
@click.option(
    "-o",
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The JSONL file to write, with one conversation a row.",
)
@log_flags
@output_options
def import_logs(logs: tuple[Path, ...], out: Path, as_json: bool, **options: Any) -> None:
    found = read_logs(logs, log_options(options))
    labels, others, has_answer = LogLabels(logs), set[str](), set[bool]()

    def take(conversation: Conversation) -> None:
        others.update(conversation.metadata.keys() & _LIKELY.keys())
        has_answer.add(any(each["role"] == "assistant" for each in conversation.messages))
        if labels.are_any:
            labels.add(conversation, found.file)

    counts = write_rows(found, out, take)
    lacks = {"score": not counts["scored"], "output": True not in has_answer}
    for column in sorted(each for each in others if lacks[_LIKELY[each]]):
        say(f"No {_LIKELY[column]} was found. If it is {column}, add --{_LIKELY[column]} {column}.")
    if count := labels.carry_to(out):
        say(f"{counted(count, 'label')} came along, in {labels_path(out)}.")
    say_skips(found.skipped)
    for note in found.notes:
        say(note)
    if as_json:
        about = {"skipped": [skip.to_row() for skip in found.skipped], "notes": found.notes}
        unread = [each.to_row() for each in found.unread.values()]
        print_json({"format": found.format, **counts, **about, "unread": unread, "file": str(out)})
        return
    print_text(
        f"Wrote {counted(counts['conversations'], 'conversation')} ({found.format}) to {out}: "
        f"{counts['scored']:,} with a score, {counts['errors']:,} ending in an error.\n"
        f"Read and label them with: llmobs-tui review {shlex.quote(str(out))}"
    )
