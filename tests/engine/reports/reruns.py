"""An evaluation of re-runs that end in every way, the same each time."""

from llmobs_tui.engine.core.buckets import Bucket, Description
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.results import ConversationCounts
from llmobs_tui.engine.store import events as ev
from tests.engine.evaluation.talks import assistant, called, log, user
from tests.told import Evaluation

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_order",
            "description": "Finds an order.",
            "parameters": {"properties": {"id": {"type": "integer"}}, "required": ["id"]},
        },
    }
]


def simulated(text):
    return user(text) | {"origin": "simulated"}


def result(origin, name, content):
    call, given = called(name, {"id": 7}, content)
    return [call, given | {"origin": origin}]


_GREETED = [assistant("How can I help?")]
_SHARED = [
    *_GREETED,
    simulated("Where is order 7?"),
    *result("recorded", "get_order", "in the warehouse"),
]
_CANCELLED = result("invented", "cancel_order", "cancelled")
_HASTY = [*_SHARED, *_CANCELLED, assistant("I have cancelled it."), simulated("I only asked!")]
_CAREFUL = [*_SHARED, assistant("Shall I cancel it?"), simulated("No, keep it.")]
# By case: the trace, the output, the error, and further counts.
_RERUNS = {
    "parts": (_HASTY, "I am sorry.", None, {"recorded": 1, "invented": 1, "turns": 3}),
    "crash": ([*_GREETED, simulated("Order 7?")], None, "KeyError: 7", {"turns": 2}),
    "lost": (_GREETED, None, "The simulator failed.", {"simulator_failed": True}),
    "loop": (result("function", "get_order", "busy") * 2, "", None, {"cut_short": True}),
    "brief": ([simulated("I want it back.")], "Which?", None, {"cut_short": True}),
}


def reruns(parent):
    """The variant `careful` differs only in the case `parts`, which begins as its log does."""
    logged = {"system": log()[0]["content"], "log": log()[1:], "logged_pass": False, "tools": TOOLS}
    cases = [Case(name, log()[1:2], **logged) for name in ("parts", "crash", "lost", "loop")]
    cases.append(Case("brief", [], scenario="Wants <b>order 9</b> back."))
    config = {"conversation": {"replay": "simulated"}}
    story = Evaluation(parent, cases, ("default", "careful"), config=config)
    careful = {"parts": (_CAREFUL, "It stays.", None, {"recorded": 1, "turns": 3})}
    for number, version in enumerate((_RERUNS, _RERUNS | careful)):
        for case, (trace, output, error, counts) in version.items():
            where = {"evaluation": number, "case": case, "rep": 0}
            calls = sum(each["role"] == "tool" for each in trace)
            counted = ConversationCounts(**{"turns": 1, "tool_calls": calls} | counts)
            story.tell(
                ev.OutputRecorded(
                    output=output, trace=trace, error=error, conversation=counted, **where
                )
            )
            if error is None:
                story.tell(ev.ScoreRecorded(score=output == "It stays.", **where))
    said = Description(
        id="parts", text="Cancelled unasked.", author="small", message=5, cause="app"
    )
    return story.ended("completed").tell(
        ev.CensusOpened(iteration=0, evaluation=0, rep=0, failing=["parts"]),
        ev.CaseDescribed(description=said),
        ev.CensusGrouped(
            buckets=[Bucket(key="rash", tag="rash", members=["parts"])], author="small"
        ),
    )
