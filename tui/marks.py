"""A sign and a colour for each state, so that no meaning rests on colour alone."""

from textual.content import Content

from llmobs_tui.tui.content import BAD, GOOD, MUTED, WARN, line

VERDICT_MARKS = {"improved": ("✓", GOOD), "inconclusive": ("?", WARN), "no_gain": ("=", WARN)}
_DECISION_MARKS = {
    "baseline": ("◆", "$primary"),
    "kept": ("●", GOOD),
    "discarded": ("✗", BAD),
    "no_change": ("○", MUTED),
}
_ACTIVITY_MARKS = {
    "reading": ("◌", MUTED),
    "starting": ("◌", "$primary"),
    "running": ("●", "$primary"),
    "paused": ("‖", WARN),
    "stopping": ("◌", WARN),
    "interrupted": ("▲", WARN),
    "stopped": ("■", WARN),
    "completed": ("✓", GOOD),
}


def decision_mark(decision: str) -> tuple[str, str]:
    return _DECISION_MARKS.get(decision, ("?", WARN))


def activity_label(activity: str) -> Content:
    mark, style = _ACTIVITY_MARKS.get(activity, ("✗", BAD))
    return line(f"{mark} {activity}", style)
