"""One run through the real command, and what it leaves behind."""

import json
from pathlib import Path

import pytest

from tests.projects import ADD_A_RULE, decisions, proposer, router_project, run_project, view_of
from tests.support import cli, cli_json, git

# The second change fixes its target but breaks more, and the third changes nothing that matters.
PROPOSER = f"""
open(os.environ["BRIEFINGS"], "a").write(json.dumps(briefing | {{"ls": os.listdir()}}) + "\\n")
if briefing["iteration"] == 2:
    open("rules.txt", "w").close()
if briefing["iteration"] == 3:
    open("rules.txt", "a").write("zebra sales\\n")
    sys.exit()
{ADD_A_RULE}
"""
UPSTREAMS_RESULT_KEYS = {
    *("before_score", "after_score", "best_score", "delta", "is_best", "reasoning", "runs"),
    *("after_stdev", "best_stdev", "se_diff", "t_stat", "min_delta", "significant"),
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    project = router_project(
        folder / "project", files={"propose.py": proposer(PROPOSER)}, max_iterations=4
    )
    result = run_project(project, env={"BRIEFINGS": str(folder / "briefings")})
    briefings = [json.loads(line) for line in (folder / "briefings").read_text().splitlines()]
    return project, result, briefings


def test_each_decision_and_the_verdict(finished):
    _, result, _ = finished
    assert decisions(result) == [
        ("baseline", "baseline"),
        ("kept", "significant"),
        ("discarded", "regression"),
        ("no_change", "no_change"),
        ("kept", "significant"),
    ]
    causes = [row["trials"][0]["cause"] for row in result["iteration_results"][1:]]
    assert causes == [None, None, "fixed_none", None]
    final = result["final_result"]
    assert (result["status"], final["verdict"], final["best_iteration"]) == (
        "completed",
        "improved",
        4,
    )
    held_out = final["held_out"]
    assert held_out["n"] == result["test_case_count"]
    assert held_out["delta"] == pytest.approx(held_out["best"] - held_out["baseline"])
    assert 0 < held_out["ci95"][0] < held_out["delta"] < held_out["ci95"][1]
    assert (result["runs"], result["min_delta"]) == (1, 0.02)


def test_a_no_change_row_carries_the_best_score_and_no_distribution(finished):
    rows = finished[1]["iteration_results"]
    assert rows[3]["score"] == rows[1]["after_score"]
    assert "score_distribution" not in rows[3]
    assert "it fixed none" in rows[3]["reasoning"]


def test_the_branch_holds_exactly_the_kept_changes_and_the_checkout_is_untouched(finished):
    project, result, _ = finished
    rows = result["iteration_results"]
    on_branch = git(project, "rev-list", "--reverse", f"main..{result['branch']}").split()
    assert on_branch == [rows[1]["sha"], rows[4]["sha"]]
    assert git(project, "diff", "--name-status", "main", result["branch"]) == "M\trules.txt"
    assert git(project, "for-each-ref", "--contains", rows[2]["sha"])
    assert git(project, "status", "--porcelain") == ""
    assert git(project, "branch", "--show-current") == "main"
    assert len(git(project, "worktree", "list").splitlines()) == 1


def test_the_folder_has_upstreams_files(finished):
    _, result, _ = finished
    folder = Path(result["run_dir"])
    stored = json.loads((folder / "config.json").read_text())
    assert stored | {"run_dir": str(folder), "fidelity": None} == result
    last = result["iteration_results"][-1]
    assert json.loads((folder / "result.json").read_text())["after_score"] == last["after_score"]
    assert set(json.loads((folder / "result.json").read_text())) >= UPSTREAMS_RESULT_KEYS
    lines = (folder / "eval_results.jsonl").read_text().splitlines()
    assert (
        sorted(json.loads(line)["score"] for line in lines) == last["score_distribution"]["values"]
    )
    assert len((folder / "data.jsonl").read_text().splitlines()) == 100
    assert json.loads((folder / "census.json").read_text())["described"] == 0
    assert not (folder / "driver.lock").exists()


def test_no_briefing_or_worktree_holds_a_test_case(finished):
    _, result, briefings = finished
    told = json.dumps(briefings)
    assert [case.id for case in view_of(result).cases("test").values() if case.input in told] == []
    assert all("cases.jsonl" not in briefing["ls"] for briefing in briefings)
    first = briefings[0]["failures"][0]
    assert set(first) >= {"id", "input", "expected", "output", "trace", "score", "justification"}
    assert first["input"] in briefings[0]["prompt"]
    assert [each["decision"] for each in briefings[3]["attempts"]] == [
        "kept",
        "discarded",
        "discarded",
    ]


def test_a_briefing_has_the_score_failures_that_differ_and_similar_cases_that_pass(finished):
    _, result, (first, second, *_) = finished

    def topics(cases):
        return {case["input"].split()[3] for case in cases}

    assert first["score"] == pytest.approx(result["iteration_results"][0]["score"])
    assert first["failing_count"] == round(first["case_count"] * (1 - first["score"]))
    assert len(topics(first["examples"][:4])) == 4
    assert topics(first["passing"]) == {"invoice"}
    assert second["growth"]["now"] > second["growth"]["baseline"] == first["growth"]["now"]
    assert "cases.jsonl" not in first["repository_files"]


def test_an_attempt_comes_back_with_its_diff_and_what_it_broke(finished):
    briefing = finished[2][2]
    attempt = briefing["attempts"][1]
    assert "-invoice billing\n" in attempt["diff"]
    assert attempt["broken"] >= len(attempt["broken_cases"]) > 0
    assert {each["after"] for each in attempt["broken_cases"]} == {"other"}
    assert "', and became 'other'" in briefing["prompt"]


def test_it_says_what_the_data_can_show(finished):
    notices = " ".join(notice["message"] for notice in finished[1]["notices"])
    assert "With 23 held-out cases, only gains above about 0.21 can be confirmed" in notices
    assert "The split is tiny" in finished[1]["final_result"]["warnings"][0]


def test_resuming_a_finished_run_changes_nothing_and_shows_the_table(finished):
    project, result, _ = finished
    assert cli_json("resume", cwd=project) == result
    shown = cli("resume", result["run_id"], cwd=project).stdout
    assert "provisional" in shown and "Discarded: worse" in shown and "Improved." in shown


def test_bad_usage_is_one_json_object_and_status_two(tmp_path):
    assert "experiment.toml" in cli_json("run", cwd=tmp_path, expect=2)["error"]
    assert "no runs" in cli("resume", cwd=tmp_path, expect=2).stderr
    router_project(tmp_path, proposer={"kind": "human"})
    assert "needs the screen" in cli("run", cwd=tmp_path, expect=2).stderr
    assert not (tmp_path / ".auto_experiment").exists()
