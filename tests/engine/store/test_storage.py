import json

import pytest

from llmobs_tui.engine.core.buckets import Bucket, Edit, apply_edits, in_force
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.http import requested_wait
from llmobs_tui.engine.core.redaction import looks_secret, protect
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.view import RunView
from tests.support import empty_run, git, make_repository


def test_a_watcher_sees_whole_lines_only_and_a_driver_fixes_the_tail(tmp_path):
    folder = empty_run(tmp_path)
    watcher = RunView.load(folder)
    with folder.events.open("a") as log:
        log.write('{"type":"notice","key":"half')
    assert watcher.refresh() == 0
    with Journal.open(folder) as journal:
        journal.notice("whole", "All here.")
        assert watcher.is_live
    assert (watcher.refresh(), watcher.state.warnings, watcher.is_live) == (1, ["All here."], False)


def test_a_key_reaches_neither_the_log_nor_the_state(tmp_path):
    protect('sk-"quoted"-secret')
    with Journal.open(folder := empty_run(tmp_path)) as journal:
        journal.notice("echo", 'Bad key sk-"quoted"-secret.')
    assert journal.state.warnings == ["Bad key [redacted]."]
    assert "secret" not in folder.events.read_text()


@pytest.mark.parametrize("name", ["OPENAI_API_KEY", "api-key", "HF_TOKEN", "Authorization"])
def test_names_of_keys(name):
    assert looks_secret(name)


@pytest.mark.parametrize("name", ["TOKENIZERS_PARALLELISM", "KEY_FILE", "KEYBOARD", "x-team"])
def test_names_of_other_things(name):
    assert not looks_secret(name)


def test_a_newer_or_damaged_log_is_refused_by_name(tmp_path):
    folder = empty_run(tmp_path)
    created = json.loads(folder.events.read_text())
    folder.events.write_text(json.dumps(created | {"format_version": 99}) + "\n")
    with pytest.raises(InputError, match="format version 99"):
        RunView.load(folder)
    folder.events.write_text(json.dumps(created) + "\nnonsense\n")
    with pytest.raises(InputError, match="damaged at byte"):
        RunView.load(folder)


def test_git_ignores_a_run_also_beside_upstreams_committed_files(tmp_path):
    make_repository(tmp_path, {".auto_experiment/.gitignore": "cache/\n"})
    empty_run(tmp_path)
    assert git(tmp_path, "status", "--porcelain") == ""


def test_a_run_is_found_by_id_folder_or_age(tmp_path):
    folder = empty_run(tmp_path)
    for name in (None, folder.path.name, folder.path):
        assert find_run(name, tmp_path) == folder
    with pytest.raises(InputError, match=folder.path.name):
        find_run("other", tmp_path)


def test_edits_move_members_and_undo_brings_them_back():
    buckets = [
        Bucket(key="a", tag="a", members=["1", "2"]),
        Bucket(key="b", tag="b", members=["3"]),
    ]
    edits = [
        Edit(number=1, action="merge", bucket="b", into="a"),
        Edit(number=2, action="split", bucket="a", cases=["1"], tag="c"),
        Edit(number=3, action="rename", bucket="a", tag="z"),
    ]

    def shown():
        return {each.tag: each.members for each in apply_edits(buckets, in_force(edits))}

    assert shown() == {"z": ["2", "3"], "c": ["1"]}
    edits.append(Edit(number=4, action="undo", undoes=1))
    assert shown() == {"z": ["2"], "b": ["3"], "c": ["1"]}


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "2", "x-ratelimit-reset": "9"}, 2),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"retry-after": "soon", "x-ratelimit-reset": "9"}, 9),
        ({"retry-after": "nan"}, None),
    ],
)
def test_the_wait_that_a_server_asks_for(headers, seconds):
    assert requested_wait(headers) == seconds
