"""The three colour themes, and the stylesheets that use them."""

from pathlib import Path

from textual.theme import Theme

STYLESHEETS = [
    Path(__file__).with_name(name)
    for name in ("app.tcss", "review.tcss", "judge.tcss", "cases.tcss")
]


def _variables(
    *, muted: str, rule: str, cursor: str, idle_cursor: str, focus: str, background: str
) -> dict[str, str]:
    # Only Textual's own variable names, so that the stylesheet parses under any theme.
    return {
        "text-muted": muted,
        "border": focus,
        "border-blurred": rule,
        "block-cursor-background": cursor,
        "block-cursor-foreground": "auto",
        "block-cursor-blurred-background": idle_cursor,
        "input-selection-background": cursor,
        "screen-selection-background": cursor,
        "scrollbar": rule,
        "scrollbar-hover": muted,
        "scrollbar-active": focus,
        "scrollbar-background": background,
        "scrollbar-background-hover": background,
        "scrollbar-background-active": background,
        "scrollbar-corner-color": background,
    }


DARK = Theme(
    name="dark",
    primary="#74b3ff",
    secondary="#62d0d8",
    accent="#c4a1ff",
    success="#68d79f",
    warning="#f0c468",
    error="#ff858f",
    foreground="#dbe1ec",
    background="#10141c",
    surface="#171d28",
    panel="#1e2634",
    variables=_variables(
        muted="#8d99ae",
        rule="#364155",
        cursor="#253a5c",
        idle_cursor="#1b2230",
        focus="#74b3ff",
        background="#10141c",
    ),
)

LIGHT = Theme(
    name="light",
    dark=False,
    primary="#1557c0",
    secondary="#0b6b75",
    accent="#7138c4",
    success="#116b3c",
    warning="#855400",
    error="#b91f33",
    foreground="#1f2633",
    background="#fbfbf9",
    surface="#f1f2f3",
    panel="#e6e9ee",
    variables=_variables(
        muted="#586273",
        rule="#bcc3cf",
        cursor="#d5e4fb",
        idle_cursor="#eef0f3",
        focus="#1557c0",
        background="#fbfbf9",
    ),
)

HIGH_CONTRAST = Theme(
    name="high-contrast",
    primary="#66e0ff",
    secondary="#66ffe0",
    accent="#ffb3ff",
    success="#66ff8c",
    warning="#ffe600",
    error="#ffa3a3",
    foreground="#ffffff",
    background="#000000",
    surface="#000000",
    panel="#1c1c1c",
    text_alpha=1.0,
    variables=_variables(
        muted="#d6d6d6",
        rule="#a8a8a8",
        cursor="#002a85",
        idle_cursor="#242424",
        focus="#ffe600",
        background="#000000",
    ),
)

THEMES = (DARK, LIGHT, HIGH_CONTRAST)
