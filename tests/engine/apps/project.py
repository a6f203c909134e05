"""A small repository with an experiment in it."""

import os
import sys
from pathlib import Path

from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment, read_environment
from tests.support import git

CASES = "input,expected_output\nWhere is my parcel today?,delivery\n"


def experiment_in(folder, *, app=None, **settings):
    app = app or {}
    form = {} if {"command", "prompt", "url"} & app.keys() else {"callable": "app:run"}
    config = Config.model_validate(
        {
            "goal": "Answer well.",
            "evaluators": "1 if right.",
            "files_to_optimize": ["."],
            "local_dataset_path": "cases.csv",
            "app": {"python": sys.executable} | form | app,
        }
        | settings
    )
    return Experiment(folder / "experiment.toml", config, read_environment(config, folder))


def files_under(folder):
    """Every file's bytes and every link's target, outside .git."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(parent, name) for name in [*files, *folders] if name != ".git"):
            if path.is_symlink() or path.is_file():
                content = os.readlink(path) if path.is_symlink() else path.read_bytes()
                found[path.relative_to(folder).as_posix()] = content
    return found


def users_state(root):
    """All that a run must leave as it found it."""
    files = {name: data for name, data in files_under(root).items() if ".auto_exp" not in name}
    own = [(root / ".git" / name).read_bytes() for name in ("HEAD", "index", "config")]
    return files, own, git(root, "rev-parse", "HEAD"), git(root, "worktree", "list")
