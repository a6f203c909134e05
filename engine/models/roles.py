"""The model of each role: checked before a run, and built when it is first called."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import WITHOUT_MODEL, Experiment
from llmobs_tui.engine.core.config.models import ModelConfig, ModelSettings, Role
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.models.calling import MeteredModel
from llmobs_tui.engine.models.chat import ChatClient, Model
from llmobs_tui.engine.models.client import SdkClient
from llmobs_tui.engine.models.endpoint import resolve_endpoint
from llmobs_tui.engine.models.local.files import check_installed
from llmobs_tui.engine.models.local.generation import EmbeddedClient
from llmobs_tui.engine.models.meter import HOW_TO_STATE_COST, Meter
from llmobs_tui.engine.models.pricing import find_pricer
from llmobs_tui.engine.store.journal import Journal

MOST_ATTEMPTS = 4


def check_models(config: Config, env: Mapping[str, str], roles: Iterable[Role]) -> None:
    """Raises `InputError` for whatever can be known to be wrong without making a call."""
    for role in roles:
        check_role(config.model, env, role, needs_price=config.budget.max_usd is not None)


def check_cap(experiment: Experiment) -> None:
    """Refuses a `max_usd` that would miss calls. An app shows that by its first answer."""
    config = experiment.config
    if config.budget.max_usd is None:
        return
    if experiment.searches and config.proposer.command and config.proposer.cost_usd is None:
        raise InputError(
            "`max_usd` cannot be held, since the cost of the proposer's command is unknown. "
            f"Remove the cap, or {HOW_TO_STATE_COST.format('proposer')}."
        )


def check_role(
    config: ModelConfig | None, env: Mapping[str, str], role: Role, *, needs_price: bool = False
) -> None:
    settings = _settings_of(config, role)
    with _errors_name_the_table(config, role):
        if settings.provider == "local":
            _check_embedded(role, settings)
            return
        endpoint = resolve_endpoint(settings, env)
        if needs_price and find_pricer(settings, endpoint.address) is None:
            raise InputError(
                f"the price of {settings.label} is unknown, so `max_usd` cannot be held. Add "
                "`price = { input = …, output = … }` in dollars for a million tokens, "
                "or set `max_calls` in its place."
            )


class Models:
    def __init__(
        self,
        model_config: ModelConfig | None,
        env: Mapping[str, str],
        meter: Meter,
        journal: Journal,
        concurrency: int,
        *,
        app: AppConfig | None = None,
    ) -> None:
        self._app = app
        self._config = model_config
        self._env = env
        self._meter = meter
        self._journal = journal
        self._concurrency = concurrency
        self._built: dict[Role, MeteredModel] = {}

    def is_embedded(self, role: Role) -> bool:
        return self._config is not None and self._config.for_role(role).provider == "local"

    def name(self, role: Role) -> str | None:
        return _settings_of(self._config, role).name

    def address(self, role: Role) -> str | None:
        """Where the role's requests go, for a person to read. None for the embedded model."""
        if self.is_embedded(role):
            return None
        endpoint = resolve_endpoint(_settings_of(self._config, role), self._env)
        source = f" (from {endpoint.address_variable})" if endpoint.address_variable else ""
        return redact(endpoint.address) + source

    def for_role(self, role: Role) -> Model:
        """Raises `InputError` for a role that `check_models` would refuse."""
        if role not in self._built:
            check_role(self._config, self._env, role)
            self._built[role] = self._build(role)
        return self._built[role]

    async def close(self) -> None:
        while self._built:
            await self._built.popitem()[1].close()

    def _build(self, role: Role) -> MeteredModel:
        settings, most_attempts = _settings_of(self._config, role), MOST_ATTEMPTS
        # A prompt is an app like any other, so the limits under [app] hold for it.
        if role == "app" and (app := self._app):
            most_attempts = app.retries + 1
            if _app_timeout_wins(app, settings):
                settings = settings.model_copy(update={"timeout_s": app.timeout_s})
        return MeteredModel(
            role,
            settings,
            self._client(settings),
            self._meter,
            self._journal,
            concurrency=self._concurrency,
            most_attempts=most_attempts,
        )

    def _client(self, settings: ModelSettings) -> ChatClient:
        if settings.provider == "local":
            return EmbeddedClient(settings)
        return SdkClient(settings, self._env)


def _app_timeout_wins(app: AppConfig, model: ModelSettings) -> bool:
    """The default, written out under [app], does not replace a timeout set for the model."""
    if app.timeout_s != AppConfig.model_fields["timeout_s"].default:
        return True
    return "timeout_s" in app.model_fields_set - model.model_fields_set


def _settings_of(config: ModelConfig | None, role: Role) -> ModelSettings:
    if config is None:
        raise InputError(
            f"The {role} needs a model. Add a [model] table, or {WITHOUT_MODEL[role]}."
        )
    return config.for_role(role)


@contextmanager
def _errors_name_the_table(config: ModelConfig | None, role: Role) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        table = f"[model.{role}]" if getattr(config, role) else f"[model], for the {role}"
        raise InputError(f"{table}: {error.message}") from error


def _check_embedded(role: Role, settings: ModelSettings) -> None:
    if role == "judge":
        raise InputError(
            "the embedded model is too small to be a judge: its scores are no better than chance. "
            "Name another model under [model.judge], or choose a plain scorer."
        )
    check_installed()
    EmbeddedClient(settings)  # refuses a name or params that it does not know
