import pytest

from llmobs_tui.engine.core.case import Failure
from llmobs_tui.engine.core.messages import tool_call, tool_result
from llmobs_tui.engine.review.describer import LONGEST_CONVERSATION, ModelDescriber
from llmobs_tui.engine.review.embedded import _end_of_conversation
from tests.engine.models.rig import staged

ASKS = {"role": "assistant", "content": None, "tool_calls": [tool_call("a", "refund", {"id": 7})]}
FAILURE = Failure(
    id="1",
    input=[
        {"role": "system", "content": "Be kind. " * 20_000},
        {"role": "user", "content": "Refund me."},
    ],
    trace=[ASKS, tool_result("a", "Too late.", failed=True)],
    output="It is refunded.",
    expected="A refund.",
)


@pytest.fixture(scope="module")
def describe(tmp_path_factory):
    with staged(tmp_path_factory.mktemp("run")) as (server, rig):

        def describe(reply, failure=FAILURE):
            server.script(reply)
            describer = ModelDescriber(rig.models.for_role("describer"), "", "Help customers.")
            return rig.run(describer.describe(failure, [])), server.requests[-1]

        yield describe


def test_a_conversation_is_shown_as_numbered_steps_whatever_its_system_prompt(describe):
    _, asked = describe("Lied.")
    shown = asked.block("datapoint_conversation")
    assert len(shown) <= LONGEST_CONVERSATION and asked.block("datapoint_input") is None
    assert "[3] tool refund, FAILED\n| Too late.\n[4] assistant\n| It is refunded." in shown
    questions = ('"wanted"', '"ended"', '"message"', '"cause"')
    assert sorted(questions, key=asked.text.rindex) == list(questions)


def test_the_policy_and_the_tools_are_shown_though_the_app_had_its_own(describe):
    tools = [{"type": "function", "function": {"name": "refund", "description": "Pays back."}}]
    failure = FAILURE.replace(input="Refund me.", system="Refund within 30 days.", tools=tools)
    shown = describe("Lied.", failure)[1].block("datapoint_conversation")
    assert all(text in shown for text in ("within 30 days", "Pays back.", "[0] user\n| Refund me."))


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("app", "app"),
        ("Customer", "user"),
        ("outside service", "outside"),
        ("none", "none"),
        ("?", None),
        (None, None),
    ],
)
def test_a_cause_is_one_of_four_or_unknown(describe, said, cause):
    assert describe({"description": "Lied.", "cause": said})[0].cause == cause


@pytest.mark.parametrize(
    ("reply", "text", "message", "doubt"),
    [
        ({"description": "Lied.", "message": 4, "reference_doubt": None}, "Lied.", 4, ""),
        ('So:\n```json\n{"Description": "Lied.", "message": "[4]"}\n```', "Lied.", 4, ""),
        (
            {"description": "Lied.", "reference_doubt": "It was late."},
            "Lied.",
            None,
            "It was late.",
        ),
        ({"description": "Lied.", "message": 5, "reference_doubt": "None."}, "Lied.", None, ""),
        ({"description": "Lied.", "message": 0, "reference_doubt": False}, "Lied.", None, ""),
        ({"description": "Lied.", "message": -1}, "Lied.", None, ""),
        ({"description": "Lied.", "message": True}, "Lied.", None, ""),
        ("Lied in message 4.", "Lied in message 4.", 4, ""),
        ('Gave {"description": "x"}.', 'Gave {"description": "x"}.', None, ""),
    ],
)
def test_a_reply_is_json_or_text_and_what_it_cites_is_checked(
    describe, reply, text, message, doubt
):
    described, _ = describe(reply)
    assert (described.text, described.message, described.reference_doubt) == (text, message, doubt)


def test_no_step_is_cited_and_no_reference_doubted_where_there_is_none(describe):
    reply = {"description": "Lied.", "message": 0, "reference_doubt": "Odd."}
    described, asked = describe(reply, Failure(id="1", input="Hi", output="No"))
    assert (described.message, described.reference_doubt) == (None, "")
    assert '"message"' not in asked.text and "reference_doubt" not in asked.text


def test_the_embedded_model_gets_the_end_of_a_conversation_even_after_a_goodbye():
    answer, goodbye = (
        {"role": "assistant", "content": FAILURE.output},
        {"role": "user", "content": "Bye"},
    )
    ended = Failure(id="1", input=[*FAILURE.input, *FAILURE.trace, answer, goodbye], trace=[])
    thanked = ended.replace(output="You are welcome.")
    for end in map(_end_of_conversation, (FAILURE, ended, thanked)):
        assert (end.input, end.trace, end.output) == (
            "Refund me.",
            "A tool failed: Too late.",
            FAILURE.output,
        )
