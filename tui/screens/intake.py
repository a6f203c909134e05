"""The form that sets up a run, and the experiment.toml that its answers make."""

import asyncio
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Button, Input, Label, Select

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.cases.rows import DATA_SUFFIXES, preview
from llmobs_tui.engine.config.experiment import ScorerKind
from llmobs_tui.engine.config.loading import CONFIG_NAME
from llmobs_tui.engine.config.template import render_config
from llmobs_tui.engine.jobs.suggest import suggest_columns, suggest_settings
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.tui.dialogs.file_picker import FilePicker
from llmobs_tui.tui.dialogs.questions import Confirm
from llmobs_tui.tui.screens.plan import PlanScreen
from llmobs_tui.tui.text.bars import KeyBar, TitleBar
from llmobs_tui.tui.text.content import MUTED, failure, fit, line, stacked
from llmobs_tui.tui.text.panel import Text, act, entitle, load
from llmobs_tui.tui.text.shortcuts import key

_BROWSED = ("files", "data")
_PREVIEW_ROWS, _PREVIEW_COLUMNS = 3, 4


class Field(NamedTuple):
    name: str
    label: str
    hint: str
    example: str = ""
    choices: tuple[str, ...] | None = None


SECTIONS: dict[str, list[Field]] = {
    "What to improve": [
        Field("goal", "Goal", "What should get better.", "Route each ticket to the right team."),
        Field(
            "evaluators",
            "Evaluators",
            "How one case is scored, in words. A judge gets this as it is.",
            "1 if the route equals the label, else 0.",
        ),
        Field(
            "files",
            "Files",
            "The files, folders or globs that a change may edit, with commas between. ^o browses.",
            "rules.txt, prompts/",
        ),
    ],
    "Cases": [
        Field("data", "Data file", "CSV, TSV, JSONL, JSON or .xlsx. ^o browses.", "cases.csv"),
        Field("input", "Input", "The column that the app is given.", choices=()),
        Field("expected", "Expected", "The reference. A judge can do without one.", choices=()),
    ],
    "App and scoring": [
        Field(
            "app_kind",
            "App is a",
            "A Python callable, a long-lived command that speaks JSON lines, or a system prompt.",
            choices=("callable", "command", "prompt"),
        ),
        Field(
            "app", "App", "module:function, a command line, or the prompt's file.", "router:route"
        ),
        Field(
            "scorer",
            "Scorer",
            "How an output is compared with its reference. A judge is a model.",
            choices=get_args(ScorerKind),
        ),
    ],
    "Model and run": [
        Field(
            "provider",
            "Provider",
            "It describes, groups, proposes and judges. openai is any compatible server, and "
            "local is the embedded model, which needs no key.",
            choices=("openai", "anthropic", "local"),
        ),
        Field("model", "Model", "The model's name. The key is read from the environment."),
        Field("base_url", "Server", "Only for a server other than the provider's.", "optional"),
        Field(
            "proposer",
            "Changes by",
            "The model proposes each change, or you make it in your editor.",
            choices=("model", "human"),
        ),
        Field("iterations", "Iterations", "How many changes to try.", "5"),
        Field(
            "experiment",
            "Datadog",
            "Give a name to create a Datadog experiment and report each iteration to it. "
            "It needs DD_API_KEY and DD_APP_KEY in the environment.",
            "optional: name of an experiment to create",
        ),
        Field(
            "project",
            "Project id",
            "The id of the Datadog project that the experiment goes into.",
            "only with a Datadog experiment",
        ),
    ],
}
FIELDS = {field.name: field for fields in SECTIONS.values() for field in fields}


class Unanswered(InputError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{FIELDS[field].label} {problem}")
        self.field = field


def config_values(answers: Mapping[str, str], suggested: Mapping[str, Json]) -> dict[str, Json]:
    """For `render_config`. `suggested` is what could be read off the project's folder."""
    required = ["goal", "evaluators", "files", "data", "input", "app"]
    required += ["model"] * (answers["provider"] != "local")
    for name in required + ["project"] * bool(answers["experiment"]):
        if not answers[name]:
            raise Unanswered(name, f"is needed. {FIELDS[name].hint}")
    if answers["iterations"] and not answers["iterations"].isdecimal():
        raise Unanswered("iterations", "must be a whole number.")
    kind = answers["app_kind"]
    try:
        app = shlex.split(answers["app"]) if kind == "command" else answers["app"]
    except ValueError as error:
        raise Unanswered("app", f"is no command line: {error}.") from error
    given = {name: answer or None for name, answer in answers.items()}
    values = {
        "goal": given["goal"],
        "evaluators": given["evaluators"],
        "files_to_optimize": [
            name for each in answers["files"].split(",") if (name := each.strip())
        ],
        "local_dataset_path": given["data"],
        "max_iterations": int(answers["iterations"]) if given["iterations"] else None,
        "data": {"input": given["input"], "expected": given["expected"]},
        "app": (suggested["app"] if kind != "prompt" else {}) | {kind: app},
        "scorer": {"kind": given["scorer"]},
        "model": {
            "provider": given["provider"],
            "name": given["model"],
            "base_url": given["base_url"],
        },
        "proposer": {"kind": "human"} if given["proposer"] == "human" else {},
        "project_id": given["project"],
        "datadog": given["experiment"] and {"create_experiment": given["experiment"]},
    }
    return dict(suggested) | values


class IntakeScreen(Screen[RunFolder | None]):
    HELP = """The answers become an experiment.toml in this folder, which has many more settings as
    comments. Nothing is written or spent until you have seen the plan and started it."""
    AUTO_FOCUS = "#goal"
    BINDINGS = [
        key("ctrl+s", "review", "review", "Check the answers and show the plan."),
        key("ctrl+o", "browse", "browse", "Pick a file for this field."),
        key("escape", "leave", "back", "Leave the form."),
    ]

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._suggested: dict[str, Json] = {"app": {}}
        self._sample: tuple[list[str], list[dict[str, Json]]] = ([], [])
        self._problem: Unanswered | None = None
        self._preview, self._hint = Text(id="preview"), Text(id="hint")

    def compose(self) -> ComposeResult:
        yield TitleBar(line(self._folder.name))
        with VerticalScroll(id="form", classes="panel", can_focus=False) as form:
            entitle(form, "New run")
            for heading, fields in SECTIONS.items():
                yield Label(heading, classes="heading")
                for field in fields:
                    yield from self._compose_field(field)
                if heading == "Cases":
                    yield self._preview
            yield Horizontal(
                Button("Review the plan", id="review", compact=True), classes="buttons"
            )
        yield self._hint
        yield KeyBar()

    def _compose_field(self, field: Field) -> ComposeResult:
        with Horizontal(classes="field"):
            yield Label(field.label)
            if field.choices is None:
                yield Input(placeholder=field.example, id=field.name, compact=True)
            else:
                options = [(choice, choice) for choice in field.choices]
                yield Select(
                    options, prompt="none", allow_blank=not options, id=field.name, compact=True
                )
            if field.name in _BROWSED:
                button = Button("Browse", name=field.name, compact=True)
                button.can_focus = False
                yield button

    def on_mount(self) -> None:
        act(self, self._begin())

    async def _begin(self) -> None:
        if (self._folder / CONFIG_NAME).is_file():
            question = f"This folder has an {CONFIG_NAME}. You see its plan before anything starts."
            offer = Confirm(f"Use {CONFIG_NAME}?", question, "Use it", "Fill in the form")
            if await self.app.push_screen_wait(offer):
                self._show_plan(None)
        self._suggested = await asyncio.to_thread(suggest_settings, self._folder)
        data = self.query_one("#data", Input)
        data.value = data.value or self._suggested.get("local_dataset_path", "")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "browse" or bool(self.focused and self.focused.id in _BROWSED)

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        problem, self._problem = self._problem, None
        if problem and problem.field == event.widget.id:
            return
        if field := FIELDS.get(event.widget.id or ""):
            self._hint.show(Content.styled(field.hint, MUTED))

    def on_input_submitted(self) -> None:
        self.focus_next()

    def on_input_changed(self, event: Input.Changed) -> None:
        if event.input.id == "data":
            load(self, lambda: self._read_sample(event.value.strip()))

    def on_select_changed(self, event: Select.Changed) -> None:
        if event.select.id in ("input", "expected") and self._sample[0]:
            self._preview.show(self._table())

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if event.button.name:
            self._browse(event.button.name)
        else:
            self.action_review()

    def action_browse(self) -> None:
        if self.focused and self.focused.id:
            self._browse(self.focused.id)

    def action_review(self) -> None:
        try:
            values = config_values(self._answers(), self._suggested)
        except Unanswered as problem:
            self.query_one(f"#{problem.field}").focus()
            self._problem = problem
            self._hint.show(failure(problem.message))
        else:
            self._show_plan(render_config(values))

    def action_leave(self) -> None:
        async def leave() -> None:
            confirm = Confirm("Leave the form?", "Your answers are not saved.", "Leave", "Stay")
            is_sure = await self.app.push_screen_wait(confirm) if self._answers()["goal"] else True
            if is_sure:
                self.dismiss(None)

        act(self, leave())

    def _show_plan(self, config_text: str | None) -> None:
        def started(folder: RunFolder | None) -> None:
            if folder:
                self.dismiss(folder)

        self.app.push_screen(PlanScreen(self._folder / CONFIG_NAME, config_text), started)

    def _browse(self, name: str) -> None:
        field = self.query_one(f"#{name}", Input)

        def picked(path: str | None) -> None:
            if path:
                others = field.value.strip(", ") if name == "files" else ""
                field.value = f"{others}, {path}" if others else path

        suffixes = DATA_SUFFIXES if name == "data" else ()
        self.app.push_screen(FilePicker(FIELDS[name].label, self._folder, suffixes), picked)

    def _answers(self) -> dict[str, str]:
        widgets: dict[str, Any] = {name: self.query_one(f"#{name}") for name in FIELDS}
        return {
            name: (each.selection or "") if isinstance(each, Select) else each.value.strip()
            for name, each in widgets.items()
        }

    async def _read_sample(self, name: str) -> None:
        path, problem = self._folder / name, ""
        self._sample = [], []
        try:
            if path.is_file():
                self._sample = await asyncio.to_thread(preview, path, _PREVIEW_ROWS)
            elif name:
                problem = "There is no such file."
        except (InputError, OSError) as error:
            problem = str(error).replace(str(path), name)
        columns = self._sample[0]
        likely = suggest_columns(columns)
        for role in ("input", "expected"):
            select: Select[str] = self.query_one(f"#{role}", Select)
            select.set_options((line(column), column) for column in columns)
            select.value = likely.get(role, Select.NULL)
        self._preview.show(failure(problem) if problem else self._table())

    def _table(self) -> Content:
        columns, records = self._sample
        answers = self._answers()
        chosen = (answers["input"], answers["expected"])
        shown = sorted(columns, key=lambda column: column not in chosen)[:_PREVIEW_COLUMNS]
        room = max(self.size.width - 22 - 2 * len(shown), 20)
        heads = [line(column, "bold $primary" if column in chosen else MUTED) for column in shown]
        rows = [
            heads,
            *([line(r.get(c, ""), "" if c in chosen else MUTED) for c in shown] for r in records),
        ]
        widths = [max(cell.cell_length for cell in column) for column in zip(*rows, strict=True)]
        while sum(widths) > room:
            widths[widths.index(max(widths))] -= 1
        return stacked(Content("  ").join(map(fit, row, widths)) for row in rows)
