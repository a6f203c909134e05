"""The backend that a run uses, and the one way it changes: from mcp to pup."""

from collections.abc import Callable
from typing import TypeVar

from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.datadog.backend import Backend
from llmobs_tui.engine.datadog.calls import BadData, CallFailed, CallLog
from llmobs_tui.engine.datadog.connection import Connection
from llmobs_tui.engine.datadog.mcp_backend import McpBackend
from llmobs_tui.engine.datadog.pup import PupBackend
from llmobs_tui.engine.datadog.rest import RestBackend
from llmobs_tui.engine.store.events import BackendRecorded, Noticed

Value = TypeVar("Value")

_BACKENDS: dict[str, Callable[[Connection, CallLog], Backend]] = {
    "mcp": McpBackend,
    "pup": PupBackend,
    "rest": RestBackend,
}


class Datadog:
    def __init__(
        self,
        experiment: Experiment,
        log: CallLog,
        earlier: BackendRecorded | None = None,
        *,
        for_dataset: bool = False,
    ) -> None:
        """Makes no call. A run that fell back `earlier` stays with pup."""
        config = experiment.config
        self._connection = Connection.of(experiment)
        self._log = log
        self._for_dataset = for_dataset
        self._earlier = earlier or BackendRecorded(
            backend_used=config.datadog_backend,
            experiment_id=config.experiment_id,
            project_id=config.project_id,
        )
        self._fell_back = self._earlier.backend_fallback and config.datadog_backend == "mcp"
        name = "pup" if self._fell_back else config.datadog_backend
        self.backend = _BACKENDS[name](self._connection, log)
        if name == self._earlier.backend_used:
            self.backend.version = self._earlier.backend_version or self.backend.version

    @property
    def provenance(self) -> BackendRecorded:
        return self._earlier.model_copy(
            update={
                "backend_used": self.backend.name,
                "backend_version": self.backend.version,
                "backend_fallback": self._fell_back,
            }
        )

    def check(self) -> None:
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
        self.backend, self._fell_back = pup, True
        message = f"The mcp backend failed, so this run now reaches Datadog through pup: {failure}."
        self._log.notices.append(Noticed(key="datadog_fallback", message=message))
