import json
import subprocess
import sys
from hashlib import sha256
from itertools import permutations

import pytest
from scipy.stats import binomtest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label, current_labels, disputed, how_much_was_seen
from llmobs_tui.engine.core.stats import wilson_interval
from llmobs_tui.engine.data.labels import LabelFile, open_labels
from llmobs_tui.engine.data.logs.reading import read_logs


def grades(labels):
    return {case: label.label for case, label in labels.items()}


def test_an_authors_later_row_replaces_only_their_own():
    rows = [
        Label("a", "fail", author="ann"),
        Label("a", "pass", author="ann"),
        Label("b", "pass", author="ann"),
        Label("b", None, author="ann"),
        Label("c", "fail", author="bo"),
        Label("c", None, author="ann"),
    ]
    assert grades(current_labels(rows)) == {"a": "pass", "c": "fail"}


def test_authors_who_differ_are_settled_whatever_the_order():
    tie = [Label("a", "fail", "Rude.", author="ann", random=False), Label("a", "pass", author="bo")]
    for rows in permutations(tie):
        assert current_labels(rows)["a"] == Label("a", "fail", "Rude.", author="ann", random=True)
        assert disputed(rows) == ["a"]
    for rows in permutations([*tie, Label("a", "pass", author="cy")]):
        assert current_labels(rows)["a"].label == "pass"


@pytest.mark.parametrize(("passed", "n"), [(0, 1), (23, 34), (30, 30), (1, 1000)])
def test_the_interval_is_wilsons(passed, n):
    assert wilson_interval(passed, n) == pytest.approx(
        tuple(binomtest(passed, n).proportion_ci(method="wilson"))
    )


def test_a_conflicted_and_torn_file_names_its_lines_and_loses_nothing(tmp_path):
    before = (
        '\ufeff<<<<<<< HEAD\r\n{"id": 7, "label": "Pass"}\r\n=======\r\n'
        '{"id": "b", "label": "fail"}\n'
        '>>>>>>> theirs\n{"id": "c", "label": "maybe"}\n{"id": "d", "lab'
    ).encode()
    (path := tmp_path / "log.json.labels.jsonl").write_bytes(before)
    file = open_labels([tmp_path / "log.json"])
    file.append(Label("e", "fail", "Line\u2028break.", 3, "ann", random=False))
    assert path.read_bytes().startswith(before + b"\n")
    assert grades(file.current_labels) == {"7": "pass", "b": "fail", "e": "fail"}
    assert file.current_labels == current_labels(LabelFile(path).rows)
    assert [each.split("line ")[1][0] for each in file.problems] == list("13567")


def test_a_file_that_a_checkout_replaced_is_read_again(tmp_path):
    file = LabelFile(tmp_path / "labels.jsonl")
    file.append(Label("a", "pass"))
    file.path.unlink()
    file.path.write_text('{"id": "b", "label": "fail"}')
    file.append(Label("c", "pass"))
    assert (grades(file.current_labels), file.problems) == ({"b": "fail", "c": "pass"}, [])


WRITER = """
import pathlib, sys
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.data.labels import LabelFile
file = LabelFile(pathlib.Path(sys.argv[1]))
for n in range(60):
    file.append(Label(str(n), "fail", "x" * 9000, author=sys.argv[2]))
"""


def test_two_processes_label_together(tmp_path):
    path = tmp_path / "labels.jsonl"
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    file = LabelFile(path)
    assert (len(file.rows), len(file.current_labels), file.problems) == (120, 60, [])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("sheet.csv", b"ID;Label;Observation;Message\r\na;FAIL;Rude.;2\r\nb;;;\r\n"),
        ("sheet.txt", b"id,label,observation,message\na,fail,Rude.,2.0\n"),
        ("list.json", b'[{"id": "a", "label": "fail", "observation": "Rude.", "message": 2}]'),
        (
            "wide.jsonl",
            '{"id": "a", "label": "fail", "observation": "Rude.", "message": 2}'.encode("utf-16"),
        ),
    ],
)
def test_a_table_is_read_and_never_written(tmp_path, name, data):
    (table := tmp_path / name).write_bytes(data)
    open_labels([tmp_path / "log"], table).append(Label("b", "pass"))
    assert table.read_bytes() == data
    assert json.loads((tmp_path / f"{name}.labels.jsonl").read_text())["id"] == "b"
    assert open_labels([tmp_path / "log"], table).current_labels == {
        "a": Label("a", "fail", "Rude.", 2),
        "b": Label("b", "pass"),
    }


def test_a_table_without_labels_is_refused(tmp_path):
    (table := tmp_path / "sheet.csv").write_text("id,verdict\na,fail\n")
    with pytest.raises(InputError, match='no column "label"'):
        open_labels([tmp_path / "log"], table)


@pytest.mark.parametrize(
    "words", ["<think>\nHm.\n</think>\n\nYes.", "<reasoning>Hm.</reasoning>Yes.", "ftp://u:pw@host"]
)
def test_a_label_with_a_short_digest_is_of_the_words_as_they_were_logged(tmp_path, words):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": words}]
    (tmp_path / "logs.jsonl").write_text(json.dumps({"messages": messages}))
    [conversation] = read_logs([tmp_path / "logs.jsonl"]).conversations()
    seen = "2:" + sha256(f"Hi\0{words}".encode()).hexdigest()[:12]
    assert how_much_was_seen(conversation, seen) == "all"
    assert words not in json.dumps(conversation.to_row())
