"""A report to share: a job's summary, with its audit, notes, spending and provenance."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from llmobs_tui.engine.core.buckets import in_force
from llmobs_tui.engine.core.results import Finding
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.html import as_html
from llmobs_tui.engine.reports.markdown import as_markdown
from llmobs_tui.engine.reports.wording import footnotes_of, notes_of, provenance_of, spending_of
from llmobs_tui.engine.store.view import RunView

_MORE = "`llmobs-tui report --format html` shows more cases, and `--format csv` gives every result."


def report_text(
    view: RunView, summary: doc.Document, findings: Sequence[Finding], kind: str
) -> str:
    """`kind` is "html" or "md"."""
    state, run = view.state, view.state.created
    medium: doc.Medium = "html" if kind == "html" else "markdown"
    verdict, blocks = doc.split_verdict(medium, summary)
    notes: list[doc.Text] = [
        [
            each.note.text,
            doc.Span(f"{each.use}; later {each.ended_by}" if each.ended_by else each.use, "small"),
        ]
        for each in notes_of(view)
        if each.note.action != "retract"
    ]
    spending = doc.Facts([(role.capitalize(), spent) for role, spent in spending_of(state)])
    footnotes = doc.Bullets([*_footnotes(view, findings)], "quiet")
    blocks = [
        _audited(verdict or doc.Verdict("No verdict", ""), findings, run.maximize),
        *blocks,
        doc.Section("Domain notes", [doc.Bullets(notes)]),
        doc.Section("Spending", [spending], is_minor=True),
        doc.Section("Provenance", [doc.Facts(provenance_of(state)), footnotes], is_minor=True),
        doc.Only(["markdown"], [doc.Paragraph(_MORE)]),
    ]
    report = doc.Document(blocks, run.name, run.goal, run.time[:10])
    return as_html(report) if kind == "html" else as_markdown(report)


def _audited(verdict: doc.Verdict, findings: Sequence[Finding], maximize: bool) -> doc.Verdict:
    errors = [each.message for each in findings if each.level == "error"]
    doubts = [each.message for each in findings if each.level == "warning"]
    blocks = [
        doc.Callout("This run's files contradict each other", errors, "bad"),
        *verdict.blocks,
        doc.Callout("What the audit noted", doubts, ""),
    ]
    label = " · ".join(filter(None, [verdict.label, "" if maximize else "lower is better"]))
    return replace(verdict, blocks=blocks, label=label)


def _footnotes(view: RunView, findings: Sequence[Finding]) -> Iterator[str]:
    state = view.state
    if not any(each.level == "error" for each in findings):
        yield "A check of these numbers against the recorded evidence found no contradiction."
    yield from footnotes_of(state)
    if edits := in_force(view.inbox.read().edits):
        yield f"A person made {counted(len(edits), 'edit')} to the census."
    if checks := state.judge_checks:
        passed = sum(each.passed for each in checks)
        yield f"The judge passed {passed} of {counted(len(checks), 'sanity check')}."
