import asyncio

import pytest

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Metric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.evaluation.scorers.build import (
    build_scorer,
    check_references,
    scoring_warnings,
)

CITIES = ["Rome", "Lisbon", "Paris", "New Lisbon"]
LINES = "Which?\nOptions:\n(A) Rome\n(B) Lisbon\n(C) Paris\n(D) New Lisbon"
LABELLED = [{"label": label, "text": text} for label, text in zip("ABCD", CITIES, strict=True)]
# One question, in the shapes of public data sets. Lisbon is right.
SHAPES = {
    "mmlu": ({"question": "Which?", "choices": CITIES}, 1),
    "mmlu-as-csv": ({"question": "Which?", "choices": repr(CITIES)}, "1"),
    "columns": ({"question": "Which?", **dict(zip("ABCD", CITIES, strict=True))}, "B"),
    "arc": ({"question": "Which?", "choices": {"text": CITIES, "label": [*"ABCD"]}}, "B"),
    "arc-numbered": ({"question": "Which?", "choices": {"text": CITIES, "label": [*"1234"]}}, "2"),
    "arc-original": ({"stem": "Which?", "choices": LABELLED}, "B"),
    "mmlu-by-numpy": ({"choices": "['Rome' 'Lisbon' 'Paris'\n 'New Lisbon']"}, "1"),
    "social-iqa": ({f"answer{x}": city for x, city in zip("ABCD", CITIES, strict=True)}, "2"),
    "in-one-line": (LINES.replace("\n", " "), "Lisbon"),
    "bbh": (LINES, "(B)"),
    "chat": ([{"role": "user", "content": LINES}], "Lisbon"),
}
OUTPUTS = {
    1: ["B", "(b)", "b.", "**B**", "B) Lisbon", "lisbon", "Answer: B", "It is Lisbon.", "答案是B",
        r"A is tempting. \boxed{\text{B}}", "I think the answer is (B), not (A).",
        "Not A. I choose B", "The answer is 'B'.", "Don't pick A. B is right",
        "A city by the sea: B.", "A is wrong, so B is correct.", {"answer": "B", "why": "C is far"},
        "A. Rome: inland\nB. Lisbon: coast\n\nB", "B, because C is inland.",
        "Rome is not it; Lisbon."],
    0: ["A", "Answer: A", "", "I cannot say.", "New Lisbon", "B is tempting, but the answer is C.",
        "It is not B.", "A or C", "E", "I would not choose B", "We can rule out B."],
    None: ["A or B", "The answer is B/C.", "Rome or Lisbon", r"\boxed{A} or \boxed{B}",
        "A. Rome\nB. Lisbon\nC. Paris"],
}  # fmt: skip


def value(question, output, expected):
    scorer = build_scorer(Metric(kind="choice"), "", None)
    result = asyncio.run(scorer.score(Case("1", question, expected), output, None, []))
    return getattr(result, "value", None)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_option_that_an_output_settles_on(shape):
    question, expected = SHAPES[shape]
    wrong = [
        o for right, each in OUTPUTS.items() for o in each if value(question, o, expected) != right
    ]
    assert wrong == []


@pytest.mark.parametrize(
    ("question", "output", "expected", "right"),
    [
        ("Which?", "Answer: B", "A", 0),
        ("Which?", "Answer: B", "(A)", 0),
        ("Which?", "Answer: C", 2, 1),
        ({"choices": ["Vitamin C", "Iron", "Zinc"]}, "It is vitamin C.", 0, 1),
        ({"choices": ["0", "4", "2", "6"]}, "4", 1, 1),
        ({"choices": ["0", "4", "2", "6"]}, 2, 2, 1),
        ({"choices": ["0", "4", "2", "6"]}, "The answer is 2.5", 2, 0),
        (SHAPES["arc-numbered"][0], "2", "2", 1),
        ({"option1": "Ann", "option2": "Bo"}, "Bo", "2", 1),
        ("Is it?\nOptions:\n- Yes\n- No", "No doubt, so the answer is Yes.", "Yes", 1),
        ("Valid?", "It is invalid.", "valid", 0),
        ("not True is", "false", "False", 1),
        (LINES, "C", ["B", "C"], 1),
        ("Is it?", "Yes", True, 1),
        ("Is it?", "No, it is not true.", True, 0),
        ("Is it?", "No. Maybe later.", "maybe", 0),
        ("Where?", "Answer: A", "Lisbon", 0),
        (LINES, "A", "Oslo", 0),
        (LINES, "A", "A, C", None),
    ],
)
def test_other_references(question, output, expected, right):
    assert value(question, output, expected) == right


def test_a_reference_that_is_no_option_is_refused():
    with pytest.raises(InputError, match=r"case q7.*none of the 4 options"):
        check_references(Metric(kind="choice"), [Case("q7", {"choices": CITIES}, 4)])
    with pytest.raises(InputError, match=r"case q8.*mixes labels and words"):
        check_references(Metric(kind="choice"), [Case("q8", "Where?", ["C", "Lisbon"])])


@pytest.mark.parametrize(
    ("kind", "question", "references", "advice"),
    [
        ("contains", "Which?", ["A", "B"], '`kind = "choice"`'),
        ("regex", "Which?", ["(A)", "(B)"], '`kind = "choice"`'),
        ("exact", {"choices": CITIES}, [0, 1], '`kind = "choice"`'),
        ("exact", "Where?", ["icontains:lisbon", "Rome"], '`kind = "assertions"`'),
        ("contains", "How many?", ["5", 12], '`kind = "numeric"`'),
        ("exact", "How many?", ["9 * 2 = 18\n#### 18"], "`extract`"),
        ("contains", "Valid?", ["valid", "invalid"] * 2, "is part of the reference"),
        ("regex", "Where?", ["Lisbon|"], "matches every output"),
        ("numeric", "What percent?", [0.5], '`percent = "fraction"`'),
        ("choice", {"choices": CITIES}, [1, 2, 3] * 7, "none is 0"),
        ("judge", "data:image/png;base64," + "A" * 400, [None], "placeholder"),
        ("assertions", {"q": "Where?", "answer": "Rome"}, ["equals:Rome"], "the app receives"),
        ("exact", "Which grade?", ["A", "B"], None),
        ("exact", "Which team?", ["cost", "latency"], None),
        ("regex", "Where?", ["^$", "(?i)lisbon"], None),
        ("choice", LINES, ["A", "B"], None),
    ],
)
def test_likely_misuse_is_named_before_anything_is_spent(kind, question, references, advice):
    cases = [Case(str(n), question, each) for n, each in enumerate(references)]
    warnings = scoring_warnings(Metric(kind=kind), cases)
    assert [advice in warning for warning in warnings] == ([True] if advice else [])
