"""Which conversation comes next, and which labels count as random."""

import pytest

from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.review.review import Filter, Queue, Review
from tests.engine.review.logs import order_of, read_review, write_log

ORDER = order_of(6)


@pytest.fixture
def review(tmp_path):
    return read_review(write_log(tmp_path, 6))


@pytest.fixture
def queue(review):
    queue = Queue(review)
    queue.follow_reading()
    return queue


def give(review, queue, grade="pass"):
    """Labels the open conversation as a screen does, and says whether that was random."""
    case, is_random = queue.current, queue.is_random(queue.current)
    review.labeller.give(Label(case, grade, random=is_random))
    queue.advance()
    return case, is_random


def search(review, queue, **parts):
    queue.begin_search(wanted := Filter(**parts))
    assert queue.current is None
    queue.end_search(review.select(wanted))


def test_following_the_order_gives_random_labels_and_then_nothing(review, queue):
    assert [give(review, queue) for _ in ORDER] == [(case, True) for case in ORDER]
    assert queue.current is None
    queue.step(-1)
    assert queue.current == ORDER[-1]


def test_a_label_out_of_turn_is_not_random_and_is_asked_for_again(review, queue):
    queue.step(1)
    given = [give(review, queue) for _ in range(3)]
    assert given == [(ORDER[1], False), (ORDER[0], True), (ORDER[1], True)]
    assert review.tally().rate.n == 2


@pytest.mark.parametrize(
    ("parts", "is_random"),
    [
        ({"words": "order"}, False),
        ({"members": frozenset(ORDER)}, False),
        ({"facets": {"channel": "app" if int(ORDER[0][1:]) % 2 else "web"}}, False),
        ({"status": "unreviewed"}, True),
    ],
)
def test_a_filter_that_goes_by_content_makes_no_random_label(review, queue, parts, is_random):
    search(review, queue, **parts)
    assert give(review, queue) == (ORDER[0], is_random)
    queue.clear_filter()
    assert queue.current == ORDER[1 if is_random else 0]


def test_skipping_keeps_later_labels_random_and_comes_up_again_at_the_end(review, queue):
    queue.skip()
    assert [give(review, queue) for _ in ORDER[1:]] == [(case, True) for case in ORDER[1:]]
    assert (queue.current, queue.skipped) == (None, {ORDER[0]})
    queue.resume()
    assert (give(review, queue), queue.skipped) == ((ORDER[0], True), set())


def test_a_skip_out_of_turn_leaves_no_gap(queue):
    queue.open(3)
    queue.skip()
    assert (queue.current, queue.skipped) == (ORDER[0], set())


def test_going_back_retraces_the_way_and_stays_random(review, queue):
    give(review, queue)
    search(review, queue, members=frozenset([ORDER[4]]))
    seen = []
    for _ in range(3):
        queue.back()
        seen.append(queue.current)
    assert seen == [ORDER[1], ORDER[0], ORDER[0]]
    assert not queue.filter and queue.is_random(ORDER[0])


def test_nothing_opened_before_the_logs_were_read_is_random(tmp_path):
    review = Review([write_log(tmp_path, 6)], author="ann")
    review.read(lambda: ORDER[0] in review.spool)
    queue = Queue(review)
    queue.go_to(ORDER[0])
    assert not any(map(queue.is_random, review.spool.ids))
    review.read()
    queue.follow_reading()
    assert (queue.rows, queue.place) == (ORDER, 0)
    assert [give(review, queue) for _ in range(2)] == [(ORDER[0], False), (ORDER[0], True)]


def test_a_search_begun_before_the_logs_were_read_stays_unfair(tmp_path):
    review = Review([write_log(tmp_path, 6)], author="ann")
    review.read(lambda: ORDER[0] in review.spool)
    queue = Queue(review)
    search(review, queue, status="unreviewed")
    review.read()
    queue.follow_reading()
    assert not queue.is_random(ORDER[0])
