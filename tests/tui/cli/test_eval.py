"""`eval`, variants, metrics and the gate, as a team would use them."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from llmobs_tui.engine.api import check_run, run_experiment
from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.config.loading import load_experiment
from llmobs_tui.engine.jobs.evaluation import create_evaluation, plan_evaluation
from llmobs_tui.engine.jobs.run import drive
from llmobs_tui.engine.results.scorecard import Scorecard
from llmobs_tui.engine.results.scorecard_text import as_document, quality_table
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from tests.fakes.model_server import ModelServer
from tests.projects import toml
from tests.support import COMMAND, cli, cli_json, git, make_repository, wait_until, write_files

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
    write_files(
        folder,
        {
            "app.py": app_code,
            "checks.py": CHECKS,
            "cases.jsonl": "".join(json.dumps(case) + "\n" for case in CASES),
            "experiment.toml": toml({"local_dataset_path": "cases.jsonl", "app": app} | settings),
        },
    )
    return folder


def scored(folder, *variants, **options):
    """In this process, which is quicker where the command is not the point."""
    experiment = load_experiment(folder, searches=False)
    run = create_evaluation(plan_evaluation(experiment, variants, **options))
    return Scorecard(drive(run, experiment=experiment))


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
    default, small, twin = as_document(card)["variants"]
    assert [each["score"] for each in (default, small, twin)] == [0.9, 0.5, 0.9]
    assert small["p_adjusted"] == pytest.approx(2 * small["paired"]["p_value"])
    assert [each["beaten_by"] for each in (default, small, twin)] == [[], [], ["default"]]
    table = {row[0]: row[1:] for row in quality_table(card)}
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


@pytest.mark.parametrize(
    ("settings", "crash", "said"),
    [
        ({"gate": {"min_score": 0.9, "must_pass": "critical"}}, "", None),
        (
            {"gate": {"min_score": 0.95}},
            "",
            "0.9, below min_score = 0.95. The worst cases are c9, c19",
        ),
        ({"gate": {"must_pass": "critical"}}, "1", "1 must-pass case got no score: c1."),
        (
            {"gate": {"min_score": 0.92}},
            "9",
            "could be below min_score = 0.92, since 1 case got none: c9",
        ),
        (
            {"gate": {}, "metrics": [{"name": "price", "cost": True, "max": 0.005}]},
            "",
            "price is 0.01, above its max of 0.005. Furthest outside are c0",
        ),
        ({"metrics": [{"name": "price", "cost": True, "max": 0.005}]}, "", None),
    ],
)
def test_each_breach_names_its_cases(tmp_path, monkeypatch, settings, crash, said):
    monkeypatch.setenv("CRASH", crash)
    card = scored(project(tmp_path, **settings))
    assert [said in each.sentence for each in card.breaches] == ([True] if said else [])
    assert card.passed == (said is None)


def test_a_breach_exits_1_and_is_in_junit_and_markdown(tmp_path):
    hostile = APP.replace('"no" if', '"\\x1b]]> `@all` | <b>" if')
    project(tmp_path, hostile, gate={"min_score": 0.95})
    arguments = ("--junit", "out/junit.xml", "--markdown", "out/pr.md")
    done = cli("eval", *arguments, cwd=tmp_path, env={"CRASH": "2"}, expect=1)
    assert "Worst cases (5 of 5 that do not pass)" in done.stdout and "\x1b" not in done.stdout
    assert done.stdout.endswith("35 of 40 cases pass. The gate is not passed.\n")
    cases, gate = ElementTree.parse(tmp_path / "out/junit.xml").getroot()
    assert [cases.get(key) for key in ("tests", "failures", "errors")] == ["40", "4", "1"]
    assert "min_score" in gate.find("testcase/failure").get("message")
    assert "`` ␛]]> `@all` | <b> ``" in (tmp_path / "out/pr.md").read_text()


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
    write_files(
        tmp_path,
        {"experiment.toml": (tmp_path / "experiment.toml").read_text().replace("25", "40")},
    )
    resumed = cli_json("resume", Path(stopped["run_dir"]).name, cwd=tmp_path)
    assert (resumed["passed"], resumed["variants"][0]["score"]) == (True, 0.9)


def test_it_is_not_resumed_on_an_app_that_was_edited(tmp_path):
    folder = scored(project(tmp_path, budget={"max_calls": 25})).view.own_folder
    write_files(tmp_path, {"app.py": APP.replace("10", "5")})
    with pytest.raises(InputError, match=r"app\.py changed since"):
        drive(folder)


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
        assert [each["name"] for each in result["iteration_results"][1]["metrics"]] == [
            "quality",
            "cost_usd",
            "tokens",
        ]
        assert check_run(result["run_dir"]) == []


@pytest.mark.parametrize("command", [("compare", "HEAD", "HEAD"), ("doctor",)])
def test_a_closed_terminal_stops_it_and_leaves_no_worktree(tmp_path, command):
    began = str(tmp_path / "began")
    slow = f"import time\n\ndef answer(n):\n    open({began!r}, 'w')\n    time.sleep(0.3)\n"
    run = {"goal": "G", "evaluators": "E", "files_to_optimize": ["app.py"], "concurrency": 1}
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
