"""A run's state in plain words, for screens, reports and the terminal alike."""

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.store.events import Rejudged
from llmobs_tui.engine.store.state import Spend


def new_judge_in_words(iteration: int, event: Rejudged) -> str:
    return (
        f"Notes changed the judge before iteration {iteration}, so earlier scores do not compare. "
        f"Judged again, the best so far went from {event.before:.3f} to {event.after:.3f}."
    )


def spend_in_words(spend: Spend) -> str:
    parts = [counted(spend.calls, "call")]
    if tokens := spend.input_tokens + spend.output_tokens:
        parts.append(counted(tokens, "token"))
    if spend.priced:
        parts.append(f"${spend.usd:.4f}" if 0 < spend.usd < 0.01 else f"${spend.usd:,.2f}")
    if spend.unpriced:
        parts.append(f"price unknown for {spend.unpriced:,}" if spend.priced else "price unknown")
    return ", ".join(parts)
