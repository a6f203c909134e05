"""The screen of an evaluation, with the keys of the daily loop: edit, and try again."""

import asyncio
from pathlib import Path

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import ModalScreen

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.additions import METRIC_KINDS, Addition
from llmobs_tui.engine.jobs.planning import plan_again, try_input, typed_like
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.cases import laid_out, usage_words
from llmobs_tui.engine.reports.opening import open_run
from llmobs_tui.engine.reports.wording import estimated_cost
from llmobs_tui.tui.dialogs.common import Ask, AskSeveral, Choose, Confirm
from llmobs_tui.tui.screens.history import HistoryPage
from llmobs_tui.tui.screens.run import RunScreen, acting
from llmobs_tui.tui.text.content import MUTED, failure, joined, line, plain, section, stacked
from llmobs_tui.tui.text.panel import KeyBar, TextPanel, key, load, set_title, toast
from llmobs_tui.tui.widgets.case_pane import calls_text, trace_text


class EvaluationScreen(RunScreen):
    BINDINGS = [
        key("e", "again(False)", "again", "Evaluate the app as it is now, beside this result."),
        key("E", "again(True)", "failed only", "Evaluate only what failed the last whole time."),
        key("i", "try_input", "try", "Type an input, and see what the app makes of it."),
        key("s", "settings", "add to config", "Add a metric, a gate or a variant to the config."),
        key("H", "spare(True)", "spare", "Leave the held-out cases out from now on.", show=False),
        key("H", "spare(False)", "all cases", "Score the held-out cases again too.", show=False),
    ]

    def __init__(
        self, session: RunSession, *, drive: bool = False, from_list: bool = False
    ) -> None:
        super().__init__(session, drive=drive, from_list=from_list)
        self.latest = session  # the last that was begun here, whichever is on show
        self._spares = session.state.created.spares_held_out
        self._added: list[str] = []  # variants
        self._typed: str | None = None

    @property
    def _config(self) -> Path:
        return Path(self.session.state.created.config_path or "")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in ("again", "try_input", "settings", "spare"):
            session = self.session
            is_free = session.is_loaded and not session.is_busy and session.is_at_home
            return is_free and (action != "spare" or parameters[0] != self._spares)
        return super().check_action(action, parameters)

    def action_spare(self, spares: bool) -> None:
        self._spares = spares
        self.refresh_bindings()
        toast(self, f"e now {'leaves the held-out cases out' if spares else 'scores every case'}.")

    @acting
    async def action_again(self, failed: bool) -> None:
        variants = [*(each.name for each in self.session.state.versions[1:]), *self._added]
        plan = await asyncio.to_thread(
            plan_again, self.session.state, variants, val_only=self._spares, failed=failed
        )
        if plan.estimate.is_paid:
            cost = f"This will make {plan.estimate}. Cost: {estimated_cost(plan.estimate)}."
            title = f"Evaluate {counted(plan.case_count, 'case')}?"
            if not await self.app.push_screen_wait(Confirm(title, plain(cost), "Evaluate")):
                return
        self.latest = await asyncio.to_thread(plan.create)
        await self.show_session(self.latest, drive=True)

    @acting
    async def on_history_page_opened(self, event: HistoryPage.Opened) -> None:
        if self.session.is_driving:
            toast(self, "Another can be opened once this one has ended.")
        else:
            await self.show_session(RunSession(open_run(event.path)))

    @acting
    async def action_try_input(self) -> None:
        like = next(iter((await self.session.cases()).values()))
        offered = typed_like(like) if self._typed is None else self._typed
        about = "The app is called once, as it is now. Nothing is scored or stored."
        while typed := await self.app.push_screen_wait(_LongAsk("Try an input", about, offered)):
            self._typed = offered = typed
            if not await self.app.push_screen_wait(_Tried(self._config, typed, like)):
                return

    @acting
    async def action_settings(self) -> None:
        choices = [Content("A metric"), Content("The gate"), Content("A variant")]
        about = line(f"It goes into {self._config.name}, whose comments stay.", MUTED)
        if (chosen := await self.app.push_screen_wait(Choose("Add", about, choices))) is None:
            return
        if chosen:
            addition = (Addition.gate if chosen == 1 else Addition.variant)(self._config)
        else:
            offer = Choose("What measures it?", "", [*map(Content, METRIC_KINDS)])
            if (kind := await self.app.push_screen_wait(offer)) is None:
                return
            addition = Addition.metric(self._config, METRIC_KINDS[kind])
        form = AskSeveral(addition.title, addition.questions, addition.save)
        if answers := await self.app.push_screen_wait(form):
            self._added += [answers["name"]] if addition.table == "variants" else []
            toast(self, f"Saved in {self._config.name}. e evaluates with it.")


class _LongAsk(Ask):
    LONGEST = 100_000


class _Tried(ModalScreen[bool | None]):
    HELP = """What the app made of the input that you typed, with the model calls that it made."""
    next_steps = ("another",)
    BINDINGS = [
        key("i,enter", "dismiss(True)", "another", "Change the input, or try it again."),
        key("escape,q", "dismiss", "back", "Go back to the evaluation."),
    ]

    def __init__(self, config: Path, typed: str, like: Case) -> None:
        super().__init__()
        self._asked = config, typed, like
        self._document = TextPanel("Tried")

    def compose(self) -> ComposeResult:
        self._document.show(Content.styled("Calling the app…", MUTED))
        yield self._document
        yield KeyBar()

    def on_mount(self) -> None:
        load(self, self._try)

    async def _try(self) -> None:
        asked = section("Input", plain(self._asked[1]))
        try:
            made = await asyncio.to_thread(try_input, *self._asked)
        except (ExpectedError, OSError) as error:
            self._document.show(stacked([asked, failure(str(error))], gap=1))
            return
        said = failure(made.error) if made.error else plain(laid_out(made.output) or "(empty)")
        set_title(self._document, joined(["Tried", *usage_words(made)]))
        parts = [
            asked,
            section("Output", said),
            section("Trace", trace_text(made.trace, self.size.width - 6)),
        ]
        self._document.show(stacked([*parts, section("Model calls", calls_text(made))], gap=1))
