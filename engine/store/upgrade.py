"""The only code that knows older formats. A log or an inbox is never rewritten, only read anew.

Version 1 was written by llmobs-tui 0.1. A folder of that version that has been resumed also holds
today's events, which pass through unchanged.
"""

import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.values import Fields, Json, Record
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.events import type_of
from llmobs_tui.engine.store.state import RunState, pass_of

_MODE_OF_KIND = {
    "experiment": "search",
    "rubric": "search",
    "evaluation": "evaluate",
    "comparison": "evaluate",
    "census": "read",
    "judge": "read",
}


def upgrade(line: bytes) -> bytes:
    """A line of a version 1 log, as it is written today. Raises `ValueError`."""
    if (change := _UPGRADES.get(type_of(line))) is None:
        return line
    try:
        return json.dumps(change(json.loads(line))).encode()
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("the line is no event of version 1") from error


def _created(event: Fields) -> Fields:
    mode = _MODE_OF_KIND[event.get("kind", "experiment")]
    # Without [search], it tried one change at a time and decided by the means of several passes.
    rules = 2 if event.get("config", {}).get("search") is None else 3
    unstated = {"type": "created", "mode": mode, "scorers": 1, "judge_prompt": 1, "rules": rules}
    return unstated | _settings(event)


def _settings(event: Fields) -> Fields:
    config = event.get("config", {})
    if guardrails := config.pop("guardrails", None):
        config["metrics"] = [*guardrails, *config.get("metrics", [])]
    return event


def _confirmed(event: Fields) -> Fields:
    """Further passes over the best change, which could raise its basis to "promoted"."""
    del event["type"]
    bases = {event["iteration"]: "promoted"} if event["promoted"] else {}
    return {"type": "as_stored", "published": {"confirmation": event}, "bases": bases}


_UPGRADES = {b"created": _created, b"settings": _settings, b"confirmed": _confirmed}


class _Review(Record):
    case: str
    evaluation: int
    rep: int
    score: float
    agrees: bool
    time: str = ""


@dataclass(frozen=True)
class OldLabels:
    """Version 1 had no label for a judged output: an inbox held agreement with its score."""

    TABLE = "reviews"

    reviews: tuple[_Review, ...] = ()

    @classmethod
    def among(cls, tables: Fields) -> "OldLabels":
        """From the tables of an inbox or a review file. Raises `ValueError`."""
        if not isinstance(rows := tables.get(cls.TABLE, {}), dict):
            raise ValueError(f"{cls.TABLE} must be an object that holds its entries by number")
        return cls(tuple(map(_Review.model_validate, rows.values())))

    def __len__(self) -> int:
        return len(self.reviews)

    def placed(self, state: RunState, *, is_own: bool) -> Iterator[tuple[Pass | None, Label]]:
        """Each label, by case, with the pass that holds its output. None: the run has no such.

        A reviewer's copy numbers its evaluations afresh, so there the output is found by its score.
        """
        for review in self.reviews:
            fails = state.objective.fails(review.score) == review.agrees
            label = Label(review.case, "fail" if fails else "pass", time=review.time, random=False)
            passes = _named_pass(review, state) if is_own else _scored_alike(review, state)
            yield next(passes, None), label


def _named_pass(review: _Review, state: RunState) -> Iterator[Pass]:
    if evaluation := state.evaluations.get(review.evaluation):
        yield from evaluation.passes[review.rep : review.rep + 1]


def _scored_alike(review: _Review, state: RunState) -> Iterator[Pass]:
    """A census shows the output that was described, so that one comes first."""
    described = state.censuses[-1].descriptions.get(review.case) if state.censuses else None
    shown = [
        pass_of(state, census)
        for census in state.censuses
        if described and census.descriptions.get(review.case) == described
    ]
    shown += [each for row in reversed(state.rows) for each in state.passes_of(row)[-1:]]
    return (each for each in shown if each and each.score(review.case) == review.score)


def upgrade_outbox(outbox: Path) -> None:
    """Turns 0.1's `experiment/reports.json` into one job for each report.

    The old file goes last, so after a kill the next call starts again. The caller holds the
    reports' lock, and sends no report until this has returned.
    """
    old = outbox / "experiment" / "reports.json"
    if old.is_file():
        for name, manifest, body in _old_reports(old):
            job = outbox / "jobs" / name
            job.mkdir(parents=True, exist_ok=True)
            header = json.dumps({"lines": [1], "dropped_io": False})
            write_atomically(job / "requests.jsonl", f"{header}\t{json.dumps(body)}\n")
            write_atomically(job / "job.json", json.dumps(manifest, indent=2))
        old.unlink()
    shutil.rmtree(old.parent, ignore_errors=True)


def _old_reports(path: Path) -> list[tuple[str, Json, Json]]:
    """The name, manifest and body of each report's job."""
    try:
        stored, jobs = json.loads(path.read_bytes()), []
        for order, report in enumerate(stored["reports"]):
            key = report["key"]
            if not re.fullmatch(r"experiment-[\w-]+", key):  # it becomes a folder's name
                raise ValueError(key)
            manifest = {"format_version": 1, "time": clock.now(), "rows": 1, "order": order}
            manifest |= {"kind": report["kind"], "title": report["title"]}
            jobs.append((key, manifest | {"status": stored["fates"][key]}, report["body"]))
    except (ValueError, LookupError, TypeError):
        raise InputError(
            f"{path} is damaged. No report is sent, because it is not known which were sent before."
        ) from None
    return jobs
