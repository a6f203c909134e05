"""A trial: one proposed change within an iteration, and what became of it."""

from typing import Literal, TypeAlias

from llmobs_tui.engine.core.results import ScoringRevision
from llmobs_tui.engine.core.values import Record, listed

# Why a trial was dropped. The first six need no results, the next five come from its probes, and
# the last two from the scoring of its stack.
DropCause: TypeAlias = Literal[
    "no_proposal",
    "declined",
    "unusable",
    "repeat",
    "budget",
    "outdated",
    "fixed_none",
    "only_quoted",
    "errors",
    "broke_more",
    "breach",
    "traced",
    "conflict",
]


class ProbeCounts(Record):
    """A trial's probes, in cases. With graded scores, a case is a move of the trial's mean size."""

    gain: float  # scaled up from the failures that it was run on
    failures: int
    lost: float  # among the others that it was run on, less what it won there
    others: int
    at_risk: int  # the cases that the others were drawn from


class Forecast(Record):
    """For all validation cases. Without others in its tally, no harm was looked for."""

    tally: ProbeCounts
    weight: float  # of the gain: less in a run whose trials often do harm
    harm: float
    is_clear: bool  # further calls would not be worth their cost

    @property
    def net(self) -> float:
        return self.weight * self.tally.gain - self.harm


class Findings(Record):
    """What a trial's probes showed. They are a sample, so they choose and are never a score."""

    cause: DropCause | None = None  # None: it joins the stack
    probed: int = 0  # cases
    fixed: list[str] = []
    broken: list[str] = []
    forecast: Forecast | None = None
    detail: str = ""  # a sentence on its errors, or on the bound that it breaks


class TracedEffect(Record):
    """One trial's part in a sample of the cases that its stack changed."""

    trial: int
    fixed: list[str]
    broken: list[str]
    net: float  # its gain in scores, summed over cases and scaled up from the sample


class Trial(Record):
    number: int  # from 1, through the whole run
    iteration: int
    parent: int  # the version that it changes: the best, or the trial accepted before it
    scoring_revision: ScoringRevision
    target: str | None = None
    target_key: str | None = None
    target_cases: list[str] = []
    target_size: float = 0.0  # the failures that it aims at, described or not
    edits_seen: int = 0

    version: int | None = None  # None until it is proposed
    sha: str | None = None  # in its stack, which differs from its version's after a drop below it
    summary: str = ""
    author: str | None = None
    quoted: list[str] = []  # validation cases that it quotes
    error: str | None = None  # why it could not be tried

    outcome: Literal["open", "accepted", "dropped"] = "open"
    cause: DropCause | None = None
    probes: list[int] = []  # evaluations: of failing cases, then of cases that could get worse
    repeats: list[int] = []  # evaluations: of cases that it broke, in a noisy app
    findings: Findings = Findings()
    evaluations_seen: int | None = None  # how many the run had when its probes ended
    traced: TracedEffect | None = None


class BrokenCase(Record):
    id: str
    input: str
    before: str  # the output
    after: str


class EarlierAttempt(Record):
    iteration: int
    target: str | None
    summary: str
    decision: str
    basis: str | None
    delta: float | None
    reasoning: str
    error: str | None
    run: str | None = None  # where it is of an earlier run
    diff: str = ""  # cut, and left out of all but the latest
    fixed: int = 0
    broken: int = 0
    broken_cases: list[BrokenCase] = []  # a few of them


class Remark(Record):
    kind: Literal["better_target", "wrong_references", "out_of_scope"]
    text: str  # its reason
    target: str | None = None  # the bucket that it was asked to aim at, by tag
    better_target: str | None = None
    cases: list[str] = []
    proposal: int = 0  # how many the run had asked for by then

    def __str__(self) -> str:
        if self.kind == "better_target":
            said = f"that {self.better_target} is the better bucket to aim at"
        elif self.kind == "wrong_references":
            said = f"that the reference looks wrong in {listed(self.cases, 10)}"
        else:
            said = (
                f"that the cause of {self.target or 'the failures'} lies outside the files in scope"
            )
        return f"The proposer says {said}" + (f": {self.text}" if self.text else ".")
