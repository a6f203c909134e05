import re
import tomllib

import pytest

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.jobs.form import Form
from llmobs_tui.engine.jobs.suggest import scan_folder
from tests.projects import ROUTER
from tests.support import cli, cli_json, make_repository, write_files

CASES = "Text;Category\nHi;card\n"


def test_init_suggests_what_it_sees_and_guesses_nothing_required(tmp_path):
    files = {
        ".gitignore": ".env\n.venv\nnode_modules/\ndist/\n",
        ".env": "A=1\n",
        ".venv/bin/python": "",
        "node_modules/a/cases.csv": CASES,
        "dist/app.js": "",
        "package.json": '{"name": "app"}',
        "data/tickets.csv": CASES,
    }
    cli("init", cwd=make_repository(tmp_path, files))
    path = tmp_path / "experiment.toml"
    assert {key: value for key, value in tomllib.loads(path.read_text()).items() if value} == {
        "local_dataset_path": "data/tickets.csv",
        "env_file": ".env",
        "search": {"trials": 16},
        "data": {"input": "Text", "expected": "Category"},
        "app": {"python": ".venv/bin/python", "link": ["node_modules"]},
    }
    with pytest.raises(InputError, match="line 3: `goal` is blank"):
        load_experiment(path)


def test_init_and_the_form_find_the_same_and_it_is_enough_to_evaluate(tmp_path):
    files = {"router.py": ROUTER, "rules.txt": "Hi card", "tickets.csv": CASES}
    form = Form.of(make_repository(tmp_path, files), scan_folder(tmp_path), searches=False)
    assert "router:route" in cli("init", cwd=tmp_path).stderr
    config = load_experiment(tmp_path, searches=False).config
    assert (config.app.callable, config.data.input) == ("router:route", "Text")
    assert {"router:route", "tickets.csv", "Text", "Category"} <= {*form.saved_answers.values()}
    assert cli_json("eval", cwd=tmp_path)["variants"][0]["score"] == 1


def test_init_does_not_choose_among_data_files(tmp_path):
    write_files(tmp_path, {"a.csv": CASES, "b.csv": CASES})
    assert "a.csv, b.csv" in cli("init", cwd=tmp_path).stderr
    assert 'local_dataset_path = ""' in (tmp_path / "experiment.toml").read_text()


def test_init_never_overwrites(tmp_path):
    write_files(tmp_path, {"experiment.toml": "mine"})
    assert "already exists" in cli("init", cwd=tmp_path, expect=2).stderr
    assert (tmp_path / "experiment.toml").read_text() == "mine"


def test_the_examples_for_an_evaluation_are_valid_once_uncommented(tmp_path):
    said = cli("init", cwd=tmp_path).stderr
    text = (tmp_path / "experiment.toml").read_text()
    examples = re.sub(r"(?m)^# ", "", text[text.index("# [[metrics]]") :])
    settings = f'local_dataset_path = "a.csv"\n[app]\ncallable = "a:b"\n{examples}'
    write_files(tmp_path, {"a.csv": CASES, "experiment.toml": settings})
    config = load_experiment(tmp_path, searches=False).config
    assert (config.metrics[0].min, config.gate.min_score) == (0.95, 0.9)
    assert list(config.variants) == ["small"] and "`llmobs-tui eval`" in said
