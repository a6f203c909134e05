"""What a model's tokens cost. Nothing is fetched: the tables ship with the library."""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeAlias
from urllib.parse import urlsplit

from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.models.dialects import Tokens
from llmobs_tui.engine.models.endpoint import is_this_machine

Pricer: TypeAlias = Callable[[Tokens], float]
# Nobody hosts these models themselves, so behind any gateway they cost their maker's price.
_MAKERS = {
    "openai": re.compile(r"gpt-(?!oss)|o\d|text-embedding-(3|ada)"),
    "anthropic": re.compile(r"claude-"),
    "google": re.compile(r"gemini-"),
    "aws": re.compile(r"(?:[a-z-]+\.)?(?:anthropic|openai|amazon)\."),  # Bedrock's own names
}
_DEARER_TIERS = ("priority", "fast", "ultrafast")
# Anthropic's rates for its cache, as parts of the price of input.
_CACHE_READ, _CACHE_WRITE = 0.1, 1.25


def find_pricer(settings: ModelSettings, address: str) -> Pricer | None:
    """None when the price is unknown."""
    if settings.price is not None:
        return partial(_configured, settings)
    if not settings.name:
        return None
    own_name = settings.name.rpartition("/")[2]
    names = () if is_this_machine(urlsplit(address).hostname or "") else (settings.name, own_name)
    pricers = [partial(_listed, name, address=address) for name in names]
    pricers += [
        partial(_listed, own_name, maker=maker)
        for maker, names in _MAKERS.items()
        if names.match(own_name)
    ]
    return next(filter(_knows_the_model, pricers), None)


def tier_asked_for(settings: ModelSettings) -> str:
    return str(settings.params.get("service_tier") or settings.params.get("speed") or "")


def _knows_the_model(pricer: Pricer) -> bool:
    try:
        pricer(Tokens(1, 1))
    except LookupError:
        return False
    return True


def _configured(settings: ModelSettings, tokens: Tokens) -> float:
    price = settings.price
    assert price is not None
    read = tokens.cache_read * (_CACHE_READ if settings.sdk == "anthropic" else 1)
    fresh = tokens.input - tokens.cache_read - tokens.cache_write
    billed = fresh + read + tokens.cache_write * _CACHE_WRITE
    usd = (billed * price.input + tokens.output * price.output) / 1e6
    # The stated price is that of the tier that was asked for.
    is_dearer = tokens.tier in _DEARER_TIERS and tier_asked_for(settings) not in _DEARER_TIERS
    return 2 * usd if is_dearer else usd


def _listed(
    name: str, tokens: Tokens, *, address: str | None = None, maker: str | None = None
) -> float:
    from genai_prices import Usage, calc_price

    usage = Usage(
        input_tokens=tokens.input,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
    )

    def at(tier: str) -> float:
        context = {"service_tier": tier, "speed": tier} if tier else None
        if maker is not None:
            found = calc_price(usage, name, provider_id=maker, price_context=context)
        else:
            found = calc_price(usage, name, provider_api_url=address, price_context=context)
        return float(found.total_price)

    usd = at(tokens.tier)
    # For a tier that they lack, the tables give the standard price. Most cost twice that.
    return 2 * usd if tokens.tier in _DEARER_TIERS and usd == at("") else usd
