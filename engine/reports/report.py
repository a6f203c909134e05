"""A report to share: a job's summary with its audit and provenance, or every result as CSV."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from llmobs_tui.engine.core.buckets import in_force
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.results import ConversationCounts, Finding
from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.cases import messages_in
from llmobs_tui.engine.reports.escaping import spreadsheet_cell
from llmobs_tui.engine.reports.html import as_html
from llmobs_tui.engine.reports.markdown import as_markdown
from llmobs_tui.engine.reports.wording import footnotes_of, notes_of, provenance_of, spending_of
from llmobs_tui.engine.store.evaluation import Evaluation
from llmobs_tui.engine.store.view import Attempt, RunView

_COLUMNS = (
    "iteration sha decision split rubric pass id score error "
    "input expected output justification bucket version seconds cost_usd input_tokens output_tokens"
)
_RERUN_COLUMNS = ("scenario", "messages", *ConversationCounts.model_fields)
_USAGE = {"seconds", "cost_usd", "input_tokens", "output_tokens"}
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


def holds_results(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(100).startswith(",".join(_COLUMNS.split()[:4]))


def write_results(view: RunView, file: TextIO) -> None:
    """A row for each case in each pass of each version."""
    metrics = (name for each in view.state.settings.metrics for name in _columns_of(each))
    rerun = _RERUN_COLUMNS if view.state.settings.conversation else ()
    writer = csv.DictWriter(file, [*_COLUMNS.split(), *rerun, *metrics])
    writer.writeheader()
    for evaluation in view.state.evaluations.values():
        # A probe is no measurement. The excerpts of a lone census are all the results that it has.
        if evaluation.opened.purpose == "score" or not view.state.is_ours:
            writer.writerows(_rows(view, evaluation))


def _rows(view: RunView, evaluation: Evaluation) -> Iterator[dict[str, Json]]:
    opened = evaluation.opened
    row = next((each for each in view.state.rows if each.iteration == opened.iteration), None)
    decision: str | None = row.decision if row else None
    censuses = [each for each in view.censuses() if each.iteration == opened.iteration]
    stacks = view.state.stacks.get(opened.iteration, [])
    if row and len(stacks) > 1 and opened.split == "val" and row.evaluation != opened.number:
        decision, censuses = "superseded", []  # the iteration was decided on another stack
    metrics = view.state.settings.metrics
    tags = {case: b.tag for census in censuses[-1:] for b in census.buckets for case in b.members}
    for revision, passes in evaluation.by_revision.items():
        for number, one_pass in enumerate(passes, 1):
            # There are no held-out cases here before the run has its verdict.
            for case in view.cases(opened.split).values():
                if not one_pass.is_finished(case.id):
                    continue
                attempt = view.attempt(one_pass, case.id)
                texts = {
                    "sha": opened.sha,
                    "decision": decision,
                    "split": opened.split,
                    "id": case.id,
                    "error": one_pass.error(case.id),
                    "input": case.input,
                    "expected": case.expected,
                    "output": attempt.output and attempt.output.output,
                    "justification": attempt.score and attempt.score.justification,
                    "bucket": tags.get(case.id),
                    "version": evaluation.version.name,
                }
                yield {name: spreadsheet_cell(value) for name, value in texts.items()} | {
                    "iteration": opened.iteration,
                    "rubric": revision,
                    "pass": number,
                    "score": one_pass.score(case.id),
                    **_measures(attempt, metrics),
                    **(_rerun(case, attempt) if view.state.settings.conversation else {}),
                }


def _rerun(case: Case, attempt: Attempt) -> dict[str, Json]:
    counts = attempt.output and attempt.output.conversation
    return {
        "scenario": spreadsheet_cell(case.scenario),
        "messages": spreadsheet_cell(messages_in(case, attempt.output)),
        **{name: int(value) for name, value in counts or ()},
    }


def _columns_of(metric: NamedMetric) -> tuple[str, str]:
    """With a prefix, so that no metric's name can be that of another column."""
    return spreadsheet_cell(f"metric:{metric.name}"), spreadsheet_cell(f"reason:{metric.name}")


def _measures(attempt: Attempt, metrics: list[NamedMetric]) -> dict[str, Json]:
    found = attempt.output.model_dump(include=_USAGE) if attempt.output else {}
    found["seconds"] = found.get("seconds") or None  # 0 where another tool made the output
    reasons = (attempt.score.reasons if attempt.score else None) or {}
    for metric in metrics:
        value, reason = _columns_of(metric)
        found |= {value: attempt.metric(metric), reason: spreadsheet_cell(reasons.get(metric.name))}
    return found
