"""A report as Markdown or as one HTML page."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.wording import evidence_in_words, p_in_words
from llmobs_tui.engine.results.report import text
from llmobs_tui.engine.results.report.charts import Scale, score_chart
from llmobs_tui.engine.results.report.content import Report

PULL_REQUEST_CHARS = 65_536  # the longest description or comment that GitHub takes
_DIFF_LINE_CHARS = 500


@dataclass(frozen=True)
class Extent:
    """How much of each long thing is shown. The report says what it leaves out."""

    cases: int
    ids: int
    diff_lines: int
    buckets: int
    chars: int
    details: bool = True


_PAGE = Extent(cases=50, ids=2000, diff_lines=2000, buckets=200, chars=1000)
_MARKDOWN = (
    Extent(cases=5, ids=50, diff_lines=200, buckets=30, chars=400),
    Extent(cases=2, ids=15, diff_lines=40, buckets=15, chars=200),
    Extent(cases=0, ids=5, diff_lines=10, buckets=10, chars=160),
    Extent(cases=0, ids=0, diff_lines=0, buckets=10, chars=80, details=False),
)


def as_html(report: Report) -> str:
    paired = [each.row.paired for each in report.iterations if each.row.paired]
    held_out = report.outcome.held_out
    return (
        _templates()
        .get_template("page.html.jinja")
        .render(
            report=report,
            extent=_PAGE,
            chart=score_chart(report.iterations),
            gain_scale=Scale.around([0, *(n for p in paired for n in (p.delta, *p.ci95))]),
            held_out_scale=held_out and Scale.around([0, held_out.delta, *held_out.ci95]),
        )
    )


def as_markdown(report: Report) -> str:
    """With as much detail as a pull request has room for."""
    template = _templates().get_template("report.md.jinja")
    for extent in _MARKDOWN:
        markdown = template.render(report=report, extent=extent)
        if len(markdown) <= PULL_REQUEST_CHARS:
            break
    return markdown


def _diff_lines(diff: str, most: int) -> tuple[list[str], int]:
    """The lines to show, and how many are left out."""
    lines = diff.rstrip("\n").replace("\r\n", "\n").split("\n")
    return [text.visible(line, _DIFF_LINE_CHARS) for line in lines[:most]], len(lines[most:])


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=lambda name: name is None or not name.endswith(".md.jinja"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "text": text.visible,
        "code": text.code,
        "prose": text.prose,
        "in_table": text.in_table,
        "fenced": text.fenced,
        "diff_lines": _diff_lines,
        "counted": counted,
        "evidence": evidence_in_words,
        "p_value": p_in_words,
        "score": "{:.3f}".format,
        "signed": "{:+.3f}".format,
        "count": "{:,}".format,
    }
    return templates
