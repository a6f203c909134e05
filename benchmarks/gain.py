"""Held-out gain beside GEPA's, with the same apps, cases, proposers and budgets.

    python -m benchmarks.gain FOLDER [SEED ...]
    python -m benchmarks.gain FOLDER --tune-gepa [SEED ...]

FOLDER holds train.csv and test.csv of BANKING77 (PolyAI; Casanueva et al., 2020; CC BY 4.0).

Our side is the real search, log, budget, briefing and census (the embedded one, whose descriptions
of a wrong label are made by code and cost no call). Git and the workers are simulated. These
changes only add lines, so, as in a real run, one moves onto any that came meanwhile. It conflicts
when one for the same intent is dropped beneath it. No model proposes: see gain_tasks.py.

A budget is counted in passes over the validation cases, and covers proposals and the baseline. The
held-out gain is measured outside it, of the version that each side found best on validation.
Both sides' settings were chosen on seeds below 1000. A missed target is exit status 1.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.gain_tasks import PROPOSAL_CALLS, SETTINGS, Task, make_task, texts_in
from benchmarks.peers import PEERS, peer_python
from llmobs_tui.engine.apps.app import AppResult
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.models.local import embeddings
from llmobs_tui.engine.search.proposers.proposal import Briefing, ProposalFailed
from tests.fakes.simulation import Changes, Simulation, begin_run, changes_in, finish_run

ROOT = Path(__file__).parent.parent
SEEDS = range(1000, 1048)  # with fewer, the standard error is as large as the targets' margins
TUNING_SEEDS = range(100, 108)
OUR_BUDGETS = (5, 10, 30)
GEPA_BUDGETS = (5, 10, 20, 30)
# Our budget, GEPA's, and the least by which our mean has to lead.
TARGETS = [(5, 10, 0), (5, 20, -0.5), (10, 30, 0)]
MOST_POINTS_BEHIND = 1.5  # on any task at equal cost, beyond the standard error
PROPOSERS, PASSES_SIDE_BY_SIDE = 4, 10

GEPA = "gepa==0.1.4"


class GepaSettings(NamedTuple):
    minibatch: int
    parent: str = "current_best"
    selection_share: float = 1  # of the cases, that select among candidates
    proposals: int = 1  # in one batch
    scored: int = 1  # the best of a batch, that go on to the selection cases


GEPA_GRID = [
    GepaSettings(3, "pareto"),
    GepaSettings(100),
    *(GepaSettings(size, selection_share=share) for size in (10, 30) for share in (1, 0.3)),
    *(
        GepaSettings(size, selection_share=share, proposals=proposals)
        for size in (10, 30)
        for share in (1, 0.3)
        for proposals in (2, 4)
    ),
    GepaSettings(30, proposals=4, scored=4),
    GepaSettings(30, "pareto", proposals=4, scored=2),
]
# By budget, the best of those in --tune-gepa.
GEPA_BEST = {p: GepaSettings(30, selection_share=0.3 if p <= 10 else 1) for p in GEPA_BUDGETS}

# By task and budget, a gain for each seed.
Gains = dict[tuple[str, int], list[float]]


class Ours(Simulation):
    def __init__(self, task: Task) -> None:
        self._task = task
        self._case_of = {text: case for case, text in enumerate(task.texts)}

    def answer(self, changes: Changes, case_input: str) -> AppResult:
        return AppResult(self._task.intents[self._task.route(changes, self._case_of[case_input])])

    async def propose(self, changes: Changes, briefing: Briefing) -> str:
        for _ in range(PROPOSAL_CALLS):
            await self.meter.enter("proposer")
            self.meter.leave("proposer")
        failures = [self._case_of[each.input] for each in briefing.failures]
        if (change := self._task.propose(changes, failures)) is None:
            raise ProposalFailed("These failures give no new line.")
        return change

    def text_of(self, change: str) -> str:
        lines = self._task.lines[change]
        return "\n".join(f"{self._task.intents[intent]} | {text}" for intent, text in lines)

    def replay(self, sha: str, onto: str) -> str | None:
        *below, change = changes_in(sha)
        if set(below) <= set(changes_in(onto)):
            return f"{onto}/{change}"
        return super().replay(sha, onto)

    def conflict(self, change: str, other: str) -> bool:
        ours, theirs = ({intent for intent, _ in self._task.lines[c]} for c in (change, other))
        return not ours.isdisjoint(theirs)


def our_gain(task: Task, passes: int, proposers: int = 1) -> float:
    count = task.setting.val_count
    cases = [Case(str(n), task.texts[n], task.intents[task.labels[n]]) for n in range(count + 1)]
    task.begin()
    with tempfile.TemporaryDirectory() as scratch:
        folder = begin_run(
            Path(scratch),
            cases[:count],
            cases[count:],  # one test case, since the gain is measured outside the run
            search={"proposers": proposers},
            budget={"max_calls": passes * count},
            max_iterations=50,
            plateau=50,
            seed=task.seed,
            census={},
            proposer={"max_failures": 30},  # the proposers read no further
            model={"provider": "local"},
        )
        state = finish_run(folder, Ours(task))
    assert state.calls <= passes * count
    return task.held_out_gain(changes_in(state.best.sha))


def our_gains(data: Path, seeds: Sequence[int], passes: int, proposers: int = 1) -> Gains:
    gains: Gains = defaultdict(list)
    stored, embed, known = embedded_texts(data), embeddings.embed, {}

    def embed_once(texts: Sequence[str]) -> np.ndarray:
        """The census embeds the same few sentences in run after run."""
        if new := [text for text in texts if text not in known]:
            known.update(zip(new, embed(new), strict=True))
        return np.array([known[text] for text in texts])

    with patch.object(embeddings, "embed", embed_once):
        for setting in SETTINGS:
            for seed in seeds:
                task = make_task(setting, seed, data, stored)
                gains[str(setting), passes].append(our_gain(task, passes, proposers))
    return gains


def gepa_python() -> Path:
    return peer_python("gepa", GEPA, "numpy")


def gepa_gains(
    data: Path, seeds: Sequence[int], settings: GepaSettings, budgets: Sequence[int]
) -> Gains:
    job = {
        "data": str(data),
        "embeddings": str(embedded_texts(data)),
        "seeds": list(seeds),
        "budgets": budgets,
        "settings": settings._asdict(),
    }
    command = [gepa_python(), "-m", "benchmarks.gain_gepa"]
    output = subprocess.check_output(command, cwd=ROOT, input=json.dumps(job), text=True)
    gains: Gains = defaultdict(list)
    for task, by_budget in map(json.loads, output.splitlines()):
        for passes, gain in zip(budgets, by_budget, strict=True):
            gains[task, passes].append(gain)
    return gains


def embedded_texts(data: Path) -> Path:
    stored = PEERS / "banking77.npy"
    if not stored.exists():
        PEERS.mkdir(exist_ok=True)
        np.save(stored, embeddings.embed(texts_in(data)))
    return stored


def by_seed(gains: Gains, passes: int) -> list[float]:
    """The mean over tasks."""
    return [fmean(each) for each in zip(*(gains[str(s), passes] for s in SETTINGS), strict=True)]


class Lead(NamedTuple):
    mean: float
    error: float

    def __str__(self) -> str:
        return f"{self.mean:+.1f} ± {self.error:.1f}"


def lead(ours: Sequence[float], theirs: Sequence[float]) -> Lead:
    """Paired by seed, with its standard error."""
    leads = [one - other for one, other in zip(ours, theirs, strict=True)]
    return Lead(fmean(leads), stdev(leads) / len(leads) ** 0.5 if len(leads) > 1 else 0.0)


def meets(what: str, found: Lead, least: float) -> bool:
    is_met = found.mean >= least
    print(f"{what}: {found} (target: {least:+.1f}, {'met' if is_met else 'MISSED'})", flush=True)
    return is_met


def report(ours: Gains, theirs: Gains) -> bool:
    """Whether every target is met."""
    print("Held-out gain in points, by budget in passes")
    print(f"{'':22}{'ours':>18}{'GEPA':>24}{'our lead at equal cost':>39}")
    budgets = "".join(f"{passes:6}" for passes in (*OUR_BUDGETS, *GEPA_BUDGETS))
    print(f"{'':22}{budgets}{''.join(f'{passes:13}' for passes in OUR_BUDGETS)}")
    leads: dict[str, Lead] = {}
    for task in [*map(str, SETTINGS), "mean"]:
        mine, other = (
            {p: by_seed(side, p) if task == "mean" else side[task, p] for p in own}
            for side, own in ((ours, OUR_BUDGETS), (theirs, GEPA_BUDGETS))
        )
        means = "".join(f"{fmean(each):6.1f}" for each in (*mine.values(), *other.values()))
        own = {f"{task} at {p} passes": lead(mine[p], other[p]) for p in OUR_BUDGETS}
        print(f"{task:22}{means}{''.join(f'{each!s:>13}' for each in own.values())}")
        leads |= own
    met = [
        meets(
            f"Our mean at {passes} passes, less GEPA's at {its}",
            lead(by_seed(ours, passes), by_seed(theirs, its)),
            least,
        )
        for passes, its, least in TARGETS
    ]
    where, worst = min(leads.items(), key=lambda each: each[1].mean + each[1].error)
    met.append(meets(f"Least lead, on {where}", worst, -MOST_POINTS_BEHIND - worst.error))
    return all(met)


def tune_gepa(data: Path, seeds: Sequence[int]) -> None:
    print(f"GEPA's mean gain at {GEPA_BUDGETS} passes")
    for settings in GEPA_GRID:
        gains = gepa_gains(data, seeds, settings, GEPA_BUDGETS)
        means = "".join(f"{fmean(by_seed(gains, passes)):6.1f}" for passes in GEPA_BUDGETS)
        print(f"{tuple(settings)!s:36}{means}", flush=True)


def main(data: Path, seeds: Sequence[int]) -> bool:
    print(f"{GEPA}, by budget: {GEPA_BEST}", flush=True)
    # Both are made once, before several processes need them.
    embedded_texts(data)
    gepa_python()
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        jobs = (
            [pool.submit(our_gains, data, seeds, passes) for passes in reversed(OUR_BUDGETS)],
            [
                pool.submit(gepa_gains, data, seeds, best, [passes for passes, _ in group])
                for best, group in groupby(GEPA_BEST.items(), key=lambda each: each[1])
            ],
            [pool.submit(our_gains, data, seeds, PASSES_SIDE_BY_SIDE, PROPOSERS)],
        )
    ours, theirs, side_by_side = (
        {key: gains for job in side for key, gains in job.result().items()} for side in jobs
    )
    is_met = report(ours, theirs)
    found = lead(*(by_seed(each, PASSES_SIDE_BY_SIDE) for each in (side_by_side, ours)))
    what = (
        f"Our mean at {PASSES_SIDE_BY_SIDE} passes with {PROPOSERS} proposers, less that with one"
    )
    return meets(what, found, -found.error) and is_met


if __name__ == "__main__":
    folder, chosen = Path(sys.argv[1]).resolve(), [int(n) for n in sys.argv[2:] if n.isdigit()]
    if "--tune-gepa" in sys.argv:
        tune_gepa(folder, chosen or TUNING_SEEDS)
    elif not main(folder, chosen or SEEDS):
        sys.exit("A target was missed.")
