"""A review's buckets: a census that holds only what was labelled, and grows with that."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.core.buckets import UNGROUPED, Bucket, Census, Saturation, saturation
from llmobs_tui.engine.core.case import Unscored
from llmobs_tui.engine.core.config.experiment import CensusConfig
from llmobs_tui.engine.core.config.loading import CONFIG_NAME
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.data.log_labels import saved_in
from llmobs_tui.engine.data.results import ResultsFile
from llmobs_tui.engine.jobs.census import CensusJob, CensusPlan, Source, create_census
from llmobs_tui.engine.jobs.estimates import estimate_grouping
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.models.estimate import Estimate
from llmobs_tui.engine.models.local.files import HubModel, Progress, embedded_models, fetch
from llmobs_tui.engine.review.describer import observation_text
from llmobs_tui.engine.review.judge import (
    EVALUATION,
    output_events,
    score_event,
)
from llmobs_tui.engine.review.review import Review
from llmobs_tui.engine.review.settings import (
    CensusSettings,
    check_settings,
    load_census_settings,
)
from llmobs_tui.engine.store.folder import RunFolder, list_runs
from llmobs_tui.engine.store.journal import Journal, write_cases
from llmobs_tui.engine.store.view import RunView

_EMBEDDED = {"provider": "local"}
_NO_SCORE = Unscored("Only its label counts in this census.")


@dataclass(frozen=True)
class Grouped:
    view: RunView  # to open as any census
    census: Census
    buckets: list[Bucket]  # largest first, with the members whose label is still as it was grouped
    waiting: int  # failures with an observation that are in no bucket yet
    saturation: Saturation


class Grouping:
    """Groups a review's failures by their observations, while the labelling goes on.

    It uses the model of the flags or the config, or else the embedded one, and describes nothing.
    """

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

    def model_label(self) -> str:
        model = self._settings().model
        assert model is not None
        role = model.for_role("synthesizer")
        return "the embedded model" if role.provider == "local" else role.label

    def downloads(self) -> list[HubModel]:
        """What `group` would have to fetch first."""
        needed = embedded_models(self._settings().model, ["synthesizer"])
        return [model for model in needed if not model.folder.is_dir()]

    def check(self) -> None:
        """Raises `InputError` for what can be known before a download or a call."""
        if not self._observed():
            raise InputError("There is nothing to group yet. Fail a conversation, and say why.")
        check_settings(self._settings(), ["synthesizer"])

    def estimate(self) -> Estimate:
        """Of what `group` would spend now."""
        stored = self.stored()
        return estimate_grouping(
            self._settings(), stored.waiting if stored else len(self._observed())
        )

    def group(self, progress: Progress = lambda step, done, total: None) -> Grouped:
        """Sorts the new observations into the buckets so far. Blocks, so call it on a thread.

        Raises `ExpectedError`. What a model failed on is among the warnings of the view's state.
        """
        self.check()
        for model in self.downloads():
            fetch(model, progress)
        settings = self._settings()
        nothing = ResultsFile(self._source.logs[0], {}, [])
        plan = CensusPlan(self._source, nothing, settings, self._review.labels)
        folder = self._folder() or create_census(plan, self._start)
        self._add_cases(folder)
        grouped = self.grouped(drive(folder, CensusJob(settings), census_only=True))
        assert grouped is not None
        return grouped

    def grouped(self, view: RunView) -> Grouped | None:
        """The census's buckets, less the members whose label has changed since."""
        if (census := view.census()) is None:
            return None
        texts = {case: each.text for case, each in census.descriptions.items()}
        observed = self._observed()
        labels = [each for each in observed if texts.get(each.id) == observation_text(each)]
        ids = {each.id for each in labels}
        buckets = [
            bucket.replace(members=members)
            for bucket in census.buckets
            if bucket.key != UNGROUPED and (members := [c for c in bucket.members if c in ids])
        ]
        # A failure that was searched for says nothing of what is left to find.
        drawn = [each.id for each in sorted(labels, key=lambda each: each.time) if each.random]
        buckets.sort(key=lambda bucket: -bucket.count)
        waiting = len(observed) - sum(bucket.count for bucket in buckets)
        return Grouped(view, census, buckets, waiting, saturation(buckets, drawn))

    def _observed(self) -> list[Label]:
        return [each for each in self._labels() if each.label == "fail" and each.observation]

    def _labels(self) -> list[Label]:
        return [*self._review.labels.current_labels.values()]

    def _settings(self) -> CensusSettings:
        settings = load_census_settings(self._config, self._flags)
        if settings.model is None or not settings.model.for_role("synthesizer").names_a_model:
            settings = load_census_settings(self._config, self._flags or _EMBEDDED)
        only_observations = CensusConfig(max_described=0, excerpts=settings.census.excerpts)
        return settings.model_copy(update={"census": only_observations})

    def _folder(self) -> RunFolder | None:
        wanted = self._source.stored()
        for folder in list_runs(self._start, "censuses"):
            try:
                config = RunView.attach(folder).state.config
            except InputError:  # reported when that census is opened
                continue
            if wanted.items() <= config.items():
                return folder
        return None

    def _add_cases(self, folder: RunFolder) -> None:
        with Journal.open(folder) as journal:
            rows, spool = journal.state.evaluations[EVALUATION].passes[0], self._review.spool
            known, before = self._review.labels.known, saved_in(folder.path).conversations
            # An id may be another conversation's by now, or this one may have gone on.
            changed = {e.id for e in before if e.id in known and known[e.id].seen != e.seen}
            ids = {e.id for e in self._labels() if not rows.is_finished(e.id)}
            ids |= {case for case in changed if rows.is_finished(case)}
            new = [spool.conversation(case) for case in sorted(ids)]
            self._review.labels.save(folder.path)
            if not new:
                return
            cases = folder.read_cases("val") | {each.id: each.to_case() for each in new}
            write_cases(folder, "val", cases.values())
            for event in output_events({c.id: (c.output, c.trace) for c in new}, len(cases)):
                journal.record(event)
            for each in new:
                journal.record(score_event(each.id, _NO_SCORE))
