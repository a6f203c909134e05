"""What it takes to open a review again. Its progress is in its file of labels."""

from contextlib import suppress
from pathlib import Path

from pydantic import AwareDatetime

from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.values import Record
from llmobs_tui.engine.store.folder import RunFolder, home_of, new_folder

_SUBFOLDER, _FILE = "reviews", "review.json"


class ReviewRecord(Record):
    """Paths are absolute. The columns, `messages`, `sheet` and `key` are as its flags gave them."""

    time: AwareDatetime  # when it was last open
    logs: list[Path]
    label_file: Path
    labels: Path | None = None  # as named by a flag
    columns: dict[str, str] = {}
    messages: str | None = None
    sheet: str | None = None
    key: str | None = None
    author: str | None = None
    seed: int = 0
    conversations: int | None = None  # None until the logs have been read to their end
    stray_labels: list[str] = []  # ids that have a label, and are not in the logs


def list_reviews(start: Path) -> dict[RunFolder, ReviewRecord]:
    found = {}
    for path in (home_of(start) / _SUBFOLDER).glob(f"*/{_FILE}"):
        # One that is damaged has lost nothing: the next review of its logs writes another.
        with suppress(OSError, ValueError):
            found[RunFolder(path.parent)] = ReviewRecord.model_validate_json(path.read_bytes())
    return found


def save_review(start: Path, record: ReviewRecord) -> None:
    """There is one for each file of labels."""
    known = list_reviews(start).items()
    folder = next((folder for folder, each in known if each.label_file == record.label_file), None)
    path = (folder or new_folder(start, _SUBFOLDER)).path / _FILE
    write_atomically(path, record.model_dump_json(indent=2) + "\n")
