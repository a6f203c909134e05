"""Records as `export` reads them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from llmobs_tui.engine.data import records
from llmobs_tui.engine.data.json_records import Located


def read_records(path: Path, wanted: Sequence[str], *, setting: str) -> Iterator[Located]:
    found = records.strict(records.read_records(path, wanted, setting=setting))
    return ((str(place), fields) for place, fields in found)
