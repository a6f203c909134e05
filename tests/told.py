"""An evaluation and a run of trials for screens and reports to show, the same each time."""

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.view import RunView
from tests.fakes.simulation import Scripted, begin, finish_run
from tests.tui.screens.story import KINDS, Story, ids, tickets

# By variant: the cases that it gets wrong, and the dollars and seconds of a call.
VARIANTS = {
    "default": (ids(0, 2), 0.0004, 0.8),
    "small": (ids(0, 2) | ids(1, 9), 0.00004, 0.2),
    "verbose": (ids(0, 3), 0.0009, 1.9),
}
COSTLIEST = "t-107"
SETTINGS = {
    "data": {"slices": ["channel"]},
    "metrics": [{"name": "polite", "callable": "checks:polite"}, {"name": "price", "cost": True}],
    "gate": {"min_score": 0.9, "must_pass": "critical"},
}


class Evaluation(Story):
    def __init__(self, parent, cases=None, variants=VARIANTS, **created):
        cases = cases or [
            Case(
                case.id,
                case.input,
                case.expected,
                metadata={"channel": ["mail", "chat"][n % 2], "critical": n == 1},
            )
            for n, case in enumerate(tickets("t", 40))
        ]
        fields = {
            "kind": "evaluation",
            "mode": "evaluate",
            "config": SETTINGS,
            "judged": False,
            "models": {},
        }
        fields |= {"goal": "", "test_count": 0, "max_iterations": None, "branch": None}
        super().__init__(parent, val=cases, subfolder="evaluations", **fields | created)
        self.variants = variants
        for number, name in enumerate(variants):
            opened = {"sha": "", "split": "val", "case_count": len(cases), "passes": 1}
            self.tell(
                ev.VersionAdded(version=Version(number=number, sha="", name=name)),
                ev.EvaluationOpened(number=number, iteration=number, version=number, **opened),
            )

    def score(self, name, part=slice(None), trace=None):
        fails, usd, seconds = self.variants[name]
        events = []
        for index, case in list(enumerate(self.cases["val"]))[part]:
            where = {"evaluation": list(self.variants).index(name), "case": case.id, "rep": 0}
            is_wrong, size = case.id in fails, 3 if case.id == COSTLIEST else 1
            usage = {"cost_usd": usd * size, "input_tokens": 90 * size, "output_tokens": 10}
            output = KINDS[index % 4][2] if is_wrong else case.expected
            events += [
                ev.CallStarted(role="app"),
                ev.OutputRecorded(output=output, trace=trace, seconds=seconds, **usage, **where),
                ev.ScoreRecorded(
                    score=not is_wrong,
                    metrics={"polite": index != 6},
                    reasons={"polite": "=No greeting." if index == 6 else "It greets."},
                    **where,
                ),
            ]
        return self.tell(*events)

    def whole(self, **options):
        for name in self.variants:
            self.score(name, **options)
        return self.ended("completed")


def run_of_trials(parent):
    """One round: two trials are kept, one fixes nothing, and one breaks more than it fixes."""
    folder = begin(parent, metrics=[{"name": "price", "cost": True, "max": 0.01}])
    finish_run(folder, Scripted("+5 +6", "nothing", "+7 +8 -0 -1 -2 -3", "+8 +9 $2", cost=0.0002))
    return RunView.load(folder)
