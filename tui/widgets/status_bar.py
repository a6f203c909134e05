"""The top line of a run: where it is, how long this step will take, and what it has cost."""

from textual.content import Content

from llmobs_tui.engine.base import clock
from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.tui.text.bars import Bar
from llmobs_tui.tui.text.content import MUTED, WARN, WIDE, activity_label, bar, joined, line, link
from llmobs_tui.tui.widgets.session import RunSession


class StatusBar(Bar):
    def sync(self, session: RunSession) -> None:
        state, is_wide = session.state, self.app.size.width >= WIDE
        name = line(state.created.name, "bold $accent").truncate(
            40 if is_wide else 16, ellipsis=True
        )
        if not session.is_loaded:
            self.show(joined([name, activity_label("reading")]))
            return
        left = joined([name, *_position(session, is_wide)])
        # Where the terminal is narrow, the cost stands beside the tabs.
        right = [spending(state, is_wide=True)] if is_wide else []
        if backend := state.backend:
            fallback = " (fallback)" if is_wide else " ▲"
            used = backend.backend_used + fallback * backend.backend_fallback
            right.append(line(used, WARN if backend.backend_fallback else ""))
        right.append(joined(map(line, dict.fromkeys(state.created.models.values())), ", "))
        while len(right) > is_wide and (left + joined(right)).cell_length + 4 > self.app.size.width:
            right.pop()
        self.show(left, link(joined(right), "screen.show_details"))


def _position(session: RunSession, is_wide: bool) -> list[Content | str]:
    state, activity = session.state, session.activity
    if state.created.kind == "foreign" and not state.rows:
        return [Content.styled("census", MUTED)]
    is_at_work = activity == "running" and session.is_live and state.phase is not None
    parts: list[Content | str] = [activity_label(activity)] if is_wide or not is_at_work else []
    if state.iteration and state.final is None and state.stop_reason is None:
        of = f" of {state.max_iterations}" if state.max_iterations else ""
        parts.append(f"iteration {state.iteration}{of}")
    elif state.iteration:
        parts.append(counted(state.iteration, "iteration"))
    if session.is_going_on and (phase := state.phase) and activity != "starting":
        text = line("waiting for your edit" if state.awaited_edit else phase.phase, "bold")
        if phase.total:
            done = min(state.phase_done, phase.total)
            text += f" {done:,}/{phase.total:,}"
            if is_wide:
                text += " " + bar(done / phase.total, 16, "$primary")
        parts += [text, _eta(state) if is_at_work else ""]
    return parts


def _eta(state: RunState) -> str:
    """For the present phase, at the rate that it has kept so far."""
    phase = state.phase
    if phase is None or not phase.done < state.phase_done < phase.total:
        return ""
    elapsed = (clock.epoch_ms(clock.now()) - clock.epoch_ms(phase.time)) / 1000
    left = elapsed / (state.phase_done - phase.done) * (phase.total - state.phase_done)
    minutes, seconds = divmod(max(1, round(left)), 60)
    if minutes >= 60:
        return f"ETA {minutes // 60}h{minutes % 60:02}"
    return f"ETA {minutes}m{seconds:02}" if minutes else f"ETA {seconds}s"


def spending(state: RunState, *, is_wide: bool) -> Content:
    spends = state.spend.values()
    is_priced, is_unknown = any(s.priced for s in spends), any(s.unpriced for s in spends)
    cost = f"${state.usd:.4f}" if 0 < state.usd < 0.01 else f"${state.usd:,.2f}"
    if is_unknown:
        cost = f"{cost} + unknown" if is_priced else "price unknown"
    has_cost = is_priced or is_unknown
    calls = counted(state.calls, "call") if state.calls and (is_wide or not has_cost) else ""
    return joined([calls, cost if has_cost else ""])
