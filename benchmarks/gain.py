"""Held-out gain beside GEPA's, with the same app, cases, proposer and number of app calls.

    python -m benchmarks.gain FOLDER [SEED ...]

FOLDER holds train.csv and test.csv of BANKING77 (PolyAI; Casanueva et al., 2020; CC BY 4.0).
A seed draws a dozen intents and splits their rows in half. The app is the demo's router. It is
deterministic, so we score each version once, as GEPA does, over three times the demo's iterations.
The other settings were chosen on seeds 100 to 107.

GEPA's budget is what our run aimed at buckets spent before its held-out test. GEPA looks at the
budget between its iterations, so it spends a little more.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.gain_arms import Outcome, Task, run_gepa, run_ours
from benchmarks.gain_proposer import PHRASES_A_STEP
from benchmarks.peers import peer_python

SEEDS = (0, 1, 2, 3, 4)
GEPA = "gepa==0.1.4"
GEPA_SETTINGS = {"reflection_minibatch_size": 100, "candidate_selection_strategy": "current_best"}
# More calls in flight than the demo's save CPU, and change no result.
OUR_SETTINGS = {"single_pass": True, "max_iterations": 36, "plateau": 36, "concurrency": 64}

BUCKETS, RANDOM, PEER = "ours, at buckets", "ours, at random failures", "GEPA"
COMPARISONS = ((BUCKETS, PEER), (RANDOM, PEER), (BUCKETS, RANDOM))


def run_arms(task: Task, gepa_python: Path) -> dict[str, Outcome]:
    aimed = run_ours(task, **OUR_SETTINGS)
    return {
        BUCKETS: aimed,
        RANDOM: run_ours(task, **OUR_SETTINGS, census={"max_described": 0}),
        PEER: run_gepa(task, gepa_python, aimed.calls, GEPA_SETTINGS),
    }


def print_arms(title: str, trials: Sequence[dict[str, Outcome]]) -> None:
    """Each arm's mean over these trials."""
    print(title)
    for arm in trials[0]:
        outcomes = [trial[arm] for trial in trials]
        print(
            f"  {arm:28}{100 * fmean(each.gain for each in outcomes):+6.2f}"
            f"{fmean(each.calls for each in outcomes):11,.0f}"
            f"{fmean(each.changes for each in outcomes):15g}"
            f"{fmean(each.measured for each in outcomes):16g}",
            flush=True,
        )


def print_comparisons(trials: Sequence[dict[str, Outcome]]) -> None:
    print("difference in gain, paired by seed (mean ± standard error)")
    for one, other in COMPARISONS:
        leads = [100 * (trial[one].gain - trial[other].gain) for trial in trials]
        error = stdev(leads) / len(leads) ** 0.5
        ahead, behind = sum(lead > 0 for lead in leads), sum(lead < 0 for lead in leads)
        print(
            f"  {f'[{one}] - [{other}]':52}{fmean(leads):+6.2f} ± {error:.2f}"
            f"  ahead on {ahead}, behind on {behind}"
        )


def main(data_folder: Path, seeds: Sequence[int] = SEEDS) -> None:
    gepa_python = peer_python("gepa", GEPA)
    print(f"Held-out gain on BANKING77, in points of accuracy; {PHRASES_A_STEP} phrases a change")
    print(f"ours: {OUR_SETTINGS}\n{GEPA}: {GEPA_SETTINGS}")
    print(f"{'gain':>36}{'app calls':>11}{'changes tried':>15}{'scored in full':>16}")
    trials = []
    with tempfile.TemporaryDirectory() as embeddings:
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                task = Task(data_folder, seed, Path(folder), Path(embeddings))
                trials.append(run_arms(task, gepa_python))
            cases = f"{len(task.val):,} validation and {len(task.test):,} held-out cases"
            print_arms(f"seed {seed}: {cases}, baseline {task.baseline:.1%}", trials[-1:])
    if len(trials) > 1:
        print_arms(f"mean of {len(trials)} seeds", trials)
        print_comparisons(trials)


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(seed) for seed in sys.argv[2:]] or SEEDS)
