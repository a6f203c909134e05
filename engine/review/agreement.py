"""How far a judge agrees with people, and rates that its verdicts sharpen without biasing them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from llmobs_tui.engine.core.label import PassRate, percent, percent_interval, share_of
from llmobs_tui.engine.core.stats import Z_95, wilson_interval
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView

WIDEST_USEFUL = 0.3  # of a rate's 95% interval, which is 15 points either way


@dataclass(frozen=True)
class Confusion:
    """The ids in each cell. A pass is the positive, and the first rater is taken to be right."""

    both_pass: list[str]
    false_fails: list[str]
    false_passes: list[str]
    both_fail: list[str]

    @classmethod
    def of(cls, truth: Mapping[str, bool], said: Mapping[str, bool]) -> "Confusion":
        """Over the ids that both have rated. True is a pass."""
        pairs = {case: (passes, said[case]) for case, passes in truth.items() if case in said}
        cells = ((True, True), (True, False), (False, True), (False, False))
        return cls(*([case for case, pair in pairs.items() if pair == cell] for cell in cells))

    @property
    def agreements(self) -> list[str]:
        return [*self.both_pass, *self.both_fail]

    @property
    def disagreements(self) -> list[str]:
        return [*self.false_passes, *self.false_fails]

    @property
    def n(self) -> int:
        return len(self.agreements) + len(self.disagreements)

    @property
    def tpr(self) -> PassRate | None:
        return share_of(len(self.both_pass), len(self.both_pass) + len(self.false_fails))

    @property
    def tnr(self) -> PassRate | None:
        return share_of(len(self.both_fail), len(self.both_fail) + len(self.false_passes))

    @property
    def kappa(self) -> float | None:
        """Cohen's. None where both always say one and the same, so that chance explains all."""
        first = len(self.both_pass) + len(self.false_fails)
        second = len(self.both_pass) + len(self.false_passes)
        by_chance = first * second + (self.n - first) * (self.n - second)
        if by_chance == self.n**2:
            return None
        return (self.n * len(self.agreements) - by_chance) / (self.n**2 - by_chance)


def more_needed(rate: PassRate | None) -> int:
    """How many more labels would make the interval useful, if the rate stays about as it is."""
    if rate and rate.ci95[1] - rate.ci95[0] <= WIDEST_USEFUL:
        return 0
    right, n = (rate.passed, rate.n) if rate else (0, 0)
    likely = (right + 1) / (n + 2)  # three right of three does not mean a perfect judge
    total = n + 1
    while _wilson_width(likely, total) > WIDEST_USEFUL:
        total += 1
    return total - n


def _wilson_width(rate: float, n: int) -> float:
    return 2 * Z_95 * math.sqrt(n * rate * (1 - rate) + Z_95**2 / 4) / (n + Z_95**2)


@dataclass(frozen=True)
class Corrected:
    rate: float
    ci95: tuple[float, float]
    weight: float  # of the judge: 0 is the labels alone
    labels: int

    def __str__(self) -> str:
        return (
            f"{percent(self.rate)} of all conversations ({percent_interval(self.ci95)}), "
            f"by {counted(self.labels, 'random label')}"
        )


def corrected_rate(
    labelled: Sequence[tuple[bool, float]], unlabelled: Sequence[float]
) -> Corrected | None:
    """The share that is true, by prediction-powered inference with a tuned weight (PPI++).

    `labelled` is a random sample of (truth, prediction), and `unlabelled` holds the predictions
    for other cases. A prediction is from 0 to 1, and may be as poor as it likes.
    """
    if not (n := len(labelled)):
        return None
    true = sum(truth for truth, _ in labelled)
    if not unlabelled or n == 1:
        return Corrected(true / n, wilson_interval(true, n), 0.0, n)
    # Half a case more in each cell, or a judge that has not yet been seen to err counts as perfect.
    rows = [
        (float(truth), said, float(count)) for (truth, said), count in Counter(labelled).items()
    ]
    rows += [(truth, said, 0.5) for truth in (0.0, 1.0) for said in (0.0, 1.0)]
    truths, predictions, weights = zip(*rows, strict=True)

    def covariance(one: Sequence[float], other: Sequence[float]) -> float:
        products = [a * b for a, b in zip(one, other, strict=True)]
        return fmean(products, weights) - fmean(one, weights) * fmean(other, weights)

    shared = covariance(truths, predictions)
    noise = covariance(predictions, predictions) * (1 + n / len(unlabelled))
    weight = min(max(shared / noise, 0.0), 1.0)
    shift = fmean(unlabelled) - fmean([said for _, said in labelled])
    rate = min(max(true / n + weight * shift, 0.0), 1.0)
    variance_left = 1 - (2 * weight * shared - weight**2 * noise) / covariance(truths, truths)
    # The paper's normal interval is too narrow for few labels or a rate near an end. This is
    # Agresti and Coull's, for as many labels as would give that variance, less one for the weight.
    effective_n = (n - 1) / variance_left
    centre = (rate * effective_n + Z_95**2 / 2) / (effective_n + Z_95**2)
    margin = Z_95 * math.sqrt(centre * (1 - centre) / (effective_n + Z_95**2))
    return Corrected(rate, (max(centre - margin, 0.0), min(centre + margin, 1.0)), weight, n)


def agreement_by_revision(view: RunView) -> dict[int, Confusion]:
    """For each revision that judged a labelled validation output.

    An output that recurs counts once for each verdict that it got: an id is "CASE@DIGEST VERDICT".
    """
    state, labels = view.state, OutputLabels(view)
    if not state.created.judged or not labels.are_any:
        return {}
    truth: dict[str, bool] = {}
    said: dict[int, dict[str, bool]] = {}
    for evaluation in (each for each in state.evaluations.values() if each.opened.split == "val"):
        for revision, passes in evaluation.by_revision.items():
            for one_pass in passes:
                for case, label in labels.on(one_pass).items():
                    if (score := one_pass.score(case)) is not None:
                        verdict = "fail" if state.objective.fails(score) else "pass"
                        name = f"{labels.id_of(one_pass, case)} {verdict}"
                        truth[name] = label.label == "pass"
                        said.setdefault(revision, {})[name] = verdict == "pass"
    return {revision: Confusion.of(truth, said[revision]) for revision in sorted(said)}


def judge_beside_verdict(view: RunView) -> str:
    """Of the judge that decides: the one with the latest notes. Empty where no model scores."""
    state = view.state
    if not state.created.judged:
        return ""
    tables = agreement_by_revision(view)
    if (table := tables.pop(state.scoring_revision.number, None)) is not None:
        words = f"The judge agrees with {_agreement(table)}."
        if more_needed(table.tpr) or more_needed(table.tnr):
            words += " That is too few to tell how good it is."
    elif tables:
        words = "No output that the judge scored with its latest notes has a label."
    else:
        return "The judge is unchecked: no output that it scored has a label."
    earlier = (f" With earlier notes it agreed with {_agreement(t)}." for t in tables.values())
    return words + "".join(earlier)


def _agreement(table: Confusion) -> str:
    parts = [
        f"{rate.passed:,} of {rate.n:,} {noun}"
        for rate, noun in ((table.tpr, "passes"), (table.tnr, "failures"))
        if rate
    ]
    if table.tpr and table.tnr and table.kappa is not None:
        parts.append(f"kappa {table.kappa:.2f}")
    return f"{len(table.agreements):,} of {counted(table.n, 'label')} ({', '.join(parts)})"


def bucket_shares(view: RunView) -> dict[str, Corrected]:
    """By key, the share of all conversations that a person would fail and put in that bucket.

    Empty unless this is a census of logs with random labels, whose failures are all in buckets.
    """
    state, census = view.state, view.census()
    if not state.is_census or census is None:
        return {}
    if (one_pass := pass_of(state, state.censuses[-1])) is None:
        return {}
    labels = OutputLabels(view).on(one_pass)
    drawn = {case: label.label == "fail" for case, label in labels.items() if label.random}
    bucket_of = {case: bucket.key for bucket in census.buckets for case in bucket.members}
    if any(fails and case not in bucket_of for case, fails in drawn.items()):
        return {}
    scores = one_pass.scores()

    def suspected(case: str) -> float:
        return float(state.objective.fails(scores[case])) if case in scores else 0.5

    # Scores help only where labelled and unlabelled conversations got them alike.
    has_help = drawn.keys() <= scores.keys() and len(scores) == len(view.cases())
    others = [suspected(case) for case in view.cases() if has_help and case not in drawn]
    shares = {
        bucket.key: corrected_rate(
            [(fails and bucket_of[c] == bucket.key, suspected(c)) for c, fails in drawn.items()],
            others,
        )
        for bucket in census.buckets
        if bucket.members
    }
    return {key: share for key, share in shares.items() if share}
