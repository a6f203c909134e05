"""Results in plain words, so that screens, reports and the terminal say the same thing."""

from collections.abc import Sequence

from llmobs_tui.engine.runs.events import Rejudged
from llmobs_tui.engine.runs.results import FinalResult, IterationRow
from llmobs_tui.engine.runs.state import Spend
from llmobs_tui.engine.stats.paired import Paired
from llmobs_tui.engine.values import counted

_IDS_NAMED = 5
_DECISIONS = {
    ("kept", "significant"): "Kept: better on validation",
    ("kept", "within_noise"): "Kept: better on validation, though it may be noise",
    ("kept", "promoted"): "Kept: better on validation, also over more passes",
    ("discarded", "within_noise"): "Discarded: no better",
    ("discarded", "regression"): "Discarded: worse",
    ("discarded", "audit_failed"): "Discarded: it failed the audit",
}


def decision_in_words(row: IterationRow) -> str:
    if row.decision == "baseline":
        return "Baseline"
    if row.decision == "no_change":
        return "No change: nothing could be tried" if row.error else "No change"
    fallback = row.decision.capitalize() + (f": {row.basis}" if row.basis else "")
    return _DECISIONS.get((row.decision, row.basis or ""), fallback)


def new_judge_in_words(iteration: int, event: Rejudged) -> str:
    return (
        f"Notes changed the judge before iteration {iteration}, so earlier scores do not compare. "
        f"Judged again, the best so far went from {event.before:.3f} to {event.after:.3f}."
    )


def cases_in_words(cases: Sequence[str]) -> str:
    """The count, and the first few ids."""
    if not cases:
        return "none"
    more = ", …" if len(cases) > _IDS_NAMED else ""
    return f"{len(cases):,} ({', '.join(cases[:_IDS_NAMED])}{more})"


def p_in_words(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def evidence_in_words(paired: Paired) -> str:
    low, high = paired.ci95
    cases = counted(paired.n, "case")
    if paired.units != paired.n:
        cases += f" in {counted(paired.units, 'group')}"
    return (
        f"{paired.delta:+.3f} (95% interval {low:+.3f} to {high:+.3f}, "
        f"{p_in_words(paired.p_value)}, {cases})"
    )


def verdict_in_words(final: FinalResult) -> str:
    held_out = final.held_out
    if final.verdict is None:
        return "This run records no held-out verdict."
    if held_out is None and final.held_out_evaluations:
        return "No gain. The changed app got no score on the held-out cases."
    if held_out is None and final.baseline_score is None:
        return "No gain. The run was finished before its baseline was measured."
    if held_out is None:
        return "No gain. No change was kept, so the test cases were not opened."
    scores = (
        f"On the held-out cases the score went from {held_out.baseline:.3f} to "
        f"{held_out.best:.3f}: {evidence_in_words(held_out)}."
    )
    if final.verdict == "no_gain" and len(final.held_out_fixed) > len(final.held_out_broken):
        scores += " Cases that got worse, or that the change leaves unscored, outweigh those fixed."
    return {
        "improved": f"Improved. {scores}",
        "inconclusive": f"Inconclusive. {scores} That may be chance.",
        "no_gain": f"No gain. {scores} The baseline stays best.",
    }[final.verdict]


def spend_in_words(spend: Spend) -> str:
    parts = [counted(spend.calls, "call")]
    if tokens := spend.input_tokens + spend.output_tokens:
        parts.append(counted(tokens, "token"))
    if spend.priced:
        parts.append(f"${spend.usd:.4f}" if 0 < spend.usd < 0.01 else f"${spend.usd:,.2f}")
    if spend.unpriced:
        parts.append(f"price unknown for {spend.unpriced:,}" if spend.priced else "price unknown")
    return ", ".join(parts)
