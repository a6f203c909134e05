"""GEPA's side of the gain benchmark. It runs in GEPA's own environment.

A job comes in as JSON, and a line goes out for each task: its held-out gain at each budget.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import gepa
from gepa.strategies.proposal_sampling import SameParentSampling
from gepa.strategies.proposal_selection import TopKImprovements

from benchmarks.gain_tasks import PROPOSAL_CALLS, SETTINGS, Task, make_task


class Adapter:
    def __init__(self, task: Task, selection: list[int]) -> None:
        self._task, self._selection = task, selection
        self.calls = 0
        self.scored: list[tuple[int, float, tuple[str, ...]]] = []  # calls by then, mean, version

    def evaluate(self, batch, candidate, capture_traces=False):
        task, version = self._task, tuple(candidate["changes"].split())
        routes = [task.route(version, case) for case in batch]
        scores = [float(task.labels[c] == route) for c, route in zip(batch, routes, strict=True)]
        self.calls += len(batch)
        if batch == self._selection:
            self.scored.append((self.calls, sum(scores) / len(scores), version))
        return gepa.EvaluationBatch(routes, scores, batch if capture_traces else None)

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        scored = zip(eval_batch.trajectories, eval_batch.scores, strict=True)
        return {"changes": [{"case": case} for case, score in scored if score < 1]}

    def propose_new_texts(self, candidate, reflective_dataset, components_to_update):
        failures = [row["case"] for row in reflective_dataset["changes"]]
        self.calls += PROPOSAL_CALLS
        change = self._task.propose(tuple(candidate["changes"].split()), failures)
        return {"changes": f"{candidate['changes']} {change}"} if change else {}


class Silence:
    """GEPA's default logger prints, and standard output belongs to the results."""

    def log(self, message: str) -> None:
        pass


def gains(task: Task, budgets: Sequence[int], settings: dict) -> list[float]:
    """GEPA takes no account of its budget, so one run gives its best at each smaller one."""
    cases = list(range(task.setting.val_count))
    cut = round(len(cases) * (1 - settings["selection_share"]))
    adapter = Adapter(task, cases[cut:])
    gepa.optimize(
        seed_candidate={"changes": ""},
        trainset=cases[:cut] or cases,
        valset=cases[cut:],
        adapter=adapter,
        stop_callbacks=lambda state: adapter.calls >= max(budgets) * len(cases),
        reflection_minibatch_size=settings["minibatch"],
        candidate_selection_strategy=settings["parent"],
        sampling_strategy=SameParentSampling(settings["proposals"]),
        selection_strategy=TopKImprovements(settings["scored"]),
        seed=task.seed,
        logger=Silence(),
    )
    by_then = ([s for s in adapter.scored if s[0] <= passes * len(cases)] for passes in budgets)
    return [task.held_out_gain(max(each, key=lambda s: s[1])[2]) for each in by_then]


def main() -> None:
    job = json.load(sys.stdin)
    for setting in SETTINGS:
        for seed in job["seeds"]:
            task = make_task(setting, seed, Path(job["data"]), Path(job["embeddings"]))
            print(json.dumps([str(setting), gains(task, job["budgets"], job["settings"])]))


if __name__ == "__main__":
    main()
