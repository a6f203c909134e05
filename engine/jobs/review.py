"""A review's summary, and grouping its failures while the labelling goes on.

The buckets are an ordinary census, which holds only what was labelled and grows with it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.core.buckets import UNGROUPED, Bucket, Census, Saturation, saturation
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import CensusConfig
from llmobs_tui.engine.core.config.loading import CONFIG_NAME
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.score import Unscored
from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.data.results import ResultsFile
from llmobs_tui.engine.jobs.census import CensusJob, CensusPlan, Source, create_census
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.models.local.files import HubModel, Progress, embedded_models, fetch
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.review.describer import observation_text
from llmobs_tui.engine.review.judge import EVALUATION, output_events, score_event
from llmobs_tui.engine.review.review import Review
from llmobs_tui.engine.review.settings import CensusSettings, check_settings, load_census_settings
from llmobs_tui.engine.store.folder import RunFolder, list_runs
from llmobs_tui.engine.store.journal import Journal, write_cases
from llmobs_tui.engine.store.view import RunView

_EMBEDDED = {"provider": "local"}
_NO_SCORE = Unscored("Only its label counts in this census.")


def review_summary(review: Review) -> doc.Document:
    tally, disputed, path = review.tally(), len(review.disputed()), review.labels.path
    lines = [] if review.order is None else [tally.progress, tally.rate_sentence]
    if lines and disputed:
        lines.append(f"Authors differ on {counted(disputed, 'conversation')}.")
    if path.exists():
        lines.append(f"The labels are in {path}")
    return doc.Document([doc.Paragraph(line) for line in lines])


def review_json(review: Review) -> dict[str, Json]:
    return review.tally().to_json() | {
        "disputed": review.disputed(),
        "skipped": [skip.to_row() for skip in review.logs.skipped],
        "label_problems": review.labels.problems,
        "labels_file": str(review.labels.path),
    }


@dataclass(frozen=True)
class Grouped:
    view: RunView  # to open as any census
    census: Census
    buckets: list[Bucket]  # largest first, with the members whose label is still as it was grouped
    waiting: int  # failures with an observation that are in no bucket yet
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

    def group(self, progress: Progress = lambda step, done, total: None) -> Grouped:
        """Sorts the new observations into the buckets so far. Blocks, so call it on a thread.

        Raises `ExpectedError`. What a model failed on is among the warnings of the view's state.
        """
        self.check()
        for model in self.downloads():
            fetch(model, progress)
        settings = self._settings()
        plan = CensusPlan(self._source, ResultsFile(self._source.logs[0], {}, []), settings)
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
        """A copy, since labels go on being given. Without those whose conversation is unread."""
        labels = self._review.labels.current_labels.copy()
        return [label for case, label in labels.items() if case in self._review.spool]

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
            new = [spool.conversation(e.id) for e in self._labels() if not rows.is_finished(e.id)]
            if not new:
                return
            cases = folder.read_cases("val") | {c.id: Case(c.id, c.input, c.expected) for c in new}
            write_cases(folder, "val", cases.values())
            for event in output_events({c.id: (c.output, c.trace) for c in new}, len(cases)):
                journal.record(event)
            for each in new:
                journal.record(score_event(each.id, _NO_SCORE))
