import asyncio
import json

import pytest

from llmobs_tui.engine.apps.git import Repository
from llmobs_tui.engine.apps.process import Site
from llmobs_tui.engine.apps.worktree import Worktree
from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.config.experiment import Metric
from llmobs_tui.engine.core.errors import RunFailed
from llmobs_tui.engine.evaluation.scorers.build import start_custom_scorer
from tests.engine.apps.project import CASES, experiment_in
from tests.support import git, make_repository, write_files

CHECKS = "import numpy, os\ndef score(input, output, expected): return eval(output)"
ROW = {"tier": "gold"}


def scores(root, outputs, name="checks:score", sha="HEAD", trace=None, field=None):
    async def run():
        repo, case = Repository.around(root), Case("1", {"text": "asked"}, "wanted", row=ROW)
        experiment = experiment_in(root, concurrency=1)
        with Worktree.open(repo, experiment, "1-scorer", with_data=True) as copy:
            copy.check_out(repo.resolve(sha))
            arguments = (Metric(callable=name, field=field), experiment, Site.of(copy, experiment))
            # A metric may name the same function as the scorer.
            async with start_custom_scorer(*arguments) as scorer, start_custom_scorer(*arguments):
                return [await scorer.score(case, output, trace, []) for output in outputs]

    return asyncio.run(run())


def test_numbers_and_verdicts_are_scores_and_anything_else_is_unscored(tmp_path):
    good = {
        "True": Score(1.0),
        "-12.5": Score(-12.5),
        "numpy.float32(0.5)": Score(0.5),
        "{'score': 0, 'justification': input['text'] + expected}": Score(0.0, "askedwanted"),
        "len(open('cases.csv').readlines())": Score(2.0),
    }
    bad = {
        "float('nan')": "NaN",
        "{'score': float('inf')}": "infinity",
        "10 ** 400": "finite number",
        "-1e308": "within ±1e+100",
        "None": "finite number",
        "'1'": "finite number",
        "{'value': 1}": "finite number",
        "1 / 0": "ZeroDivisionError: division by zero (checks.py, line 2, in score)",
        "os._exit(4)": "status 4",
    }
    root = make_repository(tmp_path, {"checks.py": CHECKS, "cases.csv": CASES})
    results = scores(root, [*good, *bad])
    assert results[: len(good)] == list(good.values())
    for result, cause in zip(results[len(good) :], bad.values(), strict=True):
        assert isinstance(result, Unscored) and cause in result.cause


def test_the_scorer_and_what_it_imports_come_from_the_base_commit(tmp_path):
    checks = "def score(*_):\n import rules\n return rules.MARK"
    root = make_repository(tmp_path, {"checks.py": checks, "rules.py": "MARK = 0.25"})
    write_files(root, {"rules.py": "MARK = 1"})
    git(root, "commit", "-am", "Full marks")
    assert scores(root, [""], sha="HEAD~") == [Score(0.25)]
    assert len(git(root, "worktree", "list").splitlines()) == 1


def test_a_scorer_that_cannot_load_fails_the_run_in_its_own_name(tmp_path):
    with pytest.raises(RunFailed, match="No module named 'chekcs'") as raised:
        scores(make_repository(tmp_path, {"checks.py": ""}), [], name="chekcs:score")
    assert "scorer" in raised.value.title


def test_a_scorer_gets_what_its_parameters_name(tmp_path):
    checks = (
        "def score(asked, output, expected, trace, *, row, messages=None):\n"
        " said = [asked, output, trace, row, [m['role'] for m in messages]]\n"
        " return {'score': 1, 'justification': said}"
    )
    trace = [{"role": "tool", "content": "Found."}]
    root = make_repository(tmp_path, {"checks.py": checks})
    (result,) = scores(root, [{"text": "<think>Hm.</think>Yes."}], trace=trace, field="text")
    roles = ["user", "tool", "assistant"]
    assert json.loads(result.justification) == [{"text": "asked"}, "Yes.", trace, ROW, roles]
