"""The trend of a census of logs: its own periods, after those that it took over."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.buckets import UNGROUPED, Bucket, Census, Description, survivors
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.tally import ErrorRates, Outcome, Tally
from llmobs_tui.engine.core.trend import (
    Change,
    Kind,
    Period,
    Share,
    as_they_came,
    changes_in,
    periods_of,
)
from llmobs_tui.engine.core.values import counted, listed
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.review.agreement import Confusion
from llmobs_tui.engine.review.judge import EVALUATION, digest_of
from llmobs_tui.engine.review.labels import OutputLabels, conversation_of
from llmobs_tui.engine.store.census import Applied, PeriodsCut
from llmobs_tui.engine.store.events import RunCreated
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.outcomes import read_outcomes
from llmobs_tui.engine.store.view import RunView

_JUDGE = "judge"
_LABELS_TO_DOUBT_SCORES = 20


def judge_of(created: RunCreated) -> str:
    """Names its rubric, model and prompt. Empty where no judge scores."""
    if not created.judged:
        return ""
    rubric = created.config["rubric"]["text"]
    return f"{_JUDGE} {digest_of([rubric, created.models.get('judge'), created.judge_prompt])}"


def own_periods(view: RunView) -> Iterator[tuple[Tally, list[Outcome]]]:
    """The outcomes lack what only a later census needs: their identities and reasons."""
    state, census = view.state, view.census()
    if census is None:
        return
    created, cut = state.created, state.periods
    if cut is None:
        name = "" if state.settings.follows_review else created.name
        cut = PeriodsCut(periods={name: [*view.cases()]})
    scores = state.evaluations[EVALUATION].passes[0].scores()
    passes = {case: not state.objective.fails(score) for case, score in scores.items()}
    scored_by = f"scores {created.maximize} {created.pass_at} {state.settings.score_column}"
    if not scores:
        scored_by = "labels"
    if created.judged:
        scored_by = f"{judge_of(created)} {digest_of(state.settings.domain_notes)}"
    source = Tally(
        period="",
        by=cut.by,
        census=created.id,
        path=str(view.path),
        time=created.time,
        scored_by=scored_by,
        errors=cut.errors or _errors_of_scores(created, census, passes),
    )
    pools = _pools(view, census, passes)
    keys = {case: bucket.key for bucket in census.buckets for case in bucket.members}

    def outcome(case: str, period: str) -> Outcome:
        by: Literal["score", "label", "drawn", ""] = "score" if case in passes else ""
        fails = not passes[case] if case in passes else None
        if label := census.labels.get(case):
            is_drawn = label.random and not by and case in pools
            fails, by = label.label == "fail", "drawn" if is_drawn else "label"
        described = census.descriptions.get(case)
        return Outcome(
            id=case,
            time=cut.times.get(case, 0),
            batch=cut.batches.get(case, f"{created.id} {period}"),
            fails=fails,
            by=by,
            pool=pools.get(case),
            bucket=keys.get(case, UNGROUPED) if described else None,
            description=described,
        )

    for name, ids in cut.periods.items():
        by_time: dict[str, list[Outcome]] = defaultdict(list)
        for case in ids:
            by_time[cut.first_had.get(case, created.time)].append(outcome(case, name))
        for time, outcomes in sorted(by_time.items()):
            tally = source.replace(period=name, time=time)
            yield tally.of(outcomes, (bucket.key for bucket in census.buckets)), outcomes


def _pools(view: RunView, census: Census, passes: Mapping[str, bool]) -> dict[str, int]:
    """By id, which random labels can speak for it."""
    unscored = [each for case, each in census.labels.items() if case not in passes]
    is_all_known = len(passes) + len(unscored) == view.state.created.val_count
    if is_all_known or not any(each.random for each in unscored):
        return {}
    file = OutputLabels(view).file
    strata = file.sample(passes).strata if isinstance(file, LogLabels) else []
    return {case: number for number, each in enumerate(strata) for case in each.ids}


def _errors_of_scores(
    created: RunCreated, census: Census, passes: Mapping[str, bool]
) -> ErrorRates | None:
    """The logs' own scores are taken to be right, until random labels show that they are not."""
    truth = {case: each.label == "pass" for case, each in census.labels.items() if each.random}
    table = Confusion.of(truth, passes)
    if table.n < _LABELS_TO_DOUBT_SCORES or not table.disagreements:
        return None
    return table.error_rates(created, created.name)


def own_splits(view: RunView) -> dict[str, str]:
    """By its key, the bucket that each was split off from."""
    edits = view.state.censuses[-1].edits_in_force(view.inbox.read().edits)
    return {each.new_key: each.bucket or "" for each in edits if each.action == "split"}


class Trend:
    """A snapshot. Make another when the log or the inbox has changed."""

    def __init__(self, view: RunView) -> None:
        self.view, state = view, view.state
        census, carried = view.census(), state.carried
        buckets = census.buckets if census else state.created.buckets
        self.buckets: dict[str, Bucket] = {each.key: each for each in buckets}
        self._into = survivors(buckets)
        self._known = [self._into.get(key, key) for key in (carried.known if carried else ())]
        own = [*own_periods(view)]
        self._own = {(tally.period, tally.time): outcomes for tally, outcomes in own}
        self._views = {state.created.id: view}
        self._shares: dict[tuple[str, str], Share] = {}
        self._read: dict[str, list[Outcome]] = {}
        tallies = [*(carried.tallies if carried else ()), *(tally for tally, _ in own)]
        self.periods = periods_of(tallies, self._into)
        added = as_they_came([each for each in tallies if each.period or each.by], self._into)
        is_new = len(added) > 1 and added[-1].tallies[0].time == state.created.time
        is_last = is_new and self.periods and added[-1].tallies == self.periods[-1].tallies
        self._added = added if is_new and not is_last else []
        self.is_finished = bool(state.censuses) and state.censuses[-1].is_finished

    @cached_property
    def keys(self) -> list[str]:
        """Of the buckets that ever had a failure: the changed ones first, and then the largest."""
        last = self.periods[-1] if self.periods else None
        seen = {key for each in self.periods for key, sums in each.buckets.items() if sums.count}
        order = {key: kind == "shrank" for key, kind in self.changed.items()}
        return sorted(
            seen, key=lambda key: (order.get(key, 2), -last.sums(key).weight if last else 0, key)
        )

    @cached_property
    def changes(self) -> list[Change]:
        return [] if self.went_back else self._changes_in(self.periods)

    @property
    def went_back(self) -> bool:
        """Whether all that is new is of earlier periods, as after a release is rolled back."""
        news = [each for period in self._added[-1:] for each in period.tallies if each.period]
        return bool(news) and not any(each in news for each in self.periods[-1].tallies)

    @cached_property
    def changes_since(self) -> list[Change]:
        """For the worse, in all that this census adds, which need not be the last period.

        It may be several, or a part of one, or a release that was gone back to.
        """
        worse = (each for each in self._changes_in(self._added) if each.kind != "shrank")
        said = {each.key for each in self.changes if each.kind != "shrank"}
        return [each for each in worse if each.key not in said]

    @cached_property
    def changed(self) -> dict[str, Kind]:
        """Both, by key. A bucket that shrank last, and yet grew since, counts as worse."""
        return dict([*self.changes, *self.changes_since])

    def _changes_in(self, periods: Sequence[Period]) -> list[Change]:
        if not (self.is_finished and periods):
            return []
        carried = self.view.state.carried
        earlier = carried.split_from if carried else {}
        splits = {k: v for k, v in earlier.items() if not all(p.knows(k) for p in periods[-2:])}
        splits |= own_splits(self.view)
        sources = {key: self._into.get(each, each) for key, each in splits.items()}
        found = changes_in(periods, self._known, sources)
        return sorted(found, key=lambda each: each.kind == "shrank")

    @property
    def is_worse(self) -> bool:
        return any(kind != "shrank" for kind in self.changed.values())

    @property
    def before(self) -> Period | None:
        """The one that the last is compared with."""
        return next((each for each in reversed(self.periods[:-1]) if not each.gap), None)

    @property
    def gap(self) -> str:
        """Why nothing can be said of the last period. Empty where something can."""
        if not (self.is_finished and self.periods):
            return "The census is not finished."
        unclear = (each for each in (self.periods[-1], *self._added[-1:]) if each.gap)
        return next((f"Nothing can be said of {each.name}, as {each.gap}." for each in unclear), "")

    def tag(self, key: str) -> str:
        return self.buckets[key].tag if key in self.buckets else key

    def share(self, period: Period, key: str) -> Share:
        """Unknown before a person split the bucket off, when its failures were another's."""
        if (period.name, key) not in self._shares:
            is_later = key in self.buckets and self.buckets[key].is_split_off
            is_unknown = is_later and not period.knows(key)
            self._shares[period.name, key] = (
                Share(0, None, None) if is_unknown else period.share(key)
            )
        return self._shares[period.name, key]

    def conversation(self, tally: Tally, case: str) -> Conversation:
        """From the census that has it. Raises `InputError` where that is no longer at hand."""
        if tally.census not in self._views:
            near = self.view.path.with_name(Path(tally.path).name)
            folders = (RunFolder(each) for each in (near, Path(tally.path)))
            views = (RunView.load(each) for each in folders if each.events.is_file())
            if view := next((v for v in views if v.state.created.id == tally.census), None):
                self._views[tally.census] = view
        if (view := self._views.get(tally.census)) is None or case not in view.cases():
            raise InputError(f"The conversation is in census {tally.census}, which is not here.")
        return conversation_of(view, view.state.evaluations[EVALUATION].passes[0], case)

    def members(self, period: Period, key: str) -> list[tuple[Tally, Description]]:
        """Raises `InputError` where an earlier period's file cannot be read."""
        return [
            (tally, each.description)
            for tally in period.tallies
            if any(self._into.get(k, k) == key and s.count for k, s in tally.buckets.items())
            for each in self._outcomes(tally)
            if each.description and self._into.get(each.bucket, each.bucket) == key
        ]

    def _outcomes(self, tally: Tally) -> Sequence[Outcome]:
        if not tally.file:
            return self._own[tally.period, tally.time]
        if tally.file not in self._read:
            self._read[tally.file] = read_outcomes(self.view.path, tally)
        return self._read[tally.file]

    @cached_property
    def applied(self) -> dict[str, list[Applied]]:
        """By the first period that may show each change. Without times, a census's own counts."""
        found: dict[str, list[Applied]] = defaultdict(list)
        cut = self.view.state.periods
        for change in cut.applied if cut else ():
            time = clock.epoch_ms(change.time) / 1000
            for place, period in enumerate(self.periods):
                spans = [
                    each.times or (clock.epoch_ms(each.time) / 1000,) for each in period.tallies
                ]
                if max(map(max, spans)) >= time:
                    if place or min(map(min, spans)) < time:
                        found[period.name].append(change)
                    break
        return dict(found)

    def caveats(self) -> Iterator[str]:
        """What the last period's numbers rest on, and what limits them."""
        if not self.periods:
            return
        last, before = self.periods[-1], self.before
        errors, scored_by = last.tallies[-1].errors, last.tallies[-1].scored_by
        whose = "The judge" if scored_by.startswith(_JUDGE) else "The logs' scoring"
        if errors and errors.can_correct:
            yield (
                f"{whose} was {errors}. The shares allow for those errors, as if they were spread "
                "over the buckets: one that gathers its false failures is too high."
            )
            if whose == "The judge" and errors.notes != self.view.state.settings.domain_notes:
                yield "It had other domain notes then, which may have changed how it errs."
        elif errors:
            yield f"{whose} was {errors}. That does not show it beats chance, so no share is sure."
        elif scored_by.startswith(_JUDGE):
            yield (
                "The judge is unchecked, so the intervals leave out its errors. Check it with "
                "`llmobs-tui judge`, and the next census allows for them."
            )
        if before and before.scored_by != last.scored_by:
            yield (
                f"{before.name} was scored in another way, or with other notes. So a share counts "
                "as changed only where the two intervals are apart, and that may be the cause."
            )
        named = {key for each in self.periods[:-1] for key, s in each.buckets.items() if s.count}
        named |= {UNGROUPED, *self._known, *self.changed}
        first = [self.buckets[key] for key in self.keys if key not in named and key in self.buckets]
        if before and not self.gap and (tags := [b.tag for b in first if not b.is_split_off]):
            yield f"First seen in {last.name}, but earlier samples may have missed: {listed(tags)}."
        if before and 4 * last.conversations < before.conversations:
            yield f"{last.name} has few conversations so far, so only a large change could show."
        if last.unknown:
            yield (
                f"{counted(last.unknown, 'conversation')} of {last.name} have no score, and no "
                "random label stands for them. The intervals allow for that."
            )
        if gaps := [each.name for each in self.periods[:-1] if each.gap]:
            yield f"Too little is known of {listed(gaps)} to compare with."
