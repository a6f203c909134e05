"""Datadog's limit on calls, and our own on receipts."""

import time

import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.datadog import mcp_backend, outbox
from llmobs_tui.engine.datadog.calls import Call, CallFailed, CallLog, Success
from llmobs_tui.engine.datadog.outbox import RECEIPTS_FILE, Receipt, append_receipt
from llmobs_tui.engine.datadog.source import load_datadog_cases
from llmobs_tui.engine.jobs.export import RequestLog
from tests.engine.datadog.test_source import CUSTOM_SCORER, exchange
from tests.fakes.datadog.server import Status
from tests.projects import tickets

WINDOW_S = 0.4


@pytest.fixture
def load(rig, datadog, monkeypatch):
    monkeypatch.setattr(mcp_backend, "_WINDOW_S", WINDOW_S)
    monkeypatch.setattr(mcp_backend, "_CALLS_IN_WINDOW", 5)
    for number in range(3):
        datadog.account.add_trace(f"t{number}", exchange(f"Question {number}"))
    return lambda: load_datadog_cases(rig.experiment("mcp", scorer=CUSTOM_SCORER)).cases


def test_mcp_calls_keep_to_the_limit(load, monkeypatch):
    sent, call = [], mcp_backend._Session.call

    def noted(*arguments):
        sent.append(time.monotonic())
        return call(*arguments)

    monkeypatch.setattr(mcp_backend._Session, "call", noted)
    assert len(load()) == 3
    sent.sort()
    assert len(sent) > 10
    assert all(later - first > WINDOW_S * 0.9 for first, later in zip(sent, sent[5:], strict=False))


def test_a_429_that_names_no_wait_is_waited_out(load, datadog):
    began, refused = [], Status(429, {"errors": ["Too many requests"]})

    def fault(request, route, operation):
        if operation != "spans":
            return None
        began.append(time.monotonic())
        return refused if began[-1] - began[0] < WINDOW_S else None

    datadog._fault = fault
    assert len(load()) == 3


def test_a_read_waits_for_a_limit_that_is_counted_by_the_minute():
    log, waits = CallLog(), []
    log.cancelled.wait = waits.append

    def attempt():
        if not waits:
            raise CallFailed.for_status(429, "Too many", {"x-ratelimit-reset": "59"})
        return Success("spans")

    assert (log.make("rest", Call("traces", ""), attempt), waits) == ("spans", [59])


def test_receipts_are_bounded_and_the_undelivered_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "_MOST_RECEIPT_BYTES", 20_000)

    def add(key, ok=True):
        facts = {"kind": "spans", "destination": "d", "rows": 1, "bytes": 9, "ok": ok}
        append_receipt(tmp_path, Receipt(key=key, row_summaries=[f"row of {key}"], **facts))

    add("lost", ok=False)
    add("retried", ok=False)
    add("retried")
    live = RequestLog([tmp_path], only_new=True)
    for number in range(300):
        add(f"k{number}")
        if number % 10 == 9:
            live.refresh()
    assert (tmp_path / RECEIPTS_FILE).stat().st_size < 21_000
    assert len(live.requests()) == 300
    assert "(not recorded)" in live.requests()[-1].details()
    (later := RequestLog([tmp_path])).refresh()
    lost, newest, *others = later.requests()
    assert (lost.receipt.key, newest.receipt.key) == ("lost", "k299")
    assert "row of lost" in lost.details()
    assert later.is_trimmed and all(each.receipt.ok for each in others)


def test_a_fallback_to_pup_takes_no_full_last_page_for_the_end(rig, datadog):
    datadog.is_down = lambda route: route != "pup"
    datadog.account.datasets["tickets"] = tickets(100)
    with pytest.raises(InputError, match="expected_count = 100"):
        load_datadog_cases(rig.experiment("mcp-with-pup", dataset_id="tickets"))
    counted = rig.experiment("mcp-with-pup", dataset_id="tickets", expected_count=100)
    assert len(load_datadog_cases(counted).cases) == 100
