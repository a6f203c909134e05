"""The cases behind each count in a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.domain.case import Split
from llmobs_tui.engine.store.evaluation import Pass, case_mean
from llmobs_tui.engine.store.view import RunView


@dataclass(frozen=True)
class ShownOutput:
    label: str  # whose it is
    score: float | None
    output: Json
    reason: str


@dataclass(frozen=True)
class ShownCase:
    id: str
    input: Json
    expected: Json
    description: str
    answers: list[ShownOutput]


@dataclass(frozen=True)
class CaseList:
    anchor: str
    title: str
    count: int  # more than there are ids, where a foreign run lists only some
    ids: Sequence[str]
    view: RunView
    split: Split
    sides: Mapping[str, list[Pass]]  # the versions whose answers are shown, by label
    descriptions: Mapping[str, str]

    def first(self, most: int) -> list[ShownCase]:
        """Outputs are read from the log only here, so a long list costs no more than a short."""
        return [self._shown(case) for case in self.ids[:most]]

    def _shown(self, case_id: str) -> ShownCase:
        case = self.view.cases(self.split).get(case_id)
        answers = (self._answer(label, passes, case_id) for label, passes in self.sides.items())
        return ShownCase(
            id=case_id,
            input=case and case.input,
            expected=case and case.expected,
            description=self.descriptions.get(case_id, ""),
            answers=[answer for answer in answers if answer],
        )

    def _answer(self, label: str, passes: list[Pass], case: str) -> ShownOutput | None:
        """The case's mean score, with the output of the pass that comes closest to it."""
        mean = case_mean(passes, case)
        finished = [each for each in reversed(passes) if each.is_finished(case)]
        if not finished:
            return None
        scored = [each for each in finished if each.score(case) is not None] or finished
        typical = min(scored, key=lambda each: abs((each.score(case) or 0.0) - (mean or 0.0)))
        attempt = self.view.attempt(typical, case)
        reason = typical.error(case) or (attempt.score.justification if attempt.score else "")
        return ShownOutput(label, mean, attempt.output and attempt.output.output, reason)


@dataclass
class Evidence:
    view: RunView
    lists: list[CaseList] = field(default_factory=list)

    def add(
        self,
        title: str,
        ids: Sequence[str],
        sides: Mapping[str, list[Pass]],
        *,
        count: int | None = None,
        split: Split = "val",
        descriptions: Mapping[str, str] | None = None,
    ) -> CaseList:
        anchor, count = f"cases-{len(self.lists) + 1}", len(ids) if count is None else count
        cases = CaseList(anchor, title, count, ids, self.view, split, sides, descriptions or {})
        if ids:
            self.lists.append(cases)
        return cases
