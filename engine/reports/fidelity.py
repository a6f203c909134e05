"""Fidelity, with the cases behind each count. It goes ahead of any score or verdict."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial

from llmobs_tui.engine.core.values import Json, counted, listed
from llmobs_tui.engine.evaluation.fidelity import (
    Reproduction,
    cases_with,
    fidelity_of,
    simulation_note,
)
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.store.view import RunView

_UNKNOWN = (
    "No case has a logged pass or failure, so how well a re-run reproduces them is unknown. Label "
    "some in `review`, or name the logs' score with `import --score`."
)


def fidelity_blocks(view: RunView) -> list[doc.Block]:
    if (found := fidelity_of(view)) is None:
        return []
    is_known = found.passed.total or found.failed.total
    facts, unknown = doc.Facts(fidelity_facts(view)), doc.Paragraph("" if is_known else _UNKNOWN)
    name = found.evaluation.version.name or "baseline"
    return [doc.Section(f"Fidelity to the logs: {name}", [facts, unknown])]


def fidelity_facts(view: RunView) -> list[tuple[str, doc.Text]]:
    if (found := fidelity_of(view)) is None:
        return []
    version, passes = found.evaluation.version, found.evaluation.passes
    name = version.name or "baseline"

    def span(text: str, title: str, ids: Sequence[str] | Callable[[], list[str]]) -> doc.Span:
        return doc.Span(text, cases=doc.Cases(view, title, ids, {name: passes}, is_minor=True))

    def reproduced(group: Reproduction, did: str, does: str, instead: str) -> doc.Text:
        if not group.total:
            return ""
        same = f"{len(group.same):,} of {group.total:,} {does} again"
        parts: list[str | doc.Span] = [span(same, f"{did} in the logs, and again", group.same)]
        for ids, words in ((group.different, f"now {instead}"), (group.unscored, "got no score")):
            if ids:
                text = f"{len(ids):,} {words} ({listed(ids)})"
                parts += [";", span(text, f"{did} in the logs, but {words}", ids)]
        return parts

    pairs = [
        ("Passed in the logs", reproduced(found.passed, "Passed", "pass", "fail")),
        ("Failed in the logs", reproduced(found.failed, "Failed", "fail", "pass")),
    ]
    if (totals := found.totals)["recorded"] or totals["invented"]:
        text = f"{totals['invented']:,} of {counted(totals['tool_calls'], 'tool result')}"
        ids = partial(cases_with, view, passes, "invented")
        pairs.append(("Invented", span(text, "With invented results", ids)))
    return pairs


def fidelity_json(view: RunView) -> Json:
    if (found := fidelity_of(view)) is None:
        return None

    def reproduced(group: Reproduction) -> Json:
        return {"logged": group.total, "reproduced": len(group.same), "cases": asdict(group)}

    return {
        "simulated": bool(simulation_note(view.state)),
        "passes": reproduced(found.passed),
        "failures": reproduced(found.failed),
        **{name: found.totals[name] for name in ("tool_calls", "recorded", "invented")},
    }
