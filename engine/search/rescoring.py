"""Resuming a run that began with other built-in scorers, without mixing their scores with ours."""

from llmobs_tui.engine.core.score import Score
from llmobs_tui.engine.evaluation.context import Scoring
from llmobs_tui.engine.evaluation.evaluate import under_current_rubric
from llmobs_tui.engine.evaluation.scorers.build import SCORERS_VERSION
from llmobs_tui.engine.store.evaluation import Evaluation
from llmobs_tui.engine.store.events import RubricFixed


async def adopt_scorers(run: Scoring) -> None:
    """If any score that still counts would differ now, all are made again from stored outputs."""
    state, metric = run.state, run.config.scorer
    is_built_in = run.scorer is not None and metric.callable is None and not metric.is_judge
    if state.final or state.created.scorers == SCORERS_VERSION or not is_built_in:
        return
    undecided = [
        each
        for each in state.evaluations.values()
        if each.opened.purpose != "check"
        and (each.opened.split == "test" or each.opened.iteration >= len(state.rows))
    ]
    rubric = next((each for each in state.rubrics if each.scorers == SCORERS_VERSION), None)
    if rubric is None:
        counting = [*map(state.evaluation_of, state.kept[-2:]), *undecided]
        if not any([await _would_differ(run, each) for each in counting]):
            return
        run.journal.notice(
            "scorers",
            f"This run began with an earlier {metric.kind} scorer, which scored some outputs "
            "differently. The stored outputs that still count are scored again, with no call to "
            "the app. Iterations that were already decided keep their scores and decisions.",
        )
        number, notes = state.rubric.number + 1, state.rubric.notes
        rubric = run.journal.record(
            RubricFixed(number=number, notes=notes, scorers=SCORERS_VERSION)
        )
    for each in undecided:
        if each.opened.rubric < rubric.number:
            run.journal.record(each.opened.replace(rubric=rubric.number))
    if state.rows and state.rubric.number == rubric.number:
        await under_current_rubric(run, state.best_row)


async def _would_differ(run: Scoring, evaluation: Evaluation) -> bool:
    assert run.scorer is not None
    view = run.journal.view
    is_test = evaluation.opened.split == "test"
    cases = view.own_folder.read_cases("test") if is_test else view.cases()
    for one_pass in evaluation.passes:
        for case, stored in one_pass.scores().items():
            if output := view.output(one_pass, case):
                score = await run.scorer.score(cases[case], output.output, output.trace, [])
                if not isinstance(score, Score) or score.value != stored:
                    return True
    return False
