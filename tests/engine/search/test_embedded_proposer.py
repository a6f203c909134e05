import pytest

from llmobs_tui.engine.core.case import Failure
from llmobs_tui.engine.core.trial import EarlierAttempt
from llmobs_tui.engine.search.proposers.embedded import EmbeddedProposer
from llmobs_tui.engine.search.proposers.proposal import BriefedBucket, Briefing, ProposalFailed
from tests.engine.models.local.hub import download
from tests.engine.models.rig import open_rig
from tests.support import empty_run, write_files

pytestmark = pytest.mark.slow

MISROUTED = [
    Failure(id="1", input="Hello, my parcel never came.", expected="post", output="tax", score=0),
    Failure(id="2", input="Is VAT included in this?", expected="tax", output="post", score=0),
]


def propose(folder, files, failures, earlier=()):
    download()
    write_files(folder, files)
    blank = dict.fromkeys(["target", "basis", "delta", "error"])
    briefing = Briefing(
        iteration=1,
        goal="Answer well.",
        evaluators="Matches the reference.",
        direction="maximize",
        best_sha="0",
        files=list(files),
        domain_notes=[],
        coverage="",
        buckets=[BriefedBucket(tag="aim", definition="", count=1, members=[failures[-1].id])],
        target="aim",
        failures=failures,
        descriptions={},
        attempts=[
            EarlierAttempt(iteration=0, summary=text, decision="discarded", reasoning="", **blank)
            for text in earlier
        ],
    )
    with open_rig(empty_run(folder), None) as rig:
        return rig.run(EmbeddedProposer(rig.meter).propose(briefing, folder))


def test_it_adds_an_example_for_the_target_and_never_uses_a_case_twice(tmp_path):
    files = {"rules.txt": "tax: invoices\npost: stamps\n"}
    first = propose(tmp_path, files, MISROUTED)
    before, added, after = (tmp_path / "rules.txt").read_text().splitlines()
    assert (before, after) == ("tax: invoices", "post: stamps")
    assert added.startswith("tax: ") and "VAT" in added
    assert first.author == "local:SmolLM2-360M-Instruct"

    second = propose(tmp_path, files, MISROUTED, [first.summary])
    assert "parcel" in (tmp_path / "rules.txt").read_text().splitlines()[2]
    with pytest.raises(ProposalFailed, match="no failure left"):
        propose(tmp_path, files, MISROUTED, [first.summary, second.summary])


def test_free_text_gets_one_instruction_at_the_end_of_the_prompt(tmp_path):
    failure = Failure(id="1", input="Price?", expected="It costs $3.", output="Sorry.", score=0)
    proposal = propose(tmp_path, {"system.md": "Be kind.\n", "app.py": "x = 1\n"}, [failure])
    kept, added = (tmp_path / "system.md").read_text().splitlines()
    assert kept == "Be kind."
    assert len(added.split()) > 2 and proposal.summary.endswith(added)
    assert (tmp_path / "app.py").read_text() == "x = 1\n"


def test_it_says_what_to_do_where_it_cannot_help(tmp_path):
    with pytest.raises(ProposalFailed, match=r"\[model.proposer\]"):
        propose(tmp_path, {"app.py": "tax = 1\n"}, MISROUTED)
    assert (tmp_path / "app.py").read_text() == "tax = 1\n"
