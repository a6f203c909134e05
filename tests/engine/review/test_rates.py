"""A rate is of the conversations that its labels were drawn from."""

import os

import pytest

from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.review.review import Queue
from tests.engine.review.logs import read_review, rows_of, said, write_rows


def chats(kind, count):
    return [
        {"id": f"{kind}-{n}", "messages": [said("user", "Hi"), said("assistant", kind)]}
        for n in range(count)
    ]


def draw(log, count, **options):
    """Labels the next of the random order, as the screen does."""
    review = read_review(log, **options)
    queue = Queue(review)
    queue.follow_reading()
    for _ in range(count):
        grade = "pass" if queue.current.startswith("good") else "fail"
        review.labeller.give(Label(queue.current, grade, random=queue.is_random(queue.current)))
        queue.advance()
    return review.tally()


def test_conversations_that_came_later_are_covered_once_they_are_sampled(tmp_path):
    log = write_rows(tmp_path / "log.jsonl", chats("good", 40))
    draw(log, 40)
    write_rows(log, chats("bad", 400), "a")
    tally = draw(log, 0)
    assert tally.to_json()["pass_rate"]["covers"] == 40
    assert "covers only 40 of the 440 conversations" in tally.rate_sentence
    assert tally.short_rate.startswith("100% pass in only 40")

    rate = draw(log, 20).rate
    assert (rate.rate, rate.n, rate.covers) == (pytest.approx(40 / 440), 60, 440)
    assert rate.ci95[0] < 40 / 440 < rate.ci95[1] < 0.25
    assert draw(log, 0).rate == rate
    # The old conversations are not listed again.
    pools = [
        len(row["pools"]) for row in rows_of(tmp_path / "log.jsonl.labels.jsonl") if "pools" in row
    ]
    assert pools == [403, 4015]


def test_a_rate_follows_its_conversations_through_reordering_and_loss(tmp_path):
    log = write_rows(tmp_path / "log.jsonl", good := chats("good", 60))
    draw(log, 20)
    mixed = [row for pair in zip(good[:30], chats("bad", 30), strict=True) for row in pair]
    tally = draw(write_rows(tmp_path / "other.jsonl", reversed(mixed)), 0)
    assert (tally.rate.rate, tally.rate.covers) == (1, 30)


def test_a_few_new_ones_that_did_not_come_up_are_covered(tmp_path):
    log = write_rows(tmp_path / "log.jsonl", chats("good", 300))
    draw(log, 10)
    write_rows(log, chats("bad", 3), "a")
    assert draw(log, 0).rate.covers == 300
    rate = draw(log, 1).rate
    assert (rate.rate, rate.covers) == (1, 303)


def test_the_interval_allows_for_what_was_skipped(tmp_path):
    review = read_review(
        log := write_rows(tmp_path / "log.jsonl", chats("good", 30) + chats("bad", 30))
    )
    queue = Queue(review)
    queue.follow_reading()
    while queue.current:
        if queue.current.startswith("bad"):
            queue.skip()
        else:
            review.labeller.give(Label(queue.current, "pass"))
            queue.advance()
    tally = draw(log, 0)
    assert tally.rate.ci95[0] < 0.5 and "skipped" in tally.rate_sentence
    assert draw(log, 30).rate.ci95 == pytest.approx((0.377, 0.623), abs=0.001)


def test_another_seed_and_another_author_leave_the_weights_right(tmp_path):
    log = write_rows(tmp_path / "log.jsonl", chats("good", 100))
    draw(log, 50)
    write_rows(log, chats("bad", 100), "a")
    assert draw(log, 12, seed=1, author="bo").rate.rate == pytest.approx(0.5)


@pytest.mark.parametrize("is_first", [False, True])
def test_labels_that_name_no_pool_do_not_cover_an_end_that_the_log_has_gained(tmp_path, is_first):
    good, bad = chats("good", 40), chats("bad", 400)
    write_rows(
        tmp_path / "log.jsonl.labels.jsonl", [{"id": r["id"], "label": "pass"} for r in good]
    )
    log = write_rows(tmp_path / "log.jsonl", bad + good if is_first else good + bad)
    assert draw(log, 0).rate.covers == 40  # as after a clone, where no file is the older one
    assert draw(log, 10).rate.rate == pytest.approx(40 / 440)


@pytest.mark.parametrize(
    "passes, is_older, covers",
    [
        (lambda n: n % 4 > 0, False, 400),
        (lambda n: n % 4 > 0, True, 40),
        (lambda n: n % 4 > 0 and n < 40, False, 40),
        (lambda n: True, False, 40),
    ],
)
def test_a_judge_can_show_that_the_first_of_a_log_are_like_the_rest(
    tmp_path, passes, is_older, covers
):
    log = write_rows(tmp_path / "log.jsonl", rows := chats("good", 400))
    typed = [{"id": row["id"], "label": "pass"} for row in rows[:40]]
    labels = write_rows(tmp_path / "log.jsonl.labels.jsonl", typed)
    if is_older:
        os.utime(labels, (0, 0))
    sample = read_review(log).labeller.file.sample({r["id"]: passes(n) for n, r in enumerate(rows)})
    assert sum(len(each.ids) for each in sample.strata) == covers


def test_a_first_label_fixes_what_those_before_it_cover(tmp_path):
    log = write_rows(tmp_path / "log.jsonl", good := chats("good", 40))
    write_rows(
        tmp_path / "log.jsonl.labels.jsonl", [{"id": r["id"], "label": "pass"} for r in good[::4]]
    )
    read_review(log).labeller.give(Label("good-1", "pass", random=False))
    write_rows(log, [*good[:20], *chats("bad", 100), *good[20:]])
    assert draw(log, 0).rate.covers == 40


def test_one_failure_in_hundreds_is_not_shown_as_all_passing(tmp_path):
    log = write_rows(tmp_path / "log.jsonl", rows := chats("good", 300))
    labels = [{"id": row["id"], "label": "pass" if n else "fail"} for n, row in enumerate(rows)]
    write_rows(tmp_path / "log.jsonl.labels.jsonl", labels)
    assert draw(log, 0).short_rate.startswith("99.7% pass")
