"""Exporting spans and evaluations to Datadog. docs/datadog.md describes the public names."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from llmobs_tui.engine.core.config.experiment import Destination
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.datadog.export.batches import EVALS, SPANS, ExportKind, InvalidRow, Packer
from llmobs_tui.engine.datadog.export.delivery import (
    CANCELLED,
    ExportResult,
    RequestResult,
    Sender,
    not_sent,
)
from llmobs_tui.engine.datadog.export.destination import (
    TIMEOUT_S,
    Route,
    checked_timeout,
    resolve_destination,
)
from llmobs_tui.engine.datadog.export.rows import resolve_stamp
from llmobs_tui.engine.datadog.outbox import QueuedRequest

__all__ = ["ExportClient", "ExportResult", "InputError", "InvalidRow", "RequestResult"]

Rows = Iterable[Mapping[str, Json]]


class ExportClient:
    """Sends finished spans and evaluations to one destination. Threads may share a client.

    Arguments that are left out come from the DD_* variables. Raises `InputError` for a bad or
    missing destination, key or `ml_app`.
    """

    def __init__(
        self,
        ml_app: str | None = None,
        *,
        agent_url: str | None = None,
        site: str | None = None,
        api_key: str | None = None,
        base_url: str | None = None,
        timeout_s: float = TIMEOUT_S,
    ) -> None:
        env = dict(os.environ) | ({} if api_key is None else {"DD_API_KEY": api_key})
        given = Destination.model_construct(agent_url=agent_url, site=site, base_url=base_url)
        destination = resolve_destination(given, env)
        self._stamp = resolve_stamp(ml_app, env)
        checked_timeout(timeout_s)
        self._routes = {kind: Route(destination, kind, env, timeout_s) for kind in (SPANS, EVALS)}

    def send_spans(self, rows: Rows, *, cancel: threading.Event | None = None) -> ExportResult:
        """Blocks until each row is sent, failed or invalid. Setting `cancel` fails the rest."""
        return self._send(SPANS, rows, cancel or threading.Event())

    def send_evaluations(
        self, rows: Rows, *, cancel: threading.Event | None = None
    ) -> ExportResult:
        """Like `send_spans`."""
        return self._send(EVALS, rows, cancel or threading.Event())

    def _send(self, kind: ExportKind, rows: Rows, cancel: threading.Event) -> ExportResult:
        if isinstance(rows, Mapping | str | bytes):
            raise TypeError("rows must be an iterable of rows, such as a list of dicts")
        route, packer = self._routes[kind], Packer(kind, self._stamp)
        unread: Iterator[tuple[int, Json]] = enumerate(rows, 1)

        def until_cancelled() -> Iterator[tuple[int, Json]]:
            while not cancel.is_set() and (row := next(unread, None)):
                yield row

        sent = Sender(cancel).send(route, packer.pack(until_cancelled()))
        results = [result for _, result in sent]
        # After a cancel the remaining rows are only counted, which is quick.
        if first := next(unread, None):
            last = max(line for line, _ in chain([first], unread))
            rest = QueuedRequest(len(results), range(first[0], last + 1), b"")
            results.append(not_sent(route.name, rest, CANCELLED))
        return ExportResult(
            sent=sum(each.rows for each in results if each.ok),
            failed=sum(each.rows for each in results if not each.ok),
            invalid=packer.invalid,
            requests=sorted(results, key=lambda each: each.lines[0]),
            warnings=packer.warnings(),
        )
