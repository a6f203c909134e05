"""A config's evaluations over time: which compare with each other, and what each came to."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Metric
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.config.models import Role
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import JUDGE_PROMPT_VERSION, SCORERS_VERSION
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.evaluation.results import VersionResults
from llmobs_tui.engine.evaluation.scorecard import Scorecard
from llmobs_tui.engine.jobs.scorer_code import code_of
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.events import (
    CallUntied,
    OutputRecorded,
    RunCreated,
    ScoreRecorded,
)
from llmobs_tui.engine.store.folder import RunFolder, home_of, list_runs
from llmobs_tui.engine.store.settings import MODEL_IDENTITY
from llmobs_tui.engine.store.view import RunView

CASES, SCORER, READS_ROW = "cases", "scorer", "row"  # keys of an evaluation's fingerprints
TOTAL_COST = "total cost"  # of one pass
_ROW = re.compile(r"[(,] ?row\b|^row$")  # as a parameter
MOST_SHOWN = 60
# These change neither what a case gets nor whether it passes.
_BESIDE_SCORING = {"name", "min", "max", "cost_usd", "rubric", "rubrics"}


def fingerprints_of(experiment: Experiment, cases: Sequence[Case]) -> dict[str, str]:
    """Of all the cases, of how they are scored, and of each metric."""
    config = experiment.config

    def model(role: Role) -> Json:
        return config.model and config.model.for_role(role).model_dump(include=MODEL_IDENTITY)

    def code(metric: Metric) -> Json:
        return code_of(metric.callable, experiment.folder) if metric.callable else SCORERS_VERSION

    def scoring(metric: Metric, evaluators: str | None) -> str:
        judge = [evaluators, config.domain_notes, model("judge"), JUDGE_PROMPT_VERSION]
        return _digest(
            metric.model_dump(exclude=_BESIDE_SCORING, exclude_defaults=True),
            code(metric),
            metric.is_judge and judge,
            config.direction,
            config.conversation and config.conversation.model_dump(),
            config.simulates and model("simulator"),
        )

    def reads_row(metric: Metric) -> bool:
        return bool(metric.callable and _ROW.search(as_text(code(metric) or "row")))

    def asked(metric: Metric) -> str:
        has_row = reads_row(metric)
        return _digest(sorted(_digest(task_of(case, metric, has_row)) for case in cases))

    prints = {CASES: asked(config.scorer), SCORER: scoring(config.scorer, config.evaluators)}
    for each in config.metrics:
        prints[f"metric:{each.name}"] = scoring(each, each.evaluators)
        if each.column or reads_row(each):
            prints[f"columns:{each.name}"] = asked(each)
    return prints | ({READS_ROW: "yes"} if reads_row(config.scorer) else {})


def task_of(case: Case, metric: Metric, has_row: bool) -> list[Json]:
    """The same for two cases whose scores compare."""
    asked = [case.id, case.input, case.expected, case.log, case.scenario, case.tools]
    asked += [(case.metadata or {}).get(metric.column)] if metric.column else []
    return [*asked, case.row] if has_row else asked


def _digest(*parts: Json) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def same_metrics(one: RunCreated, other: RunCreated) -> list[str]:
    """Those that both measure in the same way."""
    names = (key.removeprefix("metric:") for key in one.fingerprints if key.startswith("metric:"))
    return sorted(name for name in names if _way_of(name, one) == _way_of(name, other))


def _way_of(metric: str, created: RunCreated) -> tuple[str | None, ...]:
    return tuple(created.fingerprints.get(f"{kind}:{metric}") for kind in ("metric", "columns"))


def evaluations_in(folder: Path) -> Iterator[RunView]:
    """Of the configs there, newest first. Only their first events are read."""
    top = home_of(folder).parent
    for run in list_runs(folder, "evaluations"):
        with suppress(InputError, OSError):  # one that is damaged is reported when it is opened
            if top / run.config_folder == folder:
                yield RunView.attach(run)


def last_evaluation(
    config: Path, fingerprints: dict[str, str], ids: Collection[str]
) -> tuple[VersionResults | None, str]:
    """The default variant of the last that scored these cases in this way, or else why not."""
    why = ""
    # Another config may be of another app, so this one's own come first.
    own = (each for each in evaluations_in(config.parent) if _name_of(each) == config.name)
    others = (each for each in evaluations_in(config.parent) if _name_of(each) != config.name)
    for view in chain(own, others):
        created = view.state.created
        if created.part == "failed" or CASES not in created.fingerprints:
            continue
        if changed := [k for k in (CASES, SCORER) if created.fingerprints[k] != fingerprints[k]]:
            why = why or (
                f"Evaluation {created.id} had other cases, so this one is not set beside it. "
                "`llmobs-tui compare` takes both ids, and goes by the cases that they share."
                if changed == [CASES]
                else f"Evaluation {created.id} was scored in another way, so it does not compare."
            )
            continue
        with suppress(InputError, OSError):
            if view.cases().keys() >= set(ids):
                view.refresh()
                if (columns := Scorecard(view).columns) and columns[0].is_complete:
                    return columns[0], ""
            elif created.part == "val":
                why = (
                    why or f"Evaluation {created.id} spared the held-out cases, as --val-only does."
                )
    return None, why


def copied(
    view: RunView, passes: list[Pass], cases: Collection[str], into: int, metrics: Collection[str]
) -> Iterator[tuple[OutputRecorded, ScoreRecorded | None]]:
    """Results, as those of another folder's evaluation. Of the metrics, only these come along."""
    for rep, each in enumerate(passes):
        for attempt in (view.attempt(each, case) for case in cases):
            if (output := attempt.output) is None:
                continue
            if score := attempt.score:
                values, reasons = (
                    {name: value for name, value in (given or {}).items() if name in metrics}
                    or None
                    for given in (score.metrics, score.reasons)
                )
                update = {"metrics": values, "reasons": reasons, "scoring_revision": 0}
                score = score.model_copy(update=update | {"evaluation": into, "rep": rep})
            yield output.model_copy(update={"evaluation": into, "rep": rep}), score


def copied_untied(passes: list[Pass], into: int) -> Iterator[CallUntied]:
    for each in passes:
        for tokens, usd in zip(each.untied["tokens"], each.untied["cost"], strict=True):
            yield CallUntied(role=None, evaluation=into, tokens=tokens and int(tokens), usd=usd)


@dataclass(frozen=True)
class Point:
    """One evaluation's default variant."""

    created: RunCreated
    path: Path
    time: datetime
    is_finished: bool
    values: dict[str, float | None]  # "score", then each metric and the total cost

    @property
    def is_whole(self) -> bool:
        return self.is_finished and not self.created.part

    def series(self, name: str) -> tuple[str | None, ...]:
        """The same for two points whose values of that name compare."""
        prints = self.created.fingerprints
        way = (prints.get(SCORER),) if name == "score" else _way_of(name, self.created)
        return prints.get(CASES, self.created.id), *way


def history_of(view: RunView) -> list[Point]:
    """The last evaluations of this one's config, oldest first. It reads each one's log once."""
    created = view.state.created
    path = Path(created.config_path or "")
    own = (each for each in evaluations_in(path.parent) if _name_of(each) == path.name)
    folders = [each.own_folder for each in islice(own, MOST_SHOWN)] or [view.own_folder]
    points = (_point(each, each.events.stat().st_size) for each in reversed(folders))
    return [point for point in points if point]


def _name_of(view: RunView) -> str:
    return Path(view.state.created.config_path or "").name


@lru_cache(maxsize=2 * MOST_SHOWN)
def _point(folder: RunFolder, size: int) -> Point | None:
    try:
        view = RunView.load(folder)
        results = next(iter(Scorecard(view).columns), None)
    except (InputError, OSError):
        return None
    created, values = view.state.created, dict[str, float | None](score=None)
    if results is None or not results.is_complete:
        return Point(created, folder.path, folder.began, False, values)
    values = {"score": results.score} | {each.name: each.value for each in results.metrics}
    cost = results.whole_total("cost")
    values.setdefault(TOTAL_COST, cost and cost / len(results.passes))
    return Point(created, folder.path, folder.began, True, values)
