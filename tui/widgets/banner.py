"""What a person must not miss: the verdict with its warnings, or why the run is not going on."""

from textual.content import Content

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.wording import verdict_in_words
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.tui.text.content import (
    BAD,
    KEY,
    MUTED,
    TALL,
    VERDICT_MARKS,
    WARN,
    keys,
    line,
    plain,
    stacked,
    warning,
)
from llmobs_tui.tui.text.panel import Text
from llmobs_tui.tui.widgets.session import RunSession


def verdict_text(state: RunState) -> Content:
    assert state.final is not None
    mark, style = VERDICT_MARKS.get(state.final.verdict or "", ("·", MUTED))
    words = verdict_in_words(state.final)
    headline = words.find(".") + 1
    return Content.assemble((f"{mark} {words[:headline]}", f"bold {style}"), words[headline:])


def how_to_take(session: RunSession) -> Content | None:
    final = session.state.final
    if final is None or not final.best_sha or final.verdict == "no_gain":
        return None
    if session.view.folder is None:
        return Content.assemble(("The best version is commit ", MUTED), line(final.best_sha, KEY))
    command = line(f"llmobs-tui apply {session.state.created.id}", KEY)
    return Content.assemble(("Take the change with ", MUTED), command)


def all_warnings(state: RunState) -> list[str]:
    """The verdict's own are frozen, while a log also says which have been settled since."""
    stated = state.final.warnings if state.final and state.created.kind == "foreign" else []
    return list(dict.fromkeys([*stated, *state.warnings]))


class Banner(Text):
    def sync(self, session: RunSession) -> None:
        tone, lines = _news(session)
        warnings = all_warnings(session.state)
        most = 4 if self.app.size.height >= TALL else 1
        width = self.app.size.width - 5
        rest = max(0, len(warnings) - most)
        for index, message in enumerate(warnings[:most], 1):
            more = (
                Content.styled(f"  +{rest} more: 4", WARN) if rest and index == most else Content()
            )
            text = warning(" ".join(message.split()))
            lines.append(text.truncate(2 * width - 20 - more.cell_length, ellipsis=True) + more)
        if session.view.folder is None and (count := _review_size(session)):
            saved = f"{counted(count, 'addition')} of yours in {session.view.inbox.path.name}"
            lines.append(line(f"{saved}, for the run's owner to `note import`.", MUTED))
        self.show(stacked(lines))
        self.display = bool(self.shown)
        self.set_classes(f"-{tone or ('warning' if warnings else 'plain')}")


def _review_size(session: RunSession) -> int:
    entries = session.entries
    return len(entries.notes) + len(entries.edits) + len(entries.reviews)


def _news(session: RunSession) -> tuple[str, list[Content | None]]:
    state, activity = session.state, session.activity
    ways = [("R", "resume")] * session.can_resume
    go_on = keys(*ways, *[("F", "finish with the final test")] * session.can_finish)
    if session.launch_error:
        return "error", [_headed("✗ Cannot go on.", BAD, session.launch_error), go_on]
    if state.final:
        tone = "success" if state.final.verdict == "improved" else ""
        return tone, [verdict_text(state), how_to_take(session)]
    if activity == "interrupted":
        why = "Its process ended before the run did. Every finished call is kept."
        return "warning", [_headed("▲ Interrupted.", WARN, why), go_on]
    if activity == "stopped":
        return "warning", [_headed("■ Stopped.", WARN, state.status_reason), go_on]
    if activity == "failed":
        return "error", [_headed("✗ Failed.", BAD, state.status_reason), go_on]
    if state.awaited_edit and session.is_going_on and not session.is_pending("edit_done"):
        started = state.started.get(state.iteration)
        aim = f" aimed at {started.target}" if started and started.target else ""
        return "plain", [
            _headed("✎ Your turn.", "$primary", f"Make one change{aim}."),
            keys(("e", "open your editor"), ("E", "score what I changed")),
        ]
    return "", []


def _headed(headline: str, style: str, text: str) -> Content:
    return Content.assemble((headline, f"bold {style}"), " ", plain(text, limit=400))
