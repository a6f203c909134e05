"""The files that upstream's tools and outside scripts read. All are derived from the event log."""

import json
from collections.abc import Container, Iterator, Mapping
from dataclasses import asdict
from statistics import pstdev

from llmobs_tui.engine.core.buckets import UNGROUPED, Bucket, Census, Description
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.notes import active_note_texts
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.values import Json, as_text, shorten
from llmobs_tui.engine.core.wording import describe_trial
from llmobs_tui.engine.store.state import RunState, pass_of
from llmobs_tui.engine.store.view import RunView

_FORMAT_VERSION = 1  # of these files; the event log has its own
LONGEST_EXCERPT = 1_000
_EXAMPLES = 5
_EXCERPTED = {"input", "expected", "output", "trace", "justification"}


def census_document(view: RunView, *, excerpts: bool) -> dict[str, Json]:
    """The latest census, with people's edits applied. Empty while the run has none."""
    history, original = view.censuses(), view.census(edited=False)
    if original is None:
        return {}
    census, latest = history[-1], view.state.censuses[-1]
    created, inbox = view.state.created, view.inbox.read()
    return {
        "format_version": _FORMAT_VERSION,
        "run_id": created.id,
        "goal": created.goal,
        "evaluators": created.evaluators,
        "direction": "maximize" if created.maximize else "minimize",
        "pass_at": created.pass_at,
        "domain_notes": active_note_texts(inbox.notes),
        "iteration": census.iteration,
        "failing_total": census.failing_total,
        "described": census.described,
        "coverage": census.coverage,
        "finished": latest.is_finished,
        "grouped_by": latest.grouped_by,
        **_evidence(view, census, census.descriptions if excerpts else ()),
        "emptied_buckets": [_bucket(each) for each in census.buckets if not each.count],
        "original_buckets": [_bucket(each) | {"merged": each.merged} for each in original.buckets],
        "edits": [edit.model_dump(exclude_defaults=True) for edit in inbox.edits],
        "supersedes_edits": latest.supersedes_edits,
        "wrong_references": sorted(census.wrong_references),
        "labels": [{"id": case} | used.model_dump() for case, used in census.labels.items()],
        "history": list(_history(view, history, excerpts)),
    }


def _evidence(view: RunView, census: Census, quoted: Container[str]) -> dict[str, Json]:
    return {
        "descriptions": [
            _description(each) | (_excerpt(view, each) if case in quoted else {})
            for case, each in sorted(census.descriptions.items())
        ],
        "buckets": [_bucket(each) for each in census.buckets if each.count],
    }


def _history(view: RunView, censuses: list[Census], excerpts: bool) -> Iterator[dict[str, Json]]:
    """An excerpt is not repeated: the census before has it, or for the last the top level."""
    before: Mapping[str, Description] = {}
    for census in censuses:
        new = {case for case, each in census.descriptions.items() if before.get(case) != each}
        before = census.descriptions
        yield {
            "iteration": census.iteration,
            "failing_total": census.failing_total,
            "described": census.described,
            "regrouped": census.is_regrouped or None,
            "counts": {bucket.key: bucket.count for bucket in census.buckets},
        } | _evidence(view, census, new if excerpts and census is not censuses[-1] else ())


def _description(description: Description) -> dict[str, Json]:
    ours = description.model_dump(include={"author", "iteration", "notes_seen", "message", "cause"})
    return {
        "id": description.id,
        "score": description.score,
        "description": description.text,
        "reference_doubt": description.reference_doubt or None,
        "label": "fail" if description.is_labelled else None,
        "source": "observation" if description.is_observation else None,
    } | ours


def _excerpt(view: RunView, description: Description) -> dict[str, Json]:
    """Of the output that was described, which may be an earlier version's."""
    for census in view.state.censuses:
        evidence = pass_of(view.state, census)
        if evidence and census.descriptions.get(description.id) == description:
            failure = view.failure(evidence, description.id)
            return {"excerpt": _bounded(failure.model_dump(include=_EXCERPTED))}
    return {}


def _bounded(parts: dict[str, Json]) -> dict[str, Json]:
    """A short value keeps its type. A long one becomes the start of its text, and is named."""
    texts = {name: redact(as_text(value)) for name, value in parts.items()}
    cut = {n: shorten(t, LONGEST_EXCERPT) for n, t in texts.items() if len(t) > LONGEST_EXCERPT}
    return parts | cut | {"cut": list(cut)}


def _bucket(bucket: Bucket) -> dict[str, Json]:
    return {
        "key": bucket.key,
        "tag": bucket.tag,
        "count": bucket.count,
        "definition": bucket.definition,
        "examples": bucket.members[:_EXAMPLES],
        "members": bucket.members,
        "ungrouped": bucket.key == UNGROUPED,
        "not_apps_fault": bucket.not_apps_fault,
    }


_EXCERPT_CHARS = 500
_RESULT_KEYS = (
    "iteration before_score after_score after_stdev runs delta best_stdev se_diff t_stat "
    "min_delta significant reasoning best_score is_best"
)


def publish(view: RunView, *, results: bool = True) -> None:
    """`results` is off where no row was added, since those files are long."""
    state = view.state
    if state.searches:
        _write(view, "config.json", config_document(view))
    if state.censuses:
        excerpts = state.settings.census.excerpts
        _write(view, "census.json", census_document(view, excerpts=excerpts))
    measured = [row for row in state.rows if row.evaluation is not None]
    if results and measured:
        write_atomically(view.path / "eval_results.jsonl", _result_lines(view, measured[-1]))
        if measured[-1].iteration > 0:
            result = measured[-1].model_dump(include=set(_RESULT_KEYS.split()))
            _write(view, "result.json", result)


def publish_if_idle(view: RunView) -> None:
    """After a person's note or edit. A live driver publishes those itself."""
    if view.state.is_ours and not view.is_live:
        view.refresh()
        publish(view, results=False)


def result_document(view: RunView) -> dict[str, Json]:
    return config_document(view) | {"run_dir": str(view.path)}


def config_document(view: RunView) -> dict[str, Json]:
    state = view.state
    created, config, backend = state.created, state.settings, state.backend
    calibration = state.calibration
    return {
        "format_version": _FORMAT_VERSION,
        "run_id": created.id,
        "status": state.status,
        "status_reason": state.status_reason,
        "time_start": created.time,
        "repo_url": created.repo_url,
        "base_branch": created.base_branch,
        "start_sha": created.start_sha,
        "branch": created.branch,
        "files_to_optimize": created.files,
        "goal": created.goal,
        "evaluators": created.evaluators,
        "direction": "maximize" if created.maximize else "minimize",
        "pass_at": created.pass_at,
        "local_dataset_path": config.local_dataset_path,
        "dataset_id": config.dataset_id,
        "ml_app": config.ml_app,
        "trace_ids": created.trace_ids,
        "val_case_count": created.val_count,
        "test_case_count": created.test_count,
        "dd_auto_experiment_id": backend.experiment_id if backend else None,
        "domain_notes": active_note_texts(view.inbox.read().notes),
        "model": created.models.get("judge"),
        "models": created.models,
        "datadog_backend": config.datadog_backend,
        "backend_used": backend.backend_used if backend else None,
        "backend_version": backend.backend_version if backend else None,
        "backend_fallback": backend.backend_fallback if backend else False,
        "data_note": backend.data_note if backend else None,
        "max_iterations": state.max_iterations,
        "max_runs": config.max_runs,
        "runs": calibration.runs if calibration else None,
        "min_delta": calibration.min_delta if calibration else None,
        "underpowered": calibration.runs_wanted > calibration.runs if calibration else None,
        "test_runs": calibration.test_runs if calibration else None,
        "spend": {role: _spend_document(state, role) for role in state.spend},
        "notices": [
            notice.model_dump(include={"level", "message"}) for notice in state.notices.values()
        ],
        "rejudged": [event.model_dump(exclude={"type"}) for event in state.rejudged],
        "confirmation": None,
        "iteration_results": [_row_document(state, row) for row in state.rows],
        "final_result": _final_document(state),
    } | state.as_stored


def _spend_document(state: RunState, role: str) -> dict[str, Json]:
    document = asdict(spend := state.spend[role])
    # Beside other dollars, a sum over the roles would pass for the total.
    if state.usd and (unpriced := state.uncounted_calls.get(role)):
        document |= {"usd": None, "priced_usd": spend.usd, "unpriced": unpriced}
    document["dearest"] = document.pop("max_call_usd")
    for name in ("estimated_usd", "seen"):
        if not document[name]:
            del document[name]
    return document


def _row_document(state: RunState, row: IterationRow) -> dict[str, Json]:
    document = row.model_dump(mode="json", exclude={"upstream_decision"})
    document["score"] = row.after_score
    if trials := state.trials_of(row.iteration):
        document["trials"] = [
            each.model_dump(mode="json", exclude={"edits_seen", "evaluations_seen", "target_size"})
            | {"reasoning": describe_trial(each, row)}
            for each in trials
        ]
    if row.score_distribution is None:
        del document["score_distribution"]
    else:
        values = sorted(state.passes_of(row)[-1].scores().values())
        document["score_distribution"]["values"] = values
    return document


def _final_document(state: RunState) -> dict[str, Json]:
    if state.final is None:
        return {}
    document = state.final.model_dump(mode="json")
    if state.calibration and state.rows:
        document["noise_calibration"] = {
            "runs_pilot": len(state.calibration.pilot_means),
            "runs_final": state.calibration.runs,
            "pilot_stdev": state.calibration.pilot_stdev,
            "baseline_stdev": pstdev(state.rows[0].run_means),
            "run_means": state.rows[0].run_means,
            "min_delta": state.calibration.min_delta,
        }
    return document


def _result_lines(view: RunView, row: IterationRow) -> Iterator[str]:
    """The last pass. As upstream has it, texts are cut and an unscored case has no line."""
    last_pass = view.state.passes_of(row)[-1]
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for case in view.cases().values():
        attempt = view.attempt(last_pass, case.id)
        if attempt.output and attempt.score and attempt.score.score is not None:
            line = {
                "id": case.id,
                "input": as_text(case.input)[:_EXCERPT_CHARS],
                "output": as_text(attempt.output.output)[:_EXCERPT_CHARS],
                "score": attempt.score.score,
                "justification": attempt.score.justification,
            }
            yield encode(line) + "\n"


def _write(view: RunView, name: str, document: Json) -> None:
    text = json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False)
    write_atomically(view.path / name, text + "\n")
