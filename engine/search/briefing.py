"""What a proposer is told. Everything in it comes from the validation split."""

from llmobs_tui.engine.domain.wording import trial_in_words
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.proposers.proposal import BriefedBucket, Briefing, EarlierAttempt
from llmobs_tui.engine.search.standing import standing
from llmobs_tui.engine.search.targets import failing_cases
from llmobs_tui.engine.store.state import RunState


def write_briefing(run: Context, files: list[str]) -> Briefing:
    state, view, config = run.state, run.journal.view, run.config
    started, census, now = state.aim, view.census(), standing(state)
    assert started is not None and census is not None
    cases = failing_cases(run, started.target_cases)[: config.proposer.max_failures]
    return Briefing(
        iteration=started.iteration,
        goal=config.goal,
        evaluators=config.evaluators,
        direction=config.direction,
        best_sha=now.version.sha,
        files=files,
        domain_notes=run.journal.notes_for("proposer")[0],
        coverage=census.coverage,
        buckets=[
            BriefedBucket(
                tag=bucket.tag,
                definition=bucket.definition,
                count=bucket.count,
                members=bucket.members,
            )
            for bucket in census.buckets
            if bucket.members
        ],
        target=started.target,
        failures=[view.failure(now.pass_of(case), case) for case in cases],
        descriptions={
            case: census.descriptions[case].text for case in cases if case in census.descriptions
        },
        attempts=_trials(state) if config.search else _iterations(state),
    )


def _iterations(state: RunState) -> list[EarlierAttempt]:
    return [
        EarlierAttempt(
            iteration=row.iteration,
            target=row.target,
            summary=row.change,
            decision=row.decision,
            basis=row.basis,
            delta=row.paired.delta if row.paired else None,
            reasoning=row.reasoning,
            error=row.error,
        )
        for row in state.rows[1:]
    ]


def _trials(state: RunState) -> list[EarlierAttempt]:
    """A trial counts as kept while its change is in the files. It has no score of its own."""
    attempts = []
    for trial in state.trials[:-1]:
        row = state.rows[trial.iteration] if trial.iteration < len(state.rows) else None
        is_stacked = trial.outcome == "accepted"
        decision = "kept" if is_stacked and (row is None or row.is_best) else "discarded"
        attempts.append(
            EarlierAttempt(
                iteration=trial.iteration,
                target=trial.target,
                summary=trial.summary,
                decision=decision if trial.probes else "no_change",
                basis=row.basis if row and is_stacked else None,
                delta=None,
                reasoning=trial_in_words(trial, row),
                error=trial.error,
            )
        )
    return attempts
