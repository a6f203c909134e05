"""Each page of the run screen, in each state that a run can be in."""

import pytest

from llmobs_tui.engine.core.buckets import Description
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.store import events as ev
from tests.tui.screens.story import SECRET, Story
from tests.tui.screens.user import LARGE, SMALL, run_app, use


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["80x24", "160x48"])
def test_a_live_run(story, looks, size):
    async def steps(user):
        await looks(
            user,
            "overview",
            *("iteration 4 of 5", "scoring 50/120", "$0.41 + unknown"),
            "pup ▲" if size == SMALL else "pup (fallback)",
            *(
                "Census · 8 of 15 inspected",
                "6/12→1/8",
                "7 not inspected",
                "◎",
            ),
            *("↑11 ↓2", "provisional", "✓ in use", "◌ not used", "2 requests · 1 failed"),
        )
        if size == LARGE:
            await user.pilot.resize_terminal(120, 36)
            await user.sees("8 of 15 inspected", "card_lost was wanted.", "A frozen card", "429 (3")
            await user.pilot.resize_terminal(*size)
        await user.sees("change-read-as-blocked", "ETA 2m20")
        assert user.next_step == "n note"
        await user.press("2", "k", "k", "k")
        await looks(user, "iterations", "Kept: better", "11 fixed · 2 broken", "59 of 60 cases")
        await user.sees("How do I change PIN", "✓ 1 → ✗ 0")
        await user.press("3")
        await looks(user, "cases", "Cases · iteration 1 · 60", "40 held-out cases are sealed")
        await user.press("4")
        await looks(user, "details", "price unknown", "pup 1.8.0", "Loaded by REST paging.")

    with story.midway().with_datadog().folder.driving():
        use(run_app(story.view()), steps, size)


def test_the_verdict_stands_with_its_warnings_and_leads_to_its_cases(story, looks):
    async def steps(user):
        warning = "The judge passed 1 of 2 empty answers."
        await looks(user, "overview", "Improved.", "llmobs-tui apply 20260105-090000-ab12", warning)
        assert user.next_step == "A apply"
        await user.press("2")
        await looks(user, "verdict", "0.650 → 0.875", "0.583 → 0.737, provisional", warning)
        await user.click("9 fixed")
        await user.sees("Cases · held-out, best · 9 of 40", "[changed]")
        await user.press("4")
        await user.sees("fails an empty answer: 1 of 2", "t-101 got 1. Fine.")
        story.folder.applied.write_text("2026-01-06T10:00:00.000Z\n")
        await user.press("1")
        await user.sees("applied to your files at 2026-01-06 10:00:00", without=["Take the change"])
        assert user.next_step == "W report"

    use(run_app(story.concluded().view()), steps, (120, 30))


def test_the_room_goes_to_what_is_read(tmp_path, looks):
    long = " ".join(f"Line {number} of a long complaint." for number in range(40))
    cases = [Case(f"{number:08}-4000-8000-{number:012}", long, "billing") for number in range(3)]
    story = Story(tmp_path, val=cases)
    failing = [case.id for case in cases]
    story.decide(0, story.evaluate(0, set(failing)), "baseline", "baseline")
    story.tell(ev.CensusOpened(iteration=0, evaluation=1, failing=failing))
    for case in failing:
        described = Description(id=case, text="Sent a complaint to the card team.", author="a")
        story.tell(ev.CaseDescribed(description=described))

    async def steps(user):
        await looks(user, "180x50", "Line 39", "Output card_arrival")
        await user.pilot.resize_terminal(*SMALL)
        await looks(user, "80x24", "…00002 Sent a complaint to the")

    use(run_app(story.view()), steps, (180, 50))


def test_a_warning_that_was_settled_after_the_verdict_is_gone(story):
    story.concluded().tell(ev.Noticed(key="config-0", message="A run does not apply [gate]."))

    async def steps(user):
        await user.sees("Improved.", "The judge passed 1 of 2", "▲2", without=["more on", "[gate]"])
        story.tell(ev.Noticed(key="judge", level="info", message="Settled."))
        await user.sees("Improved.", without=["The judge passed", "▲2", "[gate]"])

    use(run_app(story.view()), steps)


def test_scores_of_two_judges_are_set_apart(story, looks):
    async def steps(user):
        await user.sees("Census")
        await user.press("2", "g")
        await user.sees("Iteration 0", without=["Notes changed"])
        await user.press("j")
        await looks(user, "iterations", "0.867↻ +0.083", "from 0.583 to", "┊", "↻ new judge")
        await user.press("3", "enter")
        await user.sees("✗ 0 ✗ 0", "↻ Notes changed the judge here.")

    use(run_app(story.with_a_kinder_judge().view()), steps, (120, 40))


def test_no_held_out_case_shows_during_the_final_test(story):
    story.with_iterations().evaluate(0, set(), split="test")

    async def steps(user):
        await user.sees("Census")
        await user.press("3", *"]]]]")
        await user.sees("Cases · iteration 2 · 60", without=[SECRET, "h-1"])
        await user.press("slash")
        await user.type("held-out")
        await user.sees("0 of 60", "No case matches")

    use(run_app(story.view()), steps, LARGE)


def test_filters_search_and_the_counts_that_lead_to_them(story, looks):
    async def steps(user):
        await user.sees("Census")
        await user.press("3", "F")
        await user.sees("[failing]", "16 of 60")
        await user.press("F")
        await user.sees("[unscored]", "1 of 60", "t-155 ! unscored")
        await user.press("F")
        await user.sees("[changed]", "14 of 60")
        await user.press("F")
        await user.sees("[flaky]", "1 of 60", "t-159 ✗ 0.5 ~")
        await user.press("escape", "v", "j", "enter")
        await user.sees("two-requests-in-one · 4 of 60")
        await user.press("escape", "slash")
        await user.type("EXTRA_FEE")
        await user.sees("5 of 60")
        await user.type("!")
        await looks(user, "nothing", "0 of 60", "No case matches")
        await user.press("escape", "2", "g", "j")
        await user.sees("Iteration 1")
        await user.press("enter", "pagedown")
        await user.sees("15 zero · 44 perfect")
        await user.click("15 zero")
        await user.sees("[zero]", "15 of 60")

    use(run_app(story.with_iterations().view()), steps)


def test_descriptions_appear_as_written_and_buckets_when_named(story, looks):
    async def steps(user):
        await looks(user, "empty", "baseline is scored", "none yet", "under way", without=["Descr"])
        story.baseline()
        await user.sees("▸25 not inspected")
        story.describe({"t-100", "t-101"})
        await looks(user, "describing", "2 of 25 inspected", "2 described, in no bucket")
        story.group({"t-100", "t-101"})
        await user.sees("▸refund-read-as-card", "1/2", "23 not inspected", without=["no bucket"])

    with story.folder.driving():
        use(run_app(story.view()), steps)


@pytest.mark.parametrize(
    ("status", "words"),
    [(None, "Interrupted."), ("stopped", "Stopped. [/b] why"), ("failed", "Failed. [/b] why")],
    ids=["killed", "stopped", "failed"],
)
def test_a_run_that_is_not_going_on_says_why(story, looks, status, words):
    story.with_census()
    if status:
        story.ended(status, "[/b] why")

    async def steps(user):
        await looks(user, "banner", words, "R resume T finish", without=["pause"])
        assert user.next_step == "R resume"

    use(run_app(story.view()), steps)


def test_loading(story, looks, monkeypatch):
    async def never(self, give_way):
        pass

    monkeypatch.setattr(RunSession, "follow", never)

    async def steps(user):
        await looks(user, "reading", "support-router", "Reading the run…")

    use(run_app(story.view()), steps)


def test_a_damaged_log(story, looks, monkeypatch):
    story.tell(ev.ScoreRecorded(evaluation=9, case="t-100", rep=0))
    view = story.view()
    view.path = view.path.relative_to(view.path.parents[2])

    async def steps(user):
        await looks(user, "error", "This run cannot be read.", "the score event at byte")
        await user.press("q")
        await user.until(lambda: user.app.return_code == 0)

    use(run_app(view), steps)


def test_a_run_of_another_terminal_takes_requests_and_is_left_running(story):
    async def steps(user):
        await user.sees("P pause")
        await user.press("P")
        story.tell(ev.PauseChanged(paused=True))
        await user.sees("‖ paused", "P continue")
        await user.press("P", "S", "n", "q")
        await user.until(lambda: user.app.return_code == 0)

    with story.with_census().folder.driving():
        use(run_app(story.view()), steps)
    assert [request.action for request in story.inbox.read().requests] == ["pause", "continue"]


def test_help_zoom_copy_and_a_remembered_theme(story, looks):
    async def steps(user):
        await user.sees("12 of 25 inspected")
        await user.press("question_mark")
        await looks(user, "help", "groups the descriptions", "Fold this bucket into another.")
        await user.press("escape", "y")
        assert user.app.clipboard.startswith("refund-read-as-card: 6 of 12 inspected.")
        user.app.clear_notifications()
        await user.press("z")
        await user.sees("Census", without=["Domain notes"])
        await user.press("z")
        for theme in ("light", "high-contrast"):
            await user.press("ctrl+p")
            await user.type(f"Theme: {theme}")
            await user.sees("Remembered for next time.", without=["Theme: dark"])
            await user.press("enter")
            await user.until(lambda theme=theme: user.app.theme == theme)
            await looks(user, theme, "Domain notes", without=["Theme"])

    use(run_app(story.with_census().view()), steps)
    assert run_app(story.view()).theme == "high-contrast"


def test_a_crash_report_shows_no_local_variable(story, monkeypatch, capsys):
    async def crash(self, give_way):
        environment = {"KEY": "sk-" + "never-shown"}
        raise RuntimeError(len(environment))

    monkeypatch.setattr(RunSession, "follow", crash)
    run_app(story.view()).run(headless=True, size=SMALL)
    report = "".join(capsys.readouterr())
    assert "RuntimeError" in report
    assert "sk-never-shown" not in report
