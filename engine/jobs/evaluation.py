"""Scoring given versions on the same cases: the working folder's variants, or two commits."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.apps.git import Git, Repository
from llmobs_tui.engine.apps.start import check_app, check_edits_reach_app
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment, read_config_text
from llmobs_tui.engine.core.config.variants import (
    DEFAULT,
    app_settings_in,
    variant_names,
    with_app_of,
    with_variant,
)
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.core.values import counted, listed, shorten
from llmobs_tui.engine.data.split import split_cases
from llmobs_tui.engine.evaluation.evaluate import (
    OnErrors,
    all_zero_warning,
    evaluate,
    open_evaluation,
    retry_unscored,
    scoring_calls,
    snapshot_judge_notes,
)
from llmobs_tui.engine.evaluation.openings import record_opening
from llmobs_tui.engine.jobs.assembly import assemble_scoring
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.jobs.prepare import describe_run, load_corpus, setup_notices, store_cases
from llmobs_tui.engine.models.roles import check_models
from llmobs_tui.engine.reports.scorecard import must_pass_cases, unusual_marks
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
    def settings(self) -> list[Experiment]:
        """Of each version's app."""
        return [_settings_of(self.experiment, self.versions, each) for each in self.versions]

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


def create_evaluation(plan: EvaluationPlan, outputs: Sequence[Path] = ()) -> RunFolder:
    """`outputs` are files that the caller will write, and so no part of the app."""
    experiment, sha = plan.experiment, plan.versions[0].sha or None
    folder = new_folder(experiment.folder, "comparisons" if plan.repo else "evaluations")
    try:
        masked = store_cases(folder, {"val": plan.cases}, experiment)
        created = describe_run(folder, experiment, plan.repo, sha).replace(
            kind="comparison" if plan.repo else "evaluation",
            mode="evaluate",
            repo_root=str(home_of(experiment.folder).parent),
            val_count=len(plan.cases),
            passes=plan.passes,
        )
        if plan.repo is None:
            write_atomically(folder.path / _STAMPS, json.dumps(_stamps(experiment, outputs)))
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
    if edited := [*_edited_files(view, experiment), *_code_edited_elsewhere(view, experiment)]:
        raise InputError(
            f"{listed(edited)} changed since this evaluation began, so the rest of it would be of "
            "another app. Start again with `llmobs-tui eval`."
        )


async def score_versions(experiment: Experiment, driver: Driver) -> None:
    journal, state = driver.journal, driver.journal.state
    cases = journal.view.cases().values()
    if state.is_done:
        return
    journal.enter("setup")
    parts = assemble_scoring(experiment, driver, partial(_settings_of, experiment, state.versions))
    async with parts as (run, census), driver.serving(census):
        if not state.evaluations:
            snapshot_judge_notes(run)
        passes = state.created.passes or state.evaluations[0].opened.passes
        # All are opened first, so that a live scorecard has a column for each.
        evaluations = [
            open_evaluation(run, version, cases, passes, iteration=version.number)
            for version in state.versions
        ]
        for version in state.versions:
            name = version.name or version.sha[:10]
            on_errors: OnErrors = "stop" if version.number == 0 else "keep"
            try:
                await evaluate(
                    run, version, cases, passes, phase=f"scoring {name}", on_errors=on_errors
                )
            except AppUnusable as error:
                raise AppUnusable(f"{name}: {error.message}") from error
            driver.step_done()
        if state.compares_commits:
            await retry_unscored(run, evaluations, cases, "trying errors again")
        elif len(evaluations) > 1 and (edited := _edited_files(journal.view, experiment)):
            message = f"{listed(edited)} changed meanwhile, so the variants may differ in that too."
            journal.notice("edited", message)
        if warning := all_zero_warning(journal.view, evaluations[0].passes):
            journal.notice("all-zero", warning)
        # Its failures are counted now, and described only when a person asks.
        shown = evaluations[-1 if state.compares_commits else 0]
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
    cases, test = _chosen(corpus.cases, config, val_only)
    notices = [*setup_notices(experiment, cases), *corpus.notices]
    warnings = _check_gate(config, cases, corpus.cases, compares_commits=repo is not None)
    notices += (Noticed(key=f"gate-{n}", message=text) for n, text in enumerate(warnings))
    return EvaluationPlan(experiment, repo, versions, cases, test, passes, notices)


def _chosen(cases: list[Case], config: Config, val_only: bool) -> tuple[list[Case], list[Case]]:
    """The cases to score, in their file's order, and the test cases among them."""
    try:
        val, test = split_cases(cases, config.data.test_fraction, config.seed)
    except InputError:
        if val_only:
            raise
        return cases, []  # too few to split, and still enough to score
    opened = [] if val_only else test
    # The split puts copies of one input in a group, so that they count as one.
    grouped = {case.id: case for case in (*val, *opened)}
    return [grouped[case.id] for case in cases if case.id in grouped], opened


def _check_gate(
    config: Config, cases: list[Case], everything: list[Case], *, compares_commits: bool
) -> Iterator[str]:
    """Yields warnings, and raises `InputError` for a check that could not fail."""
    if (gate := config.gate) is None:
        return
    limits = [gate.min_score, gate.max_score, gate.must_pass]
    limits += [gate.max_broken] if compares_commits else []
    if all(each is None for each in limits) and not any(m.is_bounded for m in config.metrics):
        only = " `max_broken` holds only in `compare`." if gate.max_broken is not None else ""
        yield f"[gate] sets no limit here: give it a `min_score` or a `must_pass`.{only}"
    if (column := gate.must_pass) is None:
        return
    if not (marked := must_pass_cases(everything, column)):
        raise InputError(f'[gate] must_pass: no case has a true value in the column "{column}".')
    if not (scored := must_pass_cases(cases, column)):
        raise InputError(
            "[gate] must_pass: each marked case is held out, so --val-only would check none."
        )
    if left_out := len(marked) - len(scored):
        yield f"--val-only leaves out {left_out:,} of {counted(len(marked), 'must-pass case')}."
    if len(words := unusual_marks(everything, column)) > 1:
        yield (
            f'In the column "{column}", each of {listed([shorten(w, 40) for w in words])} marks a '
            "must-pass case. Only a blank or a plain no does not."
        )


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
        # `git show` would give the text of a symbolic link, not that of the file behind it.
        asked = os.fsencode(f"{commit}:./{experiment.path.name}\n")
        found = git.run("cat-file", "--batch=%(objecttype)", "--follow-symlinks", stdin=asked)
        kind, _, text = found.partition(b"\n")
        return text.decode("utf-8-sig", errors="replace") if kind == b"blob" else None

    own, head = config_at(version.sha), config_at("HEAD")
    if own is None:
        return experiment
    path, today = experiment.path, read_config_text(experiment.path)
    settings = [app_settings_in(config_at(each.sha) or today, path) for each in versions]
    is_edited = head is None or app_settings_in(head, path) != app_settings_in(today, path)
    return experiment if is_edited and settings[0] == settings[-1] else with_app_of(experiment, own)


def _stamps(experiment: Experiment, outputs: Sequence[Path] = ()) -> dict[str, int]:
    """When each source file of the app was last written. An empty one is being written."""
    config, folder = experiment.config, experiment.folder
    named = [config.app.prompt, *(variant.prompt for variant in config.variants.values())]
    paths = [*_files_below(folder, _CODE | _TEXT), *(folder / name for name in named if name)]
    # The cases and the settings are stored with the evaluation.
    stored = filter(None, [experiment.path.name, config.local_dataset_path, *experiment.data_files])
    others = {path.resolve() for path in (*outputs, *(folder / name for name in stored))}
    stats = ((path, path.stat()) for path in paths if path not in others and path.is_file())
    return {os.path.relpath(path, folder): stat.st_mtime_ns for path, stat in stats if stat.st_size}


def _edited_files(view: RunView, experiment: Experiment) -> list[str]:
    folder = view.own_folder
    if not (folder.path / _STAMPS).exists():
        return []
    then, now = json.loads((folder.path / _STAMPS).read_bytes()), _stamps(experiment)
    ended = folder.events.stat().st_mtime_ns

    def is_edited(name: str) -> bool:
        if name not in now:
            return True
        # What changed while the app ran is taken for its own writing, unless it is code.
        return now[name] != then[name] and (Path(name).suffix in _CODE or now[name] > ended)

    return list(filter(is_edited, then))


def _code_edited_elsewhere(view: RunView, experiment: Experiment) -> list[str]:
    """An app may import from anywhere in its repository, which is too much to stamp each time."""
    began, top = view.own_folder.began.timestamp(), home_of(experiment.folder).parent
    paths = (p for p in _files_below(top, _CODE) if not p.is_relative_to(experiment.folder))
    edited = (path for path in paths if path.is_file() and path.stat().st_mtime > began)
    return [os.path.relpath(path, experiment.folder) for path in edited]


def _files_below(top: Path, suffixes: set[str]) -> Iterator[Path]:
    for parent, folders, names in os.walk(top):
        folders[:] = [name for name in folders if name[0] != "." and name not in _NOT_THE_APPS]
        yield from (Path(parent, name) for name in names if os.path.splitext(name)[1] in suffixes)
