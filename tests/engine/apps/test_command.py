import shutil
import sys

import pytest

from llmobs_tui.engine.apps.app import AppUnusable
from tests.engine.apps.rig import ask, project
from tests.support import write_files

SERIAL = """
    import json, os, sys, time
    print("Listening...")
    for line in sys.stdin:
        call = json.loads(line)
        def answer(**fields): print(json.dumps({"id": call["id"], **fields}))
        exec(call["input"])
"""
PYTHON = [sys.executable, "-S", "app.py"]  # without site-packages, it starts sooner
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="node is not installed")


def serve(tmp_path, snippets, *, concurrency=16, **app):
    app = {"command": PYTHON, "retries": 0} | app
    return ask(project(tmp_path, SERIAL), snippets, app=app, concurrency=concurrency)


def test_lines_outside_the_protocol_harm_nothing(tmp_path):
    prints = [
        "print('[1, 2]', 7, None, '{', '', sep='\\n')",
        "print(line.strip()); print('got', line.strip())",
        "answer(level='info', error=None)",
        "print(json.dumps({'id': [], 'output': 'other'}))",
        'print(\'{"fatal": 1, "ready": 1}\')',
        "os.write(1, b'\\xff\\xfe\\n')",
        "print('no line end...', end='')",
        "print('x' * 300_000, file=sys.stderr)",
    ]
    outcome = serve(tmp_path, [f"{code}; answer(output={n})" for n, code in enumerate(prints)])
    assert outcome.outputs == list(range(len(prints)))
    assert outcome.state.calls == len(prints)


def test_a_command_gets_only_an_opaque_id_and_the_input(tmp_path):
    [call] = serve(tmp_path, ["answer(output=call)"]).outputs
    assert call.keys() == {"id", "input"}


def test_a_command_may_give_a_trace_a_cost_its_time_or_an_error(tmp_path):
    outcome = serve(
        tmp_path,
        [
            "answer(output='a', trace=['search'], cost_usd=0.5, seconds=3)",
            "answer(error='Traceback (most recent call last):\\n  no index')",
            "answer(output=float('nan'))",
        ],
    )
    first = outcome.answers[0]
    assert (first.trace, first.seconds, outcome.state.usd) == (["search"], 3, 0.5)
    assert outcome.errors[1] == "no index"
    assert "not a finite number" in outcome.errors[2]


def test_waiting_in_a_commands_queue_is_neither_time_out_nor_latency(tmp_path):
    outcome = serve(
        tmp_path, ["time.sleep(0.06); answer(output=1)"] * 12, timeout_s=0.6, concurrency=1
    )
    assert (outcome.outputs, outcome.state.calls) == ([1] * 12, 12)


@pytest.mark.parametrize(
    ("fault", "cause"), [("1 / 0", "ZeroDivisionError"), ("time.sleep(600)", "No answer within")]
)
@pytest.mark.parametrize("place", [0, 5])
def test_a_crash_or_hang_costs_only_its_own_case(tmp_path, fault, cause, place):
    snippets = [fault if n == place else f"answer(output={n})" for n in range(12)]
    outcome = serve(tmp_path, snippets, timeout_s=0.5)
    assert outcome.outputs == [None if n == place else n for n in range(12)]
    assert cause in outcome.errors[place] and "Traceback" not in outcome.errors[place]


def test_a_command_that_never_answers_is_told_the_protocol(tmp_path):
    outcome = serve(tmp_path, ["print('billing')"], timeout_s=0.5)
    assert "flush" in outcome.errors[0] and "billing" in outcome.errors[0]


def test_a_command_that_dies_whatever_it_is_sent_is_unusable(tmp_path):
    with pytest.raises(AppUnusable, match=r"(?s)as it started.*No module named 'absent'"):
        ask(project(tmp_path, "import absent"), range(8), app={"command": PYTHON})


def test_a_path_into_the_checkout_runs_the_candidate(tmp_path):
    root = project(tmp_path, "raise SystemExit", **{".gitignore": "bin/\n"})
    (root / "bin").mkdir()
    (root / "bin" / "python").symlink_to(sys.executable)
    outcome = ask(
        root,
        ["answer(output='new')"],
        app={"command": ["bin/python", str(root / "app.py")]},
        candidate={"app.py": "if True:" + SERIAL},
    )
    assert outcome.outputs == ["new"]


@needs_node
def test_a_node_app_answers_out_of_order_with_the_candidates_workspace_package(tmp_path):
    files = {
        ".gitignore": "node_modules/\n",
        "packages/rules/index.js": "module.exports = 'old'",
        "app.js": """
            const parts = [require("@desk/rules"), require("left-pad")];
            require("readline").createInterface({input: process.stdin}).on("line", line => {
              const {id, input} = JSON.parse(line);
              setTimeout(() => console.log(JSON.stringify({id, output: [input, ...parts]})), input);
            });
        """,
    }
    root = project(tmp_path, "", **files)
    write_files(root, {"node_modules/left-pad/index.js": "module.exports = 'pad'"})
    (root / "node_modules/@desk").mkdir()
    (root / "node_modules/@desk/rules").symlink_to("../../packages/rules")
    outcome = ask(
        root,
        [200, 50, 120],
        app={"command": ["node", "app.js"], "link": ["node_modules"]},
        candidate={"packages/rules/index.js": "module.exports = 'new'"},
        concurrency=1,
    )
    assert outcome.outputs == [[ms, "new", "pad"] for ms in (200, 50, 120)]
    assert all(answer.seconds > 0.9 * answer.output[0] / 1000 for answer in outcome.answers)
