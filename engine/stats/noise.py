"""Upstream's statistics over whole-pass means. They label a row; they never give a verdict."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev

from llmobs_tui.engine.record import Record

PILOT_RUNS = 3


class Calibration(Record):
    runs: int
    runs_wanted: int  # above `runs` when max_runs leaves the run underpowered
    min_delta: float
    pilot_stdev: float
    pilot_means: list[float]


class RunLevelTest(Record):
    delta: float
    se_diff: float
    t_stat: float | None
    significant: bool


def calibrate(pilot_means: Sequence[float], max_runs: int) -> Calibration:
    stdev = pstdev(pilot_means)
    min_delta = max(0.02, 0.5 * stdev)
    wanted = max(len(pilot_means), math.ceil(8 * (stdev / min_delta) ** 2))
    return Calibration(
        runs=min(wanted, max_runs),
        runs_wanted=wanted,
        min_delta=min_delta,
        pilot_stdev=stdev,
        pilot_means=list(pilot_means),
    )


def run_level_test(
    best_means: Sequence[float], after_means: Sequence[float], min_delta: float
) -> RunLevelTest:
    delta = fmean(after_means) - fmean(best_means)
    se_diff = math.sqrt(sum(pstdev(means) ** 2 / len(means) for means in (best_means, after_means)))
    t_stat = abs(delta) / se_diff if se_diff > 0 else None
    # 0.82 - 0.80 falls just short of 0.02 in floating point.
    large_enough = abs(delta) >= min_delta or math.isclose(abs(delta), min_delta)
    return RunLevelTest(
        delta=delta,
        se_diff=se_diff,
        t_stat=t_stat,
        significant=large_enough and (t_stat is None or t_stat >= 2),
    )
