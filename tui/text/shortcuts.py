"""Keys: how one is declared, and which of them work on a screen now."""

from dataclasses import dataclass
from typing import Any

from textual.binding import Binding
from textual.dom import DOMNode
from textual.screen import Screen


def key(keys: str, action: str, label: str, tooltip: str, *, show: bool = True) -> Binding:
    """With `show` off, the key is left to the help screen and the command palette."""
    return Binding(keys, action, label, id=label.replace(" ", "-"), tooltip=tooltip, show=show)


@dataclass
class Shortcut:
    node: DOMNode
    action: str
    label: str
    tooltip: str
    shown: bool
    key: str  # as Textual names it
    keys: list[str]  # as a person reads them

    @property
    def is_move(self) -> bool:
        return self.action.startswith(("step(", "page(", "jump(", "scroll_", "cursor_"))


def shortcuts(screen: Screen[Any]) -> list[Shortcut]:
    """Ours that would work now, those of the focused widget first."""
    found: dict[tuple[int, str], Shortcut] = {}
    for node, binding, enabled, tooltip in screen.active_bindings.values():
        if enabled and binding.id and tooltip:
            new = Shortcut(
                node, binding.action, binding.description, tooltip, binding.show, binding.key, []
            )
            each = found.setdefault((id(node), binding.action), new)
            each.keys.append(screen.app.get_key_display(binding))
    if screen.is_modal:
        # It hides the app's keys from that list, but help works there too.
        help_key = Shortcut(screen.app, "help", "help", "List the keys.", False, "f1", ["?", "f1"])
        found[id(screen.app), "help"] = help_key
    return list(found.values())
