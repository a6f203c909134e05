"""Writing a commented experiment.toml."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from llmobs_tui.engine.core.values import Json

_COMMENT_COLUMN = 40
_TRIALS = 16


class _Key(NamedTuple):
    name: str
    example: Json  # None: the key is required, and is left blank
    comment: str = ""


_TABLES: dict[str, tuple[str, list[_Key]]] = {
    "": (
        "",
        [
            _Key("goal", None, "for a run: what should get better"),
            _Key("evaluators", None, "for a run or a judge: how one case is scored, in words"),
            _Key("files_to_optimize", None, "for a run: the files, folders or globs to change"),
            _Key("local_dataset_path", None, "CSV, JSONL, JSON, YAML, Parquet or .xlsx"),
            _Key("domain_notes", ["A 'top-up' is a deposit."], "facts that every model is given"),
            _Key("direction", "maximize", 'or "minimize"'),
            _Key("max_iterations", 5, "each tries changes, and keeps or discards them"),
            _Key("max_runs", 3, "the most passes of the final test, where scores are noisy"),
            _Key("concurrency", 16, "calls in flight"),
            _Key("env_file", ".env", "variables for the app, and keys"),
        ],
    ),
    "data": (
        "column names",
        [
            _Key("input", "input", "or a dotted path, or a list of columns"),
            _Key("expected", "expected_output", "a judge or a custom scorer can do without"),
            _Key("id", "id", "without one, ids come from the content"),
            _Key("group", "customer", "a group stays on one side of the split"),
            _Key("test_fraction", 0.3, "held out for the final test"),
        ],
    ),
    "app": (
        "required: one of callable, command, prompt and url",
        [
            _Key("callable", "router:route", "takes a case's input, returns the output"),
            _Key("command", ["node", "app.js"], '{"id","input"} lines in, {"id","output"} out'),
            _Key("prompt", "prompts/system.md", "this file as system prompt to [model]"),
            _Key("tools", "tools.json", "with prompt: its tools, in place of the logged ones"),
            _Key("url", "http://127.0.0.1:8000/chat", "a server that takes a POST"),
            _Key("cost_usd", 0.01, "of one call, for max_usd, unless the app reports it"),
            _Key("python", ".venv/bin/python", "the app's own interpreter"),
            _Key("setup", ["npm", "run", "build"], "run once for each version"),
            _Key("link", ["node_modules"], "paths that git ignores and the app needs"),
            _Key("timeout_s", 120),
        ],
    ),
    "scorer": (
        "a kind, or a callable",
        [
            _Key("kind", "exact", "or contains regex numeric choice f1 json tools recall judge"),
            _Key("rubric", "rubric.md", "or a judge, with the criteria in this file"),
            _Key("extract", "#### (.+)", "the part of output and reference to score"),
            _Key("callable", "checks:score", "(input, output, expected) -> number"),
            _Key("pass_at", 1.0, "a worse score is a failure"),
        ],
    ),
    "model": (
        "describes, groups, proposes and judges",
        [
            _Key("provider", "openai", "openai (any compatible server), anthropic or local"),
            _Key("name", "", "required, unless the provider is local"),
            _Key("base_url", "http://127.0.0.1:8080/v1", "for a server other than the provider's"),
            _Key("api_key_env", "OPENAI_API_KEY", "the variable's name, never the key itself"),
        ],
    ),
    "search": (
        "without this table, an iteration has one trial",
        [_Key("trials", _TRIALS, "the most changes tried in one iteration")],
    ),
    "census": ("", [_Key("max_described", 200, "0 describes nothing")]),
    "proposer": (
        "by default, [model] proposes",
        [
            _Key("kind", "human", "you make each change"),
            _Key("command", ["python", "propose.py"], "or a program, such as a coding agent"),
        ],
    ),
    "budget": (
        "no cap unless one is set",
        [_Key("max_calls", 20000, "app and model calls together"), _Key("max_usd", 5.0)],
    ),
}


_FOR_EVALUATION = """\
# [conversation]                        # for logs of several turns: run each whole
# replay = "simulated"                  # a model plays the user; or "logged", "last-turn"

# [[metrics]]                           # a further score of each case, perhaps with bounds
# name = "polite"
# callable = "checks:is_polite"         # or a scorer's kind, cost = true, latency = true
# min = 0.95

# [gate]                                # `eval` and `compare` exit with 1 on a breach
# min_score = 0.9
# must_pass = "critical"                # the cases with a true value in this column

# [variants.small]                      # `eval --variant all` sets each beside the default
# env = { MODEL = "small" }
"""


def render_config(values: Mapping[str, Json] | None = None) -> str:
    """`values` is shaped like the file: `{"goal": "…", "app": {"callable": "app:run"}}`.

    Required keys without a value are left blank, and the others become commented examples.
    """
    given = {name: value for name, value in (values or {}).items() if value is not None}
    given.setdefault("search", {"trials": _TRIALS})
    tables = {name: value for name, value in given.items() if isinstance(value, Mapping)}
    tables[""] = {name: value for name, value in given.items() if name not in tables}
    blocks = [_table(name, tables.get(name, {})) for name in _TABLES | tables]
    if not given.keys() & {"conversation", "metrics", "gate", "variants"}:
        blocks.append(_FOR_EVALUATION)
    return "# Paths are relative to this file. `llmobs-tui doctor` checks it.\n\n" + "\n".join(
        blocks
    )


def toml_value(value: Json) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(_pair(name, each) for name, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _table(name: str, values: Mapping[str, Json]) -> str:
    comment, keys = _TABLES.get(name, ("", []))
    values = {key: value for key, value in values.items() if value is not None}
    lines = [_commented(f"[{name}]", comment)] if name else []
    for key in keys:
        if key.name in values:
            line = _pair(key.name, values.pop(key.name))
        elif key.example is None and not _has_stand_in(key.name, values):
            line = _pair(key.name, [] if key.name == "files_to_optimize" else "")
        else:
            line = "# " + _pair(key.name, "" if key.example is None else key.example)
        lines.append(_commented(line, key.comment))
    lines += [_pair(key, value) for key, value in values.items()]
    return "\n".join(lines) + "\n"


def _has_stand_in(key: str, values: Mapping[str, Json]) -> bool:
    return key == "local_dataset_path" and ("dataset_id" in values or "ml_app" in values)


def _pair(name: str, value: Json) -> str:
    key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else toml_value(name)
    return f"{key} = {toml_value(value)}"


def _commented(line: str, comment: str) -> str:
    return f"{line:<{_COMMENT_COLUMN - 2}}  # {comment}" if comment else line
