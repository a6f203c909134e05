"""A scorecard in words and tables, and as JSON, Markdown and JUnit XML."""

from collections.abc import Callable, Iterator
from functools import partial
from xml.etree import ElementTree

from llmobs_tui.engine.core.case import Failure
from llmobs_tui.engine.core.config.experiment import UsageKind
from llmobs_tui.engine.core.conversation import is_chat, text_of
from llmobs_tui.engine.core.stats import ALPHA, Paired, paired_test
from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.core.wording import (
    count_with_ids,
    describe_fixed_crashes,
    format_difference,
    format_mean,
    format_number,
    format_p,
    places_for,
)
from llmobs_tui.engine.reports.escaping import code, in_table, prose, visible
from llmobs_tui.engine.reports.scorecard import Column, Scorecard, Slice, main_column

_WORST_SHOWN = 5
_EXCERPT_CHARS = 200
_SLICES_SHOWN = 30

Table = list[list[str]]  # the first row is the heading


def score_in_words(column: Column) -> str:
    if not column.is_whole:
        return "unfinished"
    if (interval := column.ci95) is None:
        return "no score"
    low, high = map(format_number, interval)
    return f"{format_number(column.score)} ({low} to {high})"


def quality_table(card: Scorecard) -> Table:
    """A row for each count, and a column for each version. A count that none has is left out."""
    cases = card.state.created.val_count
    rows: dict[str, list[str]] = {}

    def add(label: str, cell: Callable[[Column], str]) -> None:
        if any(cells := [cell(column) for column in card.columns]):
            rows[label] = cells

    add("score (95% interval)", score_in_words)
    add("scored", lambda column: f"{len(column.means):,} of {cases:,}")
    add("flaky", lambda column: f"{len(flaky):,}" if (flaky := column.cases_that("flaky")) else "")
    for index, metric in enumerate(card.state.settings.metrics):
        add(f"{metric.name} (mean)", partial(_metric_cell, index))
    add("cost", partial(_total_cell, "cost"))
    add("tokens", partial(_total_cell, "tokens"))
    add("latency p50, p95", _latency_cell)
    add(f"against {card.columns[0].name}", partial(_difference_cell, card))
    if not card.state.compares_commits:
        add("beaten on every count by", lambda column: ", ".join(card.beaten_by(column)))
    return [["", *(column.name for column in card.columns)], *([k, *v] for k, v in rows.items())]


def slice_tables(card: Scorecard) -> Iterator[Table]:
    slices = [column.slices for column in card.columns]
    for name, values in slices[0].items() if slices else ():
        largest = sorted(values, key=lambda value: -len(values[value].cases))[:_SLICES_SHOWN]
        table = [[name, *(column.name for column in card.columns)]]
        for value in (each for each in values if each in largest):
            table.append(
                [value, *(_slice_cell(each[name][value]) if each else "" for each in slices)]
            )
        if rest := len(values) - len(largest):
            table.append([f"and {rest:,} more, none larger", *[""] * len(slices)])
        yield table


def worst_cases(card: Scorecard) -> tuple[str, list[Failure]]:
    """A heading and the first few, of the version that matters most."""
    if not card.columns:
        return "", []
    column = main_column(card)
    short = column.newly_failing_first
    shown = [card.view.failure(column.telling_pass(case), case) for case in short[:_WORST_SHOWN]]
    whose = f" of {column.name}" if len(card.columns) > 1 else ""
    return f"Worst cases{whose} ({len(shown):,} of {len(short):,} that do not pass)", shown


def failure_facts(failure: Failure) -> list[tuple[str, Json]]:
    is_turn = is_chat(failure.input) and failure.input[-1].get("role") == "user"
    facts = [
        ("last turn", text_of(failure.input[-1])) if is_turn else ("input", failure.input),
        ("expected", failure.expected),
        ("output", failure.output),
        ("error" if failure.score is None else "reason", failure.justification or None),
    ]
    return [(name, value) for name, value in facts if value is not None]


def conclusion(card: Scorecard) -> str:
    """It always gives the counts, since a few broken cases are seldom significant."""
    if not card.is_whole:
        lacks_results = card.state.status == "completed"
        cause = "Its folder lacks cases or results." if lacks_results else card.state.status_reason
        return f"Unfinished, so nothing has passed. {cause}".strip()
    parts = []
    if card.state.compares_commits and (comparison := card.columns[-1].comparison):
        counts = [
            f"{len(comparison.broken) or 'none'} broken",
            f"{len(comparison.fixed) or 'none'} fixed",
        ]
        if comparison.newly_unscored:
            counts.append(f"{len(comparison.newly_unscored):,} with new errors")
        if flaky := card.columns[-1].flaky:
            counts.append(f"{len(flaky):,} flaky")
        regression = (
            "Significant regression." if card.is_regression else "No significant regression."
        )
        parts += [f"{', '.join(counts).capitalize()}.", regression]
    elif card.state.settings.scorer.usage:
        # Nobody passes or fails by what an answer costs.
        column, kind = card.columns[0], card.state.settings.scorer.usage
        whose = f" of {column.name}" if len(card.columns) > 1 else ""
        parts.append(f"The mean {kind}{whose} is {format_number(column.score)}.")
    else:
        column = card.columns[0]
        whose = f" under {column.name}" if len(card.columns) > 1 else ""
        passing = len(column.cases_that("passes"))
        words = f"{passing:,} of {counted(len(column.standings), 'case')} passed{whose}"
        unscored = len(column.cases_that("unscored"))
        parts.append(f"{words}, and {unscored:,} got no score." if unscored else f"{words}.")
    if card.has_gate:
        parts.append("The gate is passed." if card.passed else "The gate is not passed.")
    return " ".join(parts)


def moved_cases(card: Scorecard) -> Iterator[str]:
    """Of two commits."""
    column = card.columns[-1]
    if comparison := column.comparison if card.state.compares_commits else None:
        if comparison.paired:
            yield f"Difference by case: {format_difference(comparison.paired)}"
        fixed, broken = count_with_ids(comparison.fixed), count_with_ids(comparison.broken)
        yield f"Fixed {fixed}; broke {broken}."
        if column.flaky:
            yield f"Flaky, as their passes disagree: {count_with_ids(column.flaky)}."
        if comparison.crashes_fixed:
            yield describe_fixed_crashes(comparison.crashes_fixed, comparison.with_crashes)
        if comparison.newly_unscored:
            worst_case = format_difference(paired_test(list(comparison.worst_case.values())))
            lost = count_with_ids(comparison.newly_unscored)
            yield f"New errors on {lost}. With each as the worst score: {worst_case}"


def as_document(card: Scorecard) -> dict[str, Json]:
    document = {
        "passed": card.passed,
        "breaches": [breach.sentence for breach in card.breaches],
        "status": card.state.status,
        "status_reason": card.state.status_reason,
        "warnings": card.warnings,
        "run_dir": str(card.view.path),
        "variants": [_column_document(card, column) for column in card.columns],
    }
    if not (card.state.compares_commits and card.is_whole):
        return document
    before, after = card.columns[0], card.columns[-1]
    comparison = after.comparison
    assert comparison is not None
    worst_case = list(comparison.worst_case.values())
    return document | {
        "sha_a": before.version.sha,
        "sha_b": after.version.sha,
        "regression": card.is_regression,
        "paired": _dumped(comparison.paired),
        "worst_case": _dumped(paired_test(worst_case) if worst_case else None),
        "fixed": comparison.fixed,
        "broken": comparison.broken,
        "newly_failing": after.newly_failing,
        "flaky": after.flaky,
        "newly_unscored": comparison.newly_unscored,
        "guardrails": [each.model_dump() for each in after.guardrails],
    }


def as_markdown(card: Scorecard) -> str:
    """For a pull request."""
    said = prose(conclusion(card), 1000)
    blocks = [f"## {said}"] if card.is_whole else ["## Unfinished", said]
    if card.breaches:
        blocks.append("\n".join(f"- **Breach:** {prose(each.sentence)}" for each in card.breaches))
    for table in (quality_table(card), *slice_tables(card)) if card.columns else ():
        rows = [
            "| " + " | ".join(in_table(prose(cell, 120)) for cell in row) + " |" for row in table
        ]
        blocks.append("\n".join([rows[0], "|" + "---|" * len(table[0]), *rows[1:]]))
    blocks += map(prose, moved_cases(card) if card.columns else ())
    blocks += (f"**Warning:** {prose(warning, 1000)}" for warning in card.warnings)
    heading, failures = worst_cases(card)
    if failures:
        blocks.append(f"### {prose(heading)}")
    for failure in failures:
        facts = (
            f"  - {name}: {code(value, _EXCERPT_CHARS)}" for name, value in failure_facts(failure)
        )
        blocks.append("\n".join([f"- {code(failure.id, 80)}", *facts]))
    return "\n\n".join(blocks) + "\n"


def as_junit(card: Scorecard) -> str:
    """A suite for each version and a test for each case. Breaches are a suite of their own."""
    root = ElementTree.Element("testsuites", name="llmobs-tui")
    for column in card.columns[1:] if card.state.compares_commits else card.columns:
        suite = ElementTree.SubElement(root, "testsuite", name=_xml(column.name))
        for case in card.view.cases():
            _add_test(suite, card, column, case)
    troubles = [breach.sentence for breach in card.breaches]
    if card.is_regression or not card.is_whole:
        troubles.append(conclusion(card))
    if troubles:
        suite = ElementTree.SubElement(root, "testsuite", name="gate")
        for number, sentence in enumerate(troubles, 1):
            test = ElementTree.SubElement(
                suite, "testcase", classname="gate", name=f"breach {number}"
            )
            ElementTree.SubElement(test, "failure", message=_xml(sentence))
    for element in (root, *root):
        for key, tag in (
            ("tests", "testcase"),
            ("failures", "failure"),
            ("errors", "error"),
            ("skipped", "skipped"),
        ):
            element.set(key, str(sum(1 for _ in element.iter(tag))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _add_test(suite: ElementTree.Element, card: Scorecard, column: Column, case: str) -> None:
    test = ElementTree.SubElement(suite, "testcase", classname=_xml(column.name), name=_xml(case))
    if (standing := column.standings.get(case)) is None:
        ElementTree.SubElement(test, "skipped", message="It was not reached.")
        return
    one_pass = column.telling_pass(case)
    if output := card.view.output(one_pass, case):
        test.set("time", f"{output.seconds:.3f}")
    if standing != "passes":
        failure = card.view.failure(one_pass, case)
        tag = "error" if standing == "unscored" else "failure"
        lead = "Flaky: it passed in some passes. " if standing == "flaky" else ""
        message = _xml(lead + (failure.justification or f"It scored {failure.score}."))
        element = ElementTree.SubElement(test, tag, type=standing, message=message)
        element.text = "\n".join(f"{name}: {_xml(value)}" for name, value in failure_facts(failure))


def _xml(value: Json) -> str:
    return visible(value, 2000).translate({0xFFFE: 0xFFFD, 0xFFFF: 0xFFFD})


def _dumped(paired: Paired | None) -> Json:
    return paired and paired.model_dump(mode="json")


def _column_document(card: Scorecard, column: Column) -> dict[str, Json]:
    comparison = column.comparison
    return {
        "name": column.name,
        "score": column.score,
        "ci95": column.ci95,
        "scored": len(column.means),
        "errors": len(column.cases_that("unscored")),
        "metrics": {each.name: each.value for each in column.metrics},
        "metrics_measured": {each.name: each.measured for each in column.metrics},
        "cost_usd": column.total("cost"),
        "calls": column.calls,
        "calls_priced": len(column.usage("cost")),
        "tokens": column.total("tokens"),
        "latency_p50": column.latency(0.5),
        "latency_p95": column.latency(0.95),
        "slices": {
            name: {value: {"score": each.score, "n": each.n} for value, each in values.items()}
            for name, values in column.slices.items()
        },
        "failing": column.cases_that("fails"),
        "flaky": column.cases_that("flaky"),
        "unscored": column.cases_that("unscored"),
        "paired": _dumped(comparison.paired if comparison else None),
        "p_adjusted": card.adjusted_p.get(column.name),
        "beaten_by": card.beaten_by(column),
    }


def _metric_cell(index: int, column: Column) -> str:
    return format_mean(column.metrics[index]) if column.is_whole else ""


def _total_cell(kind: UsageKind, column: Column) -> str:
    if (total := column.total(kind)) is None:
        return ""
    words = (
        f"${total:,.{max(2, places_for(total) if total < 1 else 2)}f}"
        if kind == "cost"
        else f"{total:,.0f}"
    )
    known = len(column.usage(kind))
    return words if known >= column.calls else f"{words} for {known:,} of {column.calls:,} calls"


def _latency_cell(column: Column) -> str:
    seconds = [each for share in (0.5, 0.95) if (each := column.latency(share)) is not None]
    return ", ".join(f"{each:,.2f} s" if each >= 1 else f"{1000 * each:.3g} ms" for each in seconds)


def _difference_cell(card: Scorecard, column: Column) -> str:
    if column.comparison is None or (paired := column.comparison.paired) is None:
        return ""
    p_value, places = card.adjusted_p[column.name], places_for(paired.baseline, paired.best)
    word = "better" if card.state.objective.improves(paired.delta) else "worse"
    among = f", allowing for {len(card.adjusted_p)}" if len(card.adjusted_p) > 1 else ""
    lost = len(column.comparison.newly_unscored)
    if lost and word == "better":
        # Errors never help: the lead must hold whatever those cases would have scored.
        worst_case = paired_test(list(column.comparison.worst_case.values()))
        if not card.state.objective.improves(worst_case.delta) or worst_case.p_value >= ALPHA:
            word = "unclear"
    word = word if p_value < ALPHA else "unclear"
    errors = f"; new errors on {counted(lost, 'case')}" if lost else ""
    return f"{paired.delta:+.{places}f}, {word} ({format_p(p_value)}{among}){errors}"


def _slice_cell(part: Slice) -> str:
    count = f"{part.n:,}" if part.n == len(part.cases) else f"{part.n:,} of {len(part.cases):,}"
    return f"{format_number(part.score)} (n = {count})"
