import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import parse_json, read_text, text_lines


@pytest.mark.parametrize("text", ["NaN", '{"a": [Infinity]}', "-Infinity", "1e999"])
def test_a_number_that_is_not_finite_is_refused(text):
    with pytest.raises(ValueError, match="not a finite number"):
        parse_json(text)


def test_nan_can_be_read_as_no_value():
    assert parse_json('{"score": NaN}', nan_is_null=True) == {"score": None}


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_nesting_stops_at_a_hundred_levels(opening, closing):
    assert parse_json(opening * 100 + "1" + closing * 100)
    for depth in (101, 100_000):
        with pytest.raises(ValueError, match="limit of 100 levels"):
            parse_json(opening * depth + "1" + closing * depth)


def test_brackets_in_a_string_are_no_nesting():
    assert parse_json('"' + "[" * 500 + '"') == "[" * 500


def test_half_an_emoji_is_replaced_and_a_whole_one_kept():
    assert parse_json(r'["\ud83d", "\ud83d\ude00", "\\ud83d"]') == ["\ufffd", "😀", r"\ud83d"]


def read_back(folder, content):
    path = folder / "file.txt"
    path.write_bytes(content)
    return read_text(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "words", ["£5", "I was charged €5 extra", "mañana señor", "It’s “late”", "abc"]
)
def test_text_is_the_same_in_each_encoding(tmp_path, encoding, words):
    text = f"input,expected\n{words},fee\n"
    assert read_back(tmp_path, text.encode(encoding)) == text


@given(st.text("ab ,\n→★×°éÃÂ€™한😀\u200b\xa0\x1b\0", max_size=30))
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    assert read_back(tmp_path_factory.getbasetemp(), f"input\n{text}".encode()) == f"input\n{text}"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late_in_a_large_file(tmp_path, encoding):
    text = "plain words here\n" * 40_000 + "the café is open\n" * 40_000
    assert read_back(tmp_path, text.encode(encoding)) == text


def test_utf16_whose_bytes_look_like_utf8_is_still_utf16(tmp_path):
    assert read_back(tmp_path, "꧃꧃꧃\n".encode("utf-16")) == "꧃꧃꧃\n"


def test_another_code_page_is_refused_and_not_garbled(tmp_path):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_back(tmp_path, "input\nГде моя карта? Я жду её уже неделю\n".encode("cp1251"))


@pytest.mark.parametrize("gap", [0, 600_000])
def test_a_broken_byte_does_not_garble_the_rest_of_a_utf8_file(tmp_path, gap):
    content = b"caf\xc3 a\n" + b" " * gap + "\nmañana señor\n".encode()
    with pytest.raises(InputError, match="mixes text encodings"):
        read_back(tmp_path, content)
    first, _, last = text_lines(tmp_path / "file.txt", is_log=True)
    assert (first, last) == ((1, "caf\ufffd a\n"), (3, "mañana señor\n"))


def test_a_file_past_the_limit_is_refused(tmp_path):
    (path := tmp_path / "a.txt").write_text("x" * 2001)
    with pytest.raises(InputError, match=r"a.txt is larger than the limit of 0.002 MB"):
        read_text(path, 2000)


def test_a_line_past_the_limit_is_marked_and_the_next_keeps_its_number(tmp_path):
    path = tmp_path / "rows"
    path.write_bytes(b"a\r\n" + b"x" * 50 + b"\r" + "éééééé\nc".encode())
    assert list(text_lines(path, limit=10)) == [(1, "a\n"), (2, None), (3, None), (4, "c")]
