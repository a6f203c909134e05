"""Where a model's requests go, with which key, and at what price. Checked before spending."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias
from urllib.parse import urlencode, urlsplit

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.http import is_loopback
from llmobs_tui.engine.base.redaction import looks_secret, protect, protect_named
from llmobs_tui.engine.config.models import ModelSettings, Price
from llmobs_tui.engine.models.dialects import DIALECTS, Dialect, Tokens

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_PARAMS_WE_SET = ("model", "messages", "system", "stream")
Pricer: TypeAlias = Callable[[Tokens], float]
# Nobody hosts these models themselves, so behind any gateway they cost their maker's price.
_MAKERS = {"openai": re.compile(r"gpt-(?!oss)|o\d"), "anthropic": re.compile(r"claude-")}


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)  # its query may hold a key
    headers: dict[str, str] = field(repr=False)
    address: str  # the URL without its query, for messages
    is_loopback: bool
    key_advice: str  # what to check when the server turns us away


def resolve_endpoint(settings: ModelSettings, env: Mapping[str, str]) -> Endpoint:
    """Raises `InputError` for settings that no request could succeed with."""
    dialect = DIALECTS[settings.provider]
    base = urlsplit(settings.base_url or dialect.base_url)
    is_official = base[:2] == urlsplit(dialect.base_url)[:2]
    if is_official and not settings.name:
        raise InputError("`name` is missing: say which model to call.")
    for name in _PARAMS_WE_SET:
        if settings.params.get(name):
            raise InputError(f"`params` cannot set `{name}`, which llmobs-tui sets itself.")

    is_local = _is_this_machine(base.hostname or "")
    headers = _configured_headers(settings, env)
    # The provider's usual variable goes to the provider alone, unless the config names it.
    wants_default_key = is_official and not any(map(looks_secret, headers))
    variable = settings.api_key_env or (dialect.key_variable if wants_default_key else None)
    if variable and (key := _read_variable(variable, env, optional=is_local)):
        headers = dialect.key_header(key) | headers

    protect_named(settings.query)
    address = f"{base.scheme}://{base.netloc}{_path(base.path, dialect)}"
    named = [name for name in (variable, *settings.headers_env.values()) if name]
    return Endpoint(
        url=f"{address}?{urlencode(settings.query)}".removesuffix("?"),
        headers=dialect.headers | headers,
        address=address,
        is_loopback=is_local,
        key_advice=f"Check the key in {' and '.join(named)}."
        if named
        else "No key was sent: name its variable with `api_key_env`.",
    )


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
