"""A Document as text for the terminal, on a screen or from a command."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

from textual.content import Content

from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.cases import ShownCase, read_cases
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    MUTED,
    RULE,
    WARN,
    facts,
    hang,
    line,
    plain,
    stacked,
    wrapped,
)
from llmobs_tui.tui.text.printable import printable

_TONES = {"": "", "good": GOOD, "bad": BAD, "warning": WARN, "note": "$accent", "quiet": MUTED}
_EXCERPT_CHARS = 200
_GAP = "  "
_NARROWEST_COLUMN = 8


def render(blocks: Iterable[doc.Block], width: int) -> Content:
    """Tables fit `width`. A blank line sets any block apart that is not running text."""
    parts: list[Content] = []
    was_text = True
    for block in doc.blocks_for("terminal", blocks):
        if content := _block(block, width):
            is_text = isinstance(block, doc.Paragraph | doc.Bullets | doc.Callout)
            if parts and not (is_text and was_text):
                parts.append(Content())
            parts.append(content)
            was_text = is_text
    return Content("\n").join(parts)


def _block(block: doc.Block, width: int) -> Content | None:
    match block:
        case doc.Paragraph():
            return _text(block.text, block.tone)
        case doc.Bullets():
            return stacked(hang("  ", _text(each, block.tone)) for each in block.items)
        case doc.Callout():
            prefix = Content.styled(block.prefix and f"{block.prefix}: ", _TONES[block.tone])
            return stacked(prefix + _text(each, block.tone) for each in block.items)
        case doc.Facts():
            return facts((label, _text(value)) for label, value in block.pairs)
        case doc.Table() if block.rows:
            return _table(block, width)
        case doc.Code():
            return plain(block.text)
        case doc.CaseList():
            return stacked(map(_case, read_cases(block.cases, block.most)))
        case doc.Section() if body := render(block.blocks, width):
            return stacked([_text(block.heading).stylize_before("bold"), body])
        case doc.Verdict():
            said = line(f"{block.headline}.") + " " + _text(block.sentence)
            style = f"bold {_TONES[block.tone]}".strip()
            return stacked([render(block.blocks, width), said.stylize_before(style)])
    return None


def _text(text: doc.Text, tone: doc.Tone = "", *, one_line: bool = False) -> Content:
    parts: list[Content | str] = []
    for gap, span in doc.spans_of(text):
        words = printable(span.text, limit=span.limit, one_line=one_line)
        part = Content.styled(
            f"({words})" if span.style in ("small", "tag") else words, _TONES[span.tone or tone]
        )
        if span.style in ("strong", "name"):
            part = part.stylize("bold")
        parts += [gap, part]
    return Content.assemble(*parts)


def _table(table: doc.Table, width: int) -> Content:
    headings = [_cell(each).stylize("bold") for each in table.headings]
    rows = [[_cell(cell) for cell in row] for row in table.rows]
    columns = zip(headings, *rows, strict=True)
    widths = [max(map(_width, column)) for column in columns]
    room = width - len(_GAP) * (len(widths) - 1)
    widths = [min(each, max(room, _NARROWEST_COLUMN)) for each in widths]
    while sum(widths) > room and max(widths) > _NARROWEST_COLUMN:
        widths[widths.index(max(widths))] -= 1
    rule = Content.styled("─" * (sum(widths) + len(_GAP) * (len(widths) - 1)), RULE)
    heading, *body = (_row(row, widths, table.align) for row in (headings, *rows))
    return stacked([heading, rule, *body])


def _cell(cell: doc.Cell) -> Content:
    match cell:
        case doc.Stack():
            shown = doc.blocks_for("terminal", cell.blocks)
            paragraphs = (each for each in shown if isinstance(each, doc.Paragraph))
            return stacked(_text(p.text, p.tone, one_line=True) for p in paragraphs)
        case doc.Bar() | doc.Interval() | doc.Series():
            return _text(cell.text, one_line=True)
    return _text(cell, one_line=True)


def _width(cell: Content) -> int:
    return max(each.cell_length for each in cell.split(allow_blank=True))


def _row(cells: Sequence[Content], widths: Sequence[int], align: str) -> Content:
    lines = []
    for parts in zip_longest(*map(wrapped, cells, widths), fillvalue=Content()):
        padded = (
            (part.pad_left if side == ">" else part.pad_right)(width - part.cell_length)
            for part, width, side in zip(parts, widths, align.ljust(len(widths)), strict=True)
        )
        lines.append(Content(_GAP).join(padded).rstrip())
    return stacked(lines)


def _case(case: ShownCase) -> Content:
    pairs: list[tuple[str, Json]] = [
        (case.input_name.lower(), case.input),
        ("expected", case.expected),
    ]
    for each in case.answers:
        pairs.append((each.label if case.answers[1:] else "output", each.output))
        pairs.append(("re-run", ", ".join(filter(None, [each.counts, each.stopped])) or None))
        pairs.append(("called", each.called or None))
        pairs.append(("error" if each.score is None else "reason", each.reason or None))
    excerpts = facts(
        (label, printable(value, limit=_EXCERPT_CHARS, one_line=True))
        for label, value in pairs
        if value is not None
    )
    return stacked([hang("  ", line(case.id, "bold")), hang("    ", excerpts)])
