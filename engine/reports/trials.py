"""A round's trials, as screens, the terminal and reports show them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.trial import Trial
from llmobs_tui.engine.core.values import counted, on_one_line, shorten
from llmobs_tui.engine.core.wording import trial_outcome_in_words
from llmobs_tui.engine.store.state import RunState

SAMPLES = "A trial is probed on a sample of the cases, so its counts are no score."
_SUMMARY_CHARS = 100


@dataclass(frozen=True)
class TrialRow:
    trial: Trial
    row: IterationRow | None  # of its iteration, once that is decided
    diff: str

    @property
    def outcome(self) -> str:
        return trial_outcome_in_words(self.trial, self.row)

    @property
    def is_accepted(self) -> bool:
        return self.trial.outcome == "accepted"

    @property
    def is_kept(self) -> bool:
        return self.is_accepted and self.row is not None and self.row.decision == "kept"

    @property
    def word(self) -> str:
        return "kept" if self.is_kept else self.trial.outcome

    @property
    def sample(self) -> str:
        """Empty until its probes have ended, and where it had none."""
        found = self.trial.findings
        counts = f"fixed {len(found.fixed):,} and broke {len(found.broken):,}"
        return f"{counts} in a sample of {found.probed:,}" if found.probed else ""

    @property
    def traced(self) -> str:
        if (traced := self.trial.traced) is None:
            return ""
        return (
            f"In a sample of the cases that its stack changed, it fixed {len(traced.fixed):,} "
            f"and broke {len(traced.broken):,}."
        )

    @property
    def caveats(self) -> list[str]:
        return [each for each in (self.trial.findings.detail, self.trial.error) if each]

    def __str__(self) -> str:
        return self.line(f"Trial {self.trial.number}")

    def line(self, name: str) -> str:
        trial = self.trial
        parts = [
            f"{name}: {self.outcome}.",
            self.sample and f"It {self.sample}.",
            trial.target and f"Aimed at {trial.target}:",
            shorten(on_one_line(trial.summary or trial.error or ""), _SUMMARY_CHARS),
        ]
        return " ".join(filter(None, parts)).removesuffix(":")


def trial_rows(state: RunState, iteration: int | None = None) -> list[TrialRow]:
    """Of one iteration, or of all."""
    rows, changes = {row.iteration: row for row in state.rows}, state.trial_changes
    return [
        TrialRow(
            trial,
            rows.get(trial.iteration),
            changes[trial.number].diff if trial.number in changes else "",
        )
        for trial in (state.trials if iteration is None else state.trials_of(iteration))
    ]


def tally_in_words(trials: Sequence[TrialRow]) -> str:
    counts = Counter(each.trial.outcome for each in trials)
    fates = f"{counts['accepted']:,} accepted, {counts['dropped']:,} dropped"
    return f"{counted(len(trials), 'trial')}: {fates}" if trials else ""


def round_in_lines(trials: Sequence[TrialRow]) -> Iterator[str]:
    """Each trial that was not dropped, and the others by cause."""
    dropped: dict[str, list[str]] = {}
    for each in trials:
        if each.trial.cause:
            dropped.setdefault(each.outcome, []).append(str(each.trial.number))
        else:
            yield str(each)
    for outcome, numbers in dropped.items():
        yield f"{'Trials' if numbers[1:] else 'Trial'} {', '.join(numbers)}: {outcome}."


def probed_cases(state: RunState, trial: Trial) -> list[str]:
    """Its sample: the broken cases, the fixed ones, and then the rest."""
    probed = (case for n in trial.probes for case in state.evaluations[n].opened.cases or ())
    return [*dict.fromkeys([*trial.findings.broken, *trial.findings.fixed, *probed])]
