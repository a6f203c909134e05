"""What a call costs: by the config's `price`, else by the genai-prices tables, else unknown."""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from llmobs_tui.engine.config.models import ModelSettings, Price
from llmobs_tui.engine.models.dialects import Tokens
from llmobs_tui.engine.models.endpoint import Endpoint

Pricer: TypeAlias = Callable[[Tokens], float]

# Nobody hosts these models themselves, so behind any gateway they cost their maker's price.
_MAKERS = {"openai": re.compile(r"gpt-(?!oss)|o\d"), "anthropic": re.compile(r"claude-")}


def find_pricer(settings: ModelSettings, endpoint: Endpoint) -> Pricer | None:
    """None when the price is unknown. Nothing is fetched: the tables ship with the library."""
    if settings.price is not None:
        return partial(_configured, settings.price)
    if not settings.name:
        return None
    own_name = settings.name.rpartition("/")[2]
    at_this_address = partial(_listed, settings.name, address=endpoint.address)
    pricers: list[Pricer] = [] if endpoint.is_loopback else [at_this_address]
    pricers += [
        partial(_listed, own_name, maker=maker)
        for maker, names in _MAKERS.items()
        if names.match(own_name)
    ]
    return next(filter(_knows_the_model, pricers), None)


def _knows_the_model(pricer: Pricer) -> bool:
    try:
        pricer(Tokens(1, 1))
    except LookupError:
        return False
    return True


def _configured(price: Price, tokens: Tokens) -> float:
    return (tokens.input * price.input + tokens.output * price.output) / 1e6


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
    if maker is not None:
        return float(calc_price(usage, name, provider_id=maker).total_price)
    return float(calc_price(usage, name, provider_api_url=address).total_price)
