"""People's labels on a run's outputs, and what the census makes of them."""

import json

import pytest

from llmobs_tui.engine.core.buckets import Bucket, Census, Description, LabelUsed
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.messages import tool_call, tool_result
from llmobs_tui.engine.core.notes import Request
from llmobs_tui.engine.reports.audit.log import _check_census
from llmobs_tui.engine.review.labels import Labeller, OutputLabels
from llmobs_tui.engine.store.view import RunView
from tests.engine.models.rig import staged
from tests.engine.review.census.scene import CASES, members, take, taker_of
from tests.support import add_version_1_review

USE_LABELS = Request(action="use_labels")


def label(rig, case, grade, observation="", evaluation=0):
    labels = OutputLabels(rig.journal.view)
    name = labels.id_of(rig.state.evaluations[evaluation].passes[0], case)
    Labeller(labels.file, "ana").give(Label(name, grade, observation))


def test_a_label_beats_a_score_and_only_what_has_no_observation_is_described(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        taker = take(rig, [0, 1, 2])
        scores = rig.state.evaluations[0].passes[0].scores()
        label(rig, "c0", "pass")
        label(rig, "c1", "fail", "Too rude; wanted manners.")
        label(rig, "c4", "fail")
        rig.run(taker.handle(USE_LABELS))
    assert members(rig) == {"wanted-a": ["c2", "c4"], "wanted-manners": ["c1"], "wanted-b": []}
    census = rig.journal.view.census()
    assert (census.descriptions["c1"].author, census.coverage) == ("ana", "3 of 3 inspected")
    *_, last = asked = server.asked("describer")
    assert len(asked) == 4
    assert last.block("datapoint_justification") == "A person read this and found it wrong."
    assert rig.state.evaluations[0].passes[0].scores() == scores
    assert RunView.load(rig.journal.view.folder).censuses() == [census]


def test_the_audit_holds_the_census_to_the_labels_that_it_recorded(tmp_path):
    with staged(tmp_path, CASES) as (_, rig):
        taker = take(rig, [0, 1])
        label(rig, "c0", "pass")
        label(rig, "c4", "fail")
        rig.run(taker.handle(USE_LABELS))
    [census] = rig.state.censuses
    assert list(_check_census(rig.state, census)) == []
    census.opened = census.opened.replace(labels={})
    found = " ".join(each.message for each in _check_census(rig.state, census))
    assert "leaves out failing cases: c0" in found and "did not fail: c4" in found


def test_a_withdrawn_label_brings_the_models_description_back_with_no_call(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        taker = take(rig, [0, 1])
        before = rig.journal.view.census().descriptions
        for grade, observation in [("fail", "Rude."), ("fail", "Very rude."), (None, "")]:
            label(rig, "c0", grade, observation)
            rig.run(taker.handle(USE_LABELS))
            now = rig.journal.view.census().descriptions["c0"]
            assert now.text == (observation or before["c0"].text)
    assert len(server.asked("describer")) == 2


def test_a_label_follows_its_output_and_lapses_with_it(tmp_path):
    with staged(tmp_path, CASES) as (_, rig):
        take(rig, [0, 1])
        label(rig, "c0", "pass")
        label(rig, "c1", "pass")
        take(rig, [0, 1], iteration=1, changed=[1])
    assert members(rig) == {"wanted-b": ["c1"], "wanted-a": []}
    labels, passes = (
        OutputLabels(rig.journal.view),
        [e.passes[0] for e in rig.state.evaluations.values()],
    )
    assert [labels.failing(each) for each in passes] == [set(), {"c1"}]
    assert labels.label_of(passes[1], "c0").author == "ana"
    assert labels.label_of(passes[1], "c1") is None


def test_other_tool_calls_are_another_output_but_other_ids_and_results_are_not(tmp_path):
    def trace(call_id, order, result):
        asks = {"role": "assistant", "tool_calls": [tool_call(call_id, "cancel", {"id": order})]}
        return [asks, tool_result(call_id, result)]

    with staged(tmp_path, CASES) as (_, rig):
        traces = [trace("a", 7, "at 9:00"), trace("b", 7, "at 9:05"), trace("a", 8, "at 9:00")]
        passes = [rig.evaluate({"c0": ("Done.", 1)}, trace=each).passes[0] for each in traces]
    first, same, other = (OutputLabels(rig.journal.view).id_of(each, "c0") for each in passes)
    assert first == same != other


@pytest.mark.parametrize(("agrees", "failing"), [(True, {"c0"}), (False, {"c1"})])
def test_a_review_of_the_judge_is_a_label_until_a_label_replaces_it(tmp_path, agrees, failing):
    with staged(tmp_path, CASES) as (_, rig):
        take(rig, [0])
        for case, score in [("c0", 0), ("c1", 1)]:
            add_version_1_review(
                rig.journal.view.inbox, case=case, evaluation=0, rep=0, score=score, agrees=agrees
            )
        rig.run(taker_of(rig).take(0, rig.state.evaluations[0], 0))
        assert set(rig.journal.view.census().descriptions) == failing
        label(rig, *failing, "pass")
    assert OutputLabels(rig.journal.view).failing(rig.state.evaluations[0].passes[0]) == set()


def test_observations_take_no_place_in_the_sample_and_a_bad_line_is_named(tmp_path):
    with staged(tmp_path, CASES) as (_, rig):
        taker = take(rig, range(5), max_described=2)
        label(rig, "c9", "fail", "Rude.")
        with (rig.journal.view.path / "labels.jsonl").open("a") as file:
            print(json.dumps({"id": "c1", "label": "meh"}), file=file)
        rig.run(taker.handle(USE_LABELS))
    assert rig.journal.view.census().coverage == "3 of 6 inspected"
    assert "line 2" in rig.state.warnings[0]


def test_a_partial_census_says_how_many_of_its_failures_were_picked(tmp_path):
    with staged(tmp_path, CASES) as (_, rig):
        taker = take(rig, [0, 1, 2, 3], max_described=1)
        labels = OutputLabels(rig.journal.view)
        case = next(iter({"c0", "c1"} - rig.state.censuses[-1].descriptions.keys()))
        name = labels.id_of(rig.state.evaluations[0].passes[0], case)
        Labeller(labels.file, "ana").give(
            Label(name, "fail", "Rude; wanted manners.", random=False)
        )
        rig.run(taker.handle(USE_LABELS))
    assert rig.state.notices["picked"].message.startswith("1 of the 2 inspected failures were")


def test_picked_failures_do_not_put_their_bucket_on_top():
    picked, drawn = [f"p{n}" for n in range(8)], [f"d{n}" for n in range(4)]
    census = Census(
        iteration=0,
        failing_total=108,
        described=12,
        descriptions={
            case: Description(id=case, text="", author="", is_observation=case in picked)
            for case in picked + drawn
        },
        buckets=[],
        labels={case: LabelUsed(label="fail", random=False) for case in picked},
    )
    rare, common = (Bucket(key="", tag="", members=each) for each in (picked, drawn))
    assert census.weight(common) / census.weight(rare) == 100 / 8
