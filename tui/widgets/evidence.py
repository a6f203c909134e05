"""One case in words: what went in, what came out, how it differs, and how it was scored."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from textual.content import Content, Span

from llmobs_tui.engine.base.values import Json, as_text
from llmobs_tui.engine.domain.buckets import Bucket, Description
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.domain.requests import Review
from llmobs_tui.engine.domain.score import Objective
from llmobs_tui.engine.results.versions import Version
from llmobs_tui.engine.store.view import Attempt, RunView
from llmobs_tui.tui.text.content import BAD, GOOD, MUTED, WARN, facts, joined, line, plain
from llmobs_tui.tui.text.printable import printable

PREVIEW_CHARS = 1500
_TOKEN = re.compile(r"[^\W_]+|\s+|.")


@dataclass(frozen=True)
class Subject:
    """One case in one pass of one version. A lone census may have no version."""

    case: str
    version: Version | None
    rep: int = 0

    def attempt(self, view: RunView) -> Attempt:
        if self.version is None:
            return Attempt(None, None)
        return view.attempt(self.version.passes[self.rep], self.case)

    def described(self, view: RunView) -> tuple[Description | None, Bucket | None]:
        """By the newest census that has the case, which may be older than this version."""
        if self.version is None or self.version.split == "val":
            for census in reversed(view.censuses()):
                bucket = next((b for b in census.buckets if self.case in b.members), None)
                if bucket or self.case in census.descriptions:
                    return census.descriptions.get(self.case), bucket
        return None, None

    def review(self, view: RunView) -> Review | None:
        mine = (self.case, self.version and self.version.evaluation, self.rep)
        reviews = reversed(view.inbox.read().reviews)
        return next((r for r in reviews if (r.case, r.evaluation, r.rep) == mine), None)


def score_mark(score: float | None, objective: Objective, *, is_error: bool = False) -> Content:
    if score is None:
        return Content.styled("! unscored", WARN) if is_error else Content.styled("·", MUTED)
    mark, style = ("✗", BAD) if objective.fails(score) else ("✓", GOOD)
    return Content.styled(f"{mark} {score:.3g}", style)


def whole_texts(view: RunView, subject: Subject, case: Case | None) -> dict[str, str]:
    """Each part that the case has, uncut."""
    attempt = subject.attempt(view)
    output, score = attempt.output, attempt.score
    parts: dict[str, Json] = {
        "Input": case and case.input,
        "Expected": case and case.expected,
        "Output": output and output.output,
        "Error": (output and output.error) or (score and score.error),
        "Trace": output and output.trace,
        "Reason": (score and score.justification) or None,
        "Reply": score and score.raw_reply,
    }
    return {name: _laid_out(value) for name, value in parts.items() if value is not None}


def _laid_out(value: Json) -> str:
    text = as_text(value)
    return text if len(text) <= 60 else as_text(value, indent=2)


def case_facts(view: RunView, subject: Subject, case: Case | None, *, brief: bool) -> Content:
    texts = whole_texts(view, subject, case)
    limit = 300 if brief else PREVIEW_CHARS
    shown = {name: Content(printable(text, limit=limit)) for name, text in texts.items()}
    if "Expected" in shown and "Output" in shown:
        shown["Expected"], shown["Output"] = marked(shown["Expected"].plain, shown["Output"].plain)
    if "Error" in shown:
        shown["Error"] = shown["Error"].stylize(WARN)
    for name, text in texts.items():
        if not text:
            shown[name] = Content.styled("(empty)", MUTED)
        elif len(text) > limit and not brief:
            cut = f"\n{limit:,} of {len(text):,} characters shown; o opens the whole text."
            shown[name] += Content.styled(cut, MUTED)
    if case is None:
        shown = {"Input": Content.styled("This file does not carry the case.", MUTED)} | shown
    trace, reason, reply = (shown.pop(name, None) for name in ("Trace", "Reason", "Reply"))
    scorer = "Judge" if view.state.created.judged else "Reason"
    scoring = [("Score", _judgement(view, subject)), (scorer, reason), ("Reply", reply)]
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


def _judgement(view: RunView, subject: Subject) -> Content | None:
    if subject.version is None:
        return None
    one_pass = subject.version.passes[subject.rep]
    if not one_pass.is_finished(subject.case):
        return Content.styled("no result in this version", MUTED)
    parts = [score_mark(one_pass.score(subject.case), view.state.objective, is_error=True)]
    if review := subject.review(view):
        parts.append(line("you agree", GOOD) if review.agrees else line("you disagree", WARN))
    if (census := view.census()) and subject.case in census.wrong_references:
        parts.append(line("⚑ reference marked wrong", WARN))
    return joined(parts)


def description_text(description: Description | None, bucket: Bucket | None) -> Content | None:
    tag = line(bucket.tag, "$secondary") if bucket else None
    if description is None:
        return tag
    version = f"iteration {description.iteration}" if description.iteration else "the baseline"
    source = line(f"of {version}, by {description.author}", MUTED)
    return plain(description.text, limit=PREVIEW_CHARS) + "\n" + joined([tag, source])
