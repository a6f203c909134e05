"""A git diff, with its code in syntax colours."""

from textual.content import Content
from textual.highlight import HighlightTheme, guess_language, highlight

from llmobs_tui.tui.text.content import BAD, GOOD, MUTED, hang, printable

MOST_LINES = 200
_MOST_COLUMNS = 400
_SIGNS = {"+": (f"bold {GOOD}", "on $success 14%"), "-": (f"bold {BAD}", "on $error 14%")}


class _Colours(HighlightTheme):
    # A line is coloured alone, so what a lexer calls an error is often only half of a string.
    STYLES = {
        token: style.replace(" underline", "")
        for token, style in HighlightTheme.STYLES.items()
        if "on $error" not in style
    }


def diff_text(diff: str) -> Content:
    *lines, rest = [*diff.rstrip("\n").split("\n", MOST_LINES), ""][: MOST_LINES + 1]
    shown, language, in_hunk = [], "text", False
    for text in (printable(each.rstrip("\r"), limit=_MOST_COLUMNS) for each in lines):
        if text.startswith("diff --git "):
            path = text.rpartition(" b/")[2] or text
            language, in_hunk = guess_language("", path), False
            shown.append(Content.styled(path, "bold underline"))
        elif text.startswith("@@"):
            in_hunk = True
            shown.append(Content.styled(text, MUTED))
        elif in_hunk:
            sign_style, background = _SIGNS.get(text[:1], (MUTED, ""))
            code = highlight(text[1:], language=language, theme=_Colours, tab_size=4)
            shown.append(hang(Content.styled(f"{text[:1]} ", sign_style), code.stylize(background)))
        elif not text.startswith(("index ", "--- ", "+++ ")):
            shown.append(Content.styled(text, MUTED))
    if rest:
        shown.append(
            Content.styled(f"The first {MOST_LINES} lines. o opens the whole diff.", MUTED)
        )
    return Content("\n").join(shown)
