"""The recall scorer: how much of the reference the app found, and gave to its model."""

from collections.abc import Iterator, Sequence

from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.conversation import is_chat, text_of
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.messages import payload
from llmobs_tui.engine.core.values import Json, as_text, listed
from llmobs_tui.engine.data.logs.trace import texts_in
from llmobs_tui.engine.evaluation.scorers.build import Answer, BuiltInScorer
from llmobs_tui.engine.evaluation.scorers.reading import UnusableReference, quoted, tidy
from llmobs_tui.engine.evaluation.scorers.text import holds, required_phrases


class Recall(BuiltInScorer):
    async def grade(self, case: Case, answer: Answer, notes: Sequence[str]) -> Score | Unscored:
        if (wanted := self._wanted(case)) in (None, ""):
            return Unscored("The case has nothing that was to be retrieved.")
        if answer.trace is None:
            return Unscored("The app gave no trace, and no call to a model was seen.")
        phrases = required_phrases(wanted)
        said = [text_of(each) for each in case.input] if is_chat(case.input) else case.input
        # The question is in the prompt too, and was not retrieved.
        asked = [t for t in map(_flat, texts_in(said)) if any(_flat(p) in t for p in phrases)]
        context = "\n".join(_context_in(answer.trace, asked))
        if missing := [quoted(phrase) for phrase in phrases if not holds(context, _flat(phrase))]:
            return Score(1 - len(missing) / len(phrases), f"Not retrieved: {listed(missing)}.")
        return Score(1.0, "All of it was retrieved.")

    def check_reference(self, case: Case) -> None:
        if not self.metric.column:
            required_phrases(case.expected)

    def check_settings(self, cases: Sequence[Case]) -> None:
        for case in (each for each in cases if self._wanted(each) not in (None, "")):
            try:
                required_phrases(self._wanted(case))
            except UnusableReference as fault:
                raise InputError(f"What case {case.id} is to retrieve {fault}.") from None

    def _wanted(self, case: Case) -> Json:
        column = self.metric.column
        return (case.metadata or {}).get(column) if column else case.expected


def _flat(text: str) -> str:
    """Passages are often wrapped anew."""
    return " ".join(tidy(text).casefold().split())


def _context_in(trace: Json, asked: list[str]) -> Iterator[str]:
    """Without the model's own words, which may be right from memory."""
    if not is_chat(trace):
        yield from map(_flat, (*texts_in(trace), as_text(trace)))
        return
    for message in (each for each in trace if each["role"] != "assistant"):
        document = payload(text := text_of(message))  # in JSON, quotes and accents are escaped
        for part in map(_flat, [text, *texts_in(document if document != text else None)]):
            for question in asked if message["role"] != "tool" else ():
                part = "\n".join(part.rsplit(question, 1))
            yield part
