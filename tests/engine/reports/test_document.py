"""Any Document in each of its three renderers."""

import pytest
from hypothesis import given, settings
from markdown_it import MarkdownIt

from llmobs_tui.engine.core.redaction import protect
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.html import as_html
from llmobs_tui.engine.reports.markdown import as_markdown
from llmobs_tui.tui.text.content import unstyled
from llmobs_tui.tui.text.document import render
from tests.engine.reports.test_reports import Page
from tests.engine.reports.test_text import hostile

LURE = "<img src=x> [a](https://example.com) [/b] \x1b]0;t\x07 sk-live_0123456789"


def in_terminal(document, width=200):
    return unstyled(render(document.blocks, width))


def from_markdown(document):
    return Page(MarkdownIt("gfm-like").render(as_markdown(document)))


RENDERERS = {
    "terminal": in_terminal,
    "markdown": lambda document: from_markdown(document).text,
    "html": lambda document: Page(as_html(document).split("<main>")[1]).text,
}
each_medium = pytest.mark.parametrize("medium", RENDERERS)


def everywhere(text):
    """The text in each place that a block has for one."""
    styles = ("", "strong", "name", "code", "small", "tag")
    parts = [text, ".", *(doc.Span(text, style) for style in styles)]
    cells = [parts, doc.Stack([doc.Paragraph(text)] * 2), doc.Bar(text, 0.5)]
    blocks = [
        doc.Paragraph(parts),
        doc.Bullets([text]),
        doc.Callout(text, [text], "bad"),
        doc.Facts([(text, text)]),
        doc.Table([text] * 3, [cells]),
        doc.Code(text),
    ]
    fold = doc.Fold(parts, blocks, number=text, subtitle=text)
    verdict = doc.Verdict(text, text, label=text)
    return doc.Document([doc.Section(text, blocks), fold, verdict], text, text, text)


@each_medium
def test_text_stays_text_and_no_key_shows(medium):
    protect("sk-live_0123456789")
    text = RENDERERS[medium](everywhere(LURE))
    assert text.count("<img src=x>") > 15 and "[/b]" in text
    assert "\x1b" not in text and "sk-live" not in text


@settings(max_examples=40)
@given(hostile)
def test_no_text_adds_an_element(text):
    for page in (from_markdown, lambda document: Page(as_html(document))):
        assert page(everywhere(text)).tags <= page(everywhere("a_b")).tags


@each_medium
def test_empty_blocks_leave_no_trace(medium):
    empty = [
        doc.Paragraph(["", doc.Span("", "tag")]),
        doc.Bullets([]),
        doc.warnings([]),
        doc.Facts([("Label", "")]),
        doc.Table(["Column"], []),
        doc.Code(""),
    ]
    text = RENDERERS[medium](doc.Document([doc.Section("Heading", empty)]))
    assert not any(word in text for word in ("Heading", "Warnings", "Label", "Column"))


@each_medium
def test_a_report_leads_with_the_verdict_and_the_terminal_ends_with_it(medium):
    blocks = [doc.Paragraph(["Fixed", doc.Span("3"), "."]), doc.Verdict("Passed", "All is well.")]
    text = RENDERERS[medium](doc.Document(blocks))
    assert (text.index("Fixed 3.") < text.index("All is well.")) == (medium == "terminal")


@each_medium
def test_blocks_for_another_medium_are_not_even_built(medium):
    others = [each for each in RENDERERS if each != medium]
    blocks = [doc.Only([medium], lambda: [doc.Paragraph("Mine")]), doc.Only(others, pytest.fail)]
    assert "Mine" in RENDERERS[medium](doc.Document(blocks))


@pytest.mark.parametrize(("medium", "left_out"), [("markdown", 175), ("html", 5)])
def test_a_report_says_how_many_rows_it_leaves_out(medium, left_out):
    table = doc.Table(["Bucket"], [[f"b{number}"] for number in range(205)], noun="bucket")
    assert f"leaves out {left_out} further buckets" in RENDERERS[medium](doc.Document([table]))


def test_a_table_wraps_to_the_terminal_and_loses_no_word():
    table = doc.Table(["#", "Text"], [["7", "界 word " * 20]], "><")
    lines = in_terminal(doc.Document([table]), width=30).splitlines()
    assert max(len(line) + line.count("界") for line in lines) <= 30
    assert "".join(lines).count("word") == 20
