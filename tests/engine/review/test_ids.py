"""A label stays on the conversation that it was given to, whatever happens to the logs."""

import json

import pytest

from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.data.logs import LogOptions
from llmobs_tui.engine.data.results import read_results
from llmobs_tui.engine.evaluation.scorers.text import exact
from tests.engine.review.logs import read_review, said


def save(path, *answers):
    """All under the id 1, as in an app that counts afresh each day."""
    rows = [{"id": 1, "messages": [said("user", "Hi"), said("assistant", a)]} for a in answers]
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def label_all(logs, **options):
    review = read_review(logs, options=LogOptions(**options))
    for case in review.spool.ids:
        review.labeller.give(Label(case, "fail", review.spool.conversation(case).output))


def labelled(logs, **options):
    """Each answer, with the observation that a review finds for it. A census must agree."""
    review = read_review(logs, options=LogOptions(**options))
    answers = {case: review.spool.conversation(case).output for case in review.spool.ids}
    assert {
        r.case.id: r.output for r in read_results([logs], LogOptions(**options), exact).results
    } == answers
    observed = {case: label.observation for case, label in review.labels.current_labels.items()}
    return {answer: observed.get(case) for case, answer in answers.items()}


@pytest.mark.parametrize("named", [None, "mine.jsonl"])
def test_files_come_and_go(tmp_path, named):
    logs, options = tmp_path / "logs", {"labels": named and tmp_path / named}
    save(logs / "b.jsonl", "first")
    save(logs / "c.jsonl", "second")
    label_all(logs, **options)
    save(logs / "a.jsonl", "new", "new")
    assert labelled(logs, **options) == {"new": None, "first": "first", "second": "second"}
    (logs / "b.jsonl").unlink()
    assert labelled(logs, **options) == {"new": None, "second": "second"}
    (logs / "a.jsonl").unlink()
    assert labelled(logs, **options) == {"second": "second"}


def test_a_conversation_that_goes_on_keeps_its_label(tmp_path):
    save(log := tmp_path / "a.jsonl", "first")
    label_all(log)
    row = json.loads(log.read_text())
    row["messages"] += [said("user", "And?"), said("assistant", "more")]
    log.write_text(json.dumps(row))
    assert labelled(log) == {"more": "first"}


@pytest.mark.parametrize("ids", [("id,", "1,"), ("", "")], ids=["own", "derived"])
def test_a_label_does_not_pass_to_the_next_results_under_the_same_name(tmp_path, ids):
    (log := tmp_path / "a.csv").write_text("{}input,output,score\n{}Hi,old,1\n".format(*ids))
    label_all(log)
    assert labelled(log) == {"old": "old"}
    log.write_text(log.read_text().replace("old", "new"))
    assert labelled(log) == {"new": None}
    assert "given to other messages" in read_results([log], LogOptions(), exact).warnings[0]


def test_an_undone_label_stays_undone_when_the_file_is_made_a_table(tmp_path):
    save(log := tmp_path / "a.jsonl", "first")
    review = read_review(log)
    review.labeller.give(Label("1", "pass"))
    review.labeller.undo()
    (table := tmp_path / "t.json").write_text(json.dumps([r.to_row() for r in review.labels.rows]))
    assert read_review(log, options=LogOptions(labels=table)).tally().reviewed == 0
