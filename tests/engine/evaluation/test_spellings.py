"""Answers as people and models really write them."""

import json
from decimal import Decimal
from unicodedata import normalize

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import DataConfig, Metric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.data.load import load_cases
from llmobs_tui.engine.evaluation.scorers.build import check_references
from tests.engine.evaluation.test_plain import KINDS, score

UNSCORED = None
WORKED = "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nThat is 9 * 2 = $<<9*2=18>>18.\n#### 18"


def value(kind, output, expected, **settings):
    return getattr(score(kind, output, expected, **settings), "value", UNSCORED)


@pytest.mark.parametrize(
    ("output", "right", "part"),
    [
        ("3/4", 0.75, 4),
        ("2½", 2.5, 2),
        ("-2 1/2 cups", -2.5, 2),
        ("1/3", 1 / 3, 3),
        ("1.2k", 1200, 1.2),
        ("$1.5 million", 1_500_000, 1.5),
        ("£3m", 3_000_000, 3),
        ("5 km", 5, 5000),
        ("2 hundred thousand", 200_000, 2),
        ("1 million 200 thousand", 1_200_000, 200_000),
        ("The answer is 5. Wait, no. It is 7.", 7, 5),
        (r"I must use \boxed{answer}. Of 9, it is R500.", 500, 9),
        ("2.5 crore", 25_000_000, 2.5),
        ("1,23,456", 123_456, 456),
        ("1\u202f234\u202f567", 1_234_567, 567),
        ("CHF 1'234.50", 1234.5, 234.5),
        ("1.234,56 €", 1234.56, 56),
        ("24 m^2", 24, 2),
        ("24 m²", 24, 2),
        ("9.8 m s^-2", 9.8, -2),
        ("12 kg of CO2", 12, 2),
        ("12 cases of COVID-19", 12, 19),
        ("It is 18 [2].", 18, 2),
        ("答案是-5", -5, 5),
        ("温度为−5度", -5, 5),
        ("–5", -5, 5),
        ("negative 5", -5, 5),
        ("１，２００．５", 1200.5, 5),
        ("١٢٫٥", 12.5, 5),
        ("1.2万", 12_000, 1.2),
        ("3億5千万円", 350_000_000, 5),
        ("5千克", 5, 5000),
        ("十八", 18, 8),
        ("三百零五", 305, 5),
        ("There are twenty-one apples.", 21, 1),
        ("6.02 × 10²³", 6.02e23, 23),
        (r"3 \times 10^{-4}", 0.0003, 4),
        ("2^10", 1024, 10),
        (r"\boxed{9{,}500}", 9500, 500),
        (r"\boxed{\$10,\!000}", 10_000, 0),
        (r"So \boxed{18} dollars over 7 days.", 18, 7),
        (r"$\boxed{x = -\dfrac34}$", -0.75, 4),
        (r"\boxed{2\frac{1}{2} \text{ cm}^2}", 2.5, 2),
        (r"\boxed{90^\circ}", 90, 0),
        (r"It is $\frac{\sqrt{3}}{2}$.", 3**0.5 / 2, 2),
        (r"\boxed{1 + 2\sqrt3}", r"2\sqrt{3}+1", 3),
        (r"\boxed{2\pi}", 6.283185307179586, 2),
        ("#### 18\nThat took 3 steps.", 18, 3),
        ("#### 2. Add them\nThat makes 18.", 18, 2),
        ("The answer is **$18**, over 7 days.", 18, 7),
        ("The answer is 3 + 4 = 7.", 7, 3),
        ("Answer: 18\nConfidence: 0.9", 18, 0.9),
        ('{"answer": 18, "confidence": 0.9}', 18, 0.9),
        ("<answer>18</answer> after 2 tries", 18, 2),
        ("It rose from 3 to 5.", 5, 3),
        ("It is 18, not 20.", 18, 20),
        ("5 * 10**3", 5000, 3),
        ("24 m**2", 24, 2),
        ("Of 3 it is **5**", 5, 3),
        ("9 * 2 = <<9*2=18>>18", 18, 2),
        ("9 eggs -> <b>18</b>", 18, 9),
        ("sqrt(4)", 2, 4),
        ("2*pi", 6.283185307179586, 2),
        (r"\boxed{1 \over 2}", 0.5, 2),
        ("2 and a half", 2.5, 2),
        ("5 squared", 25, 5),
        ("&minus;5", -5, 5),
        ("It is -**5**.", -5, 5),
        ("2 and 1/2 cups", 2.5, 0.5),
        ("4分之1", 0.25, 1),
        ("2 millones", 2_000_000, 2),
        ("2 млн", 2_000_000, 2),
        ("$2.5 M", 2_500_000, 2.5),
        ("$2T", 2e12, 2),
        ("2.5 M", 2.5, 2_500_000),
        ("The answer is:\n\\[\n42\n\\]\nin 3 steps", 42, 3),
        (r"First \boxed{3}, which is wrong. So \boxed{5}", 5, 3),
        (r"\boxed{5}, \boxed{5}", 5, 55),
        ("18", WORKED, 9),
        ("18", r"Of 9 eggs at \$2 she makes $\boxed{18}$ in 1 day.", 1),
        ("18 kg", "18 kg", 1),
        ("18", [17, 18], [1, 8]),
    ],
)
def test_a_number_is_read_whole(output, right, part):
    assert (value("numeric", output, right), value("numeric", output, part)) == (1, 0)


@pytest.mark.parametrize(
    ("output", "reading"),
    [
        ("3-5 days", 5),
        ("3 to 5", 3),
        ("between $3 and $5", 5),
        ("The answer is 3 or 5.", 3),
        ("5 ± 0.2", 0.2),
        ("3:30", 30),
        ("8 out of 10", 8),
        ("2 hours 30 minutes", 150),
        ("2024-01-05", 5),
        ("1,5", 1.5),
        ("3 + 4", 7),
        ("300K", 300),
        ("5m", 5_000_000),
        (r"\boxed{3, 5}", 5),
        (r"$\boxed{3}$ or $\boxed{5}$", 5),
        (r"\boxed{3} \text{ and } \boxed{5}", 5),
        ([3, 5], 5),
        ("The answer is less than 5.", 5),
        ("<5", 5),
        (">100", 100),
        (r"\boxed{x ≥ 5}", 5),
        (r"\boxed{\pm 3}", 3),
        ("($500)", -500),
        ("Answer: 3 apples and 4 pears make 7", 7),
    ],
)
def test_a_doubt_is_unscored_only_where_it_could_be_right(output, reading):
    assert (value("numeric", output, reading), value("numeric", output, 99)) == (UNSCORED, 0)


@pytest.mark.parametrize(
    ("kind", "output", "expected", "right"),
    [
        ("regex", "Rome", ["Lisbon", "Lisboa"], 0),
        ("regex", "Rome", '["Lisbon", "Lisboa"]', 0),
        ("regex", "In Lisboa", ["Lisbon", "Lisboa"], 1),
        ("regex", "2", "[123]", 1),
        ("regex", "Rome", "['Lisbon' 'Lisboa']", 0),
        ("regex", "Rome", "[Lisbon, Lisboa]", UNSCORED),
        ("regex", "Rome", "[“Lisbon”, “Lisboa”]", UNSCORED),
        ("regex", "b", "[a,b]", 1),
        ("regex", "In Lisbon", r'["\bLisbon\b"]', 1),
        ("f1", "Lisboa", {"text": ["Lisbon", "Lisboa"], "answer_start": [1, 9]}, 1),
        ("exact", "", {"text": [], "answer_start": []}, 1),
        ("f1", "O-", "O", 0),
        ("f1", "10^3", "3^10", 0),
        ("numeric", "The answer is not 5.", 5, 0),
        ("numeric", "The answer is 2x + 3", 2, 0),
        ("exact", "Lisbon", ["Lisbon", "Lisboa"], 1),
        ("exact", ["Lisbon"], ["Lisbon", "Lisboa"], 0),
        ("f1", "Lisbon", ["Lisbon", "Lisboa"], 1),
        ("contains", "Lisbon is in Portugal", '["Lisbon", "Portugal"]', 1),
        ("contains", "See 1.", "[1]", 0),
        ("f1", "-5", "5", 0),
        ("f1", "3.14", "14.3", 0),
        ("f1", "C#", "C++", 0),
        ("f1", "", "?", 0),
        ("f1", "👍", "👎", 0),
        ("f1", "3/4", "4/3", 0),
        ("f1", "2024-01-05", "2024-05-01", 0),
        ("f1", "3,000", "3000", 1),
        ("f1", "It cost $2.50.", "it cost 2.5", 1),
        ("f1", "pages 3-5", "pages 3 5", 1),
        ("json", {"cafe\u0301": "cafe\u0301"}, {"café": "café"}, 1),
        ("json", 'Here it is:\n```json\n{"a": 1}\n```\nAnything else?', {"a": 1}, 1),
        ("json", 'By [1], it is {"a": 1}.', {"a": 1}, 1),
        ("json", '{"x": {"a": 1}, "cut off', {"a": 1}, 0),
        ("json", 'Either {"a": 1} or {"a": 2}', {"a": 1}, UNSCORED),
        ("numeric", "50%", 50, 1),
        ("numeric", "50%", 0.5, 0),
        ("numeric", "No one knows.", 1, 0),
        ("numeric", "three quarters", 3, 0),
        ("numeric", "1/0", 0, 0),
        ("numeric", "9^{9^{9^9}}", 9, 0),
        ("numeric", r"\boxed{2x}", 2, 0),
        ("numeric", r"\boxed{x^2+1}", 1, 0),
        ("numeric", r"\boxed{(3,\pi/2)}", r"So $\boxed{\left( 3, \frac{\pi}{2} \right)}.$", 1),
        ("numeric", r"\boxed{(3,\pi)}", r"\left( 3, \frac{\pi}{2} \right)", 0),
        ("numeric", r"\boxed{x^{2} + 1}", r"\boxed{x^2+1}", 1),
        ("numeric", r"\boxed{2}", r"\boxed{2x}", 0),
        ("numeric", r"\boxed{Evelyn}", r"\boxed{\text{Evelyn}}", 1),
    ],
)
def test_scores(kind, output, expected, right):
    assert value(kind, output, expected) == right


def test_settings_change_how_numbers_are_read():
    assert value("numeric", "50%", 0.5, percent="fraction") == 1
    assert value("numeric", "50%", 50, percent="fraction") == 0
    assert value("numeric", "1,5", 1.5, decimal_comma=True) == 1
    assert value("numeric", "1.500 €", "1500,00", decimal_comma=True) == 1
    assert 'percent = "fraction"' in score("numeric", "50%", 0.5).justification


@pytest.mark.parametrize("kind", ["exact", "contains", "numeric", "f1"])
@pytest.mark.parametrize(
    ("output", "right"), [("18", 1), ("#### 7\n#### 18", 1), ("18\n#### 7", 0)]
)
def test_extract_takes_the_last_match_of_both_sides(kind, output, right):
    assert value(kind, output, WORKED, extract="#### (.+)") == right


def test_a_broken_extract_is_refused():
    with pytest.raises(InputError, match=r"`extract`.*no regular expression"):
        check_references(Metric(extract="(open"), [Case("1", "in", "out")])


def test_a_percent_cell_scores_as_it_shows_and_keeps_its_id(tmp_path):
    def load(number_format):
        book = Workbook()
        for row in (["input", "expected_output"], [0.25, 0.5], ["b", 0.3335]):
            book.active.append(row)
        for name in ("A2", "B2", "B3"):
            book.active[name].number_format = number_format
        book.save(tmp_path / "a.xlsx")
        return load_cases(tmp_path / "a.xlsx", DataConfig(), needs_reference=True)

    cases = load("0.0%")
    assert [case.expected for case in cases] == ["50.0%", "33.4%"]
    assert value("numeric", "50%", load("0%")[0].expected) == 1
    assert [(c.id, c.input) for c in cases] == [(c.id, c.input) for c in load("General")]
    assert load('0.0"%"')[0].expected == "0.5"


ARGUMENTS = {"city": "Zürich", "days": 2}
CALL = {"name": "weather", "arguments": ARGUMENTS}
SENT = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
MESSAGE = {
    "role": "assistant",
    "content": "Let me look.",
    "tool_calls": [{"id": "call_77", "type": "function", "function": SENT}],
}


@pytest.mark.parametrize(
    ("kind", "expected", "right"),
    [
        ("json", CALL, 1),
        ("json", [SENT], 1),
        ("json", [CALL, CALL], 0.5),
        ("json", ARGUMENTS, 1),
        ("json", {"city": "Bern", "days": 2}, 0.5),
        ("json", {"name": "weather"}, 1),
        ("json", {"tool_calls": [{"id": "other", "function": SENT}]}, 1),
        ("json", MESSAGE, 1),
        ("exact", "weather", 1),
        ("exact", json.dumps(CALL), 1),
        ("exact", "search", 0),
        ("contains", ["weather", '"city": "Zürich"', "Let me"], 1),
        ("contains", "77", 0),
        ("regex", r'(?s)^Let me.*"days": 2\b', 1),
    ],
)
def test_a_tool_call_can_be_scored(kind, expected, right):
    assert value(kind, MESSAGE, expected) == right


words = st.text("abcéüñ", min_size=1, max_size=4)


@given(st.integers(-(10**9), 10**9), st.integers(0, 3), st.sampled_from(["numeric", "f1"]))
def test_every_spelling_of_a_number_equals_it(digits, places, kind):
    number = Decimal(digits).scaleb(-places)
    text = f"{number:f}"
    spellings = [float(number), text, f"{number:,f}", f"{number:.5f}", text.replace("-", "−")]
    spellings += [
        text.translate(str.maketrans("0123456789.", each))
        for each in ("０１２３４５６７８９．", "٠١٢٣٤٥٦٧٨٩٫")
    ]
    if kind == "numeric":
        spellings += [f"{number:e}", f"{digits}/{10**places}", f"{number / 1000:f}k"]
        spellings += [f"{number:,f}".replace(",", each) for each in ("{,}", "\u00a0", "'")]
    for spelling in spellings:
        assert value(kind, spelling, text) == value(kind, text, spelling) == 1, spelling
        assert value(kind, spelling, f"{number + 1:f}") == 0, spelling


@given(st.sampled_from([*KINDS, "choice"]), st.integers(0, 30), st.integers(0, 30))
def test_a_number_scores_alike_as_a_cell_and_as_json(kind, output, number):
    assert (
        len({value(kind, str(output), each) for each in (number, float(number), str(number))}) == 1
    )


@given(st.sampled_from([*KINDS, "choice"]), words, words)
def test_a_text_scores_alike_however_it_is_composed(kind, one, other):
    for expected in (one, other):
        sides = [
            json.dumps({w: w}, ensure_ascii=False) if kind == "json" else w for w in (one, expected)
        ]
        spellings = [
            (normalize(a, sides[0]), normalize(b, sides[1]))
            for a in ("NFC", "NFD")
            for b in ("NFC", "NFD")
        ]
        assert len({value(kind, *pair) for pair in spellings}) == 1


@given(st.sampled_from([*KINDS, "choice"]), st.lists(words, min_size=1, max_size=3), words)
def test_a_list_scores_alike_as_a_cell_and_as_json(kind, items, word):
    spellings = [
        items,
        json.dumps(items),
        json.dumps(items, ensure_ascii=False, indent=1),
        repr(items),
        repr(items).replace(",", ""),  # as NumPy prints it
    ]
    for output in (word, items[0], " ".join(items), items):
        assert len({value(kind, output, each) for each in spellings}) == 1


pieces = st.sampled_from(
    [*"0123,.-+/^:{}()[] x%$ekMπ√½²万十AB\n=", "\\frac", "\\boxed{", "\\sqrt", "answer is ", " or "]
)
noise = st.lists(pieces, max_size=12).map("".join)


@given(st.sampled_from(["numeric", "choice", "f1"]), noise, noise)
def test_broken_formulas_give_a_score_or_a_cause(kind, output, expected):
    for reference in (expected, 1):
        assert 0 <= (value(kind, output, reference) or 0) <= 1


@pytest.mark.parametrize(
    ("output", "right", "part"),
    [
        ("2 dozen", 24, 2),
        ("The answer is two dozen eggs.", 24, 2),
        ("1.5 dozen", 18, 1.5),
        ("a dozen", 12, 1),
        ("two and a half dozen", 30, 2),
        ("2 thirds", 2 / 3, 2),
        ("half a dozen", 6, 12),
        ("a hundred", 100, 1),
        ("half a million", 500_000, 1_000_000),
        ("5 grand", 5000, 5),
        ("2 quadrillion", 2 * 10**15, 2),
        ("3 tenths", 0.3, 3),
        ("—5", -5, 5),
        ("The answer is —5.", -5, 5),
        ("It is ―$5", -5, 5),
        ("➖5", -5, 5),
        ("The total—5 apples.", 5, -5),
        ("5 degrees below zero", -5, 5),
        ("3 grandchildren", 3, 3000),
        (r"\boxed{18}. So the answer is 18 dollars.", 18, 1),
    ],
)
def test_a_multiplier_or_a_sign_is_part_of_the_number(output, right, part):
    assert value("numeric", output, right) == 1
    assert value("numeric", output, part) != 1


@pytest.mark.parametrize(
    "output",
    ["5x", "5×", "The answer is 5x.", "Answer: 5y", "5n", "5i", "5xy", "5X",
        "5 x", "5/x", "5^n", "5 + x", "5x^2", "2x + 5", "x/5",
        "ln(5)", "sin 5", "3—5", "— 5", "5 factorial", "#### 5x", r"\boxed{5}. Final answer: 48"],
)  # fmt: skip
def test_a_number_that_is_only_a_part_of_the_answer_is_not_scored(output):
    assert (value("numeric", output, 5), value("numeric", output, 7)) == (UNSCORED, 0)
