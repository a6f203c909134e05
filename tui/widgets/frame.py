"""A page of the run screen, and what stands above it: the status line and the banner."""

from dataclasses import dataclass

from textual.content import Content
from textual.message import Message
from textual.widget import Widget

from llmobs_tui.engine.core.results import FinalResult
from llmobs_tui.engine.core.values import counted, on_one_line
from llmobs_tui.engine.core.wording import describe_verdict
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.evaluation import ScorecardSummary
from llmobs_tui.engine.reports.iterations import CaseSelection, has_winner, judge_agreement
from llmobs_tui.engine.reports.trend import headline_of
from llmobs_tui.engine.reports.wording import (
    config_warnings_of,
    eta,
    format_time,
    remarks_of,
    total_cost,
    warnings_of,
)
from llmobs_tui.engine.review.trend import Trend
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    KEY,
    MUTED,
    TALL,
    VERDICT_MARKS,
    WARN,
    WIDE,
    activity_label,
    bar,
    failure,
    hang,
    joined,
    keys,
    line,
    link,
    plain,
    stacked,
    warning,
)
from llmobs_tui.tui.text.panel import Bar, Text

_TREND_MARKS = {
    "bad": ("✗", BAD),
    "good": ("✓", GOOD),
    "warning": ("▲", WARN),
    "": ("◆", "$primary"),
}


class Page(Widget):
    @dataclass
    class CasesAsked(Message):
        selection: CaseSelection

    def __init__(self, session: RunSession) -> None:
        super().__init__()
        self.session = session

    def sync(self) -> None:
        """Bring the page up to date. Called several times a second while a run goes on."""
        raise NotImplementedError

    def take_focus(self) -> None:
        raise NotImplementedError

    def list_cases(self, selection: CaseSelection) -> None:
        """Turns to the Cases page."""
        self.post_message(self.CasesAsked(selection))


class StatusBar(Bar):
    """Where the run is, how long this step will take, and what it has cost."""

    def sync(self, session: RunSession, *, with_cost: bool = False) -> None:
        state, is_wide = session.state, self.app.size.width >= WIDE
        name = line(state.created.name, "bold $accent").truncate(
            40 if is_wide else 16, ellipsis=True
        )
        if not session.is_loaded:
            self.show(joined([name, activity_label("reading")]))
            return
        position = _position(session, is_wide)
        left = joined([name, *position])
        # Where the terminal is narrow, the cost stands beside the tabs if they leave it room.
        right = [spending(session, is_wide=is_wide)] if is_wide or with_cost else []
        fewest = len(right)
        if backend := state.backend:
            fallback = " (fallback)" if is_wide else " ▲"
            used = backend.backend_used + (fallback if backend.backend_fallback else "")
            right.append(line(used, WARN if backend.backend_fallback else ""))
            if backend.backend_fallback:
                fewest = len(right)
        right.append(joined(map(line, dict.fromkeys(state.created.models.values())), ", "))
        while len(right) > fewest and (left + joined(right)).cell_length + 4 > self.app.size.width:
            right.pop()
        if (left + joined(right)).cell_length + 3 > self.app.size.width:
            left = joined(position)
        self.show(left, link(joined(right), "screen.show_details"))


def _position(session: RunSession, is_wide: bool) -> list[Content | str]:
    state, activity = session.state, session.activity
    if not state.is_ours and not state.rows:
        return [Content.styled("census", MUTED)]
    is_at_work = activity == "running" and session.is_live and state.phase is not None
    parts: list[Content | str] = [activity_label(activity)] if is_wide or not is_at_work else []
    if state.iteration and state.final is None and state.stop_reason is None:
        of = f" of {state.max_iterations}" if state.max_iterations else ""
        parts.append(f"iteration {state.iteration}{of}")
        if is_wide and (waiting := state.open_trials) and len(state.trials) > state.iteration:
            more = f" and {len(waiting) - 1} more" if waiting[1:] else ""
            parts.append(f"trial {waiting[0].number}{more}")
    elif state.iteration:
        parts.append(counted(state.iteration, "iteration"))
    if session.is_going_on and (phase := state.phase) and activity != "starting":
        text = line("waiting for your edit" if state.awaited_edit else phase.phase, "bold")
        if phase.total:
            done = min(state.phase_done, phase.total)
            text += f" {done:,}/{phase.total:,}"
            if is_wide:
                text += " " + bar(done / phase.total, 12, "$primary")
        parts += [text, eta(state) if is_at_work else ""]
    return parts


def spending(session: RunSession, *, is_wide: bool) -> Content:
    calls, cost = session.state.calls, total_cost(session.state)
    return joined([counted(calls, "call") if calls and (is_wide or not cost) else "", cost])


def verdict_text(final: FinalResult) -> Content:
    mark, style = VERDICT_MARKS.get(final.verdict or "", ("·", MUTED))
    words = describe_verdict(final)
    headline = words.find(".") + 1
    return Content.assemble((f"{mark} {words[:headline]}", f"bold {style}"), words[headline:])


def judge_text(session: RunSession) -> Content:
    return plain(judge_agreement(session.view), MUTED)


def how_to_take(session: RunSession) -> Content | None:
    state = session.state
    if state.final is None or not has_winner(state):
        return None
    if not state.is_ours:
        commit = line(state.final.best_sha, KEY)
        return Content.assemble(("The best version is commit ", MUTED), commit)
    if applied := session.applied_at:
        return line(f"The change was applied to your files at {format_time(applied)}.", MUTED)
    command = line(f"llmobs-tui apply {state.created.id}", KEY)
    return Content.assemble(("Take the change with ", MUTED), ("A", KEY), (" or ", MUTED), command)


class Banner(Text):
    """What a person must not miss: the verdict with its warnings, or why the run has halted."""

    def sync(self, session: RunSession, summary: ScorecardSummary | None = None) -> None:
        tone, lines = _news(session, summary)
        warnings = summary.card.warnings if summary else warnings_of(session.state)
        of_config = config_warnings_of(session.state)
        warnings = [each for each in warnings if each not in of_config]
        grave = [each for each in session.findings or () if each.is_grave]
        most = 4 if self.app.size.height >= TALL else 1
        width = self.app.size.width - 5
        remarks = [remark(on_one_line(each)) for each in reversed(remarks_of(session.state))]
        tab = session.pages.index("Details") + 1
        lines += _first(remarks, min(most, 2), width, tab)
        lines += _first([warning(on_one_line(each)) for each in warnings], most, width, tab)
        if any(each.level == "error" for each in grave):
            tone, found = "error", [failure("The record contradicts itself. Checks says where.")]
        else:
            found = [warning(on_one_line(each.message)) for each in grave]
        lines += _first(found, max(most, 2), width, session.pages.index("Checks") + 1)
        if not session.state.is_ours and (count := _review_size(session)):
            saved = f"{counted(count, 'addition')} of yours in {session.view.inbox.path.name}"
            lines.append(line(f"{saved}, for the run's owner to `note import`.", MUTED))
        self.show(stacked(lines))
        self.display = bool(self.shown)
        self.set_classes(f"-{tone or ('warning' if warnings or grave else 'plain')}")


def remark(message: str) -> Content:
    return hang(Content.styled("❝ ", "$secondary"), plain(message, "$secondary"))


def _first(said: list[Content], most: int, width: int, tab: int) -> list[Content]:
    """Two lines of each at most. That tab has them all."""
    more = (
        Content.styled(f"  +{len(said) - most} more on page {tab}", WARN)
        if said[most:]
        else Content()
    )
    lines = [each.truncate(2 * width - 20 - len(more), ellipsis=True) for each in said[:most]]
    return [*lines[:-1], lines[-1] + more] if lines else []


def _review_size(session: RunSession) -> int:
    entries = session.entries
    return len(entries.notes) + len(entries.edits) + len(entries.old_labels)


def _news(
    session: RunSession, summary: ScorecardSummary | None
) -> tuple[str, list[Content | None]]:
    state, activity = session.state, session.activity
    ways = [("R", "resume")] if session.can_resume else []
    if session.can_finish:
        ways.append(("T", "finish with the final test"))
    go_on = keys(*ways)
    if session.launch_error:
        return "error", [_headed("✗ Cannot go on.", BAD, session.launch_error), go_on]
    if state.final:
        tone = "success" if state.final.verdict == "improved" else ""
        return tone, [verdict_text(state.final), judge_text(session), how_to_take(session)]
    if summary and state.status == "completed":
        card = summary.card
        # The mark stands beside what it is of: every case may pass, and the gate still fail.
        if not card.passed:
            outcome = summary.gate_outcome if card.gate else "Not passed."
            tone, headline = "error", (f"✗ {outcome}", BAD)
        elif card.gate:
            tone, headline = "success", (f"✓ {summary.gate_outcome}", GOOD)
        else:
            tone, headline = "plain", ("◆", "$primary")
        said = summary.counts if card.is_complete else summary.conclusion
        return tone, [_headed(*headline, said), judge_text(session)]
    if state.status == "completed" and (trend := session.trend):
        tone = "error" if trend.is_worse else "success" if trend.changes else "plain"
        tab = keys((f"{session.pages.index('Trend') + 1}", "trend"))
        return tone, [trend_headline(trend) + "  " + tab]
    if activity == "interrupted":
        why = "Its process ended before the run did. Every finished call is kept."
        return "warning", [_headed("▲ Interrupted.", WARN, why), go_on]
    if activity == "stopped":
        return "warning", [_headed("■ Stopped.", WARN, state.status_reason), go_on]
    if activity == "failed":
        return "error", [_headed("✗ Failed.", BAD, state.status_reason), go_on]
    if session.awaits_edit:
        started = state.aim
        aim = f" aimed at {started.target}" if started and started.target else ""
        return "plain", [
            _headed("✎ Your turn.", "$primary", f"Make one change{aim}."),
            keys(("e", "open your editor"), ("E", "score what I changed")),
        ]
    return "", []


def trend_headline(trend: Trend) -> Content:
    word, sentence, tone = headline_of(trend)
    mark, style = _TREND_MARKS[tone]
    return _headed(f"{mark} {word}.", style, sentence)


def _headed(headline: str, style: str, text: str) -> Content:
    return Content.assemble((headline, f"bold {style}"), " ", plain(text, limit=400))
