"""Scoring given versions on the same cases: the working folder's variants, or two commits."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.apps.start import check_app, check_edits_reach_app
from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.files import write_atomically
from llmobs_tui.engine.base.values import counted, listed
from llmobs_tui.engine.cases.split import split_cases
from llmobs_tui.engine.config.loading import Experiment, read_config_text
from llmobs_tui.engine.config.variants import (
    DEFAULT,
    app_settings_in,
    variant_names,
    with_app_of,
    with_variant,
)
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.domain.results import Version
from llmobs_tui.engine.jobs.assembly import assemble_scoring
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.jobs.prepare import describe_run, load_corpus, setup_notices, store_cases
from llmobs_tui.engine.models.roles import check_models
from llmobs_tui.engine.repo.git import Git
from llmobs_tui.engine.repo.repository import Repository
from llmobs_tui.engine.results.scorecard import must_pass_cases
from llmobs_tui.engine.search.estimate import scoring_calls
from llmobs_tui.engine.search.evaluating import (
    all_zero_warning,
    fix_rubric,
    measure,
    open_evaluation,
)
from llmobs_tui.engine.search.openings import record_opening
from llmobs_tui.engine.search.outages import settle_errors
from llmobs_tui.engine.store.events import Noticed, VersionAdded
from llmobs_tui.engine.store.folder import RunFolder, home_of, new_folder
from llmobs_tui.engine.store.journal import begin_log
from llmobs_tui.engine.store.view import RunView

_STAMPS = "files.json"
_CODE = {".py", ".js", ".mjs", ".cjs", ".jsx", ".ts", ".tsx", ".go", ".rs", ".rb", ".java", ".sh"}
_TEXT = {".md", ".txt", ".prompt", ".j2", ".jinja", ".json", ".yaml", ".yml", ".toml"}
_NOT_THE_APPS = {"node_modules", "venv", "env", "__pycache__", "build", "dist", "target"}


@dataclass(frozen=True)
class EvaluationPlan:
    experiment: Experiment
    repo: Repository | None  # only for commits
    versions: list[Version]
    cases: list[Case]
    opened: list[Case]  # the test cases among them
    passes: int
    notices: list[Noticed]

    @property
    def calls(self) -> int:
        outputs = len(self.versions) * self.passes * len(self.cases)
        return sum(scoring_calls(self.experiment.config, outputs).values())


def plan_evaluation(
    experiment: Experiment, variants: Sequence[str] = (), *, passes: int = 1, val_only: bool = False
) -> EvaluationPlan:
    """Writes nothing. Raises `InputError`."""
    names = variant_names(experiment.config, variants)
    versions = [Version(number=number, sha="", name=name) for number, name in enumerate(names)]
    return _plan(experiment, None, versions, passes, val_only)


def plan_comparison(
    experiment: Experiment, refs: Sequence[str], *, passes: int, val_only: bool
) -> EvaluationPlan:
    """The cases and the scorer's settings are today's. A custom scorer is the first commit's."""
    repo = Repository.around(experiment.folder)
    versions = [Version(number=n, sha=repo.resolve(ref), name=ref) for n, ref in enumerate(refs)]
    return _plan(experiment, repo, versions, passes, val_only)


def create_evaluation(plan: EvaluationPlan) -> RunFolder:
    experiment, sha = plan.experiment, plan.versions[0].sha or None
    folder = new_folder(experiment.folder, "comparisons" if plan.repo else "evaluations")
    try:
        masked = store_cases(folder, {"val": plan.cases}, experiment)
        created = describe_run(folder, experiment, plan.repo, sha).replace(
            kind="comparison" if plan.repo else "evaluation",
            repo_root=str(home_of(experiment.folder).parent),
            val_count=len(plan.cases),
            passes=plan.passes,
        )
        if plan.repo is None:
            write_atomically(folder.path / _STAMPS, json.dumps(_stamps(experiment)))
        added = [VersionAdded(version=version) for version in plan.versions]
        begin_log(folder, created, *plan.notices, *masked, *added)
    except BaseException:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    if plan.opened:
        record_opening(folder, plan.opened)
    return folder


def check_unchanged(view: RunView, experiment: Experiment) -> None:
    """A working folder is no commit, and one score must not be made of two versions of it."""
    folder = view.own_folder
    if not (folder.path / _STAMPS).exists():
        return
    then, now = json.loads((folder.path / _STAMPS).read_bytes()), _stamps(experiment)
    ended = folder.events.stat().st_mtime_ns

    def is_edited(name: str) -> bool:
        if name not in now:
            return True
        # What changed while the app ran is taken for its own writing, unless it is code.
        return now[name] != then[name] and (Path(name).suffix in _CODE or now[name] > ended)

    if edited := list(filter(is_edited, then)):
        raise InputError(
            f"{listed(edited)} changed since this evaluation began, so the rest of it would be of "
            "another app. Start again with `llmobs-tui eval`."
        )


async def score_versions(experiment: Experiment, driver: Driver) -> None:
    journal, state, cases = driver.journal, driver.journal.state, driver.journal.view.cases()
    if state.is_done:
        return
    journal.enter("setup")
    parts = assemble_scoring(experiment, driver, partial(_settings_of, experiment, state.versions))
    async with parts as (run, census), driver.serving(census):
        if not state.evaluations:
            fix_rubric(run)
        passes = state.created.passes or state.evaluations[0].opened.passes
        evaluations = [
            open_evaluation(run, version, cases.values(), passes=passes, iteration=version.number)
            for version in state.versions
        ]
        for evaluation in evaluations:
            name = evaluation.version.name or evaluation.version.sha[:10]
            try:
                is_first = evaluation is evaluations[0]
                await measure(run, evaluation, cases.values(), f"scoring {name}", trusted=is_first)
            except AppUnusable as error:
                raise AppUnusable(f"{name}: {error.message}") from error
            driver.step_done()
        if state.kind.compares_commits:
            await settle_errors(run, evaluations, cases, "trying errors again")
        if warning := all_zero_warning(journal.view, evaluations[0].passes):
            journal.notice("all-zero", warning)
        # Its failures are counted now, and described only when a person asks.
        shown = evaluations[-1 if state.kind.compares_commits else 0]
        await census.count(shown.version.number, shown, passes - 1)


def _plan(
    experiment: Experiment,
    repo: Repository | None,
    versions: list[Version],
    passes: int,
    val_only: bool,
) -> EvaluationPlan:
    experiment, corpus = load_corpus(experiment)
    config = experiment.config
    check_models(config, experiment.env, experiment.model_roles)
    for version in versions:
        with _naming(version):
            own = _settings_of(experiment, versions, version)
            if repo is None:
                check_app(own)
            else:
                check_edits_reach_app(own)
            check_models(own.config, own.env, ["app"] if own.config.app.prompt else [])
    cases = corpus.cases
    test: list[Case] = []
    # One case alone cannot be split, and can still be scored.
    with suppress(*([] if val_only else [InputError])):
        val, test = split_cases(corpus.cases, config.data.test_fraction, config.seed)
        grouped = {case.id: case for case in (val if val_only else val + test)}
        cases = [grouped[case.id] for case in corpus.cases if case.id in grouped]
    if config.gate and config.gate.must_pass:
        _check_must_pass(cases, corpus.cases, config.gate.must_pass, corpus.notices)
    notices = [*setup_notices(experiment, cases), *corpus.notices]
    return EvaluationPlan(
        experiment, repo, versions, cases, [] if val_only else test, passes, notices
    )


def _check_must_pass(
    cases: list[Case], everything: list[Case], column: str, notices: list[Noticed]
) -> None:
    if not (marked := must_pass_cases(everything, column)):
        raise InputError(f'[gate] must_pass: no case has a true value in the column "{column}".')
    if left_out := len(marked) - len(must_pass_cases(cases, column)):
        message = f"--val-only leaves out {left_out:,} of {counted(len(marked), 'must-pass case')}."
        notices.append(Noticed(key="must-pass", message=message))


@contextmanager
def _naming(version: Version) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if version.sha:
            raise InputError(f"At {version.name}: {error.message}") from error
        if version.name != DEFAULT:
            raise InputError(f"[variants.{version.name}]: {error.message}") from error
        raise


def _settings_of(
    experiment: Experiment, versions: Sequence[Version], version: Version
) -> Experiment:
    """A commit's own app settings. Where two agree, uncommitted edits to them hold for both."""
    if not version.sha:
        return with_variant(experiment, version.name)
    git = Git(experiment.folder)

    def config_at(commit: str) -> str | None:
        return git.text_or_none("show", f"{commit}:./{experiment.path.name}")

    own, head = config_at(version.sha), config_at("HEAD")
    if own is None:
        return experiment
    path, today = experiment.path, read_config_text(experiment.path)
    settings = [app_settings_in(config_at(each.sha) or today, path) for each in versions]
    is_edited = head is None or app_settings_in(head, path) != app_settings_in(today, path)
    return experiment if is_edited and settings[0] == settings[-1] else with_app_of(experiment, own)


def _stamps(experiment: Experiment) -> dict[str, int]:
    """When each source file below the config was last written. An empty one is being written."""
    stamps = {}
    for parent, folders, names in os.walk(experiment.folder):
        folders[:] = [name for name in folders if name[0] != "." and name not in _NOT_THE_APPS]
        for path in (Path(parent, name) for name in names):
            is_source = path.suffix in _CODE | _TEXT and path != experiment.path
            if is_source and path.is_file() and (stat := path.stat()).st_size:
                stamps[str(path.relative_to(experiment.folder))] = stat.st_mtime_ns
    return stamps
