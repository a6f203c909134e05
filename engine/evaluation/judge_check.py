"""Whether a judge deserves trust: sanity checks with known answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.case import Case, Failure, sample
from llmobs_tui.engine.core.concurrency import for_each
from llmobs_tui.engine.core.label import is_criterion
from llmobs_tui.engine.core.score import Unscored
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.evaluation.scorers.build import Scorer
from llmobs_tui.engine.evaluation.scorers.reading import holds_assertions
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.events import JudgeChecked
from llmobs_tui.engine.store.journal import Journal

CheckKind: TypeAlias = Literal["reference", "empty", "other_answer", "repeat"]

MAX_CHECK_CALLS = 20
_FAULTS: dict[CheckKind, str] = {
    "reference": "it scored the reference itself badly",
    "empty": "it scored an empty answer well",
    "other_answer": "it scored another case's answer well",
    "repeat": "it scored the same output differently the second time",
}
_CHECKED_CASES = MAX_CHECK_CALLS // len(_FAULTS)
# Further cases only lend their answers, for when the checked ones all want the same.
_SAMPLED_CASES = 50
# On a scale where 1 is best.
_LEAST_FOR_REFERENCE = 0.7
_MOST_FOR_WRONG_ANSWER = 0.5
_MOST_DRIFT = 0.2


@dataclass(frozen=True)
class _SanityCheck:
    kind: CheckKind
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
    """Makes the sanity checks that the run has not recorded yet, and warns of those that failed."""
    state = journal.state
    done = {(each.probe, each.case) for each in state.judge_checks}
    cases = [
        journal.view.failure(baseline, c) for c in sample(baseline.scores(), _SAMPLED_CASES, 0)
    ]
    pending = [check for check in _plan(cases) if (check.kind, check.judged.id) not in done]
    # Assertions are no answer, and may rightly pass an empty output or another case's.
    if any(holds_assertions(case.expected) for case in cases):
        pending = [check for check in pending if check.kind == "repeat"]
    # Nor is a criterion an answer, to its own case or to another.
    elif any(is_criterion(case.expected) for case in cases):
        pending = [check for check in pending if check.kind in ("empty", "repeat")]
    pending = pending[: MAX_CHECK_CALLS - len(done)]

    async def run(check: _SanityCheck) -> None:
        case = Case(check.judged.id, check.judged.input, check.judged.expected)
        result = await judge.score(case, check.output, check.trace, state.scoring_revision.notes)
        if isinstance(result, Unscored):
            score, reason, passed = None, result.cause, False
        else:
            score, reason = result.value, result.justification
            passed = check.passes(score, maximize=state.objective.maximize)
        journal.record(
            JudgeChecked(
                probe=check.kind, case=case.id, score=score, justification=reason, passed=passed
            )
        )

    if pending:
        journal.enter("checking the judge", len(done) + len(pending), len(done))
        await for_each(pending, run, min(concurrency, len(pending)))
    if faults := list(_faults(state.judge_checks)):
        journal.notice(
            "judge_probes",
            f"The judge failed its sanity checks: {'; '.join(faults)}. "
            "Read its reasons, and make `evaluators` more exact.",
        )
    elif _nothing_passed(state.judge_checks, baseline, maximize=state.objective.maximize):
        journal.notice(
            "judge_probes",
            "The judge was not seen to pass anything: it scored every output of the baseline "
            "badly, and no case has a reference to try it on. A judge that fails everything would "
            "pass the same sanity checks. Read its reasons, or give a few cases a reference.",
        )


def _plan(cases: list[Failure]) -> Iterator[_SanityCheck]:
    for index, case in enumerate(cases[:_CHECKED_CASES]):
        if case.expected is not None:
            yield _SanityCheck("reference", case, case.expected, case.trace)
        # Where saying nothing is the right answer, it cannot stand for a wrong one.
        if case.expected is None or as_text(case.expected).strip():
            yield _SanityCheck("empty", case, "")
        others = (each for each in cases[index + 1 :] + cases[:index] if _differ(case, each))
        if other := next(others, None):
            yield _SanityCheck("other_answer", case, _answer(other), other.trace)
        yield _SanityCheck("repeat", case, case.output, case.trace)


def _nothing_passed(checks: list[JudgeChecked], baseline: Pass, *, maximize: bool) -> bool:
    scores = [*baseline.scores().values(), *(c.score for c in checks if c.score is not None)]
    merits = (score if maximize else 1 - score for score in scores)
    return bool(scores) and all(merit <= _MOST_FOR_WRONG_ANSWER for merit in merits)


def _answer(case: Failure) -> Json:
    return case.output if case.expected is None else case.expected


def _differ(case: Failure, other: Failure) -> bool:
    return bool(case.input != other.input and _answer(case) != _answer(other))


def _faults(checks: list[JudgeChecked]) -> Iterator[str]:
    for kind, fault in _FAULTS.items():
        scored = [each for each in checks if each.probe == kind and each.score is not None]
        if failed := sorted(each.case for each in scored if not each.passed):
            yield f"{fault} in {len(failed)} of {len(scored)} sanity checks ({', '.join(failed)})"
    if unscored := sum(each.score is None for each in checks):
        yield f"it gave no score in {unscored} of {len(checks)} sanity checks"
