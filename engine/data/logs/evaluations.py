"""The logs of Inspect AI and promptfoo. Each repeat of a test, under each prompt, is a row."""

from collections.abc import Iterator
from dataclasses import replace

from llmobs_tui.engine.core.conversation import Conversation, Message, ends_in_answer, text_of
from llmobs_tui.engine.core.messages import (
    at,
    chat_messages,
    objects,
    reply_messages,
    request_messages,
    said,
    words,
)
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.data.logs.options import score_or_none
from llmobs_tui.engine.data.logs.rows import error_text, id_text
from llmobs_tui.engine.data.logs.spans import SourceScore, usage_of

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_ATTACHMENT = "attachment://"
_ERRORED = 2  # promptfoo's `failureReason`; its `error` is also set by an assertion that failed
_REFERENCES = ("equals", "contains", "icontains", "starts-with", "similar", "factuality")


def with_scores(conversation: Conversation, scores: list[SourceScore], name: str) -> Conversation:
    """The last score of that name is the conversation's. All are kept in its metadata."""
    if not scores:
        return conversation
    last = {each.name: each for each in scores if each.value is not None}
    main = last.get(name, SourceScore(name, None))
    metadata = conversation.metadata | {"scores": {key: each.value for key, each in last.items()}}
    return replace(
        conversation, score=score_or_none(main.value), reason=main.reason, metadata=metadata
    )


def is_inspect(record: dict[str, Json]) -> bool:
    return "version" in record and isinstance(record.get("eval"), dict)


def inspect_samples(log: dict[str, Json]) -> Iterator[dict[str, Json]]:
    if not log.get("samples"):
        raise ValueError("this log of Inspect's was written without its samples")
    yield from objects(log["samples"], "samples")


def read_sample(sample: dict[str, Json], about: dict[str, Json], score: str | None) -> Conversation:
    error = error_text(sample.get("error"))
    given = _attached(sample.get("messages") or sample.get("input"), sample.get("attachments"))
    messages = chat_messages(given) if isinstance(given, list) else [said("user", words(given))]
    # An agent can submit its answer by a tool. After an error, the output is an earlier step's.
    answer = words(at(sample, "output", "completion"))
    spoken = [text_of(message) for message in messages if message["role"] == "assistant"]
    if answer and not (error or ends_in_answer(messages) or spoken[-1:] == [answer]):
        messages.append(said("assistant", answer))
    name, epoch = id_text(sample.get("id")), sample.get("epoch", 1)
    metadata = _fields(sample.get("metadata")) | _present(
        task=about.get("task"),
        model=about.get("model"),
        epoch=epoch,
        started=sample.get("started_at"),
        ended=sample.get("completed_at"),
        limit=sample.get("limit"),
    )
    for used in _fields(sample.get("model_usage")).values():
        usage = usage_of(
            *(at(used, key) for key in ("input_tokens", "output_tokens", "total_cost"))
        )
        for key, amount in usage.items():
            so_far = metadata.get(key)
            metadata[key] = amount + (so_far if isinstance(so_far, int | float) else 0)
    conversation = Conversation(
        name if epoch == 1 else f"{name}-epoch-{epoch}",
        messages,
        error,
        expected=sample.get("target") or None,
        metadata=metadata,
    )
    scores = list(_inspect_scores(_fields(sample.get("scores"))))
    # The first scorer is the one that Inspect itself shows, and the same for every sample.
    listed = [words(each.get("name")) for each in objects(about.get("scorers"), "scorers")]
    first = next(iter(listed or [each.name for each in scores]), "")
    return with_scores(conversation, scores, score or first)


def _inspect_scores(scores: dict[str, Json]) -> Iterator[SourceScore]:
    for scorer, score in scores.items():
        value, reason = at(score, "value"), words(at(score, "explanation"))
        parts = value if isinstance(value, dict) else {"": value}
        for part, each in parts.items():
            grade = _GRADES.get(each, each) if isinstance(each, str) else each
            yield SourceScore(f"{scorer}.{part}" if part else scorer, grade, reason)


def _attached(value: Json, attachments: Json) -> Json:
    if not attachments:
        return value
    if isinstance(value, list):
        return [_attached(item, attachments) for item in value]
    if isinstance(value, dict):
        return {key: _attached(item, attachments) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(_ATTACHMENT):
        return at(attachments, value.removeprefix(_ATTACHMENT)) or value
    return value


def is_promptfoo(record: dict[str, Json]) -> bool:
    is_file = isinstance(at(record, "results", "results"), list) and "version" in record["results"]
    return is_file or {"testIdx", "promptIdx"} <= record.keys()


def promptfoo_rows(record: dict[str, Json]) -> list[dict[str, Json]]:
    """Its JSONL output has a row a line."""
    return [record] if "testIdx" in record else objects(at(record, "results", "results"), "results")


def read_promptfoo(row: dict[str, Json], score: str | None) -> Conversation:
    response, test = row.get("response"), row.get("testCase")
    prompt = at(response, "prompt") or at(row, "prompt", "raw") or row.get("vars")
    messages = request_messages(prompt) or ([said("user", prompt)] if prompt else [])
    has_failed = row.get("failureReason") == _ERRORED or bool(at(response, "error"))
    cause = error_text(at(response, "error") or row.get("error")) or "The test ended in an error."
    name = id_text(at(test, "description"))
    if name and row.get("promptIdx"):
        name += f"-prompt-{row['promptIdx']}"
    references = [
        each["value"]
        for each in objects(at(test, "assert"), "assert")
        if each.get("type") in _REFERENCES and "value" in each
    ]
    tokens = at(response, "tokenUsage")
    conversation = Conversation(
        name or id_text(row.get("id")),
        messages + _promptfoo_reply(at(response, "output")),
        cause if has_failed else None,
        expected=references[0] if len(references) == 1 else references or None,
        metadata=_fields(at(test, "metadata"))
        | _present(
            model=at(row, "provider", "label") or at(row, "provider", "id"),
            prompt=at(row, "prompt", "label"),
            testIdx=row.get("testIdx"),
            promptIdx=row.get("promptIdx"),
            vars=row.get("vars"),
            success=row.get("success"),
            latency_ms=row.get("latencyMs"),
        )
        | usage_of(at(tokens, "prompt"), at(tokens, "completion"), row.get("cost")),
    )
    reason = words(at(row, "gradingResult", "reason"))
    given = _fields(row.get("namedScores")) | {key: row.get(key) for key in ("success", "score")}
    scores = [SourceScore(key, value, reason) for key, value in given.items()]
    return conversation if has_failed else with_scores(conversation, scores, score or "score")


def _promptfoo_reply(output: Json) -> list[Message]:
    if output is None:
        return []
    parts = [output] if at(output, "type") in ("tool_use", "function") else output
    return (None if isinstance(output, str) else reply_messages(parts)) or [
        said("assistant", output)
    ]


def _fields(value: Json) -> dict[str, Json]:
    return value if isinstance(value, dict) else {}


def _present(**fields: Json) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value is not None}
