"""How far a judge agrees with people, and the rates of a census of logs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from llmobs_tui.engine.core.label import PassRate, share_of
from llmobs_tui.engine.core.stats import Z_95
from llmobs_tui.engine.core.tally import ErrorRates
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.review.rates import Rate, estimate, pass_rate
from llmobs_tui.engine.store.events import RunCreated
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

    def error_rates(self, created: RunCreated, logs: str) -> ErrorRates | None:
        """For other logs to go by. None unless both kinds of error could have shown."""
        if not (self.tpr and self.tnr):
            return None
        return ErrorRates(
            passes=self.tpr.n,
            false_fails=len(self.false_fails),
            failures=self.tnr.n,
            false_passes=len(self.false_passes),
            time=created.time,
            logs=logs,
            check=created.id,
            notes=created.config.get("domain_notes", []),
        )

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


def census_rates(view: RunView) -> tuple[Rate | None, dict[str, Rate]]:
    """The pass rate of a census of logs, and by key the share that would fail for each bucket.

    They take random labels, and the shares also that those failures are all in buckets.
    """
    state, census = view.state, view.census()
    if not state.is_census or census is None:
        return None, {}
    file, one_pass = OutputLabels(view).file, pass_of(state, state.censuses[-1])
    if one_pass is None or not isinstance(file, LogLabels):
        return None, {}
    scores = one_pass.scores()
    sample = file.sample({case: not state.objective.fails(s) for case, s in scores.items()})
    failing = {case for case, label in sample.labels.items() if label.label == "fail"}
    # Scores help only where labelled and unlabelled conversations got them alike.
    has_help = file.known.keys() <= scores.keys()
    suspected = {c: float(state.objective.fails(s)) for c, s in scores.items() if has_help}
    rate = pass_rate(sample, {c: 1 - s for c, s in suspected.items()})
    if not failing <= {case for bucket in census.buckets for case in bucket.members}:
        return rate, {}
    shares = {
        bucket.key: estimate(sample, failing.intersection(bucket.members).__contains__, suspected)
        for bucket in census.buckets
        if bucket.members
    }
    return rate, {key: share for key, share in shares.items() if share}


def bucket_shares(view: RunView) -> dict[str, Rate]:
    return census_rates(view)[1]
