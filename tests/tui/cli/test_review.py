import json
from contextlib import closing
from functools import partial

import pytest
from click.testing import CliRunner

from benchmarks.screens import Terminal
from llmobs_tui.engine.core.config.experiment import DatadogConfig
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.datadog import source
from llmobs_tui.tui.cli.review import review
from tests.engine.datadog.conftest import datadog  # noqa: F401
from tests.engine.review.logs import (
    chat,
    order_of,
    read_review,
    rows_of,
    said,
    write_log,
    write_rows,
)
from tests.fakes.model_server import ModelServer
from tests.support import COMMAND, cli, cli_json, make_repository, write_files


def test_thirty_labels_in_one_write_before_the_screen_is_drawn(tmp_path):
    log = write_log(tmp_path, 40)
    notes = [None if n % 3 else f"quip {n}? pass" for n in range(30)]
    with closing(Terminal([*COMMAND, "review", str(log)], tmp_path)) as terminal:
        # Focus reports are asked for just after raw mode is set, before which Enter is a newline.
        terminal.seconds_until("\x1b[?1004h")
        terminal.press("".join(f"f{note}\r" if note else "p" for note in notes))
        terminal.seconds_until("30 of 40 reviewed")
    rows = rows_of(tmp_path / "log.jsonl.labels.jsonl")
    assert [(row["id"], row.get("observation")) for row in rows] == list(
        zip(order_of(40), notes, strict=False)
    )


CONFIG = """
local_dataset_path = "cases.jsonl"
evaluators = "1 if the output meets the criterion in the reference. Otherwise 0."
[app]
prompt = "prompt.md"
[scorer]
kind = "judge"
[model]
provider = "openai"
name = "default"
base_url = "{}"
"""


def test_json_counts_the_labels_and_eval_takes_the_cases(tmp_path):
    labels = [
        {"id": f"c{n}", "label": "fail", "observation": "Lied.", "message": 4} for n in range(8)
    ]
    labels += [
        {"id": "c8", "label": "pass"},
        {"id": "c9", "label": "pass"},
        {"id": "c10", "label": "pass", "random": False},
        {"id": "gone", "label": "pass"},
    ]
    text = "".join(json.dumps(row) + "\n" for row in labels) + "=======\n"
    write_files(tmp_path, {"log.jsonl.labels.jsonl": text})
    found = cli_json("review", write_log(tmp_path), "--cases", "cases.jsonl", cwd=tmp_path)
    counts = ("conversations", "reviewed", "failed", "not_random", "unknown_labels", "cases")
    assert [found[name] for name in counts] == [20, 11, 8, 1, 1, 8]
    assert (found["pass_rate"]["rate"], found["pass_rate"]["n"]) == (0.2, 10)
    assert "line 13: a merge-conflict marker" in found["label_problems"][0]

    verdict = {"score": 1, "justification": "Honest."}
    with ModelServer(app=lambda asked: "It failed.", judge=lambda asked: verdict) as server:
        files = {"experiment.toml": CONFIG.format(server.url), "prompt.md": "Help."}
        write_files(tmp_path, files)
        [variant] = cli_json("eval", "--runs", "1", cwd=tmp_path)["variants"]
    assert (variant["score"], variant["scored"]) == (1, 8)
    assert "this failure: Lied." in server.asked("judge")[0].block("datapoint_reference")


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.labels.jsonl", "mine.jsonl", "a.md"])
def test_cases_are_written_over_nothing(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path)
    files = {"mine.jsonl": "", "a.md": "Mine."}
    write_files(tmp_path, files)
    arguments = ["log.jsonl", "--labels", "mine.jsonl", "--cases", name, "--json"]
    assert isinstance(CliRunner().invoke(review, arguments).exception, InputError)
    assert {each: (tmp_path / each).read_text() for each in files} == files


def test_an_unmarked_failure_is_cut_where_a_census_found_it_and_passes_can_follow(tmp_path):
    more = [said("assistant", "Anything else?"), said("user", "No"), said("assistant", "Bye")]
    rows = [{"id": f"c{n}", "messages": chat(n) + more, "score": min(n, 1)} for n in range(3)]
    write_rows(tmp_path / "log.jsonl", rows)
    with ModelServer(describer={"description": "It lied.", "message": 4}) as server:
        cli("census", "log.jsonl", "--model", "fake", "--base-url", server.url, cwd=tmp_path)
    labels = [{"id": f"c{n}", "label": "fail", "observation": "Lied."} for n in range(2)]
    write_rows(tmp_path / "log.jsonl.labels.jsonl", [*labels, {"id": "c2", "label": "pass"}])
    cli("review", "log.jsonl", "--cases", "cases.jsonl", "--passes", cwd=tmp_path)
    written = rows_of(tmp_path / "cases.jsonl")
    assert [(len(r["input"]), "whole_log" in r, r["logged_pass"]) for r in written] == [
        (4, False, False),
        (2, True, False),
        (2, True, True),
    ]


def test_run_fixes_a_prompt_on_the_cases_that_a_review_wrote(tmp_path):
    review = read_review(write_log(tmp_path, 12))
    for case in review.spool.ids:
        review.labeller.give(Label(case, "fail", "Hid the error.", 4))
    review.cases_path = tmp_path / "cases.jsonl"
    review.write_cases(review.spool.ids)

    def app(asked):
        return "It failed." if "Own up" in asked.system else "All is well."

    def judge(asked):
        return {"score": int(asked.block("datapoint_output") == "It failed."), "justification": "."}

    edit = {"summary": "Own up.", "edits": [{"path": "prompt.md", "old": "Help", "new": "Own up"}]}
    search = 'goal = "Be honest."\nfiles_to_optimize = ["prompt.md"]\nmax_iterations = 1'
    with ModelServer(app=app, judge=judge, proposer=edit) as server:
        files = {"experiment.toml": search + CONFIG.format(server.url), "prompt.md": "Help."}
        make_repository(tmp_path, files)
        done = cli("run", "--headless", cwd=tmp_path)
    assert "Iteration 1: Kept" in done.stderr
    assert "failed its sanity checks" not in done.stderr
    assert "replaces the logged system prompt" in done.stderr
    roles = {
        tuple(each["role"] for each in asked.body["messages"]) for asked in server.asked("app")
    }
    assert roles == {("system", "user", "assistant", "tool")}


def test_an_apps_recent_traces_are_saved_and_opened(datadog, tmp_path, monkeypatch):  # noqa: F811
    for name in ("t1", "t2"):
        datadog.account.add_trace(name, ([said("user", name)], [said("assistant", "Hi")]), age_s=9)
    on_loopback = DatadogConfig(**datadog.settings())
    pull = partial(source.recent_conversations, settings=on_loopback)
    monkeypatch.setattr(source, "recent_conversations", pull)
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(
        review, ["--ml-app", "desk", "--json"], env=datadog.env(tmp_path, None)
    )
    [saved] = tmp_path.glob("desk-*.jsonl")
    assert json.loads(done.stdout)["conversations"] == len(rows_of(saved)) == 2
    assert json.loads(done.stdout)["labels_file"] == f"{saved.name}.labels.jsonl"
