"""The settings of a job on logs: a census, the check of a judge, or a rubric's run.

None needs a whole experiment.toml, so each folder stores these and the model's flags.
"""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, ValidationError

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.experiment import (
    BudgetConfig,
    CensusConfig,
    Config,
    ExportConfig,
)
from llmobs_tui.engine.core.config.loading import (
    located_problems,
    model_environment,
    notes_from_environment,
    parse_toml,
    read_config_text,
)
from llmobs_tui.engine.core.config.models import ModelConfig, ModelSettings, Role
from llmobs_tui.engine.core.config.section import Section, parse_notes
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import Note, check_note_text
from llmobs_tui.engine.core.redaction import protect
from llmobs_tui.engine.core.values import Json, storable
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.roles import Models, check_role
from llmobs_tui.engine.store.events import RunCreated, SettingsChanged
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.settings import trusted_part
from llmobs_tui.engine.store.state import RunState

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
    # Never stored, so a folder that was sent here names no place for a key to go to.
    export: ExportConfig | None = Field(default=None, exclude=True)
    # Where these came from, so that a resumed job can read them again.
    _path: Path | None = None
    _flags: Mapping[str, str] = {}
    _has_proposer_command: bool = False

    @property
    def passes_over_command(self) -> bool:
        """Whether the file has a command propose changes, and no flag names a model instead."""
        return self._has_proposer_command and "name" not in self._flags

    @property
    def model_roles(self) -> tuple[Role, ...]:
        return CENSUS_ROLES if self.census.max_described else ()


def load_census_settings(path: Path | None, model_flags: Mapping[str, str]) -> CensusSettings:
    """`model_flags` are keys of [model], and win over the file's. `env_file` becomes absolute."""
    settings = _from_file(path) if path else CensusSettings()
    settings._path, settings._flags = path, model_flags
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
    whole = parse_toml(text, path)
    table = {key: value for key, value in whole.items() if key not in unused}
    # A blank goal is no reason to refuse a census.
    if not isinstance(goal := table.get("goal"), str) or not goal.strip():
        table.pop("goal", None)
    with located_problems(text, path):
        settings = CensusSettings.model_validate(table)
    proposer = whole.get("proposer")
    settings._has_proposer_command = isinstance(proposer, dict) and "command" in proposer
    env_file = settings.env_file and str(path.resolve().parent / settings.env_file)
    return settings.model_copy(update={"env_file": env_file})


def check_settings(settings: CensusSettings, roles: Iterable[Role]) -> None:
    """Raises `InputError` for what can be known before anything is written or paid for."""
    environment(settings)  # a missing env_file is refused even where no model is called
    for text in settings.domain_notes:
        check_note_text(text)
    for role in roles:
        check_model(settings, role)


def check_model(settings: CensusSettings, role: Role) -> None:
    if settings.model is None or not settings.model.for_role(role).names_a_model:
        embedded = " or --provider local for the embedded one," if role in CENSUS_ROLES else ""
        raise InputError(
            f"The {role} needs a model. Give --model NAME,{embedded} or a [model] table in "
            "experiment.toml or in --config FILE."
        )
    needs_price = settings.budget.max_usd is not None
    check_role(settings.model, environment(settings), role, needs_price=needs_price)


def check_named_labels(path: Path | str | None) -> None:
    if path and not Path(path).exists():
        raise InputError(f"{path}, which --labels names, does not exist.")


def begin_folder(
    folder: RunFolder, name: str, settings: CensusSettings, extra: Mapping[str, Json]
) -> RunCreated:
    """Stores the notes, and gives the part of the first event that is the same for each job."""
    for text in settings.domain_notes:
        Inbox(folder.inbox).add(Note(text=text))
    return RunCreated(
        id=folder.path.name,
        time=clock.now(),
        name=storable(name),
        config=settings.model_dump(mode="json") | {"model_flags": dict(settings._flags), **extra},
        config_path=settings._path and str(settings._path.resolve()),
        mode="read",
    )


def stored_settings(state: RunState) -> CensusSettings:
    stored = {key: each for key, each in state.config.items() if key in CensusSettings.model_fields}
    return CensusSettings.model_validate(trusted_part(stored))


def current_settings(state: RunState) -> CensusSettings:
    """The connection and the limits are read afresh, since they may have been fixed."""
    stored = stored_settings(state)
    if (path := state.created.config_path) is None or not Path(path).is_file():
        return stored
    fresh = load_census_settings(Path(path), state.settings.model_flags)
    followed = ("model", "env_file", "budget", "concurrency", "export")
    return stored.model_copy(update={key: getattr(fresh, key) for key in followed})


def record_settings(journal: Journal, settings: CensusSettings, *keys: str) -> None:
    """Stores these of them, where they have changed."""
    state, now = journal.state, settings.model_dump(mode="json", include=set(keys))
    if now != stored_settings(state).model_dump(mode="json", include=set(keys)):
        config = state.config | now
        journal.record(SettingsChanged(config=config, max_iterations=state.max_iterations or 0))


def environment(settings: CensusSettings) -> dict[str, str]:
    env = model_environment(settings.model, Path(settings.env_file) if settings.env_file else None)
    for destination in settings.export.destinations if settings.export else ():
        protect(env.get(destination.api_key_env, ""))
    return env


@asynccontextmanager
async def open_models(
    settings: CensusSettings, journal: Journal, meter: Meter
) -> AsyncIterator[Models]:
    models = Models(settings.model, environment(settings), meter, journal, settings.concurrency)
    try:
        yield models
    finally:
        await models.close()
