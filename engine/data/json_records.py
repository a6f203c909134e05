"""The type that `export` reads its records as."""

from llmobs_tui.engine.core.values import Fields

Located = tuple[str, Fields]
