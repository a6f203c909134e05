"""A run's spending, warnings, notes and provenance, as screens and reports word them."""

import re
from dataclasses import dataclass

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.template import toml_value
from llmobs_tui.engine.core.messages import at
from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.core.stats import Calibration
from llmobs_tui.engine.core.values import counted, listed
from llmobs_tui.engine.core.wording import dollars, format_number
from llmobs_tui.engine.models.estimate import Estimate
from llmobs_tui.engine.store.evaluation import models_of
from llmobs_tui.engine.store.events import JudgeChecked, Noticed
from llmobs_tui.engine.store.state import RunState, Spend
from llmobs_tui.engine.store.view import RunView

NEW_JUDGE = "Notes changed the judge"
FROM_PROPOSER = "From the proposer"
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")
_SANITY_CHECKS = {
    "reference": "passes the reference",
    "empty": "fails an empty answer",
    "other_answer": "fails another case's answer",
    "repeat": "repeats its own score",
}


def iteration_name(iteration: int) -> str:
    return f"iteration {iteration}" if iteration else "baseline"


def format_time(timestamp: str) -> str:
    """A stored time, to the second, in UTC as it was stored."""
    return f"{timestamp[:19].replace('T', ' ')} UTC" if timestamp else ""


def warnings_of(state: RunState) -> list[str]:
    """Only a log says which warnings were settled after the verdict."""
    frozen = state.final.warnings if state.final and not state.is_ours else []
    remarks = remarks_of(state)
    return [each for each in dict.fromkeys([*frozen, *state.warnings]) if each not in remarks]


def config_warnings_of(state: RunState) -> list[str]:
    """Those that are the same in every job of that config, and no news of this one."""
    return [notice.message for key, notice in state.notices.items() if key.startswith("config-")]


def is_remark(notice: Noticed) -> bool:
    return notice.key.startswith("proposer-") and notice.level == "warning"


def remarks_of(state: RunState) -> list[str]:
    """What the proposer said back, each naming its speaker. It is no finding of the run."""
    return [notice.message for notice in state.notices.values() if is_remark(notice)]


def footnotes_of(state: RunState) -> list[str]:
    """What is good to know, and no warning."""
    return [notice.message for notice in state.notices.values() if notice.level == "info"]


def eta(state: RunState) -> str:
    """For the present phase, at the rate that it has kept so far."""
    phase = state.phase
    if phase is None or not phase.done < state.phase_done < phase.total:
        return ""
    elapsed = (clock.epoch_ms(clock.now()) - clock.epoch_ms(phase.time)) / 1000
    left = elapsed / (state.phase_done - phase.done) * (phase.total - state.phase_done)
    minutes, seconds = divmod(max(1, round(left)), 60)
    if minutes >= 60:
        return f"ETA {minutes // 60}h{minutes % 60:02}"
    return f"ETA {minutes}m{seconds:02}" if minutes else f"ETA {seconds}s"


def estimated_cost(estimate: Estimate) -> str:
    if estimate.usd is not None:
        return f"about {dollars(estimate.usd)}" if estimate.usd else "none"
    unknown = f"unknown ({', '.join(estimate.unpriced)})"
    if known := sum(estimate.usd_by_role.values()):
        return f"about {dollars(known)} + {unknown}"
    return unknown


def _shows_dollars(state: RunState) -> bool:
    return any(spend.priced or spend.usd for spend in state.spend.values())


def _known_cost(state: RunState) -> str:
    return dollars(state.usd) + (" + unknown" if state.uncounted_calls else "")


def total_cost(state: RunState) -> str:
    """Of all roles together. Empty where no call has used tokens."""
    if _shows_dollars(state):
        return _known_cost(state)
    return "price unknown" if any(spend.unpriced for spend in state.spend.values()) else ""


def _spend(spend: Spend, unpriced: int) -> str:
    parts = [counted(spend.calls, "call")]
    if spend.seen:
        parts.append(counted(spend.seen, "model call"))
    if tokens := spend.input_tokens + spend.output_tokens:
        parts.append(counted(tokens, "token"))
    if spend.priced or spend.usd:
        parts.append(dollars(spend.usd))
    if spend.estimated_usd:
        parts.append(f"of which {dollars(spend.estimated_usd)} estimated")
    if unpriced:
        parts.append(f"price unknown for {unpriced:,}" if spend.priced else "price unknown")
    return ", ".join(parts)


def spending_of(state: RunState) -> list[tuple[str, str]]:
    """By role."""
    uncounted = state.uncounted_calls if _shows_dollars(state) else {}
    return [
        (role, _spend(spend, uncounted.get(role, spend.unpriced)))
        for role, spend in state.spend.items()
    ]


def budget_used(state: RunState) -> str:
    budget, caps = state.settings.budget, []
    if budget.max_calls is not None:
        caps.append(f"{state.calls:,} of {budget.max_calls:,} calls")
    if budget.max_usd is not None:
        caps.append(f"{_known_cost(state)} of {dollars(budget.max_usd)}")
    return ", ".join(caps)


def sanity_checks_of(state: RunState) -> list[tuple[str, list[str]]]:
    """How the judge did in each kind of check, with each one that it failed."""
    results = []
    for name, words in _SANITY_CHECKS.items():
        if tried := [each for each in state.judge_checks if each.probe == name]:
            failed = [_failed_check(each) for each in tried if not each.passed]
            results.append((f"{words}: {len(tried) - len(failed)} of {len(tried)}", failed))
    return results


def _failed_check(check: JudgeChecked) -> str:
    score = "no score" if check.score is None else f"{check.score:g}"
    return f"{check.case} got {score}. {check.justification}"


@dataclass(frozen=True)
class NoteStatus:
    note: Note  # an upstream run's own notes have numbers below 0
    use: str  # whether models have been given it
    brief_use: str
    is_used: bool = False
    ended_by: str = ""  # of one that a later entry replaced or retracted

    @property
    def is_given(self) -> bool:
        return self.note.number < 0

    @property
    def is_active(self) -> bool:
        return not self.ended_by and self.note.action != "retract"

    @property
    def status(self) -> str:
        return self.ended_by or self.use

    @property
    def brief_status(self) -> str:
        return self.ended_by.partition(" ")[0] or self.brief_use


def notes_of(view: RunView) -> list[NoteStatus]:
    """Every entry, oldest first."""
    state, notes = view.state, view.inbox.read().notes
    # An upstream run's own notes are in its config. Its inbox holds only the reviewer's.
    given = [] if state.is_ours else state.settings.domain_notes
    found = [
        NoteStatus(Note(text=text, number=-index), "the run's own", "the run's own")
        for index, text in enumerate(given, 1)
    ]
    endings = {
        note.replaces: "retracted" if note.action == "retract" else f"replaced by {note.number}"
        for note in notes
    }
    for note in notes:
        if use := state.first_use_of(note.number):
            words = f"in use since iteration {use.iteration}", "in use"
        elif state.is_ours:
            words = "not used yet", "not used"
        else:
            words = "a reviewer's, to import", "to import"
        found.append(NoteStatus(note, *words, use is not None, endings.get(note.number, "")))
    return found


def provenance_of(state: RunState) -> list[tuple[str, str]]:
    """Where the numbers come from. What the run does not record is left out."""
    run, final, calibration = state.created, state.final, state.calibration
    best = final.best_sha if final else ""
    direction = "higher" if run.maximize else "lower"
    has_scores = bool(state.rows) or state.is_ours
    facts = [
        ("Run", run.id),
        ("Started", format_time(run.time)),
        ("Ended by", state.stop_reason),
        ("Cases", _case_counts(state)),
        ("Scored by", _scorer_name(state)),
        ("Criteria", run.evaluators),
        ("Score", f"{direction} is better; passes at {run.pass_at:g}" if has_scores else ""),
        ("Passes", calibration and _pass_counts(calibration)),
        *((role.capitalize(), model) for role, model in run.models.items()),
        (
            "The app calls",
            ", ".join(models_of([p for e in state.evaluations.values() for p in e.passes])),
        ),
        ("Prompt", at(state.config, "app", "prompt")),
        ("Grouped by", state.censuses[-1].grouped_by if state.censuses else ""),
        ("Files", ", ".join(run.files)),
        ("Repository", _CREDENTIALS.sub("", run.repo_url or "")),
        ("Branch" if run.commit else "Base branch", run.base_branch),
        ("Commit", run.commit),
        ("Uncommitted", listed(run.uncommitted, 10) or ("nothing" if run.commit else "")),
        ("Compared with", state.previous[0].run_id if state.previous else ""),
        ("Baseline", run.start_sha),
        ("Best", best),
        ("Branch", run.branch),
        ("Data", state.settings.local_dataset_path or state.settings.dataset_id),
        ("Data digest", run.data_digest),
        ("Experiment", state.backend.experiment_id if state.backend else ""),
    ]
    return [(name, value) for name, value in facts if value]


def _scorer_name(state: RunState) -> str:
    """Empty where the scores come from no [scorer]."""
    if not (state.calls_app and "app" in state.config):
        return ""
    scorer = state.settings.scorer
    if scorer.callable or scorer.usage:
        return scorer.callable or f"the app's {scorer.usage}"
    given = scorer.model_dump(exclude_defaults=True, exclude={"kind", "pass_at", "rubrics"})
    return ", ".join([scorer.kind, *(f"{key} = {toml_value(each)}" for key, each in given.items())])


def _case_counts(state: RunState) -> str:
    run = state.created
    if run.part:
        return f"{run.val_count:,} of {run.out_of:,}"
    if not run.test_count:
        return f"{run.val_count:,}" if run.val_count else ""
    sealed = ", sealed" if state.searches and state.final is None else ""
    return f"{run.val_count:,} for validation, {run.test_count:,} held out{sealed}"


def _pass_counts(pilot: Calibration) -> str:
    if pilot.repeated is None:
        return f"{pilot.runs} of each version; pilot spread {format_number(pilot.pilot_stdev)}"
    words = f"{pilot.runs} in the search, {pilot.final_runs} in the final test"
    noise = f"{pilot.differed or 0:,} of {counted(pilot.repeated, 'repeated case')} changed score"
    return f"{words}; in the pilot, {noise}" if pilot.repeated else words
