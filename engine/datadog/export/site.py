"""Datadog's sites. A key is sent to the site's hosts, so a mistyped site is refused."""

import re
from collections.abc import Mapping

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import shorten

DEFAULT_SITE = "datadoghq.com"

# People also paste the address that their browser shows.
_SITE = re.compile(
    r"(?:https?://)?(?:app\.|api\.)?"
    r"(?P<site>(?:[a-z]{2}\d\.)?(?:datadoghq\.com|ddog-gov\.com)|datadoghq\.eu)(?:/.*)?"
)


def resolve_site(configured: str | None, env: Mapping[str, str]) -> str:
    """The configured site, else DD_SITE, else Datadog's default."""
    site = (env.get("DD_SITE") or DEFAULT_SITE) if configured is None else configured
    if match := _SITE.fullmatch(site.strip().lower()):
        return match["site"]
    raise InputError(
        f"{shorten(site, 80)!r} is no Datadog site. Sites look like datadoghq.com, "
        "us5.datadoghq.com and datadoghq.eu."
    )
