"""What an evaluation says of its conversations, and of how well they reproduce the logs."""

import pytest

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.results import ConversationCounts, Version
from llmobs_tui.engine.evaluation.scorecard import Scorecard
from llmobs_tui.engine.reports.evaluation import ScorecardSummary, as_json
from llmobs_tui.engine.reports.markdown import as_markdown
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import new_folder
from llmobs_tui.engine.store.journal import begin_log, write_cases
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.text.document import render
from tests.engine.evaluation.talks import evaluated, logs
from tests.fakes.model_server import ModelServer

# Whether the log passed, and the score in each pass. None is a fault of the simulator.
RESULTS = {
    "a": (True, [1, 1]),
    "b": (True, [1, 0]),
    "c": (False, [0, 0]),
    "d": (False, [1, 1]),
    "e": (False, [None, None]),
    "f": (None, [1, 1]),
}


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    folder = new_folder(tmp_path_factory.mktemp("shop"), "evaluations")
    write_cases(folder, "val", [Case(c, c, logged_pass=was) for c, (was, _) in RESULTS.items()])
    opened = {"version": 0, "sha": "", "split": "val", "purpose": "score", "iteration": 0}
    events = [
        ev.VersionAdded(version=Version(number=0, sha="", name="default")),
        ev.EvaluationOpened(number=0, case_count=6, passes=2, **opened),
    ]
    for case, (_, scores) in RESULTS.items():
        for rep, score in enumerate(scores):
            place = {"evaluation": 0, "case": case, "rep": rep}
            tools = {"tool_calls": 2, "recorded": 2 - (case == "d"), "invented": case == "d"}
            counts = ConversationCounts(
                turns=3, cut_short=case == "c", simulator_failed=score is None, **tools
            )
            error = "The simulator gave no turn." if score is None else None
            events.append(ev.OutputRecorded(**place, error=error, conversation=counts))
            events += [] if error else [ev.ScoreRecorded(**place, score=score)]
    created = ev.RunCreated(
        id=folder.path.name,
        time=clock.now(),
        name="shop",
        kind="evaluation",
        mode="evaluate",
        val_count=6,
        config={"conversation": {"replay": "simulated"}},
    )
    begin_log(folder, created, [*events, ev.StatusChanged(time=clock.now(), status="completed")])
    return RunView.load(folder)


def test_json_has_the_totals_and_the_cases(view):
    result = as_json(Scorecard(view))
    (variant,) = result["variants"]
    totals = {"turns": 36, "tool_calls": 24, "recorded": 22, "invented": 2, "cut_short": 2}
    assert variant["conversations"] == totals
    assert (variant["pass_all"], variant["simulator_faults"]) == (0.5, 2)
    assert result["fidelity"]["passes"]["reproduced"] == 1
    failures = {"same": ["c"], "different": ["d"], "unscored": ["e"]}
    assert result["fidelity"]["failures"] == {"logged": 3, "reproduced": 1, "cases": failures}


def test_fidelity_comes_first_and_the_result_says_what_it_rests_on(view):
    summary = ScorecardSummary(view)
    text = render(summary.document.blocks, 160).plain
    assert text.startswith("Fidelity to the logs: default")
    assert "1 of 3 fail again; 1 now pass (d); 1 got no score (e)" in text
    note = "This rests on simulation: a model played the user and invented 2 of 24 tool results."
    assert text.endswith(note) and note in as_markdown(summary.document)
    behind = {label: figures[0].cases() for label, figures in summary.tables[0].rows}
    assert (behind["results invented"], behind["simulator's faults"]) == (["d"], ["e"])
    lines = {figure.text: figure.cases() for figure in summary.fidelity}
    assert lines["Failed in the logs: 1 now pass (d)"] == ["d"]


def test_a_variant_is_not_better_for_breaking_the_simulator_where_it_fails(tmp_path):
    source = """
        import os

        def run(messages):
            is_hard = int(messages[1]["content"].split()[-1][:-1]) >= 8
            answers = ["Yes.", "Gibberish."] if os.environ.get("NEW") else ["No.", "Yes."]
            return answers[is_hard]
    """

    def simulator(asked):
        return "?" if "Gibberish" in asked.block("current_conversation") else {"done": True}

    with ModelServer(simulator=simulator) as server:
        result = evaluated(
            tmp_path,
            rows=logs(16),
            source=source,
            server=server,
            conversation={"replay": "simulated"},
            scorer={"kind": "regex", "pattern": "Yes"},
            variants={"new": {"env": {"NEW": "1"}}},
            plan={"variants": ["new"]},
        )
    card = Scorecard(result.view)
    assert [each["simulator_faults"] for each in result.result["variants"]] == [0, 8]
    assert card.adjusted_p["new"] < 0.05 and card.against_first(card.columns[1]) == "unclear"
