"""Two versions compared case by case, in such a way that errors never help."""

import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from statistics import fmean

from llmobs_tui.engine.core.case import Case, Objective
from llmobs_tui.engine.core.stats import Pair, Paired, paired_test
from llmobs_tui.engine.store.evaluation import Pass


@dataclass(frozen=True)
class Comparison:
    measured: dict[str, Pair]  # the cases that both versions scored
    pairs: dict[str, Pair]  # the same, and fixed crashes with the worst score assumed before
    worst_case: dict[str, Pair]  # the same and more, with each new error as the worst score
    fixed: list[str]
    broken: list[str]
    crashes_fixed: list[str]  # the app crashed on these before, and no longer does
    newly_unscored: list[str]  # these have more errors than before

    @property
    def paired(self) -> Paired | None:
        return paired_test(list(self.measured.values())) if self.measured else None

    @property
    def at_worst(self) -> Paired | None:
        return paired_test(list(self.worst_case.values())) if self.worst_case else None

    @property
    def with_crashes(self) -> Paired | None:
        """None unless an assumed score is part of the decision."""
        is_assumed = len(self.pairs) > len(self.measured)
        return paired_test(list(self.pairs.values())) if is_assumed else None


def unit_of(case: Case) -> Hashable:
    """Cases of one group count as one."""
    return case.id if case.group is None else ("group", case.group)


def mean_delta(pairs: dict[str, Pair], leaving_out: Collection[str] = ()) -> float:
    deltas = [pair.after - pair.before for case, pair in pairs.items() if case not in leaving_out]
    return fmean(deltas) if deltas else 0.0


def compare(
    before: list[Pass],
    after: list[Pass],
    cases: Iterable[Case],
    objective: Objective,
) -> Comparison:
    old, new = _scores_by_case(before), _scores_by_case(after)
    seen = {score for scores in (*old.values(), *new.values()) for score in scores}
    worst = worst_score(seen, objective)
    crash = _score_of_a_crash(old, new, seen, objective)
    result = Comparison({}, {}, {}, [], [], [], [])
    for case in cases:
        unit = unit_of(case)
        old_scores, new_scores = old.get(case.id, []), new.get(case.id, [])
        # Only the app's own crash can be fixed. A judge's error says nothing about the app.
        if new_scores and all(case.id in each.app_errors for each in before):
            result.crashes_fixed.append(case.id)
            was = crash
        else:
            was = fmean(old_scores) if old_scores else None
        if was is None:
            continue
        now = fmean(new_scores) if new_scores else worst
        lost_share = max(0.0, len(old_scores) / len(before) - len(new_scores) / len(after))
        result.worst_case[case.id] = Pair(unit, was, now + lost_share * (worst - now))
        if lost_share:
            result.newly_unscored.append(case.id)
        if not new_scores:
            continue
        result.pairs[case.id] = Pair(unit, was, now)
        if old_scores:
            result.measured[case.id] = result.pairs[case.id]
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


def worst_score(seen: set[float], objective: Objective) -> float:
    """The bad end of 0 to 1, or the worst score seen where the metric leaves that range."""
    low, high = min(seen, default=0.0), max(seen, default=1.0)
    if low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    return low if objective.maximize else high


def _score_of_a_crash(
    old: dict[str, list[float]], new: dict[str, list[float]], seen: set[float], objective: Objective
) -> float | None:
    """What fixing a crash is counted from. None where it earns nothing.

    A crash is a wrong answer, but it has no cost or latency. So there it counts as the worst
    seen, and cannot make up for a change that is worse on the cases that were measured.
    """
    if objective.maximize or seen <= {0.0, 1.0}:
        return worst_score(seen, objective)
    loss = math.fsum(fmean(new[case]) - fmean(old[case]) for case in old.keys() & new.keys())
    return None if objective.improves(-loss) else max(seen)
