"""Exporting spans and evaluations to Datadog. docs/export.md describes the public names."""

from importlib import import_module
from typing import TYPE_CHECKING

from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.export.results import ExportResult, InvalidRow, RequestResult

if TYPE_CHECKING:
    from llmobs_tui.engine.export.client import ExportClient

__all__ = ["ExportClient", "ExportResult", "InputError", "InvalidRow", "RequestResult"]


def __getattr__(name: str) -> object:
    """The client is loaded on first use, so that reading receipts stays cheap."""
    if name == "ExportClient":
        return import_module(f"{__name__}.client").ExportClient
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
