"""What a server's error means for us: wait, try again, skip this request, or fetch a person."""

import re
from collections.abc import Mapping
from contextlib import suppress

from llmobs_tui.engine.core.http import retry_after
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import as_text, on_one_line, shorten
from llmobs_tui.engine.models.chat import ModelError
from llmobs_tui.engine.models.endpoint import Endpoint

# Providers send these under 400 or 429, although no other request would fare better.
_OUT_OF_QUOTA = re.compile(
    r"insufficient_quota|billing_hard_limit|credit_balance_exhausted|spend_limit"
    r"|credit balance is too low|your specified (workspace )?API usage limits"
)
_BAD_SETTING = re.compile(
    r"model_not_found|invalid model|unsupported_parameter|unsupported_value|unknown_parameter",
    re.IGNORECASE,
)
# OpenRouter's 403 for one input that its moderation or a guardrail turned away.
_FLAGGED = re.compile(r"flagged|content_policy_violation|Request blocked")
# Gemini and xAI send these under 400.
_BAD_KEY = re.compile(r"valid API key|API key expired|Incorrect API key", re.IGNORECASE)
_ONLY_RESPONSES = "only supported in v1/responses"
# OpenAI's 429 for one request that is bigger than a whole minute's allowance.
_NEVER_FITS = "Request too large for"
_OVERLOADED = 529


class Unreachable(ModelError):
    """No connection. Worth another try, but when it lasts, no request can work."""


class KeyRefused(ModelError):
    """The server does not take this key."""


class KeyExpired(KeyRefused):
    """Worth one more try, since a new key can be had."""


def refusal(endpoint: Endpoint, status: int, headers: Mapping[str, str], body: str) -> ModelError:
    words = servers_words(body)
    said = f"{endpoint.address} answered {status}: {words}"
    # Gateways fill x-ratelimit-reset in units of their own, so only the standard header counts.
    wait = retry_after(headers)
    # First, because this body quotes the input, in which any words may stand.
    if status == 403 and _FLAGGED.search(body):
        return ModelError(said, "request")
    if status == 402 or _OUT_OF_QUOTA.search(body):
        return ModelError(f"{said} The account is out of quota or credit.", "access")
    if status in (401, 403) or (status == 400 and _BAD_KEY.search(words)):
        return KeyRefused(f"{said} {endpoint.key_advice}", "access")
    if _ONLY_RESPONSES in words:
        return ModelError(f'{said} Set `api = "responses"` for this model.', "access")
    if 300 <= status < 400:
        advice = "Redirects are not followed, as the key would go along."
        return ModelError(f"{said} {advice} Correct {endpoint.address_setting}.", "access")
    if status in (404, 405, 501):
        advice = (
            f"Check the model's `name`, and {endpoint.address_setting}, which often ends in /v1."
        )
        return ModelError(f"{said} {advice}", "access")
    if status in (429, _OVERLOADED) and _NEVER_FITS not in body:
        return ModelError(said, "rate_limit", retry_after=wait)
    if status in (408, 409) or status >= 500:
        return ModelError(said, "transient", retry_after=wait)
    if _BAD_SETTING.search(body):
        return ModelError(f"{said} Check the model's `name` and `params`.", "access")
    return ModelError(said, "request")


def servers_words(body: str) -> str:
    """The message in an error's body, as one short sentence with no key in it."""
    said = body
    with suppress(ValueError):
        said = parse_json(body)
    if isinstance(said, list) and len(said) == 1:  # as Google wraps its errors
        said = said[0]
    for name in ("error", "message", "detail"):
        if isinstance(said, dict) and said.get(name):
            said = said[name]
    words = shorten(on_one_line(redact(as_text(said))[:2000]), 300) or "no reason given"
    return words if words.endswith((".", "…", "!", "?")) else f"{words}."
