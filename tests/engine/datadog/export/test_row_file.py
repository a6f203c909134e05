import json

import openpyxl
import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.datadog.export.batches import EVALS, SPANS
from llmobs_tui.engine.datadog.export.file_export import preview_file
from llmobs_tui.engine.datadog.outbox import Stamp
from tests.engine.datadog.export.rows import NOW_NS, evaluation, span, write_rows

ROWS = [span(n, span_id=f"00{n}", input="Größe für Köln", metrics={"tokens": n}) for n in (1, 2)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"
TABLE = [
    ["Trace ID", "Span ID", "Kind", "Name", "start_ns", "duration_ns", "Input", "Metrics", "Tags"],
    *(
        [
            "6a10f3c2",
            f"00{n}",
            "LLM",
            "triage",
            str(NOW_NS),
            "7",
            row["input"],
            f'{{"tokens":{n}}}',
            "",
        ]
        for n, row in enumerate(ROWS, 1)
    ),
]
SAVED = {
    "bom and crlf.jsonl": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16.jsonl": CLEAN.encode("utf-16"),
    "blank lines and no last newline.txt": ("\n" + "\n \n".join(LINES)).encode(),
    "commas.jsonl": CLEAN.replace("\n", ",\n").encode(),
    "array.json": json.dumps(ROWS).encode(),
    "indented array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "under a key.json": json.dumps({"count": 2, "spans": ROWS}).encode(),
    "other names.jsonl": CLEAN.replace("span_id", "SpanId").replace("kind", "KIND ").encode(),
    "quoted numbers.jsonl": CLEAN.replace(str(NOW_NS), f'"{NOW_NS}"').encode(),
    "nulls.jsonl": CLEAN.replace('"name"', '"parent_id": null, "tags": null, "name"').encode(),
    "sheet.csv": "\r\n".join(["Spans of May", "", *map(";".join, TABLE)]).encode("utf-8-sig"),
}


def read(path, kind=SPANS):
    requests, packer = preview_file(path, kind, Stamp("desk"))
    return [json.loads(each.body) for each in requests], packer.invalid


@pytest.fixture
def clean(tmp_path):
    bodies, invalid = read(write_rows(tmp_path / "clean.jsonl", ROWS))
    assert [each["spans"][0]["span_id"] for each in bodies[0]] == ["001", "002"] and not invalid
    return bodies, invalid


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_spans(tmp_path, clean, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == clean


def test_a_workbook_gives_the_same_spans(tmp_path, clean):
    book = openpyxl.Workbook()
    for row in TABLE:
        book.active.append(row)
    book.save(tmp_path / "spans.xlsx")
    assert read(tmp_path / "spans.xlsx") == clean


def test_a_table_of_evaluations_keeps_types_and_refuses_a_rounded_id(tmp_path):
    path = tmp_path / "scores.csv"
    header = "label,trace_id,span_id,score_value,boolean_value"
    path.write_text(f"{header}\na,1,2,0.5,\nb,1,2,,FALSE\nc,1,8.812E+15,1,\n")

    (body,), (bad,) = read(path, EVALS)

    first, second = body["data"]["attributes"]["metrics"]
    assert first["score_value"] == 0.5 and second["boolean_value"] is False
    assert bad.line == 4 and "rounded by a spreadsheet" in bad.reason


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ('{"span_id": "1", "tags": [', "not valid JSON"),
        ("{", "not valid JSON"),
        ("Spans of May", "not valid JSON"),
        ("[1, 2]", "expected a JSON object"),
        ('{"metrics": {"a": NaN}}', "NaN"),
        ("[" * 100_000, "100 levels"),
        ('{"input": "%s"}' % ("x" * 32_000_000), "32 MB"),
    ],
    ids=lambda each: each[:12],
)
def test_a_bad_line_spoils_no_other(tmp_path, line, says):
    (body,), invalid = read(write_rows(tmp_path / "rows.jsonl", [line, "", span(), line]))
    assert len(body) == 1 and [bad.line for bad in invalid] == [1, 4]
    assert all(says in bad.reason for bad in invalid)


def test_a_lone_row_is_not_mistaken_for_the_list_inside_it(tmp_path):
    links = [{"trace_id": "1", "span_id": "2"}] * 2
    (body,), _ = read(write_rows(tmp_path / "one.jsonl", [span(span_links=links)]))
    assert body[0]["spans"][0]["span_links"] == links

    _, (bad,) = read(write_rows(tmp_path / "one.jsonl", ["", evaluation(label="")]), EVALS)
    assert bad.line == 2


def test_a_broken_document_is_refused_with_its_line(tmp_path):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps(ROWS, indent=2).replace('"llm"', "llm"))
    with pytest.raises(InputError, match="line 5"):
        read(path)
