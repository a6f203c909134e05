"""Reading, comparing and labelling the cases of a run, a census and an evaluation."""

import json
import sys

import pytest

from llmobs_tui.engine.core.buckets import Bucket, Description
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.data.labels import LabelFile
from llmobs_tui.engine.jobs.evaluation import create_evaluation, plan_evaluation
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.jobs.review_import import import_review
from llmobs_tui.engine.reports.cases import input_words, output_words
from llmobs_tui.engine.reports.opening import open_run
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.published import census_document
from llmobs_tui.engine.store.view import RunView
from tests.fakes.model_server import ModelServer
from tests.projects import toml
from tests.support import add_version_1_review, cli_json, write_files
from tests.tui.screens.forked_driver import forked_driver  # noqa: F401
from tests.tui.screens.story import Story
from tests.tui.screens.test_key_order import burst
from tests.tui.screens.user import LARGE, SMALL, run_app, use

both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["80x24", "160x48"])


@pytest.fixture(autouse=True)
def ada(monkeypatch, tmp_path):
    monkeypatch.setattr("llmobs_tui.engine.review.labels.default_author", lambda: "Ada")
    monkeypatch.chdir(tmp_path)


def said(role, content):
    return {"role": role, "content": content}


def call(name, arguments, result):
    function = {"name": name, "arguments": json.dumps(arguments)}
    asked = said("assistant", None) | {"tool_calls": [{"id": name, "function": function}]}
    return [asked, said("tool", result) | {"tool_call_id": name}]


def chat(number):
    """Messages 0 to 43. Message 44 calls a tool, which fails, and 46 is the answer."""
    turns = [said("system", "You are the shop's agent."), said("user", f"Order {number} is late.")]
    for turn in range(21):
        turns += [said("assistant", f"Question {turn}?"), said("user", f"Answer {turn}.")]
    return turns


def rows_of(path):
    return [json.loads(each) for each in path.read_text().splitlines()]


def labels_in(folder):
    current = LabelFile(folder.path / "labels.jsonl").current_labels
    return {name.partition("@")[0]: (e.label, e.observation) for name, e in current.items()}


@pytest.fixture
def chats(story, tmp_path):
    """A run of a chat agent, in which c-0 to c-2 fail and c-3 passes."""
    cases = [Case(f"c-{number}", chat(number)) for number in range(4)]
    run = Story(tmp_path / "chats", val=cases)
    opened = {"sha": "b0" * 20, "split": "val", "iteration": 0, "case_count": 4, "passes": 2}
    run.tell(ev.EvaluationOpened(number=1, **opened))
    for rep in range(2):
        for number, case in enumerate(cases):
            where, fails = {"evaluation": 1, "case": case.id, "rep": rep}, number < 3
            result = "Error: no such order" if fails else "done"
            trace = call("refund", {"shop": f"Café {number}"}, result)
            reason = "It promises what the tool refused." if fails else "It is right."
            run.tell(
                ev.OutputRecorded(output="Your **refund** is on its way.", trace=trace, **where),
                ev.ScoreRecorded(score=float(not fails), justification=reason, **where),
            )
    failing = ["c-0", "c-1", "c-2"]
    told = [
        Description(id="c-0", text="Asked again for a number.", author="small", message=10),
        Description(id="c-1", text="Lied.", author="Bo", message=46, is_observation=True),
        Description(id="c-2", text="Promised it.", author="small", reference_doubt="It is stale."),
    ]
    bucket = Bucket(key="promise", tag="promise", definition="It promises.", members=failing)
    return run.decide(0, 1, "baseline", "baseline").tell(
        ev.CensusOpened(iteration=0, evaluation=1, rep=1, failing=failing),
        *(ev.CaseDescribed(description=each) for each in told),
        ev.CensusGrouped(buckets=[bucket], author="small"),
    )


@both_sizes
def test_a_description_leads_to_the_message_that_it_cites(chats, looks, size):
    async def steps(user):
        await user.sees("Bo: Lied.", "⚐ Promised it.")
        await user.press("enter", "enter")
        reason = "✗ 0 · It promises what the tool refused."
        await looks(user, "cited", "▌10 agent Question 4?", "described by small at 10", reason)
        await user.press("e")
        await user.sees("▌44 error", "no such order", reason)
        await user.press("slash", *"answer 7", "enter")
        await user.sees("▌17 user Answer 7.", "next match")
        await user.press("escape")
        await user.sees("▌17 user Answer 7.", "n note", without=["next match"])
        await user.press("right")
        await user.sees("▌46 agent Your refund is on its way.", "observed by Bo at 46")
        await user.press("right")
        await user.sees("suspects the reference: It is stale.")
        await user.press("i")
        await user.sees("promise · described by small", "Score in each version")
        await user.press("escape", "3")
        await looks(user, "list", "! Order 0 is late.", without=['"role"'])

    use(run_app(chats.view()), steps, size)


def test_search_and_the_filter_of_errors_reach_tool_calls(chats):
    async def steps(user):
        await user.sees("Census")
        await user.press("3")
        await user.sees("errors")
        await user.click("errors")
        await user.sees("[errors]", "3 of 4")
        await user.press("escape", "slash")
        await user.type('"café 2"')
        await user.sees("1 of 4", "c-2")
        await user.press("enter", "enter")
        await user.sees("Case c-2", "▌44 error")

    use(run_app(chats.view()), steps)


@pytest.mark.parametrize("opening", ["", "\r"], ids=["in the list", "on the case's screen"])
def test_a_burst_puts_each_label_on_its_own_case(story, opening):
    wanted = {
        f"t-{100 + n}": ("fail", f"put {n} up") if n % 3 == 1 else ("pass", "") for n in range(12)
    }
    keys = "".join(f"f{why}\r" if why else "p" for _, why in wanted.values())

    async def steps(user):
        await user.sees("Census")
        await user.press("3")
        await user.sees("t-100")
        burst(user.app, opening + keys)
        await user.until(lambda: len(labels_in(story.folder)) == 12)

    use(run_app(story.with_census().view()), steps, LARGE)
    assert labels_in(story.folder) == wanted


def test_a_failure_is_marked_offered_again_and_undone(chats, looks):
    async def steps(user):
        await user.sees("Census")
        await user.press("3")
        await user.sees("c-0")
        await user.press("j", "j", "enter", "G", "m", "f", *"No refund was made.", "enter")
        await user.sees("Case c-3")
        # Where it first scrolls to depends on whether the editor has closed by then.
        await user.press("g", "G", "k", "f", *"ref")
        await looks(user, "offer", "No refund was made.", "✗ fail")
        await user.press("tab", "enter")
        await user.sees("That was the last", "✗ fail · No refund was made. · Ada")
        user.app.clear_notifications()
        await user.press("p")
        await looks(user, "overruled", "overrules the judge", "still go by the judge's scores")
        assert labels_in(chats.folder)["c-3"][0] == "fail"
        await user.press("u", "u")
        await user.sees("Case c-2", without=["Ada"])
        assert labels_in(chats.folder) == {}
        await user.press("U")
        await user.sees("✗ fail at 46")

    use(run_app(chats.view()), steps)
    (label,) = LabelFile(chats.folder.path / "labels.jsonl").current_labels.values()
    assert (label.id[:4], label.message, label.random) == ("c-2@", 46, False)


def test_one_key_undoes_labels_and_edits_in_their_order(story):
    def edited():
        return bool(RunView.load(story.folder).census().wrong_references)

    async def steps(user):
        await user.sees("Census")
        await user.press("enter", "p", "X", "p")
        await user.sees("L takes in 2 new labels")
        states = []
        for key in "uuuUUU":
            await user.press(key)
            states.append((len(labels_in(story.folder)), edited()))
        assert states == [(1, True), (1, False), (0, False), (1, False), (1, True), (2, True)]

    use(run_app(story.with_census().view()), steps)


def test_the_last_row_takes_one_label_and_the_filters_go_by_labels(story):
    async def steps(user):
        await user.sees("Census")
        await user.press("3")
        await user.sees("t-100")
        await user.press("G", "f", *"Rude.", "enter", "p")
        await user.sees("That was the last")
        await user.press("g", "p", "p", "F")
        await user.sees("[failing]", "24 of 60")

    use(run_app(story.with_census().view()), steps)
    passes = {"t-100": ("pass", ""), "t-101": ("pass", "")}
    assert labels_in(story.folder) == {"t-159": ("fail", "Rude.")} | passes


def test_a_stored_disagreement_shows_as_a_label(story):
    add_version_1_review(
        story.with_census().inbox, case="t-100", evaluation=1, rep=1, score=0, agrees=False
    )

    async def steps(user):
        await user.sees("✓≠")
        await user.press("enter", "enter")
        await user.sees("✓ pass", "overrules the judge")

    use(run_app(story.view()), steps)


def test_a_label_on_a_held_out_case_changes_nothing(story):
    log = story.concluded().folder.events.read_bytes()

    async def steps(user):
        await user.sees("Improved.")
        await user.press("3", *"]]]]")
        await user.sees("held-out, best", "h-100")
        await user.press("f", *"Wrong.", "enter")
        await user.sees("A label on a held-out case")
        await user.press("w", "X", "1")
        await user.sees("Improved.", without=["new label", "as cases"])

    use(run_app(story.view()), steps)
    assert labels_in(story.folder) == {"h-100": ("fail", "Wrong.")}
    assert (story.folder.events.read_bytes(), story.inbox.read().edits) == (log, [])


def test_labels_that_cannot_be_read_leave_the_cases_readable(story):
    (story.with_census().folder.path / "labels.jsonl").mkdir()

    async def steps(user):
        await user.sees("Census")
        await user.press("enter", "p")
        await user.sees("labels.jsonl")
        user.app.clear_notifications()
        await user.press("enter")
        await user.sees("Case t-100", "labels.jsonl", "card_arrival", without=["p pass"])

    use(run_app(story.view()), steps, LARGE)


def test_only_conversations_are_offered_as_cases(story, chats):
    async def offered(user):
        await user.sees("Census", "w write cases")

    async def not_offered(user):
        await user.sees("Census", "J judge", without=["write cases"])

    use(run_app(chats.view()), offered, LARGE)
    use(run_app(story.concluded().view()), not_offered, LARGE)


def test_a_bucket_or_some_of_it_becomes_cases(chats, tmp_path):
    path = tmp_path / "failures.cases.jsonl"

    async def steps(user):
        await user.sees("Census")
        await user.press("enter", "j", "x", "w")
        await user.sees("Write 1 conversation as cases", "failures.cases.jsonl")
        await user.press("enter")
        await user.sees("Wrote 1 case", without=["model's words"])
        await user.press("shift+tab", "w", "enter")
        await user.sees("Wrote 2 cases", "model's words")

    use(run_app(chats.view()), steps, LARGE)
    cut = {row["id"]: len(row["input"]) for row in rows_of(path)}
    assert cut == {"c-1": 46, "c-0": 10, "c-2": 2}
    assert rows_of(path)[0]["expected_output"].endswith("Lied.")


def test_a_bucket_is_defined_and_marked_as_not_the_apps_fault(story, looks):
    definition = "The reference is out of date. " * 10

    async def steps(user):
        await user.sees("Census")
        await user.press("equals_sign")
        await user.type(definition)
        await user.press("enter", "X")
        await user.sees("no change aims at it")
        await user.press("t")
        await user.sees("X unmarks it.")
        user.app.clear_notifications()
        await looks(user, "marked", "⊘ refund-read", "says a person.", "The reference is out of")
        bucket = RunView.load(story.folder).census().buckets[0]
        assert (bucket.definition, bucket.not_apps_fault) == (definition.strip(), "person")
        await user.press("X")
        await user.sees("fault again", without=["⊘"])

    with story.with_census().folder.driving():
        use(run_app(story.view()), steps)


@both_sizes
def test_a_changed_case_opens_with_before_and_after(story, looks, size):
    async def steps(user):
        await user.sees("Census")
        await user.press("3")
        await user.sees("t-104")
        await user.press("enter")
        await user.sees("Case t-100", "Evidence", "side by side")
        await user.press(*"llll")
        await looks(user, "sides", "baseline · pass 2", "▸ iteration 1", "card_arrival", "✓ 1")
        is_beside = any("card_arrival" in row and "refund_status" in row for row in user.lines)
        assert is_beside == (size == LARGE)
        await user.press("enter", "full_stop")
        await user.sees("pass 1 of 2", "Evidence")

    use(run_app(story.with_iterations().view()), steps, size)


AGENT = """\
import os

def answer(messages):
    is_small = os.environ.get("MODEL") == "small"
    output = "I cannot say." if is_small or "1" in messages[-1]["content"] else "It ships today."
    cost = 0.001 if is_small else 0.02
    return {"output": output, "cost_usd": cost, "input_tokens": 700, "output_tokens": 30}

def short(input, output, expected):
    return {"score": len(output) < 14, "justification": f"{len(output)} letters"}
"""


def evaluated(folder):
    rows = (
        {
            "id": f"e{n}",
            "input": [said("user", f"Order {n}?")],
            "expected_output": "It ships today.",
        }
        for n in range(3)
    )
    settings = {
        "local_dataset_path": "cases.jsonl",
        "app": {"callable": "agent:answer", "returns": "record", "python": sys.executable},
        "metrics": [{"name": "short", "callable": "agent:short"}],
        "variants": {"small": {"env": {"MODEL": "small"}}},
    }
    cases = "".join(json.dumps(row) + "\n" for row in rows)
    write_files(
        folder, {"agent.py": AGENT, "cases.jsonl": cases, "experiment.toml": toml(settings)}
    )
    experiment = load_experiment(folder, searches=False)
    run = create_evaluation(plan_evaluation(experiment, ["all"]))
    drive(run)
    return run


@pytest.mark.usefixtures("forked_driver")
def test_variants_stand_side_by_side_are_labelled_and_get_a_census(tmp_path):
    run = evaluated(tmp_path)

    async def steps(user):
        await user.sees("default", "small")
        await user.press("3")
        await user.sees("Cases · default · 3", "Order 0?")
        await user.press("enter")
        await user.sees("▸ default", "short 0 · 15 letters", "$0.02 · 730 tokens", "$0.0010", " ms")
        assert any("It ships today." in row and "I cannot say." in row for row in user.lines)
        await user.press("right_square_bracket", "p")
        await user.sees("Case e1 · small")
        await user.press("left")
        await user.sees("The scorecard and the gate still go by the scorer's scores.")
        await user.press("left_square_bracket")
        await user.sees("▸ default", without=["≠ The label overrules"])
        await user.press("escape", "d")
        await user.sees("Describing failures needs a model.", without=["baseline", "unfinished"])
        # The cure that it names works.
        user.app.clear_notifications()
        with open(tmp_path / "experiment.toml", "a") as config:
            config.write(server.toml())
        await user.press("d")
        await user.sees("1 of 1 inspected", "wanted-it-ships", without=["baseline"])

    with ModelServer() as server:
        use(run_app(RunView.attach(run)), steps, LARGE)
    assert labels_in(run) == {"e0": ("pass", "")}


@pytest.mark.usefixtures("forked_driver")
def test_labels_on_a_census_of_logs_lie_beside_the_logs_and_enter_it_on_a_key(tmp_path):
    def lines(rows):
        return "".join(json.dumps(row) + "\n" for row in rows)

    logs = ({"id": f"c{n}", "messages": [*chat(n)[:2], said("assistant", "No.")]} for n in range(5))
    grades = [("fail", "Refused; curtly"), ("pass", ""), ("pass", ""), ("pass", "")]
    labels = ({"id": f"c{n}", "label": g, "observation": o} for n, (g, o) in enumerate(grades))
    write_files(tmp_path, {"logs.jsonl": lines(logs), "logs.jsonl.labels.jsonl": lines(labels)})

    async def steps(user):
        await user.sees("1 of 1 inspected", "25% of all conversations", "by 4 random labels")
        await user.sees("2 Cases", "J judge", without=["Iterations"])
        await user.press("2")
        await user.sees("c4 · Order 4 is late. No.", "no score", without=["! unscored"])
        await user.press("G", "f", *"Again; curtly", "enter", "1")
        await user.sees("L takes in 1 new label")
        await user.press("L")
        await user.sees(
            "2 of 2 inspected", "Ada: Again; curtly", "by 4 random", without=["L takes"]
        )
        await user.press("w")
        await user.sees("logs.jsonl.cases.jsonl")
        await user.press("escape", "J", "enter")
        await user.sees("The rubric is drafted", "Check it with: llmobs-tui judge")

    with ModelServer() as server:
        model = ["--model", "fake", "--base-url", server.url]
        folder = cli_json("census", "logs.jsonl", *model, cwd=tmp_path)["run_dir"]
        use(run_app(RunView.attach(RunFolder(tmp_path / folder))), steps, LARGE)
    assert rows_of(tmp_path / "logs.jsonl.labels.jsonl")[-1]["id"] == "c4"
    assert "The case curtly." in (tmp_path / "curtly.rubric.md").read_text()


def test_a_row_has_words_whatever_holds_the_messages():
    asked = [said("system", "Be kind."), said("user", "Hello")]

    def words(given, **more):
        return input_words(Case("c", given, **more))

    assert words(asked) == words({"plan": 1, "messages": asked}) == "Hello"
    assert words({"plan": 1}) == {"plan": 1}
    assert words(asked, log=[*asked, said("user", "Hi, a refund.")]) == "a refund."
    assert words([], scenario="Wants a refund.") == "Wants a refund."
    assert output_words(said("assistant", "Hi")) == output_words([said("assistant", "Hi")]) == "Hi"
    assert output_words(call("refund", {}, "done")[0]) == "refund()"


def test_a_reviewers_label_on_a_lone_census_reaches_the_run(story, tmp_path):
    path, owner = tmp_path / "census.json", RunView.load(story.with_census().folder)
    path.write_text(json.dumps(census_document(owner, excerpts=True)))

    async def steps(user):
        await user.sees("Census")
        await user.press("enter", "f", *"Not a card.", "enter")

    use(run_app(open_run(path)), steps)
    theirs = tmp_path / "census.review.json.labels.jsonl"
    LabelFile(theirs).append(Label("t-104@000000000000", "pass"))
    summary = import_review(theirs, owner)
    assert summary.skipped == ["Label of t-104: this run has no such output."]
    assert labels_in(story.folder) == {"t-100": ("fail", "Not a card.")}
    assert import_review(theirs, owner).already_there == 1
