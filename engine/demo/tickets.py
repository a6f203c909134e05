"""Labelled tickets, parted into a router's starting phrases and the cases to measure it on."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llmobs_tui.engine.cases.load import load_cases
from llmobs_tui.engine.config.experiment import DataConfig
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.values import as_text, shorten

SEPARATOR = " | "  # between team and phrase in phrases.txt
_SHIPPED = Path(__file__).with_name("tickets.csv")
_STARTING_TICKETS = 2


class Ticket(NamedTuple):
    text: str
    team: str


@dataclass(frozen=True)
class Tickets:
    phrases: list[Ticket]
    cases: list[Ticket]
    origin: str  # a sentence for the project's README


def load_tickets(path: Path | None) -> Tickets:
    """From a `text,category` file, or else the shipped ones."""
    tickets = _read(path or _SHIPPED)
    by_team: dict[str, list[Ticket]] = {}
    for ticket in tickets:
        by_team.setdefault(ticket.team, []).append(ticket)
    if len(by_team) < 2:
        raise InputError(f"{path} has one category, and a router needs at least two.")
    phrases = []
    for team, own in by_team.items():
        # A team with few tickets keeps at least half of them as cases.
        starting = own[: min(_STARTING_TICKETS, len(own) // 2)]
        texts = [team.replace("_", " "), *(ticket.text for ticket in starting)]
        phrases += [Ticket(_one_line(text), team) for text in texts]
    # Repeats of a phrase leave too, since the router has been given their answer.
    given = {phrase.text.casefold() for phrase in phrases}
    cases = [ticket for ticket in tickets if _one_line(ticket.text).casefold() not in given]
    if len({ticket.text for ticket in cases}) < 2:
        raise InputError(f"{path} has too few tickets: the starting phrases would use them up.")
    if path:
        return Tickets(phrases, cases, f"The tickets come from `{path.name}`.")
    origin = "The tickets, from tenants to a letting agent, are model-written and model-labelled."
    return Tickets(phrases, cases, origin)


def _read(path: Path) -> list[Ticket]:
    columns = DataConfig(input="text", expected="category")
    tickets = []
    spellings: dict[str, str] = {}
    for case in load_cases(path, columns, needs_reference=True):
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
