import re
from pathlib import Path

import pytest

from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import load_experiment, parse_experiment
from llmobs_tui.engine.core.config.models import ROLES
from llmobs_tui.engine.core.config.template import render_config
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import MASK, redact

TOP = """goal = "Route the café's tickets."
evaluators = '''1 if equal.
[app]
retries = "not a key"'''
files_to_optimize = ["rules.txt"]
local_dataset_path = "cases.csv"
"""
APP = '[app]\ncallable = "router:route"\n'
MODEL = '[model]\nname = "m"\n'
METRIC = '[[metrics]]\nname = "fast"\nlatency = true\nmax = 2\n'
KEY = "sk-proj-4f9a8b7c6d5e4f3a2b1c"


def parse(text):
    return parse_experiment(text, Path("experiment.toml"))


def with_top(lines):
    return f"{TOP}{lines}\n{APP}{MODEL}"


def ending_in(lines):
    return f"{TOP}{APP}{MODEL}{lines}\n"


# The line that the message must name ends in "#!".
REFUSED = [
    (with_top("max_iteration = 3 #!"), "Did you mean `max_iterations`?"),
    (ending_in("plateau = 3 #!"), "belongs at the top of the file"),
    (ending_in("max_iteration = 3 #!"), "Did you mean `max_iterations`? It belongs at the top"),
    (with_top("pass_at = 0.5 #!"), "belongs under [scorer]"),
    (ending_in("[export]\nagent_url = 'x' #!"), "[[export.destinations]]"),
    (ending_in("[[export.destinations]]\nsit = 'x' #!"), "`sit` under [[export.destinations]] is"),
    (ending_in("[variants.metrics]\nnam = 'x' #!"), "`nam` under [variants.metrics] is"),
    (
        ending_in("[export]\nml_app = 'a'\n[export.destinations] #!\nsite = 'x'"),
        "[export.destinations] needs double",
    ),
    (ending_in("[scorers] #!"), "Did you mean `scorer`?"),
    (ending_in("[model.judge]\nnam = 'j' #!"), "under [model.judge] is not a known key"),
    (with_top("").replace("goal", "Goal").replace('."', '." #!', 1), "Did you mean `goal`?"),
    (with_top("max_runs = true #!"), "must be a number, not true"),
    (with_top("plateau = 2.5 #!"), "must be a whole number"),
    (with_top("budget.max_usd = nan #!"), "must be a finite number"),
    (with_top("direction = 'maximise' #!"), 'did you mean "maximize"'),
    (with_top("experiment_id = '1234' #!"), "must be a UUID"),
    (with_top("env_file = ' ' #!"), "is blank"),
    (with_top("data = { test_fraction = 30 } #!"), "must be below 1"),
    (with_top("data.input = [] #!"), "a column's name"),
    (f"{TOP}{APP}retries = -1 #!\n{MODEL}", "must be at least 0"),
    (f"{TOP}{APP}prompt = 'p.md' #!\n{MODEL}", "both `callable` and `prompt`"),
    (f"{TOP}[app] #!\n{MODEL}", "needs one of `callable`, `command` and `prompt`"),
    (f"{TOP}[app]\ncallable = 'router.route' #!", "a module and a function"),
    (f"{TOP}[app]\ncommand = \"node 'my app.js'\" #!", '["node", "my app.js"]'),
    (f"{TOP}{APP}[model] #!", "Add a `name` under [model]"),
    (ending_in("[model.describer] #!\nprovider = 'anthropic'"), "[model.describer] needs a `name`"),
    (ending_in("base_url = 'localhost:8080' #!"), "http or https address"),
    (ending_in("params = { day = 2026-01-01 } #!"), "only what JSON can"),
    (ending_in("[scorer]\nkind = 'exact'\ncallable = 'a:b' #!"), "not both"),
    (ending_in("[scorer]\ntolerance = 0.1 #!"), 'no effect without `kind = "numeric"`'),
    (ending_in("[scorer]\npass_at = 80 #!"), "from 0 to 1"),
    (ending_in("[proposer]\nkind = 'command' #!"), "no `command`"),
    (ending_in("[proposer]\nkind = 'human'\ncommand = ['x'] #!"), "Keep one"),
    (ending_in(METRIC + METRIC.replace('"fast"', '"fast" #!')), "two metrics are named"),
    (ending_in("[[guardrails]] #!\nname = 'g'"), "[[metrics]]"),
    (ending_in("[[metrics]] #!\nname = 'g'\nmin = 1"), "exactly one of"),
    (ending_in("[[metrics]] #!\nname = 'g'\nkind = 'judge'\nmin = 1"), "needs `evaluators`"),
    (ending_in("[metrics] #!\nname = 'g'"), "double brackets"),
    (with_top("expected_count = 5 #!"), "no effect on a file"),
    (with_top("trace_ids = ['a'] #!"), "no effect without `ml_app`"),
    (with_top("project_id = 'p' #!"), "no effect without `experiment_id`"),
    (ending_in("[datadog]\nwindow = '1d' #!"), "`window` under [datadog] has no effect"),
    (ending_in("[export]\nml_app = 'a'\n[datadog]\nsite = 'ddog-gov.com' #!"), "on [export]"),
    (ending_in("[data]\nscenario = 'brief' #!"), 'without `replay = "simulated"`'),
    (ending_in("[model.simulator] #!\nname = 's'"), "[model.simulator] has no effect"),
    (ending_in("[conversation]\n[model.simulator]\nprovider = 'local' #!"), "cannot play"),
    (f"{TOP}[app]\nprompt = 'p'\ntool_results = 'a:b' #!\n{MODEL}", "without [conversation]"),
    (f"{TOP}[app]\nprompt = 'p'\nreturns = 'record' #!\n{MODEL}", "no effect with a `prompt`"),
    (ending_in("[model.app] #!\nname = 'small'"), "[model.app] has no effect"),
    (ending_in("provider = 'local'\nbase_url = 'http://a' #!"), 'with `provider = "local"`'),
    (ending_in("[proposer]\nstdin = 'prompt' #!"), "no effect without a `command`"),
    (ending_in(f"{METRIC}evaluators = 'Polite.' #!"), 'no effect without `kind = "judge"`'),
    (ending_in("[[metrics]]\nname = 'g'\nkind = 'f1'\nmax = 5 #!"), "as f1 scores are"),
    (with_top("direction = 'minimize'\ngate.max_broken = 0 #!"), "which scores fail"),
    (with_top("env_file = “.env” #!"), "straight quotes"),
    (with_top(r'env_file = "C:\Users\me" #!'), "backslashes"),
    (with_top("reuse = True #!"), "lower case"),
    (with_top("goal = 'again' #!"), "already set"),
    (with_top("domain_notes = { a = 'b' } #!"), "must be a list of strings"),
    (with_top("domain_notes = 3 #!"), "not a number"),
    (with_top("domain_notes = ['a', 3] #!"), "entry 2 is a number"),
    (with_top("domain_notes = '[1, 2]' #!"), "entry 1 is a number"),
    (with_top("""domain_notes = '{"a": "b"}' #!"""), "must be a list of strings"),
    (with_top("""domain_notes = '["a", "b"' #!"""), "holds broken JSON"),
    (with_top(f"domain_notes = ['{'x' * 10_001}'] #!"), "the limit is 10,000"),
    (ending_in(f"api_key = '{KEY}' #!"), "Keys are never written in this file"),
    (ending_in(f"api_key = {KEY} #!"), "not valid TOML"),
    (ending_in(f"api_key_env = '{KEY}' #!"), "name of an environment variable"),
    (ending_in(f"api_key_env = 'gsk_{KEY[-20:]}' #!"), "name of an environment variable"),
    (ending_in(f"headers_env = {{ api-key = '{KEY}' }} #!"), "name of an environment variable"),
    (ending_in(f"base_url = 'https://me:{KEY}@example.com' #!"), "no user or password"),
]


@pytest.mark.parametrize(("text", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_one_message_names_file_line_and_cause_and_no_key(text, cause):
    line = text[: text.index("#!")].count("\n") + 1
    with pytest.raises(InputError) as refusal:
        parse(text)
    message = refusal.value.message
    assert message.startswith(f"experiment.toml, line {line}: ")
    assert cause in message
    assert "\n" not in message and KEY[-20:] not in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (with_top("").partition("\n")[2], "`goal` is required"),
        (with_top("").replace("local_", "# "), "no source of cases"),
        (TOP + MODEL, "[app] needs one of"),
        (TOP + APP, "needed as describer, synthesizer, proposer"),
        (TOP + APP + "[proposer]\nkind = 'human'", "To do without one, set `max_described = 0`"),
    ],
)
def test_what_is_missing_is_never_guessed(text, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        parse(text)


@pytest.mark.parametrize(
    "line",
    [
        "max_runs = 5",
        "reuse = true",
        "experiment_id = '3f2a9c1e-7b4d-4e8a-9c60-5d1e2f3a4b5c'",
        "metrics = [{ name = 'bytes', size = true, max = 9 }]",
    ],
)
def test_a_runs_setting_is_refused_only_where_the_file_serves_no_run(line):
    path = Path("experiment.toml")
    parse_experiment(with_top(line), path, searches=False)
    with pytest.raises(InputError, match="no effect without `files_to_optimize`"):
        parse_experiment(f"local_dataset_path = 'a.csv'\n{line}\n{APP}", path, searches=False)


@pytest.mark.parametrize(
    "line, searches, said",
    [
        ("datadog.create_experiment = 'trial'", False, "Only `run` reports"),
        ("gate.min_score = 0.9", True, "does not apply [gate]"),
    ],
)
def test_a_command_names_a_setting_that_only_another_follows(line, searches, said):
    def warnings(searches):
        return parse_experiment(with_top(line), Path("experiment.toml"), searches=searches).warnings

    assert said in warnings(searches)[0] and not warnings(not searches)


def test_an_evaluation_with_a_simulated_user_needs_a_model():
    with pytest.raises(InputError, match="needed as simulator") as refusal:
        parse_experiment(f"{TOP}{APP}[conversation]", Path("experiment.toml"), searches=False)
    assert "embedded" not in refusal.value.message


def test_a_run_can_do_without_a_model():
    text = TOP + APP + "[census]\nmax_described = 0\n[proposer]\ncommand = ['x']"
    assert parse(text).config.model_roles == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_is_the_same_config(tmp_path, encoding):
    text = with_top("direction = 'Maximize'").replace('["rules.txt"]', '"rules.txt"')
    (tmp_path / "experiment.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_experiment(tmp_path).config == parse(with_top("")).config


def test_counts_are_clamped_with_a_warning():
    experiment = parse(with_top("max_iterations = 500\nmax_runs = 0"))
    assert (experiment.config.max_iterations, experiment.config.max_runs) == (50, 1)
    assert experiment.warnings == (
        "max_iterations = 500 is outside 1 to 50; using 50.",
        "max_runs = 0 is outside 1 to 20; using 1.",
    )


@pytest.mark.parametrize(
    ("value", "notes"),
    [
        ("'One note.'", ["One note."]),
        ("'[Billing] Fees are final.'", ["[Billing] Fees are final."]),
        ("""'["a", "b"]'""", ["a", "b"]),
        ("""['["a"]', ' b ']""", ['["a"]', " b "]),
        ("''", []),
    ],
)
def test_domain_notes_in_each_accepted_shape(value, notes):
    assert parse(with_top(f"domain_notes = {value}")).config.domain_notes == notes


@pytest.mark.parametrize(
    ("value", "notes"), [("a", ["a"]), ("- a\n- b\n", ["a", "b"]), ('["a"]', ["a"]), ("", [])]
)
def test_the_variable_replaces_the_notes(monkeypatch, value, notes):
    monkeypatch.setenv("AUTO_EXP_DOMAIN_NOTES", value)
    assert parse(with_top("domain_notes = ['old']")).config.domain_notes == notes


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("AUTO_EXP_DOMAIN_NOTES", '{"a": 1}')
    with pytest.raises(InputError, match="AUTO_EXP_DOMAIN_NOTES must be a list of strings"):
        parse(with_top(""))


@pytest.mark.parametrize("options", [{}, {"mode": "json", "exclude_unset": True}])
def test_a_dump_validates_back_to_the_same_config(options):
    tables = "provider = 'anthropic'\n[model.judge]\nname = 'j'\n[scorer]\ncallable = 'a:b'\n"
    config = parse(ending_in(tables + METRIC)).config
    again = Config.model_validate(config.model_dump(**options))
    assert again == config
    assert list(map(again.model.for_role, ROLES)) == list(map(config.model.for_role, ROLES))
    assert again.model.for_role("judge").label == "anthropic:j"


@pytest.mark.parametrize(
    ("override", "inherits"),
    [
        ("name = 'j'", True),
        ("base_url = 'https://a.example/v2'", True),
        ("base_url = 'https://b.example/v1'", False),
        ("base_url = 'http://a.example/v1'", False),
        ("provider = 'anthropic'", False),
    ],
)
def test_a_key_goes_only_to_its_own_server(override, inherits):
    shared = "base_url = 'https://a.example/v1'\napi_key_env = 'A'\nheaders_env = { k = 'B' }"
    judge = parse(ending_in(f"{shared}\n[model.judge]\n{override}")).config.model.for_role("judge")
    assert (judge.api_key_env, judge.headers_env) == (("A", {"k": "B"}) if inherits else (None, {}))


def test_keys_from_the_env_file_and_headers_are_masked(tmp_path, monkeypatch):
    monkeypatch.setenv("REGION", "from the shell")
    (tmp_path / ".env").write_text("\ufeffONE=first-value\r\nTWO=second-value\nREGION=eu\n")
    tables = (
        "api_key_env = 'ONE'\nheaders = { x-token = 'third-value', x-team = 'search-team' }\n"
        "[model.judge]\nheaders_env = { a = 'TWO' }\nquery = { sig = 'fourth-value' }"
    )
    text = "env_file = '.env'\n" + ending_in(tables)
    env = parse_experiment(text, tmp_path / "experiment.toml").env
    assert (env["ONE"], env["REGION"]) == ("first-value", "from the shell")
    shown = redact("first-value second-value third-value fourth-value search-team")
    assert shown == f"{MASK} " * 4 + "search-team"


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="llmobs-tui init"):
        load_experiment(tmp_path)
    with pytest.raises(InputError, match=r"env_file .*\.env does not exist"):
        parse_experiment(with_top("env_file = '.env'"), tmp_path / "experiment.toml")


def test_a_rendered_config_holds_exactly_its_values():
    values = {
        "goal": 'Say "hi"\\\n[app]\x7f 😀',
        "evaluators": "e",
        "files_to_optimize": ["a b.txt"],
        "dataset_id": "d",
        "seed": 4,
        "app": {"command": ["node", "app.js"], "thread_safe": False},
        "model": {"name": "m", "headers": {"x.y": "z"}, "judge": {"name": "j"}},
        "datadog": {"site": "datadoghq.eu"},
    }
    whole = values | {"search": {"trials": 16}}
    assert parse(render_config(values)).config == Config.model_validate(whole)
