"""Which trial of a stack did the harm: each changed case is bisected over the stack's commits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.core.score import Objective
from llmobs_tui.engine.core.trial import TracedEffect
from llmobs_tui.engine.evaluation.outages import finish_sample, run_sample
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.standing import Standing
from llmobs_tui.engine.store.evaluation import Evaluation
from llmobs_tui.engine.store.view import RunView

_TRACED_EACH_WAY = 20
# Harm is traced once it exceeds this share of the gains.
_HARM_WORTH_TRACING = 0.5
# Dropping trials costs another pass, so it has to add this share to the stack's net gain.
_WORTH_A_PASS = 0.3
_GAINS = Objective()


@dataclass(frozen=True)
class Midpoint:
    """The stack up to one of its trials, and the cases to run on that."""

    version: Version
    cases: list[str]


class HarmTrace:
    """Of an iteration's first stack, once that is scored. It reads the log and calls nothing."""

    def __init__(self, view: RunView, iteration: int, scoring: Evaluation) -> None:
        # The first is the one that it was scored under. A kept stack may be judged again later.
        state, revision = view.state, next(iter(scoring.by_revision))
        best = state.evaluation_of(state.best_before(iteration))
        self._state = state
        self._trials = [state.trial(number) for number in state.stacks[iteration][0].trials]
        self._before = Standing(best.version, state.objective, best.by_revision[revision][0])
        after = scoring.by_revision[revision][0]
        self._worst = self._before.worst(after)
        self._gains = self._before.gains(after, view.cases(), self._worst)
        self._fixed = [case for case, gain in self._gains.items() if _GAINS.improves(gain)]
        self._broken = [case for case, gain in self._gains.items() if _GAINS.improves(-gain)]
        self._samples = [
            sample(c, _TRACED_EACH_WAY, iteration) for c in (self._fixed, self._broken)
        ]

    @property
    def is_called_for(self) -> bool:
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
        return next((each for each in self._walk() if isinstance(each, Midpoint)), None)

    def effects(self) -> list[TracedEffect]:
        """Raises `LookupError` while a step is left."""
        effects = []
        for each in self._walk():
            if isinstance(each, Midpoint):
                raise LookupError("The trace is not finished.")
            effects.append(each)
        return effects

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
            yield Midpoint(version, cases)
            return
        so_far = self._before.gains(found.passes[0], cases, self._worst)
        changed = [case for case in cases if so_far[case] / self._gains[case] >= 0.5]
        yield from self._bisect(low, middle, changed)
        yield from self._bisect(middle, high, [case for case in cases if case not in changed])

    def _effect(self, trial: int, cases: list[str]) -> TracedEffect:
        fixed, broken = ([case for case in drawn if case in cases] for drawn in self._samples)
        parts = zip((fixed, broken), self._samples, (self._fixed, self._broken), strict=True)
        net = sum(self._total(own) * len(every) / len(drawn) for own, drawn, every in parts if own)
        return TracedEffect(trial=trial, fixed=fixed, broken=broken, net=net)

    def _total(self, cases: list[str]) -> float:
        return math.fsum(self._gains[case] for case in cases)


async def follow(run: Context, trace: HarmTrace) -> list[TracedEffect]:
    await finish_sample(run, "trace")
    while step := trace.next_step():
        await run_sample(run, step.version, step.cases, "trace")
    return trace.effects()
