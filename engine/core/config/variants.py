"""The same experiment with another app: a variant's, or that of another commit."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import (
    Experiment,
    located_problems,
    parse_toml,
    read_environment,
)
from llmobs_tui.engine.core.config.models import ModelConfig
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import listed

DEFAULT = "default"
_ONLY_TO_A_MODEL = "A prompt app is varied with `model` and `prompt`."
_ONLY_TO_A_SERVER = (
    "A server that is already running gets only the variables of `api_key_env` and `headers_env`. "
    "Give [app] a `serve`, or send the choice in a header."
)

_CLOUD_VARIABLES = {
    "azure": ("AZURE_", "OPENAI_API_VERSION"),
    "bedrock": ("AWS_", "ANTHROPIC_"),
    "vertex": ("GOOGLE_", "CLOUD_ML_", "ANTHROPIC_"),
}


def variant_names(config: Config, asked: Sequence[str]) -> list[str]:
    """The default comes first, since each of the others is compared with it."""
    known = [DEFAULT, *config.variants]
    for name in asked:
        if name not in (*known, "all"):
            raise InputError(f'There is no variant "{name}". The config has: {", ".join(known)}.')
    return known if "all" in asked else list(dict.fromkeys([DEFAULT, *asked]))


def with_variant(experiment: Experiment, name: str) -> Experiment:
    if name == DEFAULT:
        return experiment
    config, variant = experiment.config, experiment.config.variants[name]
    app, model = config.app, config.model
    if app.prompt is None and (variant.model or variant.prompt):
        raise InputError(
            f"`{'model' if variant.model else 'prompt'}` has no effect, as [app] is no `prompt`. "
            "Tell the app with a variable under `env`."
        )
    if variant.prompt:
        app = app.model_copy(update={"prompt": variant.prompt})
    if variant.model and model:
        own = model.for_role("app").model_dump(exclude_unset=True)
        model = ModelConfig.model_validate(own | {"app": variant.model})
    if idle := _idle_variables(variant.env, app, model):
        raise InputError(
            f"`env` sets {listed(idle)}, which would never reach the app. "
            + (_ONLY_TO_A_MODEL if app.prompt else _ONLY_TO_A_SERVER)
        )
    changed = _with_app(experiment, app, model)
    return replace(changed, env=changed.env | variant.env)


def app_settings_in(text: str, path: Path) -> tuple[AppConfig, ModelConfig | None]:
    """Of a config at some commit, whose other tables need not be valid today."""
    table = parse_toml(text, path)
    with located_problems(text, path):
        config = Config.model_validate({"app": table.get("app", {}), "model": table.get("model")})
    return config.app, config.model if config.app.prompt else None


def with_app_of(experiment: Experiment, text: str) -> Experiment:
    return _with_app(experiment, *app_settings_in(text, experiment.path))


def _idle_variables(names: Iterable[str], app: AppConfig, model: ModelConfig | None) -> list[str]:
    """Where no program is started, a variable counts only if a request is made from it."""
    if app.setup or app.serve or not (app.url or app.prompt):
        return []
    settings = model.for_role("app") if model and app.prompt else None
    if settings is None:
        return [name for name in names if name not in (app.api_key_env, *app.headers_env.values())]
    used = (settings.api_key_env, *settings.headers_env.values())
    of_provider = _CLOUD_VARIABLES.get(settings.provider, f"{settings.provider.upper()}_")
    idle = [name for name in names if name not in used and not name.startswith(of_provider)]
    return [] if settings.api_key_command else idle


def _with_app(experiment: Experiment, app: AppConfig, model: ModelConfig | None) -> Experiment:
    """For running the app alone: the judge stays that of the experiment as it was."""
    config = experiment.config.model_copy(update={"app": app, "model": model})
    return replace(experiment, config=config, env=read_environment(config, experiment.folder))
