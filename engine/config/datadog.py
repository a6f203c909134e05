"""The [datadog] table: how to reach Datadog for cases and experiment reports."""

from llmobs_tui.engine.config.section import Section


class DatadogConfig(Section):
    site: str | None = None
    api_url: str | None = None
    mcp_url: str | None = None
    window: str = "7d"
    max_traces: int = 30
    create_experiment: str | None = None
