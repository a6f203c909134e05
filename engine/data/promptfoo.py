"""promptfoo's tests as records. A test's variables are the input, and its assertions the reference.

Whatever would make a test mean something else here than it does there is refused by name.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from glob import glob
from itertools import product
from math import prod
from pathlib import Path
from typing import TypeAlias

from llmobs_tui.engine.core.config.experiment import DataConfig
from llmobs_tui.engine.core.errors import MAX_CASES, MAX_DOCUMENT_BYTES, InputError
from llmobs_tui.engine.core.json_input import Place, parse_json, read_text, suffix_of
from llmobs_tui.engine.core.values import Fields, Json, as_text, shorten
from llmobs_tui.engine.data.columns import MISSING, Cells, lookup
from llmobs_tui.engine.data.records import (
    first_bytes,
    kind_of,
    located,
    read_document,
    read_records,
    strict,
)

_Located: TypeAlias = tuple[Place | str, Fields]

ASSERTIONS = ("equals", "contains", "icontains", "regex", "is-json", "llm-rubric")
# A cell with no known prefix is compared as it is, so the other types must be known by name.
_OTHER_TYPES = (
    r"i?contains-[a-z]+|is-(?:valid-[a-z-]+|html|sql|xml|refusal)|starts-with|ends-with|"
    r"javascript|fn|eval|python|ruby|webhook|similar(?::(?:cosine|dot|euclidean))?|levenshtein|"
    r"rouge-[nls]|bleu|gleu|meteor|perplexity(?:-score)?|cost|latency|classifier|moderation|"
    r"guardrails|factuality|model-graded-[a-z]+|g-eval|pi|answer-relevance|select-best|max-score|"
    r"(?:context|conversation)-(?:faithfulness|recall|relevance)|finish-reason|word-count|"
    r"(?:search|agent)-rubric|tool-call-f1|skill-used|trace-[a-z-]+|trajectory:[a-z-]+"
)
_CELL = re.compile(
    rf"((?:not-)?(?:{'|'.join(ASSERTIONS)}|grade|{_OTHER_TYPES}))(?:\(([\d.]+)\))?(?::(.*))?",
    re.DOTALL,
)
_PLACEHOLDER = re.compile(r"\{\{\s*([\w.\[\]-]+)\s*\}\}")
_KEPT: tuple[str, ...] = ("type", "value", "weight", "threshold")
_FILE = "file://"
_DATA_FILES = (".yaml", ".yml", ".json", ".jsonl", ".csv", ".tsv", ".xlsx")
_NOT_TEXT = re.compile(r"(?i)\.(?:[cm]?[jt]s|py|rb|pdf|png|jpe?g|gif|webp|mp[34]|wav)(?::\w+)?$")
_UNSUPPORTED = (
    "providerOutput",
    "assertScoringFunction",
    "transform",
    "contextTransform",
    "transformVars",
    "postprocess",
    "prefix",
    "suffix",
    "rubricPrompt",
    "storeOutputAs",
)


def is_assertion_cell(text: str) -> bool:
    found = _CELL.fullmatch(text.strip())
    return found is not None and (found[3] is not None or found[1].endswith("-json"))


def assertion_of(item: Json) -> Fields:
    """A cell such as `icontains:lisbon`, or an item of `assert`, as an object with a `type`."""
    if isinstance(item, dict):
        return item
    text = as_text(item).strip()
    if text.startswith(_FILE) and _NOT_TEXT.search(text):
        return {"type": "python" if ".py" in text else "javascript", "value": text}
    if (found := _CELL.fullmatch(text)) is None:
        return {"type": "equals", "value": text}
    assertion: Fields = {"type": "llm-rubric" if found[1] == "grade" else found[1]}
    if value := (found[3] or "").strip():
        assertion["value"] = value
    if found[2]:
        assertion["threshold"] = _number(found[2])
    return assertion


def unsupported(assertion: Fields) -> str | None:
    """The words for what cannot be checked here, if there is any."""
    kind = as_text(assertion.get("type", "with no type"))
    if kind.removeprefix("not-") not in ASSERTIONS:
        supported = ", ".join(ASSERTIONS)
        return f'the assertion "{shorten(kind, 40)}" is not supported. These are: {supported}'
    key = next((key for key in _UNSUPPORTED if assertion.get(key)), None)
    return key and f"`{key}` is not supported"


def holds_tests(path: Path, data: DataConfig) -> bool:
    """Whether the file is promptfoo's, and has no column of references of the usual kind."""
    if data.expected != DataConfig().expected or data.key is not None:
        return False
    try:
        if _config_in(path) is not None:
            return True
        records = read_records(path, [*data.columns, "__expected", "assert"], sheet=data.sheet)
        first = next((record.fields for record in strict(records)), {})
        is_test = "assert" in first or any(name.lower().startswith("__expected") for name in first)
        return (is_test or "vars" in first) and lookup(first, data.expected) is MISSING
    except (InputError, ValueError):
        return False  # reading it as plain records names the fault


def promptfoo_records(path: Path, data: DataConfig) -> tuple[Iterator[_Located], DataConfig]:
    """The records, and the columns to read them by. `input` is all variables, unless it is set."""
    with located(str(path)):
        records = _suite(path).all_records(path, data)
    if data.input == DataConfig().input:
        data = data.model_copy(update={"input": "__input"})
    return records, data


def pulled_in_files(path: Path, data: DataConfig) -> list[Path]:
    """The further files that a sound file's tests are made of. Its prompts are not among them."""
    suite = _suite(path)
    for _ in suite.all_records(path, data):
        pass
    return sorted(suite.files - suite.prompt_files)


@dataclass
class _Suite:
    folder: Path
    document: Fields = field(default_factory=dict)
    default: Fields = field(default_factory=dict)
    prompts: str = ""
    files: set[Path] = field(default_factory=set)  # that were read so far
    prompt_files: set[Path] = field(default_factory=set)

    def all_records(self, path: Path, data: DataConfig) -> Iterator[_Located]:
        tests = self.tests(self.document["tests"], str(path)) if self.document else _in(path, data)
        for where, test in tests:
            yield from self.records(where, test)

    def tests(self, listed: Json, where: str) -> Iterator[_Located]:
        for number, item in enumerate(listed if isinstance(listed, list) else [listed], 1):
            place = f"{where}, test {number}"
            if isinstance(item, dict) and "path" not in item:
                yield place, item
                continue
            with located(place):
                name = as_text(item["path"] if isinstance(item, dict) else item)
                name, _, sheet = name.partition("#")
                if not name.lower().endswith(_DATA_FILES) or "://" in name.removeprefix(_FILE):
                    raise ValueError(f'tests from "{shorten(name, 60)}" are not supported')
                paths = self._paths(name)
            for path in paths:
                yield from _in(path, DataConfig(sheet=sheet or None))

    def records(self, where: Place | str, test: Fields) -> Iterator[_Located]:
        with located(where):
            test, default = self.resolved(test), self.default
            if not isinstance(test, dict):
                raise ValueError("a test must have `vars` or `assert`")
            options = self._mapping(default, "options") | self._mapping(test, "options")
            if key := next((k for k in _UNSUPPORTED if (default | test | options).get(k)), None):
                raise ValueError(f"`{key}` is not supported")
            shared = [] if options.get("disableDefaultAsserts") else self._assertions(default)
            if not (assertions := shared + self._assertions(test)):
                raise ValueError("the test has no assertion, so nothing could fail it")
            threshold = test.get("threshold", default.get("threshold"))
            metadata = self._mapping(default, "metadata") | self._mapping(test, "metadata")
            about = {"description": test.get("description"), "metadata": metadata, **metadata}
            variables = self._mapping(default, "vars") | self._mapping(test, "vars")
            for values in self._combinations(variables, options):
                checks = [
                    each | {"value": _filled(each["value"], values)} if "value" in each else each
                    for each in assertions
                ]
                expected = (
                    checks if threshold is None else {"assert": checks, "threshold": threshold}
                )
                given = self._for_the_app(values, assertions)
                whole = given["input"] if list(given) == ["input"] else given
                # A variable that is named id is no id of a test, and may well repeat.
                columns = {name: value for name, value in values.items() if name.lower() != "id"}
                yield (
                    where,
                    about
                    | columns
                    | {"vars": values, "__input": whole, "expected_output": expected},
                )

    def resolved(self, value: Json) -> Json:
        """What a `file://` or a `$ref` within the file points to, or else the value."""
        if isinstance(value, dict) and isinstance(pointer := value.get("$ref"), str):
            target = lookup(self.document, pointer.removeprefix("#/").replace("/", "."))
            if not pointer.startswith("#/") or target is MISSING:
                raise ValueError(f'the $ref "{shorten(pointer, 60)}" is not in this file')
            return target
        if not (isinstance(value, str) and value.startswith(_FILE)):
            return value
        if _NOT_TEXT.search(value):
            raise ValueError(f'"{shorten(value, 60)}" is not supported, as it is code or media')
        path, *others = self._paths(value)
        if others:
            raise ValueError(f'"{shorten(value, 60)}" must name one file')
        if suffix_of(path) in (".yaml", ".yml", ".json"):
            return read_document(path)
        return read_text(path, MAX_DOCUMENT_BYTES).strip()

    def _paths(self, name: str) -> list[Path]:
        name = name.removeprefix(_FILE)
        is_file = (self.folder / name).is_file()
        found = [name] if is_file else sorted(glob(name, root_dir=self.folder, recursive=True))
        if not found:
            raise ValueError(f'there is no file "{shorten(name, 60)}" beside it')
        paths = [self.folder / each for each in found]
        self.files.update(paths)
        return paths

    def _mapping(self, test: Fields, key: str) -> Fields:
        value = test.get(key) or {}
        if isinstance(value, str):
            value = self.resolved(_FILE + value.removeprefix(_FILE))
        if not isinstance(value, dict):
            raise ValueError(f"`{key}` must hold names with their values")
        return value

    def _assertions(self, test: Fields) -> list[Fields]:
        listed, assertions = self.resolved(test.get("assert") or []), []
        for item in map(self.resolved, listed if isinstance(listed, list) else [listed]):
            for assertion in map(assertion_of, item if isinstance(item, list) else [item]):
                if fault := unsupported(assertion):
                    raise ValueError(fault)
                kept = {key: assertion[key] for key in _KEPT if key in assertion}
                if isinstance(kept.get("value"), str):
                    kept["value"] = self.resolved(kept["value"])
                assertions.append(kept)
        return assertions

    def _combinations(self, variables: Fields, options: Fields) -> Iterator[Fields]:
        """A list of texts makes one test of each, as does a pattern of files."""
        choices = []
        for value in variables.values():
            values = [value]
            if not options.get("disableVarExpansion"):
                if isinstance(value, str) and value.startswith(_FILE) and "*" in value:
                    values = [f"{_FILE}{path.absolute()}" for path in self._paths(value)]
                elif isinstance(value, list) and value and isinstance(value[0], str):
                    values = value
            choices.append(
                [self.resolved(each) if isinstance(each, str) else each for each in values]
            )
        if prod(map(len, choices)) > MAX_CASES:
            raise ValueError(f"its lists make more than the limit of {MAX_CASES:,} cases")
        for chosen in product(*choices):
            named = dict(zip(variables, chosen, strict=True))
            yield {name: _filled(value, named, strict=False) for name, value in named.items()}

    def _for_the_app(self, values: Fields, assertions: Json) -> Fields:
        """A variable that only assertions use is a reference, which the app must not receive."""
        checked = {
            re.split(r"[.\[]", name)[0] for name in _PLACEHOLDER.findall(as_text(assertions))
        }
        asked = set(re.findall(r"[\w-]+", " ".join(re.findall(r"\{[{%](.*?)[%}]\}", self.prompts))))
        return {k: v for k, v in values.items() if not asked or k in asked or k not in checked}


def _config_in(path: Path) -> Fields | None:
    """A whole promptfoo config, as opposed to a list of tests."""
    document: Json = None
    is_object = first_bytes(path).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    if kind_of(path) == "yaml" or (suffix_of(path) == ".json" and is_object):
        with suppress(ValueError):  # it may hold one object a line
            document = read_document(path)
    if not isinstance(document, dict) or not document.keys() & {"tests", "scenarios"}:
        return None
    tests = document.get("tests")
    first = tests[0] if isinstance(tests, list) and tests else None
    is_plain = isinstance(first, dict) and not first.keys() & {"vars", "assert", "path", "$ref"}
    return None if is_plain and "defaultTest" not in document else document


def _suite(path: Path) -> _Suite:
    suite = _Suite(path.parent)
    if (document := _config_in(path)) is None:
        return suite
    if document.get("scenarios"):
        raise ValueError("`scenarios` is not supported")
    if not document.get("tests"):
        raise ValueError("there is nothing under `tests`")
    suite.document = document
    suite.default = suite.resolved(document.get("defaultTest") or {})
    if not isinstance(suite.default, dict):
        raise ValueError("`defaultTest` must be a test, or name a file that holds one")
    prompts = document.get("prompts") or []
    # With a prompt that is code, nobody can tell which variables it uses.
    with suppress(ValueError, InputError):
        reader = _Suite(path.parent, document, files=suite.prompt_files)
        listed = prompts if isinstance(prompts, list) else [prompts]
        suite.prompts = " ".join(as_text(reader.resolved(prompt)) for prompt in listed)
    return suite


def _in(path: Path, data: DataConfig) -> Iterator[_Located]:
    for where, record in strict(
        read_records(path, ["__expected", "vars", "assert"], sheet=data.sheet)
    ):
        with located(where):
            test = _test_of_row(record) if type(record) is Cells else record
        yield where, test


def _test_of_row(row: Cells) -> Fields:
    test: Fields = {"vars": {}, "assert": [], "metadata": {}}
    for title, cell in row.items():
        prefix, colon, key = title.partition(":")
        name = prefix.lower() + colon + key
        if not name.startswith("__"):
            test["vars"][title] = cell
        elif not (cell := cell.strip()) or name == "__metric":
            continue
        elif name.startswith("__expected"):
            test["assert"].append(assertion_of(cell))
        elif name.startswith("__metadata:") and name.endswith("[]"):
            items = re.split(r"(?<!\\),", cell)
            test["metadata"][name[11:-2]] = [each.strip().replace("\\,", ",") for each in items]
        elif name.startswith("__metadata:"):
            test["metadata"][name[11:]] = cell
        elif name in ("__description", "__threshold"):
            test[name[2:]] = cell if name == "__description" else _number(cell)
        else:
            raise ValueError(f'the column "{shorten(title, 40)}" is not supported')
    return test


def _filled(value: Json, variables: Fields, *, strict: bool = True) -> Json:
    """With each `{{name}}` replaced. If `strict`, any other template is refused."""
    if not isinstance(value, str):
        return value
    if strict and (left := re.search(r"\{\{.{0,60}?\}\}|\{%", _PLACEHOLDER.sub("", value))):
        raise ValueError(f'the template "{left[0]}" is not supported, only a plain {{{{name}}}}')

    def fill(found: re.Match[str]) -> str:
        if (known := lookup(variables, found[1])) is not MISSING:
            return as_text(known)
        if strict:
            raise ValueError(f'an assertion uses "{found[1]}", which is no variable of the test')
        return found[0]

    return _PLACEHOLDER.sub(fill, value)


def _number(text: str) -> Json:
    """Text that is no number stays, for the scorer to refuse."""
    try:
        return parse_json(text if text[0] != "." else f"0{text}")
    except ValueError:
        return text
