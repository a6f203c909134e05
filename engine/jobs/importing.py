"""`import`: logs of any format, written as one file with a conversation a row."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.redaction import protect_named
from llmobs_tui.engine.core.values import as_text
from llmobs_tui.engine.data.logs import LogOptions, Logs, Skip, read_logs


@dataclass
class Imported:
    format: str = ""
    conversations: int = 0
    scored: int = 0
    errors: int = 0  # conversations that ended in one
    skipped: Sequence[Skip] = ()
    notes: Sequence[str] = ()


def import_logs(paths: Sequence[Path], options: LogOptions, out: Path) -> Imported:
    """`out` is replaced whole or not at all. Raises `InputError`."""
    logs = read_logs(paths, options)
    _check_destination(out, logs.files)
    protect_named(os.environ)
    done = Imported()
    # Through a link, the file that it points to is replaced, and the link stays.
    write_atomically(out.resolve(), _lines(logs, done))
    done.format, done.skipped, done.notes = logs.format, logs.skipped, logs.notes
    return done


def _lines(logs: Logs, done: Imported) -> Iterator[str]:
    for conversation in logs.conversations():
        done.conversations += 1
        done.scored += conversation.score is not None
        done.errors += conversation.error is not None
        yield as_text(conversation.to_row()) + "\n"


def _check_destination(out: Path, sources: Sequence[Path]) -> None:
    if not out.parent.is_dir():
        raise InputError(f"{out} cannot be written, since there is no folder {out.parent}.")
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is not a plain file. Name a file with -o.")
    if out.exists() and any(source.exists() and out.samefile(source) for source in sources):
        raise InputError(
            f"{out} is one of the logs, which are never written. Name another with -o."
        )
    if out.name.endswith(".labels.jsonl"):
        raise InputError(f"{out} has the name of a file of labels. Name another with -o.")
    if not os.access(out.parent, os.W_OK):
        raise InputError(f"{out} cannot be written: its folder is read-only.")
