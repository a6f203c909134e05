"""Grouping on the review screen, through the keyboard."""

import threading

import pytest

from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.jobs import grouping
from llmobs_tui.engine.models.local.files import DownloadFailed
from tests.engine.review.logs import order_of, read_review, rows_of, write_log
from tests.fakes.model_server import ModelServer, group_by_wanted
from tests.tui.screens.test_key_order import burst
from tests.tui.screens.test_review import given, reviewing
from tests.tui.screens.user import LARGE, SMALL

ORDER = order_of(30)
LIED, RUDE = "Lied; wanted truth.", "Rude; wanted manners."


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_log(tmp_path, 30)


@pytest.fixture
def server(tmp_path):
    with ModelServer() as server:
        (tmp_path / "experiment.toml").write_text(server.toml())
        yield server


async def group(user):
    await user.press("B")
    await user.sees("Group the failures?", "about 1 call", "Cost: unknown")
    await user.press("y")


def failed(log, *observations):
    review = read_review(log)
    for case, observation in zip(ORDER, observations, strict=False):
        review.labeller.give(Label(case, "fail", observation, 4))
    return review


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])
def test_buckets_are_shown_with_what_waits(log, server, looks, size):
    async def steps(user):
        await group(user)
        await user.sees("2 buckets")
        burst(user.app, "fSlow.\rv")
        await looks(user, "buckets", "2 wanted-truth", "1 wanted-manners", "1 to group")

    reviewing(failed(log, LIED, RUDE, LIED), steps, size)


def test_labelling_goes_on_while_a_model_groups(log, server):
    review, may_answer, answer = failed(log, LIED), threading.Event(), group_by_wanted
    server.answers["synthesizer"] = lambda asked: may_answer.wait(60) and answer(asked)

    async def steps(user):
        await group(user)
        await user.sees("Grouping with")
        burst(user.app, "ppB")
        await user.sees("3 of 30", "are being grouped")
        may_answer.set()
        await user.sees("1 bucket", without=["Grouping with"])

    reviewing(review, steps)
    assert given(review)[1:] == [(case, "pass", True) for case in ORDER[1:3]]


def test_stored_buckets_filter_the_list_become_cases_and_open_as_a_census(log, server, tmp_path):
    grouping.Grouping(failed(log, LIED, RUDE, LIED, LIED), tmp_path).group()
    review = read_review(log)

    async def steps(user):
        await user.sees("3 wanted-truth")
        burst(user.app, "v\rp")
        await user.sees("Only the bucket wanted-truth: 3", "2 wanted-truth")
        burst(user.app, "vw")
        await user.sees("Wrote 2 cases")
        burst(user.app, "J")
        await user.sees("Wrote", 'The failure is "wanted-truth"')
        burst(user.app, "\x1bC")
        await user.sees("labels of log.jsonl", "rename")
        burst(user.app, "rlies\r")
        await user.sees("lies")
        burst(user.app, "\x1b")
        await user.sees("4 of 30 reviewed", "2 lies")

    reviewing(review, steps, LARGE)
    assert {row["id"] for row in rows_of(review.cases_path)} == set(ORDER[2:4])
    for_judge = rows_of(tmp_path / "wanted-truth.rubric.md.labels.jsonl")
    assert {row["id"] for row in for_judge if row["label"] == "fail"} == set(ORDER[2:4])
    assert len(server.requests) == 1


def test_the_screen_says_when_no_new_bucket_turns_up(log, server):
    async def steps(user):
        await group(user)
        await user.sees("none new in the last 15 failures")
        burst(user.app, f"f{RUDE}\r")
        await user.sees("1 to group", without=["none new"])
        burst(user.app, "Bv")
        await user.sees("New kinds of failure are still turning up")

    reviewing(failed(log, *[LIED] * 16), steps)


def test_a_download_is_asked_for_and_its_failure_costs_nothing(log, tmp_path, monkeypatch):
    fetched = []

    def fetch(model, progress):
        fetched.append(model.name)
        raise DownloadFailed("There is no network.")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(grouping, "fetch", fetch)

    async def steps(user):
        burst(user.app, "B")
        await user.sees("nothing to group yet")
        burst(user.app, "fSlow.\rB")
        await user.sees("Download the embedded model?", "all-MiniLM")
        burst(user.app, "np")
        await user.sees("2 of 30")
        assert fetched == []
        burst(user.app, "By")
        await user.sees("were not grouped", "network", without=["Grouping with"])

    reviewing(read_review(log), steps)
    assert len(fetched) == 1
    assert not (tmp_path / ".auto_experiment").exists()
