"""Setting up a run: every check that costs nothing, and then its folder."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llmobs_tui.engine.apps.baseline import BaselinePlan, plan_baseline
from llmobs_tui.engine.apps.git import Repository
from llmobs_tui.engine.apps.leaks import Leaks, check_hidden_names, find_copies
from llmobs_tui.engine.apps.prompt_app import check_placeholders
from llmobs_tui.engine.apps.start import check_app, check_edits_reach_app, check_program
from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.case import Case, Split
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import read_text_file
from llmobs_tui.engine.core.json_input import guessed_word
from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.core.redaction import MASK, masking_variables, redact
from llmobs_tui.engine.core.values import as_text, counted, listed
from llmobs_tui.engine.data.data_set import load_data_set
from llmobs_tui.engine.data.promptfoo import holds_tests, pulled_in_files
from llmobs_tui.engine.data.records import kind_of
from llmobs_tui.engine.data.relatives import Traits, traits_of
from llmobs_tui.engine.data.split import AllSeen, shared_opening_warning, split_cases
from llmobs_tui.engine.datadog.calls import CallLog
from llmobs_tui.engine.datadog.client import check_datadog, create_experiment
from llmobs_tui.engine.datadog.export.run_exporter import check_export
from llmobs_tui.engine.datadog.outbox import Receipt, append_receipt
from llmobs_tui.engine.datadog.source import load_datadog_cases
from llmobs_tui.engine.evaluation.openings import count_openings, overuse_warning
from llmobs_tui.engine.evaluation.scorers.assertions import with_rubrics_counted
from llmobs_tui.engine.evaluation.scorers.build import check_references, scoring_warnings
from llmobs_tui.engine.evaluation.shown import shown_before
from llmobs_tui.engine.jobs.memory import Memory
from llmobs_tui.engine.models.estimate import Estimate
from llmobs_tui.engine.models.roles import check_cap, check_models
from llmobs_tui.engine.search.budget import estimate_run, least_calls
from llmobs_tui.engine.search.reuse import fingerprints, reusable_runs
from llmobs_tui.engine.store.events import BackendRecorded, Event, Noticed, RunCreated
from llmobs_tui.engine.store.folder import RunFolder, home_of, new_folder
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.journal import begin_log, write_cases
from llmobs_tui.engine.store.settings import data_digest, dump_config

_TINY_SPLIT = 30


@dataclass
class Corpus:
    cases: list[Case]
    backend: BackendRecorded | None = None
    trace_ids: list[str] = field(default_factory=list)
    notices: list[Noticed] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)


@dataclass(frozen=True)
class RunPlan:
    experiment: Experiment
    repo: Repository
    baseline: BaselinePlan
    corpus: Corpus
    val: list[Case]
    test: list[Case]
    estimate: Estimate
    notices: list[Noticed]
    memory: Memory | None = None

    @property
    def files(self) -> list[str]:
        return list(self.baseline.files)


def check_services(experiment: Experiment) -> None:
    """What a run needs of this machine, whether it is new or resumed."""
    config = experiment.config
    check_app(experiment)
    if config.proposer.command and experiment.searches:
        check_program(experiment, "[proposer] command", config.proposer.command)
    check_models(config, experiment.env, experiment.model_roles)
    check_cap(experiment)
    check_export(config.export, experiment.env)


def plan_run(experiment: Experiment, memory: Memory | None = None) -> RunPlan:
    """Makes no run yet. Raises `InputError`."""
    check_edits_reach_app(experiment)
    check_hidden_names(experiment)
    experiment, corpus = load_corpus(experiment)
    config = experiment.config
    repo = Repository.around(experiment.folder)
    baseline = plan_baseline(repo, experiment)
    check_services(experiment)
    leaks = find_copies(baseline, experiment, corpus.cases)
    if leaks.hidden:
        baseline = plan_baseline(repo, experiment, leaks.hidden)
    val, test = _split(config, corpus.cases, shown_before(experiment, corpus.cases), leaks, memory)
    estimate = estimate_run(experiment, val, len(test))
    notices = [
        *setup_notices(experiment, corpus.cases),
        *corpus.notices,
        *baseline.notices,
        *leaks.notices,
        *_split_warnings(experiment, val, test),
    ]
    if config.budget.max_calls is not None and estimate.total > config.budget.max_calls:
        notices.append(_budget_plan(experiment, estimate, val))
    return RunPlan(experiment, repo, baseline, corpus, val, test, estimate, notices, memory)


def _split(
    config: Config, cases: list[Case], shown: set[Traits], leaks: Leaks, memory: Memory | None
) -> tuple[list[Case], list[Case]]:
    seen = shown | {traits_of(case) for case in leaks.quoted}
    try:
        if memory:
            return memory.split(cases, seen)
        return split_cases(cases, config.data.test_fraction, config.seed, seen)
    except AllSeen:
        if not leaks.quoted:
            raise
        raise InputError(
            f"No case is left to test on: each is quoted in {listed(leaks.quoting)}, where a "
            "proposer can read it, or was shown in an earlier run. Name such a file under "
            "[data] hide, or add new cases."
        ) from None


def _budget_plan(experiment: Experiment, estimate: Estimate, val: list[Case]) -> Noticed:
    cap = experiment.config.budget.max_calls or 0
    if cap < (least := least_calls(experiment, val) + estimate.final_test):
        message = (
            f"The baseline, one trial with its scoring, and the final test need about {least:,} "
            f"calls, which exceeds the budget of max_calls = {cap:,}. No change can be tried."
        )
        return Noticed(key="estimate", message=message)
    message = (
        f"Every iteration would take {estimate}. The search will end sooner, so that the run has "
        f"its verdict within max_calls = {cap:,}."
    )
    return Noticed(key="budget-plan", level="info", message=message)


def setup_notices(experiment: Experiment, cases: Sequence[Case]) -> list[Noticed]:
    """Likely mistakes that can be seen before anything is spent."""
    config = experiment.config
    misuse = [text for metric in config.output_metrics for text in scoring_warnings(metric, cases)]
    kinds = dict.fromkeys(experiment.warnings, "config") | dict.fromkeys(misuse, "scorer")
    return [Noticed(key=f"{kinds[text]}-{n}", message=text) for n, text in enumerate(kinds)]


def store_cases(
    folder: RunFolder, splits: Mapping[Split, list[Case]], experiment: Experiment
) -> list[Noticed]:
    masked = sum(write_cases(folder, split, cases) for split, cases in splits.items())
    if not masked:
        return []
    rows = (as_text(case.to_row()) for cases in splits.values() for case in cases)
    names = masking_variables("\n".join(row for row in rows if redact(row) != row), experiment.env)
    message = (
        f"The value of {listed(names) or 'a key'} appears in {counted(masked, 'case')}. "
        f"Keys are never stored, so the app gets {MASK} in its place."
    )
    return [Noticed(key="masked", message=message)]


def load_corpus(experiment: Experiment) -> tuple[Experiment, Corpus]:
    """Also returns the experiment, updated with its data files and its count of judged rubrics."""
    config = experiment.config
    if config.local_dataset_path:
        path = experiment.folder / config.local_dataset_path
        cases, warnings = load_data_set(path, config)
        if config.needs_reference and path.is_file() and holds_tests(path, config.data):
            files = pulled_in_files(path, config.data)
            names = (os.path.relpath(file, experiment.folder) for file in files)
            experiment = replace(experiment, data_files=tuple(names))
        corpus = Corpus(cases)
        warnings += _replaced_prompts(experiment, cases)
        if experiment.searches and (config.experiment_id or config.datadog.create_experiment):
            log = CallLog()
            corpus = Corpus(cases, check_datadog(experiment, log), [], log.notices, log.receipts)
        if path.is_file() and kind_of(path) == "csv" and (word := guessed_word(path)):
            message = (
                f'{path.name} is not UTF-8, and is read as Windows-1252, as in "{word}". '
                "If that is not what it says, save it as UTF-8."
            )
            corpus.notices.append(Noticed(key="encoding", level="info", message=message))
        corpus.notices += (
            Noticed(key=f"data-{n}", message=text) for n, text in enumerate(warnings)
        )
    else:
        got = load_datadog_cases(experiment)
        corpus = Corpus(got.cases, got.backend, got.trace_ids, got.notices, got.receipts)
    if config.app.prompt:
        check_placeholders(experiment.folder / config.app.prompt, corpus.cases)
    config = with_rubrics_counted(config, corpus.cases)
    for metric in config.output_metrics:
        check_references(metric, corpus.cases)
    return replace(experiment, config=config), corpus


def _replaced_prompts(experiment: Experiment, cases: list[Case]) -> list[str]:
    path = experiment.folder / (experiment.config.app.prompt or "")
    own = (read_text_file(path) or "").split() if path.is_file() else []
    count = sum(case.system is not None and case.system.split() != own for case in cases)
    replaced = f"In {counted(count, 'case')}, the app's prompt replaces the logged system prompt."
    return [replaced] if count else []


def create_run(plan: RunPlan) -> RunFolder:
    folder = new_folder(plan.repo.root)
    try:
        _write_run(folder, plan)
    except BaseException:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    return folder


def describe_run(
    folder: RunFolder, experiment: Experiment, repo: Repository | None, start_sha: str | None
) -> RunCreated:
    """The part of a run's first event that follows from its settings. Also stores the notes."""
    config = experiment.config
    for text in config.domain_notes:
        Inbox(folder.inbox).add(Note(text=text))
    return RunCreated(
        id=folder.path.name,
        time=clock.now(),
        name=experiment.folder.name,
        config=dump_config(config),
        config_path=str(experiment.path),
        data_files=experiment.data_files,
        goal=config.goal,
        evaluators=config.evaluators,
        maximize=config.direction == "maximize",
        pass_at=config.scorer.pass_at,
        max_iterations=config.max_iterations,
        judged=config.scorer.is_judge,
        models={r: config.model.for_role(r).label for r in experiment.model_roles if config.model},
        repo_root=str(repo.root) if repo else None,
        repo_url=repo.remote_url() if repo else None,
        base_branch=repo.current_branch() if repo else None,
        start_sha=start_sha,
    )


def _write_run(folder: RunFolder, plan: RunPlan) -> None:
    experiment, config = plan.experiment, plan.experiment.config
    masked = store_cases(folder, {"val": plan.val, "test": plan.test}, experiment)
    with (folder.path / "data.jsonl").open("wb") as whole:
        for split in ("val", "test"):
            with folder.data(split).open("rb") as part:
                shutil.copyfileobj(part, whole)
    sha = checkout = plan.baseline.commit()
    plan.baseline.keep_untracked(folder.path.name)
    remembered: list[Event] = []
    if plan.memory:
        sha, notice = plan.memory.start_on(plan.repo, checkout)
        remembered.append(notice)
    tree = plan.repo.git.text("rev-parse", f"{sha}^{{tree}}")
    created = describe_run(folder, experiment, plan.repo, sha).replace(
        branch=f"auto-experiment/{folder.path.name}",
        checkout_sha=None if sha == checkout else checkout,
        buckets=plan.memory.buckets if plan.memory else [],
        files=plan.files,
        hidden=sorted(plan.baseline.scope.hidden.files),
        val_count=len(plan.val),
        test_count=len(plan.test),
        test_units=_units(plan.test),
        data_digest=data_digest(experiment),
        fingerprints=fingerprints(experiment, tree, folder, plan.baseline),
        trace_ids=plan.corpus.trace_ids,
    )
    events: list[Event] = [*plan.notices, *masked]
    if plan.memory:
        events += [*remembered, *plan.memory.hand_over(folder)]
    if not config.reuse and (earlier := next(reusable_runs(created), None)):
        message = (
            f"Run {earlier.state.created.id} had the same code, cases and app. "
            "`run --reuse` takes over such a baseline instead of paying for it again."
        )
        events.append(Noticed(key="reuse", level="info", message=message))
    if plan.corpus.backend:
        events += _connect_datadog(folder, plan, plan.corpus.backend)
    begin_log(folder, created, events)


def _connect_datadog(folder: RunFolder, plan: RunPlan, backend: BackendRecorded) -> list[Event]:
    config, log = plan.experiment.config, CallLog()
    if config.datadog.create_experiment and not config.experiment_id:
        backend = create_experiment(plan.experiment, backend, log)
    for receipt in (*plan.corpus.receipts, *log.receipts):
        append_receipt(folder.outbox, receipt)
    return [*log.notices, backend]


def _units(cases: list[Case]) -> int:
    """A group of cases counts as one."""
    groups = [case.group for case in cases]
    return len(set(groups) - {None}) + groups.count(None)


def _split_warnings(experiment: Experiment, val: list[Case], test: list[Case]) -> list[Noticed]:
    notices = []
    if min(_units(val), _units(test)) < _TINY_SPLIT:
        message = (
            f"The split is tiny: {counted(_units(val), 'independent case')} for validation and "
            f"{_units(test):,} held out. Below {_TINY_SPLIT}, only a very large gain can show."
        )
        notices.append(Noticed(key="tiny-split", message=message))
    if shared := shared_opening_warning(val, test):
        notices.append(Noticed(key="shared-opening", message=shared))
    if overused := overuse_warning(count_openings(home_of(experiment.folder), test) + 1):
        notices.append(Noticed(key="overuse", message=overused))
    return notices
