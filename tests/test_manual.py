"""Every relative link in the manual leads to a file, and every anchor to one of its headings."""

import re
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support import REPOSITORY, write_files

EXAMPLES = REPOSITORY / "examples"
PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "CHANGELOG.md",
    *sorted((REPOSITORY / "docs").glob("*.md")),
    EXAMPLES / "README.md",
    *sorted(EXAMPLES.glob("*/README.md")),
]


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def links_of(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    return [link for each in inline if (link := each.attrGet("href") or each.attrGet("src"))]


def anchors_of(page):
    """As GitHub makes them from the headings. A repeated one gets a number."""
    tokens, anchors, slugs = tokens_of(page), set(), []
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            words = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{slugs.count(slug)}" if slug in slugs else slug)
            slugs.append(slug)
    return anchors


def resolves(page, link):
    parts = urlsplit(link)
    if parts.scheme:
        return True
    target = page.parent / unquote(parts.path) if parts.path else page
    if not parts.fragment:
        return target.exists()
    return target.is_file() and unquote(parts.fragment) in anchors_of(target)


def broken_links(page):
    return [link for link in links_of(page) if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = "# A\n\n[1](#a) [2](b.md#the-gate) [3](b.md#code) ![4](c.png) `[5](d.md)` [6](#b)\n"
    write_files(tmp_path, {"a.md": page, "b.md": "## The `[gate]`\n\n```sh\n# code\n```\n"})

    assert broken_links(tmp_path / "a.md") == ["b.md#code", "c.png", "#b"]


def test_every_example_is_listed():
    listed = re.findall(r"^\| \[?`([\w-]+)`", (EXAMPLES / "README.md").read_text(), re.MULTILINE)
    folders = [each.name for each in EXAMPLES.iterdir() if each.is_dir()]

    assert sorted(listed) == sorted(name for name in folders if name[0] not in "._")
