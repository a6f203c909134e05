"""An evaluation is of one version of the app, whatever is edited and whenever."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.evaluation.scorecard import Scorecard
from llmobs_tui.engine.jobs.job import drive
from tests.support import make_repository, write_files
from tests.tui.cli.test_eval import APP, project, scored

FILES = {"system.tmpl": "Be kind.", "Rules": "1", ".prompts/a.xyz": "a", "cache.db": "a"}
FILES |= {"build/main.bin": "a", ".env": "MODEL=large\nSHOP_API_KEY=first-value\n"}


def doing(code):
    return APP.replace("    size =", f"    {code}\n    size =")


def lift_budget(folder):
    config = folder / "experiment.toml"
    config.write_text(config.read_text().replace('"max_calls" = 25', '"max_calls" = 99'))


def test_any_change_since_the_stop_is_refused_until_it_is_undone(tmp_path):
    write_files(project(tmp_path, budget={"max_calls": 25}), FILES)
    folder = scored(tmp_path).view.own_folder
    lift_budget(tmp_path)
    for name, text in FILES.items():
        was = (tmp_path / name).stat()
        (tmp_path / name).write_text(text[::-1] if name == "system.tmpl" else "MODEL=small")
        os.utime(tmp_path / name, ns=(was.st_atime_ns, was.st_mtime_ns))
        with pytest.raises(InputError, match=f"^{name} changed since"):
            drive(folder)
        (tmp_path / name).unlink()
        with pytest.raises(InputError, match=f"^{name} changed since"):
            drive(folder)
        (tmp_path / name).write_text(text)
    write_files(tmp_path, {"docs/new.rst": "Refund everything."})
    with pytest.raises(InputError, match=r"^docs/new\.rst changed since"):
        drive(folder)
    (tmp_path / "docs/new.rst").unlink()
    write_files(tmp_path, {".env": "MODEL=large\nSHOP_API_KEY=second-value\n", "ci.log": "Done."})
    assert Scorecard(drive(folder)).passed


@pytest.mark.parametrize("name", ["system.tmpl", "Rules"])
def test_an_edit_in_the_middle_leaves_no_score(tmp_path, name):
    edit = f"number == 9 and (open({name!r}, 'a').write('!'), __import__('time').sleep(0.4))"
    write_files(project(tmp_path, doing(edit)), FILES)
    card = scored(tmp_path)
    assert (card.passed, card.columns[0].score, card.state.status) == (False, None, "failed")
    assert name in card.state.status_reason
    write_files(tmp_path, FILES)
    with pytest.raises(InputError, match="two versions"):
        drive(card.view.own_folder)


def test_what_the_app_writes_is_no_edit(tmp_path):
    each_time = "[open(name, 'a').write('.') for name in ('calls.txt', 'counter')]"
    once = "number in (1, 30) and [open(n, 'a').write('.') for n in ('memo', 'cache.db', 'kept')]"
    wait = "number in (2, 31) and __import__('time').sleep(0.2)"
    project(tmp_path, doing(f"{each_time}; {once}; {wait}"), budget={"max_calls": 25})
    make_repository(tmp_path, {".gitignore": "kept\n", "kept": "0", "cache.db": "0"})
    write_files(tmp_path, {"counter": "0"})
    folder = scored(tmp_path).view.own_folder
    lift_budget(tmp_path)
    assert Scorecard(drive(folder)).passed
    assert scored(tmp_path).passed


def test_what_its_setup_builds_is_no_edit(tmp_path):
    project(tmp_path)
    config = tmp_path / "experiment.toml"
    setup = '"setup" = ["sh", "-c", "echo \'#\' >> built.py"], "retries"'
    config.write_text(config.read_text().replace('"retries"', setup))
    write_files(tmp_path, {"built.py": "# Old\n"})
    assert scored(tmp_path).passed


def test_our_own_output_through_tee_is_no_edit(tmp_path):
    command = f"{Path(sys.executable).with_name('llmobs-tui')} eval --headless 2>&1 | tee eval.txt"
    subprocess.run(command, shell=True, cwd=project(tmp_path), capture_output=True, check=True)
    assert "0.900" in (tmp_path / "eval.txt").read_text()
