import json
from itertools import cycle

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.data.relatives import traits_of
from llmobs_tui.engine.data.split import split_cases, with_groups
from llmobs_tui.engine.evaluation.comparison import unit_of

CASES = [Case(str(n), f"question {n}") for n in range(2000)]


def held_out(cases, fraction=0.3, seed=0):
    return {case.id for case in split_cases(cases, fraction, seed)[1]}


@pytest.mark.parametrize("fraction", [0.1, 0.3, 0.5])
def test_the_share_is_about_the_fraction(fraction):
    assert len(held_out(CASES, fraction)) / len(CASES) == pytest.approx(fraction, abs=0.03)


def test_only_the_seed_moves_a_case():
    first = held_out(CASES[:500])
    assert {case for case in held_out(CASES[::-1]) if int(case) < 500} == first
    assert held_out([Case(case.id, case.input, "relabelled") for case in CASES[:500]]) == first
    assert held_out(CASES[:500], seed=1) != first


def test_linked_cases_share_a_group_and_others_have_none():
    cases = [
        Case("a", "Café"),
        Case("b", " Cafe\u0301\n"),
        Case("c", {"x": 1, "y": 2}, group="zoe"),
        Case("d", {"y": 2, "x": 1}, group="amy"),
        Case("e", "other", group="zoe"),
        Case("f", "other"),
        Case("g", "alone"),
    ]
    groups = {case.id: case.group for side in split_cases(cases, 0.3, 0) for case in side}
    assert groups["a"] == groups["b"] not in (None, "amy")
    assert [groups[case] for case in "cdefg"] == ["amy"] * 4 + [None]


@given(
    st.lists(st.tuples(st.integers(0, 20), st.sampled_from([None, None, *"abcd"])), max_size=20),
    st.sampled_from([0.001, 0.3, 0.999]),
)
def test_no_input_or_group_is_on_both_sides_and_no_side_is_empty(rows, fraction):
    assume(rows)
    cases = [Case(str(n), text, group=group) for n, (text, group) in enumerate([*rows, (99, None)])]
    val, test = split_cases(cases, fraction, 0)
    assert val and test
    assert sorted(int(case.id) for case in val + test) == list(range(len(cases)))
    assert not {case.input for case in val} & {case.input for case in test}
    given_groups = [{cases[int(case.id)].group for case in side} for side in (val, test)]
    assert given_groups[0] & given_groups[1] <= {None}
    assert held_out(cases[::-1], fraction) == {case.id for case in test}


@pytest.mark.parametrize(
    "cases", [[], CASES[:1], [Case("a", "x", group="g"), Case("b", "y", group="g")]]
)
def test_fewer_than_two_independent_cases_are_refused(cases):
    with pytest.raises(InputError, match="At least two independent cases"):
        split_cases(cases, 0.3, 0)


def chat(*texts, system="You are the shop's assistant."):
    roles = cycle(["user", "assistant"])
    return [{"role": "system", "content": system}] + [
        {"role": role, "content": text} for text, role in zip(texts, roles, strict=False)
    ]


def units(*inputs, **fields):
    """Each keyword gives one field of every case."""
    cases = [
        Case(str(n), value, **{name: values[n] for name, values in fields.items()})
        for n, value in enumerate(inputs)
    ]
    return len({unit_of(case) for case in with_groups(cases)})


QUESTION, DOCUMENT = "Where is my café order, no. 12?", "The tenant shall pay the rent. " * 20
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "find"}}]}


@pytest.mark.parametrize(
    "inputs",
    [
        [QUESTION, QUESTION.upper(), " where  is my cafe\u0301 order no 12", f"“{QUESTION}!!”"],
        [QUESTION, "Ｗｈｅｒｅ is\u00a0my\u200b café order – no. １２ 🙂"],
        [{"q": QUESTION, "tags": ["A"]}, {"tags": ["a."], "q": QUESTION.lower()}],
        [QUESTION, chat(QUESTION.lower()), chat([{"type": "text", "text": QUESTION}], system="b")],
        [chat("Hi"), chat("Hi", "Hello.", QUESTION), chat("hi", "Hello", QUESTION, "Lost.", "Oh")],
        [chat(QUESTION, "Lost.", "Refund it"), chat(QUESTION, "On its way.", "Refund it")],
        [{"messages": chat(QUESTION), "n": 1}, {"messages": chat(QUESTION, "Lost", "Oh"), "n": 2}],
        [[QUESTION], [QUESTION, "Refund it"]],
        [chat("Fix it") + [CALL, {"role": "tool", "content": "ok"}] * n for n in range(30)],
        [{"document": DOCUMENT, "question": question} for question in ("Who?", "When?")],
    ],
)
def test_relatives_count_as_one(inputs):
    assert units(*inputs) == 1


@pytest.mark.parametrize(
    "inputs",
    [
        ["12+3", "1+23", "12-3", "12.3", "123"],
        ["Close these: ( [ {", "Close these: [ ( {", "???", "!!!"],
        [{"a": 1, "b": 2}, {"a": 2, "b": 1}],
        [chat("Hi", "Hello.", f"Order {n}") for n in range(30)] + [chat("Hi")],
        [chat("Summarise the report for the board.", system=f"Report {n}") for n in range(30)],
        [chat([{"type": "image_url", "image_url": {"url": f"{n}.png"}}]) for n in range(3)],
        [f"{DOCUMENT} Question {n}" for n in range(30)],
    ],
)
def test_what_is_common_to_many_or_differs_in_substance_relates_none(inputs):
    assert units(*inputs) == len(inputs)


def test_a_greeting_that_opens_every_conversation_stands_apart():
    rows = [row for n in range(30) for row in (chat("Hi"), chat("Hi", "Hello.", f"Order {n}"))]
    assert units(*rows, group=[str(n // 2) for n in range(60)]) == 31


def test_a_stated_group_does_not_part_a_session_or_a_branching_conversation():
    assert units(*"abcd", group=["x", "y", "y", "z"], session=["1", "1", "2", "3"]) == 2
    branches = [chat(f"Order {n}?", "Which?", f"No. {m}") for n in range(5) for m in range(9)]
    rows = branches + [chat(f"Order {n}?") for n in range(5)]
    assert units(*rows, group=[str(n) for n in range(50)]) == 5


def test_logs_and_scenarios_that_only_open_alike_are_different_cases():
    logs = [chat(QUESTION, "Which?", f"The {n}th", "Done.") for n in (4, 5, 6)]
    logs.append(chat(QUESTION, "Which one?", "the 4th", "It is lost."))
    assert units(*[chat(QUESTION)] * 4, log=logs) == 3
    assert units([], [], QUESTION, QUESTION, scenario=["Refund", "refund.", "Cancel", "Wait"]) == 3


def test_what_was_shown_is_no_test_and_others_take_its_place():
    val, test = split_cases(CASES[:200], 0.3, 0)
    shown = {traits_of(case) for case in val}
    assert split_cases(CASES[:200], 0.3, 0, shown) == (val, test)
    reworded = [Case(f"new-{case.id}", chat(case.input.upper(), "No.", "Why?")) for case in CASES]
    later = split_cases(reworded[:400], 0.3, 1, shown)[1]
    assert not {case.id for case in later} & {f"new-{case.id}" for case in val}
    assert len(later) == len(split_cases(reworded[:400], 0.3, 1)[1])
    with pytest.raises(InputError, match="No case is left to test on"):
        split_cases(val, 0.3, 1, shown)


ASKED = "Where is the parcel that I ordered last week, number {}?"


@pytest.mark.parametrize(
    "inputs",
    [
        lambda asked: [{"question": asked, "request_id": f"{asked[-3:]}{n}"} for n in range(2)],
        lambda asked: [asked, {"input": asked, "lang": "en"}],
        lambda asked: [f"User: {asked}", f"User: {asked}\nAssistant: Soon.\nUser: When?"],
        lambda asked: [
            {"history": [], "question": asked[-10:]},
            {"history": [{"role": "user", "content": asked[-10:]}], "question": "When?"},
        ],
    ],
)
def test_one_question_is_one_group_whatever_stands_beside_it(inputs):
    cases = [
        Case(f"{n}-{place}", each)
        for n in range(10, 30)
        for place, each in enumerate(inputs(ASKED.format(n)))
    ]
    units = [unit_of(case) for case in with_groups(cases)]
    assert units[::2] == units[1::2] and len(set(units)) == 20


def test_a_chat_that_is_stored_as_text_stays_with_its_beginning():
    assert units(json.dumps(chat(QUESTION)), json.dumps(chat(QUESTION, "Gone.", "Why?"))) == 1


def test_a_short_question_that_was_shown_stays_so_beside_a_new_field():
    cases = [Case(str(n), f"Card {n}?") for n in range(20)]
    shown = [traits_of(case) for case in cases[:15]]
    later = [Case(case.id, {"input": case.input, "channel": "web"}) for case in cases]
    assert min(int(case.id) for case in split_cases(later, 0.3, 0, shown)[1]) >= 15
