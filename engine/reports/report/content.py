"""What a report says, whatever its format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from llmobs_tui.engine.core.buckets import in_force
from llmobs_tui.engine.core.case import Split
from llmobs_tui.engine.core.results import FinalResult, Finding
from llmobs_tui.engine.core.stats import Paired
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.core.wording import describe_verdict
from llmobs_tui.engine.reports.figures import (
    Figure,
    breach_figures,
    figure_tables,
    is_beaten,
    worst_figure,
)
from llmobs_tui.engine.reports.iterations import (
    Iteration,
    TrialRow,
    held_out_metrics,
    held_out_scores,
    iterations_of,
    judge_agreement,
    probed_cases,
    trial_rows,
    trial_scores,
)
from llmobs_tui.engine.reports.metrics import MetricChange, metrics_of, worst_in
from llmobs_tui.engine.reports.report.evidence import Evidence, Failures, ListedCases, failures_of
from llmobs_tui.engine.reports.scorecard import Scorecard
from llmobs_tui.engine.reports.scorecard_text import conclusion, moved_cases
from llmobs_tui.engine.reports.wording import (
    footnotes_of,
    notes_of,
    provenance_of,
    remarks_of,
    spending_of,
    warnings_of,
)
from llmobs_tui.engine.review.judge import JudgeCheck, labels_of, task_of
from llmobs_tui.engine.store.evaluation import Pass, case_mean
from llmobs_tui.engine.store.events import RunCreated
from llmobs_tui.engine.store.view import RunView

_HEADLINES = {"improved": "Improved", "inconclusive": "Inconclusive", "no_gain": "No gain"}


@dataclass(frozen=True)
class HeldOutCases:
    compared: ListedCases
    fixed: ListedCases
    broken: ListedCases
    metrics: list[tuple[MetricChange, ListedCases]]


@dataclass(frozen=True)
class Lead:
    """What a report opens with: the held-out verdict, or why there is none."""

    kind: str  # a verdict, or "none"
    headline: str
    sentence: str
    held_out: Paired | None
    cases: HeldOutCases | None
    contradictions: list[str]
    warnings: list[str]
    lacks: list[str]
    judge: str  # its agreement with labels
    remarks: list[str]  # the proposer's


@dataclass(frozen=True)
class IterationCases(Iteration):
    """An iteration with the cases behind each of its counts."""

    scored: ListedCases
    unscored: ListedCases
    zero: ListedCases
    perfect: ListedCases
    fixed: ListedCases
    broken: ListedCases
    by_metric: list[tuple[MetricChange, ListedCases]]


@dataclass(frozen=True)
class TrialCases(TrialRow):
    probed: ListedCases
    fixed: ListedCases
    broken: ListedCases


Cell = tuple[str, ListedCases]  # a figure or a breach, in words


@dataclass(frozen=True)
class CardCases:
    """A scorecard with the cases behind each figure."""

    versions: list[tuple[str, bool]]  # each one's name, and whether it is beaten
    breaches: list[Cell]
    tables: list[tuple[str, list[tuple[str, list[Cell]]]]]  # by heading, then by label
    footnotes: list[str]
    worst: ListedCases


@dataclass(frozen=True)
class Report:
    run: RunCreated
    lead: Lead
    iterations: list[IterationCases]
    trials: dict[int, list[TrialCases]]  # by iteration, the undecided one too
    card: CardCases | None
    failures: Failures | None
    notes: list[tuple[str, str]]  # each one's text and standing
    footnotes: list[str]
    spending: list[tuple[str, str]]
    provenance: list[tuple[str, str]]
    case_lists: list[ListedCases]


def report_of(
    view: RunView, findings: Sequence[Finding], *, ranks_by_metric: bool = True
) -> Report:
    state, evidence = view.state, Evidence(view, ranks_by_metric)
    card = Scorecard(view) if state.has_scorecard else None
    lead = _lead(view, findings, evidence)
    trials: dict[int, list[TrialCases]] = {}
    for row in trial_rows(state):
        trials.setdefault(row.trial.iteration, []).append(_trial_with_cases(row, evidence))
    return Report(
        run=state.created,
        lead=_lead_of_card(lead, card) if card else lead,
        trials=trials,
        card=_card_with_cases(card, evidence) if card and card.columns else None,
        iterations=[_with_cases(each, evidence) for each in iterations_of(state)],
        failures=failures_of(view, evidence),
        notes=[
            (each.note.text, f"{each.use}; later {each.fate}" if each.fate else each.use)
            for each in notes_of(view)
            if each.note.action != "retract"
        ],
        footnotes=list(_footnotes(view, findings)),
        spending=spending_of(state),
        provenance=provenance_of(state),
        case_lists=evidence.lists,
    )


def _with_cases(iteration: Iteration, evidence: Evidence) -> IterationCases:
    row, name = iteration.row, f"Iteration {iteration.number}"
    passes = iteration.scores.passes if iteration.scores else []
    last = {"Last pass": passes[-1:]}
    sides = {"Before": iteration.scores.before if iteration.scores else [], "After": passes}
    scores = passes[-1].scores() if passes else {}
    worst_first = sorted(scores, key=lambda case: evidence.view.state.objective.gain(scores[case]))
    errors = [*passes[-1].app_errors, *passes[-1].scoring_errors] if passes else []
    spread = row.score_distribution

    def scoring(score: float, count: int) -> ListedCases:
        ids = [case for case in worst_first if scores[case] == score]
        return evidence.add(f"{name}: cases that scored {score:g}", ids, last, count=count)

    return IterationCases(
        **vars(iteration),
        scored=evidence.add(
            f"{name}: scored cases, worst first", worst_first, last, count=row.scored or None
        ),
        unscored=evidence.add(f"{name}: unscored cases", errors, last, count=row.errors or None),
        zero=scoring(0, spread.zero if spread else 0),
        perfect=scoring(1, spread.perfect if spread else 0),
        fixed=evidence.add(f"{name}: cases fixed", row.fixed, sides),
        broken=evidence.add(f"{name}: cases broken", row.broken, sides),
        by_metric=_by_metric(name, iteration.metrics, sides, evidence, "val"),
    )


def _by_metric(
    name: str,
    changes: list[MetricChange],
    sides: Mapping[str, list[Pass]],
    evidence: Evidence,
    split: Split,
) -> list[tuple[MetricChange, ListedCases]]:
    view, after, found = evidence.view, [*sides.values()][-1], []
    metrics = {each.name: each for each in metrics_of(view.state) if evidence.ranks_by_metric}
    for change in changes:
        metric, title = metrics.get(change.name), f"{name}: worst first in {change.name}"
        ids = worst_in(view, metric, after, view.cases(split)) if metric else []
        found.append((change, evidence.add(title, ids, sides, split=split, is_brief=True)))
    return found


def _trial_with_cases(row: TrialRow, evidence: Evidence) -> TrialCases:
    state, trial = evidence.view.state, row.trial
    scores = trial_scores(state, trial) if trial.findings.probed else None
    sides = {"Before": scores.before, "After": scores.passes} if scores else {}

    def listed(what: str, ids: Sequence[str]) -> ListedCases:
        return evidence.add(f"Trial {trial.number}: {what}", ids, sides, is_brief=True)

    return TrialCases(
        **vars(row),
        probed=listed("its sample", probed_cases(state, trial) if scores else []),
        fixed=listed("cases fixed in its sample", trial.findings.fixed),
        broken=listed("cases broken in its sample", trial.findings.broken),
    )


def _card_with_cases(card: Scorecard, evidence: Evidence) -> CardCases:
    sides = {column.name: column.passes for column in card.columns}
    if len(sides) < len(card.columns):  # a commit compared with itself
        sides = {f"{n}. {column.name}": column.passes for n, column in enumerate(card.columns, 1)}

    def cell(figure: Figure, *, is_brief: bool = True) -> Cell:
        title = f"{figure.title}: {figure.column.name}" if len(sides) > 1 else figure.title
        ids = figure.cases() if figure.text else []
        return figure.text, evidence.add(title, ids, sides, is_brief=is_brief)

    return CardCases(
        [(column.name, is_beaten(card, column)) for column in card.columns],
        [cell(each, is_brief=False) for each in breach_figures(card)],
        [
            (table.heading, [(row.label, [*map(cell, row.figures)]) for row in table.rows])
            for table in figure_tables(card)
        ],
        list(moved_cases(card)),
        cell(worst_figure(card), is_brief=False)[1],
    )


def _lead_of_card(lead: Lead, card: Scorecard) -> Lead:
    kind = "none" if not card.is_whole else "passed" if card.passed else "failed"
    headline = {"none": "Unfinished", "passed": "Passed", "failed": "Not passed"}[kind]
    if card.passed and not card.has_gate:
        kind, headline = "scored", "Scored"
    sentence = conclusion(card)
    return replace(lead, kind=kind, headline=headline, sentence=sentence, warnings=card.warnings)


def _footnotes(view: RunView, findings: Sequence[Finding]) -> Iterator[str]:
    state, entries = view.state, view.inbox.read()
    if not any(each.level == "error" for each in findings):
        yield "A check of these numbers against the recorded evidence found no contradiction."
    yield from footnotes_of(state)
    if edits := in_force(entries.edits):
        yield f"A person made {counted(len(edits), 'edit')} to the census."
    if checks := state.judge_checks:
        passed = sum(each.passed for each in checks)
        yield f"The judge passed {passed} of {counted(len(checks), 'sanity check')}."


def _lead(view: RunView, findings: Sequence[Finding], evidence: Evidence) -> Lead:
    state, final = view.state, view.state.final
    if final is not None and final.verdict is not None:
        headline = _HEADLINES[final.verdict]
        sentence = describe_verdict(final).removeprefix(f"{headline}. ")
    else:
        headline, sentence = "No verdict", _why_no_verdict(view)
    lacks = list(_lacks(view))
    if not state.is_ours:
        lacks += [each.message for each in findings if each.level == "warning"]
    return Lead(
        kind=(final and final.verdict) or "none",
        headline=headline,
        sentence=sentence,
        held_out=final.held_out if final else None,
        cases=_held_out_cases(view, final, evidence) if final else None,
        contradictions=[each.message for each in findings if each.level == "error"],
        warnings=warnings_of(state),
        lacks=lacks,
        judge="" if state.created.kind == "judge" else judge_agreement(view),
        remarks=remarks_of(state),
    )


def _why_no_verdict(view: RunView) -> str:
    state = view.state
    if state.final is not None:
        stated = (
            " The test figures here are as its files state them." if state.final.held_out else ""
        )
        return describe_verdict(state.final) + stated
    if state.created.kind == "judge":
        result = JudgeCheck(view, labels_of(task_of(state))).in_brief
        return f"This is a check of a judge: {result}. `llmobs-tui audit` opens its evidence."
    if state.status == "completed" or (state.is_ours and not state.searches):
        return "This is a census alone. It says how cases fail, not whether a change helped."
    if state.status == "running":
        where = "is still going on" if view.is_live else "was cut off"
    else:
        where = "failed" if state.status == "failed" else "stopped"
    reason = f" {state.status_reason}" if state.status_reason else ""
    return f"The run {where}, and its held-out test is not done, so no gain is confirmed.{reason}"


def _lacks(view: RunView) -> Iterator[str]:
    state = view.state
    if not state.is_ours:
        yield "There is no event log, so there are no diffs and no record of spending."
        untraced = [r for r in state.rows if r.evaluation is None and r.decision != "no_change"]
        if untraced:
            numbers = ", ".join(str(row.iteration) for row in untraced)
            yield f"There are no per-case results of iteration {numbers}."
    elif state.searches and state.final is None:
        yield "The held-out verdict. Test cases stay sealed until the run ends."
        if not state.rows:
            yield "A baseline score."
        elif state.iteration > state.rows[-1].iteration:
            yield f"The result of iteration {state.iteration}, which was begun."
        if not state.censuses:
            yield "A census of the failures."


def _held_out_cases(view: RunView, final: FinalResult, evidence: Evidence) -> HeldOutCases | None:
    if not (scores := held_out_scores(view.state)):
        return None
    before, after = (each.passes for each in scores)
    moved = {*final.held_out_fixed, *final.held_out_broken}.difference(final.held_out_crashes_fixed)
    count = final.held_out.n if final.held_out else 0
    compared = [
        case
        for case in view.cases("test")
        if case_mean(after, case) is not None
        and (case in moved or case_mean(before, case) is not None)
    ]
    sides = {"Baseline": before, "Changed": after}
    return HeldOutCases(
        evidence.add("Held-out cases", compared, sides, split="test", count=count),
        evidence.add("Held-out cases fixed", final.held_out_fixed, sides, split="test"),
        evidence.add("Held-out cases broken", final.held_out_broken, sides, split="test"),
        _by_metric("Held-out cases", held_out_metrics(final), sides, evidence, "test"),
    )
