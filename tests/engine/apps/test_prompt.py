from tests.fakes.model_server import ModelServer, Refusal
from tests.projects import proposer, router_project, run_here, view_of

SYSTEM = "Route it. [b]{braces}</b>\n"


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
