"""A new scorer takes one class and one line in the registry."""

import asyncio

import pytest

from llmobs_tui.engine.core.case import Case, Score
from llmobs_tui.engine.core.config.experiment import Metric
from llmobs_tui.engine.core.config.loading import parse_experiment
from llmobs_tui.engine.core.config.scorers import SCORERS, ScorerKind
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.evaluation.scorers.build import BuiltInScorer, ReferenceScorer, build_scorer
from llmobs_tui.engine.evaluation.scorers.reading import UnusableReference
from tests.support import write_files
from tests.tui.cli.test_eval import project, scored


class Prefix(ReferenceScorer):
    def compare(self, case, output):
        return Score(float(output.startswith(case.expected)))

    def check_reference(self, case):
        if not isinstance(case.expected, str):
            raise UnusableReference("is no text")

    def warnings(self, sample):
        if some := sample.references(lambda text: len(text) == 1):
            yield f"{some}, the reference is one letter."


class Short(BuiltInScorer):
    async def grade(self, case, answer, notes):
        return Score(float(len(answer.output) <= self.metric.tolerance))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(SCORERS, "prefix", ScorerKind(f"{__name__}:Prefix"))
    short = ScorerKind(f"{__name__}:Short", ("tolerance",), needs_reference=False)
    monkeypatch.setitem(SCORERS, "short", short)


def test_a_registered_scorer_scores_warns_and_refuses(tmp_path):
    metrics = [{"name": "brief", "kind": "short", "tolerance": 2}]
    project(tmp_path, scorer={"kind": "prefix"}, metrics=metrics)
    rows = '{"input": 0, "expected_output": "y"}\n{"input": 9, "expected_output": "ye"}\n'
    write_files(tmp_path, {"cases.jsonl": rows})
    card = scored(tmp_path)
    assert (card.main.score, card.main.metrics[0].value) == (0.5, 0.5)
    assert any("the reference is one letter" in each for each in card.warnings)

    write_files(tmp_path, {"cases.jsonl": '{"id": "a", "input": 0, "expected_output": 7}'})
    with pytest.raises(InputError, match=r"prefix scorer .* case a: 7 is no text"):
        scored(tmp_path)


def test_a_registered_scorer_gets_extract_and_says_what_it_needs():
    scorer = build_scorer(Metric(kind="prefix", extract="<(.+)>"))
    assert asyncio.run(scorer.score(Case("1", "", "<ye>"), "So: <yes>", None, [])) == Score(1)
    assert [Metric(kind=kind).needs_reference for kind in ("prefix", "short")] == [True, False]


@pytest.mark.parametrize(
    ("scorer", "said"),
    [
        ('kind = "prefx"', r'line 4: `kind` .* one of exact, .*short \(did you mean "prefix"'),
        (
            'kind = " Prefix"\ntolerance = 1',
            'line 5: `tolerance` has no effect without `kind = "numeric"` or `kind = "short"`',
        ),
    ],
)
def test_an_unknown_kind_or_a_key_without_effect_is_refused_with_its_line(tmp_path, scorer, said):
    with pytest.raises(InputError, match=said):
        parse_experiment(f'[app]\ncallable = "a:b"\n[scorer]\n{scorer}', tmp_path / "e.toml")


def test_every_registered_kind_names_a_scorer():
    assert all(isinstance(build_scorer(Metric(kind=kind)), BuiltInScorer) for kind in SCORERS)
