"""The questions that set up a run, and the experiment.toml that their answers make."""

import os
import re
import shlex
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, get_args

import tomlkit

from llmobs_tui.engine.core.config.experiment import DataConfig
from llmobs_tui.engine.core.config.loading import CONFIG_NAME, parse_toml, read_config_text
from llmobs_tui.engine.core.config.models import Role
from llmobs_tui.engine.core.config.scorers import SCORERS
from llmobs_tui.engine.core.config.template import render_config
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.messages import at
from llmobs_tui.engine.core.values import Fields, Json, as_text
from llmobs_tui.engine.data.columns import plain_name
from llmobs_tui.engine.data.records import DATA_SUFFIXES
from llmobs_tui.engine.jobs.suggest import (
    ROWS_SAMPLED,
    Suggestions,
    preview,
    suggest_columns,
    suggest_settings,
)

_APP_KINDS = ("callable", "command", "prompt", "url")
_COLUMNS = ("input", "expected", "id")
_BUILT_IN = 'The built-in scorer "{}" compares the output with the reference.'
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")


class Field(NamedTuple):
    name: str
    key: str  # in experiment.toml, with a dot after its table
    label: str
    hint: str
    example: str = ""
    choices: tuple[str, ...] | None = None  # empty: the data file's columns
    is_for_search: bool = False  # not asked when the app is only scored
    suffixes: tuple[str, ...] | None = None  # of the files to pick from; empty: any file


_SECTIONS: dict[str, list[Field]] = {
    "What counts": [
        Field(
            "goal",
            "goal",
            "Goal",
            "What should get better.",
            "e.g. Route each ticket to the right team.",
            is_for_search=True,
        ),
        Field(
            "files",
            "files_to_optimize",
            "Files",
            "The files, folders or globs that a change may edit, with commas between. ^o browses.",
            "e.g. rules.txt, prompts/",
            is_for_search=True,
            suffixes=(),
        ),
    ],
    "Cases": [
        Field(
            "data",
            "local_dataset_path",
            "Data file",
            "CSV, TSV, JSONL, JSON or .xlsx. ^o browses.",
            "e.g. cases.csv",
            suffixes=tuple(DATA_SUFFIXES),
        ),
        Field("input", "data.input", "Input", "The column that the app is given.", choices=()),
        Field(
            "expected",
            "data.expected",
            "Expected",
            "The reference. Optional for a judge.",
            choices=(),
        ),
        Field(
            "id",
            "data.id",
            "Id",
            "A column that names each case. Without one, ids come from the content.",
            choices=(),
        ),
    ],
    "App and scoring": [
        Field(
            "app_kind",
            "",
            "App is a",
            "A Python callable, a long-lived command that speaks JSON lines, a system prompt, or "
            "an address that takes a POST.",
            choices=_APP_KINDS,
        ),
        Field(
            "app",
            "",
            "App",
            "module:function, a command line, the prompt's file, or the address.",
            "e.g. router:route",
        ),
        Field(
            "scorer",
            "scorer.kind",
            "Scorer",
            "How an output is compared with its reference. A judge is a model.",
            choices=tuple(SCORERS),
        ),
        Field(
            "evaluators",
            "evaluators",
            "Criteria",
            "How one case is scored, in words. A judge gets this as it is.",
            "e.g. 1 if the answer follows the policy, else 0.",
        ),
    ],
    "Model": [
        Field(
            "provider",
            "model.provider",
            "Provider",
            "It describes, groups, proposes and judges. openai is any compatible server, and "
            "local is the embedded model, which needs no key.",
            choices=("openai", "anthropic", "azure", "bedrock", "vertex", "local"),
        ),
        Field("model", "model.name", "Model", "The model's name."),
        Field(
            "base_url",
            "model.base_url",
            "Server",
            "Only for a server other than the provider's.",
            "optional",
        ),
        Field(
            "key_variable",
            "model.api_key_env",
            "Key variable",
            "The name of the environment variable that holds the key, never the key itself.",
            "optional: OPENAI_API_KEY or ANTHROPIC_API_KEY, by provider",
        ),
    ],
    "Run": [
        Field(
            "proposer",
            "proposer.kind",
            "Changes by",
            "The model proposes each change, or you make it in your editor.",
            choices=("model", "human"),
            is_for_search=True,
        ),
        Field(
            "iterations",
            "max_iterations",
            "Iterations",
            "How many changes to try.",
            "optional: 5",
            is_for_search=True,
        ),
        Field(
            "cost_usd",
            "app.cost_usd",
            "App's cost",
            "The dollars of one call of the app, where they are neither seen nor reported.",
            "optional: 0 if it is free",
        ),
        Field(
            "max_usd",
            "budget.max_usd",
            "Max dollars",
            "It stops before it would spend more. Every call then needs a known cost.",
            "optional: no cap",
        ),
        Field(
            "max_calls",
            "budget.max_calls",
            "Max calls",
            "It stops before it would make more calls, of the app and the models together.",
            "optional: no cap",
        ),
        Field(
            "experiment",
            "datadog.create_experiment",
            "Datadog",
            "Give a name to create a Datadog experiment and report each iteration to it. "
            "It needs DD_API_KEY and DD_APP_KEY in the environment.",
            "optional: name of an experiment to create",
            is_for_search=True,
        ),
        Field(
            "project",
            "project_id",
            "Project id",
            "The id of the Datadog project that the experiment goes into.",
            "only with a Datadog experiment",
            is_for_search=True,
        ),
    ],
}
FIELDS = {field.name: field for fields in _SECTIONS.values() for field in fields}


class InvalidAnswer(InputError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{FIELDS[field].label} {problem}")
        self.field = field


@dataclass(frozen=True)
class Sample:
    """The start of a data file, and the columns that are likely to be wanted."""

    columns: list[str]
    records: list[Fields]
    likely: dict[str, str]


@dataclass(frozen=True)
class Form:
    """Filled from the saved config, or else from the folder. Other settings are kept."""

    path: Path
    searches: bool  # otherwise the app is only scored
    settings: Fields
    is_saved: bool
    found: Suggestions

    @classmethod
    def of(cls, folder: Path, found: Suggestions, *, searches: bool) -> Self:
        """Raises `InputError` for a saved file that is no TOML."""
        path = folder / CONFIG_NAME
        if path.is_file():
            return cls(path, searches, parse_toml(read_config_text(path), path), True, found)
        return cls(path, searches, suggest_settings(folder, found), False, found)

    @property
    def sections(self) -> dict[str, list[Field]]:
        return {
            heading: asked
            for heading, fields in _SECTIONS.items()
            if (asked := [each for each in fields if self.searches or not each.is_for_search])
        }

    def asks_criteria(self, scorer: str) -> bool:
        """A judge needs them, and so does a run's proposer where the scorer is the user's code."""
        if scorer not in SCORERS:
            return self.searches
        return SCORERS[scorer].needs_judge and not _get(self.settings, "scorer.rubric")

    @property
    def saved_answers(self) -> dict[str, str]:
        settings = self.settings
        answers = {name: _answer(settings, field) for name, field in FIELDS.items()}
        kind = next((each for each in _APP_KINDS if _get(settings, f"app.{each}")), "callable")
        app = _get(settings, f"app.{kind}") or ""
        answers["app_kind"] = kind
        answers["app"] = shlex.join(map(str, app)) if isinstance(app, list) else as_text(app)
        # The form cannot set these two up, but it offers to leave them as they are.
        if scorer := _get(settings, "scorer.callable"):
            answers["scorer"] = as_text(scorer)
        elif _get(settings, "scorer.rubric"):
            answers["scorer"] = "judge"
        if _get(settings, "proposer.command"):
            answers["proposer"] = "command"
        return answers

    @property
    def first_answers(self) -> dict[str, str]:
        """A blank is filled in where the folder has just one likely answer."""
        answers = self.saved_answers
        for name, likely in self.likely_answers.items():
            if len(likely) == 1 and not answers[name] and not self._has_other_source(name):
                answers[name] = likely[0]
        return answers

    @property
    def likely_answers(self) -> dict[str, list[str]]:
        return {"data": list(self.found.data_files), "app": self.found.functions}

    def sample(self, name: str) -> Sample:
        path = self.path.parent / name
        if not os.path.isfile(path):
            raise InputError("There is no such file.")
        try:
            columns, records = preview(path, ROWS_SAMPLED)
        except (InputError, OSError) as error:
            raise InputError(str(error).replace(str(path), name)) from None
        likely, saved = suggest_columns(columns, records), self.saved_answers
        if name == saved["data"]:
            if self.is_saved:
                # A guess must not add a column that the saved config does not use.
                likely = {r: c for r, c in likely.items() if r == "input" or _is_default(r, c)}
            likely |= {role: saved[role] for role in _COLUMNS if saved[role]}
        return Sample(columns, records, likely)

    def config_text(self, given: Mapping[str, str]) -> str | None:
        """None where the saved file has these answers already. Raises `InputError`."""
        saved = self.saved_answers
        answers = saved | dict(given)
        answers["evaluators"] = self._criteria(answers)
        for name in self._required(answers):
            if not answers[name]:
                raise InvalidAnswer(name, f"is needed. {FIELDS[name].hint}")
        changed = [
            name
            for name, answer in answers.items()
            if answer != saved[name] and (saved[name] or not _is_default(name, answer))
        ]
        if self.is_saved and not changed:
            return None
        # Read again, since a person may have edited it while the form was open.
        text = read_config_text(self.path) if self.path.is_file() else None
        if text is not None:
            parse_toml(text, self.path)  # for its message
        settings = deepcopy(self.settings) if text is None else tomlkit.parse(text)
        for name in changed:
            _change(settings, name, answers)
        return render_config(settings) if text is None else tomlkit.dumps(settings)

    def _criteria(self, answers: Mapping[str, str]) -> str:
        """A run must state them, and a built-in scorer leaves nothing to ask."""
        scorer, saved = answers["scorer"], self.saved_answers
        was_stated = answers["evaluators"] == _BUILT_IN.format(saved["scorer"])
        given = "" if was_stated and scorer != saved["scorer"] else answers["evaluators"]
        is_plain = scorer in SCORERS and not SCORERS[scorer].needs_judge
        return given or (_BUILT_IN.format(scorer) if self.searches and is_plain else "")

    def _required(self, answers: Mapping[str, str]) -> list[str]:
        names = ["goal", "files"] if self.searches else []
        if not self._has_other_source("data"):
            names += ["data"] if self.is_saved else ["data", "input"]
        names.append("app")
        if self.asks_criteria(answers["scorer"]):
            names.append("evaluators")
        # A saved run in which no model proposes may describe nothing either.
        proposes = self.searches and (answers["proposer"] == "model" or not self.is_saved)
        asks_model = proposes or answers["scorer"] == "judge" or answers["app_kind"] == "prompt"
        # A saved file may have a model for each role, which the plan checks.
        has_roles = any(_get(self.settings, f"model.{role}") for role in get_args(Role))
        if asks_model and answers["provider"] != "local" and not has_roles:
            names.append("model")
        return [*names, "project"] if answers["experiment"] else names

    def _has_other_source(self, name: str) -> bool:
        sources = ("dataset_id", "ml_app", "trace_ids")
        return name == "data" and any(key in self.settings for key in sources)


def config_bytes(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def save_config(path: Path, text: str, replaced: bytes | None) -> None:
    """`replaced` is what the file held when `text` was made from it."""
    if config_bytes(path) != replaced:
        raise InputError(
            f"{path.name} has changed since this plan was made. Go back to the form and on again, "
            "and both those edits and your answers are kept."
        )
    # The file is the user's own, so nothing in it is masked.
    write_atomically(path.resolve(), text, mask=str)


def _is_default(name: str, answer: str) -> bool:
    """Of a column: whether it is found without being named."""
    return name in _COLUMNS and plain_name(answer) == plain_name(getattr(DataConfig(), name))


def _get(settings: Json, key: str) -> Json:
    return at(settings, *key.split("."))


def _put(settings: Fields, key: str, value: Json) -> None:
    """None takes the key out."""
    table, _, name = key.rpartition(".")
    if table:
        if not isinstance(settings.get(table), dict):
            settings[table] = {}
        settings = settings[table]
    if value is None:
        settings.pop(name, None)
    else:
        settings[name] = value


def _answer(settings: Fields, field: Field) -> str:
    value = _get(settings, field.key)
    if value is None:
        return field.choices[0] if field.choices else ""
    return ", ".join(map(str, value)) if isinstance(value, list) else as_text(value).strip()


def _change(settings: Fields, name: str, answers: Mapping[str, str]) -> None:
    if name in ("app", "app_kind"):
        for kind in _APP_KINDS:
            _put(settings, f"app.{kind}", None)
        kind = answers["app_kind"]
        if kind == "prompt":
            for key in ("python", "link"):
                _put(settings, f"app.{key}", None)
        _put(settings, f"app.{kind}", _command(answers) if kind == "command" else answers["app"])
        return
    if replaced := {"scorer": "scorer.callable", "proposer": "proposer.command"}.get(name):
        _put(settings, replaced, None)
    if name == "scorer":
        for key in ("scorer.rubric", "scorer.yes_no"):
            _put(settings, key, None)
    _put(settings, FIELDS[name].key, _value(name, answers[name]) if answers[name] else None)


def _command(answers: Mapping[str, str]) -> list[str]:
    try:
        return shlex.split(answers["app"])
    except ValueError as error:
        raise InvalidAnswer("app", f"is no command line: {error}.") from error


def _value(name: str, answer: str) -> Json:
    if name == "files":
        return [path for each in answer.split(",") if (path := each.strip())]
    if name in ("iterations", "max_calls"):
        if not re.fullmatch(r"[0-9]{1,12}|[0-9]{1,3}(,[0-9]{3}){1,3}", answer):
            raise InvalidAnswer(name, "must be a whole number.")
        return int(answer.replace(",", ""))
    if name in ("cost_usd", "max_usd"):
        # "2,50" is two and a half in one country, and a slip for 250 in another.
        if not (found := re.fullmatch(r"\$? ?([0-9]{1,9}\.?[0-9]*|\.[0-9]+)", answer)):
            raise InvalidAnswer(name, "must be an amount such as 5 or 2.50, with no comma.")
        return float(found[1])
    if name == "key_variable" and not (_VARIABLE.fullmatch(answer) or answer in os.environ):
        raise InvalidAnswer(name, "must be a variable's name, such as MY_API_KEY, and not the key.")
    return answer
