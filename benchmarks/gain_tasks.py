"""The apps and scripted proposers of the gain benchmark, on a dozen BANKING77 intents a seed.

It needs NumPy alone, because GEPA's environment imports it too.
"""

import csv
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

PROPOSAL_CALLS = 20  # what one proposal is charged, in app calls
_INTENTS = 12
_STARTING_TICKETS = 2
_NOISY_PASSES = 5

# A line of the app's file: an intent's number, and a phrase or keyword for it.
Line = tuple[int, str]


@cache
def tickets_in(data: Path) -> dict[str, str]:
    """Each text, with its intent."""
    tickets = {}
    for name in ("train.csv", "test.csv"):
        with (data / name).open(encoding="utf-8", newline="") as file:
            tickets |= {" ".join(r["text"].split()): r["category"] for r in csv.DictReader(file)}
    return tickets


def texts_in(data: Path) -> list[str]:
    """All that the router embeds."""
    tickets = tickets_in(data)
    return [*tickets, *sorted({intent.replace("_", " ") for intent in tickets.values()})]


def words_in(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


@dataclass(frozen=True)
class Setting:
    kind: str
    val_count: int
    noise: float = 0.0  # the spread of what each call adds to each intent's points

    def __str__(self) -> str:
        return f"{self.kind}, {self.val_count:,}" + (", noisy" if self.noise else "")


class Task:
    """Cases are numbers, and the first `val_count` are for validation.

    A version is the names of its changes, and a change adds lines.
    """

    def __init__(self, setting: Setting, seed: int, data: Path, embeddings: Path) -> None:
        tickets, rng = tickets_in(data), random.Random(seed)
        self.setting, self.seed = setting, seed
        self.intents = rng.sample(sorted(set(tickets.values())), _INTENTS)
        own = [[text for text, its in tickets.items() if its == each] for each in self.intents]
        self.starting = [(n, t) for n, texts in enumerate(own) for t in texts[:_STARTING_TICKETS]]
        cases = [(n, text) for n, texts in enumerate(own) for text in texts[_STARTING_TICKETS:]]
        rng.shuffle(cases)
        self.labels, self.texts = (list(column) for column in zip(*cases, strict=True))
        self.lines: dict[str, list[Line]] = {}
        self._points = lru_cache(64)(self.points)
        self._prepare(data, embeddings)
        self.begin()

    def begin(self) -> None:
        """Each optimiser starts with a proposer that has tried nothing."""
        self._tried: Counter[Line] = Counter()
        self._dice = np.random.default_rng(self.seed)

    def route(self, version: tuple[str, ...], case: int) -> int:
        points = self._points(version)[case]
        if self.setting.noise:
            points = points + self._dice.normal(0, self.setting.noise, _INTENTS)
        return int(points.argmax())

    def held_out_gain(self, version: tuple[str, ...]) -> float:
        """In points of accuracy. Both versions meet the same noise."""
        held_out = slice(self.setting.val_count, None)
        labels = np.array(self.labels[held_out])
        shape = (_NOISY_PASSES, len(labels), _INTENTS)
        noise = np.random.default_rng(self.seed).normal(0, self.setting.noise, shape)
        before, after = (
            ((self._points(each)[held_out] + noise).argmax(-1) == labels).mean()
            for each in ((), version)
        )
        return float(100 * (after - before))

    def propose(self, version: tuple[str, ...], failures: Sequence[int]) -> str | None:
        """From the failures in the order given: where a change aims is up to the optimiser."""
        present = set(self._lines_of(version))
        ideas = [line for line in self._ideas(failures) if line not in present]
        lines = sorted(ideas, key=lambda line: self._tried[line])[: self.lines_a_change]
        if not lines:
            return None
        self._tried.update(lines)
        name = next((n for n, known in self.lines.items() if known == lines), f"c{len(self.lines)}")
        self.lines[name] = lines
        return name

    def _lines_of(self, version: tuple[str, ...]) -> list[Line]:
        return [line for change in version for line in self.lines[change]]

    lines_a_change: int

    def points(self, version: tuple[str, ...]) -> np.ndarray:
        """For each case and intent. The app picks the highest."""
        raise NotImplementedError

    def _prepare(self, data: Path, embeddings: Path) -> None:
        raise NotImplementedError

    def _ideas(self, failures: Sequence[int]) -> list[Line]:
        """The best first."""
        raise NotImplementedError


class Router(Task):
    """The demo's app: the intent whose phrases are nearest. A change copies failures as phrases."""

    lines_a_change = 5

    def _prepare(self, data: Path, embeddings: Path) -> None:
        self.starting += [(n, name.replace("_", " ")) for n, name in enumerate(self.intents)]
        self._vectors = dict(zip(texts_in(data), np.load(embeddings), strict=True))
        self._cases = np.array([self._vectors[text] for text in self.texts])

    def points(self, version: tuple[str, ...]) -> np.ndarray:
        centres = np.zeros((_INTENTS, self._cases.shape[1]), np.float32)
        for intent, phrase in self.starting + self._lines_of(version):
            centres[intent] += self._vectors[phrase]
        return self._cases @ (centres / np.linalg.norm(centres, axis=1, keepdims=True)).T

    def _ideas(self, failures: Sequence[int]) -> list[Line]:
        return [(self.labels[case], self.texts[case]) for case in failures]


class Keywords(Task):
    """Keywords vote for intents. A change must generalise: it takes what ten failures share."""

    lines_a_change = 3
    _READS = 10
    _FILLERS = frozenset(
        words_in(
            "a an and be can do for have how I in is it me my of on that the this to was what why "
            "with you"
        )
    )

    def _prepare(self, data: Path, embeddings: Path) -> None:
        self._cases_with: dict[str, list[int]] = {}
        for case, text in enumerate(self.texts):
            for word in self._keywords(text):
                self._cases_with.setdefault(word, []).append(case)
        named = enumerate(self.intents)
        self.starting = [(n, word) for n, name in named for word in self._keywords(name)]

    def _keywords(self, text: str) -> list[str]:
        return sorted(set(words_in(text)) - self._FILLERS)

    def points(self, version: tuple[str, ...]) -> np.ndarray:
        lines = dict.fromkeys(self.starting + self._lines_of(version))
        shared_by = Counter(word for _, word in lines)
        points = np.zeros((_INTENTS, len(self.texts)))
        for intent, word in lines:
            points[intent, self._cases_with.get(word, [])] += 1 / shared_by[word]
        return points.T.round(6)

    def _ideas(self, failures: Sequence[int]) -> list[Line]:
        seen = Counter(
            (self.labels[case], word)
            for case in failures[: self._READS]
            for word in self._keywords(self.texts[case])
        )
        new = (line for line in seen if line not in self.starting)
        return sorted(new, key=lambda line: (-seen[line], -len(line[1])))


class Harmful(Keywords):
    """Like a mature prompt: seven changes in ten also break from 1% to 40% of all cases."""

    def points(self, version: tuple[str, ...]) -> np.ndarray:
        points, labels = super().points(version), np.array(self.labels)
        for change in version:
            broken = _broken_by(f"{self.seed} {self.lines[change]}", len(labels))
            points[broken, labels[broken]] = -np.inf
        return points


@lru_cache(1024)
def _broken_by(change: str, cases: int) -> list[int]:
    rng = random.Random(change)
    share = 0.01 * 40 ** rng.random() if rng.random() < 0.7 else 0
    return rng.sample(range(cases), round(share * cases))


KINDS = {"router": Router, "keywords": Keywords, "harmful": Harmful}
SETTINGS = [
    *(Setting(kind, val_count) for kind in KINDS for val_count in (200, 1000)),
    Setting("router", 200, noise=0.03),
    Setting("keywords", 200, noise=0.15),
]


def make_task(setting: Setting, seed: int, data: Path, embeddings: Path) -> Task:
    return KINDS[setting.kind](setting, seed, data, embeddings)
