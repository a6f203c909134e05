import pytest

from llmobs_tui.engine.reports.audit.check import check_run
from llmobs_tui.engine.reports.opening import open_run
from tests.engine.reports.audit.samples import census, messages, put, without, write_census


def test_a_sound_census_has_no_findings(tmp_path):
    assert check_run(write_census(tmp_path, census())) == []


def test_a_sample_is_sound_and_says_so(tmp_path):
    path = write_census(tmp_path, census() | {"failing_total": 47})
    assert check_run(path) == []
    assert open_run(path).census().coverage == "3 of 47 inspected"


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        ("failing_total", 2, "describes 3 cases, but failing_total is 2"),
        ("failing_total", -1, "no count is below 0"),
        ("described", 2, "says that 2 cases were described, but holds 3"),
        ("buckets/0/count", 3, "add up to 4, but only 3"),
        ("buckets/0/count", 1, "count of 1, but lists 2"),
        ("buckets/0/count", 1.5, "no number of cases"),
        ("buckets/0/members", ["v-3"], "count of 2, but lists 1"),
        ("buckets/0/examples/1", "v-9", "no description: v-9"),
        ("buckets/0/examples/1", "v-3", "same case twice: v-3"),
        ("buckets/0/examples/1", "v-5", "more than one bucket: v-5"),
        ("descriptions/1/id", "v-3", "describes the same case twice: v-3"),
    ],
)
def test_a_contradiction_is_an_error(tmp_path, path, value, said):
    findings = check_run(write_census(tmp_path, put(census(), path, value)))
    assert said in messages(findings, "error")


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("failing_total", "gives no failing_total"),
        ("described", "gives no described"),
        ("descriptions", "has no descriptions"),
        ("description", "no text in its description of v-3"),
        ("score", "no score for v-3"),
        ("examples", "cannot be checked against its members"),
        ("count", "gives no count"),
        ("buckets", "hold 0 of the 3"),
    ],
)
def test_what_is_missing_is_only_a_warning(tmp_path, key, said):
    findings = check_run(write_census(tmp_path, without(census(), key)))
    assert said in messages(findings, "warning")
    assert not messages(findings, "error")


def test_renamed_keys_and_other_types_read_the_same(tmp_path):
    drifted = {
        "failingTotal": "3",
        "described": 3.0,
        "coverage_note": "All of them.",
        "descriptions": [
            {"case_id": each["id"], "score": 0, "what_happened": each["description"], "note": "x"}
            for each in census()["descriptions"]
        ],
        "buckets": [
            {"name": "refunds", "failures": 2, "ids": ["v-3", "v-4"], "description": "To sales."},
            {"label": "not_english", "size": 1, "examples": [{"id": "v-5"}], "summary": "Unread."},
        ],
    }
    clean = open_run(write_census(tmp_path, census())).census()
    path = write_census(tmp_path, drifted)
    assert open_run(path).census() == clean
    assert check_run(path) == []


@pytest.mark.parametrize(
    "document",
    [
        {"format/parse": 2, "refusal/empty": 1},
        {"buckets": {"format/parse": ["a", "b"], "refusal/empty": ["c"]}},
        {"scored": 9, "format/parse": {"count": 2, "ids": []}, "refusal/empty": {"count": 1}},
        [{"tag": "format/parse", "count": 2}, {"tag": "refusal/empty", "count": 1}],
    ],
)
def test_the_oldest_shapes_open_without_a_made_up_coverage(tmp_path, document):
    path = write_census(tmp_path, document)
    opened = open_run(path).census()
    assert [(b.tag, b.count) for b in opened.buckets] == [("format/parse", 2), ("refusal/empty", 1)]
    assert opened.coverage == "coverage not recorded"
    assert not messages(check_run(path), "error")


def test_a_shortened_id_leads_to_its_description(tmp_path):
    whole = "7f3c9a12-55aa-4d0e-9c1b-0e8d2f6a4b77"
    document = put(put(census(), "descriptions/2/id", whole), "buckets/1/examples", ["7f3c9a12"])
    path = write_census(tmp_path, document)
    assert check_run(path) == []
    assert open_run(path).census().buckets[1].members == [whole]


def test_many_wrong_ids_make_one_short_finding(tmp_path):
    document = put(census(), "buckets/0/examples", [f"x-{n}" for n in range(5000)])
    findings = check_run(write_census(tmp_path, document))
    assert "x-4 and 4,995 more" in messages(findings, "error")
    assert len(findings) < 5
