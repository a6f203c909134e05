"""Small logs of a shop's agent, and an evaluation that runs them again in this process."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.conversation import messages_of, text_of
from llmobs_tui.engine.jobs.evaluation import create_evaluation, plan_evaluation
from llmobs_tui.engine.jobs.job import drive, job_of
from llmobs_tui.engine.store.view import RunView
from tests.projects import toml
from tests.support import write_files


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def called(name, arguments, result):
    """A call and its result."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": "call_1", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
    ]


def log(number=1):
    return [
        {"role": "system", "content": "The logged policy."},
        user(f"Hello, I am customer {number}."),
        assistant("How can I help?"),
        user("Where is order 7?"),
        *called("get_order", {"id": 7}, "in the warehouse"),
        assistant("It has not left yet."),
        user("Bye."),
    ]


def logs(count=1):
    return [{"id": f"c{number}", "messages": log(number)} for number in range(count)]


@dataclass
class Evaluated:
    view: RunView
    result: dict

    def output(self, case="c0", rep=0, version=0):
        return self.view.output(self.view.state.evaluations[version].passes[rep], case)

    def messages(self, case="c0", rep=0, version=0):
        output = self.output(case, rep, version)
        return messages_of(self.view.cases()[case].input, output.trace, output.output)

    def said(self, role, **which):
        return [text_of(each) for each in self.messages(**which) if each["role"] == role]

    def origins(self, role):
        return [each.get("origin") for each in self.messages() if each["role"] == role]

    @property
    def first(self):
        return self.view.state.evaluations[0].passes[0]

    def calls(self, role):
        return getattr(self.view.state.spend.get(role), "calls", 0)


def write_project(folder, *, rows=None, source="", files=None, server=None, **settings):
    """Without `app`, `source` is that of a function `run`. Any output passes, by default."""
    app = settings.pop("app", {})
    form = {} if {"command", "prompt", "url"} & app.keys() else {"callable": "app:run"}
    defaults = {
        "local_dataset_path": "logs.jsonl",
        "app": {"python": sys.executable} | form | app,
        "conversation": {"replay": "logged"},
        "scorer": {"kind": "regex", "pattern": "^"},
        "max_error_rate": 1,
    }
    if server:
        defaults["model"] = server.settings(name="app")
        replay = (defaults | settings)["conversation"]
        if replay and (
            replay["replay"] == "simulated" or (form == {} and "tool_results" not in app)
        ):
            defaults["model"]["simulator"] = {"name": "simulator"}
    written = {
        "logs.jsonl": "".join(json.dumps(row) + "\n" for row in rows or logs()),
        "app.py": dedent(source),
        "prompt.md": "The policy under test.",
        "experiment.toml": toml(defaults | settings),
    }
    write_files(folder, written | (files or {}))
    return Path(folder)


def evaluated(folder, *, plan=None, **project):
    path = write_project(folder, **project) / "experiment.toml"
    planned = plan_evaluation(load_experiment(path, searches=False), **plan or {})
    return resumed(create_evaluation(planned))


def resumed(run_folder):
    job = job_of(RunView.attach(run_folder))
    view = drive(run_folder, job)
    return Evaluated(view, job.to_json(view))
