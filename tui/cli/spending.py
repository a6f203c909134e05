"""Saying what a command will cost before it spends, and asking."""

import shutil
import sys

import click

from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.jobs.estimates import estimate_rest
from llmobs_tui.engine.models.estimate import Estimate
from llmobs_tui.engine.reports.wording import estimated_cost
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.output import say


def approve(estimate: Estimate, *, asks: bool, subject: str = "This") -> None:
    """Raises `RunStopped` on a no. Work that is free, as far as is known, is not asked about."""
    if not estimate.total:
        return
    say(f"{subject} will make {estimate}. Cost: {estimated_cost(estimate)}.")
    can_ask = asks and estimate.is_paid and sys.stdin.isatty()
    if can_ask and not click.confirm("Go on?", default=True, err=True):
        raise RunStopped("Nothing was spent.")


def approve_new(folder: RunFolder, *, asks: bool) -> None:
    """For a folder that was just made. It is removed unless the work is to go on."""
    try:
        approve(estimate_rest(RunView.load(folder)), asks=asks)
    except BaseException:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
