"""What a report leads with: the held-out verdict, or why there is none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llmobs_tui.engine.domain.results import FinalResult, Finding
from llmobs_tui.engine.domain.stats import Paired
from llmobs_tui.engine.domain.wording import verdict_in_words
from llmobs_tui.engine.results.report.evidence import CaseList, Evidence
from llmobs_tui.engine.store.evaluation import case_mean
from llmobs_tui.engine.store.view import RunView

_HEADLINES = {"improved": "Improved", "inconclusive": "Inconclusive", "no_gain": "No gain"}


@dataclass(frozen=True)
class HeldOutCases:
    compared: CaseList
    fixed: CaseList
    broken: CaseList


@dataclass(frozen=True)
class Outcome:
    kind: str  # a verdict, or "none"
    headline: str
    sentence: str
    held_out: Paired | None
    cases: HeldOutCases | None
    contradictions: list[str]
    warnings: list[str]
    lacks: list[str]


def outcome_of(view: RunView, findings: Sequence[Finding], evidence: Evidence) -> Outcome:
    state, final = view.state, view.state.final
    if final is not None and final.verdict is not None:
        headline = _HEADLINES[final.verdict]
        sentence = verdict_in_words(final).removeprefix(f"{headline}. ")
    else:
        headline, sentence = "No verdict", _why_no_verdict(view)
    lacks = list(_lacks(view))
    if view.folder is None:
        lacks += [each.message for each in findings if each.level == "warning"]
    # A log's notices include these, and say which of them have been settled since.
    stated_warnings = final.warnings if final and view.folder is None else []
    return Outcome(
        kind=(final and final.verdict) or "none",
        headline=headline,
        sentence=sentence,
        held_out=final.held_out if final else None,
        cases=_held_out_cases(view, final, evidence) if final else None,
        contradictions=[each.message for each in findings if each.level == "error"],
        warnings=list(dict.fromkeys([*stated_warnings, *state.warnings])),
        lacks=lacks,
    )


def _why_no_verdict(view: RunView) -> str:
    state = view.state
    if state.final is not None:
        stated = (
            " The test figures here are as its files state them." if state.final.held_out else ""
        )
        return verdict_in_words(state.final) + stated
    if state.created.kind == "comparison":
        return "This is a comparison of two commits; `report --format csv` gives its results."
    if state.status == "completed" or state.created.kind == "census":
        return "This is a census alone. It says how cases fail, not whether a change helped."
    if state.status == "running":
        where = "is still going on" if view.is_live else "was cut off"
    else:
        where = "failed" if state.status == "failed" else "stopped"
    reason = f" {state.status_reason}" if state.status_reason else ""
    return f"The run {where}, and its held-out test is not done, so no gain is confirmed.{reason}"


def _lacks(view: RunView) -> Iterator[str]:
    state = view.state
    if view.folder is None:
        yield "There is no event log, so there are no diffs and no record of spending."
        untraced = [r for r in state.rows if r.evaluation is None and r.decision != "no_change"]
        if untraced:
            numbers = ", ".join(str(row.iteration) for row in untraced)
            yield f"There are no per-case results of iteration {numbers}."
    elif state.created.kind == "experiment" and state.final is None:
        yield "The held-out verdict. Test cases stay sealed until the run ends."
        if not state.rows:
            yield "A baseline score."
        elif state.iteration > state.rows[-1].iteration:
            yield f"The result of iteration {state.iteration}, which was begun."
        if not state.censuses:
            yield "A census of the failures."


def _held_out_cases(view: RunView, final: FinalResult, evidence: Evidence) -> HeldOutCases | None:
    if final.held_out is None or final.held_out_evaluations is None:
        return None
    before, after = (view.state.evaluations[each].passes for each in final.held_out_evaluations)
    moved = {*final.held_out_fixed, *final.held_out_broken}
    compared = [
        case
        for case in view.cases("test")
        if case_mean(after, case) is not None
        and (case in moved or case_mean(before, case) is not None)
    ]
    sides = {"Baseline": before, "Changed": after}
    return HeldOutCases(
        evidence.add("Held-out cases", compared, sides, split="test", count=final.held_out.n),
        evidence.add("Held-out cases fixed", final.held_out_fixed, sides, split="test"),
        evidence.add("Held-out cases broken", final.held_out_broken, sides, split="test"),
    )
