"""Scoring given versions on the same cases: the working folder's variants, or two commits."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import ClassVar

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.apps.git import Git, Repository
from llmobs_tui.engine.apps.start import check_app, check_edits_reach_app
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import (
    Experiment,
    located_problems,
    parse_toml,
    read_config_text,
    read_environment,
)
from llmobs_tui.engine.core.config.models import ModelConfig
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import encoding_of
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.core.values import Json, listed
from llmobs_tui.engine.core.wording import format_number
from llmobs_tui.engine.data.split import split_cases, with_groups
from llmobs_tui.engine.datadog.export.run_exporter import RunExporter, check_export
from llmobs_tui.engine.evaluation.evaluate import (
    OnErrors,
    Scoring,
    all_zero_warning,
    evaluate,
    open_evaluation,
    retry_unscored,
    snapshot_judge_notes,
)
from llmobs_tui.engine.evaluation.gate import check_gate_settings
from llmobs_tui.engine.evaluation.openings import record_opening
from llmobs_tui.engine.evaluation.previous import NO_PREVIOUS
from llmobs_tui.engine.evaluation.results import VersionResults
from llmobs_tui.engine.evaluation.scorecard import Scorecard
from llmobs_tui.engine.evaluation.shown import shown_before
from llmobs_tui.engine.jobs.app_files import AppFiles, AppOf
from llmobs_tui.engine.jobs.app_source import app_diff, record_source
from llmobs_tui.engine.jobs.assembly import ExperimentJob, assemble_scoring
from llmobs_tui.engine.jobs.driver import Driver, Reporter
from llmobs_tui.engine.jobs.history import (
    copied,
    copied_untied,
    fingerprints_of,
    last_evaluation,
    same_metrics,
)
from llmobs_tui.engine.jobs.job import Brief
from llmobs_tui.engine.jobs.prepare import describe_run, load_corpus, setup_notices, store_cases
from llmobs_tui.engine.models.roles import check_models
from llmobs_tui.engine.reports.document import Document
from llmobs_tui.engine.reports.evaluation import ScorecardSummary, as_json
from llmobs_tui.engine.store.evaluation import Evaluation
from llmobs_tui.engine.store.events import (
    PREVIOUS,
    AppChanged,
    Event,
    Noticed,
    PreviousFound,
    PreviousResult,
    RunCreated,
    VersionAdded,
)
from llmobs_tui.engine.store.folder import RunFolder, home_of, new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log
from llmobs_tui.engine.store.view import RunView

_DEFAULT = "default"
_PAGES = ("Scorecard", "Failures", "Cases", "Details", "Checks")
_HOW_TO_VARY_A_PROMPT = "A prompt app is varied with `model` and `prompt`."
_HOW_TO_VARY_A_SERVER = (
    "A server that is already running gets only the variables of `api_key_env` and `headers_env`. "
    "Give [app] a `serve`, or send the choice in a header."
)
_CLOUD_VARIABLES = {
    "azure": ("AZURE_", "OPENAI_API_VERSION"),
    "bedrock": ("AWS_", "ANTHROPIC_"),
    "vertex": ("GOOGLE_", "CLOUD_ML_", "ANTHROPIC_"),
}


class EvaluationJob(ExperimentJob):
    kind = noun = "evaluation"
    screen = "evaluation"
    pages: ClassVar[Sequence[str]] = (*_PAGES, "History")

    def check_code(self, view: RunView, experiment: Experiment) -> None:
        """A working folder is no commit, and one score must not be made of two versions of it."""
        AppFiles(view.own_folder, experiment).check_unchanged(view.state)

    def reporters(self, journal: Journal) -> list[Reporter]:
        exports = self.experiment.config.export is not None
        return [RunExporter(self.experiment, journal.view.own_folder)] if exports else []

    async def run(self, driver: Driver) -> None:
        journal, state = driver.journal, driver.journal.state
        if state.is_done:
            return
        journal.enter("setup")
        own_settings = partial(settings_of, self.experiment, state.versions)
        parts = assemble_scoring(self.experiment, driver, own_settings)
        async with self._watch(journal) as watched, parts as (run, census), driver.serving(census):
            evaluations = await _evaluate_each(replace(run, app_of=watched(run.app_of)), driver)
            main = await self._finish(run, evaluations)
            warning = all_zero_warning(journal.view, evaluations[0].passes)
            if warning and state.created.part != "failed":
                journal.notice("all-zero", warning)
            # Its failures are counted now, and described only when a person asks.
            await census.count(main.version.number, main, len(main.passes) - 1)

    def _watch(self, journal: Journal) -> AbstractAsyncContextManager[Callable[[AppOf], AppOf]]:
        return AppFiles(journal.view.own_folder, self.experiment).watching(journal)

    async def _finish(self, run: Scoring, evaluations: list[Evaluation]) -> Evaluation:
        """Returns the one whose failures matter."""
        return evaluations[0]

    def summary(self, view: RunView) -> Document:
        return ScorecardSummary(view).document

    def to_json(self, view: RunView) -> dict[str, Json]:
        return as_json(Scorecard(view))

    def conclusion(self, view: RunView) -> list[str]:
        summary = ScorecardSummary(view)
        return [*(each.text for each in summary.breaches), summary.conclusion]

    def passed(self, view: RunView) -> bool:
        return Scorecard(view).passed

    def brief(self, folder: RunFolder) -> Brief:
        summary = ScorecardSummary(RunView.load(folder))
        card, compares = summary.card, summary.card.state.compares_two
        shown = card.columns if compares else card.columns[:1]
        run = card.state.created
        part = f" on {run.val_count:,} of {run.out_of:,}" if run.part else ""
        return Brief(
            " → ".join(format_number(each.score) for each in shown) + part,
            card.passed if card.gate or compares else None,
            " ".join([summary.conclusion, *(each.text for each in summary.breaches)]),
        )


class ComparisonJob(EvaluationJob):
    kind = noun = "comparison"
    screen, pages = "run", _PAGES

    def check_code(self, view: RunView, experiment: Experiment) -> None:
        Repository.of_run(view.state)

    def _watch(self, journal: Journal) -> AbstractAsyncContextManager[Callable[[AppOf], AppOf]]:
        return nullcontext(lambda app_of: app_of)  # a commit cannot change

    async def _finish(self, run: Scoring, evaluations: list[Evaluation]) -> Evaluation:
        cases = run.journal.view.cases().values()
        await retry_unscored(run, evaluations, cases, "trying errors again")
        return evaluations[-1]


async def _evaluate_each(run: Scoring, driver: Driver) -> list[Evaluation]:
    state, cases = run.state, run.journal.view.cases().values()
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
        errors: OnErrors = "stop" if version.number == 0 else "keep"
        try:
            await evaluate(run, version, cases, passes, phase=f"scoring {name}", on_errors=errors)
        except AppUnusable as error:
            raise AppUnusable(f"{name}: {error.message}") from error
        driver.step_done()
    return evaluations


@dataclass(frozen=True)
class EvaluationPlan:
    experiment: Experiment
    repo: Repository | None  # only for commits
    versions: list[Version]
    cases: list[Case]
    opened: list[Case]  # the held-out cases among them
    passes: int
    notices: list[Noticed]
    out_of: int  # all the cases
    val_only: bool = False
    failed_only: bool = False
    fingerprints: dict[str, str] = field(default_factory=dict)
    previous: VersionResults | None = None

    @property
    def job(self) -> EvaluationJob:
        return (ComparisonJob if self.repo else EvaluationJob)(self.experiment)

    @property
    def settings(self) -> list[Experiment]:
        """Of each version's app."""
        return [settings_of(self.experiment, self.versions, each) for each in self.versions]


class NothingFailed(InputError):
    pass


def plan_evaluation(
    experiment: Experiment,
    variants: Sequence[str] = (),
    *,
    passes: int = 1,
    val_only: bool = False,
    failed: bool = False,
) -> EvaluationPlan:
    """Writes nothing. Raises `InputError`."""
    known = [_DEFAULT, *experiment.config.variants]
    for name in variants:
        if name not in (*known, "all"):
            raise InputError(f'There is no variant "{name}". The config has: {", ".join(known)}.')
    # The default comes first, since each of the others is compared with it.
    names = known if "all" in variants else dict.fromkeys([_DEFAULT, *variants])
    versions = [Version(number=number, sha="", name=name) for number, name in enumerate(names)]
    plan = _plan(experiment, None, versions, passes, val_only)
    ids = [case.id for case in plan.cases]
    previous, why_not = last_evaluation(experiment.path, plan.fingerprints, ids)
    if previous:
        return _only_failures(plan, previous) if failed else replace(plan, previous=previous)
    if failed:
        raise InputError(
            f"No evaluation has scored these cases in this way yet, so none is known to fail. "
            f"{why_not}".strip()
        )
    notices = [Noticed(key=NO_PREVIOUS, level="info", message=why_not)] if why_not else []
    return replace(plan, notices=[*plan.notices, *notices])


def _only_failures(plan: EvaluationPlan, previous: VersionResults) -> EvaluationPlan:
    failing = set(previous.not_passing)
    cases, opened = ([c for c in each if c.id in failing] for each in (plan.cases, plan.opened))
    if not cases:
        last = previous.view.state.created.id
        raise NothingFailed(f"No case failed in evaluation {last}, so there is none to score.")
    return replace(plan, cases=cases, opened=opened, previous=previous, failed_only=True)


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
            kind=plan.job.kind,
            mode="evaluate",
            repo_root=str(home_of(experiment.folder).parent),
            val_count=len(plan.cases),
            passes=plan.passes,
            part="failed" if plan.failed_only else "val" if len(plan.cases) < plan.out_of else "",
            out_of=plan.out_of,
            spares_held_out=plan.val_only,
            fingerprints=plan.fingerprints,
        )
        if plan.repo is None:
            (files := AppFiles(folder, experiment)).record(outputs)
            created = record_source(folder, experiment, files, created)
        added = [VersionAdded(version=version) for version in plan.versions]
        earlier = _previous_events(plan, folder, created)
        begin_log(folder, created, chain(plan.notices, masked, added, earlier))
    except BaseException:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    if plan.opened:
        record_opening(folder, plan.opened)
    return folder


def _previous_events(
    plan: EvaluationPlan, folder: RunFolder, created: RunCreated
) -> Iterator[Event]:
    """Copies, so that the folder holds the evidence for the change whatever is deleted."""
    if plan.previous is None:
        return
    view, passes = plan.previous.view, plan.previous.passes
    old, metrics = view.state.created, same_metrics(view.state.created, created)
    yield PreviousFound(run_id=old.id, time=old.time, passes=len(passes), metrics=metrics)
    if (diff := app_diff(view.own_folder, folder, plan.experiment.folder)) is not None:
        yield AppChanged(diff=diff)
    for output, score in copied(view, passes, [c.id for c in plan.cases], PREVIOUS, metrics):
        yield PreviousResult(output=output, score=score)
    if len(plan.cases) == old.val_count:
        yield from copied_untied(passes, PREVIOUS)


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
    check_export(experiment.config.export, experiment.env)
    for version in versions:
        _check_version(experiment, versions, version)
    cases, test = _cases_to_score(corpus.cases, experiment, val_only)
    notices = [*setup_notices(experiment, cases), *corpus.notices]
    warnings = check_gate_settings(config, cases, corpus.cases, compares_two=repo is not None)
    notices += (Noticed(key=f"gate-{n}", message=text) for n, text in enumerate(warnings))
    return EvaluationPlan(
        experiment,
        repo,
        versions,
        cases,
        test,
        passes,
        notices,
        out_of=len(corpus.cases),
        val_only=val_only,
        # Of two commits, a custom scorer is not the working folder's.
        fingerprints={} if repo else fingerprints_of(experiment, corpus.cases),
    )


def _cases_to_score(
    cases: list[Case], experiment: Experiment, val_only: bool
) -> tuple[list[Case], list[Case]]:
    """The cases to score, in their file's order, and the held-out cases among them."""
    config, shown = experiment.config, shown_before(experiment, cases)
    try:
        val, test = split_cases(cases, config.data.test_fraction, config.seed, shown)
    except InputError:
        if val_only:
            raise
        return with_groups(cases), []  # too few to split, and still enough to score
    opened = [] if val_only else test
    # The split puts copies of one input in a group, so that they count as one.
    grouped = {case.id: case for case in (*val, *opened)}
    return [grouped[case.id] for case in cases if case.id in grouped], opened


def _check_version(experiment: Experiment, versions: Sequence[Version], version: Version) -> None:
    try:
        own = settings_of(experiment, versions, version)
        (check_edits_reach_app if version.sha else check_app)(own)
        check_models(own.config, own.env, ["app"] if own.config.app.prompt else [])
    except InputError as error:
        if version.name == _DEFAULT and not version.sha:
            raise
        place = f"At {version.name}" if version.sha else f"[variants.{version.name}]"
        raise InputError(f"{place}: {error.message}") from error


def settings_of(
    experiment: Experiment, versions: Sequence[Version], version: Version
) -> Experiment:
    if version.sha:
        return _at_commit(experiment, version.sha, [each.sha for each in versions])
    return experiment if version.name == _DEFAULT else _with_variant(experiment, version.name)


def _at_commit(experiment: Experiment, sha: str, compared: Sequence[str]) -> Experiment:
    """A commit's own app settings. Where two agree, uncommitted edits to them hold for both."""
    git, path = Git(experiment.folder), experiment.path

    def config_at(commit: str) -> str | None:
        # `git show` would give the text of a symbolic link, not that of the file behind it.
        asked = os.fsencode(f"{commit}:./{path.name}\n")
        found = git.run("cat-file", "--batch=%(objecttype)", "--follow-symlinks", stdin=asked)
        kind, _, data = found.partition(b"\n")
        data = data[:-1]  # git ends it with a newline of its own
        return data.decode(encoding_of(data, path)) if kind == b"blob" else None

    own, head, today = config_at(sha), config_at("HEAD"), read_config_text(path)
    if own is None:
        return experiment
    first, second = (_app_settings(config_at(each) or today, path) for each in compared)
    is_edited = head is None or _app_settings(head, path) != _app_settings(today, path)
    if is_edited and first == second:
        return experiment
    return _with_app(experiment, *_app_settings(own, path))


def _app_settings(text: str, path: Path) -> tuple[AppConfig, ModelConfig | None]:
    """Of a config at some commit, whose other tables need not be valid today."""
    table = parse_toml(text, path)
    with located_problems(text, path):
        config = Config.model_validate({"app": table.get("app", {}), "model": table.get("model")})
    return config.app, config.model if config.app.prompt else None


def _with_variant(experiment: Experiment, name: str) -> Experiment:
    config, variant = experiment.config, experiment.config.variants[name]
    app, model = config.app, config.model
    if app.prompt is None and (variant.model or variant.prompt):
        raise InputError(
            f"`{'model' if variant.model else 'prompt'}` has no effect, as [app] is no `prompt`. "
            "Tell the app with a variable under `env`."
        )
    if variant.prompt:
        app = app.model_copy(update={"prompt": variant.prompt})
    if variant.model and model:
        own = model.for_role("app").model_dump(exclude_unset=True)
        model = ModelConfig.model_validate(own | {"app": variant.model})
    if unused := _unused_variables(variant.env, app, model):
        raise InputError(
            f"`env` sets {listed(unused)}, which would never reach the app. "
            + (_HOW_TO_VARY_A_PROMPT if app.prompt else _HOW_TO_VARY_A_SERVER)
        )
    changed = _with_app(experiment, app, model)
    return replace(changed, env=changed.env | variant.env)


def _unused_variables(names: Iterable[str], app: AppConfig, model: ModelConfig | None) -> list[str]:
    """Where no program is started, a variable counts only if a request is made from it."""
    if app.setup or app.serve or not (app.url or app.prompt):
        return []
    settings = model.for_role("app") if model and app.prompt else None
    if settings is None:
        return [name for name in names if name not in (app.api_key_env, *app.headers_env.values())]
    used = (settings.api_key_env, *settings.headers_env.values())
    of_provider = _CLOUD_VARIABLES.get(settings.provider, f"{settings.provider.upper()}_")
    unused = [name for name in names if name not in used and not name.startswith(of_provider)]
    return [] if settings.api_key_command else unused


def _with_app(experiment: Experiment, app: AppConfig, model: ModelConfig | None) -> Experiment:
    """For running the app alone: the judge stays that of the experiment as it was."""
    config = experiment.config.model_copy(update={"app": app, "model": model})
    return replace(experiment, config=config, env=read_environment(config, experiment.folder))
