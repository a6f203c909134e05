"""A judge's verdicts against the labels, and the error rates that later logs go by."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import combinations, islice, takewhile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from llmobs_tui.engine.core.config.rubrics import Rubric
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import (
    Label,
    PassRate,
    by_author,
    current_labels,
    percent,
    percent_interval,
    share_of,
)
from llmobs_tui.engine.core.results import JUDGE_PROMPT_VERSION
from llmobs_tui.engine.core.stats import wilson_interval
from llmobs_tui.engine.core.tally import ErrorRates
from llmobs_tui.engine.core.values import Json, counted, listed, on_one_line
from llmobs_tui.engine.data.log_labels import LogLabels, saved_in
from llmobs_tui.engine.data.pools import Sample, Stratum
from llmobs_tui.engine.evaluation.scorers.judge import ABSTAINED, is_abstention
from llmobs_tui.engine.review.agreement import Confusion, more_needed
from llmobs_tui.engine.review.judge import (
    EVALUATION,
    SUBFOLDER,
    examples_of,
    judging_order,
    labels_of,
    score_labels,
    task_of,
)
from llmobs_tui.engine.review.labels import conversation_of
from llmobs_tui.engine.review.rates import Rate, pass_rate, rate_by_errors
from llmobs_tui.engine.store.folder import list_runs
from llmobs_tui.engine.store.view import RunView

TO_LABEL = "To label"
_NO_VERDICT = 0.5  # as a prediction, it leans neither way
_PROBLEMS_SHOWN = 3
_NONE_YET = "none yet"
_OFFERED = 10
_ENOUGH_NEW_LABELS = 30


class AuthorPair(NamedTuple):
    first: str
    second: str
    confusion: Confusion

    def __str__(self) -> str:
        names = " and ".join(name or "an unnamed author" for name in (self.first, self.second))
        agreed, kappa = len(self.confusion.agreements), self.confusion.kappa
        words = f"{names} agree on {agreed:,} of {self.confusion.n:,}"
        return words if kappa is None else f"{words}, kappa {kappa:.2f}"


class Figures(NamedTuple):
    """A check's rates, as text."""

    tpr: str
    tnr: str
    kappa: str
    corrected: str
    judge_alone: str
    labels_alone: str


def _in_words(rate: Rate) -> str:
    part = f" in only {rate.covers:,} of {rate.total:,}" if rate.gap else ""
    return f"{percent(rate.rate)} pass{part} ({percent_interval(rate.ci95)})"


class JudgeCheck:
    """A snapshot of the folder and the labels. Make another when either has changed."""

    def __init__(self, view: RunView, file: LogLabels | None = None) -> None:
        self.view, self.task = view, task_of(view.state)
        self.file = file = file or labels_of(view)
        self._pass = view.state.evaluations[EVALUATION].passes[0]
        self.ids, fails = view.cases().keys(), view.state.objective.fails
        self.by_score = score_labels(view.cases().values())
        self.labels = self.by_score | file.current_labels
        self.verdicts = {case: not fails(score) for case, score in self._pass.scores().items()}
        causes = self._pass.scoring_errors
        self.abstained = [case for case, cause in causes.items() if is_abstention(cause)]
        self.errors = [case for case, cause in causes.items() if not is_abstention(cause)]
        self.unjudged = [case for case in self.ids if self._pass.score_at(case) is None]
        self.examples = sorted(examples_of(self.task.rubric) & self.labels.keys())
        self._truth = {
            case: self.labels[case].label == "pass"
            for case in self.ids
            if case in self.labels and case not in self.examples
        }
        self.confusion = Confusion.of(self._truth, self.verdicts)
        self.random = [case for case, label in self.labels.items() if label.random]
        self._sample = file.sample(self.verdicts)
        if self.by_score and all(each.random for each in self.by_score.values()):
            self.random = [*self.ids]
            self._sample = Sample([Stratum(self.random, self.random)], self.labels, len(self.ids))
        self.labels_rate = pass_rate(self._sample)
        self.more_needed = {
            "pass": more_needed(self.confusion.tpr),
            "fail": more_needed(self.confusion.tnr),
        }

    @cached_property
    def is_contradicted(self) -> bool:
        """Whether the labels here show it to be worse than when it was measured."""
        was, table = self.task.measured, self.confusion
        if was is None:
            return False
        return any(
            now and now.ci95[1] < wilson_interval(n - wrong, n)[0]
            for now, n, wrong in (
                (table.tpr, was.passes, was.false_fails),
                (table.tnr, was.failures, was.false_passes),
            )
        )

    @cached_property
    def carried(self) -> ErrorRates | None:
        """The rates of an earlier check hold until these logs have enough labels of their own."""
        was, table = self.task.measured, self.confusion
        if was is None or self.is_contradicted:
            return None
        labelled = len(self._truth)
        is_one_sided = (
            table.n == labelled and not (table.tpr and table.tnr) and table.n < was.labels
        )
        return was if labelled < min(was.labels, _ENOUGH_NEW_LABELS) or is_one_sided else None

    @property
    def error_rates(self) -> ErrorRates | None:
        """For other logs to go by. A check with few of one label leaves a better one standing."""
        logs, was = listed([Path(log).name for log in self.task.logs], 1), self.task.measured
        own = self.confusion.error_rates(self.view.state.created, logs)
        if was is None or self.is_contradicted:
            return own
        enough = min(was.passes, was.failures, _ENOUGH_NEW_LABELS)
        return own if own and min(own.passes, own.failures) >= enough else was

    @property
    def agrees(self) -> tuple[PassRate | None, PassRate | None]:
        """On passes, and on failures."""
        if (was := self.carried) is None:
            return self.confusion.tpr, self.confusion.tnr
        return (
            share_of(was.passes - was.false_fails, was.passes),
            share_of(was.failures - was.false_passes, was.failures),
        )

    @cached_property
    def to_label(self) -> list[str]:
        """The start of the random order, as a check that the earlier rates still hold."""
        if not self.carried:
            return []
        room = max(_OFFERED - len(self._truth), 0)
        return [*islice((c for c in judging_order(self.view) if c not in self.labels), room)]

    def conversation(self, case: str) -> Conversation:
        return conversation_of(self.view, self._pass, case)

    def judgement(self, case: str) -> tuple[str, str]:
        """What the judge said in a word or two, and its reason."""
        if (event := self.view.attempt(self._pass, case).score) is None:
            return "not judged", ""
        if event.score is None:
            cause = event.error or ""
            if is_abstention(cause):
                return "abstains", cause.removeprefix(ABSTAINED).strip()
            return "error", f"{cause} {event.raw_reply or ''}".strip()
        word = "pass" if self.verdicts[case] else "fail"
        return word if self.task.rubric.yes_no else f"{word} ({event.score:g})", event.justification

    def correction(self, case: str) -> Label | None:
        """The judge's verdict as a label, where the present label says the opposite."""
        label, passes = self.labels.get(case), self.verdicts.get(case)
        if label is None or passes is None or passes == (label.label == "pass"):
            return None
        if passes:
            return Label(case, "pass", random=False)
        reason = on_one_line(self.judgement(case)[1])
        return Label(case, "fail", reason and f"As the judge says: {reason}", random=False)

    @cached_property
    def _others(self) -> list[str]:
        """Outside the random labels, as far as the judging order has no gap: a fair sample."""
        others = self.ids - set(self.random)
        if not self.unjudged:
            return [case for case in self.ids if case in others]
        order = (case for case in judging_order(self.view) if case in others)
        return list(takewhile(lambda case: self._pass.score_at(case) is not None, order))

    def judged_as(self, passes: bool) -> list[str]:
        """The conversations behind the judge's own rate."""
        return [case for case in (*self.random, *self._others) if self.verdicts.get(case) is passes]

    @cached_property
    def judged_rate(self) -> float | None:
        votes = [passes for passes in (True, False) for _ in self.judged_as(passes)]
        return fmean(votes) if votes else None

    @cached_property
    def corrected(self) -> Rate | None:
        if self.carried:
            verdicts = [passes for passes in (True, False) for _ in self.judged_as(passes)]
            unsure = len({*self.abstained, *self.errors} & {*self.random, *self._others})
            return rate_by_errors(verdicts, unsure, self.carried, len(self.ids)) or self.labels_rate
        # The verdicts help only if the judge has seen every random label.
        if any(self._pass.score_at(case) is None for case in self.random):
            return self.labels_rate
        said = {c: float(self.verdicts.get(c, _NO_VERDICT)) for c in (*self.random, *self._others)}
        return pass_rate(self._sample, said)

    @cached_property
    def author_pairs(self) -> list[AuthorPair]:
        said: dict[str, dict[str, bool]] = {}
        for case, authors in by_author(self.file.rows).items():
            for author, label in authors.items():
                said.setdefault(author, {})[case] = label.label == "pass"
        pairs = combinations(sorted(said), 2)
        found = (AuthorPair(a, b, Confusion.of(said[a], said[b])) for a, b in pairs)
        return [pair for pair in found if pair.confusion.n]

    @cached_property
    def _first_confusion(self) -> Confusion:
        """By the first label that each conversation was given."""
        first = current_labels(
            {row.id: row for row in reversed(self.file.rows) if row.label}.values()
        )
        first = first | self.by_score
        truth = {case: first[case].label == "pass" for case in self._truth}
        return Confusion.of(truth, self.verdicts)

    @cached_property
    def changed_to_agree(self) -> list[str]:
        agreed = set(self.confusion.agreements)
        return [case for case in self._first_confusion.disagreements if case in agreed]

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The conversations behind each number, by a name to show."""
        table = self.confusion
        differing = (case for pair in self.author_pairs for case in pair.confusion.disagreements)
        return {
            "Disagreements": table.disagreements,
            "Wrongly passed": table.false_passes,
            "Wrongly failed": table.false_fails,
            "Both pass": table.both_pass,
            "Both fail": table.both_fail,
            "Labelled pass": [*table.false_fails, *table.both_pass],
            "Labelled fail": [*table.false_passes, *table.both_fail],
            "Abstentions": self.abstained,
            "Errors": self.errors,
            "The judge passes": self.judged_as(True),
            "The judge fails": self.judged_as(False),
            "Random labels": self.random,
            "Authors differ": [*dict.fromkeys(differing)],
            "Changed to agree": self.changed_to_agree,
            "Examples": self.examples,
            "Not judged": self.unjudged,
        } | ({TO_LABEL: self.to_label} if self.task.measured else {})

    @property
    def in_brief(self) -> str:
        """For a row in a list."""
        if (kappa := self.confusion.kappa) is None:
            return f"{len(self.verdicts):,} judged"
        return f"kappa {kappa:.2f} on {counted(self.confusion.n, 'label')}"

    @property
    def figures(self) -> Figures:
        table, rate = self.confusion, self.corrected
        judged = len(self.judged_as(True)) + len(self.judged_as(False))
        tpr, tnr = (
            f"{each}{', earlier' if self.carried else ''}" if each else _NONE_YET
            for each in self.agrees
        )
        return Figures(
            tpr=tpr,
            tnr=tnr,
            kappa=_NONE_YET if table.kappa is None else f"{table.kappa:.2f}",
            corrected=_in_words(rate) if rate else "none without random labels",
            judge_alone=f"{percent(self.judged_rate or 0)} of {judged:,}" if judged else _NONE_YET,
            labels_alone=_in_words(self.labels_rate) if self.labels_rate else _NONE_YET,
        )

    def warnings(self) -> list[str]:
        """What limits the numbers."""
        found = [self.corrected.gap] if self.corrected and self.corrected.gap else []
        if self.is_contradicted:
            found.append(
                f"The judge does worse on these logs, so its earlier rates are not used. It was "
                f"{self.task.measured}."
            )
        found += [*self._changed_labels(), *self.view.state.warnings, *self._too_few()]
        if self.task.rubric.examples:
            found.append("`eval` and `run` show a judge no examples. For theirs, omit --examples.")
        if self.errors:
            cause = self._pass.scoring_errors[self.errors[0]]
            found.append(
                f"{counted(len(self.errors), 'error')}, which the next `judge` tries again. {cause}"
            )
        if missed := len(self._truth.keys() & self._pass.scoring_errors.keys()):
            found.append(
                f"No verdict on {missed:,} of {counted(len(self._truth), 'label')}. The table "
                "leaves those out, and they may be the hard ones."
            )
        found += self.file.problems[:_PROBLEMS_SHOWN]
        if len(self.file.problems) > _PROBLEMS_SHOWN:
            found.append(f"In all, {len(self.file.problems):,} lines of labels are unread.")
        # A rubric's own labels are of all the logs that it has been checked on.
        return found + ([] if self.task.has_own_labels or self.carried else self.file.warnings())

    def footnotes(self) -> list[str]:
        """What the numbers rest on."""
        found = []
        if was := self.carried:
            found.append(f"The judge was {was}. It is taken to err in the same way here.")
            if was.notes != self.view.state.settings.domain_notes:
                found.append("It had other domain notes then, which may have changed how it errs.")
        if self.to_label:
            found.append(
                f"As a check, label these {len(self.to_label)} on the screen: "
                f"{listed(self.to_label, _OFFERED)}."
            )
        if self.by_score:
            found.append(f"The logs' scores serve as {counted(len(self.by_score), 'label')}.")
        elif (rate := self.corrected) and rate.n:
            picked = len(self.labels) - len(self.random)
            found.append(
                f"The corrected rate covers {rate.scope}. It rests on "
                + counted(rate.n, "random label")
                + (f", and leaves out {picked:,} not random" if picked else "")
                + '. A label counts as random unless it is marked "random": false.'
            )
        if self.unjudged:
            found.append(
                f"{len(self.unjudged):,} of {counted(len(self.ids), 'conversation')} are not "
                "judged, so the judge's own rate is of a sample."
            )
        if self.examples:
            found.append(f"The table leaves out the judge's examples: {listed(self.examples)}.")
        return found

    def _too_few(self) -> Iterator[str]:
        if was := self.carried:
            if not was.can_correct:
                yield "Its check does not show that it beats chance, so it corrects no rate."
            return
        if not self.labels:
            yield (
                "There are no labels to check the judge by. Give some on its screen, or with "
                "`llmobs-tui review`. To use the logs' own scores, name them with --score."
            )
            return
        if waiting := sum(self._pass.score_at(case) is None for case in self._truth):
            yield f"The judge has yet to see {waiting:,} of {counted(len(self._truth), 'label')}."
            return
        table = self.confusion
        for grade, noun, rate in (("pass", "passes", table.tpr), ("fail", "failures", table.tnr)):
            if not (more := self.more_needed[grade]):
                continue
            words = (
                f"Too few labelled {noun} to tell: {rate.n if rate else 0:,}. About {more:,} more "
                "would give that rate to within 15 points"
            )
            if drawn := sum(self.labels[case].label == grade for case in self.random):
                words += f", which takes about {math.ceil(more * len(self.random) / drawn):,} more"
                words += " labels in the random order"
            yield f"{words}."

    def _changed_labels(self) -> Iterator[str]:
        if changed := len(self.changed_to_agree):
            first = self._first_confusion.kappa
            before = "" if first is None else f" By the first labels, kappa is {first:.2f}."
            yield (
                f"{counted(changed, 'label')} changed to agree with the judge. A second look at "
                "the disagreements alone flatters it and pulls the corrected rate its way, so "
                f"read as many agreements again.{before}"
            )

    def to_json(self) -> dict[str, Json]:
        table, rate, alone = self.confusion, self.corrected, self.labels_rate
        tpr, tnr = self.agrees
        return {
            "labelled": len(self.labels),
            "tpr": tpr and tpr.rate,
            "tnr": tnr and tnr.rate,
            "kappa": table.kappa,
            "disagreements": sorted(table.disagreements),
            "pass_rate": {
                "judged": self.judged_rate,
                "corrected": rate and rate.rate,
                "ci95": rate and rate.ci95,
                "weight": rate and rate.weight,
                "random_labels": len(self.random),
                "labels_alone": alone and alone.to_json(),
                "covers": rate.covers if rate else 0,
            },
            "tpr_ci95": tpr and tpr.ci95,
            "tnr_ci95": tnr and tnr.ci95,
            "measured": self.carried and self.carried.model_dump(exclude={"notes"}),
            "to_label": self.to_label,
            "confusion": {cell: len(ids) for cell, ids in vars(table).items()},
            "more_labels_needed": self.more_needed,
            "conversations": len(self.ids),
            "unjudged": len(self.unjudged),
            "abstained": sorted(self.abstained),
            "errors": sorted(self.errors),
            "examples": self.examples,
            "changed_to_agree": self.changed_to_agree,
            "authors": [
                {
                    "authors": [pair.first, pair.second],
                    "shared": pair.confusion.n,
                    "kappa": pair.confusion.kappa,
                    "disagreements": pair.confusion.disagreements,
                }
                for pair in self.author_pairs
            ],
            "warnings": self.warnings(),
            "remarks": self.footnotes(),
            "labels_file": str(self.file.path),
        }


def measured_before(
    start: Path,
    rubric: Rubric,
    model: str | None,
    besides: LogLabels | None = None,
    otherwise: ErrorRates | None = None,
) -> ErrorRates | None:
    """By the newest check here of the same judge, unless `besides` has all its conversations.

    `otherwise` were measured elsewhere, and hold where no check is as new.
    """
    keys = {each.key for each in besides.known.values()} if besides else set()
    for folder in list_runs(start, SUBFOLDER):
        with suppress(InputError):  # reported when that check is opened
            view = RunView.attach(folder)
            created = view.state.created
            judge = (created.kind, created.models.get("judge"), created.judge_prompt)
            if (
                judge != ("judge", model, JUDGE_PROMPT_VERSION)
                or task_of(view.state).rubric != rubric
            ):
                continue
            if otherwise and created.time < otherwise.time:
                break
            if keys and all(each.key in keys for each in saved_in(folder.path).conversations):
                continue
            view.refresh()
            check = JudgeCheck(view)
            if (view.state.is_done and check.error_rates) or check.is_contradicted:
                return check.error_rates
    return otherwise
