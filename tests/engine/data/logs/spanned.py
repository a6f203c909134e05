"""Model-written spans in few words, and the conversations that they come to."""

from contextlib import closing
from pathlib import Path

from llmobs_tui.engine.core.conversation import text_of, tool_calls_of
from llmobs_tui.engine.core.json_input import Place
from llmobs_tui.engine.data.logs.spans import Span
from llmobs_tui.engine.data.logs.spool import SpanSpool
from tests.engine.data.logs.written import START, call, said

ROLES = {"S": "system", "U": "user", "A": "assistant"}


def chat(text):
    """Messages such as "U:hi|C:a=1,b=2|T:a=here|A:hello". A call has an id and a number."""
    return [_message(*each.split(":", 1)) for each in text.split("|") if each]


def _message(kind, text):
    if kind == "C":
        pairs = (each.split("=") for each in text.split(","))
        return said(
            "assistant", None, tool_calls=[call(k, "track", {"n": int(n)}) for k, n in pairs]
        )
    if kind == "T":
        call_id, result = text.split("=")
        return said("tool", result, tool_call_id=call_id)
    return said(ROLES[kind], text)


def told(messages):
    """The other way round. A result that failed has a "!"."""
    return "|".join(map(_word, messages))


def _word(message):
    if calls := tool_calls_of(message):
        return "C:" + ",".join(f"{e.id}={''.join(filter(str.isdigit, e.arguments))}" for e in calls)
    if message["role"] == "tool":
        return f"T:{message['tool_call_id']}={text_of(message)}" + "!" * ("is_error" in message)
    return (
        f"{'?' if message['role'] == 'unread' else message['role'][0].upper()}:{text_of(message)}"
    )


def llm(sent, received="", trace="t", **more):
    given, got = (chat(side) if isinstance(side, str) else side for side in (sent, received))
    return Span(trace, more.pop("id", ""), kind="llm", input=given, output=got, **more)


def tool(arguments, result, trace="t", name="track", **more):
    span_id = more.pop("id", "")
    return Span(trace, span_id, kind="tool", name=name, input=arguments, output=result, **more)


def agent(asked, answered, trace="t", **more):
    return Span(trace, more.pop("id", "root"), kind="wrapper", input=asked, output=answered, **more)


def conversations(*spans, session="", timed=True):
    """Unless they have times, the spans follow one another by a second."""
    with closing(SpanSpool()) as spool:
        for number, span in enumerate(spans):
            if timed and not span.start:
                span.start = START + number * 10**9
                span.end = span.start + 10**8
            span.session = span.session or session
            spool.add(Place(Path("log"), number + 1), span)
        return [found for _, found in spool.conversations("score")]


def joined(*spans, session="s"):
    [found] = conversations(*spans, session=session)
    return found


def doubts(conversation):
    return conversation.metadata.get("doubts", [])
