"""What an iteration, a run and an audit come to. Field names are upstream's wherever it has one."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from llmobs_tui.engine.core.stats import Distribution, Paired
from llmobs_tui.engine.core.values import Fields, Record, listed, shorten

# Raise one when it would give any output another score, or any scores another outcome. A folder
# records them, so that two ways of scoring are never mixed, and an audit knows what it can derive.
SCORERS_VERSION = 3
JUDGE_PROMPT_VERSION = 3
DECISION_RULES = 5
VERDICT_RULES = 3

# Counts the changes to what the judge is told. Only scores of one revision are compared.
ScoringRevision: TypeAlias = Annotated[int, Field(alias="rubric")]
Verdict: TypeAlias = Literal["improved", "inconclusive", "no_gain"]
# Only a foreign run leaves a decision unrecorded.
Decision: TypeAlias = Literal["baseline", "kept", "discarded", "no_change", "unrecorded"]
# Upstream's label, from whole-pass means. Its word for a veto is "audit_failed".
Basis: TypeAlias = Literal[
    "baseline", "no_change", "significant", "within_noise", "promoted", "regression", "audit_failed"
]


class Version(Record):
    """One state of the app. Every evaluation is of one."""

    number: int  # 0 is the baseline
    sha: str  # empty for a working folder, and for results that came from elsewhere
    parent: int | None = None
    name: str = ""  # of a variant, or the ref that a person gave


class ConversationCounts(Record):
    """Of one conversation that was run again."""

    turns: int = 0  # of the user
    tool_calls: int = 0
    recorded: int = 0  # results that the log had
    invented: int = 0  # results that the simulator made up
    cut_short: bool = False  # it reached the limit of turns, or of tool calls in one turn
    simulator_failed: bool = False  # so its error is not the app's


class SeenCall(Record):
    """One that a function made to a model by itself."""

    kind: Literal["llm", "embedding"] = "llm"
    provider: str = ""  # whose format it had
    model: str = ""
    start_ms: int = 0
    seconds: float = 0.0
    repeats: int = 0  # as stored, `sent` goes on after this many of the call before's messages
    sent: list[Fields] = []
    received: list[Fields] = []
    error: str | None = None
    input_tokens: int | None = None  # these three: None where they are not known
    output_tokens: int | None = None
    cost_usd: float | None = None
    is_estimate: bool = False  # it was broken off, so those three are a guess


def without_repeats(calls: Iterable[SeenCall]) -> list[SeenCall]:
    """For storing: an agent sends its whole history again with each step."""
    stored, before = [], list[Fields]()
    for call in calls:
        pairs = zip(before, call.sent, strict=False)
        same = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        stored.append(call.replace(repeats=same, sent=call.sent[same:]) if same else call)
        before = call.sent
    return stored


def with_repeats(stored: Iterable[SeenCall]) -> list[SeenCall]:
    calls: list[SeenCall] = []
    for call in stored:
        before = calls[-1].sent[: call.repeats] if calls else []
        calls.append(call.replace(repeats=0, sent=before + call.sent))
    return calls


class BoundResult(Record):
    name: str
    value: float | None  # None: it could not be measured, which does not hold
    min: float | None = None
    max: float | None = None
    holds: bool
    # Outputs without a value, which count against the bound.
    unmeasured: int = Field(default=0, exclude_if=lambda count: not count)


class MetricMean(Record):
    name: str
    value: float | None  # None: it was measured for no output
    measured: int  # of `outputs`
    outputs: int


class IterationFigures(Record):
    """What an iteration measured. One that measured nothing, such as no_change, lacks most."""

    iteration: int
    reasoning: str = ""
    sha: str | None = None
    time_start: str | None = None
    time_end: str | None = None

    before_score: float | None = None
    after_score: float | None = None  # for no_change: the best, carried forward
    best_score: float | None = None
    is_best: bool | None = None
    runs: int | None = None
    run_means: list[float] = []
    after_stdev: float | None = None
    best_stdev: float | None = None
    delta: float | None = None
    se_diff: float | None = None
    t_stat: float | None = None
    min_delta: float | None = None
    significant: bool | None = None
    scored: int = 0  # cases with a score in the last pass
    errors: int = 0  # cases without one
    score_distribution: Distribution | None = None

    evaluation: int | None = None  # the evidence; None for no_change
    compared_with: int | None = None  # the evaluation of the best going in
    scoring_revision: ScoringRevision = 0
    rules: int | None = None  # DECISION_RULES, when it was decided
    paired: Paired | None = None  # over the cases that both versions scored
    with_crashes: Paired | None = None  # with fixed crashes too, at an assumed score
    crashes_fixed: list[str] = Field(default=[], alias="mended")
    fixed: list[str] = []
    broken: list[str] = []
    quoted: list[str] = []  # validation cases that the change quotes
    metrics: list[MetricMean] = []
    guardrails: list[BoundResult] = []  # the metrics that have bounds
    audit_failure: str | None = None  # the veto
    target: str | None = None
    change: str = ""  # the proposer's summary
    author: str | None = None
    error: str | None = None  # why the proposal could not be tried

    @property
    def deciding_test(self) -> Paired | None:
        """The evidence that the decision rests on."""
        return self.with_crashes or self.paired


class IterationRow(IterationFigures):
    decision: Decision
    basis: Basis | None = None
    upstream_decision: str = ""  # a foreign run's own words, where ours have no twin for them


class FinalResult(Record):
    verdict: Verdict | None = None  # None only in a foreign run
    simulation: str = ""  # the sentence that says what a model played or invented
    rules: int | None = None  # VERDICT_RULES, when it was reached
    held_out: Paired | None = None  # over the cases that both versions scored
    held_out_with_crashes: Paired | None = None  # with fixed crashes too, at an assumed score
    held_out_metrics: tuple[list[MetricMean], list[MetricMean]] | None = None  # baseline, best
    held_out_crashes_fixed: list[str] = Field(default=[], alias="held_out_mended")
    held_out_guardrails: list[BoundResult] = []  # that the winner breaks, and is worse on
    baseline_score: float | None = None  # this and best_score are validation scores
    best_score: float | None = None
    best_iteration: int | None = None
    best_sha: str = ""
    iterations_run: int | None = None
    stop_reason: str = ""
    reasoning: str = ""
    held_out_evaluations: tuple[int, int] | None = None  # the baseline's, then the best's
    held_out_fixed: list[str] = []
    held_out_broken: list[str] = []
    held_out_openings: int = 0  # how often this repository has opened these held-out cases
    warnings: list[str] = []

    @property
    def deciding_test(self) -> Paired | None:
        """The evidence that the verdict rests on."""
        return self.held_out_with_crashes or self.held_out


@dataclass(frozen=True)
class Finding:
    level: Literal["error", "warning"]
    message: str

    @property
    def is_grave(self) -> bool:
        return self.level == "error" or isinstance(self, WeakResult)


class WeakResult(Finding):
    """A warning that the result is weaker than it looks. Others are of gaps in the record."""


def error(message: str) -> Finding:
    return Finding("error", message)


def warning(message: str) -> Finding:
    return Finding("warning", message)


def some(names: Iterable[object]) -> str:
    """The first few, so that a thousand wrong ids make one readable finding."""
    return listed([shorten(str(name), 60) for name in names])
