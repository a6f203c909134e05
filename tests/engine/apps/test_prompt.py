import threading

import pytest

from llmobs_tui.engine.apps.prompt_app import Prompt, PromptApp
from llmobs_tui.engine.models import calling
from tests.engine.models.rig import staged
from tests.fakes.model_server import ModelServer, Refusal, Reply
from tests.projects import proposer, router_project, run_here, view_of

SYSTEM = "Route it. [b]{braces}</b>\n"
PRICE = {"price": {"input": 10, "output": 100}}
every_dialect = pytest.mark.parametrize("provider", ["openai", "responses", "anthropic"])


def answer_of(rig, tmp_path, case_input="Capital?", system="Be brief."):
    (tmp_path / "system.md").write_text(system)
    app = PromptApp(Prompt(tmp_path / "system.md"), rig.models.for_role("app"))
    return rig.run(app.answer(case_input))


def prompt_project(tmp_path, server, cases):
    edit = proposer("open('system.md', 'a').write('Say billing.')")
    return router_project(
        tmp_path,
        cases=[{"input": each, "expected_output": "billing"} for each in cases],
        files={"system.md": SYSTEM, "propose.py": edit},
        files_to_optimize=["system.md"],
        max_iterations=1,
        app={"prompt": "system.md"},
        model=server.settings(),
    )


def test_each_version_of_the_file_is_the_system_prompt_and_a_chat_is_the_messages(tmp_path):
    chats = [
        [{"role": role, "content": f"{role} {n}"} for role in ("user", "assistant", "user")]
        for n in range(10)
    ]
    texts = [f"ticket {n}" for n in range(10)]

    def answer(asked):
        return "billing" if "Say billing." in asked.body["messages"][0]["content"] else "other"

    with ModelServer(app=answer) as server:
        result = run_here(prompt_project(tmp_path, server, [*chats, *texts]))
        sent = [asked.body["messages"] for asked in server.asked("app")]
    assert result["final_result"]["held_out"]["delta"] == 1
    assert {messages[0]["content"] for messages in sent} == {SYSTEM, SYSTEM + "Say billing."}
    wanted = [*chats, *([{"role": "user", "content": text}] for text in texts)]
    assert {str(messages[1:]) for messages in sent} == set(map(str, wanted))


def test_a_refused_request_leaves_its_case_unscored(tmp_path):
    with ModelServer(app="billing") as server:
        server.script(Refusal(400, "The ticket is too long."), role="app")
        result = run_here(prompt_project(tmp_path, server, [f"ticket {n}" for n in range(10)]))
    first_pass = view_of(result).state.evaluations[0].passes[0]
    [error] = first_pass.app_errors.values()
    assert "The ticket is too long." in error


@every_dialect
@pytest.mark.parametrize(
    "reply",
    [
        "<think>Maybe Rome.</think> Lisbon",
        "Maybe Rome.\n</think>\n\nLisbon",
        Reply("Lisbon", thoughts="Maybe Rome."),
    ],
)
def test_thoughts_go_to_the_trace(tmp_path, provider, reply):
    with staged(tmp_path, settings={"provider": provider}, app=reply) as (_, rig):
        result = answer_of(rig, tmp_path)
    assert result.output == "Lisbon"
    assert result.trace == [{"role": "assistant", "content": "", "reasoning": "Maybe Rome."}]


def test_thoughts_that_never_end_are_an_error_and_are_paid_for(tmp_path):
    with staged(tmp_path, settings=PRICE, app="<think>Lisbon, or") as (_, rig):
        result = answer_of(rig, tmp_path)
    assert result.output is None and "before its thoughts do" in result.error
    assert result.cost_usd == pytest.approx(0.002)


@every_dialect
@pytest.mark.parametrize("text", ["Let me look.", None])
def test_a_tool_call_is_in_the_output(tmp_path, provider, text):
    reply = Reply(text, tool_call=("find_order", {"id": 7}))
    with staged(tmp_path, settings={"provider": provider}, app=reply) as (_, rig):
        output = answer_of(rig, tmp_path).output
    function = {"name": "find_order", "arguments": '{"id": 7}'}
    call = {"id": "call_a", "type": "function", "function": function}
    assert output == {"role": "assistant", "content": text, "tool_calls": [call]}


def test_placeholders_are_filled_from_the_input_and_an_unknown_one_warns_once(tmp_path):
    system = 'In {{language}}, for {{ user.name }}, {{tone}}: {{"a": {{top k}}}}'
    case_input = {"language": "{{top k}} \\1", "user": {"name": "Ana"}, "top k": 3}
    with staged(tmp_path) as (server, rig):
        for _ in range(2):
            answer_of(rig, tmp_path, case_input, system)
        (warning,) = rig.state.warnings
        answer_of(rig, tmp_path, "plain text", "In {{language}}.")
    assert server.requests[0].system == 'In {{top k}} \\1, for Ana, {{tone}}: {{"a": 3}}'
    assert "system.md holds {{tone}}" in warning
    assert server.requests[-1].system == "In {{language}}."


@every_dialect
def test_a_case_has_its_cost_and_tokens(tmp_path, provider, monkeypatch):
    monkeypatch.setattr(calling, "FIRST_BACKOFF_S", 0)
    with staged(tmp_path, settings=PRICE | {"provider": provider}) as (server, rig):
        server.script(Refusal(500), "Lisbon", Reply("Lisbon", tokens=None))
        known, unknown = answer_of(rig, tmp_path), answer_of(rig, tmp_path)
    assert (known.cost_usd, known.input_tokens, known.output_tokens) == (0.002, 100, 10)
    assert (unknown.cost_usd, unknown.input_tokens, unknown.output_tokens) == (None, None, None)


def test_an_estimate_is_never_given_as_a_cases_cost(tmp_path, monkeypatch):
    monkeypatch.setattr(calling, "FIRST_BACKOFF_S", 0)
    released = threading.Event()
    with staged(tmp_path, settings=PRICE | {"timeout_s": 0.3}) as (server, rig):
        server.script(lambda _: released.wait())
        result = answer_of(rig, tmp_path)
        released.set()
    assert (result.output, result.cost_usd) == ("Capital?", None)
    assert rig.state.usd > 0.002
