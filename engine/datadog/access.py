"""Checking, before any work, that a run can reach what it needs in Datadog."""

import re

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.datadog.calls import CallFailed, CallLog
from llmobs_tui.engine.datadog.client import Datadog
from llmobs_tui.engine.store.events import BackendRecorded

# These go into paths, queries and arguments, where any other character could change the meaning.
_ID = re.compile(r"\w[\w.:-]*", re.ASCII)
_APP_NAME = re.compile(r"\w[\w.:/-]*")


def check_datadog(experiment: Experiment, log: CallLog | None = None) -> BackendRecorded | None:
    """None when nothing needs Datadog. `log` collects the receipts and a fallback's notice."""
    config = experiment.config
    gives_cases = not config.local_dataset_path and (
        config.dataset_id or config.trace_ids or config.ml_app
    )
    if not (gives_cases or config.experiment_id or config.datadog.create_experiment):
        return None
    return connect(experiment, log or CallLog()).provenance


def connect(experiment: Experiment, log: CallLog) -> Datadog:
    """A client that has been seen to work. Raises `InputError`."""
    config = experiment.config
    _check_names(config)
    for_dataset = bool(config.dataset_id and not config.local_dataset_path)
    datadog = Datadog(experiment, log, for_dataset=for_dataset)
    try:
        datadog.check()
        # Only REST can look an experiment up by its id.
        if config.experiment_id and datadog.backend.name == "rest":
            _check_listed(datadog, config.experiment_id)
    except CallFailed as failure:
        raise InputError(
            f'Datadog cannot be used with datadog_backend = "{config.datadog_backend}": '
            f"{failure.message}."
        ) from None
    return datadog


def _check_listed(datadog: Datadog, experiment_id: str) -> None:
    if datadog.backend.read_experiment(experiment_id, None) is None:
        raise InputError(
            f"Datadog has no experiment {experiment_id} for these keys on this site. "
            "Check experiment_id, or remove it and set create_experiment under [datadog]."
        )


def _check_names(config: Config) -> None:
    if config.datadog.create_experiment and not (config.experiment_id or config.project_id):
        raise InputError(
            "create_experiment under [datadog] needs project_id: the id of the Datadog project "
            "that the new experiment goes into."
        )
    names = [
        ("dataset_id", config.dataset_id, _ID),
        ("project_id", config.project_id, _ID),
        ("ml_app", config.ml_app, _APP_NAME),
        *(("trace_ids", trace_id, _ID) for trace_id in config.trace_ids),
    ]
    for key, name, pattern in names:
        if name is not None and not pattern.fullmatch(name):
            raise InputError(
                f'{key} holds "{name}". Give the bare id or name, with no spaces and no address.'
            )
