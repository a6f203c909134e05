"""Spans and scores, whichever tool recorded them."""

import re
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.columns import score_or_none

# A "wrapper" (an agent, a chain) holds other spans, and may give what the user asked and was told.
# A "step" (a retrieval, a guardrail) is no part of the conversation, nor is any call inside it.
# A span of no kind is a request, a query, or the update of another span.
Kind: TypeAlias = Literal["llm", "tool", "wrapper", "step", ""]

_KINDS: dict[Kind, str] = {
    "llm": "llm chat chat_model completion text_completion generate_content generation",
    "tool": "tool execute_tool",
    "step": "embedding embeddings retriever retrieval rerank reranker evaluator guardrail "
    "guardrail_check parser prompt memory create_agent",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
NO_END = "A stream has no end, so its answer may be cut off."
_BEFORE_THE_ZONE = re.compile(r" UTC$| (?=[+-]\d\d:?\d\d$)")  # in BigQuery and Snowflake
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EARLIEST_S = 10**8  # in 1973


@dataclass(slots=True)
class SourceScore:
    """A score that the source gave. It may arrive apart from its span, and before it."""

    name: str
    value: Json
    reason: str = ""
    trace: str = ""
    span: str = ""
    session: str = ""


@dataclass(slots=True, eq=False)
class Span:
    """Its input and output are as the source gave them."""

    trace: str
    id: str
    parent: str = ""
    kind: Kind = ""
    name: str = ""
    start: int = 0  # nanoseconds since 1970
    end: int = 0
    input: Json = None
    output: Json = None
    raw_input: Json = None  # the request as it was sent, where `input` is a tool's view of it
    raw_output: Json = None
    instructions: Json = None
    tools: Json = None  # the definitions, where they stand apart from the input
    expected: Json = None  # the answer that its trace should have given
    error: str | None = None
    session: str = ""
    call_id: str = ""  # of the tool call that a tool answers, or of a model's response
    follows: str = ""  # the response whose history the provider keeps for this call
    model: str = ""
    usage: dict[str, float] = field(default_factory=dict)
    metadata: Fields = field(default_factory=dict)
    scores: list[SourceScore] = field(default_factory=list)
    unread: Fields = field(default_factory=dict)  # by kind, content that no convention explains
    has_choices: bool = False  # several answers were asked for
    is_piece: bool = False  # a log record, with some of the messages of the span that has its id

    @property
    def has_content(self) -> bool:
        return bool(self.input or self.output or self.unread)


def kind_of(name: str) -> Kind:
    """From any tool's word for it."""
    return _KIND_OF.get(name.lower(), "wrapper") if name else ""


def usage_of(input_tokens: Json, output_tokens: Json, cost: Json = None) -> dict[str, float]:
    """Counts can come as text."""
    given = {"input_tokens": input_tokens, "output_tokens": output_tokens, "cost_usd": cost}
    usage = {}
    for name, value in given.items():
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            continue
        if 0 <= number < 1e15:
            usage[name] = number if name == "cost_usd" else int(number)
    return usage


def nanoseconds(time: Json) -> int:
    """From an ISO time, in UTC unless it says otherwise, or a count since 1970. 0 for neither.

    A count's unit is told by its size, since some sources do not keep to the one that they name.
    """
    try:
        if isinstance(time, str) and not time.replace(".", "", 1).isdigit():
            moment = datetime.fromisoformat(_BEFORE_THE_ZONE.sub("", time))
            since = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
            count = since // timedelta(microseconds=1) * 1000
        else:
            number = (float if "." in time else int)(time) if isinstance(time, str) else time
            per_second = next((n for n in (10**9, 10**6, 1000, 1) if number >= _EARLIEST_S * n), 0)
            count = int(number * (10**9 // per_second if per_second else 1))
        return count if 0 < count < 2**63 else 0
    except (TypeError, ValueError, OverflowError):
        return 0


def end_after(start: int, duration: Json, unit: int = 1) -> int:
    """`unit` is that of the duration, in nanoseconds."""
    is_known = start and isinstance(duration, int | float) and 0 <= duration * unit < 1e17
    return start + int(duration * unit) if is_known else start


def iso_time(time: int) -> str:
    return (_EPOCH + timedelta(microseconds=time // 1000)).isoformat(timespec="milliseconds")


def with_scores(conversation: Conversation, scores: list[SourceScore], name: str) -> Conversation:
    """The last score of that name is the conversation's. All are kept in its metadata."""
    if not scores:
        return conversation
    last = {each.name: each for each in scores if each.value is not None}
    main = last.get(name, SourceScore(name, None))
    metadata = conversation.metadata | {"scores": {key: each.value for key, each in last.items()}}
    return replace(
        conversation, score=score_or_none(main.value), reason=main.reason, metadata=metadata
    )
