"""Where a model's requests go, with which key, and at what price. Checked before spending."""

import asyncio
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from ssl import SSLContext
from typing import TypeAlias
from urllib.parse import urlencode, urlsplit

import anyio

from llmobs_tui.engine.core.config.models import ModelSettings, Price, plain_url
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.http import is_loopback, tls_context
from llmobs_tui.engine.core.redaction import looks_secret, protect, protect_named, redact
from llmobs_tui.engine.core.values import on_one_line, shorten
from llmobs_tui.engine.models.chat import ModelError
from llmobs_tui.engine.models.dialects import Dialect, Tokens, dialect_of

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_PARAMS_WE_SET = ("model", "messages", "system", "input", "instructions", "stream")
_KEY_COMMAND_TIMEOUT_S = 60
_ANTHROPIC_TOKEN = "ANTHROPIC_AUTH_TOKEN"
Pricer: TypeAlias = Callable[[Tokens], float]
# Nobody hosts these models themselves, so behind any gateway they cost their maker's price.
_MAKERS = {"openai": re.compile(r"gpt-(?!oss)|o\d"), "anthropic": re.compile(r"claude-")}


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)  # its query may hold a key
    headers: dict[str, str] = field(repr=False)
    address: str  # the URL without its query, for messages
    address_variable: str | None  # the variable that gave it, if one did
    is_loopback: bool
    tls: SSLContext = field(repr=False)
    key_advice: str  # what to check when the server turns us away

    @property
    def address_setting(self) -> str:
        return self.address_variable or "`base_url`"


def resolve_endpoint(settings: ModelSettings, env: Mapping[str, str]) -> Endpoint:
    """Raises `InputError` for settings that no request could succeed with."""
    dialect = dialect_of(settings)
    from_env = None if settings.base_url else _address_in(env, dialect.base_url_variable)
    base = urlsplit(settings.base_url or from_env or dialect.base_url)
    is_official = base[:2] == urlsplit(dialect.base_url)[:2]
    if is_official and not settings.name:
        raise InputError("`name` is missing: say which model to call.")
    for name in _PARAMS_WE_SET:
        if settings.params.get(name):
            raise InputError(f"`params` cannot set `{name}`, which llmobs-tui sets itself.")

    is_local = _is_this_machine(base.hostname or "")
    headers = _configured_headers(settings, env)
    variable = settings.api_key_env
    if settings.api_key_command:
        _check_key_command(settings.api_key_command, env)
    elif not variable and (is_official or from_env) and not any(map(looks_secret, headers)):
        # The provider's usual key goes only where the provider's own client would send it.
        variable = _usual_key_variable(settings, env, is_gateway=not is_official)
    if variable and (key := _read_variable(variable, env, optional=is_local)):
        is_token = variable == _ANTHROPIC_TOKEN and not settings.api_key_env
        headers = dialect.key_header(f"Bearer {key}" if is_token else key) | headers

    protect_named(settings.query)
    address = f"{base.scheme}://{base.netloc}{_path(base.path, dialect)}"
    return Endpoint(
        url=f"{address}?{urlencode(settings.query)}".removesuffix("?"),
        headers=dialect.headers | headers,
        address=address,
        address_variable=dialect.base_url_variable if from_env else None,
        is_loopback=is_local,
        tls=tls_context(env if base.scheme == "https" else {}),
        key_advice=_key_advice(settings, variable),
    )


def _address_in(env: Mapping[str, str], variable: str) -> str | None:
    if not (written := env.get(variable, "").strip()):
        return None
    try:
        return plain_url(written)
    except ValueError as error:
        raise InputError(f"{variable} {error}.") from None


def _usual_key_variable(
    settings: ModelSettings, env: Mapping[str, str], *, is_gateway: bool
) -> str:
    variable = dialect_of(settings).key_variable
    has_only_a_token = env.get(_ANTHROPIC_TOKEN) and not env.get(variable)
    if settings.provider == "anthropic" and is_gateway and has_only_a_token:
        return _ANTHROPIC_TOKEN
    return variable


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


def _path(base_path: str, dialect: Dialect) -> str:
    """People paste the address of the whole route as often as that of its root."""
    path = base_path.rstrip("/").removesuffix(dialect.route)
    return path.removesuffix(dialect.version_path) + dialect.version_path + dialect.route


def _is_this_machine(host: str) -> bool:
    # Servers print 0.0.0.0 as their address, and a connection to it stays on this machine.
    return is_loopback(host) or host in ("0.0.0.0", "::") or host.endswith(".localhost")


def _configured_headers(settings: ModelSettings, env: Mapping[str, str]) -> dict[str, str]:
    protect_named(settings.headers)
    headers = settings.headers | {
        name: _read_variable(variable, env) for name, variable in settings.headers_env.items()
    }
    for name, value in headers.items():
        if not (_HEADER_NAME.fullmatch(name) and _fits_a_header(value)):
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


def find_pricer(settings: ModelSettings, endpoint: Endpoint) -> Pricer | None:
    """None when the price is unknown. Nothing is fetched: the tables ship with the library."""
    if settings.price is not None:
        return partial(_configured, settings.price)
    if not settings.name:
        return None
    own_name = settings.name.rpartition("/")[2]
    at_this_address = partial(_listed, settings.name, address=endpoint.address)
    pricers: list[Pricer] = [] if endpoint.is_loopback else [at_this_address]
    pricers += [
        partial(_listed, own_name, maker=maker)
        for maker, names in _MAKERS.items()
        if names.match(own_name)
    ]
    return next(filter(_knows_the_model, pricers), None)


def _knows_the_model(pricer: Pricer) -> bool:
    try:
        pricer(Tokens(1, 1))
    except LookupError:
        return False
    return True


def _configured(price: Price, tokens: Tokens) -> float:
    return (tokens.input * price.input + tokens.output * price.output) / 1e6


def _listed(
    name: str, tokens: Tokens, *, address: str | None = None, maker: str | None = None
) -> float:
    from genai_prices import Usage, calc_price

    usage = Usage(
        input_tokens=tokens.input,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
    )
    if maker is not None:
        return float(calc_price(usage, name, provider_id=maker).total_price)
    return float(calc_price(usage, name, provider_api_url=address).total_price)
