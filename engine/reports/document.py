"""A result as typed blocks, which are rendered for the terminal, as Markdown and as HTML.

Every string here is plain text, whoever wrote it: only a renderer redacts and escapes. A block
with nothing in it is rendered as nothing, so a builder need not check first.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.buckets import Description
from llmobs_tui.engine.core.case import Split
from llmobs_tui.engine.core.stats import Paired
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.view import RunView

Tone: TypeAlias = Literal["", "good", "bad", "warning", "note", "quiet"]
Medium: TypeAlias = Literal["terminal", "markdown", "html"]
REPORTS: Sequence[Medium] = ("markdown", "html")
_PUNCTUATION = re.compile(r"[.,;:](\s|$)")
_BARS = "·▁▂▃▄▅▆▇"  # a full block would join the one above it
_LONGEST_SPARKLINE = 16


@dataclass(frozen=True, eq=False)
class Cases:
    """The evidence behind a figure. Pass a function where finding the ids is slow."""

    view: RunView
    title: str
    find: Sequence[str] | Callable[[], Sequence[str]]
    versions: Mapping[str, list[Pass]]  # whose outputs are shown, by label
    _: KW_ONLY
    split: Split = "val"
    total: int | None = None  # where a run counts more cases than it names
    descriptions: Mapping[str, Description] = field(default_factory=dict)
    is_minor: bool = False  # one of very many lists, so it shows fewer cases in full

    @cached_property
    def ids(self) -> Sequence[str]:
        return self.find() if callable(self.find) else self.find

    @property
    def count(self) -> int:
        return len(self.ids) if self.total is None else self.total


@dataclass(frozen=True)
class Span:
    text: str
    style: Literal["", "strong", "name", "code", "small", "tag"] = ""
    tone: Tone = ""
    _: KW_ONLY
    cases: Cases | None = None  # what it opens on a page
    fold: str = ""  # or the anchor of the fold that it leads to
    limit: int | None = None  # characters; a renderer cuts it after redacting


# The parts of a list are joined by spaces, except before punctuation. Empty parts are skipped.
Text: TypeAlias = str | Span | Sequence[str | Span]


@dataclass(frozen=True)
class Paragraph:
    text: Text
    tone: Tone = ""


@dataclass(frozen=True)
class Bullets:
    items: Sequence[Text]
    tone: Tone = ""


@dataclass(frozen=True)
class Callout:
    """A box of sentences. The terminal has no box, and puts `prefix` before each."""

    heading: str
    items: Sequence[Text]
    tone: Tone
    prefix: str = ""


@dataclass(frozen=True)
class Facts:
    """Labels and values. A label with no value is skipped."""

    pairs: Sequence[tuple[str, Text]]


@dataclass(frozen=True)
class Stack:
    """A cell of several lines."""

    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Bar:
    """A cell whose figure a page also draws as a bar."""

    text: Text
    share: float
    is_sample: bool = False
    is_past: bool = False


@dataclass(frozen=True)
class Interval:
    """A cell whose difference a page also draws, on a scale that the table shares."""

    text: Text
    difference: Paired
    tone: Tone = ""


@dataclass(frozen=True)
class SeriesPoint:
    label: str
    title: str
    share: float | None
    ci95: tuple[float, float] | None
    is_marked: bool


@dataclass(frozen=True)
class Series:
    """Shares over time. As a cell, it is a small line."""

    points: Sequence[SeriesPoint]

    @property
    def text(self) -> str:
        return sparkline([each.share for each in self.points[-_LONGEST_SPARKLINE:]])


def sparkline(shares: Sequence[float | None]) -> str:
    """From 0 to the largest. Any share above nothing shows."""
    top = max((each or 0 for each in shares), default=0) or 1
    return "".join("?" if each is None else _BARS[math.ceil(each / top * 7)] for each in shares)


Cell: TypeAlias = Text | Stack | Bar | Interval | Series


@dataclass(frozen=True)
class ChartPoint:
    label: str
    title: str
    score: float | None
    pass_means: Sequence[float]
    is_kept: bool
    best_before: float | None
    starts_over: bool  # earlier scores do not compare, so the line of the best breaks


@dataclass(frozen=True)
class Table:
    """Without `align`, the first column has labels and the others are equally wide."""

    headings: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    align: str = ""  # "<" or ">" for each column
    _: KW_ONLY
    noun: str = ""  # what a row is; with one, a report may leave the last rows out
    chart: Sequence[ChartPoint] = ()  # the rows' scores, which a page draws above them
    series: Series | None = None  # or their shares


@dataclass(frozen=True)
class Code:
    text: str
    language: Literal["", "diff"] = ""


@dataclass(frozen=True)
class CaseList:
    """The first cases in full: input, expected, and each version's output and reason."""

    cases: Cases
    most: int = 5


@dataclass(frozen=True)
class Section:
    heading: Text
    blocks: Sequence["Block"]
    is_minor: bool = False  # Markdown folds it


@dataclass(frozen=True)
class Fold:
    """Detail that a reader opens. The terminal leaves it out."""

    title: Text
    blocks: Sequence["Block"]
    is_open: bool = False
    _: KW_ONLY
    number: str = ""
    subtitle: str = ""
    tag: Text = ""
    anchor: str = ""


@dataclass(frozen=True)
class Verdict:
    """The result in a word and a sentence. A report leads with it, wherever it stands."""

    headline: str
    sentence: Text
    tone: Tone = ""
    blocks: Sequence["Block"] = ()  # key figures and callouts
    _: KW_ONLY
    label: str = ""  # what kind of result it is
    difference: Paired | None = None  # drawn with its interval


@dataclass(frozen=True)
class Only:
    """Blocks for some media alone, such as a local path or the next command."""

    media: Sequence[Medium]
    blocks: Sequence["Block"] | Callable[[], Sequence["Block"]]  # a function where it is slow


Block: TypeAlias = (
    Paragraph
    | Bullets
    | Callout
    | Facts
    | Table
    | Code
    | CaseList
    | Section
    | Fold
    | Verdict
    | Only
)


@dataclass(frozen=True)
class Document:
    blocks: Sequence[Block]
    title: str = ""
    subtitle: str = ""
    date: str = ""


def in_terminal(*blocks: Block) -> Only:
    return Only(["terminal"], blocks)


def in_reports(*blocks: Block) -> Only:
    return Only(REPORTS, blocks)


def warnings(items: Sequence[Text]) -> Callout:
    return Callout("Warnings", items, "warning", prefix="Warning")


def count_of(cases: Cases) -> Span:
    """A count that opens its cases."""
    return Span(f"{cases.count:,}", cases=cases)


def blocks_for(medium: Medium, blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        if not isinstance(block, Only):
            yield block
        elif medium in block.media:
            yield from blocks_for(
                medium, block.blocks() if callable(block.blocks) else block.blocks
            )


def split_verdict(medium: Medium, document: Document) -> tuple[Verdict | None, list[Block]]:
    """The verdict that a report leads with, and the other blocks."""
    blocks = list(blocks_for(medium, document.blocks))
    verdict = next((block for block in blocks if isinstance(block, Verdict)), None)
    return verdict, [block for block in blocks if block is not verdict]


def spans_of(text: Text) -> list[tuple[str, Span]]:
    """Each part, with the gap before it."""
    parts = [text] if isinstance(text, str | Span) else text
    spans = [Span(part) if isinstance(part, str) else part for part in parts]
    spans = [span for span in spans if span.text]
    return [
        (" " if index and (span.style or not _PUNCTUATION.match(span.text)) else "", span)
        for index, span in enumerate(spans)
    ]
