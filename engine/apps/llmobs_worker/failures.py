"""Says what went wrong in the app, and which setting helps where one does."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LONGEST_MESSAGE = 20_000  # the engine cuts it shorter, once it has masked any key


def describe(error: BaseException, settings: dict[str, Any]) -> str:
    """Type, message, and the last frame that is the app's own."""
    root = os.path.join(settings["root"], "")
    try:
        message = str(error).replace(root, "")[:_LONGEST_MESSAGE]
    except Exception:
        message = ""
    where, raised_in, trace = "", None, error.__traceback__
    while trace is not None:
        code, raised_in = trace.tb_frame.f_code, trace.tb_frame.f_globals.get("__name__")
        if code.co_filename.startswith(root):
            where = f" ({code.co_filename[len(root) :]}, line {trace.tb_lineno}, in {code.co_name})"
        trace = trace.tb_next
    hint = _hint(error, message, raised_in, settings)
    return f"{type(error).__name__}{': ' if message else ''}{message}{where}{hint}"


def _hint(
    error: BaseException, message: str, raised_in: str | None, settings: dict[str, Any]
) -> str:
    if isinstance(error, KeyError) and raised_in == "os":
        return ". Set this variable, or name your .env file in env_file."
    if "same thread" in message or "only works in main thread" in message:
        return ". Set [app] thread_safe = false."
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, (str, os.PathLike)):
        try:
            path = os.path.relpath(error.filename or ".", settings["root"])
        except OSError:  # the working folder itself is gone
            return ""
        if os.path.exists(os.path.join(settings["checkout"], path)):
            return (
                ". Your checkout has this file, but the worktree has no ignored files and no "
                "cases. Add an ignored file to [app] link."
            )
    return ""
