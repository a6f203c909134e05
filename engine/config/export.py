"""The [export] table: where a run sends a span and an evaluation for each case."""

from llmobs_tui.engine.config.section import Section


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
