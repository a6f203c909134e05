"""What a proposer is told. Everything in it comes from the validation split."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean

from llmobs_tui.engine.core.buckets import Census
from llmobs_tui.engine.core.case import Case, Failure, sample
from llmobs_tui.engine.core.conversation import is_chat, prompt_text, text_of
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.trial import BrokenCase, EarlierAttempt, Trial
from llmobs_tui.engine.core.values import Json, on_one_line, shorten
from llmobs_tui.engine.core.wording import describe_bound, describe_trial
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.probing import CaseScores, case_scores, failing_cases, probe_results
from llmobs_tui.engine.search.proposers.proposal import (
    BriefedBucket,
    BriefedCase,
    Briefing,
    case_text,
)
from llmobs_tui.engine.store.evaluation import Pass, pass_means
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_TARGET_EXAMPLES, _OTHER_BUCKETS, _EXAMPLES_OF_EACH, _PASSING_EXAMPLES = 12, 8, 2, 5
_MOST_COMPARED = 300  # cases among which similar ones are looked for
_MOST_BUCKETS, _MOST_ATTEMPTS = 100, 400
_ATTEMPTS_IN_DETAIL, _DIFF_CHARS, _BROKEN_SHOWN, _EXCERPT_CHARS = 6, 1500, 3, 160
_MOST_FILES, _FILE_CHARS = 2000, 2_000_000
_WORD = re.compile(r"\w+")

# An attempt, its diff, and each case that it broke with the results before and after.
Made = tuple[EarlierAttempt, str, dict[str, tuple[Pass, Pass]]]


def write_briefing(run: Context, aim: Trial, files: list[str]) -> Briefing:
    state, view, config = run.state, run.journal.view, run.config
    census, now = view.census(), case_scores(state)
    assert census is not None
    failing = _failing(run, now, aim)
    cases = failing[: config.proposer.max_failures]
    buckets = [bucket for bucket in census.buckets if bucket.members]
    examples = _examples(view, now, census, failing, aim.target_cases)
    aimed = [each for each in examples if each.id in aim.target_cases] or examples
    return Briefing(
        iteration=aim.iteration,
        goal=config.goal,
        evaluators=config.evaluators,
        direction=config.direction,
        best_sha=now.version.sha,
        files=files,
        domain_notes=run.journal.notes_for("proposer")[0],
        coverage=census.coverage,
        buckets=[
            BriefedBucket(
                tag=each.tag, definition=each.definition, count=each.count, members=each.members
            )
            for place, each in enumerate(buckets)
            if place < _MOST_BUCKETS or each.tag == aim.target
        ],
        target=aim.target,
        failures=[view.failure(now.pass_of(case), case) for case in cases],
        descriptions={
            case: census.descriptions[case].text for case in cases if case in census.descriptions
        },
        attempts=attempts_of(view),
        score=fmean(pass_means(state.best_evaluation.passes)),
        case_count=len(view.cases()),
        failing_count=len(failing),
        bucket_count=len(buckets),
        bounds=[describe_bound(each) for each in state.best_row.guardrails],
        examples=examples,
        passing=_most_similar(view, now, aimed, now.passing().difference(failing)),
    )


def conversations_of(view: RunView) -> Iterator[tuple[str, str]]:
    """The name and text of a file for each validation case that is one, failures first."""
    now, census = case_scores(view.state), view.census()
    tags = {case: each.tag for each in (census.buckets if census else ()) for case in each.members}
    kinds = {"failing": now.failing(), "passing": now.passing()}
    cases = ((kind, case) for kind, own in kinds.items() for case in sample(own, _MOST_FILES, 0))
    for number, (kind, case) in enumerate(islice(cases, _MOST_FILES), 1):
        briefed = _briefed(view, now, case, tags.get(case), census)
        if briefed.messages:
            name = f"{kind}/{number}-{'-'.join(_WORD.findall(case))[:50]}.txt"
            yield name, case_text(briefed, kind.capitalize(), _FILE_CHARS, with_tools=True)


def attempts_of(view: RunView) -> list[EarlierAttempt]:
    """Oldest first, those of the run that this one began from included."""
    state = view.state
    made = list(_attempts(state))
    own = [
        _in_detail(view, *each) if place >= len(made) - _ATTEMPTS_IN_DETAIL else each[0]
        for place, each in enumerate(made)
    ]
    return [*state.remembered, *own][-_MOST_ATTEMPTS:]


def _failing(run: Context, now: CaseScores, trial: Trial) -> list[str]:
    """Including those that a person failed and the scorer passed."""
    view, failing = run.journal.view, failing_cases(run, trial.target_cases, trial.number)
    census, labels = view.census(), OutputLabels(view).on(now.best)
    grouped = {case for each in (census.targets if census else ()) for case in each.members}
    overruled = sorted(
        case
        for case in now.passing() & grouped
        if case in labels and labels[case].label == "fail" and now.pass_of(case) is now.best
    )
    return overruled + failing


def _examples(
    view: RunView, now: CaseScores, census: Census, failing: list[str], target_cases: Sequence[str]
) -> list[BriefedCase]:
    tags = {case: bucket.tag for bucket in census.buckets for case in bucket.members}

    def varied(cases: list[str], count: int) -> list[BriefedCase]:
        return _varied(
            [_briefed(view, now, case, tags.get(case), census) for case in cases[: 5 * count]],
            count,
        )

    aimed = set(target_cases) or set(failing)
    others: dict[str | None, list[str]] = {}
    for case in failing:
        if case not in aimed:
            others.setdefault(tags.get(case), []).append(case)
    examples = varied([case for case in failing if case in aimed], _TARGET_EXAMPLES)
    for cases in sorted(others.values(), key=len, reverse=True)[:_OTHER_BUCKETS]:
        examples += varied(cases, _EXAMPLES_OF_EACH)
    return examples


def _briefed(
    view: RunView,
    now: CaseScores,
    case: str,
    bucket: str | None = None,
    census: Census | None = None,
) -> BriefedCase:
    description = census.descriptions.get(case) if census else None
    briefed = BriefedCase(**dict(view.failure(now.pass_of(case), case)), bucket=bucket)
    if description is None:
        return briefed
    # The describer counted the messages of the best version, and a probe's may differ.
    message = description.message if now.pass_of(case) is now.best else None
    return briefed.replace(description=description.text, message=message)


def _varied(cases: list[BriefedCase], count: int) -> list[BriefedCase]:
    """Each next one is the least similar to any before it."""
    words = {c.id: _words(_gist(c.messages or c.input), c.output, c.description) for c in cases}
    nearest = dict.fromkeys(words, 0.0)
    chosen: list[str] = []
    while nearest and len(chosen) < count:
        chosen.append(latest := min(nearest, key=nearest.__getitem__))
        del nearest[latest]
        nearest = {c: max(n, _similarity(words[c], words[latest])) for c, n in nearest.items()}
    by_id = {case.id: case for case in cases}
    return [by_id[case] for case in chosen]


def _most_similar(
    view: RunView, now: CaseScores, failures: Sequence[Failure], passing: set[str]
) -> list[BriefedCase]:
    """For each of the first failures, the passing case that is worded most like it."""
    cases = view.cases()
    words = {c: _words(_about(cases[c])) for c in sample(passing, _MOST_COMPARED, 0)}
    chosen = []
    for failure in failures[: min(_PASSING_EXAMPLES, len(words))]:
        own = _words(_about(cases[failure.id]))
        similarity = {case: _similarity(own, theirs) for case, theirs in words.items()}
        chosen.append(nearest := max(similarity, key=similarity.__getitem__))
        del words[nearest]
    return [_briefed(view, now, case) for case in chosen]


def _about(case: Case) -> Json:
    return case.scenario or _gist(case.log or case.input)


def _gist(case_input: Json) -> Json:
    """Conversations share their system prompt, which would make all of them alike."""
    if not is_chat(case_input):
        return case_input
    return " ".join(text_of(message) for message in case_input if message["role"] == "user")


def _words(*values: Json) -> frozenset[str]:
    texts = (prompt_text(value)[-2000:] for value in values if value is not None)
    return frozenset(_WORD.findall(" ".join(texts).casefold()))


def _similarity(one: frozenset[str], other: frozenset[str]) -> float:
    shared = len(one & other)
    return shared / (len(one) + len(other) - shared) if shared else 0.0


def _in_detail(
    view: RunView, attempt: EarlierAttempt, diff: str, broken: Mapping[str, tuple[Pass, Pass]]
) -> EarlierAttempt:
    def excerpt(value: Json) -> str:
        return shorten(on_one_line(prompt_text(value)), _EXCERPT_CHARS)

    def answer(results: Pass, case: str) -> str:
        failure = view.failure(results, case)
        return excerpt(failure.justification if failure.score is None else failure.output)

    shown = [
        BrokenCase(
            id=case,
            input=excerpt(_about(view.cases()[case])),
            before=answer(before, case),
            after=answer(after, case),
        )
        for case, (before, after) in islice(broken.items(), _BROKEN_SHOWN)
    ]
    lines = (
        line for line in diff.splitlines() if not line.startswith(("diff --git", "index ", "--- "))
    )
    return attempt.replace(diff=shorten("\n".join(lines), _DIFF_CHARS), broken_cases=shown)


def _attempts(state: RunState) -> Iterator[Made]:
    """An iteration of one scored change is described by its row, which covers every case."""
    ended = [trial for trial in state.trials if trial.outcome != "open"]
    for iteration in range(1, state.iteration + 1):
        row = state.rows[iteration] if iteration < len(state.rows) else None
        trials = [trial for trial in ended if trial.iteration == iteration]
        if row and (not trials or (len(trials) == 1 and row.compared_with is not None)):
            yield _of_row(state, row)
            continue
        for trial in trials:
            yield _of_trial(state, trial, row, trial.number > len(ended) - _ATTEMPTS_IN_DETAIL)


def _of_row(state: RunState, row: IterationRow) -> Made:
    attempt = EarlierAttempt(
        iteration=row.iteration,
        target=row.target,
        summary=row.change,
        decision=row.decision,
        basis=row.basis,
        delta=row.paired.delta if row.paired else None,
        reasoning=row.reasoning,
        error=row.error,
        fixed=len(row.fixed),
        broken=len(row.broken),
    )
    change, broken = state.changes.get(row.iteration), {}
    if row.compared_with is not None:
        before, after = state.evaluations[row.compared_with].passes[-1], state.passes_of(row)[-1]
        crashed = sorted(after.app_errors.keys() - before.app_errors.keys())
        broken = dict.fromkeys([*row.broken, *crashed], (before, after))
    return attempt, change.diff if change else "", broken


def _of_trial(state: RunState, trial: Trial, row: IterationRow | None, is_recent: bool) -> Made:
    """A trial counts as kept while its change is in the files. It has no score of its own."""
    is_stacked = trial.outcome == "accepted"
    decision = "kept" if is_stacked and (row is None or row.is_best) else "discarded"
    attempt = EarlierAttempt(
        iteration=trial.iteration,
        target=trial.target,
        summary=trial.summary,
        decision=decision if trial.probes and not trial.error else "no_change",
        basis=row.basis if row and is_stacked else None,
        delta=None,
        reasoning=describe_trial(trial, row),
        error=trial.error,
        fixed=len(trial.findings.fixed),
        broken=len(trial.findings.broken),
    )
    change = state.trial_changes.get(trial.number)
    return attempt, change.diff if change else "", _broken_by(state, trial) if is_recent else {}


def _broken_by(state: RunState, trial: Trial) -> dict[str, tuple[Pass, Pass]]:
    before = case_scores(state, before=trial)
    after = {case: results for cases, results in probe_results(state, trial) for case in cases}
    broken = {case: (before.pass_of(case), after[case]) for case in trial.findings.broken}
    if trial.traced and (stack := state.find_evaluation(state.stacks[trial.iteration][0].version)):
        broken |= dict.fromkeys(trial.traced.broken, (before.best, stack.passes[-1]))
    return broken
