"""The screen of one run: its bars, its pages, and the keys that control it."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, cast

from textual.app import ComposeResult
from textual.containers import Container
from textual.content import Content
from textual.screen import Screen
from textual.widget import Widget

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.domain.requests import Request
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.text.bars import KeyBar, TabBar
from llmobs_tui.tui.text.content import BAD, MUTED, WARN, WIDE, line, link, plain, stacked
from llmobs_tui.tui.text.panel import Text, act, toast
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.banner import all_warnings
from llmobs_tui.tui.widgets.session import Page, RunSession
from llmobs_tui.tui.widgets.status_bar import StatusBar, spending

if TYPE_CHECKING:
    from llmobs_tui.tui.screens.cases import CasesPage
    from llmobs_tui.tui.screens.iterations import IterationsPage

# Each is a class NamePage in a module of its name, imported when it is first shown.
PAGES = ("Overview", "Iterations", "Cases", "Details", "Checks")


class RunScreen(Screen[None]):
    AUTO_FOCUS = ""
    ALLOW_IN_MAXIMIZED_VIEW = "Bar"
    BINDINGS = [
        key("n", "note", "note", "Append a domain note."),
        key("e", "edit(True)", "edit", "Open your editor on the files to change."),
        key("E", "edit(False)", "score edit", "Score what you changed in another window."),
        key("p", "request('pause')", "pause", "Pause after the calls in flight."),
        key("p", "request('continue')", "continue", "Go on after a pause."),
        key("S", "control('stop')", "stop", "Stop the run. It can be resumed."),
        key("R", "control('resume')", "resume", "Go on with the run from where it stopped."),
        key("F", "control('finish')", "finish", "Try no more changes, and do the final test."),
        key("slash", "search", "search", "Search the cases.", show=False),
        key("z", "zoom", "zoom", "Give this panel the whole screen, or give it back.", show=False),
        *(
            key(str(number), f"show_page({number - 1})", name.lower(), f"Show {name}.", show=False)
            for number, name in enumerate(PAGES, 1)
        ),
        key("escape", "leave", "runs", "Go back to the list of runs.", show=False),
        key("q", "app.quit", "quit", "Quit. Asks first if this terminal drives the run."),
    ]

    def __init__(
        self, view: RunView, *, drive: bool = False, finish: bool = False, from_list: bool = False
    ) -> None:
        super().__init__()
        self.session = RunSession(view, self.sync, partial(toast, self, is_error=True))
        self._from_list = from_list
        self._launch = {"finish": finish} if drive else None
        self._status, self._tabs, self._waiting = StatusBar(), TabBar(), Text(id="waiting")
        self._pages: dict[int, Page] = {}
        self._last_focus: dict[int, Widget | None] = {}
        self._current = 0
        self._keys_depend_on: object = None
        self._is_damaged = False

    def compose(self) -> ComposeResult:
        yield self._status
        yield self._tabs
        yield Container(self._waiting, id="pages")
        yield KeyBar()

    def on_mount(self) -> None:
        self.sync()
        self.call_after_refresh(self.run_worker, self._follow)

    def on_resize(self) -> None:
        self.call_after_refresh(self.sync)

    def on_unmount(self) -> None:
        self.session.close()

    async def _follow(self) -> None:
        try:
            if self._launch is not None:
                self.session.launch(**self._launch)
            await self.session.follow()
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
        self._status.sync(session)
        labels = [Content(name) for name in PAGES]
        if warnings := len(all_warnings(state)):
            labels[PAGES.index("Details")] += Content.styled(f" ▲{warnings}", WARN)
        aside = line(state.created.id, MUTED)
        if self.app.size.width < WIDE and session.is_loaded:
            aside = link(spending(state, is_wide=False), "screen.show_details")
        self._tabs.show_tabs(labels, self._current, aside)
        if not session.is_loaded:
            read = f" {session.events_read:,} events" * bool(session.events_read)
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
            len(state.rows),
            state.phase,
        )
        if now != self._keys_depend_on:
            self._keys_depend_on = now
            self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        session = self.session
        if action == "leave":
            return self._from_list
        if self._is_damaged or not session.is_loaded:
            return False
        if action == "edit":
            is_awaited = session.state.awaited_edit is not None and session.is_going_on
            return is_awaited and not session.is_pending("edit_done")
        if action in ("request", "control"):
            return {
                "pause": session.activity == "running" and session.is_going_on,
                "continue": session.activity == "paused",
                "stop": session.activity in ("running", "paused") and session.is_going_on,
                "finish": session.can_finish,
            }.get(str(parameters[0]), session.can_resume)
        return True

    async def action_show_page(self, index: int) -> None:
        self.minimize()
        self._last_focus[self._current] = self.focused
        self._current = index
        if index not in self._pages:
            name = PAGES[index]
            page_class = getattr(import_module(f"{__package__}.{name.lower()}"), f"{name}Page")
            self._pages[index] = page_class(self.session)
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
        await self._show("Details")

    async def action_show_iteration(self, step_key: int) -> None:
        cast("IterationsPage", await self._show("Iterations")).go_to(step_key)

    async def action_show_cases(self, version_key: int, case_filter: str) -> None:
        cast("CasesPage", await self._show("Cases")).go_to(version_key, case_filter)

    async def action_filter_cases(self, case_filter: str) -> None:
        cast("CasesPage", await self._show("Cases")).action_filter(case_filter)

    async def action_search(self) -> None:
        cast("CasesPage", await self._show("Cases")).search()

    def action_zoom(self) -> None:
        if self.maximized:
            self.minimize()
        elif self.focused:
            self.maximize(self.focused, container=False)

    def action_note(self) -> None:
        from llmobs_tui.tui.widgets.case_actions import write_note

        act(self, write_note(self, self.session, None))

    def action_request(self, action: str) -> None:
        async def send() -> None:
            self.session.add(Request.model_validate({"action": action}))

        act(self, send())

    def action_control(self, name: str) -> None:
        from llmobs_tui.tui.screens import run_actions

        act(self, getattr(run_actions, name)(self, self.session))

    def action_edit(self, opens_editor: bool) -> None:
        from llmobs_tui.tui.screens.run_actions import edit

        act(self, edit(self, self.session, opens_editor=opens_editor))

    def action_leave(self) -> None:
        from llmobs_tui.tui.screens.run_actions import leave

        act(self, leave(self, self.session, self.app.pop_screen))

    def ask_to_quit(self) -> None:
        from llmobs_tui.tui.screens.run_actions import leave

        act(self, leave(self, self.session, self.app.exit))

    async def _show(self, name: str) -> Page:
        await self.action_show_page(PAGES.index(name))
        return self._pages[PAGES.index(name)]
