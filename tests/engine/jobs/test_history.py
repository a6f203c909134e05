"""Each evaluation beside the last one, through the real commands."""

import json
import shutil
from pathlib import Path

import pytest

from llmobs_tui.engine.jobs.history import history_of
from llmobs_tui.engine.jobs.scorer_code import code_of
from tests.fakes.intake import Intake
from tests.projects import configure, router_project, router_settings, tickets, toml, view_of
from tests.support import cli, cli_json, git, write_files

EDITED = {"rules.txt": "password accounts\nparcel shipping\n"}
INVOICES, GAINED = ["t-0", "t-5"], ["t-1", "t-2", "t-6", "t-7"]
LENGTH = {"name": "length", "callable": "checks:length"}
CHECKS = "def length(input, output, expected): return len(output) / 100\n"


@pytest.fixture
def project(tmp_path):
    return router_project(tmp_path, cases=tickets(10), files={"checks.py": CHECKS})


def evaluate(project, *arguments, **options):
    return cli_json("eval", *arguments, cwd=project, **options)


def test_an_evaluation_knows_what_it_scored_and_what_has_changed(project):
    configure(project, metrics=[LENGTH])
    git(project, "commit", "-qam", "Measure")
    first = evaluate(project)
    assert (first["previous"], first["uncommitted"], first["branch"]) == (None, [], "main")
    write_files(project, EDITED)
    second = evaluate(project)
    change = second["previous"]
    assert (second["commit"], second["uncommitted"]) == (
        git(project, "rev-parse", "HEAD"),
        [*EDITED],
    )
    assert (change["run_id"], change["delta"]) == (first["run_id"], pytest.approx(0.2))
    assert (change["broken"], change["fixed"], [*change["metrics"]]) == (
        INVOICES,
        GAINED,
        ["length"],
    )
    assert "-invoice billing\n+password accounts\n" in change["diff"]
    assert view_of(second).state.spend["app"].calls == 10

    # Committing is no change, and the folder holds its own evidence.
    git(project, "commit", "-qam", "Edit")
    assert evaluate(project)["previous"]["diff"] == ""
    shutil.rmtree(first["run_dir"])
    page = cli("report", second["run_id"], "--format", "md", cwd=project).stdout
    assert first["run_id"] in page and "+password accounts" in page
    cli("audit", "--check", second["run_id"], cwd=project)


OTHER_CASES = "".join(
    json.dumps(each | {"expected_output": "other"}) + "\n" for each in tickets(10)
)
CUSTOM = {"scorer": {"callable": "checks:length"}}


@pytest.mark.parametrize(
    ("before", "after", "files", "why"),
    [
        ({}, {}, {"cases.jsonl": OTHER_CASES}, "had other cases"),
        ({}, {"scorer": {"kind": "contains"}}, {}, "scored in another way"),
        (CUSTOM, CUSTOM, {"checks.py": CHECKS.replace("100", "50")}, "scored in another way"),
    ],
    ids=["references", "scorer", "scorer's code"],
)
def test_scores_that_do_not_compare_are_not_set_side_by_side(project, before, after, files, why):
    configure(project, **before)
    evaluate(project)
    configure(project, **after)
    write_files(project, files)
    assert why in cli("eval", "--failed", cwd=project, expect=2).stderr
    result = evaluate(project, "--markdown", "summary.md")
    assert result["previous"] is None and why in result["why_no_previous"]
    assert why in (project / "summary.md").read_text()


def test_cases_that_offer_other_tools_are_other_cases(project):
    first = evaluate(project)
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    rows = [each | {"tools": tools} for each in tickets(10)[:4]] + tickets(10)[4:]
    write_files(project, {"cases.jsonl": "".join(json.dumps(each) + "\n" for each in rows)})
    second = evaluate(project)
    assert second["previous"] is None
    assert cli_json("compare", first["run_id"], second["run_id"], cwd=project)["cases"] == 6


def test_one_that_was_cut_short_is_passed_over(project):
    first = evaluate(project)
    configure(project, budget={"max_calls": 4})
    evaluate(project, expect=1)
    configure(project)
    assert evaluate(project)["previous"]["run_id"] == first["run_id"]


def test_only_the_failures_are_scored_and_never_pass_for_the_whole(project):
    configure(project, gate={"min_score": 0.2})
    first = evaluate(project)
    write_files(project, EDITED)
    part = evaluate(project, "--failed", "--junit", "part.xml", expect=1)
    assert "2 other cases" in (project / "part.xml").read_text()
    refused = cli("compare", first["run_id"], part["run_id"], cwd=project, expect=2)
    assert "only cases that had failed" in refused.stderr
    assert (part["cases"], part["out_of"], part["passed"]) == (8, 10, False)
    assert (part["previous"]["fixed"], view_of(part).state.spend["app"].calls) == (GAINED, 8)
    last = evaluate(project)
    assert (last["previous"]["run_id"], last["previous"]["broken"]) == (first["run_id"], INVOICES)
    points = history_of(view_of(last))
    assert [(each.is_whole, each.values["score"]) for each in points] == [
        (True, 0.2),
        (False, 0.5),
        (True, 0.4),
    ]


def test_where_nothing_failed_nothing_is_paid_for(project):
    configure(project, scorer={"kind": "regex", "pattern": "."})
    first = evaluate(project)
    assert "No case failed" in cli("eval", "--failed", cwd=project).stderr
    configure(project, scorer={"kind": "regex", "pattern": "."}, gate={"min_score": 0.5})
    assert "No case failed" in cli("eval", "--failed", cwd=project, expect=2).stderr
    assert [*Path(first["run_dir"]).parent.iterdir()] == [Path(first["run_dir"])]


def test_two_evaluations_are_compared_with_no_call(project):
    configure(project, gate={"max_broken": 1, "min_score": 0.1})
    first = evaluate(project)["run_id"]
    write_files(project, EDITED)
    second = evaluate(project)["run_id"]
    (project / "router.py").unlink()
    result = cli_json("compare", first, second, cwd=project, expect=1)
    assert (result["broken"], result["fixed"]) == (INVOICES, GAINED)
    assert [each["score"] for each in result["variants"]] == [0.2, 0.4]
    assert not view_of(result).state.spend and len(result["breaches"]) == 1
    assert "HEAD is no evaluation" in cli("compare", first, "HEAD", cwd=project, expect=2).stderr


def test_the_record_of_the_app_holds_no_key(project):
    key = "sk-proj-" + "a1" * 20
    evaluate(project)
    files = {".env": "OTHER=hunter-22-x", "notes.py": f'KEY = "{key}"\nTOP_K = 5\n'}
    write_files(project, files | {"private.txt": "Call the doctor."})
    git(project, "add", "notes.py")
    result = evaluate(project)
    diff = result["previous"]["diff"]
    assert "+TOP_K = 5" in diff and "b/private.txt" in diff and "b/.env" in diff
    stored = b"".join(f.read_bytes() for f in Path(result["run_dir"]).rglob("*") if f.is_file())
    assert not any(each.encode() in stored for each in (key, "hunter-22-x", "doctor"))
    configure(project, app={"callable": "router:route", "setup": ["true", "--api-key", key]})
    said = cli("eval", cwd=project, expect=2).stderr
    assert "`setup` holds a key" in said and key not in said


def test_without_git_the_diff_is_still_known(project):
    shutil.rmtree(project / ".git")
    evaluate(project)
    write_files(project, EDITED)
    result = evaluate(project)
    assert result["commit"] is None and "-invoice billing" in result["previous"]["diff"]


def test_stored_results_are_held_to_todays_limits_or_refused(project):
    configure(project, metrics=[LENGTH])
    ids = [evaluate(project)["run_id"]] * 2
    configure(project, metrics=[LENGTH | {"min": 0.9}], gate={"min_score": 0.1})
    assert "length" in cli_json("compare", *ids, cwd=project, expect=1)["breaches"][0]
    configure(project, metrics=[LENGTH | {"name": "new", "min": 0}], gate={"min_score": 0.1})
    assert "cannot be applied" in cli("compare", *ids, cwd=project, expect=2).stderr
    write_files(project, {"strict.toml": toml(router_settings(gate={"min_score": 0.9}))})
    assert cli_json("compare", *ids, "--config", "strict.toml", cwd=project, expect=1)["breaches"]


def test_a_config_goes_by_its_own_last_evaluation(project):
    first = evaluate(project)
    write_files(project, {"other.toml": toml(router_settings())})
    evaluate(project, "other.toml")
    assert evaluate(project)["previous"]["run_id"] == first["run_id"]


def test_a_case_that_moved_by_chance_is_called_flaky(project):
    turns = "import os\ndef route(text):\n    mark = f'cache/{text[-7:]}'\n"
    turns += "    os.makedirs(mark, exist_ok=True); seen = len(os.listdir(mark))\n"
    turns += "    open(f'{mark}/{seen}', 'w'); return 'other' if seen == 1 else 'billing'\n"
    write_files(project, {"router.py": turns})
    evaluate(project)
    said = " ".join(cli("eval", "--runs", "2", cwd=project).stdout.split())
    assert "of those, flaky 2 (t-0, t-5) passes 1 → 2" in said


@pytest.mark.parametrize(
    "use",
    [
        "from lib.norm import same\ndef score(i, o, e): return same(o)",
        "import lib.norm\ndef score(i, o, e): return lib.norm.same(o)",
        "from lib import norm as n\ndef score(i, o, e): return n.same(o)",
        "from .norm import same as score",
        "def score(i, o, e):\n    from . import norm\n    return norm.same(o)",
    ],
)
def test_a_scorers_code_has_what_it_imports_and_not_the_app_beside_that(tmp_path, use):
    def code(limit, answer):
        norm = f"LIMIT = {limit}\ndef same(a): return a < LIMIT\ndef app(): return {answer}\n"
        write_files(tmp_path, {"lib/checks.py": use, "lib/norm.py": norm})
        return code_of("lib.checks:score", tmp_path)

    assert code(1, 1) == code(1, 2) != code(2, 1)


def test_a_scorers_code_has_the_data_that_it_names_and_not_its_cache(tmp_path):
    def code(allowed, cached):
        source = (
            "def score(i, o, e): return o in open('ok.json').read() + open('cache.json').read()"
        )
        write_files(tmp_path, {"checks.py": source, "ok.json": allowed, "cache.json": cached})
        return code_of("checks:score", tmp_path)

    assert code("a", "1") == code("a", "2") != code("b", "2")


@pytest.mark.parametrize(
    "source",
    [
        "OK = {}\nOK['a'] = %s\ndef score(i, o, e): return OK['a']",
        "OK = []\nOK.append(%s)\ndef score(i, o, e): return OK[0]",
        "OK = []\ndef rule(f): OK.append(f)\n@rule\ndef a(): return %s\ndef score(i, o, e): OK",
        "OK = {}\ndef rule(n): return lambda f: OK.update(n=f)\n@rule('a')\ndef a(): return %s\n"
        "def score(i, o, e): OK",
        "OK = []\n@OK.append\ndef a(): return %s\ndef score(i, o, e): OK",
        "if True:\n    def limit(): return %s\ndef score(i, o, e): return limit()",
        "def score(i, o, e): return (HERE / 'evals' / 'ok.txt').read_text() # %s",
    ],
)
def test_a_scorers_code_has_what_fills_its_tables(tmp_path, source):
    def code(value):
        write_files(
            tmp_path, {"checks.py": source % value, "evals/ok.txt": value * ("#" in source)}
        )
        return code_of("checks:score", tmp_path)

    assert code("1") != code("2")


def test_a_decorator_that_the_app_shares_does_not_make_the_app_a_part_of_the_scorer(tmp_path):
    def code(value):
        traced = "def traced(f):\n    seen = []\n    seen.append(f)\n    return f\n"
        rest = f"@traced\ndef run(text): return {value}\n@traced\ndef score(i, o, e): seen = 1"
        write_files(tmp_path, {"checks.py": traced + rest})
        return code_of("checks:score", tmp_path)

    assert code(1) == code(2)


def with_column(project, value):
    rows = (each | {"gold": value if n < 4 else "x"} for n, each in enumerate(tickets(10)))
    write_files(project, {"cases.jsonl": "".join(json.dumps(each) + "\n" for each in rows)})


@pytest.mark.parametrize("parameter", ["row", "trace"])
def test_a_column_that_the_scorer_reads_is_part_of_the_case(project, parameter):
    source = f"def score(input, output, expected, {parameter}): return 1"
    write_files(project, {"checks.py": source})
    configure(project, scorer={"callable": "checks:score"})
    first, second = (with_column(project, value) or evaluate(project) for value in "ab")
    shared = cli_json("compare", first["run_id"], second["run_id"], cwd=project)["cases"]
    assert (bool(second["previous"]), shared) == ((False, 6) if parameter == "row" else (True, 10))


def test_a_metric_whose_column_changed_is_not_set_beside_the_last(project):
    configure(project, metrics=[LENGTH, {"name": "found", "kind": "recall", "column": "gold"}])
    _, second = (with_column(project, value) or evaluate(project) for value in "ab")
    assert [*second["previous"]["metrics"]] == ["length"]


def test_a_score_that_moved_with_the_same_output_is_not_put_down_to_the_app(project):
    source = "import os\ndef score(i, o, e): return o == os.environ['RIGHT']"
    write_files(project, {"checks.py": source})
    configure(project, scorer={"callable": "checks:score"})
    _, second = (evaluate(project, env={"RIGHT": each}) for each in ("other", "billing"))
    assert "very same output: 10 (" in second["warnings"][0]


def test_a_file_that_the_scorer_writes_is_no_change_of_it(project):
    source = "def score(i, o, e): print(o, file=open('graded.jsonl', 'a')); return 1"
    write_files(project, {"checks.py": source})
    configure(project, scorer={"callable": "checks:score"})
    assert [evaluate(project) for _ in range(2)][-1]["previous"]["diff"] == ""


@pytest.mark.parametrize(("name", "is_tracked"), [("helper.py", False), ("facts.json", True)])
def test_a_file_that_was_made_during_an_evaluation_is_in_later_diffs(project, name, is_tracked):
    makes = f"import os\nos.path.exists({name!r}) or open({name!r}, 'w').write('1')\n"
    write_files(project, {"router.py": makes + "def route(text): return 'billing'"})
    evaluate(project)
    if is_tracked:
        git(project, "add", name)
    evaluate(project)
    write_files(project, {name: "2"})
    assert f"b/{name}" in evaluate(project)["previous"]["diff"]


def test_the_history_has_the_cost_of_one_pass_whatever_the_metrics_are_called(project):
    app = {"callable": "router:route", "cost_usd": 0.01}
    configure(project, app=app)
    evaluate(project)
    configure(project, app=app, metrics=[{"name": "cost", "cost": True}])
    points = history_of(view_of(evaluate(project, "--runs", "3")))
    assert [each.values["total cost"] for each in points] == pytest.approx([0.1, 0.1])


def test_failures_that_all_fail_again_are_no_sign_of_a_wrong_scorer(project):
    evaluate(project)
    assert evaluate(project, "--failed")["warnings"] == []


def test_retry_sends_what_an_evaluation_could_not(project):
    with Intake(otherwise=403) as intake:
        destination = {"agent_url": intake.url}
        configure(project, export={"ml_app": "desk", "destinations": [destination]})
        assert "could not be exported" in evaluate(project)["warnings"][0]
        intake.otherwise = None
        assert cli_json("export", "retry", cwd=project)["sent"] == 20
    assert len(intake.spans) == len(intake.evaluations) == 10
