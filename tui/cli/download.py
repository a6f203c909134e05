"""Fetching the embedded models before a run, where a person can watch."""

from collections.abc import Iterable

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.models import ModelConfig, Role
from llmobs_tui.engine.models.local.files import HubModel, check_installed, embedded_models, fetch
from llmobs_tui.tui.cli.output import say


def fetch_embedded_models(config: Config) -> None:
    """Does nothing unless a role in use is `local`."""
    fetch_for_roles(config.model, config.model_roles)


def fetch_for_roles(model: ModelConfig | None, roles: Iterable[Role]) -> None:
    fetch_with_progress(embedded_models(model, roles))


def fetch_with_progress(models: Iterable[HubModel]) -> None:
    for model in models:
        check_installed()
        if not model.folder.is_dir():
            say(f"Downloading {model.repository} into {model.folder.parent}. This happens once.")
            _fetch_with_bar(model)


def _fetch_with_bar(model: HubModel) -> None:

    columns = (TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        tasks = {}

        def show(step: str, done: int, total: int | None) -> None:
            if step not in tasks:
                tasks[step] = bar.add_task(step, total=total)
            bar.update(tasks[step], completed=done)

        fetch(model, show)
