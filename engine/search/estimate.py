"""How many calls a run will make, retries aside."""

from collections import Counter
from dataclasses import dataclass

from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.domain.stats import PILOT_PASSES
from llmobs_tui.engine.scoring.judge_check import MAX_CHECK_CALLS

PROBE_CASES = 30


@dataclass(frozen=True)
class Estimate:
    by_role: dict[str, int]
    final_test: int  # the part of the total that a budget keeps back

    @property
    def total(self) -> int:
        return sum(self.by_role.values())

    def __str__(self) -> str:
        roles = ", ".join(f"{role} {calls:,}" for role, calls in self.by_role.items())
        return f"about {self.total:,} calls ({roles})"


def pilot_passes(config: Config) -> int:
    return 1 if config.single_pass else PILOT_PASSES


def scoring_calls(config: Config, outputs: int) -> dict[str, int]:
    return {"app": outputs, "judge": outputs * config.judges_per_case}


def final_test_calls(config: Config, test_count: int, runs: int) -> dict[str, int]:
    return scoring_calls(config, 2 * runs * test_count)


def estimate_calls(config: Config, val_count: int, test_count: int) -> Estimate:
    """For a run that uses every iteration, at the pilot's passes. Noise can add more."""
    iterations, runs = config.max_iterations, pilot_passes(config)
    outputs = (1 + iterations) * runs * val_count + iterations * min(PROBE_CASES, val_count)
    final_test = Counter(final_test_calls(config, test_count, runs))
    calls = Counter(scoring_calls(config, outputs)) + final_test
    if config.scorer.is_judge:
        calls["judge"] += MAX_CHECK_CALLS
    if config.census.max_described:
        calls["describer"] = min(config.census.max_described, val_count)
        calls["synthesizer"] = 1 + iterations
    if config.proposer.resolved_kind == "model":
        calls["proposer"] = iterations
    return Estimate(dict(calls), final_test.total())
