"""Addresses of servers, as settings give them."""

from ipaddress import ip_address
from urllib.parse import SplitResult, urlsplit


def http_parts(url: str) -> SplitResult | None:
    """None unless it is an http or https address with a host and a usable port."""
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return None
    return parts if is_usable else None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
