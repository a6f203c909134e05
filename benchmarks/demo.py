"""How the demo ends on its own tickets, with each of several seeds for the split.

python -m benchmarks.demo [SEED ...]

Exits with 1 unless each is improved within the calls of the target.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.demo_banking77 import kept_shas, scratch_branch_shas
from llmobs_tui.engine.api import run_experiment
from llmobs_tui.engine.core.results import FinalResult
from llmobs_tui.engine.core.wording import describe_verdict
from llmobs_tui.engine.jobs.demo.project import shipped_tickets, write_project
from tests.support import git

SEEDS = (0, 1, 2, 3, 4)  # the demo's own is 0
MOST_CALLS = 5000


def main(seeds: list[int]) -> bool:
    met = []
    for seed in seeds:
        # A project of its own, since what one run showed is no test for the next.
        with tempfile.TemporaryDirectory() as scratch:
            project = Path(scratch, "demo")
            write_project(project, shipped_tickets())
            config = project / "experiment.toml"
            config.write_text(f"seed = {seed}\n{config.read_text()}")
            git(project, "commit", "--all", "--message", f"Split by seed {seed}")
            result = run_experiment(config)
            calls = sum(role["calls"] for role in result["spend"].values())
            trials = sum(len(row.get("trials", ())) for row in result["iteration_results"])
            kept = kept_shas(result)
            print(f"seed {seed}: {calls:,} calls, {len(kept)} of {trials} trials kept")
            print(f"  {describe_verdict(FinalResult(**result['final_result']))}")
            is_exact = scratch_branch_shas(project, result) == kept
            print(f"  the branch holds exactly the kept trials: {is_exact}", flush=True)
            is_improved = result["final_result"].get("verdict") == "improved"
            met.append(is_improved and calls <= MOST_CALLS and is_exact)
    return all(met)


if __name__ == "__main__":
    if not main([int(seed) for seed in sys.argv[1:]] or list(SEEDS)):
        sys.exit("The target was missed.")
