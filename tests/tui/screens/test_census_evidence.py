"""Every count that a census shows has its descriptions, also in a census.json on its own."""

import json

import pytest

from llmobs_tui.engine.core.buckets import Edit
from llmobs_tui.engine.core.notes import Request
from llmobs_tui.engine.reports.audit.check import audit_run
from llmobs_tui.engine.reports.census import bucket_rows
from llmobs_tui.engine.reports.document import Document
from llmobs_tui.engine.reports.markdown import as_markdown
from llmobs_tui.engine.reports.opening import open_run
from llmobs_tui.engine.reports.summary import failures_section
from llmobs_tui.engine.store.published import census_document
from tests.engine.models.rig import staged
from tests.engine.review.census.scene import CASES, members, take
from tests.fakes.model_server import Refusal
from tests.support import cli
from tests.tui.screens.user import LARGE, SMALL, run_app, use


def describe(asked):
    return f"wanted {asked.block('datapoint_reference')}"


def lone_census(folder, *censuses):
    """Each census is the failing cases and the most to describe."""
    with staged(folder, CASES, describer=describe) as (_, rig):
        for iteration, (failing, most) in enumerate(censuses):
            take(rig, failing, iteration, max_described=most)
        return saved(folder, rig)


def saved(folder, rig):
    path = folder / "census.json"
    path.write_text(json.dumps(census_document(rig.journal.view, excerpts=True)))
    return path


def reported(view):
    """Each row of the report's table, without its first cell."""
    rows = as_markdown(Document([failures_section(view)])).partition("<details>")[0].splitlines()
    return [row.split(" | ", 1)[1].strip(" |") for row in rows if row.startswith("| ")][1:]


@pytest.fixture
def all_fixed(tmp_path):
    return lone_census(tmp_path, (range(6), 200), ([0, 2], 200), ([], 200))


def test_each_census_in_the_history_keeps_its_descriptions(all_fixed):
    history = json.loads(all_fixed.read_text())["history"]
    assert [len(each["descriptions"]) for each in history] == [6, 2, 0]
    assert [[b["count"] for b in each["buckets"]] for each in history] == [[3, 3], [2], []]
    view = open_run(all_fixed)
    assert [sorted(each.descriptions) for each in view.censuses()[1:]] == [["c0", "c2"], []]
    assert not audit_run(all_fixed).findings


@pytest.mark.parametrize(
    "tamper",
    [
        lambda entry: entry["counts"].update({"wanted-a": 9}),
        lambda entry: entry["counts"].update({"made-up": 1}),
        lambda entry: entry["descriptions"].pop(),
        lambda entry: entry["buckets"][0].update({"count": 2}),
        lambda entry: entry.update({"described": 5}),
        lambda entry: [entry.pop(key) for key in ("descriptions", "buckets")],
    ],
)
def test_audit_holds_each_earlier_count_to_its_descriptions(all_fixed, tamper):
    document = json.loads(all_fixed.read_text())
    tamper(document["history"][0])
    all_fixed.write_text(json.dumps(document))
    assert "iteration 0" in audit_run(all_fixed).errors[0].message


def test_audit_holds_the_models_own_buckets_and_a_bare_history_to_what_it_can(all_fixed):
    document = json.loads(all_fixed.read_text())
    document["original_buckets"][0]["count"] = 99
    for entry in document["history"]:
        del entry["descriptions"], entry["buckets"]
    document["history"][0]["counts"]["wanted-a"] = 500
    all_fixed.write_text(json.dumps(document))
    errors = [each.message for each in audit_run(all_fixed).errors]
    assert len(errors) == 2 and "count of 99" in str(errors) and "add up to 503" in str(errors)


def test_buckets_that_were_grouped_again_are_not_set_beside_the_earlier_ones(tmp_path):
    with staged(tmp_path, CASES, describer=describe) as (_, rig):
        take(rig, range(6))
        taker = take(rig, range(5), 1)
        rig.journal.view.inbox.add(Edit(action="merge", bucket="wanted-a", into="wanted-b"))
        rig.run(taker.handle(Request(action="regroup")))
        take(rig, range(3), 2)
        path = saved(tmp_path, rig)
    for view in (rig.journal.view, open_run(path)):
        assert [row.steps for row in bucket_rows(view.censuses())] == [("3", "2"), ("2", "1")]
        assert reported(view) == ["3 | 2", "2 | 1"]
    assert not audit_run(path).findings


@pytest.mark.parametrize("role", ["describer", "synthesizer"])
def test_a_bucket_is_not_emptied_by_a_model_that_is_down(tmp_path, role):
    async def steps(user):
        await user.sees("3/6→?")
        await user.click("wanted-a")
        await user.sees("It had 3 at baseline", "0 of 6 failures", without=["None left"])

    with staged(tmp_path, CASES, describer=describe) as (server, rig):
        take(rig, range(6))
        server.answers[role] = lambda _: Refusal(401)
        take(rig, range(6), 1, changed=range(6))
        path = saved(tmp_path, rig)
    assert reported(open_run(path))[:2] == ["3 | not known"] * 2
    use(run_app(open_run(path)), steps, LARGE)


def test_a_fixed_bucket_opens_on_the_descriptions_that_it_had(all_fixed, looks):
    async def steps(user):
        await looks(user, "fixed", "3→0", "c5", "None left. It had 3 at baseline", "no case fails")
        await user.press("enter", "enter")
        await user.sees("question 1", "wrong 1")

    use(run_app(open_run(all_fixed)), steps, SMALL)
    assert "3→2→0  wanted-a" in cli("audit", all_fixed, "--check", cwd=all_fixed.parent).stdout


def test_a_count_from_a_sample_never_stands_bare_beside_another(tmp_path):
    path = lone_census(tmp_path, (range(10), 4), (range(0, 10, 2), 200))
    sampled = json.loads(path.read_text())["history"][0]["counts"]["wanted-a"]

    async def steps(user):
        await user.sees(f"{sampled}/4→5/5")

    use(run_app(open_run(path)), steps, LARGE)


def test_only_the_apps_failures_are_aimed_at_until_a_person_says_otherwise(tmp_path):
    def blame(asked):
        is_users = asked.block("datapoint_reference") == "b" or "0" in asked.block(
            "datapoint_input"
        )
        return {"description": describe(asked), "cause": "User" if is_users else "app"}

    with staged(tmp_path, CASES, describer=blame) as (_, rig):
        take(rig, range(4))
        view = rig.journal.view
        causes = [each["cause"] for each in census_document(view, excerpts=False)["descriptions"]]
        assert causes == ["user", "user", "app", "user"]
        assert view.census().not_the_apps == {"c0", "c1", "c3"}
        assert [each.tag for each in view.census().targets] == ["wanted-a"]
        view.inbox.add(Edit(action="apps_fault", bucket="wanted-b"))
        assert view.census().not_the_apps == {"c0"}
        assert {each.tag for each in view.census().targets} == members(rig).keys()
