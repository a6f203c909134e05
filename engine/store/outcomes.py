"""The outcomes of earlier censuses, which a later one's folder keeps so that it stands alone.

There is a file for each tally, named by its content. It is read only when somebody asks.
"""

import json
import os
import shutil
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from llmobs_tui.engine.core.buckets import Description
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.tally import Outcome, Tally

_SUBFOLDER = "earlier"


def write_outcomes(folder: Path, tally: Tally, outcomes: Sequence[Outcome]) -> Tally:
    rows = [
        [*each[:-1], each.description and each.description.model_dump(exclude_defaults=True)]
        for each in outcomes
    ]
    text = json.dumps(rows, ensure_ascii=False)
    tally = tally.replace(file=f"{sha256(text.encode()).hexdigest()[:20]}.json")
    (folder / _SUBFOLDER).mkdir(exist_ok=True)
    write_atomically(_path(folder, tally), text)
    return tally


def share_outcomes(source: Path, folder: Path, tally: Tally) -> None:
    """As a hard link where that can be, or a year of nights would hold each one 365 times."""
    (folder / _SUBFOLDER).mkdir(exist_ok=True)
    if not (target := _path(folder, tally)).exists():
        try:
            os.link(_path(source, tally), target)
        except OSError:
            shutil.copy(_path(source, tally), target)


def read_outcomes(folder: Path, tally: Tally) -> list[Outcome]:
    path = _path(folder, tally)
    try:
        return [
            Outcome(*row[:-1])._replace(description=row[-1] and Description(**row[-1]))
            for row in json.loads(path.read_bytes())
        ]
    except (OSError, ValueError, TypeError, LookupError):
        message = f"{path}, which holds the period {tally.period}, is missing or damaged."
        raise InputError(message) from None


def _path(folder: Path, tally: Tally) -> Path:
    # The name is from a log that anybody may have written.
    return folder / _SUBFOLDER / Path(tally.file).name
