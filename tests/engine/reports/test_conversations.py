"""Re-runs in reports, and where two conversations part."""

import json
import re

import pytest

from llmobs_tui.engine.core.buckets import Bucket, Description
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.conversation import Conversation, unread_message, unread_part
from llmobs_tui.engine.core.steps import step_at, steps_of
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.conversations import Parting
from llmobs_tui.engine.reports.markdown import as_markdown
from llmobs_tui.engine.store import events as ev
from tests.engine.evaluation.talks import assistant, called, log, user
from tests.engine.reports.reruns import reruns
from tests.engine.reports.test_reports import Page, report_on, results_of
from tests.tui.screens.story import Story


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return reruns(tmp_path_factory.mktemp("reruns")).folder.path


def steps(*messages):
    return steps_of(Conversation("c", list(messages)))


def texts(parting):
    return [[[step.text for step in side] for side in turn] for turn in parting.turns]


def talks_of(html, case):
    talks = re.split(r'<div class="sheet talk', html)[1:]
    return [each for each in talks if f"<h2>{case}</h2>" in each]


def test_conversations_part_at_what_was_said_or_done_and_go_on_turn_by_turn():
    asked, result = called("get", {"a": 1, "b": 2}, '{"ok": true}')
    again = called("get", {"b": 2, "a": 1}, '{"ok":true}')
    thoughts = assistant("") | {"reasoning": "Hm."}
    parting = Parting.of(
        [
            steps(user("Hi"), asked, result, assistant("A"), user("1"), user("2"), assistant("C")),
            steps(
                user("Hi"), thoughts, *again, assistant("B"), user("3"), assistant("D"), user("4")
            ),
        ]
    )
    assert [step.kind for step in parting.shared] == ["user", "tool"]
    assert texts(parting) == [[["A"], ["B"]], [["1", "2", "C"], ["3", "D"]], [[], ["4"]]]


@pytest.mark.parametrize("other", [({"id": 8}, "done"), ({"id": 7}, "Error: no")])
def test_a_call_with_other_arguments_or_another_result_parts_them(other):
    own = steps(user("Hi"), *called("get", {"id": 7}, "done"))
    parting = Parting.of([own, steps(user("Hi"), *called("get", *other))])
    assert [parting.opens(step) for step in (*parting.shared, *parting.firsts)] == [0, 1, 1]


def test_a_faithful_rerun_is_not_folded_away():
    logged = steps(*log())
    assert Parting.of([logged, steps(*log())]).firsts == []
    assert Parting.of([logged, steps(*log(), assistant("Goodbye."))]).folded == []


def test_what_is_unread_is_nobodys_words():
    part = unread_part('part "hologram"', {"frames": 3})
    mixed = {"role": "user", "content": [{"type": "text", "text": "Look."}, part]}
    asked, result = called("scan", {}, [part])
    found = steps(mixed, unread_message('role "critic"', "Too long."), asked, result)
    assert [(step.kind, step.message, step.text) for step in found] == [
        ("user", 0, "Look."),
        ("unread", 0, '{"frames": 3}'),
        ("unread", 1, "Too long."),
        ("tool", 2, "(unread)"),
        ("unread", 3, '{"frames": 3}'),
    ]
    assert [step_at(found, place) for place in range(4)] == [0, 2, 3, 3]


def test_the_page_sets_a_rerun_beside_its_log_and_another_version(folder):
    talks = talks_of(report_on(folder, "html"), "parts")
    beside_log = next(each for each in talks if "<h4>log" in each and "<h4>careful" in each)
    versions = next(each for each in talks if "<h4>default" in each and "<h4>careful" in each)
    described = next(each for each in talks if "Cancelled unasked." in each)
    shared, rest = beside_log.split("Here they part")
    assert '<details class="shared">' in shared and "3 shared messages (1 simulated)" in shared
    assert "The logged policy." in shared and "Finds an order." in shared
    rest = " ".join(Page(rest).text.split())
    order = ["log failed", "careful score 1", "not left yet", "Shall I cancel", "user simulated"]
    assert sorted(order, key=rest.index) == order
    assert 'tag neutral">recorded' in shared and 'tag warning">invented' in versions
    marked = re.search(r'marked">(.*?)</details>', described, re.DOTALL)[1]
    assert "First wrong, says small." in marked and "cancel_order(id=7)" in marked


def test_the_page_says_how_each_rerun_stopped_and_how_far_it_got(folder):
    html = report_on(folder, "html")
    for case, facts in {
        "crash": ["How can I help?", "The app failed: KeyError"],
        "lost": ["Not the app's fault. The simulator", "simulator failed"],
        "loop": ["your function", "never answered", "cut short"],
        "brief": ["Wants <b>order 9</b> back.", "past max_turns"],
    }.items():
        text = Page(talks_of(html, case)[0]).text
        assert [each for each in facts if each not in text] == []
    assert "(cause: the app)" in html and "<b>order 9" not in html


def test_markdown_and_the_csv_keep_what_a_rerun_consisted_of(folder):
    markdown = report_on(folder, "md")
    assert "3 turns (2 simulated), 2 tool calls (1 recorded, 1 invented)" in markdown
    for fact in ("**cut short**", "**simulator failed**", "`get_order, cancel_order`", "order 9"):
        assert fact in markdown
    rows = {row["id"]: row for row in results_of(folder) if row["version"] == "default"}
    messages = json.loads(rows["parts"]["messages"])
    assert (len(messages), messages[6]["origin"]) == (10, "invented")
    assert [rows["parts"][name] for name in ("turns", "invented", "cut_short")] == ["3", "1", "0"]
    assert json.loads(rows["brief"]["messages"])[0]["origin"] == "simulated"
    assert rows["lost"]["simulator_failed"] == rows["brief"]["cut_short"] == "1"


def test_a_describers_mark_lands_where_the_chat_is_a_field_of_the_input(tmp_path):
    given = {"plan": 1, "messages": [user("Hi"), assistant("Yes?"), user("Refund it.")]}
    where = {"evaluation": 1, "case": "c", "rep": 0}
    opened = {"sha": "b0" * 20, "split": "val", "iteration": 0, "case_count": 1, "passes": 1}
    story = Story(tmp_path, val=[Case("c", given)]).tell(
        ev.EvaluationOpened(number=1, **opened),
        ev.OutputRecorded(output="Done.", trace=called("refund", {}, "no"), **where),
        ev.ScoreRecorded(score=0, **where),
    )
    story.decide(0, 1, "baseline", "baseline").tell(
        ev.CensusOpened(iteration=0, evaluation=1, rep=0, failing=["c"]),
        ev.CaseDescribed(description=Description(id="c", text="No.", author="small", message=1)),
        ev.CensusGrouped(buckets=[Bucket(key="b", tag="b", members=["c"])], author="small"),
    )
    assert re.findall(r'step (\w+) marked"', report_on(story.folder.path, "html")) == ["tool"]


def test_markdown_holds_no_command_for_a_ci_runner():
    markdown = as_markdown(doc.Document([doc.Code("::error::x\n##[error]y", "text")]))
    assert "error" in markdown and "\n::" not in markdown and "##[" not in markdown
