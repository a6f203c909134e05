"""Other tools' logs as conversations: one small reader a format, all giving the same type."""

from llmobs_tui.engine.data.logs.files import Skip, log_files
from llmobs_tui.engine.data.logs.options import LogOptions
from llmobs_tui.engine.data.logs.reading import Logs, is_log, read_logs

__all__ = ["LogOptions", "Logs", "Skip", "is_log", "log_files", "read_logs"]
