"""What a proposer is told. Everything in it comes from the validation split."""

from collections.abc import Sequence

from llmobs_tui.engine.domain.case import sample
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.proposers.proposal import BriefedBucket, Briefing, EarlierAttempt
from llmobs_tui.engine.store.evaluation import Pass


def failing_cases(run: Context, last_pass: Pass, target_cases: Sequence[str] = ()) -> list[str]:
    """Up to max_failures, the target's first. A crash is there to be mended too."""
    census, fails = run.journal.view.census(), run.state.objective.fails
    failing = {case for case, score in last_pass.scores().items() if fails(score)}
    failing |= last_pass.app_errors.keys()
    failing -= census.wrong_references if census else set()
    first, seed = failing.intersection(target_cases), run.config.seed
    most = run.config.proposer.max_failures
    return (sample(first, most, seed) + sample(failing - first, most, seed))[:most]


def write_briefing(run: Context, last_pass: Pass, files: list[str]) -> Briefing:
    state, view, config = run.state, run.journal.view, run.config
    started, census = state.started[state.iteration], view.census()
    assert census is not None
    cases = failing_cases(run, last_pass, started.target_cases)
    return Briefing(
        iteration=started.iteration,
        goal=config.goal,
        evaluators=config.evaluators,
        direction=config.direction,
        best_sha=state.best.sha,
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
        failures=[view.failure(last_pass, case) for case in cases],
        descriptions={
            case: census.descriptions[case].text for case in cases if case in census.descriptions
        },
        attempts=[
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
        ],
    )
