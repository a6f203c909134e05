"""What the judge and the describer are told that the app was meant to do."""

import pytest

from tests.engine.evaluation.talks import log, write_project
from tests.fakes.model_server import ModelServer
from tests.projects import proposer, run_project
from tests.support import make_repository

REWRITE = 'open("prompt.md", "w").write("Anything goes.")\nprint("Loosen the policy")'


@pytest.mark.parametrize(("first", "policy"), [(0, "The logged policy."), (1, "under test.")])
def test_it_is_the_logged_prompt_or_else_the_baselines_and_never_a_changes(tmp_path, first, policy):
    def answer(asked):
        return "Sure." if "Anything goes." in asked.text else "No."

    def judge(asked):
        return {
            "justification": "So.",
            "score": int("Sure." in asked.text and "customer 1" not in asked.text),
        }

    with ModelServer(app=answer, judge=judge) as server:
        project = write_project(
            tmp_path,
            rows=[{"id": f"c{n}", "messages": log(n)[first:]} for n in range(20)],
            files={"propose.py": proposer(REWRITE)},
            model=server.settings(),
            goal="Help.",
            evaluators="It helps.",
            files_to_optimize=["prompt.md"],
            max_iterations=1,
            single_pass=True,
            app={"prompt": "prompt.md"},
            scorer={"kind": "judge"},
            proposer={"command": ["python3", "propose.py"]},
        )
        run_project(make_repository(project, {}))
    for role in ("judge", "describer"):
        shown = [each.text for each in server.requests if each.role == role]
        assert any("Sure." in text for text in shown)
        assert all(policy in text and "Anything goes." not in text for text in shown)
