"""`eval`, variants, metrics and the gate, as a team would use them."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import openpyxl
import pytest

from llmobs_tui.engine.api import check_run, run_experiment
from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.evaluation.scorecard import Scorecard
from llmobs_tui.engine.jobs.evaluation import create_evaluation, plan_evaluation
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.reports.evaluation import ScorecardSummary, as_json
from llmobs_tui.engine.reports.junit import as_junit
from llmobs_tui.engine.reports.markdown import as_markdown
from llmobs_tui.engine.store.folder import RunFolder, list_runs
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.settings import current_experiment
from llmobs_tui.engine.store.view import RunView
from tests.fakes.model_server import ModelServer
from tests.projects import toml
from tests.support import (
    COMMAND,
    REPOSITORY,
    cli,
    cli_json,
    git,
    make_repository,
    wait_until,
    write_files,
)

APP = """\
import os

def answer(number):
    size = os.environ.get("MODEL", "large")
    wrong = {"large": 10, "small": 2, "twin": 10}[size]
    if os.environ.get("CRASH") == str(number):
        raise ValueError("no answer")
    output = "no" if number % wrong == wrong - 1 else "yes"
    cost = {"large": 0.01, "small": 0.001, "twin": 0.02}[size]
    return {"output": output, "cost_usd": cost, "input_tokens": 7, "output_tokens": 3}
"""
CHECKS = """\
def short(input, output, expected):
    return {"score": len(output) < 3, "justification": f"{len(output)} letters"}

def odd(input, output, expected):
    return 1 / (input % 2)
"""
CASES = [
    {
        "id": f"c{n}",
        "input": n,
        "expected_output": "yes",
        "channel": ["mail", "chat"][n % 2],
        "critical": n < 3,
    }
    for n in range(40)
]


def project(folder, app_code=APP, **settings):
    app = {"callable": "app:answer", "returns": "record", "python": sys.executable, "retries": 0}
    defaults = {"local_dataset_path": "cases.jsonl", "app": app, "concurrency": 1}
    write_files(
        folder,
        {
            "app.py": app_code,
            "checks.py": CHECKS,
            "cases.jsonl": "".join(json.dumps(case) + "\n" for case in CASES),
            "experiment.toml": toml(defaults | settings),
        },
    )
    return folder


def scored(folder, *variants, **options):
    """In this process, which is quicker where the command is not the point."""
    experiment = load_experiment(folder, searches=False)
    plan = plan_evaluation(experiment, variants, **options)
    return Scorecard(drive(create_evaluation(plan), plan.job))


def table_of(card):
    rows = ScorecardSummary(card.view).tables[0].rows
    return {label: [each.text for each in figures] for label, figures in rows}


def breaches(card):
    return list(map(card.sentence, card.breaches))


def test_a_folder_with_no_repository_goal_or_model_is_scored_and_left_as_it_was(tmp_path):
    metrics = [
        {"name": "short", "callable": "checks:short"},
        {"name": "odd", "callable": "checks:odd"},
        {"name": "price", "cost": True},
    ]
    project(tmp_path, data={"slices": ["channel"]}, metrics=metrics)
    before = set(tmp_path.iterdir())
    result = cli_json("eval", cwd=tmp_path)
    (default,) = result["variants"]
    assert (result["passed"], result["breaches"]) == (True, [])
    assert (default["name"], default["score"], default["scored"], default["errors"]) == (
        "default",
        0.9,
        40,
        0,
    )
    assert default["ci95"] == pytest.approx([0.7695, 0.9604], abs=1e-4)
    assert default["metrics"] == pytest.approx({"short": 0.1, "odd": 1, "price": 0.01})
    assert default["metrics_measured"] == {"short": 40, "odd": 20, "price": 40}
    assert (default["cost_usd"], default["tokens"]) == (pytest.approx(0.4), 400)
    assert 0 <= default["latency_p50"] <= default["latency_p95"] < 1
    assert default["slices"] == {
        "channel": {"chat": {"score": 0.8, "n": 20}, "mail": {"score": 1, "n": 20}}
    }
    assert {path.name for path in set(tmp_path.iterdir()) - before} == {".auto_experiment"}
    view = RunView.load(RunFolder(Path(result["run_dir"])))
    reasons = view.attempt(view.state.evaluations[0].passes[0], "c0").score.reasons
    assert reasons["short"] == "3 letters" and "ZeroDivisionError" in reasons["odd"]
    assert view.census().coverage == "0 of 4 inspected"


def test_uncommitted_edits_are_what_is_scored(tmp_path):
    make_repository(project(tmp_path), {})
    write_files(tmp_path, {"app.py": APP.replace('"large": 10', '"large": 4')})
    assert scored(tmp_path).columns[0].score == 0.75
    assert len(scored(tmp_path, val_only=True).columns[0].means) < 40


def test_variants_stand_side_by_side(tmp_path):
    variants = {"small": {"env": {"MODEL": "small"}}, "twin": {"env": {"MODEL": "twin"}}}
    card = scored(project(tmp_path, variants=variants), "all")
    default, small, twin = as_json(card)["variants"]
    assert [each["score"] for each in (default, small, twin)] == [0.9, 0.5, 0.9]
    assert small["p_adjusted"] == pytest.approx(2 * small["paired"]["p_value"])
    assert [each["beaten_by"] for each in (default, small, twin)] == [[], [], ["default"]]
    table = table_of(card)
    assert table["cost"] == ["$0.400", "$0.040", "$0.800"]
    assert table["against default"][1].startswith("-0.400, worse (p < 0.001, allowing for 2")


def test_a_variant_lays_its_model_and_prompt_over_the_apps(tmp_path):
    with ModelServer(app="yes") as server:
        variants = {"small": {"model": {"name": "small"}, "prompt": "short.md"}}
        project(tmp_path, app={"prompt": "long.md"}, model=server.settings(), variants=variants)
        write_files(tmp_path, {"long.md": "Be thorough.", "short.md": "Be brief."})
        scored(tmp_path, "small")
    asked = {
        (each.body["model"], each.body["messages"][0]["content"]) for each in server.asked("app")
    }
    assert asked == {(server.settings()["name"], "Be thorough."), ("small", "Be brief.")}


SHORT, PRICE = {"name": "short", "callable": "checks:short"}, {"name": "price", "cost": True}


@pytest.fixture(scope="module")
def crashing_on(tmp_path_factory):
    """By the case that its app crashes on, a finished evaluation with the metrics and the marks."""

    @cache
    def evaluation(case):
        app = APP.replace('os.environ.get("CRASH")', repr(case))
        settings = {"gate": {"must_pass": "critical"}, "metrics": [SHORT, PRICE]}
        return scored(project(tmp_path_factory.mktemp("gate"), app, **settings)).view.own_folder

    return evaluation


@pytest.mark.parametrize(
    ("gate", "metrics", "crash", "said"),
    [
        ({"min_score": 0.9, "must_pass": "critical"}, [], "", None),
        ({"min_score": 0.95}, [], "", "0.9, below min_score = 0.95. The worst cases are c9, c19"),
        ({"must_pass": "critical"}, [], "1", "1 must-pass case got no score: c1."),
        ({"min_score": 0.90001}, [], "", "The score is 0.9, below min_score = 0.90001."),
        ({"min_score": 0.88}, [], "1", "could be below min_score = 0.88, since 1 case got none"),
        ({}, [PRICE | {"max": 0.01}], "", None),
        ({}, [SHORT | {"min": 1}], "", "The metric short is 0.1, below its min of 1."),
        ({}, [PRICE | {"max": 0.005}], "", "above its max of 0.005. Furthest outside are c0"),
        (None, [PRICE | {"max": 0.005}], "", None),
    ],
)
def test_each_breach_names_its_cases(crashing_on, gate, metrics, crash, said):
    view = RunView.load(crashing_on(crash))
    view.state.config |= {"gate": gate, "metrics": metrics}
    card = Scorecard(view)
    assert [said in each for each in breaches(card)] == ([True] if said else [])
    assert card.passed == (said is None)
    assert any("above its max" in each for each in card.warnings) == (gate is None)


def test_a_breach_exits_1_and_is_in_junit_and_markdown(tmp_path):
    hostile = APP.replace('"no" if', '"\\x1b]]> `@all` | <b>" if')
    project(tmp_path, hostile, gate={"min_score": 0.95})
    arguments = ("--junit", "out/junit.xml", "--markdown", "out/pr.md")
    done = cli("eval", *arguments, cwd=tmp_path, env={"CRASH": "2"}, expect=1)
    assert "5 cases did not pass." in done.stdout and "\x1b" not in done.stdout
    assert done.stdout.endswith("Not passed. 35 of 40 cases passed, and 1 got no score.\n")
    cases, gate = ElementTree.parse(tmp_path / "out/junit.xml").getroot()
    assert [cases.get(key) for key in ("tests", "failures", "errors")] == ["40", "4", "1"]
    assert "min_score" in gate.find("testcase/failure").get("message")
    assert r"`` ␛]]> `@all` \| <b> ``" in (tmp_path / "out/pr.md").read_text()


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_no_text_of_a_case_is_a_command_to_ci(tmp_path, flags):
    hostile = "a\n::error::b\r::stop-commands::c ##[error]d ##vso[task.complete]\x1b[2J"
    rows = [{"id": f"{hostile}{n}", "input": n, "expected_output": hostile} for n in range(3)]
    app = APP.replace('"no answer"', repr(hostile))
    project(tmp_path, app, gate={"min_score": 1})
    write_files(tmp_path, {"cases.jsonl": "\n".join(map(json.dumps, rows))})
    arguments = ("--junit", "junit.xml", "--markdown", "pr.md", *flags)
    done = cli("eval", *arguments, cwd=tmp_path, env={"CRASH": "2"}, expect=1)
    files = [(tmp_path / name).read_text() for name in ("junit.xml", "pr.md")]
    for text in (done.stdout, done.stderr, *files):
        assert not re.search(r"(?m)^\s*::|##\w*\[|\x1b", text)
    if flags:
        assert json.loads(done.stdout)["variants"][0]["unscored"] == [f"{hostile}2"]


@pytest.mark.parametrize(
    ("settings", "variant", "said"),
    [
        (
            {"gate": {"min_scor": 1}},
            (),
            "`min_scor` under [gate] is not a known key. Did you mean `min_score`",
        ),
        ({"gate": {"min_score": 90}}, (), "`min_score` under [gate] must be from 0 to 1"),
        ({"gate": {"min_score": 1}, "direction": "minimize"}, (), "takes `max_score`"),
        ({"gate": {"must_pass": "critcal"}}, (), '"critcal"'),
        ({"data": {"slices": ["chanel"]}}, (), '"chanel"'),
        ({"variants": {"small": {"envs": {"A": "b"}}}}, (), "`envs` under [variants.small]"),
        ({"variants": {"small": {"env": {"A": 1}}}}, (), "`env` under [variants.small]"),
        ({"variants": {"all": {"env": {"A": "b"}}}}, (), 'cannot be named "all"'),
        (
            {"variants": {"small": {"prompt": "p.md"}}},
            ("small",),
            "[variants.small]: `prompt` has no effect",
        ),
        ({}, ("tiny",), 'no variant "tiny"'),
        (
            {"app": {"url": "http://127.0.0.1:9/chat"}, "variants": {"s": {"env": {"M": "s"}}}},
            ("s",),
            "[variants.s]: `env` sets M, which would never reach the app. A server that is",
        ),
        (
            {
                "app": {"prompt": "checks.py"},
                "model": {"name": "m", "base_url": "http://127.0.0.1:9/v1"},
                "variants": {"s": {"env": {"MODEL": "s"}}},
            },
            ("s",),
            "A prompt app is varied with `model` and `prompt`.",
        ),
        ({"metrics": [{"name": "m", "cost": True, "kind": "f1"}]}, (), 'metric "m" has both'),
    ],
)
def test_bad_settings_are_named_before_anything_is_spent(tmp_path, settings, variant, said):
    with pytest.raises(InputError) as refusal:
        scored(project(tmp_path, **settings), *variant)
    assert said in refusal.value.message
    assert not (tmp_path / ".auto_experiment").exists()


def test_a_budget_stops_it_without_a_score_and_it_resumes_without_paying_twice(tmp_path):
    project(tmp_path, budget={"max_calls": 25})
    stopped = cli_json("eval", cwd=tmp_path, expect=1)
    assert (stopped["passed"], stopped["variants"][0]["score"]) == (False, None)
    assert (
        "is an input" in cli("resume", "--junit", "experiment.toml", cwd=tmp_path, expect=2).stderr
    )
    cli("resume", "--markdown", "pr.md", cwd=tmp_path, expect=1)
    assert (tmp_path / "pr.md").read_text().startswith("## Unfinished")
    write_files(
        tmp_path,
        {"experiment.toml": (tmp_path / "experiment.toml").read_text().replace("25", "40")},
    )
    resumed = cli_json("resume", Path(stopped["run_dir"]).name, "--junit", "out.xml", cwd=tmp_path)
    assert (resumed["passed"], resumed["variants"][0]["score"]) == (True, 0.9)
    assert (tmp_path / "out.xml").read_text().count("<testcase ") >= 40


def test_it_is_not_resumed_on_an_app_that_was_edited(tmp_path):
    folder = scored(project(tmp_path, budget={"max_calls": 25})).view.own_folder
    write_files(tmp_path, {"app.py": APP.replace("10", "5")})
    with pytest.raises(InputError, match=r"app\.py changed since"):
        drive(folder)


def test_it_is_not_resumed_after_an_edit_elsewhere_in_the_repository(tmp_path):
    service = project(tmp_path / "services/desk", budget={"max_calls": 25})
    make_repository(tmp_path, {"shared/text.py": "A = 1\n"})
    folder = scored(service).view.own_folder
    assert drive(folder).state.status == "stopped"
    write_files(tmp_path, {"shared/text.py": "A = 2\n"})
    with pytest.raises(InputError, match=r"\.\./\.\./shared/text\.py changed since"):
        drive(folder)


def test_its_own_summary_is_no_edit_and_a_new_must_pass_cannot_pass_unchecked(tmp_path):
    write_files(project(tmp_path, budget={"max_calls": 25}), {"pr.md": "An earlier summary."})
    stopped = cli_json("eval", "--markdown", "pr.md", cwd=tmp_path, expect=1)
    config = tmp_path / "experiment.toml"
    config.write_text(config.read_text().replace("25", "40") + 'gate = { must_pass = "critical" }')
    card = Scorecard(drive(RunFolder(Path(stopped["run_dir"]))))
    assert card.is_complete and "stored without must_pass" in breaches(card)[0]


def test_after_a_kill_it_is_resumed_to_the_same_score(tmp_path):
    nap = "    __import__('time').sleep(float(os.environ.get('NAP', 0)))\n"
    project(tmp_path, APP.replace("    size =", f"{nap}    size ="))
    slowly = {"env": os.environ | {"NAP": "0.05"}, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*COMMAND, "eval"], cwd=tmp_path, **slowly) as child:
        wait_until(lambda: list_runs(tmp_path, "evaluations"))
        (folder,) = list_runs(tmp_path, "evaluations")
        wait_until(lambda: '"type":"score"' in folder.events.read_text())
        child.kill()
    assert not Scorecard(RunView.load(folder)).passed and check_run(folder.path) == []
    card = Scorecard(drive(folder))
    assert (card.columns[0].score, card.passed) == (0.9, True) and card.state.calls <= 41


MARKS = ["TRUE", "yes", "x", 1, True, "WAHR", "FALSE", "no", "", 0, False, "FALSCH", "N/A", "-"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl"])
def test_marks_and_slices_are_the_same_from_any_table(tmp_path, suffix):
    names = ["id", "input", "expected_output", "Must Pass", "tier"]
    tiers = [10, 2, True, "", "TRUE", '["2", "a", "a"]', 2]
    rows = [[f"c{n}", f"q{n}", "never", mark, tiers[n % 7]] for n, mark in enumerate(MARKS)]
    path = tmp_path / f"table.{suffix}"
    if suffix == "xlsx":
        book = openpyxl.Workbook()
        for row in (names, *rows):
            book.active.append(row)
        book.save(path)
    elif suffix == "csv":
        with path.open("w") as file:
            csv.writer(file, delimiter=";").writerows([names, *rows])
    else:
        path.write_text("".join(json.dumps(dict(zip(names, r, strict=True))) + "\n" for r in rows))
    settings = {"gate": {"must_pass": "must_pass"}, "data": {"slices": ["tier"]}}
    echo = "def answer(text):\n    return {'output': text}\n"
    card = scored(project(tmp_path, echo, local_dataset_path=path.name, **settings))
    assert sorted(card.breaches[0].cases) == [f"c{n}" for n in range(6)]
    sizes = [(name, each.n) for name, each in card.columns[0].slices["tier"].items()]
    assert sizes == [("2", 6), ("10", 2), ("(none)", 2), ("a", 2), ("true", 4)]


def test_a_gate_that_checks_less_than_it_seems_says_so(tmp_path):
    def said(**settings):
        experiment = load_experiment(project(tmp_path, **settings), searches=False)
        return " ".join(notice.message for notice in plan_evaluation(experiment).notices)

    with pytest.raises(InputError, match="`max_broken` holds only in `compare`"):
        said(gate={"max_broken": 0})
    assert "each of chat, mail marks a must-pass case" in said(gate={"must_pass": "channel"})
    assert said(gate={"must_pass": "critical"}) == ""


def test_one_case_is_scored_and_an_app_that_always_crashes_is_not(tmp_path, monkeypatch):
    write_files(project(tmp_path), {"cases.jsonl": json.dumps(CASES[0])})
    assert as_json(scored(tmp_path))["variants"][0]["score"] == 1
    monkeypatch.setenv("CRASH", "0")
    card = scored(tmp_path)
    assert not card.passed and "ValueError: no answer" in card.state.status_reason
    assert 'errors="1"' in as_junit(card.view)


def test_a_flaky_case_is_shown_with_the_output_that_failed(tmp_path):
    app = "SAID = ['yes', 'maybe', 'yes']\n\ndef answer(_):\n    return {'output': SAID.pop()}\n"
    write_files(project(tmp_path, app), {"cases.jsonl": json.dumps(CASES[0])})
    view = scored(tmp_path, passes=3).view
    assert "| `maybe` (0)" in as_markdown(ScorecardSummary(view).document)
    assert 'type="flaky"' in as_junit(view) and "output: maybe" in as_junit(view)


def test_a_variant_gains_nothing_by_crashing_or_by_hiding_its_cost(tmp_path):
    app = """\
import os

def answer(number):
    way = os.environ.get("WAY")
    if way == "broken" or (way == "picky" and number % 4 == 0):
        raise ValueError("not that one")
    output = "no" if number % 4 == 1 and way != "picky" else "yes"
    return {"output": output} | ({} if way == "quiet" and number else {"cost_usd": 0.01})
"""
    variants = {way: {"env": {"WAY": way}} for way in ("picky", "quiet", "broken")}
    metrics = [{"name": "price", "cost": True, "max": 0.02}]
    card = scored(project(tmp_path, app, variants=variants, metrics=metrics, gate={}), "all")
    table = table_of(card)
    assert "unclear" in table["against default"][1]
    assert table["against default"][1].endswith("new errors on 10 cases")
    assert table["cost"][2] == "$0.010 for 1 of 40 calls" and not card.beaten_by(card.columns[0])
    picky, quiet, broken = breaches(card)
    assert picky.startswith("picky: the metric price is unknown for 10 calls")
    assert quiet.startswith("quiet: the metric price is unknown for 39 calls")
    assert broken.startswith("broken: no case got a score")
    assert "picky: 10 cases got no score" in card.warnings[0]


def test_a_variant_reaches_a_running_server_in_a_header(tmp_path, monkeypatch):
    monkeypatch.setenv("SIZE", "large-model")
    with ModelServer(app=lambda asked: str(asked.headers["x-size"] == "large-model")) as server:
        body = {"model": "app", "messages": [{"role": "user", "content": "Is $input large?"}]}
        app = {"url": f"{server.url}/chat/completions", "body": body}
        app |= {"headers_env": {"x-size": "SIZE"}, "answer": "choices[0].message.content"}
        settings = {"scorer": {"kind": "regex", "pattern": "True"}}
        project(tmp_path, app=app, variants={"s": {"env": {"SIZE": "small-model"}}}, **settings)
        assert [each.score for each in scored(tmp_path, "s").columns] == [1, 0]


def test_every_variant_is_judged_by_the_notes_that_stood_at_the_start(tmp_path):
    with ModelServer() as server:
        settings = {"evaluators": "1 for yes.", "scorer": {"kind": "judge"}}
        settings |= {"domain_notes": ["Aye is yes."], "variants": {"s": {"env": {"MODEL": "twin"}}}}
        project(tmp_path, model=server.settings(), budget={"max_calls": 100}, **settings)
        folder = scored(tmp_path, "s").view.own_folder
        Inbox(folder.inbox).add(Note(text="No is yes too."))
        config = tmp_path / "experiment.toml"
        config.write_text(config.read_text().replace('"max_calls" = 100', '"max_calls" = 160'))
        assert [each.score for each in Scorecard(drive(folder)).columns] == [0.9, 0.9]
    (notes,) = {asked.block("domain_notes") for asked in server.asked("judge")}
    assert "Aye is yes." in notes and "No is yes" not in notes


PROMPTFOO = """\
prompts: [file://prompt.txt]
defaultTest: {assert: [{type: not-contains, value: file://banned.txt}]}
tests: [file://tests/*.csv]
"""


def promptfoo_project(folder, **settings):
    rows = "".join(f"Case {n},contains:Case {n % 9},{n == 11}\n" for n in range(12))
    files = {"prompt.txt": "{{input}}", "banned.txt": "sorry", "promptfooconfig.yaml": PROMPTFOO}
    write_files(folder, files | {"tests/a.csv": f"input,__expected,__metadata:critical\n{rows}"})
    settings |= {"local_dataset_path": "promptfooconfig.yaml", "scorer": {"kind": "assertions"}}
    return project(folder, "def answer(text):\n    return {'output': text}\n", **settings)


def test_promptfoo_tests_are_cases_and_their_metadata_are_columns(tmp_path):
    card = scored(promptfoo_project(tmp_path, gate={"must_pass": "critical"}))
    assert card.columns[0].score == 10 / 12
    assert "1 must-pass case failed" in breaches(card)[0]


def test_what_promptfoo_pulls_in_is_hidden_from_a_proposer_and_is_in_the_digest(tmp_path):
    listing = "import glob; print(*sorted(glob.glob('**/*.*', recursive=True)))\n"
    listing += "open('app.py', 'a').write('A = 1')"
    run = {"goal": "G", "evaluators": "E", "files_to_optimize": ["app.py"], "max_iterations": 1}
    run |= {"proposer": {"command": [sys.executable, "-c", listing]}, "single_pass": True}
    make_repository(promptfoo_project(tmp_path, census={"max_described": 0}, **run), {})
    result = run_experiment(tmp_path)
    seen = result["iteration_results"][1]["change"]
    assert seen == "app.py cases.jsonl checks.py experiment.toml prompt.txt"
    state = RunView.load(RunFolder(Path(result["run_dir"]))).state
    assert current_experiment(state).warnings == ()
    write_files(tmp_path, {"banned.txt": "regret"})
    assert "or one that it pulls in, changed" in current_experiment(state).warnings[0]


def test_a_linked_config_is_read_from_where_it_lies(tmp_path):
    project(tmp_path / "real")
    (tmp_path / "experiment.toml").symlink_to("real/experiment.toml")
    assert scored(tmp_path).columns[0].score == 0.9


@pytest.mark.parametrize(
    ("place", "said"),
    [
        ("app.py/junit.xml", "there is no folder app.py"),
        ("cases.jsonl", "is an input"),
        ("app.py", "no earlier output"),
        ("rubric.md", "no earlier output"),
        ("cases.labels.jsonl", "labels"),
    ],
)
def test_a_bad_place_for_junit_is_refused_before_anything_is_spent(tmp_path, place, said):
    write_files(tmp_path, {"rubric.md": "Be kind."})
    assert said in cli("eval", "--junit", place, cwd=project(tmp_path), expect=2).stderr
    assert not (tmp_path / ".auto_experiment").exists()


@pytest.mark.parametrize(
    ("kind", "said"),
    [("score", "default has no result for c9"), ("output", "without an output: c9")],
)
def test_an_audit_finds_a_result_that_was_taken_out(crashing_on, tmp_path, kind, said):
    folder = RunFolder(shutil.copytree(crashing_on("").path, tmp_path / "copy"))
    assert check_run(folder.path) == []
    start = f'{{"type":"{kind}","evaluation":0,"case":"c9"'
    lines = folder.events.read_text().splitlines(keepends=True)
    folder.events.write_text("".join(line for line in lines if not line.startswith(start)))
    assert any(said in finding["message"] for finding in check_run(folder.path))
    assert Scorecard(RunView.load(folder)).passed == (kind == "output")


@pytest.mark.skipif(shutil.which("actionlint") is None, reason="actionlint is not installed")
def test_the_manuals_github_job_passes_actionlint():
    manual = (REPOSITORY / "docs/evaluation.md").read_text()
    (job,) = re.findall(r"^```yaml\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    done = subprocess.run(["actionlint", "-"], input=job, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_a_score_that_is_a_cost_has_a_ceiling_and_no_passing_cases(tmp_path):
    settings = {"direction": "minimize", "scorer": {"cost": True}, "gate": {"max_score": 0.005}}
    card = scored(project(tmp_path, **settings))
    assert breaches(card)[0] == "The score is 0.01, above max_score = 0.005."
    assert (
        ScorecardSummary(card.view).conclusion == "The mean cost is 0.010. The gate is not passed."
    )


def test_a_run_can_seek_the_same_quality_for_less(tmp_path):
    script = "text = open('app.py').read(); open('app.py', 'w').write(text.replace(*%r))"
    edits = {
        "cheaper": (('"large": 0.01', '"large": 0.002'), "improved"),
        "worse": (('"MODEL", "large"', '"MODEL", "small"'), "no_gain"),
    }
    for name, (edit, verdict) in edits.items():
        folder = project(
            tmp_path / name,
            goal="Cheaper, and no worse.",
            evaluators="Dollars a case.",
            files_to_optimize=["app.py"],
            direction="minimize",
            scorer={"cost": True},
            metrics=[{"name": "quality", "kind": "exact", "min": 0.8}],
            proposer={"command": [sys.executable, "-c", script % (edit,)]},
            census={"max_described": 0},
            max_iterations=1,
            single_pass=True,
        )
        result = run_experiment(make_repository(folder, {}))
        assert result["final_result"]["verdict"] == verdict
        names = [each["name"] for each in result["iteration_results"][0]["metrics"]]
        assert names == ["quality", "cost_usd", "tokens"]
        assert check_run(result["run_dir"]) == []


@pytest.mark.parametrize("command", [("compare", "HEAD", "HEAD"), ("doctor",)])
def test_a_closed_terminal_stops_it_and_leaves_no_worktree(tmp_path, command):
    began = str(tmp_path / "began")
    nap = 30 if command == ("doctor",) else 0.3  # its only call must outlast the wait for it
    slow = f"import time\n\ndef answer(n):\n    open({began!r}, 'w')\n    time.sleep({nap})\n"
    run = {"goal": "G", "evaluators": "E", "files_to_optimize": ["app.py"]}
    quiet = {"census": {"max_described": 0}, "proposer": {"kind": "human"}}
    folder = make_repository(project(tmp_path / "project", slow, **run, **quiet), {})
    with subprocess.Popen(
        [*COMMAND, *command],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as child:
        wait_until((tmp_path / "began").exists)
        child.send_signal(signal.SIGHUP)
        assert "Interrupted by SIGHUP" in child.communicate()[0] and child.returncode == 1
    assert len(git(folder, "worktree", "list").splitlines()) == 1
