"""Keeps keys out of the commits that we make."""

import re
from pathlib import PurePosixPath

from llmobs_tui.engine.redaction import MASK, redact
from llmobs_tui.engine.repo.git import Git

_KEY_FILE = re.compile(
    r"\.env(rc|\..*)?|.*\.(env|pem|key|p12|pfx)|\.(netrc|npmrc|pypirc)|id_(rsa|ecdsa|ed25519)"
    r"|\.?(secrets?|credentials?)(\.(json|toml|ya?ml|ini|txt))?",
    re.IGNORECASE,
)
# For keys that are in no variable of this run, and so are unknown to `redact`.
_KEY_SHAPE = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----"
    r"|\b(?:sk-(?=[\w-]*\d)[\w-]{32,}|AKIA[0-9A-Z]{16}|gh[pousr]_\w{36}|xox[bap]-[\w-]{20,})"
)


def is_key_file(path: str) -> bool:
    return _KEY_FILE.fullmatch(PurePosixPath(path).name) is not None


def adds_key(git: Git, parent: str, path: str) -> bool:
    """Whether the file holds a key that the user has not already committed there."""
    file = git.folder / path
    if file.is_symlink() or not file.is_file():
        return False
    found = _count_keys(file.read_bytes().decode(errors="replace"))
    return found > 0 and found > _count_keys(
        git.text_or_none("cat-file", "blob", f"{parent}:{path}") or ""
    )


def _count_keys(text: str) -> int:
    return _KEY_SHAPE.sub(MASK, redact(text)).count(MASK) - text.count(MASK)
