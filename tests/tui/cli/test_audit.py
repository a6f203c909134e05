from tests.engine.reports.audit.samples import census, pr_87, put, write, write_census
from tests.support import cli, cli_json


def test_json_has_the_coverage_buckets_and_findings(tmp_path):
    write_census(tmp_path, census() | {"failing_total": 47})
    assert cli_json("audit", "census.json", "--check", cwd=tmp_path) == {
        "coverage": "3 of 47 inspected",
        "buckets": [{"tag": "refunds", "count": 2}, {"tag": "not_english", "count": 1}],
        "findings": [],
    }


def test_an_error_exits_1_and_a_warning_does_not(tmp_path):
    write(tmp_path, pr_87())
    findings = cli_json("audit", ".", "--check", cwd=tmp_path)["findings"]
    assert {finding["level"] for finding in findings} == {"warning"}
    write(tmp_path, put(pr_87(), "census.json/buckets/0/count", 1))
    assert cli_json("audit", ".", "--check", cwd=tmp_path, expect=1)["findings"][0] == {
        "level": "error",
        "message": "Bucket refunds has a count of 1, but lists 2 cases.",
    }


def test_without_a_terminal_it_checks_and_prints_only_text(tmp_path):
    write_census(tmp_path, put(census(), "buckets/0/tag", "[/b]\x1b]0;title\x07\nerror  forged"))
    lines = cli("audit", "census.json", cwd=tmp_path, env={"PATH": ""}).stdout.splitlines()
    assert lines == [
        "Census: 3 of 3 inspected",
        "      2  [/b]�]0;title� error forged",
        "      1  not_english",
        "",
        "0 errors, 0 warnings.",
    ]


def test_a_path_that_is_not_there_exits_2(tmp_path):
    assert "does not exist" in cli_json("audit", "nowhere", cwd=tmp_path, expect=2)["error"]
