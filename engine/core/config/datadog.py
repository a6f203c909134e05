"""The [datadog] and [export] tables: how to reach Datadog, and what to send there."""

import re

from pydantic import Field, field_validator

from llmobs_tui.engine.core.config.section import Section
from llmobs_tui.engine.core.http import http_parts


class DatadogConfig(Section):
    site: str | None = None  # default: DD_SITE, then datadoghq.com
    api_url: str | None = None  # in place of https://api.<site>
    mcp_url: str | None = None  # in place of the site's MCP endpoint
    window: str = "7d"  # how far back traces are looked for
    max_traces: int = Field(default=30, ge=1, le=10_000)
    create_experiment: str | None = None  # the name of a new experiment, when there is no id

    @field_validator("window")
    @classmethod
    def _is_a_duration(cls, window: str) -> str:
        if not re.fullmatch(r"[1-9][0-9]{0,5}[mhdw]", window):
            raise ValueError('must be a number and a unit (m, h, d or w), such as "7d"')
        return window

    @field_validator("api_url", "mcp_url")
    @classmethod
    def _is_an_address(cls, url: str | None) -> str | None:
        if url is not None and not _is_plain_url(url):
            raise ValueError("must be an http:// or https:// address, with no password in it")
        return url


def _is_plain_url(url: str) -> bool:
    parts = http_parts(url)
    return bool(parts and not parts.password and re.fullmatch(r"https?://[!-~]+", url))


class Destination(Section):
    """One of `agent_url` and `site`. With neither, the DD_* variables say where."""

    name: str | None = None
    agent_url: str | None = None
    site: str | None = None
    api_key_env: str = "DD_API_KEY"
    base_url: str | None = None  # stands in for both of the site's hosts


class ExportConfig(Section):
    ml_app: str
    include_content: bool = False
    destinations: list[Destination] = []
