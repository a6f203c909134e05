"""Reaching Datadog: the choice of backend, the checks before any work, and a new experiment."""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.datadog.backend import Backend, Connection
from llmobs_tui.engine.datadog.calls import BadData, Call, CallFailed, CallLog, Success, explain
from llmobs_tui.engine.datadog.pup import PupBackend
from llmobs_tui.engine.datadog.rest import RestBackend
from llmobs_tui.engine.store.events import BackendRecorded, Noticed

Value = TypeVar("Value")

# These go into paths, queries and arguments, where any other character could change the meaning.
_ID = re.compile(r"\w[\w.:-]*", re.ASCII)
_APP_NAME = re.compile(r"\w[\w.:/-]*")


class Datadog:
    """The backend in use, and the one way that it changes: from mcp to pup."""

    def __init__(self, connection: Connection, log: CallLog, recorded: BackendRecorded) -> None:
        """Makes no call. `recorded` names the backend to start with."""
        self._log = log
        self._connection = connection
        self._recorded = recorded
        self._for_dataset = False
        self.backend = _backend_class(recorded.backend_used)(connection, log)
        self.backend.version = recorded.backend_version or self.backend.version

    @classmethod
    def of(
        cls, experiment: Experiment, log: CallLog, earlier: BackendRecorded | None = None
    ) -> "Datadog":
        """A run that fell back `earlier` stays with pup."""
        config = experiment.config
        earlier = earlier or BackendRecorded(
            backend_used=config.datadog_backend,
            experiment_id=config.experiment_id,
            project_id=config.project_id,
        )
        fell_back = earlier.backend_fallback and config.datadog_backend == "mcp"
        name = "pup" if fell_back else config.datadog_backend
        version = earlier.backend_version if name == earlier.backend_used else None
        recorded = earlier.replace(
            backend_used=name, backend_version=version, backend_fallback=fell_back
        )
        return cls(Connection.of(config.datadog, experiment.env), log, recorded)

    @property
    def provenance(self) -> BackendRecorded:
        return self._recorded.replace(backend_version=self.backend.version)

    def check(self, *, for_dataset: bool = False) -> None:
        self._for_dataset = for_dataset
        try:
            self.backend.check(for_dataset=self._for_dataset)
        except CallFailed as failure:
            self._fall_back(failure)

    def do(self, work: Callable[[Backend], Value]) -> Value:
        """After a fallback the work starts again, unless its write may have landed."""
        try:
            return work(self.backend)
        except BadData:
            raise
        except CallFailed as failure:
            self._fall_back(failure)
            if failure.may_have_landed:
                raise
        return work(self.backend)

    def write(self, call: Call, attempt: Callable[[Backend], Success[Value]]) -> Value:
        return self.do(lambda each: self._log.make(each.name, call, partial(attempt, each)))

    def _fall_back(self, failure: CallFailed) -> None:
        """Raises the failure where there is nothing to fall back to."""
        if self.backend.name != "mcp" or self._log.cancelled.is_set():
            raise failure
        pup = PupBackend(self._connection, self._log)
        try:
            pup.check(for_dataset=self._for_dataset)
        except CallFailed as unusable:
            failure.args = (f"{failure.message}. It cannot fall back to pup: {unusable.message}",)
            raise failure from None
        self.backend = pup
        self._recorded = self._recorded.replace(backend_used="pup", backend_fallback=True)
        message = f"The mcp backend failed, so Datadog is now reached through pup: {failure}."
        self._log.notices.append(Noticed(key="datadog_fallback", message=message))


def _backend_class(name: str) -> type[Backend]:
    if name != "mcp":
        return PupBackend if name == "pup" else RestBackend
    # The SDK takes about a second to import.
    from llmobs_tui.engine.datadog.mcp_backend import McpBackend

    return McpBackend


def check_datadog(experiment: Experiment, log: CallLog) -> BackendRecorded:
    """`log` collects the receipts, and a fallback's notice. Raises `InputError`."""
    return connect(experiment, log).provenance


def connect(experiment: Experiment, log: CallLog) -> Datadog:
    """A client whose access has been checked. Raises `InputError`."""
    config = experiment.config
    _check_names(config)
    datadog = Datadog.of(experiment, log)
    try:
        datadog.check(for_dataset=bool(config.dataset_id and not config.local_dataset_path))
        # Only REST can look an experiment up by its id.
        wanted = config.experiment_id if datadog.backend.name == "rest" else None
        if wanted and datadog.backend.read_experiment(wanted, None) is None:
            raise InputError(
                f"Datadog has no experiment {wanted} for these keys on this site. "
                "Check experiment_id, or remove it and set create_experiment under [datadog]."
            )
    except CallFailed as failure:
        raise InputError(
            f'Datadog cannot be used with datadog_backend = "{config.datadog_backend}": '
            f"{failure.message}."
        ) from None
    return datadog


def _check_names(config: Config) -> None:
    if config.datadog.create_experiment and not (config.experiment_id or config.project_id):
        raise InputError(
            "create_experiment under [datadog] needs project_id: the id of the Datadog project "
            "that the new experiment goes into."
        )
    ids = [("dataset_id", config.dataset_id), ("project_id", config.project_id)]
    for key, name in (*ids, *(("trace_ids", each) for each in config.trace_ids)):
        check_name(key, name)
    check_name("ml_app", config.ml_app)


def check_name(key: str, name: str | None) -> None:
    pattern = _APP_NAME if key == "ml_app" else _ID
    if name is not None and not pattern.fullmatch(name):
        raise InputError(
            f'{key} holds "{name}". Give the bare id or name, with no spaces and no address.'
        )


def create_experiment(
    experiment: Experiment, backend: BackendRecorded, log: CallLog
) -> BackendRecorded:
    """`backend`, which `check_datadog` gave, with the new experiment's id."""
    name, project_id = experiment.config.datadog.create_experiment, experiment.config.project_id
    assert name and project_id
    datadog = Datadog.of(experiment, log, backend)
    call = Call("experiment", f"create experiment {name}", {"name": name})
    try:
        created = datadog.write(call, lambda each: each.create_experiment(redact(name), project_id))
    except CallFailed as failure:
        advice = " If Datadog shows it, set experiment_id." if failure.may_have_landed else ""
        raise InputError(
            f'Creating the experiment "{name}" failed. {explain(failure)}.{advice}'
        ) from None
    return datadog.provenance.replace(experiment_id=created)
