"""A run's state, and the one function that folds events into it. Nothing here touches a file."""

from dataclasses import dataclass, field

from pydantic import ValidationError

from llmobs_tui.engine.core.case import Objective, Split
from llmobs_tui.engine.core.config.experiment import (
    BudgetConfig,
    CensusConfig,
    Config,
    ConversationConfig,
    DataConfig,
    GateConfig,
    NamedMetric,
    ScorerConfig,
    SearchConfig,
)
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import FinalResult, IterationRow, Version
from llmobs_tui.engine.core.stats import Calibration
from llmobs_tui.engine.core.trial import EarlierAttempt, Remark, Trial
from llmobs_tui.engine.core.values import Json, Record
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.census import CensusRound, fold_census
from llmobs_tui.engine.store.evaluation import Evaluation, Pass, Slots


class StoredSettings(Record):
    """Of a stored config, what is read back. Each kind of folder stores only some of these."""

    local_dataset_path: str | None = None
    dataset_id: str | None = None
    ml_app: str | None = None
    datadog_backend: str = Config.model_fields["datadog_backend"].default
    max_runs: int = Config.model_fields["max_runs"].default
    single_pass: bool = False
    concurrency: int = Config.model_fields["concurrency"].default
    seed: int = 0
    domain_notes: list[str] = []
    metrics: list[NamedMetric] = []
    gate: GateConfig | None = None
    conversation: ConversationConfig | None = None
    data: DataConfig = DataConfig()
    scorer: ScorerConfig = ScorerConfig()
    budget: BudgetConfig = BudgetConfig()
    census: CensusConfig = CensusConfig()
    search: SearchConfig | None = None
    model_flags: dict[str, str] = {}  # of a census, as given on its command line
    logs: list[str] = []  # of a census: what it read, and the file that --labels named
    labels: str | None = None
    follows_review: bool = False  # it holds only what was labelled, and grows with that
    has_trend: bool = False  # it is cut into periods, or goes on from an earlier one
    fail_if_worse: bool = False
    score_column: str | None = None  # these three: for a later census to go on as this one did
    rubric_path: str | None = None
    config_notes: list[str] | None = None  # those of `domain_notes` that the config gave


@dataclass
class Spend:
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0
    estimated_usd: float = 0.0  # the part of `usd` that is a guess
    priced: int = 0  # calls whose cost is in `usd`
    unpriced: int = 0  # calls that used tokens at an unknown price
    max_call_usd: float = 0.0
    seen: int = 0  # calls to models, inside those of a function


@dataclass(frozen=True)
class Stack:
    trials: list[int]
    version: Version
    diff: str


@dataclass
class RunState:
    created: ev.RunCreated
    config: dict[str, Json]
    max_iterations: int | None
    status: ev.Status = "running"
    status_reason: str = ""
    paused: bool = False
    phase: ev.PhaseEntered | None = None
    phase_done: int = 0
    notices: dict[str, ev.Noticed] = field(default_factory=dict)
    backend: ev.BackendRecorded | None = None
    spend: dict[str, Spend] = field(default_factory=dict)
    calls: int = 0
    replies: dict[str, str] = field(default_factory=dict)
    simulated: dict[str, str] = field(default_factory=dict)
    notes_used: list[ev.NotesUsed] = field(default_factory=list)
    scoring_revisions: list[ev.ScoringRevised] = field(
        default_factory=lambda: [ev.ScoringRevised(number=0, notes=[])]
    )
    judge_checks: list[ev.JudgeChecked] = field(default_factory=list)
    slots: Slots = field(default_factory=Slots)
    versions: list[Version] = field(default_factory=list)  # by number
    evaluations: dict[int, Evaluation] = field(default_factory=dict)
    previous: tuple[ev.PreviousFound, Evaluation] | None = None
    app_diff: str | None = None
    calibration: Calibration | None = None
    pilot_revision: int = 0  # that the calibration's scores were made under
    censuses: list[CensusRound] = field(default_factory=list)
    periods: ev.PeriodsCut | None = None
    carried: ev.CensusCarried | None = None
    started: dict[int, ev.IterationStarted] = field(default_factory=dict)
    awaited_edit: ev.EditAwaited | None = None
    changes: dict[int, ev.ChangeProposed] = field(default_factory=dict)  # each iteration's stack
    trials: list[Trial] = field(default_factory=list)
    trial_changes: dict[int, ev.ChangeProposed] = field(default_factory=dict)  # by trial
    # By iteration: its accepted trials; those left after a trace; the first again, if better.
    stacks: dict[int, list[Stack]] = field(default_factory=dict)
    traces: dict[int, ev.HarmTraced] = field(default_factory=dict)
    rows: list[IterationRow] = field(default_factory=list)
    rejudged: list[ev.Rejudged] = field(default_factory=list)
    stop_reason: str | None = None
    as_stored: dict[str, Json] = field(default_factory=dict)
    held_out: ev.HeldOutOpened | None = None
    final: FinalResult | None = None
    remembered: list[EarlierAttempt] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    handled_requests: set[int] = field(default_factory=set)

    @classmethod
    def begin(cls, created: ev.RunCreated) -> "RunState":
        baseline = Version(number=0, sha=created.start_sha or "")
        return cls(created, created.config, created.max_iterations, versions=[baseline])

    @property
    def searches(self) -> bool:
        """It tries changes, and ends in a verdict on held-out cases."""
        return self.created.mode == "search"

    @property
    def has_scorecard(self) -> bool:
        """It scores given versions side by side, and may fail a gate."""
        return self.created.mode == "evaluate"

    @property
    def calls_app(self) -> bool:
        return self.created.mode != "read"

    @property
    def compares_two(self) -> bool:
        """Two commits, or the results of two folders."""
        return self.has_scorecard and self.created.kind != "evaluation"

    @property
    def is_ours(self) -> bool:
        """Otherwise it was read from upstream's files, and has no event log."""
        return self.created.kind != "foreign"

    @property
    def is_census(self) -> bool:
        """Its cases are rows of logs: each has one output, and a review can add more."""
        return self.created.kind == "census"

    @property
    def settings(self) -> StoredSettings:
        try:
            return StoredSettings.model_validate(self.config)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise InputError(f"events.jsonl has no readable {key} among its settings.") from None

    @property
    def checkout_sha(self) -> str:
        """What the user's files were, and so what `apply` takes the difference from."""
        return self.created.checkout_sha or self.versions[0].sha

    @property
    def is_done(self) -> bool:
        return self.final is not None or self.status == "completed"

    @property
    def objective(self) -> Objective:
        return Objective(self.created.maximize, self.created.pass_at)

    @property
    def scoring_revision(self) -> ev.ScoringRevised:
        return self.scoring_revisions[-1]

    @property
    def iteration(self) -> int:
        """The one under way, or else the last."""
        return max(self.started, default=self.rows[-1].iteration if self.rows else 0)

    @property
    def kept(self) -> list[IterationRow]:
        """The baseline and each kept change. The last is the best on validation."""
        return [row for row in self.rows if row.decision in ("baseline", "kept")]

    @property
    def best_row(self) -> IterationRow:
        """Raises `LookupError` before the baseline is measured."""
        return self.kept[-1]

    @property
    def best(self) -> Version:
        """The version that the next change starts from."""
        measured = [row for row in self.kept if row.evaluation is not None]
        return self.evaluation_of(measured[-1]).version if measured else self.versions[0]

    @property
    def best_evaluation(self) -> Evaluation:
        return self.evaluation_of(self.best_row)

    @property
    def aim(self) -> Trial | None:
        """What holds the latest target: the last trial of the current iteration."""
        return next(reversed(self.trials_of(self.iteration)), None)

    @property
    def open_trials(self) -> list[Trial]:
        """The first is the one that is probed next."""
        return [trial for trial in self.trials if trial.outcome == "open"]

    @property
    def usd(self) -> float:
        return sum(spend.usd for spend in self.spend.values())

    @property
    def uncounted_calls(self) -> dict[str, int]:
        """By role, the calls whose cost is unknown, and so not in `usd`."""
        app, proposer = (self.config.get(key) for key in ("app", "proposer"))
        # A program that never gives a cost has no charges. A model's call without one was refused.
        programs = {
            "app": isinstance(app, dict) and not app.get("prompt"),
            "proposer": isinstance(proposer, dict) and proposer.get("command"),
        }
        counts = {
            role: spend.calls if programs.get(role) and not spend.priced else spend.unpriced
            for role, spend in self.spend.items()
        }
        return {role: count for role, count in counts.items() if count}

    @property
    def warnings(self) -> list[str]:
        return [notice.message for notice in self.notices.values() if notice.level == "warning"]

    @property
    def judge_changes(self) -> dict[int, ev.Rejudged]:
        """By the first iteration under each new judge, how the best so far was judged again."""
        changes: dict[int, ev.Rejudged] = {}
        for event in self.rejudged:
            later = (row for row in self.rows if row.iteration > event.iteration)
            if first := next(
                (row for row in later if row.scoring_revision == event.scoring_revision), None
            ):
                changes.setdefault(first.iteration, event)
        return changes

    def best_before(self, iteration: int) -> IterationRow:
        return [row for row in self.kept if row.iteration < iteration][-1]

    def trials_of(self, iteration: int) -> list[Trial]:
        """Empty where the iteration had none, as in upstream's runs."""
        return [trial for trial in self.trials if trial.iteration == iteration]

    def trial(self, number: int) -> Trial:
        return self.trials[number - 1]

    def version_of(self, trial: Trial) -> Version:
        """As it was proposed and probed."""
        if trial.version is None:
            raise LookupError(f"Trial {trial.number} has no proposal.")
        return self.versions[trial.version]

    def evaluation_of(self, row: IterationRow) -> Evaluation:
        if row.evaluation is None:
            raise LookupError(f"Iteration {row.iteration} measured nothing.")
        return self.evaluations[row.evaluation]

    def version_at(self, sha: str) -> Version | None:
        return next((each for each in reversed(self.versions) if each.sha == sha), None)

    def passes_of(self, row: IterationRow) -> list[Pass]:
        """The evidence for a row's numbers, as it stood when the row was decided."""
        if row.evaluation is None:
            return []
        return self.evaluations[row.evaluation].by_revision[row.scoring_revision][: row.runs]

    def find_evaluation(
        self, version: Version, split: Split = "val", purpose: ev.Purpose = "score"
    ) -> Evaluation | None:
        for evaluation in self.evaluations.values():
            opened = evaluation.opened
            if (opened.purpose, opened.split, evaluation.version) == (purpose, split, version):
                return evaluation
        return None

    def first_use_of(self, note_number: int) -> ev.NotesUsed | None:
        return next((use for use in self.notes_used if use.seen >= note_number), None)


def fold(state: RunState, event: ev.Event, offset: int) -> None:
    """Apply the event that stands at `offset` in the log. In place: logs run to millions."""
    # `type` is matched rather than the class, because isinstance is slow on pydantic models.
    match event.type:
        case "call":
            _spend_of(state, event.role).calls += 1
            state.calls += 1
        case "output":
            state.evaluations[event.evaluation].passes[event.rep].add_output(event, offset)
            state.phase_done += event.error is not None
        case "score":
            passes = state.evaluations[event.evaluation].by_revision[event.scoring_revision]
            passes[event.rep].add_score(event, offset)
            state.phase_done += 1
        case "charge":
            _charge(_spend_of(state, event.role), event)
        case "untied":
            if event.role and event.usd is None:
                _spend_of(state, event.role).unpriced += 1
            if event.evaluation is not None:
                _numbered(state, event.evaluation).passes[0].add_untied(event)
        case "previous":
            state.previous = event, _previous(state, event)
        case "previous_result":
            earlier = _numbered(state, ev.PREVIOUS).passes[event.output.rep]
            earlier.add_output(event.output, offset)
            if event.score:
                earlier.add_score(event.score, offset)
        case "app_changed":
            state.app_diff = event.diff
        case "described":
            fold_census(state.censuses, event)
            state.phase_done += state.phase is not None and state.phase.phase == "describing"
        case "status":
            state.status, state.status_reason = event.status, event.reason
            state.paused, state.awaited_edit = False, None
        case "settings":
            state.config, state.max_iterations = event.config, event.max_iterations
        case "pause":
            state.paused = event.paused
        case "phase":
            state.phase, state.phase_done = event, event.done
        case "notice":
            state.notices[event.key] = event
        case "backend":
            state.backend = event
        case "reply":
            state.replies[event.key] = event.text
        case "simulated":
            state.simulated[event.key] = event.text
        case "notes_used":
            state.notes_used.append(event)
        case "rubric":
            state.scoring_revisions.append(event)
        case "judge_probe":
            state.judge_checks.append(event)
            state.phase_done += 1
        case "evaluation" if event.number in state.evaluations:
            state.evaluations[event.number].reopen(event)
            if state.is_census:
                state.created = state.created.replace(val_count=event.case_count)
        case "evaluation":
            _open_evaluation(state, event)
        case "errors_cleared":
            state.evaluations[event.evaluation].passes[event.rep].clear_errors(event.after_check)
        case "calibrated":
            state.calibration, state.pilot_revision = (
                event.calibration,
                state.scoring_revision.number,
            )
            if event.pass_at is not None:
                state.created = state.created.replace(pass_at=event.pass_at)
        case "census":
            fold_census(state.censuses, event, state.created.buckets, state.carried)
        case "periods":
            state.periods = event
        case "carried":
            state.carried = event
        case "grouped":
            fold_census(state.censuses, event)
            state.replies.clear()
        case "iteration":
            state.started[event.iteration] = event
        case "edit_awaited":
            state.awaited_edit = event
        case "version":
            state.versions[event.version.number : event.version.number + 1] = [event.version]
        case "trial":
            fields = event.model_dump(exclude={"type", "time"})
            state.trials.append(Trial(**fields, scoring_revision=state.scoring_revision.number))
        case "proposed" if event.trial is not None:
            parent = state.trial(event.trial).parent if event.parent is None else event.parent
            version = _add_version(state, event.sha, parent)
            fields = event.model_dump(include={"sha", "summary", "author", "quoted"})
            _update(state, event.trial, version=version.number, parent=parent, **fields)
            state.trial_changes[event.trial] = event
            state.awaited_edit = None
        case "trial_ended":
            cause = event.findings.cause
            outcome = "dropped" if cause else "accepted"
            ending = {"findings": event.findings, "error": event.error}
            _update(state, event.number, outcome=outcome, cause=cause, **ending)
            _update(state, event.number, evaluations_seen=len(state.evaluations))
            state.awaited_edit = None
            if all(each.version is not None for each in state.open_trials):
                state.replies.clear()
        case "stacked":
            _stack(state, event)
        case "traced":
            state.traces[event.iteration] = event
            for effect in event.effects:
                _update(state, effect.trial, traced=effect)
        case "proposed":
            _add_version(state, event.sha, state.best.number)
            state.changes[event.iteration] = event
            state.awaited_edit = None
        case "decided":
            state.rows.append(event.row)
            state.awaited_edit = None
            state.replies.clear()
        case "rejudged":
            state.rejudged.append(event)
        case "loop_ended":
            state.stop_reason = event.stop_reason
        case "as_stored":
            state.as_stored |= event.published
            for iteration, basis in event.bases.items():
                state.rows[iteration] = state.rows[iteration].replace(basis=basis)
        case "held_out_opened":
            state.held_out = event
        case "concluded":
            state.final = event.result
        case "remembered":
            state.remembered = event.attempts
        case "remark":
            state.remarks.append(event.remark)
        case "handled":
            state.handled_requests.add(event.number)


def _open_evaluation(state: RunState, event: ev.EvaluationOpened) -> None:
    # A run has thousands of small samples, which must not each make room for every case.
    slots = Slots() if event.purpose in ev.SAMPLES else state.slots
    state.evaluations[event.number] = Evaluation(event, _version_of(state, event), slots)
    if event.purpose in ("probe", "repeat") and state.open_trials:
        trial, field = state.open_trials[0], f"{event.purpose}s"
        _update(state, trial.number, **{field: [*getattr(trial, field), event.number]})


def _previous(state: RunState, found: ev.PreviousFound) -> Evaluation:
    opened = ev.EvaluationOpened(
        number=ev.PREVIOUS,
        sha="",
        split="val",
        iteration=0,
        case_count=state.created.val_count,
        passes=found.passes,
    )
    return Evaluation(opened, Version(number=ev.PREVIOUS, sha="", name="previous"), state.slots)


def _numbered(state: RunState, number: int) -> Evaluation:
    if state.previous and number == ev.PREVIOUS:
        return state.previous[1]
    return state.evaluations[number]


def _add_version(state: RunState, sha: str, parent: int | None) -> Version:
    state.versions.append(Version(number=len(state.versions), sha=sha, parent=parent))
    return state.versions[-1]


def _update(state: RunState, trial: int, **changes: Json) -> None:
    state.trials[trial - 1] = state.trial(trial).replace(**changes)


def _stack(state: RunState, event: ev.TrialsStacked) -> None:
    tip = state.best
    for number, sha in zip(event.trials, event.shas, strict=False):
        proposed = state.version_of(state.trial(number))
        tip = proposed if proposed.sha == sha else _add_version(state, sha, tip.number)
        _update(state, number, sha=sha, outcome="accepted", cause=None)
    for number, cause in event.dropped.items():
        _update(state, number, outcome="dropped", cause=cause)
    state.stacks.setdefault(event.iteration, []).append(Stack(event.trials, tip, event.diff))
    changes = [state.trial_changes[number] for number in event.trials]
    state.changes[event.iteration] = ev.ChangeProposed(
        iteration=event.iteration,
        sha=tip.sha,
        summary="\n".join(each.summary for each in changes),
        author=", ".join(dict.fromkeys(each.author for each in changes)),
        diff=event.diff,
    )


def _version_of(state: RunState, opened: ev.EvaluationOpened) -> Version:
    if opened.version is not None:
        return state.versions[opened.version]
    return state.version_at(opened.sha) or _add_version(state, opened.sha, None)


def _spend_of(state: RunState, role: str) -> Spend:
    return state.spend.get(role) or state.spend.setdefault(role, Spend())


def _charge(spend: Spend, event: ev.CallCharged) -> None:
    spend.input_tokens += event.input_tokens
    spend.output_tokens += event.output_tokens
    spend.usd += event.usd or 0.0
    spend.estimated_usd += (event.usd or 0.0) if event.estimated else 0.0
    if event.is_part:
        spend.seen += 1
    elif event.usd is None:
        spend.unpriced += 1
    else:
        spend.priced += 1
        spend.max_call_usd = max(spend.max_call_usd, event.usd)


def pass_of(state: RunState, census: CensusRound) -> Pass | None:
    """None where a foreign census came without them."""
    opened = census.opened
    if opened.evaluation is None:
        return None
    return state.evaluations[opened.evaluation].by_revision[opened.scoring_revision][opened.rep]
