import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmobs_tui.engine.datadog.calls import ATTEMPTS
from llmobs_tui.engine.datadog.export.delivery import FAILURES_BEFORE_HALT, MAX_IN_FLIGHT
from llmobs_tui.engine.export import ExportClient
from tests.engine.datadog.export.rows import evaluation, ids_of, span, spans
from tests.fakes.intake import API_KEY, HANG_UP, STALL, HttpResponse, Intake


def send(intake, rows, cancel=None, **options):
    return ExportClient("desk", agent_url=intake.url, **options).send_spans(rows, cancel=cancel)


@pytest.mark.parametrize("failure", [408, 425, 429, 500, 503, HANG_UP])
def test_a_transient_failure_is_retried(failure, no_backoff):
    with Intake(failure, failure) as intake:
        (request,) = send(intake, [span()]).requests
    assert (request.ok, request.attempts, request.status_code) == (True, 3, 202)
    assert request.error is None and len(intake.spans) == 1


@pytest.mark.parametrize("status", [301, 400, 403, 404, 413])
def test_any_other_refusal_is_final(status):
    body = '{"errors": [{"title": "No", "detail": "Not this one"}]}'
    with Intake(HttpResponse(status, body, {"Location": "/elsewhere"})) as intake:
        result = send(intake, [span()])
    (request,) = result.requests
    assert (result.sent, result.failed, len(intake.arrivals)) == (0, 1, 1)
    assert (request.attempts, request.retriable, request.reply) == (1, False, body)
    assert request.error == f"HTTP {status}: Not this one"


def test_attempts_back_off_and_end():
    with Intake(otherwise=HttpResponse(500, "é" * 100_000)) as intake:
        (request,) = send(intake, [span()]).requests
    assert (request.ok, request.attempts, request.retriable) == (False, 3, True)
    assert request.seconds >= 0.05 + 0.075 and request.reply == "é" * 256


def test_a_stall_times_out(no_backoff):
    with Intake(otherwise=STALL) as intake:
        (request,) = send(intake, [span()], timeout_s=0.05).requests
    assert (request.status_code, request.attempts, request.retriable) == (None, 3, True)
    assert "timed out" in request.error


def test_an_accepted_request_with_a_broken_reply_does_not_go_twice():
    with Intake(HttpResponse(202, "{", {"Content-Length": 99})) as intake:
        (request,) = send(intake, [span()], timeout_s=0.4).requests
    assert request.ok and len(intake.spans) == 1


def test_retry_after_is_obeyed():
    with Intake(HttpResponse(429, headers={"Retry-After": 0.2})) as intake:
        assert send(intake, [span()]).ok
    assert intake.arrivals[1][0] - intake.arrivals[0][0] >= 0.2


def test_a_long_retry_after_stops_the_export_and_says_why():
    with Intake(otherwise=HttpResponse(429, headers={"Retry-After": 86400})) as intake:
        result = send(intake, spans(1000))
    assert result.failed == 1000 and len(intake.arrivals) <= MAX_IN_FLIGHT
    assert all(each.retriable and "86,400 s" in each.error for each in result.requests)


def test_a_dead_destination_is_not_tried_for_every_request(no_backoff):
    with Intake(otherwise=503) as intake:
        result = send(intake, [*spans(1000), {}])
    assert (result.failed, len(result.invalid)) == (1000, 1)
    assert len(intake.arrivals) <= (FAILURES_BEFORE_HALT + MAX_IN_FLIGHT) * ATTEMPTS
    assert result.requests[-1].attempts == 0 and "in a row failed" in result.requests[-1].error


@pytest.mark.parametrize("answer", [STALL, HttpResponse(429, headers={"Retry-After": 29})])
def test_cancelling_waits_for_no_server_and_reports_the_rest(answer):
    cancel = threading.Event()
    with Intake(None, otherwise=answer) as intake, ThreadPoolExecutor() as thread:
        sending = thread.submit(send, intake, spans(2000), cancel, timeout_s=600)
        intake.wait_for(2)
        cancel.set()
        result = sending.result(timeout=20)
    assert (result.sent, result.failed) == (50, 1950)
    assert [line for each in result.requests for line in each.lines] == list(range(1, 2001))
    assert result.requests[-1].error == "not sent: cancelled"


def test_an_echoed_key_is_masked_even_where_the_snippet_ends():
    with Intake(HttpResponse(400, "x" * 500 + API_KEY)) as intake:
        cut = ExportClient("desk", api_key=API_KEY, base_url=intake.url).send_spans([span()])
        wrong = ExportClient("desk", api_key="f" * 32, base_url=intake.url).send_spans([span()])
    assert API_KEY[:8] not in repr(cut) and "f" * 8 not in repr(wrong)
    assert wrong.requests[0].error == "HTTP 403: Forbidden; [redacted]"


def test_a_key_inside_a_row_is_masked(intake):
    client = ExportClient("desk", api_key=API_KEY, base_url=intake.url)
    assert client.send_spans([span(output=f"It is {API_KEY}.")]).ok
    assert intake.spans[0]["meta"]["output"] == {"value": "It is [redacted]."}


def test_threads_can_share_a_client(client, intake):
    rows = spans(800)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(client.send_spans, [rows[at::8] for at in range(8)]))
    assert [each.sent for each in results] == [100] * 8 and intake.span_ids == ids_of(rows)


_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.just(math),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
_fields = "trace_id kind start_ns status input metadata metrics tags span_links error meta label "
_fields += "score_value json_value metric_type tag_key timestamp_ms ml_app parent_id"
_changes = st.dictionaries(st.sampled_from(_fields.split()), _values, max_size=2)
_answers = st.sampled_from([None, 400, 403, 408, 413, 429, 500, HANG_UP])


@settings(
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    runs=st.lists(st.tuples(_changes, st.integers(1, 70)), max_size=8),
    script=st.lists(_answers, max_size=20),
    cancel_at=st.none() | st.integers(0, 300),
    are_spans=st.booleans(),
)
def test_each_row_ends_in_exactly_one_of_sent_failed_and_invalid(
    no_backoff, runs, script, cancel_at, are_spans
):
    changes = [change for change, length in runs for _ in range(length)]
    base, cancel = span() if are_spans else evaluation(), threading.Event()

    def rows():
        for line, change in enumerate(changes, 1):
            if line == cancel_at:
                cancel.set()
            yield base | change | {"span_id": str(line)}

    with Intake(*script) as intake:
        client = ExportClient("desk", agent_url=intake.url, timeout_s=60)
        result = (client.send_spans if are_spans else client.send_evaluations)(
            rows(), cancel=cancel
        )

    def lines_of(wanted):
        return [line for each in result.requests if wanted(each) for line in each.lines]

    sent, failed = lines_of(lambda each: each.ok), lines_of(lambda each: not each.ok)
    invalid = [bad.line for bad in result.invalid]
    assert sorted(sent + failed + invalid) == list(range(1, len(changes) + 1))
    assert (result.sent, result.failed) == (len(sent), len(failed))
    arrived = [*intake.spans, *(each["join_on"]["span"] for each in intake.evaluations)]
    in_doubt = set(lines_of(lambda each: "may have arrived" in (each.error or "")))
    assert sorted(n for each in arrived if (n := int(each["span_id"])) not in in_doubt) == sent


def test_a_request_that_is_too_large_is_split_until_it_fits():
    rows = [span(n, output="x" * (30_000 if n == 7 else 1)) for n in range(120)]
    with Intake(max_bytes=10_000) as intake:
        result = send(intake, rows)
        scores = ExportClient("desk", agent_url=intake.url).send_evaluations([evaluation()] * 300)
    (refused,) = (each for each in result.requests if not each.ok)
    assert (result.sent, list(refused.lines), refused.status_code) == (119, [8], 413)
    assert [line for each in result.requests for line in each.lines] == list(range(1, 121))
    assert intake.span_ids == ids_of(rows[:7] + rows[8:])
    assert scores.sent == len(intake.evaluations) == 300
