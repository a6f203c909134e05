"""Which version of the upstream skill wrote a folder. No file says, so its keys are the clues."""

import re
from collections.abc import Sequence
from enum import IntEnum

from llmobs_tui.engine.audit.loose import Loose
from llmobs_tui.engine.stats.objective import Objective

_MINIMIZE = re.compile(r"\bminimi[sz]|\blower (?:\w+ )?(?:is|are|=) better", re.IGNORECASE)
_MAXIMIZE = re.compile(r"\bmaximi[sz]|\bhigher (?:\w+ )?(?:is|are|=) better", re.IGNORECASE)


class Generation(IntEnum):
    """Oldest first."""

    FIRST_DRAFT = 0
    PR_76 = 1
    PR_78 = 2
    PR_83 = 3
    PR_84 = 4
    PR_87 = 5
    INTERMEDIATE = 6
    NEWEST = 7
    OURS = 8

    @property
    def label(self) -> str:
        if self.name.startswith("PR_"):
            return f"the upstream skill at {self.name.replace('_', ' ')}"
        if self is Generation.OURS:
            return "llmobs-tui"
        return f"the upstream skill ({self.name.replace('_', ' ').lower()})"


_CLUES = {
    Generation.OURS: ("format_version",),
    Generation.NEWEST: ("headline_split", "rep"),
    Generation.INTERMEDIATE: ("runtime", "harness_path", "dataset_mode", "val_dataset_id"),
    Generation.PR_87: ("domain_notes", "datadog_backend", "failing_total", "zero", "perfect"),
    Generation.PR_84: ("score_distribution", "time_start"),
    Generation.PR_83: ("max_runs", "significant"),
    Generation.PR_78: ("runs", "t_stat"),
    Generation.PR_76: ("reps", "noise_band"),
}


def generation_of(objects: Sequence[Loose]) -> Generation:
    """From a folder's documents, its iteration rows, their distributions and a result row."""
    found = [kind for kind, keys in _CLUES.items() if any(each.has(*keys) for each in objects)]
    if any(each.child("goal") or each.child("val").has("after") for each in objects):
        found.append(Generation.NEWEST)
    return max(found, default=Generation.FIRST_DRAFT)


def objective_of(settings: Loose) -> Objective:
    """Upstream sets no threshold: there, any score short of the best one is a failure."""
    maximize, pass_at = _maximizes(settings), settings.number("pass_at")
    return Objective(maximize, float(maximize) if pass_at is None else pass_at)


def _maximizes(config: Loose) -> bool:
    """Most generations have no key for it: a run maximises unless its words say otherwise."""
    if stated := config.text("direction") or config.child("goal").text("direction"):
        return not stated.lower().startswith(("min", "lower"))
    # The evaluators speak of the score itself; a goal may minimise what the score does not count.
    for words in (config.text("evaluators") or "", config.text("goal") or ""):
        if _MAXIMIZE.search(words):
            return True
        if _MINIMIZE.search(words):
            return False
    return True
