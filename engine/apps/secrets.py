"""Secrets in a repository's files, which no commit and no proposer may get."""

import re
from pathlib import Path, PurePosixPath

from llmobs_tui.engine.core.redaction import MASK, without_secrets

_KEY_FILE = re.compile(
    r"\.env(rc|\..*)?|.*\.(env|pem|key|p12|pfx)|\.(netrc|npmrc|pypirc)|id_(rsa|ecdsa|ed25519)"
    r"|\.?(secrets?|credentials?)(\.(json|toml|ya?ml|ini|txt))?",
    re.IGNORECASE,
)
# A secret that a file sets, and that no variable of the run has made known.
_NAME = r"(?:password|passwd|pwd|secret|token|(?:api|access|secret).?key)"
_SETS_A_SECRET = rf"""{_NAME}["']? *[:=] *"""
# With its type, as the default of a variable, or in a header.
_BEFORE_ONE = (
    rf"""(?:{_SETS_A_SECRET}|{_NAME} *: *[\w\[\]| ]{{1,30}}= *"""
    rf"""|env\w*(?:\.get)?\(["']\w*{_NAME}["'], *)["']"""
    r"""|authorization["'\]]* *[:=,] *["']?(?:bearer|basic|token) """
)
_QUOTED_SECRET = re.compile(rf"""({_BEFORE_ONE})([^\s"'$<{{]+)(?=["'])""", re.IGNORECASE)
_BARE_SECRET = re.compile(rf"""({_SETS_A_SECRET})([^\s"'$<{{[|>].*)""", re.IGNORECASE)
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{8,}")
_OF_SETTINGS = (".yaml", ".yml", ".ini", ".cfg", ".conf", ".properties", ".toml", ".sh")

_SETTINGS_BYTES = 100_000


def is_key_file(path: str) -> bool:
    return _KEY_FILE.fullmatch(PurePosixPath(path).name) is not None


def masked_file(path: str, text: str) -> str:
    masked = without_secrets(_QUOTED_SECRET.sub(rf"\g<1>{MASK}", text))
    is_settings = path.lower().endswith(_OF_SETTINGS)
    return _BARE_SECRET.sub(rf"\g<1>{MASK}", masked) if is_settings else masked


def masked_diff(diff: str) -> str:
    """In git's form."""
    files = re.split(r"(?m)^(?=diff --git )", diff)
    return "".join(masked_file(each.partition("\n")[0].rstrip('"'), each) for each in files)


def count_keys(path: str, text: str) -> int:
    """A word that is set as a `token` or a `password` may be no secret, and so does not count."""
    text, before = without_secrets(text), text.count(MASK)
    patterns = [_QUOTED_SECRET, *[_BARE_SECRET] * path.lower().endswith(_OF_SETTINGS)]
    values = (found[2].strip() for each in patterns for found in each.finditer(text))
    return text.count(MASK) - before + sum(bool(_LIKE_A_KEY.fullmatch(each)) for each in values)


def is_secret_settings(file: Path) -> bool:
    """Code and scripts are not, since one may be the proposer itself."""
    if file.suffix == ".sh" or not file.name.lower().endswith((*_OF_SETTINGS, ".json")):
        return False
    with file.open(errors="replace") as opened:
        text = opened.read(_SETTINGS_BYTES)
    return masked_file(file.name, text) != text
