"""Finding the numbers in a text, as people and models write them."""

import ast
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, localcontext
from fractions import Fraction
from unicodedata import decimal as digit_value
from unicodedata import normalize

import regex

ARITHMETIC = Context(prec=60, Emax=MAX_EMAX, Emin=MIN_EMIN)
# The last digits of a float are noise: 0.1 + 0.2 prints as 0.30000000000000004.
_FLOAT_DIGITS = Context(prec=15, Emax=MAX_EMAX, Emin=MIN_EMIN)
_PI = Decimal("3.14159265358979323846264338327950288")
_LONGEST_FORMULA = 200
_OPERATORS: dict[type, Callable[[Decimal, Decimal], Decimal]] = {
    ast.Add: ARITHMETIC.add,
    ast.Sub: ARITHMETIC.subtract,
    ast.Mult: ARITHMETIC.multiply,
    ast.Div: ARITHMETIC.divide,
    ast.Pow: ARITHMETIC.power,
}

_SIGNS = str.maketrans("−‐‑‒–˗⁃➖٫٬٪⁄∕÷’", "--------.,%///'", "\u200b\u200e\u200f\u061c")
_BRACED = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_FROM_LATEX = [
    (regex.compile(pattern), plain)
    for pattern, plain in (
        (r"\\(?:text|mbox|mathrm|textbf|mathbf|textrm|operatorname)\s*\{([^{}]*)\}", r" \1 "),
        (r"\{([,.])\}", r"\1"),
        (r"\\!\s*|\\(?:left|right|displaystyle)(?![a-z])|\^\s*\{?\\circ\}?", ""),
        (r"\\[,;: ()\[\]]|\\q?quad", " "),
        (r"\\([$%])", r"\1"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac\s*(\w)", r"\\frac{\1}"),
        (rf"(\\frac)\s*({_BRACED})\s*(\w)", r"\1\2{\3}"),
        (r"\\sqrt\s*(\w)", r"√{\1}"),
        (r"\\sqrt\s*(?=\{)", "√"),
        (r"\\pi(?![a-z])", "π"),
        (r"\\(?:times|cdot)(?![a-z])", "×"),
        (r"\\div(?![a-z])", "/"),
        (r"\\pm(?![a-z])|\+/-", "±"),
        (r"\\approx|≈", "="),
        (r"(\d+) *\\over *(\d+)", r"\1/\2"),
        (r"(?<=\d) *\\frac\{(\d+)\}\{(\d+)\}", r" \1/\2"),
        (r" {2,}", " "),
        (r" \^", "^"),
    )
]

_FROM_CODE_AND_WORDS = [
    (regex.compile(pattern), plain)
    for pattern, plain in (
        (r"(?<=[\d)]|\d [ck]?m)\*\*(?=\(?-?\d)", "^"),
        (r"\b(?:math\.)?sqrt(?=\()", "√"),
        (r"(?<=\d)(?: ?\*)? ?pi\b|\bpi(?=/\d)", "π"),
        (r"(?<=\d) and a half\b", " 1/2"),
        (r"(?<=\d) and a quarter\b", " 1/4"),
        (r"(?<=\d) k\b(?![/^])", "k"),
        (r"(?<=\d) squared\b(?! [a-z]*(?:meter|metre|feet|unit))", "^2"),
        (r"(?<=\d) cubed\b", "^3"),
        (r"&minus;", "-"),
        (r"(?<=\S |\A)-\*\*(?=\d)", "**-"),
        (r"(?<=\d) and (?=[1-7]/[2-8]\b)", " "),
        (r"(?<!\d)(\d++)分之(\d+)", r"\2/\1"),
    )
]

_SCALES = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9}
_SCALES |= {"trillion": 12, "mn": 6, "mio": 6, "bn": 9, "tn": 12, "тыс": 3, "млн": 6, "млрд": 9}
_SCALES |= {"quadrillion": 15}
_SCALES |= dict.fromkeys(("millionen", "millón", "millones", "milhão", "milhões", "milioni"), 6)
_SCALES |= dict.fromkeys(("milliard", "milliarde", "milliarden", "miliardi", "mrd"), 9)
# Each may also be the unit that was asked for, as in "how many dozen?".
_FACTORS = {"dozen": "12", "doz": "12", "grand": "1000", "halves": "1/2", "thirds": "1/3"}
_FACTORS |= {"fourths": "1/4", "fifths": "1/5", "eighths": "1/8", "tenths": "1/10"}
_FACTORS |= {"hundredths": "1/100"}
_LETTER_SCALES = {"k": 3, "m": 6, "mm": 6, "b": 9, "t": 12}
_CJK_SCALES = dict(
    zip("十百千万萬亿億兆십백천만억", (1, 2, 3, 4, 4, 8, 8, 12, 1, 2, 3, 4, 8), strict=True)
)
_CJK_DIGITS = str.maketrans("〇零一二两三四五六七八九", "001223456789")
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_UNITS.split())}
_WORD_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_WORD, _SCALE = "|".join(_WORD_VALUES), "|".join(_SCALES)
_IN_WORDS = (
    rf"(?i)(?<!\b(?:no|which|this|that|the|any) )\b(?:{_WORD})\b"
    rf"(?:(?:[- ]|(?<=(?:{_SCALE})) and )(?:{_WORD}|{_SCALE})\b){{0,20}}(?! of\b)"
)

_MEASURES = {
    "mm": "mm|millimet(?:er|re)s?",
    "cm": "cm|centimet(?:er|re)s?",
    "metres": "met(?:er|re)s?|m",
    "km": "km|kilomet(?:er|re)s?",
    "inches": "inch(?:es)?",
    "feet": "ft|feet|foot",
    "miles": "miles?",
    "mg": "mg|milligrams?",
    "grams": "grams?|g",
    "kg": "kg|kilos?|kilograms?",
    "ml": "ml|millilit(?:er|re)s?",
    "litres": "lit(?:er|re)s?",
    "seconds": "secs?|seconds",
    "minutes": "mins?|minutes?",
    "hours": "hrs?|hours?",
    "days": "days?",
    "weeks": "weeks?",
    "months": "months?",
    "years": "years?",
    "cents": "cents?",
    "dollars": "dollars?",
    "euros": "euros?",
}
_MEASURE = regex.compile(rf"(?i) ?(?:{'|'.join(f'(?P<{k}>{v})' for k, v in _MEASURES.items())})\b")
_CURRENCIES = {"$": "dollars", "€": "euros"}

_LETTER = r"[\p{Latin}\p{Cyrillic}]"
_CURRENCY = r"(?:(?:US|R|A|C)?\p{Sc}|USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|RM|R(?=\d\d)|Rs\.?)"
_DIGITS = (
    r"(?:[1-9]\d{0,2}(?: \d{3})++(?![\d/])(?:[.,]\d++)?|\d++(?:[.,'_]\d++)*+|(?<![\w.])\.\d++)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?"
)
_CJK_SCALE = rf"[{''.join(_CJK_SCALES)}](?![克米瓦卡帕赫分]|字节)"  # 千克 is a kilogram
_ATOM = rf"(?:\\frac{_BRACED}\s*{_BRACED}|√(?:{_BRACED}|\([^()]*+\)|[\d.]*\d)|π|{_DIGITS})"
_TERM = rf"{_ATOM}(?:\^(?:{_BRACED}|\(-?\d++\)|[-+]?\d++))?"
_JOINT = r"(?: ?[-+/×·±] ?| \* | x |[*x:]| ?(?=[√π])|(?<=\d) (?=\d++/\d))"
# Compiled on first use, since that takes longer than importing the rest of the scorers.
_NUMBER = (
    rf"(?P<minus>(?<![\d)%-]|{_LETTER})-|(?i:\bnegative |(?<!\d )\bminus )|[负負]|マイナス)?"
    r"(?:(?<![\w)}])\+)?"
    rf"(?P<currency>{_CURRENCY} ?)?(?P<minus>(?<=\p{{Sc}})-)?"
    rf"(?:(?P<cjk>(?:{_DIGITS} ?(?:{_CJK_SCALE})++){{1,9}}\d*+)"
    rf"|(?P<body>{_TERM}(?:{_JOINT}{_TERM})*+))"
    rf"(?:(?:[ -]?(?P<scale>(?i:{_SCALE}))s?\b)++|(?P<letter>[kKmMbB])\b(?![/^])"
    r"|(?(currency) ?(?P<letter>MM|[KMBT])\b(?![-/^])|(?!)))?"
    rf"(?:[ -]?(?P<factor>(?i:{'|'.join(_FACTORS)}))s?\b(?! (?:total|prize|slam|piano)))?"
    r"(?P<minus>(?i: ?(?:°[CF]?|degrees?)? below zero))?"
    r"(?P<percent> ?(?:%|(?i:per ?cent)\b))?"
    # Otherwise a word, with any digits that belong to it: CO2, m^2, x_1, GPT-4.
    rf"|(?P<word>{_LETTER}++(?:[\^_]\{{?-?\d++\}}?|-?\d++(?:\.\d++)*+)?)"
)


@dataclass(frozen=True)
class Number:
    text: str
    start: int
    end: int
    value: Decimal | None  # None: it cannot be read as one number
    maybe: tuple[Decimal, ...] = ()  # what else it could mean
    is_percent: bool = False
    unit: str = ""  # one of `_MEASURES`


def folded(text: str) -> str:
    """With the digits and signs of every script in ASCII, and without changing any value."""
    if text.isascii():
        return text
    text = regex.sub(r"[⁺⁻]?[⁰¹²³⁴-⁹]+", r"^\g<0>", text)
    text = regex.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = regex.sub(r"，(?!\d{3}(?!\d))", ", ", text)
    text = normalize("NFKC", text).translate(_SIGNS)
    # A long dash that follows a word is punctuation.
    text = regex.sub(r"(?<![\p{L}.,)])[—―](?=\p{Sc}?\.?\d)", "-", text)
    return regex.sub(r"(?![0-9])\d", lambda digit: str(digit_value(digit[0])), text)


def plain(text: str) -> str:
    """`folded`, and with LaTeX's decoration taken off. Only \\frac stays as a command."""
    text = folded(text)
    if "\\" in text or "{" in text or "≈" in text or "+/-" in text:
        for pattern, replacement in _FROM_LATEX:
            text = pattern.sub(replacement, text)
    for pattern, replacement in _FROM_CODE_AND_WORDS:
        text = pattern.sub(replacement, text)
    return text


def with_words_as_digits(text: str) -> str:
    """For `plain` text with no digit: English number words, or a lone Chinese numeral."""
    if regex.fullmatch(r"[负負]?[〇零一二两三四五六七八九十百千万萬亿億]+\W?", text):
        return regex.sub(r"^(\D?)十", r"\g<1>1十", text.translate(_CJK_DIGITS))
    text = regex.sub(
        rf"{_IN_WORDS} and a half\b", lambda found: f"{_value_of_words(found[0].lower())}.5", text
    )
    text = regex.sub(rf"(?i)\bhalf a (?=(?:dozen|{_SCALE})\b)", "0.5 ", text)
    text = regex.sub(rf"(?i)\ba (?=(?:dozen|{_SCALE})\b)", "one ", text)
    # The "three" of "three quarters" is only part of a value.
    if regex.search(
        r"(?i)\b(?:half|halves|(?:third|quarter|[a-z]+th)s|third|quarter|point)\b", text
    ):
        return text
    return regex.sub(_IN_WORDS, lambda found: str(_value_of_words(found[0].lower())), text)


def numbers_in(text: str, *, decimal_comma: bool = False) -> list[Number]:
    """The numbers of a `plain` text, in order."""
    numbers: list[Number] = []
    with localcontext(ARITHMETIC):
        for found in regex.finditer(_NUMBER, text):
            if found["word"]:
                continue
            measure = _MEASURE.match(text, found.end())
            unit = (measure and measure.lastgroup) or _CURRENCIES.get(found["currency"], "")
            number = replace(_number(found, decimal_comma), unit=unit)
            if numbers and (total := _continued(text, numbers[-1], number)):
                numbers[-1] = total
            else:
                numbers.append(number)
    return numbers


def _continued(text: str, first: Number, second: Number) -> Number | None:
    """1 million 200 thousand is one number."""
    if first.value is None or second.value is None or text[first.end : second.start] != " ":
        return None
    scale = _SCALES.get(first.text.rpartition(" ")[2].lower())
    if scale is None or not 0 < second.value < 10**scale:
        return None
    total = first.value + second.value.copy_sign(first.value)
    return Number(text[first.start : second.end], first.start, second.end, total)


def _number(found: regex.Match[str], decimal_comma: bool) -> Number:
    body, sign = found["body"], -1 if found["minus"] else 1
    maybe: list[Decimal]
    if found["cjk"]:
        value, maybe = _cjk(found["cjk"], decimal_comma), []
    elif regex.fullmatch(_DIGITS, body):
        value, maybe = _literal(body, decimal_comma)
    elif _names_places(found):
        value, maybe = _literal(body.rpartition("-")[2], decimal_comma)
    else:
        value, maybe = _compound(body, sign, decimal_comma)
        sign = 1
    power = sum(_SCALES[scale.lower()] for scale in found.captures("scale"))
    if (letter := found["letter"]) and value is not None:
        scale = _LETTER_SCALES[letter.lower()]
        if found["currency"] or letter == "k":
            power = scale
        elif letter.isupper():  # 300K may be a temperature
            power, maybe = scale, [value.scaleb(-scale)]
        else:  # 5m is more often a length
            maybe = [value.scaleb(scale)]

    def finished(each: Decimal) -> Decimal:
        each = each.scaleb(power) if power else each
        return each.copy_negate() if sign < 0 else each

    number = Number(found[0], found.start(), found.end(), None, tuple(map(finished, maybe)))
    if value is None:
        return number
    value = finished(value)
    if factor := found["factor"]:
        times, parts = Fraction(_FACTORS[factor.lower()]).as_integer_ratio()
        number, value = replace(number, maybe=(value,)), rounded(value * times / parts)
    return replace(number, value=value, is_percent=bool(found["percent"]))


def _names_places(found: regex.Match[str]) -> bool:
    """A text such as "pages 3-5" lists numbers, where "3-5 days" is one uncertain value."""
    before = found.string[max(0, found.start() - 10) : found.start()].lower()
    is_pair = regex.fullmatch(r"\d+-\d+", found["body"]) is not None
    return is_pair and before.endswith(("pages ", "lines ", "chapters ", "sections ", "steps "))


def _literal(digits: str, decimal_comma: bool) -> tuple[Decimal | None, list[Decimal]]:
    """The value of digits with separators, or else what they could mean."""
    digits, _, exponent = digits.lower().partition("e")
    usual, other = (",", ".") if decimal_comma else (".", ",")
    if (value := _with_point(digits, exponent, usual)) is not None:
        return value, []
    if (value := _with_point(digits, exponent, other)) is None:
        return None, []
    # One separator alone is ambiguous: 1,5 may be a list. 1.234,5 is not.
    return (value, []) if len(regex.findall(r"\D", digits)) > 1 else (None, [value])


def _with_point(digits: str, exponent: str, point: str) -> Decimal | None:
    whole, has_part, part = digits.partition(point)
    grouped = r"\d*|[1-9]\d{0,2}(\D)\d{3}(?:\1\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3}"  # last: 1,23,456
    if not regex.fullmatch(grouped, whole) or (has_part and not part.isdigit()):
        return None
    number = regex.sub(r"\D", "", whole) + f".{part}e{exponent or 0}"
    return _FLOAT_DIGITS.create_decimal(number) if part.strip("0") else Decimal(number)


def _compound(body: str, sign: int, decimal_comma: bool) -> tuple[Decimal | None, list[Decimal]]:
    """A fraction, a power or a closed form has a value. A range, a time or an open sum has none."""
    if len(body) > _LONGEST_FORMULA:
        return None, []
    parts = [_literal(each, decimal_comma)[0] for each in regex.findall(_DIGITS, body)]
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None, []
    value = _evaluated(("-" if sign < 0 else "") + body, known)
    joints = regex.sub(rf"{_BRACED}|\^\(?[-+]|[×·*x] ?10\^[-+(]*|[eE][-+]", "", body)
    is_open = regex.search(r"[-+×·*x]", joints) and not regex.search("[√π]", body)
    if value is not None and not is_open and joints.count("/") < 2:
        return value, []
    maybe = [] if value is None else [value]
    if known and regex.search(r"[-±:]|/.*/", joints):
        maybe += [sign * known[0], *known[1:]]
    if ":" in joints and len(known) == 2 and known[1]:
        first, second = known
        maybe += map(rounded, (first / second, first + second / 60, first * 60 + second))
    return None, maybe


def _evaluated(formula: str, literals: list[Decimal]) -> Decimal | None:
    """Rewrites it as Python, with each literal as its place in `literals`, and walks the tree."""
    places = iter(range(len(literals)))
    code = regex.sub(_DIGITS, lambda _: f"({next(places)})", formula)
    code = regex.sub(r"(\(\d+\)) (\(\d+\)/\(\d+\))", r"(\1+\2)", code)  # 2 1/2
    count = 1
    while count:
        code, count = regex.subn(rf"\\frac({_BRACED})\s*({_BRACED})", r"(\1/\2)", code)
    code = code.translate(str.maketrans("{}×·x", "()***")).replace("^", "**")
    code = regex.sub(r"(?<=[)π]) *(?=[(√π])", "*", code).replace("√", "root").replace("π", "pi")
    with suppress(SyntaxError, ValueError, ArithmeticError, RecursionError):
        value = _walk(ast.parse(code, mode="eval").body, literals)
        if value.is_finite() and abs(value.adjusted()) < 10_000:
            return rounded(value)
    return None


def _walk(node: ast.expr, literals: list[Decimal]) -> Decimal:
    match node:
        case ast.Constant(value=int(place)) if place < len(literals):
            return literals[place]
        case ast.Name(id="pi"):
            return _PI
        case ast.Call(func=ast.Name(id="root"), args=[inner]):
            return _walk(inner, literals).sqrt()
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=inner):
            return _walk(inner, literals) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            return _OPERATORS[type(operator)](_walk(left, literals), _walk(right, literals))
    raise ValueError("not arithmetic")


def rounded(value: Decimal) -> Decimal:
    return value if value == value.to_integral_value() else _FLOAT_DIGITS.plus(value)


def _cjk(text: str, decimal_comma: bool) -> Decimal | None:
    """3億5千万: 万 and 億 multiply all that stands before them, back to a larger one."""
    groups: list[tuple[int, Decimal]] = []
    current, power = Decimal(0), 0
    for token in regex.findall(rf"{_DIGITS}|\S", text):
        if token not in _CJK_SCALES:
            if (value := _literal(token, decimal_comma)[0]) is None:
                return None
            current = value
            continue
        power = _CJK_SCALES[token]
        while groups and groups[-1][0] <= power:
            current += groups.pop()[1]
        groups.append((power, current.scaleb(power)))
        current = Decimal(0)
    if regex.search(r"\D\d$", text):  # 1万2 is short for 1万2千
        current = current.scaleb(power - 1)
    return sum((value for _, value in groups), current)


def _value_of_words(words: str) -> int:
    total = current = 0
    for word in regex.findall("[a-z]+", words):
        if word == "hundred":
            current *= 100
        elif word in _SCALES:
            total, current = total + current * 10 ** _SCALES[word], 0
        else:
            current += _WORD_VALUES.get(word, 0)
    return total + current
