import tomllib

import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.jobs.form import Form, save_config
from llmobs_tui.engine.jobs.suggest import scan_folder

SAVED = """\
# Ask the team before changing this.
goal = "Route."  # agreed in May
evaluators = "1 if equal."
files_to_optimize = ["rules.txt"]
local_dataset_path = "cases.csv"
app = { callable = "router:route" }
model = { name = "small" }
"""
EDIT = "\n[gate]  # new\nmin_score = 0.9\n"


@pytest.fixture
def form(tmp_path):
    (tmp_path / "experiment.toml").write_text(SAVED)
    return Form.of(tmp_path, scan_folder(tmp_path), searches=True)


def test_edits_made_while_the_form_is_open_are_kept_with_their_comments(form):
    form.path.write_text(SAVED.replace("equal", "the same") + EDIT)
    text = form.config_text(
        form.saved_answers | {"goal": "Sort.", "iterations": "2", "max_usd": "3"}
    )
    assert all(comment in text for comment in ("# Ask the team", "# agreed in May", "# new"))
    assert tomllib.loads(text) == tomllib.loads(SAVED + EDIT) | {
        "goal": "Sort.",
        "evaluators": "1 if the same.",
        "max_iterations": 2,
        "budget": {"max_usd": 3.0},
    }


def test_an_edit_made_after_the_plan_is_not_overwritten(form):
    form.path.write_text(SAVED + EDIT)
    with pytest.raises(InputError, match="has changed"):
        save_config(form.path, "goal = 'x'", SAVED.encode())
    assert form.path.read_text() == SAVED + EDIT
