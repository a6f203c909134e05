"""What a server's refusal means: for this request alone, or for every one."""

import re
from collections.abc import Collection, Mapping

from llmobs_tui.engine.core.http import error_text, retry_after
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.models.chat import KeyRefused, ModelError, SettingRefused, Unexplained
from llmobs_tui.engine.models.endpoint import Endpoint

# Providers send these under 400 or 429, although no other request would do better.
_OUT_OF_QUOTA = re.compile(
    r"insufficient_quota|billing_hard_limit|credit_balance_exhausted|spend_limit"
    r"|credit balance is too low|your specified (workspace )?API usage limits"
)
_OVER_BUDGET = re.compile(r"budget_exceeded|ExceededBudget|Budget has been exceeded")
_BAD_SETTING = re.compile(
    r"model_not_found|invalid model|unsupported_parameter|unsupported_value|unknown_parameter"
    r"|model identifier is invalid|on-demand throughput",
    re.IGNORECASE,
)
# OpenRouter's 403 for one input that its moderation or a guardrail rejected.
_FLAGGED = re.compile(r"flagged|content_policy_violation|Request blocked")
# These are one input's fault, although they may name a setting such as `max_tokens`.
_OF_THE_INPUT = re.compile(
    r"context.(length|limit|window|size)|too long|request.too.large|input token count"
    r"|content.(filter|policy|management)|flagged",
    re.IGNORECASE,
)
# Gemini and xAI send these under 400.
_BAD_KEY = re.compile(r"valid API key|API key expired|Incorrect API key", re.IGNORECASE)
_NEEDS_RESPONSES = re.compile(r"(only supported in|use) /?v1/responses", re.IGNORECASE)
# OpenAI's 429 for one request that is bigger than a whole minute's allowance.
_NEVER_FITS = "Request too large for"
_OVERLOADED = 529


def refusal(
    endpoint: Endpoint, params: Collection[str], status: int, headers: Mapping[str, str], body: str
) -> ModelError:
    """`params` are the names of the request's settings, unless they are known to work."""
    words = error_text(body)
    said = f"{endpoint.address} answered {status}: {words}"
    # Gateways fill x-ratelimit-reset in units of their own, so only the standard header counts.
    wait = retry_after(headers)
    # First, because this body quotes the input, which may hold any words.
    if status == 403 and _FLAGGED.search(body):
        return ModelError(said, "request")
    if _OVER_BUDGET.search(body):
        return SettingRefused(f"{said} The gateway's budget is used up (budget_exceeded).")
    if status == 402 or _OUT_OF_QUOTA.search(body):
        return SettingRefused(f"{said} The account is out of quota or credit.")
    if status in (401, 403) or (status == 400 and _BAD_KEY.search(words)):
        return KeyRefused(f"{said} {endpoint.key_advice}", "access")
    if _NEEDS_RESPONSES.search(words):
        return SettingRefused(f'{said} Set `api = "responses"` for this model.')
    if 300 <= status < 400:
        advice = "Redirects are not followed, as the key would go along."
        return ModelError(f"{said} {advice} Correct {endpoint.address_setting}.", "access")
    if status in (404, 405, 501):
        return ModelError(f"{said} Check the model's `name`, and {endpoint.place_advice}", "access")
    if status in (429, _OVERLOADED) and _NEVER_FITS not in body:
        return ModelError(said, "rate_limit", retry_after=wait)
    if status in (408, 409) or status >= 500:
        return ModelError(said, "transient", retry_after=wait)
    if _OF_THE_INPUT.search(body):
        return ModelError(said, "request")
    if named := [name for name in params if re.search(rf"\b{re.escape(name)}\b", words)]:
        return SettingRefused(f"{said} Change or remove `{named[0]}` in the model's `params`.")
    if _BAD_SETTING.search(body):
        return SettingRefused(f"{said} Check the model's `name` and `params`.")
    return Unexplained(said)


def late_status(document: Json) -> int | None:
    """A server that sends its status line early puts a later error in the body."""
    match document:
        case {"error": {"code": int(status)}} if status >= 400 and not document.get("choices"):
            return status
        case {"status": "failed", "error": {"code": "server_error"}}:
            return 500
        case {"status": "failed", "error": {"code": "rate_limit_exceeded"}}:
            return 429
    return None
