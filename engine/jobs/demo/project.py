"""The demo's git project: labelled tickets, split into starting phrases and cases."""

import csv
import io
import json
import re
import sys
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from string import Template
from typing import NamedTuple

from llmobs_tui.engine.apps.git import Git
from llmobs_tui.engine.apps.scratch import remove_tree
from llmobs_tui.engine.core.config.experiment import DataConfig
from llmobs_tui.engine.core.config.loading import CONFIG_NAME, Experiment, load_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import as_text, on_one_line, shorten
from llmobs_tui.engine.data.load import load_cases

SEPARATOR = " | "  # between team and phrase in phrases.txt
_HERE = Path(__file__).parent
_STARTING_ROWS = 2
# The budget grows with the tickets, so that any file gets a few iterations.
_LEAST_BUDGET, _CALLS_A_TICKET = 5000, 4
_SETTINGS_ADVICE = re.compile(r" [^.?]*under \[data\][^.?]*[.?]")
_TEMPLATE = Path(__file__).with_name("template")
# Says that the folder is a demo, and of which tickets. Within .git, no commit or clone has it.
_MARK = Path(".git", "llmobs-demo")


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
    return _split(_read(_HERE / "tickets.csv"), examples, origin)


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
    tickets = _split(rows, examples, origin)
    if len({case.text for case in tickets.cases}) < 2:
        raise InputError(f"{path} has too few tickets: the starting phrases would use them up.")
    return tickets


def _split(rows: list[Ticket], examples: dict[str, list[str]], origin: str) -> Tickets:
    phrases = [
        Ticket(on_one_line(text), team)
        for team, texts in examples.items()
        for text in (team.replace("_", " "), *texts)
    ]
    # Repeats of a phrase leave the cases too, since the router has been given their answer.
    given = {phrase.text.casefold() for phrase in phrases}
    cases = [row for row in rows if on_one_line(row.text).casefold() not in given]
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
        team = on_one_line(as_text(case.expected))
        if SEPARATOR in f"{team} ":
            raise InputError(
                f'{path}: the category "{shorten(team, 80)}" holds "{SEPARATOR}", which is the '
                "separator in phrases.txt. Rename that category."
            )
        tickets.append(Ticket(as_text(case.input), spellings.setdefault(team.casefold(), team)))
    return tickets


def is_written(folder: Path, tickets: Tickets) -> bool:
    """Whether this very demo is there. Raises `InputError` when anything else is."""
    if (folder / _MARK).is_file():
        if (folder / _MARK).read_text() == _digest(tickets):
            return True
        raise InputError(
            f"{folder} holds a demo of other tickets. Name another folder, as in "
            f"`llmobs-tui demo other-demo`, or run that one with `llmobs-tui run {folder}`."
        )
    if folder.is_symlink() and not folder.exists():
        raise InputError(f"{folder} is a link that leads nowhere. Name another folder.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} exists and is no empty folder, and the demo overwrites nothing. "
            "Name a new folder, as in `llmobs-tui demo other-demo`."
        )
    return False


def write_project(folder: Path, tickets: Tickets) -> None:
    """`folder` is absent or empty. A failure leaves it empty, so the next try can use it."""
    files = _files(tickets)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be created: {error.strerror}.") from None
    try:
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8", newline="")
        git = Git(folder)
        # An empty template, so that none of the user's hooks is copied in.
        git.run("init", "--quiet", "--template=", "--initial-branch=main")
        git.run("add", "--force", "--", *files)
        git.run("commit", "--quiet", "--no-gpg-sign", "--message", "Add a ticket router")
        (folder / _MARK).write_text(_digest(tickets))
    except BaseException:
        for name in (*files, ".git"):
            remove_tree(folder / name)
        raise


def open_project(folder: Path) -> Experiment:
    """The experiment as it now stands, on this interpreter: the one written down may be gone."""
    experiment = load_experiment(folder / CONFIG_NAME)
    app = experiment.config.app.model_copy(update={"python": sys.executable})
    return replace(experiment, config=experiment.config.model_copy(update={"app": app}))


def _files(tickets: Tickets) -> dict[str, str]:
    # A JSON string, less its quotes, is also the inside of a TOML one.
    values = {"python": json.dumps(sys.executable, ensure_ascii=False)[1:-1]}
    values["origin"] = tickets.origin
    values["max_calls"] = str(
        max(_LEAST_BUDGET, _CALLS_A_TICKET * len(tickets.cases) // 1000 * 1000)
    )
    files = {
        name: Template((_TEMPLATE / name).read_text(encoding="utf-8")).substitute(values)
        for name in ("README.md", CONFIG_NAME, "router.py")
    }
    phrases = "".join(f"{team}{SEPARATOR}{text}\n" for text, team in tickets.phrases)
    return files | {
        "phrases.txt": f"# One example a line: the team, a vertical bar, the phrase.\n{phrases}",
        "cases.csv": _cases_csv(tickets),
        ".gitignore": "__pycache__/\n",
    }


def _cases_csv(tickets: Tickets) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["id", "text", "category"])
    writer.writerows((f"t{number}", *ticket) for number, ticket in enumerate(tickets.cases, 1))
    return text.getvalue()


def _digest(tickets: Tickets) -> str:
    return sha256(json.dumps([tickets.phrases, tickets.cases]).encode()).hexdigest()


def write_logs(folder: Path) -> Path:
    """The example logs, out of git's sight. Labels that a person has added to them stay."""
    target = folder / "support-logs"
    target.mkdir(exist_ok=True)
    (target / ".gitignore").write_text("*\n")
    for name in ("logs.jsonl", "logs.jsonl.labels.jsonl"):
        if not (target / name).exists():
            (target / name).write_bytes(Path(__file__).with_name(name).read_bytes())
    return target / "logs.jsonl"
