"""What a report says, whatever its format."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.buckets import in_force
from llmobs_tui.engine.domain.notes import standing
from llmobs_tui.engine.domain.results import Finding
from llmobs_tui.engine.results.report.evidence import CaseList, Evidence
from llmobs_tui.engine.results.report.failures import Failures, failures_of
from llmobs_tui.engine.results.report.iterations import Iteration, iteration_of
from llmobs_tui.engine.results.report.outcome import Outcome, outcome_of
from llmobs_tui.engine.results.wording import spend_in_words
from llmobs_tui.engine.scoring.judge_check import agreement
from llmobs_tui.engine.store.events import RunCreated
from llmobs_tui.engine.store.view import RunView

_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")


@dataclass(frozen=True)
class Report:
    run: RunCreated
    outcome: Outcome
    iterations: list[Iteration]
    failures: Failures | None
    notes: list[tuple[str, str]]  # each one's text and standing
    remarks: list[str]
    spending: list[tuple[str, str]]
    provenance: list[tuple[str, str]]
    case_lists: list[CaseList]


def report_of(view: RunView, findings: Sequence[Finding]) -> Report:
    state, evidence = view.state, Evidence(view)
    return Report(
        run=state.created,
        outcome=outcome_of(view, findings, evidence),
        iterations=[iteration_of(state, row, evidence) for row in state.rows],
        failures=failures_of(view, evidence),
        notes=list(_notes(view)),
        remarks=list(_remarks(view, findings)),
        spending=[(role, spend_in_words(spend)) for role, spend in state.spend.items()],
        provenance=[(name, value) for name, value in _provenance(view) if value],
        case_lists=evidence.lists,
    )


def _notes(view: RunView) -> Iterator[tuple[str, str]]:
    if view.folder is None:
        yield from ((text, "given to the run") for text in view.state.config["domain_notes"])
    notes = view.inbox.read().notes
    current = {note.number for note in standing(notes)}
    for note in (each for each in notes if each.action != "retract"):
        use = view.state.first_use_of(note.number)
        status = f"used from iteration {use.iteration}" if use else "not used"
        if view.folder is None:
            status = "a reviewer's"
        yield note.text, status if note.number in current else f"{status}; later withdrawn"


def _remarks(view: RunView, findings: Sequence[Finding]) -> Iterator[str]:
    state, entries = view.state, view.inbox.read()
    if not any(each.level == "error" for each in findings):
        yield "A check of these numbers against the recorded evidence found no contradiction."
    yield from (each.message for each in state.notices.values() if each.level == "info")
    if edits := in_force(entries.edits):
        yield f"A person made {counted(len(edits), 'edit')} to the census."
    if probes := state.judge_checks:
        yield f"The judge passed {sum(each.passed for each in probes)} of {len(probes)} probes."
    agreed, reviewed = agreement(entries.reviews)
    if reviewed:
        yield f"A person reviewed {counted(reviewed, 'judgement')} and agreed with {agreed}."


def _provenance(view: RunView) -> Iterator[tuple[str, str | None]]:
    state, run = view.state, view.state.created
    yield "Run", run.id
    yield "Started", run.time
    yield "Ended by", state.stop_reason
    yield "Repository", _CREDENTIALS.sub("", run.repo_url or "")
    yield "Base branch", run.base_branch
    yield "Baseline commit", run.start_sha
    if state.final and state.final.best_sha:
        yield "Best commit", state.final.best_sha
        yield "On branch", run.branch
    yield "Files in scope", ", ".join(run.files)
    yield "Scored by", run.evaluators
    if state.rows or view.folder:
        yield "Direction", "higher is better" if run.maximize else "lower is better"
    yield "Data", state.config.get("local_dataset_path") or state.config.get("dataset_id")
    yield "Data digest", run.data_digest
    if run.val_count:
        held_out = f" for validation, {run.test_count:,} held out" if run.test_count else ""
        yield "Cases", f"{run.val_count:,}{held_out}"
    if state.calibration:
        yield "Passes", f"{state.calibration.runs} of each version"
    yield from ((f"{role.capitalize()} model", model) for role, model in run.models.items())
    yield "Datadog experiment", state.backend.experiment_id if state.backend else None
