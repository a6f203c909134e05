"""Text that a CI runner would obey if it were printed, made into text that it only shows."""

import re

# GitHub takes a line that begins with "::" for a command. It and Azure Pipelines also take
# "##[" and "##vso[" anywhere in a line, and TeamCity "##teamcity[".
_OPENS_A_LINE = re.compile(r"(?m)^([^\S\n]*):(?=:)")
_ANYWHERE = re.compile(r"#(?=#(?:vso|teamcity)?\[)", re.IGNORECASE)


def inert(text: str) -> str:
    """One character of each command gives way to a look-alike, so the length stays."""
    return _ANYWHERE.sub("\N{MUSIC SHARP SIGN}", _OPENS_A_LINE.sub("\\1\N{RATIO}", text))


def inert_json(text: str) -> str:
    """It still holds the same value. No line of JSON begins with a colon."""
    return _ANYWHERE.sub(r"\\u0023", text)
