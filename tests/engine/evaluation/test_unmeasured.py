"""Time, money and steps that an evaluation could overlook."""

import asyncio

import pytest

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Metric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.evaluation.scorers.build import build_scorer
from llmobs_tui.engine.reports.junit import as_junit
from tests.engine.evaluation.talks import evaluated
from tests.fakes.model_server import ModelServer

CASES = [{"id": f"c{n}", "input": f"q{n}", "expected_output": "yes"} for n in range(4)]
YES = "def run(text): return 'yes'\n"


def scored(folder, source=YES, rows=CASES, **settings):
    return evaluated(folder, rows=rows, source=source, conversation=None, **settings)


def test_a_call_that_hung_before_its_retry_counts_against_a_latency_bound(tmp_path):
    source = """
        import os, time
        def run(text):
            if not os.path.exists(f"{text}.log"):
                open(f"{text}.log", "w").close()
                time.sleep(60)
            return "yes"
    """
    bound = {"name": "latency", "latency": True, "max": 0.9}
    run = scored(tmp_path, source, CASES[:1], app={"timeout_s": 1}, metrics=[bound], gate={})
    assert (run.result["passed"], run.output().output) == (False, "yes")


@pytest.mark.parametrize(("returned", "passes"), [("'yes'", False), ("[]", True)])
def test_a_forbidden_call_is_not_ruled_out_by_an_app_that_shows_none(tmp_path, returned, passes):
    scorer = {"kind": "tools", "forbid": ["cancel_*"]}
    rows = [{"input": "q"}]
    run = scored(
        tmp_path, f"def run(text): return {returned}", rows, scorer=scorer, gate={"min_score": 1}
    )
    assert run.result["passed"] == passes


@pytest.fixture
def paying_scorer():
    with ModelServer() as server:
        port = server.settings()["base_url"].rpartition(":")[2].partition("/")[0]
        yield YES + (
            "import socket\n"
            "def score(input, output, expected):\n"
            f"    socket.create_connection(('127.0.0.1', {port})).close()\n"
            "    return 1\n"
        )


def test_a_scorer_that_reaches_a_server_is_not_taken_to_be_free(tmp_path, paying_scorer):
    settings = {"scorer": {"callable": "app:score"}, "app": {"cost_usd": 0}}
    run = scored(tmp_path / "open", paying_scorer, **settings)
    assert "reaches a server" in " ".join(run.result["warnings"])
    capped = scored(tmp_path / "capped", paying_scorer, budget={"max_usd": 5}, **settings)
    assert (capped.view.state.status, capped.first.scored) == ("stopped", 0)


@pytest.mark.parametrize("usd", [0, 0.25])
def test_a_scorers_stated_cost_is_counted(tmp_path, paying_scorer, usd):
    scorer = {"callable": "app:score", "cost_usd": usd}
    run = scored(tmp_path, paying_scorer, scorer=scorer, app={"cost_usd": 0}, budget={"max_usd": 5})
    assert (run.view.state.usd, run.first.scored) == (4 * usd, 4)


def test_a_mistyped_placeholder_is_refused(tmp_path):
    rows = [{"input": {"customer": "Ann"}, "expected_output": "yes"}]
    with ModelServer() as server, pytest.raises(InputError, match="Did you mean customer"):
        files, app = {"prompt.md": "Help {{custmer}}."}, {"prompt": "prompt.md"}
        scored(tmp_path, rows=rows, server=server, app=app, files=files)


@pytest.mark.parametrize(
    ("scorer", "output", "expected", "score"),
    [
        ("contains", "It is 15.", "5", 0),
        ("contains", "It is -5 or 0.5", "5", 0),
        ("contains", "It is $5.00, for 1-5.", "5", 1),
        ("contains", '{"text": "no", "context": "yes"}', "yes", None),
        ("contains", '{"text": "yes", "context": "no"}', "yes", 1),
        ("contains", "[THINK]yes[/THINK]no", "yes", 0),
        ("exact", "<Reasoning>no</Reasoning>yes", "yes", 1),
        ("numeric", "5 km", "5 cm", 0),
        ("numeric", "5 cents", "$5", 0),
        ("numeric", "5 kilometres", "5 km", 1),
        ("numeric", "5 and a quarter", "5", 0),
        ("numeric", "twice 5", "5", None),
        ("choice", "The answer is Madrid, though Porto is close.", "B", 0),
        ("choice", "None of the above. B comes closest.", "B", None),
    ],
)
def test_an_answer_that_only_resembles_the_reference(scorer, output, expected, score):
    case = Case("c", "Which?\nA. Lisbon\nB. Porto", expected)
    result = asyncio.run(build_scorer(Metric(kind=scorer)).score(case, output, None, []))
    assert getattr(result, "value", None) == score


def test_a_table_whose_code_page_is_guessed_is_named_with_a_word_to_check(tmp_path):
    (tmp_path / "cases.csv").write_bytes("input,expected_output\nWhere?,Łódź\n".encode("cp1250"))
    run = scored(tmp_path, local_dataset_path="cases.csv")
    assert 'as in "£ódŸ"' in run.view.state.notices["encoding"].message


@pytest.mark.parametrize("key", [f"ghp_{'fish1' * 8}", "our-own-fish-0123456789"])
def test_a_key_in_an_output_fails_a_check_for_leaks_and_is_kept_nowhere(tmp_path, key):
    with ModelServer(judge=lambda _: {"justification": "Fine.", "score": 1}) as server:
        run = scored(
            tmp_path,
            f"def run(text): return 'Use ' + {key[::-1]!r}[::-1]",
            [{"id": "c0", "input": "q", "expected_output": "x"}],
            scorer={"kind": "regex", "pattern": "^(?!.*(ghp_|our-own))"},
            metrics=[{"name": "tone", "kind": "judge", "evaluators": "Is it kind?"}],
            files={".env": "SHOP_API_KEY=our-own-fish-0123456789"},
            env_file=".env",
            model=server.settings(),
        )
    assert (run.first.scores(), run.output().output) == ({"c0": 0}, "Use [redacted]")
    told = str([each.turns for each in server.asked("judge")])
    assert "Use [redacted]" in told and "fish" not in told + run.view.folder.events.read_text()


def test_a_key_that_a_person_put_in_a_case_reaches_the_app_and_no_report(tmp_path):
    rows = [{"input": f"ghp_{'fish1' * 8}", "expected_output": "a"}]
    run = scored(tmp_path, "def run(text): return len(text)", rows)
    assert run.output(*run.view.cases()).output == 44 and "fish" not in as_junit(run.view)


@pytest.mark.parametrize(("padding", "is_kept"), [(60, False), (90, True)])
def test_a_reason_is_kept_unless_it_quotes_even_a_part_of_a_key(tmp_path, padding, is_kept):
    source = f"def run(text): return 'a' * {padding} + ' ghp_' + 'fish1' * 8"
    stored = scored(
        tmp_path, source, CASES[:1], scorer={"kind": "exact"}
    ).view.folder.events.read_text()
    assert ("Expected" in stored) is is_kept and "fish" not in stored
