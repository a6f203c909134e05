import re

import pytest

from llmobs_tui.engine.core.results import FinalResult, IterationRow
from llmobs_tui.engine.core.stats import Pair, paired_test
from llmobs_tui.engine.core.trial import Findings
from llmobs_tui.engine.reports.report import report_text
from llmobs_tui.engine.reports.summary import run_summary
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.follow import HeadlessProgress
from llmobs_tui.tui.cli.output import print_document
from tests.engine.reports.test_reports import Page
from tests.told import run_of_trials
from tests.tui.screens.story import DIFF, START, Story, ids
from tests.tui.screens.user import LARGE, SMALL, run_app, use

ANSWER = "The proposer says that two references look wrong."


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_of_trials(tmp_path_factory.mktemp("trials"))


@pytest.fixture
def in_a_round(story, tmp_path):
    told = Story(tmp_path / "rounds", config={"search": {"trials": 4}}).with_census()
    told.begin(1, "refund-read-as-card")
    return told


def in_each_medium(view, capsys):
    print_document(summary := run_summary(view))
    html = report_text(view, summary, [], "html")
    main = Page(html.split("<main>")[1].split("</main>")[0]).text
    return capsys.readouterr().out, main, report_text(view, summary, [], "md")


def begin_trial(story, number, summary):
    target = {"target": "refund-read-as-card", "target_cases": sorted(ids(0, 6))}
    change = {"sha": f"c{number}" * 20, "summary": summary, "author": "openai:small", "diff": DIFF}
    story.tell(
        ev.TrialStarted(number=number, iteration=1, time=START, parent=0, **target),
        ev.ChangeProposed(iteration=1, trial=number, **change),
    )


def end_trial(story, number, fixed, cause=None):
    cases, where = sorted(ids(0, 12)), {"evaluation": 10 + number, "rep": 0}
    opened = {"sha": f"c{number}" * 20, "split": "val", "iteration": 1, "passes": 1}
    story.tell(
        ev.EvaluationOpened(
            number=10 + number, purpose="probe", cases=cases, case_count=12, **opened
        ),
        *(ev.OutputRecorded(case=case, output="refund_status", **where) for case in cases),
        *(ev.ScoreRecorded(case=case, score=case in fixed, **where) for case in cases),
        ev.TrialEnded(number=number, findings=Findings(cause=cause, probed=12, fixed=fixed)),
    )


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["80x24", "160x48"])
def test_trials_appear_during_their_round(in_a_round, looks, size):
    async def steps(user):
        await user.sees("6 Trials")
        await user.press("6")
        await user.sees("No trial yet")
        begin_trial(in_a_round, 1, "Lower-case the text.")
        await user.sees("Being probed", "Lower-case the text.")
        end_trial(in_a_round, 1, [], "fixed_none")
        await user.sees("Dropped: it fixed no case")
        begin_trial(in_a_round, 2, "Look for “refund” before “where”.")
        end_trial(in_a_round, 2, sorted(ids(0, 9)))
        facts = ["Accepted into the stack", "fixed 9 and broke 0 in a", "counts are of samples"]
        await looks(user, "round", *facts, "2 trials: 1 accepted, 1 dropped", "0 → ✓ 1")
        await user.press("c")
        await user.sees("Probed ·", "12 of 60")
        await user.press("enter")
        await user.sees("Case t-100 · trial 2", "before ─", "✗ 0", "▸ trial 2", "✓ 1")
        await user.press("left_square_bracket")
        await user.sees("Case t-100 · before")
        await user.press("right_square_bracket")
        await user.sees("▸ trial 2")
        await user.press("escape")
        await user.press("2", "G")
        await user.sees("under way 2 trials", "1 accepted, 1 dropped")

    with in_a_round.folder.driving():
        use(run_app(in_a_round.view()), steps, size)


def test_progress_says_each_trial_once_and_the_proposers_answer_apart(in_a_round, capsys):
    view, progress = RunView.load(in_a_round.folder), HeadlessProgress()
    progress.update(view)
    begin_trial(in_a_round, 1, "Lower-case\nthe text.")
    end_trial(in_a_round, 1, [], "fixed_none")
    in_a_round.tell(ev.Noticed(key="proposer-references", message=ANSWER))
    view.refresh()
    progress.update(view)
    progress.update(view)
    assert capsys.readouterr().err.splitlines() == [
        ANSWER,
        "Trial 1: Dropped: it fixed no case that it was probed on. It fixed 0 and broke 0 in a "
        "sample of 12. Aimed at refund-read-as-card: Lower-case the text.",
    ]
    for text in in_each_medium(view, capsys):
        assert "Dropped: it fixed no case" in text


def test_a_round_of_one_trial_is_shown_as_that_trial(story, capsys):
    story.with_census().begin(1, "refund-read-as-card")
    begin_trial(story, 1, "Lower-case the text.")
    end_trial(story, 1, [], "fixed_none")
    row = IterationRow(iteration=1, decision="no_change", change="Lower-case the text.")
    story.tell(ev.IterationDecided(row=row))

    async def steps(user):
        await user.sees("Census")
        await user.press("2", "G")
        await user.sees("Dropped: it fixed no case", "in a sample of 12", "router.py")
        await user.press("o")
        await user.sees("Diff of iteration 1")

    use(run_app(story.view()), steps, LARGE)
    for text in (texts := in_each_medium(RunView.load(story.folder), capsys)):
        assert "Dropped: it fixed no case" in text and "1 trial" not in text
    assert all('if "refund" in words' in text for text in texts[1:])


def test_an_iteration_leads_to_its_trials_and_its_metrics(finished):
    async def steps(user):
        await user.sees("Improved.")
        await user.press("2", "g", "down")
        await user.sees("price 0.00020 → 0.00040 ✓ at most 0.01: holds", "2 accepted, 2 dropped")
        await user.press("t", "down", "down")
        await user.sees("Trial 3 · iteration 1", "Dropped: its harm outweighs", "to break about")
        await user.press("2", "G", "m", "enter")
        await user.sees("Worst first in price · held-out, best")

    use(run_app(RunView.attach(finished.folder)), steps, LARGE)


def test_the_summary_and_the_reports_have_trials_and_metrics(finished, capsys):
    for text in in_each_medium(finished, capsys):
        assert "4 trials: 2 accepted, 2 dropped" in text and "Expected to fix about" in text
        assert "Dropped: its harm outweighs its gain" in text
        assert text.count("0.00020 → 0.00040") == 2  # the iteration's, and the held-out cases'
    html = report_text(finished, run_summary(finished), [], "html")
    drawer = Page(html.split('aria-label="Trial 3: cases broken in its sample"')[1]).text
    assert re.findall(r"(\w+) score (\d)", drawer)[:2] == [("Before", "1"), ("After", "0")]


def test_what_the_proposer_says_and_the_judges_agreement_are_beside_the_verdict(story, capsys):
    story.concluded().tell(ev.Noticed(key="proposer-references", message=ANSWER))

    async def steps(user):
        await user.sees(f"❝ {ANSWER}", "▲ The judge passed 1 of 2", "The judge is unchecked")
        await user.press("4")
        await user.sees("From the proposer", "Details ▲2")

    use(run_app(story.view()), steps, LARGE)
    for text in in_each_medium(RunView.load(story.folder), capsys):
        assert text.count("look wrong") == 1 and "The judge is unchecked" in text
        assert f"Warning: {ANSWER}" not in text and text.index(ANSWER) < text.index(
            "The judge passed 1 of 2"
        )


def test_small_scores_and_crashes_fixed_with_nothing_measured_do_not_mislead(story, capsys):
    assumed = paired_test([Pair(n, 0.0009, 0.0004 + n / 1e5) for n in range(8)])
    fixed = sorted(ids(0, 8))
    kept = {"decision": "kept", "after_score": 0.0004, "delta": 0.25, "crashes_fixed": fixed}
    final = {"held_out_with_crashes": assumed, "held_out_crashes_fixed": fixed}
    story.tell(
        ev.IterationDecided(row=IterationRow(iteration=0, decision="baseline", after_score=0.0009)),
        ev.IterationDecided(row=IterationRow(iteration=1, with_crashes=assumed, **kept)),
        ev.RunConcluded(result=FinalResult(verdict="improved", **final)),
    ).ended("completed")

    async def steps(user):
        await user.sees("Improved.")
        await user.press("2", "g", "down")
        facts = ["0.00040†", "no case has a score in both", "assumed, not measured", "-0.00046"]
        await user.sees(*facts, "held-out † fixed crashes: 8", without=["no gain", "0.250"])

    use(run_app(story.view()), steps, LARGE)
    for text in in_each_medium(RunView.load(story.folder), capsys):
        assert "0.00090" in text and "worst score assumed" in text and "0.250" not in text
