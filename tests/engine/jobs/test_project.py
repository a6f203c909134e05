import sys
from collections import Counter

import pytest

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.jobs.demo.project import (
    is_written,
    open_project,
    own_tickets,
    shipped_tickets,
    write_project,
)
from llmobs_tui.engine.jobs.prepare import plan_run
from tests.support import git, write_files


def tickets_from(folder, text):
    (folder / "tickets.csv").write_bytes(text.encode())
    return own_tickets(folder / "tickets.csv")


def test_the_shipped_tickets_are_many_distinct_and_credited():
    tickets = shipped_tickets()
    assert len({case.text.casefold() for case in tickets.cases}) == len(tickets.cases) > 1000
    teams = Counter(case.team for case in tickets.cases)
    assert set(teams) == {phrase.team for phrase in tickets.phrases}
    assert min(teams.values()) > 90
    assert "model-written and model-labelled" in tickets.origin


def test_rows_that_become_phrases_leave_the_cases_with_their_repeats(tmp_path):
    rows = (
        '"pay\r\nnow";late_fee\r\nowe;late_fee\r\nPay now;Late_Fee\r\ndue;LATE_FEE\r\nkey;door\r\n'
    )
    tickets = tickets_from(tmp_path, f"\ufeffText;Category\r\n{rows}")
    assert [text for text, _ in tickets.phrases] == ["late fee", "pay now", "owe", "door"]
    assert tickets.cases == [("due", "late_fee"), ("key", "door")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("text,category\nhi,a\nho,a\n", "one category"),
        ("text,category\na,a\nb,b\n", "too few"),
        ("text,category\nhi,a | b\nho,c\n", "Rename that category"),
        ("text,category\nhi,a\nho,\n", "line 3"),
        ("message,team\nhi,a\nho,b\n", "columns text and category"),
    ],
)
def test_unusable_data_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        tickets_from(tmp_path, text)


def test_the_project_is_committed_whatever_git_and_python_settings_say(tmp_path, monkeypatch):
    settings = f"[commit]\ngpgsign = true\n[core]\nhooksPath = {tmp_path}\nexcludesFile = "
    settings += f"{tmp_path}/ignore\n[user]\nuseConfigOnly = true\n"
    write_files(tmp_path, {"git": settings, "ignore": "*.csv", "pre-commit": "#!/bin/sh\nexit 1"})
    (tmp_path / "pre-commit").chmod(0o755)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "git"))
    project = tmp_path / "new folder" / "demo"
    write_project(project, shipped_tickets())
    plan = plan_run(open_project(project))
    assert "cases.csv" in git(project, "ls-files")
    assert git(project, "status", "--porcelain") == ""
    assert load_experiment(project).config.app.python == sys.executable
    assert (plan.files, [each.key for each in plan.notices]) == (["phrases.txt"], ["budget-plan"])


def test_only_the_same_demo_or_an_empty_folder_is_used(tmp_path):
    tickets, project = shipped_tickets(), tmp_path / "demo"
    project.mkdir()
    assert not is_written(project, tickets)
    write_project(project, tickets)
    assert is_written(project, tickets)
    with pytest.raises(InputError, match="other tickets"):
        is_written(project, tickets_from(tmp_path, "text,category\nhi,a\nho,b\n"))
    for taken in (tmp_path, tmp_path / "tickets.csv"):
        with pytest.raises(InputError, match="overwrites nothing"):
            is_written(taken, tickets)
