"""The recall scorer."""

import asyncio
import json

import pytest

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Metric
from llmobs_tui.engine.evaluation.scorers.build import build_scorer
from tests.engine.evaluation.talks import assistant, called, evaluated, user

ASKED = "Is it 28 days or 30 days?"


@pytest.mark.parametrize(
    "trace, expected, recall",
    [
        ([user(f"Staff get 28\nDays. {ASKED}")], "28 days", 1),
        ([user(f"Laptops last. {ASKED}")], "28 days", 0),
        ([user(ASKED), assistant("28 days")], "28 days", 0),
        ([user("docs: hr-1, it-7")], ["hr-1", "hr-2"], 0.5),
        (called("search", {}, json.dumps(['the "café" rule'])), 'the "café" rule', 1),
        ({"retrieved": [{"id": 15}]}, [15, 5], 0.5),
        ([], "28 days", 0),
        (None, "28 days", None),
    ],
)
def test_it_is_the_share_of_the_reference_that_the_model_was_given(trace, expected, recall):
    scoring = build_scorer(Metric(kind="recall")).score(Case("c", ASKED, expected), "x", trace, [])
    assert getattr(asyncio.run(scoring), "value", None) == recall


def test_what_is_to_be_retrieved_can_have_a_column_of_its_own(tmp_path):
    run = evaluated(
        tmp_path,
        rows=[{"id": "c0", "input": "q", "expected_output": "a", "sources": ["hr-1", "hr-2"]}],
        source='def run(text): return {"output": "a", "trace": ["hr-2"]}',
        app={"returns": "record"},
        conversation=None,
        metrics=[{"name": "recall", "kind": "recall", "column": "sources"}],
    )
    assert run.result["variants"][0]["metrics"] == {"recall": 0.5}
