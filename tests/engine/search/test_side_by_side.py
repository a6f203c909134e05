"""Several proposers at once: on a simulated app, and as real commands in copies of their own."""

import asyncio
import sys
from pathlib import Path

import pytest

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.search.budget import OUT_OF_BUDGET
from llmobs_tui.engine.store.view import RunView
from tests.fakes.model_server import ModelServer
from tests.fakes.simulation import Scripted, audit, begin, changes_in, fates, finish_run, run, text
from tests.projects import (
    ADD_A_RULE,
    configure,
    proposer,
    router_project,
    run_here,
    tickets,
    view_of,
)
from tests.support import cli_json, git


class Slow(Scripted):
    """A proposal takes as many turns of the event loop as its trial's entry in `turns`."""

    def __init__(self, *script, turns=(), **more):
        super().__init__(*script, **more)
        self.turns, self.at_work, self.most_at_work = turns, 0, 0

    async def propose(self, changes, briefing):
        trial = len(self.state.trials) - 1
        change = await super().propose(changes, briefing)
        async with self.meter.program_call("proposer", 0.05) as call:
            self.at_work += 1
            self.most_at_work = max(self.most_at_work, self.at_work)
            for _ in range(self.turns[trial] if self.turns else 50):
                await asyncio.sleep(0)
            self.at_work -= 1
            call.failed = False
        if change == "outage":
            raise RunStopped("The proposer cannot go on.")
        return change


def test_changes_are_probed_in_order_each_on_the_stack_before_it(tmp_path):
    app = Slow("+5", "+5", "+6 -0 -1 -2", "+7", None, "+8", turns=[90, 60, 30, 1, 1, 1])
    state = run(tmp_path, app, trials=6, proposers=3)
    assert app.most_at_work == 3
    assert fates(state)[:3] == ["accepted", "fixed_none", "broke_more"]
    assert changes_in(state.best.sha) == ("+5", "+7", "+8")


def test_a_second_change_with_the_same_example_is_not_probed(tmp_path):
    class Quoting(Slow):
        def text_of(self, change):
            return f"{change}: {text(5 if change in ('+5', '+6') else 7)}"

    state = run(tmp_path, Quoting("+5", "+6", "+7"), trials=3, proposers=3)
    assert fates(state) == ["accepted", "outdated", "accepted"]
    assert state.trial(2).probes == []


def test_a_stop_lets_the_other_proposals_finish_and_none_is_paid_twice(tmp_path):
    class Resumed(Scripted):
        async def propose(self, changes, briefing):
            self.briefings.append(briefing)
            return "+5"

    folder = begin(tmp_path, trials=3, proposers=3)
    with pytest.raises(RunStopped):
        finish_run(folder, Slow("outage", "+6", "+7", turns=[20, 40, 60]))
    assert [each.summary for each in RunView.load(folder).state.trials] == ["", "+6", "+7"]
    state = finish_run(folder, app := Resumed())
    assert (len(app.briefings), changes_in(state.best.sha)) == (1, ("+5", "+6", "+7"))
    assert audit(folder) == []


@pytest.mark.parametrize("budget", [{"max_calls": 700}, {"max_usd": 1.2}])
def test_a_budget_holds_and_leaves_no_proposal_unprobed(tmp_path, budget):
    app = Slow(*(f"#{10 * n + 5} #{10 * n + 6} #{10 * n + 7}" for n in range(16)), cost=0.001)
    state = run(tmp_path, app, trials=16, proposers=4, max_iterations=9, budget=budget)
    assert state.calls <= budget.get("max_calls", 1e9) and state.usd <= budget.get("max_usd", 1e9)
    assert "budget" not in fates(state) and app.most_at_work > 1
    assert (state.stop_reason, state.rows[1].decision) == (OUT_OF_BUDGET, "kept")


ROUTER = """\
from pathlib import Path

TEXT = Path("rules.txt").read_text() + Path("first.txt").read_text()
RULES = [line.split() for line in TEXT.splitlines()]


def route(text):
    return next((team for word, team in RULES if word in text.split()), "other")
"""
# The first four wait for each other. Two of them rewrite the same line, and all others add one.
AGENT = """\
import time
from pathlib import Path

failure, seen = briefing["failures"][0], Path({seen!r})
(seen / str(os.getpid())).write_text(os.getcwd())
while len(list(seen.iterdir())) < 4:
    time.sleep(0.01)
rule = f"{{failure['input'].split()[3]}} {{failure['expected']}}\\n"
if failure["expected"] in ("sales", "accounts") and not briefing["attempts"]:
    Path("first.txt").write_text(rule)
else:
    Path("rules.txt").write_text(Path("rules.txt").read_text() + rule)
print(rule)
"""


def test_commands_work_on_different_buckets_and_a_conflict_is_asked_for_again(tmp_path):
    (seen := tmp_path / "seen").mkdir()
    files = {"router.py": ROUTER, "first.txt": "none none\n"}
    with ModelServer() as server:
        project = router_project(
            tmp_path / "app",
            cases=tickets(60),
            files=files | {"propose.py": proposer(AGENT.format(seen=str(seen)))},
            files_to_optimize=["rules.txt", "first.txt"],
            census={},
            model=server.settings(),
            max_iterations=1,
            search={"trials": 5, "proposers": 4},
        )
        result = run_here(project)
    *first, again = trials = view_of(result).state.trials
    assert len({each.target for each in first}) == 4
    assert [each.target for each in trials if each.cause] == [again.target]
    assert [each.cause for each in trials if each.cause] == ["outdated"]
    assert result["iteration_results"][1]["score"] == 1
    log = git(project, "log", "--reverse", "--format=%H", f"main..{result['branch']}")
    assert log.split() == [each.sha for each in trials if not each.cause]
    copies = {Path(each.read_text()) for each in seen.iterdir()}
    assert len(copies) == 4 and not any(each.exists() for each in copies)
    assert cli_json("audit", result["run_dir"], "--check", cwd=project)["findings"] == []


# The third goes on only once the fourth has begun, and the fourth fails.
MEETING = """\
import time
from pathlib import Path

seen = Path({seen!r})
(seen / str(number := len(list(seen.iterdir())) + 1)).touch()
while number == 3 and not (seen / "4").exists():
    time.sleep(0.01)
if number == 4:
    sys.exit("Out of ideas.")
"""


def test_commands_also_overlap_under_max_usd_and_one_that_fails_costs_only_itself(tmp_path):
    (seen := tmp_path / "seen").mkdir()
    project = router_project(
        tmp_path / "app",
        cases=tickets(20),
        files={"propose.py": proposer(MEETING.format(seen=str(seen)) + ADD_A_RULE)},
        app={"callable": "router:route", "python": sys.executable, "cost_usd": 0},
        proposer={"command": [sys.executable, "propose.py"], "cost_usd": 1, "timeout_s": 20},
        budget={"max_usd": 10},
        max_iterations=1,
        search={"trials": 4, "proposers": 2},
    )
    state = view_of(run_here(project)).state
    (error,) = (each.error for each in state.trials if each.error)
    assert "Out of ideas." in error
    assert (state.usd, state.rows[1].decision) == (4, "kept")


@pytest.mark.parametrize(
    "settings",
    [
        {"search": {"trials": 2, "proposers": 3}},
        {"search": {"proposers": 2}, "proposer": {"kind": "human"}},
    ],
)
def test_proposers_that_could_not_work_are_refused(tmp_path, settings):
    configure(tmp_path, **settings)
    with pytest.raises(InputError, match=r"`proposers` under \[search\] has no effect"):
        load_experiment(tmp_path / "experiment.toml")
