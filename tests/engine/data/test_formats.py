"""Each way of saving the same cases gives the same cases, or a message that names the cause."""

import io
import json
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from llmobs_tui.engine.core.config.experiment import DataConfig
from llmobs_tui.engine.core.errors import MAX_ROW_BYTES, InputError
from llmobs_tui.engine.core.json_input import Place
from llmobs_tui.engine.data import records
from llmobs_tui.engine.data.load import load_cases
from llmobs_tui.engine.data.logs import read_logs
from llmobs_tui.engine.jobs.suggest import preview

PAIRS = [("Café, twice; why?", "fee"), ('He said "no"\nthen yes', "card")]
RECORDS = [{"input": text, "expected_output": label} for text, label in PAIRS]
ROWS = '"Café, twice; why?",fee\n"He said ""no""\nthen yes",card\n'
CSV = "input,expected_output\n" + ROWS
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
TABLE = [["input", "expected_output"], *PAIRS]


def workbook(**sheets):
    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def load(folder, name, content, **data):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_cases(path, DataConfig(**data), needs_reference=True)


def separated(separator):
    return CSV.replace('",', f'"{separator}').replace("input,", f"input{separator}")


SAME_CASES = {
    "spreadsheet.csv": (
        "\ufeffTickets, March;\n;\n" + separated(";").replace("input", "Input ") + ";\n"
    ).replace("\n", "\r\n"),
    "hint.csv": "sep=;\n" + separated(";"),
    "tabs.tsv": separated("\t"),
    "unicode-text.txt": separated("\t").encode("utf-16"),
    "pipes.csv": separated("|"),
    "windows.CSV": CSV.encode("cp1252"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "spaced-names.csv": CSV.replace("input,expected_output", "INPUT,Expected Output"),
    "typed.csv": CSV.replace("input,", "input, ").replace(",fee", ', "fee"'),
    "padded.csv": CSV.replace(",fee", ", fee "),
    "spare-separators.csv": CSV.replace("fee", "fee,").replace("card", "card,"),
    "joined.csv": CSV.replace("fee\n", "fee\n\n\ufeffinput,expected_output\n"),
    "pandas.csv": "," + CSV.replace('\n"', '\n0,"'),
    "lines.jsonl": "\ufeff\n" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL,
    "lines.txt": JSONL.replace("expected_output", "expectedOutput"),
    "commas.jsonl": JSONL.replace("\n", ",\n"),
    "array.json": json.dumps(RECORDS),
    "array.jsonl": "\ufeff" + json.dumps(RECORDS, indent=2),
    "jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "keyed-rows.jsonl": '{"cases": [\n' + ",\n".join(map(json.dumps, RECORDS)) + "\n]}",
    "utf16.json": json.dumps(RECORDS, ensure_ascii=False).encode("utf-16"),
    "keyed.json": json.dumps({"id": 1, "tags": [{"a": 1}], "data": {"cases": RECORDS}}, indent=2),
    "keyed-by-hand.json": '{"about": {"v": 1},\n"cases": ' + json.dumps(RECORDS) + "}",
    "book.xlsx": workbook(About=[["Read me"]], Cases=[["Tickets"], [], *TABLE, [None, None]]),
    "misnamed.csv": workbook(Cases=[[None, *row] for row in TABLE]),
}


@pytest.mark.parametrize("name", SAME_CASES)
def test_the_same_cases_come_from(tmp_path, name):
    cases = load(tmp_path, name, SAME_CASES[name])
    assert [(case.input, case.expected) for case in cases] == PAIRS
    assert cases == load(tmp_path, "clean.csv", CSV)


REFUSED = {
    "bare-comma.csv": (CSV + "Hello, you,card\n", "line 5: this row has 3 cells and the header 2"),
    "shifted.csv": ("input,expected_output,note\na,b,\nc,d,\ne, f,g,\n", "line 4: this row has 4"),
    "total.csv": (CSV + "2 rows\n", "line 5: this row has 1 cell"),
    "open-quote.csv": (CSV + '"Hello,card\nBye,fee\n', "line 5: a quote is not closed"),
    "twice.csv": ("input,input,expected_output\na,b,c\n", 'line 1: two columns are named "input"'),
    "alike.csv": ("Input,INPUT,expected_output\na,b,c\n", 'both "Input" and "INPUT"'),
    "no-label.csv": (CSV + "Hello, \n", 'line 5: "expected_output" is empty'),
    "no-input.csv": (CSV + ",card\n", 'line 5: "input" is empty'),
    "other-names.csv": ("inputs;label\na;b\n", 'found: inputs, label.*Did you mean "inputs"'),
    "header-only.csv": ("input,expected_output\n", "holds no cases"),
    "empty.csv": ("", "holds no cases"),
    "empty.jsonl": ("\n", "holds no cases"),
    "empty.json": ("[]", "holds no cases"),
    "cut.jsonl": (JSONL + '{"input": "a"', "line 3: not valid JSON .it ends too early"),
    "cut-first.jsonl": ('{"input": "a\n' + JSONL, "line 1: not valid JSON"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:-2], "line 9: not valid JSON .it ends too early"),
    "python.jsonl": (JSONL + str(RECORDS[0]), "line 3: .*straight double quotes"),
    "comment.json": ("[\n// first\n{}]", "line 2: .*no comments"),
    "no-comma.json": ("[\n" + JSONL + "]", "line 3: .*Expecting ',' delimiter"),
    "two-arrays.json": (json.dumps(RECORDS) + "\n[]", "line 2: more follows"),
    "nan.jsonl": (JSONL + '{"input": [NaN]}', "line 3: NaN is not a finite number"),
    "deep.json": ("[\n" + "[" * 100_000, "line 2: JSON is nested deeper than the limit of 100"),
    "strings.json": ('["a", "b"]', "item 1.: expected a JSON object"),
    "two-lists.json": (json.dumps({"a": RECORDS, "b": RECORDS}), r"\(a, b\). Name one with `key`"),
    "two-sheets.xlsx": (workbook(A=TABLE, B=TABLE), r"\(A, B\). Name one with `sheet`"),
    "gap.xlsx": (workbook(A=[*TABLE, ["Hello"]]), 'sheet A, row 4: "expected_output" is empty'),
    "damaged.xlsx": (workbook(A=TABLE)[:300], "not a readable .xlsx"),
    "old.xls": (b"\xd0\xcf\x11\xe0\xa1\xb1", "an old .xls workbook"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_message_names_file_place_and_cause_for(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "place", "shown"),
    [
        ("hint.csv", {"line": 4}, "line 4"),
        ("lines.jsonl", {"line": 4}, "line 4"),
        ("array.jsonl", {"line": 6, "item": 2}, "line 6 (item 2)"),
        ("keyed.json", {"item": 2, "key": "data.cases"}, 'item 2 of "data.cases"'),
        ("book.xlsx", {"row": 5, "sheet": "Cases"}, "sheet Cases, row 5"),
    ],
)
def test_a_record_says_where_it_is(tmp_path, name, place, shown):
    load(tmp_path, name, SAME_CASES[name])
    _, second = records.read_records(tmp_path / name, ["input"])
    assert second.place == Place(tmp_path / name, **place)
    assert str(second.place) == f"{tmp_path / name}, {shown}"


def test_a_bad_line_is_a_skip_and_the_rest_is_read(tmp_path):
    (path := tmp_path / "a.txt").write_text('{"input": [\n' + JSONL + "7\n")
    found = [(each.place.line, getattr(each, "kind", None)) for each in records.read_records(path)]
    assert found == [(1, "syntax"), (2, None), (3, None), (4, "not_object")]


def test_a_setting_chooses_among_sheets_and_lists(tmp_path):
    assert len(load(tmp_path, "a.xlsx", workbook(A=TABLE, B=TABLE[:2]), sheet="b")) == 1
    document = json.dumps({"a": RECORDS, "b": {"c": RECORDS[:1]}})
    assert len(load(tmp_path, "a.json", document, key="b.c")) == 1
    with pytest.raises(InputError, match=r'no list "d" \(found: a, b.c\)'):
        load(tmp_path, "a.json", document, key="d")


def test_workbook_cells_become_the_text_that_they_show(tmp_path):
    values = [7, 0.1 + 0.2, True, datetime(2026, 3, 1)]
    cases = load(tmp_path, "a.xlsx", workbook(A=[TABLE[0], *(["q", each] for each in values)]))
    assert [case.expected for case in cases] == ["7", "0.3", "TRUE", "2026-03-01"]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("a.csv", "input,expected_output\n{},b\n"),
        ("a.jsonl", '{{"input": "a", "expected_output": 1}}\n{{"input": "{}"}}\n'),
        ("a.json", '[\n{{"input": "{}"}}]'),
    ],
)
def test_a_row_past_the_limit_is_refused(tmp_path, name, shape):
    with pytest.raises(InputError, match=r"line 2.*limit of 32 MB"):
        load(tmp_path, name, shape.format("x" * MAX_ROW_BYTES))


def test_a_megabyte_cell_arrives_whole(tmp_path):
    cell = "x\0\x1b[31m" * 150_000
    assert load(tmp_path, "a.csv", f"input,expected_output\n{cell},b\n")[0].input == cell


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(-1e30, 1e30) | st.text('a"\\],\n😀'),
    st.lists,
    max_leaves=4,
)


@given(
    st.lists(st.fixed_dictionaries({"v": VALUES})), st.sampled_from([None, 1]), st.integers(1, 9)
)
def test_an_array_is_cut_correctly_wherever_its_blocks_end(items, indent, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_BLOCK", block)
        reader = records.ArrayReader(io.StringIO(json.dumps(items, indent=indent)))
        assert [json.loads(text) for text in reader.items()] == items


@pytest.mark.parametrize("name", ["hint.csv", "pandas.csv", "keyed.json", "book.xlsx"])
def test_a_preview_finds_the_header_without_knowing_the_columns(tmp_path, name):
    load(tmp_path, name, SAME_CASES[name])
    assert preview(tmp_path / name, 1) == (["input", "expected_output"], RECORDS[:1])


@pytest.mark.parametrize(
    "table",
    [
        {"input": {"0": "Hi", "1": "Yo"}, "expected_output": {"0": "a", "1": "b"}},
        {"input": {"0": [{"role": "user", "content": "Hi"}]}, "expected_output": {"0": "a"}},
        {"input": {"x": "Hi", "y": "Yo"}, "expected_output": {"x": "a", "y": None}},
        {"input": ["Hi", "Yo"], "expected_output": ["a", "b"]},
        dict(enumerate(RECORDS)),
        {"columns": TABLE[0], "index": [0, 1], "data": PAIRS},
    ],
)
def test_a_table_in_one_object_is_not_taken_for_one_row(tmp_path, table):
    with pytest.raises(InputError, match='orient="records"'):
        load(tmp_path, "a.json", json.dumps(table))
    with pytest.raises(InputError, match='orient="records"'):
        list(read_logs([tmp_path / "a.json"]).conversations())


@pytest.mark.parametrize(
    "row",
    [
        {"input": {"text": "Hi"}, "expected_output": {"text": "a"}},
        {"input": {"items": [1], "step": 1}, "expected_output": {"items": [1, 2], "step": 2}},
        {"id": "a", "input": ["Hi", "Yo"], "expected_output": ["a", "b"]},
        [{"input": ["Hi", "Yo"], "expected_output": ["a", "b"]}],
    ],
)
def test_one_row_with_fields_of_one_shape_is_no_table(tmp_path, row):
    assert len(load(tmp_path, "a.json", json.dumps(row))) == 1
