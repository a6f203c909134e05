"""A run's summary as a Document, and the parts of it that other jobs' summaries share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from llmobs_tui.engine.core.buckets import Census, Description, comparable
from llmobs_tui.engine.core.results import FinalResult
from llmobs_tui.engine.core.wording import (
    describe_verdict,
    format_number,
    signed_difference,
    signed_interval,
)
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.census import BucketRow, bucket_rows, largest_buckets
from llmobs_tui.engine.reports.fidelity import fidelity_blocks
from llmobs_tui.engine.reports.iterations import (
    SAMPLES,
    Iteration,
    MetricChange,
    TrialRow,
    has_winner,
    held_out_metrics,
    held_out_scores,
    iterations_of,
    judge_agreement,
    metrics_of,
    probed_cases,
    round_in_lines,
    trial_counts,
    trial_rows,
    trial_scores,
    worst_in,
)
from llmobs_tui.engine.reports.wording import (
    FROM_PROPOSER,
    iteration_name,
    remarks_of,
    spending_of,
    warnings_of,
)
from llmobs_tui.engine.review.agreement import bucket_shares
from llmobs_tui.engine.store.census import CensusRound
from llmobs_tui.engine.store.evaluation import Pass, case_mean
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView

_VERDICTS: dict[str, tuple[str, doc.Tone]] = {
    "improved": ("Improved", "good"),
    "inconclusive": ("Inconclusive", "warning"),
    "no_gain": ("No gain", "bad"),
}
_LABEL = "Held-out verdict"
_TITLE_CHARS = 120


def run_summary(view: RunView, apply_hint: str = "") -> doc.Document:
    """`apply_hint` says how to take a winner that is not on the run's branch."""
    state, final = view.state, view.state.final
    iterations = [_with_cases(view, each) for each in iterations_of(state)]
    spent = "; ".join(f"{role} {spent}" for role, spent in spending_of(state))
    hint = apply_hint or f"The change is on {state.created.branch}. Take it with: llmobs-tui apply"
    lines = [
        largest_buckets(view),
        spent and f"Spent: {spent}",
        f"Run: {view.path}",
        f"Ended by: {final.stop_reason}" if final else "",
    ]
    return doc.Document(
        [
            *fidelity_blocks(view),
            _validation(iterations),
            doc.Only(
                doc.REPORTS, lambda: [failures_section(view), _what_was_tried(view, iterations)]
            ),
            doc.in_terminal(*_rounds_in_brief(view, iterations), *map(doc.Paragraph, lines)),
            *_verdict(view),
            doc.in_terminal(doc.Paragraph(hint if has_winner(state) else "")),
        ]
    )


# The verdict


def no_verdict(view: RunView, why: str, *blocks: doc.Block) -> doc.Verdict:
    """What the report of a folder with no held-out result leads with."""
    return doc.Verdict("No verdict", why, "", [*_caveats(view), *blocks], label=_LABEL)


def _caveats(view: RunView) -> list[doc.Block]:
    return [
        doc.Paragraph(judge_agreement(view), "quiet"),
        _remarks(view),
        doc.warnings(warnings_of(view.state)),
    ]


def _remarks(view: RunView) -> doc.Callout:
    return doc.Callout(FROM_PROPOSER, remarks_of(view.state), "note")


def _verdict(view: RunView) -> list[doc.Block]:
    final, lacks = view.state.final, doc.Callout("What this report lacks", [*_lacks(view)], "")
    if final is None:
        verdict = no_verdict(view, _why_no_verdict(view), lacks)
        return [doc.in_reports(verdict), doc.in_terminal(_remarks(view))]
    headline, tone = _VERDICTS.get(final.verdict or "", ("No verdict", ""))
    sentence = describe_verdict(final).removeprefix(f"{headline}. ")
    if final.verdict is None and final.held_out:
        sentence += " The test figures here are as its files state them."
    blocks = [*_held_out(view, final), *_caveats(view), lacks]
    return [doc.Verdict(headline, sentence, tone, blocks, label=_LABEL, difference=final.held_out)]


def _why_no_verdict(view: RunView) -> str:
    state = view.state
    if state.status == "completed":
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
    elif state.final is None:
        yield "The verdict. Held-out cases stay sealed until the run ends."
        if not state.rows:
            yield "A baseline score."
        elif state.iteration > state.rows[-1].iteration:
            yield f"The result of iteration {state.iteration}, which was begun."
        if not state.censuses:
            yield "A census of the failures."


def _held_out(view: RunView, final: FinalResult) -> list[doc.Block]:
    figures: dict[str, doc.Text] = {}
    if test := final.held_out:
        figures = {
            "Baseline → changed": " → ".join(map(format_number, (test.baseline, test.best))),
            "95% interval": signed_interval(test),
            "Held-out cases": f"{test.n:,}",
        }
    if not (scores := held_out_scores(view.state)):
        return [doc.in_reports(doc.Facts([*figures.items()]))]
    before, after = (each.passes for each in scores)
    cases = partial(doc.Cases, view, versions={"Baseline": before, "Changed": after}, split="test")

    def compared() -> list[str]:
        ids = view.cases("test")
        return [
            case for case in ids if None not in (case_mean(before, case), case_mean(after, case))
        ]

    if test:
        figures["Held-out cases"] = doc.count_of(cases("Held-out cases", compared, total=test.n))
    fixed = cases("Held-out cases fixed", final.held_out_fixed)
    broken = cases("Held-out cases broken", final.held_out_broken)
    figures |= {"Fixed": doc.count_of(fixed), "Broke": doc.count_of(broken)}
    metrics = held_out_metrics(final)
    changed = doc.Fold("The held-out cases that changed", _in_markdown(Broke=broken, Fixed=fixed))
    return [
        doc.in_reports(
            doc.Facts([*figures.items()]), _metrics("Held-out cases", metrics, like=fixed)
        ),
        doc.in_terminal(_means("Held-out means", metrics)),
        doc.Only(["markdown"], [changed]),
    ]


def _metrics(name: str, changes: Sequence[MetricChange], like: doc.Cases) -> doc.Facts:
    """Each mean opens its worst cases, from the same versions and split as `like`."""
    view, after = like.view, [*like.versions.values()][-1]
    metrics = {each.name: each for each in metrics_of(view.state)}

    def worst(metric: str) -> list[str]:
        cases = view.cases(like.split)
        return worst_in(view, metrics[metric], after, cases) if metric in metrics else []

    pairs = []
    for each in changes:
        title, find = f"{name}: worst first in {each.name}", partial(worst, each.name)
        cases = replace(like, title=title, find=find, is_minor=True)
        tone: doc.Tone = "good" if each.bound and each.bound.holds else "bad"
        value = [doc.Span(each.values, cases=cases), doc.Span(each.bound_status, "small", tone)]
        pairs.append((f"{each.name}, mean", value))
    return doc.Facts(pairs)


def _means(label: str, changes: Sequence[MetricChange]) -> doc.Paragraph:
    return doc.Paragraph(f"{label}: {'; '.join(map(str, changes))}" if changes else "")


def _in_markdown(**lists: doc.Cases) -> list[doc.Block]:
    """Markdown has no links to cases, so it lists those that matter most."""
    return [
        doc.Only(["markdown"], _listed(f"{label}: {cases.count:,}", cases))
        for label, cases in lists.items()
    ]


def _listed(heading: str, cases: doc.Cases) -> list[doc.Block]:
    return [doc.Paragraph(doc.Span(heading, "strong")), doc.CaseList(cases)] if cases.ids else []


# Iterations and trials


@dataclass(frozen=True)
class _IterationCases:
    iteration: Iteration
    scored: doc.Cases
    unscored: doc.Cases
    fixed: doc.Cases
    broken: doc.Cases


def _with_cases(view: RunView, iteration: Iteration) -> _IterationCases:
    row, name, scores = iteration.row, f"Iteration {iteration.number}", iteration.scores
    before, passes = (scores.before, scores.passes) if scores else ([], [])
    last, both = {"Last pass": passes[-1:]}, {"Before": before, "After": passes}
    errors = [*passes[-1].app_errors, *passes[-1].scoring_errors] if passes else []

    def worst_first() -> list[str]:
        found = passes[-1].scores() if passes else {}
        return sorted(found, key=lambda case: view.state.objective.gain(found[case]))

    scored = f"{name}: scored cases, worst first"
    return _IterationCases(
        iteration,
        doc.Cases(view, scored, worst_first, last, total=row.scored or None),
        doc.Cases(view, f"{name}: unscored cases", errors, last, total=row.errors or None),
        doc.Cases(view, f"{name}: cases fixed", row.fixed, both),
        doc.Cases(view, f"{name}: cases broken", row.broken, both),
    )


def _validation(with_cases: list[_IterationCases]) -> doc.Block:
    iterations = [each.iteration for each in with_cases]
    headings = ["#", "Decision", "Score", "Difference, 95% interval", "Fixed", "Broke", "Scored"]
    if any(each.unscored.count for each in with_cases):
        headings.append("Unscored")
    rows = [_validation_row(index, each)[: len(headings)] for index, each in enumerate(with_cases)]
    chart = [
        doc.ChartPoint(
            label=str(each.number or "baseline"),
            title=f"{each.number}. {each.decision}",
            score=each.score,
            pass_means=each.row.run_means,
            is_kept=each.becomes_best,
            best_before=each.best_before,
            starts_over=bool(each.new_judge),
        )
        for each in iterations
    ]
    caveat = (
        "The changes were chosen on these cases, so their gains flatter them. "
        "Only the held-out test confirms one."
    )
    crashes = [f"† Iteration {each.number}: {each.crashes}" for each in iterations if each.crashes]
    blocks: list[doc.Block] = [
        doc.in_reports(doc.Paragraph(caveat if rows else "", "quiet")),
        *(doc.Paragraph(each.new_judge) for each in iterations),
        doc.Table(headings, rows, "><><>>>>"[: len(headings)], chart=chart),
        doc.Bullets(crashes, "quiet"),
    ]
    return doc.Section(["Validation scores", doc.Span("provisional", "tag", "warning")], blocks)


def _validation_row(index: int, cases: _IterationCases) -> list[doc.Cell]:
    each, row = cases.iteration, cases.iteration.row
    tone: doc.Tone = "good" if row.decision == "kept" else ""
    decision = doc.Span(each.decision, "strong" if tone else "", tone, limit=100)
    aim = doc.Span(f"Aimed at {row.target}" if row.target else "", "small", limit=_TITLE_CHARS)
    score = "" if each.score is None else format_number(each.score)
    difference: doc.Cell = ""
    if row.paired:
        figures: doc.Text = [
            signed_difference(row.paired),
            doc.Span(signed_interval(row.paired), "small"),
        ]
        difference = doc.Interval(figures, row.paired, tone)
    elif each.delta is not None and score:
        difference = [f"{each.delta:+.{each.places}f}", doc.Span("no interval", "small")]
    return [
        doc.Span(str(each.number), fold=f"iteration-{index}"),
        doc.Stack([doc.Paragraph([decision, "†" if each.crashes else ""]), doc.Paragraph(aim)]),
        [doc.Span("new judge" if each.new_judge else "", "small"), score],
        difference,
        doc.count_of(cases.fixed) if each.is_compared_by_case else "",
        doc.count_of(cases.broken) if each.is_compared_by_case else "",
        doc.count_of(cases.scored) if cases.scored.count else "",
        doc.count_of(cases.unscored) if score else "",
    ]


def _rounds_in_brief(view: RunView, iterations: list[_IterationCases]) -> Iterator[doc.Block]:
    for each in (cases.iteration for cases in iterations):
        yield _means(f"{iteration_name(each.number).capitalize()}, means", each.metrics)
    for number in dict.fromkeys(trial.iteration for trial in view.state.trials):
        trials = trial_rows(view.state, number)
        if len(trials) == 1:
            yield doc.Paragraph(trials[0].line(f"Iteration {number}"))
        else:
            yield doc.Paragraph(f"Iteration {number}, {trial_counts(trials)}")
            yield doc.Bullets([*round_in_lines(trials)])


def _what_was_tried(view: RunView, iterations: list[_IterationCases]) -> doc.Section:
    rounds: dict[int, list[TrialRow]] = {}
    for row in trial_rows(view.state):
        rounds.setdefault(row.trial.iteration, []).append(row)
    folds = [
        _iteration_fold(index, each, rounds.pop(each.iteration.number, []))
        for index, each in enumerate(iterations)
    ]
    folds += [
        doc.Fold("Not decided", [_trials(view, trials)], is_open=True, number=str(number))
        for number, trials in rounds.items()
    ]
    return doc.Section("What was tried", folds)


def _iteration_fold(index: int, cases: _IterationCases, trials: list[TrialRow]) -> doc.Fold:
    """An iteration of one trial is shown as that trial."""
    each, row, view = cases.iteration, cases.iteration.row, cases.scored.view
    title = trial_counts(trials) if trials[1:] else row.change or each.decision
    is_kept = row.decision == "kept"
    blocks: list[doc.Block] = [
        doc.Paragraph(title if len(title) > _TITLE_CHARS else ""),
        doc.Paragraph(row.reasoning),
        _metrics(f"Iteration {each.number}", each.metrics, like=cases.fixed),
        doc.Code(each.diff, "diff"),
        _facts(*_spread(cases), *_authorship(row.author, row.sha)),
    ]
    if trials[1:]:
        blocks.append(_trials(view, trials))
    elif trials:
        blocks.append(
            _facts(trials[0].outcome if trials[0].trial.cause else "", _sample(view, trials[0]))
        )
    blocks += _in_markdown(Broke=cases.broken, Fixed=cases.fixed, Unscored=cases.unscored)
    return doc.Fold(
        doc.Span(title, limit=_TITLE_CHARS),
        blocks,
        is_open=is_kept,
        number=str(each.number),
        tag=doc.Span(row.decision.replace("_", " "), "tag", "good" if is_kept else "", limit=20),
        anchor=f"iteration-{index}",
    )


def _spread(cases: _IterationCases) -> Iterator[doc.Text]:
    spread, scores = cases.iteration.row.score_distribution, cases.iteration.scores
    if spread is None:
        return

    def scoring(score: int) -> list[str]:
        found = scores.passes[-1].scores() if scores else {}
        return [case for case in found if found[case] == score]

    for score, count in ((0, spread.zero), (1, spread.perfect)):
        title = f"Iteration {cases.iteration.number}: cases that scored {score}"
        those = replace(cases.scored, title=title, find=partial(scoring, score), total=count)
        yield [doc.count_of(those), f"scored {score}"]
    yield f"quartiles {spread.q1:.3g}, {spread.median:.3g}, {spread.q3:.3g}"


def _authorship(author: str | None, sha: str | None) -> list[doc.Text]:
    return [
        doc.Span(f"by {author}" if author else "", limit=80),
        doc.Span((sha or "")[:10], "code"),
    ]


def _facts(*facts: doc.Text) -> doc.Paragraph:
    """On one line."""
    parts: list[str | doc.Span] = []
    for spans in filter(None, map(doc.spans_of, facts)):
        parts += ["·" if parts else "", *(span for _, span in spans)]
    return doc.Paragraph(parts, "quiet")


def _trials(view: RunView, trials: list[TrialRow]) -> doc.Section:
    folds = [_trial_fold(view, each) for each in trials]
    return doc.Section(trial_counts(trials), [doc.Paragraph(SAMPLES, "quiet"), *folds])


def _trial_fold(view: RunView, row: TrialRow) -> doc.Fold:
    trial = row.trial
    aim: doc.Text = ["aimed at", doc.Span(trial.target, "code", limit=120)] if trial.target else ""
    said = [
        trial.summary if len(trial.summary) > 100 else "",
        row.forecast,
        row.traced,
        *row.caveats,
    ]
    tone: doc.Tone = "good" if row.is_kept else "note" if row.is_accepted else "quiet"
    return doc.Fold(
        doc.Span(trial.summary or "No change was proposed", limit=100),
        [
            _facts(aim, _sample(view, row), *_authorship(trial.author, trial.sha)),
            *map(doc.Paragraph, said),
            doc.Only(["html"], [doc.Code(row.diff, "diff")]),
        ],
        number=str(trial.number),
        subtitle=" · ".join(filter(None, [row.outcome, row.sample])),
        tag=doc.Span(row.word, "tag", tone),
    )


def _sample(view: RunView, row: TrialRow) -> doc.Text:
    trial, found = row.trial, row.trial.findings
    if not found.probed:
        return ""
    scores = trial_scores(view.state, trial)
    versions = {"Before": scores.before, "After": scores.passes}

    def count(what: str, ids: Sequence[str]) -> doc.Span:
        title = f"Trial {trial.number}: {what}"
        return doc.count_of(doc.Cases(view, title, ids, versions, is_minor=True))

    return [
        *("fixed", count("cases fixed in its sample", found.fixed)),
        *("and broke", count("cases broken in its sample", found.broken)),
        *("in a sample of", count("its sample", probed_cases(view.state, trial))),
    ]


# The census


@dataclass(frozen=True)
class _CensusColumn:
    label: str
    census: Census
    described: doc.Cases
    failing: doc.Cases

    def members(self, row: BucketRow) -> doc.Cases:
        bucket = next((each for each in self.census.buckets if each.key == row.key), None)
        ids, count = (bucket.members, bucket.count) if bucket else ([], 0)
        return replace(self.described, title=f"{self.label}: {row.tag}", find=ids, total=count)

    @property
    def coverage(self) -> doc.Text:
        if self.census.described is None or self.census.failing_total is None:
            return self.census.coverage
        return [doc.count_of(self.described), "of", doc.count_of(self.failing), "inspected"]


def failures_section(view: RunView, *, needs_buckets: bool = False) -> doc.Section:
    """The buckets at the first census and at the last. Empty where there is no census."""
    alike = comparable(view.censuses())
    left_out = len(view.state.censuses) - len(alike)
    rounds = zip(view.state.censuses[left_out:], alike, strict=True)
    # Notes can make a version's census be taken again; the last one counts.
    versions = list({census.iteration: (each, census) for each, census in rounds}.values())
    columns = [_census_column(view, *each) for each in versions[:1] + versions[1:][-1:]]
    censuses = [column.census for column in columns]
    # A bucket that is gone still has its count in the first column.
    rows = [*bucket_rows(censuses[:1]), *bucket_rows(censuses)] if censuses else []
    cells = {row.key: (row, [column.members(row) for column in columns]) for row in rows}
    buckets = [(row, lists) for row, lists in cells.values() if any(each.count for each in lists)]
    if not columns or (needs_buckets and not buckets):
        return doc.Section("", [])
    caveat = ""
    if buckets and any(census.is_sample for census in censuses):
        caveat = "The counts are of the inspected cases only, and are not totals."
        if len(columns) > 1:
            caveat += " A bucket may seem to grow when more of its cases are inspected."
    if left_out:
        caveat += " The failures were grouped again, so earlier counts do not compare."
    intro: list[str | doc.Span] = [
        "Failing cases were described one by one, and the descriptions grouped.",
        doc.Span(caveat.strip(), "strong", "warning"),
    ]
    marked, outputs = sorted(censuses[-1].wrong_references), columns[-1].failing.versions
    wrong = doc.Cases(view, "Cases whose reference is marked wrong", marked, outputs)
    if marked:
        intro += ["References that a person marked as wrong:", doc.count_of(wrong), "."]
    behind = [
        block
        for cases in [*(each for _, lists in buckets for each in lists), wrong]
        for block in _listed(f"{cases.title} ({cases.count:,})", cases)
    ]
    return doc.Section(
        "How it fails",
        [
            doc.Paragraph(intro, "quiet"),
            _bucket_table(view, columns, buckets),
            doc.Only(["markdown"], [doc.Fold("The descriptions behind each bucket", behind)]),
        ],
    )


def _census_column(view: RunView, of_round: CensusRound, census: Census) -> _CensusColumn:
    label = f"After iteration {census.iteration}" if census.iteration else "Baseline"
    if not (census.iteration or view.state.rows):
        label = "Failures"
    results = pass_of(view.state, of_round)
    outputs: Mapping[str, list[Pass]] = {"Output": [results] if results else []}
    texts = {case: _with_source(each, census) for case, each in census.descriptions.items()}
    cases = partial(doc.Cases, view, versions=outputs, descriptions=texts)
    return _CensusColumn(
        label,
        census,
        cases(f"{label}: inspected cases", list(texts), total=census.described),
        cases(f"{label}: failing cases", of_round.opened.failing, total=census.failing_total),
    )


def _with_source(description: Description, census: Census) -> Description:
    """A description may have been written of an earlier version's output."""
    text = f"{description.text} {description.blame}".strip()
    if description.is_observation:
        text += f" (Observed by {description.author}.)"
    elif description.iteration != census.iteration:
        text += f" (Described at iteration {description.iteration}.)"
    return description.replace(text=text)


def _bucket_table(
    view: RunView, columns: list[_CensusColumn], buckets: list[tuple[BucketRow, list[doc.Cases]]]
) -> doc.Table:
    shares = {key: f"{share}." for key, share in bucket_shares(view).items()}
    weights = [{b.key: each.census.weight(b) for b in each.census.buckets} for each in columns]
    largest = max([1, *(weight for each in weights for weight in each.values())])
    rows: list[list[doc.Cell]] = []
    for row, lists in buckets:
        tag = doc.Span(row.blame.removesuffix("."), "tag", "warning")
        about = [
            doc.Paragraph([doc.Span(row.tag, "name", limit=_TITLE_CHARS), tag]),
            doc.Paragraph(doc.Span(row.definition, limit=1000)),
            doc.Paragraph(shares.get(row.key, ""), "quiet"),
        ]
        rows.append([doc.Stack([*about, doc.Only(["html"], [_examples(lists)])])])
        for column, cases, weight in zip(columns, lists, weights, strict=True):
            census, share = column.census, max(weight.get(row.key, 0), 0) / largest
            part = None if census.is_whole else census.out_of(row.key)
            count: doc.Text = [
                doc.count_of(cases),
                doc.Span(f"of {part:,}" if part else "", "small"),
            ]
            if census.says_nothing_of(row.key):
                count = doc.Span("not known", tone="quiet")
            rows[-1].append(doc.Bar(count, share, not census.is_whole, column is not columns[-1]))
    headings = [
        doc.Stack([doc.Paragraph(each.label), doc.Paragraph(each.coverage)]) for each in columns
    ]
    empty: list[doc.Cell] = [
        doc.Span("No failure is in a bucket.", tone="quiet"),
        *[""] * len(columns),
    ]
    return doc.Table(["Bucket", *headings], rows or [empty], "<" * len(empty), noun="bucket")


def _examples(lists: list[doc.Cases]) -> doc.Bullets:
    """What still fails, or else what used to."""
    cases = next((each for each in reversed(lists) if each.ids), lists[-1])
    examples: list[doc.Text] = [
        [doc.Span(case, "code", limit=24), doc.Span(description.text, limit=220)]
        for case in cases.ids[:2]
        if (description := cases.descriptions.get(case))
    ]
    return doc.Bullets(examples, "quiet")
