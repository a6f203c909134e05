"""The census: buckets with their counts across versions, and the keys that correct it."""

from dataclasses import dataclass, field
from typing import Literal

from textual.content import Content

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.buckets import Census, in_force
from llmobs_tui.tui.text.content import GOOD, MUTED, WARN, bar, fit, joined, line
from llmobs_tui.tui.text.panel import act, entitle
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets import census_actions
from llmobs_tui.tui.widgets.session import RunSession

_EDITS = ("rename", "merge", "target", "describe_again")


@dataclass(frozen=True)
class BucketRow:
    kind: Literal["bucket", "loose", "uninspected"]
    key: str
    tag: str
    count: int
    out_of: int | None = None  # the sample that `count` is from; None when it is a total
    definition: str = ""
    members: list[str] = field(default_factory=list)
    history: tuple[int | None, ...] = ()
    aim: str = ""


class BucketList(RowList[BucketRow]):
    HELP = """A model describes each failing case without seeing any category, and only then groups
    the descriptions into buckets. A count covers the inspected cases alone: 6/15 means 6 of a
    sample of 15. The numbers after it are the bucket's count in the baseline and after each kept
    change. ◎ marks the bucket that this iteration aims at, and ◉ the one you chose for the next."""
    BINDINGS = [
        key("d", "edit('describe_more')", "describe more", "Describe more of the other failures."),
        key("t", "edit('target')", "target", "Aim the next change at this bucket."),
        key("r", "edit('rename')", "rename", "Give this bucket another name."),
        key("m", "edit('merge')", "merge", "Fold this bucket into another."),
        key("u", "edit('undo')", "undo", "Undo your last edit of the census."),
        key("o", "original", "original", "Switch between the model's grouping and yours."),
        key(
            "D",
            "edit('describe_again')",
            "describe again",
            "Describe this bucket's cases again, with the notes as they are now.",
            show=False,
        ),
        key(
            "ctrl+r",
            "edit('regroup')",
            "group again",
            "Group the descriptions afresh, without describing again.",
            show=False,
        ),
        key("left_square_bracket", "turn(-1)", "earlier", "Show the census of the version before."),
        key("right_square_bracket", "turn(1)", "later", "Show the census of the next version."),
    ]

    def __init__(self, session: RunSession) -> None:
        super().__init__()
        self.session = session
        self.census: Census | None = None
        self.steps_back = 0
        self.shows_original = False

    @property
    def is_editable(self) -> bool:
        return self.census is not None and not self.shows_original and not self.steps_back

    def sync(self) -> None:
        view, count = self.session.view, len(self.session.state.censuses) - self.steps_back
        known = (view.census(index, edited=not self.shows_original) for index in range(count))
        censuses = [census for census in known if census]
        self.census = censuses[-1] if censuses else None
        had_buckets = any(row.kind == "bucket" for row in self.rows)
        was_at_top = self.cursor == 0
        self.show(self._rows(censuses) if censuses else [], self._why_empty())
        if was_at_top and not had_buckets:
            # "Not inspected" comes first in time, and would take the cursor down with it.
            self.move_to(0)
        census = self.census
        coverage = line(census.coverage, WARN if census.is_sample else "") if census else None
        entitle(self, joined(["Census", coverage]), self._subtitle())

    def identity(self, row: BucketRow) -> tuple[str, str]:
        return row.kind, row.key

    def copy_text(self, row: BucketRow) -> str:
        return f"{row.tag}: {count_in_words(row)}. {row.definition}".strip()

    def draw(self, row: BucketRow, width: int) -> Content:
        if row.kind != "bucket":
            return Content.styled(f"{row.count:,} {row.tag}", f"italic {MUTED}")
        buckets = [each for each in self.rows if each.kind == "bucket"]
        most = 5 if width >= 56 else 2
        count_width = max(len(_count(each)) for each in buckets)
        history_width = max(_history(each, most).cell_length for each in buckets)
        room = width - count_width - (history_width and history_width + 2) - 2
        longest = max(len(each.tag) for each in buckets) + 2
        bar_width = max(3, min(24, room - longest))
        name = line(row.tag, "" if row.count else f"strike {MUTED}")
        name = name.truncate(room - bar_width - 2 * bool(row.aim), ellipsis=True)
        return Content.assemble(
            fit(
                name + Content.styled(f" {row.aim}", "$accent") if row.aim else name,
                room - bar_width,
            ),
            " ",
            bar(row.count / (buckets[0].count or 1), bar_width, "$secondary"),
            (f" {_count(row):>{count_width}}", "bold" if row.count else MUTED),
            "  ",
            _history(row, most),
        ).rstrip()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        session, row = self.session, self.current
        if action == "turn":
            return len(session.state.censuses) > 1
        if action == "original":
            return self.shows_original or bool(in_force(session.entries.edits))
        if action != "edit":
            return True
        if not self.is_editable or self.census is None:
            return False
        allowed = {
            "undo": bool(in_force(session.entries.edits)),
            "describe_more": self.census.is_sample,
            "target": session.state.created.kind != "census" and session.state.final is None,
        }.get(str(parameters[0]), True)
        return allowed and (parameters[0] not in _EDITS or bool(row and row.kind == "bucket"))

    def action_edit(self, name: str) -> None:
        if self.census:
            bucket_key = self.current.key if self.current else ""
            editor = census_actions.CensusEditor(self, self.session, self.census, bucket_key)
            act(self, getattr(editor, name)())

    def action_original(self) -> None:
        self.shows_original = not self.shows_original
        self._turned()

    def action_turn(self, step: int) -> None:
        self.steps_back = max(0, min(self.steps_back - step, len(self.session.state.censuses) - 1))
        self._turned()

    def _turned(self) -> None:
        self.sync()
        self.refresh_bindings()
        self.post_message(self.Highlighted(self))

    def _rows(self, censuses: list[Census]) -> list[BucketRow]:
        census, aims = censuses[-1], self._aims()
        counts = [{bucket.key: bucket.count for bucket in each.buckets} for each in censuses]
        out_of = census.described if census.is_sample else None
        rows = [
            BucketRow(
                "bucket",
                bucket.key,
                bucket.tag,
                bucket.count,
                out_of,
                bucket.definition,
                bucket.members,
                tuple(each.get(bucket.key) for each in counts),
                aims.get(bucket.key, ""),
            )
            for bucket in census.buckets
        ]
        grouped = {case for bucket in census.buckets for case in bucket.members}
        if loose := [case for case in census.descriptions if case not in grouped]:
            rows.append(
                BucketRow("loose", "", "described, in no bucket", len(loose), members=loose)
            )
        if rest := (census.failing_total or 0) - (census.described or 0):
            rows.append(BucketRow("uninspected", "", "not inspected", rest))
        return [row for row in rows if row.kind == "bucket" or row.count > 0]

    def _aims(self) -> dict[str | None, str]:
        state = self.session.state
        if self.steps_back or state.final or state.stop_reason:
            return {}
        started = state.started.get(state.iteration)
        is_open = started and not any(row.iteration == state.iteration for row in state.rows)
        aims = {started.target_key: "◎"} if started and is_open else {}
        seen = started.edits_seen if started else 0
        edits = in_force(self.session.entries.edits)
        chosen = [edit.bucket for edit in edits if edit.action == "target" and edit.number > seen]
        return aims | dict.fromkeys(chosen[-1:], "◉")

    def _subtitle(self) -> Content:
        if self.census is None:
            return Content()
        if self.session.has_census_work:
            return Content.styled("◌ your request is waiting", WARN)
        version = f"iteration {self.census.iteration}" if self.census.iteration else "baseline"
        edits = len(in_force(self.session.entries.edits))
        return joined(
            [
                line(version, WARN if self.steps_back else "") if self.session.state.rows else "",
                line("model's original", WARN) if self.shows_original else "edited" * bool(edits),
            ]
        )

    def _why_empty(self) -> str:
        if self.census is not None:
            return "No case fails." if self.census.failing_total == 0 else "No buckets recorded."
        if self.session.activity in ("starting", "running", "paused"):
            return "Failures are described once the baseline is scored."
        return "This run has no census."


def count_in_words(row: BucketRow) -> str:
    if row.out_of is not None:
        return f"{row.count:,} of {row.out_of:,} inspected"
    return counted(row.count, "case")


def _count(row: BucketRow) -> str:
    return f"{row.count:,}" if row.out_of is None else f"{row.count:,}/{row.out_of:,}"


def _history(row: BucketRow, most: int) -> Content:
    if len(row.history) < 2:
        return Content()
    # The baseline's count always stays, as the one to compare with.
    counts = [row.history[0], *row.history[1:][1 - most :]]
    text = "→".join("new" if count is None else f"{count:,}" for count in counts)
    if most > 2 and len(row.history) > most:
        text = text.replace("→", "…", 1)
    return Content.styled(text, GOOD if row.count < (counts[0] or 0) else MUTED)
