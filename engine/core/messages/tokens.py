"""Tokens as each provider counts them, brought to one meaning: all that went in, and came out."""

from llmobs_tui.engine.core.messages.fields import at, first_of, mapping, payload
from llmobs_tui.engine.core.values import Json

_HOLDERS = (
    *("totalUsage", "usage", "usageMetadata", "usage_metadata", "token_usage", "tokenUsage"),
    *("tokens", "response_metadata", "llm_output", "llmOutput", "kwargs", "data"),
    *("message", "response", "metadata"),
)
_INPUTS = ("prompttokens", "inputtokens", "prompttokencount", "requesttokens", "promptevalcount")
_ALL_INPUT = ("prompttokens", "prompttokencount")  # so any rest of the total is output
_OUTPUTS = (
    *("completiontokens", "outputtokens", "candidatestokencount", "responsetokens", "evalcount"),
)
# Anthropic, Bedrock and Inspect count these beside `input_tokens`. Others have them inside it.
_CACHED = (
    *("cachereadinputtokens", "cachecreationinputtokens", "cachewriteinputtokens"),
    *("inputtokenscacheread", "inputtokenscachewrite"),
)


def tokens_in(value: Json) -> dict[str, int]:
    """`input_tokens` and `output_tokens`, where a reply, its chunks or a usage object give them.

    They include cached and reasoning tokens.
    """
    if not isinstance(value := payload(value), list | dict):
        return {}
    if isinstance(value, list):  # a stream's later counts replace its earlier ones
        counts = {key: n for event in value for key, n in _counts(event).items() if n}
    else:
        counts = _counts(value)
    given, made = first_of(counts, *_INPUTS), first_of(counts, *_OUTPUTS)
    total = first_of(counts, "totaltokens", "totaltokencount")
    if given is not None:
        if "prompttokens" not in counts and total != given + (made or 0):
            given += sum(counts.get(name, 0) for name in (*_CACHED, "tooluseprompttokencount"))
        # Only a count that leaves them out can be smaller than its cached tokens.
        if (cached := counts.get("cachedinputtokens", 0)) > given:
            given += cached
    if "thoughtstokencount" in counts:
        # Through a gateway they may be inside the other count already, which the total shows.
        if total != (given or 0) + (made or 0):
            made = (made or 0) + counts["thoughtstokencount"]
    elif counts.keys() & _ALL_INPUT and made is not None and (total or 0) > given + made:
        made = total - given  # xAI and Gemini leave reasoning out of `completion_tokens`
    found = {"input_tokens": given, "output_tokens": made}
    return {name: number for name, number in found.items() if number is not None}


def counts_thoughts(reply: Json) -> bool:
    """Whether it has Gemini's counts with their total, which settles how they add up."""
    return _counts(reply).keys() >= {"thoughtstokencount", "totaltokencount"}


def _counts(value: Json) -> dict[str, int]:
    """By their names in lower case with no underscores, so that each SDK's spelling is one."""
    fields = mapping(value)
    for name in _HOLDERS:
        if isinstance(fields.get(name), dict) and (found := _counts(fields[name])):
            return found
    counts = {}
    for name, given in fields.items():
        if "oken" in name or name.endswith("eval_count"):
            number = at(given, "total") or given
            if isinstance(number, str) and number.isdecimal() and len(number) < 15:
                number = int(number)
            if type(number) in (int, float) and 0 <= number < 1e15:
                counts[name.replace("_", "").lower()] = int(number)
    return counts if counts.keys() & {*_INPUTS, *_OUTPUTS} else {}
