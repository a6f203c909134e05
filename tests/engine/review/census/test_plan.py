"""What a census of logs will do, as decided before anything is written or paid for."""

import json

import pytest

from llmobs_tui.engine.core.case import Objective
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.data.logs import LogOptions
from llmobs_tui.engine.jobs.census import plan_census

MODEL = {"name": "fake", "base_url": "http://127.0.0.1:9"}


def plan(folder, scores=(1, 0), labels=(), **more):
    rows = ({"id": f"c{n}", "input": "Q", "output": "A", "score": s} for n, s in enumerate(scores))
    (log := folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "log.jsonl.labels.jsonl").write_text("\n".join(map(json.dumps, labels)))
    return plan_census([log], **{"model_flags": MODEL} | more)


@pytest.fixture
def rubric(tmp_path):
    (path := tmp_path / "rubric.md").write_text("Be polite.\r\n")
    return path


def test_flags_win_over_the_config_and_notes_add_up(tmp_path):
    config = tmp_path / "experiment.toml"
    config.write_text('goal = "Route."\ndomain_notes = ["One."]\n[census]\nmax_described = 9\n')
    given = plan(tmp_path, config_path=config, goal=" ").settings
    assert (given.goal, given.census.max_described) == ("Route.", 9)
    flagged = plan(tmp_path, config_path=config, goal="Help.", notes=["Two."], max_described=0)
    assert (flagged.settings.goal, flagged.settings.domain_notes) == ("Help.", ["One.", "Two."])
    assert flagged.model_roles == ()


@pytest.mark.parametrize(
    ("labels", "roles"),
    [
        ([], ("describer", "synthesizer")),
        ([{"id": "c1", "label": "fail"}], ("describer", "synthesizer")),
        ([{"id": "c1", "label": "fail", "observation": "Rude."}], ("synthesizer",)),
    ],
)
def test_a_describer_is_needed_only_for_a_failure_with_no_observation(tmp_path, labels, roles):
    assert plan(tmp_path, labels=labels).model_roles == roles


def test_a_rubric_brings_a_judge_unless_every_row_has_a_label(tmp_path, rubric):
    judged = plan(tmp_path, scores=[7, None], rubric_path=rubric)
    assert (judged.model_roles[0], judged.evaluators) == ("judge", "Be polite.")
    assert judged.objective == Objective(maximize=True, pass_at=1)
    labels = [{"id": case, "label": "pass"} for case in ("c0", "c1")]
    assert "judge" not in plan(tmp_path, labels=labels, rubric_path=rubric).model_roles
    for flags in ({"pass_at": 0.5}, {"maximize": False}):
        with pytest.raises(InputError, match="takes no --pass-at or --direction"):
            plan(tmp_path, rubric_path=rubric, **flags)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"scores": [0, 5]}, "run from 0 to 5. Give the worst one that passes"),
        ({"maximize": False}, "--pass-at"),
        ({"scores": [None]}, "has a score or a label"),
        (
            {"scores": [None], "labels": [{"id": "x", "label": "fail"}]},
            r"not in the logs: 1 label \(x\)",
        ),
        ({"model_flags": {}}, "needs a model. Give --model NAME, or --provider local"),
        ({"model_flags": MODEL | {"api_key_env": "sk-1"}}, "--api-key-env must be the name"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, given, cause):
    with pytest.raises(InputError, match=cause):
        plan(tmp_path, **given)


def test_labels_that_were_named_must_exist(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        plan(tmp_path, options=LogOptions(labels=tmp_path / "none.csv"))
