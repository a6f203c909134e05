"""The census with no key: code or a small model describes, and embeddings group."""

import re
from collections.abc import Collection, Mapping, Sequence

from llmobs_tui.engine.core.buckets import Bucket
from llmobs_tui.engine.core.case import Failure
from llmobs_tui.engine.core.conversation import (
    is_chat,
    messages_of,
    prompt_text,
    reports_error,
    text_of,
)
from llmobs_tui.engine.models.local.files import EMBEDDER, chat_model
from llmobs_tui.engine.models.local.generation import LineTask, LineWriter, embed_through, excerpt
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.review.describer import DescriberReply
from llmobs_tui.engine.review.mismatches import describe_in_code

# The model reads about 150 tokens a second, and loses the thread in a long case.
_PART_CHARS = 400
_INSTRUCTION = "Say in one sentence what the output does. State facts only."
_AGAINST_REFERENCE = LineTask(
    _INSTRUCTION,
    [
        (
            "Input: When does the pool open?\n"
            "Reference: The pool opens at 7 am.\n"
            "Output: Swimming is great exercise for all ages!\n"
            "What does the output do?",
            "The output praises swimming and gives no time.",
        ),
        (
            "Input: Name the author of Emma.\n"
            "Reference: Emma was written by Jane Austen.\n"
            "Output: Please visit our library desk.\n"
            "What does the output do?",
            "The output sends the user elsewhere and gives no name.",
        ),
    ],
    max_tokens=40,
)
_AGAINST_CRITERIA = LineTask(
    _INSTRUCTION,
    [
        (
            "Input: When does the pool open?\n"
            "Criteria: The answer gives a time.\n"
            "Output: Swimming is great exercise for all ages!\n"
            "What does the output do?",
            "The output praises swimming and gives no time.",
        ),
        (
            "Input: Name the author of Emma.\n"
            "Criteria: The answer names a person.\n"
            "Output: Please visit our library desk.\n"
            "What does the output do?",
            "The output sends the user elsewhere and gives no name.",
        ),
    ],
    max_tokens=40,
)


class EmbeddedDescriber:
    def __init__(self, meter: Meter, *, name: str | None = None, evaluators: str = "") -> None:
        self._writer = LineWriter(chat_model(name), meter, "describer")
        self._evaluators = evaluators

    async def describe(self, failure: Failure, notes: Sequence[str]) -> DescriberReply:
        failure = _end_of_conversation(failure)
        if described := describe_in_code(failure):
            return DescriberReply(*described)
        has_reference = failure.expected is not None
        parts = {
            "Input": failure.input,
            "Reference": failure.expected,
            "Criteria": None if has_reference else self._evaluators or None,
            "Trace": failure.trace,
            "Scorer": None if has_reference else failure.justification or None,
            "Output": failure.output,
        }
        question = "".join(
            f"{heading}: {excerpt(prompt_text(part), _PART_CHARS)}\n"
            for heading, part in parts.items()
            if part is not None
        )
        form = _AGAINST_REFERENCE if has_reference else _AGAINST_CRITERIA
        line = await self._writer.write(form, question + "What does the output do?", notes)
        return DescriberReply(line, self._writer.label)


def _end_of_conversation(failure: Failure) -> Failure:
    """One answer, the turn that it answers and the last tool that failed: all that fits."""
    messages = messages_of(failure.input, failure.trace, failure.output)
    if messages is None:
        return failure
    output, until = failure.output, len(messages)
    replies = [p for p, m in enumerate(messages) if m.get("role") == "assistant" and text_of(m)]
    failed = [place for place, each in enumerate(messages) if reports_error(each)]
    # A reference is for the final answer. Without one, what was said of a failed tool tells most.
    if failure.expected is None and failed and (after := [p for p in replies if p > failed[-1]]):
        output, until = text_of(messages[after[0]]), after[0]
    # A log often ends with the user's goodbye, which is no question left without an answer.
    elif output is None and replies:
        output, until = text_of(messages[replies[-1]]), replies[-1]
    asked = [text_of(each) for each in messages[:until] if each.get("role") == "user"]
    other_trace = None if is_chat(failure.trace) else failure.trace or None
    return failure.replace(
        input=asked[-1] if asked else text_of(messages[0]),
        trace=f"A tool failed: {text_of(messages[failed[-1]])}" if failed else other_trace,
        output=output,
    )


class EmbeddedSynthesizer:
    def __init__(self, meter: Meter, observed: Collection[str] = ()) -> None:
        """`observed` are the cases whose description is a person's."""
        self._meter = meter
        self._observed = observed

    @property
    def author(self) -> str:
        return EMBEDDER.label

    async def group(self, descriptions: Mapping[str, str], known: Sequence[Bucket]) -> list[Bucket]:
        # NumPy comes with the `local` extra, which a run on a hosted model may lack.
        from llmobs_tui.engine.review.clustering import gist, group_by_meaning

        # Only a first sentence is embedded, and a person's point may come in the second.
        descriptions = {
            case: re.sub(r"[.!?]+\s+", "; ", text) if case in self._observed else text
            for case, text in descriptions.items()
        }
        texts = [*descriptions.values(), *(bucket.definition for bucket in known)]
        gists = list(dict.fromkeys(map(gist, texts)))
        vectors = await embed_through(self._meter, "synthesizer", gists)
        by_gist = dict(zip(gists, vectors, strict=True))
        return group_by_meaning(descriptions, known, by_gist, self._observed)
