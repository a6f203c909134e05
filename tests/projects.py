"""A small real project to run experiments on: a keyword router in a git repository.

Each ticket names one topic. `rules.txt` knows only the first, and the default proposer adds a
rule for the first failing ticket's topic, so every iteration really fixes a fifth of the cases.
"""

import json
import sys
from pathlib import Path

from llmobs_tui.engine.api import run_experiment
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from tests.support import cli_json, make_repository

TOPICS = {
    "invoice": "billing",
    "password": "accounts",
    "parcel": "shipping",
    "crash": "engineering",
    "discount": "sales",
}

ROUTER = """\
from pathlib import Path

RULES = [line.split() for line in Path("rules.txt").read_text().splitlines() if line.strip()]


def route(text):
    return next((team for word, team in RULES if word in text.split()), "other")
"""

ADD_A_RULE = """\
failure = briefing["failures"][0]
topic = failure["input"].split()[3]
with open("rules.txt", "a") as rules:
    rules.write(f"{topic} {failure['expected']}\\n")
print(f"Route {topic} to {failure['expected']}")
"""


def tickets(count=100):
    topics = list(TOPICS.items())
    return [
        {
            "id": f"t-{number}",
            "input": f"Please check my {topics[number % 5][0]} under reference R{number:05}X",
            "expected_output": topics[number % 5][1],
        }
        for number in range(count)
    ]


def proposer(body):
    """A proposer script in which `briefing` is already read."""
    return f"import json, os, sys\n\nbriefing = json.load(sys.stdin)\n{body}\n"


def toml(settings):
    """Tables become inline tables, which mean the same."""

    def value(item):
        if isinstance(item, dict):
            pairs = (f"{json.dumps(k)} = {value(v)}" for k, v in item.items() if v is not None)
            return "{ " + ", ".join(pairs) + " }"
        if isinstance(item, list):
            return "[" + ", ".join(map(value, item)) + "]"
        return json.dumps(item)

    return "".join(f"{key} = {value(item)}\n" for key, item in settings.items() if item is not None)


def router_settings(**settings):
    """A keyword replaces the whole key or table of its name, and None removes it."""
    return {
        "goal": "Route each ticket to the right team.",
        "evaluators": "1 if the route equals the label, else 0.",
        "files_to_optimize": ["rules.txt", "router.py"],
        "local_dataset_path": "cases.jsonl",
        "max_iterations": 2,
        "concurrency": 4,
        "app": {"callable": "router:route", "python": sys.executable},
        "census": {"max_described": 0},
        "proposer": {"command": [sys.executable, "propose.py"]},
    } | settings


def router_project(folder, *, cases=None, files=None, **settings):
    rows = tickets() if cases is None else cases
    return make_repository(
        folder,
        {
            "router.py": ROUTER,
            "rules.txt": "invoice billing\n",
            "propose.py": proposer(ADD_A_RULE),
            "cases.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
            "experiment.toml": toml(router_settings(**settings)),
        }
        | (files or {}),
    )


def configure(project, **settings):
    """Write experiment.toml again, as a user would between `run` and `resume`."""
    Path(project, "experiment.toml").write_text(toml(router_settings(**settings)))


def run_project(project, *arguments, **options):
    """The result of the real `llmobs-tui run --json`."""
    return cli_json("run", *arguments, cwd=project, **options)


def run_here(project):
    """The same result from this process, which is quicker where the command is not the point."""
    return run_experiment(Path(project, "experiment.toml"))


def view_of(result):
    return RunView.load(RunFolder(Path(result["run_dir"])))


def decisions(result):
    return [(row["decision"], row["basis"]) for row in result["iteration_results"]]
