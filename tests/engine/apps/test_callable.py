import ast
import asyncio
import sys
import time
from pathlib import Path

import pytest

from llmobs_tui.engine.apps import llmobs_observer, llmobs_worker
from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.models.meter import BudgetReached
from tests.engine.apps.rig import ask, is_gone, project, running
from tests.support import wait_until, write_files

ECHO = "def run(value): return value"


def test_inputs_arrive_unchanged(tmp_path):
    inputs = [
        "",
        "a\nb\u2028😀\0",
        1.5,
        None,
        [{"role": "user", "content": "x" * 300_000}],
        {"id": 1},
    ]
    outcome = ask(project(tmp_path, ECHO), inputs)
    assert (outcome.outputs, outcome.errors, outcome.state.calls) == (inputs, {}, len(inputs))


@pytest.mark.parametrize(
    "source",
    [
        "import threading\nall_here = threading.Barrier(24)\n"
        "def run(n): all_here.wait(20); return n",
        "import asyncio\nall_here = asyncio.Barrier(24)\n"
        "async def run(n): await all_here.wait(); return n",
        "import asyncio\nall_here = asyncio.Barrier(24)\n"
        "async def inner(n): await all_here.wait(); return n\nrun = lambda n: inner(n)",
    ],
    ids=["threads", "async", "returns-an-awaitable"],
)
def test_one_worker_serves_many_calls_at_once(tmp_path, source):
    outcome = ask(project(tmp_path, source), range(24), concurrency=24)
    assert outcome.outputs == list(range(24))


def test_an_app_that_is_not_thread_safe_gets_one_call_at_a_time_on_its_main_thread(tmp_path):
    source = """
        import sqlite3, time
        database, active = sqlite3.connect(":memory:"), []
        def run(n):
            active.append(n); time.sleep(0.02); database.execute("select 1")
            return [len(active), active.clear()][0]
    """
    outcome = ask(project(tmp_path, source), range(12), app={"thread_safe": False})
    assert outcome.outputs == [1] * 12


def test_prints_and_reads_harm_nothing(tmp_path):
    source = """
        import ctypes, os, subprocess, sys
        print('{"fatal": "printed at import"}')
        def run(n):
            print("x" * 200_000, "\\ud800", end="")
            os.write(1, b"\\xff{"); ctypes.CDLL(None).puts(b"from C")
            subprocess.run(["sh", "-c", "echo child; cat"])
            return [n, sys.stdin.read()]
    """
    assert ask(project(tmp_path, source), range(6)).outputs == [[n, ""] for n in range(6)]


def test_an_error_names_type_message_and_the_apps_last_frame_after_its_retries(tmp_path):
    source = (
        "import json\ndef parse(text): return json.loads(text)\ndef run(text): return parse(text)"
    )
    outcome = ask(project(tmp_path, source), ["1", "{"], app={"retries": 2})
    assert outcome.outputs == [1, None]
    assert outcome.errors[1].startswith("JSONDecodeError: Expecting property name")
    assert outcome.errors[1].endswith("(app.py, line 2, in parse)")
    assert outcome.state.calls == 1 + 3


def test_a_passing_error_is_retried(tmp_path):
    source = "seen = []\ndef run(n):\n seen.append(n)\n return 1 / (len(seen) - 1)"
    assert ask(project(tmp_path, source), [0]).outputs == [1]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("os._exit(3)", "exited with status 3"),
        ("ctypes.string_at(0)", "signal 11"),
        ("time.sleep(600)", "No answer within 0.4 s"),
        ("ctypes.PyDLL(None).sleep(600)", "No answer within 0.4 s"),  # holds the GIL
        ("sys.exit(2)", "SystemExit: 2"),
    ],
)
def test_a_crash_or_hang_costs_only_its_own_case(tmp_path, fault, cause):
    source = f"""
        import ctypes, os, sys, time
        def run(n):
            if n == 3: {fault}
            time.sleep(0.02)
            return n
    """
    outcome = ask(project(tmp_path, source), range(7), app={"retries": 0, "timeout_s": 0.4})
    assert outcome.outputs == [0, 1, 2, None, 4, 5, 6]
    assert cause in outcome.errors[3]


def test_a_hang_repeats_no_other_call_that_can_finish(tmp_path):
    source = "import time\ndef run(n): time.sleep(600 if n == 0 else 0.01); return n"
    outcome = ask(project(tmp_path, source), range(6), app={"timeout_s": 0.4})
    assert (list(outcome.errors), outcome.state.calls) == ([0], 5 + 2)


def test_outputs_that_cannot_be_stored_are_errors_and_the_obvious_ones_are_converted(tmp_path):
    source = """
        import dataclasses, datetime, enum, numpy, pydantic
        class Model(pydantic.BaseModel):
            day: datetime.date = datetime.date(2026, 1, 5)
        Point = dataclasses.make_dataclass("Point", ["x"])
        Team = enum.Enum("Team", {"CARDS": "cards"})
        def nested(depth): return [nested(depth - 1)] if depth else 0
        def run(code): return eval(code)
    """
    good = {
        "Point(Model())": {"x": {"day": "2026-01-05"}},
        "[numpy.float32(0.5), numpy.bool_(1), numpy.arange(2), Team.CARDS]": [
            0.5,
            True,
            [0, 1],
            "cards",
        ],
        "'a' + chr(0xD83D)": "a\ufffd",
    }
    bad = {
        "{'a': [float('nan')]}": "NaN or infinity",
        "numpy.float32('inf')": "NaN or infinity",
        "(n for n in [])": "type generator",
        "nested(150)": "100 levels",
        "'x' * 33_000_000": "32 MB",
    }
    outcome = ask(project(tmp_path, source), [*good, *bad], app={"retries": 0}, concurrency=1)
    assert outcome.outputs == [*good.values(), *[None] * len(bad)]
    for error, cause in zip(outcome.errors.values(), bad.values(), strict=True):
        assert cause in error


def test_a_record_gives_trace_and_cost(tmp_path):
    inputs = [
        {"output": "a", "trace": [{"tool": "search"}], "cost_usd": 0.25},
        {"output": None},
        {"answer": "b"},
        {"output": "c", "cost_usd": "cheap"},
    ]
    outcome = ask(project(tmp_path, ECHO), inputs, app={"returns": "record", "retries": 0})
    assert (outcome.answers[0].output, outcome.answers[0].trace) == ("a", [{"tool": "search"}])
    assert list(outcome.errors) == [2, 3]
    assert '"output"' in outcome.errors[2] and "cost_usd" in outcome.errors[3]
    assert outcome.state.usd == 0.25


def test_seconds_are_the_apps_own(tmp_path):
    source = "import time\ntime.sleep(0.25)\ndef run(n): time.sleep(n)"
    quick, slow = ask(project(tmp_path, source), [0, 0.25], app={"thread_safe": False}).answers
    assert quick.seconds < 0.25 <= slow.seconds


def test_retries_are_held_to_the_budget(tmp_path):
    async def run():
        settings = {"app": {"retries": 9}, "budget": {"max_calls": 4}}
        async with running(project(tmp_path, "def run(n): 1 / 0"), **settings) as (app, state):
            with pytest.raises(BudgetReached):
                await app.answer(1)
            return state.calls

    assert asyncio.run(run()) == 4


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", r"No module named 'not_installed' \(app.py, line 1"),
        ("def run(:", r"SyntaxError.*app.py, line 1"),
        ("def other(x): pass", "no attribute 'run'"),
        ("run = 3", "not a function"),
        ("import os; os.write(2, b'no licence'); os._exit(7)", r"(?s)status 7.*no licence"),
    ],
)
def test_a_start_failure_names_its_cause_and_the_settings_that_help(tmp_path, source, cause):
    with pytest.raises(AppUnusable, match=cause) as raised:
        ask(project(tmp_path, source), [])
    assert all(word in raised.value.message for word in ("python", "env_file", "link"))
    assert "Traceback" not in raised.value.message


def test_an_app_that_can_start_only_once_runs_in_that_one_worker(tmp_path):
    source = """
        import fcntl, os, time
        lock = open("lock", "w"); fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        def run(n): time.sleep(0.04); return os._exit(1) if n == 4 else n
    """
    outcome = ask(project(tmp_path, source), range(6), app={"thread_safe": False})
    assert outcome.outputs == [0, 1, 2, 3, None, 5]


def test_setup_links_and_env_file_reach_the_app(tmp_path):
    source = """
        import os
        def run(_): return [open("built").read(), open("index/a").read(), os.environ["REGION"]]
    """
    root = project(tmp_path, source, **{".gitignore": "index/\n.env\n", "rules": "old"})
    write_files(root, {"index/a": "vectors", ".env": "REGION=north"})
    app = {"setup": ["cp", "rules", "built"], "link": ["index/"]}
    outcome = ask(root, [0], app=app, env_file=".env", candidate={"rules": "new"})
    assert outcome.outputs == [["new", "vectors", "north"]]


@pytest.mark.parametrize(
    ("code", "limit", "cause"),
    [
        ("1 / 0", 60, r"(?s)status 1.*ZeroDivisionError"),
        ("import time; time.sleep(60)", 0.05, "within 0.05 s"),
    ],
)
def test_a_failed_setup_says_why(tmp_path, code, limit, cause):
    app = {"setup": [sys.executable, "-c", code], "setup_timeout_s": limit}
    with pytest.raises(AppUnusable, match=cause) as raised:
        ask(project(tmp_path, ECHO), [], app=app)
    assert "Traceback" not in raised.value.message


@pytest.mark.parametrize(
    ("app", "cause"),
    [
        ({"python": "nowhere/python"}, "no interpreter"),
        ({"link": ["index"]}, "does not exist"),
        ({"setup": ["no-such-builder"]}, "no program"),
        ({"command": ["./app.py"]}, "no program"),
        ({"prompt": "system.md"}, "no file"),
    ],
)
def test_what_cannot_work_is_refused_beforehand(tmp_path, app, cause):
    with pytest.raises(InputError, match=cause):
        ask(project(tmp_path, ECHO), [], app=app)


def test_workers_clean_up_and_take_their_children_with_them(tmp_path):
    source = """
        import atexit, os, subprocess
        def run(note):
            atexit.register(lambda: open(note, "w").close())
            return [os.getpid(), subprocess.Popen(["sleep", "600"]).pid]
    """
    [pids] = ask(project(tmp_path, source), [str(tmp_path / "flushed")]).outputs
    wait_until(lambda: all(map(is_gone, pids)))
    assert (tmp_path / "flushed").exists()


@pytest.mark.parametrize("module", [llmobs_worker, llmobs_observer])
def test_the_worker_needs_only_python_3_9_and_its_standard_library(module):
    tree = ast.parse(Path(module.__file__).read_text(), feature_version=(3, 9))
    tree.body = [node for node in tree.body if not isinstance(node, ast.If)]  # only for types
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            name = getattr(node, "module", node.names[0].name)
            assert name.split(".")[0] in sys.stdlib_module_names


def test_errors_that_a_setting_fixes_name_it(tmp_path):
    source = """
        import os, sqlite3
        database = sqlite3.connect(":memory:")
        def run(code): return eval(code)
    """
    root = project(tmp_path, source, **{".gitignore": "index"})
    write_files(root, {"index": ""})
    hints = {
        "open('index')": "link",
        "os.environ['UNSET']": "env_file",
        "database.commit()": "thread_safe",
    }
    *errors, plain = ask(root, [*hints, "open('absent')"]).errors.values()
    assert all(hint in error for hint, error in zip(hints.values(), errors, strict=True))
    assert "link" not in plain


def test_a_suspended_engine_times_out_no_answer_that_came_in_time(tmp_path):
    async def run():
        app_settings = {"timeout_s": 0.2, "retries": 0}
        async with running(project(tmp_path, ECHO), app=app_settings) as (app, _):
            asyncio.get_running_loop().call_soon(
                asyncio.get_running_loop().call_soon, time.sleep, 0.5
            )
            return await app.answer("in time")

    assert asyncio.run(run()).output == "in time"


def test_a_version_cannot_open_the_cases_or_the_history(tmp_path):
    root = project(tmp_path, "def run(path): return open(path).read()", **{"cases.csv": "input"})
    (tmp_path / "link").symlink_to(root / "cases.csv")
    paths = [root / "cases.csv", root / ".git" / "HEAD", tmp_path / "link"]
    errors = ask(root, map(str, paths)).errors
    assert ["no version may read" in each for each in errors.values()] == [True] * 3
