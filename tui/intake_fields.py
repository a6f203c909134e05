"""The intake form's fields, and the experiment.toml that their answers make."""

import shlex
from collections.abc import Mapping
from typing import NamedTuple, get_args

from llmobs_tui.engine.config.experiment import ScorerKind
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.values import Json


class Field(NamedTuple):
    name: str
    label: str
    hint: str
    example: str = ""
    choices: tuple[str, ...] | None = None


SECTIONS: dict[str, list[Field]] = {
    "What to improve": [
        Field("goal", "Goal", "What should get better.", "Route each ticket to the right team."),
        Field(
            "evaluators",
            "Evaluators",
            "How one case is scored, in words. A judge gets this as it is.",
            "1 if the route equals the label, else 0.",
        ),
        Field(
            "files",
            "Files",
            "The files, folders or globs that a change may edit, with commas between. ^o browses.",
            "rules.txt, prompts/",
        ),
    ],
    "Cases": [
        Field("data", "Data file", "CSV, TSV, JSONL, JSON or .xlsx. ^o browses.", "cases.csv"),
        Field("input", "Input", "The column that the app is given.", choices=()),
        Field("expected", "Expected", "The reference. A judge can do without one.", choices=()),
    ],
    "App and scoring": [
        Field(
            "app_kind",
            "App is a",
            "A Python callable, a long-lived command that speaks JSON lines, or a system prompt.",
            choices=("callable", "command", "prompt"),
        ),
        Field(
            "app", "App", "module:function, a command line, or the prompt's file.", "router:route"
        ),
        Field(
            "scorer",
            "Scorer",
            "How an output is compared with its reference. A judge is a model.",
            choices=get_args(ScorerKind),
        ),
    ],
    "Model and run": [
        Field(
            "provider",
            "Provider",
            "It describes, groups, proposes and judges. openai is any compatible server, and "
            "local is the embedded model, which needs no key.",
            choices=("openai", "anthropic", "local"),
        ),
        Field("model", "Model", "The model's name. The key is read from the environment."),
        Field("base_url", "Server", "Only for a server other than the provider's.", "optional"),
        Field(
            "proposer",
            "Changes by",
            "The model proposes each change, or you make it in your editor.",
            choices=("model", "human"),
        ),
        Field("iterations", "Iterations", "How many changes to try.", "5"),
        Field(
            "experiment",
            "Datadog",
            "Give a name to create a Datadog experiment and report each iteration to it. "
            "It needs DD_API_KEY and DD_APP_KEY in the environment.",
            "optional: name of an experiment to create",
        ),
        Field(
            "project",
            "Project id",
            "The id of the Datadog project that the experiment goes into.",
            "only with a Datadog experiment",
        ),
    ],
}
FIELDS = {field.name: field for fields in SECTIONS.values() for field in fields}


class Unanswered(InputError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{FIELDS[field].label} {problem}")
        self.field = field


def config_values(answers: Mapping[str, str], suggested: Mapping[str, Json]) -> dict[str, Json]:
    """For `render_config`. `suggested` is what could be read off the project's folder."""
    required = ["goal", "evaluators", "files", "data", "input", "app"]
    required += ["model"] * (answers["provider"] != "local")
    for name in required + ["project"] * bool(answers["experiment"]):
        if not answers[name]:
            raise Unanswered(name, f"is needed. {FIELDS[name].hint}")
    if answers["iterations"] and not answers["iterations"].isdecimal():
        raise Unanswered("iterations", "must be a whole number.")
    kind = answers["app_kind"]
    try:
        app = shlex.split(answers["app"]) if kind == "command" else answers["app"]
    except ValueError as error:
        raise Unanswered("app", f"is no command line: {error}.") from error
    given = {name: answer or None for name, answer in answers.items()}
    values = {
        "goal": given["goal"],
        "evaluators": given["evaluators"],
        "files_to_optimize": [
            name for each in answers["files"].split(",") if (name := each.strip())
        ],
        "local_dataset_path": given["data"],
        "max_iterations": int(answers["iterations"]) if given["iterations"] else None,
        "data": {"input": given["input"], "expected": given["expected"]},
        "app": (suggested["app"] if kind != "prompt" else {}) | {kind: app},
        "scorer": {"kind": given["scorer"]},
        "model": {
            "provider": given["provider"],
            "name": given["model"],
            "base_url": given["base_url"],
        },
        "proposer": {"kind": "human"} if given["proposer"] == "human" else {},
        "project_id": given["project"],
        "datadog": given["experiment"] and {"create_experiment": given["experiment"]},
    }
    return dict(suggested) | values
