"""What a person chose in the app, kept between runs of it."""

from contextlib import suppress
from pathlib import Path

from platformdirs import user_config_path


def remembered_theme() -> str | None:
    try:
        return _theme_file().read_text(errors="replace").strip()
    except OSError:
        return None


def remember_theme(name: str) -> None:
    # A read-only home folder costs the preference, and nothing else.
    with suppress(OSError):
        _theme_file().parent.mkdir(parents=True, exist_ok=True)
        _theme_file().write_text(f"{name}\n")


def _theme_file() -> Path:
    return user_config_path("llmobs-tui") / "theme"
