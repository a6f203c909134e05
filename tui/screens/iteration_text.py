"""One iteration, or the final test, in words. Paired evidence comes first."""

from functools import lru_cache

from textual.content import Content

from llmobs_tui.engine.domain.results import GuardrailResult, IterationRow
from llmobs_tui.engine.domain.stats import Paired
from llmobs_tui.engine.domain.wording import cases_in_words, decision_in_words, evidence_in_words
from llmobs_tui.engine.results.versions import HELD_OUT_BASELINE, HELD_OUT_BEST
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    MUTED,
    RULE,
    WARN,
    decision_mark,
    facts,
    hang,
    joined,
    line,
    link,
    number,
    plain,
    section,
    stacked,
    warning,
)
from llmobs_tui.tui.widgets.banner import all_warnings, how_to_take, verdict_text
from llmobs_tui.tui.widgets.session import RunSession

_PLOT_WIDTH = 25


def step_text(session: RunSession, key: int) -> Content:
    state = session.state
    if key == HELD_OUT_BEST:
        return stacked(_verdict(session), gap=1)
    row = next((row for row in state.rows if row.iteration == key), None)
    parts = _decided(state, row) if row else [_undecided(state, key)]
    if change := state.changes.get(key):
        parts.append(section("Diff", _diff(change.diff), aside=line(change.sha[:10])))
    if row:
        parts.append(section("Reasoning", plain(row.reasoning, limit=3000), _run_level(row)))
    return stacked(parts, gap=1)


@lru_cache(maxsize=64)
def _diff(diff: str) -> Content:
    from llmobs_tui.tui.text.diff import diff_text

    return diff_text(diff)


def _cases(text: str, key: int, case_filter: str) -> Content:
    return link(text, f"screen.show_cases({key}, '{case_filter}')")


def _undecided(state: RunState, iteration: int) -> Content:
    started, change = state.started.get(iteration), state.changes.get(iteration)
    about = facts(
        [
            ("Aimed at", line(started.target or "", "$secondary") if started else None),
            ("Summary", plain(change.summary, limit=1500) if change else None),
            ("By", line(change.author) if change else None),
        ]
    )
    return stacked([Content.styled("◌ Not decided yet.", "bold $primary"), about], gap=1)


def _decided(state: RunState, row: IterationRow) -> list[Content | None]:
    mark, style = decision_mark(row.decision)
    problems = [row.audit_failure, row.error]
    if row.errors:
        problems.append(f"{row.scored:,} of {row.scored + row.errors:,} cases got a score.")
    if event := state.judge_changes.get(row.iteration):
        problems.append(
            "Notes changed the judge, so the best version's stored outputs were judged again "
            f"first: {number(event.before)} became {number(event.after)}. Earlier scores do not "
            "compare with this one."
        )
    headline = hang(
        Content.styled(f"{mark} ", style), line(decision_in_words(row), f"bold {style}")
    )
    change = facts(
        [
            ("Aimed at", line(row.target or "", "$secondary")),
            ("Summary", plain(row.change, limit=1500)),
            ("By", line(row.author or "")),
            ("Cases quoted", line(cases_in_words(row.quoted)) if row.quoted else None),
        ]
    )
    return [
        stacked([headline, *(warning(problem) for problem in problems if problem)]),
        _evidence(state, row),
        section("The change", change),
        section("Distribution", _distribution(row), aside="last pass"),
        section("Guardrails", *map(_guardrail, row.guardrails)),
    ]


def _evidence(state: RunState, row: IterationRow) -> Content | None:
    if row.decision == "no_change" or row.after_score is None:
        return None
    passes = f" over {row.runs} passes" if row.runs and row.runs > 1 else ""
    if row.paired is None:
        before = "" if row.before_score is None else f"{number(row.before_score)} → "
        score = _cases(number(row.after_score), row.iteration, "all")
        unpaired = "not recorded" if row.iteration else ""
        return facts([("Score", before + score + passes), ("Paired", unpaired)])
    moved = len(row.fixed), len(row.broken)
    body = _paired(state, row.paired, row.iteration, moved, number(row.paired.baseline), passes)
    return section("Paired evidence", body, aside="provisional")


def _paired(
    state: RunState,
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
            ("Change", evidence_in_words(paired)),
            ("", _interval(state, paired)),
            (
                "Score",
                Content.assemble(before, " → ", _cases(number(paired.best), key, "all"), passes),
            ),
            ("Cases", cases),
        ]
    )


def _interval(state: RunState, paired: Paired) -> Content:
    """The interval against zero, so that one sees whether it is clear of it."""
    low, high = paired.ci95
    reach = max(abs(low), abs(high), abs(paired.delta)) or 1
    middle = _PLOT_WIDTH // 2
    start, centre, end = (
        middle + round(value / reach * middle) for value in (low, paired.delta, high)
    )
    gains = [state.objective.gain(value) for value in paired.ci95]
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


def _guardrail(result: GuardrailResult) -> Content:
    bounds = [
        f"{word} {bound:g}"
        for word, bound in (("at least", result.min), ("at most", result.max))
        if bound is not None
    ]
    mark = Content.styled("✓ ", GOOD) if result.holds else Content.styled("✗ ", BAD)
    value = "not measured" if result.value is None else number(result.value)
    return mark + line(f"{result.name} {value} ") + Content.styled(f" ({', '.join(bounds)})", MUTED)


def _run_level(row: IterationRow) -> Content | None:
    if row.significant is None or row.basis is None:
        return None
    t_stat = "" if row.t_stat is None else f", t = {row.t_stat:.2f}"
    return line(f"Label for dashboards, from whole-pass means: {row.basis}{t_stat}.", MUTED)


def _verdict(session: RunSession) -> list[Content | None]:
    state, final = session.state, session.state.final
    assert final is not None
    held_out = None
    if paired := final.held_out:
        moved = len(final.held_out_fixed), len(final.held_out_broken)
        baseline = _cases(number(paired.baseline), HELD_OUT_BASELINE, "all")
        held_out = _paired(state, paired, HELD_OUT_BEST, moved, baseline, "")
    validation = None
    if final.baseline_score is not None and final.best_score is not None:
        before, after = number(final.baseline_score), number(final.best_score)
        validation = f"{before} → {after}, provisional"
        if any(iteration <= (final.best_iteration or 0) for iteration in state.judge_changes):
            validation = f"{after}, provisional; the baseline's {before} is by another judge"
    best = final.best_sha and line(f"iteration {final.best_iteration}, {final.best_sha[:10]}")
    branch = final.best_sha and line(state.created.branch or "")
    about = [
        ("Validation", validation),
        ("Best", best),
        ("Branch", branch),
        ("Ended", plain(final.stop_reason)),
    ]
    return [
        stacked([verdict_text(state), *map(warning, all_warnings(state))]),
        how_to_take(session),
        section("Paired evidence", held_out, aside="held-out cases"),
        section("The run", facts(about)),
        section("Reasoning", plain(final.reasoning, limit=3000)),
    ]
