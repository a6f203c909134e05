"""Every result of a run as CSV: a row for each case in each pass of each version."""

import csv
from collections.abc import Iterator
from typing import TextIO

from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.results.report.text import spreadsheet_cell
from llmobs_tui.engine.store.evaluation import Evaluation
from llmobs_tui.engine.store.view import RunView

_COLUMNS = (
    "iteration sha decision split rubric pass id score error "
    "input expected output justification bucket"
)


def write_results(view: RunView, file: TextIO) -> None:
    writer = csv.DictWriter(file, _COLUMNS.split())
    writer.writeheader()
    for evaluation in view.state.evaluations.values():
        # A probe is no measurement. The excerpts of a lone census are all the results that it has.
        if evaluation.opened.purpose == "score" or not view.state.kind.is_ours:
            writer.writerows(_rows(view, evaluation))


def _rows(view: RunView, evaluation: Evaluation) -> Iterator[dict[str, Json]]:
    opened = evaluation.opened
    decision = next((r.decision for r in view.state.rows if r.iteration == opened.iteration), None)
    censuses = [each for each in view.censuses() if each.iteration == opened.iteration]
    tags = {case: b.tag for census in censuses[-1:] for b in census.buckets for case in b.members}
    for rubric, passes in evaluation.by_rubric.items():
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
                }
                yield {name: spreadsheet_cell(value) for name, value in texts.items()} | {
                    "iteration": opened.iteration,
                    "rubric": rubric,
                    "pass": number,
                    "score": one_pass.score(case.id),
                }
