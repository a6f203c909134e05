"""What a log format is, and what a user can say about their logs."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.messages import items_of
from llmobs_tui.engine.core.values import Fields, Json, as_text, shorten
from llmobs_tui.engine.data.logs.spans import SourceScore, Span
from llmobs_tui.engine.data.records import FileRecord, Skip


class Line(NamedTuple):
    """A record that is a part of a conversation, such as one message."""

    conversation: str
    fields: Fields
    join: "Join"  # makes the conversation of its id and all its lines
    scope: str = ""  # within which that name is one conversation's; blank for all the logs


# All but conversations are joined once all files are read. An error becomes a skip.
Found: TypeAlias = Conversation | Span | SourceScore | Line | ValueError
# What a reader raises for a value of a type that it did not expect. That costs only one record.
ODD_SHAPE = (ValueError, TypeError, LookupError, AttributeError)

# For each part of a result, the columns that are tried, in order, where no flag names one.
USUAL_COLUMNS = {
    "id": ["id"],
    "input": ["input", "inputs", "question", "query", "prompt", "text"],
    "expected": ["expected_output", "expected", "reference", "ground_truth"],
    "output": [
        "output",
        "outputs",
        "actual_output",
        "actual",
        "prediction",
        "response",
        "completion",
    ],
    "score": ["score"],
    "justification": ["justification", "reason", "reasoning", "explanation"],
    "trace": ["trace"],
}


@dataclass(frozen=True)
class LogOptions:
    # By part, as in USUAL_COLUMNS. Where a format has named scores, "score" is one's name.
    columns: Mapping[str, str] = field(default_factory=dict)
    messages: str | None = None  # the column of chat messages
    sheet: str | None = None
    key: str | None = None
    labels: Path | None = None  # whose ids stay on their conversations; None: beside the first log

    @cached_property
    def tried(self) -> dict[str, list[str]]:
        """The columns to look in, by part. One that is named for a part is no other part's."""
        named, taken = self.columns, {*self.columns.values(), self.messages}
        return {
            part: [named[part]] if part in named else [each for each in usual if each not in taken]
            for part, usual in USUAL_COLUMNS.items()
        }

    @property
    def names_columns(self) -> bool:
        """Whether the user has said how to read it, which is then as a table."""
        return bool(self.messages or self.columns.keys() & {"input", "output"})

    @property
    def wanted(self) -> list[str]:
        """The columns by which a header, a sheet or a list of rows is known."""
        usual = [column for columns in self.tried.values() for column in columns]
        return [self.messages or "messages", *usual]


Join: TypeAlias = Callable[[str, list[Fields], LogOptions], Conversation]


@dataclass(frozen=True)
class Context:
    """What a format's reader knows besides the record."""

    options: LogOptions
    file: Path
    seen: Counter[Hashable]  # shared by all files of one pass, for a reader that numbers repeats
    notes: dict[str, None]  # what a person should know, each once


@dataclass(frozen=True)
class LogFormat:
    name: str  # in `import --json`
    title: str  # in the help
    recognises: Callable[[Fields], bool]
    read: Callable[[Fields, Context], Iterable[Found]]  # a ValueError skips the rest of the record
    # The records of a file in the format's own container, or None for any other file.
    unpack: Callable[[Path], Iterator[FileRecord | Skip] | None] = lambda path: None
    has_main_score: bool = False  # each record has a score, which counts unless another is named


def fault_of(error: Exception) -> str:
    return (
        str(error) if isinstance(error, ValueError) else f"its shape is not understood ({error!r})"
    )


def each_conversation(
    rows: Iterable[Fields], read: Callable[[Fields], Conversation]
) -> Iterator[Found]:
    """For a record that holds many conversations, so that a bad one costs only itself."""
    for row in rows:
        try:
            yield read(row)
        except ODD_SHAPE as error:
            yield ValueError(f"{shorten(as_text(row.get('id')), 60)}: {fault_of(error)}")


def each_span(items: Json, read: Callable[..., Iterable[Found]], *more: object) -> Iterator[Found]:
    """For a record that holds many spans, so that an odd one costs only itself."""
    for item in items_of(items):
        try:
            if not isinstance(item, dict):
                raise ValueError(f"a span should be an object, not {shorten(as_text(item), 40)}")
            yield from read(item, *more)
        except ODD_SHAPE as error:
            yield ValueError(fault_of(error))
