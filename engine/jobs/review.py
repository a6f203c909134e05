"""Grouping a review's failures by their observations, while the labelling goes on.

The buckets are an ordinary census, which holds only what was labelled and grows with it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.core.buckets import UNGROUPED, Bucket, Census, Saturation, saturation
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import CensusConfig
from llmobs_tui.engine.core.config.loading import CONFIG_NAME
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.score import Objective, Unscored
from llmobs_tui.engine.data.results import Result, ResultsFile
from llmobs_tui.engine.jobs.census import (
    EVALUATION,
    CensusPlan,
    Source,
    check_settings,
    create_census,
    drive_census,
    results_as_events,
)
from llmobs_tui.engine.models.local.files import HubModel, Progress, embedded_models, fetch
from llmobs_tui.engine.review.describer import observation_text
from llmobs_tui.engine.review.review import Review
from llmobs_tui.engine.review.settings import CensusSettings, load_census_settings
from llmobs_tui.engine.store.folder import RunFolder, list_runs
from llmobs_tui.engine.store.journal import Journal, write_cases
from llmobs_tui.engine.store.view import RunView

_EMBEDDED = {"provider": "local"}


@dataclass(frozen=True)
class Grouped:
    view: RunView  # to open as any census
    census: Census
    buckets: list[Bucket]  # largest first, with the members whose label is still as it was grouped
    saturation: Saturation


class Grouping:
    """With the model of the flags or the config, or else the embedded one. It describes nothing."""

    def __init__(
        self,
        review: Review,
        start: Path,
        *,
        config: Path | None = None,
        model_flags: Mapping[str, str] | None = None,
    ) -> None:
        """Reads nothing yet. `start` is the folder that the command was given in."""
        self._review = review
        self._source = Source(review.paths, review.options.labels, follows_review=True)
        self._start = start
        self._config = config or (start / CONFIG_NAME if (start / CONFIG_NAME).is_file() else None)
        self._flags = dict(model_flags or {})

    def stored(self) -> Grouped | None:
        """The buckets as they were last grouped. It makes no call and writes nothing."""
        folder = self._folder()
        return self.grouped(RunView.load(folder)) if folder else None

    def waiting(self, grouped: Grouped | None) -> int:
        """How many failures have an observation that is in no bucket yet."""
        return len(self._observed()) - sum(b.count for b in (grouped.buckets if grouped else ()))

    def model_label(self) -> str:
        model = self._settings()[0].model
        assert model is not None
        role = model.for_role("synthesizer")
        return "the embedded model" if role.provider == "local" else role.label

    def downloads(self) -> list[HubModel]:
        """What `group` would have to fetch first."""
        needed = embedded_models(self._settings()[0].model, ["synthesizer"])
        return [model for model in needed if not model.folder.is_dir()]

    def check(self) -> None:
        """Raises `InputError` for what can be known before a download or a call."""
        if not self._observed():
            raise InputError("There is nothing to group yet. Fail a conversation, and say why.")
        check_settings(self._settings()[0], ["synthesizer"])

    def group(self, progress: Progress = lambda step, done, total: None) -> Grouped:
        """Sorts the new observations into the buckets so far. Blocks, so call it on a thread.

        Raises `ExpectedError`. What a model failed on is among the warnings of the view's state.
        """
        self.check()
        for model in self.downloads():
            fetch(model, progress)
        labels, (settings, flags) = self._labels(), self._settings()
        folder = self._folder() or self._create(settings, flags)
        with Journal.open(folder) as journal:
            _add_cases(journal, labels, self._review.spool.conversation)
            failure = drive_census(journal, None, settings)
        if failure:
            raise failure
        grouped = self.grouped(RunView.load(folder))
        assert grouped is not None
        return grouped

    def grouped(self, view: RunView) -> Grouped | None:
        """The census's buckets, held against the labels as they are now."""
        if (census := view.census()) is None:
            return None
        told = {case: each.text for case, each in census.descriptions.items()}
        labels = [each for each in self._observed() if told.get(each.id) == observation_text(each)]
        ids = {each.id for each in labels}
        buckets = [
            bucket.model_copy(update={"members": members})
            for bucket in census.buckets
            if bucket.key != UNGROUPED and (members := [c for c in bucket.members if c in ids])
        ]
        # A failure that was searched for says nothing of what is left to find.
        drawn = [each.id for each in sorted(labels, key=lambda each: each.time) if each.random]
        buckets.sort(key=lambda bucket: -bucket.count)
        return Grouped(view, census, buckets, saturation(buckets, drawn))

    def _observed(self) -> list[Label]:
        return [
            each for each in self._labels().values() if each.label == "fail" and each.observation
        ]

    def _labels(self) -> dict[str, Label]:
        """A copy, since labels go on being given. Without those whose conversation is unread."""
        standing = self._review.labels.current_labels.copy()
        return {case: label for case, label in standing.items() if case in self._review.spool}

    def _settings(self) -> tuple[CensusSettings, dict[str, str]]:
        flags = self._flags
        settings = load_census_settings(self._config, flags)
        if settings.model is None or not settings.model.for_role("synthesizer").names_a_model:
            flags = flags or _EMBEDDED
            settings = load_census_settings(self._config, flags)
        only_observations = CensusConfig(max_described=0, excerpts=settings.census.excerpts)
        return settings.model_copy(update={"census": only_observations}), flags

    def _folder(self) -> RunFolder | None:
        wanted = self._source.stored()
        for folder in list_runs(self._start, "censuses"):
            try:
                config = RunView.attach(folder).state.config
            except InputError:  # another census's damage is for whoever opens that one
                continue
            if wanted.items() <= config.items():
                return folder
        return None

    def _create(self, settings: CensusSettings, flags: Mapping[str, str]) -> RunFolder:
        empty = ResultsFile(self._source.logs[0], {}, [])
        objective = Objective(maximize=True, pass_at=1.0)
        plan = CensusPlan(self._source, empty, objective, "", settings, self._config, flags)
        return create_census(plan, self._start)


def _add_cases(
    journal: Journal, labels: Mapping[str, Label], conversation_of: Callable[[str], Conversation]
) -> None:
    folder, rows = journal.view.own_folder, journal.state.evaluations[EVALUATION].passes[0]
    new = [conversation_of(case) for case in labels if not rows.is_finished(case)]
    if not new:
        return
    no_score = Unscored("Only its label counts in this census.")
    results = [Result(Case(c.id, c.input, c.expected), c.output, c.trace, no_score) for c in new]
    cases = folder.read_cases("val") | {result.case.id: result.case for result in results}
    write_cases(folder, "val", cases.values())
    for event in results_as_events(results, len(cases)):
        journal.record(event)
