"""How far a re-run can be trusted: what was simulated, and how well it reproduces the logs."""

from collections import Counter
from dataclasses import dataclass, field

from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.store.evaluation import Evaluation, Pass
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView


@dataclass(frozen=True)
class Reproduction:
    """What became of the cases that passed in the logs, or of those that failed."""

    same: list[str] = field(default_factory=list)  # in most of their scored passes
    different: list[str] = field(default_factory=list)
    unscored: list[str] = field(default_factory=list)

    @property
    def total(self) -> int:
        return len(self.same) + len(self.different) + len(self.unscored)


@dataclass(frozen=True)
class Fidelity:
    evaluation: Evaluation  # of the unchanged app: the baseline, the default or the first commit
    passed: Reproduction
    failed: Reproduction
    totals: Counter[str]


def fidelity_of(view: RunView) -> Fidelity | None:
    """None until the unchanged app is scored, and where nothing is labelled or simulated."""
    state, cases = view.state, view.cases()
    evaluation = state.find_evaluation(state.versions[0]) if state.versions else None
    if evaluation is None or not state.calls_app:
        return None
    passes = evaluation.passes
    if any(each.scored + each.errors < len(cases) for each in passes):
        return None
    logged = {True: Reproduction(), False: Reproduction()}
    for case in cases.values():
        # No case passes or fails by what its answer costs.
        if case.logged_pass is None or state.settings.scorer.usage:
            continue
        scores = [score for each in passes if (score := each.score(case.id)) is not None]
        agreeing = sum(state.objective.fails(score) != case.logged_pass for score in scores)
        group = logged[case.logged_pass]
        if not scores:
            group.unscored.append(case.id)
        else:
            (group.same if 2 * agreeing > len(scores) else group.different).append(case.id)
    if not (logged[True].total or logged[False].total or simulation_note(state)):
        return None
    return Fidelity(evaluation, logged[True], logged[False], conversation_totals(passes))


def conversation_totals(passes: list[Pass]) -> Counter[str]:
    """By field of `ConversationCounts`. Empty where no conversation was run."""
    totals: Counter[str] = Counter()
    for each in passes:
        totals.update(each.conversations)
    return totals


def cases_with(view: RunView, passes: list[Pass], name: str) -> list[str]:
    """Those that add to one of the totals, most first. Reads every output."""
    counts: Counter[str] = Counter()
    for one_pass in passes:
        for case in view.cases():
            if (output := view.output(one_pass, case)) and output.conversation:
                counts[case] += getattr(output.conversation, name)
    return [case for case, count in counts.most_common() if count]


def simulation_note(state: RunState) -> str:
    """A sentence for any result or verdict. Empty where nothing was simulated."""
    scored = [each for each in state.evaluations.values() if each.opened.purpose == "score"]
    held_out = [each for each in scored if each.opened.split == "test"]
    conversation, did = state.settings.conversation, []
    if conversation and conversation.replay == "simulated":
        did.append("played the user")
    if len(held_out) == 2:
        old, new = (conversation_totals(each.passes) for each in held_out)
        if old["invented"] or new["invented"]:
            did.append(
                f"invented {_invented(old)} for the baseline, {_invented(new)} for the change"
            )
    elif (totals := conversation_totals([p for each in scored for p in each.passes]))["invented"]:
        did.append(f"invented {_invented(totals)}")
    return f"This rests on simulation: a model {' and '.join(did)}." if did else ""


def _invented(totals: Counter[str]) -> str:
    return f"{totals['invented']:,} of {counted(totals['tool_calls'], 'tool result')}"
