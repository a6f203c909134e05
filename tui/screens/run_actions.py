"""What the keys of a run's screen ask and do: stop, finish, leave, edit, apply and report."""

import asyncio
import os
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path

from textual.app import ComposeResult, SuspendNotSupported
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import Request
from llmobs_tui.engine.core.values import counted, listed
from llmobs_tui.engine.jobs.apply import plan_apply
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.jobs.stored import report_format, save_report
from llmobs_tui.tui.dialogs.pager import Pager
from llmobs_tui.tui.dialogs.questions import Ask, Confirm, Dialog
from llmobs_tui.tui.text.content import keys, plain, stacked, warning
from llmobs_tui.tui.text.diff import diff_text
from llmobs_tui.tui.text.panel import Document, entitle, toast
from llmobs_tui.tui.text.shortcuts import key

_KEPT = "Calls in flight finish first, and every result is kept."


class _Leave(Confirm):
    pass


class _Stopping(Dialog[None]):
    HINTS = [("esc", "stay in the app")]


class _ConfirmDiff(ModalScreen[bool | None]):
    BINDINGS = [
        key("y", "dismiss(True)", "apply", "Bring this change into your files."),
        key("o", "open_diff", "whole diff", "Open the diff, uncut."),
        key("n,escape", "dismiss", "cancel", "Change nothing."),
    ]

    def __init__(self, about: Content, diff: str) -> None:
        super().__init__()
        self._about, self._diff = about, diff

    def compose(self) -> ComposeResult:
        document = _Diff(classes="dialog -large")
        hints = keys(("y", "apply"), ("o", "whole diff"), ("n", "cancel"))
        entitle(document, "Apply this change?", hints)
        document.show(stacked([self._about, diff_text(self._diff)], gap=1))
        yield document

    def action_open_diff(self) -> None:
        self.app.push_screen(Pager("The winning change", self._diff))


class _Diff(Document):
    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # Here y says yes.
        return action != "copy" and super().check_action(action, parameters)


async def apply_winner(widget: Widget, session: RunSession) -> None:
    winner = await asyncio.to_thread(plan_apply, session.view, Path.cwd())
    where = plain(f"It goes into {winner.root}. Nothing is staged or committed.")
    about = stacked([warning(winner.warning) if winner.warning else None, where])
    if await widget.app.push_screen_wait(_ConfirmDiff(about, winner.diff)):
        files = await asyncio.to_thread(winner.apply)
        toast(widget, f"Applied to {counted(len(files), 'file')}: {listed(files)}")


async def stop_run(widget: Widget, session: RunSession) -> None:
    confirm = Confirm("Stop the run?", f"{_KEPT} You can resume it later.", "Stop")
    if await widget.app.push_screen_wait(confirm) and session.is_live:
        session.add(Request(action="stop"))


async def finish_run(widget: Widget, session: RunSession) -> None:
    question = (
        "No more changes are tried. The best version so far and the baseline are scored on the "
        "held-out cases, which ends the run for good."
    )
    confirm = Confirm("Finish the run?", question, "Finish")
    if await widget.app.push_screen_wait(confirm) and session.can_resume:
        session.launch(finish=True)


async def leave_run(widget: Widget, session: RunSession, go: Callable[[], object]) -> None:
    """A run that another terminal drives simply goes on."""
    app = widget.app
    if isinstance(app.screen, _Leave | _Stopping):
        return
    if session.is_driving:
        title = "Stop the run and leave?"
        question = f"{_KEPT} Go on later with\n\n  llmobs-tui resume {session.state.created.id}"
        if session.is_census_only:
            title = "Stop the census work and leave?"
            question = "Every finished description is kept, and your request stays waiting."
        if not await app.push_screen_wait(_Leave(title, plain(question), "Stop and leave", "Stay")):
            return
        session.stop_driver()
        await app.push_screen(waiting := _Stopping("Stopping", "Waiting for the calls in flight…"))
        while session.is_driving and app.screen is waiting:
            await asyncio.sleep(0.05)
        if app.screen is not waiting:
            return
        await app.pop_screen()
    go()


async def score_edit(widget: Widget, session: RunSession, *, opens_editor: bool) -> None:
    if (awaited := session.state.awaited_edit) is None:
        return
    if opens_editor:
        _run_editor(widget, awaited.folder, awaited.files)
    about = plain(
        f"Say in one line what you changed, and it is scored. The files are in\n{awaited.folder}"
    )
    summary = await widget.app.push_screen_wait(Ask("Your change", about))
    if summary and session.state.awaited_edit is awaited:
        session.add(Request(action="edit_done", text=summary))


def _run_editor(widget: Widget, folder: str, names: list[str]) -> None:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    # "./" keeps an editor from reading a file's name as an option.
    files = [os.path.join(".", name) for name in names]
    failure: Exception | None = None
    try:
        with widget.app.suspend():
            # Caught inside, since the app takes the terminal back only on a normal exit.
            try:
                subprocess.run([*shlex.split(editor), *files], cwd=folder, check=True)
            except (OSError, ValueError, subprocess.CalledProcessError) as error:
                failure = error
    except SuspendNotSupported as error:
        failure = error
    if failure:
        raise InputError(
            f"The editor `{editor}` failed: {failure} Set $EDITOR, or change the files in "
            f"{folder} from another window and press E."
        )


async def write_report(widget: Widget, session: RunSession) -> None:
    about = plain(
        "End the name with .html for one page to share, .md for a pull request, or .csv for "
        f"every result. It is relative to\n{Path.cwd()}"
    )
    suggested = f"report-{session.view.path.stem.lstrip('.')}.html"
    if not (name := await widget.app.push_screen_wait(Ask("Write a report", about, suggested))):
        return
    output = Path(os.path.expanduser(name))
    confirm = Confirm("Replace the file?", plain(f"{output} exists."), "Replace")
    if os.path.exists(output) and not await widget.app.push_screen_wait(confirm):
        return
    try:
        await asyncio.to_thread(save_report, session.view.path, output, report_format(output))
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error}") from error
    toast(widget, f"Wrote {output}")
