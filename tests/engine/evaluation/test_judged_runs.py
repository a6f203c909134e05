"""Whole runs in which a model gives the scores."""

import json
import re
import sys
from pathlib import Path

import pytest

from llmobs_tui.engine.api import resume_run
from llmobs_tui.engine.core.config.loading import parse_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.jobs.form import Form
from tests.engine.evaluation.talks import evaluated
from tests.fakes.model_server import OUT_OF_QUOTA, ModelServer, Refusal, judge_by_reference
from tests.projects import ROUTER, router_project, run_here, tickets, view_of

TRACED = """

def traced(text):
    return {"output": route(text), "trace": {"rules_read": len(RULES)}}
"""


def judged_project(folder, server, **settings):
    judged = {"model": server.settings(), "scorer": {"kind": "judge"}, "cases": tickets(20)}
    short = {"max_iterations": 1, "single_pass": True}
    return router_project(folder, **judged | short | settings)


def test_a_run_without_references_shows_the_trace_to_describers_alone(tmp_path):
    def is_routed(asked):
        return {"score": int(asked.block("datapoint_output") not in ("", "other"))}

    with ModelServer(judge=is_routed) as server:
        project = judged_project(
            tmp_path,
            server,
            cases=[{"id": row["id"], "input": row["input"]} for row in tickets(20)],
            app={"callable": "router:traced", "python": sys.executable, "returns": "record"},
            files={"router.py": ROUTER + TRACED},
            census={"max_described": 5},
        )
        result = run_here(project)
    assert result["status"] == "completed"
    assert all("rules_read" in a.block("datapoint_trace") for a in server.asked("describer"))
    assert not any("rules_read" in asked.text for asked in server.asked("judge"))
    census = json.loads(Path(result["run_dir"], "census.json").read_text())
    assert census["described"] == 5 < census["failing_total"]
    assert any("another case's answer" in w for w in result["final_result"]["warnings"])


def test_a_case_without_a_verdict_is_in_no_mean_and_no_bucket(tmp_path):
    def is_vague_on_parcels(asked):
        return "Looks right to me." if "parcel" in asked.text else judge_by_reference(asked)

    with ModelServer(judge=is_vague_on_parcels) as server:
        result = run_here(judged_project(tmp_path, server, census={}))
    view, baseline = view_of(result), result["iteration_results"][0]
    parcels = {case.id for case in view.cases().values() if "parcel" in case.input}
    assert baseline["errors"] == len(parcels) > 0
    assert baseline["scored"] == len(view.cases()) - len(parcels)
    assert parcels.isdisjoint(view.state.censuses[0].opened.failing)
    attempt = view.attempt(view.state.evaluations[0].passes[-1], min(parcels))
    assert (attempt.score.score, attempt.score.raw_reply) == (None, "Looks right to me.")


def test_lost_access_stops_the_run_before_any_decision_and_it_resumes(tmp_path):
    with ModelServer(judge=OUT_OF_QUOTA) as server:
        server.script(judge_by_reference)
        result = run_here(judged_project(tmp_path, server))
        view = view_of(result)
        assert (result["status"], result["iteration_results"]) == ("stopped", [])
        assert "out of quota" in view.state.status_reason
        assert f"1 of {len(view.cases())}" in view.state.status_reason

        server.answers["judge"] = Refusal(429, retry_after=86400)
        assert "86,400 seconds" in view_of(resume_run(result["run_dir"])).state.status_reason

        server.answers["judge"] = judge_by_reference
        result = resume_run(result["run_dir"])
    assert result["status"] == "completed"
    assert [row["errors"] for row in result["iteration_results"]] == [0, 0]


def test_scores_of_an_older_prompt_are_never_mixed_with_later_ones(tmp_path, monkeypatch):
    with ModelServer(judge=OUT_OF_QUOTA) as server:
        project = judged_project(tmp_path, server, reuse=True)
        with monkeypatch.context() as older:
            older.setattr("llmobs_tui.engine.search.reuse.JUDGE_PROMPT_VERSION", 1)
            stopped = run_here(project)
            server.answers["judge"] = judge_by_reference
            run_here(project)
        log = Path(stopped["run_dir"], "events.jsonl")
        log.write_text(re.sub(r'"judge_prompt":\d+,', '"judge_prompt":1,', log.read_text()))
        asked = len(server.asked("judge"))
        with pytest.raises(InputError, match=f"judge's prompt.*run --from {stopped['run_id']}"):
            resume_run(stopped["run_dir"])
        assert len(server.asked("judge")) == asked
        later = run_here(project)
    assert "outputs, scored afresh," in view_of(later).state.notices["reuse"].message


def test_a_rubric_file_is_the_scorer_or_a_metric(tmp_path):
    files = {"right.md": "\ufeffRoute it\r\nrightly.\r\n", "kind.md": "Be kind."}
    with ModelServer() as server:
        project = judged_project(
            tmp_path,
            server,
            files=files,
            scorer={"rubric": "right.md"},
            metrics=[{"name": "kind", "rubric": "kind.md", "yes_no": False}],
            evaluators="",
        )
        assert run_here(project)["evaluators"] == "Route it\nrightly."
    asked = {(a.block("evaluators"), '"pass" or' in a.text) for a in server.asked("judge")}
    assert asked == {("Route it\nrightly.", True), ("Be kind.", False)}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ('[scorer]\nrubric = "none.md"', "line 2: The rubric .*none.md is not a file"),
        ('evaluators = "Be right."\n[scorer]\nrubric = "r.md"', "both give the criteria"),
        ('[scorer]\nrubric = "r.md"\nkind = "f1"', 'no effect without `kind = "judge"`'),
    ],
)
def test_a_rubric_that_cannot_be_meant_is_refused(tmp_path, settings, cause):
    (tmp_path / "r.md").write_text("Be kind.")
    with pytest.raises(InputError, match=cause):
        parse_experiment(f'{settings}\n[app]\ncallable = "a:b"', tmp_path / "experiment.toml")


def test_the_form_asks_no_criteria_of_a_config_with_a_rubric(tmp_path):
    (tmp_path / "r.md").write_text("Be kind.")
    (path := tmp_path / "experiment.toml").write_text(
        'local_dataset_path = "d.csv"\n[app]\ncallable = "a:b"\n[scorer]\nrubric = "r.md"\n'
        '[model]\nname = "m"\n'
    )
    text = Form.of(tmp_path, None, searches=True).config_text({"goal": "Kind.", "files": "a.py"})
    assert parse_experiment(text, path).config.evaluators == "Be kind."


def test_no_variant_rewrites_the_policy_that_it_is_judged_by(tmp_path):
    with ModelServer(judge={"score": 1}, app="Hello.") as server:
        evaluated(
            tmp_path,
            model=server.settings(),
            rows=[{"input": {"name": name}} for name in ("Ann", "Bo")],
            files={"prompt.md": "Greet {{name}}.", "lax.md": "Anything goes."},
            app={"prompt": "prompt.md"},
            variants={"lax": {"prompt": "lax.md"}},
            plan={"variants": ["all"]},
            scorer={"kind": "judge"},
            evaluators="It keeps to the policy.",
            conversation=None,
        )
    assert any("Anything goes." in str(asked.body) for asked in server.asked("app"))
    given = {asked.block("datapoint_instructions") for asked in server.asked("judge")}
    assert given == {"[system prompt]\n| Greet Ann.", "[system prompt]\n| Greet Bo."}
