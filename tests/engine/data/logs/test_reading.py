"""Files, ids, skips and limits, and logs as a data set and as results."""

import gzip
import json

import pytest

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import DataConfig
from llmobs_tui.engine.core.errors import MAX_ROW_BYTES, InputError
from llmobs_tui.engine.data.load import load_cases
from llmobs_tui.engine.data.logs import LogOptions, read_logs
from llmobs_tui.engine.data.results import read_results
from llmobs_tui.engine.evaluation.scorers.text import exact
from tests.engine.data.logs import written
from tests.engine.data.logs.written import CHAT, LOGS, ROW, columnar, document, lines, said, write


def saved(folder, data, name="a.jsonl"):
    return write(folder, {name: data}) / name


def ids(path, **options):
    return [each.id for each in read_logs([path], LogOptions(**options)).conversations()]


def test_ids_are_unique_and_stay_as_a_log_grows(tmp_path):
    other = ROW | {"messages": CHAT[:2]}
    rows = [ROW, other, other | {"day": 2}, *[{"messages": CHAT}] * 2, other, ROW | {"id": 7.0}]
    grown = ids(saved(tmp_path, lines(rows)))
    assert (grown[0], grown[-1], len(set(grown))) == ("chat-1", "7", 6)
    for count in range(1, len(rows)):
        so_far = ids(saved(tmp_path, lines(rows[:count])))
        assert so_far == grown[: len(so_far)]


def test_bad_lines_are_named_and_cost_only_themselves(tmp_path):
    good, other = lines([ROW]), lines([ROW | {"id": 2}])
    cut = good[: good.index("🚲".encode()) + 2]
    deep = b'{"messages": ' + b"[" * 200 + b"]" * 200 + b"}\n"
    data = cut[30:] + b"\n" + good + b"7\n" + b'{"level": "info"}\n' + deep + other + cut
    logs = read_logs([saved(tmp_path, data, "app.log")])
    assert [each.first_user_text for each in logs.conversations()] == [written.ASK] * 2
    assert [skip.place.line for skip in logs.skipped] == [1, 3, 4, 5, 7]
    assert "100 levels" in logs.skipped[3].reason
    assert "cut off" in logs.skipped[4].reason


def test_a_cut_array_gives_the_items_before_the_cut(tmp_path):
    logs = read_logs([saved(tmp_path, document([ROW, ROW])[:-40], "a.json")])
    assert len(list(logs.conversations())) == 1
    assert "Nothing after it was read" in logs.skipped[0].reason


def test_a_folder_names_what_it_cannot_read_and_leaves_what_is_no_log(tmp_path):
    beside = dict.fromkeys(["a.jsonl.labels.jsonl", ".git/x.jsonl", ".DS_Store"], lines([ROW]))
    write(tmp_path, beside | {"day/a.jsonl": lines([ROW]), "b.png": b"\x89PNG\0\xff\x81", "c": b""})
    logs = read_logs([tmp_path, tmp_path / "day" / "a.jsonl"])
    assert [each.id for each in logs.conversations()] == ["chat-1"]
    assert [skip.place.file.name for skip in logs.skipped] == ["b.png", "c"]


def test_a_file_that_is_no_log_is_one_skip(tmp_path):
    logs = read_logs([write(tmp_path, {"a.jsonl": lines([ROW]), "NOTES": b"Notes\none\ntwo\n"})])
    [skip, _] = logs
    assert skip.reason.endswith("None of its 2 rows can be read, so the file is skipped")


def test_the_first_conversation_comes_before_the_rest_is_read(tmp_path):
    logs = read_logs([saved(tmp_path, lines([ROW] * 9) + b"{")])
    assert (next(logs.conversations()).id, logs.skipped) == ("chat-1", [])


def test_of_two_columns_of_messages_one_must_be_named(tmp_path):
    path = saved(tmp_path, lines([{"n": 4, "chosen": CHAT, "rejected": CHAT[:2]}]))
    with pytest.raises(InputError, match=r"\(chosen, rejected\). Name one with --messages"):
        ids(path)
    assert ids(path, messages="chosen", columns={"id": "n"}) == ["4"]
    with pytest.raises(InputError, match=r'no column "grade".*Name it with --score'):
        ids(path, messages="chosen", columns={"score": "grade"})


def aliases():
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["l0: &l0 []", *levels]).encode()


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.jsonl.gz", lambda: gzip.compress(b"\n" * 2**20) * 500, "500 times its size"),
        ("a.yaml", aliases, "aliases that unpack to more than the limit"),
        ("a.yaml", lambda: b"&a [*a]", "aliases that unpack to more than the limit"),
        ("a.yaml", lambda: b"[" * 100_000, "nest"),
        ("a.yaml", lambda: b"- !!python/name:os.getcwd ''", "not valid YAML"),
        ("a.eval", lambda: written.zstandard_zip([("header.json", b"{}")], 2**31), "500 times"),
        ("a.eval", lambda: written.zstandard_zip([("header.json", b" " * 2**20)], 9), "checksum"),
        (
            "a.jsonl",
            lambda: lines([{"messages": [said("user", "x" * MAX_ROW_BYTES)]}]),
            "limit of 32 MB",
        ),
    ],
)
def test_limits_hold_after_unpacking(tmp_path, name, make, cause):
    with pytest.raises(InputError, match=cause):
        ids(saved(tmp_path, make(), name))


CASES = [{"id": "007", "input": "no", "expected_output": "12:30"}]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.yaml", b"- id: 007\n  input: no\n  expected_output: 12:30\n"),
        ("a.yml", b"base: &b {input: no}\ncases:\n- {<<: *b, id: 007, expected_output: '12:30'}"),
        ("a.csv.gz", gzip.compress(written.table(CASES))),
        ("a.json.gz", gzip.compress(document({"cases": CASES}))),
        ("a.parquet", columnar(CASES)),
    ],
    ids=range(5),
)
def test_a_data_set_may_be_yaml_gzip_or_parquet(tmp_path, name, data):
    found = load_cases(saved(tmp_path, data, name), DataConfig(), needs_reference=True)
    assert found == [Case("007", "no", "12:30")]


@pytest.mark.parametrize("name", ["datadog", "langfuse-blob", "promptfoo", "table"])
def test_logs_are_results_too(tmp_path, name):
    paths = [write(tmp_path, LOGS[name][0]) / file for file in LOGS[name][0]]
    [result] = read_results(paths, LogOptions(), exact).results
    assert (result.case.id, result.output, result.score.value) == ("chat-1", written.BYE, 0.5)


@pytest.mark.parametrize("write_as", [lines, written.table])
def test_a_census_and_a_review_give_rows_without_ids_the_same_ones(tmp_path, write_as):
    asked = ["q", "q", json.dumps([said("user", "q")]), {"topic": "q"}, 0]
    rows = [{"input": each, "expected": " a", "output": "a"} for each in asked]
    path = saved(tmp_path, write_as(rows), "results.txt")
    assert [each.case.id for each in read_results([path], LogOptions(), exact).results] == ids(path)
