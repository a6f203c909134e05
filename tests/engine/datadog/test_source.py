"""Cases in: the same contract on every backend."""

import json

import pytest

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import DatadogConfig
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.datadog.source import load_datadog_cases, recent_conversations
from tests.engine.datadog.rig import on_clients
from tests.fakes.datadog.account import BROWSE_CAP
from tests.fakes.datadog.server import Pup, Reply, Status
from tests.fakes.datadog.tools import Tools
from tests.projects import tickets

SYSTEM = {"role": "system", "content": "Route the ticket."}
CUSTOM_SCORER = {"callable": "checks:score"}
# mcp reads data sets through rest.
on_dataset_readers = pytest.mark.parametrize("client", ["rest", "pup"])


def said(role, text):
    return {"role": role, "content": text}


def exchange(question, answer="billing"):
    return [SYSTEM, said("user", question)], [said("assistant", answer)]


def page(ids, after=""):
    records = [{"id": each, "input": each, "expected_output": "x"} for each in ids]
    return Reply({"data": records, "meta": {"after": after}})


@pytest.fixture(autouse=True)
def dataset(datadog):
    datadog.account.datasets["tickets"] = tickets(60)


@on_clients("pup-wrapped")
def test_a_dataset_is_loaded_whole_and_in_order(rig, datadog, client):
    assert Tools(datadog.account).get_llmobs_dataset_records("tickets")["returned"] == BROWSE_CAP

    loaded = load_datadog_cases(
        rig.experiment(client, dataset_id="tickets", ml_app="ignored", expected_count=60)
    )

    assert loaded.cases == [Case.from_row(row) for row in tickets(60)]
    backend = loaded.backend
    assert (backend.backend_used, backend.backend_version, backend.backend_fallback) in {
        "mcp": [("mcp", "0.9.1", False)],
        "rest": [("rest", "v2", False)],
    }.get(client, [("pup", "1.9.0", False)])
    assert "60 records" in backend.data_note
    assert ("REST paging" in backend.data_note) == (client == "mcp")
    assert sum(each.rows for each in loaded.receipts if each.kind == "dataset") == 60
    assert "Please check" not in str(loaded.receipts)


def test_slices_and_must_pass_find_their_columns_in_a_records_metadata(rig, datadog):
    about = {"channel": "mail", "critical": True}
    datadog.account.datasets["tickets"] = [row | {"metadata": about} for row in tickets(3)]
    settings = {"dataset_id": "tickets", "gate": {"must_pass": "metadata.critical"}}

    loaded = load_datadog_cases(rig.experiment("rest", data={"slices": ["channel"]}, **settings))

    assert loaded.cases[0].metadata == {"channel": "mail", "metadata.critical": True}
    with pytest.raises(InputError, match='no column "chanel"'):
        load_datadog_cases(rig.experiment("rest", data={"slices": ["chanel"]}, **settings))


@on_dataset_readers
def test_data_paths_reach_into_records(rig, datadog, client):
    datadog.account.datasets["nested"] = [
        {"id": "r-1", "input": {"q": "Card lost"}, "metadata": {"team": "cards"}}
    ]
    data = {"input": "input.q", "expected": "metadata.team"}
    loaded = load_datadog_cases(rig.experiment(client, dataset_id="nested", data=data))
    assert loaded.cases == [Case("r-1", "Card lost", "cards")]


@on_dataset_readers
@pytest.mark.parametrize(
    ("faults", "settings", "cause"),
    [
        ([], {"expected_count": 61}, "60 cases, and expected_count is 61"),
        ([], {"dataset_id": "absent"}, "HTTP 404.*dataset absent not found"),
        ([None, Status(400)], {}, "HTTP 400"),
        ([page([])], {}, "has no records"),
        ([page("ab", "-at1"), page("bc")], {}, "record b came twice"),
        ([Reply({"items": []})], {}, "unexpected shape|has no records"),
        ([Reply("<html>Sign in</html>")], {}, "unexpected shape|pup exited with 1"),
    ],
)
def test_a_dataset_that_may_be_partial_stops_the_run(rig, datadog, client, faults, settings, cause):
    datadog.script(*faults, on="records")
    with pytest.raises(InputError, match=cause):
        load_datadog_cases(rig.experiment(client, **{"dataset_id": "tickets"} | settings))


def test_pup_quitting_at_200_pages_is_a_partial_corpus(rig, datadog):
    datadog.account.datasets["tickets"], datadog.account.page_size = tickets(201), 1
    with pytest.raises(InputError, match=r"200 records in 200 pages.*rest"):
        load_datadog_cases(rig.experiment("pup", dataset_id="tickets"))
    assert len(load_datadog_cases(rig.experiment("rest", dataset_id="tickets")).cases) == 201


def test_a_cursor_that_stops_advancing_is_an_error(rig, datadog):
    datadog.script(page("a", "same"), page("b", "same"), on="records")
    with pytest.raises(InputError, match="stopped advancing"):
        load_datadog_cases(rig.experiment("rest", dataset_id="tickets"))


def test_an_empty_page_with_a_new_cursor_is_not_the_end(rig, datadog):
    datadog.script(page("a", "1"), page("", "2"), page("b", "3"), page("", "3"), on="records")
    loaded = load_datadog_cases(rig.experiment("rest", dataset_id="tickets"))
    assert [case.id for case in loaded.cases] == ["a", "b"]


@on_dataset_readers
def test_a_rate_limit_on_a_read_is_waited_out(rig, datadog, client):
    datadog.script(None, Status(429, headers={"Retry-After": "0"}), on="records")
    loaded = load_datadog_cases(rig.experiment(client, dataset_id="tickets"))
    assert len(loaded.cases) == 60
    assert max(each.attempts for each in loaded.receipts) == 2


@pytest.mark.parametrize("client", ["mcp", "rest", "pup-1.8"])
def test_the_case_is_the_llm_span_with_the_most_messages(rig, datadog, client):
    add, guard = datadog.account.add_trace, ([said("user", "Safe?")], [said("assistant", "yes")])
    add("t1", guard, exchange("Card lost", "cards"))
    add("t2", exchange("Deep down"), depth=5)
    add("t3")  # a health check
    add("t4", ("A plain prompt", "sales"))
    add("t5", exchange("First of a tie"), exchange("Second of a tie"))

    ids = ["t5", "t4", "t3", "t2", "t1", "t1"]
    loaded = load_datadog_cases(rig.experiment(client, trace_ids=ids, ml_app="ignored"))

    assert loaded.cases == [
        Case("t1", [SYSTEM, said("user", "Card lost")], "cards"),
        Case("t2", [SYSTEM, said("user", "Deep down")], "billing"),
        Case("t4", "A plain prompt", "sales"),
        Case("t5", [SYSTEM, said("user", "First of a tie")], "billing"),
    ]
    assert loaded.trace_ids == ["t1", "t2", "t3", "t4", "t5"]
    assert "1 left out" in loaded.backend.data_note
    left_out, references = (notice.message for notice in loaded.notices)
    assert "1 of 5 traces" in left_out
    assert left_out.endswith("t3")
    assert "not correctness" in references


@on_clients()
def test_an_app_gives_its_latest_traces_within_the_window(rig, datadog, client):
    datadog.account.page_size = 2
    for hours in range(2, 6):
        datadog.account.add_trace(f"t{hours}", exchange(f"{hours} hours"), age_s=hours * 3600)
    datadog.account.add_trace("other", exchange("Another app"), ml_app="desk-staging", age_s=60)

    def load(**table):
        settings = {"data": {"input": "last_message"}, "scorer": CUSTOM_SCORER}
        return load_datadog_cases(rig.experiment(client, table=table, **settings))

    found = [(case.id, case.input) for case in load(max_traces=3).cases]
    assert found == [(f"t{hours}", f"{hours} hours") for hours in (2, 3, 4)]
    assert load(window="150m").trace_ids == ["t2"]
    with pytest.raises(InputError, match="desk has no traces in the last 1h"):
        load(window="1h")


def test_a_prompt_app_does_not_get_the_recorded_system_prompt(rig, datadog):
    datadog.account.add_trace("t1", exchange("Card lost"))
    model = {"name": "m", "base_url": datadog.url}
    experiment = rig.experiment("rest", trace_ids=["t1"], app={"prompt": "rules.txt"}, model=model)
    assert load_datadog_cases(experiment).cases[0].input == [said("user", "Card lost")]


@on_clients("mcp-with-pup")
def test_a_missing_trace_is_reported_with_the_detail_and_the_window(rig, datadog, client):
    datadog.account.add_trace("old", exchange("Long ago"), age_s=9 * 86400)
    with pytest.raises(InputError, match=r"last 7d: .*no spans found for trace old"):
        load_datadog_cases(rig.experiment(client, trace_ids=["old"]))
    assert bool(rig.pup_calls()) == (client == "pup")
    wider = rig.experiment(client, trace_ids=["old"], table={"window": "2w"})
    assert len(load_datadog_cases(wider).cases) == 1


@on_clients()
@pytest.mark.parametrize("source", [{}, {"trace_ids": ["t1"]}])
def test_an_odd_reply_about_traces_is_never_read_as_no_data(rig, datadog, client, source):
    datadog.account.add_trace("t1", exchange("Card lost"))
    datadog.script(Reply({"results": []}), on="spans")
    with pytest.raises(InputError, match=r"unexpected shape.*results"):
        load_datadog_cases(rig.experiment(client, **source))


def test_messages_that_were_cut_short_make_no_case(rig, datadog):
    datadog.account.add_trace("t1", exchange("Card lost"))
    datadog.script(None, None, Reply({"content": '[{"role": "user", "cont'}), on="spans")
    with pytest.raises(InputError, match="a whole list of messages"):
        load_datadog_cases(rig.experiment("mcp", trace_ids=["t1"]))


def test_a_search_that_timed_out_is_not_taken_for_whole(rig, datadog):
    datadog.script(*[Reply({"data": [], "meta": {"status": "timeout"}})] * 3, on="spans")
    with pytest.raises(InputError, match="partial"):
        load_datadog_cases(rig.experiment("rest"))


def test_traces_with_nothing_to_score_make_no_run(rig, datadog):
    datadog.account.add_trace("t1")
    with pytest.raises(InputError, match="of 1 trace, none has an LLM span"):
        load_datadog_cases(rig.experiment("rest"))


def test_a_failing_mcp_read_falls_back_to_pup(rig, datadog):
    datadog.account.add_trace("t1", exchange("Card lost"))
    datadog.script(None, Status(400), on="spans")
    loaded = load_datadog_cases(rig.experiment("mcp-with-pup", trace_ids=["t1"]))
    assert [case.id for case in loaded.cases] == ["t1"]
    assert (loaded.backend.backend_used, loaded.backend.backend_fallback) == ("pup", True)
    assert "through pup" in loaded.notices[0].message
    assert "HTTP 400" in loaded.notices[0].message


@on_clients()
def test_long_content_is_read_whole(rig, datadog, client):
    long = "Card lost. " * 5000
    datadog.account.add_trace("t1", exchange(long), depth=2)
    datadog.account.add_trace("t2", (long, long), depth=2)
    assert load_datadog_cases(rig.experiment(client, trace_ids=["t1", "t2"])).cases == [
        Case("t1", [SYSTEM, said("user", long)], "billing"),
        Case("t2", long, long),
    ]


def test_content_that_datadog_cuts_anyway_makes_no_case(rig, datadog):
    datadog.account.add_trace("t1", ("A plain prompt", "sales"))
    datadog.script(None, None, Reply({"content": "A pla", "truncated": True}), on="spans")
    with pytest.raises(InputError, match=r"cut the input of span t1-m0.*rest"):
        load_datadog_cases(rig.experiment("mcp", trace_ids=["t1"]))


@pytest.mark.parametrize(
    ("client", "source"),
    [
        ("mcp", {"trace_ids": ["t1"]}),
        ("rest", {"trace_ids": ["t1"]}),
        ("rest", {"dataset_id": "from-traces"}),
    ],
)
def test_a_case_has_openais_tool_calls_and_never_its_own_answer(rig, datadog, client, source):
    call = {"name": "find_card", "arguments": {"id": 7}, "tool_id": "c1", "type": "function"}
    result = {"name": "find_card", "result": "blocked", "tool_id": "c1", "type": "tool_result"}
    sent = [
        said("user", "Card lost"),
        said("assistant", "") | {"tool_calls": [call]},
        said("tool", "") | {"tool_results": [result]},
        said("user", "And now?"),
    ]
    datadog.account.add_trace("t1", (sent, [said("reasoning", "Hm."), said("", "cards")]))
    datadog.account.datasets["from-traces"] = [
        {"id": "r", "input": sent, "expected_output": "cards"}
    ]

    (case,) = load_datadog_cases(rig.experiment(client, **source)).cases

    _, asks, answer, last = case.input
    (asked,) = asks["tool_calls"]
    assert (asked["id"], asked["function"]["name"]) == ("c1", "find_card")
    assert json.loads(asked["function"]["arguments"]) == {"id": 7}
    assert (answer["role"], answer["tool_call_id"], answer["content"]) == ("tool", "c1", "blocked")
    assert (last, case.expected) == (said("user", "And now?"), "cards")


@pytest.mark.parametrize(
    ("pup", "env"),
    [(Pup(output="table"), {}), (Pup(), {"DD_OUTPUT": "table", "PUP_FILTER": ".records[0]"})],
)
def test_pup_prints_json_whatever_its_user_prefers(rig, pup, env):
    experiment = rig.experiment("pup", pup=pup, env=env, dataset_id="tickets")
    assert len(load_datadog_cases(experiment).cases) == 60


@pytest.mark.parametrize("client", ["mcp", "rest"])
def test_recent_conversations_need_no_config(datadog, tmp_path, client):
    add, session = datadog.account.add_trace, ["session_id:s1"]
    first = [SYSTEM, said("user", "Card lost"), said("assistant", "Which?")]
    whole = [*first, said("user", "The red one"), said("assistant", "Blocked.")]
    add("old", exchange("Too old to count"), age_s=500)
    add("t1", (first[:-1], first[-1:]), age_s=400, tags=session)
    add("t2", (whole[:-1], whole[-1:]), age_s=300, tags=session)
    add("t3", exchange("Parcel late", "shipping"), age_s=200)
    settings = DatadogConfig(max_traces=3, **datadog.settings())
    env = datadog.env(tmp_path)

    recent = recent_conversations("desk", env, backend=client, settings=settings)

    assert [each.messages for each in recent.conversations] == [
        [SYSTEM, said("user", "Parcel late"), said("assistant", "shipping")],
        whole,
    ]
    assert "only the latest 3 traces of desk" in recent.notices[0]
    # The workflows' own input, which only `rest` gives, is not what the model was asked.
    assert ["more than one way" in each for each in recent.notices[1:]] == [True] * (
        client == "rest"
    )


@pytest.mark.parametrize(
    ("ml_app", "options", "cause"),
    [("desk OR *", {}, "bare id or name"), ("desk", {"window": "now"}, "a number and a unit")],
)
def test_recent_conversations_refuse_a_bad_request(ml_app, options, cause):
    with pytest.raises(InputError, match=cause):
        recent_conversations(ml_app, {}, **options)
