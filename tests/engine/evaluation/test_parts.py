"""Which part of what an app returned is scored: its field, its words, and perhaps its trace."""

import asyncio
import json

import pytest

from llmobs_tui.engine.core.case import Case, Score
from llmobs_tui.engine.core.config.experiment import Metric
from llmobs_tui.engine.core.config.loading import parse_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.evaluation.scorers.build import Misfit, build_scorer, check_references
from tests.engine.evaluation.talks import evaluated
from tests.engine.evaluation.test_plain import score
from tests.engine.review.census.test_transcript import said, used

REFERENCES = {
    "exact": "B 7",
    "contains": "B 7",
    "regex": "B 7",
    "numeric": 7,
    "f1": "B 7",
    "choice": "B",
    "assertions": "icontains:b 7",
}
WRONG = {"text": "A 5", "sources": ["a.md"], "context": "B 7"}


@pytest.mark.parametrize("kind", REFERENCES)
@pytest.mark.parametrize("output", [WRONG, [WRONG]])
def test_a_text_scorer_takes_no_object_and_names_its_keys(kind, output):
    for settings in ({}, {"extract": "B 7"}):
        result = score(kind, output, REFERENCES[kind], **settings)
        assert isinstance(result, Misfit)
        assert '"text", "sources", "context"' in result.cause and 'text"`' in result.cause


@pytest.mark.parametrize("kind", REFERENCES)
@pytest.mark.parametrize(
    "form", [dict, json.dumps, lambda each: said("assistant", json.dumps(each))]
)
def test_the_field_alone_is_scored(kind, form):
    scores = [score(kind, form(WRONG), REFERENCES[kind], field=f) for f in ("text", "context")]
    assert [each.value for each in scores] == [0, 1]


def test_a_field_is_a_path_and_applies_to_a_reference_that_has_it():
    output = {"data": {"rows": [{"n": 1, "at": 5}]}}
    assert score("exact", output, 1, field="data.rows[0].n").value == 1
    assert score("json", output, {"data": {"rows": [{"n": 1, "at": 6}]}}, field="data").value == 0.5
    assert 'as in `field = "data.rows"`' in score("f1", output, "x", field="data").cause
    assert 'no field "txt". Its keys are "data"' in score("f1", output, "x", field="txt").cause
    assert 'It is "Hi"' in score("f1", "Hi", "Hi", field="text").cause


@pytest.mark.parametrize("kind", REFERENCES)
def test_a_message_reads_as_its_words(kind):
    message = said("assistant", "A 5") | {"reasoning": "B 7"}
    assert score(kind, message, REFERENCES[kind]).value == 0
    assert score(kind, message | {"content": "B 7"}, REFERENCES[kind]).value == 1


@pytest.mark.parametrize("kind", REFERENCES)
@pytest.mark.parametrize("tag", ["reasoning", "think", "thinking"])
def test_thoughts_are_not_the_answer(kind, tag):
    outputs = [f"<{tag}>A 5</{tag}>\nB 7", f"<{tag}>B 7</{tag}>A 5", f"<{tag}>B 7"]
    assert [score(kind, each, REFERENCES[kind]).value for each in outputs] == [1, 0, 0]


def test_thoughts_stay_for_a_pattern_that_asks_for_them():
    assert score("regex", "<think>Hm.</think>Yes", None, pattern="^<think>.+</think>").value == 1


@pytest.mark.parametrize("kind", ["exact", "json"])
def test_words_call_no_tool_but_a_list_is_compared(kind):
    outputs = ["Hello!", "[]", "", '["Bob"]', 'Found: ["Bob"', "So: [1]", {"name": "Bob"}]
    assert [score(kind, each, []).value for each in outputs] == [1, 1, 0, 0, 0, 0, 0]


ANTHROPIC = [said("assistant", [{"type": "tool_use", "id": "a", "name": "tool_7", "input": {}}])]


@pytest.mark.parametrize("trace", [used(7, "Done."), ANTHROPIC, ["tool_7"], {"calls": "tool_7"}])
@pytest.mark.parametrize(
    ("kind", "expected", "without"),
    [
        ("assertions", "not-contains:tool_7", 1),
        ("assertions", ["icontains:TOOL_7", "equals:Done.", "regex:^Done"], 0),
        ("contains", ["tool_7", "Done."], 0),
        ("regex", r"tool_\d", 0),
    ],
)
def test_see_trace_looks_at_the_trace_too(trace, kind, expected, without):
    for see_trace, right in ((False, without), (True, 1 - without)):
        scorer = build_scorer(Metric(kind=kind, see_trace=see_trace))
        assert asyncio.run(scorer.score(Case("1", "", expected), "Done.", trace, [])).value == right


def test_what_the_user_said_is_no_part_of_the_trace():
    scorer, trace = build_scorer(Metric(kind="contains", see_trace=True)), [said("user", "refund")]
    result = asyncio.run(scorer.score(Case("1", "", "refund"), "No.", trace, []))
    assert result == Score(0, 'The output lacks "refund".')


@pytest.mark.parametrize(
    "way",
    [
        *(f'kind = "{k}"' for k in ("exact", "f1", "json", "tools")),
        'callable = "a:b"',
        "cost = true",
    ],
)
def test_see_trace_is_refused_where_it_would_have_no_effect(tmp_path, way):
    text = f'[app]\ncallable = "a:b"\n[scorer]\n{way}\nsee_trace = true'
    with pytest.raises(InputError, match="`see_trace` has no effect"):
        parse_experiment(text, tmp_path / "e.toml")


def test_see_trace_is_refused_where_no_assertion_could_use_it():
    with pytest.raises(InputError, match="`see_trace` has no effect"):
        check_references(Metric(kind="assertions", see_trace=True), [Case("1", "", "is-json")])


def test_an_evaluation_is_refused_at_its_first_object(tmp_path):
    rows = [{"input": f"q{n}", "expected_output": "B 7"} for n in range(20)]
    source = f"def run(text):\n open('calls', 'a').write('.')\n return {WRONG}"
    settings = {"scorer": {"kind": "contains"}, "conversation": None, "concurrency": 1}
    state = evaluated(tmp_path, rows=rows, source=source, **settings).view.state
    assert state.status == "failed" and '"text", "sources", "context"' in state.status_reason
    assert (tmp_path / "calls").read_text() == "."
