import json

import pytest

from llmobs_tui.engine.core.errors import MAX_DOCUMENT_BYTES, MAX_ROW_BYTES, InputError
from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.reports.audit.check import check_run
from llmobs_tui.engine.reports.opening import open_run
from tests.engine.reports.audit import samples
from tests.engine.reports.audit.samples import census, messages, put, write, write_census
from tests.support import empty_run


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_an_upstream_run_opens_with_its_rows_cases_and_census(tmp_path):
    write(tmp_path, samples.pr_87())
    view = open_run(tmp_path)
    state = view.state
    assert (state.created.kind, state.status) == ("foreign", "completed")
    assert [(r.decision, r.after_score) for r in state.rows] == [
        ("baseline", 0.4444),
        ("kept", 0.8333),
        ("discarded", 0.6667),
    ]
    assert view.census().coverage == "3 of 3 inspected"
    assert view.cases()["v-3"].expected == "billing"
    assert view.failure(state.passes_of(state.rows[2])[-1], "v-2").output == "sales"
    assert state.created.config["domain_notes"] == ["Refunds belong to billing."]


def test_nothing_is_made_up(tmp_path):
    state = open_run(write(tmp_path, samples.pr_87())).state
    assert state.final.verdict is None and state.final.held_out is None
    # The results on file are iteration 2's, and must not pass for what the census describes.
    assert state.censuses[-1].opened.evaluation is None
    assert state.passes_of(state.rows[0]) == state.passes_of(state.rows[1]) == []


def test_the_newest_generation_has_passes_and_a_test_interval(tmp_path):
    state = open_run(write(tmp_path, samples.newest())).state
    assert [row.after_score for row in state.rows] == [0.5, 0.8333, 0.6667]
    assert [each.scored for each in state.passes_of(state.rows[2])] == [6, 6, 6]
    assert (state.final.held_out.ci95, state.final.best_score) == ((0.0, 1.0), 0.8333)
    assert "proves nothing" in state.warnings[0]


def test_rows_without_ids_are_matched_to_cases_by_input(tmp_path):
    view = open_run(write(tmp_path, samples.pr_76()))
    last_pass = view.state.passes_of(view.state.rows[2])[-1]
    assert len(view.cases()) == 6
    failure = view.failure(last_pass, "line 2")
    assert (failure.expected, failure.output) == ("accounts", "sales")


def test_an_unfinished_run_keeps_its_test_cases_sealed(tmp_path):
    assert list(open_run(write(tmp_path, samples.pr_87())).cases("test")) == ["h-1", "h-2"]
    view = open_run(write(tmp_path, put(samples.pr_87(), "config.json/final_result", {})))
    assert (view.state.status, view.cases("test")) == ("stopped", {})


def test_opening_and_checking_write_nothing(tmp_path):
    paths = [write(tmp_path, samples.pr_87()), write_census(tmp_path, census())]
    before = files_in(tmp_path)
    for path in paths:
        assert open_run(path).census().described == 3
        check_run(path)
    assert files_in(tmp_path) == before


def test_a_reviewers_note_goes_beside_what_is_reviewed(tmp_path):
    folder, lone = write(tmp_path, samples.pr_87()), write_census(tmp_path, census())
    before = files_in(folder)
    for path, name in ((folder, "auto_experiment.review.json"), (lone, "census.review.json")):
        open_run(path).inbox.add(Note(text="A refund is billing."))
        assert open_run(path).inbox.path == tmp_path / name
        assert open_run(path).inbox.read().notes[0].text == "A refund is billing."
    assert files_in(folder) == before


def test_a_run_of_ours_is_found_by_folder_id_or_repository(tmp_path, monkeypatch):
    folder = empty_run(tmp_path)
    monkeypatch.chdir(tmp_path)
    for path in (folder.path, folder.events, tmp_path, folder.path.relative_to(folder.path.parent)):
        assert open_run(path).folder == folder


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_census_saved_on_windows_reads_the_same(tmp_path, encoding):
    document = put(census(), "descriptions/2/description", "Escribió «botón»; chose sales.")
    clean = open_run(write_census(tmp_path, document)).census()
    text = json.dumps(document, indent=2, ensure_ascii=False)
    (tmp_path / "census.json").write_text(text, encoding=encoding, newline="\r\n")
    assert open_run(tmp_path / "census.json").census() == clean


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "not valid JSON"),
        ('{"buckets": [', "not valid JSON"),
        ('{"failing_total": NaN}', "not a finite number"),
        ("[" * 101 + "]" * 101, "limit of 100 levels"),
        ('{"name": "a package", "version": "1.0"}', "is no census"),
        ("[1, 2]", "is no census"),
        ("7", "is no census"),
        ('{"port": 8080}', "is no census"),
    ],
)
def test_a_file_that_is_no_census_is_refused(tmp_path, text, said):
    (tmp_path / "census.json").write_text(text)
    with pytest.raises(InputError, match=said):
        open_run(tmp_path / "census.json")


def test_a_path_with_no_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        open_run(tmp_path / "nowhere")
    with pytest.raises(InputError, match="holds no run"):
        open_run(tmp_path)
    (tmp_path / "config.json").write_text('{"theme": "dark"}')
    with pytest.raises(InputError, match="holds no run"):
        open_run(tmp_path)


def test_files_past_a_limit_are_refused(tmp_path):
    with (tmp_path / "census.json").open("wb") as file:
        file.truncate(MAX_DOCUMENT_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MB"):
        open_run(tmp_path / "census.json")
    sample = put(samples.pr_87(), "eval_results.jsonl/1/output", "x" * MAX_ROW_BYTES)
    with pytest.raises(InputError, match=r"line 2: .* longer than the limit of 32 MB"):
        open_run(write(tmp_path, sample))


def test_a_result_line_that_was_cut_off_is_reported(tmp_path):
    folder = write(tmp_path, samples.pr_87())
    with (folder / "eval_results.jsonl").open("a") as file:
        file.write('{"id": "v-7", "sco')
    assert "line 7 is no JSON object" in messages(check_run(folder), "warning")
