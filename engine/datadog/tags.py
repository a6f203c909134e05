"""The tags of an iteration's score, spelled so that Datadog's normalisation leaves them alone."""

from llmobs_tui.engine.base.clock import epoch_ms
from llmobs_tui.engine.domain.results import IterationRow

# Beyond this, four decimals say nothing and the digits could pass a tag's 200 characters.
_LARGEST_PLAIN = 1e15


def tags_of(row: IterationRow, sha: str | None) -> list[str]:
    tags: dict[str, object] = {
        "iteration": row.iteration,
        "git.commit.sha": sha,
        "decision": row.decision,
        "basis": row.basis,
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
