"""Reading experiment.toml: the rules that span its tables, and errors that name their line."""

import os
import re
import shlex
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from io import StringIO
from pathlib import Path
from typing import TypeAlias, get_args, get_origin

from dotenv import dotenv_values
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.models import ROLES, ModelConfig, Role
from llmobs_tui.engine.core.config.rubrics import read_rubrics
from llmobs_tui.engine.core.config.section import (
    NOTES_VARIABLE,
    KeyProblem,
    Section,
    parse_notes_variable,
)
from llmobs_tui.engine.core.config.template import toml_value
from llmobs_tui.engine.core.config.unused import check_all_used, left_aside
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import read_text
from llmobs_tui.engine.core.redaction import looks_secret, mask_keys, protect, protect_named
from llmobs_tui.engine.core.values import Json, shorten

CONFIG_NAME = "experiment.toml"
_OF_A_RUN = ("goal", "evaluators", "files_to_optimize")
_CLAMPS = {"max_iterations": (1, 50), "max_runs": (1, 20)}
_NO_CENSUS = "set `max_described = 0` under [census]"
SCORING_ROLES: tuple[Role, ...] = ("app", "simulator", "judge")  # a score rests on these
WITHOUT_MODEL: dict[Role, str] = {
    "app": "give [app] a `callable` or a `command` in place of `prompt`",
    "simulator": 'set `replay = "logged"` under [conversation]',
    "judge": 'score with a kind other than "judge", and with no llm-rubric assertion',
    "describer": _NO_CENSUS,
    "synthesizer": _NO_CENSUS,
    "proposer": 'give [proposer] a `command`, or `kind = "human"`',
}

Location: TypeAlias = tuple[str | int, ...]
_NAME = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_DOTTED = rf"{_NAME}(?:[ \t]*\.[ \t]*{_NAME})*"
# Strings and comments are matched too, so that nothing inside them is taken for a key.
_TOKEN = re.compile(
    rf"^[ \t]*(?P<brackets>\[\[?)[ \t]*(?P<table>{_DOTTED})[ \t]*\]\]?[ \t]*(?:#.*)?$"
    rf"|^[ \t]*(?P<key>{_DOTTED})[ \t]*="
    r'|"""(?:\\.|[^\\])*?"{3,5}'
    r"|'''[\s\S]*?'{3,5}"
    r"""|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*""".replace(r"\\.", r"\\[\s\S]"),
    re.MULTILINE,
)
Table = tuple[str, ...]
_EXPECTED = {
    "string": "a text in quotes",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "list": "a list, in [ ]",
    "dict": "a table, in { }",
    "model": "a table, under its own [header]",
}
_REPEATED = {("metrics",), ("export", "destinations")}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


@dataclass(frozen=True)
class Experiment:
    path: Path  # of experiment.toml, absolute
    config: Config
    env: dict[str, str]  # the process's environment, with env_file's variables added
    warnings: tuple[str, ...] = ()
    searches: bool = True  # otherwise it is only scored, and needs no goal, proposer or census
    data_files: tuple[str, ...] = ()  # that the data file pulls in, known once it has been read

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def model_roles(self) -> list[Role]:
        return _roles(self.config, self.searches)


def load_experiment(path: Path, *, searches: bool = True) -> Experiment:
    """`path` is the file, or its folder."""
    path = path / CONFIG_NAME if path.is_dir() else path
    return parse_experiment(read_config_text(path), path, searches=searches)


def parse_experiment(text: str, path: Path, *, searches: bool = True) -> Experiment:
    """The experiment that `text` would be if it were saved at `path`."""
    with located_problems(text, path):
        table = parse_toml(text, path)
        warnings = clamp(table)
        read_rubrics(table, path.parent)
        if not searches:
            # `init` leaves these blank.
            table = {key: value for key, value in table.items() if value or key not in _OF_A_RUN}
        if (notes := notes_from_environment()) is not None:
            table["domain_notes"] = notes
            warnings.append(f"{NOTES_VARIABLE} is set, and replaces domain_notes.")
        # An absent [app] gets the message of an empty one, which lists the forms.
        config = Config.model_validate({"app": {}} | table)
        warnings += check_config(config, searches)
    path = path.resolve()
    return Experiment(
        path, config, read_environment(config, path.parent), tuple(warnings), searches
    )


def read_config_text(path: Path) -> str:
    if not path.exists():
        raise InputError(f"{path} does not exist. `llmobs-tui init` writes an {CONFIG_NAME}.")
    return read_text(path)


def parse_toml(text: str, path: Path) -> dict[str, Json]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply.") from None
    except ValueError as error:
        cause, _, place = str(error).partition(" (at ")
        lines = text.rstrip("\n").split("\n")
        number = int(found[1]) if (found := re.match(r"line (\d+)", place)) else len(lines)
        advice = _syntax_advice("".join(lines[number - 1 : number]), cause)
        raise InputError(f"{path}, line {number}: not valid TOML ({cause}).{advice}") from None


@contextmanager
def located_problems(text: str, path: Path) -> Iterator[None]:
    """Turns a fault in the settings into an `InputError` that names file and line."""
    try:
        yield
    except (ValidationError, KeyProblem) as error:
        problem = error if isinstance(error, KeyProblem) else first_problem(error)
        line = line_of(text, problem.location)
        raise InputError(f"{path}{f', line {line}' if line else ''}: {problem}") from None


def notes_from_environment() -> list[str] | None:
    if NOTES_VARIABLE not in os.environ:
        return None
    try:
        return parse_notes_variable(os.environ[NOTES_VARIABLE])
    except ValueError as error:
        raise InputError(f"{NOTES_VARIABLE} {error}.") from None


def read_environment(config: Config, folder: Path) -> dict[str, str]:
    """A variable that is already set wins over env_file's. Keys are masked from here on."""
    env = model_environment(config.model, folder / config.env_file if config.env_file else None)
    for variant in config.variants.values():
        protect_named(variant.env)
    for destination in config.export.destinations if config.export else ():
        protect(env.get(destination.api_key_env, ""))
    return env


def model_environment(model: ModelConfig | None, env_file: Path | None) -> dict[str, str]:
    """`read_environment` for work that has a model and no experiment."""
    from_file = _read_env_file(env_file) if env_file else {}
    env = from_file | dict(os.environ)
    # The file's own value may reach the app even where another one wins here.
    protect_named(from_file)
    protect_named(env)
    for settings in map(model.for_role, ROLES) if model else ():
        protect_named(settings.headers)
        protect_named(settings.query)
        for variable in filter(None, [settings.api_key_env, *settings.headers_env.values()]):
            protect(env.get(variable, ""))
    return env


def _read_env_file(path: Path) -> dict[str, str]:
    if not path.exists():
        raise InputError(f"env_file {path} does not exist. Create it, or remove the setting.")
    values = dotenv_values(stream=StringIO(read_text(path)))
    return {name: value for name, value in values.items() if value is not None}


def _syntax_advice(line: str, cause: str) -> str:
    """The line itself is never quoted, since it may hold a key."""
    if line.startswith("```"):
        return " Remove the ``` lines around it."
    if re.search(r"[=\[,]\s*[“”„‘’]", line):
        return ' Use straight quotes ("), not curly ones.'
    if "\\" in line and re.search("escape|hex|Unicode", cause, re.IGNORECASE):
        return " Put a text with backslashes in 'single quotes', or use / in a path."
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return " Write true and false in lower case."
    if re.search(r"=\s*\d+,\d", line):
        return " Write a number with a decimal point and no separators."
    if "overwrite" in cause or "twice" in cause:
        return " It is already set further up."
    if re.match(r"\s*\w+\s*:", line):
        return " Write `key = value`."
    if re.search(r"[^\S \t]", line):
        return " The line has an unusual space, such as a no-break one."
    return " Put text in quotes." if re.search(r"=\s*[A-Za-z./]", line) else ""


def clamp(table: dict[str, Json]) -> list[str]:
    """Brings counts into their range, in place, and says which it changed."""
    warnings = []
    for key, (least, most) in _CLAMPS.items():
        if type(given := table.get(key)) is int and not least <= given <= most:
            table[key] = min(max(given, least), most)
            warnings.append(f"{key} = {given} is outside {least} to {most}; using {table[key]}.")
    return warnings


def check_config(config: Config, searches: bool) -> list[str]:
    """Raises `KeyProblem`, and returns warnings."""
    for key in _OF_A_RUN:
        is_needed = searches or (key == "evaluators" and config.scorer.needs_evaluators)
        if is_needed and not getattr(config, key):
            why = "" if searches else " It gives the judge its criteria, as `rubric` would."
            raise KeyProblem(f"`{key}` is required.{why}", key)
    warnings = _check_sources(config)
    _check_roles(config.model, _roles(config, searches))
    _check_gate(config)
    check_all_used(config)
    _check_commands(config)
    warnings += left_aside(config, searches)
    scorer = config.scorer
    if (
        config.direction == "minimize"
        and not (scorer.callable or scorer.usage)
        and scorer.pass_at == 1
    ):
        warnings.append(
            "With minimize, a case fails above pass_at, and no score is above 1. "
            "Set pass_at under [scorer]."
        )
    if scorer.usage and config.direction == "maximize":
        message = f'`{scorer.usage} = true` under [scorer] needs `direction = "minimize"`.'
        raise KeyProblem(message, "scorer", scorer.usage)
    if scorer.usage and searches and not any(each.is_bounded for each in config.metrics):
        warnings.append(
            f"Nothing but {scorer.usage} is measured, so an app that answers nothing would win. "
            "Add a [[metrics]] table with a `min` on quality."
        )
    return warnings


def _roles(config: Config, searches: bool) -> list[Role]:
    return [role for role in config.model_roles if searches or role in SCORING_ROLES]


def _check_commands(config: Config) -> None:
    """The settings are stored with each run."""
    commands = {("app", key): getattr(config.app, key) for key in ("command", "setup", "serve")}
    for place, command in (commands | {("proposer", "command"): config.proposer.command}).items():
        if any(mask_keys(each) != each for each in command or ()):
            raise KeyProblem(
                f"`{place[1]}` holds a key or a password, and those are never written in this "
                "file. Have the program read it from a variable.",
                *place,
            )


def _check_gate(config: Config) -> None:
    if (gate := config.gate) is None:
        return
    fits, misfits = "min_score", "max_score"
    if config.direction == "minimize":
        fits, misfits = misfits, fits
    if getattr(gate, misfits) is not None:
        message = (
            f'with `direction = "{config.direction}"`, [gate] takes `{fits}`, not `{misfits}`.'
        )
        raise KeyProblem(message, "gate", misfits)
    bound, scorer = getattr(gate, fits), config.scorer
    if bound is not None and not (scorer.callable or scorer.usage or 0 <= bound <= 1):
        message = f"`{fits}` under [gate] must be from 0 to 1, as {scorer.kind} scores are."
        raise KeyProblem(message, "gate", fits)


def _check_roles(model: ModelConfig | None, roles: list[Role]) -> None:
    settings = model or ModelConfig()
    if "simulator" in roles and settings.for_role("simulator").provider == "local":
        raise KeyProblem(
            "the embedded model cannot play a user or a tool. Give [model.simulator] another "
            "`provider` and a `name`.",
            "model",
            *(["simulator"] if settings.simulator else []),
            "provider",
        )
    lacking = [role for role in roles if not settings.for_role(role).names_a_model]
    if not lacking:
        return
    if getattr(settings, lacking[0]) is not None:
        raise KeyProblem(f"[model.{lacking[0]}] needs a `name`.", "model", lacking[0])
    need = "a [model] table with a `name`" if model is None else "a `name` under [model]"
    others = ", and ".join(dict.fromkeys(WITHOUT_MODEL[role] for role in lacking))
    is_too_hard = "judge" in lacking or "simulator" in lacking
    embedded = "" if is_too_hard else ', or `provider = "local"` for the embedded model'
    raise KeyProblem(
        f"a model is needed as {', '.join(lacking)}. Add {need}{embedded}. "
        f"To do without one, {others}.",
        "model",
    )


def _check_sources(config: Config) -> list[str]:
    keys = ("local_dataset_path", "dataset_id", "ml_app")
    given = [key for key in keys if getattr(config, key)]
    if config.trace_ids and not given:
        raise KeyProblem("`trace_ids` needs `ml_app`, the app that they come from.", "trace_ids")
    if not given:
        raise KeyProblem(
            "there is no source of cases. Set `local_dataset_path`, `dataset_id` or `ml_app`, "
            "above the first [table]."
        )
    return [f"Cases come from {given[0]}, not from {key}." for key in given[1:]]


def line_of(text: str, location: Location) -> int | None:
    """The line of the key, or else of the nearest table around it that the text has."""
    lines = _lines(text)
    prefixes = (location[:length] for length in range(len(location), 0, -1))
    return next((lines[prefix] for prefix in prefixes if prefix in lines), None)


def _lines(text: str) -> dict[Location, int]:
    lines: dict[Location, int] = {}
    entries: Counter[Location] = Counter()
    table: Location = ()
    line, position = 1, 0
    for token in _TOKEN.finditer(text):
        line += text.count("\n", position, token.start())
        position = token.start()
        if token["table"]:
            table = _names(token["table"])
            if token["brackets"] == "[[":
                entries[table] += 1
                table = (*table, entries[table] - 1)
        elif not token["key"]:
            continue
        location = table + _names(token["key"] or "")
        for length in range(1, len(location) + 1):
            lines.setdefault(location[:length], line)
    return lines


def _names(dotted: str) -> Location:
    return tuple(name.strip("\"'") for name in re.findall(_NAME, dotted))


def first_problem(error: ValidationError) -> KeyProblem:
    """An unknown key comes first, since a misspelt one also shows as a missing one."""
    details = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    location: Location = details["loc"]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblem):
        return KeyProblem(str(cause), *location, *cause.location)
    table, key = _split(location)
    if details["type"] == "extra_forbidden":
        return KeyProblem(_unknown(table, key, details["input"]), *location)
    return KeyProblem(f"{_spelled(table, key)} {cause or _complaint(key, details)}.", *location)


@cache
def known_keys() -> dict[Table, list[str]]:
    """Every table, with its keys. The top level is the empty path."""
    return dict(_tables(Config, ()))


def _tables(section: type[Section], path: Table) -> Iterator[tuple[Table, list[str]]]:
    yield path, list(section.model_fields)
    for name, field in section.model_fields.items():
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and not get_origin(kind) and issubclass(kind, Section):
                yield from _tables(kind, (*path, name))


def _split(location: Location) -> tuple[Table, str]:
    """The table and the key in it. What follows the key is a place inside its value."""
    names = [step for step in location if isinstance(step, str)]
    depth = max(n for n in range(len(names)) if _keys_of(tuple(names[:n])) is not None)
    return tuple(names[:depth]), names[depth]


def _keys_of(table: Table) -> list[str] | None:
    """None where it is no table. Each variant has a name of its own, and the same keys."""
    return known_keys().get(table[:1] + table[2:] if table[:1] == ("variants",) else table)


def _header(table: Table) -> str:
    name = ".".join(table)
    return f"[[{name}]]" if table in _REPEATED else f"[{name}]"


def _spelled(table: Table, key: str) -> str:
    if _keys_of((*table, key)) is not None:
        # Not its right header, since single brackets may be the mistake.
        return f"[{'.'.join((*table, key))}]"
    return f"`{shorten(key, 60)}`" + (f" under {_header(table)}" if table else "")


def _unknown(table: Table, key: str, value: Json) -> str:
    message = f"{_spelled(table, key)} is not a known key."
    if (*table, key) == ("guardrails",):
        return f"{message} Write [[metrics]] in its place, with the same keys."
    here, typed = _keys_of(table) or [], key.lower().replace("-", "_")
    everywhere = [each for keys in known_keys().values() for each in keys]
    if (
        looks_secret(key)
        and isinstance(value, str)
        and typed not in everywhere
        and "env" not in typed
    ):
        return (
            f"{message} Keys are never written in this file: put it in an environment variable "
            "or in env_file, and give the variable's name as `api_key_env`."
        )
    near = (
        get_close_matches(typed, here, 1, cutoff=0.85)
        or get_close_matches(typed, everywhere, 1, cutoff=0.85)
        or get_close_matches(typed, here, 1)
        or [each for each in here if each in typed or typed in each]
    )
    if not near:
        return f"{message} Known here: {', '.join(here)}."
    if near[0] != key:
        message += f" Did you mean `{near[0]}`?"
    return message if near[0] in here else f"{message} It belongs {_home_of(near[0])}."


def _home_of(key: str) -> str:
    homes = [table for table, keys in known_keys().items() if key in keys]
    if () in homes:
        return "at the top of the file, above the first [table]"
    depth = min(map(len, homes))
    return "under " + " or ".join(_header(home) for home in homes if len(home) == depth)


def _complaint(key: str, details: ErrorDetails) -> str:
    kind, context, given = details["type"], details.get("ctx", {}), details["input"]
    if kind == "missing":
        return "is required"
    if kind == "literal_error":
        choices = [word.strip("',") for word in context["expected"].split() if word != "or"]
        near = get_close_matches(str(given).lower(), choices, 1)
        guess = f' (did you mean "{near[0]}"?)' if near else ""
        return f"must be one of {', '.join(choices)}{guess}"
    if kind == "too_short":
        return "is empty. Fill it in"
    for name, words in _BOUNDS.items():
        if name in context:
            return f"must be {words} {context[name]:g}"
    if kind == "list_type" and key in ("command", "setup") and isinstance(given, str):
        return f"must be a list of arguments, as no shell runs it: {_as_arguments(given)}"
    if kind == "list_type" and isinstance(given, dict) and details["loc"] in _REPEATED:
        return "needs double brackets, [[ ]], since there can be several"
    if expected := _EXPECTED.get(kind.partition("_")[0]):
        inside = "has an entry that " if details["loc"][-1] != key else ""
        return f"{inside}must be {expected}"
    return f"is not valid: {details['msg']}"


def _as_arguments(command: str) -> str:
    try:
        return toml_value(shlex.split(command))
    except ValueError:
        return toml_value(command.split())
