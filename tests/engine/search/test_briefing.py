"""What a proposer is told, and what it may answer."""

import json

from llmobs_tui.engine.core.trial import EarlierAttempt
from llmobs_tui.engine.search.proposers.proposal import (
    BriefedBucket,
    BriefedCase,
    Briefing,
    briefing_text,
)
from tests.fakes.model_server import ModelServer
from tests.projects import (
    TOPICS,
    decisions,
    proposer,
    router_project,
    run_here,
    view_of,
)
from tests.support import cli

GOOD = {
    "summary": "Route parcels to shipping.",
    "edits": [{"path": "rules.txt", "old": "billing\n", "new": "billing\nparcel shipping\n"}],
}


def recording(log, body):
    return {"propose.py": proposer(f"print(json.dumps(briefing), file=open('{log}', 'a'))\n{body}")}


def briefings(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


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


def test_a_cause_out_of_scope_fails_no_run_and_reaches_the_person(tmp_path):
    answer = {"summary": "", "edits": [], "out_of_scope": "The teams are in a database."}
    with ModelServer(proposer=answer) as server:
        router_project(tmp_path, proposer=None, model=server.settings(), max_iterations=1)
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
    _, kept, too_large = result["iteration_results"]
    assert kept["is_best"] and too_large["basis"] == "audit_failed"
    assert result["iteration_results"][0]["guardrails"][0]["value"] == len("invoice billing\n")
