import pytest

from llmobs_tui.engine.core.case import Failure
from llmobs_tui.engine.models.local import generation as calling
from llmobs_tui.engine.review.embedded import EmbeddedDescriber, EmbeddedSynthesizer
from tests.engine.models.local.hub import SMALLEST, download
from tests.engine.models.rig import open_rig
from tests.support import empty_run


@pytest.fixture
def rig(tmp_path):
    with open_rig(empty_run(tmp_path), None) as rig:
        yield rig


@pytest.mark.parametrize(
    ("expected", "output", "author", "finding"),
    [
        ("rent", "deposit", "label-mismatch", 'Expected "rent" but got "deposit".'),
        ("paid?", "not paid", "label-mismatch", 'Expected "paid?" but got "not paid".'),
        ("rent", " ", "empty-output", "The output is empty."),
        ("rent", "Rent.", "text-mismatch", "only in capitals"),
        ("rent", "I think that it is rent.", "text-mismatch", "extra words"),
        ("It opens at nine.", "It opens at n", "text-mismatch", "stops partway"),
        ("-4", 4, "text-mismatch", "another number"),
        ({"a": 1, "b": 2}, {"a": 3}, "field-mismatch", "lacks the field b, and has another"),
    ],
)
def test_code_states_what_it_can_see_with_no_call(rig, expected, output, author, finding):
    failure = Failure(id="1", input="When do\nI pay?", expected=expected, output=output, score=0)
    described = rig.run(EmbeddedDescriber(rig.meter).describe(failure, []))
    text, by = described.text, described.author
    assert finding in text
    assert text.endswith('The input was: "When do I pay?"')
    assert (by, rig.state.calls) == (f"code:{author}", 0)


@pytest.mark.slow
def test_the_model_gets_notes_criteria_and_trace_and_is_named(rig, monkeypatch):
    download(SMALLEST)
    prompts, generate = [], calling.generate
    monkeypatch.setattr(calling, "generate", lambda m, p: prompts.append(p) or generate(m, p))
    failure = Failure(id="1", input="Hours?", output="No idea.", trace={"tool": "faq"}, score=0)
    describer = EmbeddedDescriber(rig.meter, name=SMALLEST, evaluators="Gives a time.")
    described = rig.run(describer.describe(failure, ["A  <b>note</b>\nof two lines"]))
    text, author = described.text, described.author
    assert "A  <b>note</b>\nof two lines" in prompts[0].opening[0][1]
    assert 'Criteria: Gives a time.\nTrace: {"tool": "faq"}' in prompts[0].turns[0][1]
    assert len(text.splitlines()) == 1
    assert author == f"local:{SMALLEST}"
    assert (rig.state.calls, rig.state.usd, rig.state.spend["describer"].priced) == (1, 0, 1)


def mismatch(expected, got):
    return f'Expected "{expected}" but got "{got}". The input was: "Hello."'


@pytest.mark.slow
def test_like_labels_stay_apart_and_known_buckets_keep_keys_and_members(rig):
    download()
    synthesizer = EmbeddedSynthesizer(rig.meter)
    texts = dict.fromkeys("ab", mismatch("card_fee", "rates"))
    texts |= dict.fromkeys("cd", mismatch("card_fees", "rates"))
    texts["e"] = "The output is empty. The input was: Hi"
    first = rig.run(synthesizer.group(texts, []))
    assert {bucket.tag: bucket.members for bucket in first} == {
        "missed-card_fee": ["a", "b"],
        "missed-card_fees": ["c", "d"],
        "empty": ["e"],
    }

    first[1] = first[1].model_copy(update={"members": []})
    texts = {case: texts[case] for case in "abe"}
    texts |= {"f": mismatch("card_fees", "rates"), "g": mismatch("card_fee", "exchange")}
    second = rig.run(synthesizer.group(texts, first))
    assert [(bucket.key, bucket.members) for bucket in second] == [
        ("missed-card_fee", ["a", "b", "g"]),
        ("missed-card_fees", ["f"]),
        ("empty", ["e"]),
    ]


@pytest.mark.slow
def test_many_small_groups_get_distinct_tags_and_the_rest_one_bucket(rig):
    download()
    labels = [f"team{'.' * number}x" for number in range(1, 41)]
    texts = {f"{label}{copy}": mismatch(label, "other") for label in labels for copy in "ab"}
    buckets = rig.run(EmbeddedSynthesizer(rig.meter).group(texts, []))
    assert len({bucket.tag for bucket in buckets}) == len(buckets) == 31
    assert (buckets[-1].tag, buckets[-1].count) == ("assorted", 20)
    assert sorted(case for bucket in buckets for case in bucket.members) == sorted(texts)
