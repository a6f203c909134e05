"""The experiment reports of one run, each with its fate, in a file that survives a kill."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import ValidationError

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.files import write_atomically
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import Record
from llmobs_tui.engine.datadog.reports import Report

FORMAT_VERSION = 1

# "sending" is written before a call goes out. One that is found later was cut off by a kill.
Fate: TypeAlias = Literal[
    "queued", "waiting", "sending", "unknown", "refused", "expired", "replaced", "delivered"
]


class _Stored(Record):
    format_version: int
    reports: list[Report] = []
    fates: dict[str, Fate] = {}  # by key


class ReportOutbox:
    """The caller holds the folder's lock."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "reports.json"
        stored = self._read()
        self.reports, self._fates = stored.reports, stored.fates

    def add(self, reports: Iterable[Report]) -> None:
        """Queues those that it does not hold yet, with any key in them masked."""
        if new := [report for report in reports if report.key not in self._fates]:
            self.reports += [Report.model_validate_json(redact(r.model_dump_json())) for r in new]
            self._fates |= {report.key: "queued" for report in new}
            self._write()

    def fate(self, report: Report) -> Fate:
        return self._fates[report.key]

    def set_fate(self, report: Report, fate: Fate) -> None:
        self._fates[report.key] = fate
        self._write()

    def having(self, *fates: Fate) -> list[Report]:
        return [report for report in self.reports if self.fate(report) in fates]

    def _read(self) -> _Stored:
        if not self._path.exists():
            return _Stored(format_version=FORMAT_VERSION)
        try:
            stored = _Stored.model_validate_json(self._path.read_bytes())
        except ValidationError:
            stored = None
        if (
            stored is None
            or stored.format_version > FORMAT_VERSION
            or stored.fates.keys() != {report.key for report in stored.reports}
        ):
            raise InputError(
                f"{self._path} is damaged or comes from a newer llmobs-tui. Nothing is sent, "
                "because it is not known what was sent before."
            )
        return stored

    def _write(self) -> None:
        stored = _Stored(format_version=FORMAT_VERSION, reports=self.reports, fates=self._fates)
        write_atomically(self._path, stored.model_dump_json(indent=1))
