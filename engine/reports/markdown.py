"""A Document as Markdown that fits a pull request."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.core.wording import short_score
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.escaping import code, fenced, first_lines, in_table, prose
from llmobs_tui.engine.reports.evidence import ShownOutput, read_cases

PULL_REQUEST_CHARS = 65_536  # the longest description or comment that GitHub takes
_ALERTS = {"bad": "CAUTION", "warning": "WARNING", "note": "IMPORTANT"}


def as_markdown(document: doc.Document) -> str:
    """With as much detail as there is room for."""
    for writer in _WRITERS:
        if len(markdown := writer.document(document)) <= PULL_REQUEST_CHARS:
            break
    return markdown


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
        blocks = list(doc.blocks_for("markdown", document.blocks))
        blocks.sort(key=lambda block: not isinstance(block, doc.Verdict))
        headline = blocks[0].headline if blocks and isinstance(blocks[0], doc.Verdict) else ""
        title = ": ".join(prose(part, 80) for part in (headline, document.title) if part)
        parts = [title and f"## {title}", *self._blocks(blocks)]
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
                rows = [block.headings, *block.rows]
                cells = [[self._text(cell, self.chars) for cell in row] for row in rows]
                yield _table(cells, block.align)
            case doc.Code() if block.text:
                lines, left_out = first_lines(block.text, self.code_lines)
                yield fenced("\n".join(lines), block.language)
                if left_out:
                    yield f"The {block.language or 'text'} has {counted(left_out, 'more line')}."
            case doc.CaseList() if block.cases.ids:
                yield from self._cases(block.cases, min(block.most, self.cases))
            case doc.Section() if body := self._blocks(block.blocks):
                yield from (f"### {self._text(block.heading)}", *body)
            case doc.Fold() if self.has_folds and (body := self._blocks(block.blocks)):
                # The blank lines have GitHub read the title as Markdown, where code is inert.
                opening = f"<details{' open' if block.is_open else ''}><summary>"
                yield from (opening, self._text(block.title), "</summary>", *body, "</details>")
            case doc.Verdict():
                yield from (self._text(block.sentence), *self._blocks(block.blocks))

    def _text(self, text: doc.Text, limit: int | None = None) -> str:
        limit = limit or max(1000, 3 * self.chars)
        return "".join(gap + _span(span, limit) for gap, span in doc.spans_of(text))

    def _bullets(self, items: Sequence[doc.Text]) -> Iterator[str]:
        yield from (f"- {self._text(item, 3 * self.chars)}" for item in items[: self.items])
        if rest := items[self.items :]:
            yield f"- And {len(rest):,} more."

    def _cases(self, cases: doc.Cases, most: int) -> Iterator[str]:
        rows = [["Case", "Input", "Expected", *(prose(label, 80) for label in cases.versions)]]
        for case in read_cases(cases, most):
            outputs = {each.label: self._output(each) for each in case.answers}
            values = map(self._value, (case.id, case.input, case.expected))
            rows.append([*values, *(outputs.get(label, "") for label in cases.versions)])
        if most:
            yield _table(rows)
        if rest := cases.ids[most:]:
            named = ", ".join(code(case, 60) for case in rest[: self.ids])
            more = f" and {len(rest) - self.ids:,} more" if rest[self.ids :] else ""
            if named:
                yield f"{'Also' if most else 'Cases'}: {named}{more}."
        if cases.count > len(cases.ids):
            yield f"The run names only {len(cases.ids):,} of these {cases.count:,}."

    def _output(self, shown: ShownOutput) -> str:
        parts = self._value(shown.output), f"({short_score(shown.score)})"
        return " ".join(filter(None, [*parts, self._value(shown.reason or None)]))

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
    if span.style == "code":
        return code(span.text, limit)
    text = prose(span.text, limit)
    if text and span.style == "strong":
        return f"**{text}**"
    return f"({text})" if span.style in ("small", "tag") else text


def _table(rows: list[list[str]], align: str = "") -> str:
    heading, *body = ("| " + " | ".join(map(in_table, row)) + " |" for row in rows)
    rules = ("--:" if side == ">" else ":--" for side in align.ljust(len(rows[0])))
    return "\n".join([heading, f"|{'|'.join(rules)}|", *body])
