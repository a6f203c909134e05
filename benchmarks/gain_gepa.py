"""GEPA's side of the gain benchmark. It runs in GEPA's own environment.

The app stays in the parent process, which counts its calls. They exchange JSON lines: a job comes
in, then each request for routes goes out and is answered, and last the result goes out.
"""

import json
import random
from collections import Counter

import gepa

from benchmarks.gain_proposer import appended, new_lines


class RouterAdapter:
    def __init__(self) -> None:
        self.tried: Counter[str] = Counter()
        self.changes = 0

    def evaluate(self, batch, candidate, capture_traces=False):
        send({"phrases": candidate["phrases"], "tickets": [case["input"] for case in batch]})
        routes = json.loads(input())
        scores = [float(case["expected"] == team) for case, team in zip(batch, routes, strict=True)]
        return gepa.EvaluationBatch(routes, scores, batch if capture_traces else None)

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        scored = zip(eval_batch.trajectories, eval_batch.scores, strict=True)
        return {"phrases": [case for case, score in scored if score < 1]}

    def propose_new_texts(self, candidate, reflective_dataset, components_to_update):
        lines = new_lines(candidate["phrases"], reflective_dataset["phrases"], self.tried)
        if not lines:
            return {}
        self.tried.update(lines)
        self.changes += 1
        return {"phrases": appended(candidate["phrases"], lines)}


class Silence:
    """GEPA's default logger prints, and standard output belongs to the exchange."""

    def log(self, message: str) -> None:
        pass


def send(message: dict) -> None:
    print(json.dumps(message), flush=True)


def main() -> None:
    job, adapter = json.loads(input()), RouterAdapter()
    cases, settings = job["cases"], job["settings"]
    random.Random(job["seed"]).shuffle(cases)
    cut = int(len(cases) * settings.pop("train_share", 0))
    result = gepa.optimize(
        seed_candidate={"phrases": job["phrases"]},
        trainset=cases[:cut] or cases,
        valset=cases[cut:],
        adapter=adapter,
        max_metric_calls=job["budget"],
        seed=job["seed"],
        logger=Silence(),
        **settings,
    )
    send(
        {
            "winner": result.best_candidate["phrases"],
            "changes": adapter.changes,
            "measured": result.num_candidates - 1,
        }
    )


if __name__ == "__main__":
    main()
