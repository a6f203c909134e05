"""A trend in words, as a document, and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import get_args

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import percent, percent_interval
from llmobs_tui.engine.core.trend import Change, Kind, Period, Share
from llmobs_tui.engine.core.values import Json, counted, listed, on_one_line
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.review.judge import EVALUATION
from llmobs_tui.engine.review.trend import Trend

_LATEST_LISTED = 12
_EXAMPLES = 3
_LABEL = "Trend"


def share_text(share: Share) -> str:
    return "?" if share.share is None else percent(share.share)


def share_with_interval(share: Share) -> str:
    return f"{share_text(share)} ({percent_interval(share.ci95)})" if share.ci95 else "not known"


def coverage_of(period: Period) -> str:
    size = counted(period.conversations, "conversation")
    fail = "known to fail" if period.is_partly_known else "fail"
    return f"{size}, {period.failing:,} {fail}, {period.described:,} inspected"


def applied_in(trend: Trend, period: Period) -> str:
    changes = trend.applied.get(period.name, [])
    return " ".join(f"Run {each.run} was applied on {each.time[:10]}." for each in changes)


def headline_of(trend: Trend) -> tuple[str, str, doc.Tone]:
    """A word or two, a sentence, and its tone."""
    if trend.gap:
        return "Not known", trend.gap, "warning"
    last, before = trend.periods[-1].name, trend.before
    where = f"From {before.name} to {last}" if before else f"In {last}"
    parts = (("Since the earlier census", trend.changes_since), (where, trend.changes))
    if said := [f"{span}. {_in_words(trend, changes)}" for span, changes in parts if changes]:
        sentence = on_one_line(" ".join(said))
        return ("Worse", sentence, "bad") if trend.is_worse else ("Better", sentence, "good")
    if trend.went_back:
        return "No worse", "No bucket has grown since the earlier census.", ""
    if before is None:
        return "No change yet", f"There is no period before {last} to compare it with.", ""
    return "No clear change", f"{where} no bucket moved more than chance explains.", ""


def _in_words(trend: Trend, changes: Sequence[Change]) -> str:
    return " ".join(
        f"{kind.capitalize()}: {listed(tags)}."
        for kind in get_args(Kind)
        if (tags := [trend.tag(each.key) for each in changes if each.kind == kind])
    )


def trend_verdict(trend: Trend, *blocks: doc.Block) -> doc.Verdict:
    word, sentence, tone = headline_of(trend)
    caveats = [doc.Paragraph(each, "quiet") for each in trend.caveats()]
    return doc.Verdict(word, sentence, tone, [*caveats, *blocks], label=_LABEL)


def trend_section(trend: Trend) -> doc.Section:
    shown = [each for each in (trend.before, *trend.periods[-1:]) if each]
    rows: list[list[doc.Cell]] = [
        [
            doc.Span(on_one_line(trend.tag(key)), "name"),
            _series(trend, key),
            *(_share_cell(trend, period, key) for period in shown),
            _change(trend.changed.get(key)),
        ]
        for key in trend.keys
    ]
    headings = ["Bucket", "Over time", *(each.name for each in shown), "Change"]
    about = [(each.name, coverage_of(each)) for each in shown]
    applied = (
        f"{said} It shows from {each.name} on."
        for each in trend.periods
        if (said := applied_in(trend, each))
    )
    return doc.Section(
        "Each bucket's share of all conversations",
        [
            doc.Table(headings, rows, "<<" + ">" * len(shown) + "<", noun="bucket"),
            doc.Facts(about),
            *map(doc.Paragraph, applied),
            doc.Only(["html"], lambda: [_history(trend, key) for key in trend.keys]),
        ],
    )


def _change(kind: Kind | None) -> doc.Text:
    if kind is None:
        return ""
    return doc.Span(kind, "strong", "good" if kind == "shrank" else "bad")


def _series(trend: Trend, key: str) -> doc.Series:
    points = []
    for period in trend.periods:
        share = trend.share(period, key)
        title = f"{period.name}: {share_with_interval(share)}. {applied_in(trend, period)}".strip()
        is_marked = period.name in trend.applied
        points.append(doc.SeriesPoint(period.name, title, share.share, share.ci95, is_marked))
    return doc.Series(points)


def _share_cell(trend: Trend, period: Period, key: str) -> doc.Text:
    """It opens its conversations, where this census has them all."""
    share, cases = trend.share(period, key), None
    if not any(each.file for each in period.tallies):
        described = {each.id: each for _, each in trend.members(period, key)}
        outputs = {"Output": trend.view.state.evaluations[EVALUATION].passes}
        title = f"{trend.tag(key)} in {period.name}"
        cases = doc.Cases(
            trend.view, title, [*described], outputs, descriptions=described, is_minor=True
        )
    interval = f"({percent_interval(share.ci95)})" if share.ci95 else ""
    return [
        doc.Span(share_text(share), cases=cases, fold=_anchor(trend, key)),
        doc.Span(interval, tone="quiet"),
    ]


def _anchor(trend: Trend, key: str) -> str:
    return f"trend-{trend.keys.index(key) + 1}"


def _history(trend: Trend, key: str) -> doc.Fold:
    """Its chart, and under it each period with the first of its descriptions."""
    rows: list[list[doc.Cell]] = [
        [
            period.name,
            _share_cell(trend, period, key),
            f"{trend.share(period, key).count:,} of {period.described:,}",
            doc.Stack([*_examples(trend, period, key)]),
        ]
        for period in reversed(trend.periods)
    ]
    headings = ["Period", "Share", "Inspected", "Descriptions"]
    bucket, change = trend.buckets.get(key), trend.changed.get(key)
    return doc.Fold(
        on_one_line(trend.tag(key)),
        [doc.Table(headings, rows, "<>><", noun="period", series=_series(trend, key))],
        is_open=change is not None and len(trend.periods) <= _LATEST_LISTED,
        subtitle=bucket.definition if bucket else "",
        tag=_change(change),
        anchor=_anchor(trend, key),
    )


def _examples(trend: Trend, period: Period, key: str) -> Iterator[doc.Paragraph]:
    try:
        members = [each for _, each in trend.members(period, key)]
    except InputError:
        yield doc.Paragraph("The file of its descriptions is missing or damaged.", "warning")
        return
    for each in members[:_EXAMPLES]:
        yield doc.Paragraph([doc.Span(each.id, "code", limit=60), doc.Span(each.text, limit=300)])
    if rest := len(members[_EXAMPLES:]):
        yield doc.Paragraph(f"And {rest:,} more, which the screen lists.", "quiet")


def trend_json(trend: Trend) -> dict[str, Json]:
    periods = [
        {
            "period": period.name,
            "conversations": period.conversations,
            "failing": period.failing,
            "described": period.described,
            "buckets": {key: asdict(trend.share(period, key)) for key in trend.keys},
            "unknown": period.unknown,
            "applied": [each.run for each in trend.applied.get(period.name, [])],
        }
        for period in trend.periods
    ]
    changes = {
        name: [{"key": key, "tag": trend.tag(key), "change": kind} for key, kind in found]
        for name, found in (("changes", trend.changes), ("changes_since", trend.changes_since))
    }
    return {"trend": periods, **changes, "caveats": [*filter(None, [trend.gap, *trend.caveats()])]}
