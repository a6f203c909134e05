"""The descriptions that back one bucket."""

import math
from collections.abc import Mapping

from textual.content import Content

from llmobs_tui.engine.domain.buckets import Description
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.results.census import BucketRow
from llmobs_tui.engine.results.versions import CaseView, census_scores
from llmobs_tui.tui.text.content import KEY, MUTED, WARN, fit, joined, line, stacked
from llmobs_tui.tui.text.panel import act, entitle
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.buckets import BucketList, CensusEditor
from llmobs_tui.tui.widgets.cases import CaseList

_SAMPLE = 50  # rows that are looked at to size the columns


class DescriptionList(CaseList):
    HELP = """What the describer saw in each case of the bucket, written before any bucket had a
    name. Open one to check it against the input and the output. ⚑ marks a case whose reference you
    called wrong."""
    BINDINGS = [
        key("m", "regroup('move')", "move", "Move the marked cases, or this one, to a bucket."),
        key("s", "regroup('split')", "split", "Make a bucket of the marked cases, or of this one."),
        key("space", "mark", "mark", "Mark this case, to move or split several at once."),
        key("u", "edit('undo')", "undo", "Undo your last edit of the census.", show=False),
        key("U", "edit('redo')", "redo", "Bring back the edit that you last undid.", show=False),
    ]

    def __init__(self, session: RunSession, buckets: BucketList) -> None:
        super().__init__(session)
        self._buckets = buckets
        self._bucket: BucketRow | None = None
        self._described: Mapping[str, Description] = {}
        self._flagged: frozenset[str] = frozenset()
        self._marked: set[str] = set()
        self._uninspected: tuple[object, list[str]] = (None, [])
        self._census_pass = 0
        self._id_width = 0

    def sync(self) -> None:
        census, bucket = self._buckets.census, self._buckets.current
        if census is None or bucket is None:
            self.show([], "A bucket's descriptions show here.")
            entitle(self, "Descriptions")
            return
        opened = self.session.state.censuses[-1 - self._buckets.steps_back].opened
        self.version, self._census_pass = census_scores(self.session.state, opened), opened.rep
        if self._bucket is None or self._buckets.identity(self._bucket) != self._buckets.identity(
            bucket
        ):
            self._marked, self.rows, self.cursor = set(), (), 0
            self.scroll_home(animate=False, immediate=True)
        cases = bucket.members
        if bucket.kind == "uninspected":
            if self._uninspected[0] != (now := (id(opened), len(census.descriptions))):
                self._uninspected = now, [c for c in opened.failing if c not in census.descriptions]
            cases = self._uninspected[1]
        described = {c: d for c in bucket.members if (d := census.descriptions.get(c))}
        was = self._bucket, self._described, self._flagged
        self._bucket, self._described, self._flagged = bucket, described, census.wrong_references
        self.heading_height = 1 if bucket.definition else 0
        is_emptied = bucket.kind == "bucket" and not bucket.count
        why = "No case is left in it." if is_emptied else "These cases are not listed."
        self.show(cases, stacked([line(bucket.definition, "italic $foreground"), why], gap=1))
        if was != (bucket, described, self._flagged):
            self.redraw()
        self._entitle(bucket)

    def subject_of(self, case: str) -> CaseView:
        return CaseView(self.session.view, case, self.version, self._census_pass)

    def redraw(self) -> None:
        sample = self.rows[:_SAMPLE]
        # The descriptions are what is read here, so ids get a sixth of the width at most.
        most = max(self.content_size.width // 6, 5) if self._described else 24
        self._id_width = min(most, max(map(len, sample), default=0)) + 2
        lengths = sorted(len(self._described[c].text) for c in sample if c in self._described)
        typical = lengths[len(lengths) * 9 // 10] if lengths else 1
        room = max(self.content_size.width - 3 - self._id_width, 8)
        self.row_height = max(
            1, min(math.ceil(typical * 1.08 / room), 4, self.app.size.height // 5)
        )
        super().redraw()

    def on_resize(self) -> None:
        """The title is cut to fit, and a panel has no width before its first layout."""
        if self._bucket and self._buckets.current:
            self._entitle(self._bucket)

    def heading(self, width: int) -> Content:
        return fit(line(self._bucket.definition if self._bucket else "", "italic"), width)

    def draw(self, row: str, width: int) -> Content:
        description, room = self._described.get(row), max(width - self._id_width, 2)
        text = line(description.text) if description else line("not described", MUTED)
        if row in self._flagged:
            text = Content.styled("⚑ ", WARN) + text
        if row in self._marked:
            text = Content.styled("◆ ", KEY) + text.stylize("bold")
        lines = text.wrap(room)
        if len(lines) > self.row_height:
            rest = Content(" ").join(each.rstrip() for each in lines[self.row_height - 1 :])
            lines = [*lines[: self.row_height - 1], rest]
        # Ids mostly differ at their ends.
        short = (
            row if len(row) <= self._id_width - 2 else f"…{row[len(row) + 3 - self._id_width :]}"
        )
        name = fit(line(short, "$primary"), self._id_width - 2) + "  "
        return name + Content("\n" + " " * self._id_width).join(each.rstrip() for each in lines)

    def copy_text(self, row: str) -> str:
        return f"{row}: {self._described[row].text}" if row in self._described else row

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "edit":
            return self._buckets.check_action(action, parameters)
        if action in ("regroup", "mark"):
            is_bucket = self._bucket is not None and self._bucket.kind == "bucket"
            return is_bucket and self._buckets.is_editable and self.current is not None
        return super().check_action(action, parameters)

    def action_mark(self) -> None:
        if self.current is not None and self._bucket:
            self._marked ^= {self.current}
            self.action_step(1)
            self.redraw()
            self._entitle(self._bucket)

    def action_regroup(self, name: str) -> None:
        if (census := self._buckets.census) and self._bucket and self.current is not None:
            editor = CensusEditor(self, self.session, census, self._bucket.key)
            cases = [case for case in self.rows if case in self._marked] or [self.current]
            act(self, getattr(editor, name)(cases))

    def action_edit(self, name: str) -> None:
        self._buckets.action_edit(name)

    def _entitle(self, bucket: BucketRow) -> None:
        if bucket.kind != "bucket":
            entitle(self, f"{bucket.count:,} {bucket.tag}")
            return
        count = bucket.count_in_words
        if len(bucket.tag) + len(count) + 7 > self.size.width:
            count = count.removesuffix(" inspected")
        name = line(bucket.tag).truncate(max(self.size.width - len(count) - 7, 8), ellipsis=True)
        self._marked &= set(bucket.members)
        listed = "" if len(bucket.members) == bucket.count else f"{len(bucket.members):,} listed"
        marked = f"{len(self._marked):,} marked" if self._marked else ""
        entitle(self, joined([name, count]), joined([listed, marked]))
