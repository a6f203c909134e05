"""Keeps keys out of whatever is stored or shown, even when a server or an app echoes one.

Whoever reads a key calls `protect`; whoever stores or shows outside text calls `redact`.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from urllib.parse import quote, unquote

from llmobs_tui.engine.core.values import Json, as_text

MASK = "[redacted]"
# A shorter value is a placeholder such as "none", and masking it would mangle ordinary text.
_SHORTEST_KEY = 8
_SECRET_NAME = re.compile(
    r"(?:^|[-_])(?:(?:api)?key|token|secret|password|passwd|credentials?|authorization|cookie|sig)"
    r"(?:$|[-_](?!file|path|dir|env|url|name|field|column|prefix|type|domain|region|format)\w)",
    re.IGNORECASE,
)
# Databases, queues and tokenizers use the same two words for things that open nothing.
_OTHER_SENSE = re.compile(
    r"(?:^|[-_])(?:(?:partition|sort|primary|foreign|cache|routing|shard|row|group)[-_]key"
    r"|(?:bos|eos|pad|unk|sep|stop)[-_]token)$",
    re.IGNORECASE,
)
_CERTAINLY_A_KEY = re.compile(r"api.?key|token", re.IGNORECASE)
_PLAIN_WORD = re.compile(r"[A-Za-z]?[a-z]{,14}")
# Any other `…_KEY` may name a field, as in ANSWER_KEY=expected_output.
_OPENS_SOMETHING = re.compile(
    r"api|app|token|secret|passw|credential|auth|cookie|sig|access|private|master|admin|crypt"
    r"|licen[cs]e|hmac|jwt|session|service|client",
    re.IGNORECASE,
)
_FIELD_NAME = re.compile(r"[a-z]{1,14}(?:[_.][a-z]{1,14}|[A-Z][a-z]{1,14}){1,3}")

# Keys that say what they are, whoever they belong to.
_KNOWN_KEY = re.compile(
    r"""(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))(?:
      sk-(?=[\w-]*\d)(?:(?:ant|proj|svcacct|admin|or|lf)-[\w-]{20,}|[A-Za-z0-9]{20,})
    | [sr]k_(?:live|test)_[A-Za-z0-9]{16,} | whsec_[A-Za-z0-9+/]{24,}
    | (?:AKIA|ASIA)[A-Z0-9]{16}(?![A-Za-z0-9]) | AIza[\w-]{35} | ya29\.[\w-]{30,}
    | gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{30,} | glpat-[\w-]{20,}
    | xox[abeprs]-\d[\w-]{10,} | (?:hf|gsk|npm|r8)_[A-Za-z0-9]{30,} | (?:xai|pplx)-[A-Za-z0-9]{40,}
    | lsv2_(?:pt|sk)_\w{30,} | SG\.[\w-]{20,}\.[\w-]{40,} | pypi-AgE[\w-]{50,}
    | (?<=hooks\.slack\.com/services/)T\w+/B\w+/\w{20,} | (?<=://)[0-9a-f]{32}(?=@)
    | eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}
    | -----BEGIN\ [A-Z\ ]*PRIVATE\ KEY-----(?:[\w+/=\s:,]|\\[nr/])*+
      (?:-----END\ [A-Z\ ]*PRIVATE\ KEY-----)?
    )""",
    re.VERBOSE | re.ASCII,
)
_SHORTEST_RUN = 13
_IS_OF_A_KEY = bytes(n < 128 and (chr(n).isalnum() or chr(n) in "_-+/") for n in range(256))
_URL_PASSWORD = re.compile(
    r"""(://[^\s/:@"'\\]{0,200}:)((?!\d+/)[^\s?#"\\@]{1,500}(?:@[^\s/?#"\\@]{0,200})*)(?=@[\w\[])"""
)
_PASSWORD_NAME = re.compile(
    r"(?:passw(?:or)?d(?:_(?!file|path|dir|env|name|field|min|max|len)\w+)?"
    r"|passphrase|_pass|_pwd?|_pin|secret)$",
    re.IGNORECASE,
)
# As connection strings and credentials files set one.
_PASSWORD_SET = re.compile(r"""(?i)((?:password|\bpwd|accountkey)=)([^\s;&"'\\]+)""")
_KEY_SET = re.compile(
    r"""(?i)((?:secret_?access_?key|accountkey)\\?["']? ?[=:] ?\\?["']?)[\w+/]{30,}=*"""
)
_NAMES_A_KEY = re.compile(
    r"(?i)(api.?key|(access|auth|refresh).?token|(api|app|client).?secret|secret.?key"
    r"|^(db|user|new|old|current)?.?password)$"
)
# Under these, as in "prior_authorization", the value tells.
_MAY_NAME_A_KEY = re.compile(r"(?i)(authorization|secret|password)$")
_KEY_VALUE = re.compile(r"(?i)(bearer|basic|token) \S+|(?=.*\d)\S{12,}")
_JSON_FIELD = re.compile(r"""("([\w-]{6,40})" ?: ?")((?:[^"\\]|\\.)++)(?=")""")
_MIXED = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[^\s/]+$")
_NO_SECRET = re.compile(
    r"(?i).{,3}|pass(word)?|secret|admin|root|user|guest|test(ing)?|demo|example|default|local"
    r"|changeme|postgres|mysql|redis|mongo"
)
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "null")

_spellings: tuple[str, ...] = ()
# Short ones, words and numbers. They are ordinary text in a case, which keeps them.
_weak_passwords: frozenset[str] = frozenset()


def looks_secret(name: str) -> bool:
    """Whether a variable, header or query parameter of this name is likely to hold a key."""
    return _SECRET_NAME.search(name) is not None and not _OTHER_SENSE.search(name)


def protect(key: str) -> None:
    """Mask this value from now on, as it is and as JSON or a URL would spell it."""
    _add(_spellings_of(key))


def _add(spellings: set[str]) -> None:
    global _spellings
    _spellings = tuple(sorted({*spellings, *_spellings}, key=len, reverse=True))


def _spellings_of(key: str) -> set[str]:
    key = key.strip().removeprefix("Bearer ")
    if len(key) < _SHORTEST_KEY:
        return set()
    return {key, json.dumps(key)[1:-1], repr(key)[1:-1], quote(key, safe="", errors="replace")}


def protect_named(values: Mapping[str, str]) -> None:
    """Mask each value whose name says that it is a key, and the password in any address."""
    global _weak_passwords
    for name, value in values.items():
        if found := _URL_PASSWORD.search(value):
            _add({f":{found[2]}@"})
            _weak_passwords |= {found[2], unquote(found[2])}
        elif _PASSWORD_NAME.search(name) and value.strip().lower() not in _SWITCHES:
            protect(f"{name}={value}")
            _weak_passwords |= {value.strip()}
            if _MIXED.match(value) and value not in os.getcwd():
                protect(value)
        for found in _PASSWORD_SET.finditer(value):
            protect(found[0])
            _weak_passwords |= {found[2]}
        # A number is a setting, such as a token limit. A development password is often a plain
        # word or the project's name, and masking that would mangle cases and paths.
        is_word = _PLAIN_WORD.fullmatch(value) and not _CERTAINLY_A_KEY.search(name)
        is_field = _FIELD_NAME.fullmatch(value) and not _OPENS_SOMETHING.search(name)
        is_harmless = value.isdigit() or is_word or is_field or value in os.getcwd()
        if looks_secret(name) and not is_harmless:
            protect(value)


def masking_variables(text: str, env: Mapping[str, str]) -> list[str]:
    """The variables whose values `redact` would take out of this text."""
    found = {spelling for spelling in _spellings if spelling in text}
    return sorted(name for name, value in env.items() if found & _spellings_of(value))


def mask_keys(text: str) -> str:
    """For text from outside, such as a log: keys of a well-known form, and passwords in URLs."""
    if "://" in text:
        text = _URL_PASSWORD.sub(rf"\g<1>{MASK}", text)
    # Few words are as long as a key, and those alone are far quicker to search.
    has_run = b"\1" * _SHORTEST_RUN in text.encode(errors="replace").translate(_IS_OF_A_KEY)
    if has_run and "key" in text.lower():
        text = _KEY_SET.sub(rf"\g<1>{MASK}", text)
    words = (
        " ".join([each for each in text.split() if len(each) >= _SHORTEST_RUN]) if has_run else ""
    )
    return _KNOWN_KEY.sub(MASK, text) if "PRIVATE KEY" in text or _KNOWN_KEY.search(words) else text


def without_secrets(text: str) -> str:
    return mask_keys(redact(text))


def masked(value: Json) -> Json:
    """With no key of a well-known form in its texts, and none under a name such as `api_key`."""
    if isinstance(value, dict):
        return {
            name: MASK if isinstance(each, str) and _is_key(name, each) else masked(each)
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [masked(each) for each in value]
    if not isinstance(value, str):
        return value
    # A tool's arguments and results are JSON inside a text.
    lower = value.lower() if '":' in value else ""
    if any(each in lower for each in ('key"', 'token"', 'secret"', 'password"', 'zation"')):
        value = _JSON_FIELD.sub(lambda f: f[1] + MASK if _is_key(f[2], f[3]) else f[0], value)
    return mask_keys(value)


def _is_key(name: str, value: str) -> bool:
    is_sure, is_likely = _kind_of_field(name)
    return bool(value) and (is_sure or (is_likely and bool(_KEY_VALUE.fullmatch(value))))


@lru_cache(maxsize=4096)
def _kind_of_field(name: str) -> tuple[bool, bool]:
    return bool(_NAMES_A_KEY.search(str(name))), bool(_MAY_NAME_A_KEY.search(str(name)))


def redact_error(text: str) -> str:
    """For what an app or a program said as it failed, which may quote any of its settings."""
    return _without(_weak_passwords, _PASSWORD_SET.sub(rf"\g<1>{MASK}", without_secrets(text)))


def redact_output(output: Json, case: Callable[[], str]) -> Json:
    """Takes out a weak password too, unless it is a word of the case, or no secret to anyone."""
    output = masked(output)
    if not (secret := {each for each in _weak_passwords if not _NO_SECRET.fullmatch(each)}):
        return output
    if not (secret := {each for each in secret if each in as_text(output)}):
        return output
    words = case().casefold()
    secret = {each for each in secret if each.casefold() not in words}

    def cleaned(value: Json) -> Json:
        if isinstance(value, dict):
            return {name: cleaned(each) for name, each in value.items()}
        if isinstance(value, list):
            return [cleaned(each) for each in value]
        return _without(secret, value) if isinstance(value, str) else value

    return cleaned(output)


def _without(passwords: Iterable[str], text: str) -> str:
    for password in sorted(passwords, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(password)}(?![^\W_])", MASK, text)
    return text


def redact(text: str) -> str:
    for spelling in _spellings:
        if spelling in text:
            text = text.replace(spelling, MASK)
    return text


def holds_own_key(value: Json) -> bool:
    return bool(_spellings) and redact(text := as_text(value)) != text


def shows_masked(text: str, whole: Json, safe: Json) -> bool:
    """Whether the text has even a piece of what was masked to make `whole` safe."""
    before, after = (set(re.findall(r"\w+", as_text(each).lower())) for each in (whole, safe))
    size, text = _SHORTEST_KEY, text.lower()
    pieces = (w[n : n + size] for w in before - after for n in range(max(1, len(w) - size + 1)))
    return any(each in text for each in pieces)
