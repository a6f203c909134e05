"""A listing of runs that reads no event log beyond its first line."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from llmobs_tui.engine.store.folder import RunFolder, list_runs


@dataclass(frozen=True)
class RunSummary:
    folder: RunFolder
    status: str  # as stored, or "interrupted", or "unreadable"
    name: str = ""
    goal: str = ""
    reason: str = ""
    iterations: int = 0
    baseline: float | None = None  # this and `best` are validation scores
    best: float | None = None
    has_two_judges: bool = False  # notes changed the judge between them, so they do not compare
    verdict: str | None = None
    held_out_delta: float | None = None

    @property
    def id(self) -> str:
        return self.folder.path.name


def summarize_runs(start: Path) -> list[RunSummary]:
    """The experiments and censuses of the repository around `start`, newest first."""
    folders = [*list_runs(start), *list_runs(start, "censuses")]
    summaries = (_summary(each, _changed_at(each), each.is_driven()) for each in folders)
    return sorted(summaries, key=lambda summary: summary.id, reverse=True)


def _changed_at(folder: RunFolder) -> int:
    try:
        return (folder.path / "config.json").stat().st_mtime_ns
    except OSError:
        return 0


@lru_cache(maxsize=4096)
def _summary(folder: RunFolder, published_at: int, is_live: bool) -> RunSummary:
    try:
        with folder.events.open("rb") as log:
            created = json.loads(log.readline())
        result = json.loads((folder.path / "config.json").read_bytes()) if published_at else {}
        rows, final = result.get("iteration_results", []), result.get("final_result") or {}
        kept = [row for row in rows if row["decision"] in ("baseline", "kept")]
        status = result.get("status", "running")
        return RunSummary(
            folder,
            status="interrupted" if status == "running" and not is_live else status,
            name=created["name"],
            goal=created["goal"],
            reason=final.get("reasoning") or result.get("status_reason") or "",
            iterations=max(0, len(rows) - 1),
            baseline=float(kept[0]["after_score"]) if kept else None,
            best=float(kept[-1]["after_score"]) if kept else None,
            has_two_judges=len({row.get("rubric") for row in kept}) > 1,
            verdict=final.get("verdict"),
            held_out_delta=float(final["held_out"]["delta"]) if final.get("held_out") else None,
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return RunSummary(folder, "unreadable", reason=f"Its files cannot be read: {error}")
