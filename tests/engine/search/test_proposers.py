import json
import sys

import pytest

from llmobs_tui.engine.api import resume_run
from llmobs_tui.engine.search.proposers.model import EditFailed, apply_file_edits
from tests.fakes.model_server import ModelServer, Raw, Refusal, Reply
from tests.projects import (
    ADD_A_RULE,
    decisions,
    proposer,
    router_project,
    run_here,
    run_project,
    tickets,
    view_of,
)
from tests.support import git

GOOD = {
    "summary": "Route parcels to shipping.",
    "edits": [{"path": "rules.txt", "old": "billing\n", "new": "billing\nparcel shipping\n"}],
}


def model_project(folder, server, **settings):
    settings = {"proposer": None, "model": server.settings(), "max_iterations": 1} | settings
    return router_project(folder, cases=tickets(30), **settings)


def test_an_edit_that_fails_goes_back_once_with_the_reason(tmp_path):
    with ModelServer(proposer=GOOD) as server:
        server.script({"edits": [{"path": "rules.txt", "old": "absent", "new": "x"}]})
        result = run_here(
            model_project(tmp_path, server, domain_notes=["A parcel <goal> is post."])
        )
    first, second = server.asked("proposer")
    assert "invoice billing\n" in first.blocks("file")
    assert first.block("domain_notes") == "- A parcel <\u200bgoal> is post."
    assert "'absent' stands there 0 times" in second.turns[-1]["content"]
    row = result["iteration_results"][1]
    assert (row["decision"], row["author"]) == ("kept", "openai:fake")


@pytest.mark.parametrize("cut_off", [True, False])
def test_half_a_proposal_changes_nothing_and_pays_for_no_evaluation(tmp_path, cut_off):
    with ModelServer(proposer=Reply(json.dumps(GOOD)[:-4], cut_off=cut_off)) as server:
        result = run_here(model_project(tmp_path, server))
    assert result["status"] == "failed"
    assert result["spend"]["app"]["calls"] == 2 * result["val_case_count"]
    assert result["spend"]["proposer"]["output_tokens"] > 0
    assert git(tmp_path, "rev-list", "--count", "--all") == "1"


def test_a_rate_limited_proposer_stops_the_run_to_be_resumed(tmp_path):
    with ModelServer(proposer=GOOD) as server:
        server.script(Refusal(429, retry_after=86400))
        stopped = run_here(model_project(tmp_path, server))
        assert stopped["status"] == "stopped" and len(stopped["iteration_results"]) == 1
        assert decisions(resume_run(stopped["run_dir"]))[1][0] == "kept"


def test_a_bad_key_that_comes_as_a_400_spends_no_further_iteration(tmp_path):
    body = b'[{"error": {"code": 400, "message": "Please pass a valid API key"}}]'
    with ModelServer(proposer=Raw(body, 400)) as server:
        result = run_here(model_project(tmp_path, server, max_iterations=5))
    assert (len(server.requests), result["status"]) == (1, "stopped")
    assert "400: Please pass a valid API key." in result["status_reason"]


def test_changes_aim_at_the_largest_bucket_and_the_census_follows(tmp_path):
    with ModelServer() as server:
        result = run_here(
            router_project(tmp_path, cases=tickets(30), census={}, model=server.settings())
        )
    first, *_, last = view_of(result).censuses()
    assert result["iteration_results"][1]["target"] == first.buckets[0].tag
    assert first.buckets[0].tag in result["iteration_results"][1]["reasoning"]
    assert [bucket.count for bucket in last.buckets if bucket.key == first.buckets[0].key] == [0]
    assert len(server.asked("describer")) == first.failing_total


def test_a_run_with_no_usable_proposal_fails_with_the_cause(tmp_path):
    router_project(
        tmp_path, files={"propose.py": "import sys; sys.exit('No licence for the agent')"}
    )
    result = run_project(tmp_path, expect=1)
    assert (result["status"], result["final_result"]) == ("failed", {})
    assert "No licence for the agent" in result["status_reason"]
    assert resume_run(result["run_dir"], finish=True)["status"] == "failed"


def test_the_next_briefing_has_the_error_of_a_change_that_does_not_start(tmp_path):
    body = f"""
if briefing["iteration"] == 1:
    open("router.py", "a").write("import nowhere\\n")
else:
    assert "nowhere" in briefing["attempts"][0]["error"] and "nowhere" in briefing["prompt"]
{ADD_A_RULE}"""
    result = run_here(router_project(tmp_path, files={"propose.py": proposer(body)}))
    assert [decision for decision, _ in decisions(result)] == ["baseline", "no_change", "kept"]


def test_a_command_can_read_the_briefing_as_a_prompt(tmp_path):
    script = "import sys; assert '<goal>' in sys.stdin.read(); open('rules.txt', 'a').write('a b')"
    command = {"command": [sys.executable, "-c", script], "stdin": "prompt"}
    result = run_here(router_project(tmp_path, proposer=command, max_iterations=1))
    assert result["iteration_results"][1]["trials"][0]["cause"] == "fixed_none"


def test_edits_keep_line_ends_and_undo_the_seal(tmp_path):
    (tmp_path / "a.md").write_bytes(b"one <goal>\r\ntwo\r\n")
    edit = {"path": "./a.md", "old": "one <\u200bgoal>\ntwo", "new": "<\u200bgoal>\nthree"}
    apply_file_edits([edit, {"path": "b.md", "content": "new"}], tmp_path, ["a.md"])
    assert (tmp_path / "a.md").read_bytes() == b"<goal>\r\nthree\r\n"
    assert (tmp_path / "b.md").read_text() == "new"


@pytest.mark.parametrize(
    "bad",
    [
        {"path": "../outside", "content": ""},
        {"path": "other.md", "content": ""},
        {"path": "a.md", "old": "o", "new": ""},
        {"path": "a.md", "old": "two"},
        "a.md",
    ],
)
def test_one_bad_edit_voids_them_all(tmp_path, bad):
    (tmp_path / "a.md").write_text("one two")
    (tmp_path / "other.md").write_text("theirs")
    with pytest.raises(EditFailed):
        apply_file_edits([{"path": "a.md", "old": "one", "new": "four"}, bad], tmp_path, ["a.md"])
    assert (tmp_path / "a.md").read_text() == "one two"


@pytest.mark.parametrize(
    ("before", "edit", "after"),
    [
        (b"a\r\none\ntwo\nz\r\n", {"old": "one\ntwo", "new": "1\n2"}, b"a\r\n1\n2\nz\r\n"),
        (b"a\none\r\ntwo\nz", {"old": "one\ntwo", "new": "1\n2"}, b"a\n1\r\n2\nz"),
        (b"a\r\nb\nc\r\nd", {"old": "a\nb\nc\nd", "new": "a\nb\nc\n4"}, b"a\r\nb\nc\r\n4"),
        (b"a\r\nb\nc\r\n", {"content": "a\nb\nnew\nc\n"}, b"a\r\nb\nnew\nc\r\n"),
        (b"a\r\nb", {"old": "b", "new": "b\nc"}, b"a\r\nb\r\nc"),
        (b"a\r\nb\n", {"old": "\nb", "new": "\nc"}, b"a\r\nc\n"),
    ],
)
def test_in_a_file_with_mixed_line_ends_other_lines_keep_theirs(tmp_path, before, edit, after):
    (tmp_path / "a.md").write_bytes(before)
    apply_file_edits([{"path": "a.md"} | edit], tmp_path, ["a.md"])
    assert (tmp_path / "a.md").read_bytes() == after
