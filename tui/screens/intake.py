"""The start screen, and the form that sets up a run."""

import asyncio
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import rich.text
from rich.style import Style
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen, Screen
from textual.widget import Widget
from textual.widgets import Button, DirectoryTree, Input, Label, Select
from textual.widgets.directory_tree import DirEntry
from textual.widgets.tree import TreeNode

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import listed
from llmobs_tui.engine.jobs.form import FIELDS, Field, Form, InvalidAnswer, Sample
from llmobs_tui.engine.jobs.grouping import Grouping
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.jobs.suggest import Suggestions, scan_folder
from llmobs_tui.engine.review.review import Review, remember_review
from llmobs_tui.tui.dialogs.common import Choose, Confirm
from llmobs_tui.tui.screens.plan import PlanScreen
from llmobs_tui.tui.screens.review import ReviewScreen
from llmobs_tui.tui.text.content import MUTED, failure, fit, keys, line, stacked
from llmobs_tui.tui.text.panel import KeyBar, Text, TitleBar, act, key, load, set_title, toast
from llmobs_tui.tui.text.printable import printable, safe_text
from llmobs_tui.tui.text.row_list import RowList

_PREVIEW_ROWS, _PREVIEW_COLUMNS = 3, 4
_COLUMN_FIELDS = [name for name, field in FIELDS.items() if field.choices == ()]
_NO_SAMPLE = Sample([], [], {})
_HIDDEN_FOLDERS = {"__pycache__", "node_modules", "venv"}


@dataclass(frozen=True)
class StartOption:
    name: str
    title: str
    about: str
    found: str


class StartOptions(RowList[StartOption]):
    HELP = """Each step is useful alone. Nothing is written or spent until you have seen what it
    would do. To see a whole run first, with no key, quit and type `llmobs-tui demo`."""

    def identity(self, row: StartOption) -> str:
        return row.name

    def draw(self, row: StartOption, width: int) -> Content:
        title = Content.styled(row.title, "bold $primary")
        return Content("\n").join([title, Content(row.about), line(row.found, MUTED)])


class StartScreen(Screen[RunSession | None]):
    """Returns a run that is ready to start."""

    BINDINGS = [
        key("escape", "dismiss", "runs", "Go to the list of runs."),
        key("q", "app.quit", "quit", "Quit."),
    ]

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._options = StartOptions()
        self._options.row_height = 4

    def compose(self) -> ComposeResult:
        yield TitleBar(line(self._folder.name))
        yield self._options
        yield KeyBar()

    def on_mount(self) -> None:
        set_title(self._options, "Where do you want to start?", "`llmobs-tui demo` needs no key")
        self._looking = asyncio.ensure_future(asyncio.to_thread(scan_folder, self._folder))
        self._options.show(_start_options(None))
        load(self, self._show_findings)

    async def _show_findings(self) -> None:
        self._options.show(_start_options(await asyncio.shield(self._looking)))

    def on_row_list_chosen(self) -> None:
        if option := self._options.current:
            act(self, self._start(option))

    async def _start(self, option: StartOption) -> None:
        found = await asyncio.shield(self._looking)
        if option.name == "review":
            await self._review(found.logs)
            return
        form = Form.of(self._folder, found, searches=option.name == "improve")
        if session := await self.app.push_screen_wait(IntakeScreen(form)):
            self.dismiss(session)

    async def _review(self, logs: list[str]) -> None:
        name = None
        if logs:
            options = [*map(line, logs), Content.styled("Another file…", MUTED)]
            if (index := await self.app.push_screen_wait(Choose("Logs", "", options))) is None:
                return
            name = logs[index] if index < len(logs) else None
        if name := name or await self.app.push_screen_wait(FilePicker("Logs", self._folder)):
            review = await asyncio.to_thread(Review, [self._folder / name])
            await show_review(self, review, self._folder)


async def show_review(widget: Widget, review: Review, folder: Path) -> None:
    """Until it is left, which may be by quitting. It is then in the folder's list of runs."""
    await asyncio.to_thread(review.start)
    try:
        await widget.app.push_screen_wait(ReviewScreen(review, Grouping(review, folder)))
    finally:
        remember_review(review, folder)


def _start_options(found: Suggestions | None) -> list[StartOption]:
    logs = app = "Looking through this folder…"
    if found:
        logs = _found({"logs": found.logs})
        app = _found({"cases": list(found.data_files), "functions": found.functions})
    return [
        StartOption(
            "review", "Review logs", "Read conversations and label them. Needs no model.", logs
        ),
        StartOption(
            "score", "Score the app", "Call it once on each case, and see which ones fail.", app
        ),
        StartOption(
            "improve",
            "Improve the app",
            "Try changes one by one, and test the best on cases that none saw.",
            app,
        ),
    ]


def _found(names: dict[str, list[str]]) -> str:
    parts = [f"{kind}: {listed(found, 2)}" for kind, found in names.items() if found]
    return f"Found {' · '.join(parts)}" if parts else f"Found no {' or '.join(names)} here."


class IntakeScreen(Screen[RunSession | None]):
    HELP = """The answers become an experiment.toml in this folder, which has many more settings as
    comments. Where there is one, the form opens with its answers. Nothing is written or spent until
    you have seen the plan and started it. Cases from Datadog are set up in the file."""
    AUTO_FOCUS = "Input"
    next_steps = ("show the plan",)
    BINDINGS = [
        key("ctrl+s", "review", "show the plan", "Check the answers and show the plan."),
        key("ctrl+o", "browse", "browse", "Pick a file or a function for this field."),
        # With priority, or a closed list of choices would open and the form would scroll.
        *(
            replace(
                key(name, f"move({step})", name, f"Go {name} a field.", show=False), priority=True
            )
            for name, step in (("up", -1), ("down", 1))
        ),
        key("left", "cycle(-1)", "previous choice", "Take the choice before.", show=False),
        key("right", "cycle(1)", "next choice", "Take the next choice."),
        key("escape", "leave", "back", "Leave the form."),
    ]

    def __init__(self, form: Form) -> None:
        super().__init__()
        self._form, self._first = form, form.first_answers
        self._fields: dict[str, Any] = {}  # each an Input or a Select
        self._choices: dict[str, list[str]] = {}
        self._sample = _NO_SAMPLE
        self._problem: InvalidAnswer | None = None
        self._preview, self._hint = Text(id="preview"), Text(id="hint")

    def compose(self) -> ComposeResult:
        yield TitleBar(line(self._form.path.parent.name))
        with VerticalScroll(id="form", classes="panel", can_focus=False) as panel:
            saved = f"from {self._form.path.name}" if self._form.is_saved else ""
            set_title(panel, "New run" if self._form.searches else "Score the app", saved)
            for heading, fields in self._form.sections.items():
                yield Label(heading, classes="heading")
                for field in fields:
                    yield from self._compose_field(field)
                if heading == "Cases":
                    yield self._preview
            yield Horizontal(Button("Show the plan", id="review", compact=True), classes="buttons")
        yield self._hint
        yield KeyBar()

    def _compose_field(self, field: Field) -> ComposeResult:
        name, answer = field.name, self._first[field.name]
        if field.choices is None:
            likely = self._form.likely_answers.get(name)
            example = (
                printable(f"e.g. {' or '.join(likely[:2])}", one_line=True)
                if likely
                else field.example
            )
            self._fields[name] = Input(answer, example, id=name, compact=True)
        else:
            choices = self._choices[name] = _including(list(field.choices), answer)
            self._fields[name] = Select(
                [(line(choice), choice) for choice in choices],
                prompt="none",
                allow_blank=not field.choices,
                value=answer or Select.NULL,
                id=name,
                compact=True,
            )
        with Horizontal(classes="field") as row:
            row.display = name != "evaluators" or self._form.asks_criteria(self._first["scorer"])
            yield Label(field.label)
            yield self._fields[name]
            if self._can_browse(name):
                button = Button("Browse", name=name, compact=True)
                button.can_focus = False
                yield button

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return {
            "browse": self._can_browse(self._focused_field),
            "move": not any(select.expanded for select in self.query(Select)),
            "cycle": bool(self._choices.get(self._focused_field)),
        }.get(action, True)

    def on_descendant_focus(self) -> None:
        self._show_hint()

    def on_input_submitted(self) -> None:
        self.focus_next()

    def on_input_changed(self, event: Input.Changed) -> None:
        if event.input.id == "data":
            load(self, lambda: self._read_sample(event.value.strip()))
        self._check_again()

    def on_select_changed(self, event: Select.Changed) -> None:
        if event.select.id in _COLUMN_FIELDS and self._sample.columns:
            self._preview.show(self._table())
        if event.select.id == "scorer":
            self._fields["evaluators"].parent.display = self._form.asks_criteria(str(event.value))
        self._check_again()

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if event.button.name:
            act(self, self._browse(event.button.name))
        else:
            self.action_review()

    def action_move(self, step: int) -> None:
        if step > 0:
            self.focus_next()
        else:
            self.focus_previous()

    def action_cycle(self, step: int) -> None:
        select, choices = self._fields[self._focused_field], self._choices[self._focused_field]
        if self._focused_field in _COLUMN_FIELDS:
            choices = [*choices, ""]
        index = choices.index(select.selection or "")
        select.value = choices[(index + step) % len(choices)] or Select.NULL

    def action_browse(self) -> None:
        act(self, self._browse(self._focused_field))

    def action_review(self) -> None:
        def started(session: RunSession | None) -> None:
            if session:
                self.dismiss(session)

        try:
            text = self._form.config_text(self._answers())
        except InvalidAnswer as problem:
            self._problem = problem
            self._fields[problem.field].focus()
            self._show_hint()
        except InputError as error:
            toast(self, error.message, is_error=True)
        else:
            plan = PlanScreen(self._form.path, text, searches=self._form.searches)
            self.app.push_screen(plan, started)

    def action_leave(self) -> None:
        async def leave() -> None:
            answers = self._answers()
            has_typed = any(
                answers[name] != self._first[name] for name in answers if name not in _COLUMN_FIELDS
            )
            confirm = Confirm("Leave the form?", "Your answers are not saved.", "Leave", "Stay")
            if has_typed and not await self.app.push_screen_wait(confirm):
                return
            self.dismiss(None)

        act(self, leave())

    @property
    def _focused_field(self) -> str:
        return (self.focused.id or "") if self.focused else ""

    def _can_browse(self, name: str) -> bool:
        has_files = name in FIELDS and FIELDS[name].suffixes is not None
        return has_files or bool(self._form.likely_answers.get(name))

    def _answers(self) -> dict[str, str]:
        return {
            name: (each.selection or "") if isinstance(each, Select) else each.value.strip()
            for name, each in self._fields.items()
        }

    def _check_again(self) -> None:
        """An error goes as soon as it is fixed. The next one waits until the plan is asked for."""
        if self._problem is None:
            return
        try:
            self._form.config_text(self._answers())
        except InvalidAnswer as problem:
            self._problem = problem if problem.field == self._problem.field else None
        except InputError:
            self._problem = None
        else:
            self._problem = None
        self._show_hint()

    def _show_hint(self) -> None:
        if self._problem:
            self._hint.show(failure(self._problem.message))
        elif field := FIELDS.get(self._focused_field):
            likely = self._form.likely_answers.get(field.name)
            found = line(f"Found: {listed(likely)}", MUTED) if likely else None
            self._hint.show(stacked([Content.styled(field.hint, MUTED), found]))

    async def _browse(self, name: str) -> None:
        field, widget = FIELDS[name], self._fields[name]
        if field.suffixes is None:
            likely = self._form.likely_answers[name]
            offer = Choose(field.label, "", [line(each) for each in likely])
            index = await self.app.push_screen_wait(offer)
            picked = None if index is None else likely[index]
        else:
            picker = FilePicker(field.label, self._form.path.parent, field.suffixes)
            picked = await self.app.push_screen_wait(picker)
        if picked:
            others = widget.value.strip(", ") if name == "files" else ""
            widget.value = f"{others}, {picked}" if others else picked

    async def _read_sample(self, name: str) -> None:
        self._sample = _NO_SAMPLE
        try:
            if name:
                self._sample = await asyncio.to_thread(self._form.sample, name)
        except InputError as error:
            self._preview.show(failure(error.message))
            return
        for role in _COLUMN_FIELDS:
            likely = self._sample.likely.get(role, "")
            choices = self._choices[role] = _including(self._sample.columns, likely)
            self._fields[role].set_options((line(column), column) for column in choices)
            self._fields[role].value = likely or Select.NULL
        self._preview.show(self._table())

    def _table(self) -> Content:
        records, answers = self._sample.records[:_PREVIEW_ROWS], self._answers()
        chosen = (answers["input"], answers["expected"])
        shown = sorted(self._sample.columns, key=lambda column: column not in chosen)
        del shown[_PREVIEW_COLUMNS:]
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


def _including(choices: list[str], answer: str) -> list[str]:
    """A saved answer stays on offer, even one that the form could not have made."""
    return choices if not answer or answer in choices else [*choices, answer]


class _Files(DirectoryTree):
    BINDINGS = [
        key("k", "cursor_up", "up", "Go up a row."),
        key("j", "cursor_down", "down", "Go down a row."),
    ]

    def __init__(self, folder: Path, suffixes: Collection[str]) -> None:
        super().__init__(folder)
        self._suffixes = suffixes
        self.show_root = False

    def on_tree_node_expanded(self) -> None:
        self.cursor_line = max(self.cursor_line, 0)

    def filter_paths(self, paths: Iterable[Path]) -> Iterable[Path]:
        shown = (path for path in paths if path.name[0] != "." and path.name not in _HIDDEN_FOLDERS)
        return [
            p
            for p in shown
            if not self._suffixes or p.is_dir() or p.suffix.lower() in self._suffixes
        ]

    def render_label(
        self, node: TreeNode[DirEntry], base_style: Style, style: Style
    ) -> rich.text.Text:
        sign = ("▾ " if node.is_expanded else "▸ ") if node.allow_expand else "  "
        label = safe_text(node.data.path.name if node.data else "", one_line=True)
        label.stylize(style)
        return rich.text.Text(sign, base_style) + label


class FilePicker(ModalScreen[str | None]):
    """Returns a path relative to the folder."""

    BINDINGS = [key("escape", "dismiss", "cancel", "Close this, and choose nothing.")]

    def __init__(self, title: str, folder: Path, suffixes: Collection[str] = ()) -> None:
        super().__init__()
        self._title, self._folder, self._suffixes = title, folder.resolve(), suffixes

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog -large") as box:
            set_title(box, self._title, keys(("enter", "choose"), ("esc", "cancel")))
            yield _Files(self._folder, self._suffixes)

    def on_directory_tree_file_selected(self, event: DirectoryTree.FileSelected) -> None:
        self.dismiss(event.path.relative_to(self._folder).as_posix())
