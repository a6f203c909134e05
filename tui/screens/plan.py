"""What a run would do and cost, to be confirmed before anything is written or spent."""

import asyncio
import os
from pathlib import Path

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.content import Content
from textual.screen import Screen

from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.wording import dollars
from llmobs_tui.engine.jobs.form import config_bytes, save_config
from llmobs_tui.engine.jobs.planning import Plan, make_plan
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.wording import estimated_cost
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    MUTED,
    facts,
    hang,
    line,
    plain,
    section,
    stacked,
    warning,
)
from llmobs_tui.tui.text.panel import KeyBar, TextPanel, TitleBar, act, key, load, toast


class PlanScreen(Screen[RunSession | None]):
    HELP = """Everything that can be checked for free has been. Starting first tries one case, or
    one whole conversation. The calls are for a run that uses every iteration.
    A run works in a git worktree of its own, and your files stay as they are."""
    BINDINGS = [
        key("enter", "start(True)", "start", "Try one case, and start if it gets a score."),
        key("t", "try", "try one case", "See what one case comes to, and start nothing."),
        key("Y", "start(False)", "start anyway", "Start, though the one case got no score."),
        key("H", "spare(True)", "spare held-out", "Leave a run's held-out cases unopened."),
        key("H", "spare(False)", "all cases", "Score the held-out cases too."),
        key("w", "save", "save only", "Write experiment.toml, and start nothing."),
        key("escape", "dismiss", "back", "Go back to the form."),
    ]

    def __init__(self, path: Path, config_text: str | None, *, searches: bool) -> None:
        """Without `config_text`, the plan is of the file that is there."""
        super().__init__()
        self._path, self._text, self._searches = path, config_text, searches
        self._replaced = config_bytes(path)
        self._plan: Plan | None = None
        self._is_busy = self._is_refused = self._spares = False
        self._case_was_scored: bool | None = None  # None until one is tried
        self._summary, self._settings = TextPanel("Plan"), TextPanel("Config, less the defaults")

    def compose(self) -> ComposeResult:
        yield TitleBar(line(self._path.parent.name))
        yield Horizontal(self._summary, self._settings)
        yield KeyBar()

    def on_mount(self) -> None:
        self._settings.display = False
        self._summary.show(Content.styled("Checking the config, the cases and the app…", MUTED))
        load(self, self._check)

    @property
    def next_steps(self) -> tuple[str, ...]:
        return ("back",) if self._is_refused else ("start",)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self._is_busy:
            return False
        if action == "spare":
            return bool(self._plan and self._plan.can_spare) if parameters[0] else self._spares
        if parameters == (False,):
            return self._plan is not None and self._case_was_scored is False
        has_plan = self._plan is not None
        return {"start": has_plan, "try": has_plan, "save": self._text is not None}.get(
            action, True
        )

    def action_start(self, tries_first: bool) -> None:
        if plan := self._plan:
            self._set_busy(True)
            load(self, lambda: self._start(plan, tries_first))

    def action_spare(self, spares: bool) -> None:
        self._spares, self._plan = spares, None
        act(self, self._check())

    def action_try(self) -> None:
        if plan := self._plan:
            self._set_busy(True)
            load(self, lambda: self._try_case(plan))

    def action_save(self) -> None:
        act(self, self._save())

    async def _check(self) -> None:
        try:
            self._plan = plan = await asyncio.to_thread(
                make_plan, self._path, self._text, self._searches, self._spares
            )
        except (ExpectedError, OSError) as error:
            self._refuse("This cannot start. Nothing was spent.", error)
            return
        self._is_refused = False
        self._summary.show(_summary(plan))
        self._settings.display = True
        self._settings.show(stacked(_setting(*each) for each in plan.settings))
        self.refresh_bindings()

    async def _try_case(self, plan: Plan) -> None:
        try:
            await asyncio.to_thread(plan.fetch_models, self._show_download)
            self._summary.show(_summary(plan, Content.styled("◌ Trying one case…", MUTED)))
            result = await asyncio.to_thread(plan.try_case)
        except (ExpectedError, OSError) as error:
            self._case_was_scored = False
            self._refuse("This cannot start: the one case that was tried got no score.", error)
        else:
            self._case_was_scored, self._is_refused = True, False
            self._summary.show(_summary(plan, hang(Content.styled("✓ ", GOOD), plain(result))))
        self._set_busy(False)

    def _show_download(self, step: str, done: int, total: int | None) -> None:
        """Called on the download's thread, which an error here ends."""
        if not self.is_running:
            raise InputError("The download was given up.")
        size = f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB" if total else ""
        said = plain(f"Fetching the embedded model. This happens once.\n\n{step} {size}", MUTED)
        self.call_later(self._summary.show, said)

    async def _start(self, plan: Plan, tries_first: bool) -> None:
        if tries_first and not self._case_was_scored:
            await self._try_case(plan)
            if not self._case_was_scored:
                return
        self._set_busy(True)
        try:
            if await self._save():
                self.dismiss(await asyncio.to_thread(plan.create))
                return
        except (ExpectedError, OSError) as error:
            self._refuse("This cannot start.", error)
        self._set_busy(False)

    async def _save(self) -> bool:
        if self._text is None:
            return True
        name = self._path.name
        try:
            save_config(self._path, self._text, self._replaced)
        except (InputError, OSError) as error:
            self._refuse(f"{name} cannot be written.", error)
            return False
        self._text = None
        self.refresh_bindings()
        toast(self, f"Wrote {name}.")
        return True

    def _set_busy(self, is_busy: bool) -> None:
        self._is_busy = is_busy
        self.refresh_bindings()

    def _refuse(self, headline: str, error: Exception) -> None:
        message = str(error).replace(f"{self._path.parent}{os.sep}", "")
        title = Content.styled(f"✗ {headline}", f"bold {BAD}")
        self._summary.show(stacked([title, plain(message)], gap=1))
        self._is_refused = True
        self.refresh_bindings()


def _summary(plan: Plan, one_case: Content | None = None) -> Content:
    notices = [
        warning(each.message) if each.level == "warning" else hang("· ", plain(each.message))
        for each in plan.work.notices
    ]
    created = plan.work.experiment.config.datadog.create_experiment
    by_role, cost = plan.estimate.by_role, estimated_cost(plan.estimate)
    width = len(f"{max(by_role.values(), default=0):,}")
    prices = {role: f"  about {dollars(usd)}" for role, usd in plan.estimate.usd_by_role.items()}
    calls = [(role, f"{n:>{width},}{prices.get(role, '')}") for role, n in by_role.items()]
    files = plain("\n".join(plan.files))
    return stacked(
        [
            one_case,
            stacked(notices),
            section("Cases", facts(plan.cases)),
            section("Calls", facts(calls), f"Cost: {cost}.", aside=plan.total),
            section("Files that may change", files, aside=f"{len(plan.files):,}"),
            section("Proposals", plan.proposals),
            section("Datadog", created and line(f"Creates the experiment {created}.")),
        ],
        gap=1,
    )


def _setting(name: str, value: str) -> Content:
    if not value:
        return line(f"[{name}]", "bold $accent")
    return line(f"{name} =", MUTED) + " " + line(value)
