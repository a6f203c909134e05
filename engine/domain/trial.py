"""A trial: one proposed change within a round, and what became of it."""

from typing import Literal, TypeAlias

from llmobs_tui.engine.base.values import Record

# Why a trial was dropped. The first five need no results, the next five come from its probes, and
# the last two from the scoring of its stack.
DropCause: TypeAlias = Literal[
    "no_proposal",
    "declined",
    "unusable",
    "repeat",
    "budget",
    "fixed_none",
    "only_quoted",
    "errors",
    "broke_more",
    "breach",
    "traced",
    "conflict",
]


class Findings(Record):
    """What a trial's probes showed. They are a sample, so they choose and are never a score."""

    cause: DropCause | None = None  # None: it joins the stack
    probed: int = 0  # cases
    fixed: list[str] = []
    broken: list[str] = []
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
    rubric: int
    target: str | None = None
    target_key: str | None = None
    target_cases: list[str] = []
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
    findings: Findings = Findings()
    evaluations_seen: int | None = None  # how many the run had when its probes ended
    traced: TracedEffect | None = None
