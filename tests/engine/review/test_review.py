import json

import pytest

from llmobs_tui.engine.core.conversation import Conversation, unread_message
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label, is_criterion
from llmobs_tui.engine.core.steps import in_brief, step_at, steps_of
from llmobs_tui.engine.data.labels import LabelFile
from llmobs_tui.engine.review.cases import case_row, write_cases
from llmobs_tui.engine.review.labels import Labeller, default_author
from llmobs_tui.engine.review.review import ERROR, TOOL, Filter, Queue
from tests.engine.review.logs import called, chat, read_review, rows_of, said, write_log
from tests.support import REPOSITORY, git


def test_a_result_joins_its_own_call_though_ids_repeat_or_are_missing():
    messages = [
        called(("x", "never_answered", {})),
        called(("x", "first", {}), ("y", "second", {})),
        said("tool", "2", tool_call_id="y"),
        said("tool", "", tool_call_id="x", is_error=True),
        called((None, "third", {}), (None, "fourth", {})),
        said("tool", "3"),
        said("tool", "4"),
        said("tool", "stray", tool_call_id="z"),
    ]
    steps = steps_of(Conversation("c", messages))
    assert [(s.tool, s.text, s.result_message, s.is_error) for s in steps] == [
        ("never_answered", "", None, False),
        ("first", "", 3, True),
        ("second", "2", 2, False),
        ("third", "3", 5, False),
        ("fourth", "4", 6, False),
        ("", "stray", 7, False),
    ]
    assert [step_at(steps, place) for place in (1, 2, 8)] == [1, 2, None]


@pytest.mark.parametrize(
    ("result", "is_error"),
    [
        ("Error: no seats", True),
        ("KeyError: 'id'", True),
        ('{"error": {"code": 5}}', True),
        ('{"error": null, "rows": 2}', False),
        ('{"error": ""}', False),
        ("Errors: 0", False),
        ("No error was found", False),
    ],
)
def test_a_result_that_says_it_failed(result, is_error):
    assert steps_of(Conversation("c", [said("tool", result)]))[0].is_error is is_error


def test_image_data_becomes_a_placeholder():
    data = "iVBORw0KGgo" + "A" * 40_000
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    messages = [
        said("user", [{"type": "text", "text": "See"}, part]),
        said("tool", json.dumps({"shot": data})),
    ]
    texts = [step.text for step in steps_of(Conversation("c", messages))]
    assert texts == ["See\n[image, 30 kB]", '{"shot": "[image, 30 kB]"}']


def test_a_result_in_brief_starts_with_what_is_new():
    assert in_brief('{"id": 7, "items": [{"a": ""}]}', '{"id": 7}') == 'items=[{a=""}], id=7'


def test_a_place_in_the_order_depends_on_the_seed_and_not_on_the_others(tmp_path):
    few = read_review(write_log(tmp_path, 10)).order
    many = read_review(log := write_log(tmp_path, 20)).order
    assert [case for case in many if case in few] == few != sorted(few)
    assert read_review(log, seed=1).order != many


def test_filters_and_search(tmp_path):
    review = read_review(write_log(tmp_path))
    review.labeller.give(Label("c5", "fail"))

    def found(**parts):
        return sorted(int(case[1:]) for case in review.select(Filter(**parts)))

    assert found(facets={ERROR: ""}) == found(facets={TOOL: "refund"}) == [0, 5, 10, 15]
    assert found(facets={ERROR: "", "channel": "app"}, status="unreviewed") == [15]
    assert found(status="fail") == [5]
    assert found(words="TROMSØ-13") == [13]
    assert found(words="refund") == [0, 5, 10, 15]  # every system prompt has the word too
    assert len(found(words="never promise")) == 20
    assert found(words="tool_call_id") == []


def test_undo_adds_rows_that_a_reader_of_last_rows_gets_right(tmp_path):
    review = read_review(write_log(tmp_path))
    labeller = review.labeller
    labeller.give(Label("c1", "fail", "Rude.", 4))
    labeller.give(Label("c1", "pass", random=False))
    assert labeller.own("c1").random
    seen = []
    for step in (labeller.undo, labeller.undo, labeller.redo):
        step()
        last = rows_of(review.labels.path)[-1]
        seen.append((last["id"], last["label"], last.get("message"), review.tally().reviewed))
    assert seen == [("c1", "fail", 4, 1), ("c1", None, None, 0), ("c1", "fail", 4, 1)]


@pytest.mark.parametrize(("corrects", "grade"), [(True, "pass"), (False, "fail")])
def test_an_unsigned_label_is_corrected_or_else_voted_against(tmp_path, corrects, grade):
    file = LabelFile(tmp_path / "labels.jsonl")
    file.append(Label("a", "fail"))
    labeller = Labeller(file, "ann", corrects_unsigned=corrects)
    labeller.give(Label("a", "pass", random=False))
    assert (file.current_labels["a"].label, file.current_labels["a"].random) == (grade, True)
    assert (labeller.overruled_by("a") is None) == corrects


def test_the_author_is_gits_user_or_else_the_login(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOGNAME", "login")
    assert default_author() == "login"
    git(tmp_path, "init", "-q")
    git(tmp_path, "config", "user.name", "Zoë Test")
    assert default_author() == "Zoë Test"
    monkeypatch.setenv("PATH", "")
    assert default_author() == "login"


TWO_TURNS = [*chat(0), said("assistant", "You're welcome!"), said("user", "Bye")]


@pytest.mark.parametrize(("wrong", "kept"), [(4, 4), (2, 2), (3, 2), (1, 2), (None, 2), (99, 2)])
def test_a_case_ends_where_the_app_is_to_speak(wrong, kept):
    tools = [{"type": "function", "function": {"name": "refund"}}]
    row = case_row(Conversation("c", chat(0), tools=tools), Label("c", "fail", "Lied.", wrong))
    assert row.pop("expected_output").endswith("does not repeat this failure: Lied.")
    logged = {"conversation_id": "c", "logged_pass": False, "log": chat(0), "tools": tools}
    assert row == {"id": "c", "input": chat(0)[:kept], **logged}


@pytest.mark.parametrize("wrong", [None, 99])
def test_a_fault_that_may_be_anywhere_is_never_left_in_the_input(wrong):
    row = case_row(Conversation("c", TWO_TURNS), Label("c", "fail", "Lied.", wrong))
    assert (row["input"], row["whole_log"]) == (TWO_TURNS[:2], True)


def test_a_pass_is_replayed_whole_and_held_to_what_it_did():
    row = case_row(Conversation("c", TWO_TURNS, metadata={"session_id": "s"}), Label("c", "pass"))
    assert (row["logged_pass"], row["whole_log"], row["conversation_id"]) == (True, True, "s")
    assert is_criterion(row["expected_output"])
    assert '- called refund({"order": 0' in row["expected_output"]


def test_unread_content_makes_no_case_and_a_reused_id_a_new_one(tmp_path):
    labels, path = {"a": Label("a", "fail", "Lied.")}, tmp_path / "cases.jsonl"
    odd = Conversation("a", [*chat(0), unread_message('role "oracle"', "Hm.")])
    assert write_cases([odd], labels, path).unread == ["a"]
    for messages in (chat(0), chat(1), chat(1), TWO_TURNS):
        write_cases([Conversation("a", messages)], labels, path)
    assert [row["log"] for row in rows_of(path)] == [chat(0), chat(1)]


def test_writing_cases_keeps_those_there_and_names_those_left_out(tmp_path):
    (path := tmp_path / "cases.jsonl").write_text('{"id": "a", "input": "edited"}')
    labels = {name: Label(name, "fail", "Lied.") for name in "ab"} | {"c": Label("c", "fail")}
    result = write_cases([Conversation(name, chat(0)) for name in "abcd"], labels, path)
    assert (result.written, result.already_there, result.left_out) == (["b"], ["a"], ["c", "d"])
    assert [row["input"] for row in rows_of(path)] == ["edited", chat(0)[:2]]
    with pytest.raises(InputError, match="not a JSONL file of cases"):
        write_cases([], labels, write_log(tmp_path))


def test_the_examples_labels_are_the_start_of_its_random_order():
    review = read_review(REPOSITORY / "examples" / "support-logs" / "logs.jsonl")
    queue = Queue(review)
    queue.follow_reading()
    assert (len(review.order), queue.place, review.problems()) == (60, 24, [])
    for label in review.labels.current_labels.values():
        if label.message is not None:
            assert (
                review.spool.conversation(label.id).messages[label.message]["role"] == "assistant"
            )
