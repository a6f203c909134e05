import csv
import io
import re
import shutil
from html.parser import HTMLParser
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from llmobs_tui.engine.jobs.reporting import report_writer
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.reports.html import Scale, score_chart
from llmobs_tui.engine.reports.markdown import PULL_REQUEST_CHARS, as_markdown
from llmobs_tui.engine.reports.summary import run_summary
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from tests.engine.reports.audit import samples
from tests.engine.reports.audit.real_run import finished_run, moments_of_the_run, tamper
from tests.tui.screens.story import Story

both_formats = pytest.mark.parametrize("kind", ["html", "md"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Read only."""
    return finished_run(tmp_path_factory)


@pytest.fixture(scope="module")
def reports(run):
    return {kind: report_on(run, kind) for kind in ("html", "md")}


def report_on(path, kind):
    report_writer(path, kind)(file := io.StringIO())
    return file.getvalue()


def results_of(path):
    return list(csv.DictReader(io.StringIO(report_on(path, "csv"))))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)
        self.tags = {tag for tag, _ in self.elements}

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@both_formats
def test_a_report_leads_with_the_verdict_and_its_warnings(run, reports, kind):
    state = RunView.load(RunFolder(run)).state
    low, high = state.final.held_out.ci95
    text = reports[kind].split("</style>")[-1]
    order = ["Improved", f"{low:+.3f} to {high:+.3f}", "The baseline has errors", "provisional"]
    places = [text.index(each) for each in order]
    assert places == sorted(places)
    for fact in ("Domain notes", "+password accounts", state.created.start_sha, "inspected"):
        assert fact in text
    assert f"{state.spend['app'].calls:,} calls" in text


def test_the_page_is_self_contained_and_case_text_stays_text(reports):
    page = Page(reports["html"])
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert "<script>alert(1)</script>" in page.text and "\x1b" not in page.text
    anchors = {f"#{attributes['id']}" for _, attributes in page.elements if "id" in attributes}
    links = {attributes["href"] for _, attributes in page.elements if "href" in attributes}
    assert links - anchors == {"#closed"}


def test_every_count_on_the_page_opens_that_many_cases(reports):
    html = reports["html"]
    counts = re.findall(r'<a class="count" href="#([\w-]+)"[^>]*>(\d+)</a>', html)
    assert len(counts) > 25
    assert set(re.findall(r'<span class="count">(\d+)</span>', html)) == {"0"}
    for anchor, count in counts:
        drawer = html.split(f'id="{anchor}"')[1].split("</section>")[0]
        named = re.search(r'<p class="ids">(.*)</p>', drawer)
        assert drawer.count("<article") + (named[1].count(",") + 1 if named else 0) == int(count)


def test_case_text_stays_text_in_markdown(reports):
    html = MarkdownIt("gfm-like").render(reports["md"])
    page = Page(html)
    assert not page.tags & {"script", "img", "a", "b", "h1", "dd"}
    assert html.count("<details") == html.count("</details>")
    assert "<script>alert(1)</script>" in page.text
    assert "@octocat" not in re.sub(r"<code.*?</code>", "", html, flags=re.DOTALL)


def test_a_long_run_still_fits_a_pull_request(run):
    view = RunView.load(RunFolder(run))
    state = view.state
    state.changes[1] = state.changes[1].replace(diff="+a long line of the change\n" * 5000)
    state.rows[:] = [state.rows[0], *[state.rows[1]] * 50]
    markdown = as_markdown(run_summary(view))
    assert len(markdown) <= PULL_REQUEST_CHARS
    assert markdown.count("| **Kept: better on validation**") == 50


@both_formats
def test_a_sample_never_looks_like_the_whole(run, reports, kind):
    baseline = RunView.load(RunFolder(run)).census(0)
    assert baseline.is_sample
    text = Page(reports[kind]).text
    assert baseline.coverage in text and "are not totals" in text


@both_formats
def test_a_contradiction_stands_beside_the_verdict(tmp_path_factory, reports, kind):
    assert "found no contradiction" in reports[kind]
    tamper(run := finished_run(tmp_path_factory), "result.json/delta", 0.5)
    text = report_on(run, kind)
    assert text.index("contradict each other") < text.index("Validation scores")
    assert "found no contradiction" not in text


@pytest.fixture
def cut_off_in_the_test(tmp_path_factory):
    """Every held-out case has been scored, and only the verdict is missing."""
    run, last = finished_run(tmp_path_factory), moments_of_the_run(tmp_path_factory)[-1]
    log = (run / "events.jsonl").read_text().split('{"type":"concluded"')[0]
    shutil.copytree(last, run, dirs_exist_ok=True)
    (run / "events.jsonl").write_text(log)
    return run


def test_no_test_case_appears_before_the_end(cut_off_in_the_test):
    run = cut_off_in_the_test
    texts = [report_on(run, kind) for kind in ("html", "md", "csv")]
    assert all("No verdict" in text and "stay sealed" in text for text in texts[:2])
    for case in RunFolder(run).read_cases("test").values():
        reference = re.search(r"R\d+X", case.input)[0]
        assert not any(reference in text or re.search(rf"\b{case.id}\b", text) for text in texts)


@both_formats
def test_a_run_that_has_only_begun_says_what_it_lacks(tmp_path_factory, kind):
    text = report_on(moments_of_the_run(tmp_path_factory)[0], kind)
    assert "was cut off" in text and "A baseline score" in text


@both_formats
@pytest.mark.parametrize(
    "sample", [samples.first_draft, samples.pr_76, samples.pr_87, samples.newest]
)
def test_an_upstream_run_gets_no_verdict_and_says_what_it_lacks(tmp_path, sample, kind):
    folder = samples.write(tmp_path, sample())
    url = "https://ann:hunter2hunter2@example.com/desk.git"
    tamper(folder, "config.json/repo_url", url)
    text = report_on(folder, kind)
    assert "No verdict" in text and "no diffs and no record of spending" in text
    assert "0.833" in text and "Improved" not in text
    assert "hunter2" not in text


@both_formats
def test_a_lone_census_has_a_report(tmp_path, kind):
    text = report_on(samples.write_census(tmp_path, samples.census()), kind)
    assert "a census alone" in text and "Sent a refund to sales." in text


def test_the_csv_has_every_result_and_they_give_the_scores(run):
    state, rows = RunView.load(RunFolder(run)).state, results_of(run)
    created = state.created
    assert len(rows) == 4 * created.val_count + 2 * created.test_count
    for row in state.rows:
        own = [r for r in rows if (r["iteration"], r["split"]) == (str(row.iteration), "val")]
        assert fmean(float(r["score"]) for r in own if r["score"]) == pytest.approx(row.after_score)
    crash = next(r for r in rows if r["id"] == "t-7")
    assert crash["score"] == "" and "KeyError" in crash["error"]
    assert rows[0]["input"].endswith("\n'=1+1;'=2")


def test_a_kinder_judge_is_not_drawn_as_a_better_app(tmp_path):
    view = RunView.load(Story(tmp_path).with_a_kinder_judge().folder)
    (table,) = (b for b in run_summary(view).blocks[0].blocks if isinstance(b, doc.Table))
    chart = score_chart(table.chart)
    (rise,) = [y1 - y2 for x1, y1, x2, y2 in chart.steps if x1 == x2]
    assert rise == pytest.approx(chart.scale.at(52 / 60) - chart.scale.at(47 / 60), abs=0.02)


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=5))
def test_a_scale_encloses_its_values(values):
    scale = Scale.around(values)
    assert 2 <= len(scale.ticks) <= 8
    assert all(0 <= scale.at(value) <= 100 for value in values)
