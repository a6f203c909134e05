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
        "A city by the sea: B.", "A is wrong, so B is correct.", '{"answer": "B", "why": "C"}',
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
        ("choice", LINES, ["Lisbon, Portugal"], "none of the options"),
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


FIVE = {"question": "Which?", "choices": [*CITIES, "Oslo"]}


@pytest.mark.parametrize(
    "output",
    [
        "(B) is out. The answer is (F).",
        "B is tempting. Answer: G",
        "B looks good. Final answer: none of the above",
        r"B comes close. \boxed{F}",
        "Lisbon comes to mind, but the answer is Madrid.",
        "B is near. I choose (F).",
        "B is unlikely",
        "B seems wrong.",
        "Option B cannot be right.",
        "B doesn't fit.",
        "(B) can be ruled out.",
        "B is clearly incorrect.",
        "B is a distractor.",
        "(B) Lisbon is wrong.",
        "B (Lisbon) is not it.",
        "Lisbon is unlikely.",
        "B and C are wrong.",
        "It is not A or B.",
        "Anything but B.",
        "Definitely not option B.",
        "I don't think it's B.",
        "I doubt it is B.",
        "It is unlikely to be B.",
        "B? No.",
        "B is improbable.",
        "I'd rule B out.",
        "B: wrong",
        "不是B",
    ],
)
def test_an_option_that_is_denied_or_overruled_is_not_chosen(output):
    assert value(FIVE, output, "B") == 0


@pytest.mark.parametrize(
    ("output", "right"),
    [
        ("A is unlikely, so B.", 1),
        ("A is out. That leaves B.", 1),
        ("Not A but B.", 1),
        ("Lisbon is the capital, and it is not inland.", 1),
        ("B. The answer is obvious.", 1),
        ("A is near. The answer is probably B.", 1),
        ("The answer is clear: B", 1),
        ("The answer is as follows.\nB", 1),
        ("Answer: I think B fits.", 1),
        (r"So \boxed{E = 3 J}. Answer: B", 1),
        (r"\boxed{A} at first sight. Final answer: B", None),
        ("The answer is neither A nor C. It's B.", 1),
        ("B seems the best.", 1),
        ("B is tempting.", None),
        ("B is far from the sea.", None),
        ("B is not wrong.", None),
        ("B, no wait, C", None),
        ("There is no way that B fits.", None),
    ],
)
def test_a_doubt_about_an_option_is_no_choice_of_it(output, right):
    assert value(FIVE, output, "B") == right


MATHQA = "a ) 38 , b ) 27.675 , c ) 30 , d ) data inadequate , e ) none of these"


@pytest.mark.parametrize(
    ("question", "expected", "right", "wrong"),
    [
        ({"goal": "Dry it.", "sol1": "Use a hose.", "sol2": "Use a towel."}, 1,
            ["Use a towel.", "sol2", "Solution 2", "B", 1], ["Use a hose.", "Solution 1", "0"]),
        ({"premise": "It fell.", "choice1": "It was wet.", "choice2": "It was hit."}, 0,
            ["It was wet.", "choice1", "A"], ["It was hit."]),
        ({"question": "?", "opa": "Iron", "opb": "Zinc", "opc": "Tin", "opd": "Lead"}, 1,
            ["Zinc", "B", "opb"], ["Iron", "A"]),
        ({"Problem": "?", "options": MATHQA}, "b", ["27.675", "b ) 27.675", "B"], ["38", "a"]),
        ({"Problem": "?", "options": MATHQA}, "e", ["The answer is none of these."], ["30"]),
        ({"options": "['a ) 1', 'b ) 2']"}, "b", ["b"], ["a"]),
        ({f"ending{n}": city for n, city in enumerate(CITIES)}, 0, ["Rome", "A"], ["Lisbon"]),
        ({f"ans{n}": city for n, city in enumerate(CITIES)}, 1, ["Lisbon", "B"], ["Rome"]),
        ({"Option A": "Rome", "Option B": "Lisbon"}, "B", ["Lisbon"], ["Rome"]),
        ({"hypothesis_1": "Rome", "hypothesis_2": "Lisbon"}, 2, ["Lisbon"], ["Rome"]),
        ({"multiple_choice_targets": CITIES}, 1, ["Lisbon"], ["Rome"]),
        ({"options": [{"key": "A", "value": "Rome"}, {"key": "B", "value": "Lisbon"}]}, "B",
            ["Lisbon"], ["Rome"]),
        ("Which? A. Rome B. Lisbon C. Paris", "B", ["Lisbon"], ["Rome"]),
        ("Which? (a) Rome, (b) Lisbon, (c) Paris", "B", ["Lisbon"], ["Rome"]),
        ("Where?", ["A", "Lisbon"], ["A", "Lisbon", "A) Lisbon"], ["B", "B or C", "Answer: B"]),
        ("Where?", ["Lisbon", "C"], ["C", "It is Lisbon."], ["A", "B"]),
        (LINES, ["B", "Lisboa"], ["B", "Lisboa", "Lisbon"], ["E", "Rome"]),
    ],
)  # fmt: skip
def test_options_in_other_columns_and_forms(question, expected, right, wrong):
    scores = [value(question, output, expected) for output in (*right, *wrong)]
    assert scores == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("question", "output", "expected", "right"),
    [
        ({"first": "Rome", "second": "Lisbon"}, "Lisbon", 1, None),
        ({"first": "Rome", "second": "Lisbon"}, "The answer is Lisbon.", "B", None),
        ({"first": "Rome", "second": "Lisbon"}, "", "B", 0),
        ({"first": "Rome", "second": "Lisbon"}, "I cannot say.", "B", 0),
        ("Where?", "It is not B.", "B", 0),
        ("Where?", "A or B", ["A", "Lisbon"], None),
    ],
)
def test_words_that_may_be_an_unseen_option_are_not_scored(question, output, expected, right):
    assert value(question, output, expected) == right
