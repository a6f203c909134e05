import pytest
from pytest_textual_snapshot import SVGImageExtension

from llmobs_tui.engine.core import clock
from tests.tui.screens.story import NOW, Story


@pytest.fixture
def story(tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: NOW)
    return Story(tmp_path)


@pytest.fixture
def looks(snapshot):
    """`await looks(user, name, *facts)`: the screen has the facts, and matches its picture."""

    async def check(user, name, *facts, without=()):
        await user.sees(*facts, without=without)
        for field in user.app.screen.query("Input, TextArea"):
            field.cursor_blink = False
        expected = snapshot(name=name, extension_class=SVGImageExtension)
        assert await user.picture() == expected

    return check
