import re

import pytest

from llmobs_tui.engine import api
from tests.projects import router_project
from tests.support import REPOSITORY

MANUAL = (REPOSITORY / "docs" / "audit.md").read_text()


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(router_project(tmp_path, budget={"max_calls": 200}))
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], {})
    assert api.read_run()["final_result"]["stop_reason"] == "finished early, on request"


def test_the_manual_lists_the_whole_api():
    assert [name for name in api.__all__ if name not in MANUAL] == []


def test_bad_input_raises(tmp_path):
    with pytest.raises(api.InputError, match=r"experiment\.toml"):
        api.run_experiment(tmp_path / "experiment.toml")
