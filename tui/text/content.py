"""The pieces that screens are written from. `Content` is never read as markup."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from rich.cells import cell_len, get_character_cell_size
from rich.text import Text
from textual.content import Content
from textual.style import Style

from llmobs_tui.engine.core.values import Json
from llmobs_tui.tui.text.printable import printable

Fact: TypeAlias = tuple[str, Content | str | None]
MUTED = "$text-muted"
GOOD = "$success"
BAD = "$error"
WARN = "$warning"
KEY = "bold $primary"
RULE = "$border-blurred"
_ANSI = {MUTED: "dim", RULE: "dim", GOOD: "green", BAD: "red", WARN: "yellow", "$accent": "magenta"}
WIDE, TALL = 120, 36  # a terminal of this many columns, or rows, is shown more
_LINE_LIMIT = 400
# Marks the column that a wrapped line goes on from. `printable` keeps it out of outside text.
_HANG = "\x1f"
VERDICT_MARKS = {"improved": ("✓", GOOD), "inconclusive": ("?", WARN), "no_gain": ("=", WARN)}
_DECISION_MARKS = {
    "baseline": ("◆", "$primary"),
    "kept": ("●", GOOD),
    "discarded": ("✗", BAD),
    "no_change": ("○", MUTED),
}
_ACTIVITY_MARKS = {
    "reading": ("◌", MUTED),
    "starting": ("◌", "$primary"),
    "running": ("●", "$primary"),
    "paused": ("‖", WARN),
    "stopping": ("◌", WARN),
    "interrupted": ("▲", WARN),
    "stopped": ("■", WARN),
    "completed": ("✓", GOOD),
}


def plain(value: Json, style: str = "", *, limit: int | None = 10_000) -> Content:
    """Outside text, with its line breaks."""
    return Content.styled(printable(value, limit=limit), style)


def line(value: Json, style: str = "") -> Content:
    """Outside text on one line, for a row or a title."""
    return Content.styled(printable(value, limit=_LINE_LIMIT, one_line=True), style)


def fit(text: Content | str, width: int) -> Content:
    """Exactly `width` cells."""
    return Content.assemble(text).truncate(max(width, 0), ellipsis=True, pad=True)


def link(text: Content | str, action: str) -> Content:
    """A click runs the action, which must be built from our own words and numbers alone."""
    return Content.assemble(text).stylize(Style.from_meta({"@click": action}))


def joined(parts: Iterable[Content | str | None], separator: str = " · ") -> Content:
    return Content.styled(separator, MUTED).join([part for part in parts if part])


def stacked(parts: Iterable[Content | str | None], gap: int = 0) -> Content:
    """One below the other, without the empty ones."""
    return Content("\n" * (gap + 1)).join([part for part in parts if part])


def section(title: str, *body: Content | str | None, aside: Content | str = "") -> Content:
    """A heading and its lines, or nothing when there are no lines."""
    text = stacked(body)
    heading = Content.assemble((title, "bold $accent"), "  ", Content.assemble(aside))
    return text and stacked([heading.stylize_before(MUTED), text])


def hang(lead: Content | str, body: Content | str) -> Content:
    """`body` stays to the right of `lead`, also where `flow` wraps it."""
    lead = Content.assemble(lead)
    first, *rest = Content.assemble(body).split(allow_blank=True)
    indent = " " * lead.cell_length + _HANG
    return Content("\n").join([lead + _HANG + first, *(indent + each for each in rest)])


def flow(text: Content, width: int) -> Content:
    """Wraps the lines that `hang` made. Textual wraps the others."""
    lines = []
    for each in text.split(allow_blank=True):
        lead, *bodies = each.split(_HANG, allow_blank=True)
        if bodies:
            first, *rest = Content().join(bodies).wrap(max(width - lead.cell_length, 8))
            lines += [lead + first, *(more.pad_left(lead.cell_length) for more in rest)]
        else:
            lines.append(each)
    return Content("\n").join(lines)


def unstyled(text: Content) -> str:
    return text.plain.replace(_HANG, "")


def as_rich(text: Content) -> Text:
    """For a command, which has the terminal's own colours in place of a theme."""
    rich = Text(text.plain)
    for start, end, style in text.spans:
        rich.stylize(" ".join(_ANSI.get(word, word) for word in str(style).split()), start, end)
    return Text().join(rich.split(_HANG, allow_blank=True))


def facts(pairs: Iterable[Fact]) -> Content:
    """Labels and values in two columns, without the values that are missing."""
    known = [(line(label, MUTED), value) for label, value in pairs if value]
    width = max((label.cell_length for label, _ in known), default=0) + 2
    return stacked(hang(fit(label, width), value) for label, value in known)


def keys(*pairs: tuple[str, str]) -> Content:
    """Hints such as 'R resume  T finish'."""
    return joined((Content.assemble((key, KEY), " ", (does, MUTED)) for key, does in pairs), "  ")


def warning(message: str) -> Content:
    return hang(Content.styled("▲ ", WARN), plain(message))


def failure(message: str) -> Content:
    return plain(f"✗ {message}", BAD)


def bar(share: float, width: int, style: str) -> Content:
    """Any share above nothing shows."""
    halves = max(round(min(share, 1) * width * 2), 1 if share > 0 else 0)
    filled = "━" * (halves // 2) + "╸" * (halves % 2)
    return Content.assemble((filled, style), ("─" * (width - len(filled)), RULE))


def decision_mark(decision: str) -> tuple[str, str]:
    return _DECISION_MARKS.get(decision, ("?", WARN))


def activity_label(activity: str) -> Content:
    mark, style = _ACTIVITY_MARKS.get(activity, ("✗", BAD))
    return line(f"{mark} {activity}", style)


def row_spans(text: str, width: int) -> Iterator[tuple[int, int]]:
    """Where each row starts and ends. A word is broken only if no row could hold it."""
    width, start = max(width, 2), 0
    while True:
        piece = text[start : start + width + 1].partition("\n")[0]
        fits = min(len(piece), width) if piece.isascii() else _fitting(piece, width)
        if fits == len(piece) <= width:
            yield start, start + fits
            start += fits + 1
            if start > len(text):
                return
        elif (space := piece.rfind(" ", 0, fits + 1)) > 0 and piece[:space].strip():
            yield start, start + space
            start += space + 1
        else:
            yield start, start + fits
            start += fits


def _fitting(piece: str, width: int) -> int:
    """How many characters fit. Some take two cells, and some none."""
    count = min(len(piece), width)
    excess = cell_len(piece[:count]) - width
    while excess > 0 and count > 1:
        count -= 1
        excess -= get_character_cell_size(piece[count])
    return count


def wrapped(text: Content, width: int, lead: Content | str = "") -> list[Content]:
    """The rows of `text`. `lead` stands before the first, and the others are indented as far."""
    lead = Content.assemble(lead)
    spans = list(row_spans(text.plain, width - lead.cell_length))
    if text.spans:
        first, *rest = text.divide([edge for span in spans for edge in span][1:])[::2]
    else:
        first, *rest = (Content(text.plain[start:end]) for start, end in spans)
    return [lead + first, *(row.pad_left(lead.cell_length) for row in rest)]
