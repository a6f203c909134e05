"""A Document as Markdown that fits a pull request."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from markdown_it import MarkdownIt

from llmobs_tui.engine.core.inert import inert
from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.core.wording import short_score
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.cases import ShownCase, ShownOutput, read_cases
from llmobs_tui.engine.reports.escaping import code, fenced, first_lines, in_table, prose

PULL_REQUEST_CHARS = 65_536  # the longest description or comment that GitHub takes
_OPEN_FOLD_LINES = 80
_AS_HTML = MarkdownIt("zero").enable(["backticks", "emphasis", "escape"])
_ALERTS = {"bad": "CAUTION", "warning": "WARNING", "note": "IMPORTANT"}


def as_markdown(document: doc.Document) -> str:
    """With as much detail as there is room for."""
    for writer in _WRITERS:
        if len(markdown := writer.document(document)) <= PULL_REQUEST_CHARS:
            break
    return inert(markdown)


@dataclass(frozen=True)
class _Writer:
    """Its fields say how much of each long thing it shows. It says what it leaves out."""

    cases: int
    ids: int
    code_lines: int
    items: int
    chars: int
    has_folds: bool = True

    def document(self, document: doc.Document) -> str:
        verdict, blocks = doc.split_verdict("markdown", document)
        names = (verdict and verdict.headline, document.title)
        title = ": ".join(prose(name, 80) for name in names if name)
        parts = [
            title and f"## {title}",
            *self._blocks([verdict] if verdict else []),
            document.subtitle and f"**Goal:** {prose(document.subtitle, 2 * self.chars)}",
            *self._blocks(blocks),
        ]
        if not self.has_folds:
            parts.append("Diffs and cases are left out, to fit a pull request.")
        return "\n\n".join(filter(None, parts)) + "\n"

    def _blocks(self, blocks: Iterable[doc.Block]) -> list[str]:
        shown = doc.blocks_for("markdown", blocks)
        return [part for block in shown for part in self._block(block) if part]

    def _block(self, block: doc.Block) -> Iterator[str]:
        match block:
            case doc.Paragraph():
                yield self._text(block.text)
            case doc.Bullets():
                yield "\n".join(self._bullets(block.items))
            case doc.Callout() if block.items:
                alert = f"[!{_ALERTS.get(block.tone, 'NOTE')}]"
                lines = [alert, f"{prose(block.heading)}:", *self._bullets(block.items)]
                yield "\n".join(f"> {line}" for line in lines)
            case doc.Facts():
                pairs = ((prose(label, 80), self._text(value)) for label, value in block.pairs)
                yield "\n".join(f"- **{label}:** {value}" for label, value in pairs if value)
            case doc.Table() if block.rows:
                yield from self._table(block)
            case doc.Code() if block.text:
                lines, left_out = first_lines(block.text, self.code_lines)
                yield fenced("\n".join(lines), block.language)
                if left_out:
                    yield f"The {block.language or 'text'} has {counted(left_out, 'more line')}."
            case doc.CaseList() if block.cases.ids:
                yield from self._cases(block.cases, min(block.most, self.cases))
            case doc.Section() if body := self._blocks(block.blocks):
                heading = self._text(block.heading)
                yield from _folded(heading, body) if block.is_minor else (f"### {heading}", *body)
            case doc.Fold() if self.has_folds and (body := self._blocks(block.blocks)):
                parts = (block.number, block.title, block.subtitle or block.tag)
                title = " · ".join(filter(None, map(self._text, parts)))
                yield from _folded(title, body, is_open=block.is_open and _is_short(body))
            case doc.Verdict():
                yield from (self._text(block.sentence), *self._blocks(block.blocks))

    def _text(self, text: doc.Text, limit: int | None = None) -> str:
        markdown, limit = "", limit or max(1000, 3 * self.chars)
        for gap, span in doc.spans_of(text):
            if markdown and not gap:
                # Punctuation, which as a word of its own would be set as code.
                markdown += span.text[0]
                span = replace(span, text=span.text[1:])
            markdown = f"{markdown} {_span(span, limit)}".strip()
        return markdown

    def _table(self, table: doc.Table) -> Iterator[str]:
        rows = table.rows[: self.items] if table.noun else table.rows
        cells = [[self._cell(cell) for cell in row] for row in (table.headings, *rows)]
        yield _table(cells, table.align)
        if left_out := len(table.rows) - len(rows):
            yield f"The table leaves out {counted(left_out, f'further {table.noun}')}."

    def _cell(self, cell: doc.Cell) -> str:
        if isinstance(cell, doc.Stack):
            return "<br>".join(self._blocks(cell.blocks)).replace("\n", "<br>")
        return self._text(
            cell.text if isinstance(cell, doc.Bar | doc.Interval | doc.Series) else cell, self.chars
        )

    def _bullets(self, items: Sequence[doc.Text]) -> Iterator[str]:
        yield from (f"- {self._text(item, 3 * self.chars)}" for item in items[: self.items])
        if rest := items[self.items :]:
            yield f"- And {len(rest):,} more."

    def _cases(self, cases: doc.Cases, most: int) -> Iterator[str]:
        shown = read_cases(cases, most)
        if cases.descriptions:
            said = (f"{code(case.id, 60)} {prose(case.description, self.chars)}" for case in shown)
            yield "\n".join(f"- {each}" for each in said)
        elif shown:
            heading = ["Case", "Input", "Expected", *(prose(name, 80) for name in cases.versions)]
            yield _table([heading, *(self._case_row(case, cases) for case in shown)])
        if rest := cases.ids[most:]:
            named = ", ".join(code(case, 60) for case in rest[: self.ids])
            more = f" and {len(rest) - self.ids:,} more" if rest[self.ids :] else ""
            if named:
                yield f"{'Also' if most else 'Cases'}: {named}{more}."
        if cases.count > len(cases.ids):
            yield f"The run names only {len(cases.ids):,} of these {cases.count:,}."

    def _case_row(self, case: ShownCase, cases: doc.Cases) -> list[str]:
        outputs = {each.label: self._output(each) for each in case.answers}
        values = map(self._value, (case.id, case.input, case.expected))
        return [*values, *(outputs.get(name, "") for name in cases.versions)]

    def _output(self, shown: ShownOutput) -> str:
        parts = self._value(shown.output), f"({short_score(shown.score)})"
        said = " ".join(filter(None, [*parts, self._value(shown.reason or None)]))
        stopped = shown.stopped and f"**{shown.stopped}**"
        rerun = ", ".join(filter(None, [shown.counts, stopped]))
        called = shown.called and f"Called {self._value(shown.called)}"
        return "<br>".join(filter(None, [said, rerun, called]))

    def _value(self, value: Json) -> str:
        return "" if value is None else code(value, self.chars // 2)


_WRITERS = (
    _Writer(cases=5, ids=50, code_lines=200, items=30, chars=400),
    _Writer(cases=2, ids=15, code_lines=40, items=15, chars=200),
    _Writer(cases=0, ids=5, code_lines=10, items=10, chars=160),
    _Writer(cases=0, ids=0, code_lines=0, items=10, chars=80, has_folds=False),
)


def _span(span: doc.Span, limit: int) -> str:
    limit = min(limit, span.limit or limit)
    if span.style in ("code", "name"):
        return code(span.text, limit)
    text = prose(span.text, limit)
    if text and span.style == "strong":
        return f"**{text}**"
    return f"({text})" if span.style in ("small", "tag") else text


def _folded(title: str, body: list[str], *, is_open: bool = False) -> list[str]:
    """GitHub reads no Markdown in a summary."""
    summary = f"<summary>{_AS_HTML.renderInline(title)}</summary>"
    return [f"<details{' open' if is_open else ''}>{summary}", *body, "</details>"]


def _is_short(body: list[str]) -> bool:
    return sum(part.count("\n") + 1 for part in body) < _OPEN_FOLD_LINES


def _table(rows: list[list[str]], align: str = "") -> str:
    heading, *body = ("| " + " | ".join(map(in_table, row)) + " |" for row in rows)
    rules = ("--:" if side == ">" else ":--" for side in align.ljust(len(rows[0])))
    return "\n".join([heading, f"|{'|'.join(rules)}|", *body])
