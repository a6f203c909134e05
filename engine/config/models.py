"""The [model] table and its overrides for one role."""

from typing import Literal, TypeAlias, get_args

from pydantic import Field

from llmobs_tui.engine.config.section import Section
from llmobs_tui.engine.values import Json

Role: TypeAlias = Literal["app", "judge", "describer", "synthesizer", "proposer"]
ROLES: tuple[Role, ...] = get_args(Role)


class Price(Section):
    """US dollars for a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)


class ModelSettings(Section):
    provider: Literal["openai", "anthropic", "local"] = "openai"
    name: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    params: dict[str, Json] = {}
    query: dict[str, str] = {}
    headers: dict[str, str] = {}
    headers_env: dict[str, str] = {}
    timeout_s: float = Field(default=120, gt=0)
    price: Price | None = None

    @property
    def label(self) -> str:
        """How a run names this model as an author."""
        return f"{self.provider}:{self.name}" if self.name else self.provider


class ModelConfig(ModelSettings):
    app: ModelSettings | None = None
    judge: ModelSettings | None = None
    describer: ModelSettings | None = None
    synthesizer: ModelSettings | None = None
    proposer: ModelSettings | None = None

    def for_role(self, role: Role) -> ModelSettings:
        shared = self.model_dump(exclude=set[str](ROLES), exclude_unset=True)
        override: ModelSettings | None = getattr(self, role)
        own = override.model_dump(exclude_unset=True) if override else {}
        if own.get("provider", self.provider) != self.provider:
            # One provider's address and key must never be sent to another.
            shared = {}
        elif own.get("name", self.name) != self.name:
            shared.pop("price", None)
        return ModelSettings.model_validate(shared | own)
