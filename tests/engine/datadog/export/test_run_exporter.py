import json
import shutil
import sys
from collections import Counter

import pytest

from llmobs_tui.engine.core.buckets import Bucket
from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.datadog.export.run_exporter import RunExporter
from llmobs_tui.engine.datadog.reporter import record_if_idle
from llmobs_tui.engine.reports.audit.check import check_run
from llmobs_tui.engine.store.events import CensusGrouped, Noticed, parse_event
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from tests.fakes.intake import API_KEY, Intake
from tests.fakes.model_server import ModelServer
from tests.projects import (
    ROUTER,
    configure,
    router_project,
    run_here,
    run_project,
    tickets,
    view_of,
)
from tests.support import cli, cli_json

CRASHING = ROUTER.replace(
    "    return next", '    assert "R00007X" not in text, text\n    return next'
)


def exporting(*destinations, **settings):
    return {"ml_app": "desk", "destinations": list(destinations), **settings}


def tag(row, key):
    return next(
        (each.partition(":")[2] for each in row["tags"] if each.startswith(f"{key}:")), None
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A real run that exports to one destination that works and to one that refuses its key."""
    with Intake() as agent, Intake() as site:
        direct = {"site": "datadoghq.eu", "base_url": site.url, "api_key_env": "DESK_KEY"}
        project = router_project(
            tmp_path_factory.mktemp("desk"),
            cases=tickets(20),
            files={"router.py": CRASHING},
            max_iterations=1,
            env_file=".env",
            export=exporting(direct, {"agent_url": agent.url}),
        )
        (project / ".env").write_text(f"DESK_KEY={'f' * 32}\n")
        yield project, view_of(run_project(project)), agent, site


def test_a_run_exports_a_span_for_each_case_and_joins_its_score(exported):
    _, view, agent, _ = exported
    scored = [each for each in view.state.evaluations.values() if each.opened.purpose == "score"]
    expected = Counter(
        (str(each.opened.iteration), each.opened.split, str(rep), case, one_pass.score(case))
        for each in scored
        for rep, one_pass in enumerate(each.passes)
        for case in view.cases(each.opened.split)
    )
    scores = {e["join_on"]["span"]["span_id"]: e["score_value"] for e in agent.evaluations}

    assert view.state.status == "completed" and {each.opened.split for each in scored} == {
        "val",
        "test",
    }
    assert expected == Counter(
        (
            *(tag(span, key) for key in ("iteration", "split", "pass")),
            span["meta"]["metadata"]["case_id"],
            scores.get(span["span_id"]),
        )
        for span in agent.spans
    )
    assert len(scores) == len(agent.evaluations) < len(agent.spans)
    assert {tag(row, "run") for row in agent.spans + agent.evaluations} == {view.state.created.id}
    crashed = {s["meta"]["metadata"]["case_id"] for s in agent.spans if s["status"] == "error"}
    assert crashed == {"t-7"}


@pytest.mark.parametrize("include_content", [False, True])
def test_named_metrics_are_evaluations_and_usage_is_on_the_span(tmp_path, include_content):
    files = {
        "router.py": "def route(text):\n    return dict(output='billing', cost_usd=0.002,"
        " input_tokens=7, output_tokens=3)\n",
        "checks.py": "def tone(*case):\n    return dict(score=0.5, justification='Curt.')\n",
    }
    metrics = [{"name": name, "callable": "checks:tone"} for name in ("tone.v2", "score")]
    with Intake() as agent:
        router_project(
            tmp_path,
            cases=tickets(50)[::5],
            files=files,
            single_pass=True,
            app={"callable": "router:route", "returns": "record", "python": sys.executable},
            metrics=[*metrics, {"name": "price", "cost": True}],
            export=exporting({"agent_url": agent.url}, include_content=include_content),
        )
        run_here(tmp_path)

    usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10, "total_cost": 0.002}
    assert agent.spans and all(span["metrics"] == usage for span in agent.spans)
    reason = "Curt." if include_content else None
    named = (each for each in agent.evaluations if each["label"] != "score")
    assert Counter((e["label"], e["score_value"], e.get("reasoning")) for e in named) == {
        ("tone_v2", 0.5, reason): len(agent.spans),
        ("score_metric", 0.5, reason): len(agent.spans),
        ("price", 0.002, None): len(agent.spans),
    }


def test_no_case_content_leaves_by_default(exported):
    _, _, agent, _ = exported
    sent = json.dumps([agent.spans, agent.evaluations])
    assert not [word for word in ("Please check", "R00007X", "billing", "other") if word in sent]


def test_a_failing_destination_stops_nothing_and_retry_completes_it(exported):
    project, view, agent, site = exported
    rows = len(agent.spans) + len(agent.evaluations)
    assert f"{rows} rows could not be exported" in view.state.notices["export"].message
    stored = [path.read_text() for path in view.path.rglob("*") if path.is_file()]
    assert not any("f" * 32 in text for text in stored) and not site.spans

    assert cli_json("export", "retry", cwd=project, expect=1)["failed"] == rows
    assert "could not be exported" in cli("report", cwd=project).stdout

    (project / ".env").write_text(f"DESK_KEY={API_KEY}\n")
    result = cli_json("export", "retry", cwd=project)

    assert (result["sent"], result["failed"]) == (rows, 0)
    assert site.span_ids == agent.span_ids and len(site.evaluations) == len(agent.evaluations)
    published = json.loads((view.path / "config.json").read_text())["notices"]
    assert {"level": "info", "message": "Every exported row has arrived."} in published
    assert not any("export" in each for each in RunView.load(view.folder).state.warnings)
    assert "could not be exported" not in cli("report", cwd=project).stdout
    assert check_run(view.path) == []


def test_a_retry_leaves_the_log_of_a_live_run_alone(exported, tmp_path):
    _, view, _, _ = exported
    copy = RunFolder(shutil.copytree(view.path, tmp_path / "run"))
    before = copy.events.read_bytes()
    with copy.driving():
        record_if_idle(copy, [Noticed(key="export", message="Late.")])
    assert copy.events.read_bytes() == before


def test_failures_carry_the_bucket_that_the_runs_own_census_gave_them(tmp_path):
    with Intake() as intake, ModelServer() as server:
        project = router_project(
            tmp_path,
            cases=tickets(40),
            max_iterations=1,
            model=server.settings(),
            census={"max_described": 40},
            export=exporting({"agent_url": intake.url}),
        )
        view = view_of(run_here(project))
    expected = {
        (str(census.iteration), "val", case): bucket.tag
        for census in view.censuses()
        for bucket in census.buckets
        for case in bucket.members
    }
    assert {key[0] for key in expected} == {"0", "1"} and len(set(expected.values())) == 4
    buckets = {}
    for span in intake.spans:
        key = (tag(span, "iteration"), tag(span, "split"), span["meta"]["metadata"]["case_id"])
        buckets[span["span_id"]] = tag(span, "bucket")
        assert tag(span, "bucket") == expected.get(key)
    assert sum(map(bool, buckets.values())) == len(expected)
    tagged = {e["join_on"]["span"]["span_id"]: tag(e, "bucket") for e in intake.evaluations}
    assert tagged == buckets


def test_replaying_with_a_kill_after_every_step_sends_each_row_once(exported, tmp_path):
    project, view, agent, _ = exported
    copy = RunFolder(shutil.copytree(view.path, tmp_path / "run", ignore=lambda *_: ["outbox"]))
    lines = copy.events.read_bytes().splitlines(keepends=True)
    copy.events.write_bytes(lines[0])
    growing, failing = RunView.attach(copy), []

    with Intake() as intake, copy.events.open("ab", buffering=0) as log:
        configure(tmp_path, export=exporting({"agent_url": intake.url}, include_content=True))
        shutil.copy(project / "cases.jsonl", tmp_path)
        experiment = load_experiment(tmp_path / "experiment.toml")
        for line in lines[1:]:
            event = parse_event(line)
            if event.type == "census" and event.iteration == 0:
                failing = event.failing
            if event.type == "grouped" and failing:
                assert not intake.spans, "the baseline must wait for its buckets"
                bucket = Bucket(key="no-rule", tag="no-rule", members=failing)
                line = CensusGrouped(buckets=[bucket], author="test").model_dump_json().encode()
                line, failing = line + b"\n", []
            log.write(line)
            if event.type not in ("call", "output", "score", "charge"):
                growing.refresh()
                RunExporter(experiment, copy).catch_up(growing)
                assert growing.state.final or "test" not in {tag(s, "split") for s in intake.spans}

    assert intake.span_ids == agent.span_ids and len(intake.evaluations) == len(agent.evaluations)
    baseline = [
        e for e in intake.evaluations if (tag(e, "iteration"), tag(e, "split")) == ("0", "val")
    ]
    assert {(each["assessment"], tag(each, "bucket")) for each in baseline} == {
        ("fail", "no-rule"),
        ("pass", None),
    }
    meta = {each["meta"]["metadata"]["case_id"]: each["meta"] for each in intake.spans}
    assert meta["t-0"]["input"] == {"value": tickets()[0]["input"]}
    assert meta["t-0"]["output"]["value"] == meta["t-0"]["metadata"]["expected_output"] == "billing"
    assert "R00007X" in meta["t-7"]["error.message"]


def test_an_unwritable_outbox_becomes_a_notice(exported, tmp_path):
    project, view, _, _ = exported
    (tmp_path / "outbox").write_text("in the way")
    exporter = RunExporter(load_experiment(project / "experiment.toml"), RunFolder(tmp_path))
    (notice,) = exporter.catch_up(view)
    assert notice.message.startswith("The export failed")


def test_a_bad_destination_stops_the_run_before_it_starts(tmp_path):
    project = router_project(tmp_path, export=exporting({"agent_url": "localhost:8126"}))
    assert "[export]: The Agent's URL must start" in cli("run", cwd=project, expect=2).stderr


def test_an_evaluation_exports_every_case_of_every_variant(tmp_path):
    with Intake() as agent:
        settings = {"export": exporting({"agent_url": agent.url})}
        settings["variants"] = {"other": {"env": {"A": "b"}}}
        router_project(tmp_path, cases=tickets(10), files={"router.py": CRASHING}, **settings)
        cli("eval", "--variant", "other", cwd=tmp_path)
    assert Counter(tag(span, "variant") for span in agent.spans) == {"default": 10, "other": 10}
    assert len(agent.evaluations) == 18
