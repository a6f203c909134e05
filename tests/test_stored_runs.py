"""What a release wrote must open whole in every later one. Never regenerate `stored/`."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest

from llmobs_tui.engine.api import check_run, read_run, resume_run
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.evaluation.scorecard import Scorecard
from llmobs_tui.engine.jobs.reporting import save_report
from llmobs_tui.engine.jobs.stored import summarize_runs, with_result
from llmobs_tui.engine.reports.evaluation import as_json
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.store.folder import RunFolder, list_runs
from llmobs_tui.engine.store.view import RunView
from tests.engine.reports.audit.real_run import tamper
from tests.fakes.datadog.server import FakeDatadog
from tests.fakes.intake import Intake
from tests.fakes.model_server import ModelServer
from tests.projects import configure, decisions, view_of
from tests.support import REPOSITORY, cli, cli_json, git

STORED = REPOSITORY / "tests" / "stored"
AS_STORED = "Decided under older rules, so shown as stored and not derived again"
WORDING = {"reasoning", "warnings", "remarks", "breaches", "noun"}  # which may improve


@pytest.fixture
def run(tmp_path):
    copy = tmp_path / ".auto_experiment" / "runs" / "stored"
    return shutil.copytree(STORED / "version-1", copy)


def stored_json(name):
    return json.loads((STORED / name).read_text())


def point_at(server, *files):
    """The fakes that the release talked to had other ports."""
    for file in files:
        file.write_text(re.sub(r"http://127\.0\.0\.1:\d+", server.url, file.read_text()))


def holds(now, then):
    """Later versions may add keys, and nothing else."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == (pytest.approx(then) if isinstance(then, float) else then)


def labels_of(view):
    labels = OutputLabels(view).on(view.state.evaluations[0].passes[0])
    return {case: label.label for case, label in labels.items()}


def without_wording(value):
    if isinstance(value, dict):
        return {key: without_wording(each) for key, each in value.items() if key not in WORDING}
    return list(map(without_wording, value)) if isinstance(value, list) else value


def test_the_log_still_gives_the_result_that_was_stored(run):
    assert holds(read_run(run), json.loads((run / "config.json").read_text()))
    assert [each["message"] for each in check_run(run)] == [
        f"{AS_STORED}: {what}." for what in ("iteration 2, iteration 3", "the verdict")
    ]


def test_what_people_added_is_all_there(run):
    view = RunView.load(RunFolder(run))
    entries = view.inbox.read()
    assert [note.text for note in entries.notes] == [
        "An invoice is a bill.",
        "A parcel is anything that we post.",
    ]
    assert labels_of(view) == {"t-14": "fail"}
    assert view.census().buckets[0].tag == "renamed-by-a-person"
    assert (len(view.cases()), len(view.cases("test"))) == (11, 4)


def test_its_report_gives_the_verdict_and_says_that_it_is_as_stored(run, tmp_path):
    report = cli("report", run, "--format", "md", cwd=tmp_path).stdout
    assert "Inconclusive" in report and f"{AS_STORED}: the verdict." in report


@pytest.mark.parametrize(
    "folder",
    sorted(log.parent.relative_to(STORED) for log in STORED.rglob("events.jsonl")),
    ids=str,
)
def test_every_stored_folder_audits_and_reports(folder, tmp_path):
    copy = shutil.copytree(STORED / folder, tmp_path / "copy")
    assert [each for each in check_run(copy) if each["level"] == "error"] == []
    view = RunView.load(RunFolder(copy))
    case = next(iter(view.cases()))
    for kind, said in [
        ("md", view.state.created.id),
        ("html", view.state.created.id),
        ("csv", case),
    ]:
        save_report(copy, tmp_path / f"report.{kind}", kind)
        assert said in (tmp_path / f"report.{kind}").read_text()


def test_its_outbox_can_still_be_sent(run, tmp_path):
    jobs = list(run.glob("outbox/jobs/*/job.json"))
    waiting = sum(json.loads(job.read_text())["rows"] for job in jobs)
    with Intake() as intake:
        point_at(intake, *jobs)
        assert cli_json("export", "retry", cwd=tmp_path)["sent"] == waiting
    assert len(intake.spans) + len(intake.evaluations) == waiting > 0


def test_a_reviewers_file_keeps_its_label_when_saved_as_windows_1252(run, tmp_path):
    text = (STORED / "version-1.review.json").read_text().replace("the app", "the café app")
    (tmp_path / "review.json").write_text(text, encoding="cp1252")
    cli("note", "import", "review.json", cwd=tmp_path)
    view = RunView.load(RunFolder(run))
    assert view.inbox.read().notes[-1].text == "A crash of the café app is for engineering."
    assert labels_of(view)["t-1"] == "pass"


def test_a_reviewers_file_is_taken_in_whole(run, tmp_path):
    cli("note", "import", STORED / "version-1.review.json", cwd=tmp_path)
    view = RunView.load(RunFolder(run))
    entries, census = view.inbox.read(), view.census()
    assert [(note.text, note.replaces) for note in entries.notes[2:]] == [
        ("A crash is for engineering.", None),
        ("A crash of the app is for engineering.", 3),
    ]
    assert labels_of(view)["t-1"] == "pass"
    assert (census.buckets[0].tag, census.wrong_references) == ("renamed-by-a-reviewer", {"t-1"})


def test_a_run_of_other_scorers_is_not_resumed_and_a_new_run_goes_on_from_it(tmp_path):
    git(tmp_path, "clone", "-qb", "main", STORED / "version-1-stopped/project.bundle", "desk")
    project, then = tmp_path / "desk", stored_json("version-1-stopped/end.json")
    git(project, "fetch", "origin", "refs/auto-experiment/*:refs/auto-experiment/*")
    folder = project / ".auto_experiment" / "runs" / then["branch"].rpartition("/")[2]
    shutil.copytree(STORED / "version-1-stopped/run", folder)
    stopped = read_run(folder)
    assert (stopped["status"], len(stopped["iteration_results"])) == ("stopped", 1)

    log = (folder / "events.jsonl").read_bytes()
    refusal = cli("resume", cwd=project, expect=2).stderr
    assert f"run --from {folder.name}" in " ".join(refusal.split())
    assert (folder / "events.jsonl").read_bytes() == log

    configure(project, max_iterations=3)
    now = cli_json("run", "--from", folder.name, cwd=project)
    assert now["final_result"]["best_score"] >= then["final_result"]["best_score"]
    assert check_run(now["run_dir"]) == []


def test_an_export_that_was_half_delivered_sends_the_rest(tmp_path):
    outbox = tmp_path / ".auto_experiment" / "outbox"
    shutil.copytree(STORED / "version-1-export/outbox", outbox)
    with Intake() as intake:
        point_at(intake, *outbox.glob("jobs/*/job.json"))
        assert cli_json("export", "retry", cwd=tmp_path)["sent"] == 11
    arrived = {"spans": intake.spans, "evaluations": intake.evaluations}
    assert holds(arrived, stored_json("version-1-export/delivered.json"))


def test_reports_that_waited_through_an_outage_reach_their_experiment(tmp_path):
    folder = tmp_path / ".auto_experiment" / "runs" / "stored"
    shutil.copytree(STORED / "version-1-reports/run", folder)
    then = stored_json("version-1-reports/delivered.json")
    # Datadog takes no score that is older than a day.
    (score,), reports = then["metrics"], folder / "outbox/experiment/reports.json"
    was, score["timestamp_ms"] = score["timestamp_ms"], int(time.time() * 1000)
    field = '"timestamp_ms": {}'.format
    reports.write_text(reports.read_text().replace(field(was), field(score["timestamp_ms"])))
    with FakeDatadog() as datadog:
        point_at(datadog, folder / "events.jsonl")
        account = datadog.account
        account.experiments[read_run(folder)["dd_auto_experiment_id"]] = {"status": "running"}
        assert cli_json("export", "retry", cwd=tmp_path, env=datadog.env(tmp_path))["sent"] == 4
    assert holds({"metrics": account.metrics, "updates": account.updates}, then)


def printed_in(folder):
    return json.loads((folder / "printed.json").read_text())


def unpacked(name, folder):
    shutil.copytree(STORED / name, folder, dirs_exist_ok=True)
    home = (folder / "home").rename(folder / ".auto_experiment")
    for file in filter(Path.is_file, [*home.rglob("*"), folder / "printed.json"]):
        file.write_text(file.read_text().replace("/tmp/desk", str(folder)))
    return folder


@pytest.fixture
def desk(tmp_path):
    """Logs and their labels, with a review, a census, two judges, an evaluation and two runs."""
    return unpacked("version-1-whole-path", tmp_path)


def test_every_kind_of_folder_is_listed_and_agrees_with_its_evidence(desk):
    listed = [with_result(each) for each in summarize_runs(desk)]
    nouns = ["census", "evaluation", "judge check", "review", "rubric run", "run", "run"]
    assert sorted(each.noun for each in listed) == nouns
    for each in listed:
        assert each.status != "unreadable"
        if each.review is None:
            assert [f for f in check_run(each.folder.path) if f["level"] == "error"] == []
    for config in desk.glob(".auto_experiment/*/*/config.json"):
        then = json.loads(config.read_text())
        assert holds(without_wording(read_run(config.parent)), without_wording(then))


def test_labels_and_what_a_run_took_over_are_all_there(desk):
    printed = printed_in(desk)
    assert holds(cli_json("review", "logs.jsonl", cwd=desk), printed["review"])
    later, first = (RunView.load(folder) for folder in list_runs(desk))
    assert [trial.outcome for trial in first.state.trials] == ["accepted", "accepted"]
    assert (len(first.state.remarks), len(later.state.remembered)) == (2, 2)
    (label,) = OutputLabels(first).on(first.state.best_evaluation.passes[-1]).values()
    assert (label.label, label.observation) == ("fail", "Too curt.")


def test_a_judge_and_an_evaluation_come_to_what_they_printed(desk):
    printed = printed_in(desk)
    check = cli_json("resume", printed["judge"]["run_dir"], cwd=desk)
    assert holds(check, without_wording(printed["judge"]))
    card = Scorecard(RunView.load(RunFolder(Path(printed["eval"]["run_dir"]))))
    assert holds(as_json(card), without_wording(printed["eval"]))


LOOPS = STORED / "version-1-loops"


def stopped_after(tmp_path, name, lines):
    """The project, and its run as it was when the log had that many lines."""
    git(tmp_path, "clone", "-qb", "main", LOOPS / "project.bundle", "desk")
    project = tmp_path / "desk"
    git(project, "fetch", "origin", "refs/auto-experiment/*:refs/auto-experiment/*")
    config = (LOOPS / f"{name}.toml").read_text()
    (project / "experiment.toml").write_text(config.replace("guardrails", "metrics"))
    log = (LOOPS / name / "events.jsonl").read_text().splitlines(keepends=True)
    folder = project / ".auto_experiment" / "runs" / json.loads(log[0])["id"]
    shutil.copytree(LOOPS / name, folder, ignore=shutil.ignore_patterns("*.json", "eval_*"))
    (folder / "events.jsonl").write_text("".join(log[:lines]))
    return folder


def lines_to(name, kind, count=1):
    """How many lines the log has, up to and with that event."""
    events = map(json.loads, (LOOPS / name / "events.jsonl").read_text().splitlines())
    return [n for n, event in enumerate(events, 1) if event["type"] == kind][count - 1]


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("three-passes", ["iteration 1"]),
        ("single-pass", ["iteration 1, iteration 2"]),
        ("rounds", ["iteration 1", "trial 1, trial 2"]),
    ],
)
def test_each_loop_of_the_release_opens_whole_and_an_older_decision_is_named(name, older):
    assert holds(read_run(LOOPS / name), without_wording(stored_json(LOOPS / name / "config.json")))
    said = [(each["level"], each["message"]) for each in check_run(LOOPS / name)]
    assert said == [("warning", f"{AS_STORED}: {what}.") for what in (*older, "the verdict")]


def test_the_scores_under_an_older_decision_are_still_checked(tmp_path):
    run = shutil.copytree(LOOPS / "three-passes", tmp_path / "run")
    tamper(run, f"events.jsonl/{lines_to('three-passes', 'decided', 2) - 1}/row/after_score", 0.9)
    assert "iteration 1: after_score is 0.9" in str(check_run(run))


def test_guardrails_are_read_as_metrics():
    (metric,) = RunView.load(RunFolder(LOOPS / "three-passes")).state.settings.metrics
    assert (metric.name, metric.min) == ("routed", 0.01)


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("single-pass", "evaluation", 1),
        ("single-pass", "proposed", 1),
        ("single-pass", "evaluation", 5),
        ("rounds", "trial_ended", 1),
        ("three-passes", "confirmed", 1),
    ],
)
def test_an_unfinished_run_resumes_under_todays_rules(tmp_path, name, kind, count):
    folder = stopped_after(tmp_path, name, lines_to(name, kind, count))
    decided = read_run(folder)["iteration_results"]
    now, then = resume_run(folder), stored_json(LOOPS / name / "config.json")
    assert [each[0] for each in decisions(now)] == [each[0] for each in decisions(then)]
    assert now["iteration_results"][: len(decided)] == decided
    assert now["final_result"]["held_out"]["delta"] > 0
    assert [each for each in check_run(folder) if each["level"] == "error"] == []


def test_a_run_whose_scores_todays_scorers_would_not_give_is_not_resumed(tmp_path):
    folder = stopped_after(tmp_path, "rounds", lines_to("rounds", "trial_ended"))
    tamper(folder, f"events.jsonl/{lines_to('rounds', 'score') - 1}/score", 0.5)
    with pytest.raises(InputError, match="built-in scorers have changed"):
        resume_run(folder)


def test_three_passes_are_not_mixed_with_one_and_a_new_run_goes_on_from_them(tmp_path):
    folder = stopped_after(tmp_path, "three-passes", lines_to("three-passes", "decided", 2))
    project = folder.parents[2]
    with pytest.raises(InputError, match=f"number of passes.*run --from {folder.name}"):
        resume_run(folder)
    now = cli_json("run", "--from", folder.name, cwd=project)
    baseline, kept = now["iteration_results"]
    assert (baseline["after_score"], kept["decision"]) == (pytest.approx(8 / 19), "kept")
    assert [each.decision for each in view_of(now).state.remembered] == ["kept"]


@pytest.fixture
def shop(tmp_path):
    """Version 2: a chat agent's labelled logs, a judge, a trend, two evaluations and a run."""
    git(tmp_path, "clone", "-qb", "main", STORED / "version-2/project.bundle", "shop")
    git(tmp_path / "shop", "fetch", "origin", "refs/auto-experiment/*:refs/auto-experiment/*")
    return unpacked("version-2", tmp_path / "shop")


@pytest.mark.parametrize("job", ["judge", "census", "trend", "before", "run", "after"])
def test_each_job_on_conversations_comes_to_what_it_printed(shop, job):
    then = printed_in(shop)[job]
    now = read_run(then["run_dir"])
    assert holds(without_wording(now), without_wording(then))


def test_the_labels_and_notes_on_conversations_are_all_there(shop):
    printed = printed_in(shop)
    review = cli_json("review", "logs.jsonl", "--cases", "again.jsonl", cwd=shop)
    assert holds(review, printed["review"])
    notes = [
        [note.text for note in view_of(printed[job]).inbox.read().notes] for job in ("trend", "run")
    ]
    assert notes == [["An order has one item."], ["A refund needs no receipt."]]


def test_a_trend_goes_on_from_its_stored_weeks(shop):
    then = printed_in(shop)["trend"]
    tracked = (shop / "next-week.jsonl").read_text().splitlines()[0]
    (shop / "new.jsonl").write_text(tracked.replace("12-22", "12-29").replace("vase", "jug"))
    with ModelServer() as server:
        point_at(server, shop / "experiment.toml")
        now = cli_json("census", "new.jsonl", "--from", "last", cwd=shop)
    assert [(each["conversations"], each["failing"]) for each in now["trend"]] == [
        *((each["conversations"], each["failing"]) for each in then["trend"]),
        (1, 0),
    ]
    assert "An order has one item." in server.asked("judge")[0].text


def test_a_stored_winner_is_applied_and_passes_the_cases_that_a_review_wrote(shop):
    config = shop / "experiment.toml"
    settings = config.read_text().partition("[model]")[0]
    config.write_text(settings.replace("simulated", "logged").replace("logs.", "failures."))
    assert cli_json("eval", cwd=shop)["variants"][0]["score"] == 0
    cli("apply", cwd=shop)
    assert len(cli_json("eval", cwd=shop)["previous"]["fixed"]) == 6


def test_an_evaluations_outbox_can_still_be_sent(shop):
    with Intake() as intake:
        point_at(intake, *shop.glob(".auto_experiment/evaluations/*/outbox/jobs/*/job.json"))
        assert cli_json("export", "retry", cwd=shop)["sent"] == 30
    assert (len(intake.spans), len(intake.evaluations)) == (15, 15)
