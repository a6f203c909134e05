"""`run --from`: what a run takes over from an earlier one."""

import json
import shutil
from pathlib import Path

import pytest

from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.review.labels import Labeller, OutputLabels
from llmobs_tui.engine.search.briefing import attempts_of
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from tests.engine.search.test_briefing import briefings, recording, with_buckets
from tests.projects import (
    ADD_A_RULE,
    configure,
    proposer,
    router_project,
    run_here,
    run_project,
    tickets,
    view_of,
)
from tests.support import REPOSITORY, cli, git

RECORD_BRIEFING = (
    'print(json.dumps(briefing), file=open(os.getenv("BRIEFINGS", os.devnull), "a"))\n'
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    files = {"propose.py": proposer(RECORD_BRIEFING + ADD_A_RULE)}
    project = router_project(tmp_path_factory.mktemp("app"), files=files, max_iterations=1)
    return project, run_here(project)


@pytest.fixture
def earlier(tmp_path, original, monkeypatch):
    """A finished run with one kept change, in tmp_path/app."""
    project, result = original
    monkeypatch.setenv("BRIEFINGS", str(tmp_path / "briefings.jsonl"))
    copy = shutil.copytree(project, tmp_path / "app")
    return result | {"run_dir": str(copy / Path(result["run_dir"]).relative_to(project))}


def best_score(result):
    return result["iteration_results"][-1]["score"]


def test_it_starts_from_the_winner_with_the_notes_attempts_and_split(tmp_path, earlier):
    project = tmp_path / "app"
    cli("note", "add", "A parcel is post.", cwd=project)
    configure(project, max_iterations=1, seed=5, data={"test_fraction": 0.5})
    later = run_project(project, "--from", earlier["run_dir"])

    assert later["iteration_results"][0]["score"] == best_score(earlier) < best_score(later)
    assert view_of(later).cases().keys() == view_of(earlier).cases().keys()
    briefing = briefings(tmp_path / "briefings.jsonl")[-1]
    assert briefing["domain_notes"] == ["A parcel is post."]
    (attempt,) = briefing["attempts"]
    assert attempt["run"] == view_of(earlier).state.created.id and attempt["decision"] == "kept"

    assert (project / "rules.txt").read_text() == "invoice billing\n"
    cli("apply", cwd=project)
    assert len((project / "rules.txt").read_text().splitlines()) == 3
    cli("audit", "--check", later["run_dir"], cwd=project)


def test_a_winner_that_the_checkout_has_is_not_added_twice(tmp_path, earlier):
    project = tmp_path / "app"
    cli("apply", cwd=project)
    git(project, "commit", "-am", "Take the winner")
    later = run_project(project, "--from", earlier["run_dir"])
    assert view_of(later).state.versions[0].sha == git(project, "rev-parse", "HEAD")
    assert later["iteration_results"][0]["score"] == best_score(earlier)


def test_a_winner_that_conflicts_is_refused_by_file_and_leaves_no_run(tmp_path, earlier):
    project = tmp_path / "app"
    (project / "rules.txt").write_text("invoice billing\nrefund billing\n")
    refused = cli("run", "--headless", "--from", earlier["run_dir"], cwd=project, expect=2)
    assert "conflicts with your edits to rules.txt" in refused.stderr
    assert len(list(project.glob(".auto_experiment/runs/*"))) == 1


def test_new_cases_and_new_ids_move_no_seen_case_into_the_test(tmp_path, earlier):
    project = tmp_path / "app"
    rows = [row | {"id": f"new-{row['id']}"} for row in tickets(160)]
    (project / "cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    later = run_project(project, "--from", earlier["run_dir"])

    def inputs(result, split):
        return {case.input for case in view_of(result).own_folder.read_cases(split).values()}

    assert inputs(earlier, "val") < inputs(later, "val")
    assert inputs(earlier, "test") < inputs(later, "test")


def test_buckets_and_labels_carry_over_and_a_labelled_failure_reaches_the_proposer(tmp_path):
    log, project = tmp_path / "briefings.jsonl", tmp_path / "app"
    with with_buckets() as server:
        settings = {"model": server.settings(), "census": {}, "max_iterations": 1}
        files = recording(log, ADD_A_RULE)
        first = run_here(router_project(project, cases=tickets(30), files=files, **settings))
        view = view_of(first)
        results, labels = view.state.best_evaluation.passes[-1], OutputLabels(view)
        failing = view.census().buckets[0].members[0]
        passing = next(c for c, each in view.cases().items() if "invoice" in each.input)
        Labeller(labels.file).give(Label(labels.id_of(results, failing), "pass"))
        Labeller(labels.file).give(Label(labels.id_of(results, passing), "fail", "A parcel."))
        asked = len(server.asked("synthesizer"))
        later = view_of(run_project(project, "--from", first["run_dir"]))
    assert view.census().buckets[0].definition in str(server.asked("synthesizer")[asked].turns)
    baseline = later.state.passes_of(later.state.rows[0])[-1]
    assert OutputLabels(later).label_of(baseline, failing).label == "pass"
    briefing = briefings(log)[-1]
    assert briefing["descriptions"][passing] == "A parcel."
    assert passing not in {each["id"] for each in briefing["passing"]}


def test_more_iterations_on_a_finished_run_point_to_it(tmp_path, earlier):
    configure(tmp_path / "app", max_iterations=4)
    resumed = cli("resume", "--headless", cwd=tmp_path / "app")
    assert f"run --from {view_of(earlier).state.created.id}" in " ".join(resumed.stderr.split())


def test_a_run_of_another_repository_is_refused(tmp_path, earlier):
    other = router_project(tmp_path / "other")
    refused = cli("run", "--headless", "--from", earlier["run_dir"], cwd=other, expect=2)
    assert "git fetch" in refused.stderr
    assert not list(other.glob(".auto_experiment/runs/*"))


def test_iterations_without_trials_are_remembered_too():
    view = RunView.load(RunFolder(REPOSITORY / "tests/stored/version-1"))
    attempts = attempts_of(view)
    assert view.state.trials == []
    assert [each.decision for each in attempts] == [row.decision for row in view.state.rows[1:]]
    assert attempts[0].diff and attempts[0].summary == view.state.rows[1].change
