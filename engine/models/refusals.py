"""What a server's error means for us: wait, try again, skip this request, or fetch a person."""

import re
from collections.abc import Mapping
from contextlib import suppress

from llmobs_tui.engine.base.json_input import parse_json
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.retries import requested_wait
from llmobs_tui.engine.base.values import as_text, shorten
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
# OpenAI's 429 for one request that is bigger than a whole minute's allowance.
_NEVER_FITS = "Request too large for"
_OVERLOADED = 529


class Unreachable(ModelError):
    """No connection. Worth another try, but when it lasts, no request can work."""


def refusal(endpoint: Endpoint, status: int, headers: Mapping[str, str], body: str) -> ModelError:
    said = f"{endpoint.address} answered {status}: {servers_words(body)}"
    # Gateways fill x-ratelimit-reset in units of their own, so only the standard header counts.
    wait = requested_wait(headers) if "retry-after" in headers else None
    if status == 402 or _OUT_OF_QUOTA.search(body):
        return ModelError(f"{said} The account is out of quota or credit.", "access")
    if status in (401, 403):
        return ModelError(f"{said} {endpoint.key_advice}", "access")
    if 300 <= status < 400:
        advice = "Redirects are not followed, as the key would go along. Correct `base_url`."
        return ModelError(f"{said} {advice}", "access")
    if status in (404, 405, 501):
        advice = "Check the model's `name`, and `base_url`, which often ends in /v1."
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
    for name in ("error", "message", "detail"):
        if isinstance(said, dict) and said.get(name):
            said = said[name]
    words = shorten(" ".join(redact(as_text(said))[:2000].split()), 300) or "no reason given"
    return words if words.endswith((".", "…", "!", "?")) else f"{words}."
