"""The settings of a census of logs. Its experiment.toml need not be a whole experiment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, ValidationError

from llmobs_tui.engine.core.config.experiment import BudgetConfig, CensusConfig, Config
from llmobs_tui.engine.core.config.loading import (
    located_problems,
    notes_from_environment,
    parse_toml,
    read_config_text,
)
from llmobs_tui.engine.core.config.models import ModelConfig, ModelSettings, Role
from llmobs_tui.engine.core.config.section import Section, parse_notes
from llmobs_tui.engine.core.errors import InputError

CENSUS_ROLES: tuple[Role, ...] = ("describer", "synthesizer")


class CensusSettings(Section):
    goal: str | None = None
    model: ModelConfig | None = None
    budget: BudgetConfig = Field(default_factory=BudgetConfig)
    census: CensusConfig = Field(default_factory=CensusConfig)
    concurrency: int = Field(default=16, ge=1, le=4096)
    seed: int = 0
    env_file: str | None = None
    domain_notes: Annotated[list[str], BeforeValidator(parse_notes)] = []

    @property
    def model_roles(self) -> tuple[Role, ...]:
        return CENSUS_ROLES if self.census.max_described else ()


def load_census_settings(path: Path | None, model_flags: Mapping[str, str]) -> CensusSettings:
    """`model_flags` are keys of [model], and win over the file's. `env_file` becomes absolute."""
    settings = _from_file(path) if path else CensusSettings()
    if (notes := notes_from_environment()) is not None:
        settings = settings.model_copy(update={"domain_notes": notes})
    if not model_flags:
        return settings
    try:
        override = ModelSettings.model_validate(model_flags)
    except ValidationError as error:
        details = error.errors()[0]
        flag = {"name": "model"}.get(key := str(details["loc"][0]), key).replace("_", "-")
        raise InputError(f"--{flag} {details['msg'].removeprefix('Value error, ')}.") from None
    # As overrides, the flags get the rule that keeps one server's key from going to another.
    model, roles = settings.model or ModelConfig(), [*CENSUS_ROLES, "proposer"]
    # The embedded model cannot judge, so it leaves the file's judge in place.
    if override.provider != "local" or not model.for_role("judge").names_a_model:
        roles.append("judge")
    model = model.model_copy(update=dict.fromkeys(roles, override))
    return settings.model_copy(update={"model": model})


def _from_file(path: Path) -> CensusSettings:
    text = read_config_text(path)
    unused = Config.model_fields.keys() - CensusSettings.model_fields.keys()
    table = {key: value for key, value in parse_toml(text, path).items() if key not in unused}
    # A goal that is still to be written is no reason to refuse a census.
    if not isinstance(goal := table.get("goal"), str) or not goal.strip():
        table.pop("goal", None)
    with located_problems(text, path):
        settings = CensusSettings.model_validate(table)
    env_file = settings.env_file and str(path.resolve().parent / settings.env_file)
    return settings.model_copy(update={"env_file": env_file})
