"""The same experiment with another app: a variant's, or that of another commit."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.config.app import AppConfig
from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.config.loading import (
    Experiment,
    located_problems,
    parse_toml,
    read_environment,
)
from llmobs_tui.engine.config.models import ModelConfig

DEFAULT = "default"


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


def _with_app(experiment: Experiment, app: AppConfig, model: ModelConfig | None) -> Experiment:
    """For running the app alone: the judge stays that of the experiment as it was."""
    config = experiment.config.model_copy(update={"app": app, "model": model})
    return replace(experiment, config=config, env=read_environment(config, experiment.folder))
