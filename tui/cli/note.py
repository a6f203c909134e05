"""`llmobs-tui note`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.jobs.review_import import import_review
from llmobs_tui.engine.reports.wording import notes_of
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.published import publish_if_idle
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.output import Exit, json_option, print_json, print_text, say

run_option = click.option("--run", metavar="RUN", help="A run's id or folder. Default: the newest.")


@click.group(epilog="Example: llmobs-tui note add \"A 'top-up' is a deposit, not a fee.\"")
def note() -> None:
    """Add and list a run's domain notes.

    Describers, the proposer and the judge are given them word for word, from the run's next step
    on. The list only grows: amending or retracting a note adds an entry.
    """


@note.command(epilog='Example: llmobs-tui note add "Refunds take five days."')
@click.argument("text")
@run_option
@json_option
def add(text: str, run: str | None, as_json: bool) -> None:
    """Append a note, also while the run goes on in another terminal."""
    _append(run, as_json, text=text)


@note.command(epilog='Example: llmobs-tui note amend 2 "Refunds take ten days."')
@click.argument("number", type=int)
@click.argument("text")
@run_option
@json_option
def amend(number: int, text: str, run: str | None, as_json: bool) -> None:
    """Put TEXT in the place of note NUMBER."""
    _append(run, as_json, action="amend", replaces=number, text=text)


@note.command(epilog="Example: llmobs-tui note retract 2")
@click.argument("number", type=int)
@run_option
@json_option
def retract(number: int, run: str | None, as_json: bool) -> None:
    """Stop giving note NUMBER to the models."""
    _append(run, as_json, action="retract", replaces=number)


@note.command(name="list", epilog="Example: llmobs-tui note list")
@run_option
@json_option
def list_notes(run: str | None, as_json: bool) -> None:
    """Show each note, and whether the run has used it yet."""
    view = _attach(run)
    view.refresh()
    notes = notes_of(view)
    if as_json:
        entries = [each.note.model_dump() | {"status": each.status} for each in notes]
        print_json({"run_id": view.state.created.id, "notes": entries})
        return
    for each in notes:
        if each.note.action != "retract":
            text = each.note.text.replace("\n", "\n     ")
            print_text(f"{each.note.number:>3}  {text}\n     ({each.status})")
    if not notes:
        say(f"Run {view.state.created.id} has no notes. Add one with `llmobs-tui note add TEXT`.")


@note.command(name="import", epilog="Example: llmobs-tui note import census.review.json")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@run_option
@json_option
def import_file(file: Path, run: str | None, as_json: bool) -> Exit:
    """Apply the notes and bucket edits of a review file. Importing it again adds nothing."""

    view = _attach(run)
    summary = import_review(file, view)
    _publish(view)
    say(str(summary))
    for reason in summary.skipped:
        say(f"Skipped: {reason}")
    if as_json:
        print_json({"run_id": view.state.created.id} | asdict(summary))
    return Exit.FELL_SHORT if summary.skipped else Exit.DONE


def _attach(run: str | None) -> RunView:

    return RunView.attach(find_run(run, Path.cwd()))


def _append(run: str | None, as_json: bool, **fields: Any) -> None:

    view = _attach(run)
    entry = view.inbox.add(Note(**fields))
    _publish(view)
    done = {
        "add": f"Added note {entry.number} to",
        "amend": f"Note {entry.number} replaces note {entry.replaces} in",
        "retract": f"Retracted note {entry.replaces} from",
    }[entry.action]
    say(f"{done} run {view.state.created.id}. {_when_it_counts(view)}")
    if as_json:
        print_json({"run_id": view.state.created.id} | entry.model_dump())


def _publish(view: RunView) -> None:
    """Again if a note arrived meanwhile, or this could overwrite a later process's files."""

    published = None
    while (entries := view.inbox.read()) is not published:
        published = entries
        publish_if_idle(view)


def _when_it_counts(view: RunView) -> str:
    if view.is_live:
        return "It counts from the next step."
    if view.state.status == "completed":
        return "That run has ended. For later ones, edit domain_notes in experiment.toml."
    return "It counts once the run is resumed."
