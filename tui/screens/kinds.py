"""Which screen shows which kind of folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from textual.screen import Screen

from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.opening import open_run
from llmobs_tui.tui.screens.evaluation import EvaluationScreen
from llmobs_tui.tui.screens.judge import JudgeScreen
from llmobs_tui.tui.screens.run import RunScreen


def screen_for(
    session: RunSession,
    *,
    drive: bool = False,
    finish: bool = False,
    from_list: bool = False,
    author: str | None = None,
) -> Screen[None]:
    """May raise `InputError`."""
    if session.job.screen == "judge":
        return JudgeScreen(session, drive=drive, author=author)
    if session.job.screen == "evaluation":
        return EvaluationScreen(session, drive=drive, from_list=from_list)
    return RunScreen(session, drive=drive, finish=finish, from_list=from_list)


def screen_of(path: Path, *, from_list: bool = False) -> Callable[[], Screen[None]]:
    """Reads anything that `audit` opens, which may take a while, and makes no widget yet."""
    return partial(screen_for, RunSession(open_run(path)), from_list=from_list)
