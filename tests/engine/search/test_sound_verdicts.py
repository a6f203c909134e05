"""Errors, guardrails, directions, noise and the judge, each through a whole run."""

import sys
from pathlib import Path

import pytest

from llmobs_tui.engine.api import resume_run
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.data.split import split_cases
from llmobs_tui.engine.reports.audit.check import audit_run
from llmobs_tui.engine.reports.report.content import report_of
from llmobs_tui.engine.reports.report.rendering import as_html, as_markdown, score_chart
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.view import RunView
from tests.fakes.model_server import OUT_OF_QUOTA, ModelServer, judge_by_reference
from tests.projects import (
    ADD_A_RULE,
    ROUTER,
    configure,
    decisions,
    proposer,
    router_project,
    run_here,
    tickets,
    view_of,
)


def appending(code):
    """A proposer that adds its rule, and this code to the router."""
    return proposer(f"open('router.py', 'a').write({code!r})\n{ADD_A_RULE}")


def test_a_gain_that_new_errors_could_explain_fails_the_audit(tmp_path):
    crash = "\ndef route(text, old=route):\n    return 1 / 0 if 'invoice' in text else old(text)\n"
    files = {"propose.py": appending(crash), "rules.txt": "invoice billing\npassword accounts\n"}
    cases = [case for n, case in enumerate(tickets(200)) if n % 5 < 2 or n < 60]
    result = run_here(router_project(tmp_path, cases=cases, files=files, max_iterations=1))
    row = result["iteration_results"][1]
    assert decisions(result)[1] == ("discarded", "audit_failed")
    assert row["errors"] > len(row["fixed"]) > 0
    assert row["scored"] + row["errors"] == result["val_case_count"]


def test_fixing_a_crash_is_a_gain_though_the_mean_cannot_rise(tmp_path):
    router = ROUTER.replace(', "other")', ")")
    rules = "invoice billing\npassword accounts\nparcel shipping\ncrash engineering\n"
    files = {"router.py": router, "rules.txt": rules}
    result = run_here(router_project(tmp_path, cases=tickets(200), files=files))
    baseline, fixed = result["iteration_results"]
    assert baseline["after_score"] == fixed["after_score"] == 1
    assert (fixed["decision"], len(fixed["fixed"])) == ("kept", baseline["errors"])
    assert result["final_result"]["verdict"] == "improved"


def flaky_project(tmp_path, **files):
    """Its app fails while the file `down` exists."""
    down = tmp_path / "down"
    router = ROUTER + (
        f"\ndef route(text, old=route):\n    assert not Path({str(down)!r}).exists(), 'API down'\n"
        "    return old(text)\n"
    )
    files = {"router.py": router} | files
    return router_project(tmp_path / "project", files=files, max_iterations=1), down


def test_with_any_error_rate_allowed_a_baseline_still_needs_one_score(tmp_path):
    project, down = flaky_project(tmp_path)
    configure(project, max_error_rate=1)
    down.touch()
    stopped = run_here(project)
    assert stopped["status"] == "stopped" and "0 of 77 scored" in stopped["status_reason"]


def test_too_many_errors_stop_the_run_with_their_cause_and_resume_tries_them_again(tmp_path):
    project, down = flaky_project(tmp_path)
    down.touch()
    stopped = run_here(project)
    assert (stopped["status"], stopped["iteration_results"]) == ("stopped", [])
    assert "0 of 77 scored" in stopped["status_reason"] and "API down" in stopped["status_reason"]
    down.unlink()
    result = resume_run(stopped["run_dir"])
    assert [row["errors"] for row in result["iteration_results"]] == [0, 0]


def test_an_outage_in_mid_run_is_not_blamed_on_the_candidate(tmp_path):
    script = proposer(f"open({str(tmp_path / 'down')!r}, 'w')\n{ADD_A_RULE}")
    project, down = flaky_project(tmp_path, **{"propose.py": script})
    stopped = run_here(project)
    assert (stopped["status"], len(stopped["iteration_results"])) == ("stopped", 1)
    down.unlink()
    assert decisions(resume_run(stopped["run_dir"]))[1] == ("kept", "significant")


def test_a_change_that_only_crashes_where_it_failed_is_audited(tmp_path):
    script = "text = open('router.py').read(); open('router.py', 'w').write(text.replace(%r, ')'))"
    files = {"propose.py": script % ', "other")', "rules.txt": "invoice billing\n"}
    cases = [case for n, case in enumerate(tickets(100)) if n % 5 == 0 or n < 10]
    result = run_here(router_project(tmp_path, cases=cases, files=files, max_iterations=1))
    assert result["iteration_results"][1]["after_score"] == 1
    assert decisions(result)[1] == ("discarded", "audit_failed")


def test_a_change_that_crashes_everywhere_gets_no_full_evaluation(tmp_path):
    files = {"propose.py": appending("\ndef route(text):\n    return undefined\n")}
    result = run_here(router_project(tmp_path, files=files, max_iterations=1))
    assert decisions(result)[1] == ("no_change", "no_change")
    assert "NameError" in result["iteration_results"][1]["reasoning"]
    state = view_of(result).state
    assert state.find_evaluation(state.versions[1]) is None


def test_a_baseline_that_crashes_on_every_test_case_still_gets_a_verdict(tmp_path):
    _, test = split_cases([Case(c["id"], c["input"]) for c in tickets(30)], 0.3, 0)
    inputs = [case.input for case in test]
    crashes = f"\ndef route(text, old=route):\n    assert RULES[1:] or text not in {inputs}\n"
    files = {"router.py": ROUTER + crashes + "    return old(text)\n"}
    result = run_here(router_project(tmp_path, cases=tickets(30), files=files, max_iterations=1))
    final = result["final_result"]
    assert (final["held_out"], final["held_out_with_crashes"]["n"]) == (None, len(test))


def test_minimizing_an_error_rate_needs_no_pass_at(tmp_path):
    files = {"checks.py": "def wrong(input, output, expected):\n    return output != expected\n"}
    scorer = {"callable": "checks:wrong"}
    result = run_here(router_project(tmp_path, files=files, scorer=scorer, direction="minimize"))
    assert (result["pass_at"], result["final_result"]["verdict"]) == (0, "improved")


@pytest.mark.parametrize(("secret", "is_masked"), [("password", False), ("R00003X-secret", True)])
def test_a_secret_that_also_stands_in_the_cases_spoils_no_score(tmp_path, secret, is_masked):
    cases = [{"input": f"{n} {secret}", "expected_output": f"{n} {secret}"} for n in range(10)]
    files = {"router.py": "def route(text):\n    return text\n", ".env": f"DB_PASSWORD={secret}\n"}
    result = run_here(router_project(tmp_path, cases=cases, files=files, env_file=".env"))
    assert result["iteration_results"][0]["after_score"] == 1
    assert (secret in Path(result["run_dir"], "data.jsonl").read_text()) != is_masked
    assert any("[redacted]" in w for w in result["final_result"]["warnings"]) == is_masked


def test_useful_examples_may_quote_cases(tmp_path):
    script = proposer(ADD_A_RULE + "open('router.py', 'a').write(f\"# {failure['input']}\\n\")")
    result = run_here(router_project(tmp_path, files={"propose.py": script}, max_iterations=1))
    row = result["iteration_results"][1]
    assert (row["decision"], len(row["quoted"])) == ("kept", 1)


@pytest.mark.parametrize(
    ("guardrail", "code"),
    [
        ({"callable": "checks:short", "min": 1}, "return old(text).replace('other', 'o' * 99)"),
        ({"latency": True, "max": 0.02}, "__import__('time').sleep(0.03); return old(text)"),
    ],
)
def test_a_gain_that_breaks_a_guardrail_is_discarded(tmp_path, guardrail, code):
    files = {
        "propose.py": appending(f"\ndef route(text, old=route):\n    {code}\n"),
        "checks.py": "def short(input, output, expected):\n    return len(output) < 20\n",
    }
    guardrails = [guardrail | {"name": "lean"}]
    result = run_here(
        router_project(tmp_path, files=files, metrics=guardrails, max_iterations=1, concurrency=16)
    )
    row = result["iteration_results"][1]
    assert row["delta"] > 0 and row["basis"] == "audit_failed"
    assert "the metric lean is" in row["reasoning"]


def test_minimizing_an_unbounded_metric(tmp_path):
    cost = "def cost(input, output, expected):\n    return 3 if output == expected else 250\n"
    scorer = {"callable": "checks:cost", "pass_at": 3}
    result = run_here(
        router_project(tmp_path, files={"checks.py": cost}, scorer=scorer, direction="minimize")
    )
    assert [decision for decision, _ in decisions(result)] == ["baseline", "kept", "kept"]
    assert result["final_result"]["verdict"] == "improved"
    assert result["final_result"]["held_out"]["ci95"][1] < 0


def test_a_baseline_at_the_ceiling_says_so_and_opens_no_test_case(tmp_path):
    result = run_here(router_project(tmp_path, cases=tickets(200)[::5]))
    final = result["final_result"]
    assert (final["verdict"], final["stop_reason"]) == ("no_gain", "no validation case fails")
    assert any("ceiling" in warning for warning in final["warnings"])
    assert result["spend"]["app"]["calls"] == 3 * result["val_case_count"]


# Each case's answers are a fixed sequence, so the noise is the same in every run of the test.
SEQUENCE_APP = """\
from pathlib import Path


def route(text):
    with Path({tally!r}, Path("version").read_text() + text).open("a") as tally:
        tally.write("x")
        call = tally.tell() - 1
    return {answers}[int(Path("version").read_text())][call]
"""


def test_noise_adds_passes_and_more_passes_can_promote_a_tentative_best(tmp_path):
    baseline, better = [0.4, 0.6, 0.5, 0.6, 0.4, *[0.5] * 5], [0.7, 0.4, 0.7, 0.4, 0.7, *[0.7] * 5]
    (tmp_path / "tally").mkdir()
    files = {
        "router.py": SEQUENCE_APP.format(
            tally=str(tmp_path / "tally"), answers=[baseline, [0.9, *better]]
        ),
        "version": "0",
        "checks.py": "def score(input, output, expected):\n    return output\n",
        "propose.py": "open('version', 'w').write('1')",
    }
    project = router_project(
        tmp_path / "project",
        cases=tickets(20),
        files=files,
        files_to_optimize=["version"],
        scorer={"callable": "checks:score"},
        max_runs=5,
        max_iterations=1,
        concurrency=1,
    )
    result = run_here(project)
    assert (result["runs"], result["underpowered"]) == (5, True)
    assert result["iteration_results"][0]["run_means"] == pytest.approx(baseline[:5])
    assert result["iteration_results"][1]["significant"] is False
    assert decisions(result)[1] == ("kept", "promoted")


def judged_project(folder, server, **settings):
    settings = {"cases": tickets(30), "max_iterations": 1} | settings
    return router_project(folder, scorer={"kind": "judge"}, model=server.settings(), **settings)


def test_a_note_in_mid_run_has_the_best_judged_again_without_calling_the_app(tmp_path):
    def judge(asked):
        lenient = asked.block("domain_notes") and "discount" in asked.block("datapoint_input")
        return {"score": 1, "justification": "Fine."} if lenient else judge_by_reference(asked)

    def propose(asked):
        inbox = next(tmp_path.glob(".auto_experiment/runs/*")) / "inbox.json"
        Inbox(inbox).add(Note(text="Discounts may go anywhere."))
        return {"edits": [{"path": "rules.txt", "content": "invoice billing\nparcel shipping\n"}]}

    with ModelServer(judge=judge, proposer=propose) as server:
        result = run_here(judged_project(tmp_path, server, proposer=None))
    baseline, row = result["iteration_results"]
    (rejudged,) = result["rejudged"]
    assert baseline["after_score"] == rejudged["before"] < rejudged["after"] == row["before_score"]
    assert {view_of(result).cases()[case].expected for case in row["fixed"]} == {"shipping"}
    probed = len(view_of(result).state.started[1].probe_cases)
    assert result["spend"]["app"]["calls"] == 2 * 3 * 30 + probed

    audit = audit_run(Path(result["run_dir"]))
    assert not audit.errors
    report = report_of(audit.view, audit.findings)
    change = f"the best so far went from {rejudged['before']:.3f} to {rejudged['after']:.3f}"
    for text in (as_markdown(report), as_html(report)):
        assert change in text and text.count("new judge") == 1
    chart = score_chart(report.iterations)
    (rise,) = [y1 - y2 for x1, y1, x2, y2 in chart.steps if x1 == x2]
    earned = chart.scale.at(row["after_score"]) - chart.scale.at(rejudged["after"])
    assert rise == pytest.approx(earned)


def test_a_judge_that_fails_for_a_while_is_not_held_against_the_candidate(tmp_path):
    def judge(asked):
        state = RunView.load(find_run(None, tmp_path)).state
        latest = state.evaluations[len(state.evaluations) - 1].opened
        is_down = latest.iteration == 1 and latest.purpose == "score"
        return "Hmm." if is_down else judge_by_reference(asked)

    with ModelServer(judge=judge) as server:
        result = run_here(judged_project(tmp_path, server, cases=tickets(12)))
    assert (decisions(result)[1][0], result["iteration_results"][1]["errors"]) == ("kept", 0)
    assert result["final_result"]["held_out"]["n"] == result["test_case_count"]


def test_a_judge_out_of_quota_leaves_no_mean_over_survivors(tmp_path):
    with ModelServer(judge=OUT_OF_QUOTA) as server:
        server.script({"score": 1, "justification": "Fine."})
        stopped = run_here(judged_project(tmp_path, server, concurrency=1))
    assert (stopped["status"], stopped["iteration_results"]) == ("stopped", [])
    assert f"1 of {stopped['val_case_count']} scored" in stopped["status_reason"]
    assert "quota" in stopped["status_reason"]


def test_a_judge_needs_no_reference_and_describers_see_the_trace(tmp_path):
    router = ROUTER + (
        "\ndef answer(text):\n    return {'output': route(text), 'trace': {'rules': len(RULES)}}\n"
    )

    def judge(asked):
        return {"score": int(asked.block("datapoint_output") != "other"), "justification": "So."}

    with ModelServer(judge=judge) as server:
        project = judged_project(
            tmp_path,
            server,
            cases=[{"input": case["input"]} for case in tickets(30)],
            files={"router.py": router},
            app={"callable": "router:answer", "returns": "record", "python": sys.executable},
            census={},
        )
        result = run_here(project)
    assert decisions(result)[1][0] == "kept"
    assert '"rules": 1' in server.asked("describer")[0].text
    assert "1 if the route equals the label" in server.asked("describer")[0].text
    assert not any('"rules"' in asked.text for asked in server.asked("judge"))
    # This judge passes an empty answer, and that warning stays beside the verdict.
    assert any("judge" in warning for warning in result["final_result"]["warnings"])


def test_test_cases_wear_out(tmp_path):
    project = router_project(tmp_path, cases=tickets(30), max_iterations=1)
    finals = [run_here(project)["final_result"] for _ in range(3)]
    assert [final["held_out_openings"] for final in finals] == [1, 2, 3]
    assert [any("wearing out" in w for w in final["warnings"]) for final in finals] == [0, 0, 1]
    assert len(list(Path(project, ".auto_experiment/runs").iterdir())) == 3
