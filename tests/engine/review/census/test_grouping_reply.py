import json

import pytest

from llmobs_tui.engine.review.synthesizer import read_buckets


def two(tag="tag", members="members", first=(1, 3), second=(2,)):
    return [{tag: "Too Late", members: first}, {tag: "wrong_team", members: second}]


PLAIN = json.dumps({"buckets": two()})
SHAPES = {
    "as asked": PLAIN,
    "fenced": f"Here you go:\n```json\n{PLAIN}\n```\nHope that helps.",
    "after thinking": f'<think>{{"buckets": [{{"tag": "x", "members": [1]}}]}}</think>{PLAIN}',
    "after a draft": f'{{"buckets": [{{"tag": "x", "members": [1]}}]}} Or better: {PLAIN}',
    "bare list": two(),
    "fenced bare list": f"```\n{json.dumps(two(), indent=2)}\n```",
    "one a line": "\n".join(map(json.dumps, two())),
    "trailing comma": PLAIN.removesuffix("]}") + ",]}",
    "groups": {"groups": two()},
    "by tag": {"buckets": {"Too Late": [1, 3], "wrong_team": {"members": [2]}}},
    "capitals": {"Buckets": two("Tag", "Members")},
    "name and ids": {"buckets": two("name", "ids")},
    "label and cases": {"buckets": two("label", "cases")},
    "examples": {"buckets": two(members="examples")},
    "members before examples": {"buckets": [{"examples": [9]} | each for each in two()]},
    "strings": {"buckets": two(first=["1", " 3"], second=["02"])},
    "decorated": {"buckets": two(first=["#1", "Description 3"], second=["2. Sent 5 to sales."])},
    "floats and objects": {"buckets": two(first=[1.0, {"id": 3}], second=[{"number": "2"}])},
    "no list": {"buckets": two(first="1, 3", second=2)},
}


@pytest.mark.parametrize("reply", SHAPES.values(), ids=SHAPES)
def test_other_shapes_give_the_same_buckets(reply):
    named = read_buckets(reply if isinstance(reply, str) else json.dumps(reply))
    assert {each.tag: each.numbers for each in named} == {
        "too-late": ["1", "3"],
        "wrong-team": ["2"],
    }


@pytest.mark.parametrize("member", ["1-3", "1.5", -1, True, "Gave 2 for 3.", None, [1]])
def test_what_is_no_single_number_names_no_description(member):
    [bucket] = read_buckets(json.dumps([{"tag": "a", "members": [member]}]))
    assert not bucket.numbers[0].isdigit()


def test_a_description_stands_in_for_the_definition():
    [bucket] = read_buckets('[{"name": "a", "description": "Comes\nlate.", "ids": [1]}]')
    assert bucket.definition == "Comes late."


@pytest.mark.parametrize(
    "reply", ["Sorry.", "[1, 2]", '{"buckets": ["a"]}', '{"tag": "!", "members": [1]}']
)
def test_a_reply_without_buckets_gives_none(reply):
    assert read_buckets(reply) == []
