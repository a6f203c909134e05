"""What a run would do and cost, to be confirmed before anything is written or spent."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from textual.app import ComposeResult, SuspendNotSupported
from textual.containers import Horizontal
from textual.content import Content
from textual.screen import Screen

from llmobs_tui.engine.base.errors import ExpectedError
from llmobs_tui.engine.base.files import write_atomically
from llmobs_tui.engine.base.values import Json, counted
from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.config.loading import load_experiment, parse_experiment
from llmobs_tui.engine.config.template import toml_value
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.tui.dialogs.questions import Confirm
from llmobs_tui.tui.text.bars import KeyBar, TitleBar
from llmobs_tui.tui.text.content import (
    BAD,
    MUTED,
    facts,
    hang,
    line,
    plain,
    section,
    stacked,
    warning,
)
from llmobs_tui.tui.text.panel import Document, act, toast
from llmobs_tui.tui.text.shortcuts import key

if TYPE_CHECKING:
    from llmobs_tui.engine.jobs.prepare import RunPlan


class PlanScreen(Screen[RunFolder | None]):
    HELP = """Everything that can be checked for free has been. The calls are for a run that uses
    every iteration. The run works in a git worktree of its own, and your files stay as they are."""
    BINDINGS = [
        key("enter", "start", "start", "Start the run."),
        key("w", "save", "save only", "Write experiment.toml, and start nothing."),
        key("escape", "dismiss", "back", "Go back to the form."),
    ]

    def __init__(self, path: Path, config_text: str | None) -> None:
        """Without `config_text`, the plan is of the file that is there."""
        super().__init__()
        self._path, self._text = path, config_text
        self._plan: RunPlan | None = None
        self._is_starting = False
        self._summary, self._settings = Document("Plan"), Document("Resolved config")

    def compose(self) -> ComposeResult:
        yield TitleBar(line(self._path.parent.name))
        yield Horizontal(self._summary, self._settings)
        yield KeyBar()

    def on_mount(self) -> None:
        self._settings.display = False
        self._summary.show(Content.styled("Checking the config, the cases and the app…", MUTED))
        act(self, self._check())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        allowed = {"start": self._plan is not None, "save": self._text is not None}
        return not self._is_starting and allowed.get(action, True)

    def action_start(self) -> None:
        act(self, self._start())

    def action_save(self) -> None:
        act(self, self._save())

    async def _check(self) -> None:
        try:
            self._plan = await asyncio.to_thread(self._make_plan)
        except (ExpectedError, OSError) as error:
            self._refuse(error)
            return
        self._summary.show(_summary(self._plan))
        self._settings.display = True
        self._settings.show(
            stacked(_settings(self._plan.experiment.config.model_dump(mode="json")))
        )
        self.refresh_bindings()

    def _make_plan(self) -> "RunPlan":
        from llmobs_tui.engine.jobs.prepare import plan_run

        text = self._text
        return plan_run(
            load_experiment(self._path) if text is None else parse_experiment(text, self._path)
        )

    async def _save(self) -> bool:
        if self._text is None:
            return True
        name = self._path.name
        confirm = Confirm(f"Replace {name}?", f"The old one is kept as {name}.bak.", "Replace")
        if self._path.exists() and not await self.app.push_screen_wait(confirm):
            return False
        try:
            if self._path.exists():
                self._path.replace(self._path.with_name(f"{name}.bak"))
            write_atomically(self._path, self._text)
        except OSError as error:
            self._refuse(error)
            return False
        self._text = None
        self.refresh_bindings()
        toast(self, f"Wrote {name}.")
        return True

    async def _start(self) -> None:
        from llmobs_tui.engine.jobs.prepare import create_run

        if (plan := self._plan) is None or not await self._save():
            return
        self._is_starting = True
        self.refresh_bindings()
        try:
            self._fetch_models(plan.experiment.config)
            folder = await asyncio.to_thread(create_run, plan)
        except (ExpectedError, OSError) as error:
            self._refuse(error)
        else:
            self.dismiss(folder)

    def _fetch_models(self, config: Config) -> None:
        from llmobs_tui.tui.cli.download import fetch_embedded_models

        model, failure = config.model, None
        if model and any(model.for_role(role).provider == "local" for role in config.model_roles):
            # The download draws its own progress bar on the plain terminal.
            with suppress(SuspendNotSupported), self.app.suspend():
                try:
                    fetch_embedded_models(config)
                except (ExpectedError, OSError) as error:
                    failure = error
        if failure:
            raise failure

    def _refuse(self, error: Exception) -> None:
        self._plan, self._is_starting = None, False
        message = str(error).replace(f"{self._path.parent}{os.sep}", "")
        headline = Content.styled("✗ This cannot start. Nothing was spent.", f"bold {BAD}")
        self._summary.show(stacked([headline, plain(message)], gap=1))
        self.refresh_bindings()


def _summary(plan: "RunPlan") -> Content:
    estimate, config = plan.estimate, plan.experiment.config
    cases = [
        ("validation", f"{len(plan.val):,}"),
        ("held out", f"{len(plan.test):,}, sealed until the end"),
    ]
    calls = [(role, f"{count:,}") for role, count in estimate.by_role.items()]
    notices = [
        warning(each.message) if each.level == "warning" else hang("· ", plain(each.message))
        for each in plan.notices
    ]
    created = config.datadog.create_experiment
    return stacked(
        [
            stacked(notices),
            section("Cases", facts(cases)),
            section(
                "Calls",
                facts(calls),
                aside=f"about {estimate.total:,} in {counted(config.max_iterations, 'iteration')}",
            ),
            section(
                "Files that may change", plain("\n".join(plan.files)), aside=f"{len(plan.files):,}"
            ),
            section("Datadog", created and line(f"Creates the experiment {created}.")),
        ],
        gap=1,
    )


def _settings(values: dict[str, Json], table: str = "") -> list[Content]:
    """Defaults included, as TOML."""
    given = {name: value for name, value in values.items() if value not in (None, [], {})}
    lines = [line(f"[{table}]", "bold $accent")] if table and given else []
    for name, value in given.items():
        if table or not isinstance(value, dict):
            lines.append(line(f"{name} =", MUTED) + " " + line(toml_value(_present(value))))
    for name, value in given.items():
        if not table and isinstance(value, dict):
            lines += _settings(value, name)
    return lines


def _present(value: Json) -> Json:
    if isinstance(value, dict):
        return {name: _present(each) for name, each in value.items() if each is not None}
    return [_present(each) for each in value] if isinstance(value, list) else value
