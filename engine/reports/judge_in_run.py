"""What a run's or a census's labels say of its judge, and of each bucket's share of the traffic."""

from llmobs_tui.engine.core.label import percent, percent_interval
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.review.agreement import Confusion, Corrected, corrected_rate, more_needed
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView


def agreement_by_rubric(view: RunView) -> dict[int, Confusion]:
    """For each rubric that judged a labelled or reviewed validation output.

    An output that recurs counts once for each verdict that it got: an id is "CASE@DIGEST VERDICT".
    """
    state, labels = view.state, OutputLabels(view)
    if not state.created.judged or not labels.are_any:
        return {}
    truth: dict[str, bool] = {}
    said: dict[int, dict[str, bool]] = {}
    for evaluation in (each for each in state.evaluations.values() if each.opened.split == "val"):
        for rubric, passes in evaluation.by_rubric.items():
            for one_pass in passes:
                for case, label in labels.on(one_pass).items():
                    if (score := one_pass.score(case)) is not None:
                        verdict = "fail" if state.objective.fails(score) else "pass"
                        name = f"{labels.id_of(one_pass, case)} {verdict}"
                        truth[name] = label.label == "pass"
                        said.setdefault(rubric, {})[name] = verdict == "pass"
    return {rubric: Confusion.of(truth, said[rubric]) for rubric in sorted(said)}


def judge_beside_verdict(view: RunView) -> str:
    """Of the judge that decides: the one with the latest notes. Empty where no model scores."""
    state = view.state
    if not state.created.judged:
        return ""
    tables = agreement_by_rubric(view)
    if (table := tables.pop(state.rubric.number, None)) is not None:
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


def share_in_words(share: Corrected) -> str:
    return (
        f"{percent(share.rate)} of all conversations ({percent_interval(share.ci95)}), "
        f"by {counted(share.labels, 'random label')}"
    )
