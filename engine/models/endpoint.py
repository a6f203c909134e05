"""Where a model's requests go, and with which key. Everything here is checked before spending."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlencode, urlsplit

from llmobs_tui.engine.config.addresses import is_loopback
from llmobs_tui.engine.config.models import ModelSettings
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.models.dialects import DIALECTS, Dialect
from llmobs_tui.engine.redaction import looks_secret, protect, protect_named

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_PARAMS_WE_SET = ("model", "messages", "system", "stream")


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
