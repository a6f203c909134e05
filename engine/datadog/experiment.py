"""Creating the Datadog experiment that a run reports to."""

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.datadog.calls import CallFailed, CallLog, explain
from llmobs_tui.engine.datadog.client import Datadog
from llmobs_tui.engine.store.events import BackendRecorded


def create_experiment(
    experiment: Experiment, backend: BackendRecorded, log: CallLog | None = None
) -> BackendRecorded:
    """`backend` with the new experiment's id. `log` collects receipts and a fallback's notice."""
    name, project_id = experiment.config.datadog.create_experiment, experiment.config.project_id
    if not (name and project_id):
        raise InputError("A new experiment needs project_id and, under [datadog], its name.")
    datadog = Datadog(experiment, log or CallLog(), backend)
    try:
        experiment_id = datadog.do(lambda each: each.create_experiment(redact(name), project_id))
    except CallFailed as failure:
        advice = " If Datadog shows it, set experiment_id." if failure.may_have_landed else ""
        raise InputError(
            f'Creating the experiment "{name}" failed. {explain(failure)}.{advice}'
        ) from None
    return datadog.provenance.model_copy(update={"experiment_id": experiment_id})
