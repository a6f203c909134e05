"""The iterations as a list and as a chart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from textual.content import Content
from textual.widget import Widget

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.wording import format_number, places_for
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.iterations import (
    HELD_OUT_BEST,
    Iteration,
    TrialRow,
    VersionScores,
    iterations_of,
    open_iteration,
    trial_counts,
    trial_rows,
)
from llmobs_tui.tui.text.chart import Chart
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    MUTED,
    VERDICT_MARKS,
    WARN,
    decision_mark,
    fit,
    line,
)
from llmobs_tui.tui.text.panel import load, set_title
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.case_pane import input_line, mean_mark
from llmobs_tui.tui.widgets.cases import CaseList

_ROOM_FOR_COLUMNS, _ROOM_FOR_INTERVAL, _ROOM_FOR_IDS = 40, 58, 58
_NEW_JUDGE = "↻ new judge"
_TRIAL_MARKS = {
    "open": ("◌", "$primary"),
    "accepted": ("+", "$primary"),
    "kept": decision_mark("kept"),
    "dropped": decision_mark("discarded"),
}


def trial_mark(row: TrialRow) -> tuple[str, str]:
    return _TRIAL_MARKS[row.word]


@dataclass(frozen=True)
class TimelineStep:
    """An iteration, decided or under way, or the final test."""

    key: int
    mark: tuple[str, str]
    word: str
    score: float | None = None
    delta: float | None = None
    interval: tuple[float, float] | None = None
    moved: tuple[int, int] | None = None  # cases fixed and broken
    comment: str = ""
    flag: str = ""  # stands for the comment where that has no room
    places: int = 3


def steps_of(session: RunSession) -> list[TimelineStep]:
    state = session.state
    steps = [_decided(each) for each in iterations_of(state)]
    if (number := open_iteration(state)) is not None:
        word = "under way" if session.is_going_on else "unfinished"
        trials = trial_rows(state, number)
        tally = trial_counts(trials) if len(trials) > 1 else ""
        steps.append(TimelineStep(number, ("◌", "$primary"), word, comment=tally))
    if (final := state.final) and final.verdict:
        mark, paired = VERDICT_MARKS[final.verdict], final.held_out
        moved = len(final.held_out_fixed), len(final.held_out_broken)
        numbers = (paired.best, paired.delta, paired.ci95, moved) if paired else ()
        step = TimelineStep(
            HELD_OUT_BEST, mark, "held-out" if final.deciding_test else "no gain", *numbers
        )
        if final.held_out_with_crashes:
            step = replace(step, comment=_crashes_fixed(final.held_out_crashes_fixed), flag="†")
        if paired:
            step = replace(step, places=places_for(paired.baseline, paired.best))
        steps.append(step)
    return steps


def _decided(iteration: Iteration) -> TimelineStep:
    row, paired = iteration.row, iteration.row.paired
    mark, word = decision_mark(row.decision), row.decision.replace("_", " ")
    flag = "↻" if iteration.new_judge else ""
    if row.decision == "no_change":
        return TimelineStep(
            row.iteration, mark, word, comment=f"{flag} {row.error or row.reasoning}"
        )
    comments = [
        iteration.coverage,
        _crashes_fixed(row.crashes_fixed) if row.with_crashes else "",
        "vetoed" if row.basis == "audit_failed" else "",
        "new judge" if iteration.new_judge else "",
    ]
    return TimelineStep(
        row.iteration,
        mark,
        word,
        iteration.score,
        iteration.delta,
        paired.ci95 if paired else None,
        (len(row.fixed), len(row.broken)) if paired else None,
        ", ".join(filter(None, comments)),
        flag + ("†" if row.with_crashes else "") + ("!" if iteration.coverage else ""),
        iteration.places,
    )


def _crashes_fixed(cases: list[str]) -> str:
    return f"† fixed crashes: {len(cases):,}"


class IterationList(RowList[TimelineStep]):
    HELP = """Each iteration scores a change on the validation cases. The change shown here is
    the mean difference from the best version so far, case by case, with its 95% interval; ↑ counts
    the cases fixed and ↓ those broken. A ! after a score means that some cases got none. A † means
    that fixed crashes counted too, at an assumed score that these figures leave out. A ↻ means
    that notes changed the judge: scores above it do not compare with this one, and the best version
    was judged again for the change. Validation gains are provisional, because changes were chosen
    on those cases. Only the held-out row gives the verdict."""
    heading_height = 1

    def __init__(self, session: RunSession) -> None:
        super().__init__()
        self.session = session
        self._more = 0  # the decimals beyond three that small scores need

    def sync(self) -> None:
        steps = steps_of(self.session)
        follows = len(steps) > len(self.rows) and self.cursor >= len(self.rows) - 1
        self._more = max((step.places for step in steps), default=3) - 3
        self.show(steps, "No iteration is recorded.")
        if follows and not (self.has_focus and self.cursor):
            self.move_to(len(steps) - 1)
        state = self.session.state
        title = f"Iterations · {_NEW_JUDGE}" if state.judge_changes else "Iterations"
        set_title(self, title, "validation gains are provisional" if len(state.kept) > 1 else "")

    def identity(self, row: TimelineStep) -> int:
        return row.key

    def heading(self, width: int) -> Content:
        more = self._more
        is_paired = any(row.interval for row in self.rows)
        has_interval = is_paired and self._has_interval(width)
        interval = f"{'  95% interval':<{18 + 2 * more}}" if has_interval else ""
        moved = " fixed broke" if is_paired and self._has_columns(width) else ""
        return Content(f"{'score':>{20 + more}}{'change':>{8 + more}}{interval}{moved}")

    def _has_interval(self, width: int) -> bool:
        return width >= _ROOM_FOR_INTERVAL + 4 * self._more

    def _has_columns(self, width: int) -> bool:
        return width >= _ROOM_FOR_COLUMNS + 2 * self._more

    def draw(self, row: TimelineStep, width: int) -> Content:
        mark, style = row.mark
        index = "" if row.key < 0 else row.key
        text = Content.assemble(
            (f"{index:>2} ", MUTED), (f"{mark} ", style), fit(line(row.word), 10)
        )
        if row.score is None:
            return text + line(row.comment, MUTED)
        score, places = format_number(row.score).rjust(5 + self._more), 3 + self._more
        text += Content.assemble((score, "bold"), (f"{row.flag:<2}", WARN))
        if row.delta is not None:
            gain = self.session.state.objective.gain(row.delta)
            text += Content.styled(
                f"{row.delta:+.{places}f}", GOOD if gain > 0 else BAD if gain else MUTED
            )
        if row.interval and self._has_interval(width):
            low, high = row.interval
            text += Content.styled(f"  {low:+.{places}f} to {high:+.{places}f}", MUTED)
        if row.moved:
            column = 6 if self._has_columns(width) else 0
            moved = text
            for sign, count, colour in zip("↑↓", row.moved, (GOOD, BAD), strict=True):
                moved += Content.styled(f" {sign}{count}".rjust(column), colour if count else MUTED)
            # Cut short, it would show the fixed cases and hide the broken ones.
            text = moved if moved.cell_length <= width else text
        comment = line(row.comment, WARN).pad_left(2)
        return text + comment if row.comment and (text + comment).cell_length <= width else text


class MovedCases(CaseList):
    HELP = """The cases that this change broke and fixed, with their score before and after."""

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._broken: set[str] = set()
        self._cases: Mapping[str, Case] = {}

    def show_moved(
        self,
        version: VersionScores | None,
        fixed: Sequence[str],
        broken: Sequence[str],
        where: str = "",
    ) -> None:
        self.version, self._broken, self.rows, self.cursor = version, set(broken), (), 0
        self.show([*broken, *fixed])
        self.display = bool(self.rows)
        set_title(self, f"Broke {len(broken):,} · fixed {len(fixed):,}{where}")
        load(self, self._read_cases)

    async def _read_cases(self) -> None:
        if self.rows:
            self._cases = await self.session.cases(self.version.split if self.version else "val")
        self.redraw()

    def draw(self, row: str, width: int) -> Content:
        word, style = ("↓ broke ", BAD) if row in self._broken else ("↑ fixed ", GOOD)
        case, name, scores = self._cases.get(row), line(row, "$primary"), Content()
        if version := self.version:
            objective = self.session.state.objective
            # An upstream run may have kept only the later results, and so no "before".
            before = mean_mark(version.compared_with, row, objective) if version.before else ""
            after = mean_mark(version, row, objective)
            scores = Content.assemble(" ", before, (" → ", MUTED), after)
        if case is None or case.input is None:
            text = Content.styled(word, style) + name
        elif width < _ROOM_FOR_IDS:
            text = Content.styled(word[:2], style) + input_line(case)
        else:
            name = name.truncate(12, ellipsis=True)
            text = Content.assemble((word, style), name, " ", input_line(case))
        return fit(text, width - scores.cell_length) + scores


class ScoreChart(Widget):
    """Each version's validation score, and a line for the best so far."""

    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__(classes="panel")
        self._iterations: list[Iteration] = []
        self._last = 1

    def sync(self, session: RunSession) -> None:
        state, iterations = session.state, iterations_of(session.state)
        planned = None if state.stop_reason or state.final else state.max_iterations
        last = max(planned or 0, state.iteration, 1)
        if (iterations, last) != (self._iterations, self._last):
            self._iterations, self._last = iterations, last
            self.refresh()
        self.set_class(all(each.row.after_score is None for each in iterations), "-empty")
        title = [
            "Validation score",
            "" if state.created.maximize else "lower is better",
            _NEW_JUDGE if state.judge_changes else "",
        ]
        set_title(self, " · ".join(filter(None, title)), "● kept  ✗ discarded  ○ no change")

    def render(self) -> Content:
        plotted = (s for each in self._iterations for s in (each.best_before, each.row.after_score))
        scores = [score for score in plotted if score is not None]
        height = self.size.height - 1
        if not scores or height < 2:
            return Content()
        chart = Chart(scores, format_number, self.size.width, height)
        spots = [1 + round(i * (chart.width - 4) / self._last) for i in range(self._last + 1)]
        self._plot(chart, spots)
        axis = ""
        for iteration, x in enumerate(spots):
            if x > len(axis):
                axis = f"{axis:<{x}}{iteration}"
        return chart.above(Content.styled(axis, MUTED))

    def _plot(self, chart: Chart, spots: list[int]) -> None:
        start = 0
        for each in self._iterations:
            if (score := each.row.after_score) is None or not 0 <= each.number < len(spots):
                continue
            x = spots[each.number]
            if (best := each.best_before) is not None:
                if each.new_judge:
                    # The line breaks, so that a kinder judge does not look like a better app.
                    start = (start + x + 1) // 2
                    chart.divide(start)
                    chart.mark(start, best, ("↻", WARN))
                chart.step(start, best, x, score if each.becomes_best else best)
            chart.mark(x, score, decision_mark(each.row.decision))
            start = x
