"""A person's corrections to a census, each as the questions it takes and the entry it adds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from textual.content import Content
from textual.widget import Widget

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.buckets import Bucket, Census, Edit, in_force
from llmobs_tui.engine.domain.requests import Request
from llmobs_tui.tui.text.content import MUTED, line
from llmobs_tui.tui.text.panel import toast
from llmobs_tui.tui.text.printable import printable
from llmobs_tui.tui.widgets.session import RunSession


@dataclass
class CensusEditor:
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
        self.session.add(Edit(action="target", bucket=self.bucket_key))
        toast(self.widget, f"The next change aims at {self._bucket.tag}.")

    async def undo(self) -> None:
        last = in_force(self.session.entries.edits)[-1]
        self.session.add(Edit(action="undo", undoes=last.number))
        toast(self.widget, f"Undone: {edit_in_words(last, bucket_names(self.session))}.")

    async def describe_more(self) -> None:
        if not self.session.is_pending("describe_more") or not self.session.is_busy:
            self.session.ask_census(Request(action="describe_more"))

    async def describe_again(self) -> None:
        self.session.ask_census(Request(action="describe_again", cases=self._bucket.members))

    async def regroup(self) -> None:
        from llmobs_tui.tui.dialogs.questions import Confirm

        question = (
            "The descriptions stay, and the model groups them afresh. Your renames, merges, "
            "splits and moves stay on record, but no longer apply."
        )
        confirm = Confirm("Group again?", question, "Group again")
        is_wanted = not self.session.view.folder or bool(
            await self.widget.app.push_screen_wait(confirm)
        )
        if is_wanted:
            self.session.ask_census(Request(action="regroup"))

    async def _ask_name(self, title: str, about: Content, old: str) -> str | None:
        from llmobs_tui.tui.dialogs.questions import Ask

        tag = await self.widget.app.push_screen_wait(
            Ask(title, about, printable(old, one_line=True))
        )
        if tag != old and any(bucket.tag == tag for bucket in self.census.buckets):
            raise InputError(f"There is a bucket named {tag}. Merge or move into it instead.")
        return tag

    async def _choose_other(self, title: str, question: str) -> str | None:
        from llmobs_tui.tui.dialogs.questions import Choose

        others = [bucket for bucket in self.census.buckets if bucket.key != self.bucket_key]
        if not others:
            raise InputError("There is no other bucket.")
        options = [line(b.tag) + "  " + line(b.definition, MUTED) for b in others]
        index = await self.widget.app.push_screen_wait(Choose(title, line(question), options))
        return None if index is None else others[index].key


def bucket_names(session: RunSession) -> dict[str | None, str]:
    """By key, the name that each bucket was first given."""
    names: dict[str | None, str] = {
        bucket.key: bucket.tag for census in session.state.censuses for bucket in census.buckets
    }
    return names | {e.new_key: e.tag or "" for e in session.entries.edits if e.action == "split"}


def edit_in_words(edit: Edit, names: Mapping[str | None, str]) -> str:
    bucket, into = names.get(edit.bucket, edit.bucket), names.get(edit.into, edit.into)
    cases = ", ".join(edit.cases) if len(edit.cases) <= 3 else counted(len(edit.cases), "case")
    return {
        "rename": f"renamed {bucket} to {edit.tag}",
        "merge": f"merged {bucket} into {into}",
        "split": f"split {cases} from {bucket} as {edit.tag}",
        "move": f"moved {cases} to {into}",
        "wrong_reference": f"marked the reference of {cases} as wrong",
        "target": f"chose {bucket} as the next target",
        "undo": f"undid edit {edit.undoes}",
    }[edit.action]
