"""The `mcp` backend: Datadog's MCP server."""

import json
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from llmobs_tui.engine.core.values import Fields, Json, as_text
from llmobs_tui.engine.datadog import tools
from llmobs_tui.engine.datadog.calls import Call, CallLog, Success, text_in
from llmobs_tui.engine.datadog.connection import Connection
from llmobs_tui.engine.datadog.rest import RestBackend

if TYPE_CHECKING:
    from llmobs_tui.engine.datadog.mcp_session import McpSession

Value = TypeVar("Value")

DATASET_NOTE = "read by REST paging, because the MCP tool stops near 19 records and gives no cursor"


class McpBackend:
    """Each piece of work has a session of its own: hours may pass between two reports."""

    name = "mcp"

    def __init__(self, connection: Connection, log: CallLog) -> None:
        self.version: str | None = None
        self._connection = connection
        self._log = log
        # No tool lists a whole data set or reads an experiment's fields back.
        self._rest = RestBackend(connection, log)

    def check(self, *, for_dataset: bool) -> None:
        call = Call("check", "connect and list tools")
        with self._session() as session:
            self.version = self._log.make(self.name, call, lambda: Success(session.connect(call)))

    def records(self, dataset_id: str) -> list[Fields]:
        return self._rest.records(dataset_id)

    def latest_traces(self, ml_app: str, count: int) -> list[str]:
        with self._session() as session:
            return tools.latest_traces(partial(self._ask, session), ml_app, count)

    def trace(self, trace_id: str) -> list[Fields]:
        with self._session() as session:
            return tools.trace(partial(self._ask, session), trace_id, self._connection.window)

    def create_experiment(self, name: str, project_id: str) -> str:
        return self._write(
            "experiment",
            f"create experiment {name}",
            "create_llmobs_experiment",
            {"experiment_name": name, "project_id": project_id},
            lambda reply: text_in(reply, "experiment_id"),
        )

    def read_experiment(self, experiment_id: str, project_id: str | None) -> Fields | None:
        return self._rest.read_experiment(experiment_id, project_id)

    def update_experiment(self, experiment_id: str, project_id: str | None, fields: Fields) -> None:
        arguments = {"experiment_id": experiment_id} | fields
        self._write(
            "experiment", json.dumps(fields), "update_llmobs_experiment", arguments, as_text
        )

    def submit_score(self, experiment_id: str, metric: Fields) -> None:
        self._write(
            "score",
            " ".join(metric["tags"]),
            "submit_llmobs_experiment_events",
            {"experiment_id": experiment_id, "metrics": [metric]},
            tools.check_ingested,
        )

    def _session(self) -> "closing[McpSession]":
        # The SDK takes about a second to import.
        from llmobs_tui.engine.datadog.mcp_session import McpSession

        return closing(McpSession(self._connection))

    def _ask(self, session: "McpSession", call: Call, tool: str, arguments: Fields) -> Json:
        timed = arguments | {"from": f"now-{self._connection.window}", "to": "now"}
        return self._log.make(self.name, call, lambda: Success(session.use(call, tool, timed), 200))

    def _write(
        self, kind: str, summary: str, tool: str, arguments: Fields, read: Callable[[Json], Value]
    ) -> Value:
        call = Call(kind, summary, writes=True, size=len(json.dumps(arguments)))
        with self._session() as session:

            def attempt() -> Success[Value]:
                reply = session.use(call, tool, arguments)
                return Success(read(reply), 200, as_text(reply))

            return self._log.make(self.name, call, attempt)
