"""What a reply from Datadog means: whether to try again, when, and what to show of it."""

import random

from llmobs_tui.engine.base.json_input import parse_json
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import as_text, shorten

ATTEMPTS = 3
LONGEST_WAIT_S = 30.0  # a server that asks for more gets its request at the next retry
SNIPPET_BYTES = 512


def is_retriable(status: int | None) -> bool:
    """None stands for a network error or a timeout."""
    return status is None or status in (408, 425, 429) or status >= 500


def backoff(attempt: int) -> float:
    """Seconds to wait after attempt number `attempt`, from 1."""
    return min(1.0, 0.1 * 1.5 ** (attempt - 1)) * random.uniform(0.5, 1.5)


def snippet(reply: str) -> str:
    """The start of a reply. Keys are masked first, so that the cut cannot leave half of one."""
    return redact(reply).encode(errors="replace")[:SNIPPET_BYTES].decode(errors="ignore")


def error_text(status: int, reply: str, longest: int = 200) -> str:
    """'HTTP 403: Forbidden', from either form of Datadog's `errors` list or from plain text."""
    try:
        said = "; ".join(
            as_text(
                each.get("detail") or each.get("title") or each if isinstance(each, dict) else each
            )
            for each in parse_json(reply)["errors"]
        )
    except (ValueError, LookupError, TypeError):
        said = reply
    said = shorten(" ".join(redact(said).split()), longest)
    return f"HTTP {status}: {said}" if said else f"HTTP {status}"
