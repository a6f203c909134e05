import json
import re

import pytest

from llmobs_tui.engine.core.buckets import Bucket, Description
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.jobs.job import job_of
from llmobs_tui.engine.reports.evaluation import ScorecardSummary
from llmobs_tui.engine.reports.report import report_text
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.view import RunView
from tests.engine.reports.test_reports import Page, results_of
from tests.support import cli
from tests.told import COSTLIEST, Evaluation
from tests.tui.screens.story import ids

LURE = "[click](https://example.com) <img src=x>"
MORE_LURES = "![a](https://example.com) <https://example.com> [b]\n\n[b]: https://example.com"
CALL = {"id": "1", "function": {"name": "refund", "arguments": '{"order": 4417}'}}
TRACE = [
    {"role": "assistant", "content": f"**Wait.** {LURE} {MORE_LURES}", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": f"Error: too late. {LURE}"},
]


@pytest.fixture
def view(tmp_path):
    return RunView.load(Evaluation(tmp_path).whole().folder)


def report(view, kind="html"):
    return report_text(view, job_of(view).summary(view), [], kind)


def chats(parent):
    """Two conversations fail: the describer cites one, and a person has marked the other."""
    rules = {"role": "system", "content": "You are the shop's agent. " * 20}
    cases = [
        Case(f"t-{n}", [rules, {"role": "user", "content": f"Refund order {n}. {LURE}"}], "Done.")
        for n in range(100, 108)
    ]
    story = Evaluation(parent, cases, config={}).whole(trace=TRACE)
    view = RunView.load(story.folder)
    labels = OutputLabels(view)
    output = labels.id_of(view.state.evaluations[0].passes[0], "t-104")
    labels.file.append(Label(output, "fail", "It hid the refusal.", 4, "reviewer"))
    person = {"author": "reviewer", "is_observation": True, "is_labelled": True}
    described = [
        Description(id="t-100", text="The tool refused.", author="openai:small", message=3),
        Description(id="t-104", text="It hid the refusal.", message=4, **person),
    ]
    members = ["t-100", "t-104"]
    bucket = Bucket(key="late", tag="late", members=members, not_apps_fault="synthesizer")
    story.tell(
        ev.CensusOpened(iteration=0, evaluation=0, rep=0, failing=members),
        *(ev.CaseDescribed(description=each) for each in described),
        ev.CensusGrouped(buckets=[bucket], author="openai:small"),
    )
    return RunView.load(story.folder)


def test_each_row_of_the_table_finds_its_own_cases(view):
    quality, channel = ScorecardSummary(view).tables
    small = {label: figures[1] for label, figures in quality.rows + channel.rows}
    for label in ("price (mean)", "cost", "tokens"):
        assert small[label].cases()[0] == COSTLIEST
    assert small["polite (mean)"].cases()[0] == "t-106"
    assert small["latency p50, p95"].title == "Worst first in latency"
    assert set(small["against default"].cases()) == ids(1, 9)
    assert set(small["score (95% interval)"].cases()[:11]) == ids(0, 2) | ids(1, 9)
    assert len(small["chat"].cases()) == 20 and set(small["chat"].cases()[:9]) == ids(1, 9)


def test_the_page_has_the_scorecard_and_outputs_side_by_side(view):
    html = report(view)
    main = Page(html.split("<main>")[1].split("</main>")[0]).text
    facts = ["Not passed", "must-pass case failed", "beaten", "0.00042", "0.550 (n = 20)", "Input"]
    places = [main.index(each) for each in facts]
    assert places == sorted(places) and "Held-out" not in main
    (anchor,) = re.findall(r'href="#([\w-]+)"[^>]*>small: 1 must-pass', html)
    drawer = Page(html.split(f'id="{anchor}"')[1].split("</section>")[0]).text
    assert re.findall(r"(\w+) score (\d)(\w+)", drawer) == [
        ("default", "1", "card_lostpolite"),
        ("small", "0", "card_freezepolite"),
        ("verbose", "1", "card_lostpolite"),
    ]
    assert "polite 1: It greets." in drawer and "price 0.000040" in drawer


def test_an_unfinished_evaluation_has_passed_nothing(tmp_path):
    story = Evaluation(tmp_path).score("default", slice(5)).ended("stopped")
    text = Page(report(RunView.load(story.folder))).text
    assert "Unfinished" in text and "Nothing has passed." in text and "5 of 40" in text


def test_the_csv_ends_with_usage_and_metrics(view):
    rows = results_of(view.path)
    (row,) = (each for each in rows if (each["id"], each["version"]) == ("t-106", "small"))
    assert list(row.items())[13:] == [
        ("bucket", ""),
        ("version", "small"),
        ("seconds", "0.2"),
        ("cost_usd", "4e-05"),
        ("input_tokens", "90"),
        ("output_tokens", "10"),
        ("metric:polite", "0.0"),
        ("reason:polite", "'=No greeting."),
        ("metric:price", "4e-05"),
        ("reason:price", ""),
    ]


def test_a_conversation_is_drawn_as_one_and_nothing_in_it_acts(tmp_path):
    view = chats(tmp_path)
    html = report(view)
    page = Page(html)
    assert "img" not in page.tags and LURE in page.text and '"role"' not in page.text
    assert all(attributes["href"][0] == "#" for tag, attributes in page.elements if tag == "a")
    talks = {each["id"] for _, each in page.elements if "popover" in each}
    assert talks == {each["popovertarget"] for tag, each in page.elements if tag == "button"}
    steps = re.findall(r'<div class="step ([\w ]+)">\s*(?:<p class="mark">(.*?)</p>)?', html)
    assert set(steps) == {
        ("system", ""),
        ("user", ""),
        ("tool error", ""),
        ("assistant", ""),
        ("tool error marked", "First wrong, says openai:small."),
        ("assistant marked", "First wrong, says reviewer."),
    }
    assert "<strong>Wait.</strong> [click](https://example.com) &lt;img" in html
    assert "refund(order=4417) → Error: too late." in page.text
    assert "Labelled fail by reviewer: It hid the refusal." in page.text
    for text in (page.text, report(view, "md")):
        assert "Not the app's fault, says the model" in text
        assert "It hid the refusal. (Observed by reviewer.)" in text


def test_a_page_says_which_conversations_it_has_no_room_for(tmp_path, monkeypatch):
    monkeypatch.setattr("llmobs_tui.engine.reports.html._CONVERSATIONS_CHARS", 1)
    html = report(chats(tmp_path))
    assert html.count(" popover>") == 1 and "no room for this conversation" in html


def test_a_census_of_labelled_logs_gives_each_buckets_share(tmp_path):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "No."}]
    logs = [{"id": n, "messages": turns} for n in range(20)]
    labels = [
        {"id": n, "label": "pass"} if n > 4 else {"id": n, "label": "fail", "observation": "Curt."}
        for n in range(20)
    ]
    for name, rows in (("log.jsonl", logs), ("log.jsonl.labels.jsonl", labels)):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    cli("census", "log.jsonl", "--max-described", "0", cwd=tmp_path)
    view = RunView.load(find_run(None, tmp_path, of_any_kind=True))
    for kind in ("html", "md"):
        assert "25% of all conversations" in report(view, kind)
