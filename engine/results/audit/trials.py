"""A run's trials against their evidence: what each probe showed, what was traced, what stayed."""

from collections.abc import Iterator

from llmobs_tui.engine.domain.results import Finding, error
from llmobs_tui.engine.domain.trial import Trial
from llmobs_tui.engine.results.audit.differences import differences
from llmobs_tui.engine.search.probing import findings_of
from llmobs_tui.engine.search.quoting import quoted_cases
from llmobs_tui.engine.search.tracing import HarmTrace
from llmobs_tui.engine.store.view import RunView

_SOURCE = "the recorded scores give"
_WITHOUT_RESULTS = ("no_proposal", "declined", "unusable", "repeat", "budget")


def check_trials(view: RunView) -> Iterator[Finding]:
    """Raises `LookupError` where the log lacks the evidence."""
    for trial in view.state.trials:
        if trial.outcome != "open" and trial.findings.cause not in _WITHOUT_RESULTS:
            yield from _check_probes(view, trial)
    for iteration in view.state.stacks:
        yield from _check_stacks(view, iteration)


def _check_probes(view: RunView, trial: Trial) -> Iterator[Finding]:
    name, diff = f"events.jsonl, trial {trial.number}", view.state.trial_changes[trial.number].diff
    stated = trial.findings.model_dump() | {"quoted": trial.quoted}
    derived = findings_of(view, trial).model_dump(exclude={"detail"})
    derived["quoted"] = quoted_cases(diff, view.cases().values())
    yield from differences(name, stated, derived, _SOURCE)


def _check_stacks(view: RunView, iteration: int) -> Iterator[Finding]:
    state, name = view.state, f"events.jsonl, iteration {iteration}"
    stacks, trials = state.stacks[iteration], state.trials_of(iteration)
    if stacks[0].trials != [each.number for each in trials if each.findings.cause is None]:
        yield error(f"{name}: its stack is not the trials that passed their probes.")
    if stacks[-1].trials != [each.number for each in trials if each.outcome == "accepted"]:
        yield error(f"{name}: its last stack leaves out a trial with no cause.")
    row = next((row for row in state.rows if row.iteration == iteration), None)
    if (
        row
        and row.evaluation is not None
        and state.evaluation_of(row).version != stacks[-1].version
    ):
        yield error(f"{name}: its score is of another version than its stack.")
    harmful = set()
    if traced := state.traces.get(iteration):
        if (scoring := state.find_evaluation(stacks[0].version)) is None:
            raise LookupError
        effects = HarmTrace(view, iteration, scoring).effects()
        stated, derived = ([e.model_dump() for e in each] for each in (traced.effects, effects))
        yield from differences(f"{name}, the trace", stated, derived, _SOURCE)
        harmful = {each.trial for each in effects if each.net < 0}
    for trial in trials:
        if trial.cause == "traced" and trial.number not in harmful:
            yield error(f"{name} drops trial {trial.number}, to which no harm was traced.")
