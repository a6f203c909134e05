"""Choosing a file under the project's folder."""

from collections.abc import Collection, Iterable
from pathlib import Path

from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import DirectoryTree
from textual.widgets.directory_tree import DirEntry
from textual.widgets.tree import TreeNode

from llmobs_tui.tui.text.content import keys, safe_text
from llmobs_tui.tui.text.panel import entitle
from llmobs_tui.tui.text.shortcuts import key

_NOISE = {"__pycache__", "node_modules", "venv"}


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
        shown = (path for path in paths if path.name[0] != "." and path.name not in _NOISE)
        return [
            p
            for p in shown
            if not self._suffixes or p.is_dir() or p.suffix.lower() in self._suffixes
        ]

    def render_label(self, node: TreeNode[DirEntry], base_style: Style, style: Style) -> Text:
        sign = ("▾ " if node.is_expanded else "▸ ") if node.allow_expand else "  "
        label = safe_text(node.data.path.name if node.data else "", one_line=True)
        label.stylize(style)
        return Text(sign, base_style) + label


class FilePicker(ModalScreen[str | None]):
    """Answers with a path relative to the folder."""

    BINDINGS = [key("escape", "dismiss", "cancel", "Close this, and choose nothing.")]

    def __init__(self, title: str, folder: Path, suffixes: Collection[str] = ()) -> None:
        super().__init__()
        self._title, self._folder, self._suffixes = title, folder.resolve(), suffixes

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog -large") as box:
            entitle(box, self._title, keys(("enter", "choose"), ("esc", "cancel")))
            yield _Files(self._folder, self._suffixes)

    def on_directory_tree_file_selected(self, event: DirectoryTree.FileSelected) -> None:
        self.dismiss(event.path.relative_to(self._folder).as_posix())
