import json
from pathlib import Path

import pytest
from click import UsageError
from click.testing import CliRunner

from llmobs_tui.engine.api import check_run
from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.review.agreement import bucket_shares
from llmobs_tui.engine.review.exports import draft_rubric, rubric_path
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.main import cli as group
from tests.engine.review.logs import read_review, said
from tests.fakes.judge import (
    BLIND,
    ROLES,
    SHARP,
    add_rows,
    conversation,
    fault_of,
    label,
    write_logs,
)
from tests.fakes.model_server import ModelServer, Refusal
from tests.support import cli, write_files

JUDGE = ["judge", "logs.jsonl", "--rubric", "rubric.md"]
LABELS = Path("logs.jsonl.labels.jsonl")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ModelServer(**ROLES) as server:
        configure(server)
        yield server


def configure(server, more=""):
    Path("experiment.toml").write_text(f"concurrency = 4\n{server.toml()}{more}")


def call(*arguments, expect=0):
    done = CliRunner().invoke(
        group, [*map(str, arguments), "--json"], standalone_mode=False, catch_exceptions=False
    )
    assert (done.return_value or 0) == expect, done.output
    return json.loads(done.stdout)


def test_the_judge_is_set_beside_the_labels_and_nothing_is_paid_twice(server, tmp_path):
    write_logs(tmp_path, 60, 30, marks={3: "UNCLEAR", 4: "GARBLE"})
    found = call(*JUDGE)
    assert found["labelled"] == 30
    assert (found["tpr"], found["tnr"]) == (16 / 19, 3 / 9)
    assert found["kappa"] == pytest.approx(0.1923, abs=1e-4)
    assert found["disagreements"] == [f"c-0{tens}{n}" for tens in range(3) for n in (1, 2, 9)]
    assert (found["abstained"], found["errors"]) == (["c-003"], ["c-004"])
    rate = found["pass_rate"]
    assert rate["judged"] == 46 / 58
    assert rate["ci95"][0] < 0.7 < rate["ci95"][1]
    assert rate["corrected"] == pytest.approx(0.7, abs=0.01)
    assert any("Too few labelled failures to tell: 9." in each for each in found["warnings"])
    assert check_run(found["run_dir"]) == []

    add_rows(tmp_path / LABELS, [label(40), label(41, random=False)])
    again = call(*JUDGE)
    assert (again["labelled"], again["pass_rate"]["random_labels"]) == (32, 31)
    assert again["calls"] == 2  # only the error is tried again, and asked twice

    Path("rubric.md").write_text(SHARP)
    sharp = call(*JUDGE, "--max-unlabelled", 5)
    assert (sharp["kappa"], sharp["calls"], sharp["unjudged"]) == (1, 38, 23)


def test_the_command_needs_only_flags_and_says_what_the_rate_rests_on(server, tmp_path):
    write_logs(tmp_path, 12, 10)
    Path("experiment.toml").unlink()
    text = cli(*JUDGE, "--model", "fake", "--base-url", server.url, cwd=tmp_path).stdout
    assert "Labelled fail 2 1 33% of 3" in " ".join(text.split())
    assert "label: fail. A wrong date.\n  judge: pass. Nothing is wrong." in text
    assert "A label counts as random unless it is marked" in text
    [folder] = Path(".auto_experiment/judges").iterdir()
    for kind in ("md", "html"):
        report = cli("report", folder, "--format", kind, cwd=tmp_path).stdout
        assert all(each in report for each in ("check of a judge", "33% of 3", "A wrong date."))
        assert "Saved in" not in report


def test_the_budget_holds_with_labelled_ones_first_and_it_resumes(server, tmp_path):
    write_logs(tmp_path, 40, 10)
    configure(server, "[budget]\nmax_calls = 14\n")
    stopped = call(*JUDGE, expect=1)
    assert (stopped["status"], len(server.requests), stopped["unjudged"]) == ("stopped", 14, 26)
    assert sum(stopped["confusion"].values()) == 10

    configure(server, "params = { temperature = 1 }\n")
    with pytest.raises(InputError, match="must not be mixed"):
        call("resume")
    configure(server)
    assert (call("resume")["unjudged"], len(server.requests)) == (0, 40)


def test_a_refused_parameter_can_be_put_right_until_there_is_a_score(server, tmp_path):
    write_logs(tmp_path, 30, 10)
    configure(server, "params = { temperature = 0 }\n")
    server.answers["judge"] = Refusal(400, "Unsupported parameter: 'temperature'")
    call(*JUDGE, expect=1)
    server.answers["judge"] = ROLES["judge"]
    configure(server, f"[budget]\nmax_calls = {len(server.requests) + 25}\n")
    assert call("resume", expect=1)["status"] == "stopped"
    configure(server)
    assert call("resume")["unjudged"] == 0


def test_a_log_that_grew_is_covered_only_as_far_as_it_was_sampled(server, tmp_path):
    log = Path("logs.jsonl")
    Path("rubric.md").write_text(SHARP)

    def draw(count):
        review = read_review(log)
        for case in [c for c in review.order if c not in review.labels.current_labels][:count]:
            review.labeller.give(Label(case, "fail" if fault_of(int(case[2:])) else "pass"))

    def rates():
        census = call("census", log, "--max-described", 0)["pass_rate"]
        found = call(*JUDGE)
        judged = found["pass_rate"]
        assert judged["covers"] == judged["labels_alone"]["covers"] == census["covers"]
        return judged["covers"], judged["corrected"], census["rate"], found["warnings"][0]

    add_rows(log, (conversation(10 * n + 3) for n in range(10)))
    draw(10)
    add_rows(log, (conversation(10 * n) for n in range(40)))
    *figures, warning = rates()
    assert figures == [10, 1, 1] and "covers only 10 of the 50 conversations" in warning
    draw(5)
    assert rates()[:3] == (50, pytest.approx(0.2), pytest.approx(0.2))


TOOLS = [{"type": "function", "function": {"name": "refund", "description": "Pays back."}}]


def test_eval_runs_the_very_judge_that_was_checked(server, tmp_path):
    messages = [said("system", "Never promise a date."), *conversation(3)["messages"]]
    add_rows(Path("logs.jsonl"), [{"id": "a", "messages": messages, "tools": TOOLS}])
    write_files(tmp_path, {"rubric.md": SHARP, "prompt.md": "Promise anything."})
    call(*JUDGE)
    [checked] = server.asked("judge")
    assert "Pays back." in checked.text and "Never promise" in checked.text

    replies = {"Where is order 3?": "On its way.", "Thanks.": "Goodbye."}
    server.answers["app"] = lambda asked: replies[asked.body["messages"][-1]["content"]]
    tables = '[app]\nprompt = "prompt.md"\n[scorer]\nrubric = "rubric.md"\n'
    tables += '[conversation]\nreplay = "logged"\n'
    config = f'local_dataset_path = "logs.jsonl"\n{tables}{server.toml()}'
    Path("experiment.toml").write_text(config)
    cli("eval", "--runs", 1, cwd=tmp_path)
    assert server.asked("judge")[1].body == checked.body


@pytest.mark.parametrize("command", [["review"], ["census"], ["judge", "--rubric", "rubric.md"]])
@pytest.mark.parametrize("shape", ["messages", "input"])
def test_unread_content_is_named_once(server, tmp_path, command, shape):
    write_logs(tmp_path, 0, 1)
    odd = [said("user", [{"type": "hologram", "beams": "many"}, {"type": "text", "text": "See"}])]
    add_rows(Path("logs.jsonl"), [{"id": "c-000", shape: odd, "output": "Yes.", "tools": TOOLS}])
    done = CliRunner().invoke(group, [*command, "logs.jsonl", "--headless"], catch_exceptions=False)
    assert done.output.count("hologram") == 1


@pytest.mark.parametrize("command", [["census", "logs.jsonl"], JUDGE, [*JUDGE, "--improve"]])
def test_dollars_are_estimated_and_a_no_spends_nothing(server, tmp_path, monkeypatch, command):
    write_logs(tmp_path, 30, 30)
    configure(server, "price = { input = 1, output = 5 }\n")
    monkeypatch.setattr("llmobs_tui.tui.cli.census.opens_screen", lambda *_: True)
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True, raising=False)
    done = CliRunner().invoke(group, command, input="n\n")
    assert "Cost: about " in done.output and "Go on?" in done.output
    assert not server.requests and not [*tmp_path.rglob("events.jsonl")]


def test_a_rubrics_proposer_is_heard_and_is_no_command(server, tmp_path):
    write_logs(tmp_path, 30, 30)
    configure(server, '[proposer]\ncommand = "true"\n')
    with pytest.raises(InputError, match="command would have no effect"):
        call(*JUDGE, "--improve")
    assert not server.requests
    server.answers["proposer"] = {"summary": "", "edits": [], "out_of_scope": "The labels clash."}
    flags = ["--model", "fake", "--base-url", server.url, "--iterations", 1]
    state = RunView.load(RunFolder(Path(call(*JUDGE, "--improve", *flags)["run_dir"]))).state
    assert "The labels clash." in str(state.remarks[0])


def test_labels_that_were_picked_do_not_tilt_a_partly_judged_rate(server, tmp_path):
    write_logs(tmp_path, 100, 0, rubric=SHARP)
    add_rows(tmp_path / LABELS, [label(n, random=False) for n in range(100) if n % 10 < 2])
    rate = call(*JUDGE, "--max-unlabelled", 30)["pass_rate"]
    assert (rate["corrected"], rate["ci95"]) == (None, None)
    assert rate["judged"] > 0.6  # with all twenty picked failures it would be near 0.5


def test_examples_are_never_measured_on_nor_shown_to_themselves(server, tmp_path):
    write_logs(tmp_path, 14, 10)
    found = call(*JUDGE, "--examples", 2)
    assert (found["examples"], sum(found["confusion"].values())) == (["c-000", "c-003"], 8)
    for asked in server.requests:
        question = asked.block("datapoint_input").split("\n")[1]
        assert not any(question in each for each in asked.blocks("labelled_example"))
    assert sum(len(asked.blocks("labelled_example")) for asked in server.requests) == 2 * 14 - 2
    add_rows(tmp_path / LABELS, [label(11)])
    assert call(*JUDGE, "--examples", 2)["calls"] == 0


def test_two_authors_and_labels_changed_to_suit_the_judge(server, tmp_path):
    write_logs(tmp_path, 10, 10, author="a")
    rows = [label(n, author="b") for n in (0, 3, 4)] + [label(5, author="b", label="fail")]
    add_rows(tmp_path / LABELS, [*rows, label(1, author="a", label="pass")])
    found = call(*JUDGE)
    assert found["authors"] == [
        {"authors": ["a", "b"], "shared": 4, "kappa": 0.5, "disagreements": ["c-005"]}
    ]
    assert found["changed_to_agree"] == ["c-001"]
    assert "flatters" in found["warnings"][0]


def test_a_graded_judge_passes_at_the_given_score(server, tmp_path):
    write_logs(tmp_path, 10, 10)
    server.answers["judge"] = {"score": 0.7, "justification": "Fair."}
    assert call(*JUDGE, "--graded")["tpr"] == 0
    lower = call(*JUDGE, "--pass-at", 0.6)
    assert (lower["tpr"], lower["calls"]) == (1, 0)


def test_a_judge_that_always_fails_stops_early_and_gives_no_number(server, tmp_path):
    write_logs(tmp_path, 100, 10)
    server.answers["judge"] = Refusal(400, "Too long")
    found = call(*JUDGE, expect=1)
    assert (found["tpr"], found["kappa"], found["pass_rate"]["judged"]) == (None, None, None)
    assert len(server.requests) < 30


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        ({"rubric.md": " \n"}, [], "is empty"),
        ({"rubric.md": "x" * 100_001}, [], "over the limit"),
        ({LABELS: '{"id": "other", "label": "pass"}'}, [], "No label is of these logs"),
        ({"experiment.toml": ""}, [], "needs a model"),
        ({"experiment.toml": ""}, ["--provider", "local"], "too small to be a judge"),
        ({}, ["--labels", "none.csv"], "does not exist"),
        ({}, ["--examples", 10], "leaves none"),
        ({}, ["--improve"], 'there are 3 of "fail"'),
        ({}, ["--improve", "-o", "rubric.md"], "must be a new file"),
        ({}, ["--improve", "-o", "new.labels.jsonl"], "name of a file of labels"),
        ({}, ["-o", "new.md"], "no effect without --improve"),
        ({}, ["--pass-at", "nan"], "above 0"),
    ],
)
def test_bad_input_is_refused_before_anything_is_spent(server, tmp_path, files, flags, cause):
    write_logs(tmp_path, 10, 10)
    for name, text in files.items():
        Path(name).write_text(text)
    with pytest.raises((InputError, UsageError), match=cause):
        call(*JUDGE, *flags)
    assert not server.requests
    assert not Path(".auto_experiment").exists()


def test_improving_stops_resumes_audits_and_writes_only_when_asked(server, tmp_path):
    write_logs(tmp_path, 70, 70)
    configure(server, "[budget]\nmax_calls = 100\n")
    assert call(*JUDGE, "--improve", expect=1)["status"] == "stopped"
    configure(server)
    result = call("resume")
    view, final = RunView.load(RunFolder(Path(result["run_dir"]))), result["final_result"]
    assert final["verdict"] == "improved"
    assert check_run(view.path) == []
    assert Path("rubric.md").read_text() == f"{BLIND}\n"

    held_out = view.cases("test")
    told = "".join(asked.text for asked in server.requests if asked.role != "judge")
    assert not any(f"order {int(case[2:])}?" in told for case in held_out)
    numbers = [int(case[-1]) for case in held_out]
    failures, passes = [n for n in numbers if n < 3], [n for n in numbers if n >= 3]
    tnr, tpr = failures.count(0) / len(failures), 1 - passes.count(9) / len(passes)
    assert final["held_out"]["baseline"] == pytest.approx((tpr + tnr) / 2)

    calls = len(server.asked("judge"))
    call(*JUDGE, "--improve", "-o", "new.md")
    assert len(server.asked("judge")) == calls
    Path("rubric.md").write_text("Edited since.")
    with pytest.raises(ExpectedError, match="no longer the rubric"):
        call("apply", view.path.name)
    Path("rubric.md").write_text(BLIND)
    call("apply", view.path.name)
    assert Path("rubric.md").read_text() == Path("new.md").read_text() != f"{BLIND}\n"
    assert any("was fitted to" in each for each in call(*JUDGE)["warnings"])


def test_a_rubric_gains_nothing_by_abstaining(server, tmp_path):
    def abstains_once_changed(asked):
        if asked.block("evaluators") != BLIND and "FAULT" in asked.text:
            return {"justification": "Hard to say.", "score": "abstain"}
        return ROLES["judge"](asked)

    write_logs(tmp_path, 30, 30)
    server.answers["judge"] = abstains_once_changed
    result = call(*JUDGE, "--improve", "--iterations", 1, "-o", "new.md")
    assert result["final_result"]["verdict"] == "no_gain"
    assert not Path("new.md").exists()


def test_a_bucket_becomes_a_judge_of_that_one_failure(server, tmp_path):
    def by_fault(asked):
        groups = {}
        for number, text in asked.descriptions.items():
            groups.setdefault("date" if "date" in text else "other", []).append(number)
        return {
            "buckets": [
                {"tag": tag, "definition": f"A wrong {tag}.", "members": members}
                for tag, members in groups.items()
            ]
        }

    write_logs(tmp_path, 100, 60, author="a")
    server.answers["synthesizer"] = by_fault
    view = RunView.load(RunFolder(Path(call("census", "logs.jsonl")["run_dir"])))
    [bucket] = [each for each in view.census().buckets if each.tag == "date"]
    share = bucket_shares(view)[bucket.key]
    assert (share.rate, share.n) == (0.1, 60)

    calls, path = len(server.requests), rubric_path(bucket, tmp_path)
    assert "60 labels" in str(draft_rubric(view, bucket.key, path))
    assert len(server.requests) == calls
    with pytest.raises(InputError, match="already exists"):
        draft_rubric(view, bucket.key, path)
    found = call("judge", "logs.jsonl", "--rubric", path)
    assert len(found["examples"]) == 2
    assert (found["confusion"]["both_pass"], found["confusion"]["both_fail"]) == (54, 4)
    assert found["pass_rate"]["corrected"] == pytest.approx(0.9)


def test_a_census_by_the_same_rubric_pays_for_no_judgement_again(server, tmp_path):
    write_logs(tmp_path, 20, 10)
    call(*JUDGE)
    call("census", "logs.jsonl", "--rubric", "rubric.md", "--max-described", 0)
    assert len(server.asked("judge")) == 20


def test_conversations_that_differ_only_deep_inside_are_each_judged(server, tmp_path):
    def row(number):
        middle = "FAULT-refund" if fault_of(number) else "all is right"
        text = f"{'a' * 15_000} {middle} {number:03} {'z' * 15_000}"
        return conversation(3 + number // 2 * 10, text) | {"id": f"c-{number:03}"}

    write_logs(tmp_path, 0, 20)
    add_rows(tmp_path / "logs.jsonl", map(row, range(20)))
    assert call(*JUDGE, "--improve")["iteration_results"][0]["score"] == 1
