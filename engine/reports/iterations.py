"""A run's versions, iterations and trials, as screens, the terminal and reports show them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from llmobs_tui.engine.core.case import Objective, Split
from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import BoundResult, FinalResult, IterationRow, MetricMean
from llmobs_tui.engine.core.trial import Trial
from llmobs_tui.engine.core.values import counted, on_one_line, shorten
from llmobs_tui.engine.core.wording import (
    decision_label,
    describe_fixed_crashes,
    describe_forecast,
    format_mean,
    format_number,
    places_for,
    trial_outcome,
)
from llmobs_tui.engine.evaluation.results import implied_metrics
from llmobs_tui.engine.reports.wording import NEW_JUDGE, iteration_name
from llmobs_tui.engine.review.agreement import judge_beside_verdict
from llmobs_tui.engine.search.probing import case_scores, probe_results
from llmobs_tui.engine.store.evaluation import Evaluation, Pass, case_mean
from llmobs_tui.engine.store.events import CensusOpened, ChangeProposed
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import Attempt, RunView


@dataclass(frozen=True)
class MetricChange:
    """A metric's mean, in words."""

    name: str
    before: str  # empty where there is nothing to compare with
    after: str
    bound: BoundResult | None

    @property
    def values(self) -> str:
        return f"{self.before} → {self.after}" if self.before else self.after

    @property
    def bound_status(self) -> str:
        if (bound := self.bound) is None:
            return ""
        limits = (("at least", bound.min), ("at most", bound.max))
        said = ", ".join(f"{words} {limit:g}" for words, limit in limits if limit is not None)
        return f"{said}: {'holds' if bound.holds else 'does not hold'}"

    def __str__(self) -> str:
        bound = f" ({self.bound_status})" if self.bound else ""
        return f"{self.name} {self.values}{bound}"


def metric_changes(
    before: Sequence[MetricMean], after: Sequence[MetricMean], bounds: Sequence[BoundResult]
) -> list[MetricChange]:
    old, new = ({each.name: format_mean(each) for each in side} for side in (before, after))
    for each in bounds:  # a stored row may have a bound and no mean
        new.setdefault(each.name, _format_value(each.value))
    bound_of = {each.name: each for each in bounds}
    return [MetricChange(name, old.get(name, ""), new[name], bound_of.get(name)) for name in new]


@dataclass(frozen=True)
class CaseMetric:
    name: str
    value: float | None
    reason: str

    @property
    def words(self) -> str:
        return _format_value(self.value)


def metrics_of(state: RunState) -> list[NamedMetric]:
    """Those that the config names, and then cost and tokens unless it has them."""
    named = state.settings.metrics
    return named + implied_metrics(named)


def case_metrics(state: RunState, attempt: Attempt) -> list[CaseMetric]:
    """Those that have a value, or a cause for having none."""
    reasons = (attempt.score.reasons if attempt.score else None) or {}
    found = (
        CaseMetric(each.name, attempt.metric(each), reasons.get(each.name, ""))
        for each in metrics_of(state)
    )
    return [each for each in found if each.value is not None or each.reason]


def worst_in(
    view: RunView, metric: NamedMetric, passes: Sequence[Pass], cases: Iterable[str]
) -> list[str]:
    """The cases that have the metric, worst first. Reads each one's results from the log."""
    means = {}
    for case in cases:
        values = [view.attempt(each, case).metric(metric) for each in passes]
        if known := [value for value in values if value is not None]:
            means[case] = fmean(known)
    is_high_bad = metric.usage is not None or (metric.min is None and metric.max is not None)
    return sorted(means, key=means.__getitem__, reverse=is_high_bad)


def _format_value(value: float | None) -> str:
    if value is None:
        return "not measured"
    return f"{value:,.0f}" if float(value).is_integer() else format_number(value)


SAMPLES = "A trial is probed on a sample of the cases, so its counts are no score."
_SUMMARY_CHARS = 100
HELD_OUT_BASELINE, HELD_OUT_BEST = -1, -2
_TRIAL, _BEFORE, _PREVIOUS = -3, -4, -5


@dataclass(frozen=True)
class VersionScores:
    """One version's results on one split, beside those that it was compared with."""

    key: int  # the iteration, or one of the keys above
    label: str
    evaluation: int
    passes: list[Pass] = field(repr=False)
    before: list[Pass] = field(repr=False, default_factory=list)
    split: Split = "val"
    is_finished: bool = True
    before_label: str = "before"

    def mean(self, case: str) -> float | None:
        return case_mean(self.passes, case)

    def error(self, case: str) -> str | None:
        return next((error for each in self.passes if (error := each.error(case))), None)

    @property
    def compared_with(self) -> "VersionScores":
        """It has no passes where the run kept none of the version before."""
        return replace(self, key=_BEFORE, label=self.before_label, passes=self.before, before=[])

    def is_flaky(self, case: str) -> bool:
        return len({each.score(case) for each in self.passes if each.is_finished(case)}) > 1

    def has_changed(self, case: str) -> bool:
        is_done = bool(self.before) and self.passes[-1].is_finished(case)
        return is_done and self.mean(case) != case_mean(self.before, case)

    def worst_pass(self, case: str, objective: Objective) -> int:
        """The last pass in which the case failed, or else the last that it finished."""
        scores = {
            index: each.score(case)
            for index, each in enumerate(self.passes)
            if each.is_finished(case)
        }
        failed = [i for i, score in scores.items() if score is None or objective.fails(score)]
        return (failed or list(scores) or [0])[-1]

    def filters(self, objective: Objective) -> dict[str, Callable[[str], bool]]:
        """`unscored`, `zero` and `perfect` go by the last pass, as an iteration's counts do."""
        last = self.passes[-1]
        return {
            "failing": lambda case: (mean := self.mean(case)) is not None and objective.fails(mean),
            "unscored": lambda case: last.error(case) is not None,
            "changed": self.has_changed,
            "flaky": self.is_flaky,
            "zero": lambda case: last.score(case) == 0,
            "perfect": lambda case: last.score(case) == 1,
        }


def versions(state: RunState) -> list[VersionScores]:
    """In order of time. The held-out ones appear only with the verdict."""
    decided = [scores for row in state.rows if (scores := scores_of(state, row))]
    found = decided + _undecided(state, decided) + held_out_scores(state)
    if state.previous is None or not found:
        return found
    last = state.previous[1]
    previous = VersionScores(_PREVIOUS, last.version.name, last.number, last.passes)
    return [
        previous,
        replace(found[0], before=last.passes, before_label=previous.label),
        *found[1:],
    ]


def scores_of(state: RunState, row: IterationRow) -> VersionScores | None:
    if row.evaluation is None or not (passes := state.passes_of(row)):
        return None
    other = None if row.compared_with is None else state.evaluations[row.compared_with]
    before = other.by_revision.get(row.scoring_revision, [])[: row.runs] if other else []
    name = iteration_name(row.iteration)
    old_name = iteration_name(other.opened.iteration) if other else ""
    return VersionScores(row.iteration, name, row.evaluation, passes, before, before_label=old_name)


def version_name(state: RunState, key: int) -> str:
    """In an evaluation or a comparison, that of its variant or ref."""
    return next((each.label for each in versions(state) if each.key == key), iteration_name(key))


def best_scores(state: RunState, among: list[VersionScores]) -> VersionScores | None:
    best = state.best_row.iteration if state.kept else 0
    return next((each for each in among if each.key == best), among[0] if among else None)


def census_scores(state: RunState, opened: CensusOpened) -> VersionScores | None:
    """The scores that made its cases failures, which a later revision may have changed."""
    if opened.evaluation is None:
        return None
    passes = state.evaluations[opened.evaluation].by_revision[opened.scoring_revision]
    label = version_name(state, opened.iteration)
    return VersionScores(opened.iteration, label, opened.evaluation, passes)


def held_out_scores(state: RunState) -> list[VersionScores]:
    """The baseline's and the best's, or none."""
    if state.final is None or state.final.held_out_evaluations is None:
        return []
    old, new = (state.evaluations[number] for number in state.final.held_out_evaluations)
    first = VersionScores(
        HELD_OUT_BASELINE, "held-out, baseline", old.number, old.passes, [], "test"
    )
    best = VersionScores(
        HELD_OUT_BEST, "held-out, best", new.number, new.passes, old.passes, "test"
    )
    return [first, replace(best, before_label=first.label)]


def trial_scores(state: RunState, trial: Trial) -> VersionScores:
    """What its probes gave, beside those cases' scores before it. It is only a sample."""
    after = {case: each for cases, each in probe_results(state, trial) for case in cases}
    stood = case_scores(state, before=trial)
    before = {case: stood.pass_of(case) for case in after}
    name, first = f"trial {trial.number}", trial.probes[0]
    return VersionScores(_TRIAL, name, first, [Pass.drawn_from(after)], [Pass.drawn_from(before)])


def _undecided(state: RunState, decided: list[VersionScores]) -> list[VersionScores]:
    """What no iteration's row stands for. Without a search, each is set beside the first."""
    taken = {row.iteration for row in state.rows}
    if decided and not state.is_ours:
        return []
    found: dict[int, VersionScores] = {}
    for evaluation in state.evaluations.values():
        opened = evaluation.opened
        is_shown = not state.is_ours or (
            opened.purpose == "score" and opened.iteration not in taken
        )
        if opened.split == "val" and is_shown and evaluation.passes:
            other = best_scores(state, decided if state.searches else list(found.values()))
            found[opened.iteration] = VersionScores(
                opened.iteration,
                _undecided_label(state, evaluation),
                opened.number,
                evaluation.passes,
                state.evaluations[other.evaluation].passes if other and state.calls_app else [],
                is_finished=not state.calls_app or (state.is_done and not state.searches),
                before_label=other.label if other else "",
            )
    return list(found.values())


def _undecided_label(state: RunState, evaluation: Evaluation) -> str:
    if state.searches:
        return f"{iteration_name(evaluation.opened.iteration)}, unfinished"
    if state.calls_app:
        return evaluation.version.name or evaluation.version.sha[:10] or "results"
    if evaluation.opened.purpose != "check":
        return "results"
    return iteration_name(evaluation.opened.iteration) if state.censuses[1:] else "excerpts"


@dataclass(frozen=True)
class CaseSelection:
    """The cases behind one number, such as a slice or a breach, in the order to list them."""

    title: str
    cases: Sequence[str]
    version: VersionScores | int | None = None  # or its key; None is the best, or else the first


@dataclass(frozen=True)
class Iteration:
    row: IterationRow
    scores: VersionScores | None  # the evidence, where the run has it
    diff: str
    best_before: float | None  # the score to beat; under a new judge, as judged again
    new_judge: str  # said where one begins
    metrics: list[MetricChange]  # from the best going in

    @property
    def number(self) -> int:
        return self.row.iteration

    @property
    def decision(self) -> str:
        return decision_label(self.row)

    @property
    def score(self) -> float | None:
        """None for no change, whose stored score is the best one carried forward."""
        return None if self.row.decision == "no_change" else self.row.after_score

    @property
    def delta(self) -> float | None:
        """None where the two versions scored no case in common, so that nothing compares."""
        row = self.row
        return row.paired.delta if row.paired else None if row.crashes_fixed else row.delta

    @property
    def places(self) -> int:
        """The decimals that its differences need."""
        return places_for(self.best_before or 0.0, self.score or 0.0)

    @property
    def crashes(self) -> str:
        """What fixed crashes count for. That is assumed, and stands apart from the measured."""
        return (
            describe_fixed_crashes(self.row.crashes_fixed, self.row.with_crashes)
            if self.row.crashes_fixed
            else ""
        )

    @property
    def becomes_best(self) -> bool:
        return self.score is not None and self.row.decision in ("baseline", "kept")

    @property
    def best_after(self) -> float | None:
        return self.score if self.becomes_best else self.best_before

    @property
    def is_compared_by_case(self) -> bool:
        return bool(self.row.paired or self.row.fixed or self.row.broken)

    @property
    def coverage(self) -> str:
        """Empty where every case has a score."""
        row = self.row
        return f"{row.scored:,} of {row.scored + row.errors:,} cases scored" if row.errors else ""

    @property
    def caveats(self) -> list[str]:
        said = (self.row.audit_failure, self.row.error, self.coverage, self.new_judge)
        return [each for each in said if each]


def iterations_of(state: RunState) -> list[Iteration]:
    found: list[Iteration] = []
    judge_changes = state.judge_changes
    best_metrics: list[MetricMean] = []
    for row in state.rows:
        best, new_judge = found[-1].best_after if found else None, ""
        if event := judge_changes.get(row.iteration):
            best = event.after
            new_judge = (
                f"{NEW_JUDGE} before iteration {row.iteration}, so earlier scores do not compare. "
                f"Judged again, the best so far went from {format_number(event.before)} to "
                f"{format_number(event.after)}."
            )
        change = change_of(state, row.iteration)
        diff = change.diff if change else ""
        metrics = metric_changes(best_metrics, row.metrics, row.guardrails)
        found.append(Iteration(row, scores_of(state, row), diff, best, new_judge, metrics))
        if found[-1].becomes_best:
            best_metrics = row.metrics
    return found


def change_of(state: RunState, iteration: int) -> ChangeProposed | None:
    """Its stack, or else its only trial, which may have been dropped."""
    trials = state.trials_of(iteration)
    only = state.trial_changes.get(trials[0].number) if len(trials) == 1 else None
    return state.changes.get(iteration) or only


def open_iteration(state: RunState) -> int | None:
    """The one that was begun and is not decided."""
    is_decided = any(row.iteration == state.iteration for row in state.rows)
    return state.iteration if state.searches and not (is_decided or state.final) else None


def moved_cases(state: RunState, iteration: int | None) -> tuple[list[str], list[str]]:
    """Those fixed and those broken by an iteration or, for None, in the final test."""
    if iteration is None:
        final = state.final
        return (final.held_out_fixed, final.held_out_broken) if final else ([], [])
    row = next((row for row in state.rows if row.iteration == iteration), None)
    return (row.fixed, row.broken) if row else ([], [])


def validation_change(state: RunState) -> str:
    """From the baseline to the best of a run that has ended."""
    final = state.final
    if final is None or final.baseline_score is None or final.best_score is None:
        return ""
    before, after = format_number(final.baseline_score), format_number(final.best_score)
    if any(iteration <= (final.best_iteration or 0) for iteration in state.judge_changes):
        return f"{after}, provisional; the baseline's {before} is by another judge"
    return f"{before} → {after}, provisional"


def has_winner(state: RunState) -> bool:
    final = state.final
    return final is not None and bool(final.best_sha) and final.verdict != "no_gain"


def held_out_metrics(final: FinalResult) -> list[MetricChange]:
    before, after = final.held_out_metrics or ([], [])
    return metric_changes(before, after, final.held_out_guardrails)


def judge_agreement(view: RunView) -> str:
    """How far people agree with the judge. Empty where no model scores."""
    try:
        return judge_beside_verdict(view)
    except InputError as error:
        return f"The judge's agreement with labels is unknown. {error.message}"


@dataclass(frozen=True)
class TrialRow:
    trial: Trial
    row: IterationRow | None  # of its iteration, once that is decided
    diff: str
    is_alone: bool  # in its iteration

    @property
    def outcome(self) -> str:
        if self.row and self.is_alone and self.is_accepted:
            return decision_label(self.row)
        return trial_outcome(self.trial, self.row)

    @property
    def is_accepted(self) -> bool:
        return self.trial.outcome == "accepted"

    @property
    def is_kept(self) -> bool:
        return self.is_accepted and self.row is not None and self.row.decision == "kept"

    @property
    def word(self) -> str:
        return "kept" if self.is_kept else self.trial.outcome

    @property
    def sample(self) -> str:
        """Empty until its probes have ended, and where it had none."""
        found = self.trial.findings
        counts = f"fixed {len(found.fixed):,} and broke {len(found.broken):,}"
        return f"{counts} in a sample of {found.probed:,}" if found.probed else ""

    @property
    def forecast(self) -> str:
        return describe_forecast(self.trial.findings)

    @property
    def traced(self) -> str:
        if (traced := self.trial.traced) is None:
            return ""
        return (
            f"In a sample of the cases that its stack changed, it fixed {len(traced.fixed):,} "
            f"and broke {len(traced.broken):,}."
        )

    @property
    def caveats(self) -> list[str]:
        return [each for each in (self.trial.findings.detail, self.trial.error) if each]

    def __str__(self) -> str:
        return self.line(f"Trial {self.trial.number}")

    def line(self, name: str) -> str:
        trial = self.trial
        parts = [
            f"{name}: {self.outcome}.",
            self.forecast or (self.sample and f"It {self.sample}."),
            trial.target and f"Aimed at {trial.target}:",
            shorten(on_one_line(trial.summary or trial.error or ""), _SUMMARY_CHARS),
        ]
        return " ".join(filter(None, parts)).removesuffix(":")


def trial_rows(state: RunState, iteration: int | None = None) -> list[TrialRow]:
    """Of one iteration, or of all."""
    rows, changes = {row.iteration: row for row in state.rows}, state.trial_changes
    sizes = Counter(trial.iteration for trial in state.trials)
    return [
        TrialRow(
            trial,
            rows.get(trial.iteration),
            changes[trial.number].diff if trial.number in changes else "",
            sizes[trial.iteration] == 1,
        )
        for trial in (state.trials if iteration is None else state.trials_of(iteration))
    ]


def trial_counts(trials: Sequence[TrialRow]) -> str:
    counts = Counter(each.trial.outcome for each in trials)
    outcomes = f"{counts['accepted']:,} accepted, {counts['dropped']:,} dropped"
    return f"{counted(len(trials), 'trial')}: {outcomes}" if trials else ""


def round_in_lines(trials: Sequence[TrialRow]) -> Iterator[str]:
    """Each trial that was not dropped, and the others by cause."""
    dropped: dict[str, list[str]] = {}
    for each in trials:
        if each.trial.cause:
            dropped.setdefault(each.outcome, []).append(str(each.trial.number))
        else:
            yield str(each)
    for outcome, numbers in dropped.items():
        yield f"{'Trials' if numbers[1:] else 'Trial'} {', '.join(numbers)}: {outcome}."


def probed_cases(state: RunState, trial: Trial) -> list[str]:
    """Its sample: the broken cases, the fixed ones, and then the rest."""
    probed = (case for n in trial.probes for case in state.evaluations[n].opened.cases or ())
    return [*dict.fromkeys([*trial.findings.broken, *trial.findings.fixed, *probed])]
