"""A metric, a gate or a variant, added to experiment.toml with all else left as it is."""

import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import tomlkit

from llmobs_tui.engine.core.config.loading import (
    load_experiment,
    parse_experiment,
    parse_toml,
    read_config_text,
)
from llmobs_tui.engine.core.config.scorers import SCORERS
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import looks_secret
from llmobs_tui.engine.core.values import Fields, Json, as_text
from llmobs_tui.engine.jobs.evaluation import plan_evaluation
from llmobs_tui.engine.jobs.form import config_bytes, save_config

_OF_THE_CALL = ("cost", "latency", "tokens")
METRIC_KINDS = [*dict.fromkeys(["judge", "recall", *_OF_THE_CALL, "callable", *SCORERS])]
_NEEDED = ("name", "evaluators", "callable")
_NUMBERS = ("min", "max", "min_score", "max_score", "max_broken")


class Question(NamedTuple):
    key: str
    label: str
    example: str = ""
    answer: str = ""


_OF_A_KIND = {
    "judge": Question("evaluators", "Criteria", "1 if the passages support the answer, else 0."),
    "callable": Question("callable", "Function", "checks:is_polite"),
    "regex": Question("pattern", "Pattern", "optional: in place of each reference"),
    "recall": Question("column", "Column", "optional: what to retrieve, if not the reference"),
}


@dataclass(frozen=True)
class Addition:
    path: Path
    table: str  # "metrics", "gate" or "variants"
    title: str
    questions: list[Question]
    fixed: Fields

    @classmethod
    def metric(cls, path: Path, kind: str) -> "Addition":
        fixed: Fields = {kind: True} if kind in _OF_THE_CALL else {"kind": kind}
        # What the app retrieved, or which tools it called, is what most such judges are about.
        fixed = {"callable": {}, "judge": fixed | {"see_trace": True}}.get(kind, fixed)
        questions = [
            Question("name", "Name", "faithfulness", "" if kind in ("judge", "callable") else kind),
            *filter(None, [_OF_A_KIND.get(kind)]),
            Question("min", "At least", "optional: a bound on its mean"),
            Question("max", "At most", "optional"),
        ]
        return cls(path, "metrics", f"New metric: {kind}", questions, fixed)

    @classmethod
    def gate(cls, path: Path) -> "Addition":
        config = load_experiment(path, searches=False).config
        now = config.gate.model_dump(exclude_none=True) if config.gate else {}
        limit = "min_score" if config.direction == "maximize" else "max_score"
        asked = [
            Question(limit, "Worst score", "0.9"),
            Question("must_pass", "Must pass", "optional: a column that marks such cases"),
            Question("max_broken", "Most broken", "optional: for `compare`"),
        ]
        questions = [each._replace(answer=as_text(now.get(each.key, ""))) for each in asked]
        return cls(path, "gate", "The gate", questions, {})

    @classmethod
    def variant(cls, path: Path) -> "Addition":
        asked = [Question("env", "Variables", "MODEL=small TOP_K=5")]
        if load_experiment(path, searches=False).config.app.prompt:
            asked = [Question("model", "Model", "optional"), Question("prompt", "Prompt", "a file")]
        return cls(path, "variants", "New variant", [Question("name", "Name", "small"), *asked], {})

    def save(self, answers: Mapping[str, str]) -> None:
        """Raises `InputError`, with the file as it was, unless an evaluation could start."""
        labels = {each.key: each.label for each in self.questions}
        values = {key: _value(key, labels[key], text) for key, text in answers.items() if text}
        if blank := [labels[key] for key in labels if key in _NEEDED and key not in values]:
            raise InputError(f"Fill in {blank[0]}.")
        before, text = config_bytes(self.path), read_config_text(self.path)
        parse_toml(text, self.path)  # for its message
        document = tomlkit.parse(text)
        self._add(document, values)
        changed = tomlkit.dumps(document)
        experiment = parse_experiment(changed, self.path, searches=False)
        plan_evaluation(experiment, [answers["name"]] if self.table == "variants" else [])
        save_config(self.path, changed, before)

    def _add(self, document: Fields, values: Fields) -> None:
        if self.table == "metrics":
            metric = {"name": values["name"]} | self.fixed | values
            if document.get("metrics"):
                document["metrics"].append(metric)
            else:
                document.pop("metrics", None)
                document["metrics"] = [metric]
        elif self.table == "gate":
            gate = document.setdefault("gate", {})
            for question in self.questions:
                if question.key not in values:
                    gate.pop(question.key, None)
                elif gate.get(question.key) != values[question.key]:
                    gate[question.key] = values[question.key]
            if not gate:
                del document["gate"]
        elif (name := values.pop("name")) in document.get("variants", {}):
            raise InputError(f'There is a variant "{name}" already.')
        elif "variants" in document:
            # A heading among dotted keys would take in the keys that follow it.
            has_heading = re.search(r"(?m)^\s*\[\s*variants", tomlkit.dumps(document))
            document["variants"][name] = values if has_heading else _inline(values)
        else:
            document["variants"] = {name: values}


def _value(key: str, label: str, text: str) -> Json:
    if key in _NUMBERS:
        try:
            number = int(text) if text.isdecimal() else float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"{label} must be a number such as 2 or 0.9, with no comma.")
        return number
    if key not in ("env", "model"):
        return text
    return _inline({"name": text} if key == "model" else _variables(text))


def _inline(values: Fields) -> Json:
    inline = tomlkit.inline_table()
    inline.update(values)
    return inline


def _variables(text: str) -> dict[str, str]:
    try:
        variables = dict(each.split("=", 1) for each in shlex.split(text))
    except ValueError:
        raise InputError("Write each variable as NAME=value, with spaces between them.") from None
    if secret := next(filter(looks_secret, variables), None):
        raise InputError(f"{secret} looks like a key, and keys are never written in this file.")
    return variables
