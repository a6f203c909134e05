"""What a whole config needs before a run can start. Each table checks itself."""

from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.config.models import ModelConfig, Role
from llmobs_tui.engine.config.section import KeyProblem
from llmobs_tui.engine.values import Json

_CLAMPS = {"max_iterations": (1, 50), "max_runs": (3, 20)}
_NO_CENSUS = "set `max_described = 0` under [census]"
WITHOUT_MODEL: dict[Role, str] = {
    "app": "give [app] a `callable` or a `command` in place of `prompt`",
    "judge": 'score with a kind other than "judge"',
    "describer": _NO_CENSUS,
    "synthesizer": _NO_CENSUS,
    "proposer": 'give [proposer] a `command`, or `kind = "human"`',
}


def clamp(table: dict[str, Json]) -> list[str]:
    """Brings counts into their range, in place, and says which it changed."""
    warnings = []
    for key, (least, most) in _CLAMPS.items():
        if type(given := table.get(key)) is int and not least <= given <= most:
            table[key] = min(max(given, least), most)
            warnings.append(f"{key} = {given} is outside {least} to {most}; using {table[key]}.")
    return warnings


def check_config(config: Config) -> list[str]:
    """Raises `KeyProblem`, and returns warnings."""
    warnings = _check_sources(config)
    _check_roles(config.model, config.model_roles)
    scorer = config.scorer
    if config.direction == "minimize" and scorer.callable is None and scorer.pass_at == 1:
        warnings.append(
            "With minimize, a case fails above pass_at, and no score is above 1. "
            "Set pass_at under [scorer]."
        )
    return warnings


def _check_roles(model: ModelConfig | None, roles: list[Role]) -> None:
    settings = model or ModelConfig()
    lacking = [role for role in roles if not settings.for_role(role).names_a_model]
    if not lacking:
        return
    if getattr(settings, lacking[0]) is not None:
        raise KeyProblem(f"[model.{lacking[0]}] needs a `name`.", "model", lacking[0])
    need = "a [model] table with a `name`" if model is None else "a `name` under [model]"
    others = ", and ".join(dict.fromkeys(WITHOUT_MODEL[role] for role in lacking))
    embedded = "" if "judge" in lacking else ', or `provider = "local"` for the embedded model'
    raise KeyProblem(
        f"a model is needed as {', '.join(lacking)}. Add {need}{embedded}. "
        f"To do without one, {others}.",
        "model",
    )


def _check_sources(config: Config) -> list[str]:
    keys = ("local_dataset_path", "dataset_id", "ml_app")
    given = [key for key in keys if getattr(config, key)]
    if config.trace_ids and not given:
        raise KeyProblem("`trace_ids` needs `ml_app`, the app that they come from.", "trace_ids")
    if not given:
        raise KeyProblem(
            "there is no source of cases. Set `local_dataset_path`, `dataset_id` or `ml_app`, "
            "above the first [table]."
        )
    return [f"Cases come from {given[0]}, not from {key}." for key in given[1:]]
