"""The descriptions that back one bucket."""

import math
from collections.abc import Mapping

from textual.content import Content

from llmobs_tui.engine.core.buckets import Description
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.cases import CaseView
from llmobs_tui.engine.reports.census import BucketRow
from llmobs_tui.engine.reports.versions import census_scores
from llmobs_tui.tui.text.content import MUTED, WARN, fit, joined, line, stacked, wrapped
from llmobs_tui.tui.text.panel import act, entitle, load
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.buckets import BucketList, CensusEditor
from llmobs_tui.tui.widgets.cases import CaseList
from llmobs_tui.tui.widgets.evidence import input_line

_SAMPLE = 50  # rows that are looked at to size the columns


class DescriptionList(CaseList):
    HELP = """What the describer saw in each case of the bucket, written before any bucket had a
    name, or what a person observed, after their name. Enter lands on the message that it cites.
    ✓ and ✗ are labels, and ≠ one that goes against the score. ⚑ marks a case whose reference you
    called wrong, and ⚐ one whose reference the describer suspects."""
    BINDINGS = [
        key("M", "regroup('move')", "move", "Move the chosen cases, or this one, to a bucket."),
        key("plus", "regroup('split')", "split", "Make a bucket of the chosen cases, or this one."),
    ]
    opens_side_by_side = False  # a description is of one output

    def __init__(self, session: RunSession, buckets: BucketList) -> None:
        super().__init__(session)
        self._buckets = buckets
        self._bucket: BucketRow | None = None
        self._described: Mapping[str, Description] = {}
        self._flagged: frozenset[str] = frozenset()
        self._cases: Mapping[str, Case] = {}
        self._about: list[Content] = []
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
            self.chosen, self.rows, self.cursor = set(), (), 0
            self.scroll_home(animate=False, immediate=True)
        cases = bucket.members
        if bucket.kind == "uninspected":
            if self._uninspected[0] != (now := (id(opened), len(census.descriptions))):
                self._uninspected = now, [c for c in opened.failing if c not in census.descriptions]
            cases = self._uninspected[1]
        described = {c: d for c in bucket.members if (d := census.descriptions.get(c))}
        was = self._bucket, self._described, self._flagged
        self._bucket, self._described, self._flagged = bucket, described, census.wrong_references
        about = [line(bucket.blame_in_words, WARN)]
        if self._buckets.is_editable:
            about.append(line(self.session.labels.share_in_words(bucket.key)))
        was_about, self._about = self._about, [each for each in about if each]
        is_emptied = bucket.kind == "bucket" and not bucket.count
        why = "No case is left in it." if is_emptied else "These cases are not listed."
        self.show(cases, stacked([line(bucket.definition, "italic $foreground"), why], gap=1))
        if was != (bucket, described, self._flagged) or was_about != self._about:
            self.redraw()
            if len(described) < len(cases):
                load(self, self._read_cases)
        self.follow_labels()
        self._entitle(bucket)

    def subject_of(self, case: str) -> CaseView:
        return CaseView(self.session.view, case, self.version, self._census_pass)

    def redraw(self) -> None:
        sample = self.rows[:_SAMPLE]
        # The descriptions are what is read here, so ids get a sixth of the width at most.
        most = max(self.content_size.width // 6, 5) if self._described else 24
        self._id_width = min(most, max(map(len, sample), default=0)) + 2
        lengths = sorted(self._told(c).cell_length for c in sample if c in self._described)
        typical = lengths[len(lengths) * 9 // 10] if lengths else 1
        room = max(self.content_size.width - 3 - self._id_width, 8)
        self.row_height = max(
            1, min(math.ceil(typical * 1.08 / room), 4, self.app.size.height // 5)
        )
        self.heading_height = len(self._heading_rows(self.content_size.width - 3))
        super().redraw()

    def on_resize(self) -> None:
        """The title is cut to fit, and a panel has no width before its first layout."""
        if self._bucket and self._buckets.current:
            self._entitle(self._bucket)

    def heading(self, width: int) -> Content:
        return Content("\n ").join(self._heading_rows(self.content_size.width - 3))

    def _heading_rows(self, width: int) -> list[Content]:
        """The definition is cut, but never a figure from its interval."""
        definition = line(self._bucket.definition if self._bucket else "", "italic")
        about = [row for each in self._about for row in wrapped(each, max(width, 20))]
        return [fit(definition, width), *about] if definition else about

    def draw(self, row: str, width: int) -> Content:
        description, room = self._described.get(row), max(width - self._id_width, 2)
        text = self._told(row)
        if row in self._flagged:
            text = Content.styled("⚑ ", WARN) + text
        elif description and description.reference_doubt:
            text = Content.styled("⚐ ", WARN) + text
        if (marks := self.marks_of(row)).plain.strip():
            text = Content.assemble(marks.rstrip(), " ", text)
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
        if action == "regroup":
            is_bucket = self._bucket is not None and self._bucket.kind == "bucket"
            return is_bucket and self._buckets.is_editable and self.current is not None
        return super().check_action(action, parameters)

    def action_choose_row(self) -> None:
        super().action_choose_row()
        if self._bucket:
            self._entitle(self._bucket)

    def action_regroup(self, name: str) -> None:
        if (census := self._buckets.census) and self._bucket and self.current is not None:
            editor = CensusEditor(self, self.session, census, self._bucket.key)
            act(self, getattr(editor, name)(self.chosen_or_current))

    def _told(self, row: str) -> Content:
        if (description := self._described.get(row)) is None:
            case = self._cases.get(row)
            return input_line(case).stylize_before(MUTED) if case else line("not described", MUTED)
        if description.is_observation:
            return line(f"{description.author}:", "bold $accent") + " " + line(description.text)
        return line(description.text)

    async def _read_cases(self) -> None:
        self._cases = await self.session.cases()
        self.redraw()

    def _entitle(self, bucket: BucketRow) -> None:
        if bucket.kind != "bucket":
            entitle(self, f"{bucket.count:,} {bucket.tag}")
            return
        count = bucket.count_in_words
        if len(bucket.tag) + len(count) + 7 > self.size.width:
            count = count.removesuffix(" inspected")
        name = line(bucket.tag).truncate(max(self.size.width - len(count) - 7, 8), ellipsis=True)
        self.chosen &= set(bucket.members)
        listed = "" if len(bucket.members) == bucket.count else f"{len(bucket.members):,} listed"
        chosen = f"{len(self.chosen):,} chosen" if self.chosen else ""
        entitle(self, joined([name, count]), joined([listed, chosen]))
