"""Reading a re-run beside its log or another version, and what goes with a conversation."""

import pytest

from llmobs_tui.engine.core.conversation import messages_of
from llmobs_tui.engine.data.labels import LabelFile
from tests.engine.evaluation.talks import assistant, evaluated
from tests.engine.evaluation.talks import user as asks
from tests.engine.reports.reruns import TOOLS, reruns
from tests.fakes.model_server import ModelServer
from tests.tui.screens.test_cases import ada, both_sizes  # noqa: F401
from tests.tui.screens.test_review import one, reviewing
from tests.tui.screens.user import run_app, use


@pytest.fixture
def run(story, tmp_path):
    return reruns(tmp_path)


async def open_case(user, *keys):
    await user.sees("Scorecard")
    await user.press("3")
    await user.sees("Cases · default")
    await user.press(*keys, "enter")


def are_beside(user, left, right):
    return any(0 <= row.find(left) < row.rfind(right) for row in user.lines)


@both_sizes
def test_a_rerun_stands_beside_another_version_and_its_log(run, looks, size):
    async def steps(user):
        await open_case(user)
        await user.sees("at 5 (cause: the app): Cancelled unasked.", "message 5 of 0–9")
        assert are_beside(user, "cancel_order", "Shall I" if size[0] > 80 else "it?")
        await user.press("right_square_bracket", "vertical_line")
        await looks(
            user, "log", "3 shared messages (1 simulated)", "failed", without=["can I help"]
        )
        assert are_beside(user, "It has not left yet.", "Shall I cancel it?")
        assert are_beside(user, "Bye.", "No, keep it.")
        await user.click("3 shared messages")
        await user.press("j", "enter")
        await user.sees("The logged policy.", "1 logged definition: get_order", "can I help")
        await user.press("vertical_line")
        await user.sees("6 simulated No, keep it.", "| side by side", without=["Bye."])

    use(run_app(run.view()), steps, size)


def test_the_keys_reach_both_sides_and_a_mark_only_the_reruns(run):
    async def steps(user):
        await open_case(user)
        await user.press("vertical_line", "slash", *"how can", "enter")
        await user.sees("▌ 1 agent How can I help?")
        await user.press("escape", "slash", *"bye", "enter")
        await user.sees("▌6 user", "message 6 of 0–6")
        await user.press("m", "tab")
        await user.sees("▌8 user simulated", without=["user ✗"])
        await user.press("k", "m", "f", *"Rash.", "enter", "left")
        await user.sees("▌7 agent ✗")

    use(run_app(run.view()), steps)
    (label,) = LabelFile(run.folder.path / "labels.jsonl").current_labels.values()
    assert (label.id[:6], label.message) == ("parts@", 7)


def test_each_rerun_says_how_it_stopped(run):
    async def steps(user):
        await user.sees("Scorecard")
        await user.press("3")
        await user.sees("I am customer 1. / Where", "Wants <b>order 9</b> back.", "cut short")
        await user.press("j", "enter")
        await user.sees("the same as careful", "I am customer 1.")
        await user.press("vertical_line", "vertical_line")
        await user.sees("ended in an error · 2 turns", "simulated Order 7?", "The app failed: Key")
        await user.press("right")
        await user.sees("simulator failed", "Not the app's fault.")
        await user.press("right")
        await user.sees("3 function ▸ get_order", "never answered", without=["(empty)"])
        await user.press("right")
        await user.sees("scenario Wants <b>", "0 simulated I want it back.", "past max_turns")

    use(run_app(run.view()), steps)


def test_a_mark_on_a_rerun_of_a_text_has_the_describers_number(tmp_path):
    source = "def run(messages):\n    return f'Answer {len(messages)}.'\n"
    with ModelServer(simulator={"message": "Hello", "done": True}) as server:
        made = evaluated(
            tmp_path,
            rows=[{"id": "c0", "input": "Hello"}],
            source=source,
            server=server,
            conversation={"replay": "simulated"},
        )

    async def steps(user):
        await open_case(user)
        await user.sees("0 user Hello", "2 simulated Hello")
        await user.press("G", "m", "f", *"No.", "enter")
        await user.sees("fail at 3")

    use(run_app(made.view), steps)
    output = made.output()
    assert messages_of("Hello", output.trace, output.output)[3] == assistant("Answer 3.")


def test_review_shows_the_tools_what_is_unread_and_a_doubt(tmp_path, looks):
    hologram = {"type": "hologram", "frames": ["[b]wave[/b]"]}
    asked = asks([{"type": "text", "text": "Look at this."}, hologram])
    doubts = {"doubts": ["A title call may be the answer."]}
    review = one(tmp_path, [asked, assistant("I see.")], tools=TOOLS, metadata=doubts)

    async def steps(user):
        await user.sees("▲ Unsure of this reading: A title call", "▸ 1 logged definition")
        await user.press("enter", "j", "j", "enter")
        await looks(user, "opened", "Finds an order.", '0 unread ▾ part "hologram"', "[b]wave[/b]")

    reviewing(review, steps)
