"""Every result of a run as CSV: a row for each case in each pass of each version."""

import csv
from collections.abc import Iterator
from typing import TextIO

from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.reports.escaping import spreadsheet_cell
from llmobs_tui.engine.store.evaluation import Evaluation
from llmobs_tui.engine.store.view import Attempt, RunView

_COLUMNS = (
    "iteration sha decision split rubric pass id score error "
    "input expected output justification bucket version seconds cost_usd input_tokens output_tokens"
)
_USAGE = {"seconds", "cost_usd", "input_tokens", "output_tokens"}


def write_results(view: RunView, file: TextIO) -> None:
    metrics = (name for each in view.state.settings.metrics for name in _columns_of(each))
    writer = csv.DictWriter(file, [*_COLUMNS.split(), *metrics])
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
            # There are no test cases here before the run has its verdict.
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
