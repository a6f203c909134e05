"""A run told event by event, with frozen times and ids, for screens to show."""

from contextlib import closing

from llmobs_tui.engine.core.buckets import Bucket, Description
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.files import LineAppender
from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.core.results import FinalResult, IterationRow
from llmobs_tui.engine.core.stats import Pair, distribution_of, paired_test
from llmobs_tui.engine.datadog.outbox import Receipt, append_receipt
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.evaluation import case_mean, pass_means
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.journal import begin_log, write_cases
from llmobs_tui.engine.store.view import RunView

RUN_ID = "20260105-090000-ab12"
START, NOW = "2026-01-05T09:00:00.000Z", "2026-01-05T09:01:40.000Z"
SECRET = "held-out ticket"
# Text, the right route, the wrong one, and the bucket of a case that gets it wrong.
KINDS = [
    ("Where is my refund for order {}?", "refund_status", "card_arrival", "refund-read-as-card"),
    ("Freeze card {} and send a new one", "card_lost", "card_freeze", "two-requests-in-one"),
    ("Why was top-up {} taken twice?", "top_up_failed", "extra_fee", "top-up-read-as-fee"),
    ("How do I change PIN {}?", "change_pin", "pin_blocked", "change-read-as-blocked"),
]
DIFF = """\
diff --git a/router.py b/router.py
index 1111111..2222222 100644
--- a/router.py
+++ b/router.py
@@ -4,3 +4,5 @@ def route(text):
     words = text.lower().split()
-    if "where" in words:
+    if "refund" in words:
+        return "refund_status"
+    if "where" in words:
         return "card_arrival"
"""
# A model's proposal for the project of tests/projects.py.
EDIT = {
    "summary": "Route parcels.",
    "edits": [{"path": "rules.txt", "old": "billing", "new": "billing\nparcel shipping"}],
}


def tickets(prefix, count, tail=""):
    kinds = (KINDS[number % 4] for number in range(count))
    return [
        Case(f"{prefix}-{100 + number}", text.format(4000 + number) + tail, right)
        for number, (text, right, _, _) in enumerate(kinds)
    ]


def ids(kind, count, prefix="t", skip=0):
    return {f"{prefix}-{100 + kind + 4 * index}" for index in range(skip, skip + count)}


BASELINE_FAILS = ids(0, 12) | ids(1, 8) | ids(2, 5)
BETTER_FAILS = ids(0, 1) | ids(1, 8) | ids(2, 5) | ids(3, 1)
WORSE_FAILS = BETTER_FAILS | ids(3, 4)
DESCRIBED = ids(0, 6) | ids(1, 4) | ids(2, 2)
FLAKY, UNSCORED = "t-159", "t-155"


class Story:
    def __init__(self, parent, *, run_id=RUN_ID, val=None, subfolder="runs", **created):
        self.folder = RunFolder(parent / ".auto_experiment" / subfolder / run_id)
        self.folder.path.mkdir(parents=True)
        self.cases = {"val": val or tickets("t", 60), "test": tickets("h", 40, f" ({SECRET})")}
        for split, cases in self.cases.items():
            write_cases(self.folder, split, cases)
        fields = {
            "name": "support-router",
            "goal": "Route each ticket to the right team.",
            "evaluators": "1 if the route equals the label, else 0.",
            "max_iterations": 5,
            "judged": True,
            "models": dict.fromkeys(("judge", "describer", "proposer"), "openai:small"),
            "config": {"budget": {"max_calls": 5000}},
            "base_branch": "main",
            "start_sha": "a1" * 20,
            "branch": f"auto-experiment/{run_id}",
            "files": ["router.py"],
            "val_count": len(self.cases["val"]),
            "test_count": 40,
        }
        begin_log(self.folder, ev.RunCreated(id=run_id, time=START, **fields | created))
        self.inbox = Inbox(self.folder.inbox)
        self._evaluations = self._revision = 0
        self._own_view = self.view()

    @property
    def state(self):
        self._own_view.refresh()
        return self._own_view.state

    def view(self):
        return RunView.attach(self.folder)

    def tell(self, *events):
        with closing(LineAppender(self.folder.events)) as log:
            for event in events:
                log.append(event.model_dump_json())
        return self

    def evaluate(self, iteration, fails, *, split="val", done=None, quirks=False, outputs=None):
        self._evaluations += 1
        number, cases = self._evaluations, self.cases[split]
        opened = {"sha": f"b{iteration}" * 20, "split": split, "iteration": iteration}
        opened |= {"case_count": len(cases), "passes": 2, "scoring_revision": self._revision}
        events = [ev.EvaluationOpened(number=number, **opened)]
        jobs = [(rep, *each) for rep in range(2) for each in enumerate(cases)]
        for rep, index, case in jobs[:done]:
            where = {"evaluation": number, "case": case.id, "rep": rep}
            is_wrong = case.id in fails or (quirks and (case.id, rep) == (FLAKY, 0))
            output = KINDS[index % 4][2] if is_wrong else case.expected
            output = (outputs or {}).get(case.id, output)
            events.append(ev.CallStarted(role="app"))
            if quirks and case.id == UNSCORED:
                events.append(ev.OutputRecorded(error="KeyError: 'pin'", **where))
                continue
            reason = "The route differs from the label." if is_wrong else "The route is right."
            events += [
                ev.OutputRecorded(output=output, trace={"rule": index % 4}, **where),
                ev.CallStarted(role="judge"),
                ev.CallCharged(role="judge", input_tokens=300, output_tokens=20, usd=0.001),
                ev.ScoreRecorded(
                    score=float(not is_wrong),
                    justification=reason,
                    scoring_revision=self._revision,
                    **where,
                ),
            ]
        self.tell(*events)
        return number

    def compare(self, before, after, split="val"):
        passes = [self.state.evaluations[n].passes for n in (before, after)]
        means = ((c.id, *(case_mean(each, c.id) for each in passes)) for c in self.cases[split])
        pairs = [Pair(*each) for each in means if None not in each]
        fixed = [pair.unit for pair in pairs if pair.before < 1 <= pair.after]
        return paired_test(pairs), fixed, [p.unit for p in pairs if p.after < 1 <= p.before]

    def decide(self, iteration, evaluation, decision, basis, against=None, **fields):
        passes = self.state.evaluations[evaluation].passes
        if against:
            paired, fixed, broken = self.compare(against, evaluation)
            fields |= {"paired": paired, "fixed": fixed, "broken": broken, "delta": paired.delta}
        row = IterationRow(
            iteration=iteration,
            decision=decision,
            basis=basis,
            evaluation=evaluation,
            compared_with=against,
            runs=2,
            scoring_revision=self._revision,
            after_score=sum(pass_means(passes)) / 2,
            scored=passes[-1].scored,
            errors=passes[-1].errors,
            score_distribution=distribution_of(passes[-1].scores().values()),
            **fields,
        )
        return self.tell(ev.IterationDecided(row=row))

    def describe(self, cases, iteration=0):
        for case in sorted(cases):
            text, right, wrong, _ = KINDS[int(case[2:]) % 4]
            words = f"Asked “{text.format('N')}” and was routed to {wrong}; {right} was wanted."
            description = Description(
                id=case, text=words, author="openai:small", iteration=iteration
            )
            self.tell(
                ev.CallStarted(role="describer"),
                ev.CallCharged(role="describer", input_tokens=200),
                ev.CaseDescribed(description=description),
            )
        return self

    def group(self, cases):
        buckets = [
            Bucket(key=tag, tag=tag, definition=f"{right} is taken for {wrong}.", members=members)
            for kind, (_, right, wrong, tag) in enumerate(KINDS)
            if (members := sorted(cases & ids(kind, 15)))
        ]
        return self.tell(ev.CensusGrouped(buckets=buckets, author="openai:small"))

    def begin(self, iteration, target, summary=None):
        """An iteration that has no trials, as an upstream run's has none."""
        self.tell(ev.IterationStarted(iteration=iteration, time=START))
        change = {"sha": f"b{iteration}" * 20, "author": "openai:small", "diff": DIFF}
        if summary:
            self.tell(ev.ChangeProposed(iteration=iteration, summary=summary, **change))
        return {"target": target, "change": summary or "", "author": "openai:small"}

    def baseline(self, **options):
        self.decide(0, self.evaluate(0, BASELINE_FAILS, **options), "baseline", "baseline")
        opened = ev.CensusOpened(iteration=0, evaluation=1, rep=1, failing=sorted(BASELINE_FAILS))
        return self.tell(opened)

    def with_census(self):
        return self.baseline().describe(DESCRIBED).group(DESCRIBED)

    def with_iterations(self):
        """One change kept, one discarded and one that could not be tried."""
        self.with_census()
        self.inbox.add(Note(text="A top-up is a deposit, not a fee.", time=START))
        self.tell(ev.NotesUsed(seen=1, role="judge", iteration=1))
        about = self.begin(1, "refund-read-as-card", "Look for “refund” before “where”.")
        self.decide(
            1, self.evaluate(1, BETTER_FAILS, quirks=True), "kept", "significant", 1, **about
        )
        self.tell(ev.CensusOpened(iteration=1, evaluation=2, rep=1, failing=sorted(BETTER_FAILS)))
        self.describe(ids(3, 1), 1).group((DESCRIBED & BETTER_FAILS) | ids(3, 1))
        about = self.begin(2, "two-requests-in-one", "Route by the last request.")
        self.decide(2, self.evaluate(2, WORSE_FAILS), "discarded", "within_noise", 2, **about)
        about = self.begin(3, "two-requests-in-one")
        nothing = {"decision": "no_change", "after_score": 0.737, "error": "The reply was cut off."}
        return self.tell(ev.IterationDecided(row=IterationRow(iteration=3, **nothing, **about)))

    def with_a_kinder_judge(self):
        """A note lifts the baseline by 0.2. Then one change is kept and one discarded."""
        self.with_census()
        self._revision, fails = 1, BASELINE_FAILS - ids(0, 12)
        opened = self.state.evaluations[1].opened
        self.tell(
            ev.ScoringRevised(number=1, notes=["Refunds arrive on the card."]),
            opened.model_copy(update={"scoring_revision": 1}),
            *(
                ev.ScoreRecorded(
                    evaluation=1, case=c.id, rep=rep, scoring_revision=1, score=c.id not in fails
                )
                for rep in range(2)
                for c in self.cases["val"]
            ),
            ev.Rejudged(iteration=0, scoring_revision=1, before=35 / 60, after=47 / 60),
        )
        about = self.begin(1, "top-up-read-as-fee", "Treat top-ups as deposits.")
        self.decide(1, self.evaluate(1, ids(1, 8)), "kept", "significant", 1, **about)
        about = self.begin(2, "two-requests-in-one", "Route by the last request.")
        return self.decide(2, self.evaluate(2, fails), "discarded", "within_noise", 2, **about)

    def midway(self):
        aim = dict.fromkeys(("target", "target_key"), "top-up-read-as-fee")
        change = {"sha": "b4" * 20, "author": "openai:small", "diff": DIFF}
        self.with_iterations().tell(
            ev.IterationStarted(iteration=4, time=START),
            ev.TrialStarted(number=1, iteration=4, time=START, parent=1, **aim),
            ev.ChangeProposed(iteration=4, trial=1, summary="Treat top-ups as deposits.", **change),
        )
        self.inbox.add(Note(text="A frozen card is not a lost card.", time=NOW))
        self.tell(ev.PhaseEntered(time=START, phase="scoring", total=120))
        self.evaluate(4, BETTER_FAILS - ids(2, 5), done=50)
        return self

    def concluded(self):
        self.with_iterations()
        before = self.evaluate(0, ids(0, 9, "h") | ids(1, 5, "h"), split="test")
        after = self.evaluate(1, ids(1, 5, "h"), split="test")
        paired, fixed, broken = self.compare(before, after, "test")
        result = FinalResult(
            verdict="improved",
            held_out=paired,
            held_out_evaluations=(before, after),
            held_out_fixed=fixed,
            held_out_broken=broken,
            baseline_score=35 / 60,
            best_score=0.737,
            best_iteration=1,
            best_sha="b1" * 20,
            stop_reason="plateau (deltas within noise)",
            warnings=["The judge passed 1 of 2 empty answers."],
        )
        return self.tell(
            ev.JudgeChecked(probe="reference", case="t-100", score=1, passed=True),
            ev.JudgeChecked(probe="empty", case="t-100", score=0, passed=True),
            ev.JudgeChecked(
                probe="empty", case="t-101", score=1, justification="Fine.", passed=False
            ),
            ev.Noticed(key="judge", message=result.warnings[0]),
            ev.LoopEnded(stop_reason=result.stop_reason),
            ev.RunConcluded(result=result),
        ).ended("completed")

    def ended(self, status, reason=""):
        return self.tell(ev.StatusChanged(time=NOW, status=status, reason=reason))

    def with_datadog(self):
        sent = {"time": START, "destination": "127.0.0.1:8126", "bytes": 9000, "seconds": 0.02}
        good = {"status_code": 202, "attempts": 1, "ok": True, "retriable": False}
        bad = {"status_code": 429, "attempts": 3, "ok": False, "retriable": True, "error": "429"}
        append_receipt(
            self.folder.outbox, Receipt(key="a", kind="evals", rows=1000, **sent, **good)
        )
        append_receipt(self.folder.outbox, Receipt(key="b", kind="spans", rows=50, **sent, **bad))
        backend = {"backend_used": "pup", "backend_version": "1.8.0", "backend_fallback": True}
        return self.tell(ev.BackendRecorded(data_note="Loaded by REST paging.", **backend))
