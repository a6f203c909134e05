"""How each validation case stands: the best version's results, updated by a round's probes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from llmobs_tui.engine.domain.results import Version
from llmobs_tui.engine.domain.score import Objective
from llmobs_tui.engine.domain.trial import Trial
from llmobs_tui.engine.search.comparison import worst_score
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.state import RunState


@dataclass(frozen=True)
class Standing:
    """It mixes the results of several versions, so it has no score of its own."""

    version: Version  # that the next change starts from
    objective: Objective
    best: Pass
    probed: dict[str, Pass] = field(default_factory=dict)  # the newest result since, by case
    current: set[str] | None = None  # the cases that `version` itself was run on; None: all

    def stale(self, cases: Iterable[str]) -> list[str]:
        """Those that a trial of the stack may have changed unseen."""
        return [case for case in cases if self.current is not None and case not in self.current]

    def pass_of(self, case: str) -> Pass:
        return self.probed.get(case, self.best)

    def score(self, case: str) -> float | None:
        return self.pass_of(case).score(case)

    def scores(self) -> dict[str, float]:
        newest = self.best.scores() | {case: self.score(case) for case in self.probed}
        return {case: score for case, score in newest.items() if score is not None}

    def failing(self) -> set[str]:
        """A crash is there to be mended too."""
        suspects = (*self.best.app_errors, *self.probed)
        crashing = {case for case in suspects if case in self.pass_of(case).app_errors}
        return crashing | {c for c, score in self.scores().items() if self.objective.fails(score)}

    def passing(self) -> set[str]:
        return {case for case, score in self.scores().items() if not self.objective.fails(score)}

    def at_risk(self) -> set[str]:
        """The cases that could get worse. With graded scores, some of them fail."""
        worst = self.worst()
        return {c for c, score in self.scores().items() if self.objective.improves(score - worst)}

    def worst(self, *others: Pass) -> float:
        seen = {score for each in others for score in each.scores().values()}
        return worst_score(seen.union(self.scores().values()), self.objective)

    def gains(self, after: Pass, cases: Iterable[str], worst: float) -> dict[str, float]:
        """By case, where more is better. An error counts as `worst`."""
        return {
            case: self.objective.gain(_or(after.score(case), worst) - _or(self.score(case), worst))
            for case in cases
            # A judge's error says nothing of what the app did before.
            if case not in self.pass_of(case).scoring_errors
        }


def standing(state: RunState, before: Trial | None = None) -> Standing:
    """As things are now, or as they were when a trial began."""
    if before is None:
        best, trials = state.best_evaluation, state.trials_of(len(state.rows))
        last_pass = best.passes[-1]
    else:
        best = state.evaluation_of(state.best_before(before.iteration))
        trials = [each for each in state.trials_of(before.iteration) if each.number < before.number]
        last_pass = best.by_rubric[before.rubric][-1]
    stack = [state.version_of(trial) for trial in trials if _passed_its_probes(trial)]
    seen = before.evaluations_seen if before else None
    probed: dict[str, Pass] = {}
    of_tip: set[str] = set()
    for each in islice(state.evaluations.values(), seen if stack else 0):
        if each.opened.purpose in ("probe", "recheck") and each.version in stack:
            cases = list(filter(each.passes[0].is_finished, each.opened.cases or ()))
            probed |= dict.fromkeys(cases, each.passes[0])
            of_tip.update(cases if each.version == stack[-1] else ())
    if not stack:
        return Standing(best.version, state.objective, last_pass)
    return Standing(stack[-1], state.objective, last_pass, probed, of_tip)


def probe_results(state: RunState, trial: Trial) -> Iterator[tuple[list[str], Pass]]:
    for number in trial.probes:
        probe = state.evaluations[number]
        yield probe.opened.cases or [], probe.passes[0]


def _passed_its_probes(trial: Trial) -> bool:
    return trial.outcome != "open" and trial.findings.cause is None


def _or(score: float | None, worst: float) -> float:
    return worst if score is None else score
