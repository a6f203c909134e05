"""The demo's router on one seed's tickets, and each optimiser's attempt at improving it."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from hashlib import sha256
from importlib.util import module_from_spec, spec_from_file_location
from math import isclose
from pathlib import Path
from statistics import fmean

from benchmarks import gain_proposer
from benchmarks.demo_banking77 import write_choice
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.jobs.demo.project import open_project, own_tickets, write_project
from llmobs_tui.engine.jobs.prepare import create_run, plan_run
from llmobs_tui.engine.jobs.run import drive
from llmobs_tui.engine.models.local.embeddings import embed
from tests.support import git

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Outcome:
    gain: float  # in held-out accuracy, of the version that was best on validation
    calls: int  # of the app, before the held-out test
    changes: int  # proposed
    measured: int  # changes that passed the cheap first check and were scored in full


class Task:
    """One seed's project. Every arm gets its cases, its split and its starting phrases."""

    def __init__(self, data: Path, seed: int, folder: Path, embeddings: Path) -> None:
        self.seed, self.project = seed, folder / "router"
        write_choice(data, seed, folder / "tickets.csv")
        tickets = own_tickets(folder / "tickets.csv")
        write_project(self.project, tickets)
        (self.project / ".embeddings").symlink_to(embeddings)
        _embed_ahead([each.text for each in (*tickets.phrases, *tickets.cases)], embeddings)
        plan = plan_run(self.experiment())
        self.val, self.test = plan.val, plan.test
        self.phrases = (self.project / "phrases.txt").read_text(encoding="utf-8")
        self.router = Router(self.project, folder / "copy")
        self.baseline = self.router.accuracy(self.phrases, self.test)

    def experiment(self, **settings: Json) -> Experiment:
        demo = open_project(self.project)
        proposer = {"command": [sys.executable, "-X", "utf8", gain_proposer.__file__]}
        changed = {"seed": self.seed, "proposer": proposer} | settings
        config = Config.model_validate(demo.config.model_dump(exclude_unset=True) | changed)
        return replace(demo, config=config)

    def gain_of(self, phrases: str) -> float:
        return self.router.accuracy(phrases, self.test) - self.baseline


class Router:
    """The project's own router.py, loaded here, with a phrases.txt outside the repository."""

    def __init__(self, project: Path, folder: Path) -> None:
        folder.mkdir()
        (folder / ".embeddings").symlink_to(project / ".embeddings")
        spec = spec_from_file_location("router", project / "router.py")
        self._module = module_from_spec(spec)
        spec.loader.exec_module(self._module)
        self._module.HERE = folder
        self._module.meaning_of = cache(self._module.meaning_of)

    def routes(self, phrases: str, tickets: Sequence[str]) -> list[str]:
        (self._module.HERE / "phrases.txt").write_text(phrases, encoding="utf-8")
        self._module.team_centres.cache_clear()
        return [self._module.route(ticket) for ticket in tickets]

    def accuracy(self, phrases: str, cases: Sequence[Case]) -> float:
        routes = self.routes(phrases, [case.input for case in cases])
        return fmean(team == case.expected for team, case in zip(routes, cases, strict=True))


def run_ours(task: Task, **settings: Json) -> Outcome:
    experiment = task.experiment(**settings)
    state = drive(create_run(plan_run(experiment)), experiment=experiment).state
    if state.final is None:
        raise RuntimeError(f"The run ended {state.status}: {state.status_reason}")
    # Not `final.best_sha`, which falls back to the baseline when the held-out test shows no gain.
    gain = task.gain_of(git(task.project, "show", f"{state.best.sha}:phrases.txt"))
    if (own := state.final.held_out) and not isclose(own.delta, gain, abs_tol=1e-9):
        raise RuntimeError(f"The run measured a gain of {own.delta}, and the benchmark {gain}.")
    tests = [each.opened for each in state.evaluations.values() if each.opened.split == "test"]
    calls = state.spend["app"].calls - sum(test.case_count * test.passes for test in tests)
    measured = sum(row.decision != "no_change" for row in state.rows[1:])
    return Outcome(gain, calls, len(state.changes), measured)


def run_gepa(task: Task, python: Path, budget: int, settings: dict[str, Json]) -> Outcome:
    cases = [{"input": case.input, "expected": case.expected} for case in task.val]
    job = {"cases": cases, "phrases": task.phrases, "seed": task.seed}
    reply: Json = job | {"budget": budget, "settings": settings}
    command, calls = [python, "-m", "benchmarks.gain_gepa"], 0
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        while True:
            print(json.dumps(reply), file=peer.stdin, flush=True)
            if not (line := peer.stdout.readline()):
                raise RuntimeError(f"GEPA exited with status {peer.wait()} and no result.")
            message = json.loads(line)
            if "winner" in message:
                gain = task.gain_of(message["winner"])
                return Outcome(gain, calls, message["changes"], message["measured"])
            reply = task.router.routes(message["phrases"], message["tickets"])
            calls += len(reply)


def _embed_ahead(texts: Sequence[str], embeddings: Path) -> None:
    """Fills the router's cache in batches, which is quicker than its one text at a time."""
    files = {text: embeddings / sha256(text.encode()).hexdigest() for text in texts}
    absent = [text for text, file in files.items() if not file.exists()]
    for text, vector in zip(absent, embed(absent), strict=True):
        files[text].write_bytes(vector.tobytes())
