"""Other tools' logs as conversations: one small reader a format, all giving the same type."""

from llmobs_tui.engine.data.logs.format import LogOptions
from llmobs_tui.engine.data.logs.reading import Logs, read_logs
from llmobs_tui.engine.data.records import Skip

__all__ = ["LogOptions", "Logs", "Skip", "read_logs"]
