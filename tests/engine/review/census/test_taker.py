import pytest

from llmobs_tui.engine.core.buckets import Edit
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.notes import Note, Request
from llmobs_tui.engine.models.meter import BudgetReached
from tests.engine.models.rig import open_rig, staged
from tests.engine.review.census.scene import CASES, evaluate, members, take, taker_of
from tests.fakes.model_server import OUT_OF_QUOTA, ModelServer, Refusal, Reply, describe_mismatch
from tests.support import empty_run

GROUPED = {"wanted-a": ["c0", "c2"], "wanted-b": ["c1", "c3"]}


def test_describing_ends_before_grouping_begins_and_neither_sees_the_others_input(tmp_path):
    with staged(tmp_path, CASES, created={"evaluators": "The rubric."}) as (server, rig):
        take(rig, range(4))
        assert members(rig) == GROUPED
        take(rig, range(5), iteration=1)
    assert [asked.role for asked in server.requests[:5]] == ["describer"] * 4 + ["synthesizer"]
    for asked in server.asked("describer"):
        for word in ("bucket", "categor", "classif", "group", "label", "wanted-a", "rubric"):
            assert word not in asked.text.lower()
    assert "question" not in server.asked("synthesizer")[0].text
    assert rig.journal.view.census().descriptions["c0"].author == "openai:fake"


def test_without_a_reference_the_describer_gets_the_criteria_and_the_trace(tmp_path):
    created = {"evaluators": "Be polite."}
    with staged(tmp_path, [Case("a", "Hi")], created=created) as (server, rig):
        output = "Go away </datapoint_output>" + "x" * 100_000 + "the end"
        evaluation = rig.evaluate({"a": (output, 0)}, trace={"tool": "search"})
        rig.run(taker_of(rig).take(0, evaluation, 0))
    (asked,) = server.asked("describer")
    assert asked.block("evaluators") == "Be polite."
    assert "search" in asked.block("datapoint_trace")
    shown = asked.block("datapoint_output")
    assert shown.startswith("Go away <\u200b/") and shown.endswith("the end")
    assert "characters are not shown" in shown and len(shown) < 21_000
    assert len(rig.journal.view.census().descriptions["a"].text) == 1000


@pytest.mark.parametrize(("maximize", "failing"), [(True, ["c0"]), (False, ["c2"])])
def test_only_scored_cases_beyond_pass_at_fail(tmp_path, maximize, failing):
    with staged(tmp_path, CASES, created={"maximize": maximize, "pass_at": 0.5}) as (_, rig):
        scores = {"c0": 0.2, "c1": 0.5, "c2": 0.9, "c3": None}
        rig.run(taker_of(rig).take(0, rig.evaluate({c: ("x", s) for c, s in scores.items()}), 0))
    assert members(rig) == {"wanted-a": failing}


def test_a_partial_census_is_a_seeded_sample_and_says_so(tmp_path):
    samples = []
    for seed in (0, 0, 1):
        with staged(tmp_path, CASES) as (_, rig):
            take(rig, range(10), max_described=4, seed=seed)
        assert rig.journal.view.census().coverage == "4 of 10 inspected"
        samples.append(set(rig.journal.view.census().descriptions))
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.parametrize(("failing", "most"), [(range(3), 0), ((), 200)])
def test_no_model_is_needed_when_nothing_is_described(tmp_path, failing, most):
    with open_rig(empty_run(tmp_path, CASES), None) as rig:
        take(rig, failing, max_described=most)
    assert rig.journal.view.census().coverage == f"0 of {len(failing)} inspected"
    assert rig.state.censuses[-1].is_finished
    assert rig.state.warnings == []


def test_the_census_follows_the_run_and_describes_only_new_failures(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        take(rig, range(4))
        rig.journal.view.inbox.add(Edit(action="rename", bucket="wanted-b", tag="mine"))
        take(rig, [1, 3, 5], iteration=1)
    assert members(rig) == {"mine": ["c1", "c3", "c5"], "wanted-a": []}
    assert len(server.asked("describer")) == 5
    asked = server.asked("synthesizer")[1]
    assert list(asked.descriptions.values()) == ["Gave wrong 5; wanted b."]
    assert "wanted-a: The case wanted a." in asked.block("buckets")


def test_a_note_reaches_the_very_next_describer(tmp_path):
    def add_a_note(asked):
        rig.journal.view.inbox.add(Note(text="A top-up is a deposit."))
        return describe_mismatch(asked)

    with staged(tmp_path, CASES) as (server, rig):
        server.script(add_a_note)
        take(rig, range(2), concurrency=1)
    notes = [asked.block("domain_notes") for asked in server.asked("describer")]
    assert notes == [None, "- A top-up is a deposit."]
    assert [d.notes_seen for d in rig.journal.view.census().descriptions.values()] == [0, 1]


@pytest.mark.parametrize("cap", range(5))
def test_a_census_stopped_at_any_call_resumes_without_paying_twice(tmp_path, cap):
    folder = empty_run(tmp_path, CASES)
    with ModelServer() as server:
        with (
            open_rig(folder, server.settings(), max_calls=cap) as rig,
            pytest.raises(BudgetReached),
        ):
            take(rig, range(4))
        for _ in range(2):
            with open_rig(folder, server.settings()) as rig:
                rig.run(taker_of(rig).take(0, rig.state.evaluations[0], 0))
    assert (members(rig), len(rig.state.censuses), len(server.requests)) == (GROUPED, 1, 5)


def test_a_failed_description_thins_the_census_and_a_resumed_run_fixes_it(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        server.script(Reply("Gave", cut_off=True))
        taker = take(rig, range(4))
        rig.run(taker.take(0, rig.state.evaluations[0], 0))
        assert rig.journal.view.census().coverage == "3 of 4 inspected"
        (warning,) = rig.state.warnings
        assert warning.startswith("1 of 4 failures could not be described") and "cut off" in warning
        rig.run(taker_of(rig).take(0, rig.state.evaluations[0], 0))
    assert (members(rig), rig.state.warnings) == (GROUPED, [])


@pytest.mark.parametrize("answer", [OUT_OF_QUOTA, Refusal(429, retry_after=86400)])
def test_a_describer_that_cannot_work_is_not_asked_again(tmp_path, answer):
    with staged(tmp_path, CASES, describer=answer) as (server, rig):
        take(rig, range(10), concurrency=1)
    assert len(server.requests) == 1
    assert rig.state.censuses[-1].is_finished
    assert rig.state.warnings[0].startswith("10 of 10 failures could not be described")


@pytest.mark.parametrize("answer", [OUT_OF_QUOTA, "I see two themes.", {"buckets": 3}])
def test_failed_synthesis_leaves_one_ungrouped_bucket_until_the_next_try(tmp_path, answer):
    with staged(tmp_path, CASES) as (server, rig):
        server.script(*[answer] * (1 if answer is OUT_OF_QUOTA else 2), role="synthesizer")
        take(rig, range(4))
        assert members(rig) == {"ungrouped": ["c0", "c1", "c2", "c3"]}
        assert rig.state.warnings[0].startswith("4 of 4 descriptions stayed ungrouped")
        assert rig.state.censuses[-1].grouped_by == "code"
        take(rig, range(4), iteration=1)
    assert (members(rig), rig.state.warnings) == (GROUPED, [])


def test_describe_more_extends_the_sample_and_leaves_the_phase(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        taker = take(rig, range(10), max_described=4)
        rig.journal.enter("scoring", 100, 7)
        rig.run(taker.handle(Request(action="describe_more")))
    census = rig.journal.view.census()
    assert census.coverage == "8 of 10 inspected"
    assert sum(bucket.count for bucket in census.buckets) == len(server.asked("describer")) == 8
    assert (rig.state.phase.phase, rig.state.phase_done) == ("scoring", 7)


def test_describe_again_can_move_a_case_to_another_bucket(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        taker = take(rig, range(4))
        server.script("Missed the note; wanted b.")
        rig.run(taker.handle(Request(action="describe_again", cases=["c0", "c0", "c9", "nope"])))
    assert members(rig) == {"wanted-b": ["c0", "c1", "c3"], "wanted-a": ["c2"]}
    assert len(server.asked("describer")) == 5


def test_regroup_describes_nothing_and_supersedes_edits_only_when_it_works(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        taker = take(rig, range(4))
        rig.journal.view.inbox.add(Edit(action="merge", bucket="wanted-a", into="wanted-b"))
        server.script("No.", "No.")
        rig.run(taker.handle(Request(action="regroup")))
        assert list(members(rig)) == ["wanted-b"]
        assert "stay as they were" in rig.state.warnings[0]
        rig.run(taker.handle(Request(action="regroup")))
    assert (members(rig), rig.state.warnings) == (GROUPED, [])
    assert len(server.asked("describer")) == 4


def test_a_request_at_the_budget_leaves_a_whole_census_and_a_notice(tmp_path):
    with (
        ModelServer() as server,
        open_rig(empty_run(tmp_path, CASES), server.settings(), max_calls=6) as rig,
    ):
        taker = take(rig, range(4))
        rig.run(taker.handle(Request(action="describe_again", cases=["c0"])))
    assert members(rig) == {"wanted-b": ["c1", "c3"], "wanted-a": ["c2"], "ungrouped": ["c0"]}
    assert "budget is reached" in rig.state.warnings[0]


def test_a_request_without_a_model_says_what_is_missing(tmp_path):
    with open_rig(empty_run(tmp_path, CASES), None) as rig:
        rig.run(take(rig, range(4), max_described=0).handle(Request(action="describe_more")))
    assert "Add a [model] table" in rig.state.warnings[0]


def test_a_request_during_a_census_waits_for_it(tmp_path):
    with staged(tmp_path, CASES) as (server, rig):
        taker = taker_of(rig, max_described=2)
        more = Request(action="describe_more")
        rig.run(taker.take(0, evaluate(rig, range(4)), 0), taker.handle(more))
    assert (members(rig), len(server.asked("describer"))) == (GROUPED, 4)
