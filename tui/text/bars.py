"""One-line bars: the title above a screen, its tabs, and its keys."""

from collections.abc import Sequence

from textual.content import Content
from textual.widget import Widget

from llmobs_tui.tui.text.content import KEY, MUTED, fit, joined, keys, link
from llmobs_tui.tui.text.panel import shortcuts


class Bar(Widget):
    """Text at each end. The left gives way when they do not both fit."""

    ALLOW_SELECT = False
    _ends = (Content(), Content())

    def on_mount(self) -> None:
        self.auto_links = False

    def show(self, left: Content, right: Content | None = None) -> None:
        ends = (left, right or Content())
        if not all(new.is_same(old) for new, old in zip(ends, self._ends, strict=True)):
            self._ends = ends
            self.refresh()

    def render(self) -> Content:
        left, right = self._ends
        return Content.assemble(" ", fit(left, self.size.width - right.cell_length - 3), " ", right)


class TitleBar(Bar):
    def __init__(self, place: Content) -> None:
        super().__init__()
        self._ends = (joined([Content.styled("llmobs-tui", "bold $accent"), place]), Content())


class TabBar(Bar):
    def show_tabs(self, labels: Sequence[Content], current: int, right: Content) -> None:
        tabs = []
        for index, label in enumerate(labels):
            if index == current:
                tab = Content(f" {index + 1} {label.plain} ").stylize(
                    "bold $background on $primary"
                )
            else:
                tab = Content.assemble((f" {index + 1} ", KEY), label.stylize_before(MUTED), " ")
            tabs.append(link(tab, f"screen.show_page({index})"))
        left = Content().join(tabs)
        self.show(
            left, right if left.cell_length + right.cell_length + 3 < self.size.width else None
        )


class KeyBar(Bar):
    """As many of the keys that work now as fit. Each can be clicked."""

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self._update())

    def on_resize(self) -> None:
        self._update()

    def _update(self) -> None:
        found = shortcuts(self.screen)
        hints = {
            each.label: link(keys((each.keys[0], each.label)), f"app.simulate_key('{each.key}')")
            for each in found
            if each.shown or each.label == "help"
        }
        right = joined([hints.pop(label, None) for label in ("help", "quit", "back")], "  ")
        # The screen's own keys, such as pause, matter more than the last of a panel's.
        fixed = [hints[e.label] for e in found if e.node is self.screen and e.label in hints]
        others = [hint for hint in hints.values() if hint not in fixed]
        room = self.size.width - right.cell_length - 4
        while (left := joined(others + fixed, "  ")).cell_length > room and (others or fixed):
            (others or fixed).pop()
        self.show(left, right)
