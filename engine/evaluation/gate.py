"""The limits that a version must keep: `[gate]`, and the bounds on metrics.

Errors never help: a limit must hold whatever the values that were not measured would have been.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Config, GateConfig, Metric, NamedMetric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import BoundResult
from llmobs_tui.engine.core.values import as_text, counted, listed, shorten
from llmobs_tui.engine.core.wording import describe_breach, format_near_bound
from llmobs_tui.engine.evaluation.results import Outcome, VersionResults, metric_values, unmeasured
from llmobs_tui.engine.evaluation.scorers.reading import is_reply
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.events import OutputRecorded

# Spreadsheets write their booleans in the user's language, and pandas writes a blank as nan.
_FALSE = re.compile(
    r"(?i)|false|falsch|faux|falso|onwaar|no?|nein|non|f|off|0([.,]0+)?|[-–—☐]|none|null|nan?|n/a"
)
_TRUE = re.compile(r"(?i)true|wahr|vrai|vero|verdadero|waar|yes|ja|oui|[ytx✓✔☑✅]|on|1([.,]0+)?")
_NOT_PASSING: dict[Outcome, str] = {
    "fails": "failed",
    "unscored": "got no score",
    "flaky": "passed in some passes only, and so may be flaky",
}


@dataclass(frozen=True)
class Breach:
    results: VersionResults
    reason: str
    cases: Sequence[str] = ()


def check_gate(results: VersionResults, gate: GateConfig) -> Iterator[Breach]:
    """Of a version whose results are complete. It passes if there is no breach."""
    if results.score is None:
        unscored = results.cases_that("unscored")
        yield Breach(results, f"no case got a score: {_named(unscored)}.", unscored)
        return
    yield from _score_limit(results, results.score, gate)
    yield from _must_pass(results, gate)
    yield from _max_broken(results, gate)
    yield from bound_breaches(results)
    if results.view.state.settings.conversation is None:
        yield from unseen_steps(results)


def unseen_steps(results: VersionResults) -> Iterator[Breach]:
    """An app that keeps its tool calls to itself would pass every check on them."""
    view, settings = results.view, results.view.state.settings
    app = view.state.config.get("app") or {}
    if app.get("prompt") or app.get("returns") == "record":
        return
    if not any(each.forbid or each.see_trace for each in (settings.scorer, *settings.metrics)):
        return
    outputs = (view.attempt(each, case).output for each in results.passes for case in results.means)
    if not any(map(_shows_steps, filter(None, outputs))):
        yield Breach(
            results,
            "no answer came with a trace or a tool call, so `forbid` and `see_trace` had nothing "
            "to check. Have the app return its steps as `trace`, which may be empty.",
        )


def _shows_steps(answer: OutputRecorded) -> bool:
    if answer.conversation is not None:
        return answer.conversation.tool_calls > 0
    return answer.trace is not None or is_reply(answer.output) or isinstance(answer.output, list)


def _score_limit(results: VersionResults, score: float, gate: GateConfig) -> Iterator[Breach]:
    state = results.view.state
    objective = state.objective
    bound = gate.min_score if objective.maximize else gate.max_score
    if bound is None:
        return
    limit = f"below min_score = {bound:g}" if objective.maximize else f"above max_score = {bound:g}"
    scores = [score for each in results.passes for score in each.scores().values()]
    least, most = _possible_means(state.settings.scorer, scores, results.calls - len(scores))
    at_worst = least if objective.maximize else most
    if objective.improves(bound - score):
        cases = results.not_passing
        which = (
            f" The worst {'cases are' if cases[1:] else 'case is'} {_named(cases)}."
            if cases
            else ""
        )
        yield Breach(
            results, f"the score is {format_near_bound(score, bound)}, {limit}.{which}", cases
        )
    elif objective.improves(bound - at_worst):
        unscored = [c for c in results.outcomes if any(p.error(c) for p in results.passes)]
        when = " in some pass" if results.passes[1:] else ""
        reason = (
            f"the score is {score:.4g}, but could be {limit}, since "
            f"{counted(len(unscored), 'case')} got none{when}: {_named(unscored)}."
        )
        yield Breach(results, reason, unscored)


def _possible_means(metric: Metric, values: Sequence[float], missing: int) -> tuple[float, float]:
    """The least and the most that the mean could be, had the missing values been measured.

    Only a built-in kind is known to end at 1. Any other is taken to begin at 0, unless it has been
    seen below that.
    """
    if not missing:
        return fmean(values), fmean(values)
    floor = 0.0 if min(values) >= 0 else -math.inf
    ceiling = 1.0 if metric.reads_output and not metric.callable else math.inf
    total, count = math.fsum(values), len(values) + missing
    return (total + missing * floor) / count, (total + missing * ceiling) / count


def _must_pass(results: VersionResults, gate: GateConfig) -> Iterator[Breach]:
    if not (column := gate.must_pass):
        return
    marked = _marks(results.view.cases().values(), column)
    if not marked:  # the gate was edited before a resume
        yield Breach(results, f'the cases were stored without must_pass = "{column}". Start anew.')
    for outcome, did in _NOT_PASSING.items():
        if cases := [case for case in results.cases_that(outcome) if case in marked]:
            reason = f"{counted(len(cases), 'must-pass case')} {did}: {_named(cases)}."
            yield Breach(results, reason, cases)


def _max_broken(results: VersionResults, gate: GateConfig) -> Iterator[Breach]:
    broken = results.newly_failing if results.view.state.compares_two else []
    if gate.max_broken is not None and len(broken) > gate.max_broken:
        had_score = results.comparison.worst_case if results.comparison else {}
        passed = "passed" if all(case in had_score for case in broken) else "may have passed"
        reason = (
            f"{counted(len(broken), 'case')} {passed} before and no longer, and max_broken is "
            f"{gate.max_broken}: {_named(broken)}."
        )
        yield Breach(results, reason, broken)


def bound_breaches(results: VersionResults) -> Iterator[Breach]:
    metrics = [each for each in results.view.state.settings.metrics if each.is_bounded]
    for metric, bound in zip(metrics, check_bounds(metrics, results.passes), strict=True):
        if bound.holds:
            continue
        if bound.value is not None and metric.excess(bound.value):
            cases = _outside(results, metric)
            which = f" Furthest outside are {_named(cases)}." if cases else ""
            yield Breach(results, f"{describe_breach(bound)}.{which}", cases)
        else:
            causes = unmeasured_cases(results, metric)
            which = f": {_named(list(causes))}. {commonest_cause(causes)}" if causes else "."
            yield Breach(results, describe_breach(bound) + which, list(causes))


def unmeasured_cases(results: VersionResults, metric: NamedMetric) -> dict[str, str]:
    """With the cause for each, in the order of the cases."""
    causes = {c: why for each in results.passes for c, why in unmeasured(metric, each).items()}
    return {case: causes[case] for case in results.outcomes if case in causes}


def commonest_cause(causes: Mapping[str, str]) -> str:
    ((cause, _),) = Counter(causes.values()).most_common(1)
    return f"The commonest cause: {shorten(cause, 300)}"


def _outside(results: VersionResults, metric: NamedMetric) -> list[str]:
    view = results.view
    excess: dict[str, float] = {}
    for one_pass in results.passes:
        for case in view.cases():
            if (value := view.attempt(one_pass, case).metric(metric)) is not None:
                excess[case] = max(excess.get(case, 0.0), metric.excess(value))
    return sorted((case for case in excess if excess[case]), key=lambda case: -excess[case])


def check_bounds(metrics: Sequence[NamedMetric], passes: list[Pass]) -> list[BoundResult]:
    """One result for each metric that has a bound."""
    return [_check_bound(metric, passes) for metric in metrics if metric.is_bounded]


def _check_bound(metric: NamedMetric, passes: list[Pass]) -> BoundResult:
    values = metric_values(metric, passes)
    missing = sum(len(unmeasured(metric, each)) for each in passes)
    holds = False
    if values:
        least, most = _possible_means(metric, values, missing)
        edges = (
            edge for edge, bound in ((least, metric.min), (most, metric.max)) if bound is not None
        )
        holds = all(math.isfinite(edge) and not metric.excess(edge) for edge in edges)
    return BoundResult(
        name=metric.name,
        value=fmean(values) if values else None,
        min=metric.min,
        max=metric.max,
        holds=holds,
        unmeasured=missing,
    )


def new_breaches(
    metrics: Sequence[NamedMetric], before: list[Pass], after: list[Pass]
) -> list[BoundResult]:
    """The bounds that the later version breaks, and by more than the earlier one."""
    by_name = {metric.name: metric for metric in metrics}

    def excess(result: BoundResult) -> float:
        return math.inf if result.value is None else by_name[result.name].excess(result.value)

    return [
        now
        for was, now in zip(
            check_bounds(metrics, before), check_bounds(metrics, after), strict=True
        )
        if not now.holds
        and (was.holds or excess(now) > excess(was) or now.unmeasured > was.unmeasured)
    ]


def check_gate_settings(
    config: Config, cases: Sequence[Case], everything: Sequence[Case], *, compares_two: bool
) -> Iterator[str]:
    """Before `cases` are scored. Yields warnings, and refuses a check that could not fail."""
    if (gate := config.gate) is None:
        return
    limits = [gate.min_score, gate.max_score, gate.must_pass]
    limits += [gate.max_broken] if compares_two else []
    if all(each is None for each in limits) and not any(m.is_bounded for m in config.metrics):
        only = " `max_broken` holds only in `compare`." if gate.max_broken is not None else ""
        raise InputError(
            f"[gate] sets no limit here, so it would pass any app.{only} Give it a `min_score` "
            "or a `must_pass`, or give a metric a bound."
        )
    if gate.max_broken is not None and not compares_two:
        yield "`max_broken` needs two commits, so only `compare` checks it."
    if (column := gate.must_pass) is None:
        return
    if not (marked := _marks(everything, column)):
        raise InputError(f'[gate] must_pass: no case has a true value in the column "{column}".')
    if not (scored := _marks(cases, column)):
        raise InputError(
            "[gate] must_pass: each marked case is held out, so --val-only would check none."
        )
    if left_out := len(marked) - len(scored):
        yield f"--val-only leaves out {left_out:,} of {counted(len(marked), 'must-pass case')}."
    if len(words := sorted({each for each in marked.values() if not _TRUE.fullmatch(each)})) > 1:
        yield (
            f'In the column "{column}", each of {listed([shorten(w, 40) for w in words])} marks a '
            "must-pass case. Only a blank or a plain no does not."
        )


def _marks(cases: Iterable[Case], column: str) -> dict[str, str]:
    """By case, the word that marks it. A table holds only text, so any but a plain no does."""
    texts = {case.id: as_text((case.metadata or {}).get(column) or "").strip() for case in cases}
    return {case: text for case, text in texts.items() if not _FALSE.fullmatch(text)}


def _named(cases: Sequence[str]) -> str:
    return listed(cases, 20)
