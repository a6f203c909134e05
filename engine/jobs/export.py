"""Sending rows to Datadog, and sending again what is still undelivered."""

from llmobs_tui.engine.datadog.export.retry import retry_run

__all__ = ["retry_run"]
