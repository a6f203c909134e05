"""Two commits on the same cases, with a run's paired evidence: a gate for CI."""

from dataclasses import dataclass, replace

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.base.errors import RunFailed
from llmobs_tui.engine.base.values import Record
from llmobs_tui.engine.cases.split import split_cases
from llmobs_tui.engine.config.experiment import CensusConfig, ProposerConfig
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.domain.results import GuardrailResult, Version
from llmobs_tui.engine.domain.score import Objective
from llmobs_tui.engine.domain.stats import ALPHA, Paired, paired_test
from llmobs_tui.engine.jobs.assembly import assemble
from llmobs_tui.engine.jobs.driver import Driver, Watcher
from llmobs_tui.engine.jobs.prepare import check_services, describe_run, load_corpus
from llmobs_tui.engine.repo.repository import Repository
from llmobs_tui.engine.search.comparison import compare
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.decision import measure_guardrails
from llmobs_tui.engine.search.evaluating import (
    errors_in_words,
    fix_rubric,
    measure,
    open_evaluation,
)
from llmobs_tui.engine.search.openings import record_opening
from llmobs_tui.engine.store.events import VersionAdded
from llmobs_tui.engine.store.folder import new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases


class CommitComparison(Record):
    sha_a: str
    sha_b: str
    regression: bool
    paired: Paired  # over the cases that both scored
    worst_case: Paired  # with each of B's new errors as the worst score
    fixed: list[str]
    broken: list[str]
    newly_unscored: list[str]
    guardrails: list[GuardrailResult]  # of B
    run_dir: str


@dataclass(frozen=True)
class _Order:
    shas: tuple[str, str]
    runs: int


def compare_commits(
    experiment: Experiment, refs: tuple[str, str], *, runs: int, val_only: bool, watcher: Watcher
) -> CommitComparison:
    """The cases and settings are today's. A custom scorer is the first commit's."""
    only_scoring = {
        "census": CensusConfig(max_described=0),
        "proposer": ProposerConfig(kind="human"),
        "experiment_id": None,
        "export": None,
    }
    experiment = replace(experiment, config=experiment.config.model_copy(update=only_scoring))
    config, repo = experiment.config, Repository.around(experiment.folder)
    order = _Order((repo.resolve(refs[0]), repo.resolve(refs[1])), runs)
    check_services(experiment)
    val, test = split_cases(load_corpus(experiment).cases, config.data.test_fraction, config.seed)
    cases = val if val_only else val + test
    folder = new_folder(repo.root, "comparisons")
    write_cases(folder, "val", cases)
    created = describe_run(folder, experiment, repo, order.shas[0])
    begin_log(folder, created.model_copy(update={"kind": "comparison", "val_count": len(cases)}))
    if not val_only:
        record_opening(folder, test)
    results = []

    async def measure_both(driver: Driver) -> None:
        async with assemble(experiment, driver) as run:
            results.append(await _measure_both(run, order))

    with Journal.open(folder) as journal:
        if failure := Driver(journal, config.budget, watcher=watcher).run(measure_both):
            raise failure
    return results[0]


async def _measure_both(run: Context, order: _Order) -> CommitComparison:
    cases, objective = run.journal.view.cases().values(), run.state.objective
    fix_rubric(run)
    run.journal.record(VersionAdded(version=Version(number=1, sha=order.shas[1])))
    before, after = (
        open_evaluation(run, version, cases, passes=order.runs, iteration=version.number)
        for version in run.state.versions
    )
    for evaluation in (before, after):
        name = evaluation.opened.sha[:10]
        try:
            await measure(run, evaluation, cases, f"scoring {name}", trusted=evaluation is before)
        except AppUnusable as error:
            raise AppUnusable(f"At {name}: {error.message}") from error
    comparison = compare(before.passes, after.passes, cases, objective)
    if not comparison.pairs:
        raise RunFailed(f"The second commit has {errors_in_words(after.passes[-1], after)}")
    paired = paired_test(list(comparison.pairs.values()))
    worst_case = paired_test(list(comparison.worst_case.values()))
    return CommitComparison(
        sha_a=order.shas[0],
        sha_b=order.shas[1],
        regression=_is_worse(paired, objective) or _is_worse(worst_case, objective),
        paired=paired,
        worst_case=worst_case,
        fixed=comparison.fixed,
        broken=comparison.broken,
        newly_unscored=comparison.newly_unscored,
        guardrails=measure_guardrails(run.config.guardrails, after.passes),
        run_dir=str(run.journal.view.path),
    )


def _is_worse(paired: Paired, objective: Objective) -> bool:
    return objective.improves(-paired.delta) and paired.p_value < ALPHA
