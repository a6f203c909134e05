import json

import pytest

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import DataConfig
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.data import ids
from llmobs_tui.engine.data.load import cases_from_records, load_cases
from tests.support import BANKING77, needs_banking77

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def cases_of(*records, needs_reference=False, **data):
    located = [(f"line {number}", record) for number, record in enumerate(records, 1)]
    return cases_from_records(located, DataConfig(**data), needs_reference=needs_reference)


def test_ids_survive_reordering_and_appending():
    records = [{"input": f"q{n % 3}", "expected_output": n} for n in range(5)]
    before = cases_of(*records)
    after = cases_of(*reversed(records), {"input": "q1"}, records[0])
    assert after[:5] == before[::-1]
    assert len({case.id for case in after}) == 7


def test_a_derived_id_is_the_same_in_every_version():
    assert cases_of({"input": "a", "expected_output": 1})[0].id == "c05a9c569a18"


@pytest.mark.parametrize("twin", [7, 7.0, " 7"])
def test_one_id_for_two_cases_names_both_lines(twin):
    with pytest.raises(InputError, match=r'line 3: the id "7" is already used at line 1'):
        cases_of({"id": "7", "input": "a"}, {"input": "b"}, {"id": twin, "input": "c"})


def test_an_array_names_lines_too(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"id": 7, "input": "a"}] * 2, indent=1))
    with pytest.raises(InputError, match=r"line 6 \(item 2\).*line 2 \(item 1\)"):
        load_cases(path, DataConfig(), needs_reference=False)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("ticket.text", "Hi"),
        ("Ticket.Tags[1]", "b"),
        ("ticket.tags.-2", "a"),
        ("a.b", "flat"),
        ("messages", CHAT),
        ("messages[:-1]", CHAT[:1]),
        (["ticket.text", "n"], {"ticket.text": "Hi", "n": 0}),
        ("n", 0),
    ],
)
def test_inputs_can_be_paths_lists_and_chats(column, value):
    record = {"ticket": {"text": "Hi", "tags": ["a", "b"]}, "a.b": "flat", "messages": CHAT, "n": 0}
    assert cases_of(record, input=column)[0].input == value


def test_a_cell_holds_a_chat_or_nested_fields_as_json(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text(f'input\tmeta\n{json.dumps(CHAT)}\t{{"label": "x"}}\n[1, 2]\t{{"label": 0}}\n')
    cases = load_cases(path, DataConfig(expected="meta.label"), needs_reference=True)
    assert [(case.input, case.expected) for case in cases] == [(CHAT, "x"), ("[1, 2]", 0)]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [("label", "Label"), (["text", "label"], "label"), ("messages", "messages[-1].content")],
)
def test_the_app_is_never_given_the_expected_output(columns, expected):
    with pytest.raises(InputError, match="must never receive"):
        cases_of({}, input=columns, expected=expected)


def test_a_reference_is_needed_only_by_a_scorer_that_compares():
    assert cases_of({"input": "a"})[0].expected is None
    assert cases_of({"input": "a", "expected_output": False}, needs_reference=True)
    with pytest.raises(InputError, match=r'1: there is no column "expected_output".*`rubric`'):
        cases_of({"input": "a"}, needs_reference=True)


@pytest.mark.parametrize("key", ["expected", "id", "group"])
def test_a_named_column_must_be_in_some_record(key):
    assert len(cases_of({"input": "a"}, {"input": "b", "tag": "x"}, **{key: "tag"})) == 2
    with pytest.raises(InputError, match=f'Did you mean "tag". Name it with `{key}`'):
        cases_of({"input": "a", "tag": "x"}, **{key: "tags"})


def test_more_cases_than_the_limit_are_refused_at_the_first_too_many(monkeypatch):
    monkeypatch.setattr(ids, "MAX_CASES", 2)
    with pytest.raises(InputError, match=r"line 3: .*limit of 2 cases"):
        cases_of(*({"input": n} for n in range(9)))


@needs_banking77
def test_a_public_data_set_loads_whole():
    data = DataConfig(input="text", expected="category")
    cases = load_cases(BANKING77 / "test.csv", data, needs_reference=True)
    assert (len(cases), len({case.expected for case in cases})) == (3080, 77)


def test_carried_columns_are_stored_and_change_no_id(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('input\tChannel\tmeta\na\t web\t{"tier": 2}\nb\t\t\n')
    plain = load_cases(path, DataConfig(), needs_reference=False)
    cases = load_cases(path, DataConfig(), needs_reference=False, carry=["channel", "meta.tier"])
    assert [case.metadata for case in cases] == [{"channel": "web", "meta.tier": 2}, None]
    assert [case.id for case in cases] == [case.id for case in plain]
    assert [Case.from_row(case.to_row()) for case in cases] == cases
    with pytest.raises(InputError, match=r'no column "Chanel".*Did you mean "Channel"'):
        load_cases(path, DataConfig(), needs_reference=False, carry=["Chanel"])
