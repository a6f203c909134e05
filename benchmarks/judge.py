"""Whether the corrected pass rate's interval holds, and how often `--improve` is fooled by noise.

python -m benchmarks.judge [TRIALS] [RUNS]

The real judges are those of LLMBar, whose verdicts.csv is looked for in ../shared/data/llmbar.
"""

import csv
import json
import random
import re
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np

from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.core.config.rubrics import JudgeTask, Rubric
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.stats import wilson_interval
from llmobs_tui.engine.data.pools import KEY_LENGTH, Pools, Sample
from llmobs_tui.engine.evaluation.scorers.judge import TASK
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.jobs.judge import plan_judge
from llmobs_tui.engine.jobs.rubric_run import create_rubric_run
from llmobs_tui.engine.models.chat import ChatReply, ChatRequest, Usage
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.review.rates import corrected_rate, pass_rate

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
LLMBAR = Path(__file__).resolve().parents[2] / "shared" / "data" / "llmbar" / "verdicts.csv"
# Each step of a log's growth: the conversations that it gains, their pass rate, and new labels.
GROWTHS = {
    "40 good, then 400 bad; no new label": [(40, 1.0, 40), (400, 0.0, 0)],
    "40 good, then 400 bad; 20 new labels": [(40, 0.95, 40), (400, 0.05, 20)],
    "500 at 90%, then 500 at 50%; 5 new": [(500, 0.9, 100), (500, 0.5, 5)],
    "500 at 90%, then 500 at 50%; 50 new": [(500, 0.9, 50), (500, 0.5, 50)],
    "1,000 at 98%, then 100 at 50%; 3 new": [(1000, 0.98, 200), (100, 0.5, 3)],
    "ten days of 200, from 95% to 50%": [(200, 0.95 - day / 20, 10) for day in range(10)],
}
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


def real_judges(labels: int, trials: int) -> list[float]:
    """For each judge, how often the interval holds the share of pairs whose first answer is right.

    Each trial's log is 2,000 draws from the 419 pairs.
    """
    with LLMBAR.open() as file:
        rows = list(csv.DictReader(file))
    truth = np.array([row["label"] == "1" for row in rows])
    draw, held = np.random.default_rng(labels), []
    for judge in (name for name in rows[0] if name.endswith("/plain")):
        said = np.array([{"1": 1.0, "2": 0.0, "": 0.5}[row[judge]] for row in rows])
        count = 0
        for log in draw.integers(len(rows), size=(trials, CONVERSATIONS)):
            labelled = zip(truth[log[:labels]].tolist(), said[log[:labels]].tolist(), strict=True)
            result = corrected_rate([*labelled], said[log[labels:]].tolist())
            assert result is not None
            count += result.ci95[0] <= truth.mean() <= result.ci95[1]
        held.append(count / trials)
    return held


def growing_log(steps: list[tuple[int, float, int]], trials: int) -> tuple[float, float]:
    """How often the interval holds the rate of what it says it covers, and the share covered.

    Labels follow review's random order, and the judge is lenient.
    """
    rates = np.repeat([rate for _, rate, _ in steps], [count for count, _, _ in steps])
    ids = [f"{number:0{KEY_LENGTH}}" for number in range(len(rates))]
    (tpr, tnr), draw, held, covered = JUDGES["lenient"], np.random.default_rng(0), 0, 0.0
    for trial in range(trials):
        if trial % 10 == 0:
            drawn = _sample_as_it_grows(ids, steps, seed=trial)
        passes = draw.random(len(ids)) < rates
        said = (draw.random(len(ids)) < np.where(passes, tpr, 1 - tnr)).astype(float)
        labels = {
            case: Label(case, "pass" if passes[int(case)] else "fail") for case in drawn.labels
        }
        result = pass_rate(
            replace(drawn, labels=labels), dict(zip(ids, said.tolist(), strict=True))
        )
        assert result is not None
        truth = passes[[int(case) for stratum in drawn.strata for case in stratum.ids]].mean()
        held += result.ci95[0] <= truth <= result.ci95[1] + 1e-12
        covered += result.covers / result.total
    return float(held / trials), covered / trials


def _sample_as_it_grows(ids: list[str], steps: list[tuple[int, float, int]], seed: int) -> Sample:
    pools, names, size = Pools(), [], 0
    labels: dict[str, Label] = {}
    for gained, _, count in steps:
        size += gained
        order = [case for case in sample(ids[:size], size, seed) if case not in labels]
        labels |= {case: Label(case, None) for case in order[:count]}
        names += [pools.define(ids[:size], seed)] if count else []
    return pools.strata(names, {case: case for case in ids}).sample(labels)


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
    means = []
    if LLMBAR.is_file():
        print(
            f"The 58 real judges of LLMBar, {trials // 10:,} trials each: mean and lowest coverage"
        )
        for labels in LABELS:
            means.append(fmean(by_judge := real_judges(labels, trials // 10)))
            print(f"  {labels} labels: {means[-1]:.1%}, {min(by_judge):.1%}", flush=True)
    else:
        print(f"The real judges are skipped, as there is no {LLMBAR}")
    print("A log that grows after it was labelled: coverage, and the share that the rate covers")
    for name, steps in GROWTHS.items():
        coverage, share = growing_log(steps, trials)
        print(f"  {name:40}{coverage:7.1%}{share:6.0%}", flush=True)
        means.append(coverage)
    lowest = min(lowest, *means)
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
