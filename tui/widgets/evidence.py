"""One case in words: what went in, what came out, how it differs, and how it was scored."""

import re
from difflib import SequenceMatcher

from textual.content import Content, Span

from llmobs_tui.engine.domain.buckets import Bucket, Description
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.domain.score import Objective
from llmobs_tui.engine.results.versions import CaseView, VersionScores
from llmobs_tui.tui.text.content import BAD, GOOD, MUTED, WARN, facts, joined, line, plain
from llmobs_tui.tui.text.printable import printable

_PREVIEW_CHARS, _SHORT_CHARS = 1500, 300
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
    return line(case.input)


def case_facts(subject: CaseView, case: Case | None, *, brief: int | None = None) -> Content:
    """`brief` is how many characters a preview has room for. The long parts share them."""
    texts, limit = subject.texts(case), _PREVIEW_CHARS
    if brief is not None:
        long_parts = sum(len(text) > _SHORT_CHARS for text in texts.values())
        limit = max(brief // max(long_parts, 1), _SHORT_CHARS)
    shown = {name: Content(printable(text, limit=limit)) for name, text in texts.items()}
    if "Expected" in shown and "Output" in shown:
        shown["Expected"], shown["Output"] = marked(shown["Expected"].plain, shown["Output"].plain)
    if "Error" in shown:
        shown["Error"] = shown["Error"].stylize(WARN)
    for name, text in texts.items():
        if not text:
            shown[name] = Content.styled("(empty)", MUTED)
        elif len(text) > limit and brief is None:
            cut = f"\n{limit:,} of {len(text):,} characters shown; o opens the whole text."
            shown[name] += Content.styled(cut, MUTED)
    if "Input" not in shown:
        shown = {"Input": Content.styled("This run's files do not have it.", MUTED)} | shown
    trace, reason, reply = (shown.pop(name, None) for name in ("Trace", "Reason", "Reply"))
    scorer = "Judge" if subject.view.state.created.judged else "Reason"
    scoring = [("Score", _judgement(subject)), (scorer, reason), ("Reply", reply)]
    return facts([*shown.items(), *scoring, ("Trace", trace)])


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


def _judgement(subject: CaseView) -> Content | None:
    if (one_pass := subject.one_pass) is None:
        return None
    if not one_pass.is_finished(subject.case):
        return Content.styled("no result in this version", MUTED)
    parts = [score_mark(one_pass.score(subject.case), subject.view.state.objective, is_error=True)]
    if review := subject.review:
        parts.append(line("you agree", GOOD) if review.agrees else line("you disagree", WARN))
    if subject.has_wrong_reference:
        parts.append(line("⚑ reference marked wrong", WARN))
    return joined(parts)


def description_text(description: Description | None, bucket: Bucket | None) -> Content | None:
    tag = line(bucket.tag, "$secondary") if bucket else None
    if description is None:
        return tag
    version = f"iteration {description.iteration}" if description.iteration else "the baseline"
    source = line(f"of {version}, by {description.author}", MUTED)
    return plain(description.text, limit=_PREVIEW_CHARS) + "\n" + joined([tag, source])
