"""`llmobs-tui import`."""

import shlex
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.data.logs.reading import FORMATS
from llmobs_tui.engine.jobs import importing
from llmobs_tui.tui.cli.log_options import log_flags, log_options, logs_argument, say_skips
from llmobs_tui.tui.cli.output import output_options, print_json, print_text, say

_HELP = f"""Turn another tool's logs into one file of conversations.

LOGS are files or folders, whose format is found by content: {", ".join(f.title for f in FORMATS)},
or any table with a column of messages. The file that is written is both a data set for `run` and a
results file for `census`.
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
    done = importing.import_logs(logs, log_options(options), out)
    say_skips(done.skipped)
    for note in done.notes:
        say(note)
    if as_json:
        print_json(
            vars(done) | {"skipped": [skip.to_row() for skip in done.skipped], "file": str(out)}
        )
        return
    print_text(
        f"Wrote {counted(done.conversations, 'conversation')} ({done.format}) to {out}: "
        f"{done.scored:,} with a score, {done.errors:,} ending in an error.\n"
        f"Read and label them with: llmobs-tui review {shlex.quote(str(out))}"
    )
