"""How many calls a run will make, retries aside."""

import math
from collections import Counter
from dataclasses import dataclass

from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.evaluation.judge_check import MAX_CHECK_CALLS
from llmobs_tui.engine.review.synthesizer import BATCH_DESCRIPTIONS

# These were chosen in simulation, on other seeds than the benchmark's.
PILOT_CASES = 30
FIRST_TRIALS = 8
AIMED_CASES = 12  # failing cases that a trial is probed on
FEWEST_OTHERS = 32  # cases that it is then probed on for harm


@dataclass(frozen=True)
class Estimate:
    by_role: dict[str, int]
    final_test: int  # the part of the total that a budget keeps back
    proposals: int  # whoever makes them: a model, a command or a person

    @property
    def total(self) -> int:
        return sum(self.by_role.values())

    def __str__(self) -> str:
        roles = ", ".join(f"{role} {calls:,}" for role, calls in self.by_role.items())
        return f"about {self.total:,} calls ({roles}) and {counted(self.proposals, 'proposal')}"


def most_trials(config: Config) -> int:
    return config.search.trials if config.search else 1


def scoring_calls(config: Config, outputs: int) -> dict[str, int]:
    return {"app": outputs, "judge": outputs * config.judges_per_case}


def final_test_calls(config: Config, test_count: int) -> dict[str, int]:
    """For one pass of the baseline and one of the best version."""
    return scoring_calls(config, 2 * test_count)


def least_calls(config: Config, val_count: int) -> int:
    """For the baseline and a round of one trial."""
    few = min(PILOT_CASES, val_count) + min(AIMED_CASES + FEWEST_OTHERS, val_count)
    return sum(scoring_calls(config, 2 * val_count + few).values())


def estimate_calls(config: Config, val_count: int, test_count: int) -> Estimate:
    """For a run that keeps a change in every iteration. Noise and tracing can add more."""
    iterations, trials = config.max_iterations, most_trials(config)
    proposals = sum(min(trials, FIRST_TRIALS * 2**n) for n in range(iterations))
    rechecked = AIMED_CASES if trials > 1 else 0
    probed = min(rechecked + AIMED_CASES + FEWEST_OTHERS, val_count)
    piloted = 0 if config.single_pass else min(PILOT_CASES, val_count)
    outputs = (1 + iterations) * val_count + proposals * probed + piloted
    final_test = Counter(final_test_calls(config, test_count))
    calls = Counter(scoring_calls(config, outputs)) + final_test
    if config.scorer.is_judge:
        calls["judge"] += MAX_CHECK_CALLS
    if config.census.max_described:
        described = min(config.census.max_described, val_count)
        calls["describer"] = described * (1 + iterations)
        calls["synthesizer"] = math.ceil(described / BATCH_DESCRIPTIONS) * (1 + iterations)
    if config.proposer.resolved_kind != "human":
        calls["proposer"] = proposals
    return Estimate(dict(calls), final_test.total(), proposals)
