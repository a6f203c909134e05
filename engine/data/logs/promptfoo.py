"""promptfoo's results. Each repeat of a test, under each prompt, is a row."""

from collections.abc import Iterator

from llmobs_tui.engine.core.conversation import Conversation, Message
from llmobs_tui.engine.core.messages import (
    at,
    chat_messages,
    mapping,
    objects,
    reply_messages,
    request_messages,
    text_message,
    to_str,
    without_nulls,
)
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.columns import id_text
from llmobs_tui.engine.data.logs.format import Context, Found, LogFormat, each_conversation
from llmobs_tui.engine.data.logs.rows import error_text
from llmobs_tui.engine.data.logs.spans import SourceScore, usage_of, with_scores

_ERRORED = 2  # promptfoo's `failureReason`; its `error` is also set by an assertion that failed
_REFERENCES = ("equals", "contains", "icontains", "starts-with", "similar", "factuality")


def _recognises(record: Fields) -> bool:
    is_file = isinstance(at(record, "results", "results"), list) and "version" in record["results"]
    return is_file or {"testIdx", "promptIdx"} <= record.keys()


def _read(record: Fields, context: Context) -> Iterator[Found]:
    """Its JSONL output has a row a line."""
    rows = [record] if "testIdx" in record else objects(at(record, "results", "results"), "results")
    score = context.options.columns.get("score")
    return each_conversation(rows, lambda row: _conversation(row, score))


def _conversation(row: Fields, score: str | None) -> Conversation:
    response, test = row.get("response"), row.get("testCase")
    prompt = at(response, "prompt") or at(row, "prompt", "raw") or row.get("vars")
    messages = request_messages(prompt) or ([text_message("user", prompt)] if prompt else [])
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
        messages + _reply(at(response, "output")),
        cause if has_failed else None,
        expected=references[0] if len(references) == 1 else references or None,
        metadata=mapping(at(test, "metadata"))
        | without_nulls(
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
    reason = to_str(at(row, "gradingResult", "reason"))
    given = mapping(row.get("namedScores")) | {key: row.get(key) for key in ("success", "score")}
    scores = [SourceScore(key, value, reason) for key, value in given.items()]
    return conversation if has_failed else with_scores(conversation, scores, score or "score")


def _reply(output: Json) -> list[Message]:
    if output is None:
        return []
    parts = [output] if at(output, "type") in ("tool_use", "function") else output
    return (None if isinstance(output, str) else reply_messages(parts)) or chat_messages(
        [text_message("assistant", output)]
    )


FORMAT = LogFormat("promptfoo", "promptfoo", _recognises, _read, has_main_score=True)
