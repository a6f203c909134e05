import shutil

import pytest

from llmobs_tui.engine.api import check_run
from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.evaluation.scorecard import Scorecard
from llmobs_tui.engine.jobs.evaluation import create_evaluation, plan_comparison
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.reports.evaluation import ScorecardSummary, as_json
from tests.fakes.model_server import ModelServer
from tests.projects import ROUTER, configure, proposer, router_project, run_here, tickets
from tests.support import cli, cli_json, git, make_repository, write_files


@pytest.fixture
def project(tmp_path):
    router_project(tmp_path)
    write_files(tmp_path, {"rules.txt": "invoice billing\nparcel shipping\n"})
    git(tmp_path, "commit", "-qam", "Route parcels")
    return tmp_path


def test_a_gain_passes_and_a_regression_fails(project):
    better = cli_json("compare", "HEAD~", "HEAD", cwd=project)
    assert (better["regression"], len(better["fixed"]), better["paired"]["n"]) == (False, 20, 100)
    assert better["paired"]["delta"] == pytest.approx(0.2)
    worse = cli("compare", "HEAD", "HEAD~", "--val-only", "--runs", "1", cwd=project, expect=1)
    assert "77 cases" in worse.stdout and worse.stdout.endswith("Significant regression.\n")
    assert git(project, "branch", "--format=%(refname:short)") == "main"


def test_crashing_is_a_regression(project):
    write_files(
        project,
        {
            "router.py": ROUTER
            + "\ndef route(t, old=route):\n    assert 'parcel' not in t\n    return old(t)\n"
        },
    )
    git(project, "commit", "-qam", "Crash on parcels")
    result = as_json(compared(project))
    assert (result["paired"]["delta"], len(result["newly_unscored"])) == (0, 20)
    assert (result["regression"], result["passed"]) == (True, False)


def test_an_unknown_ref_is_bad_usage(project):
    assert "nowhere is no commit" in cli("compare", "HEAD", "nowhere", cwd=project, expect=2).stderr


def compared(project, passes=1):
    experiment = load_experiment(project, searches=False)
    plan = plan_comparison(experiment, ("HEAD~", "HEAD"), passes=passes, val_only=False)
    return Scorecard(drive(create_evaluation(plan), plan.job))


def conclusion(card):
    return ScorecardSummary(card.view).conclusion


def commit(project, files):
    write_files(project, files)
    git(project, "commit", "-qam", "Change")


def test_it_needs_no_model_and_its_report_shows_both_scores(project):
    configure(project, census=None, proposer=None)
    run = cli_json("compare", "HEAD~", "HEAD", "--runs", "1", cwd=project)["run_dir"]
    report = cli("report", run, cwd=project).stdout
    assert "0.200" in report and "0.400" in report and check_run(run) == []


def test_each_commit_has_its_own_model(tmp_path):
    def app(asked):
        return "billing" if asked.body["model"] == "good" else "sorry"

    with ModelServer(app=app) as server:
        settings = {"app": {"prompt": "rules.txt"}, "model": server.settings() | {"name": "good"}}
        router_project(tmp_path, cases=tickets(50)[::5], **settings)
        configure(tmp_path, **settings | {"model": server.settings() | {"name": "bad"}})
        commit(tmp_path, {})
        card = compared(tmp_path)
    assert ([each.score for each in card.columns], card.passed) == ([1, 0], False)


def test_each_commit_has_its_own_submodule(tmp_path):
    library = make_repository(tmp_path / "library", {"teams.txt": "billing"})
    router = "def route(text):\n    return open('library/teams.txt').read()\n"
    project = router_project(
        tmp_path / "project", cases=tickets(50)[::5], files={"router.py": router}
    )
    git(project, "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(library))
    commit(project, {})
    commit(project / "library", {"teams.txt": "nobody"})
    commit(project, {})
    card = compared(project)
    assert ([each.score for each in card.columns], card.passed) == ([1, 0], False)


def breaking(*numbers, flaky=()):
    """The router, failing on these tickets always, and on the flaky ones every other time."""
    return (
        ROUTER
        + f"""
import itertools
CALLS = {{n: itertools.count() for n in {flaky}}}
def route(text, old=route):
    number = int(text[-6:-1])
    is_wrong = number in {numbers} or (number in CALLS and next(CALLS[number]) % 2)
    return "?" if is_wrong else old(text)
"""
    )


def test_a_few_broken_cases_are_counted_in_words_and_stopped_by_a_gate(project):
    commit(project, {"router.py": breaking(0, 5, 10)})
    configure(project, gate={"max_broken": 2})
    card = compared(project)
    assert conclusion(card).startswith("3 broken, none fixed. No significant regression.")
    result = as_json(card)
    assert (result["regression"], result["passed"]) == (False, False)
    assert result["breaches"] == [
        "HEAD: 3 cases passed before and no longer, and max_broken is 2: t-0, t-5, t-10."
    ]


def test_with_repeats_a_flaky_case_is_told_from_a_broken_one(project):
    commit(project, {"router.py": breaking(0, flaky=(5, 10))})
    configure(project, gate={"max_broken": 1}, concurrency=1)
    card = compared(project, passes=3)
    assert (card.columns[1].newly_failing, card.columns[1].flaky_in_either) == (
        ["t-0"],
        ["t-5", "t-10"],
    )
    assert card.passed and "2 flaky" in conclusion(card)


SCORER = {
    "checks.py": "from strictness import PASS_ALL\n\n"
    "def score(input, output, expected):\n    return PASS_ALL or output == expected\n",
    "strictness.py": "PASS_ALL = False\n",
}


def test_a_commit_cannot_change_the_scorer_that_it_is_compared_by(tmp_path):
    router_project(tmp_path, files=SCORER, scorer={"callable": "checks:score"})
    commit(tmp_path, {"strictness.py": "PASS_ALL = True\n"})
    assert [each.score for each in compared(tmp_path).columns] == [0.2, 0.2]


def test_a_change_in_a_run_cannot_change_its_scorer(tmp_path):
    lenient = proposer("open('strictness.py', 'w').write('PASS_ALL = True')")
    settings = {"files_to_optimize": ["strictness.py"], "max_iterations": 1, "single_pass": True}
    files = SCORER | {"propose.py": lenient}
    router_project(tmp_path, files=files, scorer={"callable": "checks:score"}, **settings)
    result = run_here(tmp_path)
    assert result["iteration_results"][1]["decision"] != "kept"
    assert result["iteration_results"][1]["sha"] != result["iteration_results"][0]["sha"]


def test_a_service_in_a_monorepo_is_compared_with_the_library_of_each_commit(tmp_path):
    router = "def route(text):\n    return open('../../shared/team.txt').read()\n"
    service = router_project(tmp_path / "services/desk", files={"router.py": router})
    shutil.rmtree(service / ".git")
    make_repository(tmp_path, {"shared/team.txt": "billing"})
    commit(tmp_path, {"shared/team.txt": "nobody"})
    assert [each.score for each in compared(service).columns] == [0.2, 0]


def test_a_config_that_was_a_link_or_had_a_byte_order_mark_is_read_at_that_commit(project):
    config = project / "experiment.toml"
    text = config.read_text()
    write_files(project, {"other.py": "def route(text):\n    return 'nobody'\n"})
    write_files(project, {"real.toml": "\ufeff" + text.replace("router:route", "other:route")})
    config.unlink()
    config.symlink_to("real.toml")
    git(project, "add", "-A")
    commit(project, {})
    config.unlink()
    commit(project, {"experiment.toml": text})
    assert [each.score for each in compared(project).columns] == [0, 0.4]
