import json

import pytest

from llmobs_tui.engine.api import check_run
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.jobs.grouping import Grouping
from llmobs_tui.engine.review.review import Review
from llmobs_tui.engine.store.folder import list_runs
from tests.engine.models.local.hub import download
from tests.fakes.model_server import ModelServer


def opened(folder):
    log = folder / "log.jsonl"
    rows = (
        {
            "id": f"c{n}",
            "messages": [
                {"role": "user", "content": f"Q{n}"},
                {"role": "assistant", "content": "A"},
            ],
        }
        for n in range(8)
    )
    log.write_text("\n".join(map(json.dumps, rows)))
    review = Review([log], author="ana")
    review.read()
    return review.labeller, Grouping(review, folder)


def members(grouped):
    return {bucket.tag: bucket.members for bucket in grouped.census.buckets}


def test_buckets_grow_with_the_labels_and_are_there_the_next_time(tmp_path):
    with ModelServer() as server:
        (tmp_path / "experiment.toml").write_text(server.toml())
        labeller, grouping = opened(tmp_path)
        labeller.give(Label("c0", "fail"))
        with pytest.raises(InputError, match="nothing to group"):
            grouping.group()
        assert grouping.stored() is None
        labeller.give(Label("c1", "fail", "Lied; wanted truth.", message=1))
        labeller.give(Label("c2", "fail", "Rude; wanted manners."))
        assert members(grouping.group()) == {"wanted-truth": ["c1"], "wanted-manners": ["c2"]}
        labeller.give(Label("c2", "pass"))
        labeller.give(Label("c3", "fail", "Fibbed; wanted truth."))
        grouping = opened(tmp_path)[1]
        assert grouping.stored().waiting == 1
        grouped = grouping.group()
        assert members(grouping.group()) == {"wanted-truth": ["c1", "c3"], "wanted-manners": []}
    assert [(each.role, len(each.descriptions)) for each in server.requests] == [
        ("synthesizer", 2),
        ("synthesizer", 1),
    ]
    assert (grouped.saturation.since_new, grouped.census.descriptions["c1"].message) == (1, 1)
    [folder] = list_runs(tmp_path, "censuses")
    assert check_run(folder.path) == []


@pytest.mark.slow
def test_with_no_model_the_embedded_one_groups_short_notes(tmp_path):
    download()
    labeller, grouping = opened(tmp_path)
    notes = [
        "wrong language",
        "too long",
        "replied in English to a Spanish message",
        "answer too long for sms",
    ]
    for number, note in enumerate(notes):
        labeller.give(Label(f"c{number}", "fail", note))
    assert grouping.downloads() == []
    assert sorted(members(grouping.group()).values()) == [["c0", "c2"], ["c1", "c3"]]
