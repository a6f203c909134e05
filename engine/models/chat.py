"""What every model client offers: one request, one attempt, one reply or one error."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from llmobs_tui.engine.core.conversation import Message
from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.values import Json


@dataclass(frozen=True)
class ChatRequest:
    system: str | None
    messages: Sequence[Message]

    @classmethod
    def of(cls, prompt: str, system: str | None = None) -> "ChatRequest":
        return cls(system, [{"role": "user", "content": prompt}])

    def followed_by(self, reply: str, complaint: str) -> "ChatRequest":
        """The same conversation, with an unusable reply sent back."""
        turns = [{"role": "assistant", "content": reply}, {"role": "user", "content": complaint}]
        return ChatRequest(self.system, [*self.messages, *turns])


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None  # None: the price is unknown
    is_estimate: bool = False  # the reply was not read, though the provider may bill it


@dataclass(frozen=True)
class ChatReply:
    text: str
    usage: Usage
    thoughts: str = ""
    tool_calls: Sequence[dict[str, Json]] = ()  # in OpenAI's shape
    paused_turn: Message | None = None  # to be sent back, so that the model goes on


@dataclass
class CallTally:
    """What the attempts at one request came to."""

    seconds: float = 0.0  # of the last. Pauses and waits between attempts are no latency
    usages: list[Usage] = field(default_factory=list)


class ModelError(ExpectedError):
    """`kind` says what to do about it.

    transient: try again. rate_limit: try again, more slowly. request: this request will never work.
    access: none will, until a person fixes the key, the quota, the address or the model's name.
    """

    title = "The model failed"

    def __init__(
        self,
        message: str,
        kind: Literal["transient", "rate_limit", "request", "access"] = "request",
        *,
        retry_after: float | None = None,
        usage: Usage | None = None,
        raw_reply: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.usage = usage  # a reply that was cut off is still paid for
        self.raw_reply = raw_reply

    @property
    def fails_every_call(self) -> bool:
        """Once the retries are used up, other requests would fare no better than this one."""
        return self.kind in ("access", "rate_limit")


class ChatClient(Protocol):
    @property
    def label(self) -> str: ...

    async def prepare(self) -> None:
        """Work that is no part of a call's time, such as fetching a key."""

    async def send(self, request: ChatRequest) -> ChatReply: ...

    async def close(self) -> None: ...


class Model(Protocol):
    """A client behind the meter, which is what roles are given: metered, with retries."""

    @property
    def label(self) -> str: ...

    async def ask(self, request: ChatRequest) -> str:
        """The answer, without the model's thoughts.

        Raises `ModelError` when this call has failed for good, `RunStopped` when all would.
        """

    async def complete(self, request: ChatRequest, tally: CallTally) -> ChatReply:
        """As `ask`, with thoughts and tool calls. `tally` is filled in however it ends."""

    def warn(self, key: str, message: str) -> None:
        """Adds a warning to the run, unless it has one under this key."""

    def expect_new_cost(self) -> None:
        """Says that earlier calls are no guide to what the next ones cost."""
