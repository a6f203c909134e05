"""Controlling a run: stop, resume, finish, leave, and a person's own change."""

import asyncio
import os
import shlex
import subprocess
from collections.abc import Callable

from textual.app import SuspendNotSupported
from textual.widget import Widget

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.domain.requests import Request
from llmobs_tui.engine.store.events import EditAwaited
from llmobs_tui.tui.dialogs.questions import Ask, Confirm, Dialog
from llmobs_tui.tui.text.content import plain
from llmobs_tui.tui.widgets.session import RunSession

_KEPT = "Calls in flight finish first, and every result is kept."


class _Leave(Confirm):
    pass


class _Stopping(Dialog[None]):
    HINTS = [("esc", "stay in the app")]


async def stop(widget: Widget, session: RunSession) -> None:
    confirm = Confirm("Stop the run?", f"{_KEPT} You can resume it later.", "Stop")
    if await widget.app.push_screen_wait(confirm) and session.is_live:
        session.add(Request(action="stop"))


async def resume(widget: Widget, session: RunSession) -> None:
    session.launch()


async def finish(widget: Widget, session: RunSession) -> None:
    question = (
        "No more changes are tried. The best version so far and the baseline are scored on the "
        "held-out cases, which ends the run for good."
    )
    confirm = Confirm("Finish the run?", question, "Finish")
    if await widget.app.push_screen_wait(confirm) and session.can_resume:
        session.launch(finish=True)


async def leave(widget: Widget, session: RunSession, go: Callable[[], object]) -> None:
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


async def edit(widget: Widget, session: RunSession, *, opens_editor: bool) -> None:
    if (awaited := session.state.awaited_edit) is None:
        return
    if opens_editor:
        _run_editor(widget, awaited)
    about = plain(
        f"Say in one line what you changed, and it is scored. The files are in\n{awaited.folder}"
    )
    summary = await widget.app.push_screen_wait(Ask("Your change", about))
    if summary and session.state.awaited_edit is awaited:
        session.add(Request(action="edit_done", text=summary))


def _run_editor(widget: Widget, awaited: EditAwaited) -> None:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    # "./" keeps an editor from reading a file's name as an option.
    files = [os.path.join(".", name) for name in awaited.files]
    failure: Exception | None = None
    try:
        with widget.app.suspend():
            # Caught inside, since the app takes the terminal back only on a normal exit.
            try:
                subprocess.run([*shlex.split(editor), *files], cwd=awaited.folder, check=True)
            except (OSError, ValueError, subprocess.CalledProcessError) as error:
                failure = error
    except SuspendNotSupported as error:
        failure = error
    if failure:
        raise InputError(
            f"The editor `{editor}` failed: {failure} Set $EDITOR, or change the files in "
            f"{awaited.folder} from another window and press E."
        )
