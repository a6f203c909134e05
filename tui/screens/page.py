"""One tab of the run screen."""

from textual.widget import Widget

from llmobs_tui.tui.session import RunSession


class Page(Widget):
    def __init__(self, session: RunSession) -> None:
        super().__init__()
        self.session = session

    def sync(self) -> None:
        """Bring the page up to date. Called several times a second while a run goes on."""
        raise NotImplementedError

    def take_focus(self) -> None:
        raise NotImplementedError
