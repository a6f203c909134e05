"""The census from one version to the next: changed outputs, merges, marks and people's edits."""

import json

import pytest

from llmobs_tui.engine.core.buckets import Bucket, Edit, carried_over, saturation, with_definition
from llmobs_tui.engine.jobs.review_import import import_review
from llmobs_tui.engine.reports.opening import open_run
from llmobs_tui.engine.store.published import census_document
from tests.engine.models.rig import staged
from tests.engine.review.census.scene import CASES, members, take


def edit(rig, **fields):
    view = rig.journal.view
    return view.inbox.add(with_definition(Edit(**fields), view.census()))


def named(tag, numbers=(1,), **more):
    return {"buckets": [{"tag": tag, "members": list(numbers)} | more]}


def bucket(rig, key):
    return next(each for each in rig.journal.view.census().buckets if each.key == key)


def test_a_changed_output_is_described_again_and_leaves_its_bucket(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        take(rig, range(4))
        edit(rig, action="move", cases=["c0", "c2"], into="wanted-b")
        server.script("Too long; wanted less.", role="describer")
        take(rig, range(4), iteration=1, changed=[0])
    assert members(rig) == {"wanted-b": ["c1", "c3", "c2"], "wanted-less": ["c0"], "wanted-a": []}
    assert len(server.asked("describer")) == 5
    history = census_document(rig.journal.view, excerpts=False)["history"]
    assert [each["counts"]["wanted-b"] for each in history] == [4, 3]


def test_a_noisy_app_pays_once_for_an_output_and_never_past_the_cap(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        for iteration in range(4):
            take(rig, range(6), iteration, changed=range(6 * (iteration % 2)), max_described=4)
            assert rig.journal.view.census().coverage == "4 of 6 inspected"
    assert len(server.asked("describer")) == 8
    described = census_document(rig.journal.view, excerpts=True)["descriptions"]
    assert all(each["excerpt"]["output"] in each["description"] for each in described)


def test_edits_history_and_targets_follow_the_synthesizers_merge(tmp_path):
    with staged(tmp_path, CASES, created={"goal": "Route tickets."}) as (server, rig):
        take(rig, range(4))
        edit(rig, action="rename", bucket="wanted-a", tag="mine")
        server.script(
            named("wanted-b", merges=["mine", "nope"], definition="Both."), role="synthesizer"
        )
        take(rig, range(5), iteration=1)
    assert members(rig) == {"mine": ["c0", "c1", "c2", "c3", "c4"]}
    view = rig.journal.view
    assert [[(b.key, b.count) for b in each.buckets] for each in view.censuses()] == [
        [("wanted-b", 4)],
        [("wanted-b", 5)],
    ]
    assert (view.census().key_now("wanted-a"), bucket(rig, "wanted-b").definition) == (
        "wanted-b",
        "Both.",
    )
    asked = server.asked("synthesizer")[1]
    assert (
        asked.block("app_goal")
        == server.asked("describer")[0].block("app_goal")
        == "Route tickets."
    )
    assert "(2) mine: The case wanted a.\n  e.g. Gave wrong 0; wanted a." in asked.block("buckets")


def test_later_failures_join_what_a_person_split_off_which_is_never_merged_back(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        take(rig, range(4))
        split = edit(rig, action="split", bucket="wanted-a", cases=["c2"], tag="Twos")
        server.script(named("twos", merges=["wanted-a"]), role="synthesizer")
        take(rig, range(5), iteration=1)
    assert members(rig) == {"wanted-b": ["c1", "c3"], "Twos": ["c4", "c2"], "wanted-a": ["c0"]}
    assert (
        bucket(rig, split.new_key).definition
        == "Split from wanted-a. Failures like: Gave wrong 2; wanted a."
    )
    edit(rig, action="undo", undoes=split.number)
    assert members(rig)["wanted-a"] == ["c0", "c2"]


def test_a_bucket_that_is_not_the_apps_fault_is_no_target(tmp_path):
    def targets():
        return sorted(each.key for each in rig.journal.view.census().targets)

    with staged(tmp_path, CASES) as (server, rig):
        take(rig, range(2))
        server.script(named("outage", not_apps_fault=True, merges="wanted-a"), role="synthesizer")
        take(rig, range(3), iteration=1)
    assert (targets(), bucket(rig, "outage").not_apps_fault) == (
        ["wanted-a", "wanted-b"],
        "synthesizer",
    )
    edit(rig, action="apps_fault", bucket="outage")
    mark = edit(rig, action="not_apps_fault", bucket="wanted-a")
    assert targets() == ["outage", "wanted-b"]
    edit(rig, action="undo", undoes=mark.number)
    assert targets() == ["outage", "wanted-a", "wanted-b"]


def test_another_run_begins_with_the_names_definitions_and_marks(tmp_path):
    with staged(tmp_path, CASES) as (_, rig):
        take(rig, range(4))
        edit(rig, action="define", bucket="wanted-a", text="Mine.")
        edit(rig, action="merge", bucket="wanted-b", into="wanted-a")
        edit(rig, action="rename", bucket="wanted-a", tag="old data")
        edit(rig, action="not_apps_fault", bucket="wanted-a")
    created = {"buckets": carried_over([rig.journal.view.census()])}
    with staged(tmp_path, CASES, created=created) as (_, rig):
        take(rig, [5])
    assert members(rig) == {"old data": ["c5"]}
    assert bucket(rig, "wanted-a").definition == "Mine. Or: The case wanted b."
    assert rig.journal.view.census().targets == []


@pytest.mark.parametrize(
    ("order", "since_new"), [("", 0), ("abx", 0), ("axbcy", 3), ("axb?cy", 2), ("abuv", 0)]
)
def test_saturation_counts_the_failures_since_the_last_new_kind(order, since_new):
    buckets = [
        Bucket(key=key, tag=key, members=[*cases])
        for key, cases in {"1": "abc", "2": "xy", "assorted": "uv"}.items()
    ]
    assert saturation(buckets, order).since_new == since_new


def test_a_reviewers_marks_and_definitions_are_imported_past_a_merge(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        take(rig, range(4))
        sent = tmp_path / "census.json"
        sent.write_text(json.dumps(census_document(rig.journal.view, excerpts=True)))
        server.script(named("wanted-b", merges=["wanted-a"]), role="synthesizer")
        take(rig, range(5), iteration=1)
    inbox, own = open_run(sent).inbox, open_run(rig.journal.view.path)
    inbox.add(Edit(action="define", bucket="wanted-a", text="Old data."))
    inbox.add(Edit(action="not_apps_fault", bucket="wanted-b"))
    assert import_review(inbox.path, own).skipped == []
    assert [(b.definition, b.not_apps_fault) for b in own.census().buckets] == [
        ("Old data.", "person")
    ]
