"""Where a model's requests go, and with which key and headers. Checked before spending."""

import asyncio
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from ssl import SSLContext
from urllib.parse import urlsplit

import anyio

from llmobs_tui.engine.core.config.models import ModelSettings, plain_url
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.http import is_loopback, is_valid_header, tls_context
from llmobs_tui.engine.core.redaction import looks_secret, protect, protect_named, redact
from llmobs_tui.engine.core.values import on_one_line, shorten
from llmobs_tui.engine.models.chat import ModelError
from llmobs_tui.engine.models.dialects import dialect_of

_PARAMS_WE_SET = ("model", "messages", "system", "input", "instructions", "stream")
_KEY_COMMAND_TIMEOUT_S = 60
# These go into a host's name and a path.
_REGION = re.compile(r"[a-z0-9-]+")
_PROJECT = re.compile(r"[\w.:-]+", re.ASCII)
_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
_KEY_HEADERS = {"authorization", "x-api-key"}
_OPENAI_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_PLAIN_WORDS = re.compile(r"(?!Bearer |Basic )[A-Za-z /]*")


@dataclass(frozen=True)
class _Provider:
    """The variables are those that the provider's own tools read."""

    address: str
    address_variable: str
    key_variable: str | None
    key_header: str = "authorization"
    token_variable: str | None = None  # a bearer token, for when there is no key
    region_variables: Sequence[str] = ()
    project_variables: Sequence[str] = ()
    login_modules: Sequence[str] = ()  # what using the cloud's own credentials needs
    login_advice: str = ""


_PROVIDERS = {
    "openai": _Provider("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "anthropic": _Provider(
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        "ANTHROPIC_API_KEY",
        "x-api-key",
        "ANTHROPIC_AUTH_TOKEN",
    ),
    "azure": _Provider(
        "", "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY", "api-key", "AZURE_OPENAI_AD_TOKEN"
    ),
    "bedrock": _Provider(
        "https://bedrock-runtime.{region}.amazonaws.com",
        "ANTHROPIC_BEDROCK_BASE_URL",
        "AWS_BEARER_TOKEN_BEDROCK",
        region_variables=("AWS_REGION", "AWS_DEFAULT_REGION"),
        login_modules=("boto3",),
        login_advice="Check your AWS credentials, or set AWS_BEARER_TOKEN_BEDROCK.",
    ),
    "vertex": _Provider(
        "https://{region}-aiplatform.googleapis.com/v1",
        "ANTHROPIC_VERTEX_BASE_URL",
        None,
        region_variables=("CLOUD_ML_REGION",),
        project_variables=("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"),
        login_modules=("google", "google.auth", "requests"),
        login_advice="Check your Google credentials: `gcloud auth application-default login`.",
    ),
}
_VERTEX_MULTI_REGIONS = {
    "global": "https://aiplatform.googleapis.com/v1",
    "us": "https://aiplatform.us.rep.googleapis.com/v1",
    "eu": "https://aiplatform.eu.rep.googleapis.com/v1",
}


@dataclass(frozen=True)
class Endpoint:
    base_url: str  # as the SDK takes it
    address: str  # for messages and prices
    address_variable: str | None  # the variable that gave it, if one did
    region: str
    project: str
    is_loopback: bool
    tls: SSLContext = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    key: str = field(repr=False)  # empty for none, or for one from a command
    key_header: str
    key_advice: str  # what to check when the server refuses the key
    uses_cloud_credentials: bool

    @property
    def address_setting(self) -> str:
        return self.address_variable or "`base_url`"

    @property
    def place_advice(self) -> str:
        """What to check when the server does not know the route."""
        if self.region:
            return f"that the region {self.region} serves it."
        is_azure = self.key_header == "api-key"
        return self.address_setting + ("." if is_azure else ", which often ends in /v1.")

    def headers_with(self, key: str) -> dict[str, str]:
        if not key:
            return self.headers
        # Microsoft Entra's tokens are JWTs.
        is_token = key.startswith("Bearer ") or (self.key_header == "api-key" and key[:3] == "eyJ")
        if is_token or self.key_header == "authorization":
            return {"authorization": f"Bearer {key.removeprefix('Bearer ')}"} | self.headers
        return {self.key_header: key} | self.headers


def resolve_endpoint(settings: ModelSettings, env: Mapping[str, str]) -> Endpoint:
    """Raises `InputError` for settings that no request could succeed with."""
    provider = _PROVIDERS[settings.provider]
    region = _cloud_setting(settings, "region", provider.region_variables, _REGION, env)
    project = _cloud_setting(settings, "project", provider.project_variables, _PROJECT, env)
    official = provider.address.format(region=region)
    if settings.provider == "vertex":
        official = _VERTEX_MULTI_REGIONS.get(region, official)
    from_env = None if settings.base_url else _address_in(env, provider.address_variable)
    if not (written := settings.base_url or from_env or official):
        raise InputError(
            '`base_url` is missing: give your resource\'s, as in "https://NAME.openai.azure.com", '
            f"or set {provider.address_variable}."
        )
    base = urlsplit(written)
    is_official = base[:2] == urlsplit(official)[:2]
    if settings.provider == "azure":
        is_official = base.scheme == "https" and (base.hostname or "").endswith(_AZURE_HOSTS)
    if not settings.name and (is_official or settings.provider != settings.sdk):
        raise InputError("`name` is missing: say which model to call.")
    for name in _PARAMS_WE_SET:
        if settings.params.get(name):
            raise InputError(f"`params` cannot set `{name}`, which llmobs-tui sets itself.")

    is_local = is_this_machine(base.hostname or "")
    headers = _configured_headers(settings, env)
    # The usual credentials go only where the provider's own client would send them.
    usual = urlsplit(env.get(provider.address_variable, "").strip() or official)
    is_usual = base[:2] == usual[:2]
    is_trusted = is_official or is_usual
    ambient = _ambient_headers(settings.sdk, env)
    ambient = _checked(ambient) if is_usual and settings.provider == settings.sdk else {}
    variable = settings.api_key_env
    if settings.api_key_command:
        _check_key_command(settings.api_key_command, env)
    elif not variable and is_trusted and not any(map(looks_secret, headers)):
        variable = _usual_key_variable(settings, env, is_usual=is_usual)
    # A cloud's client cannot go without a key: it would use the cloud's credentials instead.
    is_optional = (is_local or bool(ambient.keys() & _KEY_HEADERS)) and not provider.login_modules
    key = _read_variable(variable, env, optional=is_optional) if variable else ""
    if key and variable == provider.token_variable and not settings.api_key_env:
        key = f"Bearer {key}"
    logs_in = bool(provider.login_modules) and not (key or settings.api_key_command)
    if logs_in:
        _check_login(settings.provider, is_trusted=is_trusted)

    if settings.api_key_env or settings.api_key_command:
        ambient = {name: value for name, value in ambient.items() if name not in _KEY_HEADERS}
    protect_named(settings.query)
    base_url = f"{base.scheme}://{base.netloc}{_root(base.path, settings)}"
    is_cloud = settings.provider != settings.sdk
    # Anthropic's SDK sends its key as a bearer token. Compatible servers expect the older header.
    is_bearer = is_official and settings.provider == "anthropic"
    return Endpoint(
        base_url=base_url,
        address=base_url if is_cloud else base_url + dialect_of(settings).route,
        address_variable=provider.address_variable if from_env else None,
        region=region,
        project=project,
        is_loopback=is_local,
        tls=tls_context(env if base.scheme == "https" else {}),
        headers=ambient | headers,
        key=key,
        key_header="authorization" if is_bearer else provider.key_header,
        key_advice=provider.login_advice if logs_in else _key_advice(settings, variable),
        uses_cloud_credentials=logs_in,
    )


def _cloud_setting(
    settings: ModelSettings,
    name: str,
    variables: Sequence[str],
    shape: re.Pattern[str],
    env: Mapping[str, str],
) -> str:
    """Empty for a provider that has no such setting."""
    value: str = getattr(settings, name) or next(filter(None, map(env.get, variables)), "")
    if value and not variables:
        raise InputError(f'`{name}` has no effect with provider = "{settings.provider}".')
    if variables and not value:
        raise InputError(f"`{name}` is missing: give it here, or set {variables[0]}.")
    if value and not shape.fullmatch(value):
        raise InputError(f"{shorten(value, 60)!r} is not the name of a {name}.")
    return value


def _check_login(name: str, *, is_trusted: bool) -> None:
    provider = _PROVIDERS[name]
    if not is_trusted:
        raise InputError(
            "your cloud credentials are not sent to a `base_url` outside that cloud. Name a key "
            f"with `api_key_env` or `api_key_command`, or set {provider.address_variable} instead."
        )
    if not all(map(find_spec, provider.login_modules)):
        raise InputError(
            f"using your cloud credentials needs the `{name}` extra. In a clone of llmobs-tui, "
            f"run: pip install '.[{name}]'. Or name a key with `api_key_env` or `api_key_command`."
        )


def _address_in(env: Mapping[str, str], variable: str) -> str | None:
    if not (written := env.get(variable, "").strip()):
        return None
    try:
        return plain_url(written)
    except ValueError as error:
        raise InputError(f"{variable} {error}.") from None


def _usual_key_variable(
    settings: ModelSettings, env: Mapping[str, str], *, is_usual: bool
) -> str | None:
    """None where the cloud's own credentials are to be used."""
    provider = _PROVIDERS[settings.provider]
    if env.get(provider.key_variable or ""):
        return provider.key_variable
    # Beside ANTHROPIC_BASE_URL, ANTHROPIC_AUTH_TOKEN is a gateway's, and not meant for Anthropic.
    takes_tokens = is_usual or settings.provider != "anthropic"
    if takes_tokens and env.get(provider.token_variable or ""):
        return provider.token_variable
    return None if provider.login_modules else provider.key_variable


def _key_advice(settings: ModelSettings, variable: str | None) -> str:
    if settings.api_key_command:
        return "Check the key that `api_key_command` prints."
    if named := [name for name in (variable, *settings.headers_env.values()) if name]:
        return f"Check the key in {' and '.join(named)}."
    return "No key was sent: name its variable with `api_key_env`."


def _check_key_command(command: Sequence[str], env: Mapping[str, str]) -> None:
    if shutil.which(command[0], path=env.get("PATH")) is None:
        raise InputError(
            f"`api_key_command`: {command[0]} is no program that can be run. "
            "Give each argument as an item of its own."
        )


class CommandKey:
    """A key that expires. It is held in memory alone, and fetched again once it is refused."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._command = command
        self._env = env
        self._key: str | None = None
        self._fetching = asyncio.Lock()

    async def get(self) -> str:
        async with self._fetching:
            if self._key is None:
                self._key = await self._fetch()
            return self._key

    def discard(self, refused: str) -> None:
        """Of many calls that were refused together, only the first has the key renewed."""
        if self._key == refused:
            self._key = None

    async def _fetch(self) -> str:
        try:
            with anyio.fail_after(_KEY_COMMAND_TIMEOUT_S):
                ran = await anyio.run_process(
                    self._command, stdin=subprocess.DEVNULL, env=self._env, check=False
                )
        except TimeoutError:
            raise _no_key(f"did not end within {_KEY_COMMAND_TIMEOUT_S} seconds.") from None
        except OSError as error:
            raise _no_key(f"cannot be run: {error.strerror}.") from None
        key = ran.stdout.decode(errors="replace").strip()
        protect(key)
        if ran.returncode:
            said = on_one_line(redact(ran.stderr.decode(errors="replace")))
            raise _no_key(f"exited with {ran.returncode}. {shorten(said, 300)}".strip())
        if not key or not _fits_a_header(key):
            raise _no_key("must print the key alone, on one line.")
        return key


def _no_key(why: str) -> ModelError:
    return ModelError(f"`api_key_command` {why}", "access")


def _root(path: str, settings: ModelSettings) -> str:
    """People paste the address of the whole route as often as that of its root."""
    path = path.rstrip("/")
    if settings.provider == "anthropic":
        return path.removesuffix("/messages").removesuffix("/v1")
    path = path.removesuffix(dialect_of(settings).route)
    if settings.provider == "azure" and "/deployments/" not in path:
        return path.removesuffix("/v1").removesuffix("/openai") + "/openai"
    return path


def is_this_machine(host: str) -> bool:
    # Servers print 0.0.0.0 as their address, and a connection to it stays on this machine.
    return is_loopback(host) or host in ("0.0.0.0", "::") or host.endswith(".localhost")


def _configured_headers(settings: ModelSettings, env: Mapping[str, str]) -> dict[str, str]:
    protect_named(settings.headers)
    headers = settings.headers | {
        name: _read_variable(variable, env) for name, variable in settings.headers_env.items()
    }
    return _checked(headers)


def _ambient_headers(sdk: str, env: Mapping[str, str]) -> dict[str, str]:
    """What the SDK would take from the environment. Any of it may be a secret."""
    account = _OPENAI_ACCOUNT if sdk == "openai" else {}
    headers = {name: env[variable] for name, variable in account.items() if env.get(variable)}
    for line in env.get(f"{sdk.upper()}_CUSTOM_HEADERS", "").split("\n"):
        name, colon, value = line.partition(":")
        if colon:
            headers[name.strip()] = value.strip()
    for name, value in headers.items():
        if looks_secret(name) or not _PLAIN_WORDS.fullmatch(value):
            protect(value)
    return headers


def _checked(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not is_valid_header(name, value):
            raise InputError(f"The header {name!r} holds a character that HTTP cannot carry.")
    return {name.lower(): value.strip() for name, value in headers.items()}


def _read_variable(variable: str, env: Mapping[str, str], *, optional: bool = False) -> str:
    value = env.get(variable, "").strip()
    protect(value)
    if not value and not optional:
        raise InputError(f"{variable} is not set. Export it, or put it in the `env_file`.")
    if not _fits_a_header(value):
        raise InputError(f"{variable} holds a line break or a character outside ASCII.")
    return value


def _fits_a_header(value: str) -> bool:
    return value.isascii() and value.isprintable()
