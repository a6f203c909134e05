"""A scorecard as JUnit XML, for CI."""

from xml.etree import ElementTree

from llmobs_tui.engine.core.conversation import is_chat, text_of
from llmobs_tui.engine.core.inert import inert
from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.evaluation.results import VersionResults
from llmobs_tui.engine.reports.escaping import visible
from llmobs_tui.engine.reports.evaluation import ScorecardSummary
from llmobs_tui.engine.store.view import RunView

_JUNIT_COUNTS = {
    "tests": "testcase",
    "failures": "failure",
    "errors": "error",
    "skipped": "skipped",
}


def as_junit(view: RunView) -> str:
    """A suite for each version and a test for each case. Breaches are a suite of their own."""
    summary = ScorecardSummary(view)
    card, root = summary.card, ElementTree.Element("testsuites", name="llmobs-tui")
    for results in card.under_test:
        suite = ElementTree.SubElement(root, "testsuite", name=_xml(results.name))
        for case in view.cases():
            _add_test(suite, results, case)
        if (run := view.state.created).part == "failed":
            rest = counted(run.out_of - run.val_count, "other case")
            test = ElementTree.SubElement(suite, "testcase", classname="others", name=rest)
            ElementTree.SubElement(test, "skipped", message="Only the failures were scored.")
    reasons = [each.text for each in summary.breaches]
    if card.is_regression or not card.is_complete:
        reasons.append(summary.conclusion)
    if reasons:
        suite = ElementTree.SubElement(root, "testsuite", name="gate")
        for n, reason in enumerate(reasons, 1):
            test = ElementTree.SubElement(suite, "testcase", classname="gate", name=f"breach {n}")
            ElementTree.SubElement(test, "failure", message=_xml(reason))
    for element in (root, *root):
        for key, tag in _JUNIT_COUNTS.items():
            element.set(key, str(sum(1 for _ in element.iter(tag))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _add_test(suite: ElementTree.Element, results: VersionResults, case: str) -> None:
    name = _xml(case).replace("\n", "\N{SYMBOL FOR LINE FEED}")
    test = ElementTree.SubElement(suite, "testcase", classname=_xml(results.name), name=name)
    if (outcome := results.outcomes.get(case)) is None:
        ElementTree.SubElement(test, "skipped", message="It was not reached.")
        return
    one_pass = results.worst_pass(case)
    if output := results.view.output(one_pass, case):
        test.set("time", f"{output.seconds:.3f}")
    if outcome == "passes":
        return
    failure = results.view.failure(one_pass, case)
    is_turn = is_chat(failure.input) and failure.input[-1].get("role") == "user"
    facts = [
        ("last turn", text_of(failure.input[-1])) if is_turn else ("input", failure.input),
        ("expected", failure.expected),
        ("output", failure.output),
        ("error" if failure.score is None else "reason", failure.justification or None),
    ]
    tag = "error" if outcome == "unscored" else "failure"
    lead = "Flaky: it passed in some passes. " if outcome == "flaky" else ""
    message = _xml(lead + (failure.justification or f"It scored {failure.score}."))
    element = ElementTree.SubElement(test, tag, type=outcome, message=message)
    element.text = "\n".join(f"{key}: {_xml(value)}" for key, value in facts if value is not None)


def _xml(value: Json) -> str:
    return inert(visible(value, 2000)).translate({0xFFFE: 0xFFFD, 0xFFFF: 0xFFFD})
