import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.data.logs import LogOptions
from llmobs_tui.engine.data.results import read_results
from llmobs_tui.engine.evaluation.scorers.text import exact


def read(folder, name, text, **named):
    (folder / name).write_text(text)
    return read_results([folder / name], LogOptions(named), exact)


def scores_of(file):
    return [getattr(result.score, "value", None) for result in file.results]


def test_scores_as_people_and_spreadsheets_write_them(tmp_path):
    numbers = {"0.5": 0.5, "0,5": 0.5, "0,125": 0.125, "85 %": 0.85, "−1": -1, "1E-2": 0.01}
    cells = numbers | {"TRUE": 1, " Fail": 0} | dict.fromkeys(["", "N/A", "NaN", "inf"])
    text = "Run 4\nInput;Output;Score\n" + "".join(f"q;a;{cell}\n" for cell in cells)
    assert scores_of(read(tmp_path, "r.csv", text)) == list(cells.values())


@pytest.mark.parametrize("cell", ["good", "1,234", "4/5"])
def test_a_score_that_is_unclear_is_refused(tmp_path, cell):
    with pytest.raises(InputError, match=f'line 3: the score "{cell}" is not a plain number'):
        read(tmp_path, "r.csv", f"input;output;score\nq;a;1\nq;a;{cell}\n")


def test_a_score_too_large_to_add_up_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 2: the score 1e\+308 is past the limit"):
        read(tmp_path, "r.csv", "input;output;score\nq;a;1e308\nq;a;1e308\n")


def test_a_missing_or_nan_score_is_no_zero(tmp_path):
    endings = ["", ', "score": NaN', ', "score": null', ', "score": 0', ', "score": true']
    text = "".join(f'{{"input": "q", "output": "a"{ending}}}\n' for ending in endings)
    assert scores_of(read(tmp_path, "r.jsonl", text)) == [None, None, None, 0, 1]


def test_without_a_score_column_outputs_are_compared(tmp_path):
    file = read(tmp_path, "r.csv", "question,reference,response\nq,a,a\nq,a,b\nq,a,\nq,,a\n")
    assert file.columns == {"input": "question", "expected": "reference", "output": "response"}
    assert scores_of(file) == [1, 0, 0, None]


def test_flags_name_nested_fields(tmp_path):
    row = '{"n": 4, "vars": {"q": "Hi"}, "text": [1], "by": {"v": 0.5, "why": "Half."}}'
    text = f'{{"results": [{row}]}}'
    flags = {"id": "n", "input": "vars", "output": "text", "score": "by.v"}
    [result] = read(tmp_path, "r.json", text, justification="by.why", **flags).results
    assert (result.case.id, result.case.input, result.output) == ("4", {"q": "Hi"}, [1])
    assert (result.score.value, result.score.justification) == (0.5, "Half.")


@pytest.mark.parametrize(
    ("text", "named", "cause"),
    [
        ("input,answer,score\nq,a,1\n", {}, "Name it with --output"),
        ("input,output,score\nq,a,1\n", {"trace": "steps"}, 'no column "steps"'),
        ("id,input,output,score\n7,q,a,1\n7,q,a,1\n", {}, "line 3.*already used at.*line 2"),
        ("input,output,score\n", {}, "holds no results"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, text, named, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "r.csv", text, **named)
