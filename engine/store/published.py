"""The files that upstream's tools and outside scripts read. All are derived from the event log."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from statistics import pstdev

from llmobs_tui.engine.base.files import write_atomically
from llmobs_tui.engine.base.values import Json, as_text
from llmobs_tui.engine.domain.notes import standing_texts
from llmobs_tui.engine.domain.results import IterationRow
from llmobs_tui.engine.domain.wording import trial_in_words
from llmobs_tui.engine.store.census_file import census_document
from llmobs_tui.engine.store.state import RunState, Spend
from llmobs_tui.engine.store.view import RunView

_EXCERPT_CHARS = 500
_RESULT_KEYS = (
    "iteration before_score after_score after_stdev runs delta best_stdev se_diff t_stat "
    "min_delta significant reasoning best_score is_best"
)


def publish(view: RunView, *, results: bool = True) -> None:
    """`results` is off where no row was added, since those files are long."""
    state = view.state
    if state.kind.searches:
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
    if view.state.kind.is_ours and not view.is_live:
        view.refresh()
        publish(view, results=False)


def result_document(view: RunView) -> dict[str, Json]:
    return config_document(view) | {"run_dir": str(view.path)}


def config_document(view: RunView) -> dict[str, Json]:
    state = view.state
    created, config, backend = state.created, state.settings, state.backend
    calibration = state.calibration
    return {
        "format_version": created.format_version,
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
        "domain_notes": standing_texts(view.inbox.read().notes),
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
        **({"test_runs": calibration and calibration.test_runs} if config.search else {}),
        "spend": {role: _spend_document(spend) for role, spend in state.spend.items()},
        "notices": [
            notice.model_dump(include={"level", "message"}) for notice in state.notices.values()
        ],
        "rejudged": [event.model_dump(exclude={"type"}) for event in state.rejudged],
        "confirmation": state.confirmed.model_dump(exclude={"type"}) if state.confirmed else None,
        "iteration_results": [_row_document(state, row) for row in state.rows],
        "final_result": _final_document(state),
    }


def _spend_document(spend: Spend) -> dict[str, Json]:
    document = asdict(spend)
    document["dearest"] = document.pop("max_call_usd")  # the key that was released
    if not spend.estimated_usd:
        del document["estimated_usd"]
    return document


def _row_document(state: RunState, row: IterationRow) -> dict[str, Json]:
    document = row.model_dump(mode="json", exclude={"stated_as"})
    document["score"] = row.after_score
    if trials := state.trials_of(row.iteration):
        document["trials"] = [
            each.model_dump(mode="json", exclude={"edits_seen", "evaluations_seen"})
            | {"reasoning": trial_in_words(each, row)}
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
