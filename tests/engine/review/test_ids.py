"""A label stays on the conversation that it was given to, whatever happens to the logs."""

import json
import shutil

import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.data.logs import LogOptions
from llmobs_tui.engine.jobs.census import create_census, plan_census
from llmobs_tui.engine.jobs.review_import import import_review
from llmobs_tui.engine.reports.labels import CaseLabels
from llmobs_tui.engine.review.labels import Labeller, OutputLabels
from llmobs_tui.engine.review.review import Review
from llmobs_tui.engine.store.view import RunView
from tests.engine.review.logs import called, read_review, rows_of, said, write_rows
from tests.support import cli


def save(path, *answers, **more):
    """All under the id 1, as in an app that counts afresh each day."""
    chats = ([said("user", "Hi"), said("assistant", answer)] for answer in answers)
    return write_rows(path, [{"id": 1, "messages": chat, **more} for chat in chats])


def review_of(*logs, **options):
    review = Review(logs, LogOptions(**options), author="ann")
    review.read()
    return review


def label_all(*logs, grade="fail", **options):
    review = review_of(*logs, **options)
    for case in review.spool.ids:
        review.labeller.give(Label(case, grade, review.spool.conversation(case).output))


def labelled(*logs, **options):
    """Each answer, with the observation that a review finds for it."""
    review = review_of(*logs, **options)
    observed = {case: label.observation for case, label in review.labels.current_labels.items()}
    return {review.spool.conversation(c).output: observed.get(c) for c in review.spool.ids}


def census_of(log):
    plan = plan_census([log], max_described=0, model_flags={"provider": "local"})
    return RunView.load(create_census(plan, log.parent))


@pytest.mark.parametrize("named", [None, "mine.jsonl"])
def test_files_come_and_go(tmp_path, named):
    logs, options = tmp_path / "logs", {"labels": named and tmp_path / named}
    save(logs / "b.jsonl", "first")
    save(logs / "c.jsonl", "second")
    label_all(logs, **options)
    save(logs / "a.jsonl", "new")
    assert labelled(logs, **options) == {"new": None, "first": "first", "second": "second"}
    (logs / "b.jsonl").unlink()
    assert labelled(logs, **options) == {"new": None, "second": "second"}
    assert labelled(logs / "c.jsonl", **options) == {"second": "second"}


def test_a_glob_twice_and_a_log_that_sorts_first(tmp_path):
    save(tmp_path / "b.jsonl", "first")
    label_all(*sorted(tmp_path.glob("*.jsonl")))
    review = review_of(tmp_path / "b.jsonl")
    review.write_cases(review.spool.ids)
    save(tmp_path / "a.jsonl", "new")
    assert labelled(*sorted(tmp_path.glob("*.jsonl"))) == {"new": None, "first": "first"}
    label_all(*sorted(tmp_path.glob("*.jsonl"), reverse=True))
    assert {path.name for path in tmp_path.glob("*.labels.jsonl")} == {
        "a.jsonl.labels.jsonl",
        "b.jsonl.labels.jsonl",
    }
    assert review_of(*tmp_path.glob("*.jsonl")).problems() == []
    with pytest.raises(InputError, match="holds labels"):
        review_of(tmp_path / "a.jsonl.labels.jsonl")


def test_each_label_lies_beside_its_own_log(tmp_path):
    logs = save(tmp_path / "mon" / "log.jsonl", "one"), save(tmp_path / "tue" / "log.jsonl", "two")
    label_all(*logs)
    assert [labelled(log) for log in logs] == [{"one": "one"}, {"two": "two"}]


def test_labels_by_id_alone_are_of_the_log_that_they_lie_beside(tmp_path):
    logs = save(tmp_path / "a.jsonl", "one"), save(tmp_path / "b.jsonl", "two")
    write_rows(tmp_path / "b.jsonl.labels.jsonl", [{"id": 1, "label": "fail", "observation": "b"}])
    assert labelled(*logs) == labelled(tmp_path) == {"one": None, "two": "b"}
    renamed = logs[1].rename(tmp_path / "c.jsonl")
    assert labelled(renamed) == {"two": None}
    assert "name it with --labels" in review_of(renamed).problems()[0]


def test_a_rotated_log_keeps_its_labels_and_an_undo_follows_it(tmp_path):
    label_all(log := save(tmp_path / "a.jsonl", "first"))
    old = log.rename(tmp_path / "a.1.jsonl")
    save(log, "new")
    assert labelled(log, old) == {"new": None, "first": "first"}
    review = review_of(old)
    review.labeller.give(Label("1", "pass", "Fine after all."))
    assert labelled(log, old)["first"] == "Fine after all."
    review.labeller.undo()
    assert labelled(log, old)["first"] == "first"


def test_labels_of_another_question_stay_apart(tmp_path):
    log = save(tmp_path / "a.jsonl", "first")
    label_all(log, labels=tmp_path / "tone.labels.jsonl")
    assert labelled(log) == {"first": None}


def test_labels_follow_an_import_to_another_folder(tmp_path):
    label_all(save(tmp_path / "a.jsonl", "first", "second"))
    (tmp_path / "out").mkdir()
    for _ in range(2):
        cli("import", "a.jsonl", "-o", "out/all.jsonl", cwd=tmp_path)
    imported = tmp_path / "out" / "all.jsonl"
    assert labelled(imported) == {"first": "first", "second": "second"}
    assert len(rows_of(tmp_path / "out" / "all.jsonl.labels.jsonl")) == 2
    label_all(tmp_path / "a.jsonl")
    label_all(imported, grade="pass")
    cli("import", "a.jsonl", "-o", "out/all.jsonl", cwd=tmp_path)
    assert review_of(imported).tally().failed == 0  # the later word stands
    both = review_of(tmp_path / "a.jsonl", imported).tally()
    assert (both.conversations, both.reviewed, both.rate.covers) == (2, 2, 2)


@pytest.mark.parametrize(
    ("row", "count"),
    [
        (lambda n: {"id": n, "messages": [said("user", f"{n}?")]}, 10),
        (lambda n: {"messages": [said("user", f"{n}?")]}, 10),
        (lambda n: {"id": n, "messages": [said("user", "Hi")]}, 10),
        (lambda n: {"id": 1, "time": n, "messages": [said("user", "Hi")]}, 10),
        (lambda n: {"messages": [said("user", "Hi")]}, 10),
    ],
    ids=["ids", "no ids", "the same words", "the same id", "nothing to tell them apart"],
)
def test_where_logs_overlap_a_conversation_counts_once(tmp_path, row, count):
    first = write_rows(tmp_path / "a.jsonl", map(row, range(10)))
    second = write_rows(tmp_path / "b.jsonl", map(row, range(5, 10)))
    review = review_of(second, first)
    review.labeller.give(Label(review.spool.ids[0], "pass"))
    assert (review.tally().conversations, review.tally().reviewed) == (count, 1)
    assert review_of(first, second).tally().reviewed == 1


def acted(*calls, result="ok", **more):
    steps = [called(*calls), said("tool", result, tool_call_id=calls[0][0])]
    return {"id": 1, "input": "Help", "trace": steps, "output": "Done.", **more}


REFUND = ("a", "refund", {"sum": 10, "to": "card"})


@pytest.mark.parametrize(
    ("now", "is_same"),
    [
        (acted(("b", "refund", {"to": "card", "sum": 10}), score=1), True),
        (acted(("a", "delete_account", {"user": 9})), False),
        (acted(("a", "refund", {"sum": 1000, "to": "card"})), False),
        (acted(REFUND, result="Error: declined"), False),
        (acted(REFUND, error="Timeout"), False),
    ],
)
def test_a_pass_is_of_the_tool_calls_that_were_seen(tmp_path, now, is_same):
    label_all(log := write_rows(tmp_path / "a.jsonl", [acted(REFUND)]), grade="pass")
    write_rows(log, [now])
    assert review_of(log).tally().reviewed == is_same


def test_a_trace_that_is_no_chat_was_seen_too(tmp_path):
    row = {"id": 1, "input": "Help", "trace": [{"tool": "refund"}], "output": "Done."}
    label_all(log := write_rows(tmp_path / "a.jsonl", [row]), grade="pass")
    write_rows(log, [row | {"trace": [{"tool": "delete_account"}]}])
    assert labelled(log) == {"Done.": None}


@pytest.mark.parametrize(("grade", "kept"), [("fail", "first"), ("pass", None)])
@pytest.mark.parametrize("seen", [None, "2:1aceb7d016f0"], ids=["now", "as released"])
def test_what_a_conversation_gained_since_is_unreviewed(tmp_path, grade, kept, seen):
    label_all(log := save(tmp_path / "a.jsonl", "first"), grade=grade)
    if seen:
        row = {"id": 1, "label": grade, "observation": "first", "seen": seen}
        write_rows(tmp_path / "a.jsonl.labels.jsonl", [row])
    assert labelled(log) == {"first": "first"}
    row = json.loads(log.read_text())
    row["messages"] += [said("user", "And?"), said("assistant", "more")]
    write_rows(log, [row])
    assert labelled(log) == {"more": kept}
    assert review_of(log).tally().rate is None


@pytest.mark.parametrize("ids", [("id,", "1,"), ("", "")], ids=["own", "derived"])
def test_a_first_label_in_a_census_does_not_pass_to_the_next_results(tmp_path, ids):
    (log := tmp_path / "a.csv").write_text("{}input,output,score\n{}Hi,old,1\n".format(*ids))
    view = census_of(log)
    [case] = view.cases()
    CaseLabels(view).labeller.give(Label(case, "fail", "old", random=False))
    assert labelled(log) == {"old": "old"}
    log.write_text(log.read_text().replace("old", "new"))
    assert labelled(log) == {"new": None}
    assert "now read otherwise" in census_of(log).state.warnings[0]

    # Nor does a label of those reach the census of the old ones.
    label_all(log, grade="pass")
    assert CaseLabels(view).labeller.own(case).observation == "old"


def test_a_colleagues_labels_are_imported_onto_what_they_saw(tmp_path):
    ours = write_rows(tmp_path / "a.jsonl", [acted(REFUND, score=1), acted(REFUND, id=2, score=1)])
    theirs = [acted(REFUND), acted(("a", "other", {}), id=2)]
    label_all(write_rows(tmp_path / "bo" / "b.jsonl", theirs))
    view, sent = census_of(ours), tmp_path / "bo" / "b.jsonl.labels.jsonl"
    summary = import_review(sent, view)
    assert (summary.labels, len(summary.skipped)) == (1, 1)
    assert import_review(sent, view).already_there == 1
    shutil.rmtree(tmp_path / "bo")
    assert [*review_of(ours).labels.current_labels] == ["1"]
    write_rows(ours, [acted(("a", "delete_account", {}))])
    assert review_of(ours).tally().reviewed == 0


def test_an_undone_label_stays_undone_when_the_file_is_made_a_table(tmp_path):
    review = read_review(log := save(tmp_path / "a.jsonl", "first"))
    review.labeller.give(Label("1", "pass"))
    review.labeller.undo()
    (table := tmp_path / "t.json").write_text(json.dumps(rows_of(review.labels.path)))
    assert review_of(log, labels=table).tally().reviewed == 0


def test_a_typed_label_whose_id_is_in_two_logs_goes_to_neither(tmp_path):
    logs = save(tmp_path / "a.jsonl", "Monday"), save(tmp_path / "b.jsonl", "Tuesday")
    (table := tmp_path / "typed.csv").write_text("id,label\n1,pass\n")
    review = review_of(*logs, labels=table)
    assert not review.labels.current_labels and "several logs" in review.labels.warnings()[0]


def exported(path, turns, **more):
    chat = [said(role, f"{n}") for n in range(turns) for role in ("user", "assistant")]
    return write_rows(path, [{"id": "a", "messages": chat, **more}])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ({"turns": 1, "tokens": 9}, {"turns": 2, "tokens": 20}, [(4, None)]),
        ({"turns": 1}, {"turns": 1, "score": 0}, [(2, 0)]),
        ({"turns": 1, "exported_at": "Monday"}, {"turns": 1, "exported_at": "Friday"}, [(2, None)]),
        ({"turns": 1, "trial": 0}, {"turns": 1, "trial": 1}, [(2, None)] * 2),
        ({"turns": 1, "score": 0}, {"turns": 2, "score": 1}, [(2, 0), (4, 1)]),
        ({"turns": 1, "error": "Timeout"}, {"turns": 2}, [(2, None), (4, None)]),
    ],
)
def test_a_conversation_in_two_exports_counts_once(tmp_path, first, second, kept, order):
    logs = exported(tmp_path / "a.jsonl", **first), exported(tmp_path / "b.jsonl", **second)
    spool = review_of(*logs[::order]).spool
    assert sorted((len(c.messages), c.score) for c in map(spool.conversation, spool.ids)) == kept


def test_a_first_label_on_a_census_reaches_its_log_after_that_was_renamed(tmp_path):
    log = save(tmp_path / "log.jsonl", "Bad", score=0)
    view = census_of(log)
    renamed = log.rename(tmp_path / "log.1.jsonl")
    Labeller(OutputLabels(view).file, "ann").give(Label("1", "fail", "Rude"))
    assert labelled(renamed) == {"Bad": "Rude"}
