"""Taking the census of a version, and serving people's requests to extend or redo it."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from llmobs_tui.engine.core.buckets import UNGROUPED, Bucket, Description, LabelUsed, apply_edits
from llmobs_tui.engine.core.case import Case, Failure, sample
from llmobs_tui.engine.core.concurrency import for_each
from llmobs_tui.engine.core.config.experiment import CensusConfig
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.notes import Request
from llmobs_tui.engine.core.values import counted, listed
from llmobs_tui.engine.models.chat import ModelError
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.review.describer import (
    Describer,
    ModelDescriber,
    described_before,
    is_stale,
    observation_of,
)
from llmobs_tui.engine.review.labels import OutputLabels, failing_with
from llmobs_tui.engine.review.synthesizer import (
    ModelSynthesizer,
    PartlyGrouped,
    Synthesizer,
    group_same_words,
)
from llmobs_tui.engine.store.census import CensusRound
from llmobs_tui.engine.store.evaluation import Evaluation, Pass
from llmobs_tui.engine.store.events import CaseDescribed, CensusGrouped, CensusOpened
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.state import RunState, pass_of

# How many failures a request describes where `max_described` is 0.
_DEFAULT_BATCH = 20
_MOST_ERRORS_IN_A_ROW = 10
_NO_MODEL = "A census with --model NAME or --provider local groups them."


class CensusTaker:
    """A model that fails here leaves a notice and a partial census, and never ends the run."""

    def __init__(
        self,
        journal: Journal,
        models: Models,
        meter: Meter,
        census: CensusConfig,
        *,
        concurrency: int,
        seed: int,
    ) -> None:
        self._journal = journal
        self._models = models
        self._meter = meter
        self._max_described = census.max_described
        self._concurrency = concurrency
        self._seed = seed
        self._labels = OutputLabels(journal.view)
        self._lock = asyncio.Lock()
        self._taken: CensusOpened | None = None
        # Gives a case the system prompt and the tools that the describer is to see.
        self.with_policy: Callable[[Case], Case] = lambda case: case

    async def take(self, iteration: int, evaluation: Evaluation, rep: int) -> None:
        """Does whatever is still to do for this version. Raises `RunStopped` at the budget."""
        async with self._lock:
            self._open(iteration, evaluation, rep)
            # Cases that a describer failed on are tried again by a resumed run, but not by this.
            if self._round.opened is self._taken and self._round.is_finished:
                return
            described = len(self._round.descriptions)
            if cases := self._undescribed():
                self._journal.enter("describing", described + len(cases), described)
                await self._describe(cases)
            if not self._round.is_finished:
                if self._unsorted():
                    self._journal.enter("grouping")
                await self._group()
            self._taken = self._round.opened
            self._name_the_picked()

    async def count(self, iteration: int, evaluation: Evaluation, rep: int) -> None:
        """Opens the census and describes nothing, which costs no call."""
        async with self._lock:
            self._open(iteration, evaluation, rep)
            self._record(self._round.buckets)

    async def handle(self, request: Request) -> None:
        """Runs beside the loop, so it leaves the phase alone and does not stop at the budget."""
        async with self._lock:
            if not self._journal.state.censuses:
                return
            try:
                await self._serve(request)
            except RunStopped as stop:
                self._journal.notice("census_request", f"The census was not updated. {stop}")
                self._record(self._round.buckets)
            else:
                self._resolve_notice("census_request", "The census was updated as asked.")
                self._name_the_picked()

    @property
    def _round(self) -> CensusRound:
        return self._journal.state.censuses[-1]

    def _observed(self) -> set[str]:
        return {case for case, each in self._round.descriptions.items() if each.is_observation}

    def _name_the_picked(self) -> None:
        census = self._journal.view.census()
        if census and census.picked and len(census.picked) == census.described:
            self._journal.notice(
                "picked",
                "Every inspected failure was picked, and none drawn at random, so the counts do "
                "not rank the buckets. To rank them, describe some of the rest.",
            )
        elif census and census.picked:
            self._journal.notice(
                "picked",
                f"{len(census.picked):,} of the {census.described:,} inspected failures were "
                "picked. In the order and the bars of the buckets, each counts as one failure, "
                "and each that was drawn at random as its share of the rest.",
                "info",
            )
        else:
            self._resolve_notice("picked", "The buckets' counts no longer lean on picked failures.")

    async def _serve(self, request: Request) -> None:
        self._follow_labels()
        if request.action == "regroup":
            await self._regroup()
        elif request.action == "describe_more":
            await self._describe(self._undescribed(more=self._max_described or _DEFAULT_BATCH))
        elif request.action == "describe_again":
            wanted = set(self._round.opened.failing) - self._observed()
            await self._describe([case for case in dict.fromkeys(request.cases) if case in wanted])
        elif not self._journal.state.has_scorecard:  # an evaluation describes only on request
            await self._describe(self._undescribed())
        if not self._round.is_finished or (request.action == "use_labels" and self._unsorted()):
            await self._group()

    def _open(self, iteration: int, evaluation: Evaluation, rep: int) -> None:
        state, revision = self._journal.state, evaluation.opened.scoring_revision
        latest = self._round.opened if state.censuses else None
        if latest and (latest.iteration, latest.scoring_revision) == (iteration, revision):
            self._follow_labels()
            return
        opened = CensusOpened(
            iteration=iteration,
            evaluation=evaluation.number,
            rep=rep,
            scoring_revision=revision,
            failing=[],
        )
        self._follow(opened, evaluation.passes[rep])

    def _follow_labels(self) -> None:
        if evidence := pass_of(self._journal.state, self._round):
            self._follow(self._round.opened.model_copy(update={"amends": True}), evidence)

    def _follow(self, opened: CensusOpened, evidence: Pass) -> None:
        """Brings the census in line with the outputs and the labels. It makes no call."""
        view, state = self._journal.view, self._journal.state
        labels = self._labels.on(evidence)
        if problems := self._labels.file.problems:
            self._journal.notice("labels", f"Not read as labels: {listed(problems, 3)}")
        used = {
            case: LabelUsed(label=each.label, author=each.author, random=each.random)
            for case, each in labels.items()
            if each.label
        }
        stale = [
            case
            for case, description in (self._round.descriptions if state.censuses else {}).items()
            if is_stale(view, description, None if opened.amends else evidence, labels.get(case))
        ]
        if not opened.amends or stale or used != opened.labels:
            self._journal.record(
                opened.replace(
                    # Sorted, since the order of scores is that in which calls happened to end.
                    failing=sorted(failing_with(labels, evidence, state.objective)),
                    labels=used,
                    stale=sorted(stale),
                    edits_seen=len(view.inbox.read().edits) if stale else 0,
                )
            )
        if self._round.opened is not self._taken:
            self._reuse_descriptions(evidence, labels)

    def _reuse_descriptions(self, evidence: Pass, labels: Mapping[str, Label]) -> None:
        """People's observations, and a model's earlier descriptions of the same output."""
        view, census = self._journal.view, self._round

        def record(found: Description | None) -> None:
            if found:
                now = {"score": evidence.score(found.id), "iteration": census.opened.iteration}
                found = found.replace(**now, is_labelled=found.id in labels)
                self._journal.record(CaseDescribed(description=found))

        for case, label in labels.items():
            if case not in census.descriptions:
                record(observation_of(view, evidence, label))
        for case in self._undescribed():
            record(described_before(view, evidence, case))

    def _undescribed(self, more: int | None = None) -> list[str]:
        """Of each sample, so many `more`, or else up to `max_described` that a model wrote."""
        described, observed, due = self._round.descriptions, self._observed(), []
        for failing in sampled_apart(self._journal.state, self._round.opened.failing):
            done = sum(case in described and case not in observed for case in failing)
            rest = (case for case in failing if case not in described)
            due += sample(rest, more or self._max_described - done, self._seed)
        return due

    async def _describe(self, cases: Sequence[str]) -> None:
        missed, causes, in_a_row = set(cases), [], 0

        async def describe(case: str) -> None:
            nonlocal in_a_row
            try:
                await self._describe_one(describer, case)
            except ModelError as error:
                in_a_row += 1
                if error.fails_every_call or in_a_row >= _MOST_ERRORS_IN_A_ROW:
                    raise
                causes.append(error.message)
            else:
                in_a_row = 0
                missed.remove(case)

        if not cases:
            return
        try:
            describer = self._describer()
            await for_each(cases, describe, min(self._concurrency, len(cases)))
        except (ModelError, InputError) as error:
            causes.append(error.message)
        if missed:
            how_many = f"{len(missed):,} of {counted(len(cases), 'failure')}"
            self._journal.notice("describer", f"{how_many} could not be described. {causes[-1]}")
        else:
            self._resolve_notice("describer", "The describer failed earlier, and works again.")

    async def _describe_one(self, describer: Describer, case: str) -> None:
        if (evidence := pass_of(self._journal.state, self._round)) is None:
            raise InputError("This census has no stored outputs to describe.")
        view = self._journal.view
        shown = self.with_policy(view.cases()[case])
        failure = view.failure(evidence, case).replace(system=shown.system, tools=shown.tools)
        notes, notes_seen = self._journal.notes_for("describer")
        label = self._labels.label_of(evidence, case) if case in self._round.opened.labels else None
        if label:
            failure = failure.replace(
                justification=_reason_by_label(failure, label, self._journal.state)
            )
        # A log's own error is not among its messages, and may explain the failure.
        error = (view.cases()[case].metadata or {}).get("error")
        if error and view.state.is_census:
            why = f"{failure.justification} It ended in an error: {error}"
            failure = failure.replace(justification=why.strip())
        description = (await describer.describe(failure, notes)).replace(
            score=failure.score,
            iteration=self._round.opened.iteration,
            notes_seen=notes_seen,
            is_labelled=case in self._round.opened.labels,
        )
        self._journal.record(CaseDescribed(description=description))

    def _named_buckets(self) -> list[Bucket]:
        """The ungrouped bucket is left out, so that its members get another chance."""
        return [bucket for bucket in self._round.buckets if bucket.key != UNGROUPED]

    def _unsorted(self) -> set[str]:
        placed = {case for bucket in self._named_buckets() for case in bucket.members}
        return self._round.descriptions.keys() - placed

    def _edited_buckets(self, unsorted: Collection[str]) -> list[Bucket]:
        """With their names, definitions, merges and splits, for new failures to be sorted by."""
        edits = self._round.edits_in_force(self._journal.view.inbox.read().edits)
        return [
            bucket.replace(members=[m for m in bucket.members if m not in unsorted])
            for bucket in apply_edits(self._round.buckets, edits)
            if bucket.key != UNGROUPED
        ]

    async def _group(self) -> None:
        buckets, author, cause = self._named_buckets(), None, "The synthesizer left them out."
        if unsorted := self._unsorted():
            shown = self._edited_buckets(unsorted)
            try:
                grouped, author = await self._synthesize(shown, unsorted)
                buckets = _without_edits(buckets, shown, grouped)
            except PartlyGrouped as error:
                cause = error.message
                if error.buckets != shown:
                    buckets = _without_edits(buckets, shown, error.buckets)
                    author = self._synthesizer().author
            except ModelError as error:
                cause = error.message
            except InputError as error:
                texts = {c: self._round.descriptions[c].text for c in sorted(self._observed())}
                if (grouped := group_same_words(texts, unsorted, shown)) != shown:
                    buckets, author = _without_edits(buckets, shown, grouped), "code:same-words"
                state = self._journal.state
                has_no_model = state.is_census and not state.created.models
                cause = _NO_MODEL if has_no_model else error.message
        self._record(buckets, author)
        self._report_ungrouped(cause)

    async def _regroup(self) -> None:
        """All or nothing, since a person's edits are discarded with the old buckets."""
        if not self._round.descriptions:
            return
        if (carried := self._journal.state.carried) and carried.tallies:
            raise InputError(
                "the earlier periods need these buckets. Leave out --from for new ones."
            )
        edits = len(self._journal.view.inbox.read().edits)
        try:
            buckets, author = await self._synthesize([], self._round.descriptions)
        except (ModelError, InputError) as error:
            message = f"Grouping again failed, so the buckets stay as they were. {error.message}"
            self._journal.notice("synthesizer", message)
            # This also drops the remembered replies, so the next request asks the model anew.
            self._record(self._round.buckets)
        else:
            self._record(buckets, author, supersedes_edits=edits)
            self._report_ungrouped("The synthesizer left them out.")

    async def _synthesize(
        self, known: list[Bucket], unsorted: Collection[str]
    ) -> tuple[list[Bucket], str]:
        synthesizer, described = self._synthesizer(), self._round.descriptions
        cases = {*unsorted, *(case for bucket in known for case in bucket.members)}
        # In a fixed order, so that a resumed run asks what the killed one asked.
        texts = {case: described[case].text for case in sample(cases, len(cases), self._seed)}
        return await synthesizer.group(texts, known), synthesizer.author

    def _record(
        self, buckets: list[Bucket], author: str | None = None, supersedes_edits: int | None = None
    ) -> None:
        self._journal.record(
            CensusGrouped(
                buckets=_partition(buckets, self._round.descriptions),
                author=author or self._round.grouped_by or "code",
                supersedes_edits=supersedes_edits,
            )
        )

    def _report_ungrouped(self, cause: str) -> None:
        if left := sum(bucket.count for bucket in self._round.buckets if bucket.key == UNGROUPED):
            how_many = f"{left:,} of {counted(len(self._round.descriptions), 'description')}"
            self._journal.notice("synthesizer", f"{how_many} stayed ungrouped. {cause}")
        else:
            self._resolve_notice(
                "synthesizer", "Grouping failed earlier; nothing is ungrouped now."
            )

    def _resolve_notice(self, key: str, message: str) -> None:
        if key in self._journal.state.notices:
            self._journal.notice(key, message, "info")

    def _describer(self) -> Describer:
        created = self._journal.state.created
        if self._models.is_embedded("describer"):
            # It imports NumPy, which comes with the `local` extra.
            from llmobs_tui.engine.review.embedded import EmbeddedDescriber

            name = self._models.name("describer")
            return EmbeddedDescriber(self._meter, name=name, evaluators=created.evaluators)
        return ModelDescriber(self._models.for_role("describer"), created.evaluators, created.goal)

    def _synthesizer(self) -> Synthesizer:
        if self._models.is_embedded("synthesizer"):
            from llmobs_tui.engine.review.embedded import EmbeddedSynthesizer

            return EmbeddedSynthesizer(self._meter, self._observed())
        return ModelSynthesizer(
            self._models.for_role("synthesizer"), self._journal.state.created.goal
        )


def sampled_apart(state: RunState, failing: Iterable[str]) -> list[list[str]]:
    """Each period has a sample of its own, and so has what an earlier census had of it."""
    if (cut := state.periods) is None:
        return [[*failing]]
    period_of = {case: name for name, ids in cut.periods.items() for case in ids}
    parts: dict[object, list[str]] = {}
    for case in failing:
        parts.setdefault((period_of.get(case), cut.batches.get(case)), []).append(case)
    return [*parts.values()]


def _reason_by_label(failure: Failure, label: Label, state: RunState) -> str:
    """For an output that a person failed. A scorer that passed it would mislead the describer."""
    agrees = failure.score is not None and state.objective.fails(failure.score)
    where = "" if label.message is None else f", first at message {label.message}"
    person = f"A person read this and found it wrong{where}."
    return f"{person} {failure.justification}".strip() if agrees else person


def _without_edits(
    own: Sequence[Bucket], shown: Sequence[Bucket], grouped: Sequence[Bucket]
) -> list[Bucket]:
    """The model's `own` buckets, with what it did to those that it was `shown`.

    People's edits stay out of them, so that each can still be undone.
    """
    by_key, before = {each.key: each for each in own}, {each.key for each in shown}
    placed = {case for bucket in shown for case in bucket.members}
    for bucket in grouped:
        added = [case for case in bucket.members if case not in placed]
        taken_in = [key for key in bucket.merged if key in before and key in by_key]
        if not added and not taken_in:
            continue
        kept = by_key.get(bucket.key) or bucket.replace(members=[], merged=[])
        for key in taken_in:
            kept = kept.joined_by(by_key.pop(key)).replace(definition=bucket.definition)
        by_key[bucket.key] = kept.replace(members=kept.members + added)
    return list(by_key.values())


def _partition(buckets: Sequence[Bucket], described: Collection[str]) -> list[Bucket]:
    """Whoever made the buckets, each described case ends in exactly one, and no other id does."""
    unplaced, checked = set(described), []
    for bucket in buckets:
        if bucket.key != UNGROUPED:
            members = unplaced.intersection(bucket.members)
            unplaced -= members
            checked.append(bucket.replace(members=sorted(members)))
    if unplaced:
        definition = "Described, but not sorted into a bucket. These need have nothing in common."
        checked.append(
            Bucket(key=UNGROUPED, tag=UNGROUPED, definition=definition, members=sorted(unplaced))
        )
    return checked
