"""Secrets in a repository's files, which no commit and no proposer may get."""

import re
from pathlib import Path, PurePosixPath

from llmobs_tui.engine.core.redaction import MASK, mask_keys, redact

_KEY_FILE = re.compile(
    r"\.env(rc|\..*)?|.*\.(env|pem|key|p12|pfx)|\.(netrc|npmrc|pypirc)|id_(rsa|ecdsa|ed25519)"
    r"|\.?(secrets?|credentials?)(\.(json|toml|ya?ml|ini|txt))?",
    re.IGNORECASE,
)
# A secret that a file sets, and that no variable of the run has made known.
_SETS_A_SECRET = r"""(?:password|passwd|pwd|secret|token|(?:api|access|secret).?key)["']? *[:=] *"""
_QUOTED_SECRET = re.compile(rf"""({_SETS_A_SECRET}["'])[^\s"'$<{{]+(?=["'])""", re.IGNORECASE)
_BARE_SECRET = re.compile(rf"""({_SETS_A_SECRET})[^\s"'$<{{[|>].*""", re.IGNORECASE)
_OF_SETTINGS = (".yaml", ".yml", ".ini", ".cfg", ".conf", ".properties", ".toml", ".sh")

_SETTINGS_BYTES = 100_000


def is_key_file(path: str) -> bool:
    return _KEY_FILE.fullmatch(PurePosixPath(path).name) is not None


def without_secrets(text: str) -> str:
    return mask_keys(redact(text))


def masked_file(path: str, text: str) -> str:
    masked = without_secrets(_QUOTED_SECRET.sub(rf"\g<1>{MASK}", text))
    is_settings = path.lower().endswith(_OF_SETTINGS)
    return _BARE_SECRET.sub(rf"\g<1>{MASK}", masked) if is_settings else masked


def is_secret_settings(file: Path) -> bool:
    """Code and scripts are not, since one may be the proposer itself."""
    if file.suffix == ".sh" or not file.name.lower().endswith((*_OF_SETTINGS, ".json")):
        return False
    with file.open(errors="replace") as opened:
        text = opened.read(_SETTINGS_BYTES)
    return masked_file(file.name, text) != text
