"""What a census takes over from an earlier census or run: `census --from`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.buckets import UNGROUPED, Bucket, Description, carried_over, survivors
from llmobs_tui.engine.core.case import Case, Score
from llmobs_tui.engine.core.config.rubrics import Rubric, read_rubric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import how_much_was_seen
from llmobs_tui.engine.core.notes import active_note_texts
from llmobs_tui.engine.core.tally import ErrorRates, Outcome, Tally
from llmobs_tui.engine.core.values import counted, listed
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.data.periods import BY_TIME, Cutter, period_at
from llmobs_tui.engine.data.results import ResultsFile
from llmobs_tui.engine.reports.opening import open_run
from llmobs_tui.engine.review.describer import observation_text
from llmobs_tui.engine.review.judge import EVALUATION, digest_of
from llmobs_tui.engine.review.labels import OutputLabels, as_conversation
from llmobs_tui.engine.review.trend import judge_of, own_periods, own_splits
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.census import Applied
from llmobs_tui.engine.store.folder import RunFolder, list_runs
from llmobs_tui.engine.store.outcomes import read_outcomes, share_outcomes, write_outcomes
from llmobs_tui.engine.store.view import RunView

LAST = "last"
_ONE_SITTING = 6 * 3600  # seconds


@dataclass(frozen=True)
class Earlier:
    view: RunView
    periods: list[tuple[Tally, list[Outcome]]]  # none for a run, whose cases are no traffic

    @classmethod
    def at(cls, path: Path) -> "Earlier":
        """Raises `InputError`."""
        view = open_run(path)
        view.refresh()
        state, census = view.state, view.census()
        if view.is_live or (state.is_census and not state.is_done):
            raise InputError(
                f"{view.path.name} is not finished. Let it end, or `llmobs-tui resume` it."
            )
        if census is None or state.created.kind == "rubric":
            raise InputError(
                f"--from takes a census or a run, and {path} has no buckets of an app."
            )
        tallies = state.carried.tallies if state.carried else []
        periods = [(each, read_outcomes(view.path, each)) for each in tallies]
        return cls(view, [*periods, *_identified(view)] if state.is_census else [])

    @property
    def by(self) -> str:
        return self.view.state.periods.by if self.view.state.periods else ""

    @property
    def rubric(self) -> Rubric | None:
        state = self.view.state
        is_judged = state.is_census and state.created.judged
        return Rubric.model_validate(state.config["rubric"]) if is_judged else None

    def notes_beside(self, of_config: Sequence[str]) -> list[str]:
        """Today's config replaces the notes that the config gave then, if it has any."""
        settings = self.view.state.settings
        then = settings.domain_notes if settings.config_notes is None else settings.config_notes
        active = active_note_texts(self.view.inbox.read().notes)
        return [*(each for each in active if not (of_config and each in then)), *of_config]

    def rubric_warnings(self) -> Iterator[str]:
        path, rubric = self.view.state.settings.rubric_path, self.rubric
        with suppress(InputError):
            if path and rubric and read_rubric(Path(path)) != rubric.text:
                yield f"The rubric is the earlier census's. To use {path} as it is now, name it."

    @cached_property
    def buckets(self) -> list[Bucket]:
        return carried_over(self.view.censuses())

    def unused(self, name: str) -> str:
        """For a period, since a log is often written anew under its old name."""
        taken = {tally.period for tally, _ in self.periods}
        names = (name, *(f"{name} ({number})" for number in range(2, len(taken) + 2)))
        return next(each for each in names if each not in taken)

    def errors_of(self, judge: str) -> ErrorRates | None:
        state = self.view.state
        is_same = state.is_census and judge_of(state.created) == judge
        return state.periods.errors if is_same and state.periods else None

    def event(self, tallies: list[Tally], reused: Mapping[str, Outcome]) -> ev.CensusCarried:
        state, buckets = self.view.state, self.buckets
        into, before = survivors(buckets), state.carried
        members: dict[str, list[Description]] = defaultdict(list)
        for case, each in reused.items():
            if each.description:
                key = into.get(each.bucket, each.bucket or UNGROUPED)
                members[key].append(each.description.replace(id=case, notes_seen=0))
        has_periods = any(tally.period for tally, _ in self.periods)
        return ev.CensusCarried(
            source=state.created.id,
            tallies=tallies,
            known=(before.known if before else []) if has_periods else [b.key for b in buckets],
            split_from=(before.split_from if before else {}) | own_splits(self.view),
            described=members,
        )


def applied_changes(start: Path, earlier: Earlier | None) -> list[Applied]:
    """Those of the runs here, and those that the earlier census knew of."""
    cut = earlier and earlier.view.state.periods
    found = {each.run: each for each in cut.applied} if cut else {}
    for run in filter(None, [*list_runs(start), earlier.view.folder if earlier else None]):
        with suppress(OSError, ValueError):
            clock.epoch_ms(time := run.applied.read_text().strip())
            found[run.path.name] = Applied(run=run.path.name, time=time)
    return sorted(found.values(), key=lambda each: each.time)


def last_census(start: Path, output: Path | None) -> tuple[Path | None, list[str]]:
    """The newest that is finished, here or beside `output`, and what to say of that choice."""
    beside = output.absolute().parent.glob("*/events.jsonl") if output else ()
    folders = [*list_runs(start, "censuses"), *(RunFolder(each.parent) for each in beside)]
    said: list[str] = []
    for folder in sorted(folders, key=lambda each: each.began, reverse=True):
        view = RunView.attach(folder)
        if view.state.is_census and not view.state.settings.follows_review:
            view.refresh()
            if view.state.is_done:
                return folder.path, said
            said.append(f"Census {folder.path.name} is unfinished, so the trend leaves it out.")
    return None, [*said, "No earlier census was found, so this one begins a trend."]


def _identified(view: RunView) -> Iterator[tuple[Tally, list[Outcome]]]:
    file, cases = OutputLabels(view).file, view.cases()
    assert isinstance(file, LogLabels)
    results = view.state.evaluations[EVALUATION].passes[0]

    def whole(outcome: Outcome) -> Outcome:
        score = view.attempt(results, outcome.id).score if outcome.fails else None
        known = file.known[outcome.id]
        return outcome._replace(
            logged_id=known.logged_id,
            seen=known.seen,
            reference=_reference(cases[outcome.id]),
            reason=score.justification if score else "",
        )

    return ((tally, [*map(whole, outcomes)]) for tally, outcomes in own_periods(view))


def _reference(case: Case) -> str:
    return "" if case.expected is None else digest_of(case.expected)


class Overlap:
    """Where new logs meet the earlier periods. A conversation counts once, and is paid for once.

    One that is in both moves to the new census, where its label and its bucket can still change.
    """

    def __init__(
        self, name: str, file: ResultsFile, labels: LogLabels, cutter: Cutter, judge: str
    ) -> None:
        """`name` is the period's where the logs are not cut, and `judge` is from `judge_of`."""
        self._results = {each.case.id: each for each in file.results}
        self._labels, self._cutter, self._judge = labels.current_labels, cutter, judge
        self._known = labels.known
        self._by_logged_id: dict[str, list[str]] = defaultdict(list)
        for case in self._results:
            self._by_logged_id[self._known[case].logged_id].append(case)
        self.periods = {c: cutter.periods.get(c, "") if cutter.by else name for c in self._results}
        self.first_had: dict[str, str] = {}
        self.batches: dict[str, str] = {}
        self.described: dict[str, Outcome] = {}
        self.scores: dict[str, Score] = {}  # that the same judge gave
        self.twice: set[str] = set()  # like earlier ones, with nothing to show that they are those

    def take_over(self, earlier: Earlier, folder: Path) -> Iterator[Tally]:
        """What is left of the earlier periods, whose outcomes it writes into `folder`."""
        by = self._cutter.by
        for tally, outcomes in earlier.periods:
            left = [*self._left_of(tally, outcomes)]
            is_recut = by in BY_TIME and by != tally.by and all(each.time for each in left)
            is_renamed = is_recut and tally.period
            if tally.file and len(left) == len(outcomes) and not is_renamed:
                share_outcomes(earlier.view.path, folder, tally)
                yield tally
                continue
            parts: dict[str, list[Outcome]] = defaultdict(list)
            for each in left:
                parts[period_at(each.time, by) if is_renamed else tally.period].append(each)
            for name, part in parts.items():
                source = tally.replace(period=name, by=by if is_recut else tally.by)
                yield write_outcomes(folder, source.of(part, tally.buckets), part)

    def notices(self, earlier: Earlier) -> Iterator[ev.Noticed]:
        source = earlier.view.state.created.id
        message = f"It goes on from {source}, with its {counted(len(earlier.buckets), 'bucket')}."
        if self.scores or self.described:
            message += (
                f" {counted(len(self.scores), 'judgement')} and "
                f"{counted(len(self.described), 'description')} were made before, and cost no call."
            )
        yield ev.Noticed(key="from", level="info", message=message)
        if self.twice:
            message = (
                f"Counted in an earlier period too: {counted(len(self.twice), 'conversation')} "
                f"({listed(sorted(self.twice), 3)}) with the id of one there, and nothing to show "
                "that it is the same."
            )
            yield ev.Noticed(key="twice", message=message)

    def _left_of(self, tally: Tally, outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
        twins = [[*self._twins(each)] for each in outcomes]
        has_grown = all(twins)  # the new logs hold the whole of that period
        for earlier, alike in zip(outcomes, twins, strict=True):
            for case in alike:
                self._reuse(case, tally, earlier)
            case_id = self._same(earlier, alike, tally, has_grown)
            if case_id is None or not self._moves(case_id, tally, earlier):
                yield earlier

    def _twins(self, earlier: Outcome) -> Iterator[str]:
        for case in self._by_logged_id.get(earlier.logged_id, ()):
            now = self._known[case].seen, _reference(self._results[case].case)
            if now == (earlier.seen, earlier.reference):
                yield case

    def _same(
        self, earlier: Outcome, twins: Sequence[str], tally: Tally, has_grown: bool
    ) -> str | None:
        """Ids are used again, and so are short conversations. A time or a period tells."""
        times, by = self._cutter.times, self._cutter.by
        for case in self._by_logged_id.get(earlier.logged_id, ()):
            if case in self.first_had:
                continue
            if earlier.time and case in times:
                later, seen = times[case] - earlier.time, self._how_much_was(case, earlier)
                # A log may give the time of the last message.
                if (seen == "all" and later == 0) or (seen == "start" and later >= 0):
                    return case
                self.twice.update([case] if 0 <= later < _ONE_SITTING else ())
            elif case in twins:
                if self.periods[case] == tally.period if by and by == tally.by else has_grown:
                    return case
                self.twice.update([case] if tally.period and not by else ())
        return None

    def _how_much_was(self, case: str, earlier: Outcome) -> str:
        if self._known[case].seen == earlier.seen:
            return "all"
        now = self._results[case]
        return how_much_was_seen(as_conversation(now.case, now.output, now.trace), earlier.seen)

    def _reuse(self, case: str, tally: Tally, earlier: Outcome) -> None:
        self.batches[case] = earlier.batch
        if self._judge and tally.scored_by.startswith(self._judge) and earlier.by == "score":
            reason = earlier.reason or "The same judge passed it in an earlier census."
            self.scores[case] = Score(float(not earlier.fails), reason)
        label, said = self._labels.get(case), earlier.description
        observed = observation_text(label) if label and label.observation else None
        if said and observed == (said.text if said.is_observation else None):
            self.described[case] = earlier

    def _moves(self, case: str, tally: Tally, earlier: Outcome) -> bool:
        """It stays where it was if the earlier census had a label or a score that this lacks."""
        if not (tally.period or tally.by):
            return True
        self.first_had[case] = tally.time
        self.twice.discard(case)
        is_scored = self._judge or isinstance(self._results[case].score, Score)
        has_better = earlier.by in ("label", "drawn") or (earlier.by and not is_scored)
        if has_better and case not in self._labels:
            del self.periods[case]
            if self._judge:
                self.scores[case] = Score(float(not earlier.fails), "By an earlier census's label.")
            return False
        if not self._cutter.by:
            self.periods[case] = tally.period
        return True
