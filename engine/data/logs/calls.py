"""Logs with one call to a model a row: an app's own, a gateway's such as LiteLLM's, or a batch."""

import re
from base64 import b64decode
from collections.abc import Iterator
from hashlib import sha256

from llmobs_tui.engine.core.conversation import DOUBTS
from llmobs_tui.engine.core.messages import (
    at,
    choices_in,
    failure_in,
    first_of,
    looks_like_chat,
    mapping,
    payload,
    to_str,
    tokens_in,
)
from llmobs_tui.engine.core.messages.bodies import why_no_answer, with_automatic_calls
from llmobs_tui.engine.core.messages.streams import Stream
from llmobs_tui.engine.core.values import Fields, Json, as_text, shorten
from llmobs_tui.engine.data.columns import cell_of, id_text
from llmobs_tui.engine.data.logs.format import Context, LogFormat
from llmobs_tui.engine.data.logs.rows import (
    OF_A_REPLY,
    answers_in,
    conversation_id,
    error_text,
    time_of,
)
from llmobs_tui.engine.data.logs.spans import NO_END, SourceScore, Span, usage_of

_REQUESTS = ["request", "request_body", "proxy_server_request", "body", "params"]
_RESPONSES = ["response", "response_body", "result"]
_BESIDE_MESSAGES = (
    *("messages", "contents", "system", "systemInstruction", "config"),
    *("tools", "model", "model_parameters"),
)
_OF_RESPONSES = ("instructions", "previous_response_id")
_WRAPPED_ID = "resp_bGl0ZWxsbTp"  # "litellm:" in base64
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NO_CHAT = re.compile("embedding|moderation|rerank|transcription|speech|image")
_TWO_BATCHES = (
    "Several batches have its `custom_id`, so its answer may be another's. Import each by itself."
)
_REDACTED = "redacted-by-litellm"


def _is_call(record: Fields) -> bool:
    if "custom_id" in record and ("result" in record or {"response", "error"} <= record.keys()):
        return "messages" not in record and "input" not in record
    if _is_litellm(record) or _is_bedrock(record):
        return True
    if (request := _sent(record)) is None:
        has_chat = "messages" in record or "contents" in record
        return has_chat and "score" not in record and _is_response(_response(record))
    if looks_like_chat(request):
        return _is_response(_response(record))
    if not isinstance(request, dict):
        return False
    is_prompt = "model" in request and bool(request.keys() & {"input", "prompt", "contents"})
    return is_prompt or isinstance(first_of(request, "messages", "contents"), list)


def _is_litellm(record: Fields) -> bool:
    return "call_type" in record and ("spend" in record or "response_cost" in record)


def _is_bedrock(record: Fields) -> bool:
    return record.get("schemaType") == "ModelInvocationLog"


def _body(record: Fields, side: str) -> Json:
    """Of Bedrock's invocation logs. A large one is only named, and so comes to be unread."""
    body, elsewhere = (at(record, side, f"{side}Body{form}") for form in ("Json", "S3Path"))
    if side == "input" and isinstance(body, dict) and "modelId" in record:
        return {"modelId": record["modelId"]} | body
    return body or (elsewhere and {"s3_path": elsewhere})


def _sent(record: Fields) -> Json:
    request = payload(cell_of(record, _REQUESTS)) or _body(record, "input")
    return payload(at(request, "body")) or request or None


def _request(record: Fields) -> Json:
    beside = {key: payload(record[key]) for key in _BESIDE_MESSAGES if key in record}
    settings = mapping(beside.get("model_parameters"))
    beside |= {key: settings[key] for key in _OF_RESPONSES if settings.get(key)}
    return _sent(record) or (beside if beside.get("messages") or beside.get("contents") else None)


def _response(record: Fields) -> Json:
    logged = cell_of(record, _RESPONSES) or _body(record, "output")
    response = payload(logged)
    is_wrapped = first_of(response, *OF_A_REPLY, "body", "error") is not None
    if response and isinstance(logged, str) and not (is_wrapped or choices_in(response)):
        return logged  # the model's own text, which may be JSON
    if at(response, "type") == "succeeded":  # in Anthropic's batches
        return at(response, "message")
    return payload(at(response, "body")) or response


def _is_response(value: Json) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    return first_of(value, "choices", "candidates") is not None or at(value, "type") == "message"


def _read(record: Fields, context: Context) -> Iterator[Span]:
    """Each call is a trace of its own. The spool joins those that go on from one another."""
    tried = context.options.tried
    request, response = _request(record), _response(record)
    if _NO_CHAT.search(to_str(record.get("call_type"))) or at(response, "object") == "list":
        return
    if _is_litellm(record) and _REDACTED in to_str(request):
        request = response = None
    head = response[0] if isinstance(response, list) and response else response
    given = cell_of(record, ["custom_id", *tried["id"]]) or at(head, "id")
    given = given or cell_of(record, ["request_id"])
    content = sha256(as_text(record).encode()).digest()[:12]
    name = id_text(given) or "c" + content.hex()[:11]
    # Rotated logs overlap. With neither an id nor a time, the same call may have been made twice.
    start = time_of(record) or time_of(head)
    if start and given:
        context.seen[content] += 1
        if context.seen[content] > 1:
            return
    # A batch's requests and responses lie in two files, and the next batch has the same ids.
    context.seen[name, request is None] += 1
    doubts = []
    if (copy := context.seen[name, request is None]) > 1:
        if "custom_id" in record and (request is None or not response):
            doubts = [_TWO_BATCHES]
            yield Span(name, name, kind="llm", session=name, metadata={DOUBTS: doubts})
        name = f"{name}-{copy}"
    span = Span(name, name, kind="llm", input=with_automatic_calls(request, response), start=start)
    span.error = _failure(record, response)
    choices = [] if span.error else answers_in(response)
    span.output = choices[0] if choices else None
    span.session = name if "custom_id" in record else _session(record, request)
    span.call_id = _providers_id(at(head, "id"))
    # LiteLLM's proxy encrypts the ids that it gives out, and keeps the one that it was sent.
    follows = first_of(request, "_litellm_addressed_response_id", "previous_response_id")
    span.follows, span.instructions = _providers_id(follows), at(request, "instructions")
    span.model = to_str(at(head, "model") or first_of(request, "model", "modelId"))
    cost = cell_of(record, ["spend", "response_cost", "cost_usd"])
    span.usage = usage_of(None, None, cost) | (tokens_in(response) or tokens_in(record))
    if _is_bedrock(record):
        counts = (at(record, side, f"{side}TokenCount") for side in ("input", "output"))
        span.usage = usage_of(*counts) | span.usage
    span.metadata = _metadata(record, [*tried["score"]]) | ({DOUBTS: doubts} if doubts else {})
    if isinstance(response, list) and (stream := Stream(response)).parts:
        if span.error:
            span.metadata["partial_reply"] = stream.messages()
        elif stream.awaits_end:
            span.metadata[DOUBTS] = [NO_END]
    if choices[1:]:
        span.metadata["other_choices"] = choices[1:]
    if (score := cell_of(record, tried["score"])) is not None:
        reason = to_str(cell_of(record, tried["justification"]))
        span.scores = [SourceScore(tried["score"][0], score, reason)]
    yield span


def _providers_id(given: Json) -> str:
    """LiteLLM wraps that of a response, together with the model's."""
    if not (text := to_str(given)).startswith(_WRAPPED_ID):
        return text
    inner = b64decode(f"{text.removeprefix('resp_')}==").decode(errors="replace")
    return inner.rpartition("response_id:")[2]


def _metadata(record: Fields, scores: list[str]) -> Fields:
    taken = {
        *_REQUESTS,
        *_RESPONSES,
        "messages",
        "contents",
        "system",
        "tools",
        "id",
        "error",
        *scores,
    }
    if _body(record, "input"):
        taken |= {"input", "output"}
    return {key: value for key, value in record.items() if key.lower() not in taken}


def _session(record: Fields, request: Json) -> str:
    session = conversation_id(record) or conversation_id(at(request, "metadata"))
    kept = at(request, "conversation")  # by OpenAI, for the Responses API
    session = session or id_text(at(kept, "id") if isinstance(kept, dict) else kept)
    # LiteLLM makes up a session for each call whose caller named none.
    is_made_up = _is_litellm(record) and _UUID.fullmatch(session)
    if is_made_up and session not in to_str([request, record.get("metadata")]):
        return "" if session == record.get("trace_id") or _sent(record) else session
    return session


def _failure(record: Fields, response: Json) -> str | None:
    about = record.get("error_information") or at(
        payload(record.get("metadata")), "error_information"
    )
    error = cell_of(record, ["error", "error_str", "errorCode"]) or at(about, "error_message")
    if text := error_text(error or at(response, "error", "error")) or failure_in(response):
        return text
    status = at(payload(cell_of(record, _RESPONSES)), "status_code")
    status = status or cell_of(record, ["status_code", "http_status", "status"])
    if isinstance(status, int) and status >= 400:
        return f"Status {status}: {shorten(to_str(response), 500)}"
    if "processed_time" in record and record.get("status"):  # in Vertex's batches
        return to_str(record["status"])
    if reason := why_no_answer(response):
        return reason
    outcome = at(record, "result", "type") or record.get("status")
    if outcome in ("canceled", "expired"):
        return f"The request was {outcome}."
    return "The request failed." if outcome == "failure" else None


FORMAT = LogFormat("calls", "calls to a model (LiteLLM's too)", _is_call, _read)
