"""Markdown and diffs, drawn in colour. Links, pictures and HTML stay text, and do nothing."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from textual.content import Content
from textual.highlight import HighlightTheme, guess_language, highlight

from llmobs_tui.tui.text.content import BAD, GOOD, MUTED, RULE, hang, wrapped
from llmobs_tui.tui.text.printable import printable

FOUND = "$background on $warning"
_CODE = "$secondary"
_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "code_inline": _CODE}
# Each of these rules would hide some of the text, or make characters that were not in it.
_PARSER = (
    MarkdownIt("commonmark", {"html": False, "maxNesting": 100})
    .enable(["table", "strikethrough"])
    .disable(["link", "image", "autolink", "reference", "entity", "lheading"])
)
_MOST_LINES = 200
_MOST_COLUMNS = 400
_SIGNS = {"+": (f"bold {GOOD}", "on $success 14%"), "-": (f"bold {BAD}", "on $error 14%")}
_DEEPEST = 12


def highlighted(text: Content, words: str) -> Content:
    if not words:
        return text
    return text.highlight_regex(re.compile(re.escape(words), re.IGNORECASE), style=FOUND)


def markdown_rows(text: str, width: int, words: str = "") -> list[Content]:
    """`text` must be printable already. Wherever `words` stand, they are highlighted."""
    tokens = _PARSER.parse(text)
    levels = (each.level for token in tokens for each in (token, *(token.children or ())))
    if max(levels, default=0) <= _DEEPEST:
        rows = list(_Drawing(words).blocks(SyntaxTreeNode(tokens).children, width, gap=True))
        if rows:
            return rows
    return wrapped(highlighted(Content(text), words), width)


class _Drawing:
    def __init__(self, words: str) -> None:
        self._words = words

    def blocks(self, nodes: Sequence[SyntaxTreeNode], width: int, gap: bool) -> Iterator[Content]:
        for index, node in enumerate(nodes):
            # A list follows the line that introduces it without a gap, which saves scarce rows.
            if gap and index and not node.type.endswith("_list"):
                yield Content()
            yield from self._block(node, width)

    def _block(self, node: SyntaxTreeNode, width: int) -> Iterator[Content]:
        if node.type.endswith("_list"):
            for item in node.children:
                bullet = f"{item.info}{item.markup} " if item.info else "• "
                rows = list(self.blocks(item.children, width - len(bullet), gap=False))
                first, *rest = rows or [Content()]
                yield Content.styled(bullet, MUTED) + first
                yield from (row.pad_left(len(bullet)) for row in rest)
        elif node.type == "blockquote":
            for row in self.blocks(node.children, width - 2, gap=True):
                yield Content.styled("│ ", MUTED) + row
        elif node.type in ("fence", "code_block"):
            if node.info:
                yield from wrapped(Content.styled(node.info, MUTED), width)
            code = Content.styled(node.content.rstrip("\n"), _CODE)
            yield from wrapped(highlighted(code, self._words), width, "  ")
        elif node.type == "hr":
            yield Content.styled("─" * min(width, 20), RULE)
        elif node.type == "table":
            yield from self._table(node, width)
        else:
            text = self._text(node)
            yield from wrapped(
                text.stylize_before("bold") if node.type == "heading" else text, width
            )

    def _table(self, node: SyntaxTreeNode, width: int) -> Iterator[Content]:
        head, *body = (
            [self._text(cell) for cell in row.children]
            for part in node.children
            for row in part.children
        )
        rows = [[cell.stylize_before("bold") for cell in head], *body]
        widths = [max(cell.cell_length for cell in column) for column in zip(*rows, strict=True)]
        fits = sum(widths) + 3 * (len(widths) - 1) <= width
        for row in rows:
            if fits:
                row = [c.pad_right(w - c.cell_length) for c, w in zip(row, widths, strict=True)]
            yield from wrapped(Content.styled(" │ ", MUTED).join(row), width)

    def _text(self, node: SyntaxTreeNode) -> Content:
        return highlighted(_inline(node), self._words)


def _inline(node: SyntaxTreeNode) -> Content:
    if node.type.endswith("break"):
        return Content("\n")
    if node.children or node.is_nested:
        text = Content().join(map(_inline, node.children))
    else:
        text = Content(node.content)
    return text.stylize_before(_STYLES[node.type]) if node.type in _STYLES else text


class _Colours(HighlightTheme):
    # A line is coloured alone, so what a lexer calls an error is often only half of a string.
    STYLES = {
        token: style.replace(" underline", "")
        for token, style in HighlightTheme.STYLES.items()
        if "on $error" not in style
    }


@lru_cache(maxsize=64)  # colouring is slow, and a live run repaints several times a second
def diff_text(diff: str, opened_by: str = "o") -> Content:
    *lines, rest = [*diff.rstrip("\n").split("\n", _MOST_LINES), ""][: _MOST_LINES + 1]
    shown, language, in_hunk = [], "text", False
    for text in (printable(each.rstrip("\r"), limit=_MOST_COLUMNS) for each in lines):
        if text.startswith("diff --git "):
            path = text.rpartition(" b/")[2] or text
            language, in_hunk = guess_language("", path), False
            shown.append(Content.styled(path, "bold underline"))
        elif text.startswith("@@"):
            in_hunk = True
            shown.append(Content.styled(text, MUTED))
        elif in_hunk:
            sign_style, background = _SIGNS.get(text[:1], (MUTED, ""))
            code = highlight(text[1:], language=language, theme=_Colours, tab_size=4)
            shown.append(hang(Content.styled(f"{text[:1]} ", sign_style), code.stylize(background)))
        elif not text.startswith(("index ", "--- ", "+++ ")):
            shown.append(Content.styled(text, MUTED))
    if rest:
        shown.append(
            Content.styled(
                f"The first {_MOST_LINES} lines. {opened_by} opens the whole diff.", MUTED
            )
        )
    return Content("\n").join(shown)
