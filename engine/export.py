"""Exporting spans and evaluations to Datadog. docs/export.md describes the public names."""

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.datadog.export.client import ExportClient
from llmobs_tui.engine.datadog.export.results import ExportResult, InvalidRow, RequestResult

__all__ = ["ExportClient", "ExportResult", "InputError", "InvalidRow", "RequestResult"]
