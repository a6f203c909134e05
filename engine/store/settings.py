"""The settings of a stored run: what its scores rest on, with today's limits and connections."""

import hashlib
import json
from collections.abc import Callable, Container
from dataclasses import replace
from pathlib import Path

from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import (
    SCORING_ROLES,
    Experiment,
    load_experiment,
    read_environment,
)
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.results import JUDGE_PROMPT_VERSION, SCORERS_VERSION
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.store.state import RunState

# Scores made before and after a change to one of these would not compare.
_FIXED = (
    "goal",
    "evaluators",
    "direction",
    "files_to_optimize",
    "domain_notes",
    "local_dataset_path",
    "dataset_id",
    "ml_app",
    "trace_ids",
    "experiment_id",
    "max_runs",
    "single_pass",
    "seed",
    "data",
    "scorer",
    "metrics",
    "variants",
    "conversation",
)
_FIXED_IN_APP = (
    "callable",
    "command",
    "prompt",
    "returns",
    "url",
    "serve",
    "body",
    "answer",
    "tools",
    "tool_results",
)
MODEL_IDENTITY = {"provider", "name", "params"}


def dump_config(config: Config) -> dict[str, Json]:
    return config.model_dump(mode="json", exclude_unset=True)


def digest_of(path: Path) -> str:
    """Of a file, or of the files in a folder of logs."""
    if path.is_dir():
        files = (each for each in sorted(path.rglob("*")) if each.is_file())
        logs = (each for each in files if not each.name.endswith(".labels.jsonl"))
        return hashlib.sha256("".join(map(digest_of, logs)).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def data_digest(experiment: Experiment) -> str | None:
    """Of the data file and those that it pulls in. None where there is none, or one is gone."""
    names = filter(None, (experiment.config.local_dataset_path, *experiment.data_files))
    paths = [experiment.folder / name for name in names]
    if not paths or not all(path.exists() for path in paths):
        return None
    first, *others = map(digest_of, paths)
    return hashlib.sha256("".join([first, *others]).encode()).hexdigest() if others else first


def trusted_part(stored: Json) -> Json:
    """A folder may be somebody else's, so a command for a key comes only from today's config."""
    if not isinstance(stored, dict):
        return stored
    return {key: trusted_part(each) for key, each in stored.items() if key != "api_key_command"}


def current_experiment(state: RunState) -> Experiment:
    """`warnings` explains each change on disk that the run does not follow."""
    stored, searches = Config.model_validate(trusted_part(state.config)), state.searches
    path = Path(state.created.config_path or "experiment.toml")
    if not path.is_file():
        warning = f"{path.name} is gone, so the run goes on with the settings that it stored."
        env = read_environment(stored, path.parent)
        return Experiment(path, stored, env, (warning,), searches, state.created.data_files)
    experiment = load_experiment(path, searches=searches)
    answered = {role for role, spent in state.spend.items() if spent.output_tokens}
    edited = experiment.config.with_rubrics(stored.rubrics)
    config, changed = _keep_fixed_settings(stored, edited, answered)
    warnings = []
    if changed:
        warnings.append(
            f"In {path.name}, {', '.join(changed)} changed since this run began. The run keeps its "
            "own, so that its scores compare. Start a new run to use the change"
            + (", or add a note with `note add`." if "domain_notes" in changed else ".")
        )
    experiment = replace(experiment, config=config, data_files=state.created.data_files)
    if state.created.data_digest and data_digest(experiment) != state.created.data_digest:
        others = ", or one that it pulls in," if experiment.data_files else ""
        warnings.append(
            f"The data file {stored.local_dataset_path}{others} changed since this run began. The "
            "run keeps its own copy of the cases. Start a new run to use the change."
        )
    return replace(experiment, warnings=tuple(warnings))


def check_same_scoring(state: RunState, config: Config, scores_differ: Callable[[], bool]) -> None:
    """Refuses to add scores to those that another version made in another way."""
    created, metrics = state.created, config.output_metrics
    if created.judge_prompt != JUDGE_PROMPT_VERSION and any(each.is_judge for each in metrics):
        changed = "the judge's prompt has"
    elif created.scorers != SCORERS_VERSION and scores_differ():
        changed = "the built-in scorers have"
    elif (
        state.searches
        and state.stop_reason is None
        and any(len(each.passes) > 1 for each in state.evaluations.values())
    ):
        changed = "the number of passes over the validation cases has"
    else:
        return
    way_on = (
        f"`llmobs-tui run --from {created.id}` goes on from its best version, buckets and notes."
        if state.searches and created.repo_root
        else "Start it again."
    )
    raise InputError(
        f"{created.id} cannot be resumed: {changed} changed since it began, so its scores would "
        f"not compare with new ones. {way_on}"
    )


def _keep_fixed_settings(
    stored: Config, edited: Config, answered: Container[str]
) -> tuple[Config, list[str]]:
    """`answered` are the roles whose model has replied. Any other's `params` may be put right."""
    # What is stored has its keys masked.
    then, today = (json.loads(redact(each.model_dump_json())) for each in (stored, edited))
    changed = [key for key in _FIXED if then[key] != today[key]]
    update = {key: getattr(stored, key) for key in (*changed, "reuse")}
    in_app = [key for key in _FIXED_IN_APP if getattr(stored.app, key) != getattr(edited.app, key)]
    update["app"] = edited.app.model_copy(update={key: getattr(stored.app, key) for key in in_app})
    changed += [f"app.{key}" for key in in_app]
    model = edited.model or stored.model
    for role in (role for role in stored.model_roles if role in SCORING_ROLES):
        assert stored.model is not None and model is not None
        was, now = stored.model.for_role(role), model.for_role(role)
        identity = MODEL_IDENTITY if role in answered else MODEL_IDENTITY - {"params"}
        if was.model_dump(include=identity) != now.model_dump(include=identity):
            model = model.model_copy(update={role: was.model_validate(was.model_dump())})
            changed.append(f"the {role}'s model")
    return edited.model_copy(update=update | {"model": model}), changed
