import json

import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.data.logs import LogOptions
from llmobs_tui.engine.data.logs.reading import FORMATS, read_logs, write_rows
from llmobs_tui.tui.cli.logs import import_logs
from tests.engine.data.logs.written import BYE, CHAT, ROW, lines, said, write
from tests.support import cli, cli_json

KEY = "sk-test-0123456789abcdef"


def test_import_writes_rows_names_skips_and_masks_keys(tmp_path):
    leaky = {"messages": [said("user", f"Use {KEY}")], "headers": {"Authorization": "Bearer other"}}
    write(tmp_path, {"a.jsonl": lines([ROW | {"grade": 1}, leaky]) + b'{"messages": [{"ro'})
    arguments = ("import", "a.jsonl", "-o", "out.jsonl", "--score", "grade")
    told = cli_json(*arguments, cwd=tmp_path, env={"OPENAI_API_KEY": KEY})

    assert (told["format"], told["conversations"]) == ("openai-messages", 2)
    assert [(skip["file"], skip["line"]) for skip in told["skipped"]] == [("a.jsonl", 3)]
    first, second = (tmp_path / "out.jsonl").read_text().splitlines()
    row = {"id": "chat-1", "input": CHAT[:-1], "trace": [], "output": BYE, "error": None}
    assert json.loads(first) == row | {"score": 1}
    assert KEY not in second
    assert "Bearer" not in second


@pytest.mark.parametrize("out", ["logs/a.jsonl", "link.jsonl", "logs/a.jsonl.labels.jsonl", "logs"])
def test_neither_a_log_nor_its_labels_are_written_over(tmp_path, out):
    write(tmp_path, {"logs/a.jsonl": lines([ROW])})
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "logs" / "a.jsonl")
    with pytest.raises(InputError, match="Name another file"):
        write_rows(read_logs([tmp_path / "logs"]), tmp_path / out)
    assert [each.read_bytes() for each in (tmp_path / "logs").iterdir()] == [lines([ROW])]


def test_an_import_that_fails_leaves_the_old_file(tmp_path):
    write(tmp_path, {"a.jsonl": lines([ROW]), "out.jsonl": b"old"})
    logs = read_logs([tmp_path / "a.jsonl"], LogOptions({"score": "grade"}))
    with pytest.raises(InputError, match='no column "grade"'):
        write_rows(logs, tmp_path / "out.jsonl")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.jsonl", "out.jsonl"]
    assert (tmp_path / "out.jsonl").read_text() == "old"


def test_the_help_names_every_format():
    assert all(each.title in import_logs.help for each in FORMATS)


def test_import_names_what_is_unread_once_and_masks_a_strangers_key(tmp_path):
    stranger = "AKIA" + "Q7" * 8
    odd = said(
        "user", [{"type": "text", "text": f"Use\n{stranger}"}, {"type": "hologram", "of": 1}]
    )
    rows = [ROW, {"id": "a", "messages": [odd, odd]}, {"messages": [said("narrator", "Hi")]}]
    write(tmp_path, {"a.jsonl": lines(rows)})
    done = cli("import", "a.jsonl", "-o", "out.jsonl", "--json", cwd=tmp_path)

    told = json.loads(done.stdout)
    assert told["unread"] == [
        {"what": 'part "hologram"', "count": 2, "first": "a.jsonl, line 2"},
        {"what": 'role "narrator"', "count": 1, "first": "a.jsonl, line 3"},
    ]
    assert told["skipped"][0]["reason"].endswith('not understood: role "narrator"')
    assert done.stderr.count("hologram") == 1
    written = (tmp_path / "out.jsonl").read_text()
    assert stranger not in written
    last = json.loads(written.splitlines()[-1])
    assert last["metadata"]["unread"] == [{"what": 'part "hologram"', "count": 2}]
    again = cli_json("import", "out.jsonl", "-o", "again.jsonl", cwd=tmp_path)
    assert (again["unread"][0]["count"], (tmp_path / "again.jsonl").read_text()) == (2, written)


def test_import_replaces_its_own_rows_and_no_other_data(tmp_path):
    write(tmp_path, {"a.jsonl": lines([ROW]), "cases.jsonl": lines([{"input": "q"}])})
    for _ in range(2):
        write_rows(read_logs([tmp_path / "a.jsonl"]), tmp_path / "out.jsonl")
    with pytest.raises(InputError, match="no earlier output"):
        write_rows(read_logs([tmp_path / "a.jsonl"]), tmp_path / "cases.jsonl")
