"""What a trial will fix and break, going by its probes so far and by the run's earlier trials.

It reads no log and makes no call. The numbers were chosen in simulation.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

from llmobs_tui.engine.core.trial import Forecast, ProbeCounts

LEAST_BATCH = 8  # of cases at risk

# The shares of its cases at risk that a trial may break, and how often each is taken to occur
# before the run has trials to go by. That guess counts as much as two of them.
_SHARES = (0.0001, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64)
_GUESS, _TRIALS_IN_GUESS = (4, 1, 1, 1, 1, 1, 0.7, 0.5, 0.2), 2
_LEARNING_STEPS = 5
_BAD_SHARE = 0.08
# Each pair is for a run in which 15% of trials or fewer are that bad, and one with 30% or more.
_CALM, _WARY = 0.15, 0.3
_WEIGHT_OF_GAIN = 1.4, 0.8  # a change also fixes cases unseen, but a seeming gain may be luck
_TOLERANCE = 0.2, 0.05  # of a wrong decision, against what the calls to avoid it would earn
_CALLS_BESIDE_PROBES = 30  # what a trial's proposal and its part in a pass are taken to cost
_CALLS_TO_LEARN_MORE = 32  # at least; a longer probe has to double

Chances = Sequence[float]  # one for each of the shares


def forecast(tally: ProbeCounts, earlier: Sequence[Forecast]) -> Forecast:
    """It is clear once a wrong decision would cost less than further calls earn in other trials."""
    prior = _learned(tuple((each.tally.lost, each.tally.others) for each in earlier))
    bad = sum(chance for chance, share in zip(prior, _SHARES, strict=True) if share >= _BAD_SHARE)
    caution = min(1.0, max(0.0, (bad - _CALM) / (_WARY - _CALM)))
    unseen = tally.at_risk - tally.others if tally.others else 0
    weight = _between(*_WEIGHT_OF_GAIN, caution) if unseen else 1.0
    gain = weight * tally.gain

    chances = _updated(prior, _likelihoods(tally.lost, tally.others))
    harms = [tally.lost + share * unseen for share in _SHARES]
    harm = _mean(harms, chances)
    regret = _mean([max(0.0, h - gain if gain > harm else gain - h) for h in harms], chances)

    earned = max(0.0, gain) + sum(max(0.0, each.net) for each in earlier)
    tallies = (tally, *(each.tally for each in earlier))
    worth_of_a_call = earned / sum(t.failures + t.others + _CALLS_BESIDE_PROBES for t in tallies)
    further = worth_of_a_call * max(tally.others, _CALLS_TO_LEARN_MORE)
    has_looked = tally.others >= min(LEAST_BATCH, tally.at_risk)
    is_clear = has_looked and regret <= _between(*_TOLERANCE, caution) * further
    return Forecast(tally=tally, weight=weight, harm=harm, is_clear=is_clear)


def _between(calm: float, wary: float, caution: float) -> float:
    return calm * math.pow(wary / calm, caution)


@lru_cache(maxsize=1)  # a probe asks after each batch
def _learned(samples: tuple[tuple[float, int], ...]) -> Chances:
    """How often each share occurs among these trials, by expectation maximization."""
    guess = prior = _normalized(_GUESS)
    likelihoods = [_likelihoods(lost, others) for lost, others in samples if others]
    for _ in range(_LEARNING_STEPS):
        trials = [guess] * _TRIALS_IN_GUESS + [_updated(prior, each) for each in likelihoods]
        prior = _normalized([sum(each) for each in zip(*trials, strict=True)])
    return prior


def _likelihoods(lost: float, others: int) -> list[float]:
    lost = min(lost, others)
    logs = [lost * math.log(share) + (others - lost) * math.log1p(-share) for share in _SHARES]
    most = max(logs)
    return [math.exp(each - most) for each in logs]


def _updated(prior: Chances, likelihoods: Sequence[float]) -> Chances:
    return _normalized([one * other for one, other in zip(prior, likelihoods, strict=True)])


def _normalized(weights: Sequence[float]) -> Chances:
    total = sum(weights)
    return [each / total for each in weights]


def _mean(values: Sequence[float], chances: Chances) -> float:
    return sum(value * chance for value, chance in zip(values, chances, strict=True))
