"""Everything that can happen in a run. `events.jsonl` holds one of these on each line.

Stored runs must open in every later version. An event or an optional field can be added freely.
For any other change, raise `FORMAT_VERSION` and teach `upgrade` the old form.
"""

import re
from typing import Literal, TypeAlias, get_args

from pydantic import Field

from llmobs_tui.engine.core.buckets import Bucket
from llmobs_tui.engine.core.case import Split
from llmobs_tui.engine.core.config.experiment import UsageKind
from llmobs_tui.engine.core.results import (
    DECISION_RULES,
    JUDGE_PROMPT_VERSION,
    SCORERS_VERSION,
    Basis,
    ConversationCounts,
    FinalResult,
    IterationRow,
    ScoringRevision,
    SeenCall,
    Version,
)
from llmobs_tui.engine.core.stats import Calibration
from llmobs_tui.engine.core.trial import DropCause, EarlierAttempt, Findings, Remark, TracedEffect
from llmobs_tui.engine.core.values import Json, Record
from llmobs_tui.engine.store.census import CaseDescribed as CaseDescribed
from llmobs_tui.engine.store.census import CensusCarried as CensusCarried
from llmobs_tui.engine.store.census import CensusGrouped as CensusGrouped
from llmobs_tui.engine.store.census import CensusOpened as CensusOpened
from llmobs_tui.engine.store.census import PeriodsCut as PeriodsCut

FORMAT_VERSION = 2

Status: TypeAlias = Literal["running", "stopped", "completed", "failed"]
# A "check" runs a version on a few easy cases, to tell what is behind many errors.
# A "pilot" repeats a few cases to find noise. A "recheck" shows what the stack so far does
# on a few cases, a "repeat" whether a trial breaks them twice, and a "trace" finds the trial that
# changed one.
Purpose: TypeAlias = Literal["score", "probe", "check", "pilot", "recheck", "repeat", "trace"]
SAMPLES = ("probe", "recheck", "repeat", "trace")  # of which a version may have many


class RunCreated(Record):
    type: Literal["created"] = "created"
    format_version: int = FORMAT_VERSION
    kind: str = "experiment"  # names its job
    # Whether it tries changes to an app, scores given versions, or reads outputs made elsewhere.
    mode: Literal["search", "evaluate", "read"] = "search"
    id: str
    time: str
    name: str  # the project's folder, or the file that a census is of
    config: dict[str, Json] = {}  # a dump of `Config`, with no key in it
    config_path: str | None = None
    goal: str = ""
    evaluators: str = ""
    maximize: bool = True
    pass_at: float = 1.0
    max_iterations: int | None = None
    passes: int | None = None  # of each version, where no pilot decides that
    judged: bool = False  # whether a model gives the scores
    judge_prompt: int = JUDGE_PROMPT_VERSION  # these three: the versions that it began with
    scorers: int = SCORERS_VERSION
    rules: int = DECISION_RULES
    models: dict[str, str] = {}  # by role
    repo_root: str | None = None
    repo_url: str | None = None
    base_branch: str | None = None
    start_sha: str | None = None
    checkout_sha: str | None = None  # the user's files, where an earlier winner lies over them
    branch: str | None = None
    commit: str | None = None  # of a working folder, with the files in which that differs from it
    uncommitted: list[str] = []
    # Why it has only some of the `out_of` cases: the validation cases, those that failed the last
    # time, or those that two folders share.
    part: Literal["", "val", "failed", "shared"] = ""
    out_of: int = 0
    spares_held_out: bool = False
    files: list[str] = []
    val_count: int = 0
    test_count: int = 0
    test_units: int = 0  # a group of cases counts as one
    data_digest: str | None = None  # of the data file's bytes, and those of `data_files`
    data_files: tuple[str, ...] = ()  # that the data file pulls in
    hidden: list[str] = []  # further files that hold cases, from the top of the repository
    fingerprints: dict[str, str] = {}  # of what outputs, scores and descriptions depend on
    trace_ids: list[str] = []
    buckets: list[Bucket] = []  # an earlier run's, which the first census begins with


class StatusChanged(Record):
    type: Literal["status"] = "status"
    time: str
    status: Status
    reason: str = ""


class SettingsChanged(Record):
    """A resumed run took new limits or connections from experiment.toml."""

    type: Literal["settings"] = "settings"
    config: dict[str, Json]
    max_iterations: int


class PauseChanged(Record):
    type: Literal["pause"] = "pause"
    paused: bool


class PhaseEntered(Record):
    """One of: setup, pilot, baseline, checking the judge, describing, grouping, proposing,
    probing, scoring, tracing, judging again, final test."""

    type: Literal["phase"] = "phase"
    time: str
    phase: str
    total: int = 0  # units of work; 0 where they cannot be counted
    done: int = 0  # of those, how many an earlier process had finished


class Noticed(Record):
    """Something a person should know. A later notice with the same key replaces it."""

    type: Literal["notice"] = "notice"
    key: str
    level: Literal["info", "warning"] = "warning"
    message: str


class BackendRecorded(Record):
    type: Literal["backend"] = "backend"
    backend_used: str
    backend_version: str | None = None
    backend_fallback: bool = False
    data_note: str | None = None
    experiment_id: str | None = None
    project_id: str | None = None


class CallStarted(Record):
    """Written before the call goes out, so a budget holds across a kill."""

    type: Literal["call"] = "call"
    role: str


class CallCharged(Record):
    type: Literal["charge"] = "charge"
    role: str
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None  # None: the price is unknown
    estimated: bool = False  # the call timed out, so its tokens are a guess
    # For a model call that was seen inside a function's call, whose own charge is then the rest.
    is_part: bool = Field(default=False, exclude_if=lambda is_part: not is_part)


class CallUntied(Record):
    """A model call of the app's, charged already, that belongs to none of the cases."""

    type: Literal["untied"] = "untied"
    role: str | None  # None: it is a copy, and was paid for in another folder
    evaluation: int | None  # that the app was started for
    tokens: int | None  # these two: None where they were not measured
    usd: float | None


class ReplyRecorded(Record):
    """A reply in the middle of a step of several calls, so that resuming need not pay again."""

    type: Literal["reply"] = "reply"
    key: str
    text: str


class ReplySimulated(Record):
    """What the simulator said to one history in one pass, so that every version hears the same."""

    type: Literal["simulated"] = "simulated"
    key: str
    text: str


class NotesUsed(Record):
    type: Literal["notes_used"] = "notes_used"
    seen: int  # note entries so far
    role: str
    iteration: int


class ScoringRevised(Record):
    """The notes that the judge is given. Only scores of one revision are compared."""

    type: Literal["rubric"] = "rubric"
    number: int
    notes: list[str]


class JudgeChecked(Record):
    type: Literal["judge_probe"] = "judge_probe"
    probe: Literal["reference", "empty", "other_answer", "repeat"]
    case: str
    score: float | None
    justification: str = ""
    passed: bool


class EvaluationOpened(Record):
    """Opens an evaluation, or gives an open one more passes or a new scoring revision."""

    type: Literal["evaluation"] = "evaluation"
    number: int
    sha: str
    split: Split
    purpose: Purpose = "score"
    version: int | None = None  # None in upstream's runs, where the commit says which
    cases: list[str] | None = None  # None: the whole split
    iteration: int
    case_count: int
    passes: int
    scoring_revision: ScoringRevision = 0


class OutputRecorded(Record):
    type: Literal["output"] = "output"
    evaluation: int
    case: str
    rep: int
    output: Json = None
    trace: Json = None
    error: str | None = None
    seconds: float = 0.0
    ended_ms: int = 0
    cost_usd: float | None = None  # these three: None where the app does not say
    input_tokens: int | None = None
    output_tokens: int | None = None
    conversation: ConversationCounts | None = None  # None where the app answered once
    calls: list[SeenCall] | None = None  # to models, as `without_repeats` gives them
    untied: int | None = None  # how many calls that belong to no case were made beside it
    is_masked: bool | None = None  # its output or its trace held a key

    def usage(self, kind: UsageKind) -> float | None:
        if kind != "tokens":
            return self.seconds if kind == "latency" else self.cost_usd
        counts = [each for each in (self.input_tokens, self.output_tokens) if each is not None]
        return sum(counts) if counts else None


class ScoreRecorded(Record):
    type: Literal["score"] = "score"
    evaluation: int
    case: str
    rep: int
    scoring_revision: ScoringRevision = 0
    score: float | None = None
    justification: str = ""
    error: str | None = None
    raw_reply: str | None = None  # kept when it held no usable score
    metrics: dict[str, float] | None = Field(default=None, alias="guardrails")  # by name
    reasons: dict[str, str] | None = None  # for each of those, or the cause for having none


PREVIOUS = -1  # the number of the evaluation that `PreviousFound` opens


class PreviousFound(Record):
    """The last evaluation with these cases and this scorer. Copies of its results follow."""

    type: Literal["previous"] = "previous"
    run_id: str
    time: str
    passes: int
    metrics: list[str]  # those that it measured in the same way


class PreviousResult(Record):
    type: Literal["previous_result"] = "previous_result"
    output: OutputRecorded
    score: ScoreRecorded | None = None


class AppChanged(Record):
    """Between the two versions that are compared. An empty diff means that nothing has."""

    type: Literal["app_changed"] = "app_changed"
    diff: str


class ErrorsCleared(Record):
    """One pass's unscored cases are to be tried again."""

    type: Literal["errors_cleared"] = "errors_cleared"
    evaluation: int
    rep: int
    after_check: bool = False  # easy cases had just shown that nothing is down


class Calibrated(Record):
    type: Literal["calibrated"] = "calibrated"
    calibration: Calibration
    pass_at: float | None = None  # set where the pilot showed that the default cannot be meant


class IterationStarted(Record):
    type: Literal["iteration"] = "iteration"
    iteration: int
    time: str


class EditAwaited(Record):
    """The loop waits for a person to edit these files and send `edit_done`."""

    type: Literal["edit_awaited"] = "edit_awaited"
    folder: str
    files: list[str]


class VersionAdded(Record):
    """A version that no `ChangeProposed` makes, or the baseline with a name."""

    type: Literal["version"] = "version"
    version: Version


class ChangeProposed(Record):
    """Makes a version out of the best one, or out of its trial's parent.

    A trial has a second one if its change was moved onto a stack that had grown meanwhile.
    """

    type: Literal["proposed"] = "proposed"
    iteration: int
    sha: str
    summary: str
    author: str
    diff: str
    trial: int | None = None
    parent: int | None = None  # None: the one that its trial began with
    quoted: list[str] = []  # of a trial: the validation cases that it quotes


class TrialStarted(Record):
    type: Literal["trial"] = "trial"
    number: int
    iteration: int
    time: str
    parent: int
    target_key: str | None = None
    target: str | None = None
    target_cases: list[str] = []
    target_size: float = 0.0
    edits_seen: int = 0


class TrialEnded(Record):
    type: Literal["trial_ended"] = "trial_ended"
    number: int
    findings: Findings
    error: str | None = None


class TrialsStacked(Record):
    """The trials that are the iteration's change. A later one of the same iteration replaces it."""

    type: Literal["stacked"] = "stacked"
    iteration: int
    trials: list[int]
    shas: list[str]  # of those trials, each on top of the one before
    dropped: dict[int, DropCause] = {}
    diff: str  # from the best version


class HarmTraced(Record):
    type: Literal["traced"] = "traced"
    iteration: int
    effects: list[TracedEffect]


class IterationDecided(Record):
    type: Literal["decided"] = "decided"
    row: IterationRow


class Rejudged(Record):
    """Notes changed the judge, so the best version's stored outputs were scored again."""

    type: Literal["rejudged"] = "rejudged"
    iteration: int
    scoring_revision: ScoringRevision
    before: float
    after: float


class LoopEnded(Record):
    type: Literal["loop_ended"] = "loop_ended"
    stop_reason: str


class KeptAsStored(Record):
    """What an older log recorded, where today's has no event for it. Only `upgrade` makes one."""

    type: Literal["as_stored"] = "as_stored"
    published: dict[str, Json]  # keys of config.json
    bases: dict[int, Basis] = {}  # by iteration


class HeldOutOpened(Record):
    type: Literal["held_out_opened"] = "held_out_opened"
    scoring_revision: ScoringRevision


class RunConcluded(Record):
    type: Literal["concluded"] = "concluded"
    result: FinalResult


class AttemptsRemembered(Record):
    """Those of the run that this one was started from."""

    type: Literal["remembered"] = "remembered"
    attempts: list[EarlierAttempt]


class ProposerRemarked(Record):
    type: Literal["remark"] = "remark"
    remark: Remark


class RequestHandled(Record):
    type: Literal["handled"] = "handled"
    number: int


Event: TypeAlias = (
    RunCreated
    | StatusChanged
    | SettingsChanged
    | PauseChanged
    | PhaseEntered
    | Noticed
    | BackendRecorded
    | CallStarted
    | CallCharged
    | CallUntied
    | ReplyRecorded
    | ReplySimulated
    | NotesUsed
    | ScoringRevised
    | JudgeChecked
    | EvaluationOpened
    | OutputRecorded
    | ScoreRecorded
    | PreviousFound
    | PreviousResult
    | AppChanged
    | ErrorsCleared
    | Calibrated
    | CensusOpened
    | CaseDescribed
    | CensusGrouped
    | PeriodsCut
    | CensusCarried
    | IterationStarted
    | EditAwaited
    | VersionAdded
    | ChangeProposed
    | TrialStarted
    | TrialEnded
    | TrialsStacked
    | HarmTraced
    | IterationDecided
    | Rejudged
    | LoopEnded
    | KeptAsStored
    | HeldOutOpened
    | RunConcluded
    | AttemptsRemembered
    | ProposerRemarked
    | RequestHandled
)

# Looked up by name, since a validator for the whole union would slow every start.
_BY_TYPE: dict[bytes, type[Event]] = {
    each.model_fields["type"].default.encode(): each for each in get_args(Event)
}
_TYPE = re.compile(rb'\{\s*"type":\s*"(\w+)"')


def type_of(line: bytes) -> bytes:
    """Without parsing the rest of the line. Empty where it begins with none."""
    return found[1] if (found := _TYPE.match(line)) else b""


def parse_event(line: bytes) -> Event:
    """Raises `ValueError`."""
    if (name := type_of(line)) not in _BY_TYPE:
        raise ValueError("the line does not begin with a known type of event")
    return _BY_TYPE[name].model_validate_json(line)
