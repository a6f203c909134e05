"""Other copies of the cases, such as logs, results and reports, found by what they hold.

A file that quotes many is hidden like the data. One that quotes a few cases may be part of the
app, so it stays, and those cases count as seen.
"""

import html
import math
import os
import pickletools
import re
import sqlite3
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from glob import has_magic
from itertools import islice, pairwise
from pathlib import Path
from unicodedata import normalize

from llmobs_tui.engine.apps.baseline import CLUTTER, BaselinePlan
from llmobs_tui.engine.apps.git import FILE_MODES, SUBMODULE_MODE
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.conversation import is_chat, prompt_text, text_of
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import opened_bytes, suffix_of
from llmobs_tui.engine.core.label import CRITERION, is_criterion
from llmobs_tui.engine.core.values import Json, counted, listed
from llmobs_tui.engine.data.records import DATA_SUFFIXES, read_records
from llmobs_tui.engine.data.split import with_groups
from llmobs_tui.engine.store.events import Noticed

_PHRASE_WORDS, _LEAST_LETTERS = 10, 12  # shorter texts turn up by chance
_TEXTS_OF_A_CASE, _PHRASES_OF_A_TEXT = 3, 4
_WORDS_TO_AN_ANSWER = 4  # the names of columns may stand between
_MOST_OWNERS = 2  # a phrase of more cases is a template
# A copy quotes this many cases, and this share of all. Code and prompts may hold many examples.
_LEAST_OF_A_COPY, _SHARE_OF_A_COPY, _SHARE_OF_THE_APP = 5, 0.1, 0.9
_BLOCK_BYTES = 4_000_000
_TABLES = """SELECT replace(name, '"', '""') FROM sqlite_master WHERE type = 'table' AND rootpage"""
_CODE = re.compile(r"\.(pyi?|[cm]?[jt]sx?|go|rs|rb|java|kt|cs|php|c|h|cpp|sh)")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")
# Scripts without spaces go by the character.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W_\u0e00-\u0eff\u3040-\u9fff]+")
_ASCII_WORDS = {code: chr(code).lower() if chr(code).isalnum() else " " for code in range(128)}
_ANSWERS = re.compile(r"\b(?:label|grade|verdict)\b.*\b(?:pass|fail)\b|\bexpected.output\b", re.S)

_Phrase = tuple[str, ...]


@dataclass(frozen=True)
class Leaks:
    hidden: list[str]  # from the top of the repository
    quoted: list[Case]
    quoting: list[str]  # the files that quote those, from the config's folder
    notices: list[Noticed]


def find_copies(baseline: BaselinePlan, experiment: Experiment, cases: Sequence[Case]) -> Leaks:
    """Among all that a worktree would hold. The notices name no case."""
    scope, phrases = baseline.scope, _Phrases(cases)
    hidden, quoting = _sort_files(baseline, experiment.config, phrases)
    owners = set().union(*quoting.values())
    quoted = [case for case, own in zip(cases, phrases.owners, strict=True) if own in owners]
    names = scope.from_config(sorted(quoting, key=lambda path: -len(quoting[path])))
    notices = []
    if hidden:
        message = (
            f"These files hold cases or labels, so no proposer and no version gets them: "
            f"{listed(scope.from_config(hidden))}. If the app needs one, name it in [app] link."
        )
        notices.append(Noticed(key="hidden", level="info", message=message))
    if quoted:
        message = (
            f"Kept out of the test: {counted(len(quoted), 'case')} that a proposer can read in "
            f"{listed(names)}."
        )
        notices.append(Noticed(key="quoted", level="info", message=message))
    return Leaks(hidden, quoted, names, notices)


def check_hidden_names(experiment: Experiment) -> None:
    """A mistyped name would leave its file in the open. One that is only absent here is fine."""
    for name in experiment.config.data.hide:
        path = experiment.folder / name
        if not (has_magic(name) or os.path.lexists(path)) and path.parent.is_dir():
            for meant in get_close_matches(path.name, os.listdir(path.parent), 1, 0.9):
                raise InputError(f"[data] hide: there is no {name}. Did you mean {meant}?")


def _sort_files(
    baseline: BaselinePlan, config: Config, phrases: "_Phrases"
) -> tuple[list[str], dict[str, set[Hashable]]]:
    """Those to hide, and the others that quote cases, with whose they are."""
    scope, hidden = baseline.scope, []
    written = filter(None, [config.app.prompt, config.app.tools, *config.proposer.read])
    named = {*scope.patterns.values(), *map(scope.locate, written)}
    # A folder of logs may have a file for each case, so files of one kind there count together.
    kinds: dict[tuple[str, str, float], dict[str, set[Hashable]]] = defaultdict(dict)
    for path in (path for path in _files(baseline) if path not in scope.hidden):
        suffix, found = suffix_of(Path(path)), set[Hashable]()
        is_code, stays = _CODE.fullmatch(suffix), path in named or path in scope.settings
        share = _SHARE_OF_THE_APP if is_code or scope.covers(path) else _SHARE_OF_A_COPY
        limit = math.inf if stays else max(_LEAST_OF_A_COPY, share * phrases.count)
        for number, text in enumerate(_texts_in(baseline, path)):
            if not (number or stays) and suffix in DATA_SUFFIXES and _has_answers(text, config):
                hidden.append(path)
                break
            if len(found := found | phrases.owners_in(text, suffix in DATA_SUFFIXES)) >= limit:
                break
        if found:
            top = path if is_code else path.removeprefix(f"{scope.prefix}/").partition("/")[0]
            kinds[top, suffix, limit][path] = found
    quoting: dict[str, set[Hashable]] = {}
    for (_, _, limit), files in kinds.items():
        if len(set().union(*files.values())) >= limit:
            hidden += files
        else:
            quoting |= files
    return hidden, quoting


def _files(baseline: BaselinePlan) -> list[str]:
    modes, root = baseline.modes, baseline.repo.root
    files = [*(path for path, mode in modes.items() if mode in FILE_MODES), *baseline.copied]
    submodules = (path for path, mode in modes.items() if mode == SUBMODULE_MODE)
    for top in (*baseline.scope.links, *submodules):
        files += [top] if (root / top).is_file() else []
        for parent, folders, names in os.walk(root / top):
            inside = Path(parent).relative_to(root)
            if inside.as_posix() in CLUTTER or inside.name == ".git":
                folders.clear()
            else:
                files += ((inside / name).as_posix() for name in names)
    return sorted(set(files))


def _texts_in(baseline: BaselinePlan, path: str) -> Iterator[str]:
    """A block at a time, and nothing of a binary file of any other kind."""
    file = baseline.repo.root / path
    with suppress(InputError, OSError, *_DAMAGED):
        if not file.is_file():
            if path in baseline.modes and not _CODE.fullmatch(file.suffix):  # a sparse checkout
                yield baseline.repo.git.file_at(baseline.head, path).decode(errors="replace")
        elif file.suffix.lower() in (".xlsx", ".parquet"):
            yield from map(str, read_records(file))
        elif unpack := _PACKED.get(file.suffix.lower()):
            yield from map("\n".join, _in_blocks(unpack(file)))
        else:
            with opened_bytes(file) as data:
                is_wide = data.peek(2).startswith((b"\xff\xfe", b"\xfe\xff"))
                if is_wide:
                    yield data.read().decode("utf-16", errors="replace")
                elif b"\0" not in data.peek(1024):
                    while block := data.read(_BLOCK_BYTES) + data.readline(_BLOCK_BYTES):
                        yield block.decode(errors="replace")


def _in_database(file: Path) -> Iterator[str]:
    with closing(sqlite3.connect(f"{file.as_uri()}?immutable=1", uri=True)) as database:
        for (table,) in database.execute(_TABLES).fetchall():
            for row in database.execute(f'SELECT * FROM "{table}"'):
                yield " ".join(each for each in row if isinstance(each, str))


def _in_pickle(file: Path) -> Iterator[str]:
    """Nothing in it is run."""
    with file.open("rb") as data:
        yield from (each for _, each, _ in pickletools.genops(data) if isinstance(each, str))


def _in_archive(file: Path) -> Iterator[str]:
    with zipfile.ZipFile(file) as archive:
        for name in (each for each in archive.namelist() if suffix_of(Path(each)) in DATA_SUFFIXES):
            with archive.open(name) as data:
                lines = iter(partial(data.readline, _BLOCK_BYTES), b"")
                yield from (line.decode(errors="replace") for line in lines)


def _in_blocks(texts: Iterator[str]) -> Iterator[list[str]]:
    return iter(lambda: list(islice(texts, 1000)), [])


_PACKED = {
    **dict.fromkeys((".db", ".sqlite", ".sqlite3"), _in_database),
    **dict.fromkeys((".pkl", ".pickle"), _in_pickle),
    ".zip": _in_archive,
}
_DAMAGED = (sqlite3.Error, zipfile.BadZipFile, zlib.error, ValueError, RuntimeError, EOFError)


def _has_answers(text: str, config: Config) -> bool:
    """Whether its first record has a label or a reference under an id, and no input to go by."""
    opening = text[:2000].lower()
    first = "\n".join(opening.split("\n")[: 12 if opening.startswith("[") else 3])
    keys = set(re.findall(r'"(\w+)"\s*:', first) or re.findall(r"\w+", first.partition("\n")[0]))
    has_input = not keys.isdisjoint(map(str.lower, config.data.input_columns))
    has_id = not keys.isdisjoint(("id", "case_id"))
    return has_id and not has_input and _ANSWERS.search(first) is not None


class _Phrases:
    """A few runs of words by which each case, with its relatives, is known."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self.owners: list[Hashable] = [case.group or (case.id,) for case in with_groups(cases)]
        known: dict[_Phrase, set[Hashable]] = defaultdict(set)
        for case, owner in zip(cases, self.owners, strict=True):
            for phrase in _phrases_of(case):
                known[phrase].add(owner)
        self._known = {key: each for key, each in known.items() if len(each) <= _MOST_OWNERS}
        # In a table, however short a case is, its reference beside its id or input gives it away.
        self._answers: dict[_Phrase, list[tuple[_Phrase, Hashable]]] = defaultdict(list)
        self._key_lengths: dict[str, set[int]] = defaultdict(set)  # by the first word
        for case, owner in zip(cases, self.owners, strict=True):
            for key, answer in _answer_keys(case):
                self._answers[key].append((answer, owner))
                self._key_lengths[key[0]].add(len(key))
        keyed = {owner for each in self._answers.values() for _, owner in each}
        self.count = len(keyed.union(*self._known.values()))
        self._lengths: dict[_Phrase, set[int]] = defaultdict(set)  # by the first two words
        for phrase in self._known:
            self._lengths[phrase[:2]].add(len(phrase))

    def owners_in(self, text: str, is_table: bool) -> set[Hashable]:
        words, lengths = _words(text), self._lengths
        found = set(self._answered_in(words) if is_table else ())
        for start in [place for place, pair in enumerate(pairwise(words)) if pair in lengths]:
            for length in lengths[words[start], words[start + 1]]:
                found.update(self._known.get(tuple(words[start : start + length]), ()))
        return found

    def _answered_in(self, words: list[str]) -> Iterator[Hashable]:
        for start in [place for place, word in enumerate(words) if word in self._key_lengths]:
            for end in (start + length for length in self._key_lengths[words[start]]):
                for answer, owner in self._answers.get(tuple(words[start:end]), ()):
                    after = range(end, end + _WORDS_TO_AN_ANSWER)
                    if any(tuple(words[n : n + len(answer)]) == answer for n in after):
                        yield owner


def _answer_keys(case: Case) -> Iterator[tuple[_Phrase, _Phrase]]:
    if not isinstance(case.expected, str | int | float) or is_criterion(case.expected):
        return
    answer = tuple(_words(str(case.expected))[:_PHRASE_WORDS])
    for text in (case.id, *([case.input] if isinstance(case.input, str) else ())):
        key = tuple(_words(text)[:_PHRASE_WORDS])
        # Any table of numbers and flags has a 7 beside a 12 or a "yes".
        is_common = text.isdigit() and len("".join(answer).strip("0123456789")) < 4
        if key and answer and len(_words(text)) == len(key) and not is_common:
            yield key, answer


def _phrases_of(case: Case) -> Iterator[_Phrase]:
    texts = sorted(set(_texts([case.log or case.input, case.scenario])), key=lambda t: (-len(t), t))
    # Any other reference may well be a sentence of the documents that the app answers from.
    observation = [case.expected.removeprefix(CRITERION)] if is_criterion(case.expected) else []
    for text in (*texts[:_TEXTS_OF_A_CASE], *observation):
        words = _words(text)
        last = max(0, len(words) - _PHRASE_WORDS)
        for start in {last * n // (_PHRASES_OF_A_TEXT - 1) for n in range(_PHRASES_OF_A_TEXT)}:
            phrase = tuple(words[start : start + _PHRASE_WORDS])
            if len(phrase) > 1 and len("".join(phrase).encode()) >= _LEAST_LETTERS:
                yield phrase


def _texts(value: Json) -> Iterator[str]:
    if is_chat(value):
        yield from (text_of(message) for message in value if message["role"] == "user")
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield prompt_text(value)


def _words(text: str) -> list[str]:
    """The same however JSON, CSV, HTML or Markdown spells them."""
    text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", text)
    text = html.unescape(text)
    if text.isascii():
        return text.translate(_ASCII_WORDS).split()
    return _WORD.findall(normalize("NFKC", text).casefold())
