"""Cutting logs into periods: by day, by week, or by the values of a column."""

import re
from datetime import UTC, datetime

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import on_one_line, shorten, storable
from llmobs_tui.engine.data.columns import cell_of, id_text, no_such_column
from llmobs_tui.engine.data.logs.rows import TIMES, time_of

BY_TIME = {"day": "%Y-%m-%d", "week": "%G-W%V"}
MOST_PERIODS = 400
_LONGEST_NAME = 80
_TIMES = ("started", *TIMES)
_PACKED = re.compile(r"20(\d\d){3,6}")  # such as 202603021030, which is no count since 1970


def period_at(time: int, by: str) -> str:
    """In UTC, and weeks begin on Monday. Empty for no time."""
    return datetime.fromtimestamp(time, UTC).strftime(BY_TIME[by]) if time else ""


class Cutter:
    """`add` each conversation. With nothing to cut `by`, it only notes their times."""

    def __init__(self, by: str) -> None:
        self.by = by.lower() if by.lower() in BY_TIME else by
        self.times: dict[str, int] = {}  # in seconds since 1970
        self.periods: dict[str, str] = {}  # these two lack the ids that have none
        self._columns: dict[str, None] = {}
        self._unread = ""

    def add(self, conversation: Conversation) -> None:
        about = conversation.metadata
        self._columns |= dict.fromkeys(about)
        given = [cell for name in _TIMES if (cell := cell_of(about, [name])) is not None]
        times = (time_of({"time": each}) for each in given if not _PACKED.fullmatch(id_text(each)))
        if time := next(filter(None, times), 0) // 10**9:
            self.times[conversation.id] = time
        elif given:
            self._unread = f' "{shorten(id_text(given[0]), 40)}" is not one.'
        if self.by in BY_TIME:
            name = period_at(time, self.by)
        else:
            name = id_text(self.by and cell_of(about, [self.by, self.by.removeprefix("metadata.")]))
        if name := storable(shorten(on_one_line(name), _LONGEST_NAME)):
            self.periods[conversation.id] = name

    def check(self, logs: str) -> None:
        if self.by in BY_TIME and not self.periods:
            raise InputError(
                f"--by {self.by} needs times, and no conversation of {logs} has one. A time is "
                "written as 2026-03-02 10:00, or counted since 1970, in a column such as "
                f"timestamp or created_at.{self._unread} --by COLUMN needs none."
            )
        if self.by and not self.periods:
            raise InputError(f"In {logs} {no_such_column(self.by, self._columns, '--by')}.")
        if (count := len({*self.periods.values()})) > MOST_PERIODS:
            raise InputError(
                f"--by {self.by} cuts {logs} into {count:,} periods, and the most is "
                f"{MOST_PERIODS}. Cut by week, or by a column with fewer values."
            )
