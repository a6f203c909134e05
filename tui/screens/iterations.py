"""The pages of iterations and of trials: what each changed, and the evidence for its outcome."""

import asyncio
from collections.abc import Sequence
from typing import Any

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.widget import Widget

from llmobs_tui.engine.core.case import Objective
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.stats import Paired
from llmobs_tui.engine.core.wording import (
    count_with_ids,
    describe_fixed_crashes,
    format_difference,
    format_number,
)
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.iterations import (
    HELD_OUT_BASELINE,
    HELD_OUT_BEST,
    SAMPLES,
    CaseSelection,
    Iteration,
    MetricChange,
    TrialRow,
    change_of,
    held_out_metrics,
    iterations_of,
    metrics_of,
    moved_cases,
    probed_cases,
    trial_counts,
    trial_rows,
    trial_scores,
    validation_change,
    versions,
    worst_in,
)
from llmobs_tui.engine.reports.wording import remarks_of, warnings_of
from llmobs_tui.tui.dialogs.common import Choose, Pager
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    MUTED,
    RULE,
    WARN,
    decision_mark,
    facts,
    fit,
    hang,
    joined,
    line,
    link,
    plain,
    section,
    stacked,
    warning,
)
from llmobs_tui.tui.text.markup import diff_text
from llmobs_tui.tui.text.panel import TextPanel, act, key, set_title
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.frame import Page, how_to_take, judge_text, remark, verdict_text
from llmobs_tui.tui.widgets.iterations import (
    IterationList,
    MovedCases,
    ScoreChart,
    trial_mark,
)

_ROOM_FOR_TARGET = 56
_PLOT_WIDTH = 25


class _ListAndDetail(Page):
    """A list above the cases that its current row moved, beside that row in full."""

    def __init__(self, session: RunSession, rows: RowList[Any], *above: Widget) -> None:
        super().__init__(session)
        self._list, self._above = rows, above
        self._moved, self._detail = MovedCases(session), TextPanel()
        self._shown: object = None

    def compose(self) -> ComposeResult:
        yield Vertical(*self._above, self._list, self._moved, id="left")
        yield self._detail

    def take_focus(self) -> None:
        self._list.focus()

    def on_row_list_highlighted(self, event: RowList.Highlighted) -> None:
        if event.source is self._list:
            self._detail.scroll_home(animate=False, immediate=True)
            self.sync()
            self.refresh_bindings()

    def on_row_list_chosen(self) -> None:
        self._detail.focus()


class IterationsPage(_ListAndDetail):
    BINDINGS = [
        key("c", "cases", "cases", "List all cases of this version."),
        key("t", "trials", "trials", "Show this iteration's trials."),
        key("m", "metric", "by metric", "List this version's cases, worst first in a metric."),
        key("o", "open_diff", "whole diff", "Open this iteration's diff, uncut."),
    ]

    def __init__(self, session: RunSession) -> None:
        self._chart, self._steps = ScoreChart(), IterationList(session)
        super().__init__(session, self._steps, self._chart)

    def sync(self) -> None:
        self._chart.sync(self.session)
        self._steps.sync()
        step = self._steps.current
        self._show_moved(step.key if step else None)
        if step is None:
            set_title(self._detail, "Iteration")
            self._detail.show(Content.styled("No change was tried.", MUTED))
            return
        set_title(self._detail, "Verdict" if step.key == HELD_OUT_BEST else f"Iteration {step.key}")
        self._detail.show(_step_text(self.session, step.key))

    def _show_moved(self, step_key: int | None) -> None:
        state = self.session.state
        is_decided = any(row.iteration == step_key for row in state.rows)
        if self._shown != (now := (step_key, is_decided)):
            self._shown = now
            fixed, broken = moved_cases(state, None if step_key == HELD_OUT_BEST else step_key or 0)
            version = next((each for each in versions(state) if each.key == step_key), None)
            self._moved.show_moved(version, fixed, broken)

    def go_to(self, step_key: int) -> None:
        self._steps.move_to(
            next((i for i, s in enumerate(self._steps.rows) if s.key == step_key), 0)
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        step, state = self._steps.current, self.session.state
        if action == "trials":
            return step is not None and bool(state.trials_of(step.key))
        if action == "metric":
            return step is not None and bool(_metrics_at(self.session, step.key))
        if action == "open_diff":
            return step is not None and change_of(state, step.key) is not None
        return action != "cases" or any(step and v.key == step.key for v in versions(state))

    async def action_cases(self) -> None:
        if step := self._steps.current:
            await self.run_action(f"screen.show_cases({step.key}, 'all')")

    async def action_trials(self) -> None:
        if step := self._steps.current:
            first = self.session.state.trials_of(step.key)[0]
            await self.run_action(f"screen.show_trial({first.number})")

    def action_metric(self) -> None:
        async def choose(step_key: int) -> None:
            options = [line(str(each)) for each in _metrics_at(self.session, step_key)]
            index = await self.app.push_screen_wait(Choose("Worst first in", "", options))
            if index is not None:
                self.list_by_metric(step_key, index)

        if step := self._steps.current:
            act(self, choose(step.key))

    def list_by_metric(self, step_key: int, index: int) -> None:
        session = self.session
        name = _metrics_at(session, step_key)[index].name
        metric = next((each for each in metrics_of(session.state) if each.name == name), None)
        version = next((each for each in versions(session.state) if each.key == step_key), None)

        async def rank() -> None:
            if metric and version:
                cases = await session.cases(version.split)
                ids = await asyncio.to_thread(worst_in, session.view, metric, version.passes, cases)
                self.list_cases(CaseSelection(f"Worst first in {name}", ids, step_key))

        act(self, rank())

    def action_open_diff(self) -> None:
        if (step := self._steps.current) and (change := change_of(self.session.state, step.key)):
            self.app.push_screen(Pager(f"Diff of iteration {step.key}", change.diff))


def _metrics_at(session: RunSession, key: int) -> list[MetricChange]:
    state = session.state
    if key == HELD_OUT_BEST:
        return held_out_metrics(state.final) if state.final else []
    return next((each.metrics for each in iterations_of(state) if each.number == key), [])


def _step_text(session: RunSession, key: int) -> Content:
    """One iteration, or the final test. Paired evidence comes first."""
    state = session.state
    if key == HELD_OUT_BEST:
        return stacked(_verdict(session), gap=1)
    iteration = next((each for each in iterations_of(state) if each.number == key), None)
    parts = _decided(state.objective, iteration) if iteration else [_undecided(session, key)]
    parts.append(_trials(trial_rows(state, key)))
    if change := change_of(state, key):
        parts.append(section("Diff", diff_text(change.diff), aside=line(change.sha[:10])))
    if iteration:
        row = iteration.row
        parts.append(section("Reasoning", plain(row.reasoning, limit=3000), _dashboard_label(row)))
    return stacked(parts, gap=1)


def _trials(rows: list[TrialRow]) -> Content:
    """An only trial is the iteration's change, so just its probe is left to tell."""
    if len(rows) == 1:
        (row,) = rows
        outcome = f"{row.outcome}." if row.trial.cause else ""
        return section(
            "Probe", outcome, row.sample and f"It {row.sample}.", row.forecast, aside="a sample"
        )
    lines = []
    for row in rows:
        (mark, style), number = trial_mark(row), row.trial.number
        name = link(f"{number}", f"screen.show_trial({number})")
        said = joined([row.outcome, line(row.trial.target or "", "$secondary")])
        lines.append(hang(Content.assemble((f"{mark} ", style), name, " "), said))
    return section("Trials", *lines, aside=trial_counts(rows).partition(": ")[2])


def _cases(text: str, key: int, case_filter: str) -> Content:
    return link(text, f"screen.show_cases({key}, '{case_filter}')")


def _undecided(session: RunSession, iteration: int) -> Content:
    trial = next(reversed(session.state.trials_of(iteration)), None)
    about = _change(trial.target, trial.summary, trial.author, trial.quoted) if trial else None
    return stacked([Content.styled("◌ Not decided yet.", "bold $primary"), about], gap=1)


def _change(
    target: str | None, summary: str, author: str | None, quoted: Sequence[str], action: str = ""
) -> Content:
    """A click on the target runs `action`."""
    aim = line(target or "", "$secondary")
    return facts(
        [
            ("Aimed at", link(aim, action) if action else aim),
            ("Summary", plain(summary, limit=1500)),
            ("By", line(author or "")),
            ("Cases quoted", line(count_with_ids(quoted)) if quoted else None),
        ]
    )


def _decided(objective: Objective, iteration: Iteration) -> list[Content | None]:
    row = iteration.row
    mark, style = decision_mark(row.decision)
    headline = hang(Content.styled(f"{mark} ", style), line(iteration.decision, f"bold {style}"))
    return [
        stacked([headline, *map(warning, iteration.caveats)]),
        _evidence(objective, row),
        _crashes(iteration.crashes),
        _metrics(iteration.metrics, row.iteration),
        section("The change", _change(row.target, row.change, row.author, row.quoted)),
        section("Distribution", _distribution(row), aside="last pass"),
    ]


def _evidence(objective: Objective, row: IterationRow) -> Content | None:
    if row.decision == "no_change" or row.after_score is None:
        return None
    passes = f" over {row.runs} passes" if row.runs and row.runs > 1 else ""
    if row.paired is None:
        before = (
            ""
            if row.before_score is None or row.crashes_fixed
            else f"{format_number(row.before_score)} → "
        )
        score = _cases(format_number(row.after_score), row.iteration, "all")
        unpaired = "no case has a score in both versions" if row.crashes_fixed else "not recorded"
        return facts(
            [("Score", before + score + passes), ("Paired", unpaired if row.iteration else "")]
        )
    moved = len(row.fixed), len(row.broken)
    body = _paired(
        objective, row.paired, row.iteration, moved, format_number(row.paired.baseline), passes
    )
    return section("Paired evidence", body, aside="provisional")


def _paired(
    objective: Objective,
    paired: Paired,
    key: int,
    moved: tuple[int, int],
    before: Content | str,
    passes: str,
) -> Content:
    cases = joined(
        [
            _cases(f"{moved[0]:,} fixed", key, "changed"),
            _cases(f"{moved[1]:,} broken", key, "changed"),
        ]
    )
    return facts(
        [
            ("Change", format_difference(paired)),
            ("", _interval(objective, paired)),
            (
                "Score",
                Content.assemble(
                    before, " → ", _cases(format_number(paired.best), key, "all"), passes
                ),
            ),
            ("Cases", cases),
        ]
    )


def _interval(objective: Objective, paired: Paired) -> Content:
    """The interval against zero, so that one sees whether it is clear of it."""
    low, high = paired.ci95
    reach = max(abs(low), abs(high), abs(paired.delta)) or 1
    middle = _PLOT_WIDTH // 2
    start, centre, end = (
        middle + round(value / reach * middle) for value in (low, paired.delta, high)
    )
    gains = [objective.gain(value) for value in paired.ci95]
    style = GOOD if min(gains) > 0 else BAD if max(gains) < 0 else WARN
    cells = [("━", style) if start <= x <= end else ("─", RULE) for x in range(_PLOT_WIDTH)]
    cells[middle] = ("0", "bold")
    cells[centre] = ("●", style)
    return Content.assemble(*cells)


def _distribution(row: IterationRow) -> Content | None:
    if (spread := row.score_distribution) is None:
        return None
    counts = [
        _cases(f"{spread.n:,} scored", row.iteration, "all"),
        _cases(f"{spread.zero:,} zero", row.iteration, "zero"),
        _cases(f"{spread.perfect:,} perfect", row.iteration, "perfect"),
        _cases(f"{row.errors:,} unscored", row.iteration, "unscored") if row.errors else None,
    ]
    quartiles = [
        Content.assemble((f"{name} ", MUTED), f"{getattr(spread, name):.3g}")
        for name in ("min", "q1", "median", "q3", "max")
    ]
    return stacked([joined(counts), joined(quartiles, "  ")])


def _crashes(sentence: str) -> Content:
    return section("Fixed crashes", sentence, aside="assumed, not measured")


def _metrics(metrics: list[MetricChange], key: int) -> Content:
    rows = []
    for index, each in enumerate(metrics):
        text = link(each.values, f"screen.show_metric({key}, {index})")
        if each.bound:
            mark, style = ("✓", GOOD) if each.bound.holds else ("✗", BAD)
            text += Content.styled(f"  {mark} {each.bound_status}", style)
        rows.append((each.name, text))
    return section("Metrics", facts(rows), aside="means")


def _dashboard_label(row: IterationRow) -> Content | None:
    if row.significant is None or row.basis is None:
        return None
    t_stat = "" if row.t_stat is None else f", t = {row.t_stat:.2f} over whole-pass means"
    return line(f"Label for dashboards: {row.basis}{t_stat}.", MUTED)


def _verdict(session: RunSession) -> list[Content | None]:
    state, final = session.state, session.state.final
    assert final is not None
    held_out, no_crash = None, final.held_out_crashes_fixed
    if paired := final.held_out:
        moved = len(final.held_out_fixed), len(final.held_out_broken)
        baseline = _cases(format_number(paired.baseline), HELD_OUT_BASELINE, "all")
        held_out = _paired(state.objective, paired, HELD_OUT_BEST, moved, baseline, "")
    best = final.best_sha and line(f"iteration {final.best_iteration}, {final.best_sha[:10]}")
    branch = final.best_sha and line(state.created.branch or "")
    about = [
        ("Validation", validation_change(state)),
        ("Best", best),
        ("Branch", branch),
        ("Ended", plain(final.stop_reason)),
    ]
    return [
        stacked([verdict_text(final), judge_text(session), *map(warning, warnings_of(state))]),
        stacked(map(remark, remarks_of(state))),
        how_to_take(session),
        section("Paired evidence", held_out, aside="held-out cases"),
        _crashes(describe_fixed_crashes(no_crash, final.held_out_with_crashes) if no_crash else ""),
        _metrics(held_out_metrics(final), HELD_OUT_BEST),
        section("The run", facts(about)),
        section("Reasoning", plain(final.reasoning, limit=3000)),
    ]


class TrialList(RowList[TrialRow]):
    HELP = """A trial is one proposed change. It is probed on a sample: a few failing cases and, if
    it fixes any, others until its harm is clear. ↑ counts the cases fixed and ↓ those broken, of
    that sample. Accepted trials are stacked, and the stack is scored on all validation cases as
    the iteration's change. Only that scoring can keep it."""
    heading_height = 1

    def identity(self, row: TrialRow) -> int:
        return row.trial.number

    def state_of(self, row: TrialRow) -> str:
        return row.word

    def copy_text(self, row: TrialRow) -> str:
        return str(row)

    def heading(self, width: int) -> Content:
        target = "  aimed at" if width >= _ROOM_FOR_TARGET else ""
        return Content(f"  # it.{'':<12}of a sample    {target}")

    def draw(self, row: TrialRow, width: int) -> Content:
        trial, found = row.trial, row.trial.findings
        mark, style = trial_mark(row)
        counts = Content()
        if found.probed:
            counts = Content.assemble(
                (f"↑{len(found.fixed):<3}", GOOD if found.fixed else MUTED),
                (f"↓{len(found.broken):<3}", BAD if found.broken else MUTED),
                (f"of {found.probed:,}", MUTED),
            )
        return Content.assemble(
            f"{trial.number:>3} ",
            (f"{trial.iteration:>3} ", MUTED),
            (f"{mark} ", style),
            fit(row.word, 9),
            fit(counts, 17),
            line(trial.target or "", "$secondary") if width >= _ROOM_FOR_TARGET else "",
        )


class TrialsPage(_ListAndDetail):
    BINDINGS = [
        key("c", "cases", "sample", "List the cases that this trial was probed on."),
        key("o", "open_diff", "whole diff", "Open this trial's diff, uncut."),
    ]

    def __init__(self, session: RunSession) -> None:
        self._trials = TrialList()
        super().__init__(session, self._trials)

    def go_to(self, number: int) -> None:
        self._trials.move_to(number - 1)

    def sync(self) -> None:
        state, trials = self.session.state, self._trials
        rows = trial_rows(state)
        follows = len(rows) > len(trials.rows) and trials.cursor >= len(trials.rows) - 1
        trials.show(rows, "No trial yet. They begin once the baseline's failures are grouped.")
        if follows and self.session.is_going_on:
            trials.move_to(len(rows) - 1)
        set_title(trials, trial_counts(rows) or "Trials", "counts are of samples" if rows else "")
        if (row := trials.current) is None:
            set_title(self._detail, "Trial")
            set_title(self._moved, "Cases moved")
            return
        trial, found = row.trial, row.trial.findings
        if row != self._shown:
            self._shown = row
            scores = trial_scores(state, trial) if found.probed else None
            self._moved.show_moved(scores, found.fixed, found.broken, " in the sample")
            self.refresh_bindings()
        set_title(self._detail, f"Trial {trial.number} · iteration {trial.iteration}")
        self._detail.show(_trial_text(row, self.session))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        row = self._trials.current
        if action == "cases":
            return row is not None and bool(row.trial.probes)
        return action != "open_diff" or (row is not None and bool(row.diff))

    def action_cases(self) -> None:
        self.list_part("sample")

    def list_part(self, part: str) -> None:
        if (row := self._trials.current) is None:
            return
        state, trial = self.session.state, row.trial
        if part == "target":
            title = f"The target of trial {trial.number}"
            best = state.best_before(trial.iteration).iteration
            self.list_cases(CaseSelection(title, trial.target_cases, best))
        elif part == "traced" and trial.traced:
            title = f"Broken, then fixed, by trial {trial.number}"
            cases = [*trial.traced.broken, *trial.traced.fixed]
            self.list_cases(CaseSelection(title, cases, trial.iteration))
        else:
            cases = probed_cases(state, trial)
            self.list_cases(CaseSelection("Probed", cases, trial_scores(state, trial)))

    def action_open_diff(self) -> None:
        if row := self._trials.current:
            self.app.push_screen(Pager(f"Diff of trial {row.trial.number}", row.diff))


def _trial_text(row: TrialRow, session: RunSession) -> Content:
    trial, (mark, style) = row.trial, trial_mark(row)
    outcome = row.outcome
    if trial.outcome == "open" and session.is_going_on:
        is_next = trial == session.state.open_trials[0]
        probed = "Being probed" if is_next else "Waiting to be probed"
        outcome = "Being proposed" if trial.version is None else probed
    evidence = [
        row.sample and link(f"It {row.sample}.", "screen.show_trial_part('sample')"),
        row.forecast,
        row.traced and link(row.traced, "screen.show_trial_part('traced')"),
        row.sample and Content.styled(SAMPLES, MUTED),
    ]
    to_target = "screen.show_trial_part('target')"
    change = _change(trial.target, trial.summary, trial.author, trial.quoted, to_target)
    parts = [
        stacked([line(f"{mark} {outcome}", f"bold {style}"), *map(warning, row.caveats)]),
        section("Evidence", *evidence, aside="a sample"),
        section("The change", change),
        section("Diff", row.diff and diff_text(row.diff), aside=line((trial.sha or "")[:10])),
    ]
    return stacked(parts, gap=1)
