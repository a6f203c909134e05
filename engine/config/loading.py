"""Reading experiment.toml."""

import os
import tomllib
from dataclasses import dataclass
from pathlib import Path

from dotenv import dotenv_values

from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.redaction import protect_named


@dataclass(frozen=True)
class Experiment:
    path: Path  # of experiment.toml, absolute
    config: Config
    env: dict[str, str]  # the process's environment, with env_file's variables added
    warnings: tuple[str, ...] = ()

    @property
    def folder(self) -> Path:
        return self.path.parent


def load_experiment(path: Path) -> Experiment:
    config = Config.model_validate(tomllib.loads(path.read_text()))
    return Experiment(path.resolve(), config, read_environment(config, path.resolve().parent))


def read_environment(config: Config, folder: Path) -> dict[str, str]:
    """A variable that is already set wins over env_file's. Keys are masked from here on."""
    from_file = dotenv_values(folder / config.env_file) if config.env_file else {}
    env = {name: value for name, value in from_file.items() if value is not None} | dict(os.environ)
    protect_named(env)
    return env
