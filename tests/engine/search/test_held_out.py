"""What proposers and versions cannot get at, through whole runs."""

import gzip
import html
import json
import os
import pickle
import shutil
import sqlite3
import sys
import zipfile
from contextlib import closing

import pytest

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.jobs.prepare import plan_run
from tests.engine.apps.project import users_state
from tests.engine.search.test_briefing import GOOD
from tests.fakes.model_server import ModelServer
from tests.projects import ROUTER, configure, decisions, router_project, run_here, tickets, view_of
from tests.support import REPOSITORY, git, write_files

TICKETS = [row | {"input": f'{row["input"]}\n"à bientôt"'} for row in tickets(40)]
READS = """
import contextlib
open("faq.jsonl").close(), open("db.yaml").close()
with contextlib.suppress(PermissionError):
    exit(open("{}/cases.jsonl").read())
"""


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def plan(project):
    return plan_run(load_experiment(project / "experiment.toml"))


def test_copies_of_the_cases_are_found_by_what_they_hold(tmp_path):
    chats = [{"messages": [{"role": "user", "content": row["input"]}]} for row in TICKETS]
    copies = {
        "prod.log": lines({"body": json.dumps(chat)} for chat in chats),
        "report.html": "".join(f"<td>{html.escape(row['input'])}</td>" for row in TICKETS[:9]),
        "grades.csv": "id,label,observation\nt-1,fail,It is for accounts\n",
        "key.jsonl": lines({"id": row["id"], "expected_output": "sales"} for row in TICKETS),
    } | {f"logs/{n}/chat.json": json.dumps(chat) for n, chat in enumerate(chats[:20])}
    others = {"examples.jsonl": lines(tickets(50)[40:]), "teams.csv": "id,label\n1,billing\n"}
    project = router_project(tmp_path, cases=TICKETS, files=copies | others)
    (project / "old.jsonl.gz").write_bytes(gzip.compress(lines(TICKETS).encode()))
    assert plan(project).baseline.scope.hidden.files == {*copies, "old.jsonl.gz"}


def test_copies_in_binary_files_are_found_too(tmp_path):
    project = router_project(tmp_path, cases=TICKETS, files={"damaged.db": "x", "other.zip": "x"})
    with closing(sqlite3.connect(project / "cases.db")) as database, database:
        database.execute("CREATE TABLE cases (id, input)")
        database.executemany("INSERT INTO cases VALUES (:id, :input)", TICKETS)
    os.truncate(project / "cases.db", 210_000_000)  # no size is too large to be searched
    git(project, "add", "cases.db")
    git(project, "commit", "-m", "Add a database")
    (project / "cases.pkl").write_bytes(pickle.dumps(TICKETS))
    with zipfile.ZipFile(project / "old.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cases.jsonl", lines(TICKETS))
    assert plan(project).baseline.scope.hidden.files == {"cases.db", "cases.pkl", "old.zip"}


def test_a_case_that_the_app_quotes_is_no_test(tmp_path):
    project = router_project(tmp_path, cases=TICKETS)
    first, second, *_ = test = plan(project).test
    write_files(project, {"rules.txt": first.input, "README.md": second.input.upper()})
    later = plan(project)
    assert first in later.val and second in later.val and len(later.test) == len(test)
    write_files(project, {"rules.txt": lines(TICKETS)})
    with pytest.raises(InputError, match=r"each is quoted in rules\.txt"):
        plan(project)


def test_the_model_can_read_no_label_log_or_secret(tmp_path):
    files = {
        "logs.jsonl": lines(TICKETS),
        "logs.jsonl.labels.jsonl": lines([{"id": "t-1", "label": "fail", "observation": "Sealed"}]),
        "db.yaml": "host: db\npassword: swordfish\nurl: postgres://me:tunafish@db/shop\n",
        "router.py": f"{ROUTER}\nAPI_KEY = 'catfish'\n",
    }
    with ModelServer(proposer=GOOD) as server:
        server.script({"read": [*files, "export.json"]})
        settings = {"proposer": None, "model": server.settings(), "max_iterations": 1}
        project = router_project(tmp_path, cases=TICKETS, files=files, **settings)
        write_files(project, {"export.json": '["Sealed"]'})
        result = run_here(project)
    told = json.dumps(server.asked("proposer")[-1].turns)
    assert "host: db" in told and "fish" not in told and "Sealed" not in told
    assert not any(case.input[-20:-12] in told for case in view_of(result).cases("test").values())
    assert 'Sealed"]' not in git(project, "log", "--all", "-p")


def test_no_versions_write_reaches_the_checkout_or_the_next_version(tmp_path):
    writes = "assert open('index/state').read() == 'mine'\nopen('index/state', 'w').write('its')"
    app = {"callable": "router:route", "python": sys.executable, "link": ["index", "faq.jsonl"]}
    project = router_project(
        tmp_path,
        cases=TICKETS,
        files={".gitignore": "index", "router.py": READS.format(tmp_path) + ROUTER},
        app=app | {"setup": ["python", "-c", writes]},
        proposer={
            "command": ["sh", "-c", "test ! -e faq.jsonl -a ! -e db.yaml && python propose.py"]
        },
        max_iterations=1,
    )
    write_files(
        project, {"index/state": "mine", "faq.jsonl": lines(TICKETS), "db.yaml": "password: a"}
    )
    before = users_state(project)
    assert decisions(run_here(project))[1][0] == "kept"
    assert users_state(project) == before


def test_a_run_that_the_release_stored_counts_also_once_it_is_deleted(tmp_path):
    stored = REPOSITORY / "tests/stored/version-1"
    rows = [json.loads(line) for line in (stored / "data.jsonl").read_text().splitlines()]
    project = router_project(tmp_path, cases=[row | {"id": f"new {row['id']}"} for row in rows])
    shutil.copytree(stored, project / ".auto_experiment/runs/old")
    for seed in (1, 2):
        configure(project, seed=seed, data={"test_fraction": 0.6})
        shown = (stored / "data.val.jsonl").read_text()
        assert not any(json.dumps(case.input) in shown for case in plan(project).test)
        shutil.rmtree(project / ".auto_experiment", ignore_errors=True)


def test_short_cases_and_references_under_their_ids_are_found_in_tables(tmp_path):
    sums = [{"id": f"s{n}", "input": f"{n} + 7?", "expected_output": str(n + 7)} for n in range(40)]
    copies = {
        "cases.csv": "".join(f"{row['input']},{row['expected_output']}\n" for row in sums),
        "answers.json": json.dumps({row["id"]: row["expected_output"] for row in sums}, indent=2),
    }
    others = {"stock.csv": "".join(f"{n},{n * n + 100}\n" for n in range(400))}
    project = router_project(tmp_path, cases=sums, files=copies | others)
    assert plan(project).baseline.scope.hidden.files == set(copies)


def test_a_mistyped_name_to_hide_is_refused(tmp_path):
    project = router_project(tmp_path, files={"answers.txt": ""}, data={"hide": ["answer.txt"]})
    with pytest.raises(InputError, match=r"Did you mean answers\.txt"):
        plan(project)


def test_a_clone_never_tests_on_the_validation_cases_of_a_split_that_changed_the_app(tmp_path):
    project = router_project(tmp_path / "first")
    shown = {case.id for case in plan(project).val}
    configure(project, seed=5)
    assert shown & {case.id for case in plan(project).test}  # nothing was learned from them yet

    configure(project)
    write_files(project, {"rules.txt": "invoice billing\nparcel shipping\n"})
    git(project, "commit", "-qam", "Take the run's change")
    git(tmp_path, "clone", "-q", "first", "second")
    clone = tmp_path / "second"
    configure(clone, seed=5, data={"test_fraction": 0.5})
    write_files(clone, {"cases.jsonl": lines(tickets(200))})
    for _ in ("edited", "committed"):
        test = {case.id for case in plan(clone).test}
        assert len(test) > 85 and not shown & test
        git(clone, "commit", "-qam", "More cases", "--allow-empty")
