"""What a run's files say, for a run with no event log to say it."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import FinalResult
from llmobs_tui.engine.core.score import Objective
from llmobs_tui.engine.reports.upstream.cases import DataFile, ResultFile, read_data, read_results
from llmobs_tui.engine.reports.upstream.census import StatedCensus, read_census
from llmobs_tui.engine.reports.upstream.documents import LenientObject, read_document
from llmobs_tui.engine.reports.upstream.generations import (
    Generation,
    Rounding,
    generation_of,
    objective_of,
)
from llmobs_tui.engine.reports.upstream.rows import StatedRow, read_final, read_rows

_SIGNS_OF_A_RUN = ("iteration_results", "goal", "evaluators", "files_to_optimize", "final_result")


@dataclass
class StatedRun:
    path: Path
    config: LenientObject = field(default_factory=LenientObject)
    result: LenientObject = field(default_factory=LenientObject)
    census: StatedCensus | None = None
    data: dict[str, DataFile] = field(default_factory=dict)
    results: list[ResultFile] = field(default_factory=list)
    is_lone: bool = False  # one file, not a folder

    @cached_property
    def rows(self) -> list[StatedRow]:
        return read_rows(self.config, self.result)

    @cached_property
    def final(self) -> FinalResult | None:
        return read_final(self.config.child("final_result"))

    @cached_property
    def generation(self) -> Generation:
        objects = [self.config, self.result, self.result.child("score_distribution")]
        objects += [part for each in self.rows for part in (each.fields, each.distribution)]
        objects += [self.census.fields] if self.census else []
        found = generation_of(objects)
        has_reps = any(file.has_reps for file in self.results)
        return max(found, Generation.NEWEST) if has_reps else found

    @property
    def rounding(self) -> Rounding:
        return Rounding(is_exact=self.generation is Generation.OURS)

    @property
    def settings(self) -> LenientObject:
        """A lone census of ours carries the few settings that it takes to read it."""
        return self.config or (self.census.fields if self.census else LenientObject())

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.settings)

    @property
    def val_data(self) -> DataFile | None:
        """A run that made no split validates on all its cases."""
        return self.data.get("val") or self.data.get("all")

    @property
    def census_iteration(self) -> int:
        return (self.census.fields.whole("iteration") or 0) if self.census else 0

    def iteration_of(self, file: ResultFile) -> int | None:
        """Whose validation results a file holds. Most do not say, so the scores must match."""
        if file.split in ("test", "select"):
            return None
        if file.iteration is not None:
            return file.iteration
        scores, mean = sorted(file.scores), file.mean()
        if mean is None:
            return None
        for stated in reversed(self.rows):
            values, row = sorted(stated.distribution.numbers("values")), stated.row
            last_pass = row.run_means[-1] if row.run_means else row.after_score
            if values and not file.has_reps:
                fits = len(values) == len(scores) and all(map(self.rounding.agrees, values, scores))
            else:
                score = row.after_score if file.has_reps else last_pass
                fits = stated.is_measured and self.rounding.agrees(score or 0.0, mean)
            if fits:
                return row.iteration
        has_only_baseline = not self.result and all(each.row.iteration == 0 for each in self.rows)
        return 0 if has_only_baseline and not self.final else None


def read_stated_run(path: Path) -> StatedRun:
    """`path` is what `locate` gave. Raises `InputError` for a file that cannot be read."""
    if path.is_file():
        return _read_lone_file(path)
    config, result = (_read_object(path / name) for name in ("config.json", "result.json"))
    has_census = (path / "census.json").is_file()
    census = _as_census(path / "census.json") if has_census else None
    data = read_data(path)
    run = StatedRun(path, config, result, census, data, list(read_results(path, data)))
    if not (census or run.results or config.has(*_SIGNS_OF_A_RUN) or result.has("is_best")):
        raise InputError(f"{path} holds no run: its files have none of a run's keys.")
    return run


def _read_lone_file(path: Path) -> StatedRun:
    document = read_document(path)
    if LenientObject(document).has("iteration_results"):
        return StatedRun(path, config=LenientObject(document), is_lone=True)
    if (census := read_census(document)) is None:
        raise _no_census(path)
    return StatedRun(path, census=census, is_lone=True)


def _read_object(path: Path) -> LenientObject:
    document = read_document(path) if path.is_file() else {}
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return LenientObject(document)


def _as_census(path: Path) -> StatedCensus | None:
    """An empty one is a census that was never taken."""
    document = read_document(path)
    census = read_census(document)
    if census is None and document:
        raise _no_census(path)
    return census


def _no_census(path: Path) -> InputError:
    return InputError(f"{path} is no census: it has no buckets, descriptions or failing_total.")
