"""A run that stopped under scorers which have since been mended."""

import pytest

from llmobs_tui.engine.api import check_run, resume_run
from llmobs_tui.engine.core.score import Score
from tests.projects import configure, decisions, router_project, run_here, tickets, view_of

STOPS = ["baseline", "candidate", "final test"]
SETTINGS = {"max_iterations": 1, "single_pass": True, "concurrency": 1}


def project(folder):
    """Every third reference is a list, which the first exact scorer never matched."""
    cases = tickets(30)
    for case in cases[::3]:
        case["expected_output"] = [case["expected_output"], "anyone"]
    files = {"propose.py": "open('rules.txt', 'a').write('parcel shipping')"}
    return router_project(folder, cases=cases, files=files, **SETTINGS)


def calls_besides_the_probe(result):
    return result["spend"]["app"]["calls"] - len(view_of(result).state.started[1].probe_cases)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_here(project(tmp_path_factory.mktemp("unbroken")))


@pytest.mark.parametrize("stop", STOPS)
def test_old_scores_are_made_again_from_the_stored_outputs(tmp_path, monkeypatch, unbroken, stop):
    calls, val = unbroken["spend"]["app"]["calls"], unbroken["val_case_count"]
    cap = {"baseline": val + 10, "candidate": calls - 5, "final test": calls - 3}[stop]
    root = project(tmp_path)
    with monkeypatch.context() as then:
        then.setattr("llmobs_tui.engine.jobs.prepare.SCORERS_VERSION", 1)
        then.setattr("llmobs_tui.engine.search.rescoring.SCORERS_VERSION", 1)
        then.setattr(
            "llmobs_tui.engine.evaluation.scorers.text.exact", lambda a, b: Score(float(a == b), "")
        )
        if stop == "final test":
            then.setattr("llmobs_tui.engine.models.meter.Meter.reserve", lambda *_: None)
        configure(root, budget={"max_calls": cap}, **SETTINGS)
        stopped = run_here(root)
    state = view_of(stopped).state
    assert (stopped["status"], len(state.rows)) == ("stopped", STOPS.index(stop))
    configure(root, **SETTINGS)

    result = resume_run(stopped["run_dir"])

    final, row = result["final_result"], result["iteration_results"][1]
    assert decisions(result) == decisions(unbroken)
    assert final["held_out"] == unbroken["final_result"]["held_out"]
    if stop != "final test":
        for key in ("before_score", "after_score", "fixed"):
            assert row[key] == unbroken["iteration_results"][1][key]
    assert view_of(result).state.best_evaluation.passes[0].mean() == pytest.approx(
        unbroken["final_result"]["best_score"]
    )
    assert any("earlier exact scorer" in each for each in final["warnings"])
    assert calls_besides_the_probe(result) == calls_besides_the_probe(unbroken)
    assert check_run(result["run_dir"]) == []
