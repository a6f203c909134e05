"""The [model] table and its overrides for one role."""

from typing import Literal, Self, TypeAlias, get_args
from urllib.parse import urlsplit

from pydantic import Field, field_serializer, field_validator, model_validator

from llmobs_tui.engine.core.config.app import Command
from llmobs_tui.engine.core.config.section import KeyProblem, Section, json_text
from llmobs_tui.engine.core.http import http_parts
from llmobs_tui.engine.core.values import Json

Role: TypeAlias = Literal["app", "simulator", "judge", "describer", "synthesizer", "proposer"]
ROLES: tuple[Role, ...] = get_args(Role)

_SDKS = {
    "openai": "openai",
    "azure": "openai",
    "anthropic": "anthropic",
    "bedrock": "anthropic",
    "vertex": "anthropic",
    "local": "",
}
_KEY_SOURCES = ("api_key_env", "api_key_command")
_OF_ONE_SERVER = (*_KEY_SOURCES, "api", "headers", "headers_env", "query", "price")


def _server(url: str | None) -> tuple[str, str]:
    parts = urlsplit(url or "")
    return parts.scheme, parts.netloc.lower()


def plain_url(url: str) -> str:
    """Raises ValueError, with words that follow the setting's name."""
    if (parts := http_parts(url.strip())) is None:
        raise ValueError('must be an http or https address, such as "http://127.0.0.1:8080/v1"')
    if "@" in parts.netloc:
        raise ValueError("must hold no user or password. Use `api_key_env` or `headers_env`")
    if parts.query:
        raise ValueError("must end before the ?. Put what follows it in `query = { … }`")
    return url.strip()


class Price(Section):
    """US dollars for a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)


class ModelSettings(Section):
    provider: Literal["openai", "anthropic", "azure", "bedrock", "vertex", "local"] = "openai"
    """`openai` is any compatible server."""
    name: str | None = None
    """The model."""
    base_url: str | None = None
    """Its server, if not the provider's."""
    # Left out of dumps when unset, since dumps identify a model's stored replies.
    region: str | None = Field(default=None, exclude_if=lambda region: region is None)
    """For `bedrock` and `vertex`."""
    project: str | None = Field(default=None, exclude_if=lambda project: project is None)
    """For `vertex`."""
    api: Literal["chat", "responses"] = "chat"
    """Which of OpenAI's."""
    api_key_env: str | None = None
    """The variable with the key."""
    api_key_command: Command | None = None
    """A command that prints a key, run again when that is refused."""
    params: dict[str, Json] = {}
    """Added to each request's body."""
    query: dict[str, str] = {}
    """Added to its address, as Azure's `api-version` is."""
    headers: dict[str, str] = {}
    """Further headers."""
    headers_env: dict[str, str] = {}
    """Further headers, each with the variable that holds its value."""
    timeout_s: float = Field(default=600, gt=0)
    """Seconds for one request."""
    price: Price | None = None
    """`input` and `output`, in US dollars for a million tokens."""

    @field_validator("base_url")
    @classmethod
    def _is_plain_url(cls, url: str | None) -> str | None:
        return None if url is None else plain_url(url)

    @field_validator("params")
    @classmethod
    def _is_request_json(cls, params: dict[str, Json]) -> dict[str, Json]:
        if "api_key" in params:
            raise ValueError("must hold no key. Give its variable's name as `api_key_env`")
        json_text(params)
        return params

    @model_validator(mode="after")
    def _has_no_unused_key(self) -> Self:
        if self.api_key_env and self.api_key_command:
            raise KeyProblem(
                "a model has an `api_key_env` or an `api_key_command`, not both.", "api_key_command"
            )
        if self.api == "responses" and self.sdk != "openai":
            raise KeyProblem('`api = "responses"` needs `provider = "openai"` or "azure".', "api")
        return self

    @property
    def sdk(self) -> str:
        """The package that calls this provider."""
        return _SDKS[self.provider]

    @property
    def names_a_model(self) -> bool:
        return self.provider == "local" or self.name is not None

    @property
    def label(self) -> str:
        """How a run names this model as an author."""
        return f"{self.provider}:{self.name}" if self.name else self.provider


class ModelConfig(ModelSettings):
    app: ModelSettings | None = None
    simulator: ModelSettings | None = None
    judge: ModelSettings | None = None
    describer: ModelSettings | None = None
    synthesizer: ModelSettings | None = None
    proposer: ModelSettings | None = None

    @field_serializer(*ROLES)
    def _dump_override(self, override: ModelSettings | None) -> Json:
        """A default that was written out would override the shared setting when read back."""
        return override and override.model_dump(exclude_unset=True)

    def for_role(self, role: Role) -> ModelSettings:
        shared = self.model_dump(exclude=set[str](ROLES), exclude_unset=True)
        override: ModelSettings | None = getattr(self, role)
        own = override.model_dump(exclude_unset=True) if override else {}
        if own.get("provider", self.provider) != self.provider:
            # One provider's address and key must never be sent to another.
            shared = {}
        elif _server(own.get("base_url", self.base_url)) != _server(self.base_url):
            shared = {key: value for key, value in shared.items() if key not in _OF_ONE_SERVER}
        elif own.get("name", self.name) != self.name:
            shared.pop("price", None)
        if any(map(own.get, _KEY_SOURCES)):
            shared = {key: value for key, value in shared.items() if key not in _KEY_SOURCES}
        if _SDKS[own.get("provider", self.provider)] != "openai":
            own.pop("api", None)
        return ModelSettings.model_validate(shared | own)
