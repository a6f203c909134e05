"""Runs that the upstream skill wrote, in which much is missing."""

import pytest

from llmobs_tui.engine.importers.opening import open_run
from tests.engine.audit import samples
from tests.tui.screens.user import LARGE, run_app, use


@pytest.mark.parametrize("sample", [samples.first_draft, samples.pr_84, samples.newest])
def test_every_page_opens_and_nothing_is_written(tmp_path, sample):
    path = samples.write(tmp_path, sample())
    before = sorted(tmp_path.rglob("*"))

    async def steps(user):
        await user.sees("Census", "kept", without=["resume"])
        await user.press("enter", "enter", "escape", "2", "g", "j")
        await user.sees("Iteration 1", "Kept")
        await user.press("3")
        await user.sees("Cases ·")
        await user.press("4")
        await user.sees("Setup")
        await user.press("5")
        await user.sees("0 errors")

    use(run_app(open_run(path)), steps, LARGE)
    assert sorted(tmp_path.rglob("*")) == before
