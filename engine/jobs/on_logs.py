"""What the jobs on logs share: a census, the check of a judge, and a rubric's run.

None has a whole experiment, so each folder stores `CensusSettings` and the model's flags.
"""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.core.config.loading import model_environment
from llmobs_tui.engine.core.config.models import Role
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import Note, check_note_text
from llmobs_tui.engine.core.values import Json, storable
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.models.roles import Models, check_role
from llmobs_tui.engine.review.settings import CENSUS_ROLES, CensusSettings, load_census_settings
from llmobs_tui.engine.store.events import RunCreated, SettingsChanged
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.settings import trusted_part
from llmobs_tui.engine.store.state import RunState


def check_settings(settings: CensusSettings, roles: Iterable[Role]) -> None:
    """Raises `InputError` for what can be known before anything is written or paid for."""
    environment_of(settings)  # a missing env_file is refused even where no model is called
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
    check_role(settings.model, environment_of(settings), role, needs_price=needs_price)


def check_named_labels(path: Path | str | None) -> None:
    if path and not Path(path).exists():
        raise InputError(f"{path}, which --labels names, does not exist.")


def begin_folder(
    folder: RunFolder,
    name: str,
    settings: CensusSettings,
    config_path: Path | None,
    beside: Mapping[str, Json],
) -> RunCreated:
    """Stores the notes, and gives the part of the first event that is the same for each job."""
    for text in settings.domain_notes:
        Inbox(folder.inbox).add(Note(text=text))
    return RunCreated(
        id=folder.path.name,
        time=clock.now(),
        name=storable(name),
        config=settings.model_dump(mode="json") | dict(beside),
        config_path=config_path and str(config_path.resolve()),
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
    followed = ("model", "env_file", "budget", "concurrency")
    return stored.model_copy(update={key: getattr(fresh, key) for key in followed})


def record_budget(journal: Journal, budget: BudgetConfig) -> None:
    state = journal.state
    if budget != state.settings.budget:
        config = state.config | {"budget": budget.model_dump()}
        journal.record(SettingsChanged(config=config, max_iterations=state.max_iterations or 0))


def environment_of(settings: CensusSettings) -> dict[str, str]:
    return model_environment(settings.model, Path(settings.env_file) if settings.env_file else None)


@asynccontextmanager
async def open_models(settings: CensusSettings, driver: Driver) -> AsyncIterator[Models]:
    env = environment_of(settings)
    models = Models(settings.model, env, driver.meter, driver.journal, settings.concurrency)
    try:
        yield models
    finally:
        await models.close()
