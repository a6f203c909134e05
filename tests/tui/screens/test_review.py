"""The review screen and the conversation view, through the keyboard."""

import json
import shutil
import threading

import pytest

from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.data.logs import LogOptions
from llmobs_tui.engine.data.logs.reading import SpanSpool
from llmobs_tui.engine.review.review import Review
from llmobs_tui.tui.screens import review as review_screen
from llmobs_tui.tui.screens.app import LlmobsApp
from llmobs_tui.tui.screens.review import ReviewScreen
from tests.engine.review.logs import (
    called,
    chat,
    order_of,
    read_review,
    rows_of,
    said,
    write_log,
    write_rows,
)
from tests.support import REPOSITORY
from tests.tui.screens.test_key_order import burst
from tests.tui.screens.user import LARGE, SMALL, use

ORDER = order_of()


def reviewing(review, steps, size=SMALL):
    use(LlmobsApp(lambda: ReviewScreen(review)), steps, size)


def given(review):
    return [(r["id"], r["label"], r.get("random", True)) for r in rows_of(review.labels.path)]


def one(folder, messages, **more):
    (path := folder / "one.jsonl").write_text(json.dumps({"id": "c", "messages": messages, **more}))
    return read_review(path)


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])
def test_the_example_as_a_newcomer_meets_it(tmp_path, looks, size):
    shutil.copytree(REPOSITORY / "examples" / "support-logs", tmp_path, dirs_exist_ok=True)
    review = read_review(tmp_path / "logs.jsonl")

    async def steps(user):
        await user.sees("24 of 60 reviewed · 6 fail", "75% pass (95%: 55–88%)")
        burst(user.app, "\x06card_expired\refrefu")
        await looks(user, "failing", "conv-03", "✗ fail at message 8", "▾ issue_refund")

    reviewing(review, steps, size)


def test_a_burst_puts_each_label_where_it_was_meant_and_none_past_the_end(tmp_path):
    review = read_review(write_log(tmp_path, 6))
    order = order_of(6)

    async def steps(user):
        burst(user.app, "pjjjmfsure? quit up\rspuUfsu\t\rpfx\rpp")
        await user.sees("That was the last", "5 of 6 reviewed · 3 fail · 1 skipped")
        burst(user.app, "rp")
        await user.sees("6 of 6 reviewed", without=["skipped"])

    reviewing(review, steps)
    rows = rows_of(review.labels.path)
    assert [(order.index(r["id"]), r["label"], r.get("observation")) for r in rows] == [
        (0, "pass", None),
        (1, "fail", "sure? quit up"),
        (3, "pass", None),
        (3, None, None),
        (3, "pass", None),
        (3, "fail", "sure? quit up"),
        (4, "pass", None),
        (5, "fail", "x"),
        (2, "pass", None),
    ]
    assert rows[1]["message"] == 4
    assert all("random" not in row for row in rows)


def test_labels_out_of_turn_are_not_random_until_their_turn_comes(tmp_path):
    review = read_review(write_log(tmp_path))

    async def steps(user):
        burst(user.app, "l")
        await user.sees("A label here is not random")
        burst(user.app, f'p\x06tromsø-{ORDER[0][1:]}"\rfLate.\r')
        await user.sees("That was the last of this list", "2 of 20", without=["95%"])
        burst(user.app, "\x1b")
        await user.sees("Its turn has come")
        burst(user.app, "f\r")
        await user.sees("0% of 1 random pass")

    reviewing(review, steps)
    assert given(review) == [
        (ORDER[1], "pass", False),
        (ORDER[0], "fail", False),
        (ORDER[0], "fail", True),
    ]
    assert review.labels.current_labels[ORDER[0]].observation == "Late."


def test_a_filters_failures_and_the_chosen_ones_become_cases(tmp_path):
    review = read_review(write_log(tmp_path))
    review.labeller.give(Label("c1", "fail", "Slow.", 4))
    first = next(case for case in ORDER if int(case[1:]) % 5 == 0)

    async def steps(user):
        burst(user.app, "Fjjjj\rejmfHid the error.\rw")
        await user.sees("Only with an error: 4", "Wrote 1 case")
        assert [(r["id"], len(r["input"])) for r in rows_of(review.cases_path)] == [(first, 4)]
        burst(user.app, "\x1bFj\r" + ("l" if ORDER.index(first) < ORDER.index("c1") else "") + "xw")
        await user.until(lambda: len(rows_of(review.cases_path)) == 2)

    reviewing(review, steps)
    assert rows_of(review.cases_path)[1]["input"] == chat(1)[:4]


def test_a_sorted_list_is_no_sample_and_a_pass_takes_a_note(tmp_path):
    review = read_review(write_log(tmp_path))

    async def steps(user):
        await user.sees("0 of 20")
        assert user.next_step == "p pass f fail"
        burst(user.app, "Fjjjjjj\rj\r\r")
        await user.sees("All by place in the logs, highest first: 20", "1 · c19", "not random")
        burst(user.app, "NKind, and brief.\r")
        await user.sees("2 · c18")
        burst(user.app, "\x1b")
        await user.sees(f"1 · {ORDER[0]}", without=["highest first"])

    reviewing(review, steps)
    assert given(review) == [("c19", "pass", False)]
    assert review.labels.current_labels["c19"].observation == "Kind, and brief."


def test_a_colleagues_labels_arrive_and_are_not_asked_again(tmp_path):
    log = write_log(tmp_path)
    log.write_text(log.read_text() + '{"id": "torn", "mess')
    review, colleague = read_review(log), read_review(log, author="bo").labeller

    async def steps(user):
        colleague.give(Label(ORDER[1], "fail", "Curt."))
        write_rows(review.labels.path, [{"id": "gone", "label": "fail", "author": "bo"}], "a")
        await user.sees("1 of 20 reviewed", "1 skipped line, 1 stray label")
        burst(user.app, "pp!")
        await user.sees("21:", "(gone)")

    reviewing(review, steps)
    assert [case for case, _, _ in given(review)[2:]] == [ORDER[0], ORDER[2]]


def test_a_label_that_cannot_be_saved_stays_on_the_screen(tmp_path):
    review = read_review(
        write_log(tmp_path), options=LogOptions(labels=tmp_path / "absent" / "l.jsonl")
    )

    async def steps(user):
        burst(user.app, "fTyped with care.\r")
        await user.sees("The label is not saved", "0 of 20")
        (tmp_path / "absent").mkdir()
        burst(user.app, "f\r")
        await user.sees("1 of 20")

    reviewing(review, steps)
    assert review.labels.current_labels[ORDER[0]].observation == "Typed with care."


def test_labels_given_while_a_log_is_being_read_are_not_random(tmp_path, monkeypatch):
    review, may_go_on = Review([write_log(tmp_path, 60)], author="ann"), threading.Event()
    monkeypatch.setattr("llmobs_tui.engine.review.review._SMALL_BYTES", 0)
    monkeypatch.setattr(review_screen, "thread_yielder", lambda: may_go_on.wait)

    async def steps(user):
        await user.sees("Still reading", "order 0?")
        burst(user.app, "p")
        await user.sees("order 1?")
        may_go_on.set()
        await user.sees("1 of 60", "order 1?", "r returns", without=["Still reading"])
        burst(user.app, "pp")
        await user.sees("3 of 60")

    reviewing(review, steps)
    assert given(review) == [
        ("c0", "pass", False),
        ("c1", "pass", False),
        (order_of(60)[0], "pass", True),
    ]


def test_a_log_of_calls_says_how_far_it_is_read(tmp_path, monkeypatch):
    call = {"request": {"messages": chat(1)[:2]}, "response": said("assistant", "Sent.")}
    (log := tmp_path / "calls.jsonl").write_text(f"{json.dumps(call)}\n" * 5)
    review, may_go_on, add = Review([log], author="ann"), threading.Event(), SpanSpool.add

    def add_slowly(spool, place, span):
        if place.line == 3:
            may_go_on.wait()
        add(spool, place, span)

    monkeypatch.setattr(SpanSpool, "add", add_slowly)

    async def steps(user):
        await user.sees("3 records so far", "The last span")
        may_go_on.set()
        await user.sees("0 of 5 reviewed", "Where is order 1?")

    reviewing(review, steps)


def test_a_conversations_text_stays_text(tmp_path):
    nasty = "[/b] [@click=app.quit]x[/] \x1b]0;t\x07 &#27; <b>hi</b> [pay](http://a.example) \u202e"
    answer = f"# Head\n\n**bold** {nasty}\n\n[ref]: hidden\n\n| a | b |\n|-|-|\n| 1 | 2 |"
    messages = [said("user", nasty), called(("a", "[/i]", {"[/u]": 1})), said("assistant", answer)]
    review = one(tmp_path, messages, error="[/red] boom", score=0.5, reason="[/] Too curt.")

    async def steps(user):
        await user.sees("[/red] boom", "score 0.5 · [/] Too curt.", "▸ [/i]([/u]=1)", "1 │ 2")
        await user.sees("bold [/b] [@click=app.quit]x[/]", "[ref]: hidden", without=["**", "# H"])
        assert user.text.count("[pay](http://a.example)") >= 2
        assert not set(user.text) & set("\x1b\x07\u202e")
        strips = user.app.screen._compositor.render_strips()[:-1]
        styles = [segment.style for strip in strips for segment in strip if segment.style]
        assert not any(style.link or "@click" in style.meta for style in styles)

    reviewing(review, steps, LARGE)


def test_a_long_conversation_with_a_huge_result(tmp_path):
    messages = [said("system", "Rules. " * 50 + "Last rule.")]
    messages += [
        said(role, f"{role} line {n}") for n in range(500) for role in ("user", "assistant")
    ]
    huge = "filler " * 700_000 + "the needle " + "filler " * 9000
    messages[600:600] = [called(("a", "dump", {})), said("tool", huge, tool_call_id="a")]
    messages[900:900] = [called(("b", "pay", {})), said("tool", "Error: no", tool_call_id="b")]
    review = one(tmp_path, messages, score=0, reason="Never paid.")

    async def steps(user):
        await user.sees("user line 0", "1 tool error", without=["Last rule"])
        for keys, shown in (
            ("\r", "Last rule"),
            ("e", "→ Error: no"),
            ("/NEEDLE\r", "needle filler"),
            ("G", "assistant line 499"),
            (":601\r", "more characters. o opens"),
        ):
            burst(user.app, keys)
            await user.sees(shown, "Never paid.")

    reviewing(review, steps)
