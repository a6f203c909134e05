"""Keys that arrive together, help on a dialog, and the pager."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from textual import events
from textual.content import Content
from textual.keys import _character_to_key
from textual.screen import Screen
from textual.widget import Widget

from llmobs_tui.tui.dialogs.common import Ask, Confirm, NoteEditor, Pager
from llmobs_tui.tui.screens.app import LlmobsApp
from llmobs_tui.tui.text.content import row_spans, wrapped
from llmobs_tui.tui.text.panel import act, key
from tests.tui.screens.user import run_app, use

_NAMED = {"\r": "enter", "\x1b": "escape", "\x13": "ctrl+s", "\t": "tab", "\x06": "ctrl+f"}


def burst(app, text):
    """Every key is in the app's queue before it handles the first."""
    for character in text:
        app.post_message(
            events.Key(_NAMED.get(character) or _character_to_key(character), character)
        )


def test_a_letter_that_many_screens_have_means_one_thing():
    def kinds(base):
        return [base, *(kind for each in base.__subclasses__() for kind in kinds(each))]

    # A question's n is its "no".
    ours = [each for each in kinds(Widget) if each.__module__.startswith("llmobs_tui")]
    bindings = [each for kind in ours for each in vars(kind).get("BINDINGS", ())]
    meanings = {
        letter: {each.description for each in bindings if letter in each.key.split(",")}
        for letter in "nFS"
    }
    assert meanings == {"n": {"note", "no", "cancel"}, "F": {"filter"}, "S": {"stop"}}


class Desk(Screen):
    BINDINGS = [key(name, name, name, name) for name in "nsu"]

    def __init__(self):
        super().__init__()
        self.done = []

    def action_u(self):
        self.done.append("undo")

    def action_n(self):
        self.app.push_screen(NoteEditor("Note", Content(), "", self.done.append))

    def action_s(self):
        async def slowly():
            await asyncio.sleep(0.05)
            if await self.app.push_screen_wait(Confirm("Sure?", "", "Yes")):
                await asyncio.sleep(0.05)
                self.done.append(await self.app.push_screen_wait(Ask("Name", "")))

        act(self, slowly())


def test_a_burst_reaches_the_dialogs_that_its_own_keys_open():
    desk = Desk()

    async def steps(user):
        burst(user.app, "nuns? sun\x13usyus\rnsecond\x13u")
        await user.until(lambda: len(desk.done) >= 5)
        assert desk.done == ["uns? sun", "undo", "us", "second", "undo"]
        assert user.app.screen is desk

    use(LlmobsApp(lambda: desk), steps)


def test_a_note_typed_in_one_burst_on_a_run_is_only_a_note(story):
    async def steps(user):
        await user.sees("refund-read-as-card")
        burst(user.app, "rrefunds\r3/t-104\r1nusers must rest\x13")
        await user.until(lambda: story.inbox.read().notes)

    with story.with_census().folder.driving():
        use(run_app(story.view()), steps)
    entries = story.inbox.read()
    assert [note.text for note in entries.notes] == ["users must rest"]
    assert [edit.action for edit in entries.edits] == ["rename"]


def test_escape_asks_before_it_drops_a_typed_note():
    desk = Desk()

    async def steps(user):
        burst(user.app, "n\x1bnkept\x1bn too\x13nlost\x1b")
        await user.sees("Drop this note?", "lost")
        burst(user.app, "yu")
        await user.until(lambda: "undo" in desk.done)
        assert desk.done == ["kept too", "undo"]

    use(LlmobsApp(lambda: desk), steps)


def test_the_pager_wraps_words_at_full_width_and_has_help():
    async def steps(user):
        await user.app.push_screen(Pager("Text", "It’s — well — wrapped. " * 20_000 + "The end."))
        await user.sees("wrapped.", "? help")
        rows = [row.strip("│▸ ▁▂▃▄▅▆▇") for row in user.lines[1:10]]
        assert min(map(len, rows)) > 65
        assert {word for row in rows for word in row.split()} == {"It’s", "—", "well", "wrapped."}
        await user.press("G")
        await user.sees("end.")
        for name in ("?", "f1"):
            await user.press(name)
            await user.sees("exactly as it is stored", "pgdn space Go down")
            await user.press(name)
            await user.sees("end.", without=["exactly as it is stored"])

    use(LlmobsApp(Desk), steps)


@given(st.text("ab \n界’\u0301", max_size=60), st.integers(2, 12))
def test_wrapping_loses_only_the_space_at_a_break(text, width):
    rows = [text[start:end] for start, end in row_spans(text, width)]
    assert all(cell_len(row) <= width and "\n" not in row for row in rows)
    assert "".join("".join(rows).split()) == "".join(text.split())
    assert [row.plain for row in wrapped(Content.styled(text, "bold"), width)] == rows
