"""Ordinary inputs that once gave a wrong verdict, or the right one in the wrong words."""

import random
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.simulation import World, simulate
from benchmarks.verdicts import TRUE_GAIN
from llmobs_tui.engine.api import check_run
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.stats import Pair, Paired, needs_more_cases, paired_test
from llmobs_tui.engine.core.wording import decision_label
from llmobs_tui.engine.data.split import shared_opening_warning, split_cases
from llmobs_tui.engine.search import verdict
from tests.projects import ROUTER, decisions, router_project, run_here, tickets

COSTLY = """\
from pathlib import Path

def route(text):
    if Path("rules.txt").read_text() == "fixed":
        return {after}
    assert not text.endswith("0X"), "no answer"
    return 0.002
"""


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr("llmobs_tui.engine.evaluation.evaluate.backoff", lambda failures: 0)


def costly_run(folder, after):
    files = {
        "router.py": COSTLY.format(after=after),
        "checks.py": "def cost(input, output, expected):\n    return output\n",
        "propose.py": "open('rules.txt', 'w').write('fixed')",
    }
    settings = {"scorer": {"callable": "checks:cost"}, "direction": "minimize", "single_pass": True}
    return run_here(
        router_project(folder, cases=tickets(200), files=files, max_iterations=1, **settings)
    )


def test_ten_times_the_cost_is_no_saving_though_it_fixes_crashes(tmp_path):
    result = costly_run(tmp_path, 0.02)
    assert result["final_result"]["verdict"] == "no_gain"
    assert result["iteration_results"][1]["decision"] != "kept"


def test_a_saving_is_stated_with_the_measured_scores_alone(tmp_path):
    result = costly_run(tmp_path, 0.001)
    final = result["final_result"]
    assert (final["verdict"], final["held_out"]["baseline"]) == ("improved", pytest.approx(0.002))
    assert "from 0.0020 to 0.0010" in final["reasoning"] and "assumed" in final["reasoning"]
    assert check_run(result["run_dir"]) == []


def test_an_audit_catches_a_verdict_that_states_assumed_scores(tmp_path, monkeypatch):
    """The first rules wrote such verdicts, and recorded no number for themselves."""
    by_rules = verdict.held_out_result
    monkeypatch.setattr(verdict, "RULES", None)
    monkeypatch.setattr(verdict, "held_out_result", lambda *given: by_rules(*given, 1))
    result = costly_run(tmp_path, 0.001)
    assert result["final_result"]["held_out"]["baseline"] > 0.05
    (finding,) = check_run(result["run_dir"])
    assert finding["level"] == "error" and "it went from 0.0020 to 0.0010" in finding["message"]


def test_an_audit_catches_words_that_give_other_scores(tmp_path):
    run = Path(costly_run(tmp_path, 0.001)["run_dir"])
    for file in (run / "events.jsonl", run / "config.json"):
        file.write_text(file.read_text().replace("from 0.0020 to", "from 0.1200 to"))
    assert ["words do not give its scores" in each["message"] for each in check_run(run)] == [True]


@pytest.mark.parametrize("single_pass", [True, False])
def test_an_outage_in_the_final_test_leaves_no_case_unscored(single_pass):
    world = replace(TRUE_GAIN, val=60, single_pass=single_pass, outage=120, fixes=0.25)
    for seed in range(4):
        final = simulate(world, seed).final
        assert (final.verdict, final.held_out.n, final.held_out_crashes_fixed) == (
            "improved",
            200,
            [],
        )


def test_an_outage_of_the_baseline_is_no_fixed_crash():
    world = World(val=60, test=100, changes=3, single_pass=True, outage=30)
    finals = [simulate(world, seed).final for seed in range(12)]
    tested = [final for final in finals if final.held_out_evaluations]
    assert len(tested) > 5
    assert {(final.held_out.n, len(final.held_out_crashes_fixed)) for final in tested} == {(100, 0)}


def test_an_outage_that_lasts_stops_the_run_before_any_verdict(tmp_path):
    router = (
        ROUTER
        + f"""
def route(text, old=route):
    log = next(Path({str(tmp_path)!r}).glob(".auto_experiment/runs/*/events.jsonl")).read_text()
    assert log.partition('"held_out_opened"')[2].count('"output"') < 80, "API down"
    return old(text)
"""
    )
    settings = {"max_iterations": 1, "single_pass": True, "concurrency": 1}
    result = run_here(router_project(tmp_path, files={"router.py": router}, **settings))
    assert (result["status"], result["final_result"]) == ("stopped", {})
    assert "Something is down" in result["status_reason"] and "API down" in result["status_reason"]


def test_skewed_differences_are_seldom_called_a_gain_without_a_warning():
    rng, called, unwarned = random.Random(0), 0, 0
    for _ in range(1000):
        gains = [7.389 - rng.lognormvariate(0, 2) for _ in range(60)]
        test = paired_test([Pair(unit, 0, gain) for unit, gain in enumerate(gains)])
        if test.delta > 0 and test.p_value < 0.05:
            called += 1
            unwarned += needs_more_cases(gains) is None
    assert called > 150 and unwarned <= 25
    assert needs_more_cases([rng.gauss(1, 1) for _ in range(60)]) is None
    assert needs_more_cases([1.0] * 55 + [0.0] * 5) is None


def test_the_warning_of_skew_stands_beside_the_verdict(tmp_path):
    score = (
        "import random\n\ndef score(input, output, expected):\n"
        "    loss = min(40, random.Random(input).lognormvariate(0, 2))\n"
        "    return 0 if output == 'old' else 12 - loss\n"
    )
    files = {
        "router.py": "def route(text):\n    return open('rules.txt').read()\n",
        "rules.txt": "old",
        "checks.py": score,
        "propose.py": "open('rules.txt', 'w').write('new')",
    }
    settings = {"scorer": {"callable": "checks:score"}, "max_iterations": 1, "single_pass": True}
    final = run_here(router_project(tmp_path, cases=tickets(200), files=files, **settings))[
        "final_result"
    ]
    assert final["verdict"] == "improved" and any("skewed" in each for each in final["warnings"])


@pytest.mark.parametrize(
    ("documents", "grouped", "warns"),
    [(9, False, True), (9, True, False), (1, False, False), (90, False, False)],
)
def test_questions_on_shared_documents_get_a_warning(documents, grouped, warns):
    system = {"role": "system", "content": "Answer from the document. " * 30}
    cases = [
        Case(
            str(n),
            [system, {"role": "user", "content": f"Contract {n % documents}. " * 40 + f"Q{n}?"}],
            group=str(n % documents) if grouped else None,
        )
        for n in range(90)
    ]
    warning = shared_opening_warning(*split_cases(cases, 0.3, 0))
    assert "`group`" in warning if warns else warning is None


@pytest.mark.parametrize(
    ("basis", "p_value", "hedges"), [("significant", 0.57, True), ("within_noise", 0.001, False)]
)
def test_the_words_follow_the_paired_evidence(basis, p_value, hedges):
    paired = Paired(n=40, units=40, baseline=0.5, best=0.6, delta=0.1, ci95=(0, 1), p_value=p_value)
    row = IterationRow(iteration=1, decision="kept", basis=basis, paired=paired)
    assert ("may be noise" in decision_label(row)) == hedges


def test_a_change_that_the_probe_dropped_is_scored_in_full_when_proposed_again(tmp_path):
    script = "open('rules.txt', 'a').write('R00001X accounts\\n')"
    settings = {"max_iterations": 3, "single_pass": True}
    command = {"command": [sys.executable, "propose.py"], "max_failures": 1}
    result = run_here(
        router_project(tmp_path, files={"propose.py": script}, proposer=command, **settings)
    )
    assert [decision for decision, _ in decisions(result)[1:3]] == ["no_change", "kept"]


def test_edits_that_never_reach_the_app_are_named(tmp_path):
    files = {"router.py": "def route(text):\n    return 'billing'\n"}
    result = run_here(router_project(tmp_path, files=files, single_pass=True))
    assert "Every output was the same" in result["iteration_results"][1]["reasoning"]
    assert any("already running" in each for each in result["final_result"]["warnings"])


def test_a_baseline_of_zero_shows_an_output_beside_its_reference(tmp_path):
    files = {"router.py": "def route(text):\n    return 'The team is billing.'\n"}
    result = run_here(
        router_project(tmp_path, cases=tickets(50)[::5], files=files, max_iterations=1)
    )
    (warning,) = [each for each in result["final_result"]["warnings"] if "scored 0" in each]
    assert '"The team is billing." and the reference "billing"' in warning
