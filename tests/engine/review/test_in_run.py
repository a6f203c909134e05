import pytest

from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.results import ConversationCounts
from llmobs_tui.engine.review.agreement import judge_beside_verdict
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.journal import Journal
from tests.engine.review.logs import said
from tests.support import empty_run

OPENED = ev.EvaluationOpened(number=0, sha="", split="val", iteration=0, case_count=3, passes=2)


def score_all(journal, revision, **scores):
    for rep in range(2):
        for case, score in scores.items():
            journal.record(
                ev.ScoreRecorded(
                    evaluation=0, case=case, rep=rep, scoring_revision=revision, score=score
                )
            )


@pytest.mark.parametrize(
    ("trace", "other", "is_same"),
    [
        ([{"tool": "refund", "span_id": 1}], [{"tool": "refund", "span_id": 2}], True),
        ([{"tool": "refund"}], [{"tool": "delete_account"}], False),
        ([said("assistant", "Sorry."), said("user", "Ok")], [said("assistant", "No!")] * 2, False),
    ],
)
def test_a_label_of_an_output_is_of_the_way_to_it_too(tmp_path, trace, other, is_same):
    with Journal.open(empty_run(tmp_path)) as journal:
        journal.record(OPENED)
        for rep, steps in enumerate((trace, other)):
            journal.record(
                ev.OutputRecorded(evaluation=0, case="a", rep=rep, output="Done.", trace=steps)
            )
        labels, (first, second) = OutputLabels(journal.view), journal.state.evaluations[0].passes
        labels.file.append(Label(labels.id_of(first, "a"), "pass"))
        assert (labels.label_of(second, "a") is not None) == is_same


def test_a_label_of_a_whole_conversation_is_of_its_tools_results(tmp_path):
    with Journal.open(empty_run(tmp_path)) as journal:
        journal.record(OPENED)
        for rep, result in enumerate(("ok", "Error: declined")):
            said_there = {"output": "Done.", "trace": [said("tool", result, origin="invented")]}
            event = ev.OutputRecorded(evaluation=0, case="a", rep=rep, **said_there)
            journal.record(event.replace(conversation=ConversationCounts(turns=1)))
        labels, passes = OutputLabels(journal.view), journal.state.evaluations[0].passes
        assert len({labels.id_of(each, "a") for each in passes}) == 2


def test_agreement_counts_an_output_once_and_is_kept_by_rubric(tmp_path):
    with Journal.open(empty_run(tmp_path, judged=True)) as journal:
        view = journal.view
        journal.record(OPENED)
        for rep in range(2):
            for case in "abc":
                journal.record(ev.OutputRecorded(evaluation=0, case=case, rep=rep, output=case))
        score_all(journal, 0, a=1, b=1, c=0)
        assert judge_beside_verdict(view).startswith("The judge is unchecked")

        labels, first = OutputLabels(view), view.state.evaluations[0].passes[0]
        labels.file.append(Label(labels.id_of(first, "a"), "pass"))
        labels.file.append(Label(labels.id_of(first, "c"), "fail"))
        labels.file.append(Label(labels.id_of(first, "b"), "fail"))
        before = "2 of 3 labels (1 of 1 passes, 1 of 2 failures, kappa 0.40)"
        assert judge_beside_verdict(view) == (
            f"The judge agrees with {before}. That is too few to tell how good it is."
        )

        journal.record(ev.ScoringRevised(number=1, notes=["b is wrong."]))
        journal.record(OPENED.replace(scoring_revision=1))
        assert judge_beside_verdict(view).startswith("No output that the judge scored with its")
        score_all(journal, 1, a=1, b=0, c=0)
        words = judge_beside_verdict(view)
    assert words.startswith("The judge agrees with 3 of 3 labels")
    assert words.endswith(f"With earlier notes it agreed with {before}.")
