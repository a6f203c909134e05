"""A note typed on the screen reaches the models of the real loop."""

import threading

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.jobs.prepare import create_run, plan_run
from llmobs_tui.engine.store.view import RunView
from tests.fakes.model_server import ModelServer, group_by_wanted
from tests.projects import router_project, tickets
from tests.tui.screens.story import EDIT
from tests.tui.screens.user import run_app, use

NOTE = "A parcel is never a billing matter."


def test_a_note_reaches_the_next_describer_proposer_and_judge(tmp_path):
    noted = threading.Event()

    def group_once_noted(asked):
        noted.wait(90)
        return group_by_wanted(asked)

    with ModelServer(synthesizer=group_once_noted, proposer=EDIT) as server:
        project = router_project(
            tmp_path,
            cases=tickets(20),
            scorer={"kind": "judge"},
            model=server.settings(),
            census={"max_described": 3},
            proposer=None,
            max_iterations=1,
        )
        folder = create_run(plan_run(load_experiment(project)))
        before = {}

        async def steps(user):
            await user.sees("3 described, in no bucket")
            await user.press("enter", "n")
            await user.type(NOTE)
            await user.press("ctrl+s")
            await user.sees("not used")
            before.update({r: len(server.asked(r)) for r in ("describer", "proposer")})
            assert not any(NOTE in asked.text for asked in server.requests)
            await user.press("shift+tab", "d")
            noted.set()
            await user.sees("✓ completed", "✓ in use")
            await user.press("2", "g", "j")
            await user.sees("Iteration 1", "Notes changed the judge")

        use(run_app(RunView.attach(folder), drive=True), steps)
        for role, count in before.items():
            assert NOTE in server.asked(role)[count].block("domain_notes"), role
        # The judge gets it with its next whole pass, and not in a probe.
        assert NOTE in server.asked("judge")[-1].block("domain_notes")
