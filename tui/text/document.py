"""A Document as text for the terminal, on a screen or from a command."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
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
    link,
    plain,
    printable,
    stacked,
    wrapped,
)

TONES = {"": "", "good": GOOD, "bad": BAD, "warning": WARN, "note": "$accent", "quiet": MUTED}
_EXCERPT_CHARS = 200
_GAP = "  "
_NARROWEST_COLUMN = 8


def render(
    blocks: Iterable[doc.Block], width: int, action: Callable[[doc.Cases], str] | None = None
) -> Content:
    """Tables fit `width`. `action` names what a click on a figure with evidence runs."""
    return _Writer(width, action).blocks(blocks)


@dataclass(frozen=True)
class _Writer:
    width: int
    action: Callable[[doc.Cases], str] | None

    def blocks(self, blocks: Iterable[doc.Block]) -> Content:
        """Running text stays together, and a blank line sets any other block apart."""
        parts: list[Content] = []
        was_text = True
        for block in doc.blocks_for("terminal", blocks):
            if content := self._block(block):
                is_text = isinstance(block, doc.Paragraph | doc.Bullets | doc.Callout)
                if parts and not (is_text and was_text):
                    parts.append(Content())
                parts.append(content)
                was_text = is_text
        return Content("\n").join(parts)

    def _block(self, block: doc.Block) -> Content | None:
        match block:
            case doc.Paragraph():
                return self._text(block.text, block.tone)
            case doc.Bullets():
                return stacked(hang("  ", self._text(each, block.tone)) for each in block.items)
            case doc.Callout():
                prefix = Content.styled(block.prefix and f"{block.prefix}: ", TONES[block.tone])
                return stacked(prefix + self._text(each, block.tone) for each in block.items)
            case doc.Facts():
                return facts((label, self._text(value)) for label, value in block.pairs)
            case doc.Table() if block.rows:
                return self._table(block)
            case doc.Code():
                return plain(block.text)
            case doc.CaseList():
                return stacked(map(_case, read_cases(block.cases, block.most)))
            case doc.Section() if body := self.blocks(block.blocks):
                return stacked([self._text(block.heading).stylize_before("bold"), body])
            case doc.Verdict():
                said = line(f"{block.headline}.") + " " + self._text(block.sentence)
                style = f"bold {TONES[block.tone]}".strip()
                return stacked([self.blocks(block.blocks), said.stylize_before(style)])
        return None

    def _text(self, text: doc.Text, tone: doc.Tone = "", *, one_line: bool = False) -> Content:
        parts: list[Content | str] = []
        for gap, span in doc.spans_of(text):
            words = printable(span.text, limit=span.limit, one_line=one_line)
            part = Content.styled(
                f"({words})" if span.style in ("small", "tag") else words, TONES[span.tone or tone]
            )
            if span.style in ("strong", "name"):
                part = part.stylize("bold")
            if span.cases and self.action:
                part = link(part, self.action(span.cases))
            parts += [gap, part]
        return Content.assemble(*parts)

    def _table(self, table: doc.Table) -> Content:
        headings = [self._cell(each).stylize("bold") for each in table.headings]
        rows = [[self._cell(cell) for cell in row] for row in table.rows]
        columns = zip(headings, *rows, strict=True)
        widths = [max(map(_width, column)) for column in columns]
        room = self.width - len(_GAP) * (len(widths) - 1)
        widths = [min(width, max(room, _NARROWEST_COLUMN)) for width in widths]
        while sum(widths) > room and max(widths) > _NARROWEST_COLUMN:
            widths[widths.index(max(widths))] -= 1
        rule = Content.styled("─" * (sum(widths) + len(_GAP) * (len(widths) - 1)), RULE)
        heading, *body = (_row(row, widths, table.align) for row in (headings, *rows))
        return stacked([heading, rule, *body])

    def _cell(self, cell: doc.Cell) -> Content:
        match cell:
            case doc.Stack():
                shown = doc.blocks_for("terminal", cell.blocks)
                paragraphs = (each for each in shown if isinstance(each, doc.Paragraph))
                return stacked(self._text(p.text, p.tone, one_line=True) for p in paragraphs)
            case doc.Bar() | doc.Interval():
                return self._text(cell.text, one_line=True)
        return self._text(cell, one_line=True)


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
        ("user" if case.opening else "input", case.input),
        ("expected", case.expected),
    ]
    for each in case.answers:
        pairs.append((each.label if case.answers[1:] else "output", each.output))
        pairs.append(("error" if each.score is None else "reason", each.reason or None))
    excerpts = facts(
        (label, printable(value, limit=_EXCERPT_CHARS, one_line=True))
        for label, value in pairs
        if value is not None
    )
    return stacked([hang("  ", line(case.id, "bold")), hang("    ", excerpts)])
