"""The screen of one job: its bars, its pages, and the keys that control it."""

import asyncio
import os
import re
import shlex
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import TypeVar

from textual.app import ComposeResult, SuspendNotSupported
from textual.containers import Container
from textual.content import Content
from textual.screen import ModalScreen, Screen
from textual.widget import Widget

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import Request
from llmobs_tui.engine.core.values import counted, listed
from llmobs_tui.engine.jobs.export import export_name, export_run
from llmobs_tui.engine.jobs.job import apply_winner
from llmobs_tui.engine.jobs.reporting import report_format, save_report
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.iterations import has_winner
from llmobs_tui.engine.reports.wording import remarks_of, warnings_of
from llmobs_tui.tui.dialogs.common import Ask, Confirm, Dialog, Pager
from llmobs_tui.tui.screens.cases import CasesPage
from llmobs_tui.tui.screens.details import ChecksPage, DetailsPage
from llmobs_tui.tui.screens.history import HistoryPage
from llmobs_tui.tui.screens.iterations import IterationsPage, TrialsPage
from llmobs_tui.tui.screens.overview import OverviewPage
from llmobs_tui.tui.screens.scorecard import ScorecardPage
from llmobs_tui.tui.screens.trend import TrendPage
from llmobs_tui.tui.text.content import (
    BAD,
    MUTED,
    WARN,
    WIDE,
    keys,
    line,
    link,
    plain,
    stacked,
    warning,
)
from llmobs_tui.tui.text.markup import diff_text
from llmobs_tui.tui.text.panel import (
    KeyBar,
    TabBar,
    Text,
    TextPanel,
    act,
    attempt,
    key,
    set_title,
    toast,
    yield_to_input,
)
from llmobs_tui.tui.widgets.cases import write_note
from llmobs_tui.tui.widgets.frame import Page, StatusBar, spending

_PAGES: dict[str, type[Page]] = {
    "Overview": OverviewPage,
    "Failures": OverviewPage,
    "Scorecard": ScorecardPage,
    "Iterations": IterationsPage,
    "Cases": CasesPage,
    "Details": DetailsPage,
    "Checks": ChecksPage,
    "Trials": TrialsPage,
    "History": HistoryPage,
    "Trend": TrendPage,
}
_TABS_BESIDE_COST = 5
_KEPT = "Calls in flight finish first, and every result is kept."
_SomePage = TypeVar("_SomePage", bound=Page)


def acting(steps: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Run a method through `act`, so that it may ask questions."""
    return wraps(steps)(lambda screen, *given: act(screen, steps(screen, *given)))


class RunScreen(Screen[None]):
    HELP = """An underlined number leads to the cases behind it. "+ unknown" after a cost means
    that some calls have no known price. ❝ marks the proposer's opinion, which nobody has checked.
    After a tab's name, ▲ counts its warnings and ✗ its errors."""
    AUTO_FOCUS = ""
    ALLOW_IN_MAXIMIZED_VIEW = "Bar"
    BINDINGS = [
        key("n", "note", "note", "Append a domain note."),
        key("e", "edit(True)", "edit", "Open your editor on the files to change."),
        key("E", "edit(False)", "score edit", "Score what you changed in another window."),
        key("P", "request('pause')", "pause", "Pause after the calls in flight."),
        key("P", "request('continue')", "continue", "Go on after a pause."),
        key("S", "stop", "stop", "Stop the run. It can be resumed."),
        key("R", "resume", "resume", "Go on with the run from where it stopped."),
        key("T", "finish", "finish", "Try no more changes, and do the final test."),
        key("A", "apply", "apply", "Show the winning diff, then bring it into your files."),
        key("d", "census", "census", "Have [model] describe the failures and group them."),
        key("O", "export", "export", "Send its results to Datadog.", show=False),
        key("W", "report", "report", "Write a report of the run to a file.", show=False),
        key("slash", "search", "search", "Search the cases.", show=False),
        key("z", "zoom", "zoom", "Give this panel the whole screen, or give it back.", show=False),
        key("escape", "leave", "runs", "Go back to the list of runs.", show=False),
        key("q", "app.quit", "quit", "Quit. Asks first if this terminal drives the run."),
    ]

    def __init__(
        self,
        session: RunSession,
        *,
        drive: bool = False,
        finish: bool = False,
        from_list: bool = False,
    ) -> None:
        super().__init__()
        self.session = session
        session.on_change, session.on_refusal = self.sync, partial(toast, self, is_error=True)
        self._from_list = from_list
        for index, name in enumerate(session.pages):
            tab = key(
                f"{index + 1}", f"show_page({index})", name.lower(), f"Show {name}.", show=False
            )
            self._bindings.key_to_bindings[tab.key] = [tab]
        self._launch = {"finish": finish} if drive else None
        self._status, self._tabs, self._waiting = StatusBar(), TabBar(), Text(id="waiting")
        self._pages: dict[int, Page] = {}
        self._last_focus: dict[int, Widget | None] = {}
        self._current = 0
        self._keys_depend_on: object = None
        self._is_damaged = False

    @property
    def _names(self) -> list[str]:
        """Of the pages. Without [search], the last one, Trials, appears with the first trial."""
        state = self.session.state
        has_trials = bool(state.trials) or state.config.get("search") is not None
        return [name for name in self.session.pages if name != "Trials" or has_trials]

    @property
    def next_steps(self) -> list[str]:
        session = self.session
        urgent = ["edit", "continue", "resume", "retry", "use labels"]
        if session.is_busy:
            return [*urgent, "note"]
        if any(each.is_grave for each in session.findings or ()):
            urgent += [] if self._names[self._current] == "Checks" else ["checks"]
        if session.state.is_census:
            return [*urgent, "judge", "report"]
        if session.state.has_scorecard:
            return [*urgent, "describe more", "again", "report"]
        is_gain = session.state.final and session.state.final.verdict == "improved"
        return [*urgent, *(["apply"] if is_gain and not session.applied_at else []), "report"]

    def compose(self) -> ComposeResult:
        yield self._status
        yield self._tabs
        yield Container(self._waiting, id="pages")
        yield KeyBar()

    def on_mount(self) -> None:
        self.sync()
        self.call_after_refresh(self._start_following)

    def _start_following(self) -> None:
        self.run_worker(self._follow(), group="follow", exclusive=True)
        if not self.session.state.is_ours:
            # Only a check tells how far another tool's numbers can be trusted.
            self.run_worker(self._check())

    async def _check(self) -> None:
        with suppress(InputError, OSError):  # the Checks page says why
            await self.session.check()

    async def show_session(self, session: RunSession, *, drive: bool = False) -> None:
        """In place of the one on show, which is of the same kind."""
        self.workers.cancel_group(self, "follow")
        self.minimize()
        self.session.close()
        self.session, self._launch = session, {"finish": False} if drive else None
        session.on_change, session.on_refusal = self.sync, partial(toast, self, is_error=True)
        self._pages, self._last_focus, self._current = {}, {}, 0
        self.set_focus(None)
        await self.query(Page).remove()
        self._waiting.display = True
        self._start_following()

    def on_resize(self) -> None:
        self.call_after_refresh(self.sync)

    def on_unmount(self) -> None:
        self.session.close()

    async def _follow(self) -> None:
        try:
            if self._launch is not None:
                self.session.launch(**self._launch)
            await self.session.follow(yield_to_input)
        except InputError as error:
            self._is_damaged = True
            await self.query(Page).remove()
            title = Content.styled("✗ This run cannot be read.", f"bold {BAD}")
            self._waiting.display = True
            self._waiting.show(stacked([title, plain(error.message)], gap=1))
            self._status.show(line(self.session.state.created.name, "bold $accent"))
            self.refresh_bindings()

    def sync(self) -> None:
        session, state = self.session, self.session.state
        if self._is_damaged:
            return
        has_many_tabs = len(self._names) > _TABS_BESIDE_COST
        self._status.sync(session, with_cost=has_many_tabs)
        labels = [Content(name) for name in self._names]
        if warnings := len(warnings_of(state)) + len(remarks_of(state)):
            labels[self._index_of(DetailsPage)] += Content.styled(f" ▲{warnings}", WARN)
        if findings := session.findings:
            errors = sum(each.level == "error" for each in findings)
            badge = (f" ✗{errors}", BAD) if errors else (f" ▲{len(findings)}", WARN)
            labels[self._index_of(ChecksPage)] += Content.styled(*badge)
        aside = line("" if state.created.id == state.created.name else state.created.id, MUTED)
        if self.app.size.width < WIDE and session.is_loaded and not has_many_tabs:
            aside = link(spending(session, is_wide=False), "screen.show_details")
        self._tabs.show_tabs(labels, self._current, aside)
        if not session.is_loaded:
            read = f" {session.events_read:,} events" if session.events_read else ""
            self._waiting.show(Content.styled(f"Reading the run…{read}", MUTED))
        elif (page := self._pages.get(self._current)) is None:
            self.call_later(self.action_show_page, self._current)
        elif page.is_mounted:
            page.sync()
        now = (
            session.activity,
            session.is_busy,
            state.awaited_edit,
            session.entries,
            session.has_conversations,
            len(state.rows),
            state.phase,
            self.next_steps,
        )
        if now != self._keys_depend_on:
            self._keys_depend_on = now
            self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        session = self.session
        if action == "leave":
            return self._from_list
        if action == "show_page":
            return not self._is_damaged and parameters[0] in range(len(self._names))
        if self._is_damaged or not session.is_loaded:
            return False
        is_running = session.activity == "running" and session.is_going_on
        is_paused = session.activity == "paused"
        return {
            "edit": session.awaits_edit,
            "request": is_running if parameters == ("pause",) else is_paused,
            "stop": is_running or is_paused,
            "census": session.awaits_census,
            "export": session.can_export,
            "search": "Cases" in session.pages,
            "resume": session.can_resume,
            "finish": session.can_finish,
            "apply": session.state.searches and has_winner(session.state),
        }.get(action, True)

    async def action_show_page(self, index: int) -> None:
        self.minimize()
        self._last_focus[self._current] = self.focused
        self._current = index
        if not self.session.is_loaded:
            self.sync()  # which shows the page once the run is read
            return
        if index not in self._pages:
            self._pages[index] = _PAGES[self._names[index]](self.session)
        page = self._pages[index]
        with self.app.batch_update():
            for each in self.query_one("#pages").children:
                each.display = each is page
            if not page.is_attached:
                await self.query_one("#pages").mount(page)
            self.sync()
        if focused := self._last_focus.get(index):
            focused.focus()
        else:
            page.take_focus()

    async def action_show_details(self) -> None:
        await self._show(DetailsPage)

    async def action_show_iteration(self, step_key: int) -> None:
        (await self._show(IterationsPage)).go_to(step_key)

    async def action_show_cases(self, version_key: int, case_filter: str) -> None:
        (await self._show(CasesPage)).go_to(version_key, case_filter)

    async def on_page_cases_asked(self, event: Page.CasesAsked) -> None:
        (await self._show(CasesPage)).show_selection(event.selection)

    def action_pick_figure(self, row: int, column: int) -> None:
        self.query_one(ScorecardPage).figures.pick(row, column)

    def action_show_diff(self) -> None:
        self.query_one(ScorecardPage).action_diff()

    async def action_show_trial(self, number: int) -> None:
        (await self._show(TrialsPage)).go_to(number)

    def action_show_trial_part(self, part: str) -> None:
        self.query_one(TrialsPage).list_part(part)

    async def action_show_metric(self, step_key: int, index: int) -> None:
        (await self._show(IterationsPage)).list_by_metric(step_key, index)

    async def action_filter_cases(self, case_filter: str) -> None:
        (await self._show(CasesPage)).action_filter(case_filter)

    async def action_search(self) -> None:
        (await self._show(CasesPage)).search()

    @acting
    async def action_census(self) -> None:
        self.session.describe_more()
        await self._show(OverviewPage)

    def action_zoom(self) -> None:
        if self.maximized:
            self.minimize()
        elif self.focused:
            self.maximize(self.focused, container=False)

    def action_note(self) -> None:
        act(self, write_note(self, self.session, None))

    @acting
    async def action_request(self, action: str) -> None:
        self.session.add(Request.model_validate({"action": action}))

    def action_resume(self) -> None:
        self.session.launch()

    def action_leave(self) -> None:
        self._leave(self.app.pop_screen)

    def ask_to_quit(self) -> None:
        self._leave(self.app.exit)

    @acting
    async def action_apply(self) -> None:
        winner = await asyncio.to_thread(self.session.job.winner, self.session.view, Path.cwd())
        where = plain(f"It goes into {winner.root}. Nothing is staged or committed.")
        about = stacked([warning(winner.warning) if winner.warning else None, where])
        if await self.app.push_screen_wait(_ConfirmDiff(about, winner.diff)):
            files = await asyncio.to_thread(apply_winner, self.session.view, winner)
            self.sync()
            toast(self, f"Applied to {counted(len(files), 'file')}: {listed(files)}")

    @acting
    async def action_stop(self) -> None:
        confirm = Confirm("Stop the run?", f"{_KEPT} You can resume it later.", "Stop")
        if await self.app.push_screen_wait(confirm) and self.session.is_live:
            self.session.add(Request(action="stop"))

    @acting
    async def action_finish(self) -> None:
        question = (
            "No more changes are tried. The best version so far and the baseline are scored on the "
            "held-out cases, and the run cannot be resumed after that."
        )
        confirm = Confirm("Finish the run?", question, "Finish")
        if await self.app.push_screen_wait(confirm) and self.session.can_resume:
            self.session.launch(finish=True)

    @acting
    async def _leave(self, go: Callable[[], object]) -> None:
        """A run that another terminal drives simply goes on."""
        app, session = self.app, self.session
        if isinstance(app.screen, _Leave | _Stopping):
            return
        if session.is_driving:
            title = "Stop the run and leave?"
            question = f"{_KEPT} Go on later with\n\n  llmobs-tui resume {session.state.created.id}"
            if session.is_census_only:
                title = "Stop the census work and leave?"
                question = "Every finished description is kept, and your request stays waiting."
            if not await app.push_screen_wait(
                _Leave(title, plain(question), "Stop and leave", "Stay")
            ):
                return
            session.stop_driver()
            await app.push_screen(
                waiting := _Stopping("Stopping", "Waiting for the calls in flight…")
            )
            while session.is_driving and app.screen is waiting:
                await asyncio.sleep(0.05)
            if app.screen is not waiting:
                return
            await app.pop_screen()
        go()

    @acting
    async def action_edit(self, opens_editor: bool) -> None:
        if (awaited := self.session.state.awaited_edit) is None:
            return
        if opens_editor:
            _run_editor(self, awaited.folder, awaited.files)
        question = "Say in one line what you changed, and it is scored. The files are in"
        about = plain(f"{question}\n{awaited.folder}")
        summary = await self.app.push_screen_wait(Ask("Your change", about))
        if summary and self.session.state.awaited_edit is awaited:
            self.session.add(Request(action="edit_done", text=summary))

    @acting
    async def action_export(self) -> None:
        view = self.session.view
        about = "Its name in Datadog. Scores, tokens and times are sent, and no content."
        offered = re.sub(r"[\W_]+", "-", view.state.created.name.lower()).strip("-")
        name = export_name(view) or await self.app.push_screen_wait(Ask("The app", about, offered))
        if name:
            await self._show(OverviewPage)
            self.run_worker(attempt(self, partial(self._export, name)))

    async def _export(self, ml_app: str) -> None:
        session, sent = self.session, self.session.view.own_folder.outbox / "jobs"
        before = set(sent.glob("*"))
        sending = asyncio.create_task(
            asyncio.to_thread(export_run, session.view.own_folder, ml_app)
        )
        while not sending.done():
            await asyncio.wait([sending], timeout=0.2)
            self.sync()  # the panel appears with the outbox
        if warnings := sending.result():
            toast(self, warnings[0], is_error=True)
        elif set(sent.glob("*")) == before:
            toast(self, "Nothing is new since the last export.")

    @acting
    async def action_report(self) -> None:
        about = plain(
            "End the name with .html for one page to share, .md for a pull request, or .csv for "
            f"every result. It is relative to\n{Path.cwd()}"
        )
        suggested = f"report-{self.session.view.path.stem.lstrip('.')}.html"
        if not (name := await self.app.push_screen_wait(Ask("Write a report", about, suggested))):
            return
        output = Path(os.path.expanduser(name))
        confirm = Confirm("Replace the file?", plain(f"{output} exists."), "Replace")
        if os.path.exists(output) and not await self.app.push_screen_wait(confirm):
            return
        try:
            await asyncio.to_thread(
                save_report, self.session.view.path, output, report_format(output)
            )
        except OSError as error:
            raise InputError(f"{output} cannot be written: {error}") from error
        toast(self, f"Wrote {output}")

    async def _show(self, kind: type[_SomePage]) -> _SomePage:
        await self.action_show_page(self._index_of(kind))
        return self.query_one(kind)

    def _index_of(self, kind: type[Page]) -> int:
        return [_PAGES[name] for name in self._names].index(kind)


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
        set_title(document, "Apply this change?", hints)
        document.show(stacked([self._about, diff_text(self._diff)], gap=1))
        yield document

    def action_open_diff(self) -> None:
        self.app.push_screen(Pager("The winning change", self._diff))


class _Diff(TextPanel):
    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # Here y says yes.
        return action != "copy" and super().check_action(action, parameters)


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
