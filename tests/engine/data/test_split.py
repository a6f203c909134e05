import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.data.split import split_cases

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
