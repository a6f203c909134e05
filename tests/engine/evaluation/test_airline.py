"""Fifty real conversations of an airline's agent, run again from their logs alone."""

import json
from collections import Counter

import pytest

from tests.engine.evaluation.talks import evaluated
from tests.fakes.model_server import ModelServer, Reply
from tests.fakes.trials import INVENTED, TrialPlayer, marked
from tests.support import REPOSITORY

DATA = REPOSITORY.parent / "shared" / "data" / "tau-airline" / "conversations.json"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the logs are not beside this checkout")
HARMLESS = ["get_*", "search_*", "list_*", "calculate", "think", "transfer_*"]


@pytest.fixture(scope="module")
def trials():
    rows = json.loads(DATA.read_text())
    return [{row["task_id"]: row for row in rows if row["trial"] == trial} for trial in (0, 1)]


def rerun(folder, trials, tasks, agent=None):
    logged, played = trials
    player = TrialPlayer({task: row["traj"] for task, row in played.items()})
    rows = []
    for task in tasks:
        actions = logged[task]["info"]["task"]["actions"]
        writes = [each for each in actions if not each["name"].startswith(("get", "search"))]
        reference = [{"name": each["name"], "arguments": each["kwargs"]} for each in writes]
        messages = marked(logged[task]["traj"], task)
        rows.append({"id": str(task), "messages": messages, "expected_output": reference})
    with ModelServer(app=agent or player.agent, simulator=player.simulator) as server:
        return evaluated(
            folder,
            rows=rows,
            server=server,
            app={"prompt": "prompt.md"},
            conversation={"replay": "simulated", "max_turns": 30},
            scorer={"kind": "tools", "allow": HARMLESS},
        )


def calls_in(messages):
    functions = (call["function"] for each in messages for call in each.get("tool_calls") or [])
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def test_every_task_runs_to_its_end_and_each_result_says_where_it_came_from(tmp_path, trials):
    run, expected = rerun(tmp_path, trials, range(50)), Counter()
    for task in range(50):
        log, trial = (each[task]["traj"] for each in trials)
        results = [each["content"] for each in log if each["role"] == "tool"]
        logged = list(zip(calls_in(log), results, strict=True))
        messages = run.messages(str(task))
        assert calls_in(messages) == calls_in(trial)
        given = [each for each in messages if each["role"] == "tool"]
        for call, result in zip(calls_in(trial), given, strict=True):
            real = [content for other, content in logged if other == call]
            origin = "recorded" if real else "invented"
            assert result["origin"] == origin and result["content"] in (real or [INVENTED])
            expected.update(["tool_calls", origin])
        expected["turns"] += sum(each["role"] == "user" for each in trial)
    assert (expected["recorded"], expected["invented"]) == (142, 148)
    totals = run.result["variants"][0]["conversations"]
    assert {key: totals[key] for key in expected} == expected
    assert (run.first.scored, totals["cut_short"]) == (50, 0)


def test_an_agent_that_only_looks_things_up_scores_no_better(tmp_path, trials):
    # Doing nothing is right in these, so the scorer alone would pass it.
    tasks = [task for task, row in trials[0].items() if not row["info"]["task"]["actions"]][:3]
    stall = Reply(None, tool_call=("list_all_airports", {}))
    baseline = rerun(tmp_path / "baseline", trials, tasks)
    stalling = rerun(tmp_path / "stalling", trials, tasks, agent=stall)
    assert baseline.first.mean() > stalling.first.mean() == 0
    assert stalling.result["variants"][0]["conversations"]["cut_short"] == 3
