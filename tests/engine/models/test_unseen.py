"""What a server or a kill keeps out of sight."""

import pytest

from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.models.chat import ModelError
from llmobs_tui.engine.store.events import CallCharged, CallStarted
from tests.engine.models.rig import staged
from tests.fakes.model_server import Reply


def test_an_answer_to_a_prompt_that_was_cut_to_the_context_is_no_answer(tmp_path):
    with staged(tmp_path) as (server, rig):
        server.script(Reply("Fine.", tokens=(4096, 5)))
        with pytest.raises(ModelError, match=r"read 4,096 tokens.*OLLAMA_CONTEXT_LENGTH"):
            rig.ask(prompt="word " * 20_000)
        # Some gateways count in their own way.
        server.script(Reply("Fine.", tokens=(700, 5)))
        assert rig.ask(prompt="word " * 20_000) == "Fine."
        assert "seems to cut long prompts" in rig.state.warnings[0]


def test_calls_in_flight_at_a_kill_are_charged_an_estimate_once(tmp_path):
    async def nothing(driver):
        pass

    with staged(tmp_path) as (_, rig):
        for event in [*[CallStarted(role="judge")] * 4, CallCharged(role="judge", usd=0.25)]:
            rig.journal.record(event)
        for _ in range(2):
            Driver(rig.journal, BudgetConfig()).run(nothing)
            assert (rig.state.usd, rig.state.spend["judge"].estimated_usd) == (1, 0.75)
