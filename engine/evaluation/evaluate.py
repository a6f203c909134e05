"""Running a version on cases and scoring it. Only what the log does not hold yet is done.

An error is a version's own only if it comes again just after easy cases have succeeded.
"""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Literal, TypeAlias

from llmobs_tui.engine.apps.app import App, AppResult, Session
from llmobs_tui.engine.core.case import Case, Objective, Score, Split, Unscored
from llmobs_tui.engine.core.concurrency import for_each
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.core.http import backoff
from llmobs_tui.engine.core.redaction import MASK, holds_own_key, redact_output, shows_masked
from llmobs_tui.engine.core.results import IterationRow, Version, without_repeats
from llmobs_tui.engine.core.values import Fields, Json, as_text, shorten
from llmobs_tui.engine.core.wording import format_number
from llmobs_tui.engine.evaluation.conversations.recording import inferred_tools
from llmobs_tui.engine.evaluation.conversations.runner import Rerun, never_answered, rerun
from llmobs_tui.engine.evaluation.conversations.simulator import Simulator
from llmobs_tui.engine.evaluation.scorers.build import Misfit, Scorer, answer_in
from llmobs_tui.engine.evaluation.scorers.judge import JudgeScorer
from llmobs_tui.engine.models.chat import Model
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.store.evaluation import Evaluation, Pass, pass_means
from llmobs_tui.engine.store.events import (
    SAMPLES,
    ErrorsCleared,
    EvaluationOpened,
    OutputRecorded,
    Purpose,
    Rejudged,
    ScoreRecorded,
    ScoringRevised,
)
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView


@dataclass(frozen=True)
class Scoring:
    """What it takes to evaluate a version."""

    config: Config
    journal: Journal
    meter: Meter
    app_of: Callable[[Version], Awaitable[App]]  # it serves until another is asked for
    scorer: Scorer | None  # None where the score is the cost, latency or tokens
    metric_scorers: dict[str, Scorer]
    # After a stop, but not after a kill, a person may have fixed what caused the errors.
    retries_errors: bool
    size_of: Callable[[Version], int] | None = field(default=None, kw_only=True)  # of the scope
    simulator: Callable[[], Model] | None = field(default=None, kw_only=True)

    @property
    def state(self) -> RunState:
        return self.journal.state


# What too many errors in a pass lead to.
#   "stop": the run stops at once. For a version that should work, such as the baseline.
#   "check": the run stops if something is down, and otherwise they are tried once more.
#   "keep": nothing.
OnErrors: TypeAlias = Literal["stop", "check", "keep"]

_EASY_CASES = 5
_MOST_RETRIES = 3
# The waits between these add up to a minute and a half.
_MOST_FAILED_CHECKS = 8


async def evaluate(
    run: Scoring,
    version: Version,
    cases: Collection[Case],
    passes: int = 1,
    *,
    split: Split = "val",
    purpose: Purpose = "score",
    iteration: int | None = None,
    phase: str = "scoring",
    on_errors: OnErrors = "check",
) -> Evaluation:
    """Run the version on the cases, and score its outputs. The same call again resumes it."""
    evaluation = open_evaluation(
        run, version, cases, passes, split=split, purpose=purpose, iteration=iteration
    )
    await _fill(run, evaluation, cases, phase, stops_early=on_errors == "stop")
    if on_errors == "keep" or (overrun := pass_with_too_many_errors(run, evaluation)) is None:
        return evaluation
    validation = run.journal.view.cases().values()
    if on_errors == "stop" or await _is_down(run, run.state.best_evaluation, validation, phase):
        raise stop_for_errors(overrun, evaluation)
    allowed = _allowed_errors(run, evaluation)
    due = [i for i, one in enumerate(evaluation.passes) if one.errors > allowed and not one.retried]
    await _retry(run, evaluation, due, cases, phase)
    return evaluation


async def answer_only(run: Scoring, case: Case) -> OutputRecorded:
    """What the first version makes of one case, with no score."""
    evaluation = open_evaluation(run, version := run.state.versions[0], [case])
    app = await run.app_of(version)
    return _record(run, case, await _call(run, app, evaluation, case, 0, []))


def open_evaluation(
    run: Scoring,
    version: Version,
    cases: Collection[Case],
    passes: int = 1,
    *,
    split: Split = "val",
    purpose: Purpose = "score",
    iteration: int | None = None,
) -> Evaluation:
    """Find or record the evaluation that `evaluate` would fill, and run nothing."""
    state = run.state
    opened = EvaluationOpened(
        number=len(state.evaluations),
        version=version.number,
        sha=version.sha,
        split=split,
        purpose=purpose,
        cases=None if purpose == "score" else [case.id for case in cases],
        iteration=state.iteration if iteration is None else iteration,
        case_count=len(cases),
        passes=passes,
        scoring_revision=state.scoring_revision.number,
    )
    for earlier in state.evaluations.values():
        if earlier.version.number == version.number and _is_same_work(earlier.opened, opened):
            return earlier
    run.journal.record(opened)
    return state.evaluations[opened.number]


def _is_same_work(earlier: EvaluationOpened, new: EvaluationOpened) -> bool:
    # A check asks how things stand now, so an earlier one is no answer.
    if new.purpose == "check" or (earlier.purpose, earlier.split) != (new.purpose, new.split):
        return False
    is_same_sample = (earlier.iteration, earlier.cases) == (new.iteration, new.cases)
    return is_same_sample or new.purpose not in SAMPLES


async def resume_sample(run: Scoring, purpose: Purpose, phase: str) -> None:
    """Finish the latest evaluation if it has this purpose, as a stop may have cut it short."""
    state, known = run.state, run.journal.view.cases()
    latest = next(e for e in reversed(state.evaluations.values()) if e.opened.purpose != "check")
    if (latest.opened.purpose, latest.opened.iteration) == (purpose, state.iteration):
        cases = [known[case] for case in latest.opened.cases or ()]
        await evaluate(run, latest.version, cases, purpose=purpose, phase=phase)


async def retry_unscored(
    run: Scoring, evaluations: Sequence[Evaluation], cases: Collection[Case], phase: str
) -> None:
    """Before versions are compared: retry each unscored case, while that scores any more."""
    # The last version's app is still running.
    for evaluation in reversed(evaluations):
        scored = next((e for e in (evaluation, *evaluations) if pass_means(e.passes)), None)
        failed_checks = 0
        while scored and (due := _worth_retrying(evaluation)):
            await asyncio.sleep(backoff(failed_checks + 1))
            if not await _is_down(run, scored, cases, phase):
                await _retry(run, evaluation, due, cases, phase)
            elif (failed_checks := failed_checks + 1) == _MOST_FAILED_CHECKS:
                errors = describe_errors(evaluation.passes[due[0]], evaluation)
                raise RunStopped(
                    f"Something is down, as cases that had a score now fail too: {errors}\n"
                    "Resume once it is back: the unscored cases are tried again."
                )


def _worth_retrying(evaluation: Evaluation) -> list[int]:
    return [
        index
        for index, each in enumerate(evaluation.passes)
        if (each.app_errors or each.scoring_errors)
        and len(each.retried) < _MOST_RETRIES
        and each.retried[-1:] != [each.errors]
    ]


async def _retry(
    run: Scoring, evaluation: Evaluation, passes: list[int], cases: Collection[Case], phase: str
) -> None:
    for index in passes:
        run.journal.record(ErrorsCleared(evaluation=evaluation.number, rep=index, after_check=True))
    await _fill(run, evaluation, cases, phase)


async def _is_down(run: Scoring, known: Evaluation, cases: Collection[Case], phase: str) -> bool:
    """Whether a version now gets errors on the cases that it did best on."""
    objective, by_id = run.state.objective, {case.id: case for case in cases}
    scores = {case: score for each in known.passes for case, score in each.scores().items()}
    ranked = sorted(scores, key=lambda case: (-objective.gain(scores[case]), case))
    passing = [case for case in ranked if not objective.fails(scores[case])]
    easy = [by_id[case] for case in (passing or ranked)[:_EASY_CASES]]
    check = open_evaluation(run, known.version, easy, split=known.opened.split, purpose="check")
    await _fill(run, check, easy, phase)
    return 2 * check.passes[0].scored < len(easy)


def pass_with_too_many_errors(run: Scoring, evaluation: Evaluation) -> Pass | None:
    allowed = _allowed_errors(run, evaluation)
    return next((each for each in evaluation.passes if each.errors > allowed), None)


def describe_errors(one_pass: Pass, evaluation: Evaluation) -> str:
    counts = f"{one_pass.scored:,} of {evaluation.opened.case_count:,} scored"
    errors = one_pass.app_errors | one_pass.scoring_errors | one_pass.simulator_errors
    causes = Counter(errors.values())
    cause, times = causes.most_common(1)[0]
    if evaluation.opened.split == "test" and times == 1:
        # An error that only one case has may quote that case, which is still sealed.
        return f"{counts}; no two cases share a cause, so only events.jsonl shows them"
    return (
        f"{counts}; the commonest cause ({times:,} of {one_pass.errors:,}): {shorten(cause, 600)}"
    )


def stop_for_errors(one_pass: Pass, evaluation: Evaluation) -> RunStopped:
    return RunStopped(
        f"Too many errors: {describe_errors(one_pass, evaluation)}\n"
        "Fix the cause, or raise max_error_rate, and resume: the unscored cases are tried again. "
        "A change to the app's own code needs a new run."
    )


def _allowed_errors(run: Scoring, evaluation: Evaluation) -> float:
    count = evaluation.opened.case_count
    # A validation pass needs one score at least, to have a mean.
    return min(run.config.max_error_rate * count, count - (evaluation.opened.split == "val"))


async def _fill(
    run: Scoring,
    evaluation: Evaluation,
    cases: Collection[Case],
    phase: str,
    *,
    stops_early: bool = False,
) -> None:
    """Call the app and the scorers for each result that the evaluation lacks."""
    journal, passes, allowed = run.journal, evaluation.passes, _allowed_errors(run, evaluation)
    for index, each in enumerate(passes):
        if run.retries_errors and each.errors > allowed:
            journal.record(ErrorsCleared(evaluation=evaluation.number, rep=index))
    total, done = len(cases) * len(passes), sum(each.scored + each.errors for each in passes)
    if done == total:
        return
    journal.enter(phase, total, done)

    def pending() -> Iterator[tuple[int, Case]]:
        for index, each in enumerate(passes):
            for case in cases:
                if stops_early and each.errors > allowed:
                    return
                if not each.is_finished(case.id):
                    yield index, case

    async def finish(item: tuple[int, Case]) -> None:
        index, case = item
        if (output := journal.view.output(passes[index], case.id)) is None:
            assert app is not None
            output = await _call(run, app, evaluation, case, index, tools)
            stored = _record(run, case, output)
        else:
            stored = output
        if output.error is None:
            journal.record(await _score(run, evaluation, case, stored, output))

    needs_app = any(passes[index].output_at(case.id) is None for index, case in pending())
    run.meter.evaluation = evaluation.number
    app = await run.app_of(evaluation.version) if needs_app else None
    tools = _tools_by_default(run, cases) if needs_app else []
    try:
        await for_each(pending(), finish, run.config.concurrency)
    except RunStopped as stop:
        index = next((i for i, one in enumerate(passes) if one.scored + one.errors < len(cases)), 0)
        raise type(stop)(
            f"{stop.message}\nPass {index + 1} of {len(passes)} has {passes[index].scored:,} of "
            f"{len(cases):,} scored. No decision rests on it until it is complete."
        ) from stop
    journal.sync()


def _tools_by_default(run: Scoring, cases: Collection[Case]) -> list[Fields]:
    """For cases with no definitions. A model that is offered no tools would call none."""
    config = run.config
    if not (config.conversation and config.app.prompt and config.model) or config.app.tools:
        return []
    if "tools" in config.model.for_role("app").params or all(case.tools for case in cases):
        return []
    # From all cases, so that the offer does not tell which tools this one needs.
    every = {**run.journal.view.cases(), **{case.id: case for case in cases}}
    if tools := inferred_tools(case.log for case in every.values() if case.log):
        run.journal.notice(
            "inferred-tools",
            "The logs have tool calls and no definitions, so the app is offered the names and "
            "arguments of those calls, with no descriptions. For the real ones, set `tools` "
            "under [app].",
        )
    return tools


def _simulator_for(run: Scoring, evaluation: Evaluation, case: Case, rep: int) -> Simulator:
    # These look for noise or for an outage, so they may not hear old replies.
    apart = evaluation.number if evaluation.opened.purpose in ("pilot", "repeat", "check") else None
    return Simulator(run.simulator, run.journal, [case.id, rep, apart])


async def _call(
    run: Scoring, app: App, evaluation: Evaluation, case: Case, rep: int, tools: list[Fields]
) -> OutputRecorded:
    config, tools = run.config, case.tools or tools
    if config.conversation is not None:
        simulator, retries = _simulator_for(run, evaluation, case, rep), config.app.retries
        shown = partial(answer_in, config.scorer.field)
        answer: AppResult = await rerun(
            app, case, config.conversation, simulator, tools=tools, retries=retries, shown=shown
        )
    elif tools and config.app.prompt:
        answer = await app.answer(case.input, Session(case_input=case.input, tools=tools))
    else:
        answer = await app.answer(case.input)
    masked = partial(redact_output, case=lambda: as_text(case.to_row()))
    return OutputRecorded(
        evaluation=evaluation.number,
        case=case.id,
        rep=rep,
        output=answer.output,
        trace=answer.seen_trace if answer.trace is None else answer.trace,
        error=answer.error,
        seconds=round(answer.seconds, 6),
        ended_ms=time.time_ns() // 1_000_000,
        cost_usd=answer.cost_usd,
        input_tokens=answer.input_tokens,
        output_tokens=answer.output_tokens,
        conversation=answer.counts if isinstance(answer, Rerun) else None,
        calls=[
            call.replace(sent=masked(call.sent), received=masked(call.received))
            for call in without_repeats(answer.calls)
        ]
        or None,
        untied=answer.untied or None,
    )


def _record(run: Scoring, case: Case, output: OutputRecorded) -> OutputRecorded:
    """Returns it as it is stored, with any key masked."""
    said = [output.output, output.trace]
    safe = redact_output(said, lambda: as_text(case.to_row()))
    if safe != said or holds_own_key(said):
        output = output.replace(output=safe[0], trace=safe[1], is_masked=True)
    return run.journal.record(output)


async def _score(
    run: Scoring, evaluation: Evaluation, case: Case, output: OutputRecorded, given: OutputRecorded
) -> ScoreRecorded:
    """`given` is the output as the app gave it, unless only the stored one is left."""
    stored = [output.output, output.trace]

    async def scored_by(scorer: Scorer) -> Score | Unscored:
        notes = run.state.scoring_revision.notes
        cut_short = output.conversation is not None and output.conversation.cut_short
        # A mask must not pass a check for leaks. A masked reference is compared with masks.
        needs_key = output.is_masked and not isinstance(scorer, JudgeScorer)
        needs_key = needs_key and MASK not in as_text(case.expected)
        if needs_key and given.is_masked:
            return Unscored("Its output held a key, and only the masked one is stored.")
        read = given if needs_key else output
        result = await scorer.score(case, read.output, read.trace, notes, cut_short=cut_short)
        if needs_key and shows_masked(repr(result), [read.output, read.trace], stored):
            why = "The scorer's reason quotes a key, and so is not kept."
            return Score(result.value, why) if isinstance(result, Score) else Unscored(why)
        if isinstance(result, Misfit) and not _has_any_score(run.state):
            raise InputError(result.cause)  # before the other cases are paid for
        return result

    score = await scored_by(run.scorer) if run.scorer else _usage_score(run.config, output)
    if isinstance(score, Score) and never_answered(output):
        score = _without_credit(score, run.state.objective)
    values: dict[str, float] = {}
    reasons: dict[str, str] = {}
    for metric in run.config.metrics:
        if metric.size and run.size_of:
            values[metric.name] = run.size_of(evaluation.version)
        if not metric.reads_output or isinstance(score, Unscored):
            continue
        result = await scored_by(run.metric_scorers[metric.name])
        if isinstance(result, Score):
            values[metric.name], reasons[metric.name] = result.value, result.justification
        elif metric.is_bounded:
            # An output that cannot be held to a bound must not slip past it.
            score = Unscored(f"metric {metric.name}: {result.cause}", result.raw_reply)
        else:
            reasons[metric.name] = result.cause
    recorded = partial(
        ScoreRecorded,
        evaluation=output.evaluation,
        case=case.id,
        rep=output.rep,
        scoring_revision=evaluation.opened.scoring_revision,
    )
    if isinstance(score, Unscored):
        return recorded(error=score.cause, raw_reply=score.raw_reply)
    return recorded(
        score=score.value,
        justification=score.justification,
        metrics=values or None,
        reasons=reasons or None,
    )


def _has_any_score(state: RunState) -> bool:
    return any(one.scored for each in state.evaluations.values() for one in each.passes)


def _without_credit(score: Score, objective: Objective) -> Score | Unscored:
    """An app that does nothing breaks no rule, so many a scorer would pass it."""
    cause = "The app called tools until it reached the limit, and never answered the user."
    failed = min(score.value, 0.0) if objective.maximize else score.value
    return Score(failed, cause) if objective.fails(failed) else Unscored(cause)


def _usage_score(config: Config, output: OutputRecorded) -> Score | Unscored:
    kind = config.scorer.usage
    assert kind is not None
    if output.untied and kind != "latency":
        return Unscored("Model calls that belong to no case were made beside it.")
    if (value := output.usage(kind)) is None:
        return Unscored(
            f"The app reported no {kind}. Its model needs a known price. Where its calls are not "
            'seen, it returns `cost_usd` and `input_tokens`, with `returns = "record"`.'
        )
    return Score(value, f"Its {kind} was {value:g}.")


def snapshot_judge_notes(run: Scoring) -> None:
    """Give the judge the notes as they stand now. Never call this inside an evaluation."""
    if run.config.judges_per_case:
        (notes, _), revision = run.journal.notes_for("judge"), run.state.scoring_revision
        if notes != revision.notes:
            run.journal.record(ScoringRevised(number=revision.number + 1, notes=notes))


async def under_current_revision(run: Scoring, row: IterationRow) -> Evaluation:
    """A kept version's evaluation, judged again if need be. The app is not called."""
    state, evaluation = run.state, run.state.evaluation_of(row)
    revision = state.scoring_revision.number
    done = {(row.iteration, row.scoring_revision)} | {
        (each.iteration, each.scoring_revision) for each in state.rejudged
    }
    if (row.iteration, revision) in done:
        return evaluation
    if evaluation.opened.scoring_revision != revision:
        run.journal.record(evaluation.opened.replace(scoring_revision=revision))
    cases = run.journal.view.cases().values()
    await evaluate(run, evaluation.version, cases, phase="judging again", on_errors="stop")
    last_revision = max(number for iteration, number in done if iteration == row.iteration)
    before = fmean(pass_means(evaluation.by_revision[last_revision]))
    after = fmean(pass_means(evaluation.passes))
    run.journal.notice(
        f"rejudged-{row.iteration}-{revision}",
        f"The domain notes changed the judge, so the stored outputs of iteration {row.iteration} "
        f"were judged again: {format_number(before)} became {format_number(after)}. "
        "Earlier scores do not compare with later ones.",
        "info",
    )
    run.journal.record(
        Rejudged(iteration=row.iteration, scoring_revision=revision, before=before, after=after)
    )
    return evaluation


def has_same_outputs(run: Scoring, evaluation: Evaluation, other: Evaluation) -> bool:
    """Whether each output of its last pass is one that the other version gave too."""
    view = run.journal.view

    def outputs(passes: list[Pass], case: str) -> list[Json]:
        return [(each.output, each.error) for one in passes if (each := view.output(one, case))]

    return all(
        output in outputs(other.passes, case)
        for case in evaluation.opened.cases or view.cases()
        for output in outputs(evaluation.passes[-1:], case)
    )


def all_zero_warning(view: RunView, passes: list[Pass]) -> str | None:
    """A scorer that does not fit the outputs is likelier than an app that is never right."""
    has_points = any(any(each.scores().values()) for each in passes)
    if has_points or not view.state.objective.maximize or not passes[-1].scored:
        return None
    shown = view.failure(passes[-1], next(iter(passes[-1].scores())))
    reference = (
        "no reference" if shown.expected is None else f"the reference {_quote(shown.expected)}"
    )
    return (
        f"Every case scored 0, so check that the scorer fits. Case {shown.id} has the output "
        f"{_quote(shown.output)} and {reference}. {shorten(shown.justification, 200)}".strip()
    )


def _quote(value: Json) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), 200)
