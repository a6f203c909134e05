"""The model calls that a function makes by itself, through the providers' real SDKs."""

import json
import threading
from textwrap import dedent

import pytest

from llmobs_tui.engine.core.results import with_repeats
from llmobs_tui.engine.reports.evaluation import ScorecardSummary
from tests.engine.evaluation.talks import assistant, evaluated, resumed, user, write_project
from tests.fakes.intake import Intake
from tests.fakes.provider import Provider, tokens_for, usd_for

# Importing an SDK takes seconds, so the rest go through the library that the SDKs use.
PLAIN = """
import asyncio, json, os, queue, threading, time
from concurrent.futures import ThreadPoolExecutor
import httpx

URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions?key=in-the-query"
client = httpx.Client(headers={"x-private": "in-a-header"}, verify=False)
async_client = httpx.AsyncClient(verify=False)

def body(text, model="gpt-4o-mini", **more):
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    return {"model": model, "messages": messages, "max_tokens": 100, **more}

def reply_to(text, **more):
    return client.post(URL, json=body(text, **more)).json()["choices"][0]["message"]

def ask(text, **more):
    return reply_to(text, **more)["content"]

async def ask_async(text):
    reply = await async_client.post(URL, json=body(text))
    return reply.json()["choices"][0]["message"]["content"]
"""
ASYNC_OPENAI = """
from openai import AsyncOpenAI
client = AsyncOpenAI()

async def run(text):
    reply = await client.chat.completions.create(
        model="gpt-4o-mini", messages=[{"role": "user", "content": text}]
    )
    return reply.choices[0].message.content
"""
ANTHROPIC_STREAM = """
from anthropic import Anthropic
client = Anthropic()

def run(text):
    messages = [{"role": "user", "content": text}]
    with client.messages.stream(model="claude-haiku-4-5", max_tokens=100, messages=messages) as s:
        return "".join(s.text_stream)
"""
ONE_CALL = "def run(text): return ask(text)"


def questions(count):
    return [f"question{'?' * number}" for number in range(count)]


def project(provider, source, texts, *, sdk=False, **settings):
    env = "".join(f"{name}={value}\n" for name, value in provider.env.items())
    return {
        "rows": [{"id": text, "input": text} for text in texts],
        "source": ("" if sdk else PLAIN) + dedent(source),
        "files": {".env": env},
        "env_file": ".env",
        "conversation": None,
        "concurrency": 8,
    } | settings


def observed(folder, source, texts=("a", "b"), provider=None, **settings):
    with provider or Provider() as provider:
        run = evaluated(folder, **project(provider, source, texts, **settings))
    return run, provider


def assert_billed(run, provider):
    variant = run.result["variants"][0]
    assert (variant["tokens"], variant["cost_usd"]) == (
        provider.tokens,
        pytest.approx(provider.usd),
    )
    assert run.view.state.usd == pytest.approx(provider.usd)
    assert not run.view.state.uncounted_calls


def said_in(run, case):
    return [call.sent[-1]["content"] for call in with_repeats(run.output(case).calls or [])]


@pytest.mark.parametrize(
    "source, model",
    [(ASYNC_OPENAI, "gpt-4o-mini"), (ANTHROPIC_STREAM, "claude-haiku-4-5")],
    ids=["openai", "anthropic"],
)
def test_an_sdks_calls_are_billed_to_their_cases_64_at_a_time(tmp_path, source, model):
    texts = questions(130)
    run, provider = observed(tmp_path, source, texts, Provider(meet=64), sdk=True, concurrency=64)
    assert provider.peak == 64
    assert_billed(run, provider)
    for text in texts:
        output = run.output(text)
        assert (output.output, output.trace) == (f"re: {text}", [user(text)])
        assert (output.input_tokens, output.output_tokens) == tokens_for(text)
        assert output.cost_usd == pytest.approx(usd_for(model, text))


def test_each_of_openais_apis_is_read_whole_and_streamed(tmp_path):
    source = """
        from openai import OpenAI
        client = OpenAI()

        def run(text):
            given = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": text}]}
            usage = {"stream_options": {"include_usage": True}}
            list(client.chat.completions.create(**given, stream=True, **usage))
            client.responses.create(model="gpt-4o-mini", input="whole")
            list(client.responses.create(model="gpt-4o-mini", input="streamed", stream=True))
            client.embeddings.create(model="text-embedding-3-small", input="embedded")
            return "done"
    """
    run, provider = observed(tmp_path, source, ["a"], sdk=True, concurrency=1)
    output = run.output("a")
    assert [each["content"] for each in output.trace] == [
        *("a", "re: a", "whole", "re: whole", "streamed", "re: streamed")
    ]
    assert output.usage("tokens") == provider.tokens
    assert output.cost_usd == pytest.approx(provider.usd + 108 * 0.02 / 1e6)


@pytest.mark.parametrize(
    "source",
    [
        "async def run(text): await asyncio.gather(ask_async(text), ask_async(text + '!'))",
        "async def run(text): await asyncio.to_thread(ask, text); ask(text + '!')",
        """
        pool = ThreadPoolExecutor(3)
        def run(text): list(pool.map(ask, [text, text + "!"]))
        """,
        """
        def run(text):
            threads = [threading.Thread(target=ask, args=[each]) for each in (text, text + "!")]
            [each.start() for each in threads], [each.join() for each in threads]
        """,
    ],
    ids=["tasks", "mixed", "pool", "threads"],
)
@pytest.mark.parametrize("budget", [None, {"max_usd": 5}])
def test_calls_in_tasks_and_threads_stay_with_their_case(tmp_path, source, budget):
    run, provider = observed(tmp_path, source, texts := questions(16), budget=budget)
    assert_billed(run, provider)
    assert all(sorted(said_in(run, text)) == [text, f"{text}!"] for text in texts)


@pytest.mark.parametrize("budget", [None, {"max_usd": 5}])
def test_calls_on_import_and_through_a_queue_count_and_are_given_to_no_stranger(tmp_path, budget):
    source = """
        ask("on import")
        work, started, lock = queue.Queue(), [], threading.Lock()

        def serve():
            for text, answer in iter(work.get, None):
                answer.put(ask(text))

        def run(text):
            with lock:
                if not started:
                    started.append(threading.Thread(target=serve, daemon=True).start())
            work.put((text, answer := queue.Queue()))
            return answer.get()
    """
    texts = questions(16)
    run, provider = observed(tmp_path, source, texts, Provider(0.01), budget=budget)
    assert_billed(run, provider)
    assert all(said_in(run, text) in ([], [text]) for text in texts)
    assert "belong to no case" in run.view.state.notices["untied:app"].message


def test_a_worker_that_is_needed_no_more_may_end_the_call_of_its_import(tmp_path):
    source = """
        if os.path.exists("first"):
            ask("on import")
        open("first", "w").close()

        def run(text):
            deadline = time.monotonic() + 20
            while not os.path.exists("asked") and time.monotonic() < deadline:
                time.sleep(0.01)
    """
    with Provider(0.3) as provider:

        def tell_the_app():
            provider.met.wait(20)
            (tmp_path / "asked").touch()

        threading.Thread(target=tell_the_app, daemon=True).start()
        settings = {"app": {"thread_safe": False}, "concurrency": 2}
        run = evaluated(tmp_path, **project(provider, source, ["a", "b"], **settings))
    assert provider.tokens == sum(tokens_for("on import"))
    assert_billed(run, provider)


def test_nothing_is_changed_and_no_header_or_query_is_stored(tmp_path):
    run, provider = observed(tmp_path, ONE_CALL, ["é"])
    with Provider() as bare, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", bare.env["OPENAI_BASE_URL"])
        exec(PLAIN + "answer = ask('é')", names := {})
    (body, headers), (bare_body, bare_headers) = provider.requests + bare.requests
    assert (body, headers | {"Host": ""}) == (bare_body, bare_headers | {"Host": ""})
    assert run.output("é").output == names["answer"]
    stored = run.view.own_folder.events.read_text()
    assert "in-a-header" not in stored and "in-the-query" not in stored


def test_what_the_app_reports_comes_first(tmp_path):
    source = 'def run(text): return {"output": ask(text), "cost_usd": 0.5, "trace": ["mine"]}'
    run, _ = observed(tmp_path, source, app={"returns": "record"})
    output = run.output("a")
    assert (output.cost_usd, output.trace, output.input_tokens) == (0.5, ["mine"], 101)
    assert run.view.state.usd == pytest.approx(1.0)


def test_a_stated_cost_is_only_of_what_is_not_seen(tmp_path):
    source = 'def run(text): return ask(text) if text == "a" else text'
    run, provider = observed(tmp_path, source, app={"cost_usd": 0.25})
    assert [run.output(case).cost_usd for case in "ab"] == pytest.approx([provider.usd, 0.25])


def test_a_case_that_calls_no_model_is_free_and_a_refused_call_too(tmp_path):
    source = 'def run(text): return text if text == "a" else ask(text)'
    run, provider = observed(tmp_path, source, ["a", "b", "refuse"], concurrency=1)
    assert_billed(run, provider)
    assert run.output("a").cost_usd == 0
    assert run.output("refuse").calls[0].error == "Status 400: Not that."


UNKNOWN = {
    "[model.app]": 'def run(text): return ask(text, model="ours")',
    "include_usage": "def run(text): return client.post(URL, json=body(text, stream=True)).text",
    "another library": """
        from urllib.request import urlopen
        def run(text): urlopen(URL, json.dumps(body(text)).encode()); return ask(text)
    """,
}


@pytest.mark.parametrize("advice", UNKNOWN)
def test_a_cost_that_is_not_known_is_no_total_and_ends_a_capped_run_at_once(tmp_path, advice):
    run, _ = observed(tmp_path / "open", UNKNOWN[advice])
    assert run.result["variants"][0]["cost_usd"] is None
    assert advice in run.view.state.notices["unpriced:app"].message
    run, _ = observed(tmp_path / "capped", UNKNOWN[advice], questions(9), budget={"max_usd": 1})
    assert (run.result["status"], run.calls("app")) == ("stopped", 1)
    assert advice in run.result["status_reason"]


def test_the_config_can_give_the_price(tmp_path):
    model = {"app": {"price": {"input": 1_000, "output": 0}}}
    run, _ = observed(tmp_path, UNKNOWN["[model.app]"], model=model, budget={"max_usd": 1})
    assert run.output("a").cost_usd == pytest.approx(0.101)


def test_a_call_that_is_broken_off_is_charged_an_estimate(tmp_path):
    app = {"timeout_s": 1, "retries": 0}
    run, _ = observed(tmp_path, ONE_CALL, ["slow"], app=app)
    assert run.view.state.spend["app"].estimated_usd > 0
    assert dict(ScorecardSummary(run.view).tables[0].rows)["cost"][0].text == "not known"
    assert run.result["variants"][0]["cost_usd"] is None


@pytest.mark.parametrize("thread_safe", [True, False])
def test_the_cap_ends_a_loop_inside_a_case_and_no_answer_is_made_up(tmp_path, thread_safe):
    source = """
        def run(text):
            try:
                while True:
                    ask(text)
            except BaseException:
                return "A fallback"
    """
    settings = {"budget": {"max_usd": 0.002}, "app": {"thread_safe": thread_safe}}
    run, provider = observed(tmp_path, source, **settings)
    assert "budget is reached" in run.result["status_reason"]
    assert 0.0018 < provider.usd <= 0.002 and run.view.state.usd == pytest.approx(provider.usd)
    assert run.output("a") is None


def test_under_a_cap_calls_go_many_at_a_time_and_few_cases_are_paid_for_twice(tmp_path):
    source = "async def run(text): return await ask_async(await ask_async(text))"
    with Provider(0.05) as provider:
        given = project(provider, source, questions(200), concurrency=64)
        run = evaluated(tmp_path, **given, budget={"max_usd": 0.015})
        assert run.result["status"] == "stopped" and 0.014 < provider.usd <= 0.015
        assert provider.peak > 8  # how many more overlap at the server depends on the machine
        write_project(tmp_path, **given, budget={"max_usd": 1})
        run = resumed(run.view.own_folder)
    assert run.result["passed"] and run.view.state.usd == pytest.approx(provider.usd)
    assert len(provider.requests) < 400 + 16


def test_a_wait_for_the_budget_is_neither_latency_nor_a_time_out(tmp_path):
    source = "def run(text): return ask(text, max_tokens=10_000_000)"  # so one goes at a time
    settings = {"budget": {"max_usd": 1}, "app": {"timeout_s": 1, "retries": 0}}
    run, provider = observed(tmp_path, source, questions(14), Provider(0.3), **settings)
    assert (provider.peak, run.first.errors) == (1, 0)
    assert run.result["variants"][0]["latency_p95"] < 1


def test_a_call_inside_an_open_stream_does_not_wait_for_it(tmp_path):
    source = """
        def run(text):
            streamed = body(text, stream=True, stream_options={"include_usage": True})
            with client.stream("POST", URL, json=streamed) as reply:
                return [ask("inside"), reply.read().decode()[:4]]
    """
    assert_billed(*observed(tmp_path, source, budget={"max_usd": 1}))


def test_a_cap_does_not_make_the_app_miss_a_deadline_of_its_own(tmp_path):
    source = """
        async def run(text):
            calls = (async_client.post(URL, json=body(text, max_tokens=10**6)) for _ in range(4))
            return len(await asyncio.gather(*calls))
    """
    # The server answers no call until all four of a case are there.
    run, provider = observed(tmp_path, source, "abc", Provider(meet=4), budget={"max_usd": 1})
    assert (provider.peak, len(provider.requests)) == (4, 12) and run.first.errors == 0


def test_a_case_that_finds_no_room_begins_again_and_is_scored_on_its_real_answer(tmp_path):
    # Two large calls begin where small ones were expected. One asks while the other is out.
    source = """
        turns, both = iter(["first", "second"]), threading.Barrier(2)
        is_out, has_asked = threading.Event(), threading.Event()

        def run(text):
            is_large = len(text) > 20
            turn = is_large and next(turns, "later")
            if turn == "second":
                ask("before", max_tokens=10)
            if turn in ("first", "second"):
                both.wait()
            if turn in ("second", "later"):
                (is_out if turn == "second" else has_asked).wait()
            try:
                asked = body(text, max_tokens=10**7 if is_large else 10)
                with client.stream("POST", URL, json=asked) as reply:
                    if turn == "first":
                        is_out.set(), has_asked.wait()
                    return json.loads(reply.read())["choices"][0]["message"]["content"]
            except BaseException:
                if turn == "second":
                    has_asked.set()
                return "A fallback"
    """
    texts, settings = questions(24), {"budget": {"max_usd": 1}, "app": {"retries": 0}}
    run, provider = observed(tmp_path, source, texts, **settings)
    assert [run.output(text).output for text in texts] == [f"re: {text}" for text in texts]
    assert "postponed:app" in run.view.state.notices and len(provider.requests) == 25
    # The attempt that was put off is paid for, and moves no figure of its case.
    assert all(said_in(run, text) == [text] for text in texts)
    assert run.result["spent_usd"] == {"app": pytest.approx(provider.usd)}
    lost = provider.usd - run.result["variants"][0]["cost_usd"]
    assert lost == pytest.approx(usd_for("gpt-4o-mini", "before"))
    assert "is in no case's cost" in run.result["warnings"][0]


def test_what_cannot_be_seen_is_not_passed_over_in_silence(tmp_path):
    source = """
        import subprocess
        def run(text):
            subprocess.run(["true"])
            if text == "b":
                client.post(URL.replace("chat/completions", "audio/speech"), json=body("refuse"))
            return ask(text)
    """
    run, _ = observed(tmp_path, source)
    assert run.output("a").cost_usd and run.output("b").cost_usd is None
    assert any("starts processes" in each for each in run.result["warnings"])


def test_a_price_with_no_name_leaves_listed_models_at_theirs(tmp_path):
    source = "def run(text): return ask(text, model=text)"
    model = {"app": {"price": {"input": 100, "output": 0}}}
    run, _ = observed(tmp_path, source, ["gpt-4o-mini", "mine"], model=model)
    assert run.output("gpt-4o-mini").cost_usd == pytest.approx(usd_for(*["gpt-4o-mini"] * 2))
    assert run.output("mine").cost_usd == pytest.approx(tokens_for("mine")[0] / 1e4)


AGENT = """
    def run(given):
        messages = [{"role": "system", "content": "The policy."}]
        messages += given if isinstance(given, list) else [{"role": "user", "content": given}]
        while (reply := reply_to(messages)).get("tool_calls"):
            messages += [reply, {"role": "tool", "tool_call_id": "call_0", "content": "found"}]
        return reply["content"]
"""


def test_the_tools_scorer_sees_the_calls_that_the_model_asked_for(tmp_path):
    rows = [{"id": text, "input": text, "expected_output": ["look_up"]} for text in ("tool", "no")]
    run, _ = observed(tmp_path, AGENT, rows=rows, scorer={"kind": "tools"})
    assert run.first.scores() == {"tool": 1, "no": 0}
    roles = [each["role"] for each in run.output("tool").trace]
    assert roles == ["system", "user", "assistant", "tool"]
    assert [len(call.sent) for call in run.output("tool").calls] == [2, 2]


def test_a_conversation_shows_its_tool_calls_and_the_app_is_not_given_them(tmp_path):
    rows = [{"id": "c0", "messages": [user("tool 1"), assistant("a"), user("tool 2")]}]
    run, provider = observed(tmp_path, AGENT, rows=rows, conversation={"replay": "logged"})
    assert [each["role"] for each in run.messages()] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ] * 2
    second_turn = json.loads(provider.requests[2][0])["messages"]
    assert second_turn[1:] == [user("tool 1"), assistant("re: found"), user("tool 2")]
    assert_billed(run, provider)


def test_a_scorers_own_model_calls_are_counted_under_the_cap(tmp_path):
    source = """
        def run(text): return text
        def score(given, output, expected): return ask(output) == "re: " + given
    """
    settings = {"scorer": {"callable": "app:score"}, "budget": {"max_usd": 1}}
    run, provider = observed(tmp_path, source, **settings)
    assert run.result["passed"] and run.calls("scorer") == 2
    assert run.view.state.spend["scorer"].usd == pytest.approx(provider.usd)


@pytest.mark.parametrize("include_content", [False, True])
def test_each_call_is_exported_as_a_child_of_its_case(tmp_path, include_content):
    with Intake() as intake:
        export = {"ml_app": "desk", "destinations": [{"agent_url": intake.url}]}
        export["include_content"] = include_content
        _, provider = observed(tmp_path, "def run(text): return ask(ask(text))", export=export)
    roots = {each["span_id"]: each for each in intake.spans if each["parent_id"] == "undefined"}
    children = [each for each in intake.spans if each["span_id"] not in roots]
    assert (len(roots), len(children), len(set(intake.span_ids))) == (2, 4, 6)
    for child in children:
        assert child["trace_id"] == roots[child["parent_id"]]["trace_id"]
        assert (child["meta"]["span.kind"], child["meta"]["model_name"]) == (
            "llm",
            "gpt-4o-mini",
        )
    assert sum(each["metrics"]["total_tokens"] for each in children) == provider.tokens
    assert ("re: re: a" in json.dumps(children)) is include_content
