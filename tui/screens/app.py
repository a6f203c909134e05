"""The Textual app: themes, the command palette, and the frame shown while a screen loads."""

import asyncio
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from platformdirs import user_config_path
from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding
from textual.content import Content
from textual.screen import Screen

from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.themes.palettes import DARK, STYLESHEETS, THEMES
from llmobs_tui.tui.dialogs.common import HelpScreen
from llmobs_tui.tui.text.content import MUTED, TALL, WIDE, line
from llmobs_tui.tui.text.panel import KeyBar, KeyQueue, Text, TitleBar, key, note_input, shortcuts
from llmobs_tui.tui.text.printable import safe_text

# Imports and reads on a thread, and returns what makes the screen.
Loader: TypeAlias = Callable[[], Callable[[], Screen[None]]]


class LlmobsApp(App[None]):
    TITLE = "llmobs-tui"
    CSS_PATH = [*STYLESHEETS]
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (WIDE, "-wide")]
    VERTICAL_BREAKPOINTS = [(0, "-short"), (TALL, "-tall")]
    BINDINGS = [
        # Priority reaches past a modal screen. A text field still gets its question mark.
        replace(
            key("question_mark,f1", "help", "help", "List the keys.", show=False), priority=True
        ),
        Binding("ctrl+c", "quit", "quit", id="interrupt", show=False, tooltip="Quit."),
    ]

    def __init__(self, first_screen: Callable[[], Screen[None]]) -> None:
        super().__init__()
        self._first_screen = first_screen
        self._keys = KeyQueue(self, self._deliver_key)
        self.animation_level = "none"
        built_in = list(self.available_themes)
        for theme in THEMES:
            self.register_theme(theme)
        chosen = remembered_theme()
        self.theme = next((theme for theme in THEMES if theme.name == chosen), DARK).name
        for name in built_in:
            self.unregister_theme(name)

    def get_default_screen(self) -> Screen[None]:
        return self._first_screen()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded:
            await self._keys.put(event)
            return
        if isinstance(event, events.MouseDown):
            note_input()
        await super().on_event(event)

    async def _deliver_key(self, event: events.Event) -> None:
        note_input()
        await super().on_event(event)

    def on_ready(self) -> None:
        self._keys.open()

    def on_unmount(self) -> None:
        self._keys.close()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for theme in THEMES:
            choose = partial(self._choose_theme, theme.name)
            yield SystemCommand(f"Theme: {theme.name}", "Remembered for next time.", choose)
        for each in (each for each in shortcuts(screen) if not each.is_move):
            title = f"{each.label.capitalize()} ({each.keys[0]})"
            yield SystemCommand(
                title, each.tooltip, partial(self.run_action, each.action, each.node)
            )

    def _fatal_error(self) -> None:
        # Textual's own report prints every local variable, and an environment holds keys.
        self.panic(safe_text(traceback.format_exc()))

    def _choose_theme(self, name: str) -> None:
        self.theme = name
        remember_theme(name)

    def action_help(self) -> None:
        if isinstance(self.screen, HelpScreen):
            self.pop_screen()
        else:
            self.push_screen(HelpScreen(self.screen))

    async def action_quit(self) -> None:
        """The topmost screen with work under way has the last word."""
        for screen in reversed(self.screen_stack):
            if ask := getattr(screen, "ask_to_quit", None):
                ask()
                return
        self.exit()


def remembered_theme() -> str | None:
    try:
        return _theme_file().read_text(errors="replace").strip()
    except OSError:
        return None


def remember_theme(name: str) -> None:
    # A read-only home folder costs the preference, and nothing else.
    with suppress(OSError):
        _theme_file().parent.mkdir(parents=True, exist_ok=True)
        _theme_file().write_text(f"{name}\n")


def _theme_file() -> Path:
    return user_config_path("llmobs-tui") / "theme"


class OpeningScreen(Screen[None]):
    BINDINGS = [key("q", "app.quit", "quit", "Quit.")]

    def __init__(self, place: str, activity: str, load: Loader) -> None:
        super().__init__()
        self._place, self._activity, self._load = place, activity, load
        self.failure: ExpectedError | OSError | None = None

    def compose(self) -> ComposeResult:
        waiting = Text(id="waiting")
        waiting.show(Content.styled(self._activity, MUTED))
        yield TitleBar(line(self._place))
        yield waiting
        yield KeyBar()

    def on_mount(self) -> None:
        self.call_after_refresh(self.run_worker, self._open)

    async def _open(self) -> None:
        try:
            make_screen = await asyncio.to_thread(self._load)
            screen = make_screen()
        except (ExpectedError, OSError) as error:
            self.failure = error
            self.app.exit()
        else:
            await self.app.push_screen(screen, lambda _: self.app.exit())


def show_when_loaded(place: str, activity: str, load: Loader) -> None:
    """Until the person quits. What cannot be opened ends the app, and is raised."""
    opening = OpeningScreen(place, activity, load)
    LlmobsApp(lambda: opening).run()
    if opening.failure:
        raise opening.failure
