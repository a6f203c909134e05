"""Whether a judge deserves trust: probes with known answers, and people's reviews."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from llmobs_tui.engine.base.concurrency import for_each
from llmobs_tui.engine.base.values import Json, as_text
from llmobs_tui.engine.domain.case import Case, Failure, sample
from llmobs_tui.engine.domain.requests import Review
from llmobs_tui.engine.domain.score import Unscored
from llmobs_tui.engine.scoring.build import Scorer
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.events import JudgeChecked
from llmobs_tui.engine.store.journal import Journal

ProbeKind: TypeAlias = Literal["reference", "empty", "other_answer", "repeat"]

MAX_CHECK_CALLS = 20
_FAULTS: dict[ProbeKind, str] = {
    "reference": "it scored the reference itself badly",
    "empty": "it scored an empty answer well",
    "other_answer": "it scored another case's answer well",
    "repeat": "it scored the same output differently the second time",
}
_PROBED_CASES = MAX_CHECK_CALLS // len(_FAULTS)
# Further cases only lend their answers, for when the probed ones all want the same.
_SAMPLED_CASES = 50
# On a scale where 1 is best.
_LEAST_FOR_REFERENCE = 0.7
_MOST_FOR_WRONG_ANSWER = 0.5
_MOST_DRIFT = 0.2


@dataclass(frozen=True)
class _Probe:
    kind: ProbeKind
    judged: Failure  # the case, with the baseline's output and score
    output: Json
    trace: Json = None

    def passes(self, score: float, *, maximize: bool) -> bool:
        if self.kind == "repeat":
            return round(abs(score - (self.judged.score or 0)), 9) <= _MOST_DRIFT
        merit = score if maximize else round(1 - score, 9)
        if self.kind == "reference":
            return merit >= _LEAST_FOR_REFERENCE
        return merit <= _MOST_FOR_WRONG_ANSWER


async def check_judge(journal: Journal, judge: Scorer, baseline: Pass, concurrency: int) -> None:
    """Makes the probes that the run has not recorded yet, and warns of those that failed."""
    state = journal.state
    done = {(probed.probe, probed.case) for probed in state.judge_checks}
    cases = [
        journal.view.failure(baseline, c) for c in sample(baseline.scores(), _SAMPLED_CASES, 0)
    ]
    pending = [probe for probe in _plan(cases) if (probe.kind, probe.judged.id) not in done]
    pending = pending[: MAX_CHECK_CALLS - len(done)]

    async def run(probe: _Probe) -> None:
        case = Case(probe.judged.id, probe.judged.input, probe.judged.expected)
        result = await judge.score(case, probe.output, probe.trace, state.rubric.notes)
        if isinstance(result, Unscored):
            score, reason, passed = None, result.cause, False
        else:
            score, reason = result.value, result.justification
            passed = probe.passes(score, maximize=state.objective.maximize)
        journal.record(
            JudgeChecked(
                probe=probe.kind, case=case.id, score=score, justification=reason, passed=passed
            )
        )

    if pending:
        journal.enter("checking the judge", len(done) + len(pending), len(done))
        await for_each(pending, run, min(concurrency, len(pending)))
    if faults := list(_faults(state.judge_checks)):
        journal.notice(
            "judge_probes",
            f"The judge failed its check: {'; '.join(faults)}. "
            "Read its reasons, and make `evaluators` more exact.",
        )


def agreement(reviews: Iterable[Review]) -> tuple[int, int]:
    """How many judgements a person agreed with, and how many they reviewed."""
    latest = {(review.case, review.evaluation, review.rep): review.agrees for review in reviews}
    return sum(latest.values()), len(latest)


def _plan(cases: list[Failure]) -> Iterator[_Probe]:
    for index, case in enumerate(cases[:_PROBED_CASES]):
        if case.expected is not None:
            yield _Probe("reference", case, case.expected, case.trace)
        # Where saying nothing is the right answer, it cannot stand for a wrong one.
        if case.expected is None or as_text(case.expected).strip():
            yield _Probe("empty", case, "")
        others = (each for each in cases[index + 1 :] + cases[:index] if _differ(case, each))
        if other := next(others, None):
            yield _Probe("other_answer", case, _answer(other), other.trace)
        yield _Probe("repeat", case, case.output, case.trace)


def _answer(case: Failure) -> Json:
    return case.output if case.expected is None else case.expected


def _differ(case: Failure, other: Failure) -> bool:
    return bool(case.input != other.input and _answer(case) != _answer(other))


def _faults(probes: list[JudgeChecked]) -> Iterator[str]:
    for kind, fault in _FAULTS.items():
        scored = [each for each in probes if each.probe == kind and each.score is not None]
        if failed := sorted(each.case for each in scored if not each.passed):
            yield f"{fault} in {len(failed)} of {len(scored)} probes ({', '.join(failed)})"
    if unscored := sum(each.score is None for each in probes):
        yield f"it gave no score in {unscored} of {len(probes)} probes"
