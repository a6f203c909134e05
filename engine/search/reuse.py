"""Taking over an earlier run's baseline, as far as nothing that it depends on has changed."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.apps.baseline import BaselinePlan, untracked_files
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.config.models import Role
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import active_note_texts
from llmobs_tui.engine.core.results import JUDGE_PROMPT_VERSION, SCORERS_VERSION
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.store.evaluation import Evaluation
from llmobs_tui.engine.store.events import CaseDescribed, CensusOpened, RunCreated
from llmobs_tui.engine.store.folder import RunFolder, list_runs
from llmobs_tui.engine.store.settings import MODEL_IDENTITY, digest_of
from llmobs_tui.engine.store.view import RunView


def fingerprints(
    experiment: Experiment, tree: str, folder: RunFolder, baseline: BaselinePlan
) -> dict[str, str]:
    """Each one includes the one before. Notes can change in mid-run, so they are compared apart."""
    config = experiment.config

    def model(role: Role) -> Json:
        if config.model is None or role not in config.model_roles:
            return None
        return config.model.for_role(role).model_dump(include=MODEL_IDENTITY | {"base_url"})

    outside_git = [experiment.folder / name for name in (*config.app.link, config.env_file) if name]
    untracked = untracked_files(baseline.repo, baseline.scope, folder.path.name)
    outputs = _digest(
        tree,
        str(experiment.folder),
        digest_of(folder.data("val")),
        config.app.model_dump(exclude={"cost_usd"}),
        model("app"),
        config.conversation.model_dump() if config.conversation else None,
        model("simulator"),
        sorted(baseline.scope.hidden.files.intersection(baseline.modes)),
        # An empty file is most often where this very command's output is being sent.
        {name: digest_of(file) for name, file in untracked.items() if file.stat().st_size},
        [stamp for path in outside_git for stamp in _stamps(path)],
    )
    metrics = [metric.model_dump() for metric in (config.scorer, *config.metrics)]
    scoring = [config.evaluators, config.direction, SCORERS_VERSION, JUDGE_PROMPT_VERSION]
    scores = _digest(outputs, metrics, scoring, model("judge"))
    return {
        "outputs": outputs,
        "scores": scores,
        "descriptions": _digest(scores, model("describer")),
    }


def reusable_runs(created: RunCreated) -> Iterator[RunView]:
    """Earlier runs whose baseline outputs would be this one's, newest first. Not yet refreshed."""
    for folder in list_runs(Path(created.repo_root or ".")):
        try:
            view = RunView.attach(folder)
        except InputError:
            continue
        other = view.state.created
        if (
            other.id != created.id
            and other.time <= created.time
            and _agree(other, created, "outputs")
        ):
            yield view


@dataclass(frozen=True)
class Earlier:
    run: Context
    view: RunView

    @classmethod
    def find(cls, run: Context) -> "Earlier | None":
        if not run.config.reuse:
            return None
        for view in reusable_runs(run.state.created):
            view.refresh()
            if view.state.rows:
                return cls(run, view)
        run.journal.notice(
            "reuse", "Nothing was reused: no earlier run has this code, cases and app.", "info"
        )
        return None

    def copy_results(self, into: Evaluation) -> None:
        journal, with_scores = self.run.journal, self._can_reuse("scores")
        old, new = self.view.state.passes_of(self.view.state.rows[0])[0], into.passes[0]
        for case in journal.view.cases():
            if new.is_finished(case) or case in old.app_errors:
                continue
            attempt, revision = self.view.attempt(old, case), into.opened.scoring_revision
            if attempt.output and new.output_at(case) is None:
                journal.record(attempt.output.replace(evaluation=into.number))
            if with_scores and attempt.score and attempt.score.score is not None:
                score = attempt.score.replace(evaluation=into.number, scoring_revision=revision)
                journal.record(score)
        what = "outputs and scores" if with_scores else "outputs, scored afresh,"
        message = f"The baseline's {what} are reused from run {self.view.state.created.id}."
        journal.notice("reuse", message, "info")

    def copy_census(self, into: Evaluation) -> None:
        journal, old_state, state = self.run.journal, self.view.state, self.run.state
        if not (old_state.censuses and self._can_reuse("descriptions")):
            return
        old, old_notes = old_state.censuses[0], self.view.inbox.read().notes
        if old.opened.scoring_revision != old_state.rows[0].scoring_revision:
            return
        if not state.censuses:
            scores = into.passes[0].scores()
            scored = (case for case in journal.view.cases() if case in scores)
            journal.record(
                CensusOpened(
                    iteration=0,
                    evaluation=into.number,
                    rep=0,
                    scoring_revision=into.opened.scoring_revision,
                    failing=[case for case in scored if state.objective.fails(scores[case])],
                )
            )
        notes, seen = journal.notes_for("describer")
        copied = state.censuses[0].descriptions
        for case, description in old.descriptions.items():
            same_notes = active_note_texts(old_notes[: description.notes_seen]) == notes
            if same_notes and case not in copied and not description.is_labelled:
                renumbered = description.replace(notes_seen=seen)
                journal.record(CaseDescribed(description=renumbered))
        if copied:
            message = f"{len(copied):,} descriptions are reused from run {old_state.created.id}."
            journal.notice("reuse-descriptions", message, "info")

    def _can_reuse(self, part: str) -> bool:
        old, new = self.view.state, self.run.state
        notes = old.scoring_revisions[old.rows[0].scoring_revision].notes
        return notes == new.scoring_revision.notes and _agree(old.created, new.created, part)


def _agree(one: RunCreated, other: RunCreated, part: str) -> bool:
    return one.fingerprints.get(part) == other.fingerprints[part]


def _digest(*parts: Json) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _stamps(path: Path) -> list[tuple[str, int, int]]:
    """Sizes and times stand in for content: an index may be huge, and env_file holds keys."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    stats = ((str(file), file.stat()) for file in files if file.is_file())
    return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
