import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.config.experiment import Metric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import protect
from llmobs_tui.engine.evaluation.scorers import reading
from llmobs_tui.engine.evaluation.scorers.build import build_scorer, check_references

KINDS = ["exact", "contains", "regex", "numeric", "f1", "json"]
leaves = st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=9)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=6,
)


def score(kind, output, expected, **settings):
    scorer = build_scorer(Metric(kind=kind, **settings), "", None)
    return asyncio.run(scorer.score(Case("1", "in", expected), output, None, []))


@pytest.mark.parametrize(
    ("kind", "output", "expected", "value"),
    [
        ("exact", " billing\n", "billing", 1),
        ("exact", "Billing", "billing", 0),
        ("exact", "cafe\u0301\r\nbar", "café\nbar", 1),
        ("exact", 7.0, "7", 1),
        ("exact", "7", 7, 1),
        ("exact", "7.0", "7", 0),
        ("exact", 7, "007", 0),
        ("exact", True, "TRUE", 1),
        ("exact", True, "1", 0),
        ("exact", {"a": [1], "b": 2}, '{"b": 2, "a": [1]}', 1),
        ("exact", [True], [1], 0),
        ("exact", None, "", 0),
        ("exact", 0, 0, 1),
        ("contains", "It is Paris.", "Paris", 1),
        ("contains", "It is paris.", "Paris", 0),
        ("contains", ["Bern", "Zürich"], "Zürich", 1),
        ("contains", "red and blue", ["red", "blue"], 1),
        ("contains", "red", ["red", "blue"], 0),
        ("regex", "Order A-12 shipped", r"[A-Z]-\d+", 1),
        ("regex", "YES", r"(?i)^yes$", 1),
        ("regex", "no", r"^yes", 0),
        ("numeric", 1234.5, "$1,234.50", 1),
        ("numeric", "3 apples and 4 pears make 7.", 7, 1),
        ("numeric", "It fell to -$5", "-5", 1),
        ("numeric", "pages 3-5", "5", 1),
        ("numeric", "About .5", 0.5, 1),
        ("numeric", 0.1 + 0.2, "0.3", 1),
        ("numeric", 1e-7, "0.0000001", 1),
        ("numeric", 10**20 + 1, 10**20, 0),
        ("numeric", "No idea", "0", 0),
        ("numeric", "1,5", "5", 0),
        ("numeric", True, 1, 0),
        ("f1", "The cat, sat!", "the cat sat", 1),
        ("f1", "cat cat dog", "cat bird", 0.4),
        ("f1", "", "cat", 0),
        ("f1", "東京都", "東京", 0.8),
        ("f1", ["new york", "rome"], '["New York", "paris"]', 0.5),
        ("json", {"a": 1, "b": {"c": 2}}, '{"a": 1.0, "b": {"c": 3}}', 0.5),
        ("json", '```json\n{"a": 1}\n```', {"a": 1}, 1),
        ("json", {"a": 1, "extra": 2}, {"a": 1}, 0.5),
        ("json", {"a": 1}, {"a": 1, "b": None}, 0.5),
        ("json", {"a": 1, "b": []}, {"a": 1, "b": [5]}, 0.5),
        ("json", {"a": 1, "b": [5]}, {"a": 1, "b": []}, 0.5),
        ("json", {"a.b": 1}, {"a": {"b": 1}}, 0),
        ("json", {"a": True}, {"a": 1}, 0),
        ("json", '{"a": NaN}', {"a": 1}, 0),
        ("json", "[" * 5000, {"a": 1}, 0),
    ],
)
def test_scores(kind, output, expected, value):
    assert score(kind, output, expected).value == pytest.approx(value)


def test_tolerance_includes_its_bound():
    assert score("numeric", 0.8, "0.7", tolerance=0.1).value == 1
    assert score("numeric", 0.81, "0.7", tolerance=0.1).value == 0


def test_one_pattern_can_serve_cases_without_references():
    assert score("regex", "ok", None, pattern="^ok$").value == 1
    assert score("regex", "no", "no", pattern="^ok$").value == 0


@pytest.mark.parametrize("path", ["rows.at", "rows.*.at", "rows[].at", "rows[0].at", "rows.0.at"])
def test_ignored_fields_count_on_neither_side(path):
    expected = {"meta": {"time": 1}, "metadata": 1, "rows": [{"at": 1, "n": 1}]}
    output = {"meta": {}, "metadata": 2, "rows": [{"at": 2, "n": 1}]}
    assert score("json", output, expected, ignore=["meta.time", path]) == Score(
        0.5, '1 of 2 fields match. "metadata" is 2 instead of 1.'
    )


@pytest.mark.parametrize(
    ("kind", "output", "expected", "reason"),
    [
        ("exact", "A", "a", 'Expected "a" but got "A". Only the letter case differs.'),
        ("contains", "red", ["red", "blue"], 'The output lacks "blue".'),
        ("numeric", "So 12.", "10", 'Expected "10" but got "12", off by 2.'),
        ("f1", "cat dog", "cat bird", 'Missing: "bird". Extra: "dog".'),
    ],
)
def test_a_justification_says_what_differs(kind, output, expected, reason):
    assert score(kind, output, expected).justification == reason


def test_a_shortened_justification_holds_no_part_of_a_key():
    protect("sk-0123456789abcdef")
    assert "sk-0" not in score("exact", "x" * 70 + "sk-0123456789abcdef", "y").justification


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_reference_gives_no_score(kind):
    assert score(kind, "out", None) == Unscored("The case has no reference to compare with.")


@pytest.mark.parametrize(
    ("kind", "expected", "cause"),
    [
        ("regex", "(open", "no regular expression"),
        ("regex", "", "blank"),
        ("contains", " ", "blank"),
        ("numeric", "about 5", "not a number"),
        ("numeric", "1,5", "not a number"),
        ("numeric", "NaN", "not a number"),
        ("json", "{'a': 1}", "no JSON object"),
    ],
)
def test_an_unusable_reference_is_refused_and_never_scored(kind, expected, cause):
    with pytest.raises(InputError, match=f"case t-2.*{cause}"):
        check_references(Metric(kind=kind), [Case("t-1", "in"), Case("t-2", "in", expected)])
    assert cause in score(kind, "5", expected).cause


def test_a_pattern_that_never_ends_gives_no_score(monkeypatch):
    monkeypatch.setattr(reading, "PATTERN_TIMEOUT_S", 0.02)
    assert "ran for over" in score("regex", "a" * 80 + "!", r"^(a|aa)+$").cause


@given(st.sampled_from(KINDS), values, values)
def test_any_values_give_a_score_in_range_or_a_cause(kind, output, expected):
    result = score(kind, output, expected)
    assert result.cause if isinstance(result, Unscored) else 0 <= result.value <= 1


@given(st.sampled_from(["exact", "json"]), st.dictionaries(st.text("ab"), values, max_size=3))
def test_an_object_matches_the_cell_that_spells_it(kind, document):
    assert score(kind, document, json.dumps(document)).value == 1
