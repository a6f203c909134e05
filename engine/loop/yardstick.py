"""One yardstick: when notes change the judge, stored outputs are judged again before comparing."""

from statistics import fmean

from llmobs_tui.engine.loop.context import Context
from llmobs_tui.engine.loop.measuring import measure
from llmobs_tui.engine.runs.evaluation import Evaluation, run_means
from llmobs_tui.engine.runs.events import Rejudged, RubricFixed
from llmobs_tui.engine.runs.results import IterationRow


def fix_rubric(run: Context) -> None:
    """Give the judge the notes as they stand now. Never call this inside an evaluation."""
    if run.config.judges_per_case:
        notes, _ = run.journal.notes_for("judge")
        if notes != run.state.rubric.notes:
            run.journal.record(RubricFixed(number=run.state.rubric.number + 1, notes=notes))


def evaluation_of(run: Context, row: IterationRow) -> Evaluation:
    assert row.evaluation is not None
    return run.state.evaluations[row.evaluation]


async def under_current_rubric(run: Context, row: IterationRow) -> Evaluation:
    """A kept version's evaluation, judged again if need be. The app is not called."""
    state, evaluation = run.state, evaluation_of(run, row)
    rubric = state.rubric.number
    done = {(row.iteration, row.rubric)} | {
        (each.iteration, each.rubric) for each in state.rejudged
    }
    if (row.iteration, rubric) in done:
        return evaluation
    if evaluation.opened.rubric != rubric:
        run.journal.record(evaluation.opened.model_copy(update={"rubric": rubric}))
    await measure(run, evaluation, run.journal.view.cases().values(), "judging again", trusted=True)
    last_rubric = max(number for iteration, number in done if iteration == row.iteration)
    before = fmean(run_means(evaluation.by_rubric[last_rubric]))
    after = fmean(run_means(evaluation.passes))
    run.journal.notice(
        f"rejudged-{row.iteration}-{rubric}",
        f"The domain notes changed the judge, so the stored outputs of iteration {row.iteration} "
        f"were judged again: {before:.3f} became {after:.3f}. Earlier scores do not compare "
        "with later ones.",
        "info",
    )
    run.journal.record(Rejudged(iteration=row.iteration, rubric=rubric, before=before, after=after))
    return evaluation
