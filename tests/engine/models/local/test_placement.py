import pytest

from llmobs_tui.engine.search.proposers.embedded import read_text_files, slot_for_examples


def with_example(folder, name, content):
    (folder / name).write_bytes(content.encode())
    slot = slot_for_examples(read_text_files(folder, [name]), "rent")
    if slot is None:
        return None
    slot.file.insert(slot.after, slot.line('It\'s "late", {sorry}\\'))
    return (folder / name).read_bytes().decode()


@pytest.mark.parametrize(
    ("name", "before", "new", "after"),
    [
        ("a.txt", "rent | pay\nrent | owe\n", "rent | It's late sorry\n", "parent | mum\n"),
        ("a.txt", "\ufeffrent: pay\r\n", "rent: It's late sorry\r\n", "keys: lost"),
        ("a.md", '- "pay" -> rent\n', '- "It\'s late sorry" -> rent\n', ""),
        ("a.csv", "text,team\npay,rent\n", "It's late sorry,rent\n", "lost,keys\n"),
        ("a.json", '{\n "pay": "rent",\n', ' "It\'s late sorry": "rent",\n', ' "owe": "rent"\n}'),
        ("a.py", "A = [\n    ('rent', 'pay'),\n", "    ('rent', 'It’s late sorry'),\n", "]\n"),
        ("a.md", "Say rent or keys.\n", 'For an input like "It\'s late sorry", answer rent.\n', ""),
    ],
)
def test_a_line_takes_its_neighbours_shape_and_nothing_else_changes(
    tmp_path, name, before, new, after
):
    assert with_example(tmp_path, name, before + after) == before + new + after


def test_a_last_line_without_an_ending_gets_one(tmp_path):
    assert with_example(tmp_path, "a.txt", "rent: pay") == "rent: pay\nrent: It's late sorry\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.py", "rent = amount\n"),
        ("a.json", '{\n "pay": "rent"\n}'),
        ("a.txt", "rent: pay\0"),
        ("a.txt", "parent: mum\n"),
    ],
)
def test_no_line_goes_where_it_would_break_the_file_or_mean_nothing(tmp_path, name, content):
    assert with_example(tmp_path, name, content) is None
