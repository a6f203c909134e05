import csv
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from llmobs_tui.engine.core.redaction import protect
from llmobs_tui.engine.reports.escaping import (
    code,
    fenced,
    in_table,
    prose,
    spreadsheet_cell,
    visible,
)

PIECES = [
    *"`|\\*_[]()<>!#@&~$:-+=. \n\r\t\x00\x1b\u2028",
    *["```", "1.", "1)", "word", "www.example.com", "https://example.com", "a@example.com"],
    *["<b>", "</details>", "&amp;", ":tada:", "GH-12", "a1b2c3d4", "[x]", "---", "<!--"],
]
hostile = st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join)
MARKDOWN = MarkdownIt("gfm-like")
GITHUB_LINKS = re.compile(r"@\w|#\d|GH-\d|:\w+:|\b[0-9a-f]{7,}\b|\$")


def inline_tokens(markdown, blocks):
    tokens = MARKDOWN.parse(markdown)
    assert [each.type for each in tokens if each.nesting >= 0 and each.type != "inline"] == blocks
    return [child for each in tokens for child in each.children or []]


@settings(max_examples=300)
@given(hostile, st.sampled_from([prose, code]))
def test_any_text_stays_text_in_a_list_and_in_a_table(value, render):
    if not visible(value).strip():
        return
    item = inline_tokens(
        f"- {render(value)}", ["bullet_list_open", "list_item_open", "paragraph_open"]
    )
    table = ["table_open", "thead_open", "tr_open", "th_open"]
    cell = inline_tokens(f"| {in_table(render(value))} |\n|---|", table)
    for tokens in (item, cell):
        assert {each.type for each in tokens} <= {"text", "code_inline"}
        assert not any(GITHUB_LINKS.search(each.content) for each in tokens if each.type == "text")
        shown = "".join(each.content for each in tokens).replace("\u200b", "")
        if render is prose and "`" in value:
            assert re.sub(r"[`\s]", "", shown) == re.sub(r"[`\s]", "", visible(value))
        else:
            assert shown.split() == visible(value).split()


def test_ordinary_words_stay_as_they_are():
    sentence = "A 'top-up' (see t-104) isn't a fee: it rose 4.5%, or +0.07 (95%: 62–94%). Ça va?"
    assert prose(sentence) == sentence
    assert prose("Ask @ann about max_runs") == "Ask `@ann` about `max_runs`"
    assert prose("For @ann, set MAX_RUNS.") == "For `@ann`, set `MAX_RUNS`."


@pytest.mark.parametrize(
    "sentence",
    [
        "`llmobs-tui export retry` sends what is left.",
        "Set `max_runs` (or `runs`), then `a` `b`.",
        "The `route`'s docstring says `@ann <b>`.",
    ],
)
def test_what_was_written_as_code_stays_as_it_was_written(sentence):
    assert prose(sentence) == sentence


def test_a_fence_and_a_lone_backtick_stay_readable():
    assert prose("It printed ```\nx = 1\n``` twice") == "It printed `x = 1` twice"
    assert prose("A stray ` here") == "A stray `` ` `` here"


@given(hostile)
def test_nothing_breaks_out_of_a_fence(value):
    (token,) = MARKDOWN.parse(fenced(visible(value), "diff"))
    assert token.content == visible(value) + "\n"


def test_control_characters_are_shown_and_keys_are_not():
    protect("sk-live_0123456789")
    assert visible("\x1b[31m\x00a\u202e sk-live_0123456789") == "␛[31m␀a\ufffd [redacted]"
    assert "sk-live" not in visible("sk-live_0123456789 and more", 12)


@pytest.mark.parametrize(
    "text",
    ["=1+1", "+1", "-A1", "@SUM(A1)", "  =1", "\t=1", "\r=1", "\n=1", "a;=1", 'a;"=1', "＝1"],
)
@pytest.mark.parametrize("separator", ",;\t")
def test_no_cell_is_a_formula_whichever_separator_a_spreadsheet_assumes(text, separator):
    csv.writer(file := io.StringIO()).writerow([0, spreadsheet_cell(text)])
    rows = csv.reader(io.StringIO(file.getvalue()), delimiter=separator)
    assert not any(cell.lstrip().startswith(tuple("=+-@＝")) for row in rows for cell in row)


def test_ordinary_cells_are_unchanged():
    assert spreadsheet_cell("a-b = c; d\ne") == "a-b = c; d\ne"
    assert spreadsheet_cell({"a": -1}) == '{"a": -1}'
