"""One case in words: what went in, what came out, how it differs, and how it was scored."""

import re
from collections.abc import Mapping
from difflib import SequenceMatcher

from textual.content import Content, Span

from llmobs_tui.engine.core.buckets import Description
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.score import Objective
from llmobs_tui.engine.reports.cases import CaseView, Described, input_words
from llmobs_tui.engine.reports.versions import VersionScores
from llmobs_tui.engine.reports.wording import NEW_JUDGE
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    KEY,
    MUTED,
    WARN,
    facts,
    fit,
    joined,
    line,
    link,
    plain,
    printable,
    stacked,
)
from llmobs_tui.tui.text.markdown import highlighted

PREVIEW_CHARS, _SHORT_CHARS = 1500, 300
_IN_SIGHT_CHARS = 100  # a reason up to this long is whole in the outcome, at any size
_TOKEN = re.compile(r"[^\W_]+|\s+|.")


def score_mark(score: float | None, objective: Objective, *, is_error: bool = False) -> Content:
    if score is None:
        return Content.styled("! unscored", WARN) if is_error else Content.styled("·", MUTED)
    mark, style = ("✗", BAD) if objective.fails(score) else ("✓", GOOD)
    return Content.styled(f"{mark} {score:.3g}", style)


def mean_mark(version: VersionScores, case: str, objective: Objective) -> Content:
    return score_mark(version.mean(case), objective, is_error=version.error(case) is not None)


def input_line(case: Case | None) -> Content:
    if case is None or case.input is None:
        return Content.styled("input not recorded", MUTED)
    return line(input_words(case.input))


def judgement(subject: CaseView) -> Content | None:
    """The score, and the reason for it or for having none."""
    if (one_pass := subject.one_pass) is None:
        return None
    if not one_pass.is_finished(subject.case):
        return Content.styled("no result in this version", MUTED)
    if subject.score is None and subject.error is None:
        return Content.styled("no score", MUTED)
    mark = score_mark(subject.score, subject.view.state.objective, is_error=True).stylize("bold")
    mark = Content.styled("score ", MUTED) + mark
    error, score = subject.error, subject.attempt.score
    return joined(
        [mark, line(error, WARN) if error else line(score.justification if score else "")]
    )


def measures(subject: CaseView) -> Content:
    """Each metric's value, then the cost, tokens and latency, on one line."""
    named = [line(each.name, MUTED) + " " + line(each.words) for each in subject.metrics()]
    return joined([*named, *(Content.styled(each, MUTED) for each in subject.usage())])


def metric_reasons(subject: CaseView) -> Content:
    return facts(
        (each.name, joined([line(each.words, "bold"), plain(each.reason, limit=PREVIEW_CHARS)]))
        for each in subject.metrics()
    )


def case_facts(
    subject: CaseView, texts: Mapping[str, str], *, brief: int | None = None, words: str = ""
) -> Content:
    """`brief` is how many characters a preview has room for. The long parts share them."""
    limit = PREVIEW_CHARS
    if brief is not None:
        long_parts = sum(len(text) > _SHORT_CHARS for text in texts.values())
        limit = max(brief // max(long_parts, 1), _SHORT_CHARS)
    shown = {name: Content(printable(text, limit=limit)) for name, text in texts.items()}
    if "Expected" in shown and "Output" in shown:
        shown["Expected"], shown["Output"] = marked(shown["Expected"].plain, shown["Output"].plain)
    if "Error" in shown:
        shown["Error"] = shown["Error"].stylize(WARN)
    for name, text in texts.items():
        shown[name] = highlighted(shown[name], words) if text else Content.styled("(empty)", MUTED)
        if len(text) > limit and brief is None:
            cut = f"\n{limit:,} of {len(text):,} characters shown; o opens the whole text."
            shown[name] += Content.styled(cut, MUTED)
    trace, reason, reply = (shown.pop(name, None) for name in ("Trace", "Reason", "Reply"))
    if len(texts.get("Reason", "")) <= _IN_SIGHT_CHARS:
        reason = None
    scorer = "Judge" if subject.view.state.created.judged else "Reason"
    return facts([*shown.items(), (scorer, reason), ("Reply", reply), ("Trace", trace)])


def marked(expected: str, output: str) -> tuple[Content, Content]:
    """Both texts, with the words that the other lacks underlined."""
    left, right = _TOKEN.findall(expected), _TOKEN.findall(output)
    changes = [
        each for each in SequenceMatcher(None, left, right).get_opcodes() if each[0] != "equal"
    ]
    return (
        _underlined(left, [(start, end) for _, start, end, _, _ in changes], GOOD),
        _underlined(right, [(start, end) for _, _, _, start, end in changes], BAD),
    )


def _underlined(tokens: list[str], runs: list[tuple[int, int]], colour: str) -> Content:
    spans = [
        Span(len("".join(tokens[:start])), len("".join(tokens[:end])), f"bold underline {colour}")
        for start, end in runs
        if start < end
    ]
    return Content("".join(tokens), spans)


def author_of(description: Description) -> str:
    verb = "observed" if description.is_observation else "described"
    return f"{verb} by {description.author}"


def doubt_line(description: Description | None) -> Content | None:
    if description is None or not description.reference_doubt:
        return None
    return line(f"⚐ The describer suspects the reference: {description.reference_doubt}", WARN)


def description_line(told: Described) -> Content | None:
    """For above a conversation. Its author comes first, where no cut reaches."""
    if (description := told.description) is None or told.of_other:
        return None
    at = "" if told.message is None else f" at {told.message}"
    return line(f"{author_of(description)}{at}:", MUTED) + " " + line(description.text)


def description_text(told: Described) -> Content | None:
    tag = line(told.bucket.tag, "$secondary") if told.bucket else None
    if (description := told.description) is None:
        return tag
    other = line(f"of another output, in {told.of_other}", WARN) if told.of_other else None
    at = None if told.message is None else line(f"cites message {told.message}", MUTED)
    about = joined([tag, line(author_of(description), MUTED), at, other])
    return stacked([plain(description.text, limit=PREVIEW_CHARS), about, doubt_line(description)])


def scores_by_version(subject: CaseView) -> Content:
    """A row for each version, with a score for each pass that a click shows."""
    state, case, rows = subject.view.state, subject.case, []
    for place, each in enumerate(subject.in_each_version()):
        assert each.version is not None
        version = each.version
        decision = next((r.decision for r in state.rows[1:] if r.iteration == version.key), "")
        cells = [fit(Content.assemble(line(version.label), " ", line(decision, MUTED)), 25)]
        for index, one_pass in enumerate(version.passes):
            is_error = one_pass.error(case) is not None
            mark = score_mark(one_pass.score(case), state.objective, is_error=is_error)
            is_shown = each is subject and index == subject.pass_index
            pointer = Content.styled("▸" if is_shown else " ", KEY)
            cells.append(fit(pointer + link(mark, f"screen.pick({place}, {index})"), 12))
        if version.key in state.judge_changes:
            rows.append(Content.styled(f"↻ {NEW_JUDGE} here.", WARN))
        rows.append(Content().join(cells))
    return stacked(rows)
