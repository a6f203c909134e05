"""Labels as they are shown: a review's summary, and the labels of an open run or census."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from llmobs_tui.engine.core.buckets import Description
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.conversation import Conversation, is_chat
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.outputs import check_output
from llmobs_tui.engine.core.values import Json, counted, listed
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.cases import CaseView
from llmobs_tui.engine.review.agreement import bucket_shares
from llmobs_tui.engine.review.cases import cases_path, holds_cases, write_cases
from llmobs_tui.engine.review.describer import is_stale, observation_of
from llmobs_tui.engine.review.labels import Labeller, OutputLabels
from llmobs_tui.engine.review.rates import Rate
from llmobs_tui.engine.review.review import Review
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView


def review_summary(review: Review) -> doc.Document:
    tally, disputed = review.tally(), len(review.disputed())
    lines = [] if review.order is None else [tally.progress, tally.rate_sentence]
    if lines and disputed:
        lines.append(f"Authors differ on {counted(disputed, 'conversation')}.")
    if files := review.labels.files:
        lines.append(f"The labels are in {listed([str(file) for file in files])}")
    return doc.Document([doc.Paragraph(line) for line in lines])


def review_json(review: Review) -> dict[str, Json]:
    return review.tally().to_json() | {
        "disputed": review.disputed(),
        "skipped": [skip.to_row() for skip in review.logs.skipped],
        "label_problems": review.labels.problems,
        "labels_file": str(review.labels.path),
        "labels_files": [str(file) for file in review.labels.files],
        "unread": [each.to_row() for each in review.logs.unread.values()],
    }


class CaseLabels:
    """A file of labels that cannot be read leaves the run readable, and `problem` says why."""

    def __init__(self, view: RunView) -> None:
        self._view, self._outputs = view, OutputLabels(view)
        self._cases: dict[str, str] = {}  # by the name that the file gives its output
        self._labeller: Labeller | None = None
        self._counted_at: object = None
        self._counted: tuple[int, dict[str, Rate]] = (0, {})
        self.problem = ""

    @property
    def labeller(self) -> Labeller:
        """Raises `InputError` for a file that cannot be read."""
        self._labeller = self._labeller or Labeller(
            self._outputs.file, position=lambda: len(self._view.inbox.read().edits)
        )
        return self._labeller

    @property
    def given_after(self) -> list[int]:
        """For each label that can be undone, how many edits of the census came before it."""
        return [each.position for each in self._labeller.done] if self._labeller else []

    @property
    def undone_after(self) -> list[int]:
        return [each.position for each in self._labeller.undone] if self._labeller else []

    @property
    def revision(self) -> int:
        """It changes with every label, whoever gives it."""
        try:
            self._outputs.file.refresh()
        except InputError as error:
            self.problem = error.message
            return -1
        self.problem = ""
        return len(self._outputs.file.rows)

    @property
    def are_any(self) -> bool:
        return self.revision > 0 or (not self.problem and self._outputs.are_any)

    def name_of(self, subject: CaseView) -> str | None:
        """What the file calls this output. None where there is no output to label."""
        if subject.one_pass is None:
            return None
        if name := self._outputs.id_of(subject.one_pass, subject.case):
            self._cases[name] = subject.case
        return name

    def case_of(self, name: str) -> str:
        return self._cases[name]

    def label_of(self, subject: CaseView) -> Label | None:
        if subject.one_pass is None or not self.are_any:
            return None
        return self._outputs.label_of(subject.one_pass, subject.case)

    def news_for_census(self) -> int:
        """How many labels have changed since the latest census."""
        return self._against_census()[0]

    def bucket_share(self, key: str) -> str:
        """The bucket's share of all traffic. Empty where random labels do not give one."""
        return str(self._against_census()[1].get(key, ""))

    def _against_census(self) -> tuple[int, dict[str, Rate]]:
        view, state = self._view, self._view.state
        if not (state.is_ours and state.censuses and self.revision >= 0):
            return 0, {}
        taken = state.censuses[-1]
        now = (self.revision, id(taken), len(taken.descriptions), taken.buckets, view.inbox.read())
        if now != self._counted_at and (evidence := pass_of(state, taken)):
            labels, used = self._outputs.on(evidence), taken.opened.labels
            news = used.keys() - labels.keys() | {
                case
                for case, label in labels.items()
                if case not in used
                or used[case].label != label.label
                or _is_news(view, evidence, label, taken.descriptions.get(case))
            }
            self._counted_at, self._counted = now, (len(news), bucket_shares(view))
        return self._counted

    @cached_property
    def cases_path(self) -> Path:
        """For a census of logs, the file that `review` writes to."""
        labels = self._outputs.file.path
        if not self._view.is_copy and labels.parent != self._view.path:
            return cases_path(labels)
        return Path.cwd() / "failures.cases.jsonl"

    def write_as_cases(
        self, subjects: Sequence[CaseView], cases: Mapping[str, Case], path: Path
    ) -> str:
        """Says what it wrote. A model's description stands in for a missing observation."""
        conversations, labels, by_model = [], {}, set()
        for subject in subjects:
            case, label = cases.get(subject.case), self.label_of(subject)
            messages = subject.messages(case) if case and is_chat(case.input) else []
            about = {"conversation_id": case.group} if case and case.group else {}
            tools = (case and case.tools) or []
            conversations.append(Conversation(subject.case, messages, metadata=about, tools=tools))
            if label and (label.observation or label.label == "pass"):
                labels[subject.case] = label
            elif (described := subject.described).description and not described.of_other:
                place = (
                    described.message if label is None or label.message is None else label.message
                )
                labels[subject.case] = Label(
                    subject.case, "fail", described.description.text, place
                )
                by_model |= set() if described.description.is_observation else {subject.case}
        check_output(path, map(Path, self._view.state.settings.logs), holds_cases)
        result = write_cases(conversations, labels, path)
        if result.is_nothing:
            raise InputError("Nothing was written: a case needs a description or an observation.")
        count = len(by_model.intersection(result.written))
        caveat = f" What must not happen is in a model's words in {counted(count, 'case')}."
        return f"{result}{caveat if count else ''} `run` and `eval` take the file as their data."


def _is_news(view: RunView, evidence: Pass, label: Label, described: Description | None) -> bool:
    """Whether its observation differs from the one in the census."""
    if described is None:
        return observation_of(view, evidence, label) is not None
    return is_stale(view, described, None, label)
