import json

from llmobs_tui.engine.core.buckets import Edit
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.store.published import LONGEST_EXCERPT, census_document
from llmobs_tui.engine.store.view import RunView
from tests.engine.models.rig import staged
from tests.engine.review.census.scene import CASES, take, taker_of


def document(rig, excerpts=True):
    """As another process would write it."""
    view = RunView.load(rig.journal.view.folder)
    return json.loads(json.dumps(census_document(view, excerpts=excerpts), allow_nan=False))


def test_a_run_without_a_census_has_no_document(tmp_path):
    with staged(tmp_path) as (_, rig):
        assert document(rig) == {}


def test_it_has_upstreams_keys_and_every_member(tmp_path):
    with staged(tmp_path, CASES) as (_, rig):
        take(rig, range(10), max_described=8)
    census = document(rig, excerpts=False)
    assert (census["failing_total"], census["described"]) == (10, 8)
    assert (census["coverage"], census["finished"]) == ("8 of 10 inspected", True)
    assert (census["direction"], census["pass_at"]) == ("maximize", 1)
    in_buckets = [case for bucket in census["buckets"] for case in bucket["members"]]
    assert sorted(in_buckets) == [each["id"] for each in census["descriptions"]]
    for bucket in census["buckets"]:
        assert bucket["count"] == len(bucket["members"])
        assert bucket["definition"] and set(bucket["examples"]) <= set(bucket["members"])
    for each in census["descriptions"]:
        assert (each["score"], each["description"][:10]) == (0, "Gave wrong")
    assert "question" not in json.dumps(census)


def test_edits_history_and_the_models_original_are_all_readable(tmp_path):
    with staged(tmp_path, CASES) as (_, rig):
        take(rig, range(4))
        rig.journal.view.inbox.add(Edit(action="rename", bucket="wanted-b", tag="mine"))
        take(rig, [1, 3, 5], iteration=1)
    census = document(rig)
    assert [(b["key"], b["tag"]) for b in census["buckets"]] == [("wanted-b", "mine")]
    assert [b["tag"] for b in census["emptied_buckets"]] == ["wanted-a"]
    assert [b["tag"] for b in census["original_buckets"]] == ["wanted-b", "wanted-a"]
    assert census["edits"][0]["time"].endswith("Z")
    assert [each["counts"] for each in census["history"]] == [
        {"wanted-a": 2, "wanted-b": 2},
        {"wanted-a": 0, "wanted-b": 3},
    ]
    outputs = [each["excerpt"]["output"] for each in census["descriptions"]]
    assert outputs == ["wrong 1", "wrong 3", "wrong 5"]


def test_an_excerpt_is_bounded_and_says_what_was_cut(tmp_path):
    with staged(tmp_path, [Case("a", {"short": 1}, "b")]) as (_, rig):
        rig.run(taker_of(rig).take(0, rig.evaluate({"a": (["long"] * 10_000, 0)}), 0))
    excerpt = document(rig)["descriptions"][0]["excerpt"]
    assert (excerpt["input"], excerpt["cut"]) == ({"short": 1}, ["output"])
    assert len(excerpt["output"]) == LONGEST_EXCERPT
