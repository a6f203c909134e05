"""The census: its buckets, the descriptions behind each, and the keys that correct it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from textual.content import Content
from textual.widget import Widget

from llmobs_tui.engine.core.buckets import LONGEST_DEFINITION, Bucket, Census, Description, Edit
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import Request
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.cases import CaseView
from llmobs_tui.engine.reports.census import BucketRow, bucket_rows, other_rows, targets_of
from llmobs_tui.engine.reports.iterations import census_scores, version_name
from llmobs_tui.engine.review.exports import draft_rubric, rubric_path
from llmobs_tui.tui.dialogs.common import Ask, Choose, Confirm, Dialog
from llmobs_tui.tui.text.content import (
    GOOD,
    MUTED,
    WARN,
    bar,
    fit,
    joined,
    line,
    plain,
    stacked,
    wrapped,
)
from llmobs_tui.tui.text.panel import act, key, load, set_title, toast
from llmobs_tui.tui.text.printable import printable
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.case_pane import input_line
from llmobs_tui.tui.widgets.cases import CaseList, ask_path, write_as_cases

_SAMPLE = 50  # rows that are looked at to size the columns
_OF_A_MODEL = ("describe_more", "describe_again", "regroup", "use_labels")  # need the run's folder
_OF_A_BUCKET = (
    "rename",
    "define",
    "merge",
    "target",
    "blame",
    "describe_again",
    "write_cases",
    "draft_rubric",
)


class BucketList(RowList[BucketRow]):
    HELP = """A model describes each failing case without seeing any category, and only then groups
    the descriptions into buckets. A count covers the inspected cases alone: 6/15 means 6 of a
    sample of 15. 9→6 is its count in the baseline and after each kept change, and ? one that is not
    known. ◎ marks the bucket that this iteration aims at, and ◉ the one you chose for the next.
    ⊘ marks one that is not the app's fault, and so is no target."""
    BINDINGS = [
        key(
            "L", "edit('use_labels')", "use labels", "Bring new labels in, which may call a model."
        ),
        key("d", "edit('describe_more')", "describe more", "Describe more of the other failures."),
        key("t", "edit('target')", "target", "Aim the next change at this bucket."),
        key("r", "edit('rename')", "rename", "Give this bucket another name."),
        key("m", "edit('merge')", "merge", "Fold this bucket into another."),
        key("u", "edit('undo')", "undo", "Take back your last label or edit."),
        key("U", "edit('redo')", "redo", "Bring back what you last undid."),
        key(
            "w", "edit('write_cases')", "write cases", "Write its conversations to a file of cases."
        ),
        key("J", "edit('draft_rubric')", "judge", "Draft a yes-or-no rubric for this failure."),
        key(
            "equals_sign",
            "edit('define')",
            "define",
            "Edit what this bucket stands for.",
            show=False,
        ),
        key(
            "X",
            "edit('blame')",
            "not the app's fault",
            "Mark this bucket as not the app's fault, or take the mark off.",
            show=False,
        ),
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
        self.censuses: list[Census] = []  # up to the one on show
        self.steps_back = 0
        self.shows_original = False
        self._aims: dict[str | None, str] = {}

    @property
    def census(self) -> Census | None:
        return self.censuses[-1] if self.censuses else None

    @property
    def is_editable(self) -> bool:
        return self.census is not None and not self.shows_original and not self.steps_back

    def sync(self) -> None:
        view, count = self.session.view, len(self.session.state.censuses) - self.steps_back
        known = (view.census(index, edited=not self.shows_original) for index in range(count))
        censuses = self.censuses = [census for census in known if census]
        had_buckets = any(row.kind == "bucket" for row in self.rows)
        was_at_top = self.cursor == 0
        rows = [*bucket_rows(censuses), *other_rows(censuses[-1])] if censuses else []
        self.show(rows, self._why_empty())
        aims = {} if self.steps_back else dict(zip(targets_of(view), "◎◉", strict=True))
        if aims != self._aims:
            self._aims = aims
            self.redraw()
        if was_at_top and not had_buckets:
            # "Not inspected" comes first in time, and would take the cursor down with it.
            self.move_to(0)
        census = self.census
        coverage = line(census.headline, WARN if census.is_sample else "") if census else None
        set_title(self, joined(["Census", coverage]), self._subtitle())

    def identity(self, row: BucketRow) -> tuple[str, str]:
        return row.kind, row.key

    def copy_text(self, row: BucketRow) -> str:
        return f"{row.tag}: {row.count_text}. {row.definition}".strip()

    def draw(self, row: BucketRow, width: int) -> Content:
        if row.kind != "bucket":
            return Content.styled(f"{row.count:,} {row.tag}", f"italic {MUTED}")
        buckets = [each for each in self.rows if each.kind == "bucket"]
        most = 2 if width < 56 else 5 if row.are_totals else 3
        count_width = max(_counts(each, most).cell_length for each in buckets)
        room = width - count_width - 2
        longest = max(len(each.tag) for each in buckets) + 2
        # The names come before the bars.
        bar_width = min(24, room - longest) if room - longest >= 3 else 0
        is_whole = self.censuses[-1].is_whole
        name = line(row.tag, "" if row.count else f"strike {MUTED}" if is_whole else MUTED)
        if row.not_apps_fault:
            name = ("⊘ " + name).stylize_before(MUTED)
        if aim := self._aims.get(row.key):
            name = name.truncate(room - bar_width - 2, ellipsis=True)
            name += Content.styled(f" {aim}", "$accent")
        counts = _counts(row, most)
        return Content.assemble(
            fit(name, room - bar_width),
            " ",
            bar(
                row.weight / (buckets[0].weight or 1),
                bar_width,
                MUTED if row.not_apps_fault else "$secondary",
            )
            if bar_width
            else "",
            counts.pad_left(count_width + 1 - counts.cell_length),
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        session, row = self.session, self.current
        if action == "turn":
            return len(session.state.censuses) > 1
        if action == "original":
            return self.shows_original or session.is_edited
        if action != "edit":
            return super().check_action(action, parameters)
        if parameters[0] in _OF_A_MODEL and not session.state.is_ours:
            return False
        if not self.is_editable or self.census is None:
            return False
        # The reviewer of a copy may choose a target for the run's owner.
        has_next_change = (
            session.state.searches or not session.state.is_ours
        ) and session.state.final is None
        allowed = {
            "undo": session.can_undo,
            "redo": session.can_redo,
            "describe_more": self.census.is_sample,
            "use_labels": session.labels.news_for_census() > 0 and not session.has_census_work,
            "target": has_next_change,
            "write_cases": session.has_conversations,
        }.get(str(parameters[0]), True)
        return allowed and (parameters[0] not in _OF_A_BUCKET or bool(row and row.kind == "bucket"))

    def action_edit(self, name: str) -> None:
        if self.census:
            bucket_key = self.current.key if self.current else ""
            editor = CensusEditor(self, self.session, self.census, bucket_key)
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

    def _subtitle(self) -> Content:
        if self.census is None:
            return Content()
        if self.session.has_census_work:
            return Content.styled("◌ your request is waiting", WARN)
        state = self.session.state
        if not self.steps_back and (news := self.session.labels.news_for_census()):
            return Content.styled(f"L takes in {counted(news, 'new label')}", WARN)
        version = version_name(state, self.census.iteration)
        edited = "edited" if self.session.is_edited else ""
        is_named = state.rows or state.has_scorecard
        return joined(
            [
                line(version, WARN if self.steps_back else "") if is_named else "",
                line("model's original", WARN) if self.shows_original else edited,
            ]
        )

    def _why_empty(self) -> str:
        if self.census is not None:
            return "No case fails." if self.census.failing_total == 0 else "No buckets recorded."
        if self.session.activity in ("starting", "running", "paused"):
            scored = "baseline is" if self.session.state.searches else "cases are"
            verb = "counted" if self.session.state.has_scorecard else "described"
            return f"Failures are {verb} once the {scored} scored."
        return f"This {self.session.job.noun} has no census."


def _none_in(census: Census) -> str:
    if census.is_whole or census.grouped is None or census.failing_total is None:
        return "None left."
    failures = counted(census.failing_total, "failure")
    return f"None so far, with {census.grouped:,} of {failures} in buckets."


def _counts(row: BucketRow, most: int) -> Content:
    """The earlier ones, and last the present one."""
    if len(row.history) < 2:
        count = f"{row.count:,}" if row.out_of is None else f"{row.count:,}/{row.out_of:,}"
        return Content.styled(count, "bold" if row.count else MUTED)
    # The baseline's count always stays, as the one to compare with.
    text = "→".join([row.steps[0], *row.steps[1:][1 - most : -1], ""])
    if most > 2 and len(row.history) > most:
        text = text.replace("→", "…", 1)
    has_shrunk = row.count < (row.history[0] or 0) and row.are_totals
    return Content.assemble(
        (text, MUTED), (row.steps[-1], f"bold {GOOD}" if has_shrunk else "bold")
    )


class _NextStep(Dialog[None]):
    HINTS = [("esc", "close")]


class _Definition(Ask):
    LONGEST = LONGEST_DEFINITION


@dataclass
class CensusEditor:
    """A person's corrections, each as the questions it takes and the entry it adds."""

    widget: Widget
    session: RunSession
    census: Census
    bucket_key: str

    @property
    def _bucket(self) -> Bucket:
        return next(bucket for bucket in self.census.buckets if bucket.key == self.bucket_key)

    async def rename(self) -> None:
        bucket = self._bucket
        tag = await self._ask_name("Rename bucket", line(bucket.definition, MUTED), bucket.tag)
        if tag and tag != bucket.tag:
            self.session.add(Edit(action="rename", bucket=bucket.key, tag=tag))

    async def define(self) -> None:
        bucket = self._bucket
        about = line(bucket.definition, MUTED) + "\nLater failures are sorted by what you write."
        old = printable(bucket.definition, one_line=True)
        text = await self.widget.app.push_screen_wait(_Definition("Define bucket", about, old))
        if text and text != old:
            self.session.add(Edit(action="define", bucket=bucket.key, text=text))

    async def blame(self) -> None:
        bucket = self._bucket
        if bucket.not_apps_fault:
            self.session.add(Edit(action="apps_fault", bucket=bucket.key))
            toast(self.widget, f"{bucket.tag} is the app's fault again.")
        else:
            self.session.add(Edit(action="not_apps_fault", bucket=bucket.key))
            toast(self.widget, f"{bucket.tag} is not the app's fault, and no change aims at it.")

    async def write_cases(self) -> None:
        view = self.session.view
        opened = view.state.censuses[-1].opened
        version = census_scores(view.state, opened)
        subjects = [CaseView(view, case, version, opened.rep) for case in self._bucket.members]
        await write_as_cases(self.widget, self.session, subjects)

    async def draft_rubric(self) -> None:
        bucket = self._bucket
        about = "A yes-or-no rubric for this one failure, from its definition and examples, goes to"
        offered = rubric_path(bucket, Path.cwd())
        if path := await ask_path(self.widget, "Draft a judge", about, offered):
            draft = draft_rubric(self.session.view, bucket.key, path)
            await self.widget.app.push_screen(_NextStep("The rubric is drafted", plain(str(draft))))

    async def use_labels(self) -> None:
        self.session.ask_census(Request(action="use_labels"))

    async def merge(self) -> None:
        if into := await self._choose_other("Merge", f"Fold {self._bucket.tag} into:"):
            self.session.add(Edit(action="merge", bucket=self.bucket_key, into=into))

    async def move(self, cases: Sequence[str]) -> None:
        if into := await self._choose_other("Move", f"Move {counted(len(cases), 'case')} to:"):
            self.session.add(Edit(action="move", cases=list(cases), into=into))

    async def split(self, cases: Sequence[str]) -> None:
        about = line(
            f"Name the new bucket for {counted(len(cases), 'case')} of {self._bucket.tag}."
        )
        if tag := await self._ask_name("Split bucket", about, ""):
            self.session.add(
                Edit(action="split", bucket=self.bucket_key, cases=list(cases), tag=tag)
            )

    async def target(self) -> None:
        if not self._bucket.count:
            raise InputError(f"No case of {self._bucket.tag} fails any more.")
        if self._bucket.not_apps_fault:
            raise InputError(f"{self._bucket.tag} is marked as not the app's fault. X unmarks it.")
        self.session.add(Edit(action="target", bucket=self.bucket_key))
        toast(self.widget, f"The next change aims at {self._bucket.tag}.")

    async def undo(self) -> None:
        toast(self.widget, self.session.undo().words)

    async def redo(self) -> None:
        toast(self.widget, self.session.redo().words)

    async def describe_more(self) -> None:
        self.session.describe_more()

    async def describe_again(self) -> None:
        self.session.ask_census(Request(action="describe_again", cases=self._bucket.members))

    async def regroup(self) -> None:
        question = (
            "The descriptions stay, and the model groups them afresh. Your renames, merges, "
            "splits and moves stay on record, but no longer apply."
        )
        confirm = Confirm("Group again?", question, "Group again")
        if await self.widget.app.push_screen_wait(confirm):
            self.session.ask_census(Request(action="regroup"))

    async def _ask_name(self, title: str, about: Content, old: str) -> str | None:
        tag = await self.widget.app.push_screen_wait(
            Ask(title, about, printable(old, one_line=True))
        )
        if tag != old and any(bucket.tag == tag for bucket in self.census.buckets):
            raise InputError(f"There is a bucket named {tag}. Merge or move into it instead.")
        return tag

    async def _choose_other(self, title: str, question: str) -> str | None:
        others = [bucket for bucket in self.census.buckets if bucket.key != self.bucket_key]
        if not others:
            raise InputError("There is no other bucket.")
        options = [line(b.tag) + "  " + line(b.definition, MUTED) for b in others]
        index = await self.widget.app.push_screen_wait(Choose(title, line(question), options))
        return None if index is None else others[index].key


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
            self.show([])
            set_title(self, "Descriptions")
            return
        censuses, members = self._buckets.censuses, bucket.members
        # A bucket that is empty by now shows what it last held.
        first, latest = len(censuses) - len(bucket.history), census
        held = [place for place, count in enumerate(bucket.history, first) if count]
        place = held[-1] if held and not bucket.count else len(censuses) - 1
        if (earlier := censuses[place]) is not census:
            census = earlier
            members = next(each.members for each in census.buckets if each.key == bucket.key)
        opened = self.session.state.censuses[place].opened
        self.version, self._census_pass = census_scores(self.session.state, opened), opened.rep
        if self._bucket is None or self._buckets.identity(self._bucket) != self._buckets.identity(
            bucket
        ):
            self.chosen, self.rows, self.cursor = set(), (), 0
            self.scroll_home(animate=False, immediate=True)
        cases = members
        if bucket.kind == "uninspected":
            if self._uninspected[0] != (now := (id(opened), len(census.descriptions))):
                self._uninspected = now, [c for c in opened.failing if c not in census.descriptions]
            cases = self._uninspected[1]
        described = {c: d for c in members if (d := census.descriptions.get(c))}
        was = self._bucket, self._described, self._flagged
        self._bucket, self._described, self._flagged = bucket, described, census.wrong_references
        about = [line(bucket.blame, WARN)]
        if members and not bucket.count:
            then = version_name(self.session.state, census.iteration).lower()
            had = f"It had {len(members):,} at {then}:"
            about.append(line(f"{_none_in(latest)} {had}", GOOD if latest.is_whole else WARN))
        elif self._buckets.is_editable:
            about.append(line(self.session.labels.bucket_share(bucket.key)))
        was_about, self._about = self._about, [each for each in about if each]
        is_emptied = bucket.kind == "bucket" and not bucket.count
        why = _none_in(latest) if is_emptied else "These cases are not listed."
        self.show(cases, stacked([line(bucket.definition, "italic $foreground"), why], gap=1))
        if was != (bucket, described, self._flagged) or was_about != self._about:
            self.redraw()
            if len(described) < len(cases):
                load(self, self._read_cases)
        self.follow_labels()
        self._update_title(bucket)

    def subject_of(self, case: str) -> CaseView:
        return CaseView(self.session.view, case, self.version, self._census_pass)

    def redraw(self) -> None:
        sample = self.rows[:_SAMPLE]
        # The descriptions are what is read here, so ids get a sixth of the width at most.
        most = max(self.content_size.width // 6, 5) if self._described else 24
        self._id_width = min(most, max(map(len, sample), default=0)) + 2
        lengths = sorted(self._text_of(c).cell_length for c in sample if c in self._described)
        typical = lengths[len(lengths) * 9 // 10] if lengths else 1
        room = max(self.content_size.width - 3 - self._id_width, 8)
        needed = 1 if typical <= room else math.ceil(typical * 1.08 / room)  # words wrap early
        self.row_height = max(1, min(needed, 4, self.app.size.height // 5))
        self.heading_height = len(self._heading_rows(self.content_size.width - 3))
        super().redraw()

    def on_resize(self) -> None:
        """The title is cut to fit, and a panel has no width before its first layout."""
        if self._bucket and self._buckets.current:
            self._update_title(self._bucket)

    def heading(self, width: int) -> Content:
        return Content("\n ").join(self._heading_rows(self.content_size.width - 3))

    def _heading_rows(self, width: int) -> list[Content]:
        """The definition is cut, but never a figure from its interval."""
        definition = line(self._bucket.definition if self._bucket else "", "italic")
        about = [row for each in self._about for row in wrapped(each, max(width, 20))]
        return [fit(definition, width), *about] if definition else about

    def draw(self, row: str, width: int) -> Content:
        description, room = self._described.get(row), max(width - self._id_width, 2)
        text = self._text_of(row)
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
            is_bucket = bool(self._bucket and self._bucket.kind == "bucket" and self._bucket.count)
            return is_bucket and self._buckets.is_editable and self.current is not None
        return super().check_action(action, parameters)

    def action_choose_row(self) -> None:
        super().action_choose_row()
        if self._bucket:
            self._update_title(self._bucket)

    def action_regroup(self, name: str) -> None:
        if (census := self._buckets.census) and self._bucket and self.current is not None:
            editor = CensusEditor(self, self.session, census, self._bucket.key)
            act(self, getattr(editor, name)(self.chosen_or_current))

    def _text_of(self, row: str) -> Content:
        if (description := self._described.get(row)) is None:
            case = self._cases.get(row)
            return input_line(case).stylize_before(MUTED) if case else line("not described", MUTED)
        if description.is_observation:
            return line(f"{description.author}:", "bold $accent") + " " + line(description.text)
        blame = line(description.blame, WARN) + " " if description.blame else Content()
        return blame + line(description.text)

    async def _read_cases(self) -> None:
        self._cases = await self.session.cases()
        self.redraw()

    def _update_title(self, bucket: BucketRow) -> None:
        if bucket.kind != "bucket":
            set_title(self, f"{bucket.count:,} {bucket.tag}")
            return
        count = bucket.count_text
        if len(bucket.tag) + len(count) + 7 > self.size.width:
            count = count.removesuffix(" inspected")
        name = line(bucket.tag).truncate(max(self.size.width - len(count) - 7, 8), ellipsis=True)
        self.chosen &= set(bucket.members)
        listed = "" if len(bucket.members) == bucket.count else f"{len(bucket.members):,} listed"
        chosen = f"{len(self.chosen):,} chosen" if self.chosen else ""
        set_title(self, joined([name, count]), joined([listed, chosen]))
