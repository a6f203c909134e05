"""What every model client offers: one request, one attempt, one reply or one error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from llmobs_tui.engine.base.errors import ExpectedError
from llmobs_tui.engine.base.values import Json


@dataclass(frozen=True)
class ChatRequest:
    system: str | None
    messages: Sequence[dict[str, Json]]  # each with `role` and `content`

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


@dataclass(frozen=True)
class ChatReply:
    text: str
    usage: Usage


class ModelError(ExpectedError):
    """`kind` says what to do about it.

    transient: try again. rate_limit: try again, more slowly. request: this request will never work.
    access: none will, until a person mends the key, the quota, the address or the model's name.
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


class ChatClient(Protocol):
    @property
    def label(self) -> str: ...

    async def send(self, request: ChatRequest) -> ChatReply: ...

    async def close(self) -> None: ...


class Model(Protocol):
    """A client behind the meter, which is what roles are given: metered, with retries."""

    @property
    def label(self) -> str: ...

    async def ask(self, request: ChatRequest) -> str:
        """Raises `ModelError` when this call has failed for good, `RunStopped` when all would."""
