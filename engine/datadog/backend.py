"""What a run needs from Datadog, whichever client carries it, and what the clients share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.datadog.calls import BadData, CallFailed, unexpected

_MOST_EMPTY_PAGES = 3


class Backend(Protocol):
    """Every method raises `CallFailed`."""

    name: str
    version: str | None  # known after `check`

    def check(self, *, for_dataset: bool) -> None: ...

    def records(self, dataset_id: str) -> list[Fields]:
        """The whole data set, or an error."""

    def latest_traces(self, ml_app: str, count: int) -> list[str]: ...

    def trace(self, trace_id: str) -> list[Fields]:
        """At least its root and its LLM spans, in the flat shape of Datadog's span search."""

    def create_experiment(self, name: str, project_id: str) -> str:
        """Returns its id."""

    def read_experiment(self, experiment_id: str, project_id: str | None) -> Fields | None:
        """None when Datadog does not list it."""

    def update_experiment(
        self, experiment_id: str, project_id: str | None, fields: Fields
    ) -> None: ...

    def submit_score(self, experiment_id: str, metric: Fields) -> None: ...


def flattened(resource: Fields) -> Fields:
    """A resource's fields with its id. Datadog's models disagree on whether they are nested."""
    attributes = resource.get("attributes")
    return attributes | {"id": resource.get("id")} if isinstance(attributes, dict) else resource


def with_id(resources: Iterable[Fields], wanted: str) -> Fields | None:
    return next((flattened(each) for each in resources if each.get("id") == wanted), None)


def experiment_body(fields: Fields) -> Fields:
    return {"data": {"type": "experiments", "attributes": fields}}


def holds(experiment: Fields | None, fields: Fields) -> bool:
    """Whether an update shows in an experiment that was read back."""
    return experiment is not None and all(
        _without_nulls(experiment.get(name)) == _without_nulls(value)
        for name, value in fields.items()
    )


def _without_nulls(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None}
    return value


def trace_not_found(trace_id: str, window: str) -> BadData:
    return BadData(
        f"Trace {trace_id} was not found in the last {window}: no spans found for trace "
        f"{trace_id}. Check the id, or widen `window` under [datadog]"
    )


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
