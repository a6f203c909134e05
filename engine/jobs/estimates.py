"""What an evaluation would cost, and what is left to pay for in a folder of any kind."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import cast

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.config.rubrics import Rubric
from llmobs_tui.engine.evaluation.workload import (
    calls_per_case,
    prompt_tokens,
    rates_of,
    reading,
    spread_over,
    tokens_of,
)
from llmobs_tui.engine.jobs.evaluation import EvaluationPlan, settings_of
from llmobs_tui.engine.jobs.judge import judge_settings, judgements_home
from llmobs_tui.engine.models.chat import Model
from llmobs_tui.engine.models.estimate import Calls, Estimate, Rates
from llmobs_tui.engine.review.census import sampled_apart
from llmobs_tui.engine.review.judge import EVALUATION, LogJudge, task_of, to_judge
from llmobs_tui.engine.review.labels import OutputLabels, conversation_of
from llmobs_tui.engine.review.settings import CensusSettings, current_settings, environment
from llmobs_tui.engine.search.budget import census_calls, estimate_run, proposal_calls
from llmobs_tui.engine.store.folder import home_of
from llmobs_tui.engine.store.settings import current_experiment
from llmobs_tui.engine.store.state import Spend
from llmobs_tui.engine.store.view import RunView


def estimate_evaluation(plan: EvaluationPlan, measured: dict[str, Spend] | None = None) -> Estimate:
    """Where nothing was `measured`, a program costs what it did the last time."""
    outputs = [(own, plan.passes * len(plan.cases)) for own in plan.settings]
    if measured is None and plan.previous and not plan.experiment.config.app.prompt:
        measured = {"app": plan.previous.view.state.spend.get("app", Spend())}
    return estimate_scoring(plan.experiment, plan.cases, outputs, measured)


def estimate_scoring(
    experiment: Experiment,
    cases: Collection[Case],
    outputs: Sequence[tuple[Experiment, int]],
    measured: dict[str, Spend] | None = None,
) -> Estimate:
    """`outputs` has each version's own settings, and how many outputs it is to make."""
    shared = rates_of(experiment, measured)
    return Estimate.of(
        (calls.times(count), rates_of(own, measured) if calls.role == "app" else shared)
        for own, count in outputs
        for calls in calls_per_case(own.config, cases, prompt_tokens(own))
    )


def estimate_rest(view: RunView, *, finish: bool = False) -> Estimate:
    """Of the work that the log lacks, which for a new folder is all of it."""
    state = view.state
    if state.is_done:
        return Estimate.of([])
    if state.has_scorecard:
        return _of_evaluation(view)
    if state.created.kind == "experiment":
        cases, test_count = view.cases().values(), state.created.test_count
        return estimate_run(current_experiment(state), cases, test_count, state, finish=finish)
    if state.is_census:
        settings = current_settings(state)
        work = _of_census(view, settings)
    elif state.created.kind in ("judge", "rubric"):
        settings = judge_settings(state)
        work = (
            _of_rubric_run(view, settings, finish) if state.searches else _of_check(view, settings)
        )
    else:
        return Estimate.of([])
    return _priced(work, settings, state.spend)


def estimate_grouping(settings: CensusSettings, observations: int) -> Estimate:
    return _priced(census_calls(observations, [])[1:], settings, {})


def _priced(work: Iterable[Calls], settings: CensusSettings, spend: dict[str, Spend]) -> Estimate:
    rates = Rates(settings.model, environment(settings), measured=spend)
    return Estimate.of((calls, rates) for calls in work)


def _of_evaluation(view: RunView) -> Estimate:
    state, experiment, cases = view.state, current_experiment(view.state), view.cases().values()
    outputs = []
    for version in state.versions:
        begun = state.find_evaluation(version)
        passes = begun.opened.passes if begun else state.created.passes or 1
        done = sum(each.scored for each in begun.passes) if begun else 0
        own = settings_of(experiment, state.versions, version)
        outputs.append((own, passes * len(cases) - done))
    return estimate_scoring(experiment, cases, outputs, state.spend)


def _sizes(view: RunView, ids: Collection[str]) -> list[float]:
    """The tokens of some of these logged conversations."""
    logged, cases = view.state.evaluations[EVALUATION].passes[0], view.cases()
    return [
        tokens_of(cases[case].input, cases[case].expected, made.trace, made.output)
        for case in spread_over(ids)
        if (made := view.output(logged, case))
    ]


def _of_check(view: RunView, settings: CensusSettings) -> Iterator[Calls]:
    task, logged = task_of(view.state), view.state.evaluations[EVALUATION].passes[0]
    due = [case for case in to_judge(view) if logged.score(case) is None]
    yield _judging(view, settings, task.rubric, judgements_home(view.own_folder), due)


def _judging(
    view: RunView, settings: CensusSettings, rubric: Rubric, home: Path, ids: Sequence[str]
) -> Calls:
    """Judgements that are stored cost nothing."""
    if not (ids and settings.model):
        return Calls("judge", 0)
    logged, uncalled = view.state.evaluations[EVALUATION].passes[0], cast("Model", None)
    judge = LogJudge(
        uncalled, settings.model.for_role("judge"), rubric, settings.domain_notes, home
    )

    def unpaid(cases: Sequence[str]) -> list[float]:
        prompts = (judge.unpaid_prompt(conversation_of(view, logged, case)) for case in cases)
        return [len(prompt) / 4 for prompt in prompts if prompt]

    sizes, count = unpaid(sample := spread_over(ids)), len(ids)
    if len(sizes) < len(sample):
        count = len(sizes := unpaid(ids))
    return Calls("judge", count, fmean(sizes or [0]))


def _of_census(view: RunView, settings: CensusSettings) -> Iterator[Calls]:
    state, logged = view.state, view.state.evaluations[EVALUATION].passes[0]
    labels, scores = OutputLabels(view).on(logged), logged.scores()
    failing = [
        case for case in scores if case not in labels and state.objective.fails(scores[case])
    ]
    failing += [case for case, label in labels.items() if label.label == "fail"]
    if state.created.judged and not state.censuses:
        due = [case for case in view.cases() if case not in labels and case not in scores]
        rubric = Rubric.model_validate(state.config["rubric"])
        yield _judging(view, settings, rubric, home_of(Path.cwd()), due)
        failing += due[::2]  # which of them fail is not known yet
    observed = {case for case, each in labels.items() if each.label == "fail" and each.observation}
    carried = state.carried.described.values() if state.carried else ()
    done = (
        {*state.censuses[-1].descriptions} if state.censuses else {d.id for e in carried for d in e}
    )
    count = sum(
        max(min(settings.census.max_described, len(part)) - len(done.intersection(part)), 0)
        for part in sampled_apart(state, (case for case in failing if case not in observed))
    )
    yield census_calls(count, _sizes(view, failing))[0]
    if settings.census.max_described:
        yield census_calls(count + len(observed - done), [])[1]


def _of_rubric_run(view: RunView, settings: CensusSettings, finish: bool) -> Iterator[Calls]:
    state, created = view.state, view.state.created
    sizes = [tokens_of(case.input) for case in spread_over(view.cases().values())]
    rounds = 0 if finish or state.stop_reason else 1 + (state.max_iterations or 0) - len(state.rows)
    rubric = task_of(state).rubric.text
    yield reading("judge", rounds * created.val_count + 2 * created.test_count, sizes, rubric)
    disagreements = min(settings.census.max_described, math.ceil(created.val_count / 2))
    yield from (calls.times(rounds) for calls in census_calls(disagreements, sizes))
    yield proposal_calls(min(rounds, state.max_iterations or 0), tokens_of(rubric), sizes)
