"""What an export comes to. Every row is counted in exactly one of sent, failed and invalid."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class InvalidRow:
    line: int  # the row's position, from 1
    code: str
    reason: str


@dataclass(frozen=True, slots=True)
class RequestResult:
    destination: str
    lines: Sequence[int]  # the positions of its rows
    bytes: int
    ok: bool
    status_code: int | None  # None: no reply came
    attempts: int  # 0: it never left
    seconds: float
    retriable: bool
    error: str | None = None
    reply: str = ""
    dropped_io: bool = False  # its one span was too large, and lost its input and output

    @property
    def rows(self) -> int:
        return len(self.lines)


@dataclass(slots=True)
class ExportResult:
    sent: int = 0
    failed: int = 0
    invalid: list[InvalidRow] = field(default_factory=list)
    requests: list[RequestResult] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.failed and not self.invalid
