"""Records from YAML and Parquet. Both can hold far more than their size, so they are measured."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import INFLATES, ROW_TOO_LONG, TOO_DEEP, as_json, is_longer
from llmobs_tui.engine.core.limits import MAX_JSON_DEPTH, MAX_ROW_BYTES, most_unpacked
from llmobs_tui.engine.core.values import Json, on_one_line
from llmobs_tui.engine.data.json_records import Located, as_record, document_records, whole_text

_PARQUET_BATCH = 16  # rows; few, since each may be as long as the limit
_NODE_BYTES = 16  # what a value counts for besides its text, so that empty ones add up too
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9][0-9]{0,99})",
    "float": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.CSafeLoader):
    """Knows only JSON's scalars, so that `no`, `007`, `12:30` and a date stay the text they are."""

    yaml_implicit_resolvers = {
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$"))
            for tag, pattern in _SCALARS.items()
        ]
    }


def yaml_records(
    path: Path, wanted: Sequence[str], key: str | None, setting: str
) -> Iterator[Located]:
    values, is_document = yaml_values(path)
    if is_document:
        yield from document_records(path, values[0][1], wanted, key, setting)
        return
    for line, value in values:
        where = f"{path}, line {line}"
        yield where, as_record(value, where)


def yaml_values(path: Path) -> tuple[list[tuple[int, Json]], bool]:
    """Each document or item of a list, after its line; and whether all is one mapping."""
    text = whole_text(path, "YAML")
    values, line = [], 1
    try:
        _measure(text, path)
        roots = list(yaml.compose_all(text, _Loader))
        is_document = len(roots) == 1 and isinstance(roots[0], yaml.MappingNode)
        for root in roots:
            for node in root.value if isinstance(root, yaml.SequenceNode) else [root]:
                line = node.start_mark.line + 1
                value = as_json(_Loader("").construct_document(node))
                if not is_document:
                    _check_length(value)
                if value is not None:
                    values.append((line, value))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else line
        raise InputError(f"{path}, line {line}: not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # The last three are what PyYAML raises for a value that does not fit its tag.
        raise InputError(f"{path}, line {line}: {on_one_line(str(error))}.") from None
    return values, is_document


def _measure(text: str, path: Path) -> None:
    """Refuses deep nesting and aliases that inflate, before anything is built."""
    limit = max(MAX_ROW_BYTES, _NODE_BYTES * len(text))
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = limit  # an alias inside its own anchor has no end
            total += _NODE_BYTES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _NODE_BYTES + len(event.value)
            total += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
        if len(opened) > MAX_JSON_DEPTH + 1:
            raise InputError(f"{path}: {TOO_DEEP}.")
        if total > limit:
            raise InputError(
                f"{path} has aliases that unpack to more than the limit of {limit / 1e6:.0f} MB."
            )


def parquet_rows(path: Path) -> Iterator[tuple[int, dict[str, Json]]]:
    """Each row, after its number from 1."""
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise InputError(
            f"{path} is a Parquet file, which needs an extra: pip install 'llmobs-tui[parquet]'."
        ) from None
    limit = most_unpacked(path.stat().st_size)
    number = unpacked = 0
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if sum(_group_sizes(file.metadata)) > limit:
                raise InputError(f"{path} {INFLATES}.")
            for batch in file.iter_batches(_PARQUET_BATCH, use_threads=False):
                # A value that repeats is stored once, so the sizes above can be far too low.
                if (unpacked := unpacked + batch.nbytes) > limit:
                    raise InputError(f"{path} {INFLATES}.")
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    record = as_json(row)
                    if batch.nbytes > MAX_ROW_BYTES:
                        _check_length(record)
                    yield number, record
    except (ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        place = f", row {number}" if number else ""
        raise InputError(f"{path}{place} cannot be read as Parquet: {error}") from None


def _group_sizes(metadata: Json) -> Iterator[int]:
    return (metadata.row_group(each).total_byte_size for each in range(metadata.num_row_groups))


def _check_length(value: Json) -> None:
    if is_longer(json.dumps(value, ensure_ascii=False), MAX_ROW_BYTES):
        raise ValueError(ROW_TOO_LONG)
