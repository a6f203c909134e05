"""Labelled tickets, parted into a router's starting phrases and the cases to measure it on."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llmobs_tui.engine.cases.load import load_cases
from llmobs_tui.engine.config.experiment import DataConfig
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.values import as_text, shorten

SEPARATOR = " | "  # between team and phrase in phrases.txt
_HERE = Path(__file__).parent
_STARTING_ROWS = 2
_SETTINGS_ADVICE = re.compile(r" [^.?]*under \[data\][^.?]*[.?]")


class Ticket(NamedTuple):
    text: str
    team: str


@dataclass(frozen=True)
class Tickets:
    phrases: list[Ticket]
    cases: list[Ticket]
    origin: str  # in words, for the project's README


def shipped_tickets() -> Tickets:
    lines = (_HERE / "phrases.txt").read_text(encoding="utf-8").splitlines()
    examples: dict[str, list[str]] = {}
    for team, phrase in (line.split(SEPARATOR) for line in lines):
        examples.setdefault(team, []).append(phrase)
    origin = "The tickets, from tenants to a letting agent, are model-written and model-labelled."
    return _parted(_read(_HERE / "tickets.csv"), examples, origin)


def own_tickets(path: Path) -> Tickets:
    """From a `text,category` file. Each category's first rows become its starting phrases."""
    rows = _read(path)
    texts: dict[str, list[str]] = {}
    for text, team in rows:
        texts.setdefault(team, []).append(text)
    if len(texts) < 2:
        raise InputError(f"{path} has one category, and a router needs at least two.")
    # A team with few tickets keeps at least half of them as cases.
    examples = {team: own[: min(_STARTING_ROWS, len(own) // 2)] for team, own in texts.items()}
    origin = f"The tickets come from {path.name}, less the rows that became starting phrases."
    tickets = _parted(rows, examples, origin)
    if len({case.text for case in tickets.cases}) < 2:
        raise InputError(f"{path} has too few tickets: the starting phrases would use them up.")
    return tickets


def _parted(rows: list[Ticket], examples: dict[str, list[str]], origin: str) -> Tickets:
    phrases = [
        Ticket(_one_line(text), team)
        for team, texts in examples.items()
        for text in (team.replace("_", " "), *texts)
    ]
    # Repeats of a phrase leave the cases too, since the router has been given their answer.
    given = {phrase.text.casefold() for phrase in phrases}
    cases = [row for row in rows if _one_line(row.text).casefold() not in given]
    return Tickets(phrases, cases, origin)


def _read(path: Path) -> list[Ticket]:
    columns = DataConfig(input="text", expected="category")
    try:
        cases = load_cases(path, columns, needs_reference=True)
    except InputError as error:
        # The reader's advice on [data] settings is of no use before there is a project.
        cause = _SETTINGS_ADVICE.sub("", error.message)
        raise InputError(
            f"{cause}\nThe demo takes a file with the columns text and category."
        ) from None
    tickets = []
    spellings: dict[str, str] = {}
    for case in cases:
        team = _one_line(as_text(case.expected))
        if SEPARATOR in f"{team} ":
            raise InputError(
                f'{path}: the category "{shorten(team, 80)}" holds "{SEPARATOR}", which parts a '
                "team from its phrase in phrases.txt. Rename that category."
            )
        tickets.append(Ticket(as_text(case.input), spellings.setdefault(team.casefold(), team)))
    return tickets


def _one_line(text: str) -> str:
    return " ".join(text.split())
