"""The one way in which outside text reaches a screen, a table or a toast."""

from rich.text import Text

from llmobs_tui.engine.values import Json
from llmobs_tui.tui.printable import printable


def safe_text(
    value: Json, style: str = "", *, limit: int | None = None, one_line: bool = False
) -> Text:
    """A `Text` is never read as markup, so data such as `[/b]` shows as it is."""
    return Text(printable(value, limit=limit, one_line=one_line), style=style)
