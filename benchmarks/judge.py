"""Whether the corrected pass rate's interval holds, and how often `--improve` is fooled by noise.

python -m benchmarks.judge [TRIALS] [RUNS]
"""

import json
import random
import re
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np

from llmobs_tui.engine.core.config.rubrics import JudgeTask, Rubric
from llmobs_tui.engine.core.stats import wilson_interval
from llmobs_tui.engine.evaluation.scorers.judge import TASK
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.jobs.judge import plan_judge
from llmobs_tui.engine.jobs.rubric_run import create_rubric_run
from llmobs_tui.engine.models.chat import ChatReply, ChatRequest, Usage
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.review.agreement import corrected_rate

CONVERSATIONS = 2_000
LEAST_COVERAGE, MOST_WIDTH, MOST_FOOLED = 0.93, 0.75, 0.05
# The share of true passes that it passes, and of true failures that it fails.
JUDGES = {
    "a coin": (0.5, 0.5),
    "passes everything": (1.0, 0.0),
    "worse than a coin": (0.3, 0.3),
    "right 70%": (0.7, 0.7),
    "lenient": (0.98, 0.6),
    "right 90%": (0.9, 0.9),
    "right 97%": (0.97, 0.97),
}
RATES = (0.02, 0.1, 0.5, 0.7, 0.9, 0.98)
LABELS = (30, 50, 100, 300)
_CELLS = ((True, 1.0), (True, 0.0), (False, 1.0), (False, 0.0))
_CONFIG = (
    '[model]\nname = "simulated"\nbase_url = "http://127.0.0.1:9"\n[census]\nmax_described = 0\n'
)


def intervals(
    rate: float, judge: tuple[float, float], labels: int, trials: int
) -> tuple[float, float]:
    """How often the interval holds the rate, and its width over that of the labels alone."""
    (tpr, tnr), others = judge, CONVERSATIONS - labels
    chances = [rate * tpr, rate * (1 - tpr), (1 - rate) * (1 - tnr), (1 - rate) * tnr]
    draw = np.random.default_rng([labels, *(round(100 * each) for each in (rate, *judge))])
    tables = draw.multinomial(labels, chances, trials).tolist()
    passes = draw.binomial(others, chances[0] + chances[2], trials).tolist()
    held, width, width_alone = 0, 0.0, 0.0
    for table, passed in zip(tables, passes, strict=True):
        labelled = [cell for cell, count in zip(_CELLS, table, strict=True) for _ in range(count)]
        result = corrected_rate(labelled, _verdicts(passed, others))
        assert result is not None
        (low, high), alone = result.ci95, wilson_interval(table[0] + table[1], labels)
        held += low <= rate <= high
        width, width_alone = width + high - low, width_alone + alone[1] - alone[0]
    return held / trials, width / width_alone


@cache
def _verdicts(passed: int, count: int) -> list[float]:
    return [1.0] * passed + [0.0] * (count - passed)


@dataclass
class _SimulatedModel:
    """As proposer it adds a rule. Each rule fixes one kind of error, or with no `truth` gives the
    judge other verdicts and another leaning, which are no nearer to the labels."""

    seed: int
    truth: list[bool] | None
    label: str = "simulated"
    proposals: int = 0

    async def send(self, request: ChatRequest) -> ChatReply:
        prompt = request.messages[0]["content"]
        rubric = _block("evaluators" if prompt.startswith(TASK) else "file", prompt)
        if not prompt.startswith(TASK):
            self.proposals += 1
            edit = {"path": "rubric.md", "content": f"{rubric}\nRule {self.proposals}."}
            return ChatReply(json.dumps({"summary": "A rule.", "edits": [edit]}), Usage())
        number = int(_block("datapoint_output", prompt))
        if self.truth is None:
            leaning = random.Random(f"{self.seed}:{rubric}").uniform(0.1, 0.9)
            passes = random.Random(f"{self.seed}:{rubric}:{number}").random() < leaning
        else:
            passes = self.truth[number] or f"Rule {number % 4}." not in f"Rule 0.\n{rubric}"
        return ChatReply(json.dumps({"justification": "So.", "score": int(passes)}), Usage())

    async def prepare(self) -> None:
        pass

    async def close(self) -> None:
        pass


def _block(name: str, prompt: str) -> str:
    [text] = re.findall(rf"^<{name}>\n(.*?)\n</{name}>$", prompt, re.DOTALL | re.MULTILINE)
    return str(text)


def improves(labels: int, failures: int, seed: int, *, is_noise: bool) -> bool:
    """One whole `judge --improve`, with only the model's client replaced."""
    failing = set(random.Random(seed).sample(range(labels), failures))
    truth = [number not in failing for number in range(labels)]
    model = _SimulatedModel(seed, None if is_noise else truth)
    with tempfile.TemporaryDirectory() as scratch, patch.object(Models, "_client") as client:
        client.return_value, folder = model, Path(scratch)
        rows = (
            {"id": n, "input": f"{seed}/{n}", "output": str(n), "label": "pass" if ok else "fail"}
            for n, ok in enumerate(truth)
        )
        (log := folder / "logs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (config := folder / "experiment.toml").write_text(_CONFIG)
        task = JudgeTask(
            rubric=Rubric(text="Be right."),
            rubric_path="rubric.md",
            logs=[str(log)],
            labels=str(log),
        )
        state = drive(create_rubric_run(plan_judge(task, config_path=config), folder, 5)).state
    assert state.final is not None, state.status_reason
    return state.final.verdict == "improved"


def main(trials: int = 2_000, runs: int = 100) -> bool:
    print(f"Lowest coverage, of {trials:,} trials at each true rate of {RATES}; width at 0.7")
    print(f"  {'labels':20}" + "".join(f"{labels:>14}" for labels in LABELS))
    lowest = 1.0
    for name, judge in JUDGES.items():
        found = {(n, r): intervals(r, judge, n, trials) for n, r in product(LABELS, RATES)}
        held = {n: min(found[n, rate][0] for rate in RATES) for n in LABELS}
        cells = (f"{held[n]:9.1%} {found[n, 0.7][1]:.2f}" for n in LABELS)
        print(f"  {name:20}{''.join(cells)}", flush=True)
        lowest = min(lowest, *held.values())
    print("Width over that of the labels alone, with a judge right 90% and 100 labels in 2,000")
    widths = {rate: intervals(rate, (0.9, 0.9), 100, trials)[1] for rate in (0.5, 0.7, 0.8, 0.9)}
    print("  " + ", ".join(f"{width:.2f} at a rate of {rate}" for rate, width in widths.items()))
    print(f"--improve ends `improved`, of {runs} runs: on noise / where three rules are missing")
    fooled = 0.0
    for labels, failures in ((40, 20), (100, 10), (100, 30)):
        noise, real = (
            sum(improves(labels, failures, seed, is_noise=each) for seed in range(count)) / count
            for each, count in ((True, runs), (False, max(runs // 5, 1)))
        )
        print(
            f"  {labels} labels, {failures} of them failures: {noise:.1%} / {real:.0%}", flush=True
        )
        fooled = max(fooled, noise)
    # Nearer to an end, 10% of errors swamp the few failures, and the judge has less to add.
    is_narrow = all(width <= MOST_WIDTH for rate, width in widths.items() if rate <= 0.8)
    return lowest >= LEAST_COVERAGE and is_narrow and fooled <= MOST_FOOLED


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else "A target was missed.")
