"""Wrapping by words, a row at a time, so that only what is in sight need be done."""

from collections.abc import Iterator

from rich.cells import cell_len, get_character_cell_size
from textual.content import Content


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
