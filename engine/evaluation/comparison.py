"""Two versions compared case by case, in such a way that errors never help."""

import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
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
    newly_unscored: list[str]  # these have more errors than before, the simulator's aside
    newly_cut_short: list[str] = field(default_factory=list)  # at worst, these are no gain
    simulator_faults: list[str] = field(default_factory=list)  # these lost a pass, on either side
    # `worst_case`, with every such pass at the end of the scale that leaves the change less.
    with_simulator_faults: dict[str, Pair] = field(default_factory=dict)
    # `worst_case`, with every such pass at its best before the change and at its worst after.
    despite_simulator_faults: dict[str, Pair] = field(default_factory=dict)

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
    best = worst_score(seen, Objective(not objective.maximize))
    crash = _score_of_a_crash(old, new, seen, objective)
    result = Comparison({}, {}, {}, [], [], [], [])
    at_each_end: dict[float, dict[str, Pair]] = {worst: {}, best: {}}
    never_played = []
    for case in cases:
        unit = unit_of(case)
        was, now = _Side.of(case.id, before, old), _Side.of(case.id, after, new)
        # Only the app's own crash can be fixed. A judge's error says nothing about the app.
        if now.scores and was.passes and all(case.id in each.app_errors for each in was.passes):
            result.crashes_fixed.append(case.id)
            start = crash
        else:
            start = was.mean
        if was.lost_share or now.lost_share:
            result.simulator_faults.append(case.id)
        if start is None and was.lost_share < 1:
            continue
        at_worst = worst if now.mean is None else now.mean
        if start is not None and now.passes:
            at_worst = _add_pairs(result, case, (was, now), start, worst, objective)
        for end, pairs in at_each_end.items():
            ends = was.with_lost_at(end, start), now.with_lost_at(end, at_worst)
            pairs[case.id] = Pair(unit, *ends)
        ends = was.with_lost_at(best, start), now.with_lost_at(worst, at_worst)
        result.despite_simulator_faults[case.id] = Pair(unit, *ends)
        if was.lost_share == now.lost_share == 1:
            never_played.append(case.id)
    # Faults that fall on both sides alike cancel. Those that hide one side's scores earn nothing.
    least = min(at_each_end.values(), key=lambda pairs: objective.gain(mean_delta(pairs)))
    result.with_simulator_faults.update(least)
    # Where most faults take a case from both versions, they are the case's, and tell of neither.
    if 2 * len(never_played) > len(result.simulator_faults):
        for name in never_played:
            del result.despite_simulator_faults[name]
    return result


@dataclass(frozen=True, slots=True)
class _Side:
    """One version's results on one case."""

    passes: list[Pass]  # less those that the simulator lost
    scores: list[float]
    lost_share: float
    cut_short: int

    @classmethod
    def of(cls, case: str, passes: list[Pass], scores: dict[str, list[float]]) -> "_Side":
        own = [each for each in passes if case not in each.simulator_errors]
        lost_share = 1 - len(own) / len(passes) if passes else 0.0
        return cls(own, scores.get(case, []), lost_share, sum(case in p.cut_short for p in own))

    @property
    def mean(self) -> float | None:
        return fmean(self.scores) if self.scores else None

    def with_lost_at(self, end: float, rest: float | None) -> float:
        return end if rest is None else rest + self.lost_share * (end - rest)


def _add_pairs(
    result: Comparison,
    case: Case,
    sides: tuple[_Side, _Side],
    start: float,
    worst: float,
    objective: Objective,
) -> float:
    """Returns the later version's score at worst."""
    (was, now), unit = sides, unit_of(case)
    end = at_worst = worst if now.mean is None else now.mean
    if now.cut_short / len(now.passes) > was.cut_short / len(was.passes):
        result.newly_cut_short.append(case.id)
        scored = (
            (each, score) for each in now.passes if (score := each.score(case.id)) is not None
        )
        capped = [
            min(score, start, key=objective.gain) if case.id in each.cut_short else score
            for each, score in scored
        ]
        at_worst = fmean(capped or [worst])
    if (failed := len(was.scores) / len(was.passes) - len(now.scores) / len(now.passes)) > 0:
        result.newly_unscored.append(case.id)
        at_worst += failed * (worst - at_worst)
    result.worst_case[case.id] = Pair(unit, start, at_worst)
    if now.scores:
        result.pairs[case.id] = Pair(unit, start, end)
        if was.scores:
            result.measured[case.id] = result.pairs[case.id]
        # A gain that comes only of being cut short fixes nothing.
        counted = at_worst if case.id in result.newly_cut_short[-1:] else end
        if objective.improves(counted - start):
            result.fixed.append(case.id)
        elif objective.improves(start - end):
            result.broken.append(case.id)
    return at_worst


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
