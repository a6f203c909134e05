"""Writes the demo's git project, or finds it already there."""

import csv
import io
import json
import sys
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from string import Template

from llmobs_tui.engine.config.loading import CONFIG_NAME, Experiment, load_experiment
from llmobs_tui.engine.demo.tickets import SEPARATOR, Tickets
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.repo.git import Git
from llmobs_tui.engine.repo.scratch import remove_tree

_TEMPLATE = Path(__file__).with_name("template")
_EMBEDDINGS = ".embeddings"
# Says that the folder is a demo, and of which tickets. Within .git, no commit or clone has it.
_MARK = Path(".git", "llmobs-demo")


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
    (folder / _EMBEDDINGS).mkdir(exist_ok=True)
    experiment = load_experiment(folder / CONFIG_NAME)
    app = experiment.config.app.model_copy(update={"python": sys.executable})
    return replace(experiment, config=experiment.config.model_copy(update={"app": app}))


def _files(tickets: Tickets) -> dict[str, str]:
    # A JSON string, less its quotes, is also the inside of a TOML one.
    values = {"python": json.dumps(sys.executable, ensure_ascii=False)[1:-1]}
    values["origin"] = tickets.origin
    files = {
        name: Template((_TEMPLATE / name).read_text(encoding="utf-8")).substitute(values)
        for name in ("README.md", CONFIG_NAME, "router.py")
    }
    phrases = "".join(f"{team}{SEPARATOR}{text}\n" for text, team in tickets.phrases)
    return files | {
        "phrases.txt": f"# One example a line: the team, a vertical bar, the phrase.\n{phrases}",
        "cases.csv": _cases_csv(tickets),
        ".gitignore": f"{_EMBEDDINGS}\n__pycache__/\n",
    }


def _cases_csv(tickets: Tickets) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["id", "text", "category"])
    writer.writerows((f"t{number}", *ticket) for number, ticket in enumerate(tickets.cases, 1))
    return text.getvalue()


def _digest(tickets: Tickets) -> str:
    return sha256(json.dumps([tickets.phrases, tickets.cases]).encode()).hexdigest()
