"""How each validation case stands: the best version's results, updated by a round's probes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice

from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.core.score import Objective
from llmobs_tui.engine.core.trial import Trial
from llmobs_tui.engine.evaluation.comparison import worst_score
from llmobs_tui.engine.store.evaluation import Evaluation, Pass
from llmobs_tui.engine.store.state import RunState


class Standing:
    """It mixes the results of several versions, so it has no score of its own."""

    def __init__(
        self, version: Version, objective: Objective, best: Pass, since: Iterable[Evaluation] = ()
    ) -> None:
        """`since` are samples of the stack, oldest version first."""
        self.version = version  # that the next change starts from
        self.objective = objective
        self.best = best
        self._scores = dict(_results(best, best.scored, best.errors))
        self._newest: dict[str, Pass] = {}
        self._stale: set[str] = set()
        for evaluation in since:
            one = evaluation.passes[0]
            results = _results(one, one.scored, one.errors)
            if not self._newest:
                self._stale = set(self._scores)
            self._scores |= results
            self._newest |= dict.fromkeys(results, one)
            if evaluation.version.number == version.number:
                self._stale.difference_update(results)

    def stale(self, cases: Iterable[str]) -> list[str]:
        """Those that a trial of the stack may have changed unseen."""
        return [case for case in cases if case in self._stale]

    def pass_of(self, case: str) -> Pass:
        return self._newest.get(case, self.best)

    def score(self, case: str) -> float | None:
        return self._scores.get(case)

    def failing(self) -> set[str]:
        """A crash is there to be fixed too."""
        unscored = (case for case, score in self._scores.items() if score is None)
        crashing = {case for case in unscored if case in self.pass_of(case).app_errors}
        return crashing | self._whose_score(self.objective.fails)

    def passing(self) -> set[str]:
        return self._whose_score(lambda score: not self.objective.fails(score))

    def at_risk(self) -> set[str]:
        """The cases that could get worse. With graded scores, some of them fail."""
        worst = self.worst()
        return self._whose_score(lambda score: self.objective.improves(score - worst))

    def worst(self, *others: Pass) -> float:
        further = (_results(each, each.scored, each.errors).values() for each in others)
        seen = set(self._scores.values()).union(*further)
        return worst_score({score for score in seen if score is not None}, self.objective)

    def _whose_score(self, holds: Callable[[float], bool]) -> set[str]:
        fitting = {s for s in set(self._scores.values()) if s is not None and holds(s)}
        return {case for case, score in self._scores.items() if score in fitting}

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
        last_pass = best.by_revision[before.scoring_revision][-1]
    stack = [trial for trial in trials if _passed_its_probes(trial)]
    if not stack:
        return Standing(best.version, state.objective, last_pass)
    versions = {trial.version for trial in stack}
    until = before.evaluations_seen if before else None
    since = [
        each
        for each in islice(state.evaluations.values(), stack[0].probes[0], until)
        if each.version.number in versions and each.opened.purpose in ("probe", "recheck")
    ]
    # A version's recheck may come after the probes of the next, which still know better.
    since.sort(key=lambda each: each.version.number)
    return Standing(state.version_of(stack[-1]), state.objective, last_pass, since)


@lru_cache(maxsize=128)
def _results(one: Pass, scored: int, errors: int) -> Mapping[str, float | None]:
    """Each trial reads a round's passes many times. The counts tell when one has changed."""
    return {**one.scores(), **dict.fromkeys([*one.app_errors, *one.scoring_errors])}


def probe_results(state: RunState, trial: Trial) -> Iterator[tuple[list[str], Pass]]:
    for number in trial.probes:
        probe = state.evaluations[number]
        yield probe.opened.cases or [], probe.passes[0]


def _passed_its_probes(trial: Trial) -> bool:
    return trial.outcome != "open" and trial.findings.cause is None


def _or(score: float | None, worst: float) -> float:
    return worst if score is None else score
