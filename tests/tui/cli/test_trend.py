import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from click import UsageError

from llmobs_tui.engine.api import check_run
from llmobs_tui.engine.core.buckets import Edit
from llmobs_tui.engine.core.config.experiment import DatadogConfig
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import Note, Request
from llmobs_tui.engine.datadog import source
from llmobs_tui.engine.jobs.export import retry_run
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.jobs.reporting import save_report
from llmobs_tui.engine.review.exports import draft_rubric
from llmobs_tui.engine.review.trend import Trend
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.view import RunView
from tests.engine.review.logs import said
from tests.fakes.intake import Intake
from tests.fakes.judge import add_rows
from tests.fakes.model_server import ModelServer, Refusal
from tests.fakes.weeks import ROLES, week, write
from tests.support import REPOSITORY
from tests.tui.cli.test_judge import call, configure
from tests.tui.cli.test_review import datadog  # noqa: F401

UNTIMED, UNSCORED = ["timestamp"], ["score"]
BOTH = "Fail a false claim of a refund, and an invented date."


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ModelServer(**ROLES) as server:
        configure(server)
        yield server


def census(*arguments, expect=0):
    return call("census", *arguments, expect=expect)


def changes(result):
    return {each["tag"]: each["change"] for each in result["changes"]}


def periods(result, *keys):
    return [tuple(each[key] for key in ("period", *keys)) for each in result["trend"]]


def counts(result, kind):
    return [each["buckets"][f"wanted-{kind}"]["count"] for each in result["trend"]]


def folder_of(result):
    return RunFolder(Path(result["run_dir"]))


def edit(result, *entries):
    return [Inbox(folder_of(result).inbox).add(each) for each in entries]


def test_weeks_show_what_is_new_grew_shrank_and_returned(server):
    weeks = [week(0, a=4, b=20, c=10, d=12), week(1, a=4, b=20, c=10)]
    weeks.append(week(2, a=25, b=2, c=12, d=6, e=1))
    result = census(write("logs.jsonl", *weeks[::-1]), "--by", "week", "--fail-if-worse", expect=1)
    assert periods(result, "conversations", "failing", "described") == [
        ("2026-W02", 100, 46, 46),
        ("2026-W03", 100, 34, 34),
        ("2026-W04", 100, 46, 46),
    ]
    kinds = {"a": "grew", "b": "shrank", "d": "returned", "e": "new"}
    assert changes(result) == {f"wanted-{kind}": change for kind, change in kinds.items()}
    share = result["trend"][-1]["buckets"]["wanted-a"]
    assert share == {"count": 25, "share": 0.25, "ci95": pytest.approx([0.1755, 0.343], abs=1e-3)}
    assert check_run(result["run_dir"]) == []
    assert call("resume", result["run_dir"], expect=1)["changes"] == result["changes"]
    assert len(census("logs.jsonl", "--by", "day")["trend"]) == 15


def test_a_fix_or_a_wobble_passes_the_gate(server):
    census(write("a.jsonl", week(0, a=20, b=10)))
    gate = ["--from", "last", "--fail-if-worse"]
    assert changes(census(write("b.jsonl", week(1, a=25, b=7)), *gate)) == {}
    assert changes(census(write("c.jsonl", week(2, b=9)), *gate)) == {"wanted-a": "shrank"}


def on(day, rows, **more):
    return [row | {"timestamp": day, **more} for row in rows]


@pytest.mark.parametrize(
    ("by", "added"),
    [
        ("day", [*on("2026-03-02", week(2, 50, z=20)), *on("2026-03-03", week(3, 2))]),
        ("day", [*on("2026-03-02", week(2, 50, z=20)), *on("2026-03-03", week(3, 50, z=20))]),
        ("day", [*on("yesterday", week(2, 50, z=20)), *on("2026-03-03", week(3, 5))]),
        ("release", on("2026-03-02", week(2, 50, z=20), release="v1.8")),
        ("release", on("2026-03-02", week(2, 50, z=20), release="v1.9")),
    ],
    ids=["after midnight", "two days", "no time", "rolled back", "same release"],
)
def test_the_gate_is_on_all_that_a_census_adds(server, by, added):
    census(write("a.jsonl", week(0, 50, a=3), week(1, 50, a=3)), "--by", by)
    result = census(write("b.jsonl", added), "--from", "last", "--fail-if-worse", expect=1)
    found = [*result["changes"], *result["changes_since"]]
    assert [(each["tag"], each["change"]) for each in found] == [("wanted-z", "new")]


def test_the_last_census_is_found_beside_the_output_and_scores_as_it_did(server):
    def rows(number, slow):
        return [row | {"seconds": 9 if n < slow else 1} for n, row in enumerate(week(number, 50))]

    gate = ["--from", "last", "--fail-if-worse", "-o"]
    scoring = ["--score", "seconds", "--direction", "minimize", "--pass-at", 2]
    first = census(write("a.jsonl", rows(0, 5)), *scoring, *gate, "out/a")
    assert "No earlier census was found" in json.dumps(first["notices"])
    result = census(write("b.jsonl", rows(1, 30)), "--pass-at", 3, *gate, "out/b", expect=1)
    assert periods(result, "failing") == [("a.jsonl", 5), ("b.jsonl", 30)]


def test_a_label_outlasts_logs_that_come_again_without_it(server):
    rows = week(0, 20, a=2)
    add_rows(Path("a.jsonl.labels.jsonl"), [{"id": "w0-015", "label": "fail"}])
    census(write("a.jsonl", rows), "--by", "week")
    result = census(write("b.jsonl", rows[10:], week(1, 20)), "--from", "last")
    assert periods(result, "conversations", "failing") == [("2026-W02", 20, 3), ("2026-W03", 20, 0)]


def test_conversations_with_no_score_are_no_fix(server):
    census(write("a.jsonl", week(0, a=30)))
    result = census(write("b.jsonl", week(1, 60, a=2), week(2, 40, UNSCORED)), "--from", "last")
    assert (
        changes(result) == {}
        and "40 conversations of b.jsonl have no score" in result["caveats"][0]
    )


def test_a_note_that_the_config_rewords_is_replaced(server):
    config = Path("experiment.toml").read_text()
    for number, days in enumerate((5, 10)):
        Path("experiment.toml").write_text(f'domain_notes = "It takes {days} days."\n{config}')
        result = census(write("a.jsonl", week(number, 5, a=1)), "--from", "last", "--note", days)
    assert result["domain_notes"] == ["5", "It takes 10 days.", "10"]


def test_each_period_has_its_own_sample_and_a_share_is_of_all(server):
    write("logs.jsonl", week(0, 400, a=200, b=100), week(1, 20, a=3))
    result = census("logs.jsonl", "--by", "week", "--max-described", 30)
    assert periods(result, "failing", "described") == [("2026-W02", 300, 30), ("2026-W03", 3, 3)]
    share = result["trend"][0]["buckets"]["wanted-a"]
    assert share["share"] == pytest.approx(share["count"] / 30 * 0.75)
    assert share["ci95"][0] < 0.5 < share["ci95"][1] and share["ci95"][1] - share["ci95"][0] > 0.2


def test_names_definitions_merges_and_notes_are_carried_over(server):
    first = census(write("a.jsonl", week(0, a=10, b=10, c=10)))
    edit(
        first,
        Edit(action="rename", bucket="wanted-a", tag="lost-refund"),
        Edit(action="define", bucket="wanted-a", text="A refund is lost."),
        Edit(action="merge", bucket="wanted-c", into="wanted-b"),
        Note(text="A voucher is a refund."),
    )
    server.requests.clear()
    result = census(write("b.jsonl", week(1, a=10, b=9, c=12)), "--from", first["run_dir"])
    buckets = {each["key"]: (each["tag"], each["count"]) for each in result["buckets"]}
    assert buckets == {"wanted-a": ("lost-refund", 10), "wanted-b": ("wanted-b", 21)}
    assert (counts(result, "b"), changes(result)) == ([20, 21], {})
    known = server.asked("synthesizer")[0].block("buckets")
    assert "lost-refund: A refund is lost.\n  e.g. It went wrong; wanted a." in known
    assert server.asked("describer")[0].block("domain_notes") == "- A voucher is a refund."
    edit(result, Edit(action="merge", bucket="wanted-a", into="wanted-b"))
    assert counts(call("resume", result["run_dir"]), "b") == [30, 31]


def test_the_model_cannot_take_a_carried_key_away(server):
    census(write("a.jsonl", week(0, a=5)))
    server.answers["synthesizer"] = {
        "buckets": [{"tag": "all", "members": [1], "merges": ["wanted-a"]}]
    }
    assert counts(census(write("b.jsonl", week(1, b=5)), "--from", "last"), "a") == [5, 0]


def test_a_split_is_neither_a_new_bucket_nor_a_fix(server):
    census(write("a.jsonl", week(0, a=40)), "--by", "week")
    second = census(write("b.jsonl", week(0, a=40)[90:], week(1, a=40)), "--from", "last")
    half = second["buckets"][0]["members"][:30]
    [split] = edit(second, Edit(action="split", bucket="wanted-a", cases=half, tag="part"))
    result = call("resume", second["run_dir"])
    assert changes(result) == {}
    assert [each["buckets"][split.new_key]["share"] for each in result["trend"]] == [None, 0.3]
    edit(second, Request(action="regroup"))
    assert "need these buckets" in drive(folder_of(second)).state.notices["request"].message


def test_overlapping_logs_count_once_and_cost_once(server):
    old, new = week(0, a=10, without=UNSCORED), week(1, a=12, without=UNSCORED)
    Path("rubric.md").write_text("Fail fault a.")
    first = census(write("a.jsonl", old, new[:6]), "--by", "week", "--rubric", "rubric.md")
    edit(first, Note(text="This changes the judge's prompt."))
    shutil.rmtree(".auto_experiment/judgements")
    server.requests.clear()
    result = census(write("b.jsonl", old[5:], new), "--from", "last")
    assert periods(result, "conversations") == [("2026-W02", 100), ("2026-W03", 100)]
    assert counts(result, "a") == [10, 12]
    assert (len(server.asked("judge")), len(server.asked("describer"))) == (94, 6)
    server.requests.clear()
    assert census("b.jsonl", "--from", "last")["trend"] == result["trend"]
    assert server.requests == []


def test_reused_descriptions_do_not_outweigh_the_later_days(server):
    rows = week(0, 200, a=100, b=100)
    census(write("a.jsonl", rows[:100]), "--by", "week", "--max-described", 40)
    result = census(write("b.jsonl", rows), "--from", "last", "--max-described", 10)
    [shares] = [each["buckets"] for each in result["trend"]]
    assert [(shares[key]["count"], shares[key]["share"]) for key in sorted(shares)] == [
        (40, 0.5),
        (10, 0.5),
    ]


def test_a_conversation_that_went_on_counts_once_and_one_with_its_id_twice(server):
    rows = week(0, 3, a=1)
    census(write("a.jsonl", rows), "--by", "week")
    rows[1]["messages"] += [said("user", "And?"), said("assistant", "FAULT-b")]
    rows[1]["timestamp"] = "2026-01-07"  # of its last message
    rows[1]["score"], rows[2]["messages"][0]["content"] = 0, "Another one."
    result = census(write("b.jsonl", rows[1:]), "--from", "last")
    assert periods(result, "conversations", "failing") == [("2026-W02", 4, 2)]
    assert "too: 1 conversation (w0-002)" in json.dumps(result["notices"])


def test_without_times_a_log_that_grew_adds_a_period_of_what_is_new(server):
    old, new = week(0, a=30, without=UNTIMED), week(1, 50, without=UNTIMED)
    census(write("chat.jsonl", old))
    result = census(write("chat.jsonl", old, new), "--from", "last")
    assert periods(result, "conversations") == [("chat.jsonl", 100), ("chat.jsonl (2)", 50)]
    assert changes(result) == {"wanted-a": "shrank"}


def test_results_of_the_same_cases_are_whole_periods_and_say_so(server):
    census(write("a.jsonl", week(0, a=30, without=UNTIMED)))
    server.requests.clear()
    result = census(write("b.jsonl", week(0, a=5, without=UNTIMED)), "--from", "last")
    assert periods(result, "conversations", "failing") == [
        ("a.jsonl", 100, 30),
        ("b.jsonl", 100, 5),
    ]
    assert "earlier period too: 75 conversations" in json.dumps(result["notices"])
    assert server.requests == []


def test_an_uncut_census_is_cut_when_a_later_one_is(server):
    census(write("a.jsonl", week(0, a=10), week(1, a=20)))
    result = census(write("b.jsonl", week(2, a=30)), "--from", "last", "--by", "week")
    assert counts(result, "a") == [10, 20, 30]


@pytest.mark.parametrize("without", [[], UNTIMED])
def test_releases_are_in_their_order_and_rows_with_none_are_named(server, without):
    rows = [week(number, 10, without, a=1) for number in (2, 0, 1)]
    write("logs.jsonl", *rows, week(3, 2, [*without, "release"]))
    result = census("logs.jsonl", "--by", "Release")
    assert periods(result) == [("v1.8",), ("v1.9",), ("v1.10",)]
    assert "for want of a Release: 2 rows (w3-000, w3-001)" in json.dumps(result["notices"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--by", "week"], 'no conversation of logs.jsonl has one.*"5 Jan" is not one'),
        (["--by", "relaese"], 'no column "relaese".*Did you mean "release"'),
        (["--by", "user"], "into 401 periods, and the most is 400"),
        (["--fail-if-worse"], "needs periods to compare"),
        (["--from", "nowhere"], "nowhere does not exist"),
        (["--markdown", "logs.jsonl"], "is an input"),
        (["--ml-app", "desk"], "either LOGS or --ml-app"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_spent(server, flags, cause):
    write("logs.jsonl", [r | {"timestamp": "5 Jan", "user": r["id"]} for r in week(0, 401, a=1)])
    with pytest.raises((InputError, UsageError), match=cause):
        census("logs.jsonl", *flags)
    assert not Path(".auto_experiment").exists() and server.requests == []


def test_the_gate_does_not_pass_what_it_could_not_see(server):
    first = census(write("a.jsonl", week(0, a=10)))
    gate = ["--from", first["run_dir"], "--fail-if-worse"]
    result = census(write("b.jsonl", week(1, a=10)), *gate, "--max-described", 0, expect=1)
    assert result["trend"][-1]["buckets"]["wanted-a"] == {"count": 0, "share": None, "ci95": None}
    assert result["changes"] == [] and "failures are not described" in result["caveats"][0]
    write("c.jsonl", week(1, 10, a=1), week(2, 90, UNSCORED))
    assert "have no score" in census("c.jsonl", *gate, expect=1)["caveats"][0]
    server.answers["synthesizer"] = Refusal(400)
    result = census("b.jsonl", *gate, expect=1)
    assert result["changes"] == [] and "in no bucket" in result["caveats"][0]
    assert result["trend"][-1]["buckets"]["wanted-a"]["ci95"][1] > 0.1


def test_an_unfinished_census_is_not_gone_on_from(server):
    first = census(write("a.jsonl", week(0, a=3)))
    server.answers["describer"] = Refusal(400)
    failed = census(write("b.jsonl", week(1, a=3)), "--from", "last", expect=1)
    with pytest.raises(InputError, match="is not finished"):
        census("b.jsonl", "--from", failed["run_dir"])
    again = census("a.jsonl", "--from", "last")
    assert f"goes on from {first['run_id']}" in json.dumps(again["notices"])


def test_the_last_folder_is_enough_and_every_point_has_its_descriptions(server):
    census(write("a.jsonl", week(0, a=3)), "-o", "one")
    census(write("b.jsonl", week(1, a=4)), "--from", "one/census.json", "-o", "two")
    shutil.rmtree("one")
    result = census(write("c.jsonl", week(2, a=5)), "--from", "two", "-o", "three")
    trend = Trend(RunView.load(folder_of(result)))
    members = [trend.members(period, "wanted-a") for period in trend.periods]
    assert [len(each) for each in members] == counts(result, "a") == [3, 4, 5]
    assert trend.conversation(members[1][0][0], "w1-000").output == "FAULT-a"
    with pytest.raises(InputError, match="which is not here"):
        trend.conversation(members[0][0][0], "w0-000")
    stored = Path("three/earlier", members[0][0][0].file)
    stored.write_text(stored.read_text().replace('"wanted-a"', '"wanted-b"', 1))
    [finding] = check_run("three")
    assert "a.jsonl" in finding["message"] and finding["level"] == "error"


@pytest.mark.parametrize("kind", ["runs", "censuses"])
def test_it_goes_on_from_what_a_release_stored(server, kind):
    stored = sorted((REPOSITORY / "tests/stored").glob(f"**/{kind}/*/census.json"))
    assert stored
    for path in stored:
        before = json.loads(path.read_text())
        later = week(500, 30, a=30)  # than any that is stored
        result = census(write("b.jsonl", later), "--from", path.parent)
        keys = {each["key"] for each in result["emptied_buckets"]}
        assert keys >= {each["key"] for each in before["buckets"]} - {"ungrouped"}
        assert not keys or changes(result)["wanted-a"] == "new"


def test_reports_hold_the_trend_and_its_words_stay_text(server):
    census(
        write("a.jsonl", [row | {"release": "<b>|x"} for row in week(0, a=20)]), "--by", "release"
    )
    result = census(write("b.jsonl", week(1, b=9)), "--from", "last", "--markdown", "summary.md")
    summary = Path("summary.md").read_text()
    assert (
        summary.startswith("## Worse") and "| 0% (95%: 0–4%) | 9% (95%: 5–16%) | **new**" in summary
    )
    save_report(folder_of(result).path, Path("report.html"), "html")
    page = Path("report.html").read_text()
    assert "<b>|x" not in page and "&lt;b&gt;|x: 20% (95%: 13–29%)" in page and "w0-000" in page


def test_shares_go_to_datadog_and_wait_when_it_is_down(server):
    with Intake() as intake:
        table = f'[export]\nml_app = "desk"\n[[export.destinations]]\nagent_url = "{intake.url}"\n'
        configure(server, table)
        census(write("a.jsonl", week(0, a=20)))
        assert intake.arrivals == []
        intake.otherwise = 403
        result = census(write("b.jsonl", week(1, b=9)), "--from", "last")
        assert "3 rows could not be exported" in json.dumps(result["notices"])
        intake.otherwise = None
        assert retry_run(folder_of(result)).sent == 3
        call("resume", result["run_dir"])
    [span] = intake.spans
    assert span["metrics"] == {"conversations": 100, "failing": 9, "described": 9}
    sent = {each["label"]: each for each in intake.evaluations}
    assert len(intake.evaluations) == 2 and sent["share_wanted_a"]["score_value"] == 0
    new = sent["share_wanted_b"]
    assert (new["score_value"], new["assessment"]) == (0.09, "fail")
    assert {"change:new", "period:b.jsonl"} <= set(new["tags"])
    assert new["join_on"]["span"]["span_id"] == span["span_id"]
    assert "went wrong" not in json.dumps([span, sent])


def test_an_apps_traces_are_the_logs(server, datadog, tmp_path, monkeypatch):  # noqa: F811
    for name in ("FAULT-a", "Hi", "Hello"):
        datadog.account.add_trace(name, ([said("user", "?")], [said("assistant", name)]), age_s=9)
    on_loopback = DatadogConfig(**datadog.settings(), max_traces=3)
    pull = partial(source.recent_conversations, settings=on_loopback)
    monkeypatch.setattr(source, "recent_conversations", pull)
    for name, value in datadog.env(tmp_path, None).items():
        monkeypatch.setenv(name, value)
    Path("rubric.md").write_text("Fail fault a.")
    result = census("--ml-app", "desk", "--by", "week", "--rubric", "rubric.md")
    assert [each[1:] for each in periods(result, "conversations", "failing")] == [(3, 1)]
    assert "only the latest 3 traces" in json.dumps(result["notices"])


def labels_for(rows):
    return [{"id": row["id"], "label": "pass" if row["score"] else "fail"} for row in rows]


def test_a_buckets_judge_goes_on_to_logs_with_no_labels(server):
    rows = week(0, 60, refund=20, date=10)
    view = RunView.load(folder_of(census(write("a.jsonl", rows))))
    draft_rubric(view, "wanted-refund", Path("refund.md"))
    judge = ["--rubric", "refund.md"]
    write("b.jsonl", week(1, 200, UNSCORED, refund=20, date=50))
    assert "no labels to check" in call("judge", "b.jsonl", *judge)["warnings"][0]
    checked = call("judge", "a.jsonl", *judge)
    result = call("judge", "b.jsonl", *judge)
    assert (result["tpr"], result["tnr"], result["labelled"]) == (1, 1, 0)
    assert result["measured"]["logs"] == "a.jsonl" and result["warnings"] == []
    assert f"on {checked['labelled'] - 3} labels of a.jsonl" in result["remarks"][0]
    low, high = result["pass_rate"]["ci95"]
    assert result["pass_rate"]["corrected"] == pytest.approx(0.9) and low < 0.85 and high > 0.95
    assert len(result["to_label"]) == 10 and result["to_label"][0] in result["remarks"][1]
    scored = call(
        "judge", write("c.jsonl", week(2, 30, refund=3, date=9)), *judge, "--score", "score"
    )
    assert (scored["labelled"], scored["tnr"], scored["disagreements"]) == (18, 1, [])
    Path("refund.md").write_text("Another rubric about a refund.")
    assert call("judge", "b.jsonl", *judge)["measured"] is None


def test_new_labels_that_contradict_the_old_rates_end_them(server):
    Path("rubric.md").write_text(BOTH)
    judge = ["--rubric", "rubric.md"]
    call("judge", write("a.jsonl", week(0, refund=40)), *judge, "--score", "score")
    rows = week(1, refund=2, unseen=8)
    add_rows(Path("b.jsonl.labels.jsonl"), labels_for(rows[:2]))
    assert call("judge", write("b.jsonl", rows), *judge)["measured"]["failures"] == 40
    add_rows(Path("b.jsonl.labels.jsonl"), labels_for(rows[2:12]))
    result = call("judge", "b.jsonl", *judge)
    assert (result["measured"], result["tnr"]) == (None, 0.2)
    assert "does worse on these logs" in "".join(result["warnings"])
    assert "2 of 10 failures" in census("a.jsonl", *judge, "--by", "week")["caveats"][0]


def test_scores_serve_as_labels_and_a_census_allows_for_the_errors_they_show(server):
    Path("rubric.md").write_text(BOTH)
    judge = ["--rubric", "rubric.md"]
    write("a.jsonl", week(0, 200, refund=60, unseen=20))
    assert "unchecked" in census("a.jsonl", *judge, "--by", "week")["caveats"][0]
    assert call("judge", "a.jsonl", *judge)["labelled"] == 0
    checked = call("judge", "a.jsonl", *judge, "--score", "score", "--max-unlabelled", 0)
    call("judge", write("weak.jsonl", week(5, 31, refund=1)), *judge, "--score", "score")
    assert (checked["labelled"], checked["tnr"], checked["pass_rate"]["corrected"]) == (
        200,
        0.75,
        0.6,
    )
    result = census(write("b.jsonl", week(1, 100, UNSCORED, refund=30)), "--from", "last")
    assert result["trend"][-1]["buckets"]["wanted-refund"]["share"] == pytest.approx(0.4)
    assert "60 of 80 failures" in result["caveats"][0] and changes(result) == {}
    shutil.rmtree(".auto_experiment/judges")
    assert "60 of 80 failures" in census("b.jsonl", "--from", "last")["caveats"][0]
    write("graded.jsonl", [row | {"score": 0.5} for row in week(0, 3)])
    with pytest.raises(InputError, match=r"must be 1 for a pass.*One is 0\.5"):
        call("judge", "graded.jsonl", *judge, "--score", "score")
