"""`llmobs-tui demo --data` on all the rows of a dozen BANKING77 intents, drawn by seed.

    python -m benchmarks.demo_banking77 FOLDER [SEED ...]

FOLDER holds train.csv and test.csv of BANKING77 (PolyAI; Casanueva et al., 2020; CC BY 4.0).
The demo's design was chosen on seeds 100 to 129, so the default seeds are a fair test of it.
"""

import csv
import random
import sys
import tempfile
import time
from pathlib import Path

from llmobs_tui.engine.core.values import Json
from tests.support import cli_json, git

SEEDS = (0, 1, 2)
INTENTS = 12


def write_choice(data: Path, seed: int, target: Path) -> list[str]:
    rows = []
    for name in ("train.csv", "test.csv"):
        with (data / name).open(encoding="utf-8", newline="") as file:
            rows += [(row["text"], row["category"]) for row in csv.DictReader(file)]
    intents = random.Random(seed).sample(sorted({intent for _, intent in rows}), INTENTS)
    with target.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *(r for r in rows if r[1] in intents)])
    return intents


def kept_shas(result: Json) -> list[str]:
    kept = (row for row in result["iteration_results"] if row["decision"] == "kept")
    return [each["sha"] for row in kept for each in row["trials"] if each["outcome"] == "accepted"]


def scratch_branch_shas(project: Path, result: Json) -> list[str]:
    branch = f"auto-experiment/{Path(result['run_dir']).name}"
    return git(project, "rev-list", "--reverse", f"main..{branch}").split()


def main(data: Path, seeds: list[int]) -> None:
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            intents = write_choice(data, seed, folder / "tickets.csv")
            started = time.monotonic()
            result = cli_json("demo", "router", "--data", "tickets.csv", cwd=folder, timeout=1800)
            seconds = time.monotonic() - started
            is_exact = scratch_branch_shas(folder / "router", result) == kept_shas(result)
        final = result["final_result"]
        print(f"seed {seed}: {', '.join(intents)}")
        print(f"  {final['verdict']} in {seconds:.0f} s, {len(kept_shas(result))} changes kept")
        if test := final["held_out"]:
            print(
                f"  held out: {test['baseline']:.3f} to {test['best']:.3f} on {test['n']} cases, "
                f"p = {test['p_value']:.2g}"
            )
        print(f"  the branch holds exactly the kept changes: {is_exact}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(seed) for seed in sys.argv[2:]] or list(SEEDS))
