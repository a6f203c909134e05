"""What the run was asked to do, what it spent, and what its numbers rest on."""

from textual.app import ComposeResult
from textual.content import Content

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.buckets import in_force
from llmobs_tui.engine.results.wording import spend_in_words
from llmobs_tui.engine.store.events import JudgeChecked
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    MUTED,
    Fact,
    facts,
    hang,
    line,
    moment,
    plain,
    section,
    stacked,
    warning,
)
from llmobs_tui.tui.text.panel import Document
from llmobs_tui.tui.widgets.banner import all_warnings
from llmobs_tui.tui.widgets.case_actions import agreement_in_words
from llmobs_tui.tui.widgets.census_actions import bucket_names, edit_in_words
from llmobs_tui.tui.widgets.session import Page, RunSession

_PROBES = {
    "reference": "passes the reference",
    "empty": "fails an empty answer",
    "other_answer": "fails another case's answer",
    "repeat": "repeats its own score",
}


class DetailsPage(Page):
    HELP = """On the left, what happened: warnings, spending by role, the checks of the judge and
    your edits. On the right, how the run was set up and where its cases came from."""

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._record, self._setup = Document("Record"), Document("Setup")

    def compose(self) -> ComposeResult:
        yield self._record
        yield self._setup

    def take_focus(self) -> None:
        self._record.focus()

    def sync(self) -> None:
        session, state = self.session, self.session.state
        notices = [plain(each.message) for each in state.notices.values() if each.level == "info"]
        record = [
            section("Warnings", *map(warning, all_warnings(state))),
            section("Spending", _spending(state)),
            section("Judge", *_judge(session)),
            section("Good to know", *(hang("· ", notice) for notice in notices)),
            section("Your edits", *_edits(session)),
        ]
        self._record.show(stacked(record, gap=1) or Content.styled("Nothing recorded.", MUTED))
        self._setup.show(stacked(_setup(state), gap=1))


def _spending(state: RunState) -> Content:
    budget = state.config.get("budget")
    budget = budget if isinstance(budget, dict) else {}
    calls, usd = budget.get("max_calls"), budget.get("max_usd")
    caps = [
        f"{state.calls:,} of {calls:,} calls" if isinstance(calls, int) else "",
        f"${state.usd:,.2f} of ${usd:,.2f}" if isinstance(usd, int | float) else "",
    ]
    by_role = [(role, spend_in_words(spend)) for role, spend in state.spend.items()]
    return facts([*by_role, ("budget", ", ".join(filter(None, caps)))])


def _judge(session: RunSession) -> list[Content | str]:
    state = session.state
    if not state.created.judged:
        return []
    lines: list[Content | str] = []
    for probe, words in _PROBES.items():
        if tried := [each for each in state.judge_checks if each.probe == probe]:
            failed = [each for each in tried if not each.passed]
            mark = Content.styled("✗ ", BAD) if failed else Content.styled("✓ ", GOOD)
            lines.append(hang(mark, f"{words}: {len(tried) - len(failed)} of {len(tried)}"))
            lines += map(_failed_probe, failed)
    return [*lines, agreement_in_words(session)]


def _failed_probe(probe: JudgeChecked) -> Content:
    score = "no score" if probe.score is None else f"{probe.score:g}"
    return hang("  ", line(f"{probe.case} got {score}. {probe.justification}", MUTED))


def _edits(session: RunSession) -> list[Content]:
    edits, names = session.entries.edits, bucket_names(session)
    standing = {edit.number for edit in in_force(edits)}
    lines = []
    for edit in edits:
        undone = " (undone)" * (edit.action != "undo" and edit.number not in standing)
        text = line(edit_in_words(edit, names) + undone) + " " + moment(edit.time)
        lines.append(hang(Content.styled(f"{edit.number} ", MUTED), text))
    return lines


def _setup(state: RunState) -> list[Content]:
    created, calibration = state.created, state.calibration
    direction = "higher" if created.maximize else "lower"
    sealed = ", sealed" * (state.final is None and state.created.kind == "experiment")
    cases = [
        f"{created.val_count:,} validation" * bool(created.val_count),
        f"{created.test_count:,} held out{sealed}" * bool(created.test_count),
    ]
    run: list[Fact] = [
        ("Id", line(created.id)),
        ("Started", moment(created.time)),
        ("Cases", ", ".join(filter(None, cases))),
        ("Score", f"{direction} is better; passes at {created.pass_at:g}"),
        (
            "Passes",
            f"{calibration.runs}; pilot spread {calibration.pilot_stdev:.3f}"
            if calibration
            else None,
        ),
        ("Baseline", line(f"{created.base_branch or ''} {(created.start_sha or '')[:10]}")),
        ("Branch", line(created.branch or "")),
        ("Files", plain("\n".join(created.files))),
    ]
    grouped_by = state.censuses[-1].grouped_by if state.censuses else None
    models = [*created.models.items(), ("grouped by", grouped_by or "")]
    return [
        section("Goal", plain(created.goal)),
        section("Evaluators", plain(created.evaluators)),
        section("Datadog", _backend(state)),
        section("Run", facts(run)),
        section("Models", facts((role, line(name)) for role, name in models)),
    ]


def _backend(state: RunState) -> Content | None:
    if (backend := state.backend) is None:
        return None
    fell_back = warning("yes, after a call failed") if backend.backend_fallback else "no"
    traces = state.created.trace_ids
    return facts(
        [
            ("Backend", line(f"{backend.backend_used} {backend.backend_version or ''}")),
            ("Fallback", fell_back),
            ("Data", plain(backend.data_note or "")),
            ("Traces", counted(len(traces), "trace") * bool(traces)),
            ("Experiment", line(backend.experiment_id or "")),
        ]
    )
