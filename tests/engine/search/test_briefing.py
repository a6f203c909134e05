"""What a proposer is told, and what it may answer."""

import json

import pytest

from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.trial import EarlierAttempt
from llmobs_tui.engine.review.labels import Labeller, OutputLabels
from llmobs_tui.engine.search.proposers.proposal import (
    BriefedBucket,
    BriefedCase,
    Briefing,
    briefing_text,
)
from tests.fakes.model_server import ModelServer
from tests.projects import (
    ADD_A_RULE,
    TOPICS,
    decisions,
    proposer,
    router_project,
    run_here,
    run_project,
    view_of,
)
from tests.support import cli

GOOD = {
    "summary": "Route parcels to shipping.",
    "edits": [{"path": "rules.txt", "old": "billing\n", "new": "billing\nparcel shipping\n"}],
}
BREAK_BILLING = "open('rules.txt', 'w').write('invoice sales\\nparcel shipping\\n')"


def recording(log, body):
    return {"propose.py": proposer(f"print(json.dumps(briefing), file=open('{log}', 'a'))\n{body}")}


def briefings(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def topic(case):
    return case["input"].split()[3]


def by_topic(request):
    """A synthesizer that puts each ticket with those of its topic."""
    lines = request.block("descriptions").splitlines()
    members = {
        word: [n for n, line in enumerate(lines, 1) if word in line] for word in list(TOPICS)[1:]
    }
    return {
        "buckets": [
            {"tag": word, "definition": f"About a {word}.", "members": numbers}
            for word, numbers in members.items()
            if numbers
        ]
    }


def with_buckets():
    return ModelServer(
        describer=lambda request: {"description": request.block("datapoint_input")},
        synthesizer=by_topic,
    )


def test_it_has_the_score_failures_that_differ_like_cases_that_pass_and_no_test_case(tmp_path):
    log = tmp_path / "briefings.jsonl"
    project = router_project(tmp_path / "app", files=recording(log, ADD_A_RULE))
    result = run_here(project)
    first, second = briefings(log)
    assert first["score"] == pytest.approx(result["iteration_results"][0]["score"])
    assert first["failing_count"] == round(first["case_count"] * (1 - first["score"]))
    assert len({topic(case) for case in first["examples"][:4]}) == 4
    assert {topic(case) for case in first["passing"]} == {"invoice"}
    assert second["growth"]["now"] > second["growth"]["baseline"] == first["growth"]["now"]
    assert "cases.jsonl" not in first["repository_files"]
    held_out = view_of(result).own_folder.read_cases("test").values()
    assert held_out and not any(case.input in log.read_text() for case in held_out)


@pytest.mark.parametrize("search", [None, {"trials": 2}])
def test_an_attempt_comes_back_with_its_diff_and_what_it_broke(tmp_path, search):
    log = tmp_path / "briefings.jsonl"
    files = recording(log, BREAK_BILLING)
    run_here(router_project(tmp_path / "app", files=files, search=search))
    (attempt,) = briefings(log)[1]["attempts"]
    assert "-invoice billing\n+invoice sales" in attempt["diff"]
    assert attempt["broken"] >= len(attempt["broken_cases"]) > 0
    assert {(each["before"], each["after"]) for each in attempt["broken_cases"]} == {
        ("billing", "sales")
    }
    assert "the output was 'billing', and became 'sales'" in briefings(log)[1]["prompt"]


def test_the_text_stays_small_however_much_there_is_to_tell():
    long = "word " * 20_000
    case = {"input": long, "expected": long, "output": long, "trace": long, "justification": long}
    cases = [BriefedCase(id=f"c{n}", score=0, bucket=f"b{n % 9}", **case) for n in range(108)]
    attempt = EarlierAttempt(
        iteration=1, target=None, summary=long, decision="discarded", basis=None, delta=0,
        reasoning=long, error=None, diff=long[:1500],
    )  # fmt: skip
    briefing = Briefing(
        iteration=401, goal="g", evaluators="e", direction="maximize", best_sha="0", files=["a"],
        domain_notes=[], coverage="all", target="b0", failures=[], descriptions={},
        buckets=[
            BriefedBucket(tag=f"b{n}", definition=long, count=1, members=[]) for n in range(900)
        ],
        bucket_count=900, attempts=[attempt] * 400, examples=cases, passing=cases[:5],
        failing_count=5000, repository_files=[f"src/module_{n}.py" for n in range(2000)],
    )  # fmt: skip
    text = briefing_text(briefing, "Answer.")
    assert len(text) < 60_000
    assert "and 870 smaller buckets" in text and "more failing cases are not shown" in text


def test_a_model_reads_the_files_that_the_config_names_or_it_asks_for_and_never_the_data(tmp_path):
    files = {"policy.md": "Parcels go to shipping.\n", "docs/teams.md": "There are five teams.\n"}
    with ModelServer(proposer=GOOD) as server:
        server.script({"read": ["docs/teams.md", "cases.jsonl", "../elsewhere"]})
        settings = {"proposer": {"read": ["policy.md"]}, "model": server.settings()}
        result = run_here(router_project(tmp_path, files=files, max_iterations=1, **settings))
    first, second = server.asked("proposer")
    assert files["policy.md"] in first.blocks("file")
    assert files["docs/teams.md"] not in first.blocks("file")
    reading = second.turns[-1]["content"]
    assert "docs/teams.md (read-only)" in reading and "five teams" in reading
    assert "2 of those are not in the list" in reading and "expected_output" not in reading
    assert decisions(result)[1][0] == "kept"


@pytest.mark.parametrize("search", [None, {"trials": 2}])
def test_a_cause_out_of_scope_fails_no_run_and_reaches_the_person(tmp_path, search):
    answer = {"summary": "", "edits": [], "out_of_scope": "The teams are in a database."}
    with ModelServer(proposer=answer) as server:
        router_project(tmp_path, proposer=None, model=server.settings(), search=search)
        ran = cli("run", "--headless", cwd=tmp_path)
    said = "lies outside the files in scope: The teams are in a database."
    assert said in " ".join(ran.stdout.split())
    cli("report", "--format", "md", "--output", "report.md", cwd=tmp_path)
    assert said in (tmp_path / "report.md").read_text().replace("\\", "")[:2500]
    cli("audit", "--check", *tmp_path.glob(".auto_experiment/runs/*"), cwd=tmp_path)


def test_a_better_target_is_aimed_at_next_and_doubted_references_still_count(tmp_path):
    log = tmp_path / "briefings.jsonl"
    body = (
        "doubted = [briefing['failures'][0]['id'], 'no-such-case']\n"
        "smallest = briefing['buckets'][-1]['tag']\n"
        "print(json.dumps({'better_target': smallest, 'wrong_references': doubted}))"
    )
    with with_buckets() as server:
        settings = {"model": server.settings(), "census": {"max_described": 80}}
        result = run_here(router_project(tmp_path / "app", files=recording(log, body), **settings))
    first, second = briefings(log)
    assert len(first["buckets"]) == 4
    assert second["target"] == first["buckets"][-1]["tag"] != first["target"]
    assert {case["bucket"] for case in first["examples"][:12]} == {first["target"]}
    assert len({case["bucket"] for case in first["examples"]}) == 4
    assert second["failing_count"] == first["failing_count"]
    remarks = view_of(result).state.remarks
    assert remarks[1].cases == [first["failures"][0]["id"]]


def test_a_bound_on_size_discards_a_change_that_grows_the_files_too_far(tmp_path):
    metric = {"name": "bytes", "size": True, "max": len("invoice billing\n") + 25}
    project = router_project(tmp_path, files_to_optimize=["rules.txt"], metrics=[metric])
    result = run_here(project)
    assert [decision for decision, _ in decisions(result)[1:]] == ["kept", "discarded"]
    assert result["iteration_results"][0]["guardrails"][0]["value"] == len("invoice billing\n")


def test_a_case_that_a_person_failed_is_told_of_though_its_score_passes(tmp_path):
    log = tmp_path / "briefings.jsonl"
    with with_buckets() as server:
        settings = {"model": server.settings(), "census": {"max_described": 80}}
        files = recording(log, ADD_A_RULE)
        first = run_here(
            router_project(tmp_path / "app", files=files, max_iterations=1, **settings)
        )
        view = view_of(first)
        results, labels = view.state.best_evaluation.passes[-1], OutputLabels(view)
        case = next(c for c, each in view.cases().items() if "invoice" in each.input)
        label = Label(labels.id_of(results, case), "fail", "It should go to the parcel desk.")
        Labeller(labels.file).give(label)
        run_project(tmp_path / "app", "--from", first["run_dir"])
    briefing = briefings(log)[-1]
    assert briefing["descriptions"][case] == "It should go to the parcel desk."
    assert case not in {each["id"] for each in briefing["passing"]}
