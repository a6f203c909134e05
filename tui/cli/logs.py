"""`llmobs-tui import`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.data.labels import labels_path
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.data.logs import Skip
from llmobs_tui.engine.data.logs.reading import FORMATS, read_logs, write_rows
from llmobs_tui.tui.cli.flags import Sectioned, log_flags, log_options, logs_argument
from llmobs_tui.tui.cli.output import output_options, print_json, print_text, say

_SKIPS_SHOWN = 10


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
    "import",
    cls=Sectioned,
    help=_HELP,
    epilog="Example: llmobs-tui import traces/ -o conversations.jsonl",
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
@output_options
@log_flags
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
