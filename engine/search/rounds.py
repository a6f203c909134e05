"""One iteration: trials are probed and stacked, one pass scores the stack, and harm is traced.

Each part is skipped if the log already has it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.core.results import IterationRow, Version
from llmobs_tui.engine.core.trial import DropCause, TracedEffect, Trial
from llmobs_tui.engine.core.wording import describe_round, describe_trial
from llmobs_tui.engine.evaluation.comparison import compare, mean_delta
from llmobs_tui.engine.evaluation.evaluate import (
    evaluate,
    has_same_outputs,
    resume_sample,
    retry_unscored,
    snapshot_judge_notes,
    under_current_revision,
)
from llmobs_tui.engine.models.meter import BudgetReached
from llmobs_tui.engine.search.budget import (
    can_afford,
    reserve_budget,
)
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.decision import (
    candidate_row,
    no_change_row,
)
from llmobs_tui.engine.search.probing import (
    GAINS,
    CaseScores,
    evaluate_sample,
)
from llmobs_tui.engine.search.trials import continue_trials, describe_unusable
from llmobs_tui.engine.store.evaluation import Evaluation
from llmobs_tui.engine.store.events import (
    HarmTraced,
    IterationDecided,
    TrialsStacked,
)
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_UNSCORED = "The budget ran out before its stack was scored."

_TRACED_EACH_WAY = 20
# Harm is traced once it exceeds this share of the gains.
_HARM_WORTH_TRACING = 0.5
# Dropping trials costs another pass, so it has to add this share to the stack's net gain.
_WORTH_A_PASS = 0.3

# The stack up to one of its trials, and the cases to run on that.
Midpoint = tuple[Version, list[str]]


async def continue_round(run: Context) -> None:
    """A step of its trials, or else the iteration's end."""
    state = run.state
    if state.iteration not in state.stacks and await continue_trials(run):
        return
    reserve_budget(run)
    row, trials = await _decide(run), state.trials_of(state.iteration)
    if len(trials) > 1:
        row = row.replace(reasoning=f"{row.reasoning} {describe_round(trials)}")
    run.journal.record(IterationDecided(row=row))


async def _decide(run: Context) -> IterationRow:
    state = run.state
    trials = state.trials_of(state.iteration)
    if state.iteration not in state.stacks:
        if not (accepted := [each.number for each in trials if each.outcome == "accepted"]):
            return _nothing_stacked(run, trials)
        _stack(run, _as_proposed(state, accepted))
    if len(state.stacks[state.iteration]) == 1 and (earlier := _scored_before(state)):
        return no_change_row(run, f"It repeats the change of iteration {earlier}.", was_tried=False)
    try:
        return await _score_stacks(run)
    except AppUnusable as failure:
        return no_change_row(run, describe_unusable(failure), was_tried=False)
    except BudgetReached:
        # The row carries the best's score forward, so that has to be whole.
        await under_current_revision(run, state.best_row)
        return no_change_row(run, _UNSCORED, was_tried=True)


def _nothing_stacked(run: Context, trials: Sequence[Trial]) -> IterationRow:
    if trials and all(each.error for each in trials):
        return no_change_row(run, trials[-1].error or "", was_tried=False)
    if len(trials) != 1:
        return no_change_row(run, "No trial passed its probes.", was_tried=True)
    state, why = run.state, describe_trial(trials[0])
    probes = [state.evaluations[number] for number in trials[0].probes]
    if probes and all(has_same_outputs(run, each, state.best_evaluation) for each in probes):
        why += " Every output was the same."
    return no_change_row(run, why, was_tried=True)


def _scored_before(state: RunState) -> int | None:
    """The iteration that scored this one's very change on the same best version."""
    diff = state.stacks[state.iteration][0].diff
    scored = (row for row in state.rows[state.best_row.iteration + 1 :] if row.evaluation)
    return next((r.iteration for r in scored if state.changes[r.iteration].diff == diff), None)


async def _score(run: Context, version: Version) -> IterationRow:
    """The row that the iteration would get with this stack."""
    cases = run.journal.view.cases().values()
    evaluation = await evaluate(run, version, cases)
    # What was not measured counts against a bound, and a passing outage must not veto the stack.
    if any(each.is_bounded for each in run.config.metrics):
        await retry_unscored(run, [evaluation], cases, "trying errors again")
    return candidate_row(run, evaluation)


async def _score_stacks(run: Context) -> IterationRow:
    """The whole stack; then, if harm is traced, what is left of it. The better one is decided."""
    state, cases = run.state, len(run.journal.view.cases())
    stacks = state.stacks[state.iteration]
    if state.find_evaluation(stacks[0].version) is None:
        if not can_afford(run, cases, with_margin=False):
            return no_change_row(run, _UNSCORED, was_tried=True)
        if can_afford(run, 2 * cases):
            snapshot_judge_notes(run)
        await under_current_revision(run, state.best_row)
    if len(stacks) == 1:
        scoring = await evaluate(run, stacks[0].version, run.journal.view.cases().values())
        with suppress(BudgetReached):
            await _drop_harmful(run, scoring)
    if len(stacks) == 2 and not await _rest_is_better(run):
        _stack(run, _as_proposed(state, stacks[0].trials))
    return await _score(run, stacks[-1].version)


async def _drop_harmful(run: Context, scoring: Evaluation) -> None:
    state, view = run.state, run.journal.view
    stack = state.stacks[state.iteration][0]
    trace = HarmTrace(view, state.iteration, scoring)
    if state.iteration not in state.traces:
        if not trace.is_needed:
            return
        if not (trace.has_begun or can_afford(run, trace.most_outputs + len(view.cases()))):
            return
        await resume_sample(run, "trace", "tracing")
        while step := trace.next_step():
            await evaluate_sample(run, *step, "trace", "tracing")
        run.journal.record(HarmTraced(iteration=state.iteration, effects=trace.effects()))
    effects = state.traces[state.iteration].effects
    harmful = {each.trial for each in effects if each.net < 0}
    rest, dropped = _without(run, stack.trials, harmful)
    if rest and trace.is_worth_dropping([each for each in effects if each.trial in dropped]):
        _stack(run, rest, dropped)


def _without(
    run: Context, trials: Sequence[int], harmful: set[int]
) -> tuple[dict[int, str], dict[int, DropCause]]:
    """The commits of the trials that stay, and why each other one goes."""
    state, tip = run.state, run.state.best.sha
    rest: dict[int, str] = {}
    dropped: dict[int, DropCause] = {}
    for number, sha in _as_proposed(state, trials).items():
        if number in harmful:
            dropped[number] = "traced"
        elif not dropped:
            rest[number] = tip = sha
        elif "conflict" not in dropped.values() and (moved := run.versions.replay(sha, tip)):
            rest[number] = tip = moved
        else:
            dropped[number] = "conflict"
    return rest, dropped


async def _rest_is_better(run: Context) -> bool:
    whole, rest = run.state.stacks[run.state.iteration]
    try:
        return await _rank(run, rest.version) >= await _rank(run, whole.version)
    except (AppUnusable, BudgetReached):
        return False


async def _rank(run: Context, version: Version) -> tuple[bool, float]:
    """Whether it would be kept, and its gain with each new error as the worst score."""
    state, row = run.state, await _score(run, version)
    best, cases = state.best_evaluation.passes, run.journal.view.cases().values()
    pairs = compare(best, state.passes_of(row) or best, cases, state.objective).worst_case
    return row.decision == "kept", state.objective.gain(mean_delta(pairs))


def _as_proposed(state: RunState, trials: Sequence[int]) -> dict[int, str]:
    return {number: state.trial_changes[number].sha for number in trials}


def _stack(
    run: Context, commits: Mapping[int, str], dropped: Mapping[int, DropCause] | None = None
) -> None:
    shas = list(commits.values())
    run.journal.record(
        TrialsStacked(
            iteration=run.state.iteration,
            trials=list(commits),
            shas=shas,
            dropped=dict(dropped or {}),
            diff=run.versions.diff(run.state.best.sha, shas[-1]),
        )
    )


class HarmTrace:
    """Finds which trial changed each case of a sample, by bisecting a scored stack's commits.

    It only reads the log: `next_step` says what has to be run.
    """

    def __init__(self, view: RunView, iteration: int, scoring: Evaluation) -> None:
        # A kept stack may be judged again later, so take the revision that it was decided under.
        state, revision = view.state, next(iter(scoring.by_revision))
        best = state.evaluation_of(state.best_before(iteration))
        self._state = state
        self._trials = [state.trial(number) for number in state.stacks[iteration][0].trials]
        self._before = CaseScores(best.version, state.objective, best.by_revision[revision][0])
        after = scoring.by_revision[revision][0]
        self._worst = self._before.worst(after)
        self._gains = self._before.gains(after, view.cases(), self._worst)
        self._fixed = [case for case, gain in self._gains.items() if GAINS.improves(gain)]
        self._broken = [case for case, gain in self._gains.items() if GAINS.improves(-gain)]
        self._samples = [
            sample(c, _TRACED_EACH_WAY, iteration) for c in (self._fixed, self._broken)
        ]

    @property
    def is_needed(self) -> bool:
        harm = -self._total(self._broken)
        return len(self._trials) > 1 and harm > _HARM_WORTH_TRACING * self._total(self._fixed)

    @property
    def has_begun(self) -> bool:
        versions = map(self._state.version_of, self._trials)
        return any(self._state.find_evaluation(each, purpose="trace") for each in versions)

    @property
    def most_outputs(self) -> int:
        return sum(map(len, self._samples)) * math.ceil(math.log2(len(self._trials)))

    def next_step(self) -> Midpoint | None:
        return next((each for each in self._walk() if isinstance(each, tuple)), None)

    def effects(self) -> list[TracedEffect]:
        """Raises `LookupError` while a step is left."""
        if self.next_step():
            raise LookupError("The trace is not finished.")
        return [each for each in self._walk() if isinstance(each, TracedEffect)]

    def is_worth_dropping(self, effects: Sequence[TracedEffect]) -> bool:
        relief = -math.fsum(each.net for each in effects)
        return relief > max(0.0, _WORTH_A_PASS * math.fsum(self._gains.values()))

    def _walk(self) -> Iterator[Midpoint | TracedEffect]:
        return self._bisect(0, len(self._trials), [case for each in self._samples for case in each])

    def _bisect(self, low: int, high: int, cases: list[str]) -> Iterator[Midpoint | TracedEffect]:
        """These cases are as before with `low` trials, and have changed with `high`."""
        if not cases:
            return
        if high - low == 1:
            yield self._effect(self._trials[low].number, cases)
            return
        middle = (low + high) // 2
        version = self._state.version_of(self._trials[middle - 1])
        found = self._state.find_evaluation(version, purpose="trace")
        if found is None or not all(map(found.passes[0].is_finished, cases)):
            yield version, cases
            return
        so_far = self._before.gains(found.passes[0], cases, self._worst)
        changed = [case for case in cases if so_far.get(case, 0) / self._gains[case] >= 0.5]
        yield from self._bisect(low, middle, changed)
        yield from self._bisect(middle, high, [case for case in cases if case not in changed])

    def _effect(self, trial: int, cases: list[str]) -> TracedEffect:
        fixed, broken = ([case for case in drawn if case in cases] for drawn in self._samples)
        parts = zip((fixed, broken), self._samples, (self._fixed, self._broken), strict=True)
        net = sum(self._total(own) * len(every) / len(drawn) for own, drawn, every in parts if own)
        return TracedEffect(trial=trial, fixed=fixed, broken=broken, net=net)

    def _total(self, cases: list[str]) -> float:
        return math.fsum(self._gains[case] for case in cases)
