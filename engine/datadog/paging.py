"""Following a cursor to its end, or saying that the end was not reached."""

from collections.abc import Callable, Iterator

from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.datadog.backend import Fields
from llmobs_tui.engine.datadog.calls import CallFailed, unexpected

_MOST_EMPTY_PAGES = 3


def every_item(page_at: Callable[[str | None], tuple[list[Fields], Json]]) -> Iterator[Fields]:
    """`page_at` takes a cursor, and gives a page with the next cursor."""
    cursor: str | None = None
    seen: set[str] = set()
    empty_pages = 0
    while True:
        items, cursor = page_at(cursor)
        yield from items
        if not isinstance(cursor, str | None):
            raise unexpected("a cursor", cursor)
        if not cursor or (cursor in seen and not items):
            return
        empty_pages = 0 if items else empty_pages + 1
        if cursor in seen or empty_pages > _MOST_EMPTY_PAGES:
            raise CallFailed(
                f"the paging stopped advancing at page {len(seen) + 1}, before it reached an end, "
                "so what was read may be only a part"
            )
        seen.add(cursor)


def first_distinct(ids: Iterator[str], count: int) -> list[str]:
    """Reads no further than it must."""
    found: dict[str, None] = {}
    while len(found) < count and (each := next(ids, None)) is not None:
        found[each] = None
    return list(found)
