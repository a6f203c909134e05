"""What a run owes its Datadog experiment, derived from its state alone."""

from pathlib import Path
from statistics import fmean

from llmobs_tui.engine.base.clock import epoch_ms
from llmobs_tui.engine.base.values import shorten
from llmobs_tui.engine.datadog.outbox import QueuedReport
from llmobs_tui.engine.domain.results import IterationRow
from llmobs_tui.engine.store.events import Confirmed
from llmobs_tui.engine.store.state import RunState

_REASONING_CHARS = 4000
_ERROR_CHARS = 300
# Beyond this, four decimals say nothing and the digits could pass a tag's 200 characters.
_LARGEST_PLAIN = 1e15


def reports_due(state: RunState) -> list[QueuedReport]:
    """In the order that they go out."""
    reports = [_update("start", "Metadata at the start", state, None)]
    best_sha = state.created.start_sha
    for count, row in enumerate(state.rows, 1):
        # A promotion rewrites the row's basis, and only a change kept within noise gets one.
        first = row.replace(basis="within_noise") if row.basis == "promoted" else row
        title = f"Score of iteration {row.iteration}"
        reports += _score(str(row.iteration), title, first, row.sha or best_sha, row.time_end)
        title = f"Metadata after iteration {row.iteration}"
        reports.append(_update(str(row.iteration), title, state, _eta(state, state.rows[:count])))
        if row.decision in ("baseline", "kept"):
            best_sha = row.sha
    if state.confirmed is not None and state.confirmed.promoted:
        reports += _promotion(state, state.confirmed)
    if state.status == "completed":
        reports.append(_update("completed", "Status completed", state, 0, status="completed"))
    elif state.status == "failed":
        error = shorten(state.status_reason, _ERROR_CHARS) or "The run failed."
        reports.append(_update("failed", "Status failed", state, 0, status="failed", error=error))
    return reports


def _promotion(state: RunState, confirmed: Confirmed) -> list[QueuedReport]:
    row = next(row for row in state.rows if row.iteration == confirmed.iteration)
    reasoning = "Further passes, pooled with the first, confirmed this change."
    pooled = row.replace(**confirmed.test.model_dump(), reasoning=reasoning)
    title = f"Promotion of iteration {row.iteration}"
    return _score(f"{row.iteration}-promoted", title, pooled, row.sha, confirmed.time)


def _score(
    name: str, title: str, row: IterationRow, sha: str | None, time: str | None
) -> list[QueuedReport]:
    """No report for a row without a score: a stand-in would be an invention."""
    if row.after_score is None or time is None:
        return []
    metric = {
        "label": "auto_experiment_score",
        "metric_type": "score",
        "score_value": row.after_score,
        "timestamp_ms": epoch_ms(time),
        "reasoning": shorten(_reasoning(row), _REASONING_CHARS),
        "tags": tags_of(row, sha),
    }
    return [QueuedReport(key=f"experiment-score-{name}", kind="score", title=title, body=metric)]


def _reasoning(row: IterationRow) -> str:
    """A comparison opens with the verdict that its tags carry. The row's own words follow."""
    if row.delta is None:
        return row.reasoning
    verdict = f"{row.decision.upper()}, {(row.basis or '').replace('_', ' ')}"
    t_stat = "" if row.t_stat is None else f", t={row.t_stat:.1f}"
    return f"{verdict} ({row.delta:+.4f} vs best{t_stat}). {row.reasoning}"


def _update(
    name: str, title: str, state: RunState, eta_s: int | None, **fields: str
) -> QueuedReport:
    created = state.created
    # Datadog replaces the metadata whole, so every update holds all of it.
    metadata = {
        "repo": Path(created.repo_root).name if created.repo_root else created.name,
        "branch": created.branch,
        "model": created.models.get("judge") or next(iter(created.models.values()), None),
        "estimated_duration_time": eta_s,
    }
    body = {"metadata": metadata, **fields}
    return QueuedReport(key=f"experiment-update-{name}", kind="experiment", title=title, body=body)


def _eta(state: RunState, finished: list[IterationRow]) -> int | None:
    durations = [
        (epoch_ms(row.time_end) - epoch_ms(row.time_start)) / 1000
        for row in finished
        if row.time_start and row.time_end
    ]
    if not durations or state.max_iterations is None:
        return None
    return round(fmean(durations) * max(0, state.max_iterations - finished[-1].iteration))


def tags_of(row: IterationRow, sha: str | None) -> list[str]:
    """Spelled so that Datadog's normalisation leaves them alone."""
    tags: dict[str, object] = {
        "iteration": row.iteration,
        "git.commit.sha": sha,
        "decision": row.decision,
        "basis": row.basis,
        "split": "val",  # Datadog's newer skills report the test score under the same label
    }
    if row.decision in ("kept", "discarded") and row.delta is not None:
        # A leading plus would become an underscore, so the sign travels apart.
        tags["delta_vs_best"] = _decimal(abs(row.delta))
        tags["delta_sign"] = "pos" if row.delta > 0 else "neg" if row.delta < 0 else "zero"
        tags["t_stat"] = "null" if row.t_stat is None else _decimal(row.t_stat)
        tags["significant"] = "true" if row.significant else "false"
    # An ISO time would lose its capitals.
    tags["time_start_ms"] = epoch_ms(row.time_start) if row.time_start else None
    tags["time_end_ms"] = epoch_ms(row.time_end) if row.time_end else None
    if row.decision != "no_change" and row.score_distribution is not None:
        for name, value in row.score_distribution.model_dump().items():
            tags[f"dist_{name}"] = value if name in ("n", "zero", "perfect") else _decimal(value)
    if row.basis == "promoted":
        tags["promoted"] = "higher_power_confirmation"
    return [f"{key}:{value}" for key, value in tags.items() if value is not None]


def _decimal(number: float) -> str:
    return f"{number:.4f}" if abs(number) < _LARGEST_PLAIN else f"{number:.4e}".replace("+", "")
