"""Two versions compared case by case, in such a way that errors never help."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import fmean

from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.domain.score import Objective
from llmobs_tui.engine.domain.stats import Pair
from llmobs_tui.engine.store.evaluation import Pass


@dataclass(frozen=True)
class Comparison:
    pairs: dict[str, Pair]  # cases that both versions scored, and mended crashes
    worst_case: dict[str, Pair]  # the same and more, with each new error as the worst score
    fixed: list[str]
    broken: list[str]
    mended: list[str]  # the app crashed on these before, and no longer does
    newly_unscored: list[str]  # these have more errors than before


def mean_delta(pairs: dict[str, Pair], leaving_out: Collection[str] = ()) -> float:
    deltas = [pair.after - pair.before for case, pair in pairs.items() if case not in leaving_out]
    return fmean(deltas) if deltas else 0.0


def compare(
    before: list[Pass], after: list[Pass], cases: Iterable[Case], objective: Objective
) -> Comparison:
    old, new = _scores_by_case(before), _scores_by_case(after)
    worst = _worst_score([*old.values(), *new.values()], objective)
    result = Comparison({}, {}, [], [], [], [])
    for case in cases:
        unit = case.id if case.group is None else ("group", case.group)
        old_scores, new_scores = old.get(case.id, []), new.get(case.id, [])
        # Only the app's own crash can be mended. A judge's error says nothing about the app.
        is_mended = bool(new_scores) and all(case.id in each.app_errors for each in before)
        if not old_scores and not is_mended:
            continue
        was = fmean(old_scores) if old_scores else worst
        now = fmean(new_scores) if new_scores else worst
        lost_share = max(0.0, len(old_scores) / len(before) - len(new_scores) / len(after))
        result.worst_case[case.id] = Pair(unit, was, now + lost_share * (worst - now))
        if lost_share:
            result.newly_unscored.append(case.id)
        if not new_scores:
            continue
        result.pairs[case.id] = Pair(unit, was, now)
        if is_mended:
            result.mended.append(case.id)
        if objective.improves(now - was):
            result.fixed.append(case.id)
        elif objective.improves(was - now):
            result.broken.append(case.id)
    return result


def _scores_by_case(passes: list[Pass]) -> dict[str, list[float]]:
    scores: dict[str, list[float]] = {}
    for each in passes:
        for case, score in each.scores().items():
            scores.setdefault(case, []).append(score)
    return scores


def _worst_score(scores: list[list[float]], objective: Objective) -> float:
    """The bad end of 0 to 1, or the worst score seen where the metric leaves that range."""
    low = min(map(min, scores), default=0.0)
    high = max(map(max, scores), default=1.0)
    if low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    return low if objective.maximize else high
