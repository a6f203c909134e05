"""The one reading of logs, behind `import`, `review`, `census`, `judge` and data sets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.cases.load import content_of
from llmobs_tui.engine.domain.conversation import Conversation
from llmobs_tui.engine.importers.logs.files import Skip, entries, log_files
from llmobs_tui.engine.importers.logs.options import LogOptions
from llmobs_tui.engine.importers.logs.rows import RowReader


class Logs:
    def __init__(self, files: list[Path], options: LogOptions) -> None:
        self.files = files
        self.format = ""
        self.notes: list[str] = []
        self.skipped: list[Skip] = []
        self._options = options

    def conversations(self) -> Iterator[Conversation]:
        for found in self:
            if isinstance(found, Skip):
                self.skipped.append(found)
            else:
                yield found

    def __iter__(self) -> Iterator[Conversation | Skip]:
        rows, ids = RowReader(self._options), set()
        for path in self.files:
            for entry in entries(path, self._options):
                if isinstance(entry, Skip):
                    yield entry
                    continue
                try:
                    if not isinstance(entry.value, dict):
                        raise ValueError("it is no JSON object")
                    self.format, found = rows.read(entry.value)
                except ValueError as error:
                    yield Skip(str(path), entry.line, str(error))
                    continue
                while found.id in ids:
                    digest = sha256(content_of(found.messages).encode()).hexdigest()
                    found = replace(found, id=f"{found.id}-{digest[:8]}")
                ids.add(found.id)
                yield found
        rows.check_columns_were_seen()
        if not ids:
            raise InputError(f"{self.files[0]} holds no conversations.")


def read_logs(paths: Sequence[Path], options: LogOptions | None = None) -> Logs:
    return Logs(log_files(paths), options or LogOptions())
